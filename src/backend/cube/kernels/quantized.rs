//! Kernels for quantised matrices, whose blocks lie in a buffer of words as a file has them. A few rows meet the blocks in dot
//! products of bytes. For more, a stretch of the matrix at a time becomes `f32`, and takes the device's fastest product.

use super::product;
use super::rows::{Rows, Team};
use crate::backend::cube::code::record::Cause;
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType::{self, *};
use crate::dtype::blocks::{self, LEN};
use crate::error::Result;

const PART_LEN: u32 = LEN as u32;
const NIBBLES: u32 = 0x0f0f_0f0f;
/// Up to so many rows, each reads the blocks itself.
const MAX_DOT_ROWS: usize = 16;
/// The elements of the matrix that are `f32` at once.
const STRETCH: usize = 8 << 20;
/// A packed part of a row has eight words of integers, their scale, the sums of their halves and a spare word.
const PACKED_LEN: u32 = 12;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    words: Slot,
    row_bytes: Word,
    first_row: Word,
}

/// One block: the words, and the byte at which it starts.
#[derive(Clone, Copy)]
struct Block<'c>(&'c Code<'c>, Slot, Val<'c>);

impl<'c> Block<'c> {
    fn skip(self, bytes: Val<'c>) -> Self {
        Self(self.0, self.1, self.2 + bytes)
    }

    /// The word with this byte, which is shifted to be its lowest.
    fn bits(self, at: u32) -> Val<'c> {
        let at = self.2 + at;
        self.0.load(self.1, at >> 2) >> ((at & 3) << 3)
    }

    fn byte(self, at: u32) -> Val<'c> {
        self.bits(at) & 255
    }

    fn half(self, at: u32) -> Val<'c> {
        self.bits(at).low_f16()
    }

    /// So many words from an even byte on. Blocks that are whole words have them aligned.
    fn words(self, dtype: DType, at: u32, count: u32) -> Vec<Val<'c>> {
        let (first, is_split) = ((self.2 + at) >> 2, ((self.2 + at) & 2).ne(0));
        let mut words = Vec::from_iter((0..count).map(|word| self.0.load(self.1, first + word)));
        if dtype.size().is_multiple_of(4) {
            return words;
        }
        words.push(self.0.load(self.1, is_split.select(first + count, first)));
        words.windows(2).map(|pair| is_split.select(pair[0] >> 16 | pair[1] << 16, pair[0])).collect()
    }
}

/// 32 elements of a row. Each is `scale * (integer - zero) + offset`.
struct Part<'c> {
    /// Eight words of four signed bytes.
    integers: Vec<Val<'c>>,
    zero: u32,
    /// For the first and the second half.
    scales: [Val<'c>; 2],
    offset: Option<Val<'c>>,
}

fn signed_byte(word: Val, byte: u32) -> Val {
    (word >> (8 * byte) & 255 ^ 128).convert(F32) - 128
}

impl<'c> Part<'c> {
    fn element(&self, at: u32) -> Val<'c> {
        let scaled = self.scales[at as usize / 16] * (signed_byte(self.integers[at as usize / 4], at % 4) - self.zero);
        self.offset.map_or(scaled, |offset| scaled + offset)
    }
}

impl Matrix {
    fn new(call: &mut Call, view: &View, first_row: usize) -> Self {
        let [_, columns] = blocks::matrix(view.shape.iter().copied());
        let words = call.input(&View::dense(view.buffer, U32, &[]));
        let [row_bytes, first_row] = [view.dtype.row_bytes(columns), first_row].map(|number| call.word(number));
        Self { dtype: view.dtype, words, row_bytes, first_row }
    }

