//! Exact products of two matrices of bytes. The left one is made unsigned and the right one signed, both in words of four terms,
//! and the zero points are taken off afterwards, by the sums of the rows and the columns.

use super::dots::{Dots, with_dots};
use crate::backend::cpu::chain::Chain;
use crate::backend::cpu::gemm::{Scratch, blocks};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::packing::PackingKernel;
use crate::backend::cpu::simd::{Level, Vector, prefetch, registers};
use crate::backend::cpu::threads;
use crate::dtype::DType;
use crate::error::Result;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

/// The columns of a panel, and the rows of a tile and of a task.
const WIDTH: usize = 64;
const HEIGHT: usize = 4;
const TASK_ROWS: usize = 256;
/// The products that are worth handing to another thread.
const GRAIN: usize = 1 << 19;

pub(in crate::backend::cpu) struct ByteProduct {
    level: Level,
    dense: Vec<Chain>,
    /// What the top bit of the left operand's bytes is flipped with.
    flip: u8,
    rows: usize,
    panels: BytePanels,
}

/// How a row-major right operand is packed. A panel has a row of words for each four terms, and then a row of its columns' sums.
#[derive(Clone, Copy, Hash)]
struct BytePanels {
    /// What the top bit of its bytes is flipped with.
    flip: u8,
    depth: usize,
    columns: usize,
}

type Panel = [[u32; WIDTH]];

impl BytePanels {
    fn height(self) -> usize {
        self.depth.div_ceil(4) + 1
    }

    fn bytes(self) -> usize {
        self.height() * self.columns.div_ceil(WIDTH) * size_of::<[u32; WIDTH]>()
    }

    #[inline(always)]
    fn fill<D: Dots>(self, dots: D, b: &[u8], columns: Range<usize>, panel: &mut Panel) {
        let ((sums, panel), blank) = (panel.split_last_mut().expect("a panel has its sums"), [self.flip; WIDTH]);
        for (word, row) in panel.iter_mut().enumerate() {
            let mut terms = [blank; 4];
            for (term, bytes) in (4 * word..self.depth).zip(&mut terms) {
                let from = &b[term * self.columns..][columns.clone()];
                // The next panel is on its way while this one is multiplied.
                prefetch(from.as_ptr().wrapping_add(2 * WIDTH - 1));
                match from.first_chunk() {
                    Some(whole) => *bytes = *whole,
                    None => bytes[..from.len()].copy_from_slice(from),
                }
            }
            for (column, word) in row.iter_mut().enumerate() {
                let byte = |term: usize| u32::from(terms[term][column]) << (8 * term);
                *word = (byte(0) | byte(1) | byte(2) | byte(3)) ^ u32::from_le_bytes([self.flip; 4]);
            }
        }
        *sums = bytemuck::cast(tile::<D, 1>(dots, panel, |_, _| 0x0101_0101, None));
    }

    /// # Safety
    /// `b` is the row-major matrix.
    unsafe fn pack(self, level: Level, b: Address) -> Result<Block> {
        let block = Block::new(self.bytes())?;
        // SAFETY: the caller's promise, and the block is cleared before it is borrowed.
        let (b, all) = unsafe {
            block.address().0.write_bytes(0, self.bytes());
            let rows = self.bytes() / size_of::<[u32; WIDTH]>();
            (elements(b, self.depth * self.columns), from_raw_parts_mut(block.address().cast(), rows))
        };
        for (columns, panel) in blocks(self.columns, WIDTH).zip(all.chunks_mut(self.height())) {
            with_dots!(level, |dots| dots.enter(
                #[inline(always)]
                || self.fill(dots, b, columns, panel)
            ));
        }
        Ok(block)
    }

    /// # Safety
    /// [`Self::pack`] has made the block, and `b` is writable for the matrix.
    unsafe fn unpack(self, block: &Block, b: Address) {
        for columns in blocks(self.columns, WIDTH) {
            // SAFETY: the caller's promise.
            unsafe {
                let panel = self.panel(block.address(), columns.start);
                for term in 0..self.depth {
                    let to = b.0.add(term * self.columns + columns.start);
                    for (column, word) in panel[term / 4][..columns.len()].iter().enumerate() {
                        to.add(column).write(word.to_le_bytes()[term % 4] ^ self.flip);
                    }
                }
            }
        }
    }

