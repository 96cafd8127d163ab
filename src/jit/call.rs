//! One call of a `#[jit]` function, as the macro writes it: `SITE.begin(walk the arguments).finish(the body)`.

use super::capture::Capture;
use super::config::Options;
use super::execute::{execute, failed};
use super::function::{Decision, FUNCTIONS, Function};
use super::key::{Details, Key};
use super::modes::{self, Mode};
use super::trace::Bound;
use super::{JitConfig, Signature, compare, inspect};
use crate::backend::world::Attempt;
use crate::cell::state::Transaction;
use crate::cell::{Argument, Parts, Return, Walk};
use crate::error::{Error, Origin, Result, error};
use crate::ops::give_back_draws;
use crate::shape::guards::current_trace;
use crate::tensor::trace::{self, Break};
use crate::tensor::{Tensor, tape};
use parking_lot::{Mutex, MutexGuard};
use std::any::TypeId;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long a thread waits for another's trace before it makes its own: that trace may be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(2);
/// After so many runs that a size which depends on data has cut short, the call is traced.
const MOST_MISSES: usize = 3;

/// Tells whether a cell's `call` is compiled. The macros implement it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be called as a cell",
    note = "put `#[derive(Cell)]` on the type, or `#[jit]` to compile its `call` as well"
)]
pub trait Dispatch {
    /// Where its compiled graphs are kept.
    fn jit_site(&self) -> Option<&'static Site>;
}

/// What the attribute says.
type Declared = (JitConfig, Option<Signature>);

/// The static behind a `#[jit]` item.
pub struct Site {
    name: &'static str,
    location: &'static str,
    declare: fn() -> Declared,
    declared: OnceLock<Declared>,
    function: OnceLock<Mutex<Function>>,
    /// Held while a thread traces, so that others use its graph.
    tracing: Mutex<()>,
}

/// A call that has been looked up.
pub struct Call {
    stage: Stage,
    /// For a call that may be computed more than once.
    attempt: Option<Attempt>,
}

enum Stage {
    Done(Parts),
    Eager(Transaction),
    /// Inside another's trace, which it may not break.
    Whole(Transaction, Origin),
    /// The body runs only to show what its result holds.
    Refused(Transaction, Error),
    Tracing(Box<Pending>),
}

struct Pending {
    capture: Capture,
    function: &'static Mutex<Function>,
    key: Key,
    details: Details,
    config: JitConfig,
    mode: Mode,
    origin: Origin,
    /// The program that would have served the call, if it is being compared with eager code.
    cached: Option<Arc<Bound>>,
    /// The key that was the latest to be traced before this one.
    previous: Vec<u64>,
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

/// What a call brings.
#[derive(Clone, Copy)]
struct Request<'a> {
    instance: TypeId,
    arguments: &'a dyn Argument,
    options: Options<'a>,
}

impl Site {
    /// An empty site.
    pub const fn new(name: &'static str, location: &'static str, declare: fn() -> Declared) -> Self {
        Self { name, location, declare, declared: OnceLock::new(), function: OnceLock::new(), tracing: Mutex::new(()) }
    }

    /// Runs the call from the cache if it can. The closure's type tells the instances of a generic item apart.
    #[track_caller]
    #[inline]
    pub fn begin<F: Fn(&mut Walk<'_>)>(&'static self, arguments: F) -> Call {
        self.begin_with(self.options(), arguments)
    }

    /// As [`Self::begin`]. Options other than the site's own must show in the arguments' key.
    #[track_caller]
    #[inline]
    pub(crate) fn begin_with<F: Fn(&mut Walk<'_>)>(&'static self, options: Options, arguments: F) -> Call {
        let request = Request { instance: typeid::of::<F>(), arguments: &Arguments(arguments), options };
        let mut attempt = None;
        Call { stage: self.look_up(request, &mut attempt), attempt }
    }

    #[inline]
    pub(crate) fn options(&self) -> Options<'_> {
        let (config, signature) = self.declared.get_or_init(self.declare);
        Options { config: *config, signature: signature.as_ref() }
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

