//! MindSpore's operators, by their names.

use super::call::{ATTRIBUTE, Call};
use super::layers;
use super::run::Value;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops;
use crate::shape::Dim;
use crate::tensor::Tensor;

pub(super) type Operator = fn(&Call) -> Result<Value>;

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
        "Div" | "Divs" | "RealDiv" => c.x(0)? / c.term(1)?,
        "Pow" | "PowTensorScalar" => c.x(0)?.pow(c.term(1)?),
        "FloorDiv" => c.x(0)?.floor_divide(c.term(1)?),
        "FloorMod" | "RemainderTensorScalar" | "RemainderTensorTensor" => c.x(0)?.remainder(c.term(1)?),
        "Maximum" => c.x(0)?.maximum(c.term(1)?),
        "Minimum" => c.x(0)?.minimum(c.term(1)?),
        "Greater" | "GreaterScalar" => c.x(0)?.gt(c.term(1)?),
        "GreaterEqual" | "GreaterEqualScalar" => c.x(0)?.ge(c.term(1)?),
        "Less" | "LessScalar" => c.x(0)?.lt(c.term(1)?),
        "LessEqual" | "LessEqualScalar" => c.x(0)?.le(c.term(1)?),
        "Equal" => c.x(0)?.eq(c.term(1)?),
        "NotEqual" => c.x(0)?.ne(c.term(1)?),
        "LogicalAnd" => c.x(0)?.logical_and(c.term(1)?),
        "LogicalOr" => c.x(0)?.logical_or(c.term(1)?),
        "LogicalXor" => c.x(0)?.ne(c.term(1)?),
        "LogicalNot" => c.x(0)?.logical_not(),
        "Select" => ops::where_(&c.x(0)?, c.term(1)?, c.term(2)?),
        "MaskedFill" => c.x(0)?.masked_fill(&c.x(1)?, c.term(2)?),
        "ClampScalar" | "ClampTensor" => clamp(c)?,
        "Sign" => c.x(0)?.sign(),
        "Floor" => c.x(0)?.floor(),
        "Ceil" => c.x(0)?.ceil(),
        "Trunc" => c.x(0)?.trunc(),
        "Round" => round(c)?,
        "Reciprocal" => c.x(0)?.recip(),
        "Expm1" => c.x(0)?.expm1(),
        "Log1p" => c.x(0)?.log1p(),
        "Tan" => c.x(0)?.tan(),
        "Asin" => c.x(0)?.asin(),
        "ACos" => c.x(0)?.acos(),
        "Atan" => c.x(0)?.atan(),
        "Sinh" => c.x(0)?.sinh(),
        "Cosh" => c.x(0)?.cosh(),
        "Asinh" => c.x(0)?.asinh(),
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
        "Elu" => c.x(0)?.elu(c.float(1, "alpha")?),
        "CeLU" => (c.x(0)? / c.float(1, "alpha")?).elu(1.0) * c.float(1, "alpha")?,
        "SeLU" => c.x(0)?.selu(),
        "Mish" => c.x(0)?.mish(),
        "Softplus" => c.x(0)?.softplus(),
        "Softsign" => c.x(0)?.softsign(),
        "FastGeLU" => c.x(0)? * (c.x(0)? * 1.702).sigmoid(),
        "PReLU" => ops::where_(&c.x(0)?.gt(0), c.x(0)?, c.x(0)? * c.x(1)?.by_channel(&c.x(0)?)),
        "SoftShrink" => c.x(0)?.sign() * (c.x(0)?.abs() - c.float(1, "lambd")?).relu(),
        "HShrink" => c.x(0)?.masked_fill(&c.x(0)?.abs().le(c.float(1, "lambd")?), 0),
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
        "Dense" => c.optional(2)?.into_iter().fold(c.x(0)?.matmul(&c.x(1)?.t()), |x, bias| x + bias),
        "Conv2D" => layers::convolve(c)?,
        "Conv2DTranspose" | "Conv2DBackpropInput" => layers::convolve_transposed(c)?,
        "Conv3D" => layers::convolve_volumes(c)?,
        "MaxPool3D" => layers::pool_volumes(c, true)?,
        "AvgPool3D" => layers::pool_volumes(c, false)?,
        "AdaptiveAvgPool2D" => layers::adapt(c, ops::adaptive_avg_pool)?,
        "ResizeNearestNeighborV2" => layers::resize(c, false)?,
        "ResizeBilinearV2" => layers::resize(c, true)?,
        "PadV3" => layers::pad(c, true)?,
        "Pad" | "MirrorPad" => layers::pad(c, false)?,
        "BCEWithLogitsLoss" => layers::binary_cross_entropy(c)?,
        "SmoothL1Loss" => layers::smooth_l1(c)?,
        "SparseSoftmaxCrossEntropyWithLogits" => layers::sparse_cross_entropy(c)?,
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
        "ReduceProd" => c.reduce(&c.x(0)?, Tensor::prod_keepdim)?.cast(c.x(0)?.dtype()),
        "ProdExt" => c.reduce_as(Tensor::prod_keepdim)?,
        "LpNorm" => {
            let power = c.float(ATTRIBUTE, "p")?;
            c.reduce(&c.x(0)?.abs().pow(power), Tensor::sum_keepdim)?.pow(1.0 / power).clamp_min(c.float(ATTRIBUTE, "epsilon")?)
        },
        "Argmax" => c.x(0)?.argmax(c.integer(1, "axis")?).cast(c.dtype(2, "output_type")?.unwrap_or(DType::I32)),
        "Argmin" => c.x(0)?.argmin(c.integer(1, "axis")?).cast(c.dtype(2, "output_type")?.unwrap_or(DType::I32)),
        "CumSum" => running_sum(c)?,
        "Range" => Tensor::arange_step(c.term(0)?, c.term(1)?, c.term(2)?),
        "ScalarToTensor" => c.x(0)?.cast(c.dtype(1, "dtype")?.unwrap_or(DType::F32)),
        "FillV2" => c.x(1)?.broadcast_to(c.dims(0, "shape")?),
        "OnesLike" => c.x(0)?.ones_like(),
        "ZerosLike" => c.x(0)?.zeros_like(),
        "OneHot" => one_hot(c)?,
        "Tril" => c.x(0)?.tril(c.integer(1, "diagonal")?),
        "Triu" => c.x(0)?.triu(c.integer(1, "diagonal")?),
        "ReverseV2" => c.x(0)?.flip(c.integers(1, "axis")?),
        "Squeeze" => squeeze(c)?,
        "Stack" => ops::stack(&c.tensors()?, c.integer(1, "axis")?),
        "GatherD" => {
            let (x, axis, indices) = (c.x(0)?, c.integer(1, "dim")?, c.x(2)?);
            x.gather(axis, &ops::where_(&indices.lt(0), &indices + x.dim(axis), &indices))
        },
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
        "ScalarMod" => c.sizes(|a, b| a % b),
        "ScalarEq" => c.sizes(|a, b| usize::from(a == b).into()),
        "ScalarLt" => c.sizes(|a, b| usize::from(a < b).into()),
        "ScalarLe" => c.sizes(|a, b| usize::from(a <= b).into()),
        "ScalarGt" => c.sizes(|a, b| usize::from(a > b).into()),
        "ScalarGe" => c.sizes(|a, b| usize::from(a >= b).into()),
        "BatchNorm" => layers::batch_norm(c),
        "LayerNorm" => layers::layer_norm(c),
        "GroupNorm" => tensors([ops::group_norm(&c.x(0)?, c.count(1, "num_groups")?, &c.x(2)?, &c.x(3)?, c.float(4, "eps")?)]),
        "MaxPool3DWithArgmax" => tensors([layers::pool_volumes(c, true)?]),
        "AdaptiveMaxPool2D" => tensors([layers::adapt(c, ops::adaptive_max_pool)?]),
        "LSTM" => layers::lstm(c),
        "Split" => split(c),
        "Unstack" => tensors(c.x(0)?.unbind(c.integer(1, "axis")?)),
        "TopK" => {
            let (values, positions) = c.x(0)?.topk(-1, c.integer(1, "k")?);
            tensors([values, positions.cast(DType::I32)])
        },
    }
}