    /// # Safety
    /// [`Self::pack`] has made the memory, which outlives the result, and a panel starts at the column.
    unsafe fn panel<'a>(self, packed: Address, column: usize) -> &'a Panel {
        // SAFETY: the caller's promise.
        unsafe { from_raw_parts(packed.cast::<[u32; WIDTH]>().add(column / WIDTH * self.height()), self.height()) }
    }
}

/// The operands, once they are row-major.
struct Operands<'a> {
    /// In words, with zeros after each row's terms.
    a: &'a [u32],
    row_sums: &'a [i32],
    zeros: [&'a [i32]; 2],
    out: Address,
}

impl ByteProduct {
    /// The inputs are `[rows, depth]`, `[depth, columns]` and the `i32` zero points of the rows and of the columns.
    pub fn new(level: Level, inputs: &[Operand]) -> Self {
        let (a, b) = (inputs[0], inputs[1]);
        let dense = inputs.iter().map(|input| Chain::dense(level, *input, input.dtype)).collect();
        let [flip, other] = [a.dtype == DType::I8, b.dtype == DType::U8].map(|is_flipped| u8::from(is_flipped) << 7);
        let panels = BytePanels { flip: other, depth: a.shape[1], columns: b.shape[1] };
        Self { level, dense, flip, rows: a.shape[0], panels }
    }

    /// # Safety
    /// The output is valid, and no other task has these rows and columns of it.
    #[inline(always)]
    unsafe fn multiply<D: Dots>(
        &self,
        dots: D,
        operands: &Operands,
        [rows, columns]: [Range<usize>; 2],
        panel: &Panel,
    ) {
        let ((column_sums, panel), depth) = (panel.split_last().expect("a panel has its sums"), self.panels.depth);
        let (words, mut column_zeros) = (panel.len(), [0; WIDTH]);
        let shifted = operands.zeros[1][columns.clone()].iter().map(|zero| zero.wrapping_sub(self.panels.flip.into()));
        column_zeros.iter_mut().zip(shifted).for_each(|(to, zero)| *to = zero);
        let centred: [i32; WIDTH] = std::array::from_fn(|at| {
            (column_sums[at] as i32).wrapping_sub(column_zeros[at].wrapping_mul(depth as i32))
        });
        for (turn, first) in rows.clone().step_by(HEIGHT).enumerate() {
            // If the panels are kept, the first tiles each fetch a quarter of the next.
            let ahead = (turn < 4).then(|| panel.as_ptr_range().end.wrapping_byte_add(turn * words * WIDTH).cast());
            // A tile that lacks rows repeats its last.
            let starts: [_; HEIGHT] =
                std::array::from_fn(|row| operands.a[(first + row).min(rows.end - 1) * words..].as_ptr());
            // SAFETY: each row has as many words as the panel.
            let sums = tile::<D, HEIGHT>(dots, panel, |row, word| unsafe { *starts[row].add(word) }, ahead);
            for (row, sums) in (first..rows.end).zip(&sums) {
                let (zero, row_sum) = (operands.zeros[0][row].wrapping_add(self.flip.into()), operands.row_sums[row]);
                // SAFETY: the caller's promise.
                let out = unsafe { operands.out.cast::<i32>().add(row * self.panels.columns + columns.start) };
                for at in 0..columns.len().min(WIDTH) {
                    let excess = zero.wrapping_mul(centred[at]).wrapping_add(column_zeros[at].wrapping_mul(row_sum));
                    // SAFETY: as above.
                    unsafe { out.add(at).write(sums[at].wrapping_sub(excess)) };
                }
            }
        }
    }
}

