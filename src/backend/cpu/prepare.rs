//! Picks and prepares the kernel for an operation whose sizes are known.

use super::chain::row_major;
use super::kernel::{Address, Kernel, Operand};
use super::packing::{Form, MAX_COPIED_BYTES, Packing, PackingKernel};
use super::simd::Level;
use super::{assemble, collective, copy, gemm, heavy, index, ordered, random, reduce, region};
use crate::compiler::Layout;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Op, Type};
use crate::shape::Size;
use smallvec::SmallVec;
use std::sync::Arc;

/// The type and strides of an operand, as numbers.
#[derive(Clone)]
pub(super) struct Geometry {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    strides: SmallVec<[isize; 4]>,
}

impl Geometry {
    pub fn new(ty: &Type, layout: &Layout, value: impl Fn(&Size) -> i64) -> Self {
        let shape: SmallVec<[usize; 4]> = ty.shape.iter().map(|size| value(size) as usize).collect();
        let mut strides = SmallVec::<[isize; 4]>::from_elem(1, shape.len());
        match layout.explicit_strides() {
            Some(sizes) => strides.iter_mut().zip(sizes).for_each(|(stride, size)| *stride = value(size) as isize),
            None => (1..shape.len())
                .rev()
                .for_each(|axis| strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as isize)),
        }
        Self { dtype: ty.dtype, shape, strides }
    }

    /// Whether its elements lie among the first `len`, when the first of them is at `offset`.
    pub fn lies_within(&self, offset: i64, len: i64) -> bool {
        let spans = self.shape.iter().zip(&self.strides).map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
        let (below, above) = spans.fold((0, 0), |(below, above), span| (below + span.min(0), above + span.max(0)));
        self.shape.contains(&0) || i128::from(offset) + below >= 0 && i128::from(offset) + above < len.into()
    }

    fn operand(&self) -> Operand<'_> {
        Operand { dtype: self.dtype, shape: &self.shape, strides: &self.strides }
    }
}

/// A prepared kernel. Products and convolutions can work from packed weights, which are their second input.
pub(super) enum Launch {
    Plain(Box<dyn Kernel>),
    Product(Box<gemm::Gemm>),
    Packing(Arc<dyn PackingKernel>),
}

/// How a kernel takes weights that stay the same from call to call.
pub(super) enum Weights {
    /// From a copy that is kept beside them.
    Copied(Arc<Form>),
    /// From a column on of the whole array in this form, if that has replaced it. Unless the kernel `gains`, it is as fast
    /// on the plain array.
    Replaced { form: Arc<Form>, column: usize, gains: bool },
}

impl Launch {
    /// How it would take packed weights. They start at `offset` in a row-major array of `len` elements.
    pub fn weights(&self, weights: &Geometry, offset: usize, len: usize) -> Option<Weights> {
        let (dtype, is_small) = (weights.dtype, len * weights.dtype.size() <= MAX_COPIED_BYTES);
        let is_tight = |packed_len: usize| packed_len <= len + len / 8;
        match (self, &weights.shape[..], &weights.strides[..]) {
            (Self::Product(gemm), &[depth, columns], &[down, across]) if is_small => {
                let form = Form::Matrix { dtype, shape: [depth, columns], strides: [down, across] };
                gemm.wants_packed().then(|| Weights::Copied(form.into()))
            }
            (Self::Product(gemm), &[depth, columns], &[down, across]) if gemm.accepts_packed() => {
                let (level, all) = (Level::chosen(), len / depth);
                let column = match (down, across) {
                    (1, _) if across == depth as isize && offset.is_multiple_of(depth) => offset / depth,
                    (_, 1) if down == all as isize => offset,
                    _ => return None,
                };
                let fits =
                    depth * all == len && column + columns <= all && column.is_multiple_of(gemm::panel_width(level));
                let form = Form::Matrix { dtype, shape: [depth, all], strides: [down, across] }.into();
                (fits && is_tight(depth * gemm::whole_vectors(all, level.lanes()))).then(|| Weights::Replaced {
                    form,
                    column,
                    gains: gemm.wants_packed(),
                })
            }
            (Self::Packing(kernel), _, strides) => {
                let form = Form::Kernel(kernel.clone(), kernel.layout()?).into();
                let is_whole = kernel.weight_bytes() == len * dtype.size() && strides == &row_major(&weights.shape)[..];
                let fits = kernel.replacing_bytes().is_some_and(|bytes| is_tight(bytes / dtype.size()));
                Some(match !is_small && is_whole && fits {
                    true => Weights::Replaced { form, column: 0, gains: true },
                    false => Weights::Copied(form),
                })
            }
            _ => None,
        }
    }

