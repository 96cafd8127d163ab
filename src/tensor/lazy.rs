//! Tensors whose elements are computed when they are first needed, which for weights that get loaded is never.

use super::{Body, Tensor, watch};
use crate::backend::{Array, Device};
use crate::error::{Origin, Result};
use crate::ir::Type;
use crate::shape::{Shard, guards};
use std::sync::{Arc, OnceLock};

type Maker = dyn Fn(Option<&Shard>) -> Tensor + Send + Sync;

pub(super) struct Lazy {
    pub ty: Type,
    pub device: Device,
    array: OnceLock<Result<Array>>,
    make: Arc<Maker>,
    origin: Origin,
}

impl Lazy {
    #[inline]
    pub fn array(&self) -> Result<&Array> {
        let make = || self.origin.run(|| Ok((self.make)(None).array()?.row_major()?.into_owned()));
        self.array
            .get_or_init(|| watch::setting(&watch::IS_HIDDEN, true, || guards::paused(make)))
            .as_ref()
            .map_err(Clone::clone)
    }
}

impl Tensor {
    /// `make` gives a tensor of this type on this device, or the part that it is asked for, from no other tensor. It may
    /// run on any thread.
    pub(crate) fn lazy(
        ty: Type,
        device: Device,
        make: impl Fn(Option<&Shard>) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let (array, origin) = (OnceLock::new(), Origin::current());
        Self::new(Body::Lazy(Box::new(Lazy { ty, device, array, make: Arc::new(make), origin })))
    }

    /// A part of a tensor whose elements have not been computed, which computes no others.
    pub(crate) fn lazy_part(&self, shard: &Shard) -> Option<Self> {
        let Body::Lazy(lazy) = &self.0.body else { return None };
        let (ty, make) = (lazy.ty.resized(shard.axis, shard.range.len().into()), lazy.make.clone());
        let shard = shard.clone();
        let part = move |inner: Option<&Shard>| {
            let own = make(Some(&shard));
            inner.map_or_else(|| own.clone(), |inner| own.shard_of(inner))
        };
        self.is_lazy().then(|| Self::lazy(ty, lazy.device, part))
    }

    pub(crate) fn is_lazy(&self) -> bool {
        matches!(&self.0.body, Body::Lazy(lazy) if lazy.array.get().is_none())
    }
}
