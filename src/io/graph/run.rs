//! Reads and runs a graph of our own format. A file may be anything, so a primitive is applied directly only where its
//! type rule checks all that its kernels rely on.

use super::format::{self, Body, Model, Operation, Relation, Window};
use super::{GraphCell, GraphInput, Program};
use crate::backend::Device;
use crate::backend::world::World;
use crate::cell::Parameter;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, error};
use crate::io::stored::{Contents, Stored, Unread};
use crate::ir::{Exchange, Extreme, Op, Span, Type};
use crate::ops::{self, AttentionOptions, Sweep, filled};
use crate::shape::{Dim, Formula, IntoShape, ProcessGroup, Sizes};
use crate::tensor::{Tensor, apply, make};
use crate::transform::{bprop, cond, scan, while_loop};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

struct Loaded {
    model: Model,
    constants: BTreeMap<String, Stored>,
}

pub(super) fn load(contents: Contents<Unread>) -> Result<GraphCell> {
    ensure!(super::is_among(&contents), Format, "it holds weights and no graph; use `io::Weights`");
    let model: Model = serde_json::from_str(&contents.texts[format::GRAPH])
        .map_err(|cause| error!(Format, "its graph cannot be read: {cause}"))?;
    let (mut tensors, mut parameters) = (contents.tensors, Vec::new());
    for weight in &model.parameters {
        let tensor =
            tensors.remove(&weight.name).ok_or_else(|| error!(Format, "it lacks the parameter `{}`", weight.name))?;
        let parameter = Parameter::new(tensor.read()?.tensor()?);
        parameter.set_requires_grad(weight.trainable);
        parameters.push((weight.name.clone(), parameter));
    }
    let input = |item: &format::Input| {
        Ok(GraphInput { name: item.name.clone(), dtype: format::dtype(&item.dtype)?, shape: Some(item.shape.clone()) })
    };
    let (inputs, outputs) = (model.inputs.iter().map(input).collect::<Result<_>>()?, model.outputs.clone());
    let constants = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.read()?))).collect::<Result<_>>()?;
    GraphCell::new(Loaded { model, constants }, parameters, inputs, outputs)
}

impl Program for Loaded {
    fn run(&self, parameters: &[Parameter], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Model { outputs, updated, body, rank, .. } = &self.model;
        if let Some([rank, size]) = *rank {
            let World { rank: number, size: all, .. } = World::get()?;
            ensure!(
                [rank, size] == [number, all],
                Distributed,
                "it is the part of rank {rank} of {size}, but this is rank {number} of {all}"
            );
        }
        let symbols = (0..).zip(inputs.iter().flat_map(Tensor::shape)).collect();
        let values = Vec::from_iter(inputs.iter().cloned().chain(parameters.iter().map(Parameter::value)));
        let scope = Scope {
            loaded: self,
            symbols,
            device: values.first().map_or_else(Device::default_device, |tensor| Ok(tensor.device()))?,
        };
        scope.check(None)?;
        let mut results = scope.body(body, values, outputs.len() + updated.len())?;
        for (&parameter, value) in updated.iter().zip(results.split_off(outputs.len())) {
            parameters.get(parameter).ok_or_else(damaged)?.assign(&value)?;
        }
        Ok(results)
    }
}

#[derive(Clone)]
struct Scope<'a> {
    loaded: &'a Loaded,
    symbols: FxHashMap<usize, Dim>,
    device: Device,
}

fn damaged() -> crate::Error {
    error!(Format, "the graph is damaged: a step does not have the operands that it needs")
}

fn float(text: &str) -> Result<f64> {
    text.parse().map_err(|_| error!(Format, "`{text}` is not a number"))
}

fn split(values: &[Tensor], count: usize) -> Result<(&[Tensor], &[Tensor])> {
    values.split_at_checked(count).ok_or_else(damaged)
}

