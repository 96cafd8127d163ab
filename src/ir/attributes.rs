//! The settings of a heavy operation by name, which is how its kernels read them without knowing its definition.

use super::Window;
use crate::dtype::Number;
use crate::shape::{Size, Sizes};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Attribute {
    Flag(bool),
    Count(u64),
    Number(Number),
    Window(Arc<Window<Size>>),
    Shape(Sizes),
}

/// Reading one that the definition does not give, or as another type, panics.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Attributes(pub SmallVec<[(&'static str, Attribute); 3]>);

impl<const N: usize> From<[(&'static str, Attribute); N]> for Attributes {
    fn from(attributes: [(&'static str, Attribute); N]) -> Self {
        Self(attributes.into_iter().collect())
    }
}

macro_rules! readers {
    ($($method:ident -> $ty:ty: $variant:ident($value:ident) => $read:expr;)*) => {$(
        pub fn $method(&self, name: &str) -> $ty {
            match self.find(name) {
                Some(Attribute::$variant($value)) => $read,
                other => panic!("the attribute `{name}` is {other:?}, not a {}", stringify!($method)),
            }
        }
    )*};
}

impl Attributes {
    pub fn find(&self, name: &str) -> Option<&Attribute> {
        self.0.iter().find(|attribute| attribute.0 == name).map(|attribute| &attribute.1)
    }

    readers! {
        flag -> bool: Flag(flag) => *flag;
        count -> u64: Count(count) => *count;
        number -> f64: Number(number) => number.to_f64();
        window -> &Window<Size>: Window(window) => window;
    }
}
