//! Sums of products, of which matrix products and the three convolutions are cases: they differ only in the axes
//! that make up rows, columns and depth. This file chooses how to compute one, and [`tiles`](super::tiles) does it.

use super::image::Sight;
use super::library::Routine;
use super::tiles::{BIAS, LEFT, OUT, RIGHT, SIDE, Tiles, Tiling};
use super::{reduce, region};
use crate::backend::cube::capabilities::Units;
use crate::backend::cube::launch::{Call, Schedule, check_count};
use crate::backend::cube::view::{Axis, Space, View};
use crate::error::Result;
use crate::ir::{Epilogue, Reduction};

/// The least and the most terms of a sum that is worth splitting among units, and that one unit adds up.
const PART_TERMS: [usize; 2] = [256, 8192];

/// An axis with these strides, and 0 for the other arrays.
pub fn axis(len: usize, strides: &[(usize, i64)]) -> Axis {
    let mut axis = Axis::new(len, [0; 6]);
    strides.iter().for_each(|&(array, stride)| axis.strides[array] = stride);
    axis
}

pub struct Product<'a> {
    pub left: &'a View,
    pub right: &'a View,
    pub out: &'a View,
    /// The axes of the batch, the rows, the columns and the depth.
    pub axes: [Vec<Axis>; 4],
    /// How the right operand is seen, if it is an image.
    pub sight: Option<Sight<'a>>,
    pub epilogue: Epilogue,
    /// The bias and the addend, and the axis of `out` that the bias lies along.
    pub terms: (&'a [View], usize),
}

/// The operands are two matrices, or batches of them, and then the terms of the epilogue.
pub fn matmul(schedule: &mut Schedule, epilogue: Epilogue, operands: &[View], out: &View) -> Result<()> {
    let (left, right, terms) = (&operands[0], &operands[1], &operands[2..]);
    let (down, across) = (out.rank() - 2, out.rank() - 1);
    let stride = |array: usize, axis: usize| (array, [left, right, out][array].strides[axis]);
    let axes = [
        (0..down).map(|own| axis(out.shape[own], &[stride(LEFT, own), stride(RIGHT, own), stride(OUT, own)])).collect(),
        vec![axis(out.shape[down], &[stride(LEFT, down), stride(OUT, down)])],
        vec![axis(out.shape[across], &[stride(RIGHT, across), stride(OUT, across), (BIAS, 1)])],
        vec![axis(left.shape[across], &[stride(LEFT, across), stride(RIGHT, down)])],
    ];
    let routine = Routine::matmul(schedule, [left, right, out])?;
    Product { left, right, out, axes, sight: None, epilogue, terms: (terms, across) }.add(schedule, routine)
}

/// `out = left * right`.
pub fn multiply(schedule: &mut Schedule, left: &View, right: &View, out: &View) -> Result<()> {
    schedule.scoped(|schedule| matmul(schedule, Epilogue::default(), &[left.clone(), right.clone()], out))
}