    fn part<'c>(&self, code: &'c Code, row: Val<'c>, part: Val<'c>) -> Part<'c> {
        let (dtype, parts) = (self.dtype, (self.dtype.block_len() / LEN) as u32);
        let start = (code.word(self.first_row) + row) * code.word(self.row_bytes);
        let (block, part) = (Block(code, self.words, start + part / parts * dtype.size() as u32), part % parts);
        let (scales, offset) = match dtype {
            Q4_1 | Q5_1 => ([block.half(0); 2], Some(block.half(2))),
            Q4_K | Q5_K => {
                let [scale, least, rest] = [4, 8, 12].map(|at| block.skip(part & 3).byte(at));
                let six_bits =
                    |value: Val<'c>, low: Val<'c>| part.lt(4).select(value & 63, value >> 6 << 4 | low).convert(F32);
                ([block.half(0) * six_bits(scale, rest & 15); 2], Some(-(block.half(2) * six_bits(least, rest >> 4))))
            }
            Q6_K => ([192, 193].map(|at| block.half(208) * signed_byte(block.skip(part * 2).bits(at), 0)), None),
            _ => ([block.half(0); 2], None),
        };
        // Of eight words, the bits of each byte from `shift` on.
        let fields = |block: Block<'c>, at: u32, shift: Val<'c>, mask: u32| {
            Vec::from_iter(block.words(dtype, at, 8).into_iter().map(|word| word >> shift.low() & mask))
        };
        let nibbles = |at: u32| {
            let words = block.words(dtype, at, 4);
            Vec::from_iter((0..8).map(|word| words[word % 4] >> (word as u32 / 4 * 4) & NIBBLES))
        };
        // The product spreads four neighbouring bits over four bytes.
        let fifths = |at: u32| {
            let bits = block.words(dtype, at, 1)[0];
            Vec::from_iter((0..8u32).map(|word| ((bits >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101))
        };
        let paired = |at: u32| fields(block.skip(part / 2 * PART_LEN), at, (part & 1) << 2, NIBBLES);
        let joined = |low: Vec<Val<'c>>, high: Vec<Val<'c>>| {
            Vec::from_iter(low.into_iter().zip(high).map(|(low, high)| low | high << 4))
        };
        let (integers, zero) = match dtype {
            Q8_0 => (block.words(dtype, 2, 8), 0),
            Q4_0 => (nibbles(2), 8),
            Q4_1 => (nibbles(4), 0),
            Q5_0 => (joined(nibbles(6), fifths(2)), 16),
            Q5_1 => (joined(nibbles(8), fifths(4)), 0),
            Q4_K => (paired(16), 0),
            Q5_K => (joined(paired(48), fields(block, 16, part, 0x0101_0101)), 0),
            _ => {
                let low = fields(block.skip((part / 4 * 2 + (part & 1)) * PART_LEN), 0, (part & 2) << 1, NIBBLES);
                (joined(low, fields(block.skip(part / 4 * PART_LEN), 128, (part & 3) << 1, 0x0303_0303)), 32)
            }
        };
        Part { integers, zero, scales, offset }
    }
}

/// `out` gets all rows of `matrix` as `f32`, or those at some indices.
pub fn rows(schedule: &mut Schedule, matrix: &View, indices: Option<&View>, out: &View) -> Result<()> {
    rows_from(schedule, matrix, 0, indices, out)
}

/// The same, of the rows from `first` on.
fn rows_from(schedule: &mut Schedule, matrix: &View, first: usize, indices: Option<&View>, out: &View) -> Result<()> {
    let [rows, columns] = blocks::matrix(matrix.shape.iter().copied());
    let mut call = Call::new(schedule, out.len());
    let program = Dequantize {
        out: call.output(out),
        matrix: Matrix::new(&mut call, matrix, first),
        indices: indices.map(|view| (call.input(view), call.word(view.strides[0]))),
        sizes: [rows, columns, columns.div_ceil(LEN).max(1)].map(|size| call.word(size)),
    };
    call.launch(program, indices.map_or(rows, View::len) * columns.div_ceil(LEN).max(1))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Dequantize {
    out: Slot,
    matrix: Matrix,
    /// With their stride.
    indices: Option<(Slot, Word)>,
    /// The matrix's rows and columns, and the parts of a row.
    sizes: [Word; 3],
}

impl Program for Dequantize {
    fn write(&self, code: &Code) {
        let [rows, columns, parts] = self.sizes.map(|size| code.word(size));
        code.each(|task| {
            let (place, part) = (task / parts, task % parts);
            let (mut row, mut is_valid) = (place, place.lt(rows));
            if let Some((indices, stride)) = self.indices {
                let index = code.load(indices, place * code.word(stride));
                (row, is_valid) = (index.bits().as_index(), index.bits().lt(rows.convert(index.ty).bits()));
                code.report(!is_valid, Cause::Index { index, size: rows, axis: code.index(0) });
            }
            code.when(is_valid & columns.gt(0), || {
                let elements = self.matrix.part(code, row, part);
                for at in 0..PART_LEN {
                    let column = part * PART_LEN + at;
                    code.when(column.lt(columns), || {
                        code.store(self.out, place * columns + column, elements.element(at))
                    });
                }
            });
        });
    }
}

/// `out` gets `x`, rounded to 8 bits as on the host, times the transpose of `weight`.
pub fn linear(schedule: &mut Schedule, x: &View, weight: &View, out: &View) -> Result<()> {
    let (rows, depth, parts) = (x.shape[0], x.shape[1], x.shape[1].div_ceil(LEN));
    let (columns, packs) = (out.shape[1], rows <= MAX_DOT_ROWS || depth == 0);
    let (dtype, len) = if packs { (U32, PACKED_LEN as usize) } else { (F32, LEN) };
    let rounded = schedule.scratch(dtype, &[rows, parts * len])?;
    let mut call = Call::new(schedule, x.len());
    let program = RoundParts {
        slots: [call.blank(&rounded), call.input(x)],
        strides: [0, 1].map(|axis| call.word(x.strides[axis])),
        sizes: [depth, parts].map(|size| call.word(size)),
        packs,
    };
    call.launch(program, rows * parts)?;

    if !packs {
        let step = (STRETCH.min(schedule.device.max_bytes as usize / 8) / depth).max(1);
        return (0..columns).step_by(step).try_for_each(|first| {
            schedule.scoped(|schedule| {
                let count = step.min(columns - first);
                let stretch = schedule.scratch(F32, &[count, depth])?;
                rows_from(schedule, &View { shape: stretch.shape.clone(), ..weight.clone() }, first, None, &stretch)?;
                let (left, out) = (rounded.span(1, 0, 1, depth), out.span(1, first as i64, 1, count));
                product::multiply(schedule, &left, &stretch.permuted(&[1, 0]), &out)
            })
        });
    }
    // A part is as much work as four elements of another row kernel.
    let team = Team::new(schedule, 4 * parts, 1)?;
    let mut call = Call::new(schedule, out.len().saturating_mul(depth));
    let program = QuantizedProduct {
        slots: [call.output(out), call.bind(&rounded, 4, false)],
        weight: Matrix::new(&mut call, weight, 0),
        columns: call.word(columns),
        rows: team.rows(&mut call, parts),
    };
    call.launch(program, team.tasks(out.len()))
}

/// Writes each part packed, or each element as its integer times its part's scale. Zeros follow the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct RoundParts {
    slots: [Slot; 2],
    strides: [Word; 2],
    /// The elements and the parts of a row.
    sizes: [Word; 2],
    packs: bool,
}

