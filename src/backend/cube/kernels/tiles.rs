//! The tiled kernel for sums of products. Each unit keeps a square block of sums in registers.

use super::image::Image;
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Point, Program, Walk};
use crate::dtype::DType;
use crate::ir::{Binary, Unary};

/// The arrays for which a product's axes have strides. The last two are a pixel's coordinates in the right operand.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const OUT: usize = 2;
pub const BIAS: usize = 3;
pub const ROW: usize = 4;
pub const COLUMN: usize = 5;

/// The units along each side of a cube that stages its operands, and the depth that it stages at once.
pub const SIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Whether a cube loads a tile's operands together, into shared memory. If not, each unit has a tile to itself.
    pub is_staged: bool,
    /// The sums along each side of a unit's block.
    pub block: usize,
}

impl Tiling {
    fn side(self) -> usize {
        if self.is_staged { SIDE } else { 1 }
    }

    /// The rows, and the columns, of a tile.
    pub fn span(self) -> usize {
        self.side() * self.block
    }

    /// The units that work on a tile.
    pub fn units(self) -> usize {
        self.side() * self.side()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// That of the sums, and that of the array which they go to.
    pub dtype: DType,
    pub result: DType,
    pub tiling: Tiling,
    pub operands: [Slot; 2],
    pub out: Slot,
    pub bias: Option<Slot>,
    pub addend: Option<Slot>,
    pub relu: bool,
    pub image: Option<Image>,
    /// The batch, the rows, the columns and the depth.
    pub walks: [Walk; 4],
    pub lens: [Word; 4],
    /// The number of tiles down and across.
    pub tiles: [Word; 2],
    /// The depth of each part of a split sum, and the distance between their results.
    pub part: [Word; 2],
    /// For each operand, whether neighbours in memory are neighbours in depth.
    pub lies_along_depth: [Word; 2],
}

impl Program for Tiles {
    fn write(&self, code: &Code) {
        if self.tiling.is_staged {
            let cubes = code.word(Word::TASKS) / code.units();
            code.when(code.cube().lt(cubes), || Tile::new(self, code, code.cube()).compute_staged());
        } else {
            code.each(|task| Tile::new(self, code, task).compute_alone());
        }
    }
}

struct Tile<'c> {
    kernel: &'c Tiles,
    code: &'c Code<'c>,
    batch: Point<'c>,
    /// The first row and the first column.
    corner: [Val<'c>; 2],
    part: Val<'c>,
    /// Where this part of the sum starts and ends.
    depths: [Val<'c>; 2],
}

/// One axis's share in finding an element of an operand.
struct Share<'c> {
    exists: Val<'c>,
    offset: Val<'c>,
    pixel: Option<[Val<'c>; 2]>,
}

impl<'c> Tile<'c> {
    fn new(kernel: &'c Tiles, code: &'c Code, index: Val<'c>) -> Self {
        let ([down, across], batches) = (kernel.tiles.map(|own| code.word(own)), code.word(kernel.lens[0]));
        let (line, chunk) = (index / across, code.word(kernel.part[0]));
        let (matrix, span) = (line / down, kernel.tiling.span() as u32);
        let part = matrix / batches;
        Self {
            kernel,
            code,
            batch: kernel.walks[0].at(code, matrix % batches),
            corner: [line % down * span, index % across * span],
            part,
            depths: [part * chunk, (part * chunk + chunk).smaller(code.word(kernel.lens[3]))],
        }
    }

    fn share(&self, operand: usize, walk: usize, position: Val<'c>, end: Val<'c>) -> Share<'c> {
        let point = self.kernel.walks[walk].at(self.code, position);
        let is_image = operand == RIGHT && self.kernel.image.is_some();
        let pixel = is_image.then(|| [point.offset(ROW), point.offset(COLUMN)]);
        Share { exists: position.lt(end), offset: point.offset(operand), pixel }
    }

    /// The rows of the left operand, or the columns of the right, that a unit loads.
    fn lines(&self, operand: usize, first: Val<'c>) -> Vec<Share<'c>> {
        let (end, start) = (self.code.word(self.kernel.lens[1 + operand]), self.batch.offset(operand));
        let line = |position| {
            let share = self.share(operand, 1 + operand, position, end);
            Share { offset: share.offset + start, ..share }
        };
        self.block(self.corner[operand] + first).map(line).collect()
    }

    /// A unit's positions along one side. In a cube they interleave with those of its neighbours.
    fn block(&self, first: Val<'c>) -> impl Iterator<Item = Val<'c>> + use<'c> {
        let tiling = self.kernel.tiling;
        (0..tiling.block).map(move |index| first + (index * tiling.side()) as u32)
    }

    /// The elements of some lines at one depth. Those that do not exist are zero.
    fn load(&self, operand: usize, lines: &[Share<'c>], depth: Val<'c>) -> Vec<Val<'c>> {
        let deep = self.share(operand, 3, depth, self.depths[1]);
        let element = |line: &Share<'c>| {
            let (mut exists, mut offset) = (line.exists & deep.exists, line.offset + deep.offset);
            if let (Some(image), Some(a), Some(b)) = (&self.kernel.image, line.pixel, deep.pixel) {
                let pixel = image.locate(self.code, [a[0] + b[0], a[1] + b[1]]);
                (exists, offset) = (exists & pixel.0, offset + pixel.1);
            }
            self.code.load_if(exists, self.kernel.operands[operand], offset)
        };
        lines.iter().map(element).collect()
    }

    fn zeros(&self) -> Vec<Val<'c>> {
        vec![self.code.integer(self.code.working(self.kernel.dtype), 0); self.kernel.tiling.block.pow(2)]
    }

