//! ONNX's operators that work element by element.

use super::call::{Call, Value, operators};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::io::protobuf;
use crate::ops::{self, Kernels, Operation, TensorType, where_};
use crate::tensor::Tensor;
use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};

fn fold(call: &Call, function: fn(&Tensor, &Tensor) -> Tensor) -> Result<Tensor> {
    let all = call.all()?;
    Ok(all[1..].iter().fold(all[0].clone(), |result, next| function(&result, next)))
}

/// Where the remainder of rounding down differs from that of rounding towards zero.
fn rounds_away(a: &Tensor, b: &Tensor) -> Tensor {
    a.remainder(b).ne(0) & a.lt(0).ne(b.lt(0))
}

fn divide(a: &Tensor, b: &Tensor) -> Tensor {
    if a.dtype().is_float() { a / b } else { a.floor_divide(b) + rounds_away(a, b).cast(a.dtype()) }
}

/// The remainder with the sign of the dividend.
fn fmod(a: &Tensor, b: &Tensor) -> Tensor {
    if a.dtype().is_float() {
        a.abs().remainder(b.abs()) * a.sign()
    } else {
        a.remainder(b) - b * rounds_away(a, b).cast(a.dtype())
    }
}

/// The remainder with the sign of the divisor, which a float's zero has too.
fn floor_mod(a: &Tensor, b: &Tensor) -> Tensor {
    let rest = a.remainder(b);
    if !a.dtype().is_float() {
        return rest;
    }
    // Adding 0 turns -0 into 0, and changes nothing else.
    where_(&b.lt(0), -(-&rest + 0.0), &rest + 0.0)
}

/// The exponent may be of a wider type than the base, and is not rounded to that.
fn pow(call: &Call) -> Result<Tensor> {
    let (base, exponent) = (call.x(0)?, call.x(1)?);
    let power_in = |dtype| base.cast(dtype).pow(exponent.cast(dtype));
    let inner = if base.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let power = match (base.dtype().is_float(), exponent.dtype(), call.value(1)) {
        (true, _, Some(&Value::Float(number, _))) if f64::from(number as f32) == number => return Ok(base.pow(number)),
        (_, dtype, _) if dtype == base.dtype() => return Ok(base.pow(&exponent)),
        (true, dtype, _) if dtype.is_integer() => {
            // A float rounds a large odd exponent to an even one, which would lose the sign.
            let power = power_in(inner);
            where_(&(base.lt(0) & exponent.remainder(2).ne(0) & power.gt(0)), -&power, &power)
        }
        (true, dtype, _) if dtype != DType::F64 => power_in(inner),
        (_, dtype, _) if dtype.is_float() => power_in(DType::F64),
        _ => power_in(DType::I64),
    };
    Ok(power.cast(base.dtype()))
}

fn clip(call: &Call) -> Result<Tensor> {
    if call.opset < 11 {
        return Ok(call.x(0)?.clamp(call.float("min", f32::MIN), call.float("max", f32::MAX)));
    }
    let raised = call.optional(1)?.iter().fold(call.x(0)?, |x, min| x.clamp_min(min));
    Ok(call.optional(2)?.iter().fold(raised, |x, max| x.clamp_max(max)))
}

fn is_inf(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let found = |name, infinity: f64| x.eq(if call.int(name, 1) != 0 { infinity } else { f64::NAN });
    Ok(found("detect_positive", f64::INFINITY) | found("detect_negative", f64::NEG_INFINITY))
}

fn dropout(call: &Call) -> Result<[Tensor; 2]> {
    let x = call.x(0)?;
    let ratio = if call.number(2)?.is_some_and(|is_training| is_training != 0.0) {
        call.number(1)?.unwrap_or(0.5)
    } else {
        0.0
    };
    ensure!((0.0..1.0).contains(&ratio), Value, "the ratio must be at least 0 and below 1, not {ratio}");
    if ratio == 0.0 {
        return Ok([x.clone(), x.ones_like().cast(if call.opset < 10 { x.dtype() } else { DType::Bool })]);
    }
    let scales = ops::dropout(&call.widened(&x).ones_like(), ratio);
    Ok([(call.widened(&x) * &scales).cast(x.dtype()), scales.cast(DType::Bool)])
}

