//! Plain kernels for quantised matrices, whose blocks lie in a buffer of words as a file has them.

use super::rows::{Rows, Team};
use crate::backend::cube::code::record::Cause;
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType::{self, *};
use crate::dtype::blocks::{self, LEN};
use crate::error::Result;

const PART_LEN: u32 = LEN as u32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    words: Slot,
    row_bytes: Word,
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

    fn signed(self, at: u32) -> Val<'c> {
        (self.byte(at) ^ 128).convert(F32) - 128
    }

    fn half(self, at: u32) -> Val<'c> {
        self.bits(at).low_f16()
    }
}

impl Matrix {
    fn new(call: &mut Call, view: &View) -> Self {
        let [_, columns] = blocks::matrix(view.shape.iter().copied());
        let words = call.input(&View::dense(view.buffer, U32, &[]));
        Self { dtype: view.dtype, words, row_bytes: call.word(view.dtype.row_bytes(columns)) }
    }

    /// What gives each of the 32 elements in a part of a row.
    fn part<'c>(&self, code: &'c Code, row: Val<'c>, part: Val<'c>) -> impl Fn(u32) -> Val<'c> + use<'c> {
        let (dtype, parts) = (self.dtype, (self.dtype.block_len() / LEN) as u32);
        let block = Block(code, self.words, row * code.word(self.row_bytes) + part / parts * dtype.size() as u32);
        let part = part % parts;
        let (scales, offset) = match dtype {
            Q4_1 | Q5_1 => ([block.half(0); 2], Some(block.half(2))),
            Q4_K | Q5_K => {
                let [scale, least, rest] = [4, 8, 12].map(|at| block.skip(part & 3).byte(at));
                let six_bits =
                    |own: Val<'c>, low: Val<'c>| part.lt(4).select(own & 63, own >> 6 << 4 | low).convert(F32);
                ([block.half(0) * six_bits(scale, rest & 15); 2], Some(-(block.half(2) * six_bits(least, rest >> 4))))
            }
            Q6_K => ([192, 193].map(|at| block.half(208) * block.skip(part * 2).signed(at)), None),
            _ => ([block.half(0); 2], None),
        };
        move |at| {
            let nibble = |first: u32| block.byte(first + at % 16) >> (at / 16 * 4) & 15;
            let fifth = |first: u32| (block.byte(first + at / 8) >> (at % 8) & 1) << 4;
            let paired = |first: u32| block.skip(part / 2 * PART_LEN).byte(first + at) >> ((part & 1) << 2) & 15;
            let (unsigned, zero) = match dtype {
                Q8_0 => (block.byte(2 + at) ^ 128, 128),
                Q4_0 => (nibble(2), 8),
                Q4_1 => (nibble(4), 0),
                Q5_0 => (nibble(6) | fifth(2), 16),
                Q5_1 => (nibble(8) | fifth(4), 0),
                Q4_K => (paired(16), 0),
                Q5_K => (paired(48) | (block.byte(16 + at) >> part & 1) << 4, 0),
                _ => {
                    let low = block.skip((part / 4 * 2 + (part & 1)) * PART_LEN).byte(at) >> ((part & 2) << 1) & 15;
                    (low | (block.skip(part / 4 * PART_LEN).byte(128 + at) >> ((part & 3) << 1) & 3) << 4, 32)
                }
            };
            let scaled = scales[at as usize / 16] * (unsigned.convert(F32) - zero);
            offset.map_or(scaled, |offset| scaled + offset)
        }
    }
}

/// `out` gets all rows of `matrix` as `f32`, or those at some indices.
pub fn rows(schedule: &mut Schedule, matrix: &View, indices: Option<&View>, out: &View) -> Result<()> {
    let [rows, columns] = blocks::matrix(matrix.shape.iter().copied());
    let mut call = Call::new(schedule, out.len());
    let program = Dequantize {
        out: call.output(out),
        matrix: Matrix::new(&mut call, matrix),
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
                let element = self.matrix.part(code, row, part);
                for at in 0..PART_LEN {
                    let column = part * PART_LEN + at;
                    code.when(column.lt(columns), || code.store(self.out, place * columns + column, element(at)));
                }
            });
        });
    }
}

/// `out` gets `x`, rounded to 8 bits as on the host, times the transpose of `weight`.
pub fn linear(schedule: &mut Schedule, x: &View, weight: &View, out: &View) -> Result<()> {
    let (rows, depth, parts) = (x.shape[0], x.shape[1], x.shape[1].div_ceil(LEN));
    let rounded = schedule.scratch(F32, &[rows, parts, LEN])?;
    let mut call = Call::new(schedule, x.len());
    let program = RoundParts {
        slots: [call.blank(&rounded), call.input(x)],
        strides: [0, 1].map(|axis| call.word(x.strides[axis])),
        sizes: [depth, parts].map(|size| call.word(size)),
    };
    call.launch(program, rows * parts)?;

    let team = Team::new(schedule, parts, 1)?;
    let mut call = Call::new(schedule, out.len().saturating_mul(depth));
    let program = QuantizedProduct {
        slots: [call.output(out), call.input(&rounded)],
        weight: Matrix::new(&mut call, weight),
        columns: call.word(out.shape[1]),
        rows: team.rows(&mut call, parts),
    };
    call.launch(program, team.tasks(out.len()))
}

/// Writes each element as its integer times its part's scale, and zeros after the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct RoundParts {
    slots: [Slot; 2],
    strides: [Word; 2],
    /// The elements and the parts of a row.
    sizes: [Word; 2],
}

impl Program for RoundParts {
    fn write(&self, code: &Code) {
        let ([rounded, x], [depth, parts]) = (self.slots, self.sizes.map(|size| code.word(size)));
        let ([row_stride, stride], all) = (self.strides.map(|own| code.word(own)), code.up_to(code.index(PART_LEN)));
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
            code.repeat(all[0], all[1], all[2], |at| {
                let value = (element(at) * inverse).round() * (peak / 127);
                code.store(rounded, task * PART_LEN + at, is_finite.select(value, f64::NAN));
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
                let first = (row.index / columns * row.columns + part) * PART_LEN;
                let term = |at| weight(at) * code.load(rounded, first + at);
                (1..PART_LEN).fold(term(0), |sum, at| sum + term(at))
            });
            row.once(|| code.store(out, row.index, sum));
        });
    }
}
