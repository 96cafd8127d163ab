//! Sizes. Inside the crate a [`Size`] is an expression over the sizes of a trace's inputs; users hold a [`Dim`].
//! Every question whose answer depends on a symbol goes through [`guards`], which records the answer.

mod axis;
mod dim;
mod dims;
mod formula;
mod group;
pub(crate) mod guards;
mod open;
mod shard;
mod size;
#[cfg(test)]
mod tests;

pub use axis::{Axes, Axis};
pub(crate) use axis::{AxisList, resolve_axes, resolve_axis};
pub use dim::Dim;
pub use dims::{IntoShape, Shape};
pub(crate) use formula::Formula;
pub use group::ProcessGroup;
pub(crate) use open::{fill_in, is_open};
pub use shard::Shard;
pub(crate) use size::{Size, Sizes, product};

pub(crate) const MAX_AXES: usize = 32;