pub(super) fn gelu(call: &Call, x: &Tensor) -> Result<Tensor> {
    Ok(if call.choice("approximate", &["none", "tanh"])? == "none" { x.gelu_erf() } else { x.gelu() })
}

pub(super) fn swish(x: &Tensor, alpha: f64) -> Tensor {
    x * (x * alpha).sigmoid()
}

fn gated(call: &Call, activation: fn(&Call, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let [gates, values] = [call.x(0)?.shape(), call.x(1)?.shape()];
    ensure!(gates == values, Shape, "the gates {gates} and the values {values} must have one shape");
    call.in_full_precision(|call| Ok(activation(call, &call.x(0)?)? * call.x(1)?))
}

fn celu(call: &Call) -> Result<Tensor> {
    let (x, alpha) = (call.x(0)?, call.float("alpha", 1.0));
    Ok(x.relu() + ((&x / alpha).expm1() * alpha).clamp_max(0))
}

fn shrink(call: &Call) -> Result<Tensor> {
    let (x, bound, bias) = (call.x(0)?, call.float("lambd", 0.5), call.float("bias", 0.0));
    Ok(where_(&x.lt(-bound), &x + bias, where_(&x.gt(bound), &x - bias, 0)).cast(x.dtype()))
}

/// The same bits as elements of another type, between a float and the unsigned integer of its size.
#[derive(PartialEq)]
struct Bits(DType);

impl Operation for Bits {
    fn name(&self) -> &'static str {
        "bitcast"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(vec![TensorType::new(self.0, &operands[0].shape)])
    }

    fn kernels(&self) -> Kernels {
        fn both_ways<F: Element + Pod, U: Element + Pod>(kernels: Kernels) -> Kernels {
            kernels.host(&[F::DTYPE, U::DTYPE], |from, to| {
                match from[0].elements::<F>() {
                    Ok(floats) => to[0].elements_mut::<U>()?.copy_from_slice(cast_slice(floats)),
                    Err(_) => to[0].elements_mut::<F>()?.copy_from_slice(cast_slice(from[0].elements::<U>()?)),
                }
                Ok(())
            })
        }
        let all = [both_ways::<f16, u16>, both_ways::<bf16, u16>, both_ways::<f32, u32>, both_ways::<f64, u64>];
        all.into_iter().fold(Kernels::new(), |kernels, add| add(kernels))
    }
}

fn bit_cast(call: &Call) -> Result<Tensor> {
    let (x, to) = (call.x(0)?.stop_gradient(), protobuf::dtype(call.int("to", 0))?);
    ensure!(x.dtype().size() == to.size(), DType, "{} and {to} differ in size", x.dtype());
    let unsigned = [DType::U8, DType::U16, DType::U32, DType::U64][to.size().ilog2() as usize];
    let retyped = |x: &Tensor, to: DType| match x.dtype().is_float() || to.is_float() {
        true => ops::custom(Bits(to), &[x]).map(|mut results| results.remove(0)),
        false => Ok(x.cast(to)),
    };
    retyped(&retyped(&x, unsigned)?, to)
}

