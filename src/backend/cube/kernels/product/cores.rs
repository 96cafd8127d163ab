//! Sums of half-precision products on tensor cores, with the epilogue in the same kernel.

use super::contraction::{Contraction, LEFT, RIGHT, Tile};
use crate::backend::cube::code::{Code, PLANE, SQUARE, Side, Square, Val};
use crate::backend::cube::kernels::stage::{Reader, Sink, Stage, sweep};
use crate::backend::cube::launch::Program;
use crate::dtype::DType;

/// The depth that a cube stages at once.
pub const STEP: u32 = 32;
/// The rows of tiles in a band, whose operands stay in the second-level cache.
const BAND: u32 = 8;

/// How a cube covers its tile, down and across. The result's neighbours in memory lie across.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub name: &'static str,
    planes: [u32; 2],
    /// For each plane.
    squares: [u32; 2],
}

impl Shape {
    pub const ALL: [Self; 4] = [
        Self { name: "mma 128x128", planes: [2, 4], squares: [4, 2] },
        Self { name: "mma 32x64", planes: [1, 4], squares: [2, 1] },
        Self { name: "mma 64x128", planes: [2, 2], squares: [2, 4] },
        Self { name: "mma 128x256", planes: [2, 4], squares: [4, 4] },
    ];

    pub fn planes(self) -> u32 {
        self.planes[0] * self.planes[1]
    }

    pub fn spans(self) -> [u32; 2] {
        [0, 1].map(|side| self.planes[side] * self.squares[side] * SQUARE)
    }

    pub fn shared_bytes(self) -> usize {
        self.spans().map(|span| Stage::bytes(span * STEP)).iter().sum()
    }

    /// Whether it leaves the registers for loading elements one by one.
    pub fn can_gather(self) -> bool {
        self.squares[0] * self.squares[1] <= 8
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cores {
    pub dtype: DType,
    pub shape: Shape,
    /// The operands whose lines go down and across a cube.
    pub sides: [usize; 2],
    pub out: Sink,
    pub operands: [Reader; 2],
    /// For each operand, whether neighbours in memory are neighbours in depth. Its stage keeps that order.
    pub lies_along_depth: [bool; 2],
    pub product: Contraction,
}

impl Program for Cores {
    fn write(&self, code: &Code) {
        code.each_cube(|cube| self.compute(&Tile::new(&self.product, code, cube, BAND)));
    }
}

impl Cores {
    /// A line and a depth as a row and a column of an operand's stage, or the other way round.
    fn staged<T>(&self, operand: usize, [line, depth]: [T; 2]) -> [T; 2] {
        if self.lies_along_depth[operand] { [line, depth] } else { [depth, line] }
    }

    fn compute<'c>(&self, tile: &Tile<'c>) {
        let (code, Shape { planes, squares, .. }) = (tile.code, self.shape);
        let stages = [LEFT, RIGHT].map(|operand| {
            let [rows, columns] = self.staged(operand, [self.product.spans[operand], STEP]);
            Stage::new(code, rows, columns)
        });
        let load = |operand: usize, first: Val<'c>| {
            let vector = |[row, column]: [Val<'c>; 2]| {
                self.operands[operand].load(code, |at| {
                    let [line, depth] = self.staged(operand, [row, column + at]);
                    tile.spot(tile.line(operand, line), tile.depth(operand, first + depth))
                })
            };
            stages[operand].places().into_iter().map(vector).collect()
        };
        let plane = code.unit() / PLANE;
        let plane = [plane / planes[1], plane % planes[1]];
        // The first line of each of this plane's squares.
        let corners =
            [0, 1].map(|side| Vec::from_iter((0..squares[side]).map(|at| (plane[side] * squares[side] + at) * SQUARE)));

        let zeros = vec![code.float(DType::F32, 0.0); (8 * squares[0] * squares[1]) as usize];
        let sums = sweep(&stages, (tile.depths, STEP), load, &zeros, |_, copy, mut sums| {
            for depth in (0..STEP).step_by(SQUARE as usize) {
                let [down, across] = [0, 1].map(|side| {
                    let operand = self.sides[side];
                    let square = |&line: &Val<'c>| -> Square {
                        let corner = self.staged(operand, [line, code.index(depth)]);
                        stages[operand].square(
                            copy,
                            corner,
                            [Side::Left, Side::Right][side],
                            !self.lies_along_depth[operand],
                        )
                    };
                    Vec::from_iter(corners[side].iter().map(square))
                });
                code.multiply(self.dtype, &down, &across, &mut sums);
            }
            sums
        });

        let [rows, columns] = [0, 1].map(|side| {
            // A lane has two rows of a square, and two pairs of columns.
            let lines = |&corner: &Val<'c>| {
                [0, 1].map(|half| {
                    let first = corner + code.pair_place(half * (1 + side))[side];
                    Vec::from_iter((0..=side as u32).map(|at| tile.result_line(self.sides[side], first + at)))
                })
            };
            Vec::from_iter(corners[side].iter().map(lines))
        });
        let squares = rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns)));
        for ((rows, columns), sums) in squares.zip(sums.chunks(8)) {
            for (pair, sums) in sums.chunks(2).enumerate() {
                let cells = [0, 1].map(|at| [rows[pair % 2][0], columns[pair / 2][at]]);
                self.out.store(code, cells.map(|cell| tile.result_spot(cell)), |at| tile.finish(cells[at], sums[at]));
            }
        }
    }
}