impl Product<'_> {
    /// Schedules the library's `routine` if there is one, with the tiled kernel to stand in for it.
    pub fn add(self, schedule: &mut Schedule, routine: Option<Routine>) -> Result<()> {
        let Some(mut routine) = routine else { return self.add_tiles(schedule) };
        let Self { epilogue, terms, out, .. } = self;
        let fallback = schedule.aside(|schedule| Self { epilogue: Epilogue::default(), ..self }.add(schedule, None))?;
        routine.fallback = fallback;
        schedule.push(routine);
        region::finish(schedule, epilogue, terms.0, terms.1, out)
    }

    fn add_tiles(mut self, schedule: &mut Schedule) -> Result<()> {
        let [batch, rows, columns, depth] = self.axes.each_ref().map(|axes| axes.iter().map(|own| own.len).product());
        check_count(depth)?;
        let tiling = choose(schedule, [batch, rows, columns, depth]);
        let [down, across] = [rows, columns].map(|len: usize| len.div_ceil(tiling.span()));
        let units = batch * down * across * tiling.units();
        let wanted = (schedule.device.parallelism / units.max(1)).min(depth / PART_TERMS[0]);
        let chunk = depth.div_ceil(wanted.max(1)).clamp(1, PART_TERMS[1]).next_multiple_of(SIDE);
        let parts = depth.div_ceil(chunk).max(1);

        // Each part of a split sum goes to a scratch array of its own, and the epilogue waits for their total.
        let mut split = None;
        if parts > 1 {
            let whole = axis(1, &[]);
            let axes = std::iter::once(&whole).chain(self.axes[..3].iter().flatten()).cloned().collect();
            let total = Space { axes, arrays: 6 }.view(OUT, self.out);
            let partial = schedule.scratch(total.dtype.widened(), &[&[parts], &total.shape[1..]].concat())?;
            let axes = self.axes[..3].iter_mut().flatten();
            axes.zip(&partial.strides[1..]).for_each(|(axis, &stride)| axis.strides[OUT] = stride);
            split = Some((partial, total));
        }
        let epilogue = if parts > 1 { Epilogue::default() } else { self.epilogue };
        let spaces = self.axes.map(|axes| Space::new(6, axes));
        let mut call = Call::new(schedule, self.out.len().saturating_mul(depth) / SIDE);
        let tiles = Tiles {
            dtype: self.out.dtype.widened(),
            result: split.as_ref().map_or(self.out, |(partial, _)| partial).dtype,
            tiling,
            out: call.output(split.as_ref().map_or(self.out, |(partial, _)| partial)),
            operands: [call.input(self.left), call.input(self.right)],
            bias: self.terms.0.first().filter(|_| epilogue.bias).map(|view| call.input(view)),
            addend: self.terms.0.last().filter(|_| epilogue.addend).map(|view| call.input(view)),
            relu: epilogue.relu,
            image: self.sight.map(|sight| sight.image(&mut call, self.right)).transpose()?,
            walks: spaces.each_ref().map(|space| call.walk(space)),
            lens: [batch, rows, columns, depth].map(|len| call.word(len)),
            tiles: [down, across].map(|count| call.word(count)),
            part: [chunk, self.out.len()].map(|size| call.word(size)),
            lies_along_depth: [LEFT, RIGHT].map(|own| {
                let is_image = own == RIGHT && self.sight.is_some();
                let pace = |space: &Space| if is_image && space.pace(own) == u64::MAX { 0 } else { space.pace(own) };
                call.word(pace(&spaces[3]) < pace(&spaces[1 + own]))
            }),
        };
        call.launch(tiles, units.saturating_mul(parts))?;
        let Some((partial, total)) = split else { return Ok(()) };
        reduce::fold(schedule, Reduction::Sum, &partial, &total)?;
        region::finish(schedule, self.epilogue, self.terms.0, self.terms.1, self.out)
    }
}

fn choose(schedule: &Schedule, [batch, rows, columns, depth]: [usize; 4]) -> Tiling {
    let (device, shorter, elements) = (schedule.device, rows.min(columns), batch * rows * columns);
    if shorter < SIDE / 2 {
        Tiling { is_staged: false, block: 1 }
    } else if device.has_quick_barriers && device.units == Units::Cubes((SIDE * SIDE) as u32) {
        let fills_device = elements / 4 >= device.parallelism;
        Tiling { is_staged: true, block: if shorter >= 3 * SIDE && fills_device { 4 } else { 1 } }
    } else {
        // A large block is slow to compile. It repays that where loads are dearest, in a driver that emulates a GPU.
        let largest = if matches!(device.units, Units::Threads(_)) { 4 } else { 8 };
        Tiling {
            is_staged: false,
            block: if Call::is_small(elements.saturating_mul(depth) / SIDE) { 1 } else { largest },
        }
    }
}
