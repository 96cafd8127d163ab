//! Copies between two layouts of one shape, for any element type, and between half precision and `f32`.
//! Two axes form a plane that is cut into tiles; the others are walked.

mod convert;
pub(crate) mod staging;
#[cfg(test)]
mod tests;
mod transpose;

use super::axes::Axes;
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, Vector, vectorize};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use pulp::Simd;
use std::ops::Range;

/// The bytes that are worth a thread, and the most in a tile.
const GRAIN: usize = 64 << 10;
/// The side of a tile whose two layouts run across each other: its lines of both stay in the first cache.
const CROSSED_SIDE: usize = 64;
/// The bytes from which the system's copy makes up for the cost of calling it.
const LONG_RUN: usize = 2048;

/// A prepared copy, with one input and one output.
pub(crate) struct StridedCopy {
    level: Level,
    /// Those that are read and written.
    types: [DType; 2],
    outer: Axes,
    plane: Plane,
    /// The rows and columns in a whole tile.
    tile: [usize; 2],
}

/// Rows and columns, and their strides on each side.
#[derive(Clone, Copy)]
struct Plane {
    shape: [usize; 2],
    to: [isize; 2],
    from: [isize; 2],
}

impl Plane {
    fn transpose(&mut self) {
        self.shape.reverse();
        self.from.reverse();
        self.to.reverse();
    }
}

/// `from` has any strides. `to` need not be dense, but none of its elements share an address.
pub(crate) fn prepare(level: Level, from: Operand, to: Operand) -> StridedCopy {
    let element = to.dtype.size();
    let mut outer = Axes::in_memory_order(to.shape, &[to.strides, from.strides]);
    let columns = outer.pop();
    let source_steps = outer.list().iter().map(|axis| axis.strides[1].unsigned_abs()).enumerate();
    let closer = source_steps.filter(|(_, step)| (1..columns.strides[1].unsigned_abs()).contains(step));
    let crossing = closer.min_by_key(|&(_, step)| step).map(|(axis, _)| outer.remove(axis));
    let (width, area) = match &crossing {
        Some(rows) => (CROSSED_SIDE.pow(2) / rows.len.min(CROSSED_SIDE).next_power_of_two(), CROSSED_SIDE.pow(2)),
        None => (GRAIN / element, GRAIN / element),
    };
    let rows = crossing.unwrap_or_else(|| outer.pop());
    let strides = |side: usize| [rows.strides[side], columns.strides[side]];
    let plane = Plane { shape: [rows.len, columns.len], to: strides(0), from: strides(1) };
    let tile = [area >> columns.len.min(width).next_power_of_two().ilog2(), width];
    StridedCopy { level, types: [from.dtype, to.dtype], outer, plane, tile }
}

/// Copies four-byte elements at once. Each side is an address and its strides.
///
/// # Safety
/// As for [`Kernel::run`].
pub(crate) unsafe fn floats(level: Level, shape: &[usize], from: (Address, &[isize]), to: (Address, &[isize])) {
    // SAFETY: the caller's promise.
    unsafe { typed(level, shape, [DType::F32; 2], from, to) }
}

/// The same for elements of these types.
///
/// # Safety
/// As for [`Kernel::run`].
pub(crate) unsafe fn typed(
    level: Level,
    shape: &[usize],
    types: [DType; 2],
    from: (Address, &[isize]),
    to: (Address, &[isize]),
) {
    let copy = prepare(
        level,
        Operand { dtype: types[0], shape, strides: from.1 },
        Operand { dtype: types[1], shape, strides: to.1 },
    );
    // SAFETY: the caller's promise.
    unsafe { copy.run(&[from.0], &[to.0]) }.expect("a copy cannot fail")
}

impl Kernel for StridedCopy {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let ([rows, columns], planes) = (self.plane.shape, self.outer.len());
        let (from, to, bytes) = (inputs[0], outputs[0], planes * rows * columns * self.types[1].size());
        if bytes == 0 {
            return Ok(());
        }
        if planes == 1 && bytes <= GRAIN {
            // SAFETY: the plane is the whole of both operands.
            unsafe { self.copy_plane(self.plane, from, to) };
            return Ok(());
        }
        let grid = [rows.div_ceil(self.tile[0]), columns.div_ceil(self.tile[1])];
        let tasks = threads::tasks_for(bytes, GRAIN);
        threads::run(tasks, &|task| {
            // SAFETY: the caller's promise, and tasks take different tiles.
            unsafe { self.copy_tiles(grid, threads::share(planes * grid[0] * grid[1], task, tasks), from, to) }
        });
        Ok(())
    }
}

