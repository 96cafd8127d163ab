//! How a back end finds the kernel of a heavy operation: a built-in one in its table by name, and a user's in the
//! operation itself.

use crate::dtype::DType::{self, BF16, F16, F32, F64, I64};
use crate::ir::Heavy;
use std::any::Any;
use std::fmt;
use std::sync::Arc;

pub(super) const SINGLE: &[DType] = &[F32];
/// Half precision too, in any mixture.
pub(super) const MIXED: &[DType] = &[F32, F16, BF16];
pub(super) const MULTIPLIED: &[DType] = &[F32, F16, BF16, F64, I64];

/// The name of each operation, the types that its accumulator and its floats may have, and its kernel.
pub(super) struct Table<K: 'static>(pub &'static [(&'static str, &'static [DType], K)]);

impl<K> Table<K> {
    pub fn find(&self, heavy: &Heavy, types: impl IntoIterator<Item = DType>) -> Option<&'static K> {
        let name = heavy.is_built_in().then(|| heavy.name())?;
        let (_, taken, kernel) = self.0.iter().find(|entry| entry.0 == name)?;
        let floats = types.into_iter().filter(|dtype| dtype.is_float() && !dtype.is_quantized());
        let mut types = floats.chain([heavy.precision.accumulator]);
        types.all(|dtype| taken.contains(&dtype)).then_some(kernel)
    }
}

/// The kernels of an [`Operation`](crate::ops::Operation). Each comes with the element types that it takes, and is used
/// where those of all operands and results are among them.
#[derive(Clone, Default)]
#[must_use]
pub struct Kernels(Vec<(Vec<DType>, Arc<dyn Any + Send + Sync>)>);

impl Kernels {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Each back end has a type of its own for its kernels.
    pub(super) fn with(mut self, types: &[DType], kernel: impl Any + Send + Sync) -> Self {
        self.0.push((types.into(), Arc::new(kernel)));
        self
    }

    /// The first of a user's kernels of the type `K` that takes these types.
    pub(super) fn find<K: Any + Send + Sync>(heavy: &Heavy, types: &[DType]) -> Option<Arc<K>> {
        let Self(kernels) = heavy.signature.custom_kernels()?.downcast_ref()?;
        let mut fitting = kernels.iter().filter(|(taken, _)| types.iter().all(|dtype| taken.contains(dtype)));
        fitting.find_map(|(_, kernel)| kernel.clone().downcast().ok())
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(types, _)| types)).finish()
    }
}