    #[track_caller]
    fn look_up(&'static self, request: Request, attempt: &mut Option<Attempt>) -> Stage {
        let mode = Mode::current();
        if current_trace().is_some() || mode == Mode::Eager {
            return self.eagerly(request, mode);
        }
        if mode == Mode::Ahead {
            *attempt = Some(Attempt::pretending());
        }
        let (function, mut found) = (self.function(), Vec::new());
        for _ in (0..MOST_MISSES).take_while(|_| !matches!(mode, Mode::Compare(_))) {
            let mut key = Key::new(request.instance, request.arguments);
            key.found.append(&mut found);
            let decision = decide(function, &key);
            if matches!(&decision, Decision::Ready(bound) if !bound.trace().late_guards.is_empty()) {
                attempt.get_or_insert_with(Attempt::start);
            }
            match decision {
                Decision::Trace => return self.trace(request, mode, key, attempt.get_or_insert_with(Attempt::start)),
                Decision::Eager => return self.eagerly(request, mode),
                decision => match follow(self.name, decision, mode, &mut key, None) {
                    Some(parts) => return Stage::Done(parts),
                    None => found.append(&mut key.found),
                },
            }
            function.lock().count_again();
            attempt.iter().for_each(Attempt::again);
        }
        let mut key = Key::new(request.instance, request.arguments);
        key.found = found;
        self.trace(request, mode, key, attempt.get_or_insert_with(Attempt::start))
    }

    #[track_caller]
    fn check(&self, request: Request) -> Result<()> {
        let check = |signature: &Signature| Origin::of(self.name).run(|| signature.check(request.arguments));
        request.options.signature.map_or(Ok(()), check)
    }

    #[track_caller]
    fn eagerly(&self, request: Request, mode: Mode) -> Stage {
        let is_unbroken = || trace::with(|recorder| Ok(recorder.recorded.broken.is_none())).unwrap_or(false);
        match self.check(request) {
            Err(error) => Stage::Refused(Transaction::open(), error),
            Ok(()) if mode == Mode::Ahead && current_trace().is_none() => {
                let outcome =
                    Err(error!(Compile, "this call runs eagerly; `jit::report()` says why").during(self.name));
                Stage::Refused(Transaction::open(), modes::conclude_ahead(outcome))
            }
            Ok(()) if request.options.config.fullgraph && is_unbroken() => {
                Stage::Whole(Transaction::open(), Origin::of(self.name))
            }
            Ok(()) => Stage::Eager(Transaction::open()),
        }
    }

    /// `missed` is the key that found no graph.
    #[track_caller]
    #[cold]
    fn trace(&'static self, request: Request, mode: Mode, mut missed: Key, attempt: &Attempt) -> Stage {
        let found = std::mem::take(&mut missed.found);
        drop(missed);
        if let Err(error) = self.check(request) {
            return Stage::Refused(Transaction::open(), error);
        }
        let (function, _turn) = (self.function(), self.tracing.try_lock_for(PATIENCE));
        let (start, (mut key, mut details)) = (Instant::now(), Key::with_details(request.instance, request.arguments));
        key.found = found;
        let (origin, previous) = (Origin::of(self.name), function.lock().latest());
        let cached = match (decide(function, &key), mode) {
            (Decision::Trace, _) => None,
            (Decision::Ready(bound), Mode::Compare(_)) => Some(bound),
            (decision, _) => {
                drop(_turn);
                if let Some(parts) = follow(self.name, decision, mode, &mut key, None) {
                    return Stage::Done(parts);
                }
                attempt.again();
                return origin.resume(|| self.eagerly(request, mode));
            }
        };
        if cached.is_none() {
            function.lock().explain(&key, &details, origin.location);
        }
        // The operations would meet the same error.
        let Ok(capture) = origin.resume(|| Capture::start(&key, &mut details, request.options, request.arguments))
        else {
            return self.eagerly(request, mode);
        };
        let config = request.options.effective_config();
        Stage::Tracing(Box::new(Pending {
            capture,
            function,
            key,
            details,
            config,
            mode,
            origin,
            cached,
            previous,
            start,
            _turn,
        }))
    }
}

#[inline]
fn decide(function: &Mutex<Function>, key: &Key) -> Decision {
    // A compiled gradient cannot be differentiated again, so under two gradient calls the operations run one by one.
    let compiles = key.is_sound && (key.tracked.is_empty() || tape::depth() == 1);
    if compiles { function.lock().decide(key) } else { function.lock().count_eager_call() }
}

/// The result, if the decision names a program and that runs to its end.
#[inline]
fn follow(
    name: &'static str,
    decision: Decision,
    mode: Mode,
    key: &mut Key,
    random_state: Option<Tensor>,
) -> Option<Parts> {
    match (decision, mode) {
        (Decision::Ready(bound), Mode::Ahead) => {
            inspect::note(name, &bound);
            Some(failed(bound.trace(), key, modes::conclude_ahead(Ok(()))))
        }
        (Decision::Ready(bound), _) => execute(&bound, key, random_state),
        (Decision::Failed(trace, error), _) => Some(failed(&trace, key, error)),
        (Decision::Eager | Decision::Trace, _) => None,
    }
}