operators! {
    |c| one {
        "Abs" => c.x(0)?.abs(),
        "Acos" => c.x(0)?.acos(),
        "Acosh" => c.x(0)?.acosh(),
        "Add" => c.x(0)? + c.x(1)?,
        "And" => c.x(0)?.logical_and(c.x(1)?),
        "Asin" => c.x(0)?.asin(),
        "Asinh" => c.x(0)?.asinh(),
        "Atan" => c.x(0)?.atan(),
        "Atanh" => c.x(0)?.atanh(),
        "BitCast" => bit_cast(c)?,
        "BitShift" => if c.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" { c.x(0)? << c.x(1)? } else { c.x(0)? >> c.x(1)? },
        "BitwiseAnd" => c.x(0)? & c.x(1)?,
        "BitwiseNot" => !c.x(0)?,
        "BitwiseOr" => c.x(0)? | c.x(1)?,
        "BitwiseXor" => c.x(0)? ^ c.x(1)?,
        "Cast" => c.x(0)?.cast(protobuf::dtype(c.int("to", 0))?),
        "CastLike" => c.x(0)?.cast(c.x(1)?.dtype()),
        "Ceil" => c.x(0)?.ceil(),
        "Celu" => c.in_full_precision(celu)?,
        "Clip" => clip(c)?,
        "Cos" => c.x(0)?.cos(),
        "Cosh" => c.x(0)?.cosh(),
        "Div" => divide(&c.x(0)?, &c.x(1)?),
        "Elu" => c.x(0)?.elu(c.float("alpha", 1.0)),
        "Equal" => c.x(0)?.eq(c.x(1)?),
        "Erf" => c.x(0).map(|x| x.erf().cast(x.dtype()))?,
        "Exp" => c.x(0)?.exp(),
        "Expm1" => c.x(0)?.expm1(),
        "Floor" => c.x(0)?.floor(),
        "GeGLU" => gated(c, gelu)?,
        "Gelu" => gelu(c, &c.x(0)?)?,
        "Greater" => c.x(0)?.gt(c.x(1)?),
        "GreaterOrEqual" => c.x(0)?.ge(c.x(1)?),
        "HardSigmoid" => c.in_full_precision(|c| Ok((c.x(0)? * c.float("alpha", 0.2) + c.float("beta", 0.5)).clamp(0, 1)))?,
        "HardSwish" => c.x(0)?.hardswish(),
        "IsInf" => is_inf(c)?,
        "IsNaN" => c.x(0)?.is_nan(),
        "LeakyRelu" => c.x(0)?.leaky_relu(c.float("alpha", 0.01)),
        "Less" => c.x(0)?.lt(c.x(1)?),
        "LessOrEqual" => c.x(0)?.le(c.x(1)?),
        "Log" => c.x(0)?.log(),
        "Log1p" => c.x(0)?.log1p(),
        "Max" => fold(c, |a, b| a.maximum(b))?,
        "Mean" => c.in_full_precision(|c| Ok(fold(c, |a, b| a + b)? / c.operands.len()))?,
        "Min" => fold(c, |a, b| a.minimum(b))?,
        "Mish" => c.x(0)?.mish(),
        "Mod" => if c.flag("fmod") { fmod(&c.x(0)?, &c.x(1)?) } else { floor_mod(&c.x(0)?, &c.x(1)?) },
        "Mul" => c.x(0)? * c.x(1)?,
        "Neg" => -c.x(0)?,
        "Not" => c.x(0)?.logical_not(),
        "Or" => c.x(0)?.logical_or(c.x(1)?),
        "PRelu" => where_(&c.x(0)?.lt(0), c.x(0)? * c.x(1)?, c.x(0)?),
        "Pow" => pow(c)?,
        "Reciprocal" => c.x(0)?.recip(),
        "Relu" => c.x(0)?.relu(),
        "Round" => c.x(0)?.round(),
        "Selu" => c.in_full_precision(|c| Ok(c.x(0)?.elu(c.float("alpha", 1.673_263_2)) * c.float("gamma", 1.050_701)))?,
        "Shrink" => c.in_full_precision(shrink)?,
        "Sigmoid" => c.x(0)?.sigmoid(),
        "Sign" => c.x(0)?.sign(),
        "Sin" => c.x(0)?.sin(),
        "Sinh" => c.x(0)?.sinh(),
        "Softplus" => c.x(0)?.softplus(),
        "Softsign" => c.x(0)?.softsign(),
        "Sqrt" => c.x(0)?.sqrt(),
        "Sub" => c.x(0)? - c.x(1)?,
        "Sum" => c.in_full_precision(|c| fold(c, |a, b| a + b))?,
        "SwiGLU" => gated(c, |c, x| Ok(swish(x, c.float("alpha", 1.0))))?,
        "Swish" => c.in_full_precision(|c| Ok(swish(&c.x(0)?, c.float("alpha", 1.0))))?,
        "Tan" => c.x(0)?.tan(),
        "Tanh" => c.x(0)?.tanh(),
        "ThresholdedRelu" => where_(&c.x(0)?.gt(c.float("alpha", 1.0)), c.x(0)?, 0),
        "Where" => where_(&c.x(0)?, c.x(1)?, c.x(2)?),
        "Xor" => c.x(0)?.logical_xor(c.x(1)?),
    }
    many {
        "Dropout" => dropout(c)?,
    }
}
