//! Each primitive as ONNX's operators.

use super::builder::{Builder, float, int, ints, text};
use super::schema::Attribute;
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::{Attention, Binary, Compare, Composite, Extreme, Op, Reduction, Span, Type, Unary, Window};
use crate::shape::Size;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// Writes the nodes of an expression such as `(Add x (Exp y))`, where a number in brackets has the type `dtype`.
macro_rules! nodes {
    ($file:ident $dtype:ident ($op:ident $($operand:tt)*)) => {{
        let operands = [$(nodes!($file $dtype $operand)),*];
        $file.node(stringify!($op), &operands.each_ref().map(String::as_str))
    }};
    ($file:ident $dtype:ident [$number:expr]) => { $file.number($number, $dtype) };
    ($file:ident $dtype:ident $name:ident) => { String::clone(&$name) };
}

fn unwritten(op: &Op) -> Error {
    error!(Format, "ONNX cannot hold the operation `{}`; export it as `.sporecast`", op.name())
}

fn unary(f: &mut Builder, unary: Unary, x: &String, t: DType) -> Result<String> {
    use Unary::*;
    Ok(match unary {
        Neg | Abs | Sign | Sqrt | Exp | Log | Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Asinh | Cosh | Tanh
        | Sigmoid | Erf | Floor | Ceil | Round => f.node(&format!("{unary:?}"), &[x]),
        Relu if t.is_float() => nodes!(f t (Relu x)),
        Relu => nodes!(f t (Max x [0.0])),
        Not if t == DType::Bool => nodes!(f t (Not x)),
        Not => nodes!(f t (BitwiseNot x)),
        Recip => nodes!(f t (Reciprocal x)),
        Rsqrt => nodes!(f t (Reciprocal (Sqrt x))),
        // These two forms stay accurate near 0.
        Expm1 => nodes!(f t (Mul (Tanh (Mul x [0.5])) (Add (Exp x) [1.0]))),
        Log1p => {
            let sum = nodes!(f t (Add x [1.0]));
            nodes!(f t (Where (Less (Abs x) [0.5]) (Add (Log sum) (Div (Sub x (Sub sum [1.0])) sum)) (Log sum)))
        }
        Trunc => nodes!(f t (Where (Less x [0.0]) (Ceil x) (Floor x))),
        Gelu => nodes!(f t (Mul (Mul x (Add (Erf (Mul x [FRAC_1_SQRT_2])) [1.0])) [0.5])),
        GeluTanh => {
            nodes!(f t (Mul x (Sigmoid (Mul (Add x (Mul (Mul (Mul x x) x) [0.044715])) [2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2]))))
        }
        GeluSlope | GeluTanhSlope => return Err(unwritten(&Op::Unary(unary))),
    })
}