impl Scope<'_> {
    fn dim(&self, formula: &Formula) -> Dim {
        formula.evaluate(&|symbol| self.symbols.get(&symbol).copied())
    }

    fn dims(&self, formulas: &[Formula]) -> Vec<Dim> {
        formulas.iter().map(|formula| self.dim(formula)).collect()
    }

    fn sizes(&self, formulas: &[Formula]) -> Result<Sizes> {
        self.dims(formulas).into_shape().sizes()
    }

    /// Checks the constraints that wait for this symbol.
    fn check(&self, after: Option<usize>) -> Result<()> {
        for constraint in self.loaded.model.constraints.iter().filter(|constraint| constraint.after == after) {
            let size = self.dim(&constraint.size);
            let holds = size.size().map(|_| match constraint.is {
                Relation::Zero => size == 0,
                Relation::NotZero => size != 0,
                Relation::NotNegative => size >= 0,
            })?;
            ensure!(holds, Shape, "the graph was exported for `{}`, which does not hold", constraint.text);
        }
        Ok(())
    }

    fn bind(&mut self, symbol: usize, count: &Tensor) -> Result<Dim> {
        let size = count.to_dim();
        self.symbols.insert(symbol, size.size().map(|_| size)?);
        self.check(Some(symbol)).map(|()| size)
    }

    /// Gives the first `count` outputs.
    fn body(&self, body: &Body, mut values: Vec<Tensor>, count: usize) -> Result<Vec<Tensor>> {
        let (mut scope, pick) = (self.clone(), |values: &[Tensor], at: &[usize]| {
            at.iter().map(|&at| values.get(at).cloned().ok_or_else(damaged)).collect::<Result<Vec<_>>>()
        });
        for (operation, operands) in &body.steps {
            let results = scope.step(operation, &pick(&values, operands)?)?;
            results.into_iter().try_for_each(|result| result.into_checked().map(|result| values.push(result)))?;
        }
        let outputs = pick(&values, &body.outputs)?;
        let (results, kept) = split(&outputs, count)?;
        kept.iter().try_for_each(Tensor::keep).map(|()| results.to_vec())
    }

    fn step(&mut self, operation: &Operation, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match (operation, operands) {
            (Operation::Bind(symbol), [count]) => self.bind(*symbol, count).map(|_| vec![count.clone()]),
            (Operation::Bprop(count), _) => {
                let (results, inputs) = split(operands, *count)?;
                let missing = |_: &_, _: &_, _: &_| {
                    Err::<Vec<Tensor>, _>(error!(
                        Gradient,
                        "the graph was exported without the gradient that a `bprop` gave it"
                    ))
                };
                Ok(bprop(&inputs.to_vec(), |_| Vec::from_iter(results.iter().map(Tensor::stop_gradient)), missing))
            }
            (Operation::Cond { results, if_true, if_false }, [condition, rest @ ..]) => {
                let scope = &*self;
                let branch = |body| move || scope.body(body, rest.to_vec(), *results);
                cond(condition, branch(if_true), branch(if_false))
            }
            (Operation::Scan { len, carries, scanned, stacked, body }, _) => {
                self.scan(body, self.dim(len), [*carries, *scanned, *stacked], operands)
            }
            (Operation::While { symbol, carries, stacked, body }, _) => {
                let (first, shared) =
                    split(operands, *carries).and_then(|parts| parts.0.first().map(|_| parts).ok_or_else(damaged))?;
                let step = |(number, state): (Tensor, Vec<Tensor>)| {
                    Ok::<_, crate::Error>((
                        &number + 1,
                        self.body(body, [&[number], &state[..], shared].concat(), *carries)?,
                    ))
                };
                let start = filled(Number::Int(0), Type::new(DType::I64, &[]), self.device)?;
                let (count, last) = while_loop((start, first.to_vec()), |(_, state)| state[0].clone(), step)?;
                // Stacks need their length beforehand, so a loop that has any runs again.
                let len = self.bind(*symbol, &count)?;
                if *stacked == 0 { Ok(last) } else { self.scan(body, len, [*carries, 0, *stacked], operands) }
            }
            _ => self.apply(operation, operands).map(|result| vec![result]),
        }
    }

    fn scan(
        &self,
        body: &Body,
        len: Dim,
        [carries, scanned, stacked]: [usize; 3],
        operands: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let (first, rest) = split(operands, carries)?;
        let (rows, shared) = split(rest, scanned)?;
        let (last, stacks) = scan(
            first.to_vec(),
            &(make(Op::Iota(len.size()?), self.device)?, rows.to_vec()),
            |state, (number, rows)| {
                let mut next =
                    self.body(body, [&[number], &state[..], &rows, shared].concat(), carries.saturating_add(stacked))?;
                let stacked = next.split_off(carries);
                Ok::<_, crate::Error>((next, stacked))
            },
        )?;
        Ok([last, stacks].concat())
    }

    fn sweep(&self, Window { stride, dilation, groups, before, after, .. }: &Window) -> Sweep {
        let [before, after] = [before, after].map(|pixels| pixels.each_ref().map(|pixel| self.dim(pixel)));
        Sweep { stride: *stride, dilation: *dilation, groups: *groups, before, after }
    }

    /// A step with one result.
    fn apply(&self, operation: &Operation, operands: &[Tensor]) -> Result<Tensor> {
        use Operation as O;
        let direct = |op: Op| operands.first().ok_or_else(damaged).and_then(|_| apply(op, &Vec::from_iter(operands)));
        let span = |x: &Tensor, axis: &usize, start, step: &i64, len| {
            ensure!((1..=1 << 36).contains(&step.unsigned_abs()), Format, "a slice cannot have the step {step}");
            Ok::<_, crate::Error>(Span {
                axis: x.axis(*axis)?.0,
                start: self.dim(start).size()?,
                step: *step,
                len: self.dim(len).size()?,
            })
        };
        Ok(match (operation, operands) {
            (O::Constant(name), []) => self.loaded.constants.get(name).ok_or_else(damaged)?.tensor()?.to(self.device),
            (O::Fill { value, dtype, shape }, []) => {
                let ty = Type { dtype: format::dtype(dtype)?, shape: self.sizes(shape)? };
                let integer = value.parse().ok().filter(|_| !ty.dtype.is_float()).map(Number::Int);
                filled(integer.map_or_else(|| float(value).map(Number::Float), Ok)?, ty, self.device)?
            }
            (O::Size(size), []) => Tensor::from(self.dim(size)).to(self.device),
            (O::Iota(len), []) => make(Op::Iota(self.dim(len).size()?), self.device)?,
            (O::Random(shape), []) => {
                filled(Number::Int(0), Type::new(DType::F32, &self.sizes(shape)?), self.device)?.rand_like()
            }
            (O::Elementwise(name), _) => direct(format::elementwise(name)?)?,
            (O::Cast(dtype), [x]) => x.cast(format::dtype(dtype)?),
            (O::Identity, [x]) => x.clone(),
            (O::StopGradient, [x]) => x.stop_gradient(),
            (O::StopGradient, [x, heir]) if x.shape() == heir.shape() && x.dtype() == heir.dtype() => {
                direct(Op::StopGradient)?
            }
            (O::Reshape(shape), [_]) => direct(Op::Reshape(self.sizes(shape)?))?,
            (O::Permute(axes), [x]) => x.permute(axes),
            (O::Broadcast(shape), [x]) => x.broadcast_to(self.dims(shape)),
            (O::Slice { axis, start, step, len }, [x]) => direct(Op::Slice(span(x, axis, start, step, len)?))?,
            (O::Unslice { axis, start, step, len }, [x]) if self.dim(len) >= 0 => {
                direct(Op::Unslice(span(x, axis, start, step, len)?))?
            }
            (O::Concat(axis), _) => ops::concat(operands, *axis),
            (O::Append, [old, _]) if old.rank() > 0 => direct(Op::Append)?,
            (O::Sum(axes), [x]) => x.sum_keepdim(axes),
            (O::Prod(axes), [x]) => x.prod_keepdim(axes),
            (O::Max(axes), [x]) => x.max_keepdim(axes),
            (O::Min(axes), [x]) => x.min_keepdim(axes),
            (O::Argmax(axis), [x]) => x.argmax(*axis).unsqueeze(*axis),
            (O::Argmin(axis), [x]) => x.argmin(*axis).unsqueeze(*axis),
            (O::Cumsum, [x]) => x.cumsum(-1),
            (O::Argsort { descending, len }, [x]) if x.rank() > 0 => {
                direct(Op::ArgSort(if *descending { Extreme::Max } else { Extreme::Min }, self.dim(len).size()?))?
            }
            (&O::Collective { sums, stride, ranks }, [x]) => {
                let (size, span) = (self.loaded.model.rank.ok_or_else(damaged)?[1], stride.saturating_mul(ranks));
                ensure!(span > 0 && size.is_multiple_of(span), Format, "a collective does not fit its {size} ranks");
                let exchange = if sums { Exchange::Sum } else { Exchange::Gather(ranks) };
                ProcessGroup::new(0, stride, ranks).exchange(exchange, "a collective of a split graph", x)?
            }
            (O::Matmul, [a, b]) => a.matmul(b).cast(a.dtype()),
            (O::IndexSelect(axis), [x, indices]) => x.index_select(*axis, indices),
            (O::IndexAdd(axis), [x, indices, updates]) => x.index_add(*axis, indices, updates),
            (O::Gather(axis), [x, indices]) => x.gather(*axis, indices),
            (O::ScatterAdd(axis), [x, indices, updates]) => x.scatter_add(*axis, indices, updates),
            (O::PutRows, _) => direct(Op::PutRows)?,
            (O::Nonzero(len), [mask]) if mask.rank() == 1 && mask.dtype() == DType::Bool => {
                direct(Op::Nonzero(self.dim(len).size()?))?
            }
            (O::Softmax, [x]) => x.softmax(-1),
            (O::LogSoftmax, [x]) => x.log_softmax(-1),
            (O::Normalize(epsilon), [x]) => x.normalized(float(epsilon)?)?,
            (O::CrossEntropy, [logits, labels]) => ops::cross_entropy_per_item(logits, labels),
            (O::Attention { scale, causal }, [query, key, value, mask @ ..]) => {
                let options = mask
                    .iter()
                    .fold(AttentionOptions::new().scale(float(scale)?).causal(*causal), AttentionOptions::mask);
                ops::attention(query, key, value, &options).cast(query.dtype())
            }
            (O::Conv(window), [x, weight]) => self.sweep(window).convolve(x, weight, None)?.cast(x.dtype()),
            (O::ConvTranspose(window, shape), [x, weight]) => {
                self.sweep(window).spread(x, weight, &self.dims(shape))?
            }
            (O::MaxPool(window), [x]) => self.sweep(window).pool(x, window.kernel, true)?,
            (O::SumPool(window), [x]) => self.sweep(window).pool(x, window.kernel, false)?,
            (O::Print(label), [x]) => ops::print(label, x),
            _ => return Err(damaged()),
        })
    }
}
