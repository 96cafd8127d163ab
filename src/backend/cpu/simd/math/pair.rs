//! Several vectors that go through a function step by step together. The long functions wait on their own results
//! more than they compute, and the processor fills those waits only with work that is close by in the code.

use crate::backend::cpu::simd::Vector;
use pulp::Simd;
use std::ops::{Add, Div, Mul, Sub};

#[derive(Clone, Copy)]
pub(crate) struct Pair<V>(pub V, pub V);

/// Declares [`Lanes`] from methods of [`Vector`]: first those that take vectors, then those that take a number.
macro_rules! lanes {
    ($($method:ident($($operand:ident),*)),*; $($numeric:ident($number:ty)),*) => {
        /// A [`Vector`] or a [`Pair`]. The methods are those of a vector.
        pub(crate) trait Lanes:
            Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
        {
            $(fn $method(self, $($operand: Self),*) -> Self;)*
            $(fn $numeric(self, number: $number) -> Self;)*
        }

        impl<S: Simd> Lanes for Vector<S> {
            $(#[inline(always)]
            fn $method(self, $($operand: Self),*) -> Self {
                Vector::$method(self, $($operand),*)
            })*

            $(#[inline(always)]
            fn $numeric(self, number: $number) -> Self {
                Vector::$numeric(self, number)
            })*
        }

        impl<V: Lanes> Lanes for Pair<V> {
            $(#[inline(always)]
            fn $method(self, $($operand: Self),*) -> Self {
                Self(self.0.$method($($operand.0),*), self.1.$method($($operand.1),*))
            })*

            $(#[inline(always)]
            fn $numeric(self, number: $number) -> Self {
                Self(self.0.$numeric(number), self.1.$numeric(number))
            })*
        }
    };
}

lanes! {
    abs(), at_least(bound), at_most(bound), copy_sign(other), mul_add(factor, addend), if_less(bound, then, otherwise);
    constant(f32), shift_left(u32)
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<V: Lanes> $trait for Pair<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0), self.1.$method(other.1))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