fn tensors(all: impl IntoIterator<Item = Tensor>) -> Result<Value> {
    Value::tuple(all.into_iter().map(Value::Tensor))
}

fn clamp(c: &Call) -> Result<Tensor> {
    let x = if c.optional(1)?.is_some() { c.x(0)?.clamp_min(c.term(1)?) } else { c.x(0)? };
    Ok(if c.optional(2)?.is_some() { x.clamp_max(c.term(2)?) } else { x })
}

fn round(c: &Call) -> Result<Tensor> {
    ensure!(!c.flag(1, "decimals")?, Format, "it keeps decimals, which is not supported");
    Ok(c.x(0)?.round())
}

fn running_sum(c: &Call) -> Result<Tensor> {
    let (axis, is_reversed) = (c.x(0)?.axis(c.integer(1, "axis")?)?.0, c.flag(3, "reverse")?);
    let turned = |x: Tensor| if is_reversed { x.flip(axis) } else { x };
    let sums = turned(c.x(0)?).cumsum(axis).cast(c.x(0)?.dtype());
    Ok(turned(if c.flag(2, "exclusive")? {
        sums.pad_axis(axis, [1.into(), 0.into()], 0).narrow(axis, 0, sums.dim(axis))
    } else {
        sums
    }))
}

/// An index out of range is off everywhere.
fn one_hot(c: &Call) -> Result<Tensor> {
    let indices = c.x(0)?;
    let axis = indices.unsqueeze(-1).axis(c.integer(4, "axis")?)?.0;
    let classes = indices.counting(c.integer(1, "depth")?).with_trailing_axes(indices.rank() - axis);
    Ok(ops::where_(&indices.unsqueeze(axis).eq(classes), c.x(2)?, c.x(3)?))
}

/// No axes are all that have the size 1.
fn squeeze(c: &Call) -> Result<Tensor> {
    let (x, axes) = (c.x(0)?, c.integers(1, "axis")?);
    Ok(x.squeeze(if axes.is_empty() { (0..x.rank() as i64).filter(|&axis| x.dim(axis) == 1).collect() } else { axes }))
}

fn split(c: &Call) -> Result<Value> {
    let (x, axis, count) = (c.x(0)?, c.integer(1, "axis")?, c.count(2, "output_num")?);
    ensure!(count <= crate::io::protobuf::MAX_ENTRIES, Format, "it has more than 2^20 results");
    tensors(x.split(axis, vec![x.dim(axis) / count; count]))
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
