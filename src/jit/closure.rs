//! Compiled closures.

use super::{JitConfig, Signature, Site};
use crate::cell::{Argument, Return};
use crate::error::Line;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::any::TypeId;
use std::panic::Location;
use std::sync::LazyLock;

/// Compiles a closure of one argument, which may be a tuple. The parameters and tensors that it captures are inputs of the
/// graph, and the closures that are made at one place in the program share their graphs.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(4, 2);
/// let opt = optim::Adam::new(net.trainable_params(), 0.1);
/// let step = jit::closure(|x: &Tensor| -> Result<Tensor> {
///     let (loss, grads) = value_and_grad(&net, || net.call(x).square().mean_all())?;
///     opt.step(&grads)?;
///     Ok(loss)
/// });
/// for rows in [8, 5, 3] {
///     step.call(&Tensor::randn([rows, 4]))?;
/// }
/// assert_eq!(jit::report().function("closure").unwrap().traces, 1);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn closure<In: Argument + ?Sized, R: Return, F: Fn(&In) -> R + Send + Sync>(function: F) -> Closure<F> {
    static SITES: LazyLock<Mutex<FxHashMap<(TypeId, Line), &'static Site>>> = LazyLock::new(Mutex::default);
    let line = Location::caller();
    // There is one for each closure in the program's text.
    let site = *SITES.lock().entry((typeid::of::<F>(), line)).or_insert_with(|| {
        Box::leak(Box::new(Site::new("closure", format!("{}:{}", line.file(), line.line()).leak(), Default::default)))
    });
    Closure { function, key: (), site, config: JitConfig::new(), signature: None }
}

/// What [`closure`] gives.
#[must_use]
pub struct Closure<F, K = ()> {
    function: F,
    key: K,
    site: &'static Site,
    config: JitConfig,
    signature: Option<Signature>,
}

impl<F> Closure<F> {
    /// Makes what the closure captures, such as `(&net, &mask)`, count as an argument: its tensors get symbolic sizes from the first
    /// call on, and [`compile_once`](Self::compile_once) sees all of it.
    pub fn hash_args<K: Argument>(self, captured: K) -> Closure<F, K> {
        let Self { function, site, config, signature, .. } = self;
        Closure { function, key: captured, site, config, signature }
    }
}

impl<F, K: Argument> Closure<F, K> {
    /// Skips the check, on your promise that all closures made at this place in the program capture the same, but for
    /// [`hash_args`](Self::hash_args). Its code then does not run, and the parameters and tensors of the one that ran last are
    /// used for as long as they are alive.
    pub fn compile_once(self) -> Self {
        Self { config: self.config.compile_once(true), ..self }
    }

    /// How it is compiled.
    pub fn config(self, config: JitConfig) -> Self {
        Self { config: config.compile_once(config.compile_once || self.config.compile_once), ..self }
    }

    /// What it accepts. Its argument is called `input`.
    pub fn input_signature(self, signature: Signature) -> Self {
        Self { signature: Some(signature), ..self }
    }

    /// Calls it.
    #[track_caller]
    pub fn call<In: Argument + ?Sized, R: Return>(&self, input: &In) -> R
    where
        F: Fn(&In) -> R,
    {
        let call = self.site.begin_with(Some(self.config), self.signature.as_ref(), |walk| {
            walk.field("input", input);
            walk.field("hash_args", &self.key);
        });
        call.finish(|| (self.function)(input))
    }
}

impl<F, K> std::fmt::Debug for Closure<F, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Closure").field("config", &self.config).finish_non_exhaustive()
    }
}
