//! Gathers with vectors over the target's channels, from weights packed into panels. The rows of a product are pixels
//! that reach the same taps, wherever they lie: borders and strided gradients need no padding and waste no work.

use super::product::{LANEWISE, Loop, Product, Row, SCALAR, Start, block_width, even_part};
use super::sweep::{Reach, Sweep};
use super::{Arrays, Filters, Gather, at, offset};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::simd::Level;
use crate::backend::cpu::{copy, threads};
use crate::error::Result;
use std::ops::Range;

/// The most terms of a sum in one panel, which has to stay in the second cache.
const PANEL_TERMS: usize = 576;
/// The most pixels that pass over a panel before the next one takes its place.
const BAND: usize = 400;

/// The layout of packed weights: `[column][layer][tap down][tap across][depth][width]`. A column is `width` target
/// channels of one group, or that many depthwise groups, and a layer is `depth` source channels.
#[derive(Hash)]
pub(super) struct Panels {
    pub width: usize,
    depth: usize,
    columns_per_group: usize,
    pub columns: usize,
    layers: usize,
    /// The elements in a panel.
    len: usize,
}

/// Pixels that reach the same taps.
struct Class {
    reaches: [Reach; 2],
    rows: Vec<Row>,
}

impl Panels {
    pub fn new(level: Level, filters: Filters) -> Self {
        Self::of_width(filters, block_width(level, filters.vector_len()))
    }

    pub fn of_width(filters: Filters, width: usize) -> Self {
        let depth = even_part(filters.sources, PANEL_TERMS / filters.taps().max(1));
        let columns_per_group = filters.vector_len().div_ceil(width);
        let columns = columns_per_group * if filters.is_depthwise() { 1 } else { filters.groups };
        let layers = filters.sources.div_ceil(depth).max(1);
        Self { width, depth, columns_per_group, columns, layers, len: filters.taps() * depth * width }
    }

    /// The group of `column`, the first of its channels within that group, and how many it has.
    pub fn column(&self, filters: Filters, column: usize) -> (usize, usize, usize) {
        let first = column % self.columns_per_group * self.width;
        let width = self.width.min(filters.vector_len() - first);
        if filters.is_depthwise() { (first, 0, width) } else { (column / self.columns_per_group, first, width) }
    }

    /// Where the first tap of `source` lies for `column`.
    pub fn start_of(&self, column: usize, source: usize) -> usize {
        (column * self.layers + source / self.depth) * self.len + source % self.depth * self.width
    }

    pub fn tap_strides(&self, filters: Filters) -> [isize; 2] {
        [filters.kernel[1], 1].map(|taps| (taps * self.depth * self.width) as isize)
    }

    /// The elements of packed weights.
    pub fn packed_len(&self) -> usize {
        self.len.saturating_mul(self.columns * self.layers)
    }

    /// # Safety
    /// `weights` is valid for `gather`.
    pub unsafe fn pack(&self, gather: &Gather, weights: Address) -> Result<Block> {
        // SAFETY: the caller's promise.
        let (weights, _memory) = unsafe { gather.widening.apply(weights) }?;
        let packed = Block::new(self.packed_len().saturating_mul(4))?;
        // SAFETY: the shape lies within the weights and within its panel, which no other task touches.
        self.for_each_panel(gather, weights, &packed, |shape, plain, panel| unsafe {
            if shape[0] < self.width {
                panel.0.cast::<f32>().write_bytes(0, self.len);
            }
            copy::floats(gather.level, shape, plain, panel)
        });
        Ok(packed)
    }

    /// # Safety
    /// `weights` is writable for `gather`, and [`Self::pack`] has made `packed`.
    pub unsafe fn unpack(&self, gather: &Gather, packed: &Block, weights: Address) {
        // SAFETY: as in `pack`.
        self.for_each_panel(gather, weights, packed, |shape, plain, panel| unsafe {
            copy::floats(gather.level, shape, panel, plain)
        });
    }

