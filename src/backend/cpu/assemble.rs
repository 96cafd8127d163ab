//! Kernels that only put elements in place: counting, listing positions, joining parts, replacing rows, and laying a
//! slice over zeros.

use super::copy::{self, StridedCopy};
use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use crate::error::Result;
use smallvec::SmallVec;

/// Consecutive `i64`s.
pub(super) struct Count {
    pub first: i64,
    pub len: usize,
}

impl Kernel for Count {
    unsafe fn run(&self, _: &[Address], outputs: &[Address]) -> Result<()> {
        for index in 0..self.len {
            // SAFETY: the output has `len` elements.
            unsafe { outputs[0].cast::<i64>().add(index).write(self.first + index as i64) };
        }
        Ok(())
    }
}

/// The positions of the true elements of a vector.
pub(super) struct Nonzero {
    len: usize,
    stride: isize,
    count: usize,
}

pub(super) fn nonzero(input: Operand, output: Operand) -> Nonzero {
    Nonzero { len: input.len(), stride: input.strides[0], count: output.len() }
}

impl Kernel for Nonzero {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (mask, out) = (inputs[0].cast::<u8>(), outputs[0].cast::<i64>());
        let (mut position, mut found) = (0, 0);
        // Every position is written, and kept only if it is true: a branch on the mask would be mispredicted.
        while position < self.len && found < self.count {
            // SAFETY: the input has `len` elements and the output `count`.
            unsafe {
                out.add(found).write(position as i64);
                found += usize::from(*mask.offset(position as isize * self.stride) != 0);
            }
            position += 1;
        }
        // SAFETY: as above. There is no rest unless the count was wrong.
        unsafe { out.add(found).write_bytes(0, self.count - found) };
        Ok(())
    }
}

/// Copies into one output, in order. Each has its input, or none for zeros, and its offset in bytes.
pub(super) struct Parts(Vec<(Option<usize>, isize, StridedCopy)>);

pub(super) fn concat(level: Level, axis: usize, inputs: &[Operand], output: Operand) -> Parts {
    let mut start = 0;
    let part = |(index, input): (usize, &Operand)| {
        let offset = start * output.strides[axis] * output.dtype.size() as isize;
        start += input.shape[axis] as isize;
        (Some(index), offset, copy::prepare(level, *input, Operand { shape: input.shape, ..output }))
    };
    Parts(inputs.iter().enumerate().map(part).collect())
}

pub(super) fn unslice(level: Level, axis: usize, start: i64, step: i64, input: Operand, output: Operand) -> Parts {
    let mut strides = SmallVec::<[isize; 4]>::from_elem(0, output.shape.len());
    let mut parts = vec![(None, 0, copy::prepare(level, Operand { strides: &strides, ..output }, output))];
    if input.len() > 0 {
        strides.copy_from_slice(output.strides);
        let offset = start as isize * strides[axis] * output.dtype.size() as isize;
        strides[axis] *= if input.shape[axis] > 1 { step as isize } else { 1 };
        parts.push((Some(0), offset, copy::prepare(level, input, Operand { strides: &strides, ..input })));
    }
    Parts(parts)
}

impl Kernel for Parts {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        static ZERO: u64 = 0;
        self.0.iter().try_for_each(|(input, offset, copy)| {
            let from = input.map_or(Address::of(&ZERO), |input| inputs[input]);
            // SAFETY: the type rule has put each part inside the output, and zero bits are a zero of every type.
            unsafe { copy.run(&[from], &[outputs[0].offset(*offset)]) }
        })
    }
}

/// Replaces rows of a matrix. The output may be that matrix itself, and then only those rows are touched.
pub(super) struct PutRows {
    base: StridedCopy,
    row: StridedCopy,
    len: usize,
    count: usize,
    /// In bytes: from one index, one new row and one row of the output to the next.
    steps: [isize; 3],
}

pub(super) fn put_rows(level: Level, inputs: &[Operand], output: Operand) -> PutRows {
    let [from, to] = [inputs[2], output].map(|operand| Operand {
        shape: &operand.shape[1..],
        strides: &operand.strides[1..],
        ..operand
    });
    PutRows {
        base: copy::prepare(level, inputs[0], output),
        row: copy::prepare(level, from, to),
        len: output.shape[0],
        count: inputs[1].len(),
        steps: [inputs[1], inputs[2], output].map(|operand| operand.strides[0] * operand.dtype.size() as isize),
    }
}

impl Kernel for PutRows {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the contract of `Kernel`, and only rows within the output are written.
        unsafe {
            if inputs[0].0 != outputs[0].0 {
                self.base.run(inputs, outputs)?;
            }
            for position in 0..self.count as isize {
                let index = *inputs[1].offset(position * self.steps[0]).cast::<i64>();
                if (0..self.len as i64).contains(&index) {
                    let (from, to) = (position * self.steps[1], index as isize * self.steps[2]);
                    self.row.run(&[inputs[2].offset(from)], &[outputs[0].offset(to)])?;
                }
            }
        }
        Ok(())
    }
}
