//! Convolution and its two gradients, in `f32`: half precision is converted as it is staged. Shapes are always `[N, C, H, W]` and `[O, C / groups, KH, KW]`.
//! Vectors run over the batch when channels are few, and over the channels otherwise.

mod bands;
mod batch;
mod channels;
mod depthwise;
mod finish;
mod product;
pub(crate) mod sweep;
#[cfg(test)]
pub(crate) mod tests;
mod weight_gradient;
mod winograd;

pub(crate) use weight_gradient::weight_gradient;

use super::chain::{Chain, row_major};
use super::copy::staging::{BATCH_LAST, CHANNELS_LAST, Staged, Staging, suits};
use super::kernel::{Address, AxisOrder, Epilogue, Kernel, Operand};
use super::memory::Block;
use super::packing::{Chained, PackingKernel};
use super::simd::Level;
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Window;
use bands::Bands;
use channels::Panels;
use depthwise::Depthwise;
use finish::Finish;
use product::Loop;
use std::any::Any;
use std::hash::BuildHasher;
use std::sync::Arc;
use sweep::{Direction, Reach, Sweep, sweeps};
use winograd::Winograd;

/// The multiplications that are worth a thread.
const GRAIN: usize = 1 << 18;
/// Up to this many channels, rows of them are too short to beat a batch that fills its vectors.
const FEW_CHANNELS: usize = 32;

/// The order in which the output and the input's gradient are quickest to write.
pub(crate) fn preferred_order(level: Level, x_shape: &[usize], w_shape: &[usize], groups: usize) -> AxisOrder {
    let filters = Filters::new(Direction::Forward, w_shape, groups);
    let (batch, channels) = (fill(level, x_shape[0]), fill(level, filters.vector_len()));
    let few = w_shape[0] <= FEW_CHANNELS && x_shape[1] < FEW_CHANNELS && !filters.is_depthwise();
    AxisOrder::from(if (few && batch > 0.7) || batch > 1.5 * channels { BATCH_LAST } else { CHANNELS_LAST })
}

/// The inputs are the image, the weights, and what the epilogue needs.
pub(crate) fn forward(
    level: Level,
    window: &Window,
    groups: usize,
    epilogue: Epilogue,
    inputs: &[Operand],
    output: Operand,
) -> Convolution {
    Convolution::new(level, window, Direction::Forward, groups, epilogue, inputs, output)
}

/// The inputs are the output's gradient and the weights.
pub(crate) fn input_gradient(
    level: Level,
    window: &Window,
    groups: usize,
    inputs: &[Operand],
    output: Operand,
) -> Convolution {
    Convolution::new(level, window, Direction::Backward, groups, Epilogue::NONE, inputs, output)
}

/// The share of the lanes that `len` elements use.
fn fill(level: Level, len: usize) -> f32 {
    len as f32 / len.max(1).next_multiple_of(level.lanes()) as f32
}

/// The order to compute in: the one that fills more lanes, with a head start for the one that `image` already has.
fn working_order(level: Level, image: Operand, filters: Filters) -> [usize; 4] {
    let merit = |order, len| fill(level, len) * if suits(image, order) { 1.6 } else { 1.0 };
    let over_batch = merit(BATCH_LAST, image.shape[0]) > merit(CHANNELS_LAST, filters.vector_len());
    if over_batch { BATCH_LAST } else { CHANNELS_LAST }
}

/// The zeros that make `len` a whole number of vectors.
fn slack(level: Level, len: usize) -> usize {
    len.next_multiple_of(level.lanes()) - len
}

/// The sizes of the weights. Each group turns `sources` channels into `targets` channels.
#[derive(Clone, Copy, Hash)]
struct Filters {
    groups: usize,
    targets: usize,
    sources: usize,
    kernel: [usize; 2],
}

impl Filters {
    fn new(direction: Direction, shape: &[usize], groups: usize) -> Self {
        let (outputs, inputs, kernel) = (shape[0] / groups, shape[1], [shape[2], shape[3]]);
        match direction {
            Direction::Forward => Self { groups, targets: outputs, sources: inputs, kernel },
            Direction::Backward => Self { groups, targets: inputs, sources: outputs, kernel },
        }
    }

