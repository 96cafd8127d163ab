//! Multiplies half precision on tensor cores. The held rows and the scores never leave the registers. A lane's numbers are
//! eight for each square of its plane's rows and of some columns.

use super::cube::{Block, Cube, Multiplier, Numbers};
use super::{Array, Shape};
use crate::backend::cube::code::{PLANE, SQUARE, Side, Square, Val};
use crate::backend::cube::kernels::stage::{Reader, Spot, Stage, sweep};
use crate::backend::cube::view::VECTOR;

/// The elements between two rows of a stage.
const GAP: u32 = VECTOR as u32;

pub(super) struct Cores<'c> {
    cube: Cube<'c>,
    /// The squares of rows that a plane holds.
    squares: u32,
    held: [Vec<Square<'c>>; 2],
    stages: [Stage<'c>; 2],
}

impl<'c> Cores<'c> {
    pub fn new(cube: Cube<'c>) -> Self {
        let Cube { kernel, code, .. } = cube;
        let stages = [(); 2].map(|()| Stage::with_gaps(code, kernel.shape.block, kernel.features, GAP));
        let cores = Self {
            cube,
            squares: kernel.shape.rows / (code.units() / PLANE) / SQUARE,
            held: Default::default(),
            stages,
        };
        Self { held: kernel.held.map(|array| array.map(|array| cores.hold(&array)).unwrap_or_default()), ..cores }
    }

    pub fn shared_bytes(shape: Shape, features: u32) -> usize {
        2 * Stage::bytes(shape.block * (features + GAP))
    }

    fn hold(&self, array: &Array<Reader>) -> Vec<Square<'c>> {
        let (cube, rows) = (self.cube, self.rows());
        let places = self.places(cube.kernel.features).into_iter();
        let spots = Vec::from_iter(places.map(|(row, column)| cube.spot(array, [rows[row], column])));
        let square =
            |eight: &[Spot<'c>]| [0, 2, 4, 6].map(|at| array.memory.load_pair(cube.code, [eight[at], eight[at + 1]]));
        spots.chunks(8).map(square).collect()
    }

    /// Adds to `sums` the product of `left` with a swept block, or with its transpose.
    fn multiply(&self, left: &[Square<'c>], array: usize, block: Block<'c>, is_transposed: bool, sums: &mut [Val<'c>]) {
        let Cube { kernel, code, .. } = self.cube;
        let (deep, wide) = (left.len() as u32 / self.squares, sums.len() as u32 / 8 / self.squares);
        for depth in 0..deep {
            let square = |column: u32| {
                let corner = if is_transposed { [column, depth] } else { [depth, column] };
                let corner = corner.map(|at| code.index(at * SQUARE));
                self.stages[array].square(block.copy, corner, Side::Right, !is_transposed)
            };
            let left = Vec::from_iter(left.iter().skip(depth as usize).step_by(deep as usize).copied());
            code.multiply(kernel.dtype, &left, &Vec::from_iter((0..wide).map(square)), sums);
        }
    }
}

impl<'c> Multiplier<'c> for Cores<'c> {
    fn rows(&self) -> Numbers<'c> {
        let Cube { code, first, .. } = self.cube;
        let corner = first + code.unit() / PLANE * (self.squares * SQUARE);
        (0..2 * self.squares).map(|at| corner + at / 2 * SQUARE + code.pair_place(at as usize % 2)[0]).collect()
    }

    fn places(&self, columns: u32) -> Vec<(usize, Val<'c>)> {
        let (squares, starts) = (self.squares as usize, [0, 2].map(|pair| self.cube.code.pair_place(pair)[1]));
        let corners = (0..squares).flat_map(|down| (0..columns).step_by(SQUARE as usize).map(move |left| (down, left)));
        let place =
            |down: usize, left: u32, at: usize| (2 * down + at / 2 % 2, starts[at / 4] + (left + at as u32 % 2));
        corners.flat_map(|(down, left)| (0..8).map(move |at| place(down, left, at))).collect()
    }

    fn place_in_row(&self) -> Val<'c> {
        self.cube.code.lane() % 4
    }

    fn across(&self, numbers: &[Val<'c>], combine: fn(Val<'c>, Val<'c>) -> Val<'c>) -> Numbers<'c> {
        // The four lanes that share a row are neighbours.
        let fold = |&number: &Val<'c>| [1, 2].into_iter().fold(number, |all, bits| combine(all, all.shuffle(bits)));
        numbers.iter().map(fold).collect()
    }

    fn sweep(
        &self,
        range: [Val<'c>; 2],
        state: &[Val<'c>],
        next: &dyn Fn(Block<'c>, Numbers<'c>) -> Numbers<'c>,
    ) -> Numbers<'c> {
        let cube @ Cube { kernel, code, .. } = self.cube;
        let load = |stage: usize, first: Val<'c>| {
            let array = &kernel.swept[stage];
            let vector = |[row, column]: [Val<'c>; 2]| {
                array.memory.load(code, |at| cube.spot(array, [first + row, column + at]))
            };
            self.stages[stage].places().into_iter().map(vector).collect()
        };
        sweep(&self.stages, (range, kernel.shape.block), load, state, |first, copy, state| {
            next(Block { first, copy }, state)
        })
    }

    fn pair_products(&self, array: usize, block: Block<'c>) -> Numbers<'c> {
        let mut sums = self.cube.zeros(self.cube.kernel.shape.block);
        self.multiply(&self.held[array], array, block, true, &mut sums);
        sums
    }

    fn add_product(&self, left: &[Val<'c>], array: usize, block: Block<'c>, sums: &mut [Val<'c>]) {
        let Cube { kernel, code, .. } = self.cube;
        let round = |eight: &[Val<'c>]| [0, 2, 4, 6].map(|at| code.pack(kernel.dtype, [eight[at], eight[at + 1]]));
        self.multiply(&Vec::from_iter(left.chunks(8).map(round)), array, block, false, sums);
    }
}
