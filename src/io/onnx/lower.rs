//! Each primitive as ONNX's operators.

use super::builder::{Builder, float, int, ints, nodes, text};
use super::schema::Attribute;
use super::{lower_pointwise as pointwise, lower_reduce as reduce};
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::{Attributes, Binary, Compare, Heavy, Op, Reduction, Span, Type, Window};
use crate::shape::Size;

fn unwritten(op: &Op) -> Error {
    error!(Format, "ONNX cannot hold the operation `{}`; export it as `.sporecast`", op.name())
}

/// ONNX counts a negative index from the end. It is an error with us, so it becomes one that no axis has.
fn checked_indices(f: &mut Builder, indices: &String) -> String {
    let t = DType::I64;
    nodes!(f t (Where (Less indices [0.0]) [f64::INFINITY] indices))
}

fn counting(f: &mut Builder, len: &Size) -> Result<String> {
    let [start, end, step] = [f.integer(0), f.size(len)?, f.integer(1)];
    Ok(f.node("Range", &[&start, &end, &step]))
}

fn positions(f: &mut Builder, span: &Span, count: &Size) -> Result<String> {
    let [steps, step, start] = [counting(f, count)?, f.integer(span.step), f.size(&span.start)?];
    Ok(nodes!(f t (Add (Mul steps step) start)))
}

fn slice(f: &mut Builder, x: &str, span: &Span) -> Result<String> {
    if span.step < 0 {
        return positions(f, span, &span.len).map(|at| f.with("Gather", &[x, &at], &[int("axis", span.axis)]));
    }
    let end = &span.start + &(&span.len * span.step);
    let bounds = [
        f.sizes(std::slice::from_ref(&span.start))?,
        f.sizes(&[end])?,
        f.integers(&[span.axis as i64]),
        f.integers(&[span.step]),
    ];
    Ok(f.node("Slice", &[x, &bounds[0], &bounds[1], &bounds[2], &bounds[3]]))
}

fn pad(f: &mut Builder, x: &str, axes: &[i64], amounts: &[Size], value: f64, dtype: DType) -> Result<String> {
    let [amounts, value, axes] = [f.sizes(amounts)?, f.number(value, dtype), f.integers(axes)];
    Ok(f.node("Pad", &[x, &amounts, &value, &axes]))
}

fn scatter_add(f: &mut Builder, operands: [&str; 3], axis: usize) -> String {
    f.with("ScatterElements", &operands, &[int("axis", axis), text("reduction", "add")])
}

fn index_add(f: &mut Builder, [x, indices, updates]: [&str; 3], axis: usize, ty: &Type) -> Result<String> {
    let column = Vec::from_iter(
        ty.shape[axis..].iter().enumerate().map(|(at, size)| if at == 0 { size.clone() } else { Size::ONE }),
    );
    let column = f.reshape(indices, &column)?;
    f.expand(&column, &ty.shape, DType::I64).map(|indices| scatter_add(f, [x, &indices, updates], axis))
}

/// The images and the attributes for a window. Padding that depends on sizes is added beforehand.
fn windowed(
    f: &mut Builder,
    x: &str,
    window: &Window<Size>,
    outside: f64,
    dtype: DType,
) -> Result<(String, Vec<Attribute>)> {
    let amounts = [window.before.clone(), window.after.clone()].concat();
    let fixed: Option<Vec<usize>> =
        amounts.iter().map(|amount| amount.constant().map(|number| number as usize)).collect();
    let x = if fixed.is_some() { x.into() } else { pad(f, x, &[2, 3], &amounts, outside, dtype)? };
    Ok((
        x,
        vec![
            ints("kernel_shape", &window.kernel),
            ints("strides", &window.stride),
            ints("pads", &fixed.unwrap_or(vec![0; 4])),
        ],
    ))
}

