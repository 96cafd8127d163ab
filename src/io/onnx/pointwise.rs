//! ONNX's operators that work element by element.

use super::call::{Call, Value, operators};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::io::protobuf;
use crate::ops::{self, where_};
use crate::tensor::Tensor;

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
        return Ok([x.clone(), x.ones_like().cast(DType::Bool)]);
    }
    let scales = ops::dropout(&call.widened(&x).ones_like(), ratio);
    Ok([(call.widened(&x) * &scales).cast(x.dtype()), scales.cast(DType::Bool)])
}

operators! {
    |c| one {
        "Abs" => c.x(0)?.abs(),
        "Add" => c.x(0)? + c.x(1)?,
        "And" => c.x(0)?.logical_and(c.x(1)?),
        "Cast" => c.x(0)?.cast(protobuf::dtype(c.int("to", 0))?),
        "CastLike" => c.x(0)?.cast(c.x(1)?.dtype()),
        "Ceil" => c.x(0)?.ceil(),
        "Clip" => clip(c)?,
        "Cos" => c.x(0)?.cos(),
        "Div" => divide(&c.x(0)?, &c.x(1)?),
        "Elu" => c.x(0)?.elu(c.float("alpha", 1.0)),
        "Equal" => c.x(0)?.eq(c.x(1)?),
        "Erf" => c.x(0).map(|x| x.erf().cast(x.dtype()))?,
        "Exp" => c.x(0)?.exp(),
        "Floor" => c.x(0)?.floor(),
        "Gelu" => if c.choice("approximate", &["none", "tanh"])? == "none" { c.x(0)?.gelu_erf() } else { c.x(0)?.gelu() },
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
        "Max" => fold(c, |a, b| a.maximum(b))?,
        "Min" => fold(c, |a, b| a.minimum(b))?,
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
        "Sigmoid" => c.x(0)?.sigmoid(),
        "Sign" => c.x(0)?.sign(),
        "Sin" => c.x(0)?.sin(),
        "Softplus" => c.x(0)?.softplus(),
        "Sqrt" => c.x(0)?.sqrt(),
        "Sub" => c.x(0)? - c.x(1)?,
        "Sum" => c.in_full_precision(|c| fold(c, |a, b| a + b))?,
        "Tanh" => c.x(0)?.tanh(),
        "Where" => where_(&c.x(0)?, c.x(1)?, c.x(2)?),
        "Xor" => c.x(0)?.logical_xor(c.x(1)?),
    }
    many {
        "Dropout" => dropout(c)?,
    }
}