fn binary(f: &mut Builder, binary: Binary, a: &String, b: &String, t: DType) -> String {
    use Binary::*;
    match binary {
        Max | Or if t == DType::Bool => nodes!(f t (Or a b)),
        Min | And if t == DType::Bool => nodes!(f t (And a b)),
        Xor if t == DType::Bool => nodes!(f t (Xor a b)),
        And | Or | Xor => f.node(&format!("Bitwise{binary:?}"), &[a, b]),
        Add | Sub | Mul | Div | Pow | Max | Min => f.node(&format!("{binary:?}"), &[a, b]),
        Rem if !t.is_float() => nodes!(f t (Mod a b)),
        FloorDiv if !t.is_float() => f.floor_divide(a, b),
        Rem | FloorDiv => {
            let rest = f.with("Mod", &[a, b], &[int("fmod", 1)]);
            let differs = nodes!(f t (Less (Mul (Sign rest) b) [0.0]));
            if binary == Rem {
                return nodes!(f t (Where differs (Add rest b) rest));
            }
            nodes!(f t (Sub (Round (Div (Sub a rest) b)) (Where differs [1.0] [0.0])))
        }
        Chain => nodes!(f t (Where (Equal a [0.0]) [0.0] (Mul a b))),
        Gate => nodes!(f t (Where (Greater b [0.0]) a [0.0])),
    }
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
    f.expand(&column, &ty.shape).map(|indices| scatter_add(f, [x, &indices, updates], axis))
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
    let fixed: Option<Vec<usize>> = amounts.iter().map(|own| own.constant().map(|own| own as usize)).collect();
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

fn attention(f: &mut Builder, own: &Attention, operands: &[String], types: &[&Type]) -> Result<String> {
    let (t, query, value, keys) = (
        types[0].dtype,
        &operands[0],
        &operands[2],
        f.with("Transpose", &[&operands[1]], &[ints("perm", &[0, 1, 3, 2])]),
    );
    let mut scores = nodes!(f t (Mul (MatMul query keys) [own.scale.to_f64()]));
    if let Some(mask) = operands.get(3) {
        scores = nodes!(f t (Add scores mask));
    }
    let [queries, keys] = [0, 1].map(|at| &types[at].shape[2]);
    if own.causal {
        let [rows, columns, lead, last] =
            [counting(f, queries)?, counting(f, keys)?, f.size(&(keys - queries))?, f.integers(&[1])];
        scores = nodes!(f t (Where (Greater columns (Unsqueeze (Add rows lead) last)) [f64::NEG_INFINITY] scores));
    }
    // A query that sees no key gives zeros.
    let weights = if own.causal || operands.len() > 3 {
        nodes!(f t (Where (Equal scores [f64::NEG_INFINITY]) [0.0] (Softmax scores)))
    } else {
        nodes!(f t (Softmax scores))
    };
    Ok(nodes!(f t (MatMul weights value)))
}

fn composite(f: &mut Builder, own: &Composite, operands: &[String], types: &[&Type], result: &Type) -> Result<String> {
    let (x, t) = (&operands[0], result.dtype);
    Ok(match own {
        Composite::Softmax => nodes!(f t (Softmax x)),
        Composite::LogSoftmax => nodes!(f t (LogSoftmax x)),
        Composite::Normalize(epsilon) => {
            let one = f.number(1.0, t);
            let ones = f.expand(&one, &result.shape[result.rank() - 1..])?;
            f.with("LayerNormalization", &[x, &ones], &[float("epsilon", epsilon.to_f64())])
        }
        Composite::CrossEntropy => {
            let (last, labels) = (f.integers(&[1]), &operands[1]);
            let [logs, labels] = [nodes!(f t (LogSoftmax x)), nodes!(f t (Unsqueeze labels last))];
            let picked = f.with("GatherElements", &[&logs, &labels], &[int("axis", 1)]);
            nodes!(f t (Neg (Squeeze picked last)))
        }
        Composite::Attention(own) => attention(f, own, operands, types)?,
        Composite::Conv(conv, _) => {
            let (x, attributes) = windowed(f, x, &conv.window, 0.0, t)?;
            f.with(
                "Conv",
                &[&x, &operands[1]],
                &[attributes, vec![ints("dilations", &conv.window.dilation), int("group", conv.groups)]].concat(),
            )
        }
        Composite::ConvInputGradient(conv, shape) => {
            let Window { stride, dilation, before, .. } = &conv.window;
            let whole = f.with(
                "ConvTranspose",
                &[x, &operands[1]],
                &[ints("strides", stride), ints("dilations", dilation), int("group", conv.groups)],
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
        Composite::MaxPool { window, .. } => {
            windowed(f, x, window, f64::NEG_INFINITY, t).map(|(x, attributes)| f.with("MaxPool", &[&x], &attributes))?
        }
        Composite::SumPool(window) => {
            let (x, attributes) = windowed(f, x, window, 0.0, t)?;
            let means = f.with("AveragePool", &[&x], &[attributes, vec![int("count_include_pad", 1)]].concat());
            nodes!(f t (Mul means [(window.kernel[0] * window.kernel[1]) as f64]))
        }
        other => return Err(unwritten(&Op::Composite(other.clone()))),
    })
}

/// A primitive with one result.
pub(super) fn operation(
    f: &mut Builder,
    op: &Op,
    operands: &[String],
    types: &[&Type],
    result: &Type,
) -> Result<String> {
    let t = types.last().map_or(result.dtype, |ty| ty.dtype);
    let orders = matches!(op, Op::Compare(Compare::Lt | Compare::Le) | Op::Reduce(..) | Op::ArgReduce(..));
    let operands = &Vec::from_iter(
        operands.iter().map(|own| if orders && t == DType::Bool { f.cast(own, DType::I32) } else { own.clone() }),
    )[..];
    let extreme = |own: &Extreme| *own == Extreme::Max;
    Ok(match (op, operands) {
        (Op::Constant(literal), []) => {
            let shape = Vec::from_iter(literal.ty.shape.iter().map(|own| own.constant().unwrap_or(0) as usize));
            f.constant(t, &shape, &literal.bytes)
        }
        (Op::SizeValue(size), []) => f.size(size)?,
        (Op::Iota(len), []) => counting(f, len)?,
        (Op::Random { shape, .. }, _) => {
            let zero = f.number(0.0, DType::F32);
            f.expand(&zero, shape).map(|zeros| f.several("RandomUniformLike", &[&zeros], 1, &[]).remove(0))?
        }
        (Op::Unary(own), [x]) => unary(f, *own, x, t)?,
        (Op::Binary(own), [a, b]) => binary(f, *own, a, b, t),
        (Op::Compare(Compare::Eq), [a, b]) => nodes!(f t (Equal a b)),
        (Op::Compare(Compare::Ne), [a, b]) => nodes!(f t (Not (Equal a b))),
        (Op::Compare(Compare::Lt), [a, b]) => nodes!(f t (Less a b)),
        (Op::Compare(Compare::Le), [a, b]) => nodes!(f t (LessOrEqual a b)),
        (Op::Select, [test, a, b]) if t == DType::Bool => nodes!(f t (Or (And test a) (And (Not test) b))),
        (Op::Select, [test, a, b]) => nodes!(f t (Where test a b)),
        (Op::Cast(dtype), [x]) => f.cast(x, *dtype),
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
            let [zeros, at] = [f.expand(&zero, &result.shape)?, positions(f, span, &types[0].shape[span.axis])?];
            index_add(f, [&zeros, &at, x], span.axis, types[0])?
        }
        (Op::Concat(axis), _) => {
            f.with("Concat", &Vec::from_iter(operands.iter().map(String::as_str)), &[int("axis", *axis)])
        }
        (Op::Append, [old, new]) => f.with("Concat", &[old, new], &[int("axis", 0)]),
        (Op::Reduce(reduction, axes), [x]) => {
            let axes = f.integers(&Vec::from_iter(axes.iter().map(|&own| own as i64)));
            let reduced = f.with(&format!("Reduce{reduction:?}"), &[x, &axes], &[int("noop_with_empty_axes", 1)]);
            if t == DType::Bool && matches!(reduction, Reduction::Max | Reduction::Min) {
                f.cast(&reduced, t)
            } else {
                reduced
            }
        }
        (Op::ArgReduce(own, axis), [x]) => {
            f.with(if extreme(own) { "ArgMax" } else { "ArgMin" }, &[x], &[int("axis", *axis)])
        }
        (Op::CumulativeSum, [x]) => {
            let last = f.integer(-1);
            nodes!(f t (CumSum x last))
        }
        (Op::ArgSort(own, len), [x]) => f
            .sizes(std::slice::from_ref(len))
            .map(|len| f.several("TopK", &[x, &len], 2, &[int("largest", extreme(own))]).remove(1))?,
        (Op::MatMul(_), [a, b]) => nodes!(f t (MatMul a b)),
        (Op::IndexSelect(axis), [x, indices]) => f.with("Gather", &[x, indices], &[int("axis", *axis)]),
        (Op::IndexAdd(axis), [x, indices, updates]) => index_add(f, [x, indices, updates], *axis, types[2])?,
        (Op::Gather(axis), [x, indices]) => f.with("GatherElements", &[x, indices], &[int("axis", *axis)]),
        (Op::ScatterAdd(axis), [x, indices, updates]) => scatter_add(f, [x, indices, updates], *axis),
        (Op::Nonzero(_), [mask]) => {
            let first = f.integers(&[0]);
            nodes!(f t (Squeeze (NonZero mask) first))
        }
        (Op::Composite(own), _) => composite(f, own, operands, types, result)?,
        _ => return Err(unwritten(op)),
    })
}
