//! Arrays as text: nested rows in aligned columns, with the middle of a large one left out.

use super::Array;
use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::Result;
use crate::ir::{Op, Span};
use crate::shape::guards::example;

/// A tensor with more elements shows only the ends of its long axes.
const MAX_IN_FULL: i64 = 1000;
const END: i64 = 3;
/// Ends alone can be too many, given enough axes.
const MAX_SHOWN: i64 = 10_000;

impl Array {
    /// The elements, and unless it `is_bare` the type and the device.
    pub fn describe(&self, decimals: Option<usize>, is_bare: bool) -> Result<String> {
        let (text, gap) = (elements(self, decimals)?, if self.ty.rank() > 1 { "\n" } else { "  " });
        Ok(if is_bare { text } else { format!("{text}{gap}{} on {}", self.ty, self.device()) })
    }

    /// What the primitive `Print` shows.
    pub(super) fn labelled(&self, label: &str) -> Result<String> {
        Ok(format!("{label}:{}{}\n", if self.ty.rank() > 1 { "\n" } else { " " }, self.describe(None, false)?))
    }
}

/// A closed pipe is no reason for a computation to fail.
pub(super) fn print(text: &str) {
    _ = std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes());
}

fn elements(array: &Array, decimals: Option<usize>) -> Result<String> {
    let ty = array.ty();
    let sizes: Vec<i64> = ty.shape.iter().map(example).collect();
    let is_cut = |size: i64| example(&ty.len()) > MAX_IN_FULL && size > 2 * END;
    let shown: i64 = sizes.iter().map(|&size| if is_cut(size) { 2 * END } else { size }).product();
    let mut text = String::new();
    if shown == 0 || shown > MAX_SHOWN {
        text += if shown == 0 { "[]" } else { "[...]" };
    } else {
        let mut cut = sizes.iter().enumerate().filter(|(_, size)| is_cut(**size));
        let ends = cut.try_fold(array.clone(), |array, (axis, &size)| ends(&array, axis, size))?;
        let numbers: Vec<_> = with_element!(ty.dtype, T => ends.to_vec::<T>()?.into_iter().map(T::to_number).collect());
        let cells = cells(&numbers, ty.dtype, decimals.unwrap_or(4));
        let axes: Vec<_> = sizes
            .iter()
            .map(|&size| is_cut(size).then_some(2 * END).map_or((size, false), |len| (len, true)))
            .collect();
        nest(&mut text, &cells, &axes, 1);
    }
    Ok(text)
}

fn ends(array: &Array, axis: usize, size: i64) -> Result<Array> {
    let end = |start: i64| {
        array.device().apply(&Op::Slice(Span { axis, start: start.into(), step: 1, len: END.into() }), &[array])
    };
    Ok(array.device().apply(&Op::Concat(axis), &[&end(0)?[0], &end(size - END)?[0]])?.remove(0))
}

/// The numbers in one notation, right-aligned to one width.
fn cells(numbers: &[Number], dtype: DType, decimals: usize) -> Vec<String> {
    let sizes = || numbers.iter().map(|number| number.to_f64().abs()).filter(|size| size.is_finite() && *size > 0.0);
    let scientific = sizes().any(|size| size >= 1e8) || sizes().all(|size| size < 1e-3) && sizes().next().is_some();
    let cell = |number: &Number| match (dtype.is_float(), scientific) {
        (true, true) => format!("{:.decimals$e}", number.to_f64()),
        (true, false) => format!("{:.decimals$}", number.to_f64()),
        (false, _) => number.to_string(),
    };
    let cells: Vec<_> = numbers.iter().map(cell).collect();
    let width = cells.iter().map(String::len).max().unwrap_or(0);
    cells.iter().map(|cell| " ".repeat(width - cell.len()) + cell).collect()
}

/// `axes` holds the number of parts shown on each axis, and whether some between them are left out.
fn nest(text: &mut String, cells: &[String], axes: &[(i64, bool)], indent: usize) {
    let Some((&(len, is_cut), inner)) = axes.split_first() else { return *text += &cells[0] };
    let separator = match inner.len() {
        0 => ", ".into(),
        rank => format!(",{}{}", "\n".repeat(rank.min(2)), " ".repeat(indent)),
    };
    *text += "[";
    for (index, part) in cells.chunks(cells.len() / len as usize).enumerate() {
        if index > 0 {
            *text += &separator;
        }
        if is_cut && index as i64 == END {
            *text += "...";
            *text += &separator;
        }
        nest(text, part, inner, indent + 1);
    }
    *text += "]";
}
