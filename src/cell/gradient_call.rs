//! Gradient calls for a cell's parameters.

use super::gradients::{BatchWeight, Gradient};
use super::state::{Snapshot, Transaction, publish, read_together};
use super::{Argument, Cell, Event, Gradients, Item, Parameter, Return, walk};
use crate::autodiff::{differentiate, divisor, variable, wide_zeros};
use crate::error::{Operation, Result};
use crate::ops::{Buckets, require, where_};
use crate::shape::guards::current_trace;
use crate::sparse::RowTensor;
use crate::tensor::tape::{self, Recording, Tape};
use crate::tensor::{Tensor, operation_with};
use std::any::TypeId;

/// Runs `function`, which gives a single number, and returns it with its gradients for the trainable parameters of a
/// cell, a parameter, or a tuple of them.
///
/// `function` may return a `Tensor` or a `Result<Tensor>`. It must compute on the calling thread. The gradient of a
/// half-precision parameter is `f32`.
///
/// ```
/// # use sporecast::prelude::*;
/// let w = Parameter::new(Tensor::from_vec(vec![1.0f32, 2.0], [2]));
/// let (loss, grads) = value_and_grad(&w, || w.value().square().sum_all())?;
/// assert_eq!(loss.item::<f32>()?, 5.0);
/// assert_eq!(grads.get(&w).unwrap().to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If the function fails, or gives anything but one float. What it has assigned is then undone.
#[track_caller]
pub fn value_and_grad<L: Into<Tensor>>(
    cell: &(impl Cell + ?Sized),
    function: impl FnOnce() -> L,
) -> Result<(Tensor, Gradients)> {
    let call = Call::start("value_and_grad", &cell, &[])?;
    call.finish(function().into()).map(|(loss, gradients, _)| (loss, gradients))
}

/// As [`value_and_grad`], with the gradients for some `inputs` too, which `function` must take from its argument.
/// For inputs alone, the cell is `&()`.
///
/// # Errors
/// As for [`value_and_grad`], or if an input is not a float tensor.
#[track_caller]
pub fn value_and_grad_at<L: Into<Tensor>>(
    cell: &(impl Cell + ?Sized),
    inputs: &[&Tensor],
    function: impl FnOnce(&[Tensor]) -> L,
) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
    let call = Call::start("value_and_grad_at", &cell, inputs)?;
    let loss = function(&call.inputs).into();
    call.finish(loss)
}

/// As [`value_and_grad`], for a `function` that gives something beside the loss, such as predictions.
///
/// ```
/// # use sporecast::prelude::*;
/// let (net, x) = (nn::Dense::new(2, 1), Tensor::ones([4, 2]));
/// let ((_loss, y), _grads) = value_and_grad_aux(&net, || {
///     let y = net.call(&x);
///     (y.square().mean_all(), y)
/// })?;
/// assert_eq!(y.shape().to_vec(), [4, 1]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// As for [`value_and_grad`].
#[doc(alias = "has_aux")]
#[track_caller]
pub fn value_and_grad_aux<L: Into<Tensor>, A>(
    cell: &(impl Cell + ?Sized),
    function: impl FnOnce() -> (L, A),
) -> Result<((Tensor, A), Gradients)> {
    let call = Call::start("value_and_grad_aux", &cell, &[])?;
    let (loss, aux) = function();
    call.finish(loss.into()).map(|(loss, gradients, _)| ((loss, aux), gradients))
}

pub(crate) struct Call {
    name: &'static str,
    pub parameters: Vec<Parameter>,
    pub inputs: Vec<Tensor>,
    /// Whether what the function assigns, such as running statistics, is dropped if a gradient is not finite.
    pub skips_overflow: bool,
    /// Keeps the watched values in place while other threads update the parameters.
    transaction: Transaction,
    recording: Recording,
}

impl Call {
    #[track_caller]
    pub fn start(name: &'static str, cell: &dyn Argument, given: &[&Tensor]) -> Result<Self> {
        let _operation = Operation::enter(name);
        let inputs = given.iter().map(|input| variable(name, input)).collect::<Result<Vec<_>>>()?;
        let (mut parameters, mut seen) = (Vec::new(), rustc_hash::FxHashSet::default());
        walk(cell, &mut |item| match item {
            Item::Parameter(parameter)
                if seen.insert(parameter.identity())
                    && parameter.requires_grad()
                    && parameter.value().dtype().is_float() =>
            {
                parameters.push(parameter.clone());
            }
            _ => {}
        });
        operation_with(name, &[], || super::shards::check_ties(&parameters))?;
        let values = read_together(&parameters);
        let pinned = parameters.iter().map(Parameter::identity).zip(values.iter().cloned()).collect();
        let transaction = Transaction::over(Snapshot { values: pinned, ..Snapshot::default() });
        let recording = Recording::start(values.into_iter().chain(inputs.iter().cloned()).collect());
        Ok(Self { name, parameters, inputs, skips_overflow: false, transaction, recording })
    }