    fn accumulate(&self, sums: Vec<Val<'c>>, [left, right]: [Vec<Val<'c>>; 2]) -> Vec<Val<'c>> {
        let dtype = self.kernel.dtype;
        let products = left.iter().flat_map(|a| right.iter().map(move |&b| a.binary(Binary::Mul, dtype, b)));
        sums.into_iter().zip(products).map(|(sum, product)| sum.binary(Binary::Add, dtype, product)).collect()
    }

    fn compute_alone(&self) {
        let (code, [start, end]) = (self.code, self.depths);
        let lines = [LEFT, RIGHT].map(|operand| self.lines(operand, code.index(0)));
        let sums = code.fold_all([start, end, code.index(1)], &self.zeros(), |depth, sums| {
            self.accumulate(sums, [LEFT, RIGHT].map(|operand| self.load(operand, &lines[operand], depth)))
        });
        self.store(&sums, [code.index(0); 2]);
    }

    fn compute_staged(&self) {
        let (code, [start, end], side) = (self.code, self.depths, SIDE as u32);
        let place = [code.unit() / side, code.unit() % side];
        // The odd pitch spreads a column of the stage over the banks of shared memory.
        let pitch = self.kernel.tiling.span() as u32 + 1;
        let stages = [(); 2].map(|()| code.shared(code.working(self.kernel.dtype), side * pitch));
        let loads = [LEFT, RIGHT].map(|operand| {
            let along_depth = code.word(self.kernel.lies_along_depth[operand]).ne(0);
            let (line, depth) = (along_depth.select(place[0], place[1]), along_depth.select(place[1], place[0]));
            (self.lines(operand, line), depth, depth * pitch + line)
        });
        let sums = code.fold_all([start, end, code.index(side)], &self.zeros(), |first, sums| {
            for (operand, (lines, depth, spot)) in loads.iter().enumerate() {
                let elements = self.load(operand, lines, first + *depth);
                self.block(*spot).zip(elements).for_each(|(spot, element)| code.write(stages[operand], spot, element));
            }
            code.barrier();
            let sums = code.fold_all(code.up_to(code.index(side)), &sums, |depth, sums| {
                let staged = |own: usize| {
                    self.block(depth * pitch + place[own]).map(|spot| code.read(stages[own], spot)).collect()
                };
                self.accumulate(sums, [staged(LEFT), staged(RIGHT)])
            });
            code.barrier();
            sums
        });
        self.store(&sums, place);
    }

    fn store(&self, sums: &[Val<'c>], place: [Val<'c>; 2]) {
        let Self { kernel, code, .. } = *self;
        let [rows, columns] = [0, 1].map(|side| {
            let line = |position: Val<'c>| {
                let point = kernel.walks[1 + side].at(code, position);
                (position.lt(code.word(kernel.lens[1 + side])), point.offset(OUT), point.offset(BIAS))
            };
            self.block(self.corner[side] + place[side]).map(line).collect::<Vec<_>>()
        });
        let (start, first_bias) =
            (self.batch.offset(OUT) + self.part * code.word(kernel.part[1]), self.batch.offset(BIAS));
        let cells = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
        for ((row, column), &sum) in cells.zip(sums) {
            code.when(row.0 & column.0, || {
                let at = start + row.1 + column.1;
                let sum = kernel.bias.map_or(sum, |bias| sum + code.load(bias, first_bias + row.2 + column.2));
                let sum = kernel.addend.map_or(sum, |addend| sum + code.load(addend, at));
                let sum = if kernel.relu { sum.unary(Unary::Relu) } else { sum };
                code.store(kernel.out, at, sum.settled(kernel.result));
            });
        }
    }
}
