//! The arguments of a sum of products, and how its kernels find the elements of a tile.

use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::kernels::image::Image;
use crate::backend::cube::kernels::stage::Spot;
use crate::backend::cube::launch::{Point, Walk};
use crate::ir::Unary;

/// The arrays for which a product's axes have strides. The last two are a pixel's coordinates in the right operand.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const OUT: usize = 2;
pub const BIAS: usize = 3;
pub const ROW: usize = 4;
pub const COLUMN: usize = 5;

/// Of the walks, the lengths and the spaces, this is the depth's. An operand's lines are at its own number plus 1.
pub const DEPTH: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contraction {
    pub bias: Option<Slot>,
    pub addend: Option<Slot>,
    pub relu: bool,
    pub image: Option<Image>,
    /// The batch, the rows, the columns and the depth.
    pub walks: [Walk; 4],
    pub lens: [Word; 4],
    /// The rows and the columns of a tile.
    pub spans: [u32; 2],
    /// The number of tiles down and across.
    pub tiles: [Word; 2],
    /// The depth of each part of a split sum, and the distance between their results.
    pub part: [Word; 2],
}

pub struct Tile<'c> {
    product: &'c Contraction,
    pub code: &'c Code<'c>,
    batch: Point<'c>,
    /// The first row and the first column.
    corner: [Val<'c>; 2],
    part: Val<'c>,
    /// Where this part of the sum starts and ends.
    pub depths: [Val<'c>; 2],
}

/// One axis's share in finding an element of an operand.
#[derive(Clone, Copy)]
pub struct Share<'c> {
    exists: Val<'c>,
    offset: Val<'c>,
    pixel: Option<[Val<'c>; 2]>,
}

/// A row or a column of the result.
#[derive(Clone, Copy)]
pub struct Line<'c> {
    exists: Val<'c>,
    offset: Val<'c>,
    bias: Val<'c>,
}

impl<'c> Tile<'c> {
    /// Consecutive tiles go down a band of so many rows of them, so that those which run together share both operands.
    pub fn new(product: &'c Contraction, code: &'c Code, index: Val<'c>, band: u32) -> Self {
        let ([down, across], batches) = (product.tiles.map(|count| code.word(count)), code.word(product.lens[0]));
        let (matrix, tile, chunk) = (index / (down * across), index % (down * across), code.word(product.part[0]));
        let top = tile / (across * band) * band;
        let (height, rest) = ((down - top).smaller(band), tile - top * across);
        let part = matrix / batches;
        Self {
            product,
            code,
            batch: product.walks[0].at(code, matrix % batches),
            corner: [(top + rest % height) * product.spans[0], rest / height * product.spans[1]],
            part,
            depths: [part * chunk, (part * chunk + chunk).smaller(code.word(product.lens[DEPTH]))],
        }
    }

    fn share(&self, operand: usize, walk: usize, position: Val<'c>, end: Val<'c>) -> Share<'c> {
        let point = self.product.walks[walk].at(self.code, position);
        let is_image = operand == RIGHT && self.product.image.is_some();
        let pixel = is_image.then(|| [point.offset(ROW), point.offset(COLUMN)]);
        Share { exists: position.lt(end), offset: point.offset(operand), pixel }
    }

    /// The tile's row of the left operand, or its column of the right.
    pub fn line(&self, operand: usize, line: Val<'c>) -> Share<'c> {
        let end = self.code.word(self.product.lens[1 + operand]);
        let share = self.share(operand, 1 + operand, self.corner[operand] + line, end);
        Share { offset: share.offset + self.batch.offset(operand), ..share }
    }

    pub fn depth(&self, operand: usize, depth: Val<'c>) -> Share<'c> {
        self.share(operand, DEPTH, depth, self.depths[1])
    }

    /// The element of an operand in a line, at a depth.
    pub fn spot(&self, line: Share<'c>, depth: Share<'c>) -> Spot<'c> {
        let (exists, offset) = (line.exists & depth.exists, line.offset + depth.offset);
        let (Some(image), Some(a), Some(b)) = (&self.product.image, line.pixel, depth.pixel) else {
            return (exists, offset);
        };
        let pixel = image.locate(self.code, [a[0] + b[0], a[1] + b[1]]);
        (exists & pixel.0, offset + pixel.1)
    }

    /// The tile's line of the result that comes from this line of an operand.
    pub fn result_line(&self, operand: usize, line: Val<'c>) -> Line<'c> {
        let (Self { product, code, .. }, position) = (self, self.corner[operand] + line);
        let point = product.walks[1 + operand].at(code, position);
        let (mut offset, mut bias) = (point.offset(OUT), point.offset(BIAS));
        if operand == LEFT {
            offset = offset + self.batch.offset(OUT) + self.part * code.word(product.part[1]);
            bias = bias + self.batch.offset(BIAS);
        }
        Line { exists: position.lt(code.word(product.lens[1 + operand])), offset, bias }
    }

    pub fn result_spot(&self, [a, b]: [Line<'c>; 2]) -> Spot<'c> {
        (a.exists & b.exists, a.offset + b.offset)
    }

    /// Applies the epilogue to the sum of an element that exists.
    pub fn finish(&self, [a, b]: [Line<'c>; 2], sum: Val<'c>) -> Val<'c> {
        let Self { product, code, .. } = *self;
        let sum = product.bias.map_or(sum, |bias| sum + code.load(bias, a.bias + b.bias));
        let sum = product.addend.map_or(sum, |addend| sum + code.load(addend, a.offset + b.offset));
        if product.relu { sum.unary(Unary::Relu) } else { sum }
    }
}
