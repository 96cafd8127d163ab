//! The contract of a heavy operation, and how one is applied: by its kernel where the back end has one, at these types or
//! in `f32`, and otherwise as its decomposition.

use super::replay::zeros;
use super::tape::{self, Suspension};
use super::{Tensor, Tensors, apply, apply_all, trace};
use crate::backend::Device;
use crate::compiler::{ElementTypes, Route, Support};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Epilogue, Graph, Heavy, Op, Precision, Signature, Type, Types};
use crate::shape::guards::{all_equal, current_trace};
use crate::shape::{Size, Sizes};
use std::any::Any;
use std::sync::Arc;

/// The half of a heavy operation's definition that is tensor code.
pub(crate) trait Definition: Signature {
    /// The same in other operations, or `None` if only kernels can compute it. The operands have `f32` in place of half
    /// precision, and the results are rounded afterwards. Results that only gradient kernels read may be left out.
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>>;

    /// The gradients of the operands, or `None` to differentiate the decomposition.
    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>>;

    /// The stacked results for a whole batch, or `None` to loop over it.
    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>>;
}

/// One recorded primitive, and the gradients of its results.
pub(crate) struct GradientStep<'a> {
    pub operands: &'a [Tensor],
    pub results: &'a [Tensor],
    /// `None` is zero.
    pub incoming: &'a [Option<Tensor>],
    /// Which operands need a gradient.
    pub wanted: &'a [bool],
    /// Whether it ran as its decomposition, so that there are no gradient kernels either.
    pub is_decomposed: bool,
}

/// One for each operand; `None` is zero.
pub(crate) type Gradients = Vec<Option<Tensor>>;

impl GradientStep<'_> {
    pub fn gradient(&self, result: usize) -> Tensor {
        self.incoming[result].clone().unwrap_or_else(|| self.results[result].uniform_like(0.0))
    }

    /// Asks `rule` for the gradient of each operand that needs one.
    pub fn each(&self, mut rule: impl FnMut(usize) -> Result<Tensor>) -> Result<Gradients> {
        self.wanted.iter().enumerate().map(|(operand, wanted)| wanted.then(|| rule(operand)).transpose()).collect()
    }

    /// Whether an enclosing gradient call will differentiate what the rule computes.
    pub fn is_nested(&self) -> bool {
        self.operands.iter().chain(self.incoming.iter().flatten()).any(tape::may_be_differentiated)
    }

    /// Whether the rule may use gradient kernels, which have neither decompositions nor gradients.
    pub fn can_use_kernels(&self) -> bool {
        !self.is_decomposed && !self.is_nested()
    }
}

/// A value of a graph that is being recorded again for a whole batch.
#[derive(Clone)]
pub(crate) enum Row {
    /// It is the same for every row of the batch.
    Shared(Tensor),
    /// Those of all rows, stacked.
    Each(Tensor),
}

impl Row {
    pub fn tensor(&self) -> &Tensor {
        let (Self::Shared(tensor) | Self::Each(tensor)) = self;
        tensor
    }

    pub fn stacked(&self, len: &Size) -> Result<Tensor> {
        match self {
            Self::Each(stack) => Ok(stack.clone()),
            Self::Shared(one) => apply(Op::Broadcast(one.ty()?.stacked(len.clone()).shape), &[&one.unsqueeze(0)]),
        }
    }
}

/// One node of such a graph.
pub(crate) struct Batch<'a> {
    pub heavy: &'a Heavy,
    pub len: &'a Size,
    pub operands: &'a [&'a Row],
    /// For one row.
    pub results: &'a [Type],
}

impl Batch<'_> {
    pub fn stacks(&self) -> Result<Vec<Tensor>> {
        self.operands.iter().map(|operand| operand.stacked(self.len)).collect()
    }

    /// The node's own operation, on other operands.
    pub fn apply(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(apply_all(Op::Heavy(self.heavy.clone()), &Vec::from_iter(operands), operands[0].device())?.into_vec())
    }

    /// A shape whose first axis has taken in the batch.
    pub fn merged_shape(&self, shape: &[Size]) -> Sizes {
        [self.len * &shape[0]].into_iter().chain(shape[1..].iter().cloned()).collect()
    }

    /// For an operation whose first axis is a batch already, in its results and in its first `batched` operands: the two
    /// become one. The other operands must be shared.
    pub fn merged(&self, definition: impl Definition, batched: usize) -> Result<Option<Vec<Tensor>>> {
        let mut operands = Vec::new();
        for (position, operand) in self.operands.iter().enumerate() {
            operands.push(match operand {
                _ if position < batched => operand.stacked(self.len)?.flatten(0, 1),
                Row::Shared(shared) => shared.clone(),
                Row::Each(_) => return Ok(None),
            });
        }
        let results = heavy(definition, self.heavy.precision.result, &Vec::from_iter(&operands))?;
        let apart = |(result, ty): (&Tensor, &Type)| result.reshaped(ty.stacked(self.len.clone()).shape);
        results.iter().zip(self.results).map(apart).collect::<Result<_>>().map(Some)
    }
}

/// From a signature to the definition that it is a part of.
type Rules = for<'a> fn(&'a dyn Any) -> &'a dyn Definition;

