//! Picks and prepares the kernel for an operation whose sizes are known.

use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use super::storage::{Packing, Storage};
use super::{assemble, attention, conv, copy, cross_entropy, gemm, index, ordered, pooling, random, reduce, region};
use crate::compiler::Layout;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Composite, Op, Type, Window};
use crate::shape::{AxisList, Size};
use smallvec::SmallVec;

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
            Some(own) => strides.iter_mut().zip(own).for_each(|(stride, own)| *stride = value(own) as isize),
            None => (1..shape.len())
                .rev()
                .for_each(|axis| strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as isize)),
        }
        Self { dtype: ty.dtype, shape, strides }
    }

    fn operand(&self) -> Operand<'_> {
        Operand { dtype: self.dtype, shape: &self.shape, strides: &self.strides }
    }
}

/// A prepared kernel. Products and convolutions can work from packed weights, which are their second input.
pub(super) enum Launch {
    Plain(Box<dyn Kernel>),
    Product(Box<gemm::Gemm>, Geometry),
    Convolution(Box<conv::Convolution>),
}

impl Launch {
    /// What tells this kernel's packed weights from any others, if it gains from them.
    pub fn packed_form(&self, weights: &Geometry) -> Option<Box<[i64]>> {
        let layout = match self {
            Self::Plain(_) => None,
            Self::Product(gemm, _) => (weights.shape.len() == 2 && gemm.wants_packed()).then_some(0),
            Self::Convolution(conv) => conv.packing(),
        }?;
        let sizes = weights.shape.iter().map(|&size| size as i64);
        Some(sizes.chain(weights.strides.iter().map(|&stride| stride as i64)).chain([layout as i64]).collect())
    }

    /// Runs with the weights that `storage` holds, packed and kept there under `form` if that is given.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline]
    pub unsafe fn run(
        &self,
        inputs: &[Address],
        outputs: &[Address],
        weights: Option<(&Storage, &[i64])>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and a packing is kept under the form of the kernel that made it.
        unsafe {
            let run = |packing: Option<&Packing>| match (self, packing) {
                (Self::Plain(kernel), _) => kernel.run(inputs, outputs),
                (Self::Product(gemm, _), Some(Packing::Product(packed))) => {
                    gemm.run_with(inputs, outputs, Some(packed))
                }
                (Self::Product(gemm, _), _) => gemm.run(inputs, outputs),
                (Self::Convolution(conv), Some(Packing::Convolution(packed))) => {
                    conv.run_with(inputs, outputs, Some(packed))
                }
                (Self::Convolution(conv), _) => conv.run(inputs, outputs),
            };
            let pack = || match self {
                Self::Product(_, weights) => {
                    gemm::pack(Level::chosen(), weights.operand(), inputs[1]).map(Packing::Product)
                }
                Self::Convolution(conv) => conv.pack(inputs[1]).map(Packing::Convolution),
                Self::Plain(_) => Err(error!(Compile, "this kernel has no weights")),
            };
            run(weights.and_then(|(storage, form)| storage.packing(inputs[1], form, pack)))
        }
    }
}

pub(crate) fn image_order(images: &[usize], weights: &[usize], groups: usize) -> AxisList {
    conv::preferred_order(Level::chosen(), images, weights, groups)
}

fn plain(kernel: impl Kernel + 'static) -> Launch {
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
        Op::Copy => plain(copy::prepare(level, inputs[0], output)),
        Op::SizeValue(size) => plain(assemble::Count { first: value(size), len: 1 }),
        Op::Iota(_) => plain(assemble::Count { first: 0, len: output.len() }),
        Op::Nonzero(_) => plain(assemble::nonzero(inputs[0], output)),
        Op::Random { stream, .. } => plain(random::uniform(level, *stream, inputs[0], output)),
        Op::Concat(axis) => plain(assemble::concat(level, *axis, inputs, output)),
        Op::Unslice(span) => {
            plain(assemble::unslice(level, span.axis, value(&span.start), span.step, inputs[0], output))
        }
        Op::Reduce(reduction, _) => plain(reduce::prepare(level, *reduction, inputs[0], output)),
        Op::ArgReduce(extreme, axis) => plain(reduce::arg(level, *extreme, *axis, inputs[0], output)),
        Op::CumulativeSum => plain(ordered::cumulative_sum(level, inputs[0])),
        Op::ArgSort(extreme, _) => plain(ordered::arg_sort(level, *extreme, inputs[0], output)),
        Op::PutRows => plain(assemble::put_rows(level, inputs, output)),
        Op::MatMul(epilogue) => {
            Launch::Product(Box::new(gemm::prepare(level, *epilogue, inputs, output)), operands[1].clone())
        }
        Op::IndexSelect(axis) => plain(index::select(level, *axis, inputs, output)),
        Op::IndexAdd(axis) => plain(index::add(level, *axis, inputs, output)),
        Op::Gather(axis) => plain(index::gather(level, *axis, inputs, output)),
        Op::ScatterAdd(axis) => plain(index::scatter_add(level, *axis, inputs, output)),
        Op::Composite(composite) if !op.is_rowwise() => prepare_composite(level, composite, inputs, &outputs, value),
        op => return Err(error!(Compile, "{op:?} is not a kernel")),
    })
}

fn prepare_composite(
    level: Level,
    composite: &Composite,
    inputs: &[Operand],
    outputs: &[Operand],
    value: &dyn Fn(&Size) -> i64,
) -> Launch {
    let known = |window: &Window<Size>| window.map(|padding| value(padding) as usize);
    let options =
        |own: &crate::ir::Attention| attention::Options { scale: own.scale.to_f64() as f32, causal: own.causal };
    let output = outputs[0];
    use Composite::*;
    match composite {
        CrossEntropy => plain(cross_entropy::forward(level, inputs, output)),
        CrossEntropyGradient => plain(cross_entropy::backward(level, inputs, output)),
        Attention(own) => plain(attention::forward(level, options(own), inputs, outputs)),
        AttentionGradient(own) => plain(attention::backward(level, options(own), inputs, outputs)),
        Conv(own, epilogue) => Launch::Convolution(Box::new(conv::forward(
            level,
            &known(&own.window),
            own.groups,
            *epilogue,
            inputs,
            output,
        ))),
        ConvInputGradient(own, _) => {
            plain(conv::input_gradient(level, &known(&own.window), own.groups, inputs, output))
        }
        ConvWeightGradient(own, _) => {
            plain(conv::weight_gradient(level, &known(&own.window), own.groups, inputs, output))
        }
        MaxPool { window, .. } => plain(pooling::max(level, &known(window), inputs[0], outputs)),
        MaxPoolGradient(window, _) => plain(pooling::max_gradient(level, &known(window), inputs, output)),
        SumPool(window) => plain(pooling::sum(level, &known(window), inputs[0], output)),
        SumPoolGradient(window, _) => plain(pooling::sum_gradient(level, &known(window), inputs[0], output)),
        Softmax | LogSoftmax | Normalize(_) | NormalizeGradient => unreachable!("row-wise operations run in regions"),
    }
}
