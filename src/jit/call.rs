//! One call of a `#[jit]` function, as the macro writes it: `SITE.begin(walk the arguments).finish(the body)`.

use super::capture::Capture;
use super::config::Options;
use super::function::{FUNCTIONS, Found, Function};
use super::key::Key;
use super::modes::{self, Mode};
use super::path::Compiled;
use super::running::{Details, First, Running, not_whole};
use super::turns::{PATIENCE, Turn, Turns};
use super::{JitConfig, Signature, inspect};
use crate::cell::state::Transaction;
use crate::cell::{Argument, Event, Parts, Return, Walk};
use crate::error::{Error, Origin, Result, error};
use crate::platform::Instant;
use crate::shape::guards::current_trace;
use crate::tensor::tape;
use crate::tensor::trace::{self, Guide, Path, Purpose};
use parking_lot::Mutex;
use std::any::TypeId;
use std::panic::Location;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

/// Tells whether a cell's `call` is compiled. The macros implement it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be called as a cell",
    note = "put `#[derive(Cell)]` on the type, or `#[jit]` to compile its `call` as well"
)]
pub trait Dispatch {
    /// Where its compiled graphs are kept.
    fn jit_site(&self) -> Option<&'static Site>;

    /// Whether its `construct` is the library's own, and runs none of the user's code.
    #[inline]
    fn is_layer(&self) -> bool {
        false
    }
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
    /// Held while a thread makes a first trace, so that others follow that.
    tracing: Mutex<()>,
    turns: Turns,
}

/// A call that has been looked up.
pub struct Call(Stage);

enum Stage {
    Done(Parts),
    Eager(Transaction, Option<Box<Turn>>),
    Inlined(Box<Inlined>),
    /// The same for one that the other's path has whole.
    Skipped(Parts, Box<Inlined>),
    /// The body runs only to show what its result holds.
    Refused(Transaction, Error),
    Running(Box<Running>),
}

/// A call inside another's trace. The fields are dropped in this order.
struct Inlined {
    event: Event,
    transaction: Transaction,
    /// What the trace had checked before.
    checked: Option<usize>,
    /// If it must be one graph: its origin, and the trace's count of reads before it.
    whole: Option<(Origin, Option<usize>)>,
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
pub(super) struct Request<'a> {
    /// Tells the instances of a generic function apart.
    pub instance: TypeId,
    pub arguments: &'a dyn Argument,
    pub options: Options<'a>,
    /// Whether those are the site's own.
    pub has_declared_options: bool,
}

impl Site {
    /// An empty site.
    pub const fn new(name: &'static str, location: &'static str, declare: fn() -> Declared) -> Self {
        Self {
            name,
            location,
            declare,
            declared: OnceLock::new(),
            function: OnceLock::new(),
            tracing: Mutex::new(()),
            turns: Turns::new(),
        }
    }

    /// Starts a call. The closure's type tells the instances of a generic item apart.
    #[track_caller]
    #[inline]
    pub fn begin<F: Fn(&mut Walk<'_>)>(&'static self, arguments: F) -> Call {
        self.begin_with(None, None, arguments)
    }