    #[track_caller]
    pub fn finish(self, loss: Tensor) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        let Self { name, parameters, transaction, recording, skips_overflow, .. } = self;
        let tape = recording.finish_unexpanded();
        // The backward pass is one event of a compiled call, unless another gradient call is to see it.
        let words = (current_trace().is_some() && !tape::is_listening()).then(|| tape.describe()).flatten();
        let begin = |words: Vec<u64>| {
            Event::begin(TypeId::of::<Self>(), &(&parameters, &tape.watched, &loss, tape.tracks(&loss)), &words)
        };
        let (all, inputs) = match words.map_or(Ok(Event::NONE), begin) {
            Ok(event) => event.end(pull_back(name, tape, &parameters, &loss))?,
            Err(parts) => Result::<_>::from_parts(parts)?,
        };
        operation_with(name, &[], || commit(transaction, skips_overflow.then_some(&all))).map(|()| (loss, all, inputs))
    }

    /// As [`finish`](Self::finish), with dense gradients that go through `buckets` and are summed over the ranks. What the
    /// function has assigned to float parameters is summed too, as `weighted` makes it, and so is the loss. The gradients of the inputs stay
    /// this rank's own.
    #[track_caller]
    pub fn finish_on_all_ranks(
        self,
        cell: &dyn Argument,
        [loss, objective]: [Tensor; 2],
        weighted: impl Fn(&Tensor) -> Tensor,
        (ranks, buckets): (usize, impl FnOnce(&[Tensor]) -> Result<Buckets>),
    ) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        let (tape, writes) = (self.recording.finish(), self.transaction.into_writes());
        let (mut statistics, others): (Vec<_>, Vec<_>) =
            writes.into_iter().partition(|entry| entry.1.dtype().is_float());
        let mark = put_in_order(cell, &mut statistics).filter(|_| ranks > 1).map(|mark| mark % ((1 << 24) / ranks));
        let (values, count) = (tape.watched[..self.parameters.len()].to_vec(), self.parameters.len());
        let extras = statistics.iter().map(|(_, value)| value).chain([&loss]);
        let marked = mark.map(|mark| Tensor::scalar(mark as f32).to(loss.device()));
        let extras = Vec::from_iter(extras.map(|extra| weighted(extra).stop_gradient()).chain(marked));
        let samples = values.iter().map(wide_zeros).collect::<Result<Vec<_>>>()?;
        let mut buckets = operation_with(self.name, &[&loss], || buckets(&[&samples[..], &extras].concat()))?;
        operation_with(self.name, &[], || (count..).zip(extras).try_for_each(|(at, extra)| buckets.offer(at, extra)))?;
        let mut inputs = self.inputs;
        let mut offer = |position: usize, gradient: Tensor| {
            let Some(input) = position.checked_sub(count) else { return buckets.offer(position, gradient) };
            inputs[input] = gradient.cast(inputs[input].dtype());
            Ok(())
        };
        differentiate(self.name, tape, &objective, Some(&mut offer))?;
        let mut sums = operation_with(self.name, &[], || buckets.finish())?.into_iter();

        if let Some(mark) = mark
            && let Some(sum) = sums.next_back()
        {
            let rule = "every rank must update the same running statistics in a data-parallel step";
            operation_with(self.name, &[], || require(&sum.eq(mark * ranks), rule))?;
        }

        let (transaction, mut all) = (Transaction::open(), Gradients::default());
        for ((parameter, value), sum) in self.parameters.into_iter().zip(values).zip(&mut sums) {
            let hooked = parameter.run_hooks(&value, || sum.clone())?;
            all.add(parameter, Gradient::Dense(hooked.unwrap_or(sum)));
        }
        statistics.iter().zip(&mut sums).try_for_each(|((parameter, _), sum)| parameter.assign(&sum))?;
        publish(others)?;
        let loss = sums.next().map_or(loss.clone(), |sum| sum.cast(loss.dtype()));
        operation_with(self.name, &[], || commit(transaction, self.skips_overflow.then_some(&all)))
            .map(|()| (loss, all, inputs))
    }

    /// Ends the forward pass, whose assignments take effect, and leaves the backward one for later.
    pub fn suspend(self) -> Result<Suspended> {
        let Self { parameters, transaction, recording, .. } = self;
        let tape = recording.finish();
        transaction.commit().map(|()| Suspended { parameters, tape })
    }
}

