//! One call of a `#[jit]` function, as the macro writes it: `SITE.begin(walk the arguments).finish(the body)`.

use super::capture::{Capture, Captured};
use super::execute::{execute, failed};
use super::function::{Decision, FUNCTIONS, Function};
use super::key::{Details, Key};
use super::output::{Parts, Return};
use crate::cell::state::Transaction;
use crate::cell::{Argument, Walk};
use crate::error::Line;
use crate::shape::guards::current_trace;
use crate::tensor::{Tensor, tape};
use parking_lot::{Mutex, MutexGuard};
use std::any::TypeId;
use std::panic::Location;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

/// How long a thread waits for another's trace before it makes its own: that trace may be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(2);

static IS_ENABLED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("SPORECAST_JIT").is_none_or(|value| value != "0"));

/// Tells whether a cell's `call` is compiled. The macros implement it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be called as a cell",
    note = "put `#[derive(Cell)]` on the type, or `#[jit]` to compile its `call` as well"
)]
pub trait Dispatch {
    /// Where its compiled graphs are kept.
    fn jit_site(&self) -> Option<&'static Site>;
}

/// The static behind a `#[jit]` item.
pub struct Site {
    name: &'static str,
    location: &'static str,
    function: OnceLock<Mutex<Function>>,
    /// Held while a thread traces, so that others use its graph.
    tracing: Mutex<()>,
}

/// A call that has been looked up.
pub struct Call(Stage);

enum Stage {
    Done(Parts),
    Eager(Transaction),
    Tracing(Box<Pending>),
}

struct Pending {
    capture: Capture,
    function: &'static Mutex<Function>,
    key: Key,
    details: Details,
    start: Instant,
    _turn: Option<MutexGuard<'static, ()>>,
}

struct Arguments<F>(F);

impl<F: Fn(&mut Walk<'_>)> Argument for Arguments<F> {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        self.0(walk);
    }
}

impl Site {
    /// An empty site.
    pub const fn new(name: &'static str, location: &'static str) -> Self {
        Self { name, location, function: OnceLock::new(), tracing: Mutex::new(()) }
    }

    /// Runs the call from the cache if it can. The closure's type tells the instances of a generic item apart.
    #[track_caller]
    #[inline]
    pub fn begin<F: Fn(&mut Walk<'_>)>(&'static self, arguments: F) -> Call {
        Call(self.look_up(typeid::of::<F>(), &Arguments(arguments), Location::caller()))
    }

    fn function(&'static self) -> &'static Mutex<Function> {
        let mut is_new = false;
        let function = self.function.get_or_init(|| {
            is_new = true;
            Mutex::new(Function::new(self.name, self.location))
        });
        if is_new {
            FUNCTIONS.lock().push(function);
        }
        function
    }

    fn look_up(&'static self, instance: TypeId, arguments: &dyn Argument, caller: Line) -> Stage {
        if current_trace().is_some() || !*IS_ENABLED {
            return Stage::Eager(Transaction::open());
        }
        let (function, mut key) = (self.function(), Key::new(instance, arguments));
        let decision = decide(function, &key);
        if let Some(stage) = follow(decision, &mut key, None) {
            return stage;
        }
        drop(key);
        let _turn = self.tracing.try_lock_for(PATIENCE);
        let (start, (mut key, mut details)) = (Instant::now(), Key::with_details(instance, arguments));
        let decision = decide(function, &key);
        if !matches!(decision, Decision::Trace) {
            drop(_turn);
            return follow(decision, &mut key, None).unwrap_or_else(|| Stage::Eager(Transaction::open()));
        }
        function.lock().explain(&key, &details, caller);
        match Capture::start(&key, &mut details) {
            Ok(capture) => Stage::Tracing(Box::new(Pending { capture, function, key, details, start, _turn })),
            // The operations will meet the same error.
            Err(_) => Stage::Eager(Transaction::open()),
        }
    }
}

#[inline]
fn decide(function: &Mutex<Function>, key: &Key) -> Decision {
    // A compiled gradient cannot be differentiated again, so under two gradient calls the operations run one by one.
    let compiles = key.is_sound && (key.tracked.is_empty() || tape::depth() == 1);
    if compiles { function.lock().decide(key) } else { function.lock().count_eager_call() }
}

/// Acts on any decision but that to trace.
#[inline]
fn follow(decision: Decision, key: &mut Key, random_state: Option<Tensor>) -> Option<Stage> {
    Some(match decision {
        Decision::Ready(bound) => Stage::Done(execute(&bound, key, random_state)),
        Decision::Failed(trace, error) => Stage::Done(failed(&trace, key, error)),
        Decision::Eager => Stage::Eager(Transaction::open()),
        Decision::Trace => return None,
    })
}

impl Call {
    /// Gives the result, running `body` unless the cache has done the work.
    #[inline]
    pub fn finish<R: Return>(self, body: impl FnOnce() -> R) -> R {
        if let Stage::Done(parts) = self.0 {
            return R::from_parts(parts);
        }
        let result = body();
        match self.conclude(result.parts()) {
            Some(parts) => R::from_parts(parts),
            None => result,
        }
    }

    /// Takes the parts of what the body returned, unless that is an `Err`. Gives those of the call's result, if it
    /// is another.
    fn conclude(self, parts: Option<Parts>) -> Option<Parts> {
        let mut parts = parts?;
        match self.0 {
            Stage::Done(parts) => Some(parts),
            Stage::Eager(transaction) => {
                parts.failure = Some(parts.error().or_else(|| transaction.commit().err())?);
                Some(parts)
            }
            Stage::Tracing(pending) => Some(pending.conclude(parts)),
        }
    }
}

impl Pending {
    fn conclude(self, mut parts: Parts) -> Parts {
        let Self { capture, function, mut key, details, start, _turn } = self;
        let captured = capture.finish(&key, &mut parts);
        function.lock().spend(start.elapsed());
        match captured {
            Ok(Captured::Whole { trace, random_state, host_data }) => {
                let decision = function.lock().keep(&key, details, *trace, host_data);
                drop(_turn);
                if let Some(Stage::Done(result)) = follow(decision, &mut key, random_state) {
                    return result;
                }
            }
            Ok(Captured::Broken(broken)) => function.lock().give_up(&key, broken),
            Err(error) => parts.failure = Some(error),
        }
        parts
    }
}
