//! MindSpore's operators. Each has its settings as attributes, or else as its last operands.

use super::model::Literal;
use super::run::Value;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::protobuf::MOST_ENTRIES;
use crate::ops::{self, Conv2dOptions, Operand, Padding, Pool2dOptions, Side};
use crate::shape::Dim;
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;

pub(super) type Operator = fn(&Call) -> Result<Value>;

/// How an operand names a type.
const TYPE_CODES: [(i64, DType); 13] = {
    use DType::*;
    [
        (30, Bool),
        (32, I8),
        (33, I16),
        (34, I32),
        (35, I64),
        (37, U8),
        (38, U16),
        (39, U32),
        (40, U64),
        (42, F16),
        (43, F32),
        (44, F64),
        (45, BF16),
    ]
};

pub(super) fn type_code(dtype: DType) -> i64 {
    TYPE_CODES.iter().find(|(_, own)| *own == dtype).map_or(0, |(code, _)| *code)
}

pub(super) struct Call<'a> {
    pub attributes: &'a FxHashMap<String, Literal>,
    pub operands: &'a [Value],
}

/// An operand of arithmetic. A scalar takes the type of the tensor that it meets.
enum Term {
    Tensor(Tensor),
    Integer(Dim),
    Float(f64),
}

impl Operand for Term {
    fn side(&self) -> Side<'_> {
        match self {
            Self::Tensor(own) => own.side(),
            Self::Integer(own) => own.side(),
            Self::Float(own) => own.side(),
        }
    }
}

