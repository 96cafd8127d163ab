//! Rows times weights `[outputs, inputs]` of `f32` or half precision, which are read where they lie. Each result is one dot
//! product, summed in an order that depends on its length alone. So a row gets the same bits whatever the other rows are.

use super::chain::Chain;
use super::gemm::{AnyMatrix, Factor, Matrix, Pair, Scratch, blocks, copy_panel, pairs_are_faster, sum_lanes};
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, MAX_LANES, Vector, prefetch, registers, with_float, with_token};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use pulp::Simd;

/// The weights' rows in a tile.
const COLUMNS: usize = 4;
/// The terms that are summed before they are added to the result. A pair of `bf16` is one term.
const CHUNK: usize = 1024;
/// The terms of weights that stay in the second-level cache while a tile's rows, in the first, meet them all.
const BLOCK_TERMS: usize = 48 * CHUNK;
/// The bytes of weights that a task takes if it reads them only once.
const TASK_BYTES: usize = 128 << 10;
/// The bytes of weights, times the rows, that are worth handing to another thread.
const GRAIN: usize = 32 << 10;
/// Up to so many rows, the weights stream past. For more, they are taken in blocks, and half precision is converted once.
const MAX_STREAMED_ROWS: usize = 8;
/// How far ahead of streaming weights their cache lines are asked for.
const AHEAD: usize = 4096;

pub(super) struct Linear {
    level: Level,
    dense: Chain,
    /// That of the weights. Pairs count as `f32`, whose size they have.
    dtype: DType,
    in_pairs: bool,
    rows: usize,
    terms: usize,
    columns: usize,
    strides: [isize; 2],
}

/// Some rows and columns of the product, and some of their terms.
#[derive(Clone, Copy)]
struct Part {
    x: Matrix,
    weights: AnyMatrix,
    out: Matrix,
    rows: usize,
    columns: usize,
    terms: usize,
    /// Whether `out` has the sums of earlier terms.
    adds: bool,
    /// The weights to fetch meanwhile, unless they stream.
    next: Option<AnyMatrix>,
}

impl Linear {
    /// The inputs are `[rows, depth]` and `[columns, depth]`. The output is row-major `f32`.
    pub fn new(level: Level, inputs: &[Operand]) -> Self {
        let (x, weight) = (inputs[0], inputs[1]);
        let (depth, [down, across]) = (x.shape[1], [weight.strides[0], weight.strides[1]]);
        let are_whole = depth.is_multiple_of(2 * MAX_LANES) && down % 2 == 0 && across == 1;
        let in_pairs = [x.dtype, weight.dtype] == [DType::BF16; 2] && are_whole && pairs_are_faster(level);
        let dense = Chain::dense(level, x, if in_pairs { DType::BF16 } else { DType::F32 });
        let (dtype, terms, down) =
            if in_pairs { (DType::F32, depth / 2, down / 2) } else { (weight.dtype, depth, down) };
        Self {
            level,
            dense,
            dtype,
            in_pairs,
            rows: x.shape[0],
            terms,
            columns: weight.shape[0],
            strides: [down, across],
        }
    }

    fn streams(&self) -> bool {
        self.rows <= MAX_STREAMED_ROWS && self.strides[1] == 1
    }

