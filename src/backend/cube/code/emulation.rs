//! The matrix instructions in plain ones, so that tests can run the kernels for tensor cores on any device.

use super::{Code, Header, PLANE, Shared, Square, Val};
use crate::dtype::DType::{self, BF16, F32, U32};
use cubecl::ir::Scope;

/// The words that each unit puts up at once.
const WORDS: u32 = 16;

pub(super) fn exchange(scope: &Scope, header: &Header) -> Option<Shared> {
    header.emulates_matrix_instructions.then(|| Shared::new(scope, U32, 1, header.units * WORDS))
}

pub(super) fn pack<'c>(dtype: DType, pair: [Val<'c>; 2]) -> Val<'c> {
    let [low, high] = pair.map(|number| {
        let number = number.settled(dtype);
        if dtype == BF16 {
            return number.bits() >> 16;
        }
        let size = number.abs();
        let normal = ((size.bits() >> 13) - (112 << 10)).smaller(0x7c00) | number.is_nan().count();
        size.lt(2f64.powi(-14)).select((size * 2f64.powi(24)).convert(U32), normal) | number.bits() >> 31 << 15
    });
    low | high << 16
}

fn unpack(dtype: DType, word: Val) -> [Val; 2] {
    [word, word >> 16].map(|bits| if dtype == BF16 { (bits << 16).reinterpret(F32) } else { bits.low_f16() })
}

impl<'c> Code<'c> {
    pub(super) fn emulate_load(
        &'c self,
        exchange: Shared,
        shared: Shared,
        row: Val<'c>,
        is_transposed: bool,
    ) -> Square<'c> {
        for (at, word) in (0u32..).zip(self.read(shared, row).lanes()) {
            self.write(exchange, self.unit() * WORDS + at, word);
        }
        self.barrier();
        let (plane, [row, column]) = (self.unit() / PLANE * PLANE, self.pair_place(0));
        let blocks = [0u32, 8, 16, 24].map(|first| {
            let word = |row: Val<'c>, column: Val<'c>| self.read(exchange, (plane + first + row) * WORDS + column / 2);
            let element = |column| word(column, row) >> (row % 2 * 16) & 0xffff;
            if is_transposed { element(column) | element(column + 1) << 16 } else { word(row, column) }
        });
        self.barrier();
        blocks
    }

    pub(super) fn emulate_products(
        &'c self,
        exchange: Shared,
        dtype: DType,
        [left, right]: [&[Square<'c>]; 2],
        sums: &mut [Val<'c>],
    ) {
        let (plane, room) = (self.unit() / PLANE * PLANE, WORDS as usize / 4 - left.len());
        for (first, chunk) in (0..).step_by(room).zip(right.chunks(room)) {
            for (at, &word) in (0u32..).zip(left.iter().chain(chunk).flatten()) {
                self.write(exchange, self.unit() * WORDS + at, word);
            }
            self.barrier();
            let squares = (0..left.len()).flat_map(|a| (0..chunk.len()).map(move |b| (a, b)));
            let places = Vec::from_iter(squares.flat_map(|(a, b)| (0..8).map(move |at| (a, b, at))));
            let index = |&(a, b, at): &(usize, usize, usize)| (a * right.len() + first + b) * 8 + at;
            let before = Vec::from_iter(places.iter().map(|place| sums[index(place)]));
            let after = self.fold_all(self.up_to(self.index(8)), &before, |depth, sums| {
                let read = |square: usize, row: Val<'c>| {
                    let (lane, pair) = (row % 8 * 4 + depth % 4, row / 8 + depth / 4 * 2);
                    unpack(dtype, self.read(exchange, (plane + lane) * WORDS + pair + 4 * square as u32))
                };
                let rows =
                    Vec::from_iter((0..left.len()).map(|a| [0, 1].map(|pair| read(a, self.pair_place(pair)[0]))));
                let column = |b, at: usize| read(left.len() + b, self.pair_place(at / 2 * 2)[1] + at as u32 % 2);
                let columns = Vec::from_iter((0..chunk.len()).map(|b| [0, 1, 2, 3].map(|at| column(b, at))));
                let add = |(&(a, b, at), sum): (&(usize, usize, usize), Val<'c>)| {
                    let (row, column) = (rows[a][at / 2 % 2], columns[b][at / 4 * 2 + at % 2]);
                    row[1].mul_add(column[1], row[0].mul_add(column[0], sum))
                };
                places.iter().zip(sums).map(add).collect()
            });
            places.iter().zip(after).for_each(|(place, sum)| sums[index(place)] = sum);
            self.barrier();
        }
    }
}
