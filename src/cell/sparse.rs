//! Sparse tensors as arguments and results of compiled code.

use super::{Argument, Output, Parts, Walk};
use crate::sparse::{COOTensor, CSRTensor, RowTensor};

macro_rules! fields {
    ($($ty:ident: $($field:tt),+;)*) => {$(
        impl Argument for $ty {
            fn walk(&self, walk: &mut Walk<'_>) {
                $(walk.field(stringify!($field), &self.$field);)+
            }
        }

        impl Output for $ty {
            fn take_apart(&self, parts: &mut Parts) {
                $(self.$field.take_apart(parts);)+
            }

            fn put_together(parts: &mut Parts) -> Self {
                Self { $($field: Output::put_together(parts)),+ }
            }
        }
    )*};
}

fields! {
    COOTensor: rows, columns, values, sizes;
    CSRTensor: entries;
    RowTensor: indices, values, len;
}