impl Call<'_> {
    /// The operand at this position, or else the attribute of this name.
    fn get(&self, at: usize, name: &str) -> Result<Value> {
        let attribute = || self.attributes.get(name).map(|own| Value::of(own, &Value::Nothing));
        let operand = self.operands.get(at).filter(|own| !matches!(own, Value::Token(_))).cloned();
        operand.map(Ok).or_else(attribute).unwrap_or(Ok(Value::Nothing))
    }

    fn x(&self, at: usize) -> Result<Tensor> {
        self.get(at, "")?.tensor()
    }

    fn term(&self, at: usize) -> Result<Term> {
        Ok(match self.get(at, "")? {
            Value::Integer(own) => Term::Integer(own),
            Value::Float(own) => Term::Float(own),
            other => Term::Tensor(other.tensor()?),
        })
    }

    fn dims(&self, at: usize, name: &str) -> Result<Vec<Dim>> {
        let mut dims = Vec::new();
        for item in self.get(at, name)?.items() {
            if let Value::Integer(own) = item {
                dims.push(*own);
                continue;
            }
            let tensor = item.tensor()?;
            ensure!(tensor.numel() + dims.len() <= MOST_ENTRIES, Format, "its `{name}` has more than 2^20 entries");
            dims.extend(tensor.cast(DType::I64).to_vec::<i64>()?.into_iter().map(Dim::from));
        }
        Ok(dims)
    }

    fn integers(&self, at: usize, name: &str) -> Result<Vec<i64>> {
        self.dims(at, name)?.into_iter().map(|own| own.size().map(|own| crate::shape::guards::pin(&own))).collect()
    }

    fn integer(&self, at: usize, name: &str) -> Result<i64> {
        self.integers(at, name)?.first().copied().ok_or_else(|| error!(Format, "it lacks the setting `{name}`"))
    }

    fn only_axis(&self) -> Result<i64> {
        ensure!(self.integers(1, "axis")?.len() <= 1, Format, "it has several axes, which is not supported");
        self.integer(1, "axis")
    }

    fn flag(&self, at: usize, name: &str) -> Result<bool> {
        Ok(self.integers(at, name)?.first().is_some_and(|own| *own != 0))
    }

    fn float(&self, at: usize, name: &str) -> Result<f64> {
        if let Value::Float(own) = self.get(at, name)? { Ok(own) } else { self.integer(at, name).map(|own| own as f64) }
    }

    /// The position of a setting among these words, which is also its code.
    fn choice(&self, at: usize, name: &str, words: &[&str]) -> Result<usize> {
        let position = match self.get(at, name)? {
            Value::Text(text) => words.iter().position(|word| word.eq_ignore_ascii_case(&text)),
            Value::Nothing => Some(0),
            _ => usize::try_from(self.integer(at, name)?).ok().filter(|code| *code < words.len()),
        };
        position.ok_or_else(|| error!(Format, "its `{name}` is none of {words:?}"))
    }

    /// A height and a width, which may follow two ones.
    fn pair(&self, at: usize, name: &str) -> Result<[usize; 2]> {
        match self.dims(at, name)?[..] {
            [height, width] | [_, _, height, width] => Ok([height.try_get()?, width.try_get()?]),
            [both] => Ok([both.try_get()?; 2]),
            _ => Err(error!(Format, "its `{name}` is not a height and a width")),
        }
    }

    fn padding(&self, at: usize) -> Result<Padding> {
        Ok(match self.choice(at, "pad_mode", &["pad", "same", "valid"])? {
            0 => {
                let pixels = self.dims(usize::MAX, "pad")?.into_iter().map(Dim::try_get).collect::<Result<Vec<_>>>()?;
                Padding::Pad(pixels.try_into().map_err(|_| error!(Format, "its `pad` does not have four sides"))?)
            }
            1 => Padding::Same,
            _ => Padding::Valid,
        })
    }

    fn has_channels_last(&self, at: usize) -> Result<bool> {
        Ok(self.choice(
            at,
            if self.attributes.contains_key("format") { "format" } else { "data_format" },
            &["NCHW", "NHWC"],
        )? == 1)
    }

    /// Runs `work` with the channels on axis 1.
    fn by_channels(&self, format: usize, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let x = self.x(0)?;
        if x.rank() == 4 && self.has_channels_last(format)? {
            Ok(work(&x.permute([0, 3, 1, 2]))?.permute([0, 2, 3, 1]))
        } else {
            work(&x)
        }
    }

    fn pool(&self, pool: fn(&Tensor, &Pool2dOptions) -> Tensor) -> Result<Tensor> {
        let options =
            Pool2dOptions::new(self.pair(1, "kernel_size")?).stride(self.pair(2, "strides")?).padding(self.padding(3)?);
        self.by_channels(4, |x| Ok(pool(x, &options)))
    }

    /// No axes are all of them.
    fn reduce(&self, x: &Tensor, reduce: fn(&Tensor, Vec<i64>) -> Tensor) -> Result<Tensor> {
        let axes = self.integers(1, "axis")?;
        let axes = if axes.is_empty() { (0..x.rank() as i64).collect() } else { axes };
        let kept = reduce(x, axes.clone());
        Ok(if self.flag(2, "keep_dims")? { kept } else { kept.squeeze(axes) })
    }

    fn dtype(&self, at: usize, name: &str) -> Result<Option<DType>> {
        let known = |&code: &i64| {
            let found = TYPE_CODES.iter().find(|(own, _)| *own == code).map(|(_, dtype)| *dtype);
            found.ok_or_else(|| error!(Format, "tensors cannot hold the type with the code {code}"))
        };
        self.integers(at, name)?.first().map(known).transpose()
    }

    /// One whose elements are first cast to the type of its result, if it names that.
    fn reduce_as(&self, reduce: fn(&Tensor, Vec<i64>) -> Tensor) -> Result<Tensor> {
        let Some(dtype) = self.dtype(3, "dtype")? else { return self.reduce(&self.x(0)?, reduce) };
        Ok(self.reduce(&self.x(0)?.cast(dtype), reduce)?.cast(dtype))
    }

    fn tensors(&self) -> Result<Vec<Tensor>> {
        self.get(0, "")?.items().iter().map(Value::tensor).collect()
    }

    fn sizes(&self, combine: fn(Dim, Dim) -> Dim) -> Result<Value> {
        let [Value::Integer(a), Value::Integer(b)] = self.operands else {
            return Err(error!(Format, "its scalars are not integers"));
        };
        Ok(Value::Integer(combine(*a, *b)))
    }
}

