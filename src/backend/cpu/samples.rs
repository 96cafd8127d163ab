//! Arrays of any element type and layout, for the tests of kernels.

use super::kernel::{Address, Kernel, Operand};
use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::Result;

/// A repeatable number in `-1..1` that looks unrelated to those of other indices.
pub(crate) fn noise(index: usize) -> f64 {
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f64 / f64::from(1 << 23) - 1.0
}

/// Whether two numbers agree to a relative `tolerance` (an absolute one below 1), or are both NaN.
pub(crate) fn close(found: f64, expected: f64, tolerance: f64) -> bool {
    let near = expected.is_finite() && (found - expected).abs() <= tolerance * expected.abs().max(1.0);
    near || found == expected || found.is_nan() && expected.is_nan()
}

/// Every position in a shape, in row-major order.
pub(crate) fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    let place = |flat, axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.iter().product()).map(move |flat: usize| (0..shape.len()).map(|axis| place(flat, axis)).collect())
}

pub(crate) struct Sample {
    pub dtype: DType,
    pub shape: Vec<usize>,
    strides: Vec<isize>,
    origin: isize,
    memory: Vec<std::cell::Cell<u64>>,
}

impl Sample {
    /// Row-major, and holding a pattern that is not a likely result.
    pub fn blank(dtype: DType, shape: &[usize]) -> Self {
        let strides: Vec<_> =
            (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect();
        Self::with_strides(dtype, shape, &strides)
    }

    pub fn with_strides(dtype: DType, shape: &[usize], strides: &[isize]) -> Self {
        let reaches = shape.iter().zip(strides).map(|(len, stride)| len.saturating_sub(1) as isize * stride);
        let origin = -reaches.clone().map(|reach| reach.min(0)).sum::<isize>();
        let bytes = (1 + reaches.map(isize::unsigned_abs).sum::<usize>()) * dtype.size();
        let memory = vec![0x0101_0101_0101_0101.into(); bytes.div_ceil(8)];
        Self { dtype, shape: shape.to_vec(), strides: strides.to_vec(), origin, memory }
    }

    pub fn from_numbers(dtype: DType, numbers: &[Number]) -> Self {
        Self::blank(dtype, &[numbers.len()]).filled_with(&|index| numbers[index])
    }

    /// Sets each element from its row-major index.
    pub fn filled(self, value: impl Fn(usize) -> f64) -> Self {
        self.filled_with(&|index| Number::Float(value(index)))
    }

    fn filled_with(self, value: &dyn Fn(usize) -> Number) -> Self {
        for (index, position) in positions(&self.shape).enumerate() {
            // SAFETY: the position is within the memory, which is made of cells.
            with_element!(self.dtype, T => unsafe { *self.locate(&position).cast() = T::from_number(value(index)) });
        }
        self
    }

    pub fn operand(&self) -> Operand<'_> {
        Operand { dtype: self.dtype, shape: &self.shape, strides: &self.strides }
    }

    /// Prepares a kernel and runs it, with this as its output.
    pub fn compute<K: Kernel>(&self, inputs: &[&Self], prepare: impl Fn(&[Operand], Operand) -> K) -> Result<()> {
        let (operands, addresses): (Vec<_>, Vec<_>) = inputs.iter().map(|x| (x.operand(), x.address())).unzip();
        // SAFETY: each address belongs to the operand that the kernel is prepared with.
        unsafe { prepare(&operands, self.operand()).run(&addresses, &[self.address()]) }
    }

    pub fn address(&self) -> Address {
        self.locate(&[])
    }

    fn locate(&self, position: &[usize]) -> Address {
        assert!(position.iter().zip(&self.shape).all(|(index, len)| index < len));
        let offset: isize = position.iter().zip(&self.strides).map(|(&index, stride)| index as isize * stride).sum();
        Address::of(self.memory.as_ptr()).offset((self.origin + offset) * self.dtype.size() as isize)
    }

    pub fn number(&self, position: &[usize]) -> Number {
        // SAFETY: the position is within the memory.
        with_element!(self.dtype, T => unsafe { self.locate(position).cast::<T>().read().to_number() })
    }

    pub fn get(&self, position: &[usize]) -> f64 {
        self.number(position).to_f64()
    }

    /// The elements in row-major order.
    pub fn values(&self) -> Vec<f64> {
        positions(&self.shape).map(|position| self.get(&position)).collect()
    }

    #[track_caller]
    pub fn assert_close(&self, expected: &[f64], tolerance: f64, case: &str) {
        let found = self.values();
        assert_eq!(found.len(), expected.len(), "{case}");
        for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
            assert!(close(found, expected, tolerance), "{case}: element {index} is {found}, not {expected}");
        }
    }
}
