//! Tensors whose elements are computed when they are first needed, which for weights that get loaded is never.

use super::{Body, Tensor, apply, tape, watch};
use crate::backend::{Array, Device};
use crate::error::{Origin, Result};
use crate::ir::{Op, Type};
use crate::shape::{Shard, guards};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};

type Maker = dyn Fn(Option<&Shard>) -> Tensor + Send + Sync;

/// A file from which lazy tensors are read. They fail once another program has written to it.
pub(crate) trait Backing: Send + Sync {
    /// In bytes.
    fn size(&self) -> u64;

    /// Makes them read from a private copy on disk instead, and tells whether it could.
    fn snapshot(&self) -> bool;
}

#[derive(Clone)]
struct Recipe {
    make: Arc<Maker>,
    files: Vec<Arc<dyn Backing>>,
}

pub(super) struct Lazy {
    pub ty: Type,
    pub device: Device,
    array: OnceLock<Result<Array>>,
    /// It goes once there is the array, and with it the files that it keeps open.
    recipe: Mutex<Option<Recipe>>,
    origin: Origin,
}

impl Lazy {
    #[inline]
    pub fn array(&self) -> Result<&Array> {
        self.array.get().unwrap_or_else(|| self.fill()).as_ref().map_err(Clone::clone)
    }

    #[cold]
    fn fill(&self) -> &Result<Array> {
        let recipe = self.recipe.lock().clone();
        let array = recipe.map_or_else(|| self.array.wait(), |recipe| self.array.get_or_init(|| self.compute(&recipe)));
        self.recipe.lock().take();
        array
    }

    fn compute(&self, recipe: &Recipe) -> Result<Array> {
        let make = || self.origin.run(|| Ok((recipe.make)(None).array()?.row_major()?.into_owned()));
        crate::thread::isolated(|| watch::IS_HIDDEN.during(true, make))
    }
}

impl Tensor {
    /// `make` gives a tensor of this type on this device, or the part that it is asked for, from no other tensor. It may
    /// run on any thread, and gives the same every time.
    pub(crate) fn lazy(
        ty: Type,
        device: Device,
        make: impl Fn(Option<&Shard>) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        Self::lazy_from_files(ty, device, Vec::new(), make)
    }

    /// As [`lazy`](Self::lazy), where `make` reads these files.
    pub(crate) fn lazy_from_files(
        ty: Type,
        device: Device,
        files: Vec<Arc<dyn Backing>>,
        make: impl Fn(Option<&Shard>) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let recipe = Mutex::new(Some(Recipe { make: Arc::new(make), files }));
        Self::new(Body::Lazy(Box::new(Lazy { ty, device, array: OnceLock::new(), recipe, origin: Origin::current() })))
    }

    /// What `compute` makes of some tensors, which has this type and device. If they can all [wait](Self::can_wait), so does
    /// the result, and it never keeps their elements.
    pub(crate) fn deferred(
        inputs: Vec<Self>,
        ty: Type,
        device: Device,
        compute: impl Fn(&[Self]) -> Self + Send + Sync + 'static,
    ) -> Self {
        if !inputs.iter().all(Self::can_wait) {
            return compute(&inputs);
        }
        Self::lazy_from_files(ty, device, inputs.iter().flat_map(Self::files).collect(), move |part| {
            let whole = compute(&Vec::from_iter(inputs.iter().map(|input| input.uncached().into())));
            // A view would keep the memory of the whole.
            part.map_or_else(|| whole.clone(), |part| apply(Op::Copy, &[&whole.shard_of(part)]).into())
        })
    }

    /// Whether it has not been computed, and neither a trace nor a tape follows it.
    pub(crate) fn can_wait(&self) -> bool {
        self.is_lazy() && guards::current_trace().is_none() && !tape::may_be_differentiated(self)
    }

    /// The same elements. If they have to be computed, only the result keeps them.
    pub(crate) fn uncached(&self) -> Result<Self> {
        match self.recipe().filter(|_| guards::current_trace().is_none()) {
            Some((lazy, recipe)) => lazy.compute(&recipe).map(Self::stored),
            None => Ok(self.clone()),
        }
    }

    /// The files that have yet to be read for it.
    pub(crate) fn files(&self) -> Vec<Arc<dyn Backing>> {
        self.recipe().map(|(_, recipe)| recipe.files).unwrap_or_default()
    }

    /// A part of a tensor whose elements have not been computed, which computes no others.
    pub(crate) fn lazy_part(&self, shard: &Shard) -> Option<Self> {
        let ((lazy, Recipe { make, files }), shard) = (self.recipe()?, shard.clone());
        let ty = lazy.ty.resized(shard.axis, shard.range.len().into());
        Some(Self::lazy_from_files(ty, lazy.device, files, move |inner| {
            let part = make(Some(&shard));
            inner.map_or_else(|| part.clone(), |inner| part.shard_of(inner))
        }))
    }

    pub(crate) fn is_lazy(&self) -> bool {
        matches!(&self.0.body, Body::Lazy(lazy) if lazy.array.get().is_none())
    }

    fn recipe(&self) -> Option<(&Lazy, Recipe)> {
        let Body::Lazy(lazy) = &self.0.body else { return None };
        lazy.recipe.lock().clone().map(|recipe| (&**lazy, recipe))
    }
}