    fn taps(self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    fn is_depthwise(self) -> bool {
        self.targets == 1 && self.sources == 1 && self.groups > 1
    }

    /// The channels that a vector can run along.
    fn vector_len(self) -> usize {
        if self.is_depthwise() { self.groups } else { self.targets }
    }

    /// How many tasks should share the work for `pixels` pixels of the target.
    fn tasks(self, pixels: usize) -> usize {
        // A sum of few terms still has to be stored, and each term of a depthwise one has to be loaded.
        let terms = (self.sources * self.taps()).max(16) * if self.is_depthwise() { 4 } else { 1 };
        threads::tasks_for(pixels.saturating_mul(self.groups * self.targets).saturating_mul(terms), GRAIN)
    }
}

/// A forward pass or an input gradient: each pixel of the target gathers from a window of the source.
pub(crate) struct Convolution {
    gather: Gather,
    epilogue: Epilogue,
    method: Method,
}

/// What every method needs to know.
struct Gather {
    level: Level,
    batch: usize,
    filters: Filters,
    /// The weights' strides for a group, a target channel, a source channel, and a tap down and across.
    weight_strides: [isize; 5],
    /// What makes weights of half precision those, and the strides that the operand has itself.
    widening: Chain,
    given_strides: [isize; 4],
    sweeps: [Sweep; 2],
    source: Staging,
    target: Staging,
}

enum Method {
    OverBatch,
    OverChannels(Panels),
    Depthwise(Depthwise),
    Winograd(Winograd),
}

/// The memory of one run, in the layouts that the method sees.
#[derive(Clone, Copy)]
struct Arrays {
    source: Address,
    weights: Address,
    target: Address,
    bias: Option<Address>,
    finish: Finish,
}

/// Those, and the scratch that they may lie in.
struct Placed {
    arrays: Arrays,
    target: Staged,
    _memory: (Block, Staged, Option<Staged>),
}

impl Convolution {
    fn new(
        level: Level,
        window: &Window,
        direction: Direction,
        groups: usize,
        epilogue: Epilogue,
        inputs: &[Operand],
        target: Operand,
    ) -> Self {
        let (source, weights, batch) = (inputs[0], inputs[1], target.shape[0]);
        let filters = Filters::new(direction, weights.shape, groups);
        let (widening, strides) = match weights.dtype.is_half() {
            true => (Chain::dense(level, weights, DType::F32), row_major(weights.shape)),
            false => (Chain::default(), weights.strides.into()),
        };
        let [output, input, down, across] = std::array::from_fn(|axis| strides[axis]);
        let group = output * (weights.shape[0] / groups) as isize;
        let weight_strides = match direction {
            Direction::Forward => [group, output, input, down, across],
            Direction::Backward => [group, input, output, down, across],
        };
        let order = working_order(level, target, filters);
        let whole_vectors = [0, slack(level, source.shape[1]), 0, 0];
        let (method, after) = if order == BATCH_LAST {
            (Method::OverBatch, [slack(level, batch), 0, 0, 0])
        } else if let Some(winograd) = Winograd::new(level, window, direction, filters, source, target) {
            (Method::Winograd(winograd), whole_vectors)
        } else if let Some(depthwise) = Depthwise::new(level, window, direction, filters, source.shape[3]) {
            (Method::Depthwise(depthwise), [0; 4])
        } else {
            (
                Method::OverChannels(Panels::new(level, filters)),
                if filters.is_depthwise() { whole_vectors } else { [0; 4] },
            )
        };
        let sweeps = sweeps(window, direction, source, target);
        let (source, target) =
            (Staging::padded(level, source, order, [0; 4], after), Staging::new(level, target, order));
        let given_strides = std::array::from_fn(|axis| weights.strides[axis]);
        let gather = Gather { level, batch, filters, weight_strides, widening, given_strides, sweeps, source, target };
        Self { gather, epilogue, method }
    }

    /// Those of a method that needs no other form of the weights.
    fn panels(&self) -> Option<&Panels> {
        match &self.method {
            Method::OverChannels(panels) | Method::Depthwise(Depthwise { panels, .. }) => Some(panels),
            Method::OverBatch | Method::Winograd(_) => None,
        }
    }

    fn weights_len(&self) -> usize {
        let filters = self.gather.filters;
        filters.groups * filters.targets * filters.sources * filters.taps()
    }

