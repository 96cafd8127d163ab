//! Training with one layer in memory at a time.

mod store;

use crate::cell::state::{Locked, Snapshot, Transaction, in_transaction, read_together};
use crate::cell::{GradientCall, ParameterTuple};
use crate::error::{Result, ensure};
use crate::nn::{SequentialCell, Swap};
use crate::ops::{advance, drawing_from, stack};
use crate::optim::Optimizer;
use crate::tensor::{operation, operation_with};
use crate::{Argument, Cell, DType, Gradients, Parameter, Tensor, Walk, jit};
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use store::{Store, fetching};

/// A model whose parameters and optimizer state wait on the host or on disk. Each layer comes to its device only while it is needed,
/// and the next is fetched meanwhile. So a step needs the memory of a few layers, and of every layer's input.
///
/// A step goes forward, computes each layer again for its gradient, and then updates each. On disk it takes the room of the model,
/// its gradients and its state, and of a second model and state until it has succeeded.
///
/// As a cell it has the model's parameters under their own names, and each layer's optimizer under `optimizer.LAYER`.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::SequentialCell::new().append(nn::Dense::new(4, 8)).append(nn::ReLU).append(nn::Dense::new(8, 2));
/// let model = train::Offloaded::new(net, |layer| optim::Adam::new(layer, 1e-3), nn::Swap::Disk(std::env::temp_dir()))?;
/// let (x, labels) = (Tensor::randn([16, 4]), Tensor::randint(0, 2, [16]));
/// let _loss = model.step(&x, |logits| ops::cross_entropy(logits, &labels))?;
/// assert_eq!(model.predict(&x).shape(), [16, 2]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "memory_offload", alias = "ZeRO-Offload")]
#[must_use]
pub struct Offloaded<O> {
    net: SequentialCell,
    /// Each with the first layer that has its parameters.
    optimizers: Vec<(usize, O)>,
    place: Swap,
    max_norm: Option<f64>,
    /// Steps take turns, or one would undo another.
    turn: parking_lot::Mutex<()>,
}

/// The new values of a step so far, none of which has taken effect.
type Writes = IndexMap<usize, (Parameter, Tensor)>;

#[jit]
fn update<O: Optimizer>(optimizer: &O, gradients: &Gradients) -> Result<()> {
    optimizer.step(gradients)
}

/// Runs `work` while the parameters seem to have these values, and gives what it has assigned too.
fn using<R>(
    parameters: &[Parameter],
    values: Vec<Tensor>,
    work: impl FnOnce() -> Result<R>,
) -> Result<(R, Vec<(Parameter, Tensor)>)> {
    let values = parameters.iter().map(Parameter::identity).zip(values).collect();
    let transaction = Transaction::over(Snapshot { values, ..Snapshot::default() });
    work().map(|result| (result, transaction.into_writes()))
}

impl<O: Optimizer> Offloaded<O> {
    /// `optimizer` makes one for the trained parameters of each layer. Starting values are computed, and those of a file read, one
    /// tensor at a time.
    ///
    /// # Errors
    /// If a value carries an error, or cannot be written.
    #[track_caller]
    pub fn new(net: SequentialCell, optimizer: impl Fn(ParameterTuple) -> O, place: Swap) -> Result<Self> {
        let mut seen = FxHashSet::default();
        let trained = net
            .cells()
            .iter()
            .map(|layer| layer.trainable_params().filter(|_, parameter| seen.insert(parameter.identity())));
        let optimizers = trained
            .enumerate()
            .filter(|(_, parameters)| !parameters.is_empty())
            .map(|(layer, parameters)| (layer, optimizer(parameters)))
            .collect();
        let model = Self { net, optimizers, place, max_norm: None, turn: Default::default() };
        operation_with("Offloaded::new", &[], || model.offload(&model.net.get_parameters())).map(|()| model)
    }

    /// Clips the gradients of each step by their [global norm](Gradients::clip_by_global_norm).
    pub fn max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// The optimizers, by which to change the learning rate.
    pub fn optimizers(&self) -> impl Iterator<Item = &O> {
        self.optimizers.iter().map(|(_, optimizer)| optimizer)
    }

