//! What branches and loops share: the attempt to record them, and the ways between the user's types and their parts.

use crate::cell::state::{self, Snapshot, Transaction};
use crate::cell::{Parameter, Parts, Return};
use crate::dtype::DType;
use crate::error::{Error, Origin, Result, ensure};
use crate::shape::Size;
use crate::shape::guards::{Mark, all_equal, equal};
use crate::tensor::{Tensor, trace};
use std::cell::Cell;

/// Why closures cannot become a primitive.
pub(super) struct Obstacle(pub &'static str);

const FAILS: &str =
    "a branch or a loop's body fails when it is traced, which both branches are; make it fit its tensors";

/// What a loop returns early has only now been seen, and another try can give that a place in all branches.
pub(super) const LEARNT: &str = "the values that a loop returns early keep changing their form";
const MAX_TRIES: usize = 4;

impl From<Error> for Obstacle {
    fn from(_: Error) -> Self {
        Self(FAILS)
    }
}

/// Keeps the `Err` that a closure of the user's gave, while code that knows only parts winds up.
pub(super) struct Escape<R>(Cell<Option<R>>);

impl<R: Return> Escape<R> {
    /// `work` gives nothing only if its latest call of [`Self::parts`] did.
    pub fn run(work: impl FnOnce(&Self) -> Option<Parts>) -> R {
        let escape = Self(Cell::new(None));
        work(&escape).map(R::from_parts).or(escape.0.take()).expect("a closure gave `Err`")
    }

    pub fn parts(&self, result: R) -> Option<Parts> {
        result.parts().or_else(|| {
            self.0.set(Some(result));
            None
        })
    }
}

/// A result that carries the error. `sample` shows what a result holds; nothing that it assigns is kept.
pub(super) fn refuse(error: Error, sample: impl FnOnce() -> Option<Parts>) -> Option<Parts> {
    let _undone = Transaction::open();
    Some(Parts { failure: Some(error), ..sample()? })
}

/// What a branch or a loop gives that has run step by step.
pub(super) fn unrolled(result: Parts) -> Parts {
    result.with(result.tensors().map(crate::tensor::tape::opaque))
}

/// The one `bool` of a condition, without axes.
pub(super) fn truth(origin: &Origin, condition: &Tensor) -> Result<Tensor> {
    origin.run(|| {
        let ty = condition.ty()?;
        ensure!(
            ty.dtype == DType::Bool,
            DType,
            "the condition must be bool, not {}; compare it, as in `ne(0)`",
            ty.dtype
        );
        let is_one = equal(&ty.len(), &Size::ONE);
        ensure!(is_one, Shape, "the condition has {} elements, not 1; use `any_all`, `all_all` or `where_`", ty.len());
        condition.reshaped([])
    })
}

/// Gives what `record` does, if the thread is tracing and nothing stands in the way. Otherwise the code goes step by step.
pub(super) fn attempt<T>(origin: &Origin, record: impl Fn() -> Result<T, Obstacle>) -> Option<T> {
    origin.resume(|| trace::may_record(origin.location)).then_some(())?;
    let outcome = (0..MAX_TRIES).map(|_| record()).find(|outcome| !matches!(outcome, Err(Obstacle(LEARNT))));
    outcome
        .unwrap_or(Err(Obstacle(LEARNT)))
        .map_err(|Obstacle(reason)| origin.resume(|| trace::unroll(origin.location, reason)))
        .ok()
}

/// One try at recording the bodies of a primitive.
pub(super) struct Recording {
    mark: Mark,
    reads: Option<usize>,
    /// The parameters that the bodies assign. Their values follow the bodies' other results.
    pub assigned: Vec<Parameter>,
    newly_assigned: Vec<Parameter>,
}

impl Recording {
    /// Runs `record` until it has run knowing all the parameters that it assigns.
    pub fn settled<T>(mut record: impl FnMut(&mut Self) -> Result<T, Obstacle>) -> Result<(T, Self), Obstacle> {
        let mut recording =
            Self { mark: Mark::now(), reads: trace::reads(), assigned: Vec::new(), newly_assigned: Vec::new() };
        for _ in 0..2 {
            let recorded = record(&mut recording)?;
            if recording.newly_assigned.is_empty() {
                return Ok((recorded, recording));
            }
            recording.assigned.append(&mut recording.newly_assigned);
        }
        Err(Obstacle("a branch or a loop assigns other parameters each time that it is traced"))
    }

    pub fn values(&self) -> Vec<Tensor> {
        self.assigned.iter().map(Parameter::value).collect()
    }

    /// Runs a closure while the assigned parameters have these values. Gives its results and their new values.
    pub fn body<const N: usize>(
        &mut self,
        values: &[Tensor],
        closure: impl FnOnce() -> Option<[Parts; N]>,
    ) -> Result<([Parts; N], Vec<Tensor>), Obstacle> {
        let values = self.assigned.iter().map(Parameter::identity).zip(values.iter().cloned()).collect();
        let transaction = Transaction::over(Snapshot { values, ..Snapshot::default() });
        let results = closure();
        let values = self.values();
        for (parameter, _) in transaction.into_writes() {
            if !self.assigned.contains(&parameter) && !self.newly_assigned.contains(&parameter) {
                self.newly_assigned.push(parameter);
            }
        }
        let results = results.filter(|_| trace::reads() == self.reads).ok_or(Obstacle(FAILS))?;
        for parts in &results {
            parts.error().map_or(Ok(()), Err)?;
            let shapes = parts.tensors().flat_map(Tensor::shape);
            if shapes.chain(parts.dims()).any(|dim| dim.size().is_ok_and(|size| self.mark.is_before(&size))) {
                return Err(Obstacle("a size that depends on data leaves a branch or a loop; pad or reduce it inside"));
            }
        }
        if self.mark.has_later_symbols_guarded() {
            return Err(Obstacle("a branch or a loop needs to know a size that depends on data; use `where_` instead"));
        }
        Ok((results, values))
    }

    /// Gives the assigned parameters their values from the primitive.
    pub fn publish(self, values: &[Tensor]) -> Result<()> {
        state::publish(self.assigned.into_iter().zip(values.iter().cloned()).collect())
    }
}

/// Whether either can stand for the other in a graph.
pub(super) fn are_alike(origin: &Origin, a: &Parts, b: &Parts) -> bool {
    let same_type = |(a, b): (&Tensor, &Tensor)| match (a.ty(), b.ty()) {
        (Ok(x), Ok(y)) => x.dtype == y.dtype && a.device() == b.device() && all_equal(&x.shape, &y.shape),
        _ => false,
    };
    origin.resume(|| a.is_like(b) && a.tensors().zip(b.tensors()).all(same_type))
}