fn attention(f: &mut Builder, attributes: &Attributes, operands: &[String], types: &[&Type]) -> Result<String> {
    let (t, query, value, keys) = (
        types[0].dtype,
        &operands[0],
        &operands[2],
        f.with("Transpose", &[&operands[1]], &[ints("perm", &[0, 1, 3, 2])]),
    );
    let mut scores = nodes!(f t (Mul (MatMul query keys) [attributes.number("scale")]));
    if let Some(mask) = operands.get(3) {
        scores = nodes!(f t (Add scores mask));
    }
    let [queries, keys] = [0, 1].map(|at| &types[at].shape[2]);
    if attributes.flag("causal") {
        let [rows, columns, lead, last] =
            [counting(f, queries)?, counting(f, keys)?, f.size(&(keys - queries))?, f.integers(&[1])];
        scores = nodes!(f t (Where (Greater columns (Unsqueeze (Add rows lead) last)) [f64::NEG_INFINITY] scores));
    }
    // A query that sees no key gives zeros.
    let weights = if attributes.flag("causal") || operands.len() > 3 {
        nodes!(f t (Where (Equal scores [f64::NEG_INFINITY]) [0.0] (Softmax scores)))
    } else {
        nodes!(f t (Softmax scores))
    };
    Ok(nodes!(f t (MatMul weights value)))
}

fn heavy(f: &mut Builder, heavy: &Heavy, operands: &[String], types: &[&Type], result: &Type) -> Result<String> {
    let (x, t) = (&operands[0], result.dtype);
    let settings = &heavy.attributes();
    Ok(match heavy.name() {
        "matmul" => f.node("MatMul", &[x, &operands[1]]),
        "softmax" => nodes!(f t (Softmax x)),
        "log_softmax" => nodes!(f t (LogSoftmax x)),
        "normalize" => {
            let one = f.number(1.0, t);
            let ones = f.expand(&one, &result.shape[result.rank() - 1..], t)?;
            // A row whose squares could overflow is scaled down, to a size at which epsilon still counts for nothing.
            let (last, limit) = (f.integers(&[-1]), 2f64.powi(40));
            let x = nodes!(f t (Mul x (Div [limit] (Max (ReduceMax (Abs x) last) [limit]))));
            f.with("LayerNormalization", &[&x, &ones], &[float("epsilon", settings.number("epsilon"))])
        }
        "cross_entropy" => {
            let (last, labels) = (f.integers(&[1]), checked_indices(f, &operands[1]));
            let [logs, labels] = [nodes!(f t (LogSoftmax x)), nodes!(f t (Unsqueeze labels last))];
            let picked = f.with("GatherElements", &[&logs, &labels], &[int("axis", 1)]);
            nodes!(f t (Neg (Squeeze picked last)))
        }
        "attention" => attention(f, settings, operands, types)?,
        "conv" => {
            let (window, groups) = (settings.window("window"), settings.count("groups") as usize);
            let (x, attributes) = windowed(f, x, window, 0.0, t)?;
            f.with(
                "Conv",
                &[&x, &operands[1]],
                &[attributes, vec![ints("dilations", &window.dilation), int("group", groups)]].concat(),
            )
        }
        "conv_input_gradient" => {
            let (window, groups, shape) = (settings.window("window"), settings.count("groups") as usize, &result.shape);
            let Window { stride, dilation, before, .. } = window;
            let whole = f.with(
                "ConvTranspose",
                &[x, &operands[1]],
                &[ints("strides", stride), ints("dilations", dilation), int("group", groups)],
            );
            // The last window may end up to a stride before the image does.
            let longer = pad(f, &whole, &[2, 3], &[0, 0, stride[0], stride[1]].map(Size::from), 0.0, t)?;
            (0..2).try_fold(longer, |x, side| {
                slice(
                    f,
                    &x,
                    &Span { axis: side + 2, start: before[side].clone(), step: 1, len: shape[side + 2].clone() },
                )
            })?
        }
        "max_pool" => windowed(f, x, settings.window("window"), f64::NEG_INFINITY, t)
            .map(|(x, attributes)| reduce::max_pool(f, &x, &attributes, t))?,
        "sum_pool" => {
            let window = settings.window("window");
            let (x, attributes) = windowed(f, x, window, 0.0, t)?;
            let means = f.with("AveragePool", &[&x], &[attributes, vec![int("count_include_pad", 1)]].concat());
            nodes!(f t (Mul means [(window.kernel[0] * window.kernel[1]) as f64]))
        }
        _ => return Err(unwritten(&Op::Heavy(heavy.clone()))),
    })
}

