//! Tensors whose elements are computed when they are first needed, which for weights that get loaded is never.

use super::{Body, Tensor, watch};
use crate::backend::{Array, Device};
use crate::error::{Origin, Result};
use crate::ir::Type;
use crate::shape::guards;
use std::sync::OnceLock;

pub(super) struct Lazy {
    pub ty: Type,
    pub device: Device,
    array: OnceLock<Result<Array>>,
    make: Box<dyn Fn() -> Tensor + Send + Sync>,
    origin: Origin,
}

impl Lazy {
    #[inline]
    pub fn array(&self) -> Result<&Array> {
        let make = || self.origin.run(|| Ok((self.make)().array()?.row_major()?.into_owned()));
        self.array
            .get_or_init(|| watch::setting(&watch::IS_HIDDEN, true, || guards::paused(make)))
            .as_ref()
            .map_err(Clone::clone)
    }
}

impl Tensor {
    /// `make` gives a tensor of this type on this device, from no other tensor. It may run on any thread.
    pub(crate) fn lazy(ty: Type, device: Device, make: impl Fn() -> Tensor + Send + Sync + 'static) -> Self {
        let (array, origin) = (OnceLock::new(), Origin::current());
        Self::new(Body::Lazy(Box::new(Lazy { ty, device, array, make: Box::new(make), origin })))
    }

    pub(crate) fn is_lazy(&self) -> bool {
        matches!(&self.0.body, Body::Lazy(lazy) if lazy.array.get().is_none())
    }
}
