//! Sums of products, of which matrix products and the three convolutions are cases: they differ only in the axes
//! that make up rows, columns and depth. This file schedules one with the [`Method`] that has won its contest.

mod contraction;
mod convolution;
mod cores;
mod library;
mod matmul;
mod method;
mod strategy;
mod tiles;

pub use convolution::{Convolution, wants_channels_last};
pub use library::Pass;
pub use matmul::{matmul, multiply};

use super::image::Sight;
use super::stage::{Reader, Sink};
use super::{reduce, region};
use crate::backend::cube::code::PLANE;
use crate::backend::cube::launch::{Call, Schedule};
use crate::backend::cube::view::{Axis, Space, VECTOR, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Epilogue, Reduction};
use contraction::{COLUMN, Contraction, DEPTH, LEFT, OUT, RIGHT, ROW};
use cores::{Cores, Shape};
use library::Routine;
use method::Method;
use strategy::Strategy;
use tiles::{SIDE, Tiles, Tiling};

/// The least and the most terms of a sum that is worth splitting among units, and that one unit adds up.
const PART_TERMS: [usize; 2] = [256, 8192];

/// An axis with these strides, and 0 for the other arrays.
fn axis(len: usize, strides: &[(usize, i64)]) -> Axis {
    let mut axis = Axis::new(len, [0; 6]);
    strides.iter().for_each(|&(array, stride)| axis.strides[array] = stride);
    axis
}

#[derive(Clone)]
struct Product<'a> {
    left: &'a View,
    right: &'a View,
    out: &'a View,
    /// The axes of the batch, the rows, the columns and the depth.
    axes: [Vec<Axis>; 4],
    /// How the right operand is seen, if it is an image.
    sight: Option<Sight<'a>>,
    epilogue: Epilogue,
    /// The bias and the addend, and the axis of `out` that the bias lies along.
    terms: (&'a [View], usize),
}

/// Into how many parts each sum is split, and the depth of each.
#[derive(Clone, Copy)]
struct Split {
    parts: usize,
    depth: usize,
}