    /// As [`Self::begin`], with options in the place of the site's own.
    #[track_caller]
    #[inline]
    pub(crate) fn begin_with<F: Fn(&mut Walk<'_>)>(
        &'static self,
        config: Option<JitConfig>,
        signature: Option<&Signature>,
        arguments: F,
    ) -> Call {
        let (declared_config, declared) = self.declared.get_or_init(self.declare);
        let options =
            Options { config: config.unwrap_or(*declared_config), signature: signature.or(declared.as_ref()) };
        let has_declared_options = config.is_none() && signature.is_none();
        let request =
            Request { instance: typeid::of::<F>(), arguments: &Arguments(arguments), options, has_declared_options };
        Call(self.look_up(request, None))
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

    /// `retried` is the number of a call whose shortcut has been given up.
    #[track_caller]
    fn look_up(&'static self, request: Request, retried: Option<u64>) -> Stage {
        if current_trace().is_some() {
            return self.inline(request);
        }
        let mode = Mode::current();
        if mode == Mode::Eager {
            return self.eagerly(request, mode, None);
        }
        let (function, mut key, mut turn) = (self.function(), Key::new(request), None);
        let mut found = match retried {
            Some(number) => Found { number, ..function.lock().find(&key) },
            None => function.lock().call(&key),
        };
        if found.takes_turns {
            turn = Some(self.turns.take(&key));
            drop(key);
            key = Key::new(request);
        }
        // A compiled gradient cannot be differentiated again, so under two gradient calls the operations run one by one.
        if found.is_eager || !key.is_sound || !key.tracked.is_empty() && tape::depth() > 1 {
            function.lock().count_eager_call();
            return self.eagerly(request, mode, turn);
        }
        let (mut guide, mut first) = (found.start(&key), None);
        if guide.is_none() {
            if let Err(error) = self.check(request) {
                return Stage::Refused(Transaction::open(), error);
            }
            drop(key);
            (key, found, guide, first) = self.start_anew(request, found.number, &mut turn);
        }
        if let (Some(Guide::Path(paths, path)), true) =
            (&guide, request.options.config.compile_once && retried.is_none())
            && let Some(parts) = self.skip_check(&paths.list[*path], &mut key, found.number, mode)
        {
            let Some(parts) = parts else {
                drop((key, turn, first));
                return self.look_up(request, Some(found.number));
            };
            return Stage::Done(parts);
        }
        let (config, guide) = (request.options.effective_config(), guide.unwrap_or(Guide::None));
        let purpose = match mode {
            Mode::Ahead => Purpose::Ahead,
            _ if config.fullgraph || config.compile_once => Purpose::WholeCall,
            _ => Purpose::Call,
        };
        let (origin, start) = (first.as_ref().map(|_| Origin::of(self.name)), || {
            Capture::start(&mut key, request.options, request.arguments, purpose, guide)
        });
        // The operations would meet the same error.
        let Ok(capture) = (match origin {
            Some(origin) => origin.resume(start),
            None => start(),
        }) else {
            return self.eagerly(request, mode, turn);
        };
        let (name, line, number) = (self.name, Location::caller(), found.number);
        Stage::Running(Box::new(Running {
            capture,
            call: Details { key, function, name, line, number, config, mode, first, _turn: turn },
        }))
    }

    /// For a call that no path admits, unless another thread is making one.
    #[track_caller]
    #[cold]
    fn start_anew(
        &'static self,
        request: Request,
        number: u64,
        turn: &mut Option<Box<Turn>>,
    ) -> (Key, Found, Option<Guide>, Option<Box<First>>) {
        let (function, tracing, start) = (self.function(), self.tracing.try_lock_for(PATIENCE), Instant::now());
        let (mut key, labels) = Key::with_labels(request);
        let mut found = Found { number, ..function.lock().find(&key) };
        if let Some(guide) = found.start(&key) {
            drop(tracing);
            if found.takes_turns && turn.is_none() {
                *turn = Some(self.turns.take(&key));
                key = Key::new(request);
            }
            return (key, found, Some(guide), None);
        }
        let latest = function.lock().explain(&key, &labels, Location::caller());
        let (guide, first) =
            (Guide::Earlier(found.paths.take(), latest), First { symbol_names: labels.symbols.into(), start, tracing });
        (key, found, Some(guide), Some(Box::new(first)))
    }

    /// The result of a call on this path, if it has a shortcut, and unless that is given up.
    #[inline]
    fn skip_check(&self, path: &Path, key: &mut Key, number: u64, mode: Mode) -> Option<Option<Parts>> {
        let compiled = Compiled::of(path);
        let shortcut = compiled
            .shortcut
            .get()
            .filter(|shortcut| !matches!(mode, Mode::Compare(_)) && shortcut.prepare(key, &compiled.ending.tracked))?;
        compiled.last_call.store(number, Relaxed);
        let bound = compiled.uncut().lock().serve(&key.sizes);
        Some(match bound {
            Ok(bound) if mode == Mode::Ahead => {
                inspect::note(self.name, &bound);
                Some(shortcut.failed(modes::conclude_ahead(Ok(())), key))
            }
            Ok(bound) => shortcut.run(&bound, key, &path.late_guards),
            Err(error) => Some(shortcut.failed(error, key)),
        })
    }

    #[track_caller]
    fn check(&self, request: Request) -> Result<()> {
        let check = |signature: &Signature| Origin::of(self.name).run(|| signature.check(request.arguments));
        request.options.signature.map_or(Ok(()), check)
    }

    #[track_caller]
    fn eagerly(&self, request: Request, mode: Mode, turn: Option<Box<Turn>>) -> Stage {
        match self.check(request) {
            Err(error) => Stage::Refused(Transaction::open(), error),
            Ok(()) if mode == Mode::Ahead => {
                let outcome =
                    Err(error!(Compile, "this call runs eagerly; `jit::report()` says why").during(self.name));
                Stage::Refused(Transaction::open(), modes::conclude_ahead(outcome))
            }
            Ok(()) => Stage::Eager(Transaction::open(), turn),
        }
    }

    #[track_caller]
    fn inline(&self, request: Request) -> Stage {
        if let Err(error) = self.check(request) {
            return Stage::Refused(Transaction::open(), error);
        }
        let (config, transaction, checked) = (request.options.config, Transaction::open(), trace::checked());
        let whole = if config.fullgraph { Some((Origin::of(self.name), trace::reads())) } else { None };
        let inlined = |event| Inlined { event, transaction, checked, whole };
        match if config.compile_once { Event::begin(request.instance, request.arguments, &[]) } else { Ok(Event::NONE) }
        {
            Ok(event) => Stage::Inlined(Box::new(inlined(event))),
            Err(parts) => Stage::Skipped(parts, Box::new(inlined(Event::NONE))),
        }
    }
}

impl Inlined {
    /// Eager code would get a kernel's error from a function that returns a `Result`, and so must this.
    fn conclude(self, parts: &Parts, is_result: bool) -> Result<()> {
        let Self { event, transaction, checked, whole } = self;
        event.end_with(&|| Some(parts.clone()));
        parts.failure.clone().or_else(|| parts.error()).map_or(Ok(()), Err)?;
        if let Some((origin, _)) = whole.filter(|(_, reads)| *reads != trace::reads()) {
            origin.run(|| trace::with(|recorder| recorder.recorded.read.map(not_whole).map_or(Ok(()), Err)))?;
        }
        if is_result {
            trace::check(parts.tensors(), checked)?;
        }
        transaction.commit()
    }
}

impl Call {
    /// Gives the result, running `body` unless the cache has done the work.
    #[inline]
    pub fn finish<R: Return>(self, body: impl FnOnce() -> R) -> R {
        match self.0 {
            Stage::Done(parts) => return R::from_parts(parts),
            Stage::Skipped(parts, inlined) => {
                return R::from_parts(Self(Stage::Inlined(inlined)).conclude(parts, R::IS_RESULT));
            }
            Stage::Refused(_, ref error) => {
                if let Some(refusal) = R::from_error(error) {
                    return refusal;
                }
            }
            _ => {}
        }
        let result = body();
        let Some(parts) = result.parts() else {
            self.abandon();
            return result;
        };
        // A tensor of the trace that still has a handle is taken to be kept by the code.
        drop(result);
        R::from_parts(self.conclude(parts, R::IS_RESULT))
    }

    /// One that gives this error.
    pub(crate) fn refused(error: Error) -> Self {
        Self(Stage::Refused(Transaction::open(), error))
    }

    #[cold]
    fn abandon(self) {
        if let Stage::Running(running) = self.0 {
            running.capture.abandon();
        }
    }

    /// From the parts of what the body has returned to those of the call's result.
    fn conclude(self, mut parts: Parts, is_result: bool) -> Parts {
        let outcome = match self.0 {
            Stage::Running(running) => running.conclude(&mut parts),
            Stage::Eager(transaction, _turn) => parts.error().map_or_else(|| transaction.commit(), Err),
            Stage::Inlined(inlined) => inlined.conclude(&parts, is_result),
            Stage::Refused(_undone, error) => Err(error),
            Stage::Done(_) | Stage::Skipped(..) => Ok(()),
        };
        Parts { failure: outcome.err(), ..parts }
    }
}
