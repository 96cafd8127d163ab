//! The activation functions that are made of others. Each is finite for finite elements.

use super::where_;
use crate::error::ensure;
use crate::shape::Axis;
use crate::tensor::{Tensor, operation};

macro_rules! activations {
    ($($(#[$doc:meta])* $name:ident($($setting:ident)?) |$x:ident| $body:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self $(, $setting: f64)?) -> Tensor {
                operation(stringify!($name), &[self], || self.in_full_precision(|$x| Ok($body)))
            }
        )*}
    };
}

activations! {
    /// `x * sigmoid(x)`.
    #[doc(alias = "swish")]
    silu() |x| x * x.sigmoid();
    /// `log(1 + e^x)`.
    softplus() |x| where_(&x.gt(0), x, 0) + where_(&x.gt(0), -x, x).exp().log1p();
    /// `log(sigmoid(x))`.
    log_sigmoid() |x| -(-x).softplus();
    /// `x / (1 + |x|)`.
    softsign() |x| x / (x.abs() + 1);
    /// `x * tanh(softplus(x))`.
    mish() |x| x * x.softplus().tanh();
    /// `x` where it is positive, and `slope * x` elsewhere.
    leaky_relu(slope) |x| where_(&x.gt(0), x, x * slope);
    /// `x` where it is positive, and `alpha * (e^x - 1)` elsewhere.
    elu(alpha) |x| where_(&x.gt(0), x, x.expm1() * alpha);
    /// The scaled [`elu`](Self::elu) that keeps a mean of 0 and a variance of 1.
    selu() |x| x.elu(1.673_263_242_354_377_2) * 1.050_700_987_355_480_5;
    /// `min(max(x, 0), 6)`. Its gradient at both bounds is 0.
    relu6() |x| where_(&x.ge(6), 6, x.relu());
    /// `relu6(x + 3) / 6`.
    hardsigmoid() |x| (x + 3).relu6() / 6;
    /// `x * hardsigmoid(x)`.
    hardswish() |x| x * x.hardsigmoid();
}

impl Tensor {
    /// The first half of an axis times the sigmoid of the second.
    #[track_caller]
    pub fn glu(&self, axis: impl Axis) -> Tensor {
        operation("glu", &[self], || {
            let (_, size) = self.axis(axis)?;
            let half = self.dim(axis) / 2;
            ensure!(half * 2 == self.dim(axis), Shape, "the axis must have an even size, not {size}");
            Ok(self.narrow(axis, 0, half) * self.narrow(axis, half, half).sigmoid())
        })
    }
}
