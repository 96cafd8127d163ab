//! Dense 3 x 3 windows at stride 1 by Winograd's method: 4 x 4 pixels come from 36 products instead of 144.
//! Patches and weights are evaluated as polynomials at 0, `±NEAR`, `±FAR` and infinity, multiplied, and interpolated.
//! Each pixel of a tile therefore gets the rounding error of the largest product. Tiles in which that would show, beside
//! an outlier, a NaN or a stretch of zeros, are computed again directly.

use super::channels::{Panels, Schedule};
use super::product::{Loop, Product, Row, SCALAR};
use super::sweep::Direction;
use super::{Arrays, Filters, Gather, at, offset};
use crate::backend::cpu::kernel::{Address, Operand};
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::simd::{Level, Vector, vectorize};
use crate::backend::cpu::threads;
use crate::error::Result;
use crate::ir::Window;
use parking_lot::Mutex;
use pulp::Simd;

/// The side of a tile of the target, and of the patch of the source that it needs.
const TILE: usize = 4;
const PATCH: usize = TILE + 2;
const POINTS: usize = PATCH * PATCH;
/// These points lose several times less to rounding than the usual 1 and 2.
const NEAR: f32 = 0.75;
const FAR: f32 = 1.5;
/// With fewer channels the transforms cost what the products save; with fewer tiles, reading the larger weights does.
const MIN_CHANNELS: usize = 32;
const MIN_TILES: usize = 12;
/// The most tiles that are transformed together, and have to stay in the second cache.
const BAND: usize = 30;

/// How many times the square of a pixel's largest channel the sum of a tile's squared products may be. The error is then
/// within about 1e-4 of that channel, and ordinary tiles stay far below.
const MAX_ENERGY_RATIO: f32 = (1 << 20) as f32;

/// The packed weights are `[column][point][source channel][width]`, with the columns of `panels`.
pub(super) struct Winograd {
    pub panels: Panels,
    pub direction: Direction,
    source_size: [usize; 2],
    target_size: [usize; 2],
    /// The tiles down and across an image.
    grid: [usize; 2],
    /// Where the first patch starts in the source.
    origin: [isize; 2],
}

impl Winograd {
    /// The method, if it applies and saves at least half of the products.
    pub fn new(
        level: Level,
        window: &Window,
        direction: Direction,
        filters: Filters,
        source: Operand,
        target: Operand,
    ) -> Option<Self> {
        let dense = (window.kernel, window.stride, window.dilation, filters.groups) == ([3; 2], [1; 2], [1; 2], 1);
        let [source_size, target_size] = [source, target].map(|image| [image.shape[2], image.shape[3]]);
        let grid = target_size.map(|len| len.div_ceil(TILE));
        let gains = filters.sources.min(filters.targets) >= MIN_CHANNELS
            && target.shape[0] * grid[0] * grid[1] >= MIN_TILES
            && 2 * (grid[0] * grid[1]) <= target_size[0] * target_size[1] / (POINTS / 9);
        let origin = window.before.map(|before| match direction {
            Direction::Forward => -(before as isize),
            Direction::Backward => before as isize - 2,
        });
        (dense && gains).then(|| Self {
            panels: Panels::new(level, filters),
            direction,
            source_size,
            target_size,
            grid,
            origin,
        })
    }

    /// A spare row keeps the points of the packed weights out of each other's cache sets.
    fn point_stride(&self, gather: &Gather) -> usize {
        (gather.filters.sources | 1) * self.panels.width
    }

    /// # Safety
    /// `weights` is valid for `gather`.
    pub unsafe fn pack(&self, gather: &Gather, weights: Address) -> Result<Block> {
        let (panels, sources) = (&self.panels, gather.filters.sources);
        let (point_stride, lines) = (self.point_stride(gather), panels.columns * sources);
        // SAFETY: the caller's promise.
        let plain = unsafe { panels.pack(gather, weights)? };
        let packed = Block::new((panels.columns * point_stride).saturating_mul(POINTS * 4))?;
        let tap_stride = panels.tap_strides(gather.filters)[1];
        // A gradient meets the taps in reverse.
        let (first_tap, tap_step) =
            if self.direction == Direction::Forward { (0, tap_stride) } else { (8 * tap_stride, -tap_stride) };
        let tasks = threads::tasks_for(lines, 128);
        threads::run(tasks, &|task| {
            for line in threads::share(lines, task, tasks) {
                let (column, source) = (line / sources, line % sources);
                let from = at(plain.address(), panels.start_of(column, source) as isize + first_tap);
                let to = at(packed.address(), (column * POINTS * point_stride + source * panels.width) as isize);
                // SAFETY: each tap and each point has `width` elements for this column and source channel.
                vectorize!(gather.level, |simd| unsafe {
                    transform_weights(simd, (from, tap_step), (to, point_stride), panels.width)
                })
            }
        });
        Ok(packed)
    }

