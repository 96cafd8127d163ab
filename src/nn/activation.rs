//! Layers without parameters.

use super::Construct;
use crate::tensor::Tensor;
use crate::{Cell, Mode, ops};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident |$x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Copy, Debug, Default)]
        pub struct $name;

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, $x: &Tensor) -> Tensor {
                $body
            }
        }
    )*};
}

functions! {
    /// [`Tensor::relu`] as a layer.
    ReLU |x| x.relu();
    /// [`Tensor::gelu`], the tanh approximation, as a layer.
    GELU |x| x.gelu();
    /// [`Tensor::tanh`] as a layer.
    Tanh |x| x.tanh();
    /// [`Tensor::sigmoid`] as a layer.
    Sigmoid |x| x.sigmoid();
    /// Merges every axis but the first.
    Flatten |x| x.flatten(1, -1);
}

/// [`ops::dropout`] while training, and nothing in evaluation.
#[derive(Cell, Clone, Debug)]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

impl Dropout {
    /// `p` is the probability of *dropping* an element.
    pub fn new(p: f64) -> Self {
        Self { p, mode: Mode::default() }
    }

    /// The probability of dropping in the present mode. One that is impossible is an error in either.
    pub(super) fn probability(&self) -> f64 {
        if self.mode.is_training() || !(0.0..=1.0).contains(&self.p) { self.p } else { 0.0 }
    }
}

impl Construct for Dropout {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::dropout(x, self.probability())
    }
}
