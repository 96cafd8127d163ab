//! The contract between kernels and the code that launches them. A kernel is prepared once for exact sizes and
//! strides, in well under a microsecond for a small one, and then run any number of times on different memory.

use crate::dtype::DType;
use crate::error::Result;
pub(crate) use crate::ir::Epilogue;
use smallvec::SmallVec;

/// The type and layout of one input or output. Strides count elements; those of inputs may be zero or negative.
/// Outputs are dense in some order of their axes unless a kernel says otherwise, and overlap no input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub strides: &'a [isize],
}

impl Operand<'_> {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The axes of an array from the outermost in memory to the innermost.
pub(crate) type AxisOrder = SmallVec<[usize; 4]>;

/// The address of an operand's first element, in a form that tasks can share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address(pub *mut u8);

// SAFETY: an address grants nothing by itself; each use of it is `unsafe` and answers for its own synchronisation.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.cast_mut().cast())
    }

    #[inline(always)]
    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }

    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_offset(bytes))
    }
}

/// An operation prepared for exact sizes. Every size may be 0 or 1.
pub(crate) trait Kernel: Send + Sync {
    /// Writes every element of every output. Fails on a bad element, such as an index, or for want of memory.
    ///
    /// # Safety
    /// Each address is valid for the operand that the kernel was prepared with. Inputs are initialised and are not
    /// written during the run; outputs may be uninitialised and nothing else touches them.
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()>;
}
