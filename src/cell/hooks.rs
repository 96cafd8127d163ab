//! The user's functions that see or replace values on their way, and the lists that keep them.

use super::{Holder, Output, Parameter, Parts, Piece, WeakHolder};
use crate::backend::Array;
use crate::backend::observer::Observer;
use crate::dtype::DType;
use crate::error::{Origin, Result, ensure, error};
use crate::ir::{Op, Unique};
use crate::shape::guards::{all_equal, current_trace};
use crate::tensor::{Tensor, apply_all, trace};
use parking_lot::Mutex;
use std::any::Any;
use std::sync::{Arc, Weak};

/// What a hook returns: `()` if it only observes, or else a `T`, the value that replaces the one it was given.
///
/// Under `#[jit]` a hook that observes runs with that call's values, once they have been computed. One that replaces is
/// traced, as `construct` is.
#[diagnostic::on_unimplemented(
    message = "a hook returns `()` to observe, or a `{T}` to replace the value, not `{Self}`"
)]
pub trait HookResult<T, const REPLACES: bool> {
    #[doc(hidden)]
    fn replacement(self) -> Option<T>;
}

impl<T> HookResult<T, false> for () {
    fn replacement(self) -> Option<T> {
        None
    }
}

impl<T> HookResult<T, true> for T {
    fn replacement(self) -> Option<T> {
        Some(self)
    }
}

/// Removes a hook. Dropping the handle leaves the hook where it is.
pub struct HookHandle {
    hook: Weak<Hook>,
}

impl HookHandle {
    /// Removes the hook from the next call on, if it is still there.
    pub fn remove(&self) {
        let Some(hook) = self.hook.upgrade() else { return };
        let holders = std::mem::take(&mut *hook.holders.lock());
        for holder in holders.iter().filter_map(WeakHolder::upgrade) {
            change(&holder, |hooks| hooks.retain(|other| !Arc::ptr_eq(other, &hook)));
        }
    }
}

impl std::fmt::Debug for HookHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HookHandle").finish_non_exhaustive()
    }
}

pub(crate) struct Hook {
    pub replaces: bool,
    /// Gives the replacement.
    pub function: Box<dyn Fn(Parts) -> Option<Parts> + Send + Sync>,
    /// Tells its owner when to run it.
    pub occasion: Box<dyn Any + Send + Sync>,
    pub origin: Origin,
    /// Those whose lists have it: the one that it was registered with, and the layers built from that.
    pub holders: Mutex<Vec<WeakHolder>>,
}

/// The setting of a cell or a parameter, in the order of registration.
#[derive(Clone, Default)]
pub(crate) struct Hooks(pub Vec<Arc<Hook>>);

fn change(holder: &Holder, edit: impl FnOnce(&mut Vec<Arc<Hook>>)) {
    static TURN: Mutex<()> = Mutex::new(());
    trace::break_here("it adds or removes a hook; do that before the call");
    // A hook that goes may own another's handle, so the old list outlives the turn.
    let _old;
    let _turn = TURN.lock();
    _old = holder.flag().setting::<Hooks>();
    let mut hooks = _old.as_deref().cloned().unwrap_or_default();
    edit(&mut hooks.0);
    holder.flag().replace((!hooks.0.is_empty()).then(|| Arc::new(hooks)));
}

/// Lets the handles of the hooks that `holder` has copied remove them there too.
pub(super) fn note_copies(holder: &Holder) {
    for hook in holder.flag().setting::<Hooks>().iter().flat_map(|hooks| &hooks.0) {
        let mut holders = hook.holders.lock();
        holders.retain(|earlier| earlier.upgrade().is_some());
        holders.push(holder.downgrade());
    }
}

impl Hook {
    pub fn register(self, holder: &Holder) -> HookHandle {
        let hook = Arc::new(self);
        hook.holders.lock().push(holder.downgrade());
        change(holder, |hooks| hooks.push(hook.clone()));
        HookHandle { hook: Arc::downgrade(&hook) }
    }

    /// Gives the replacement, if the hook makes one.
    pub fn run(self: &Arc<Self>, shown: Parts) -> Option<Parts> {
        if self.replaces || current_trace().is_none() {
            return (self.function)(shown);
        }
        // This fails only if a tensor carries an error, which fails the call.
        _ = self.origin.run(|| self.record(shown));
        None
    }

