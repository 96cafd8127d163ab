//! A call whose code is running, and how it ends: on the path that it has followed, on a new one, or one operation at a time.

use super::capture::{Capture, Captured};
use super::execute::{Outputs, Updates, execute, moved, recompute};
use super::function::Function;
use super::key::Key;
use super::modes::{self, Mode};
use super::path::{Compiled, assemble};
use super::segments::Segment;
use super::shortcut::{Shortcut, evaluated};
use super::turns::Turn;
use super::{JitConfig, compare, inspect};
use crate::backend::Array;
use crate::backend::world::Attempt;
use crate::cell::{Parts, Piece};
use crate::error::{Error, Line, Origin, Result, error};
use crate::ir::Value;
use crate::ops::give_back_draws;
use crate::platform::Instant;
use crate::tensor::Tensor;
use crate::tensor::tape::{self, Rule};
use crate::tensor::trace::{Break, MAX_CUTS, Path};
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Running {
    pub capture: Capture,
    pub call: Details,
}

pub(super) struct Details {
    pub key: Key,
    pub function: &'static Mutex<Function>,
    /// The function's, and the caller's.
    pub name: &'static str,
    pub line: Line,
    /// The number of the call among the function's.
    pub number: u64,
    pub config: JitConfig,
    pub mode: Mode,
    pub first: Option<Box<First>>,
    pub _turn: Option<Box<Turn>>,
}

/// For a call that has found no path to start on.
pub(super) struct First {
    pub symbol_names: Arc<[String]>,
    pub start: Instant,
    /// Other threads wait for its path.
    pub tracing: Option<MutexGuard<'static, ()>>,
}

pub(super) fn not_whole(broken: Break) -> Error {
    error!(Compile, "it must be one graph, but {broken}")
}