impl StridedCopy {
    /// # Safety
    /// As for [`Kernel::run`]; each plane has `grid` tiles.
    unsafe fn copy_tiles(&self, grid: [usize; 2], tiles: Range<usize>, from: Address, to: Address) {
        let (plane, [height, width]) = (self.plane, self.tile);
        let mut walk = self.outer.walk(tiles.start / (grid[0] * grid[1]));
        let (mut row, mut column) = (tiles.start / grid[1] % grid[0] * height, tiles.start % grid[1] * width);
        for _ in tiles {
            let corner = |start: Address, outer: isize, [down, across]: [isize; 2], dtype: DType| {
                start.offset((outer + row as isize * down + column as isize * across) * dtype.size() as isize)
            };
            let to = corner(to, walk.offsets()[0], plane.to, self.types[1]);
            let from = corner(from, walk.offsets()[1], plane.from, self.types[0]);
            let shape = [height.min(plane.shape[0] - row), width.min(plane.shape[1] - column)];
            // SAFETY: the tile lies within the plane.
            unsafe { self.copy_plane(Plane { shape, ..plane }, from, to) };
            column += width;
            if column >= plane.shape[1] {
                (row, column) = (row + height, 0);
            }
            if row >= plane.shape[0] {
                row = 0;
                walk.advance();
            }
        }
    }

    /// # Safety
    /// Every element of `plane` is readable at `from` and writable at `to`.
    #[inline]
    unsafe fn copy_plane(&self, plane: Plane, from: Address, to: Address) {
        let [source, target] = self.types;
        // SAFETY: the caller's promise.
        unsafe {
            if source == target {
                self.move_plane(target.size(), plane, from, to)
            } else {
                self.convert_plane(plane, from, to)
            }
        }
    }

    /// As [`Self::copy_plane`], for elements of this size on both sides.
    unsafe fn move_plane(&self, element: usize, plane: Plane, from: Address, to: Address) {
        // SAFETY: the caller's promise; each arm has the strides and the element size that its function needs.
        unsafe {
            match (element, plane.from, plane.to[1]) {
                (4, [_, 1], 1) if plane.shape[1] * 4 < LONG_RUN => {
                    vectorize!(self.level, |simd| copy_short_runs(simd, plane, from.cast(), to.cast()))
                }
                (4, [1, _], 1) if plane.shape[0] > 3 && plane.shape[1] > 3 => {
                    vectorize!(self.level, |simd| transpose::copy(simd, plane, from.cast(), to.cast()))
                }
                (1, ..) => copy_elements::<u8>(plane, from.cast(), to.cast()),
                (2, ..) => copy_elements::<u16>(plane, from.cast(), to.cast()),
                (4, ..) => copy_elements::<u32>(plane, from.cast(), to.cast()),
                _ => copy_elements::<u64>(plane, from.cast(), to.cast()),
            }
        }
    }
}

/// # Safety
/// As for [`StridedCopy::copy_plane`], with contiguous rows on both sides.
#[inline(always)]
unsafe fn copy_short_runs<S: Simd>(simd: S, plane: Plane, from: *const f32, to: *mut f32) {
    let ([rows, len], lanes) = (plane.shape, S::F32_LANES);
    for row in 0..rows as isize {
        // SAFETY: every access stays within the row.
        unsafe {
            let (from, to) = (from.offset(row * plane.from[0]), to.offset(row * plane.to[0]));
            if len < lanes {
                Vector::load_first(simd, from, len).store_first(to, len);
                continue;
            }
            // The last vector overlaps the one before it.
            for start in (0..len.div_ceil(lanes)).map(|vector| (vector * lanes).min(len - lanes)) {
                Vector::load(simd, from.add(start)).store(to.add(start));
            }
        }
    }
}

/// # Safety
/// As for [`StridedCopy::copy_plane`].
unsafe fn copy_elements<T: Copy>(mut plane: Plane, from: *const T, to: *mut T) {
    if plane.shape[1] < plane.shape[0].min(8) {
        plane.transpose();
    }
    let [rows, len] = plane.shape;
    for row in 0..rows as isize {
        // SAFETY: every access stays within the row.
        unsafe {
            let (from, to) = (from.offset(row * plane.from[0]), to.offset(row * plane.to[0]));
            match (plane.from[1], plane.to[1]) {
                (1, 1) => to.copy_from_nonoverlapping(from, len),
                (0, 1) => {
                    let value = from.read();
                    (0..len).for_each(|column| to.add(column).write(value));
                }
                (from_step, to_step) => (0..len as isize)
                    .for_each(|column| to.offset(column * to_step).write(from.offset(column * from_step).read())),
            }
        }
    }
}