fn compares_along_axis(op: &Op) -> bool {
    matches!(op, Op::Reduce(Reduction::Max | Reduction::Min, ..) | Op::ArgReduce(..) | Op::ArgSort(..))
}

/// The type in which the file computes with elements of `dtype`. ONNX or ONNX Runtime lacks most operators for half
/// precision, which our kernels widen too, and many for integers other than `i32` and `i64`.
fn inner_dtype(op: &Op, dtype: DType) -> DType {
    use Op::*;
    let only_moves =
        matches!(op, Reshape(_) | Permute(_) | Slice(_) | Concat(_) | Append | IndexSelect(_) | Gather(_) | Nonzero(_));
    match (op, dtype) {
        _ if only_moves || matches!(op, Constant(_) | Random { .. }) => dtype,
        (_, DType::F16 | DType::BF16) => DType::F32,
        (_, DType::F32 | DType::F64 | DType::I32 | DType::I64) => dtype,
        (Compare(self::Compare::Lt | self::Compare::Le), DType::Bool) => DType::I32,
        (Binary(self::Binary::Max | self::Binary::Min), DType::I16 | DType::U16) => DType::I32,
        (Unary(_) | Binary(_) | Compare(_) | Cast(_), _) => dtype,
        (_, DType::U32 | DType::U64) => DType::I64,
        _ => DType::I32,
    }
}

/// A primitive with one result.
pub(super) fn operation(
    f: &mut Builder,
    op: &Op,
    operands: &[String],
    types: &[&Type],
    result: &Type,
) -> Result<String> {
    // The other operands are indices or a condition.
    let is_data = |at: usize| match op {
        Op::Select => at > 0,
        Op::IndexAdd(_) | Op::ScatterAdd(_) => at != 1,
        _ => true,
    };
    let dtype = types.last().map_or(result.dtype, |ty| ty.dtype);
    let inner = inner_dtype(op, dtype);
    if inner == dtype {
        return primitive(f, op, operands, types, result, dtype);
    }
    let keep_order = |f: &mut Builder, x: String| {
        if dtype == DType::U64 && compares_along_axis(op) { reduce::flip_sign_bit(f, &x) } else { x }
    };
    let mut operands = operands.to_vec();
    for (_, operand) in operands.iter_mut().enumerate().filter(|(at, _)| is_data(*at)) {
        let wide = f.cast(operand, inner);
        *operand = keep_order(f, wide);
    }
    let wide = primitive(f, op, &operands, types, result, inner)?;
    if matches!(op, Op::Compare(_) | Op::Cast(_) | Op::ArgReduce(..) | Op::ArgSort(..)) {
        return Ok(wide);
    }
    let wide = keep_order(f, wide);
    Ok(f.cast(&wide, dtype))
}