    /// # Safety
    /// `arrays` are valid for `gather`, whose images have their channels innermost, and hold packed weights.
    /// The source has whole vectors of channels. `weights` are the plain ones.
    pub unsafe fn run(&self, gather: &Gather, arrays: Arrays, weights: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut tiles = unsafe { self.run_tiles(gather, arrays)? };
        if tiles.is_empty() {
            return Ok(());
        }
        tiles.sort_unstable();
        tiles.dedup();
        let ([height, width], mut pixels) = (self.target_size, Vec::new());
        for (image, [top, left]) in tiles.into_iter().map(|tile| self.corner(tile)) {
            for line in (top..height.min(top + TILE)).map(|y| (image * height + y) * width) {
                pixels.extend(line + left..line + width.min(left + TILE));
            }
        }
        // SAFETY: the caller's promise, and tiles do not overlap.
        unsafe {
            let packed = self.panels.pack(gather, weights)?;
            self.panels.run(gather, Arrays { weights: packed.address(), ..arrays }, Some(&pixels));
        }
        Ok(())
    }

    /// Gives the tiles that are not accurate, in any order and perhaps more than once.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_tiles(&self, gather: &Gather, arrays: Arrays) -> Result<Vec<usize>> {
        let inaccurate = Mutex::new(Vec::new());
        let (level, sources, width) = (gather.level, gather.filters.sources, self.panels.width);
        let (tiles, tasks) = (gather.batch * self.grid[0] * self.grid[1], gather.filters.tasks(gather.pixels()));
        let (schedule, point_stride) =
            (Schedule::new(tiles, [BAND; 2], self.panels.columns, tasks), self.point_stride(gather));
        // Both are `[tile][point][channel]`, in an odd number of vectors so that they spread over the cache's sets.
        let depth = (sources.div_ceil(level.lanes()) | 1) * level.lanes();
        let (patch_len, sums_len) = (POINTS * depth, POINTS * width + level.lanes());
        let per_task = BAND * (patch_len + sums_len);
        let scratch = Block::new(per_task.saturating_mul(4 * tasks))?;
        let rows: [Row; BAND] =
            std::array::from_fn(|tile| Row { left: (tile * patch_len) as isize, output: (tile * sums_len) as isize });
        threads::run(tasks, &|task| {
            let patches = at(scratch.address(), (task * per_task) as isize);
            let (sums, (bands, columns)) = (patches.wrapping_add(BAND * patch_len), schedule.of_task(task));
            // SAFETY: the caller's promise; each task has its own scratch, and its own tiles or its own columns.
            bands.for_each(|band| unsafe {
                for (tile, row) in band.clone().zip(rows) {
                    vectorize!(level, |simd| self.transform_patch(
                        simd,
                        gather,
                        arrays,
                        tile,
                        patches.offset(row.left),
                        depth
                    ))
                }
                for column in columns.clone() {
                    let (_, first, len) = self.panels.column(gather.filters, column);
                    let loops = [Loop::ONCE, Loop::ONCE, Loop { count: sources, left: 1, right: width as isize }];
                    for point in 0..POINTS {
                        let weights =
                            at(arrays.weights, ((column * POINTS + point) * point_stride) as isize).cast_const();
                        let (left, output) = (patches.add(point * depth), sums.add(point * width));
                        let mut product =
                            Product::new(left, weights, loops, len.next_multiple_of(level.lanes()), output);
                        product.fetch_next(point_stride, band.len());
                        product.run::<SCALAR>(level, &rows[..band.len()]);
                    }
                    for (tile, row) in band.clone().zip(rows) {
                        let is_accurate = vectorize!(level, |simd| self.finish_tile(
                            simd,
                            gather,
                            arrays,
                            tile,
                            sums.offset(row.output),
                            [first, len]
                        ));
                        if !is_accurate {
                            inaccurate.lock().push(tile);
                        }
                    }
                }
            });
        });
        Ok(inaccurate.into_inner())
    }

    /// The image of `tile` and its first pixel there.
    fn corner(&self, tile: usize) -> (usize, [usize; 2]) {
        let line = tile / self.grid[1];
        (line / self.grid[0], [line % self.grid[0] * TILE, tile % self.grid[1] * TILE])
    }

    /// # Safety
    /// As for [`Self::run`], and `to` has room for `depth` channels at each point.
    #[inline(always)]
    unsafe fn transform_patch<S: Simd>(
        &self,
        simd: S,
        gather: &Gather,
        arrays: Arrays,
        tile: usize,
        to: *mut f32,
        depth: usize,
    ) {
        let ((image, corner), strides) = (self.corner(tile), gather.source.strides);
        let start = [0, 1].map(|axis| corner[axis] as isize + self.origin[axis]);
        let real =
            |axis: usize, index: usize| (start[axis].wrapping_add_unsigned(index) as usize) < self.source_size[axis];
        let from = at(arrays.source, image as isize * strides[0] + start[0] * strides[2] + start[1] * strides[3]);
        let zero = Vector::splat(simd, 0.0);
        let mut half = [[zero; PATCH]; PATCH];
        for channel in (0..gather.filters.sources).step_by(S::F32_LANES) {
            for y in 0..PATCH {
                let (mut line, from) =
                    ([zero; PATCH], from.wrapping_offset(y as isize * strides[2]).wrapping_add(channel));
                for (x, value) in line.iter_mut().enumerate() {
                    if real(0, y) && real(1, x) {
                        // SAFETY: the pixel is within the source.
                        *value = unsafe { Vector::load(simd, from.wrapping_offset(x as isize * strides[3])) };
                    }
                }
                set_column(&mut half, y, evaluate_patch(line));
            }
            for (x, &line) in half.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { store_points(evaluate_patch(line), to.wrapping_add(x * PATCH * depth + channel), depth) }
            }
        }
    }

    /// Interpolates `len` channels from `first` on, applies the epilogue, and says whether the pixels are accurate.
    ///
    /// # Safety
    /// As for [`Self::run`], and `sums` holds a column's products for `tile`.
    #[inline(always)]
    unsafe fn finish_tile<S: Simd>(
        &self,
        simd: S,
        gather: &Gather,
        arrays: Arrays,
        tile: usize,
        sums: *const f32,
        [first, len]: [usize; 2],
    ) -> bool {
        let ((image, corner), strides, width) = (self.corner(tile), gather.target.strides, self.panels.width);
        let size = [0, 1].map(|axis| TILE.min(self.target_size[axis] - corner[axis]));
        let zero = Vector::splat(simd, 0.0);
        let mut half = [[zero; PATCH]; TILE];
        // Sums of squares: of the products, in two chains, and of each pixel.
        let (mut energy, mut pixel_energies) = ([zero; 2], [[zero; TILE]; TILE]);
        for lane in (0..len).step_by(S::F32_LANES) {
            let (channel, lanes) = (first + lane, S::F32_LANES.min(len - lane));
            // SAFETY: the sums are whole vectors; everything else is cut to the target's pixels and channels.
            unsafe {
                for x in 0..PATCH {
                    let mut points = [zero; PATCH];
                    for (y, point) in points.iter_mut().enumerate() {
                        *point = Vector::load(simd, sums.wrapping_add((x * PATCH + y) * width + lane));
                        energy[y % 2] = point.mul_add(*point, energy[y % 2]);
                    }
                    set_column(&mut half, x, interpolate(points));
                }
                let bias = match arrays.bias {
                    Some(bias) => Vector::load_first(simd, at(bias, channel as isize), lanes),
                    None => zero,
                };
                let finish = arrays.finish.of_channels(simd, channel, lanes);
                for (y, &points) in half[..size[0]].iter().enumerate() {
                    let mut pixels = interpolate(points);
                    for (sum, energy) in pixels.iter_mut().zip(&mut pixel_energies[y]) {
                        (*sum, *energy) = (*sum + bias, sum.mul_add(*sum, *energy));
                    }
                    let first = offset([image, channel, corner[0] + y, corner[1]], strides);
                    finish.store(pixels, size[1], arrays.target, [first, strides[3]]);
                }
            }
        }
        let least = (energy[0] + energy[1]).sum() / MAX_ENERGY_RATIO;
        let (bound, mut is_accurate) = (zero.constant(least), least == 0.0 || least.is_normal());
        for line in &pixel_energies[..size[0]] {
            for energy in &line[..size[1]] {
                is_accurate &= simd.first_true_m32s(simd.not_m32s(energy.less(bound))) < S::F32_LANES;
            }
        }
        is_accurate
    }
}

