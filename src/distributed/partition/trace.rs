//! The graph of a whole cell, traced without any of its elements.

use crate::backend::{Array, Device};
use crate::cell::state::{Snapshot, Transaction};
use crate::cell::{Argument, Cell, Item, Output, ParameterTuple, Parts, walk_with_paths};
use crate::dtype::Number;
use crate::error::{Result, ensure, error};
use crate::ir::{Graph, Op, Type, Value};
use crate::nn::Construct;
use crate::ops::precision::SCOPE;
use crate::shape::Axis;
use crate::shape::guards::pin;
use crate::tensor::trace::{self, InputKind, Tracing};
use crate::tensor::{Tensor, operation};
use crate::thread::{Name, Part, isolated};
use std::cell::RefCell;

/// It is `None` unless a cell is being traced here.
const HINTS: Part<RefCell<Option<Vec<Hint>>>> = Part::new(Name::ShardHints);

/// A call of [`shard`].
pub(super) struct Hint {
    pub value: Value,
    pub axis: usize,
    pub along: String,
}

/// Gives `x`. Inside a [`Sharded`](super::Sharded) cell, the operation that computes it is then split at this `axis` of its result,
/// `along` an axis of the mesh, and so is whatever shares that axis.
#[track_caller]
pub fn shard(x: &Tensor, axis: impl Axis, along: &str) -> Tensor {
    operation("distributed::shard", &[x], || {
        let axis = x.axis(axis)?.0;
        if HINTS.with_borrow(Option::is_some) && !trace::is_in_body() {
            let hint = Hint { value: trace::with(|recorder| recorder.value(x))?, axis, along: along.into() };
            HINTS.with_borrow_mut(|hints| hints.get_or_insert_default().push(hint));
        }
        Ok(x.clone())
    })
}

/// The graph takes the input's tensors, the parameters, and then `others`, as its first nodes do. It gives the result's tensors, the
/// new values of the parameters that are `updated`, and then the values whose errors and effects count.
pub(super) struct Traced {
    pub graph: Graph,
    pub device: Device,
    pub inputs: Vec<String>,
    pub parameters: ParameterTuple,
    /// Tensors that the cell holds. `None` is the random state, from which it draws so often.
    pub others: Vec<Option<Tensor>>,
    pub draws: u64,
    /// Its tensors have failed.
    pub result: Parts,
    pub updated: Vec<usize>,
    pub hints: Vec<Hint>,
}

/// The tensor's type, in numbers.
pub(super) fn pinned(x: &Tensor) -> Result<Type> {
    Ok(x.ty()?.map_sizes(|size| pin(size).into()))
}

impl Traced {
    pub fn new<In: Argument + Output + 'static, Out: Output>(
        cell: &impl Construct<In, Out>,
        input: &In,
    ) -> Result<Self> {
        let (mut names, parts) = (Vec::new(), Parts::of(input));
        walk_with_paths(input, &mut |item, path| {
            names.extend(
                matches!(item, Item::Tensor(_)).then(|| format!("input.{path}").trim_end_matches('.').to_owned()),
            )
        });
        let is_plain = names.len() == parts.tensors().count() && parts.dims().next().is_none();
        ensure!(is_plain, Value, "the input of a sharded cell must be tensors and plain values");
        Self::of_call(&cell, names, &parts.to_tensors(), &|tensors| Parts::of(&cell.call(&parts.with(tensors).build())))
    }

    fn of_call(
        cell: &dyn Cell,
        inputs: Vec<String>,
        given: &[Tensor],
        call: &dyn Fn(&[Tensor]) -> Parts,
    ) -> Result<Self> {
        let (parameters, policy) = (cell.get_parameters(), SCOPE.get());
        parameters.check_names()?;
        ensure!(!parameters.has_shards(), Value, "the cell has split parameters already; give it whole");
        let values = Vec::from_iter(
            given.iter().cloned().chain(parameters.iter().map(|parameter| parameter.slot().read().clone())),
        );
        let mut types = given.iter().map(pinned).collect::<Result<Vec<_>>>()?;
        let default_device = Device::default_device();
        isolated(|| {
            // A trace around this one would take the parameters as inputs, and compute them.
            values[given.len()..].iter().try_for_each(|value| pinned(value).map(|ty| types.push(ty)))?;
            ensure!(
                !types.iter().any(|ty| ty.dtype.is_quantized()),
                DType,
                "quantised tensors cannot be sharded; `dequantize` them"
            );
            let device = values.first().map_or(default_device, |first| Ok(first.device()))?;
            // Each repeats one zero.
            let blank = |ty: Type| Array::filled(device, Number::Int(0).cast(ty.dtype), ty).map(Tensor::stored);
            let blanks = types.into_iter().map(blank).collect::<Result<Vec<_>>>()?;
            let (blank_inputs, snapshot) =
                (&blanks[..given.len()], Snapshot::of(cell, &parameters, &blanks[given.len()..]));
            let tracing = Tracing::start(&Vec::from_iter(blanks.iter().map(|blank| (blank, false))), device)?;
            let transaction = Transaction::pinning(snapshot, false);
            SCOPE.set(policy);
            HINTS.set(Some(Vec::new()));
            let result = call(blank_inputs);
            let (writes, pins, _) = transaction.close();
            result.error().map_or(Ok(()), Err)?;
            let tensors = result.tensors().chain(writes.iter().map(|(_, value)| value));
            let outputs = tensors.map(|x| trace::with(|recorder| recorder.value(x))).collect::<Result<Vec<_>>>()?;
            let (recorded, _) = tracing.finish();
            recorded
                .broken
                .map_or(Ok(()), |broken| Err(error!(Compile, "a sharded cell must be one graph, but {broken}")))?;
            let position = |(written, _): &(_, _)| parameters.iter().position(|parameter| parameter == written);
            let updated = writes.iter().map(position).collect::<Option<_>>().filter(|_| pins.parameters.is_empty());
            let updated =
                updated.ok_or_else(|| error!(Compile, "a sharded cell uses a parameter that is not its own"))?;
            let graph = Graph { outputs: [outputs, recorded.checked].concat(), ..recorded.graph };
            let is_static = graph.nodes.iter().all(|node| node.op.binds().is_none() && node.op != Op::Append);
            ensure!(
                is_static,
                Compile,
                "a sharded cell cannot have a cache, a `while_loop` or a size that depends on data"
            );
            let other = |(tensor, source): (&Tensor, &InputKind)| {
                (!matches!(source, InputKind::Random)).then(|| tensor.clone())
            };
            let others = recorded.inputs[blanks.len()..].iter().zip(&recorded.sources).map(other).collect();
            let result = result.with(std::iter::repeat(Tensor::failed(error!(Compile, "the cell has not run"))));
            let (draws, hints) = (recorded.draws, HINTS.take().unwrap_or_default());
            Ok(Self { graph, device, inputs, parameters: parameters.clone(), others, draws, result, updated, hints })
        })
    }

    /// The position among the parameters of a node that is one.
    pub fn parameter(&self, node: usize) -> Option<usize> {
        node.checked_sub(self.inputs.len()).filter(|&position| position < self.parameters.len())
    }

    /// That of one of the first nodes.
    pub fn name(&self, node: usize) -> &str {
        self.parameter(node).map_or_else(|| &self.inputs[node], |position| &self.parameters.names()[position])
    }

    /// The nodes that have names.
    pub fn named(&self) -> std::ops::Range<usize> {
        0..self.inputs.len() + self.parameters.len()
    }
}
