//! Gradient calls for a cell's parameters.

use super::gradients::Gradient;
use super::state::{Snapshot, Transaction, publish, read_together};
use super::{Argument, Cell, Gradients, Item, Parameter, walk};
use crate::autodiff::{ByRows, differentiate, variable};
use crate::backend::world::World;
use crate::error::{Operation, Result};
use crate::ops::{Buckets, concat, require};
use crate::sparse::RowTensor;
use crate::tensor::tape::Recording;
use crate::tensor::{Tensor, operation_with};

/// Runs `function`, which gives a single number, and returns it with its gradients for the trainable parameters of a
/// cell, a parameter, or a tuple of them.
///
/// `function` may return a `Tensor` or a `Result<Tensor>`. It must compute on the calling thread.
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
    inputs: Vec<Tensor>,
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
            Item::Parameter(own)
                if seen.insert(own.identity()) && own.requires_grad() && own.value().dtype().is_float() =>
            {
                parameters.push(own.clone());
            }
            _ => {}
        });
        let values = read_together(&parameters);
        let pinned = parameters.iter().map(Parameter::identity).zip(values.iter().cloned()).collect();
        let transaction = Transaction::over(Snapshot { values: pinned, ..Snapshot::default() });
        let recording = Recording::start(values.into_iter().chain(inputs.iter().cloned()).collect());
        Ok(Self { name, parameters, inputs, transaction, recording })
    }

    #[track_caller]
    fn finish(self, loss: Tensor) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        let tape = self.recording.finish();
        let values = tape.watched[..self.parameters.len()].to_vec();
        let sparse =
            self.parameters.iter().zip(&values).filter(|(own, value)| own.has_sparse_grad() && value.rank() == 2);
        let mut by_rows: ByRows = sparse.map(|(_, value)| (value.identity(), Vec::new())).collect();
        let mut gradients = differentiate(self.name, tape, &loss, &mut by_rows, None)?;
        let inputs = gradients.split_off(self.parameters.len());
        let mut all = Gradients::default();
        for ((parameter, value), dense) in self.parameters.into_iter().zip(values).zip(gradients) {
            let gradient = match by_rows.remove(&value.identity()) {
                Some(parts) => operation_with(self.name, &[], || joined(&value, parts))?,
                None => Gradient::Dense(dense),
            };
            let hooked = parameter.run_hooks(&value, || gradient.dense().clone())?;
            all.add(parameter, hooked.map_or(gradient, Gradient::Dense));
        }
        self.transaction.commit().map(|()| (loss, all, inputs))
    }

    /// As [`finish`](Self::finish), with dense gradients that go through `buckets` and are summed over the ranks. What the
    /// function has assigned to float parameters is summed too, as `weighted` makes it, and so is the loss.
    #[track_caller]
    pub fn finish_on_all_ranks(
        self,
        cell: &dyn Argument,
        [loss, objective]: [Tensor; 2],
        weighted: impl Fn(&Tensor) -> Tensor,
        buckets: impl FnOnce(&[Tensor]) -> Result<Buckets>,
    ) -> Result<(Tensor, Gradients)> {
        let (tape, writes) = (self.recording.finish(), self.transaction.into_writes());
        let (mut statistics, others): (Vec<_>, Vec<_>) = writes.into_iter().partition(|own| own.1.dtype().is_float());
        let ranks = World::get()?.size;
        let mark = put_in_order(cell, &mut statistics).filter(|_| ranks > 1).map(|mark| mark % ((1 << 24) / ranks));
        let (values, count) = (tape.watched.clone(), self.parameters.len());
        let extras = statistics.iter().map(|(_, value)| value).chain([&loss]);
        let marked = mark.map(|mark| Tensor::scalar(mark as f32).to(loss.device()));
        let extras = Vec::from_iter(extras.map(|own| weighted(own).stop_gradient()).chain(marked));
        let mut buckets = operation_with(self.name, &[&loss], || buckets(&[&values[..], &extras].concat()))?;
        let mut offer = |position, tensor| buckets.offer(position, tensor);
        operation_with(self.name, &[], || (count..).zip(extras).try_for_each(|(at, extra)| offer(at, extra)))?;
        differentiate(self.name, tape, &objective, &mut ByRows::default(), Some(&mut offer))?;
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
        transaction.commit().map(|()| (loss, all))
    }
}

/// Sorts writes by their parameters' places in the cell, as the ranks may have made them in different orders. If there are
/// any, it gives a checksum of those places.
fn put_in_order(cell: &dyn Argument, writes: &mut [(Parameter, Tensor)]) -> Option<usize> {
    writes.first()?;
    let mut places = rustc_hash::FxHashMap::default();
    walk(cell, &mut |item| {
        if let Item::Parameter(own) = item {
            let next = places.len();
            places.entry(own.identity()).or_insert(next);
        }
    });
    let place = |(own, _): &(Parameter, Tensor)| places.get(&own.identity()).copied().unwrap_or(places.len());
    writes.sort_by_key(place);
    Some(crc32fast::hash(bytemuck::cast_slice(&Vec::from_iter(writes.iter().map(place)))) as usize)
}

fn joined(table: &Tensor, mut parts: Vec<(Tensor, Tensor)>) -> Result<Gradient> {
    parts.extend(parts.is_empty().then(|| (table.counting(0), table.zeros_shaped((0, table.dim(1))))));
    let (indices, rows): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    let whole = |parts: Vec<Tensor>| if let [only] = &parts[..] { only.clone() } else { concat(&parts, 0) };
    Ok(Gradient::rows(RowTensor::of(table, whole(indices), whole(rows))?.merged()))
}