    /// Gives `visit` the shape of each panel's weights, and where and with which strides they lie plain and packed.
    fn for_each_panel(
        &self,
        gather: &Gather,
        weights: Address,
        packed: &Block,
        visit: impl Fn(&[usize], (Address, &[isize]), (Address, &[isize])) + Sync,
    ) {
        let (filters, panels) = (gather.filters, self.columns * self.layers);
        let ([group_stride, strides @ ..], [down, across]) = (gather.weight_strides, self.tap_strides(filters));
        let plain_strides =
            [if filters.is_depthwise() { group_stride } else { strides[0] }, strides[1], strides[2], strides[3]];
        let tasks = threads::tasks_for(panels * self.len, 1 << 14).min(panels);
        threads::run(tasks, &|task| {
            for panel in threads::share(panels, task, tasks) {
                let ((group, first, width), source) =
                    (self.column(filters, panel / self.layers), panel % self.layers * self.depth);
                let shape = [width, self.depth.min(filters.sources - source), filters.kernel[0], filters.kernel[1]];
                let plain = weights.offset(4 * offset([group, first, source, 0, 0], gather.weight_strides));
                let panel = packed.address().offset((4 * panel * self.len) as isize);
                visit(&shape, (plain, &plain_strides), (panel, &[1, self.width as isize, down, across]));
            }
        });
    }

    /// # Safety
    /// `arrays` are valid for `gather`, whose images have their channels innermost, and hold packed weights.
    /// A depthwise source has whole vectors of channels. If only some pixels are `chosen`, they are distinct.
    pub unsafe fn run(&self, gather: &Gather, arrays: Arrays, chosen: Option<&[usize]>) {
        let pixels = chosen.map_or_else(|| gather.pixels(), <[_]>::len);
        let tasks = gather.filters.tasks(pixels);
        let Filters { groups, targets, sources, .. } = gather.filters;
        let is_few = Schedule::prefers_columns(pixels, (groups * targets).max(sources * gather.filters.taps()));
        let schedule = Schedule::new(pixels, [if is_few { BAND } else { 0 }, BAND], self.columns, tasks);
        threads::run(tasks, &|task| {
            let ((bands, columns), mut classes) = (schedule.of_task(task), Classes::new(gather));
            for band in bands {
                match chosen {
                    Some(chosen) => classes.fill(gather, chosen[band].iter().map(|&at| at..at + 1)),
                    None => classes.fill(gather, [band]),
                }
                // SAFETY: the caller's promise, and tasks take different pixels or different channels.
                unsafe { self.run_columns(gather, arrays, columns.clone(), &classes) }
            }
        });
    }

    /// Computes some lines of the target, counted over all images, on this thread.
    ///
    /// # Safety
    /// As for [`Self::run`], for those lines and the ones that they reach.
    pub unsafe fn run_lines(&self, gather: &Gather, arrays: Arrays, lines: Range<usize>, classes: &mut Classes) {
        let width = gather.sweeps[1].reaches.len();
        classes.fill(gather, std::iter::once(lines.start * width..lines.end * width));
        // SAFETY: the caller's promise.
        unsafe { self.run_columns(gather, arrays, 0..self.columns, classes) }
    }

    unsafe fn run_columns(&self, gather: &Gather, arrays: Arrays, columns: Range<usize>, classes: &Classes) {
        let panels = columns.start * self.layers..columns.end * self.layers;
        for panel in panels.clone() {
            // SAFETY: the caller's promise.
            unsafe { self.run_panel(gather, arrays, panel, panel + 1 < panels.end, &classes.list) }
        }
    }

    /// # Safety
    /// As for [`Self::run`]. The layers of a column run in order.
    unsafe fn run_panel(&self, gather: &Gather, arrays: Arrays, panel: usize, another: bool, classes: &[Class]) {
        let (filters, layer, tap_strides) = (gather.filters, panel % self.layers, self.tap_strides(gather.filters));
        let (group, first, width) = self.column(filters, panel / self.layers);
        let (source, channel) =
            (group * filters.sources + layer * self.depth, (group * filters.targets + first) as isize);
        let weights = at(arrays.weights, (panel * self.len) as isize).cast_const();
        let mut product = Product::new(
            at(arrays.source, source as isize),
            weights,
            [Loop::ONCE; 3],
            width,
            at(arrays.target, channel),
        );
        let bias = arrays.bias.map_or(Start::Zero, |bias| Start::Bias(at(bias, channel)));
        product.start = if layer == 0 { bias } else { Start::Output };
        if layer + 1 == self.layers {
            product.finish = arrays.finish.skip(channel as usize, channel);
        }
        if another {
            product.fetch_next(self.len, classes.iter().map(|class| class.rows.len()).sum::<usize>().max(1));
        }
        let channels =
            Loop { count: self.depth.min(filters.sources - layer * self.depth), left: 1, right: self.width as isize };
        for Class { reaches, rows } in classes.iter().filter(|class| !class.rows.is_empty()) {
            let [down, across] = [0, 1].map(|axis| gather.tap_loop(axis, reaches[axis], tap_strides[axis]));
            product.loops = Loop::merged([down, across, channels]);
            product.right = weights.wrapping_offset(offset(reaches.map(|reach| reach.tap), tap_strides));
            // SAFETY: the reaches keep the loops within the source and the panel.
            unsafe {
                match filters.is_depthwise() {
                    true => product.run::<LANEWISE>(gather.level, rows),
                    false => product.run::<SCALAR>(gather.level, rows),
                }
            }
        }
    }
}