    /// # Safety
    /// The matrices are valid for the part, and `x` has contiguous rows.
    unsafe fn by_blocks(&self, whole: Part) -> Result<()> {
        let pitch = self.terms.min(CHUNK).next_multiple_of(MAX_LANES);
        let is_copied = self.strides[1] != 1 || self.dtype.is_half();
        let scratch = is_copied.then(|| Scratch::new(whole.columns * pitch)).transpose()?;
        for terms in blocks(self.terms, CHUNK) {
            let mut weights = whole.weights.skip(0, terms.start);
            if let Some(copy) = scratch.as_ref().map(|scratch| Matrix::with_rows(scratch.start(), pitch)) {
                // SAFETY: the caller's promise, and the scratch has room.
                unsafe { copy_panel(self.level, weights, whole.columns, terms.len(), copy) };
                weights = copy.into();
            }
            let [column, term] = if terms.end < self.terms { [0, terms.end] } else { [whole.columns, 0] };
            let (x, next) = (whole.x.skip(0, terms.start), Some(whole.weights.skip(column, term)));
            // SAFETY: the caller's promise.
            unsafe { self.multiply(Part { x, weights, terms: terms.len(), adds: terms.start > 0, next, ..whole }) };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::by_blocks`], and the weights have contiguous rows.
    unsafe fn multiply(&self, part: Part) {
        #[inline(always)]
        unsafe fn run<S: Simd>(simd: S, part: Part, in_pairs: bool) {
            // SAFETY: the caller's promise. Pairs are only chosen where the processor has their instruction.
            unsafe {
                if const { S::F32_LANES == 16 } && in_pairs {
                    return by_rows::<S, Pair>(simd, part);
                }
                with_float!(part.weights.dtype, T => by_rows::<S, T>(simd, part))
            }
        }
        // SAFETY: the caller's promise.
        with_token!(self.level, |simd| unsafe { run(simd, part, self.in_pairs) })
    }
}

unsafe fn by_rows<S: Simd, T: Factor>(simd: S, mut part: Part) {
    let (tallest, next) = (if registers::<S>() >= 32 { 6 } else { 3 }, part.next);
    for turn in 0.. {
        let Some(rows) = [tallest, 4, 2, 1].into_iter().find(|&rows| rows <= tallest.min(part.rows)) else { break };
        let tiles = match rows {
            6 if const { registers::<S>() >= 32 } => tiles::<S, T, 6>,
            4 if const { registers::<S>() >= 32 } => tiles::<S, T, 4>,
            3 if const { registers::<S>() < 32 } => tiles::<S, T, 3>,
            2 => tiles::<S, T, 2>,
            _ => tiles::<S, T, 1>,
        };
        // Each of the first turns fetches every fourth column of the next block. The others ask for what they have.
        part.next = next.map(|next| if turn < COLUMNS { next.skip(turn, 0) } else { part.weights });
        // SAFETY: these are parts of the matrices.
        unsafe { tiles(simd, &part) };
        part = Part { x: part.x.skip(rows, 0), out: part.out.skip(rows, 0), rows: part.rows - rows, ..part };
    }
}

/// The first rows by all columns. Each size is a function of its own, so that the compiler gives it all the registers.
unsafe fn tiles<S: Simd, T: Factor, const ROWS: usize>(simd: S, part: &Part) {
    // SAFETY: the promise of `multiply`.
    unsafe {
        T::enter(
            simd,
            #[inline(always)]
            move || {
                for columns in blocks(part.columns, COLUMNS) {
                    for terms in blocks(part.terms, CHUNK) {
                        let sums =
                            tile::<S, T, ROWS>(simd, part, [columns.start, columns.end], [terms.start, terms.end]);
                        store(sums, part.out.skip(0, columns.start), columns.len(), part.adds || terms.start > 0);
                    }
                }
            },
        )
    }
}

/// The sums of each lane, for the columns and the terms between these bounds.
#[inline(always)]
unsafe fn tile<S: Simd, T: Factor, const ROWS: usize>(
    simd: S,
    part: &Part,
    columns: [usize; 2],
    terms: [usize; 2],
) -> [[Vector<S>; COLUMNS]; ROWS] {
    let (lanes, weights) = (S::F32_LANES, part.weights.of::<T>());
    // A tile that lacks columns repeats its last.
    let starts: [_; COLUMNS] = std::array::from_fn(|at| weights.at((columns[0] + at).min(columns[1] - 1), 0));
    let rows: [_; ROWS] = std::array::from_fn(|row| part.x.at(row, 0));
    let (mut sums, whole) = ([[Vector::splat(simd, 0.0); COLUMNS]; ROWS], terms[1] - terms[1] % lanes);
    let vectors = (terms[0] / lanes..whole / lanes).map(|vector| vector * lanes);
    // SAFETY: the promise of `multiply`.
    unsafe {
        if let Some(next) = part.next {
            let (ahead, size) = (next.skip(columns[0], 0).start.0, next.dtype.size());
            for at in vectors {
                prefetch(ahead.wrapping_add(at * size));
                add_terms(&mut sums, rows, starts, at, lanes);
            }
        } else {
            let ahead = weights.at(columns[0] + COLUMNS, 0).wrapping_byte_add(AHEAD);
            for at in vectors {
                for line in 0..(COLUMNS * lanes * size_of::<T>()).div_ceil(64) {
                    prefetch(ahead.wrapping_add(COLUMNS * at).wrapping_byte_add(64 * line));
                }
                add_terms(&mut sums, rows, starts, at, lanes);
            }
        }
        if whole < terms[1] {
            add_terms(&mut sums, rows, starts, whole, terms[1] - whole);
        }
    }
    sums
}

/// Writes or adds the totals of the lanes. Every index into `sums` is a constant, or they would not stay in registers.
#[inline(always)]
unsafe fn store<S: Simd, const ROWS: usize>(
    sums: [[Vector<S>; COLUMNS]; ROWS],
    out: Matrix,
    columns: usize,
    adds: bool,
) {
    let (lanes, mut totals) = (S::F32_LANES, [[0.0; COLUMNS]; 8]);
    for turn in 0..(ROWS * COLUMNS).div_ceil(lanes) {
        let mut vectors = [sums[0][0].constant(0.0); MAX_LANES];
        for (lane, vector) in vectors.iter_mut().enumerate() {
            if lane < lanes && turn * lanes + lane < ROWS * COLUMNS {
                *vector = sums[(turn * lanes + lane) / COLUMNS][lane % COLUMNS];
            }
        }
        // SAFETY: the totals have room for whole vectors.
        unsafe { sum_lanes(&mut vectors).store(totals.as_mut_ptr().cast::<f32>().add(turn * lanes)) };
    }
    for (row, totals) in totals[..ROWS].iter().enumerate() {
        let to = out.at(row, 0);
        // SAFETY: the promise of `multiply`.
        unsafe {
            let total = |at: usize| if adds { *to.add(at) + totals[at] } else { totals[at] };
            if columns == COLUMNS {
                to.cast::<[f32; COLUMNS]>().write([total(0), total(1), total(2), total(3)]);
            } else {
                (0..columns).for_each(|at| to.add(at).write(total(at)));
            }
        }
    }
}

#[inline(always)]
unsafe fn add_terms<S: Simd, T: Factor, const ROWS: usize>(
    sums: &mut [[Vector<S>; COLUMNS]; ROWS],
    rows: [*mut f32; ROWS],
    columns: [*mut T; COLUMNS],
    at: usize,
    len: usize,
) {
    let (simd, mut factors) = (sums[0][0].simd, sums[0]);
    // SAFETY: each row and each column has `len` terms from `at` on, and `tile` has entered the instruction set.
    unsafe {
        for (factor, column) in factors.iter_mut().zip(columns) {
            *factor = T::factors_up_to(simd, column.add(at), len);
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            let element = Vector::load_up_to(simd, row.add(at), len);
            for column in 0..COLUMNS {
                sums[column] = T::add_product(sums[column], element, factors[column]);
            }
        }
    }
}

impl Kernel for Linear {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (&Self { rows, terms, columns, .. }, tiles) = (self, self.columns.div_ceil(COLUMNS));
        if rows == 0 || tiles == 0 {
            return Ok(());
        } else if terms == 0 {
            // SAFETY: the caller's promise.
            unsafe { outputs[0].cast::<f32>().write_bytes(0, rows * columns) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (x, _copy) = unsafe { self.dense.apply(inputs[0]) }?;
        let bytes = columns * terms * self.dtype.size();
        let threads = threads::tasks_for(bytes.saturating_mul(rows), GRAIN);
        let tasks = if self.streams() {
            bytes.div_ceil(TASK_BYTES)
        } else {
            (columns * terms.min(CHUNK)).div_ceil(BLOCK_TERMS)
        };
        let tasks = tasks.next_multiple_of(threads).clamp(1, tiles);
        threads::try_run(tasks, &|task| {
            let tiles = threads::share(tiles, task, tasks);
            let first = tiles.start * COLUMNS;
            let part = Part {
                x: Matrix::new(x, [terms as isize, 1]),
                weights: AnyMatrix::new(inputs[1], self.dtype, self.strides).skip(first, 0),
                out: Matrix::new(outputs[0], [columns as isize, 1]).skip(0, first),
                rows,
                columns: columns.min(tiles.end * COLUMNS) - first,
                terms,
                adds: false,
                next: None,
            };
            // SAFETY: the caller's promise, and tasks have different columns.
            unsafe {
                if self.streams() {
                    self.multiply(part);
                    return Ok(());
                }
                self.by_blocks(part)
            }
        })
    }
}