pub(super) fn find(name: &str) -> Option<Operator> {
    macro_rules! operators {
        ($c:ident; $($names:pat => $tensor:expr,)* ; $($others:pat => $value:expr,)*) => {
            match name {
                $($names => Some(|$c| Ok(Value::Tensor($tensor))),)*
                $($others => Some(|$c| $value),)*
                _ => None,
            }
        };
    }
    operators! { c;
        "Add" => c.x(0)? + c.term(1)?,
        "Sub" => c.x(0)? - c.term(1)?,
        "Mul" | "Muls" => c.x(0)? * c.term(1)?,
        "Div" | "Divs" => c.x(0)? / c.term(1)?,
        "Pow" | "PowTensorScalar" => c.x(0)?.pow(c.term(1)?),
        "Maximum" => c.x(0)?.maximum(c.term(1)?),
        "Minimum" => c.x(0)?.minimum(c.term(1)?),
        "Greater" => c.x(0)?.gt(c.term(1)?),
        "GreaterEqual" => c.x(0)?.ge(c.term(1)?),
        "Less" => c.x(0)?.lt(c.term(1)?),
        "LessEqual" => c.x(0)?.le(c.term(1)?),
        "Equal" => c.x(0)?.eq(c.term(1)?),
        "NotEqual" => c.x(0)?.ne(c.term(1)?),
        "LogicalAnd" => c.x(0)?.logical_and(c.term(1)?),
        "LogicalOr" => c.x(0)?.logical_or(c.term(1)?),
        "LogicalNot" => c.x(0)?.logical_not(),
        "Select" => ops::where_(&c.x(0)?, c.term(1)?, c.term(2)?),
        "Neg" => -c.x(0)?,
        "Abs" => c.x(0)?.abs(),
        "Exp" => c.x(0)?.exp(),
        "Log" => c.x(0)?.log(),
        "Sqrt" => c.x(0)?.sqrt(),
        "Rsqrt" => c.x(0)?.rsqrt(),
        "Square" => c.x(0)?.square(),
        "Sin" => c.x(0)?.sin(),
        "Cos" => c.x(0)?.cos(),
        "Erf" => c.x(0)?.erf(),
        "ReLU" => c.x(0)?.relu(),
        "ReLU6" => c.x(0)?.relu6(),
        "Sigmoid" => c.x(0)?.sigmoid(),
        "Tanh" => c.x(0)?.tanh(),
        "GeLU" => c.x(0)?.gelu(),
        "SiLU" => c.x(0)?.silu(),
        "HSwish" => c.x(0)?.hardswish(),
        "HSigmoid" => c.x(0)?.hardsigmoid(),
        "Identity" | "Contiguous" | "TensorMove" => c.x(0)?,
        "StopGradient" => c.x(0)?.stop_gradient(),
        "Cast" => c.x(0)?.cast(c.dtype(1, "dst_type")?.ok_or_else(|| error!(Format, "it names no type"))?),
        "Softmax" => c.x(0)?.softmax(c.only_axis()?),
        "LogSoftmax" => c.x(0)?.log_softmax(c.only_axis()?),
        "MatMul" | "BatchMatMul" | "MatMulExt" | "BatchMatMulExt" => {
            let side = |at: usize, name| Ok::<_, crate::Error>(if c.flag(2 + at, name)? { c.x(at)?.t() } else { c.x(at)? });
            side(0, "transpose_a")?.matmul(&side(1, "transpose_b")?)
        },
        "BiasAdd" => if c.has_channels_last(2)? { c.x(0)? + c.x(1)? } else { c.x(0)? + c.x(1)?.by_channel(&c.x(0)?) },
        "Conv2D" => convolve(c)?,
        "MaxPool" => c.pool(ops::max_pool2d)?,
        "AvgPool" => c.pool(ops::avg_pool2d)?,
        "ReduceMean" => c.reduce(&c.x(0)?, Tensor::mean_keepdim)?.cast(c.x(0)?.dtype()),
        "Max" => c.x(0)?.max_all(),
        "Min" => c.x(0)?.min_all(),
        "ReduceMax" => c.reduce(&c.x(0)?, Tensor::max_keepdim)?,
        "ReduceMin" => c.reduce(&c.x(0)?, Tensor::min_keepdim)?,
        "ReduceSum" => if c.flag(3, "skip_mode")? && c.integers(1, "axis")?.is_empty() { c.x(0)? } else { c.reduce(&c.x(0)?, Tensor::sum_keepdim)?.cast(c.x(0)?.dtype()) },
        "SumExt" => c.reduce_as(Tensor::sum_keepdim)?,
        "MeanExt" => c.reduce_as(Tensor::mean_keepdim)?,
        "Gather" => gather(c)?,
        "Reshape" => c.x(0)?.reshape(c.dims(1, "shape")?),
        "Flatten" => if c.x(0)?.rank() > 1 { c.x(0)?.flatten(1, -1) } else { c.x(0)?.reshape([-1, 1]) },
        "ExpandDims" => c.x(0)?.unsqueeze(c.integer(1, "axis")?),
        "BroadcastTo" => c.x(0)?.broadcast_to(c.dims(1, "shape")?),
        "Tile" => c.x(0)?.tile(c.dims(1, "multiples")?),
        "Transpose" => c.x(0)?.permute(c.integers(1, "perm")?),
        "Concat" => ops::concat(&c.tensors()?, c.integer(1, "axis")?),
        "StridedSlice" => strided_slice(c)?,
        ;
        "Shape" => Value::tuple(c.x(0)?.into_checked()?.shape().iter().copied().map(Value::Integer)),
        "ScalarAdd" => c.sizes(|a, b| a + b),
        "ScalarSub" => c.sizes(|a, b| a - b),
        "ScalarMul" => c.sizes(|a, b| a * b),
        "ScalarFloorDiv" => c.sizes(|a, b| a / b),
        "BatchNorm" => batch_norm(c),
        "LayerNorm" => layer_norm(c),
    }
}

