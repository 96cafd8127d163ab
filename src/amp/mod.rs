//! Mixed precision. Parameters stay `f32`, and are cast on their way into the operations that a [`Policy`] runs in half
//! precision, so their gradients and their updates are `f32` too.
//!
//! ```
//! # use sporecast::prelude::*;
//! let (net, x) = (nn::Dense::new(4, 2), Tensor::randn([3, 4]));
//! let policy = amp::Policy::new(amp::Level::Auto, DType::BF16);
//! assert_eq!(amp::autocast(policy, || net.call(&x)).dtype(), DType::BF16);
//! assert_eq!(amp::autocast(policy, || net.call(&x).softmax(-1)).dtype(), DType::F32);
//! ```

mod scaler;

pub use crate::ops::precision::{Level, Operations, Policy};
pub use scaler::LossScaler;

use crate::cell::Parts;
use crate::jit::{Dispatch, Site};
use crate::ops::precision::SCOPE;
use crate::{Argument, Cell, CellSettings, Construct, DType, Output, Tensor, Walk};

/// Runs `function` with this thread's operations following the policy. Scopes nest, and the innermost counts. The
/// backward pass uses the types of the forward one, wherever the gradient call is.
pub fn autocast<R>(policy: Policy, function: impl FnOnce() -> R) -> R {
    SCOPE.during(Some(policy).filter(|policy| *policy != Policy::new(Level::O0, policy.dtype)), function)
}

/// A cell that calls `cell` inside [`autocast`], and gives its half-precision results as `f32`. The parameters keep their
/// names.
pub fn auto_mixed_precision<C: Cell>(cell: C, policy: Policy) -> AutoCast<C> {
    AutoCast { cell, policy, settings: CellSettings::new() }
}

/// What [`auto_mixed_precision`] gives. It dereferences to the cell.
#[derive(Clone, Debug)]
pub struct AutoCast<C> {
    cell: C,
    policy: Policy,
    settings: CellSettings,
}

impl<C> std::ops::Deref for AutoCast<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.cell
    }
}

impl<C: Cell> Argument for AutoCast<C> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        walk.field("policy", &self.policy);
        self.cell.walk(walk);
        self.settings.walk(walk);
    }
}

impl<C: Cell> Cell for AutoCast<C> {
    fn own_settings(&self) -> Option<&CellSettings> {
        Some(&self.settings)
    }
}

impl<C> Dispatch for AutoCast<C> {
    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

impl<In: Argument + ?Sized + 'static, Out: Output, C: Construct<In, Out>> Construct<In, Out> for AutoCast<C> {
    fn construct(&self, input: &In) -> Out {
        in_precision(self.policy, || self.cell.call(input))
    }
}

/// As [`autocast`], with `f32` in the place of half precision in the result.
pub(crate) fn in_precision<Out: Output>(policy: Policy, function: impl FnOnce() -> Out) -> Out {
    let parts = Parts::of(&autocast(policy, function));
    let widened = |tensor: &Tensor| {
        if tensor.dtype().is_half() && policy.level != Level::O0 { tensor.cast(DType::F32) } else { tensor.clone() }
    };
    parts.with(parts.tensors().map(widened)).build()
}
