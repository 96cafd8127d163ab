//! The plain kernel for sums of products. Each unit keeps a square block of sums in registers.

use super::contraction::{Contraction, LEFT, RIGHT, Share, Tile};
use crate::backend::cube::capabilities::{Capabilities, Units};
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program};
use crate::dtype::DType;
use crate::ir::Binary;

/// The units along each side of a cube that stages its operands, and the depth that it stages at once.
pub const SIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Whether a cube loads a tile's operands together, into shared memory. If not, each unit has a tile to itself.
    is_staged: bool,
    /// The sums along each side of a unit's block.
    block: usize,
}

impl Tiling {
    pub fn new(device: &Capabilities, [batch, rows, columns, depth]: [usize; 4]) -> Self {
        let (shorter, elements) = (rows.min(columns), batch * rows * columns);
        if shorter < SIDE / 2 {
            Self { is_staged: false, block: 1 }
        } else if device.has_quick_barriers && device.units == Units::Cubes((SIDE * SIDE) as u32) {
            let fills_device = elements / 4 >= device.parallelism;
            Self { is_staged: true, block: if shorter >= 3 * SIDE && fills_device { 4 } else { 1 } }
        } else {
            // A large block is slow to compile. It repays that where loads are dearest, in a driver that emulates a GPU.
            let largest = if matches!(device.units, Units::Threads(_)) { 4 } else { 8 };
            let is_small = Call::is_small(elements.saturating_mul(depth) / SIDE);
            Self { is_staged: false, block: if is_small { 1 } else { largest } }
        }
    }

    fn side(self) -> usize {
        if self.is_staged { SIDE } else { 1 }
    }

    /// The rows, and the columns, of a tile.
    pub fn span(self) -> u32 {
        (self.side() * self.block) as u32
    }

    /// The units that work on a tile.
    pub fn units(self) -> usize {
        self.side() * self.side()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// That of the array which the sums go to.
    pub result: DType,
    pub tiling: Tiling,
    pub out: Slot,
    pub operands: [Slot; 2],
    /// For each operand, whether neighbours in memory are neighbours in depth.
    pub lies_along_depth: [Word; 2],
    pub product: Contraction,
}

impl Program for Tiles {
    fn write(&self, code: &Code) {
        if self.tiling.is_staged {
            code.each_cube(|cube| self.compute_staged(&Tile::new(&self.product, code, cube, 1)));
        } else {
            code.each(|task| self.compute_alone(&Tile::new(&self.product, code, task, 1)));
        }
    }
}

impl Tiles {
    /// The rows of the left operand, or the columns of the right, that a unit loads.
    fn lines<'c>(&self, tile: &Tile<'c>, operand: usize, first: Val<'c>) -> Vec<Share<'c>> {
        self.block(first).map(|line| tile.line(operand, line)).collect()
    }

    /// A unit's positions along one side. In a cube they interleave with those of its neighbours.
    fn block<'c>(&self, first: Val<'c>) -> impl Iterator<Item = Val<'c>> + use<'c> {
        let tiling = self.tiling;
        (0..tiling.block).map(move |index| first + (index * tiling.side()) as u32)
    }

    /// The elements of some lines at one depth. Those that do not exist are zero.
    fn load<'c>(&self, tile: &Tile<'c>, operand: usize, lines: &[Share<'c>], depth: Val<'c>) -> Vec<Val<'c>> {
        let depth = tile.depth(operand, depth);
        let spots = lines.iter().map(|&line| tile.spot(line, depth));
        spots.map(|(exists, offset)| tile.code.load_if(exists, self.operands[operand], offset)).collect()
    }

    fn zeros<'c>(&self, code: &'c Code) -> Vec<Val<'c>> {
        vec![code.integer(code.working(self.result), 0); self.tiling.block.pow(2)]
    }

    fn accumulate<'c>(&self, sums: Vec<Val<'c>>, [left, right]: [Vec<Val<'c>>; 2]) -> Vec<Val<'c>> {
        let dtype = self.result.widened();
        let factors = left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b)));
        let add = |(sum, (a, b)): (Val<'c>, (Val<'c>, Val<'c>))| match dtype {
            DType::F32 => a.mul_add(b, sum),
            _ => sum.binary(Binary::Add, dtype, a.binary(Binary::Mul, dtype, b)),
        };
        sums.into_iter().zip(factors).map(add).collect()
    }

    fn compute_alone(&self, tile: &Tile) {
        let (code, [start, end]) = (tile.code, tile.depths);
        let lines = [LEFT, RIGHT].map(|operand| self.lines(tile, operand, code.index(0)));
        let sums = code.fold_all([start, end, code.index(1)], &self.zeros(code), |depth, sums| {
            self.accumulate(sums, [LEFT, RIGHT].map(|operand| self.load(tile, operand, &lines[operand], depth)))
        });
        self.store(tile, &sums, [code.index(0); 2]);
    }

    fn compute_staged(&self, tile: &Tile) {
        let (code, [start, end], side) = (tile.code, tile.depths, SIDE as u32);
        let place = [code.unit() / side, code.unit() % side];
        // The odd pitch spreads a column of the stage over the banks of shared memory.
        let pitch = self.tiling.span() + 1;
        let stages = [(); 2].map(|()| code.shared(code.working(self.result), 1, side * pitch));
        let loads = [LEFT, RIGHT].map(|operand| {
            let along_depth = code.word(self.lies_along_depth[operand]).ne(0);
            let (line, depth) = (along_depth.select(place[0], place[1]), along_depth.select(place[1], place[0]));
            (self.lines(tile, operand, line), depth, depth * pitch + line)
        });
        let sums = code.fold_all([start, end, code.index(side)], &self.zeros(code), |first, sums| {
            for (operand, (lines, depth, spot)) in loads.iter().enumerate() {
                let elements = self.load(tile, operand, lines, first + *depth);
                self.block(*spot).zip(elements).for_each(|(spot, element)| code.write(stages[operand], spot, element));
            }
            code.barrier();
            let sums = code.fold_all(code.up_to(code.index(side)), &sums, |depth, sums| {
                let staged = |operand: usize| {
                    self.block(depth * pitch + place[operand]).map(|spot| code.read(stages[operand], spot)).collect()
                };
                self.accumulate(sums, [staged(LEFT), staged(RIGHT)])
            });
            code.barrier();
            sums
        });
        self.store(tile, &sums, place);
    }

    fn store<'c>(&self, tile: &Tile<'c>, sums: &[Val<'c>], place: [Val<'c>; 2]) {
        let [rows, columns] =
            [LEFT, RIGHT].map(|side| Vec::from_iter(self.block(place[side]).map(|line| tile.result_line(side, line))));
        let cells = rows.iter().flat_map(|&row| columns.iter().map(move |&column| [row, column]));
        for (cell, &sum) in cells.zip(sums) {
            let (exists, offset) = tile.result_spot(cell);
            tile.code.when(exists, || tile.code.store(self.out, offset, tile.finish(cell, sum).settled(self.result)));
        }
    }
}
