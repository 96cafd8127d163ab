//! What the operations share whose host kernels hand `f64`s to another crate.

use super::{HostArray, Kernels};
use crate::dtype::DType;
use crate::error::Result;

/// A kernel for `f32` and `f64`, from one that computes in `f64`. That gets the shapes and the elements of the operands, and
/// gives the elements of the results.
pub(super) fn in_doubles(
    kernel: impl Fn(&[&[usize]], Vec<Vec<f64>>) -> Result<Vec<Vec<f64>>> + Send + Sync + 'static,
) -> Kernels {
    Kernels::new().host(&[DType::F32, DType::F64], move |operands, results| {
        let shapes = Vec::from_iter(operands.iter().map(HostArray::shape));
        let computed = kernel(&shapes, operands.iter().map(read).collect::<Result<_>>()?)?;
        results.iter_mut().zip(computed).try_for_each(|(result, elements)| write(result, &elements))
    })
}

fn read(array: &HostArray) -> Result<Vec<f64>> {
    match array.dtype() {
        DType::F64 => Ok(array.elements()?.to_vec()),
        _ => Ok(array.elements::<f32>()?.iter().copied().map(f64::from).collect()),
    }
}

fn write(array: &mut HostArray, elements: &[f64]) -> Result<()> {
    match array.dtype() {
        DType::F64 => array.elements_mut()?.copy_from_slice(elements),
        _ => array.elements_mut::<f32>()?.iter_mut().zip(elements).for_each(|(to, from)| *to = *from as f32),
    }
    Ok(())
}