/// A gradient call between its two passes.
pub(crate) struct Suspended {
    pub parameters: Vec<Parameter>,
    tape: Tape,
}

impl Suspended {
    /// From the gradient of a result, if there is one, to those of the parameters and then of the inputs. No hook has seen them.
    pub fn pull_back(self, result: &Tensor, gradient: Option<Tensor>) -> Result<Vec<Tensor>> {
        let seed = gradient.map(|gradient| (result.clone(), gradient));
        seed.iter().try_for_each(|_| self.tape.check_seen(result))?;
        crate::autodiff::pull_back(self.tape, seed.as_slice())
    }
}

impl Gradients {
    /// Dense ones, after the parameters' hooks.
    pub(crate) fn hooked(parameters: &[Parameter], gradients: impl IntoIterator<Item = Tensor>) -> Result<Self> {
        let hooked = |(parameter, gradient): (&Parameter, Tensor)| {
            Ok((parameter.clone(), parameter.run_hooks(&parameter.value(), || gradient.clone())?.unwrap_or(gradient)))
        };
        parameters.iter().zip(gradients).map(hooked).collect()
    }
}

/// The gradients of the parameters, and of the inputs that the tape watches after them.
#[track_caller]
fn pull_back(
    name: &'static str,
    mut tape: Tape,
    parameters: &[Parameter],
    loss: &Tensor,
) -> Result<(Gradients, Vec<Tensor>)> {
    tape.expand()?;
    let (values, weight) = (tape.watched.clone(), divisor(&tape, loss).map_or(BatchWeight::Unknown, BatchWeight::Mean));
    let mut sums = differentiate(name, tape, loss, None)?.into_iter().zip(values);
    let mut all = Gradients::default().with_batch_weight(weight);
    for (parameter, (sum, value)) in parameters.iter().zip(&mut sums) {
        let gradient = operation_with(name, &[], || {
            match (parameter.has_sparse_grad() && value.rank() == 2).then(|| sum.rows(&value)).flatten() {
                Some((indices, rows)) => Ok(Gradient::rows(RowTensor::of(&value, indices, rows)?.merged())),
                None => Ok(Gradient::Dense(sum.total(&value)?.widened())),
            }
        })?;
        let hooked = parameter.run_hooks(&value, || gradient.dense().clone())?;
        all.add(parameter.clone(), hooked.map_or(gradient, Gradient::Dense));
    }
    let inputs =
        operation_with(name, &[], || sums.map(|(sum, input)| Ok(sum.total(&input)?.cast(input.dtype()))).collect())?;
    Ok((all, inputs))
}

/// Commits the writes, but only if all these `gradients` are finite. Generators move on either way, or the next batch would
/// get the same random numbers.
fn commit(transaction: Transaction, gradients: Option<&Gradients>) -> Result<()> {
    let writes = transaction.into_writes();
    let Some(gradients) = gradients else { return publish(writes) };
    let (generators, others): (Vec<_>, _) = writes.into_iter().partition(|(parameter, _)| parameter.is_random_state());
    let (transaction, is_finite) = (Transaction::open(), std::cell::LazyCell::new(|| gradients.all_finite()));
    for (parameter, new) in others {
        parameter.assign(&where_(&is_finite.to(new.device()), new, &parameter))?;
    }
    publish(generators).and_then(|()| transaction.commit())
}

/// Sorts writes by their parameters' places in the cell, as the ranks may have made them in different orders. If there are
/// any, it gives a checksum of those places.
fn put_in_order(cell: &dyn Argument, writes: &mut [(Parameter, Tensor)]) -> Option<usize> {
    writes.first()?;
    let mut places = rustc_hash::FxHashMap::default();
    walk(cell, &mut |item| {
        if let Item::Parameter(parameter) = item {
            let next = places.len();
            places.entry(parameter.identity()).or_insert(next);
        }
    });
    let place =
        |(parameter, _): &(Parameter, Tensor)| places.get(&parameter.identity()).copied().unwrap_or(places.len());
    writes.sort_by_key(place);
    Some(crc32fast::hash(bytemuck::cast_slice(&Vec::from_iter(writes.iter().map(place)))) as usize)
}
