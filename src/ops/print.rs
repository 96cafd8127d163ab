//! Printing that compiled code repeats.

use crate::ir::Op;
use crate::tensor::{Tensor, apply, operation};

/// Writes a label and a tensor to standard output, and gives the tensor back. Unlike `println!` it is part of a
/// compiled graph, and prints on every call and at every step of a loop. It waits for the device.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn energy(x: &Tensor) -> Tensor {
///     ops::print("squares", &x.square()).sum_all()
/// }
///
/// energy(&Tensor::arange(3)).check()?; // squares: [0, 1, 4]  i64 [3] on cpu
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn print(label: &str, x: &Tensor) -> Tensor {
    operation("print", &[x], || apply(Op::Print(label.to_owned().into()), &[x])?.keep().map(|()| x.clone()))
}
