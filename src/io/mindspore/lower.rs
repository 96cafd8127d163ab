//! Each primitive as MindSpore's operators.

use super::builder::Builder;
use super::builder::Given::{self, Flag, Integer, Integers, Name, Text};
use super::call::type_code;
use crate::dtype::{DType, Number};
use crate::error::{Error, Result, error};
use crate::io::graph::Broadcasting;
use crate::ir::{Binary, Compare, Extreme, Heavy, Op, Reduction, Span, Type, Unary, Window};
use crate::shape::{Size, product};

fn unwritten(op: &Op) -> Error {
    error!(Format, "our MindIR files cannot hold the operation `{}`; export it as `.onnx` or `.sporecast`", op.name())
}

fn numbers(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

fn apply<const N: usize>(f: &mut Builder, op: &str, operands: [&String; N]) -> String {
    f.node(op, &operands.map(Given::from))
}

/// A primitive with one result. MindSpore lacks most kernels for half precision, which ours widen too.
pub(super) fn operation(
    f: &mut Builder,
    op: &Op,
    mut operands: Vec<String>,
    types: &[&Type],
    result: &Type,
) -> Result<String> {
    let dtype = types.last().map_or(result.dtype, |ty| ty.dtype);
    let computes = matches!(
        op,
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Reduce(..) | Op::ArgReduce(..) | Op::CumulativeSum
    );
    let inner = match dtype {
        DType::F16 | DType::BF16 if computes => DType::F32,
        DType::Bool if computes && !matches!(op, Op::Unary(_) | Op::Binary(_)) => DType::I32,
        _ => return primitive(f, op, &operands, types, result, dtype),
    };
    operands.iter_mut().for_each(|operand| *operand = f.cast(operand, inner));
    primitive(f, op, &operands, types, result, inner).map(|wide| f.cast(&wide, result.dtype))
}

/// The last operand has the type `t`, whatever `types` says.
fn primitive(
    f: &mut Builder,
    op: &Op,
    operands: &[String],
    types: &[&Type],
    result: &Type,
    t: DType,
) -> Result<String> {
    Ok(match (op, operands) {
        (Op::Constant(literal), []) => f.constant(
            t,
            &Vec::from_iter(literal.ty.shape.iter().map(|size| size.constant().unwrap_or(0) as usize)),
            &literal.bytes,
        ),
        (Op::SizeValue(size), []) => size_tensor(f, size),
        (Op::Iota(len), []) => counting(f, len),
        (Op::Unary(function), [x]) => unary(f, *function, x, t).ok_or_else(|| unwritten(op))?,
        (Op::Binary(operation), [a, b]) => binary(f, *operation, a, b, t).ok_or_else(|| unwritten(op))?,
        (Op::Compare(Compare::Eq), [a, b]) => apply(f, "Equal", [a, b]),
        (Op::Compare(Compare::Ne), [a, b]) => apply(f, "NotEqual", [a, b]),
        (Op::Compare(Compare::Lt), [a, b]) => apply(f, "Less", [a, b]),
        (Op::Compare(Compare::Le), [a, b]) => apply(f, "LessEqual", [a, b]),
        (Op::Select, [test, a, b]) => apply(f, "Select", [test, a, b]),
        (Op::Cast(dtype), [x]) => f.cast(x, *dtype),
        (Op::Reshape(shape), [x]) => f.reshape(x, shape),
        (Op::Permute(axes), [x]) if axes.is_empty() => x.clone(),
        (Op::Permute(axes), [x]) => f.node("Transpose", &[x.into(), Integers(&numbers(axes))]),
        (Op::Slice(span), [x]) => slice(f, x, span, &result.shape),
        (Op::Unslice(span), [x]) if span.step == 1 => {
            let after = &(&span.len - &span.start) - &types[0].shape[span.axis];
            pad(f, x, &mut types[0].clone(), span.axis, [&span.start, &after], 0.0)
        }
        (Op::Concat(axis), _) => {
            // MindSpore cannot repeat a number no times, as the empty side of a padding does.
            let is_needed = |at: &usize| types[*at].shape[*axis] != Size::ZERO || result.shape[*axis] == Size::ZERO;
            let parts = f.tuple(&Vec::from_iter((0..operands.len()).filter(is_needed).map(|at| operands[at].clone())));
            f.node("Concat", &[Name(&parts), Integer(*axis as i64)])
        }
        (Op::Reduce(_, axes, _), [x]) if axes.is_empty() => x.clone(),
        (Op::Reduce(reduction, axes, _), [x]) => {
            let settings = [x.into(), Integers(&numbers(axes)), Flag(true), Flag(false)];
            f.node(&format!("Reduce{reduction:?}"), &settings[..if *reduction == Reduction::Sum { 4 } else { 3 }])
        }
        (Op::ArgReduce(extreme, axis), [x]) => {
            let name = if *extreme == Extreme::Max { "Argmax" } else { "Argmin" };
            let found = f.node(name, &[x.into(), Integer(*axis as i64), Integer(type_code(DType::I64))]);
            f.reshape(&found, &result.shape)
        }
        (Op::CumulativeSum, [x]) => f.node("CumSum", &[x.into(), Integer(-1), Flag(false), Flag(false)]),
        (Op::IndexSelect(axis), [x, indices]) => {
            let indices = checked_indices(f, indices);
            f.node("Gather", &[x.into(), Name(&indices), Integer(*axis as i64), Integer(0)])
        }
        (Op::Gather(axis), [x, indices]) => {
            let indices = checked_indices(f, indices);
            f.node("GatherD", &[x.into(), Integer(*axis as i64), Name(&indices)])
        }
        (Op::Heavy(operation), _) => heavy(f, operation, operands, types, result).ok_or_else(|| unwritten(op))?,
        _ => return Err(unwritten(op)),
    })
}

fn unary(f: &mut Builder, unary: Unary, x: &String, t: DType) -> Option<String> {
    use Unary::*;
    Some(match unary {
        Neg | Abs | Sign | Sqrt | Rsqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Tan | Asin | Atan | Asinh | Sinh
        | Cosh | Tanh | Sigmoid | Erf | Floor | Ceil | Trunc => apply(f, &format!("{unary:?}"), [x]),
        Acos => apply(f, "ACos", [x]),
        Relu => apply(f, "ReLU", [x]),
        Recip => apply(f, "Reciprocal", [x]),
        GeluTanh => apply(f, "GeLU", [x]),
        Round => f.node("Round", &[x.into(), Integer(0)]),
        Not if t == DType::Bool => apply(f, "LogicalNot", [x]),
        Gelu => {
            let [scale, half] = [std::f64::consts::FRAC_1_SQRT_2, 0.5].map(|number| f.number(number, t));
            let (scaled, half) = (apply(f, "Mul", [x, &scale]), apply(f, "Mul", [x, &half]));
            let step = apply(f, "Erf", [&scaled]);
            let change = apply(f, "Mul", [&half, &step]);
            apply(f, "Add", [&half, &change])
        }
        Not | GeluSlope | GeluTanhSlope => return None,
    })
}

fn binary(f: &mut Builder, binary: Binary, a: &String, b: &String, t: DType) -> Option<String> {
    use Binary::*;
    let name = match binary {
        Max | Or if t == DType::Bool => "LogicalOr",
        Min | And if t == DType::Bool => "LogicalAnd",
        Xor if t == DType::Bool => "LogicalXor",
        And | Or | Xor => return None,
        Max => "Maximum",
        Min => "Minimum",
        Rem => "FloorMod",
        Add | Sub | Mul | Div | Pow | FloorDiv => &format!("{binary:?}"),
        Chain | Gate => {
            let zero = f.number(0.0, t);
            let (passes, value) = match binary {
                Chain => (apply(f, "NotEqual", [a, &zero]), apply(f, "Mul", [a, b])),
                _ => (apply(f, "Greater", [b, &zero]), a.clone()),
            };
            return Some(apply(f, "Select", [&passes, &value, &zero]));
        }
    };
    Some(apply(f, name, [a, b]))
}

fn size_tensor(f: &mut Builder, size: &Size) -> String {
    if let Some(number) = size.constant() {
        return f.number_of(Number::Int(number.into()), DType::I64);
    }
    let size = f.size(size);
    f.node("ScalarToTensor", &[Name(&size), Integer(type_code(DType::I64))])
}

fn counting(f: &mut Builder, len: &Size) -> String {
    let (end, most) = (f.size(len), Integer(i32::MAX.into()));
    f.node("Range", &[Integer(0), Name(&end), Integer(1), most])
}

/// MindSpore counts a negative index from the end. It is an error with us, so it becomes one that no axis has.
fn checked_indices(f: &mut Builder, indices: &String) -> String {
    let [zero, beyond] = [0, i32::MAX].map(|number| f.number(number.into(), DType::I64));
    let is_negative = apply(f, "Less", [indices, &zero]);
    apply(f, "Select", [&is_negative, &beyond, indices])
}

fn slice(f: &mut Builder, x: &String, span: &Span, shape: &[Size]) -> String {
    if span.step < 0 {
        let (steps, step, start) =
            (counting(f, &span.len), size_tensor(f, &span.step.into()), size_tensor(f, &span.start));
        let offsets = apply(f, "Mul", [&steps, &step]);
        let positions = apply(f, "Add", [&offsets, &start]);
        return f.node("Gather", &[x.into(), Name(&positions), Integer(span.axis as i64), Integer(0)]);
    }
    let mut on_axis = |others: i64, size: Size| f.sizes(&[vec![others.into(); span.axis], vec![size]].concat());
    let end = &span.start + &(&span.len * span.step);
    let bounds = [on_axis(0, span.start.clone()), on_axis(0, end), on_axis(1, span.step.into())];
    let (open, none) = (Integer((1 << span.axis) - 1), Integer(0));
    let part = f.node(
        "StridedSlice",
        &[x.into(), Name(&bounds[0]), Name(&bounds[1]), Name(&bounds[2]), open, open, none, none, none],
    );
    // MindSpore forgets the fixed sizes of what has bounds that vary.
    f.reshape(&part, shape)
}

/// Also lengthens `ty`.
fn pad(f: &mut Builder, x: &String, ty: &mut Type, axis: usize, [before, after]: [&Size; 2], value: f64) -> String {
    if before.constant() == Some(0) && after.constant() == Some(0) {
        return x.clone();
    }
    let rows = f.reshape(x, &[product(&ty.shape[..axis]), ty.shape[axis].clone(), product(&ty.shape[axis + 1..])]);
    let (amounts, value) = ([Size::ZERO, Size::ZERO, before.clone(), after.clone()], f.number(value, ty.dtype));
    // Amounts that vary must be a tensor.
    let amounts = if before.constant().and(after.constant()).is_some() {
        f.sizes(&amounts)
    } else {
        let amounts = amounts.map(|amount| size_tensor(f, &amount));
        let amounts = f.tuple(&amounts);
        f.with("Stack", &[Name(&amounts)], &[("axis", Integer(0))])
    };
    let padded = f.with(
        "PadV3",
        &[Name(&rows), Name(&amounts), Name(&value)],
        &[("mode", Text("constant")), ("paddings_contiguous", Flag(true))],
    );
    ty.shape[axis] = &(&ty.shape[axis] + before) + after;
    f.reshape(&padded, &ty.shape)
}

fn padded(f: &mut Builder, images: &str, ty: &Type, window: &Window<Size>, outside: f64) -> String {
    let mut ty = ty.clone();
    (0..2).fold(images.into(), |x, side| {
        pad(f, &x, &mut ty, side + 2, [&window.before[side], &window.after[side]], outside)
    })
}

fn convolution(
    f: &mut Builder,
    op: &str,
    operands: &[Given],
    heavy: &Heavy,
    filters: i64,
    padding: [i64; 4],
) -> String {
    let settings = heavy.attributes();
    let (window, groups) = (settings.window("window"), Integer(settings.count("groups") as i64));
    let [stride, dilation] = [window.stride, window.dilation].map(|pair| numbers(&[1, 1, pair[0], pair[1]]));
    let attributes = [
        ("kernel_size", Integers(&numbers(&window.kernel))),
        ("stride", Integers(&stride)),
        ("dilation", Integers(&dilation)),
        ("pad_mode", Text(if op == "Conv2D" { "pad" } else { "PAD" })),
        ("pad", Integers(&padding)),
        ("pad_list", Integers(&padding)),
        ("group", groups),
        ("groups", groups),
        ("out_channel", Integer(filters)),
        ("mode", Integer(1)),
        ("format", Text("NCHW")),
    ];
    f.with(op, operands, &attributes)
}

fn heavy(f: &mut Builder, heavy: &Heavy, operands: &[String], types: &[&Type], result: &Type) -> Option<String> {
    let (x, settings) = (&operands[0], heavy.attributes());
    Some(match heavy.name() {
        "matmul" if types[1].rank() == 2 => {
            let (inner, outer) = types[0].shape.split_last()?;
            let rows = f.reshape(x, &[product(outer), inner.clone()]);
            let rows = f.node("MatMul", &[Name(&rows), Name(&operands[1]), Flag(false), Flag(false)]);
            f.reshape(&rows, &result.shape)
        }
        "matmul" => {
            let [a, b] = [0, 1].map(|side| {
                let (shape, matrix) = types[side].shape.split_at(types[side].rank() - 2);
                let batch = &result.shape[..result.rank() - 2];
                let whole = Type::new(types[side].dtype, &[batch, matrix].concat());
                if shape == batch { Ok(operands[side].clone()) } else { f.repeat(&operands[side], &whole) }
            });
            f.node("BatchMatMul", &[Name(&a.ok()?), Name(&b.ok()?), Flag(false), Flag(false)])
        }
        "softmax" => f.node("Softmax", &[x.into(), Integers(&[-1])]),
        "log_softmax" => f.node("LogSoftmax", &[x.into(), Integer(-1)]),
        "conv" => {
            let window @ Window { before, after, .. } = settings.window("window");
            let (x, padding) = match [&before[0], &after[0], &before[1], &after[1]].map(Size::constant) {
                [Some(top), Some(bottom), Some(left), Some(right)] => (x.clone(), [top, bottom, left, right]),
                _ => (padded(f, x, types[0], window, 0.0), [0; 4]),
            };
            convolution(f, "Conv2D", &[Name(&x), Name(&operands[1])], heavy, types[1].shape[0].constant()?, padding)
        }
        "conv_input_gradient" => {
            let (window, mut ty) = (settings.window("window"), result.clone());
            for side in 0..2 {
                ty.shape[side + 2] =
                    &(&(&types[0].shape[side + 2] - 1) * window.stride[side] as i64) + window.reach(side);
            }
            let shape = f.sizes(&ty.shape);
            let operands = [x.into(), Name(&operands[1]), Name(&shape)];
            let whole = convolution(f, "Conv2DTranspose", &operands, heavy, types[1].shape[0].constant()?, [0; 4]);
            (2..4).fold(whole, |x, axis| {
                // The last window may end up to a stride before the image does.
                let longer = pad(f, &x, &mut ty, axis, [&Size::ZERO, &window.stride[axis - 2].into()], 0.0);
                ty.shape[axis] = result.shape[axis].clone();
                slice(
                    f,
                    &longer,
                    &Span { axis, start: window.before[axis - 2].clone(), step: 1, len: ty.shape[axis].clone() },
                    &ty.shape,
                )
            })
        }
        "max_pool" => {
            let window = settings.window("window");
            let x = padded(f, x, types[0], window, f64::NEG_INFINITY);
            let [kernel, stride] = [window.kernel, window.stride].map(|pair| numbers(&[1, 1, pair[0], pair[1]]));
            let attributes = [
                ("kernel_size", Integers(&kernel)),
                ("strides", Integers(&stride)),
                ("pad_mode", Text("VALID")),
                ("format", Text("NCHW")),
            ];
            f.with("MaxPool", &[Name(&x)], &attributes)
        }
        "sum_pool" => {
            let (window, valid, channels_first) = (settings.window("window"), Integer(2), Integer(0));
            let (x, [kernel, stride]) =
                (padded(f, x, types[0], window, 0.0), [window.kernel, window.stride].map(|pair| numbers(&pair)));
            let means = f.node("AvgPool", &[Name(&x), Integers(&kernel), Integers(&stride), valid, channels_first]);
            let area = f.number((kernel[0] * kernel[1]) as f64, result.dtype);
            apply(f, "Mul", [&means, &area])
        }
        _ => return None,
    })
}