impl Running {
    /// Makes `parts` those of the call's result.
    #[inline]
    pub fn conclude(self, parts: &mut Parts) -> Result<()> {
        let Self { capture, mut call } = self;
        let mut captured = capture.finish(&mut call.key, parts)?;
        let outcome = call.complete(&mut captured, parts);
        if outcome.is_err() && captured.handles.len() > captured.returned {
            let (recorded, _attempt) =
                (&mut captured.recorder.recorded, (call.mode == Mode::Ahead).then(Attempt::pretending));
            recorded.inputs = call.key.inputs.iter().map(|input| input.tensor.clone()).collect();
            recorded.rescue(&captured.handles[captured.returned..]);
        }
        let (mut tensors, mut sizes) = (outcome?.into_iter(), captured.sizes.iter());
        for piece in &mut parts.pieces {
            match piece {
                Piece::Tensor(tensor) => tensors.next().into_iter().for_each(|result| *tensor = result),
                Piece::Dim(dim) => sizes.next().into_iter().for_each(|size| *dim = evaluated(size, &call.key)),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Details {
    #[cold]
    fn blame(&self, error: Error) -> Error {
        error.at(|| (Origin { operation: self.name, location: self.line, ..Origin::current() }, String::new()))
    }

    #[inline]
    fn complete(&mut self, captured: &mut Captured, parts: &Parts) -> Result<Outputs> {
        let recorded = &captured.recorder.recorded;
        if self.mode == Mode::Ahead {
            give_back_draws(recorded.draws);
        }
        if let Some(read) = recorded.read.filter(|_| self.config.fullgraph || self.mode == Mode::Ahead) {
            return Err(self.blame(not_whole(read)));
        }
        // A compiled gradient cannot be differentiated again.
        let is_compilable = captured.ending.tracked.is_empty() || tape::depth() == 1;
        let new;
        let path = match (&recorded.paths, recorded.followed()) {
            (Some(paths), Some(path)) if is_compilable => {
                if paths.latest.load(Relaxed) != recorded.path {
                    paths.latest.store(recorded.path, Relaxed);
                }
                path
            }
            _ => {
                new = self.add_path(captured, is_compilable)?;
                match &new {
                    Some(path) => &**path,
                    None if self.mode == Mode::Ahead => {
                        return Err(self.blame(error!(Compile, "it gives no graph; `jit::report()` says why")));
                    }
                    None => return self.interpret(captured),
                }
            }
        };
        let compiled = Compiled::of(path);
        compiled.last_call.store(self.number, Relaxed);
        if self.config.compile_once {
            Shortcut::offer(path, captured, &self.key, parts);
        }
        if self.mode == Mode::Ahead {
            return Err(modes::conclude_ahead(self.compile_ahead(path)));
        }
        // Its first reads were computed one by one, and going on so computes nothing twice.
        if recorded.cuts > 0 && recorded.followed().is_none() && captured.ending.tracked.is_empty() {
            return self.interpret(captured);
        }
        let bound = compiled.last.lock().serve(&self.key.sizes)?;
        if recorded.found.len() > self.key.sizes.len() {
            self.key.found.clone_from(&recorded.found);
        }
        let Captured { recorder, handles, returned, .. } = captured;
        let mut handles = handles.iter().enumerate();
        let mut place = |array: Array| match handles.next() {
            Some((position, handle)) if position >= *returned => {
                handle.fill(Ok(array));
                Ok(handle.clone())
            }
            Some((_, handle)) => Ok(moved(array, handle.device())?.marked_split(handle.split_among())),
            None => unreachable!("the graph gives a tensor for each handle"),
        };
        execute(&bound, &mut self.key, Some(&mut recorder.recorded), &[], &mut place)
    }

    fn compile_ahead(&self, path: &Path) -> Result<()> {
        let (compiled, sizes) = (Compiled::of(path), &self.key.sizes);
        if compiled.shortcut.get().is_some() || inspect::is_waiting() {
            return compiled.uncut().lock().serve(sizes).map(|bound| inspect::note(self.name, &bound));
        }
        for segment in Segment::all_of(path) {
            segment.with_caches(|caches| caches.serve(sizes)).transpose()?;
        }
        compiled.last.lock().serve(sizes).map(drop)
    }

    /// Keeps the trace as a path, if it can be one and there is room.
    #[cold]
    fn add_path(&mut self, captured: &Captured, is_compilable: bool) -> Result<Option<Arc<Path>>> {
        let (recorded, start) =
            (&captured.recorder.recorded, self.first.as_ref().map_or_else(Instant::now, |first| first.start));
        let parent = recorded.paths.as_ref().filter(|_| self.first.is_none()).map(|paths| &*paths.list[recorded.path]);
        let names = self
            .first
            .as_ref()
            .map(|first| &first.symbol_names)
            .or(parent.map(|path| &Compiled::of(path).symbol_names));
        let (Some(symbols), Some(names)) = (&captured.symbols, names.cloned()) else {
            self.function.lock().count_eager_call();
            return Ok(None);
        };
        if let (Some(departure), Mode::Compare(_)) = (&recorded.departure, self.mode)
            && parent.is_some_and(|path| Compiled::of(path).shortcut.get().is_some())
        {
            return Err(compare::frozen(departure));
        }
        // The other late symbols had no true value while the code ran.
        let is_bound = |symbol: usize| recorded.found.get(symbol) == Some(&symbols.examples[symbol]);
        let is_compilable = is_compilable
            && (captured.ending.tracked.is_empty() || captured.gradient.is_some())
            && recorded.unrolled.is_empty()
            && recorded.cuts <= MAX_CUTS
            && symbols.guards.iter().all(|guard| !guard.size.mentions(&|symbol| !is_bound(symbol)));
        let usage = {
            let mut function = self.function.lock();
            let mut written =
                captured.ending.writes.iter().filter_map(|(input, ..)| self.key.inputs[*input].parameter.as_ref());
            let reads = recorded.reads > 0 || recorded.cuts > 0;
            let takes_turns =
                written.any(|parameter| reads || parameter.is_random_state() && !self.config.compile_once);
            function.learn(&self.key, recorded, takes_turns);
            let is_kept = is_compilable && function.has_room(&self.key);
            if let (Some(departure), Some(parent)) = (&recorded.departure, parent)
                && (is_kept || !recorded.unrolled.is_empty())
            {
                function.explain_departure(departure, parent, &recorded.found, self.line);
            }
            if !is_kept {
                function.count_eager_call();
                return Ok(None);
            }
            function.usage()
        };
        let path = Arc::new(assemble(captured, symbols, &self.key, names, self.config, &usage));
        usage.spend(start.elapsed());
        Compiled::of(&path).last_call.store(self.number, Relaxed);
        self.function.lock().keep(&self.key, &path);
        // A call that has read what it goes on to assign keeps its turn.
        if recorded.cuts == 0 && recorded.reads == 0 {
            self.first.iter_mut().for_each(|first| first.tracing = None);
        }
        Ok(Some(path))
    }

    /// Ends the call without a compiled graph, as eager code would, so that a gradient call around it sees each operation.
    #[cold]
    fn interpret(&mut self, captured: &mut Captured) -> Result<Outputs> {
        let Captured { recorder, ending, handles, returned, .. } = captured;
        let (recorded, writes) = (&mut recorder.recorded, ending.writes.iter().map(|(_, value, _)| value));
        let wanted = Vec::<Value>::from_iter(ending.results.iter().chain(writes).chain(&ending.checked).copied());
        let certain = if ending.tracked.is_empty() { 0..usize::MAX } else { recorded.restart() };
        let check = |tensors: Vec<Tensor>| {
            // A result can carry a kernel's error to its reader, unless a parameter is about to change.
            let (results, others) = tensors.split_at(if ending.writes.is_empty() { handles.len() } else { 0 });
            results.iter().try_for_each(|result| result.array().map(drop))?;
            others.iter().try_for_each(|other| other.array()?.check_fault()).map(|()| tensors)
        };
        let mut tensors = check(recorded.compute(&wanted, certain))?;
        Updates::with(&mut self.key, ending.writes.iter().map(|(input, ..)| *input), |key, updates| {
            if updates.are_stale {
                tensors = check(recompute(recorded, key, &wanted))?;
            }
            let value =
                |(new, (.., device)): (&Tensor, &(_, _, _))| moved(new.array()?.row_major()?.into_owned(), *device);
            updates.commit(tensors[handles.len()..].iter().zip(&ending.writes).map(value).collect::<Result<_>>()?)
        })?;
        self.key.found.clone_from(&recorded.found);
        let result = |(position, (handle, computed)): (usize, (&Tensor, &Tensor))| {
            let result = computed.to(handle.device()).marked_split(handle.split_among());
            if position >= *returned {
                handle.fill(result.array().cloned());
                tape::record(
                    || Rule::Custom(Arc::new(|gradients| Ok(gradients.to_vec()))),
                    &[&result],
                    std::slice::from_ref(handle),
                )?;
            }
            Ok(result)
        };
        handles.iter().zip(&tensors).enumerate().map(result).collect()
    }
}