    /// # Safety
    /// As for [`Kernel::run`]. `packed` is as [`Self::weights`] has asked for it, with the first column.
    #[inline]
    pub unsafe fn run(&self, inputs: &[Address], outputs: &[Address], packed: Option<(&Packing, usize)>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, packed) {
                (Self::Plain(kernel), _) => kernel.run(inputs, outputs),
                (Self::Product(gemm), Some((Packing::Matrix(packed), column))) => {
                    gemm.run_with(inputs, outputs, Some((packed, column)))
                }
                (Self::Product(gemm), _) => gemm.run(inputs, outputs),
                (Self::Packing(kernel), Some((Packing::Kernel(packed), _))) => {
                    kernel.run_with(inputs, outputs, Some(packed))
                }
                (Self::Packing(kernel), _) => kernel.run(inputs, outputs),
            }
        }
    }
}

pub(super) fn plain(kernel: impl Kernel + 'static) -> Launch {
    Launch::Plain(Box::new(kernel))
}

/// `value` gives each size in the operation.
pub(super) fn prepare(
    op: &Op,
    operands: &[Geometry],
    results: &[Geometry],
    value: &dyn Fn(&Size) -> i64,
) -> Result<Launch> {
    let level = Level::chosen();
    let inputs: SmallVec<[Operand; 8]> = operands.iter().map(Geometry::operand).collect();
    let outputs: SmallVec<[Operand; 4]> = results.iter().map(Geometry::operand).collect();
    let (inputs, output) = (&inputs[..], outputs[0]);
    Ok(match op {
        // There may still be billions of rows.
        Op::Region(_) if outputs.iter().all(|output| output.len() == 0) => plain(assemble::Count { first: 0, len: 0 }),
        Op::Region(program) => plain(region::prepare(level, program, inputs, &outputs)),
        Op::Collective(collective) => plain(collective::prepare(level, *collective, inputs[0], output)),
        Op::Copy | Op::Append => plain(copy::prepare(level, inputs[0], output)),
        Op::SizeValue(size) => plain(assemble::Count { first: value(size), len: 1 }),
        Op::Iota(_) => plain(assemble::Count { first: 0, len: output.len() }),
        Op::Nonzero(_) => plain(assemble::nonzero(inputs[0], output)),
        Op::Random { stream, .. } => plain(random::uniform(level, *stream, inputs[0], output)),
        Op::Concat(axis) => plain(assemble::concat(level, *axis, inputs, output)),
        Op::Unslice(span) => {
            plain(assemble::unslice(level, span.axis, value(&span.start), span.step, inputs[0], output))
        }
        Op::Reduce(reduction, ..) => plain(reduce::prepare(level, *reduction, inputs[0], output)),
        Op::ArgReduce(extreme, axis) => plain(reduce::arg(level, *extreme, *axis, inputs[0], output)),
        Op::CumulativeSum => plain(ordered::cumulative_sum(level, inputs[0])),
        Op::ArgSort(extreme, _) => plain(ordered::arg_sort(level, *extreme, inputs[0], output)),
        Op::PutRows => plain(assemble::put_rows(level, inputs, output)),
        Op::IndexSelect(axis) => plain(index::select(level, *axis, inputs, output)),
        Op::IndexAdd(axis) => plain(index::add(level, *axis, inputs, output)),
        Op::Gather(axis) => plain(index::gather(level, *axis, inputs, output)),
        Op::ScatterAdd(axis) => plain(index::scatter_add(level, *axis, inputs, output)),
        Op::Heavy(heavy) => heavy::prepare(level, heavy, [inputs, &outputs], value)?,
        op => return Err(error!(Compile, "{op:?} is not a kernel")),
    })
}
