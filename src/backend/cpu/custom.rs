//! Users' kernels on the host. They see plain slices, so they need no `unsafe`.

use super::chain::Chain;
use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use crate::backend::Kernels;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::shape::AxisList;
use std::marker::PhantomData;
use std::sync::Arc;

/// An operand or a result of a [host kernel](Kernels::host).
#[derive(Debug)]
pub struct HostArray<'a> {
    dtype: DType,
    shape: &'a [usize],
    /// Of initialised, row-major elements. Only a result is ever borrowed mutably.
    start: Address,
    _elements: PhantomData<&'a mut [u8]>,
}

impl HostArray<'_> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of every axis.
    pub fn shape(&self) -> &[usize] {
        self.shape
    }

    /// The elements in row-major order.
    ///
    /// # Errors
    /// If they have another type.
    pub fn elements<T: Element>(&self) -> Result<&[T]> {
        // SAFETY: the elements are valid while this lives, and nothing writes them while it is borrowed.
        self.pointer().map(|elements| unsafe { &*elements })
    }

    /// The same, to write. They start as zeros.
    ///
    /// # Errors
    /// If they have another type.
    pub fn elements_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        // SAFETY: as above, and a result shares its memory with nothing.
        self.pointer().map(|elements| unsafe { &mut *elements })
    }

    fn pointer<T: Element>(&self) -> Result<*mut [T]> {
        ensure!(
            T::DTYPE == self.dtype,
            DType,
            "the kernel asks for {} elements, but these are {}",
            T::DTYPE,
            self.dtype
        );
        let len = self.shape.iter().product();
        // An empty view may start anywhere.
        Ok(std::ptr::slice_from_raw_parts_mut(if len == 0 { std::ptr::dangling_mut() } else { self.start.cast() }, len))
    }
}

type Function = dyn Fn(&[HostArray], &mut [HostArray]) -> Result<()> + Send + Sync;

pub(super) struct HostKernel(Box<Function>);

impl Kernels {
    /// Adds a function that computes the results from the operands on the host. It runs on the calling thread, and its
    /// error becomes that of the call. It must not read a [`Parameter`](crate::Parameter), which a compiled step may have locked.
    pub fn host(
        self,
        types: &[DType],
        kernel: impl Fn(&[HostArray], &mut [HostArray]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.with(types, HostKernel(Box::new(kernel)))
    }
}

impl HostKernel {
    /// The outputs are row-major.
    pub fn prepare(self: Arc<Self>, level: Level, inputs: &[Operand], outputs: &[Operand]) -> impl Kernel + use<> {
        let dense = inputs.iter().map(|input| Chain::dense(level, *input, input.dtype)).collect();
        let arrays = inputs.iter().chain(outputs).map(|operand| (operand.dtype, operand.shape.into())).collect();
        Prepared { kernel: self, dense, arrays }
    }
}

struct Prepared {
    kernel: Arc<HostKernel>,
    dense: Vec<Chain>,
    /// The inputs and then the outputs.
    arrays: Vec<(DType, AxisList)>,
}

impl Kernel for Prepared {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the contract of `Kernel`.
        let dense = self.dense.iter().zip(inputs).map(|(chain, input)| unsafe { chain.apply(*input) });
        let dense = dense.collect::<Result<Vec<_>>>()?;
        let starts = dense.iter().map(|(start, _)| start).chain(outputs);
        let array = |((dtype, shape), &start)| HostArray { dtype, shape, start, _elements: PhantomData };
        let mut arrays =
            Vec::from_iter(self.arrays.iter().map(|(dtype, shape)| (*dtype, &shape[..])).zip(starts).map(array));
        let (operands, results) = arrays.split_at_mut(inputs.len());
        for result in &*results {
            // SAFETY: the output has these bytes, and zero bits are a zero of every type.
            unsafe { result.start.0.write_bytes(0, result.shape.iter().product::<usize>() * result.dtype.size()) };
        }
        crate::thread::isolated(|| (self.kernel.0)(operands, results))
    }
}