impl Product<'_> {
    /// `routine` gives the library's launch that writes the sums to a view.
    fn add(
        self,
        schedule: &mut Schedule,
        method: Option<Method>,
        routine: impl FnOnce(&mut Schedule, Strategy, &View) -> Result<Routine>,
    ) -> Result<()> {
        schedule.check_count(self.lens()[DEPTH])?;
        match method {
            None => self.add_tiles(schedule),
            Some(Method::Cores(shape)) => self.add_cores(schedule, shape),
            Some(Method::Library(strategy)) => {
                let sums = self.sums(schedule)?;
                let mut routine = routine(schedule, strategy, &sums)?;
                // In a trial, nothing may hide that the library has refused.
                if schedule.judge.is_some() {
                    let plain = Product { epilogue: Epilogue::NONE, out: &sums, ..self.clone() };
                    routine.fallback = schedule.aside(|schedule| plain.add_tiles(schedule))?;
                }
                schedule.push(routine);
                region::finish(schedule, self.epilogue, self.terms, &sums, self.out)
            }
        }
    }

    fn lens(&self) -> [usize; 4] {
        self.axes.each_ref().map(|axes| axes.iter().map(|axis| axis.len).product())
    }

    fn spaces(&self) -> [Space; 4] {
        self.axes.clone().map(|axes| Space::new(6, axes))
    }

    /// Where the sums wait for an epilogue that comes after them. A half-precision result would round them twice.
    fn sums(&self, schedule: &mut Schedule) -> Result<View> {
        if self.epilogue == Epilogue::NONE || !self.out.dtype.is_half() {
            return Ok(self.out.clone());
        }
        let View { buffer, dtype, offset, .. } = schedule.scratch(DType::F32, &self.out.shape)?;
        Ok(View { buffer, dtype, offset, ..self.out.clone() })
    }

    fn tiles(&self, spans: [u32; 2]) -> usize {
        let [batch, rows, columns, _] = self.lens();
        batch * rows.div_ceil(spans[0] as usize) * columns.div_ceil(spans[1] as usize)
    }

    /// Calls `launch` for this product, or, if so many `units` leave the device idle or the sums are long, for one that
    /// writes each part of the sums to scratch. The epilogue then waits for their total.
    fn split(
        mut self,
        schedule: &mut Schedule,
        units: usize,
        launch: impl FnOnce(&mut Schedule, &Product, Split) -> Result<()>,
    ) -> Result<()> {
        let terms = self.lens()[DEPTH];
        let wanted = (schedule.device.parallelism / units.max(1)).min(terms / PART_TERMS[0]);
        let depth = terms.div_ceil(wanted.max(1)).clamp(1, PART_TERMS[1]).next_multiple_of(cores::STEP as usize);
        let split = Split { parts: terms.div_ceil(depth).max(1), depth };
        if split.parts == 1 {
            return launch(schedule, &self, split);
        }
        let (whole, sums) = (axis(1, &[]), self.sums(schedule)?);
        let axes = std::iter::once(&whole).chain(self.axes[..DEPTH].iter().flatten()).cloned().collect();
        let total = Space { axes, arrays: 6 }.view(OUT, &sums);
        let partial = schedule.scratch(total.dtype.widened(), &[&[split.parts], &total.shape[1..]].concat())?;
        let axes = self.axes[..DEPTH].iter_mut().flatten();
        axes.zip(&partial.strides[1..]).for_each(|(axis, &stride)| axis.strides[OUT] = stride);
        launch(schedule, &Product { out: &partial, epilogue: Epilogue::NONE, ..self.clone() }, split)?;
        reduce::fold(schedule, Reduction::Sum, &partial, &total)?;
        region::finish(schedule, self.epilogue, self.terms, &sums, self.out)
    }

    /// The result must have been bound, since the addend may be the same buffer.
    fn contraction(&self, call: &mut Call, spans: [u32; 2], split: Split) -> Result<Contraction> {
        let (Self { epilogue, terms: (terms, _), .. }, lens) = (self, self.lens());
        Ok(Contraction {
            bias: terms.first().filter(|_| epilogue.bias).map(|view| call.input(view)),
            addend: terms.last().filter(|_| epilogue.addend).map(|view| call.input(view)),
            relu: epilogue.relu,
            image: self.sight.map(|sight| sight.image(call, self.right)).transpose()?,
            walks: self.spaces().each_ref().map(|space| call.walk(space)),
            lens: lens.map(|len| call.word(len)),
            spans,
            tiles: [LEFT, RIGHT].map(|side| call.word(lens[1 + side].div_ceil(spans[side] as usize))),
            part: [split.depth, self.out.len() / split.parts].map(|size| call.word(size)),
        })
    }

    /// Whether an operand's neighbours in memory are neighbours in depth.
    fn lies_along_depth(&self, operand: usize) -> bool {
        let (spaces, is_image) = (self.spaces(), operand == RIGHT && self.sight.is_some());
        let pace = |space: &Space| match space.pace(operand) {
            // The axis goes from pixel to pixel.
            u64::MAX if is_image => self.right.strides[3].unsigned_abs(),
            pace => pace,
        };
        pace(&spaces[DEPTH]) < pace(&spaces[1 + operand])
    }

    /// Whether an array has whole vectors of neighbours in one of the spaces.
    fn has_vectors(&self, array: usize, space: usize) -> bool {
        self.spaces()[space].axes.last().is_some_and(|Axis { len, strides }| {
            let moves_window = array == RIGHT && [strides[ROW], strides[COLUMN]] != [0, 0];
            strides[array] == 1 && len.is_multiple_of(VECTOR) && !moves_window
        })
    }

    fn add_tiles(self, schedule: &mut Schedule) -> Result<()> {
        let tiling = Tiling::new(schedule.device, self.lens());
        let (spans, work) = ([tiling.span(); 2], self.out.len().saturating_mul(self.lens()[DEPTH]) / SIDE);
        let units = self.tiles(spans) * tiling.units();
        self.split(schedule, units, |schedule, product, split| {
            let mut call = Call::new(schedule, work);
            let tiles = Tiles {
                result: product.out.dtype,
                tiling,
                out: call.output(product.out),
                operands: [call.input(product.left), call.input(product.right)],
                lies_along_depth: [LEFT, RIGHT].map(|operand| call.word(product.lies_along_depth(operand))),
                product: product.contraction(&mut call, spans, split)?,
            };
            call.launch(tiles, units.saturating_mul(split.parts))
        })
    }

    fn add_cores(self, schedule: &mut Schedule, shape: Shape) -> Result<()> {
        let (lies_along_depth, views) = ([LEFT, RIGHT].map(|at| self.lies_along_depth(at)), [self.left, self.right]);
        let has_vectors = [LEFT, RIGHT].map(|at| {
            self.has_vectors(at, if lies_along_depth[at] { DEPTH } else { 1 + at }) && views[at].vector_axis().is_some()
        });
        let shape = if has_vectors == [true; 2] || shape.can_gather() { shape } else { Shape::ALL[0] };
        let sides = if self.has_vectors(OUT, 1 + LEFT) { [RIGHT, LEFT] } else { [LEFT, RIGHT] };
        let spans = sides.map(|operand| shape.spans()[operand]);
        let units = self.tiles(spans) * (shape.planes() * PLANE) as usize;
        self.split(schedule, units, |schedule, product, split| {
            let Product { out, epilogue, terms: (terms, _), .. } = product;
            let overwrites_addend = epilogue.addend && terms.iter().any(|term| term.buffer == out.buffer);
            let mut call = Call::of_planes(schedule, shape.planes());
            let cores = Cores {
                dtype: product.left.dtype,
                shape,
                sides,
                out: Sink::new(&mut call, out, product.has_vectors(OUT, 1 + sides[1]) && !overwrites_addend),
                operands: [LEFT, RIGHT].map(|at| Reader::new(&mut call, views[at], has_vectors[at])),
                lies_along_depth,
                product: product.contraction(&mut call, spans, split)?,
            };
            call.launch(cores, units.saturating_mul(split.parts))
        })
    }
}
