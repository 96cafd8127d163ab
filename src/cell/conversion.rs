//! Weights in another type. Rounding is all that a load or a cast may do to a number.

use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::tensor::Tensor;

/// Refuses what is wrong whatever the elements are.
pub(crate) fn check_types(name: &str, from: DType, to: DType) -> Result<()> {
    ensure!(
        !(from.is_integer() && to.is_float()),
        DType,
        "`{name}` has {from} elements, but its parameter is {to}; quantized weights must be multiplied by their scales, \
         and plain integers `cast`"
    );
    Ok(())
}

/// Whether some elements of the one type have no counterpart in the other.
fn may_lose(from: DType, to: DType) -> bool {
    from != to && from.promote(to) != Some(to)
}

/// Whether a weight of this type becomes smaller in a quantised one: it has at least two axes, and a whole block in each row.
pub(crate) fn is_quantizable(ty: &Type, to: DType) -> bool {
    ty.dtype.is_float() && ty.rank() >= 2 && ty.matrix()[1] >= to.block_len()
}

pub(crate) fn check_elements(name: &str, tensor: &Tensor, to: DType) -> Result<()> {
    let from = tensor.dtype();
    if !may_lose(from, to) {
        return Ok(());
    }
    if to.is_quantized() {
        return convert(name, &tensor.uncached()?, to).map(drop);
    }
    let lost = tensor.uncached()?.cast(from.dequantized()).elements()?.read(|bytes| {
        Ok(with_element!(from.dequantized(), T => {
            let mut numbers = bytemuck::checked::cast_slice::<u8, T>(bytes).iter().map(|element| element.to_number());
            if to.is_float() { overflowing(numbers, to) } else { numbers.find(|&number| !is_kept(number, to)) }
        }))
    })?;
    let Some(number) = lost else { return Ok(()) };
    let [before, after] = [number, number.cast(to)].map(|number| match number {
        Number::Float(float) => format!("{float:?}"),
        other => other.to_string(),
    });
    Err(error!(Value, "`{name}` has the {from} {before}, which would become {after} in {to}"))
}

/// The floats of the weight `name` in another type of floats, unless a finite one would become infinite.
pub(crate) fn convert(name: &str, floats: &Tensor, to: DType) -> Result<Tensor> {
    if to.is_quantized() {
        let quantized = floats.quantize(to).into_checked();
        return quantized
            .map_err(|error| if floats.error().is_some() { error } else { error.prefixed(&format_args!("`{name}`")) });
    }
    let converted = floats.cast(to);
    converted.check()?;
    // The device is quick to say that all is well. Only otherwise does the host look for the cause.
    if may_lose(floats.dtype(), to) && !converted.is_finite().all_all().item::<bool>()? {
        check_elements(name, floats, to)?;
    }
    Ok(converted)
}

/// A new handle that is [converted](convert) when it is first used, and holds `floats` only until then. If those have not been
/// computed or read yet, they never keep their elements, and a part of the result takes only that part of them.
pub(crate) fn convert_lazily(name: &str, floats: &Tensor, to: DType) -> Result<Tensor> {
    let (ty, name, source) = (Type::new(to, &floats.ty()?.shape), name.to_owned(), floats.clone());
    Ok(Tensor::lazy_from_files(ty, floats.device(), floats.files(), move |part| {
        let wanted = part.map_or_else(|| Ok(source.clone()), |part| super::shards::own_part(&source, part));
        wanted.and_then(|wanted| convert(&name, &wanted.uncached()?, to)).into()
    }))
}

/// The largest finite number, if it becomes infinite.
fn overflowing(numbers: impl Iterator<Item = Number>, to: DType) -> Option<Number> {
    let larger = |largest: f64, next: f64| if next.is_finite() && next.abs() > largest.abs() { next } else { largest };
    let largest = numbers.map(Number::to_f64).fold(0.0, larger);
    let rounded = Number::Float(largest).cast(to).to_f64();
    (!rounded.is_finite()).then_some(Number::Float(largest))
}

/// Whether an integer or a bool of this type is exactly the number.
fn is_kept(number: Number, to: DType) -> bool {
    let integer = |number| match number {
        Number::Float(float) => (f64::fract(float) == 0.0).then_some(float as i128),
        Number::Int(integer) => Some(integer),
        Number::Bool(truth) => Some(i128::from(truth)),
    };
    integer(number) == integer(number.cast(to))
}
