//! State that the library keeps beside users' parameters. A checkpoint may lack the optional kind: zeros are a right start for it.

use super::Parameter;
use super::parameter::Kind;
use crate::backend::Device;
use crate::dtype::DType;
use crate::ir::Type;
use crate::ops::{filled_lazily, where_};
use crate::shape::{Shard, Size};
use crate::tensor::Tensor;

impl Parameter {
    /// A frozen one that keeps its type when a cell is cast. `value` is the part that the layout names.
    #[track_caller]
    pub(crate) fn state(value: Tensor, layout: Option<&Shard>) -> Self {
        let state = Self::of_kind(value, layout, Kind::State);
        state.set_requires_grad(false);
        state
    }

    /// Frozen zeros, which take no memory until they are used.
    #[track_caller]
    pub(crate) fn optional_state(dtype: DType, shape: &[Size], device: Device) -> Self {
        Self::optional(filled_lazily(0.0, Type::new(dtype, shape), device), None)
    }

    #[track_caller]
    fn optional(zeros: Tensor, layout: Option<&Shard>) -> Self {
        let state = Self::of_kind(zeros, layout, Kind::Optional);
        state.set_requires_grad(false);
        state
    }

    pub(crate) fn is_optional(&self) -> bool {
        matches!(self.0.kind, Kind::Optional)
    }

    /// A place for this parameter's value in `f32`, for updates that are too small for half precision to add up.
    #[track_caller]
    pub(crate) fn new_master(&self) -> Self {
        let value = self.value();
        let zeros = value.ty().map(|ty| filled_lazily(0.0, Type::new(DType::F32, &ty.shape), value.device()));
        Self::optional(zeros.into(), self.layout())
    }
}

/// A half-precision value with the digits that its master has kept. An element that has been assigned or loaded since
/// is no longer what its master rounds to, and is taken as it is.
pub(crate) fn unrounded(value: &Tensor, master: &Tensor) -> Tensor {
    let master = master.to(value.device());
    where_(&master.cast(value.dtype()).eq(value), master, value.widened())
}