impl Heavy {
    pub fn new<D: Definition>(definition: Arc<D>, result: DType) -> Self {
        fn rules<D: Definition>(signature: &dyn Any) -> &dyn Definition {
            signature.downcast_ref::<D>().expect("a signature keeps its type")
        }
        let (rules, precision): (&'static Rules, _) = (const { &(rules::<D> as Rules) }, Precision::of(result));
        Self { signature: definition, rules, precision, epilogue: Epilogue::NONE, decomposition: None }
    }

    pub fn definition(&self) -> &dyn Definition {
        self.rules.downcast_ref::<Rules>().expect("`new` has made it")(&*self.signature)
    }

    /// How the thread runs it for operands on `device`.
    pub fn route(&self, types: &[DType], device: Device) -> Result<Route> {
        match current_trace() {
            Some(_) => trace::with(|recorder| Ok(Route::find(recorder.target(), self, types))),
            None => Ok(Route::find(&device, self, types)),
        }
    }

    /// Its results, of these types, from other operations.
    pub fn decompose(&self, operands: &[&Tensor], types: &[Type]) -> Result<Option<Tensors>> {
        let wide = Vec::from_iter(operands.iter().map(|operand| operand.widened()));
        let Some(results) = self.definition().decompose(&wide)? else { return Ok(None) };
        let fitted = |(position, ty): (usize, &Type)| {
            let Some(result) = results.get(position) else { return zeros(ty.clone(), operands[0].device()) };
            let given = result.ty()?;
            let fits = given.dtype.widened() == ty.dtype.widened() && all_equal(&given.shape, &ty.shape);
            ensure!(fits, Shape, "the decomposition of `{}` gives {given} for a result that is {ty}", self.name());
            result.cast(ty.dtype).into_checked()
        };
        types.iter().enumerate().map(fitted).collect::<Result<_>>().map(Some)
    }

    fn unsupported(&self, types: &[DType], operands: usize) -> Error {
        let (name, types) = (self.name(), Vec::from_iter(types[..operands].iter().map(DType::to_string)).join(", "));
        match tape::is_exported() {
            true => error!(Format, "a file cannot hold `{name}`, which has no decomposition"),
            false => error!(DType, "`{name}` has no kernel for {types} elements on this device, and no decomposition"),
        }
    }
}

/// Applies a heavy operation, whose results have the type `result` unless its rule says otherwise.
pub(crate) fn heavy(definition: impl Definition, result: DType, operands: &[&Tensor]) -> Result<Tensors> {
    apply_all(Op::Heavy(Heavy::new(Arc::new(definition), result)), operands, operands[0].device())
}

/// Runs or records one, unseen by the tapes.
pub(super) fn compute(op: &Op, heavy: &Heavy, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    let given = operands.iter().map(|operand| operand.ty()).collect::<Result<smallvec::SmallVec<[_; 4]>>>()?;
    let given: smallvec::SmallVec<[&Type; 4]> = given.iter().map(|ty| &**ty).collect();
    let results = heavy.infer(&given)?;
    let types: ElementTypes = given.iter().copied().chain(&results).map(|ty| ty.dtype).collect();
    let route = heavy.route(&types, device)?;
    let mut decomposition = None;
    if route.support != Support::Kernel {
        let unseen = Suspension::start();
        match current_trace() {
            Some(_) => decomposition = record_decomposition(heavy, operands, &results)?,
            None => {
                if let Some(results) = heavy.decompose(operands, &results)? {
                    return Ok(results.iter().map(Tensor::stop_gradient).collect());
                }
            }
        }
        drop(unseen);
        if decomposition.is_none() && route.support == Support::None {
            return Err(heavy.unsupported(&types, operands.len()));
        }
    }
    if current_trace().is_some() {
        let op = Op::Heavy(Heavy { decomposition: decomposition.map(Into::into), ..heavy.clone() });
        return trace::record(&op, operands, device);
    }
    if route.is_widened {
        run_widened(heavy, operands, &results, device)
    } else {
        super::apply::run(op, operands, device)
    }
}

fn run_widened(heavy: &Heavy, operands: &[&Tensor], types: &Types, device: Device) -> Result<Tensors> {
    let cast = |x: &Tensor, dtype: DType| match x.dtype() == dtype {
        true => Ok(x.clone()),
        false => Ok(super::apply::run(&Op::Cast(dtype), &[x], device)?.swap_remove(0)),
    };
    let wide = operands.iter().map(|x| cast(x, x.dtype().widened())).collect::<Result<Vec<_>>>()?;
    let results = super::apply::run(&Op::Heavy(heavy.widened()), &Vec::from_iter(&wide), device)?;
    results.iter().zip(types).map(|(result, ty)| cast(result, ty.dtype)).collect()
}

/// The nodes that it is recorded as stay in the trace, where only their errors count.
fn record_decomposition(heavy: &Heavy, operands: &[&Tensor], types: &[Type]) -> Result<Option<Graph>> {
    let values = |tensors: &mut dyn Iterator<Item = &Tensor>| {
        trace::with(|recorder| tensors.map(|tensor| recorder.value(tensor)).collect::<Result<Vec<_>>>())
    };
    let mut inputs = values(&mut operands.iter().copied())?;
    let decompose = |is_decomposing: bool| {
        trace::with(|recorder| {
            recorder.recorded.copy();
            Ok((recorder.recorded.len, std::mem::replace(&mut recorder.is_decomposing, is_decomposing)))
        })
    };
    let ((first_node, was_decomposing), results) = (decompose(true)?, heavy.decompose(operands, types));
    decompose(was_decomposing)?;
    let Some(results) = results? else { return Ok(None) };
    let outputs = values(&mut results.iter())?;
    let graph = trace::with(|recorder| {
        let graph = &recorder.recorded.graph;
        let is_inside = |node: usize| node >= first_node && !matches!(graph.nodes[node].op, Op::Input(_));
        Ok(graph.extract(&outputs, &mut inputs, &is_inside))
    })?;
    ensure!(
        inputs.len() == operands.len(),
        Compile,
        "the decomposition of `{}` draws random numbers or uses a tensor that is not among its operands; pass that in",
        heavy.name()
    );
    Ok(Some(graph))
}