/// The sums of a panel with so many rows, whose words `word` gives. It fetches a cache line from `ahead` for each.
#[inline(always)]
fn tile<D: Dots, const ROWS: usize>(
    dots: D,
    panel: &Panel,
    word: impl Fn(usize, usize) -> u32,
    ahead: Option<*const [u8; 64]>,
) -> [[i32; WIDTH]; ROWS] {
    let (simd, lanes, mut results) = (dots.simd(), Vector::<D::S>::LANES, [[0; WIDTH]; ROWS]);
    let vectors = if registers::<D::S>() >= 32 { 4 } else { 1 };
    for first in (0..WIDTH / (vectors * lanes)).map(|turn| turn * vectors * lanes) {
        let mut sums = [[Vector::splat(simd, 0.0); 4]; ROWS];
        for (index, words) in panel.iter().enumerate() {
            ahead.into_iter().for_each(|ahead| prefetch(ahead.wrapping_add(index)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let unsigned = word(row, index);
                for (vector, sum) in sums[..vectors].iter_mut().enumerate() {
                    // SAFETY: the row of the panel has these lanes.
                    *sum = dots.add_bytes(*sum, unsigned, unsafe {
                        Vector::load(simd, words.as_ptr().add(first + vector * lanes).cast())
                    });
                }
            }
        }
        for (results, sums) in results.iter_mut().zip(&sums) {
            for (vector, sum) in sums[..vectors].iter().enumerate() {
                results[first + vector * lanes..][..lanes].copy_from_slice(bytemuck::cast_slice(sum.as_slice()));
            }
        }
    }
    results
}

/// # Safety
/// So many elements are readable at the address, unless that is none.
unsafe fn elements<'a, T>(address: Address, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { from_raw_parts(address.cast(), len) } }
}

impl Kernel for ByteProduct {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(inputs, outputs, None) }
    }
}

impl PackingKernel for ByteProduct {
    fn layout(&self) -> Option<u64> {
        (self.dense[1].is_empty() && self.weight_bytes() > 0).then(|| FxBuildHasher.hash_one(self.panels))
    }

    fn weight_bytes(&self) -> usize {
        self.panels.depth * self.panels.columns
    }

    fn replacing_bytes(&self) -> Option<usize> {
        Some(self.panels.bytes())
    }

    unsafe fn pack(&self, weights: Address) -> Result<Block> {
        // SAFETY: the caller's promise, and only a row-major operand has a layout.
        unsafe { self.panels.pack(self.level, weights) }
    }

    unsafe fn unpack(&self, packed: &Block, weights: Address) {
        // SAFETY: the caller's promise.
        unsafe { self.panels.unpack(packed, weights) }
    }

