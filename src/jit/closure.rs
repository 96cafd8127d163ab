//! Compiled closures. No walk can see what a closure captures, so its first trace finds that out, and later calls
//! treat it as more arguments.

use super::config::Options;
use super::function::INSTANCE;
use super::{JitConfig, Signature, Site};
use crate::cell::{Argument, Holder, Return, Walk, WeakHolder, state};
use crate::error::Line;
use crate::tensor::{Remembered, Tensor, trace};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::any::TypeId;
use std::hash::Hash;
use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A trace finds all that its way through the code captures, so more than one search means that it keeps making some.
const MOST_SEARCHES: usize = 2;

/// Compiles a closure of one argument, which may be a tuple. The parameters, modes and tensors that it captures are
/// inputs of the graph, read on every call.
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
    static SOURCES: LazyLock<Mutex<FxHashMap<(TypeId, Line), &'static Source>>> = LazyLock::new(Mutex::default);
    static MADE: AtomicU64 = AtomicU64::new(0);
    let line = Location::caller();
    // There is one for each closure in the program's text.
    let source = *SOURCES.lock().entry((typeid::of::<F>(), line)).or_insert_with(|| {
        let site = Site::new("closure", format!("{}:{}", line.file(), line.line()).leak(), Default::default);
        Box::leak(Box::new(Source { site, captures: Mutex::default() }))
    });
    let sharing = Sharing::None(MADE.fetch_add(1, Relaxed), Mutex::default());
    Closure { function, key: (), shell: Shell { source, sharing, config: JitConfig::new(), signature: None } }
}

/// What [`closure`] gives.
#[must_use]
pub struct Closure<F, K = ()> {
    function: F,
    key: K,
    shell: Shell,
}

struct Shell {
    source: &'static Source,
    sharing: Sharing,
    config: JitConfig,
    signature: Option<Signature>,
}

/// What the closures made at one place in the program share.
struct Source {
    site: Site,
    captures: Mutex<Captures>,
}

enum Sharing {
    /// With the number of this instance.
    None(u64, Mutex<Captures>),
    ByKey,
    Always,
}

/// Plain data under a name of its own.
struct Keyed<'a, T>(&'a T);

impl<T: Hash> Argument for Keyed<'_, T> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(self.0);
    }
}

/// It keeps nothing alive. With each tensor goes the number of its handles: a holder that lets go has replaced it.
#[derive(Default)]
struct Captures {
    holders: Vec<WeakHolder>,
    tensors: Vec<(Remembered, usize)>,
}

impl Captures {
    /// All of them, or none if one has gone.
    fn recall(&mut self) -> (Vec<Holder>, Vec<Tensor>) {
        let tensors = self.tensors.iter().map(|(own, handles)| (own.handles() >= *handles).then(|| own.recall())?);
        let all = self.holders.iter().map(WeakHolder::upgrade).collect::<Option<_>>().zip(tensors.collect());
        all.unwrap_or_else(|| {
            *self = Self::default();
            Default::default()
        })
    }
}

impl<F> Closure<F> {
    /// Shares graphs among the closures made at this place in the program. `captured` is all that the closure reads
    /// of its surroundings, such as `(&net, scale)`, and counts as an argument: other weights use the same graph, and
    /// another number traces again. A parameter or a tensor that is left out makes the closure run eagerly.
    pub fn hash_args<K: Argument>(self, captured: K) -> Closure<F, K> {
        Closure { function: self.function, key: captured, shell: Shell { sharing: Sharing::ByKey, ..self.shell } }
    }

    /// Shares graphs among the closures made at this place in the program, on your promise that they all capture the
    /// same: for as long as those of the first are alive, its parameters and tensors are used, and its plain values
    /// always. [`hash_args`](Self::hash_args) needs no such promise.
    pub fn compile_once(self) -> Self {
        Self { shell: Shell { sharing: Sharing::Always, ..self.shell }, ..self }
    }
}

impl<F, K: Argument> Closure<F, K> {
    /// How it is compiled.
    pub fn config(self, config: JitConfig) -> Self {
        Self { shell: Shell { config, ..self.shell }, ..self }
    }

    /// What it accepts. Its argument is called `input`.
    pub fn input_signature(self, signature: Signature) -> Self {
        Self { shell: Shell { signature: Some(signature), ..self.shell }, ..self }
    }

    /// Calls it.
    #[track_caller]
    pub fn call<In: Argument + ?Sized, R: Return>(&self, input: &In) -> R
    where
        F: Fn(&In) -> R,
    {
        let Shell { source, sharing, config, signature } = &self.shell;
        let (instance, captures) = match sharing {
            Sharing::None(instance, captures) => (Some(*instance), Some(captures)),
            Sharing::ByKey => (None, None),
            Sharing::Always => (None, Some(&source.captures)),
        };
        let (mut searches, mut attempt) = (0, None);
        loop {
            let (holders, tensors) = captures.map(|captures| captures.lock().recall()).unwrap_or_default();
            let call = source.site.begin_with(Options { config: *config, signature: signature.as_ref() }, |walk| {
                walk.field(INSTANCE, &instance);
                walk.field("(options)", &Keyed(&(config, signature)));
                walk.field("input", input);
                walk.field("hash_args", &self.key);
                walk.field("captured", &(&holders, &tensors));
            });
            let Some(captures) = captures.filter(|_| call.is_tracing() && searches < MOST_SEARCHES) else {
                return call.finish(|| (self.function)(input));
            };
            let (result, holders) = state::with_strangers(|| (self.function)(input));
            let tensors = trace::with(|recorder| Ok(recorder.recorded.strangers.clone())).unwrap_or_default();
            if holders.is_empty() && tensors.is_empty() {
                return call.finish(|| result);
            }
            drop(result);
            let abandoned = call.abandon();
            attempt = attempt.or(abandoned);
            captures.lock().add(holders, tensors);
            searches += 1;
        }
    }
}

impl Captures {
    fn add(&mut self, mut holders: Vec<Holder>, tensors: Vec<Tensor>) {
        let mut seen = rustc_hash::FxHashSet::default();
        holders.retain(|holder| seen.insert(holder.flag().identity()));
        self.holders.extend(holders.iter().map(Holder::downgrade));
        let value = |holder: &Holder| if let Holder::Parameter(own) = holder { Some(own.value()) } else { None };
        let values: Vec<_> = holders.iter().filter_map(value).collect();
        // A parameter's value has a handle in the parameter, and one here. Any more, and it may be captured too.
        let is_value = |tensor: &Tensor| values.iter().any(|value| value.identity() == tensor.identity());
        let own = tensors.into_iter().filter(|tensor| !is_value(tensor) || tensor.handles() > 3);
        self.tensors.extend(own.map(|tensor| tensor.remember()).collect::<Vec<_>>().into_iter().map(|own| (own, 0)));
        drop(values);
        self.tensors
            .iter_mut()
            .filter(|(_, handles)| *handles == 0)
            .for_each(|(own, handles)| *handles = own.handles());
    }
}

impl<F, K> std::fmt::Debug for Closure<F, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Closure").field("config", &self.shell.config).finish_non_exhaustive()
    }
}