impl Program for RoundParts {
    fn write(&self, code: &Code) {
        let ([rounded, x], [depth, parts]) = (self.slots, self.sizes.map(|size| code.word(size)));
        let ([row_stride, stride], all) =
            (self.strides.map(|stride| code.word(stride)), code.up_to(code.index(PART_LEN)));
        code.each(|task| {
            let element = |at| {
                let column = task % parts * PART_LEN + at;
                code.load_if(column.lt(depth), x, task / parts * row_stride + column * stride)
            };
            let [peak] = code.fold(all, [code.float(F32, 0.0)], |at, [peak]| {
                [peak.larger(element(at).abs()).or_nan(element(at)).or_nan(peak)]
            });
            let inverse = peak.ge(127.0 * f64::from(f32::MIN_POSITIVE)).select(peak.like(127) / peak, 0);
            let is_finite = !(peak.is_nan() | peak.is_infinite());
            let scale = is_finite.select(peak / 127, f64::NAN);
            let integer = |at| is_finite.select((element(at) * inverse).round(), 0);
            if !self.packs {
                return code.repeat(all[0], all[1], all[2], |at| {
                    code.store(rounded, task * PART_LEN + at, integer(at) * scale)
                });
            }
            let (first, zero) = (task * PACKED_LEN, code.float(F32, 0.0));
            code.store(rounded, first + 8, scale.bits());
            code.repeat(code.index(0), code.index(2), code.index(1), |half| {
                let [sum] = code.fold([half * 4, half * 4 + 4, code.index(1)], [zero], |word, [sum]| {
                    let integers = [0u32, 1, 2, 3].map(|byte| integer(word * 4 + byte));
                    let byte = |at: u32| (integers[at as usize].convert(I32).bits() & 255) << (8 * at);
                    code.store(rounded, first + word, byte(0) | byte(1) | byte(2) | byte(3));
                    [integers.into_iter().fold(sum, |sum, integer| sum + integer)]
                });
                code.store(rounded, first + 9 + half, sum.bits());
            });
        });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct QuantizedProduct {
    slots: [Slot; 2],
    weight: Matrix,
    columns: Word,
    /// A row for each result, with a column for each part.
    rows: Rows,
}

impl Program for QuantizedProduct {
    fn write(&self, code: &Code) {
        let ([out, rounded], columns) = (self.slots, code.word(self.columns));
        self.rows.each(code, |row| {
            let sum = row.sum(1, |part| {
                let weight = self.weight.part(code, row.index % columns, part);
                let first = (row.index / columns * row.columns + part) * (PACKED_LEN / 4);
                let vectors = [0u32, 1, 2].map(|vector| code.load(rounded, first + vector).lanes());
                let [scale, sums @ ..] = [0, 1, 2].map(|at| vectors[2][at].reinterpret(F32));
                let half = |half: usize| {
                    let terms = weight.integers[4 * half..].iter().zip(&vectors[half]);
                    let dot =
                        terms.fold(code.integer(I32, 0), |sum, (&left, &right)| sum.add_byte_products(left, right));
                    let scaled = (dot.convert(F32) - sums[half] * weight.zero) * weight.scales[half];
                    weight.offset.map_or(scaled, |offset| scaled + offset * sums[half])
                };
                (half(0) + half(1)) * scale
            });
            row.once(|| code.store(out, row.index, sum));
        });
    }
}
