//! The typed values of a GGUF file's header.

use serde::{Deserialize, Serialize};

macro_rules! values {
    ($($variant:ident($ty:ty) $code:literal,)*) => {
        /// A value among the metadata of a GGUF file. Readers such as llama.cpp insist on the very type of each.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Metadata {
            $(#[doc = concat!("A `", stringify!($ty), "`.")] $variant($ty),)*
            /// True or false.
            Bool(bool),
            /// Text.
            String(String),
            /// A string that is not UTF-8, as some vocabularies have.
            Bytes(Vec<u8>),
            /// Values of one type.
            Array(Vec<Metadata>),
        }

        impl Metadata {
            /// The file's number for its type.
            pub(super) fn code(&self) -> u32 {
                match self {
                    $(Self::$variant(_) => $code,)*
                    Self::Bool(_) => BOOL,
                    Self::String(_) | Self::Bytes(_) => STRING,
                    Self::Array(_) => ARRAY,
                }
            }

            /// The size of a number of this type, and what makes one of its bytes.
            pub(super) fn number_reader(code: u32) -> Option<(usize, fn(&[u8]) -> Self)> {
                match code {
                    $($code => Some((size_of::<$ty>(), |bytes| Self::$variant(bytemuck::pod_read_unaligned(bytes)))),)*
                    BOOL => Some((1, |bytes| Self::Bool(bytes[0] != 0))),
                    _ => None,
                }
            }

            /// The bytes of a number, a bool or a string.
            pub(super) fn bytes(&self) -> &[u8] {
                match self {
                    $(Self::$variant(number) => bytemuck::bytes_of(number),)*
                    Self::Bool(truth) => bytemuck::bytes_of(truth),
                    Self::String(text) => text.as_bytes(),
                    Self::Bytes(bytes) => bytes,
                    Self::Array(_) => &[],
                }
            }

            /// A number of any type.
            pub fn as_f64(&self) -> Option<f64> {
                match *self {
                    $(Self::$variant(number) => Some(num_traits::AsPrimitive::as_(number)),)*
                    _ => None,
                }
            }

            /// A whole number of any type, if it is not negative.
            pub fn as_usize(&self) -> Option<usize> {
                match *self {
                    $(Self::$variant(number) => num_traits::cast(number).filter(|_| self.as_f64().is_some_and(|number| number.fract() == 0.0)),)*
                    _ => None,
                }
            }
        }

        $(impl From<$ty> for Metadata {
            fn from(number: $ty) -> Self {
                Self::$variant(number)
            }
        })*
    };
}

const BOOL: u32 = 7;
pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;

values! {
    U8(u8) 0, I8(i8) 1, U16(u16) 2, I16(i16) 3, U32(u32) 4, I32(i32) 5, F32(f32) 6, U64(u64) 10, I64(i64) 11, F64(f64) 12,
}

impl Metadata {
    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The values of an array.
    pub fn as_array(&self) -> Option<&[Metadata]> {
        if let Self::Array(values) = self { Some(values) } else { None }
    }
}

impl From<bool> for Metadata {
    fn from(truth: bool) -> Self {
        Self::Bool(truth)
    }
}

impl From<&str> for Metadata {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl<T: Into<Metadata>> FromIterator<T> for Metadata {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self::Array(values.into_iter().map(Into::into).collect())
    }
}