fn convolve(c: &Call) -> Result<Tensor> {
    const ATTRIBUTE: usize = usize::MAX;
    let options = Conv2dOptions::new()
        .stride(c.pair(ATTRIBUTE, "stride")?)
        .dilation(c.pair(ATTRIBUTE, "dilation")?)
        .padding(c.padding(ATTRIBUTE)?);
    let groups = Dim::from(c.integer(ATTRIBUTE, "group")?).try_get()?;
    let weight = if c.has_channels_last(ATTRIBUTE)? { c.x(1)?.permute([0, 3, 1, 2]) } else { c.x(1)? };
    c.by_channels(ATTRIBUTE, |x| Ok(ops::conv2d(x, &weight, None, &options.groups(groups))))
}

fn batch_norm(c: &Call) -> Result<Value> {
    ensure!(!c.flag(5, "is_training")?, Format, "it was exported while training; export it after `set_train(False)`");
    let y =
        c.by_channels(8, |x| Ok(ops::batch_norm(x, &c.x(3)?, &c.x(4)?, &c.x(1)?, &c.x(2)?, c.float(6, "epsilon")?)))?;
    Value::tuple([Value::Tensor(y)])
}

fn layer_norm(c: &Call) -> Result<Value> {
    let (x, first) = (c.x(0)?, c.integer(3, "begin_norm_axis")?);
    let normal = x.flatten(first, -1).normalized(c.float(5, "epsilon")?)?.reshape(x.shape());
    Value::tuple([Value::Tensor((normal * c.x(1)? + c.x(2)?).cast(x.dtype()))])
}

/// The first `batch_dims` axes of the table and of the indices go together.
fn gather(c: &Call) -> Result<Tensor> {
    let (table, indices) = (c.x(0)?, c.x(1)?);
    let (axis, batched) =
        (table.axis(c.integer(2, "axis")?)?.0, c.integers(3, "batch_dims")?.first().copied().unwrap_or(0));
    let batched = Dim::from(if batched < 0 { batched + indices.rank() as i64 } else { batched }).try_get()?;
    ensure!(batched <= axis.min(indices.rank()), Format, "it has more batch axes than it can");
    fn along(table: &Tensor, indices: &Tensor, axis: usize, batched: usize) -> Tensor {
        if batched == 0 {
            return table.index_select(axis, indices);
        }
        crate::vmap(&(table.clone(), indices.clone()), |(table, indices)| {
            along(&table, &indices, axis - 1, batched - 1)
        })
    }
    Ok(along(&table, &indices, axis, batched))
}

fn strided_slice(c: &Call) -> Result<Tensor> {
    let (mut x, begin, end, steps) = (c.x(0)?, c.dims(1, "begin")?, c.dims(2, "end")?, c.integers(3, "strides")?);
    ensure!(
        begin.len() == steps.len() && end.len() == steps.len() && steps.len() < 64,
        Format,
        "its bounds and steps differ in number"
    );
    let names = ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"];
    let masks = (4..).zip(names).map(|(at, name)| c.integer(at, name)).collect::<Result<Vec<_>>>()?;
    let (has, mut axis) = (|mask: usize, at: usize| masks[mask] >> at & 1 == 1, 0);
    for (at, &step) in steps.iter().enumerate() {
        if has(2, at) {
            axis = axis.max(x.rank().saturating_sub((at + 1..steps.len()).filter(|&later| !has(3, later)).count()));
        } else if has(3, at) {
            (x, axis) = (x.unsqueeze(axis), axis + 1);
        } else if has(4, at) {
            ensure!(step > 0, Format, "it shrinks an axis with the step {step}");
            x = x.select(axis, if has(0, at) { 0.into() } else { begin[at] });
        } else {
            let [start, end] = [(0, begin[at]), (1, end[at])].map(|(mask, bound)| (!has(mask, at)).then_some(bound));
            (x, axis) = (x.python_slice(axis, start, end, step)?, axis + 1);
        }
    }
    Ok(x)
}