/// # Safety
/// Each side has `width` elements, in whole vectors, at each of its nine taps or its points.
#[inline(always)]
unsafe fn transform_weights<S: Simd>(
    simd: S,
    (from, tap_step): (*const f32, isize),
    (to, point_stride): (*mut f32, usize),
    width: usize,
) {
    let zero = Vector::splat(simd, 0.0);
    for lane in (0..width).step_by(S::F32_LANES) {
        let mut half = [[zero; 3]; PATCH];
        for y in 0..3 {
            let mut taps = [zero; 3];
            for (x, tap) in taps.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *tap = unsafe {
                    Vector::load(simd, from.wrapping_offset((3 * y + x) as isize * tap_step).wrapping_add(lane))
                };
            }
            set_column(&mut half, y, evaluate_taps(taps));
        }
        for (x, &taps) in half.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { store_points(evaluate_taps(taps), to.wrapping_add(x * PATCH * point_stride + lane), point_stride) }
        }
    }
}

#[inline(always)]
fn set_column<T: Copy, const ROWS: usize, const COLUMNS: usize>(
    matrix: &mut [[T; COLUMNS]; ROWS],
    column: usize,
    values: [T; ROWS],
) {
    for row in 0..ROWS {
        matrix[row][column] = values[row];
    }
}

