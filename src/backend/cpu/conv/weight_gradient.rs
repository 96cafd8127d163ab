//! The gradient of the weights: a sum over every pixel of the batch, taken in chunks that stay in cache.
//! The rows of a product are taps and channels of the padded input. Tasks split the weights, never a sum.

use super::product::{LANEWISE, Loop, Product, Row, SCALAR, SHARED, Start, block_width, even_part, max_vectors};
use super::sweep::Direction;
use super::{Filters, at, offset, slack, working_order};
use crate::backend::cpu::chain::Chain;
use crate::backend::cpu::copy::staging::{BATCH_LAST, Staging};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::simd::{Level, Vector, vectorize};
use crate::backend::cpu::{copy, threads};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Window;
use std::ops::Range;

/// The most steps in a chunk when vectors run over the batch, and when they run over channels.
const BATCH_CHUNK: usize = 64;
const CHANNELS_CHUNK: usize = 128;
/// The most rows that pass over a chunk, so that their sums stay in the second cache.
const MAX_ROWS: usize = 576;

pub(crate) struct WeightGradient {
    level: Level,
    filters: Filters,
    over_batch: bool,
    tasks: usize,
    gradient: Staging,
    image: Staging,
    /// How far the image moves with a tap down and a tap across.
    tap_steps: [isize; 2],
    /// The whole sum, with the image on the left and the gradient on the right.
    loops: [Loop; 3],
    /// What rounds the sums, if the output has half precision.
    rounding: Chain,
}

/// The inputs are the output's gradient and the image. The output is row-major and contiguous.
pub(crate) fn weight_gradient(
    level: Level,
    window: &Window,
    groups: usize,
    inputs: &[Operand],
    output: Operand,
) -> WeightGradient {
    let filters = Filters::new(Direction::Forward, output.shape, groups);
    let [batch, _, height, width] = std::array::from_fn(|axis| inputs[0].shape[axis]);
    let order = working_order(level, inputs[0], filters);
    let over_batch = order == BATCH_LAST;
    let (spare_images, spare_lanes) =
        if over_batch { (slack(level, batch), 0) } else { (0, slack(level, filters.vector_len())) };
    // Pixels are read many times, one after another: that repays a copy that spreads them over the cache.
    let spread = |operand: Operand, spare: usize| match operand.shape[1] {
        channels @ 32.. if !over_batch && !filters.is_depthwise() => odd_lines(channels + spare) - channels,
        _ => spare,
    };
    let gradient =
        Staging::padded(level, inputs[0], order, [0; 4], [spare_images, spread(inputs[0], spare_lanes), 0, 0]);
    let before = [0, 0, window.before[0], window.before[1]];
    let spare_channels = spread(inputs[1], if filters.is_depthwise() { spare_lanes } else { 0 });
    let after = [spare_images, spare_channels, window.after[0], window.after[1]];
    let image = Staging::padded(level, inputs[1], order, before, after);
    let step = |axis: usize, positions: usize| image.strides[axis].wrapping_mul(positions as isize);
    let along =
        |axis: usize, count, positions| Loop { count, left: step(axis, positions), right: gradient.strides[axis] };
    let (down, across, lanes) = (along(2, height, window.stride[0]), along(3, width, window.stride[1]), level.lanes());
    let loops = match over_batch {
        true => [down, across, Loop { count: batch.div_ceil(lanes), left: lanes as isize, right: lanes as isize }],
        false => [along(0, batch, 1), down, across],
    };
    let (tap_steps, tasks) =
        ([step(2, window.dilation[0]), step(3, window.dilation[1])], filters.tasks(batch * height * width));
    let rounding = Chain::dense(level, Operand { dtype: DType::F32, ..output }, output.dtype);
    WeightGradient { level, filters, over_batch, tasks, gradient, image, tap_steps, loops, rounding }
}