    /// Loads a checkpoint as [`io::restore`](crate::io::restore) does, with one tensor in memory at a time.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn restore(&self, path: impl AsRef<std::path::Path>) -> Result<()> {
        operation_with("Offloaded::restore", &[], || {
            let (_turn, store, path) = (self.turn.lock(), Store::new(&self.place)?, path.as_ref());
            let tensors = crate::io::Weights::open(path)?.tensors;
            let values = crate::io::matched(self, &tensors, path)?;
            let put =
                |(parameter, value): (Parameter, Tensor)| Ok((parameter.identity(), (parameter, store.put(&value)?)));
            values.map(|pair| put(pair?)).collect::<Result<Writes>>().map(commit)
        })
    }

    fn offload(&self, parameters: &[Parameter]) -> Result<()> {
        let store = Store::new(&self.place)?;
        let put =
            |parameter: &Parameter| Ok((parameter.identity(), (parameter.clone(), store.put(&parameter.value())?)));
        parameters.iter().map(put).collect::<Result<Writes>>().map(commit)
    }

    /// Each layer's number and the present values of its parameters.
    fn layers(&self) -> (Vec<ParameterTuple>, Vec<(usize, Vec<Tensor>)>) {
        let parameters = Vec::from_iter(self.net.cells().iter().map(|layer| layer.get_parameters()));
        let values = parameters.iter().map(|parameter| read_together(parameter)).enumerate().collect();
        (parameters, values)
    }

    /// Shows `before` the input of each layer.
    fn forward(
        &self,
        x: &Tensor,
        store: &Store,
        writes: &mut Writes,
        mut before: impl FnMut(&Tensor),
    ) -> Result<Tensor> {
        ensure!(
            !in_transaction(),
            Value,
            "an offloaded model runs outside #[jit] and gradient calls; put #[jit] on its layers"
        );
        let ((parameters, values), mut x) = (self.layers(), x.stop_gradient());
        fetching(values, |layer, values| {
            before(&x);
            let assigned;
            (x, assigned) = using(&parameters[layer], values, || self.net.cells()[layer].call(&x).into_checked())?;
            keep(store, writes, assigned)
        })?;
        Ok(x)
    }

    /// What the model makes of `x`, in its present mode.
    #[track_caller]
    pub fn predict(&self, x: &Tensor) -> Tensor {
        operation("Offloaded::predict", &[x], || {
            let (_turn, mut writes) = (self.turn.lock(), Writes::new());
            self.forward(x, &Store::new(&self.place)?, &mut writes, |_| ()).inspect(|_| commit(writes))
        })
    }

    /// Takes one step, and gives the loss, which `loss` computes from the model's result.
    ///
    /// # Errors
    /// If a layer, the loss or an optimizer fails, or the disk is full. Then no parameter changes.
    #[track_caller]
    pub fn step<L: Into<Tensor>>(&self, x: &Tensor, loss: impl FnOnce(&Tensor) -> L) -> Result<Tensor> {
        operation_with("Offloaded::step", &[x], || {
            let (_turn, store, mut writes, mut inputs) =
                (self.turn.lock(), Store::new(&self.place)?, Writes::new(), Vec::new());
            let y = self.forward(x, &store, &mut writes, |x| inputs.push((x.clone(), advance(0))))?;
            let (loss, _, mut seed) = crate::value_and_grad_at(&(), &[&y], |y| loss(&y[0]))?;
            loss.check()?;
            let (gradients, factor) = self.backward(inputs, seed.pop())?;
            self.update(gradients, &factor, &store, &mut writes)?;
            commit(writes);
            Ok(loss)
        })
    }

    /// The offloaded gradients by their parameters' identities, and what clipping multiplies them by.
    fn backward(
        &self,
        mut inputs: Vec<(Tensor, [u64; 2])>,
        mut seed: Option<Tensor>,
    ) -> Result<(FxHashMap<usize, Tensor>, Option<Tensor>)> {
        let ((parameters, mut values), store) = (self.layers(), Store::new(&self.place)?);
        let (mut gradients, mut norms) = (FxHashMap::<usize, Tensor>::default(), IndexMap::new());
        values.reverse();
        fetching(values, |layer, values| {
            let ((x, random), cell) = (inputs.pop().expect("each layer has had one"), &self.net.cells()[layer]);
            // What the layer assigns has been kept the first time.
            let ((trained, mut tensors), _) = using(&parameters[layer], values, || {
                let watched = Vec::from_iter(Some(&x).filter(|x| layer > 0 && x.dtype().is_float()));
                let call = GradientCall::start("Offloaded::step", cell, &watched)?;
                let (y, _) = drawing_from(random, || cell.call(call.inputs.first().unwrap_or(&x)));
                let call = call.suspend()?;
                Ok((call.parameters.clone(), call.pull_back(&y.into_checked()?, seed.take())?))
            })?;
            seed = tensors.split_off(trained.len()).pop();
            for (parameter, gradient) in trained.iter().zip(tensors) {
                // A tied weight has had a gradient from a later layer.
                let earlier = gradients.remove(&parameter.identity());
                let gradient = earlier.map_or(gradient.clone(), |earlier| gradient + earlier);
                if self.max_norm.is_some() {
                    let norm = Gradients::from_iter([(parameter.clone(), gradient.clone())]).global_norm();
                    norms.insert(parameter.identity(), norm.to(crate::Device::CPU));
                }
                gradients.insert(parameter.identity(), store.put(&gradient)?);
            }
            Ok(())
        })?;
        let Some(max_norm) = self.max_norm.filter(|_| !norms.is_empty()) else { return Ok((gradients, None)) };
        ensure!(max_norm >= 0.0, Value, "the bound must be 0 or more, not {max_norm}");
        let norm = stack(&Vec::from_iter(norms.into_values()), 0).cast(DType::F64).square().sum_all().sqrt();
        Ok((gradients, Some(crate::ops::where_(&norm.gt(max_norm), norm.recip() * max_norm, 1).cast(DType::F32))))
    }

    fn update(
        &self,
        mut gradients: FxHashMap<usize, Tensor>,
        factor: &Option<Tensor>,
        store: &Store,
        writes: &mut Writes,
    ) -> Result<()> {
        let (mut lists, mut members) = (Vec::new(), Vec::new());
        for (number, (_, optimizer)) in self.optimizers.iter().enumerate() {
            let (state, stepped) = (
                optimizer.get_parameters(),
                optimizer.parameters().filter(|_, parameter| gradients.contains_key(&parameter.identity())),
            );
            let of_stepped = stepped.iter().filter_map(|parameter| gradients.remove(&parameter.identity()));
            lists.extend(
                (!stepped.is_empty()).then(|| (number, read_together(&state).into_iter().chain(of_stepped).collect())),
            );
            members.push((state, stepped));
        }
        fetching(lists, |number, mut values| {
            let (state, stepped) = &members[number];
            let tensors = values.split_off(state.len());
            let ((), assigned) = using(state, values, || {
                let gradients = Gradients::hooked(stepped, tensors)?;
                let gradients = factor
                    .iter()
                    .fold(gradients, |gradients, factor| gradients.scale(factor.to(stepped[0].value().device())));
                update(&self.optimizers[number].1, &gradients)
            })?;
            keep(store, writes, assigned)
        })
    }
}

fn keep(store: &Store, writes: &mut Writes, assigned: Vec<(Parameter, Tensor)>) -> Result<()> {
    for (parameter, value) in assigned {
        writes.insert(parameter.identity(), (parameter, store.put(&value)?));
    }
    Ok(())
}

fn commit(writes: Writes) {
    let (parameters, values): (Vec<_>, Vec<_>) = writes.into_values().unzip();
    Locked::new(&parameters).replace(values);
}

impl<O: Optimizer> Argument for Offloaded<O> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        self.net.walk(walk);
        self.optimizers.iter().for_each(|(layer, optimizer)| walk.field(format_args!("optimizer.{layer}"), optimizer));
    }
}

impl<O: Optimizer> Cell for Offloaded<O> {}

impl<O> std::fmt::Debug for Offloaded<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Offloaded").field("net", &self.net).field("place", &self.place).finish_non_exhaustive()
    }
}
