//! What a back end implements. It sees only graphs that have been made legal for it, and arrays that are on its device.

use super::array::{Contents, Memory};
use super::{Array, Arrays, Device};
use crate::compiler::Plan;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Heavy, Op, Types};
use crate::shape::AxisList;
use std::any::Any;
use std::sync::Arc;

/// Starts the device of this kind and number, if the back end has that kind.
pub(super) type Open = fn(kind: &str, index: usize) -> Option<Result<Device>>;

/// One device. It lives as long as the program.
pub(super) trait Backend: Any + Send + Sync {
    fn name(&self) -> &str;

    /// Memory that holds `bytes`, which are elements of `dtype`.
    fn upload(&'static self, dtype: DType, bytes: &[u8]) -> Result<Contents>;

    /// The elements of a row-major array, on the host. Quantised blocks come as bytes.
    fn download(&self, array: &Array) -> Result<Array>;

    /// How many more rows to [`reserve`](Self::reserve) for an array of so many that is appended to.
    fn spare_rows(&self, rows: i64, keeps_growing: bool) -> i64;

    /// Memory for `len` elements that have yet to be written. If it `keeps_growing`, most of them may never be.
    fn reserve(&'static self, dtype: DType, len: usize, keeps_growing: bool) -> Result<Contents>;

    /// Copies `new` to where the row-major array `old` ends, and gives the memory that holds both.
    ///
    /// # Safety
    /// `old` starts its memory, which `new` does not share. There is room after it that nothing else touches.
    unsafe fn write_after(&self, old: &Array, new: &Array) -> Result<Arc<Memory>>;

    /// Waits until an array's elements exist, and gives the error that a kernel met on the way to them.
    fn wait(&self, array: &Array) -> Result<()>;

    /// As [`wait`](Self::wait), but it waits only if some kernel could have met an error.
    fn check_fault(&self, array: &Array) -> Result<()>;

    /// Frees the memory that it keeps for reuse.
    fn release_memory(&'static self);

    /// Whether it has a kernel for the operation, where its operands and then its results have these types.
    fn has_kernel(&self, heavy: &Heavy, types: &[DType]) -> bool;

    /// Whether its convolutions can apply a batch norm and a ceiling, and run in chains.
    fn fuses_convolutions(&self) -> bool;

    /// The order in memory, outermost axis first, for the images around a convolution of about these sizes.
    fn image_order(&self, images: &[usize], weights: &[usize], groups: usize) -> AxisList;

    /// The most operands and results that one region may have together, if there is a limit. It is at least 4.
    fn max_region_buffers(&self) -> Option<usize>;

    /// All that those answers depend on, for a key that outlives the process.
    #[cfg(feature = "compile-cache")]
    fn describe(&self) -> String;

    /// Runs one kernel, or queues it.
    ///
    /// # Safety
    /// `types` are what the operation's rule gives for these operands.
    unsafe fn run(&'static self, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays>;

    /// Prepares a plan for these values of its symbols.
    fn bind(&'static self, plan: &Arc<Plan>, symbols: &[i64]) -> Result<Box<dyn Executable>>;

    /// The sum of float arrays of one type on each of their devices, if this one can exchange them directly with the others.
    fn sum_across(&self, _arrays: &[&Array]) -> Result<Option<Vec<Array>>> {
        Ok(None)
    }
}

/// A plan bound to a device and to exact sizes.
pub(super) trait Executable: Send + Sync {
    /// Runs the plan and gives each output to `emit`, or fails having changed nothing. On a device that works through a
    /// queue, a failure can also come later, from the outputs; it leaves the parameters as they were.
    ///
    /// It refuses an input that is not row-major, on its device and of the type that it was bound for. One may be
    /// overwritten if `expendable` says that the caller alone holds it and wants it replaced.
    fn run(&self, inputs: &[&Array], expendable: &dyn Fn(usize) -> bool, emit: &mut dyn FnMut(Array)) -> Result<()>;
}