/// How tasks share out a target that is cut into columns of channels, and into bands of pixels or of tiles.
pub(super) struct Schedule {
    len: usize,
    bands: usize,
    columns: usize,
    tasks: usize,
}

impl Schedule {
    /// Whether so many pixels are few beside the weights of a layer that is this wide.
    pub fn prefers_columns(pixels: usize, channels: usize) -> bool {
        pixels <= BAND && 4 * pixels < channels
    }

    /// A target of at most `few` is shared out by columns, so that each thread reads only its own weights.
    pub fn new(len: usize, [few, band]: [usize; 2], columns: usize, tasks: usize) -> Self {
        let by_columns = len <= few && (columns.is_multiple_of(tasks) || columns > 4 * tasks || len < 6 * tasks);
        Self { len, bands: if by_columns { 1 } else { len.div_ceil(band).next_multiple_of(tasks) }, columns, tasks }
    }

    /// The bands and the columns of `task`.
    pub fn of_task(&self, task: usize) -> (impl Iterator<Item = Range<usize>>, Range<usize>) {
        let (bands, columns) = match self.bands {
            1 => (0..1, threads::share(self.columns, task, self.tasks)),
            _ => (threads::share(self.bands, task, self.tasks), 0..self.columns),
        };
        let idle = columns.is_empty();
        (
            bands.map(|band| threads::share(self.len, band, self.bands)).filter(move |band| !idle && !band.is_empty()),
            columns,
        )
    }
}

/// The different sets of taps along one axis, the largest first, and which of them each position reaches.
struct Kinds {
    reaches: Vec<Reach>,
    of_position: Vec<usize>,
}

impl Kinds {
    fn new(sweep: &Sweep) -> Self {
        let key = |reach: &Reach| (std::cmp::Reverse(reach.taps), reach.tap);
        let mut reaches = sweep.reaches.clone();
        reaches.dedup_by_key(|reach| key(reach));
        reaches.sort_unstable_by_key(key);
        reaches.dedup_by_key(|reach| key(reach));
        let kind = |reach| reaches.partition_point(|kind| key(kind) < key(reach));
        Self { of_position: sweep.reaches.iter().map(kind).collect(), reaches }
    }
}

/// Some pixels, by the taps that they reach.
pub(super) struct Classes {
    kinds: [Kinds; 2],
    list: Vec<Class>,
}

impl Classes {
    pub fn new(gather: &Gather) -> Self {
        let kinds = gather.sweeps.each_ref().map(Kinds::new);
        let class = |down, across| Class { reaches: [down, across], rows: Vec::new() };
        let line = |&down: &Reach| kinds[1].reaches.iter().map(move |&across| class(down, across));
        Self { list: kinds[0].reaches.iter().flat_map(line).collect(), kinds }
    }

    fn fill(&mut self, gather: &Gather, pixels: impl IntoIterator<Item = Range<usize>>) {
        self.list.iter_mut().for_each(|class| class.rows.clear());
        pixels.into_iter().for_each(|pixels| classify(gather, &self.kinds, pixels, &mut self.list));
    }
}

/// Adds the rows of `pixels` to their classes.
fn classify(gather: &Gather, [down, across]: &[Kinds; 2], pixels: Range<usize>, classes: &mut [Class]) {
    let (height, width) = (down.of_position.len(), across.of_position.len());
    for line in pixels.start / width..pixels.end.div_ceil(width) {
        let (image, y) = (line / height, line % height);
        let classes = &mut classes[down.of_position[y] * across.reaches.len()..];
        let ([source, target], reaches) = ([gather.source.strides, gather.target.strides], &gather.sweeps[1].reaches);
        let starts =
            [offset([image, 0, gather.sweeps[0].reaches[y].source, 0], source), offset([image, 0, y, 0], target)];
        let mut first = pixels.start.saturating_sub(line * width);
        for run in across.of_position[first..width.min(pixels.end - line * width)].chunk_by(usize::eq) {
            let row = |(reach, x): (&Reach, usize)| Row {
                left: starts[0] + reach.source as isize * source[3],
                output: starts[1] + x as isize * target[3],
            };
            let positions = first..first + run.len();
            classes[run[0]].rows.extend(reaches[positions.clone()].iter().zip(positions).map(row));
            first += run.len();
        }
    }
}
