//! The entries that an [`Event`] has made. A call that skips the event only notes that on its tape, and makes the entries if
//! its backward pass cannot be skipped too.

use super::{Entry, Mean, Rule, TAPES, Tape, mark, pass_on};
use crate::error::{Origin, Result};
use crate::ir::Op;
use crate::tensor::Tensor;
use crate::tensor::trace::event::Event;
use crate::tensor::trace::{self, is_self_contained};
use smallvec::SmallVec;
use std::sync::Arc;

type Numbers = SmallVec<[usize; 2]>;

/// It has the event's numbers for tensors.
pub(in crate::tensor) struct Stretch {
    entries: Vec<(Op, [Numbers; 2], Origin)>,
    /// Each result that is a mean, with its divisor and its terms.
    means: Vec<(usize, usize, Option<usize>)>,
    /// The results that the tape tracks, in order.
    tracked: Vec<usize>,
    words: Vec<u64>,
}

#[derive(Clone)]
pub(super) struct Skipped {
    /// The number of entries before it.
    position: usize,
    event: Arc<Event>,
    /// Those that it was given, and those that it returned.
    handles: Vec<Tensor>,
    given: usize,
}

impl Skipped {
    fn stretch(&self) -> &Stretch {
        self.event.taped.as_ref().expect("an event without entries is not noted")
    }
}

/// The number of entries on the thread's innermost tape, those of skipped events included.
pub(in crate::tensor) fn len() -> usize {
    let len = |tape: &Tape| {
        tape.entries.len() + tape.skipped.iter().map(|skipped| skipped.stretch().entries.len()).sum::<usize>()
    };
    TAPES.with_borrow(|tapes| tapes.last().map_or(0, len))
}

/// Its entries from `first` on, unless their gradient would run the user's code.
pub(in crate::tensor) fn stretch(first: usize, number: &mut dyn FnMut(&Tensor) -> usize) -> Option<Stretch> {
    TAPES.with_borrow_mut(|tapes| {
        let tape = tapes.last_mut()?;
        tape.expand().ok()?;
        let (entries, means, tracked, words) = Default::default();
        let mut stretch = Stretch { entries, means, tracked, words };
        for entry @ Entry { rule, operands, results, origin } in &tape.entries[first..] {
            let (Rule::Primitive(op), ()) = (rule, tape.describe_entry(entry, &mut stretch.words)?) else {
                return None;
            };
            let numbers = [&operands[..], results].map(|tensors| tensors.iter().map(&mut *number).collect());
            stretch.entries.push((op.clone(), numbers, origin.clone()));
            for result in results.iter().filter(|result| tape.tracks(result)) {
                stretch.tracked.push(number(result));
                if let Some(Mean { divisor, terms }) = tape.means.get(&result.identity()) {
                    stretch.means.push((number(result), number(divisor), terms.as_ref().map(&mut *number)));
                }
            }
        }
        stretch.tracked.sort_unstable();
        Some(stretch)
    })
}

/// Notes an event on the thread's tape. The first `given` of the handles are those that it was given.
pub(in crate::tensor) fn skip(event: &Arc<Event>, handles: &[Tensor], given: usize) {
    TAPES.with_borrow_mut(|tapes| {
        let Some(tape) = tapes.last_mut() else { return };
        let skipped = Skipped { position: tape.entries.len(), event: event.clone(), handles: handles.into(), given };
        let mark = handles.iter().map(mark).max().unwrap_or(0);
        for result in skipped.stretch().tracked.iter().map_while(|&number| handles.get(number)) {
            pass_on(mark, std::slice::from_ref(result));
            tape.tracked.insert(result.identity());
        }
        tape.skipped.push(skipped);
    });
}

impl Tape {
    /// Makes the entries of the events that have been skipped.
    pub fn expand(&mut self) -> Result<()> {
        if self.skipped.is_empty() {
            return Ok(());
        }
        let (mut rest, mut done) = (std::mem::take(&mut self.entries).into_iter(), 0);
        for skipped in std::mem::take(&mut self.skipped) {
            self.entries.extend(rest.by_ref().take(skipped.position - done));
            done = skipped.position;
            let (Stretch { entries, means, tracked, .. }, mut handles) = (skipped.stretch(), skipped.handles.clone());
            let (mark, inner) =
                (handles.iter().map(mark).max().unwrap_or(0), &skipped.event.made[handles.len() - skipped.given..]);
            trace::with(|recorder| {
                handles.extend(inner.iter().map(|&(value, device)| recorder.tensor(value, device)));
                Ok(())
            })?;
            for &number in tracked {
                pass_on(mark, &handles[number..=number]);
                self.tracked.insert(handles[number].identity());
            }
            let tensor = |&number: &usize| handles[number].clone();
            self.entries.extend(entries.iter().map(|(op, [operands, results], origin)| Entry {
                rule: Rule::Primitive(op.clone()),
                operands: operands.iter().map(tensor).collect(),
                results: results.iter().map(tensor).collect(),
                origin: origin.clone(),
            }));
            for (result, divisor, terms) in means {
                self.means.insert(
                    handles[*result].identity(),
                    Mean { divisor: tensor(divisor), terms: terms.as_ref().map(tensor) },
                );
            }
        }
        self.entries.extend(rest);
        Ok(())
    }

    /// Words that, with the trace's nodes and the watched tensors, decide all that a backward pass records. There are none if
    /// that would run the user's code.
    pub fn describe(&self) -> Option<Vec<u64>> {
        let (mut words, mut skipped) = (Vec::new(), self.skipped.iter().peekable());
        for position in 0..=self.entries.len() {
            while let Some(event) = skipped.next_if(|event| event.position == position) {
                words.extend_from_slice(&event.stretch().words);
            }
            self.entries.get(position).map_or(Some(()), |entry| self.describe_entry(entry, &mut words))?;
        }
        Some(words)
    }

    fn describe_entry(&self, Entry { rule, operands, results, .. }: &Entry, words: &mut Vec<u64>) -> Option<()> {
        let word =
            |tensor: &Tensor| tensor.traced_value().filter(|_| !tensor.is_split()).map(|value| value.node as u64 + 2);
        matches!(rule, Rule::Primitive(op) if is_self_contained(op)).then_some(())?;
        words.push(word(&results[0])?);
        words.extend(operands.iter().map(|operand| u64::from(self.tracks(operand))));
        for Mean { divisor, terms } in results.iter().filter_map(|result| self.means.get(&result.identity())) {
            words.extend([u64::MAX, word(divisor)?, terms.as_ref().map_or(Some(0), word)?]);
        }
        Some(())
    }

    /// Each handle that it holds, as often as it does.
    pub fn handles(&self) -> impl Iterator<Item = &Tensor> {
        let of_entries = self.entries.iter().flat_map(|entry| entry.operands.iter().chain(&entry.results));
        let of_means = self.means.values().flat_map(|mean| mean.terms.iter().chain([&mean.divisor]));
        of_entries.chain(of_means).chain(self.skipped.iter().flat_map(|event| &event.handles))
    }
}