/// The weights that one series of products computes: some rows of some output channels.
struct Part {
    group: usize,
    /// Counted over all groups.
    channels: Range<usize>,
    rows: Range<usize>,
}

impl Kernel for WeightGradient {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let filters = self.filters;
        let (channels, rows) = (filters.groups * filters.targets, filters.sources * filters.taps());
        // SAFETY: the caller's promise covers the operands, and staging gives them the layouts that the loops assume.
        unsafe {
            let wide = if self.rounding.is_empty() { None } else { Some(Block::new(4 * channels * rows)?) };
            let sums = wide.as_ref().map_or(outputs[0], Block::address);
            if channels * rows == 0 || self.loops.iter().any(|pixels| pixels.count == 0) {
                sums.cast::<f32>().write_bytes(0, channels * rows);
            } else {
                let (gradient, image) = (self.gradient.read(inputs[0])?, self.image.read(inputs[1])?);
                let run = if self.over_batch { Self::run_over_batch } else { Self::run_over_channels };
                run(self, image.address, gradient.address, sums)?;
            }
            self.rounding.run(&[sums], outputs)
        }
    }
}

impl WeightGradient {
    /// Each weight has a vector of sums, whose lanes are added at the end.
    ///
    /// # Safety
    /// The addresses are those of the staged inputs and of the output.
    unsafe fn run_over_batch(&self, image: Address, gradient: Address, output: Address) -> Result<()> {
        let (Filters { targets, sources, kernel, .. }, lanes) = (self.filters, self.level.lanes());
        let block = even_part(targets, max_vectors(self.level));
        let lefts: Vec<_> =
            positions([sources, kernel[0], kernel[1]], [self.image.strides[1], self.tap_steps[0], self.tap_steps[1]])
                .collect();
        let per_task = lefts.len().min(MAX_ROWS) * block * lanes;
        let scratch = Block::new(self.tasks * per_task * 4)?;
        self.for_each_part(targets, block, &|task, part| {
            let sums = at(scratch.address(), (task * per_task) as isize);
            let rows = rows(&lefts[part.rows.clone()], block * lanes);
            let left = at(image, (part.group * sources) as isize * self.image.strides[1]);
            let right = at(gradient, part.channels.start as isize * self.gradient.strides[1]);
            let mut product = Product::new(left, right, self.loops, part.channels.len() * lanes, sums);
            product.vector_stride = self.gradient.strides[1];
            // SAFETY: the loops stay within the padded inputs; the task has its own sums and the part its own weights.
            unsafe {
                self.run_chunks::<SHARED>(product, &rows, BATCH_CHUNK);
                vectorize!(self.level, |simd| {
                    for (index, channel) in part.channels.clone().enumerate() {
                        let weights = output.cast::<f32>().add(channel * lefts.len() + part.rows.start);
                        for row in 0..rows.len() {
                            *weights.add(row) = Vector::load(simd, sums.add((row * block + index) * lanes)).sum();
                        }
                    }
                })
            }
        });
        Ok(())
    }

    /// The sums are laid out as `[tap down][tap across][source channel][channel]`, and transposed at the end.
    ///
    /// # Safety
    /// As for [`Self::run_over_batch`].
    unsafe fn run_over_channels(&self, image: Address, gradient: Address, output: Address) -> Result<()> {
        let filters @ Filters { groups, targets, sources, kernel } = self.filters;
        let lefts: Vec<_> =
            positions([kernel[0], kernel[1], sources], [self.tap_steps[0], self.tap_steps[1], 1]).collect();
        let channels = groups * targets;
        let pitch = odd_lines(channels);
        let (rows, scratch) = (rows(&lefts, pitch), Block::new(lefts.len().saturating_mul(pitch * 4))?);
        self.for_each_part(filters.vector_len(), block_width(self.level, filters.vector_len()), &|_, part| {
            let (first, rows) = (part.channels.start as isize, &rows[part.rows]);
            let left = at(image, if filters.is_depthwise() { first } else { (part.group * sources) as isize });
            let product =
                Product::new(left, at(gradient, first), self.loops, part.channels.len(), at(scratch.address(), first));
            // SAFETY: the loops stay within the padded inputs, and the part has its own sums.
            unsafe {
                match filters.is_depthwise() {
                    true => self.run_chunks::<LANEWISE>(product, rows, CHANNELS_CHUNK),
                    false => self.run_chunks::<SCALAR>(product, rows, CHANNELS_CHUNK),
                }
            }
        });
        let shape = [channels, sources, filters.taps()];
        let (from, to) = ([1, pitch, sources * pitch], [lefts.len(), filters.taps(), 1]);
        let [from, to] = [from, to].map(|strides| strides.map(|stride| stride as isize));
        // SAFETY: the parts have filled the sums.
        unsafe { copy::floats(self.level, &shape, (scratch.address(), &from), (output, &to)) };
        Ok(())
    }

