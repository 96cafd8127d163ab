//! How a cell is called.

use crate::cell::{Argument, Cell, Item, identity, walk_with_paths};
use crate::error::{CellCall, CellIdentity};
use crate::jit::{Dispatch, Output};
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;

/// What a [`Cell`] computes. Write `construct`, and call [`call`](Self::call).
///
/// For several inputs or outputs, `In` and `Out` are tuples or structs.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// struct Gate {
///     mix: nn::Dense,
/// }
///
/// impl Construct<(Tensor, Tensor)> for Gate {
///     fn construct(&self, (a, b): &(Tensor, Tensor)) -> Tensor {
///         let share = self.mix.call(a).sigmoid();
///         &share * a + (1.0 - &share) * b
///     }
/// }
///
/// let gate = Gate { mix: nn::Dense::new(3, 3) };
/// assert_eq!(gate.call(&(Tensor::ones([5, 3]), Tensor::zeros([5, 3]))).shape().to_vec(), [5, 3]);
/// ```
pub trait Construct<In: Argument + ?Sized = Tensor, Out: Output = Tensor>: Cell + Dispatch {
    /// The computation itself.
    fn construct(&self, input: &In) -> Out;

    /// Runs [`construct`](Self::construct), compiled if the type has `#[jit]`. Errors name the cell's path.
    #[track_caller]
    fn call(&self, input: &In) -> Out {
        let scope = CellCall::enter(identity(self), std::any::type_name::<Self>());
        let output = match self.jit_site() {
            None => self.construct(input),
            Some(site) => {
                let call = site.begin(|walk| {
                    walk.field("self", self);
                    walk.field("input", input);
                });
                call.finish(|| self.construct(input))
            }
        };
        scope.leave(|| inner_cells(&self));
        output
    }
}

/// The path of each cell inside this one.
fn inner_cells(cell: &dyn Argument) -> FxHashMap<CellIdentity, String> {
    let mut paths = FxHashMap::default();
    walk_with_paths(cell, &mut |item, path| {
        if let Item::Cell(identity) = item {
            paths.entry(identity).or_insert_with(|| path.to_owned());
        }
    });
    paths
}
