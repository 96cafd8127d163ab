//! Kernels of one input and one output, run one after another through scratch memory. Other kernels use a chain to
//! bring an operand into the layout and type that their loops expect.

use super::kernel::{Address, Kernel, Operand};
use super::loops::{self, Loop, LoopInput};
use super::memory::Block;
use super::simd::Level;
use super::{copy, threads};
use crate::dtype::DType;
use crate::error::Result;
use smallvec::SmallVec;

pub(super) type Strides = SmallVec<[isize; 8]>;

#[inline(never)]
pub(super) fn row_major(shape: &[usize]) -> Strides {
    let (mut strides, mut stride) = (Strides::from_elem(0, shape.len()), 1isize);
    for (slot, &len) in strides.iter_mut().zip(shape).rev() {
        (*slot, stride) = (stride, stride.wrapping_mul(len as isize));
    }
    strides
}

/// Steps, each with the size in bytes of its output.
#[derive(Default)]
pub(super) struct Chain(Vec<(Box<dyn Kernel>, usize)>);

impl Chain {
    /// The steps, if any are needed, that make `input` a row-major array of `dtype`.
    pub fn dense(level: Level, input: Operand, dtype: DType) -> Self {
        let mut chain = Self::default();
        chain.make_dense(level, input);
        chain.cast(level, input.dtype, dtype, input.len());
        chain
    }

    pub fn push(&mut self, step: impl Kernel + 'static, dtype: DType, len: usize) {
        self.0.push((Box::new(step), len.saturating_mul(dtype.size())));
    }

    /// Copies the result so far, which is laid out as `current`, unless that is row-major.
    pub fn make_dense(&mut self, level: Level, current: Operand) {
        let strides = row_major(current.shape);
        if (0..strides.len()).any(|axis| current.shape[axis] != 1 && current.strides[axis] != strides[axis]) {
            self.copy(level, current);
        }
    }

    /// Copies the result so far, which is laid out as `current`, into row-major order.
    pub fn copy(&mut self, level: Level, current: Operand) {
        let strides = &row_major(current.shape);
        self.push(copy::prepare(level, current, Operand { strides, ..current }), current.dtype, current.len());
    }

    /// Converts the result so far, which is dense, unless the types are equal.
    pub fn cast(&mut self, level: Level, from: DType, to: DType, len: usize) {
        if from != to {
            self.push(Map { level, run: loops::cast(from, to), from, to, len, constant: 0 }, to, len);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives the address of the result, and the memory to keep for as long as it is in use.
    ///
    /// # Safety
    /// `input` is valid for the first step.
    pub unsafe fn apply(&self, input: Address) -> Result<(Address, Block)> {
        // SAFETY: the caller's promise.
        unsafe { through_scratch(&self.0, input) }
    }
}

/// Without steps it does nothing.
impl Kernel for Chain {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let Some(((last, _), earlier)) = self.0.split_last() else { return Ok(()) };
        // SAFETY: each step was prepared for the result of the one before.
        unsafe {
            let (input, _memory) = through_scratch(earlier, inputs[0])?;
            last.run(&[input], outputs)
        }
    }
}

unsafe fn through_scratch(steps: &[(Box<dyn Kernel>, usize)], input: Address) -> Result<(Address, Block)> {
    let mut current = (input, Block::EMPTY);
    for (step, bytes) in steps {
        let next = Block::new(*bytes)?;
        // SAFETY: the step was prepared for the current result, and writes this many bytes.
        unsafe { step.run(&[current.0], &[next.address()])? };
        current = (next.address(), next);
    }
    Ok(current)
}

/// An elementwise loop over a dense array.
pub(super) struct Map {
    pub level: Level,
    pub run: Loop,
    pub from: DType,
    pub to: DType,
    pub len: usize,
    /// Begins with the bytes of the loop's second operand, if it has one.
    pub constant: u64,
}

impl Kernel for Map {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let tasks = threads::tasks_for(self.len, 1 << 16);
        threads::run(tasks, &|task| {
            let part = threads::share(self.len, task, tasks);
            let skip = |address: Address, dtype: DType| address.offset((part.start * dtype.size()) as isize);
            let constant = LoopInput::scalar(Address::of(&self.constant));
            let sources = [LoopInput::array(skip(inputs[0], self.from)), constant, LoopInput::UNUSED];
            // SAFETY: the part is within both arrays, and no other task has it.
            unsafe { (self.run)(self.level, skip(outputs[0], self.to), &sources, part.len()) };
        });
        Ok(())
    }
}
