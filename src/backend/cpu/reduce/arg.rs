//! The position of the largest or smallest element along one axis.

use crate::backend::cpu::axes::Axes;
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::rows::{self, beats};
use crate::backend::cpu::simd::{Float, Level, with_float};
use crate::backend::cpu::threads;
use crate::dtype::{DType, Element, with_element};
use crate::error::Result;
use crate::ir::{Extreme, Reduction};

/// From this length, a contiguous line of `f32` or half precision is searched with vectors.
const LONG: usize = 64;

struct Arg {
    level: Level,
    dtype: DType,
    /// The other axes.
    lines: Axes,
    len: usize,
    stride: isize,
    search: unsafe fn(&Arg, Address) -> usize,
}

/// The output is `I64`, with 1 on `axis`.
pub(crate) fn arg(level: Level, extreme: Extreme, axis: usize, input: Operand, output: Operand) -> impl Kernel + use<> {
    let (dtype, len, stride) = (input.dtype, input.shape[axis], input.strides[axis]);
    let vectors = dtype.widened() == DType::F32 && stride == 1 && len >= LONG;
    let search = match extreme {
        Extreme::Max if vectors => with_float!(dtype, T => search_vectors::<T, true>),
        Extreme::Min if vectors => with_float!(dtype, T => search_vectors::<T, false>),
        Extreme::Max => with_element!(dtype, T => search::<T, true>),
        Extreme::Min => with_element!(dtype, T => search::<T, false>),
    };
    Arg { level, dtype, lines: Axes::merged(output.shape, &[input.strides]), len, stride, search }
}

impl Kernel for Arg {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let lines = self.lines.len();
        let tasks = threads::tasks_for(lines * self.len, 1 << 15).min(lines);
        threads::run(tasks, &|task| {
            let part = threads::share(lines, task, tasks);
            let mut walk = self.lines.walk(part.start);
            for line in part {
                let first = inputs[0].offset(walk.offsets()[0] * self.dtype.size() as isize);
                // SAFETY: the line is within the input, and no other task has its result.
                unsafe { outputs[0].cast::<i64>().add(line).write((self.search)(self, first) as i64) };
                walk.advance();
            }
        });
        Ok(())
    }
}

unsafe fn search<T: Element, const LARGEST: bool>(arg: &Arg, first: Address) -> usize {
    // SAFETY: the caller passes the start of a line.
    let line = (0..arg.len).map(|index| (index, unsafe { *first.cast::<T>().offset(index as isize * arg.stride) }));
    line.reduce(|best, next| if beats::<T, LARGEST>(next.1, best.1) { next } else { best }).map_or(0, |best| best.0)
}

/// Finds the extreme value, and then the first place that holds it.
unsafe fn search_vectors<T: Float, const LARGEST: bool>(arg: &Arg, first: Address) -> usize {
    let (mut best, reduction) = (0f32, if LARGEST { Reduction::Max } else { Reduction::Min });
    // SAFETY: the caller passes the start of a contiguous line.
    let line = unsafe {
        rows::reduce(reduction, T::DTYPE, DType::F32)(
            arg.level,
            &[Address::of(&raw mut best); 2],
            &[first; 3],
            1,
            arg.len,
            0.0,
        );
        std::slice::from_raw_parts(first.cast::<T>(), arg.len)
    };
    let matches = |x: &T| (x.widen() == best) | x.widen().is_nan();
    // Looking at every element of a chunk, without stopping early, lets the compiler use vectors.
    let lacks = |chunk: &&[T]| !chunk.iter().fold(false, |found, x| found | matches(x));
    let start = LONG * line.chunks_exact(LONG).take_while(lacks).count();
    start + line[start..].iter().position(matches).unwrap_or(0)
}