/// # Safety
/// A vector is writable at each of the first steps of `stride` from `to`.
#[inline(always)]
unsafe fn store_points<S: Simd>(points: [Vector<S>; PATCH], to: *mut f32, stride: usize) {
    for (index, point) in points.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { point.store(to.wrapping_add(index * stride)) }
    }
}

/// `factor * value + addend`.
#[inline(always)]
fn scaled<S: Simd>(factor: f32, value: Vector<S>, addend: Vector<S>) -> Vector<S> {
    Vector::splat(value.simd, factor).mul_add(value, addend)
}

/// The taps' polynomial at each point, divided by the product of that point's distances to the others.
#[inline(always)]
fn evaluate_taps<S: Simd>([first, middle, last]: [Vector<S>; 3]) -> [Vector<S>; PATCH] {
    let mut points =
        [first * Vector::splat(first.simd, (NEAR * NEAR * FAR * FAR).recip()), last, last, last, last, last];
    for (index, point, other) in [(1, NEAR, FAR), (3, FAR, NEAR)] {
        let scale = Vector::splat(first.simd, (2.0 * point * point * (point * point - other * other)).recip());
        let even = scaled(point * point, last, first);
        points[index] = scaled(point, middle, even) * scale;
        points[index + 1] = scaled(-point, middle, even) * scale;
    }
    points
}

/// For each point, `line` weighted by the coefficients of the polynomial whose roots are the other points.
#[inline(always)]
fn evaluate_patch<S: Simd>(line: [Vector<S>; PATCH]) -> [Vector<S>; PATCH] {
    let (near, far) = (NEAR * NEAR, FAR * FAR);
    let (near_even, near_odd) = (scaled(-far, line[2], line[4]), scaled(-far, line[1], line[3]));
    let (far_even, far_odd) = (scaled(-near, line[2], line[4]), scaled(-near, line[1], line[3]));
    [
        scaled(near * far, line[0], scaled(-near - far, line[2], line[4])),
        scaled(NEAR, near_odd, near_even),
        scaled(-NEAR, near_odd, near_even),
        scaled(FAR, far_odd, far_even),
        scaled(-FAR, far_odd, far_even),
        scaled(near * far, line[1], scaled(-near - far, line[3], line[5])),
    ]
}

/// Pixel `i` is the sum of the products, each weighted by its point to the power `i`.
#[inline(always)]
fn interpolate<S: Simd>(points: [Vector<S>; PATCH]) -> [Vector<S>; TILE] {
    let (near_even, near_odd) = (points[1] + points[2], points[1] - points[2]);
    let (far_even, far_odd) = (points[3] + points[4], points[3] - points[4]);
    [
        points[0] + near_even + far_even,
        scaled(NEAR, near_odd, far_odd * Vector::splat(far_odd.simd, FAR)),
        scaled(NEAR * NEAR, near_even, far_even * Vector::splat(far_even.simd, FAR * FAR)),
        scaled(NEAR * NEAR * NEAR, near_odd, scaled(FAR * FAR * FAR, far_odd, points[5])),
    ]
}