    /// Cuts each run of `len` channels into blocks, and gives each task an equal share of all their rows.
    fn for_each_part(&self, len: usize, block: usize, run: &(dyn Fn(usize, Part) + Sync)) {
        let (filters, blocks) = (self.filters, len.div_ceil(block));
        let rows = filters.sources * filters.taps();
        let all_rows = filters.groups * filters.targets / len * blocks * rows;
        threads::run(self.tasks, &|task| {
            let mut share = threads::share(all_rows, task, self.tasks);
            while !share.is_empty() {
                let (column, row) = (share.start / rows, share.start % rows);
                let (group, first) = (column / blocks, column % blocks * block);
                let count = even_part(share.len().min(rows - row), MAX_ROWS);
                let channels = group * len + first..group * len + len.min(first + block);
                run(task, Part { group, channels, rows: row..row + count });
                share.start += count;
            }
        });
    }

    /// Runs `product` in chunks of about `steps` steps, each of which adds to those before it.
    ///
    /// # Safety
    /// As for [`Product::run`].
    unsafe fn run_chunks<const MODE: u8>(&self, mut product: Product, rows: &[Row], mut steps: usize) {
        let (loops, left, right) = (Loop::merged(product.loops), product.left, product.right);
        let mut sizes = [1; 3];
        for axis in (0..3).rev() {
            sizes[axis] = even_part(loops[axis].count, steps);
            steps /= sizes[axis];
        }
        let starts = |axis: usize| (0..loops[axis].count).step_by(sizes[axis]);
        for start in starts(0).flat_map(|i| starts(1).flat_map(move |j| starts(2).map(move |k| [i, j, k]))) {
            product.left = left.wrapping_offset(offset(start, loops.map(|pixels| pixels.left)));
            product.right = right.wrapping_offset(offset(start, loops.map(|pixels| pixels.right)));
            product.loops =
                [0, 1, 2].map(|axis| Loop { count: sizes[axis].min(loops[axis].count - start[axis]), ..loops[axis] });
            // SAFETY: the chunk is a part of the caller's loops.
            unsafe { product.run::<MODE>(self.level, rows) };
            product.start = Start::Output;
        }
    }
}

/// `len` rounded up to an odd number of cache lines. Rows of that length use every set of the cache.
fn odd_lines(len: usize) -> usize {
    (len.div_ceil(16) | 1) * 16
}

/// The offset of each position of `shape`, in row-major order.
fn positions(shape: [usize; 3], strides: [isize; 3]) -> impl Iterator<Item = isize> {
    (0..shape[0])
        .flat_map(move |i| (0..shape[1]).flat_map(move |j| (0..shape[2]).map(move |k| offset([i, j, k], strides))))
}

/// Rows that start at `lefts` and whose sums lie `pitch` apart.
fn rows(lefts: &[isize], pitch: usize) -> Vec<Row> {
    lefts.iter().enumerate().map(|(row, &left)| Row { left, output: (row * pitch) as isize }).collect()
}