    /// # Safety
    /// As for [`PackingKernel::run_with`].
    unsafe fn place(&self, inputs: &[Address], outputs: &[Address], packed: Option<&Block>) -> Result<Placed> {
        let (gather, epilogue) = (&self.gather, self.epilogue);
        // SAFETY: the caller's promise.
        unsafe {
            let fresh = if packed.is_none() { self.pack(inputs[1])? } else { Block::EMPTY };
            let (source, target) = (gather.source.read(inputs[0])?, gather.target.reserve(outputs[0])?);
            let addend = epilogue.addend.then(|| gather.target.read(inputs[2 + epilogue.vectors()])).transpose()?;
            let norm = &inputs[2 + usize::from(epilogue.bias)..];
            let arrays = Arrays {
                source: source.address,
                weights: packed.unwrap_or(&fresh).address(),
                target: target.address,
                bias: epilogue.bias.then(|| inputs[2]),
                finish: Finish::new(epilogue, norm, addend.as_ref().map(|addend| addend.address)),
            };
            Ok(Placed { arrays, target, _memory: (fresh, source, addend) })
        }
    }
}

impl PackingKernel for Convolution {
    fn layout(&self) -> Option<u64> {
        let layout = match &self.method {
            Method::Winograd(winograd) => (&winograd.panels, Some(winograd.direction)),
            _ => (self.panels()?, None),
        };
        Some(rustc_hash::FxBuildHasher.hash_one((
            self.gather.filters,
            self.gather.weight_strides,
            self.gather.given_strides,
            layout,
        )))
    }

    fn weight_bytes(&self) -> usize {
        self.weights_len() * size_of::<f32>()
    }

    fn replacing_bytes(&self) -> Option<usize> {
        self.panels().filter(|_| self.gather.widening.is_empty()).map(|panels| panels.packed_len() * size_of::<f32>())
    }

    unsafe fn unpack(&self, packed: &Block, weights: Address) {
        let panels = self.panels().expect("no other packing replaces its weights");
        // SAFETY: the caller's promise.
        unsafe { panels.unpack(&self.gather, packed, weights) }
    }

    unsafe fn pack(&self, weights: Address) -> Result<Block> {
        match &self.method {
            // SAFETY: the caller's promise.
            Method::Winograd(winograd) => unsafe { winograd.pack(&self.gather, weights) },
            // SAFETY: the caller's promise.
            _ => self.panels().map_or(Ok(Block::EMPTY), |panels| unsafe { panels.pack(&self.gather, weights) }),
        }
    }

    unsafe fn run_with(&self, inputs: &[Address], outputs: &[Address], packed: Option<&Block>) -> Result<()> {
        let gather = &self.gather;
        if gather.pixels() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise covers the operands, and staging gives them the layouts that the method needs.
        unsafe {
            let Placed { arrays, target, _memory } = self.place(inputs, outputs, packed)?;
            match &self.method {
                Method::OverBatch => {
                    let (weights, _memory) = gather.widening.apply(inputs[1])?;
                    batch::run(gather, Arrays { weights, ..arrays });
                }
                Method::OverChannels(panels) => panels.run(gather, arrays, None),
                Method::Depthwise(depthwise) => depthwise.run(gather, arrays),
                Method::Winograd(winograd) => winograd.run(gather, arrays, inputs[1])?,
            }
            gather.target.write_back(target, outputs[0]);
        }
        Ok(())
    }

    fn chained(&self, chain: Vec<Arc<dyn PackingKernel>>) -> Option<Box<dyn Chained>> {
        let convolutions = chain.into_iter().map(|kernel| (kernel as Arc<dyn Any + Send + Sync>).downcast().ok());
        Some(Box::new(Bands::new(convolutions.collect::<Option<_>>()?)?))
    }
}

impl Kernel for Convolution {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(inputs, outputs, None) }
    }
}

impl Gather {
    /// The pixels of the target over the whole batch, or none if it is empty.
    fn pixels(&self) -> usize {
        self.batch * self.sweeps[0].reaches.len() * self.sweeps[1].reaches.len()
    }

    /// The loop over the taps of `reach` along `axis`, with the source on the left and the weights on the right.
    #[inline]
    fn tap_loop(&self, axis: usize, reach: Reach, tap_stride: isize) -> Loop {
        let sweep = &self.sweeps[axis];
        let left = sweep.source_step * self.source.strides[2 + axis];
        Loop { count: reach.taps, left, right: sweep.tap_step as isize * tap_stride }
    }
}

/// The offset of `position` under `strides`.
#[inline]
pub(crate) fn offset<const RANK: usize>(position: [usize; RANK], strides: [isize; RANK]) -> isize {
    position.into_iter().zip(strides).map(|(index, stride)| index as isize * stride).sum()
}

/// The element `offset` elements from `start`.
#[inline]
fn at(start: Address, offset: isize) -> *mut f32 {
    start.cast::<f32>().wrapping_offset(offset)
}