    /// Adds to the graph the showing of these values. Sizes travel as tensors.
    fn record(self: &Arc<Self>, mut shown: Parts) -> Result<()> {
        let device = shown.tensors().next().map_or(crate::Device::CPU, Tensor::device);
        // A node needs a result.
        let mut operands = vec![crate::tensor::replay::zeros(crate::ir::Type::new(DType::Bool, &[]), device)?];
        let mut devices = Vec::new();
        for piece in &mut shown.pieces {
            let tensor = match piece {
                // The graph must not keep this call's tensors.
                Piece::Tensor(tensor) => std::mem::replace(tensor, Tensor::failed(error!(Value, ""))),
                Piece::Dim(dim) => Tensor::from(*dim),
                _ => continue,
            };
            devices.push(tensor.device());
            operands.push(tensor.stop_gradient().to(device));
        }
        let describe = |piece: &Piece| match piece {
            Piece::Tensor(_) => "tensor".into(),
            Piece::Dim(_) => "size".into(),
            Piece::Parameter(parameter) => parameter.identity().to_string(),
            Piece::Plain(plain) => format!("{plain:?}"),
        };
        let hook = Arc::downgrade(self);
        let identity =
            (hook.as_ptr().addr(), format!("{:?}", (Vec::from_iter(shown.pieces.iter().map(describe)), &devices)));
        let show = move |arrays: Vec<Array>| {
            let tensors =
                arrays.into_iter().skip(1).zip(&devices).map(|(array, &device)| Tensor::stored(array).to(device));
            let mut parts = shown.clone();
            let places = parts.pieces.iter_mut().filter(|piece| matches!(piece, Piece::Tensor(_) | Piece::Dim(_)));
            for (piece, tensor) in places.zip(tensors) {
                *piece = if let Piece::Dim(_) = piece { Piece::Dim(tensor.to_dim()) } else { Piece::Tensor(tensor) };
            }
            hook.upgrade().map(|hook| (hook.function)(parts));
        };
        apply_all(
            Op::Observe(Unique(Arc::new(Observer { identity, show: Box::new(show) }))),
            &Vec::from_iter(&operands),
            device,
        )?[0]
            .keep()
    }
}

impl Parameter {
    /// Calls `hook` with the parameter's whole gradient, at the end of each gradient call. See [`HookResult`].
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let w = Parameter::new(Tensor::full([], 3));
    /// let handle = w.register_hook(|gradient| gradient * 10);
    /// assert_eq!(value_and_grad(&w, || w.value().square())?.1.get(&w).unwrap().item::<f32>()?, 60.0);
    /// handle.remove();
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn register_hook<R: HookResult<Tensor, REPLACES>, const REPLACES: bool>(
        &self,
        hook: impl Fn(&Tensor) -> R + Send + Sync + 'static,
    ) -> HookHandle {
        let function = Box::new(move |parts: Parts| replacement(hook(&parts.build())));
        Hook {
            replaces: REPLACES,
            function,
            occasion: Box::new(()),
            origin: Origin::of("hook"),
            holders: Mutex::default(),
        }
        .register(&Holder::Parameter(self.clone()))
    }

    /// The gradient that its hooks have put in the place of this one, if they have.
    pub(super) fn run_hooks(&self, value: &Tensor, gradient: impl Fn() -> Tensor) -> Result<Option<Tensor>> {
        let hooks = self.flag().load().has_settings().then(|| self.flag().setting::<Hooks>()).flatten();
        hooks.iter().flat_map(|hooks| &hooks.0).try_fold(None, |latest: Option<Tensor>, hook| {
            let Some(new) = hook.run(Parts::of(&latest.clone().unwrap_or_else(&gradient))) else { return Ok(latest) };
            let new: Tensor = new.build();
            hook.origin.run(|| {
                let (ty, wanted) = (new.ty()?, value.ty()?);
                ensure!(
                    all_equal(&ty.shape, &wanted.shape),
                    Gradient,
                    "it gives {ty} for a parameter that is {wanted}"
                );
                Ok(Some(new.cast(wanted.dtype.widened())))
            })
        })
    }
}

pub(crate) fn replacement<T: Output, const REPLACES: bool>(result: impl HookResult<T, REPLACES>) -> Option<Parts> {
    result.replacement().map(|value| Parts::of(&value))
}
