//! Multiplies in `f32`, on any GPU. The units stand in a grid that repeats over a matrix, and the factors pass through shared
//! memory a few terms at a time, so that any device has room for them.

use super::cube::{Block, Cube, Multiplier, Numbers};
use super::{Array, Engine, Shape};
use crate::backend::cube::code::{Shared, Val};
use crate::backend::cube::kernels::stage::Reader;
use crate::dtype::DType::F32;

/// The columns of the grid, and the terms that are staged at once.
const ACROSS: u32 = 16;
const DOWN: u32 = Engine::Units.units() / ACROSS;

pub(super) struct Units<'c> {
    cube: Cube<'c>,
    /// This unit's row and column in the grid.
    place: [Val<'c>; 2],
    stage: Shared,
    /// The left factor of `add_product`.
    weights: Shared,
}

/// The elements of the stage and of the weights. Odd pitches spread a column over the banks of shared memory.
fn lens(Shape { rows, block, .. }: Shape, features: u32) -> [u32; 2] {
    [(ACROSS + 1) * features.max(rows + block), rows * (block + 1)]
}

impl<'c> Units<'c> {
    pub fn new(cube: Cube<'c>) -> Self {
        let Cube { kernel, code, .. } = cube;
        let [stage, weights] = lens(kernel.shape, kernel.features).map(|len| code.shared(F32, 1, len));
        Self { cube, place: [code.unit() / ACROSS, code.unit() % ACROSS], stage, weights }
    }

    pub fn shared_bytes(shape: Shape, features: u32) -> usize {
        size_of::<f32>() * lens(shape, features).iter().sum::<u32>() as usize
    }

    /// This unit's among so many rows, or with a `side` of 1 columns.
    fn lines(&self, side: usize, len: u32) -> Numbers<'c> {
        (0..len).step_by([DOWN, ACROSS][side] as usize).map(|first| self.place[side] + first).collect()
    }

    /// Copies so many rows and columns from a corner on to the stage, where they start at `start` and have this pitch.
    fn fill(&self, array: &Array<Reader>, corner: [Val<'c>; 2], [rows, columns]: [u32; 2], [start, pitch]: [u32; 2]) {
        let cube @ Cube { code, .. } = self.cube;
        for row in self.lines(0, rows) {
            for column in self.lines(1, columns) {
                let element = array.memory.load_one(code, cube.spot(array, [corner[0] + row, corner[1] + column]));
                code.write(self.stage, row * pitch + column + start, element);
            }
        }
    }

    /// Adds the terms that have just been staged. `factors` gives this unit's column and row of the two factors for one.
    fn accumulate(&self, sums: &[Val<'c>], factors: impl Fn(Val<'c>) -> [Numbers<'c>; 2]) -> Numbers<'c> {
        let code = self.cube.code;
        code.barrier();
        let sums = code.fold_all(code.up_to(code.index(ACROSS)), sums, |term, sums| {
            let [left, right] = factors(term);
            let pairs = left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b)));
            pairs.zip(sums).map(|((a, b), sum)| a.mul_add(b, sum)).collect()
        });
        code.barrier();
        sums
    }

    fn read(&self, from: Shared, lines: Numbers<'c>, index: impl Fn(Val<'c>) -> Val<'c>) -> Numbers<'c> {
        lines.into_iter().map(|line| self.cube.code.read(from, index(line))).collect()
    }
}

impl<'c> Multiplier<'c> for Units<'c> {
    fn rows(&self) -> Numbers<'c> {
        self.lines(0, self.cube.kernel.shape.rows).into_iter().map(|row| self.cube.first + row).collect()
    }

    fn places(&self, columns: u32) -> Vec<(usize, Val<'c>)> {
        let (rows, columns) = ((self.cube.kernel.shape.rows / DOWN) as usize, self.lines(1, columns));
        (0..rows).flat_map(|row| columns.iter().map(move |&column| (row, column))).collect()
    }

    fn place_in_row(&self) -> Val<'c> {
        self.place[1]
    }

    fn across(&self, numbers: &[Val<'c>], combine: fn(Val<'c>, Val<'c>) -> Val<'c>) -> Numbers<'c> {
        let (code, rows) = (self.cube.code, self.lines(0, self.cube.kernel.shape.rows));
        let column = |column: Val<'c>| self.read(self.stage, rows.clone(), |row| row * (ACROSS + 1) + column);
        for (&row, &number) in rows.iter().zip(numbers) {
            code.write(self.stage, row * (ACROSS + 1) + self.place[1], number);
        }
        code.barrier();
        let range = [1, ACROSS, 1].map(|bound| code.index(bound));
        let all = code.fold_all(range, &column(code.index(0)), |at, all| {
            all.into_iter().zip(column(at)).map(|(all, number)| combine(all, number)).collect()
        });
        code.barrier();
        all
    }

    fn sweep(
        &self,
        [start, end]: [Val<'c>; 2],
        state: &[Val<'c>],
        next: &dyn Fn(Block<'c>, Numbers<'c>) -> Numbers<'c>,
    ) -> Numbers<'c> {
        let Cube { kernel, code, .. } = self.cube;
        let range = [start, end, code.index(kernel.shape.block)];
        code.fold_all(range, state, |first, state| next(Block { first, copy: code.index(0) }, state))
    }

    fn pair_products(&self, array: usize, block: Block<'c>) -> Numbers<'c> {
        let (Cube { kernel, code, first, .. }, pitch) = (self.cube, ACROSS + 1);
        let (Shape { rows, block: columns, .. }, swept) = (kernel.shape, &kernel.swept[array]);
        let held = kernel.held[array].as_ref().expect("a pass holds what it multiplies");
        let range = [code.index(0), code.word(swept.lens[1]), code.index(ACROSS)];
        code.fold_all(range, &self.cube.zeros(columns), |feature, sums| {
            self.fill(held, [first, feature], [rows, ACROSS], [0, pitch]);
            self.fill(swept, [block.first, feature], [columns, ACROSS], [rows * pitch, pitch]);
            self.accumulate(&sums, |term| {
                let left = self.read(self.stage, self.lines(0, rows), |row| row * pitch + term);
                [left, self.read(self.stage, self.lines(1, columns), |column| (column + rows) * pitch + term)]
            })
        })
    }

    fn add_product(&self, left: &[Val<'c>], array: usize, block: Block<'c>, sums: &mut [Val<'c>]) {
        let Cube { kernel, code, .. } = self.cube;
        let (rows, pitch, features) = (self.lines(0, kernel.shape.rows), kernel.shape.block + 1, kernel.features);
        for ((row, column), &weight) in self.places(kernel.shape.block).into_iter().zip(left) {
            code.write(self.weights, rows[row] * pitch + column, weight);
        }
        let range = [0, kernel.shape.block, ACROSS].map(|bound| code.index(bound));
        let added = code.fold_all(range, sums, |first, sums| {
            self.fill(&kernel.swept[array], [block.first + first, code.index(0)], [ACROSS, features], [0, features]);
            self.accumulate(&sums, |term| {
                let left = self.read(self.weights, rows.clone(), |row| row * pitch + first + term);
                [left, self.read(self.stage, self.lines(1, features), |column| term * features + column)]
            })
        });
        sums.copy_from_slice(&added);
    }
}
