//! Chooses among the candidates of a contest. One is used only after it has agreed with the plain kernel on this device.
//! All classes of sizes are timed at the first meeting, so a sequence that grows into another never waits.

use super::Runtime;
use super::trial::Trial;
use crate::backend::cube::launch::{Contest, Judge};
use crate::backend::cube::view::Form;
use crate::error::{ErrorKind, Result, warn};
use rustc_hash::FxHashMap;

/// For each class of sizes, a candidate's name, or `None` for the plain kernel.
type Winners = Vec<Option<&'static str>>;

#[derive(Default)]
pub struct Verdicts {
    pub winners: FxHashMap<(String, Vec<Form>, Vec<&'static str>), Winners>,
    /// The candidates that have failed on this device.
    pub dropped: Vec<&'static str>,
    /// A candidate that is used wherever it is offered, without a trial, and how often it was.
    #[cfg(test)]
    pub forced: Option<(&'static str, usize)>,
}

impl Judge for &'static Runtime {
    fn choose(&self, contest: &Contest, class: usize) -> Option<usize> {
        let mut verdicts = self.verdicts.lock();
        let names = Vec::from_iter(contest.candidates.iter().map(|candidate| candidate.name));
        let number = |wanted| contest.candidates.iter().position(|candidate| candidate.name == wanted);
        #[cfg(test)]
        if let Some((name, count)) = &mut verdicts.forced {
            return number(*name).inspect(|_| *count += 1);
        }
        let (key, Verdicts { winners, dropped, .. }) =
            ((contest.kind.clone(), contest.forms.to_vec(), names), &mut *verdicts);
        if winners.get(&key).is_none_or(|known| known.iter().flatten().any(|name| dropped.contains(name))) {
            let found = Tuning { runtime: self, contest, dropped }.winners();
            let found = found.inspect_err(|error| log::warn!("cannot try the kernels for {}: {error}", contest.kind));
            winners.insert(key.clone(), found.unwrap_or_default());
        }
        number((*winners[&key].get(class)?)?)
    }
}

struct Tuning<'a> {
    runtime: &'static Runtime,
    contest: &'a Contest<'a>,
    dropped: &'a mut Vec<&'static str>,
}

impl Tuning<'_> {
    fn winners(&mut self) -> Result<Winners> {
        let Self { runtime, contest, .. } = *self;
        let cases = (contest.cases)();
        let ragged = Trial::new(runtime, contest, &cases[0])?;
        // The driver may have changed since they were timed.
        #[cfg(feature = "compile-cache")]
        if let Some(kept) = self.load() {
            self.sift(&ragged, |name| kept.contains(&Some(name)))?;
            if kept.iter().flatten().all(|name| !self.dropped.contains(name)) {
                return Ok(kept);
            }
        }
        let sound = self.sift(&ragged, |_| true)?;
        let races_plain = sound.iter().all(|&at| !contest.candidates[at].is_preferred);
        let mut timings = Vec::new();
        for case in cases[1..].iter().filter(|_| !sound.is_empty()) {
            // A kernel may go wrong only at some sizes, so each class is checked too.
            let trial = Trial::new(runtime, contest, case)?;
            let entrants = self.sift(&trial, |_| true)?.into_iter().map(Some).chain(races_plain.then_some(None));
            let timed = entrants.map(|at| Ok((trial.time(at)?, at.map(|at| contest.candidates[at].name))));
            timings.push(timed.collect::<Result<Vec<_>>>()?);
        }
        log::debug!("kernels for {} of {:?} on `{}`: {timings:?}", contest.kind, contest.forms, runtime.name);
        let is_trusted = |(_, name): &(_, Option<_>)| name.is_none_or(|name| !self.dropped.contains(&name));
        let winners = Vec::from_iter(timings.into_iter().map(|times| times.into_iter().filter(is_trusted).min()?.1));
        #[cfg(feature = "compile-cache")]
        self.store(&winners);
        Ok(winners)
    }

    /// The wanted candidates that pass a trial. The others are dropped.
    fn sift(&mut self, trial: &Trial, is_wanted: impl Fn(&'static str) -> bool) -> Result<Vec<usize>> {
        let mut sound = Vec::new();
        for (at, name) in self.contest.candidates.iter().map(|candidate| candidate.name).enumerate() {
            if !is_wanted(name) || self.dropped.contains(&name) {
                continue;
            }
            match trial.check(at) {
                Ok(()) => sound.push(at),
                Err(error) if error.kind() == ErrorKind::Memory => return Err(error),
                Err(error) => {
                    let text = error.to_string();
                    let cause =
                        Vec::from_iter(text.rsplit("Caused by:").take(1).flat_map(str::split_whitespace).take(40))
                            .join(" ");
                    warn(&format!("`{}` does without the kernel `{name}`: {cause}", self.runtime.name));
                    self.dropped.push(name);
                }
            }
        }
        Ok(sound)
    }
}

#[cfg(feature = "compile-cache")]
impl Tuning<'_> {
    fn key(&self) -> u128 {
        let (Contest { kind, forms, candidates, .. }, runtime) = (self.contest, self.runtime);
        let device = (&runtime.client.properties().identity.name, &runtime.capabilities);
        cubecl::hash::StableHasher::hash_one(&format!("{device:?} {kind} {forms:?} {candidates:?}"))
    }

    fn load(&self) -> Option<Winners> {
        let text = crate::backend::cube::launch::cache::CACHE.as_ref()?.get(self.key())?;
        let names = || self.contest.candidates.iter().map(|candidate| candidate.name);
        Some(text.lines().map(|line| names().find(|name| *name == line)).collect())
    }

    fn store(&self, winners: &Winners) {
        if let Some(cache) = &*crate::backend::cube::launch::cache::CACHE {
            cache.put(self.key(), &String::from_iter(winners.iter().flat_map(|name| [name.unwrap_or(""), "\n"])));
        }
    }
}
