//! Which tensors a parameter of another type takes. Rounding is all that a load may do to a number.

use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::{Result, ensure, error};
use crate::tensor::Tensor;

/// Refuses what is wrong whatever the elements are.
pub(super) fn check_types(name: &str, from: DType, to: DType) -> Result<()> {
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
    from.promote(to) != Some(to)
}

pub(super) fn check_elements(name: &str, tensor: &Tensor, to: DType) -> Result<()> {
    let from = tensor.dtype();
    if !may_lose(from, to) {
        return Ok(());
    }
    let lost = tensor.uncached()?.elements()?.read(|bytes| {
        Ok(with_element!(from, T => {
            let mut numbers = bytemuck::checked::cast_slice::<u8, T>(bytes).iter().map(|element| element.to_number());
            if to.is_float() { overflowing(numbers, to) } else { numbers.find(|&number| !is_kept(number, to)) }
        }))
    })?;
    let Some(number) = lost else { return Ok(()) };
    let [before, after] = [number, number.cast(to)].map(|number| match number {
        Number::Float(float) => format!("{float:?}"),
        other => other.to_string(),
    });
    Err(error!(Value, "`{name}` has the {from} {before}, which would become {after} in its {to} parameter"))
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
