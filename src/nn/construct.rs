//! How a cell is called.

use super::hooks::{Moment, register, surround};
use crate::cell::hooks::{Hooks, replacement};
use crate::cell::{
    Argument, Cell, CellSettings, Event, HookHandle, HookResult, Item, Output, Parts, Return, Walk, identity,
    walk_with_paths,
};
use crate::error::{CellCall, CellIdentity, Origin, Result, ensure};
use crate::jit::{Call, Dispatch, JitConfig, Signature};
use crate::tensor::Tensor;
use crate::tensor::watch::Watcher;
use crate::transform::recompute;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// What a [`Cell`] computes. Write `construct`, and call [`call`](Self::call).
///
/// For several inputs or outputs, `In` and `Out` are tuples or structs that own their tensors.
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
pub trait Construct<In: Argument + ?Sized + 'static = Tensor, Out: Output = Tensor>: Cell + Dispatch {
    /// The computation itself.
    fn construct(&self, input: &In) -> Out;

    /// Runs the hooks and [`construct`](Self::construct), compiled if the type has `#[jit]`. Errors name the cell's path.
    #[track_caller]
    fn call(&self, input: &In) -> Out {
        let scope = CellCall::enter(identity(self), std::any::type_name::<Self>());
        let settings = CellSettings::find(self).map(|settings| Settings::read(&settings, &scope));
        let Settings { signature, config, hooks, is_recomputed } = settings.unwrap_or_default();
        let call = match (self.jit_site(), signature.as_deref()) {
            (Some(site), signature) => Some(site.begin_with(config, signature, |walk| {
                walk.field("self", self);
                walk.field("input", input);
            })),
            (None, Some(signature)) => {
                Origin::of("call").run(|| signature.check(&Named(input))).err().map(Call::refused)
            }
            (None, None) => None,
        };
        let construct =
            |input: &In| if is_recomputed { recompute(|| self.construct(input)) } else { self.construct(input) };
        let run = || hooks.as_ref().map_or_else(|| construct(input), |hooks| surround(hooks, input, construct));
        let output = match call {
            Some(call) => call.finish(run),
            None if hooks.is_none() && !is_recomputed => {
                let begin = || Event::begin(typeid::of::<(&Self, &In, Out)>(), &(self, input), &[]);
                match if self.is_layer() { begin() } else { Ok(Event::NONE) } {
                    Ok(event) => event.end(self.construct(input)),
                    Err(parts) => Out::from_parts(parts),
                }
            }
            None => run(),
        };
        scope.leave(|| inner_cells(&self));
        output
    }

    /// Declares what this cell accepts from now on, in the place of any `input_signature`. Its argument is `input`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let net = nn::Dense::new(4, 2);
    /// net.set_inputs(jit::Signature::new().shape("input", DType::F32, (jit::Symbol::new("batch").max(8), 4)))?;
    /// assert!(net.call(&Tensor::ones([9, 4])).check().is_err());
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the cell has nowhere to keep it: no [`CellSettings`], parameter or mode, in itself or in a layer.
    #[track_caller]
    fn set_inputs(&self, signature: Signature) -> Result<()> {
        Origin::of("set_inputs")
            .run(|| CellSettings::of(self))
            .map(|settings| settings.0.replace(Some(Arc::new(signature))))
    }

    /// Sets how this cell is compiled from now on, in the place of its attribute's options. Inside other compiled code,
    /// a cell is compiled as that is.
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs), or if the type has no `#[jit]`.
    #[track_caller]
    fn set_jit_config(&self, config: JitConfig) -> Result<()> {
        Origin::of("set_jit_config").run(|| {
            ensure!(self.jit_site().is_some(), Compile, "the cell is not compiled; put #[jit] on its type");
            CellSettings::of(self).map(|settings| settings.0.replace(Some(Arc::new(config))))
        })
    }

    /// Puts each call from now on inside [`recompute`], or stops that.
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs).
    #[doc(alias = "recompute")]
    #[track_caller]
    fn set_recompute(&self, is_recomputed: bool) -> Result<()> {
        Origin::of("set_recompute")
            .run(|| CellSettings::of(self))
            .map(|settings| settings.0.replace(is_recomputed.then(|| Arc::new(Recomputed))))
    }

    /// Calls `hook` with the input of each call. Hooks run in the order of registration; see [`HookResult`].
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs).
    #[track_caller]
    fn register_forward_pre_hook<R: HookResult<In, REPLACES>, const REPLACES: bool>(
        &self,
        hook: impl Fn(&In) -> R + Send + Sync + 'static,
    ) -> Result<HookHandle>
    where
        Self: Sized,
        In: Output,
    {
        register::<In, Out>(self, Moment::BeforeForward, REPLACES, move |parts: Parts| {
            replacement(hook(&parts.build()))
        })
    }

    /// Calls `hook` with the input and the output of each call. It may replace the output.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let net = nn::Dense::new(4, 2);
    /// let handle = net.register_forward_hook(|_, y| println!("{}", y.abs().max_all()))?;
    /// net.register_forward_hook(|_, y| y.relu())?;
    /// net.call(&Tensor::ones([3, 4])).check()?;
    /// handle.remove();
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs).
    #[track_caller]
    fn register_forward_hook<R: HookResult<Out, REPLACES>, const REPLACES: bool>(
        &self,
        hook: impl Fn(&In, &Out) -> R + Send + Sync + 'static,
    ) -> Result<HookHandle>
    where
        Self: Sized,
        In: Output,
    {
        register::<In, Out>(self, Moment::AfterForward, REPLACES, move |parts: Parts| {
            let (input, output) = parts.build();
            replacement(hook(&input, &output))
        })
    }

    /// Calls `hook` with the gradient of each call's output, before the cell's part of the backward pass.
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs).
    #[track_caller]
    fn register_backward_pre_hook<R: HookResult<Out, REPLACES>, const REPLACES: bool>(
        &self,
        hook: impl Fn(&Out) -> R + Send + Sync + 'static,
    ) -> Result<HookHandle>
    where
        Self: Sized,
        In: Output,
    {
        register::<In, Out>(self, Moment::BeforeBackward, REPLACES, move |parts: Parts| {
            replacement(hook(&parts.build()))
        })
    }

    /// Calls `hook` with the gradient that each call gives its input, if the input needs one.
    ///
    /// # Errors
    /// As for [`set_inputs`](Self::set_inputs).
    #[track_caller]
    fn register_backward_hook<R: HookResult<In, REPLACES>, const REPLACES: bool>(
        &self,
        hook: impl Fn(&In) -> R + Send + Sync + 'static,
    ) -> Result<HookHandle>
    where
        Self: Sized,
        In: Output,
    {
        register::<In, Out>(self, Moment::AfterBackward, REPLACES, move |parts: Parts| {
            replacement(hook(&parts.build()))
        })
    }
}

#[derive(Default)]
struct Settings {
    signature: Option<Arc<Signature>>,
    config: Option<JitConfig>,
    hooks: Option<Arc<Hooks>>,
    is_recomputed: bool,
}

struct Recomputed;

impl Settings {
    fn read(settings: &CellSettings, call: &CellCall) -> Self {
        let flag = &settings.0;
        flag.setting::<Watcher>().into_iter().for_each(|watcher| call.watch(watcher));
        Self {
            signature: flag.setting(),
            config: flag.setting().as_deref().copied(),
            hooks: flag.setting(),
            is_recomputed: flag.setting::<Recomputed>().is_some(),
        }
    }
}

/// A cell's argument under its name.
struct Named<'a, T: ?Sized>(&'a T);

impl<T: Argument + ?Sized> Argument for Named<'_, T> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.field("input", self.0);
    }
}

/// The path of each cell inside this one.
fn inner_cells(cell: &dyn Argument) -> FxHashMap<CellIdentity, String> {
    let mut paths = FxHashMap::default();
    walk_with_paths(cell, &mut |item, path| {
        if let Item::Cell(identity, _) = item {
            paths.entry(identity).or_insert_with(|| path.to_owned());
        }
    });
    paths
}