    unsafe fn run_with(&self, inputs: &[Address], outputs: &[Address], packed: Option<&Block>) -> Result<()> {
        let packed = packed.map(Block::address);
        let Self { level, rows, panels: panels @ BytePanels { depth, columns, .. }, .. } = *self;
        if rows == 0 || columns == 0 {
            return Ok(());
        }
        // SAFETY: the contract of `Kernel`.
        let dense = self
            .dense
            .iter()
            .zip(inputs)
            .map(|(chain, input)| unsafe { chain.apply(*input) })
            .collect::<Result<Vec<_>>>()?;
        let (words, count) = (depth.div_ceil(4), columns.div_ceil(WIDTH) * rows.div_ceil(TASK_ROWS));
        let (scratch, unpacked) =
            (Scratch::new(rows * (words + 1))?, if packed.is_some() { 0 } else { depth * columns });
        // SAFETY: the inputs are dense and have these sizes, and the scratch is cleared before it is borrowed.
        let (given, b, zeros, (a, row_sums)) = unsafe {
            scratch.start().write_bytes(0, rows * (words + 1));
            let entry =
                from_raw_parts_mut(scratch.start().cast::<u32>(), rows * (words + 1)).split_at_mut(rows * words);
            let zeros = [elements(dense[2].0, rows), elements(dense[3].0, columns)];
            (elements::<u8>(dense[0].0, rows * depth), elements(dense[1].0, unpacked), zeros, entry)
        };
        with_dots!(level, |dots| dots.enter(
            #[inline(always)]
            || {
                for ((from, to), sum) in given.chunks(depth.max(1)).zip(a.chunks_mut(words.max(1))).zip(&mut *row_sums)
                {
                    let to = &mut bytemuck::cast_slice_mut::<_, u8>(to)[..depth];
                    to.iter_mut().zip(from).for_each(|(to, from)| *to = from ^ self.flip);
                    *sum = to.iter().fold(0, |sum: u32, &byte| sum.wrapping_add(byte.into()));
                }
            }
        ));
        let operands = Operands { a, row_sums: bytemuck::cast_slice(row_sums), zeros, out: outputs[0] };
        let tasks = threads::tasks_for((rows.max(16) * columns).saturating_mul(depth), GRAIN).min(count);
        threads::try_run(tasks, &|task| {
            let height = if packed.is_some() { 0 } else { panels.height() };
            let scratch = Scratch::new(height * WIDTH + 1)?;
            // SAFETY: the scratch has room, and is cleared before it is borrowed.
            let filled = unsafe {
                scratch.start().write_bytes(0, height * WIDTH);
                from_raw_parts_mut(scratch.start().cast::<[u32; WIDTH]>(), height)
            };
            let (parts, share) = (
                blocks(rows, TASK_ROWS)
                    .flat_map(|rows| blocks(columns, WIDTH).map(move |columns| [rows.clone(), columns])),
                threads::share(count, task, tasks),
            );
            for part in parts.skip(share.start).take(share.len()) {
                with_dots!(level, |dots| dots.enter(
                    #[inline(always)]
                    // SAFETY: the contract of `Kernel`, and tasks have different parts.
                    || unsafe {
                        if packed.is_none() {
                            panels.fill(dots, b, part[1].clone(), filled);
                        }
                        let panel = packed.map_or(&*filled, |packed| panels.panel(packed, part[1].start));
                        self.multiply(dots, &operands, part, panel)
                    }
                ));
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_is_exact() {
        let bytes = |len: usize, seed: usize| {
            Vec::from_iter((0..len).map(|at| ((at + seed).wrapping_mul(2_654_435_761) >> 13) as u8))
        };
        let number = |byte: u8, dtype| if dtype == DType::I8 { i32::from(byte as i8) } else { byte.into() };
        let cases = [
            ([1, 1, 1], [DType::U8; 2]),
            ([7, 0, 3], [DType::I8; 2]),
            ([261, 35, 130], [DType::I8, DType::U8]),
            ([5, 700, 64], [DType::U8, DType::I8]),
        ];
        for (level, ([rows, depth, columns], types)) in
            Level::available().into_iter().flat_map(|level| cases.map(|case| (level, case)))
        {
            let (a, b) = (bytes(rows * depth, 1), bytes(depth * columns, 2));
            let zeros = [(rows, types[0]), (columns, types[1])]
                .map(|(len, dtype)| Vec::from_iter(bytes(len, 3).into_iter().map(|byte| number(byte, dtype))));
            let (shapes, strides) = ([[rows, depth], [depth, columns]], [[depth as isize, 1], [columns as isize, 1]]);
            let matrix = |at: usize| Operand { dtype: types[at], shape: &shapes[at], strides: &strides[at] };
            let vector = |at: usize| Operand { dtype: DType::I32, shape: &shapes[at][at..=at], strides: &[1] };
            let (kernel, mut out) =
                (ByteProduct::new(level, &[matrix(0), matrix(1), vector(0), vector(1)]), vec![-1; rows * columns]);
            let inputs = [
                Address::of(a.as_ptr()),
                Address::of(b.as_ptr()),
                Address::of(zeros[0].as_ptr()),
                Address::of(zeros[1].as_ptr()),
            ];
            // SAFETY: the arrays have those sizes.
            unsafe { kernel.run(&inputs, &[Address(out.as_mut_ptr().cast())]) }.unwrap();
            let term = |row: usize, column: usize, at: usize| {
                (number(a[row * depth + at], types[0]) - zeros[0][row])
                    * (number(b[at * columns + column], types[1]) - zeros[1][column])
            };
            let expected = (0..rows * columns)
                .map(|place| (0..depth).map(|at| term(place / columns, place % columns, at)).sum::<i32>());
            assert_eq!(out, Vec::from_iter(expected), "{rows} x {depth} x {columns} with {} lanes", level.lanes());
            let (mut again, mut unpacked) = (vec![-1; rows * columns], vec![0; depth * columns]);
            // SAFETY: as above.
            unsafe {
                let packed = kernel.panels.pack(level, inputs[1]).unwrap();
                kernel.run_with(&inputs, &[Address(again.as_mut_ptr().cast())], Some(&packed)).unwrap();
                kernel.panels.unpack(&packed, Address(unpacked.as_mut_ptr()));
            }
            assert_eq!((again, unpacked), (out, b));
        }
    }
}
