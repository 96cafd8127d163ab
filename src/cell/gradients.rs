//! Gradients for a cell's parameters.

use super::state::{Snapshot, Transaction, read_together};
use super::{Argument, Cell, Item, Parameter, Walk, walk};
use crate::autodiff::{differentiate, variable};
use crate::error::{Operation, Result};
use crate::tensor::Tensor;
use crate::tensor::tape::Recording;
use rustc_hash::FxHashMap;

/// The gradient of a loss for each trainable parameter of a cell.
///
/// It can be collected from pairs, which is how to change gradients before a step:
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(2, 1);
/// let (_, grads) = value_and_grad(&net, || net.call(&Tensor::full([4, 2], 9)).sum_all())?;
/// let clipped: Gradients = grads.iter().map(|(p, g)| (p.clone(), g.clamp(-1, 1))).collect();
/// assert_eq!(clipped.get(&net.weight).unwrap().to_vec::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    entries: Vec<(Parameter, Tensor)>,
    positions: FxHashMap<usize, usize>,
}

impl Gradients {
    /// The gradient for a parameter: zeros if the loss does not depend on it, and `None` if it is frozen or not in
    /// the cell.
    pub fn get(&self, parameter: &Parameter) -> Option<&Tensor> {
        self.positions.get(&parameter.identity()).map(|&position| &self.entries[position].1)
    }

    /// Each parameter with its gradient, in the order of the cell's fields.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Parameter, &Tensor)> {
        self.entries.iter().map(|(parameter, gradient)| (parameter, gradient))
    }

    /// The number of parameters.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

/// The gradients of a parameter that comes more than once are added.
impl FromIterator<(Parameter, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (Parameter, Tensor)>>(pairs: I) -> Self {
        let Self { mut entries, mut positions } = Self::default();
        for (parameter, gradient) in pairs {
            let position = *positions.entry(parameter.identity()).or_insert(entries.len());
            match entries.get_mut(position) {
                Some((_, sum)) => *sum += gradient,
                None => entries.push((parameter, gradient)),
            }
        }
        Self { entries, positions }
    }
}

impl Argument for Gradients {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.entries.walk(walk);
    }
}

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

struct Call {
    name: &'static str,
    parameters: Vec<Parameter>,
    inputs: Vec<Tensor>,
    /// Keeps the watched values in place while other threads update the parameters.
    transaction: Transaction,
    recording: Recording,
}

impl Call {
    #[track_caller]
    fn start(name: &'static str, cell: &dyn Argument, given: &[&Tensor]) -> Result<Self> {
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
        let mut gradients = differentiate(self.name, self.recording.finish(), &loss)?;
        self.transaction.commit()?;
        let inputs = gradients.split_off(self.parameters.len());
        Ok((loss, self.parameters.into_iter().zip(gradients).collect(), inputs))
    }
}