fn not_whole(broken: Break) -> Error {
    error!(Compile, "it must be one graph, but {broken}")
}

impl Call {
    /// Gives the result, running `body` unless the cache has done the work.
    #[inline]
    pub fn finish<R: Return>(self, body: impl FnOnce() -> R) -> R {
        match self.stage {
            Stage::Done(parts) => return R::from_parts(parts),
            Stage::Refused(_, ref error) => {
                if let Some(refusal) = R::from_error(error) {
                    return refusal;
                }
            }
            _ => {}
        }
        let result = body();
        match self.conclude(result.parts()) {
            Some(parts) => R::from_parts(parts),
            None => result,
        }
    }

    /// One that gives this error.
    pub(crate) fn refused(error: Error) -> Self {
        Self { stage: Stage::Refused(Transaction::open(), error), attempt: None }
    }

    pub(super) fn is_tracing(&self) -> bool {
        matches!(self.stage, Stage::Tracing(_))
    }

    /// Ends a trace as though the call had not been made. What it gives must live until that has been made again.
    pub(super) fn abandon(self) -> Option<Attempt> {
        if let Stage::Tracing(pending) = self.stage {
            match pending.cached {
                Some(_) => pending.function.lock().count_again(),
                None => pending.function.lock().forget_trace(pending.previous),
            }
            pending.capture.abandon();
        }
        self.attempt.inspect(Attempt::again)
    }

    /// Takes the parts of what the body returned, unless that is an `Err`. Gives those of the call's result, if it
    /// is another.
    fn conclude(self, parts: Option<Parts>) -> Option<Parts> {
        let mut parts = parts?;
        let failure = match self.stage {
            Stage::Done(parts) => return Some(parts),
            Stage::Eager(transaction) => parts.error().or_else(|| transaction.commit().err())?,
            Stage::Whole(transaction, origin) => {
                let whole = || trace::with(|recorder| recorder.recorded.broken.map(not_whole).map_or(Ok(()), Err));
                parts.error().or_else(|| origin.run(whole).and_then(|()| transaction.commit()).err())?
            }
            Stage::Refused(_undone, error) => error,
            Stage::Tracing(pending) => {
                match pending.conclude(&mut parts, &|| self.attempt.iter().for_each(Attempt::again)) {
                    Ok(()) => return Some(parts),
                    Err(error) => error,
                }
            }
        };
        Some(Parts { failure: Some(failure), ..parts })
    }
}

impl Pending {
    /// Makes `parts` those of the call's result. `again` says that the call is going to be computed from its start.
    fn conclude(self, parts: &mut Parts, again: &dyn Fn()) -> Result<()> {
        let Self { capture, function, mut key, details, config, mode, origin, cached, start, _turn, .. } = self;
        let (captured, is_ahead) = (capture.finish(&key, parts)?, mode == Mode::Ahead);
        again();
        let refuse = |broken: Break| origin.run(|| Err(not_whole(broken)));
        if is_ahead {
            give_back_draws(captured.recorded.draws);
        }
        if let Some(broken) = captured.recorded.broken {
            if config.fullgraph || is_ahead {
                return refuse(broken);
            }
            function.lock().give_up(&key, broken);
            return captured.replay(&key.sizes, parts);
        }
        let assemble = || captured.assemble(&key, parts, &details.symbol_names, config);
        let (trace, fresh) = (assemble(), matches!(mode, Mode::Compare(_)).then(assemble));
        let (random_state, can_miss) = (captured.random_state(&key), !trace.late_guards.is_empty());
        function.lock().spend(start.elapsed());
        key.found.clone_from(&captured.symbols.examples);
        let decision = match cached {
            Some(bound) => Decision::Ready(bound),
            None => match function.lock().keep(&key, details, trace, captured.recorded.host_data) {
                Ok(decision) => decision,
                Err(broken) => return refuse(broken),
            },
        };
        drop(_turn);
        if let (Decision::Ready(bound), Some(fresh), Mode::Compare(tolerance)) = (&decision, fresh, mode) {
            origin.run(|| compare::compare(bound, &fresh, &key, random_state.as_ref(), tolerance))?;
            again();
        }
        // Rounding could make a run find other sizes than the trace did, and the body cannot run again.
        if can_miss && !is_ahead {
            return captured.replay(&key.sizes, parts);
        }
        drop(captured);
        let result = follow(origin.operation, decision, mode, &mut key, random_state);
        *parts = result.ok_or_else(|| error!(Compile, "the graph does not fit the call that made it"))?;
        Ok(())
    }
}