/// The elements have the type `t`, whatever `types` and `result` say.
fn primitive(
    f: &mut Builder,
    op: &Op,
    operands: &[String],
    types: &[&Type],
    result: &Type,
    t: DType,
) -> Result<String> {
    Ok(match (op, operands) {
        (Op::Constant(literal), []) => {
            let shape = Vec::from_iter(literal.ty.shape.iter().map(|size| size.constant().unwrap_or(0) as usize));
            f.constant(t, &shape, &literal.bytes)
        }
        (Op::SizeValue(size), []) => f.size(size)?,
        (Op::Iota(len), []) => counting(f, len)?,
        (Op::Random { shape, .. }, _) => {
            let zero = f.number(0.0, DType::F32);
            f.expand(&zero, shape, DType::F32)
                .map(|zeros| f.several("RandomUniformLike", &[&zeros], 1, &[]).remove(0))?
        }
        (Op::Unary(unary), [x]) => pointwise::unary(f, *unary, x, t).ok_or_else(|| unwritten(op))?,
        (Op::Binary(binary), [a, b]) => pointwise::binary(f, *binary, a, b, t),
        (Op::Compare(Compare::Eq), [a, b]) => nodes!(f t (Equal a b)),
        (Op::Compare(Compare::Ne), [a, b]) => nodes!(f t (Not (Equal a b))),
        (Op::Compare(Compare::Lt), [a, b]) => nodes!(f t (Less a b)),
        (Op::Compare(Compare::Le), [a, b]) => nodes!(f t (LessOrEqual a b)),
        (Op::Select, [test, a, b]) => nodes!(f t (Where test a b)),
        (Op::Cast(dtype), [x]) => pointwise::cast(f, x, t, *dtype),
        (Op::Reshape(shape), [x]) => f.reshape(x, shape)?,
        (Op::Permute(axes), [x]) if axes.is_empty() => x.clone(),
        (Op::Permute(axes), [x]) => f.with("Transpose", &[x], &[ints("perm", axes)]),
        (Op::Slice(span), [x]) => slice(f, x, span)?,
        (Op::Unslice(span), [x]) if span.step == 1 => pad(
            f,
            x,
            &[span.axis as i64],
            &[span.start.clone(), &(&span.len - &span.start) - &types[0].shape[span.axis]],
            0.0,
            t,
        )?,
        (Op::Unslice(span), [x]) => {
            let zero = f.number(0.0, t);
            let [zeros, at] = [f.expand(&zero, &result.shape, t)?, positions(f, span, &types[0].shape[span.axis])?];
            index_add(f, [&zeros, &at, x], span.axis, types[0])?
        }
        (Op::Concat(axis), _) => {
            f.with("Concat", &Vec::from_iter(operands.iter().map(String::as_str)), &[int("axis", *axis)])
        }
        (Op::Append, [old, new]) => f.with("Concat", &[old, new], &[int("axis", 0)]),
        (Op::Reduce(reduction, axes, _), [x]) => reduce::reduce(f, *reduction, x, axes, types[0], t),
        (Op::ArgReduce(extreme, axis), [x]) => reduce::arg_reduce(f, *extreme, x, *axis, t),
        (Op::CumulativeSum, [x]) => {
            let last = f.integer(-1);
            nodes!(f t (CumSum x last))
        }
        (Op::ArgSort(extreme, len), [x]) => {
            f.sizes(std::slice::from_ref(len)).map(|count| reduce::arg_sort(f, *extreme, x, &count, t))?
        }
        (Op::IndexSelect(axis) | Op::Gather(axis), [x, indices]) => {
            let op_type = if matches!(op, Op::Gather(_)) { "GatherElements" } else { "Gather" };
            let indices = checked_indices(f, indices);
            f.with(op_type, &[x, &indices], &[int("axis", *axis)])
        }
        (Op::IndexAdd(axis), [x, indices, updates]) => {
            let indices = checked_indices(f, indices);
            index_add(f, [x, &indices, updates], *axis, types[2])?
        }
        (Op::ScatterAdd(axis), [x, indices, updates]) => {
            let indices = checked_indices(f, indices);
            scatter_add(f, [x, &indices, updates], *axis)
        }
        (Op::Nonzero(_), [mask]) => {
            let first = f.integers(&[0]);
            nodes!(f t (Squeeze (NonZero mask) first))
        }
        (Op::Heavy(operation), _) => heavy(f, operation, operands, types, result)?,
        _ => return Err(unwritten(op)),
    })
}
