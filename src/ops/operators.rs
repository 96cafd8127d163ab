//! Rust's operators on tensors.

use super::Operand;
use super::binary::arithmetic;
use crate::ir::{Binary, Unary};
use crate::tensor::Tensor;
use std::ops;

macro_rules! operators {
    ($($trait:ident $method:ident, $assign:ident $assign_method:ident, $binary:ident $(, $left:ty)*;)*) => {$(
        operators!(@any $trait $method $binary Tensor, &Tensor);
        $(operators!(@left $trait $method $binary $left: Tensor, &Tensor);)*

        impl<T: Operand> ops::$assign<T> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = ops::$trait::$method(&*self, other);
            }
        }
    )*};
    (@any $trait:ident $method:ident $binary:ident $($tensor:ty),*) => {$(
        impl<T: Operand> ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                arithmetic(stringify!($method), Binary::$binary, [self.side(), other.side()])
            }
        }
    )*};
    (@left $trait:ident $method:ident $binary:ident $left:ty: $($tensor:ty),*) => {$(
        impl ops::$trait<$tensor> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                arithmetic(stringify!($method), Binary::$binary, [self.side(), other.side()])
            }
        }
    )*};
    (@unary $($trait:ident $method:ident for $tensor:ty),*) => {$(
        impl ops::$trait for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                self.unary(stringify!($method), Unary::$trait)
            }
        }
    )*};
}

operators! {
    Add add, AddAssign add_assign, Add, f32, f64, i32, i64, usize;
    Sub sub, SubAssign sub_assign, Sub, f32, f64, i32, i64, usize;
    Mul mul, MulAssign mul_assign, Mul, f32, f64, i32, i64, usize;
    Div div, DivAssign div_assign, Div, f32, f64, i32, i64, usize;
    Rem rem, RemAssign rem_assign, Rem, f32, f64, i32, i64, usize;
    BitAnd bitand, BitAndAssign bitand_assign, And;
    BitOr bitor, BitOrAssign bitor_assign, Or;
    BitXor bitxor, BitXorAssign bitxor_assign, Xor;
}

operators!(@unary Neg neg for Tensor, Neg neg for &Tensor, Not not for Tensor, Not not for &Tensor);

macro_rules! shifts {
    ($($trait:ident $method:ident $is_left:literal for $tensor:ty),*) => {$(
        /// A right shift keeps the sign. A negative amount counts as one of all the bits.
        impl<T: Operand> ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, amounts: T) -> Tensor {
                super::numeric::shift(stringify!($method), [self.side(), amounts.side()], $is_left)
            }
        }
    )*};
}

shifts!(Shl shl true for Tensor, Shl shl true for &Tensor, Shr shr false for Tensor, Shr shr false for &Tensor);
