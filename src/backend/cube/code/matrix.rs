//! NVIDIA's matrix instructions, as products of 16 x 16 squares that the 32 lanes of a plane hold together. The layouts
//! are those of `mma.m16n8k16` and `ldmatrix` in the PTX manual.
//!
//! Lane `4 * g + t` has four pairs of neighbours. Pair `p` is in row `g + 8 * (p % 2)`, from column `2 * t + 8 * (p / 2)` on.

use super::{Code, Shared, Val, vector_type};
use crate::dtype::DType::{self, F32, U32};
use cubecl::frontend::{assign, reinterpret_value};
use cubecl::ir::dialect::matrix::{LdMatrixOp, MmaManualOp};
use cubecl::ir::prelude::Value;
use cubecl::ir::read_value;
use cubecl::ir::types::{ArrayType, matrix::MatrixShape};

pub const PLANE: u32 = 32;
/// The side of a square.
pub const SQUARE: u32 = 16;

/// A lane's pairs of a half-precision factor, each in a word. Its columns are the depth.
pub type Square<'c> = [Val<'c>; 4];

/// Which factor a square is.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Left,
    Right,
}

impl<'c> Code<'c> {
    pub fn lane(&self) -> Val<'_> {
        self.unit() % PLANE
    }

    /// The row and the first column of this lane's pair in a square.
    pub fn pair_place(&self, pair: usize) -> [Val<'_>; 2] {
        let (lane, pair) = (self.lane(), pair as u32);
        [lane / 4 + pair % 2 * 8, lane % 4 * 2 + pair / 2 * 8]
    }

    /// Two `f32`, rounded to half precision, as a word.
    pub fn pack(&'c self, dtype: DType, pair: [Val<'c>; 2]) -> Val<'c> {
        #[cfg(test)]
        if self.exchange.is_some() {
            return super::emulation::pack(dtype, pair);
        }
        let halves = self.vector(&pair).convert(dtype).value;
        self.val(reinterpret_value(self.scope, halves, vector_type(self.scope, U32, 1)), U32, 1)
    }

    /// Loads a square from shared vectors of eight elements. `place` gives the index of a row's first or second vector.
    pub fn load_square(
        &'c self,
        shared: Shared,
        (side, is_transposed): (Side, bool),
        place: impl Fn(Val<'c>, Val<'c>) -> Val<'c>,
    ) -> Square<'c> {
        // Each eight lanes name the rows of one 8 x 8 block. `mma` takes a factor in consecutive registers, so the
        // blocks of a right one are loaded across first.
        let (lane, block) = (self.lane(), self.lane() / 8);
        let goes_across = is_transposed != (side == Side::Right);
        let [down, across] = if goes_across { [block / 2, block % 2] } else { [block % 2, block / 2] };
        let [a, b, c, d] = self.load_blocks(shared, place(down * 8 + lane % 8, across), is_transposed);
        if side == Side::Right { [a, c, b, d] } else { [a, b, c, d] }
    }

    fn load_blocks(&'c self, shared: Shared, row: Val<'c>, is_transposed: bool) -> [Val<'c>; 4] {
        #[cfg(test)]
        if let Some(exchange) = self.exchange {
            return self.emulate_load(exchange, shared, row, is_transposed);
        }
        let (row, words) = (self.pointer(shared.0, row), self.four(U32));
        self.scope.register(&LdMatrixOp::new(self.scope.ctx_mut(), row, words, 4usize, is_transposed));
        self.read_four(words, U32)
    }

    /// Adds the product of each left square with the transpose of each right one to eight `sums`, which are pairs too.
    /// All units of the cube must come here.
    pub fn multiply(&'c self, dtype: DType, left: &[Square<'c>], right: &[Square<'c>], sums: &mut [Val<'c>]) {
        #[cfg(test)]
        if let Some(exchange) = self.exchange {
            return self.emulate_products(exchange, dtype, [left, right], sums);
        }
        let pair_type = vector_type(self.scope, dtype, 2);
        // CubeCL's compiler takes only arrays that have been read from a variable.
        let array = |element, values: Vec<Value>| {
            let array = self.scope.create_local_mut(ArrayType::get(self.scope.ctx(), element, values.len()), None);
            for (at, value) in (0..).zip(values) {
                assign::expand_element(self.scope, value.into(), self.pointer(array, self.index(at)).into());
            }
            read_value(self.scope, array)
        };
        let factor = |words: &[Val]| {
            array(pair_type, words.iter().map(|word| reinterpret_value(self.scope, word.value, pair_type)).collect())
        };
        let left = Vec::from_iter(left.iter().map(|square| factor(square)));
        let right = Vec::from_iter(right.iter().flat_map(|&[a, b, c, d]| [factor(&[a, c]), factor(&[b, d])]));
        let factors = left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b)));
        for ((a, b), sums) in factors.zip(sums.chunks_mut(4)) {
            let before = array(vector_type(self.scope, F32, 1), sums.iter().map(|sum| sum.value).collect());
            let (after, shape) = (self.four(F32), MatrixShape { m: 16, n: 8, k: 16 });
            self.scope.register(&MmaManualOp::new(self.scope.ctx_mut(), a, b, before, after, shape));
            sums.copy_from_slice(&self.read_four(after, F32));
        }
    }

    fn four(&self, ty: DType) -> Value {
        self.scope.create_local_mut(ArrayType::get(self.scope.ctx(), vector_type(self.scope, ty, 1), 4), None)
    }

    fn read_four(&self, array: Value, ty: DType) -> [Val<'_>; 4] {
        [0, 1, 2, 3].map(|at| self.val(read_value(self.scope, self.pointer(array, self.index(at))), ty, 1))
    }
}
