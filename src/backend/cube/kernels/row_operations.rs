//! Softmax and the norms inside a region: what each learns of a row, and how its elements follow from that.

use super::rows::Row;
use crate::backend::cube::code::Val;
use crate::backend::kernels::{SINGLE, Table};
use crate::dtype::DType;
use crate::ir::{Heavy, Reduction};

/// The heavy operations that run inside regions.
#[derive(Clone, Copy, PartialEq)]
pub enum RowOperation {
    Softmax,
    LogSoftmax,
    Normalize,
    NormalizeGradient,
    RmsNormalize,
    RmsNormalizeGradient,
}

impl RowOperation {
    pub fn find(heavy: &Heavy, types: &[DType]) -> Option<Self> {
        static NAMES: Table<RowOperation> = Table(&[
            ("softmax", SINGLE, RowOperation::Softmax),
            ("log_softmax", SINGLE, RowOperation::LogSoftmax),
            ("normalize", SINGLE, RowOperation::Normalize),
            ("normalize_gradient", SINGLE, RowOperation::NormalizeGradient),
            ("rms_normalize", SINGLE, RowOperation::RmsNormalize),
            ("rms_normalize_gradient", SINGLE, RowOperation::RmsNormalizeGradient),
        ]);
        NAMES.find(heavy, types.iter().copied()).copied()
    }
}

#[derive(Clone, Copy)]
pub enum Statistics<'c> {
    Softmax {
        peak: Val<'c>,
        factor: Val<'c>,
    },
    LogSoftmax {
        peak: Val<'c>,
        log_sum: Val<'c>,
    },
    Normalize(Norm<'c>),
    /// The means of the gradient, and of its products with the normalised row.
    NormalizeGradient([Val<'c>; 2]),
    RmsNormalizeGradient {
        norm: Norm<'c>,
        projection: Val<'c>,
        is_masked: Val<'c>,
    },
}

/// As in `ops::range`, elements are first multiplied by a `factor` at which their squares fit.
#[derive(Clone, Copy)]
pub struct Norm<'c> {
    /// If the mean is taken off: the element nearest to 0, which is taken off before the factor, and the mean after it.
    centre: Option<[Val<'c>; 2]>,
    factor: Val<'c>,
    scale: Val<'c>,
}

impl<'c> Norm<'c> {
    fn measure(row: &Row<'c>, heavy: &Heavy, width: usize, is_centred: bool, x: impl Fn(Val<'c>) -> Val<'c>) -> Self {
        let (epsilon, count) = (heavy.attributes().number("epsilon"), count(row, width));
        let (origin, reach) = if is_centred {
            let (highest, lowest) = (row.max(width, &x), row.fold(Reduction::Min, DType::F32, width, &x));
            let origin = lowest.larger(0) + highest.smaller(0);
            (Some(origin), (highest - origin).larger(origin - lowest))
        } else {
            (None, row.max(width, |column| x(column).abs()))
        };
        let raised = if epsilon < 2f64.powi(-80) { 2f64.powi(80) } else { 1.0 };
        let small = reach.lt(2f64.powi(-40)).select(reach.like(raised), 1);
        let factor = reach.gt(2f64.powi(40)).select(reach.like(2f64.powi(-80)), small);
        let centre = origin.map(|origin| [origin, row.sum(width, |column| (x(column) - origin) * factor) / count]);
        let norm = Self { centre, factor, scale: factor };
        let squares = row.sum(width, |column| {
            let deviation = norm.deviation(x(column));
            deviation * deviation
        });
        Self { scale: (squares / count + factor * epsilon * factor).sqrt().recip(), ..norm }
    }

    fn deviation(self, x: Val<'c>) -> Val<'c> {
        self.centre.map_or_else(|| x * self.factor, |[origin, mean]| (x - origin) * self.factor - mean)
    }

    fn element(self, x: Val<'c>) -> Val<'c> {
        self.deviation(x) * self.scale
    }
}

fn count<'c>(row: &Row<'c>, width: usize) -> Val<'c> {
    (row.columns * width as u32).convert(DType::F32)
}

impl<'c> Statistics<'c> {
    /// `operands` gives so many of the first operands at a column, as vectors of `width`.
    pub fn measure(
        row: &Row<'c>,
        heavy: &Heavy,
        width: usize,
        operands: impl Fn(usize, Val<'c>) -> Vec<Val<'c>>,
    ) -> Self {
        let x = |column| operands(1, column)[0];
        let mean_of = |term: &dyn Fn([Val<'c>; 2]) -> Val<'c>| {
            let pair = |column| {
                let pair = operands(2, column);
                term([pair[0], pair[1]])
            };
            row.sum(width, pair) / count(row, width)
        };
        match RowOperation::find(heavy, &[]).expect("the graph is legal") {
            operation @ (RowOperation::Softmax | RowOperation::LogSoftmax) => {
                let peak = row.max(width, x);
                let sum = row.sum(width, |column| (x(column) - peak).exp());
                match operation {
                    RowOperation::Softmax => Self::Softmax { peak, factor: sum.recip() },
                    _ => Self::LogSoftmax { peak, log_sum: sum.log() },
                }
            }
            RowOperation::Normalize => Self::Normalize(Norm::measure(row, heavy, width, true, x)),
            RowOperation::RmsNormalize => Self::Normalize(Norm::measure(row, heavy, width, false, x)),
            RowOperation::NormalizeGradient => {
                Self::NormalizeGradient([row.sum(width, x) / count(row, width), mean_of(&|[gradient, y]| gradient * y)])
            }
            RowOperation::RmsNormalizeGradient => {
                // The scale that it is given may have left the range of `f32`.
                let norm = Norm::measure(row, heavy, width, false, |column| operands(2, column)[1]);
                let projection = mean_of(&|[gradient, x]| gradient * norm.element(x));
                Self::RmsNormalizeGradient {
                    norm,
                    projection,
                    is_masked: row.max(width, |column| x(column).abs()).eq(0),
                }
            }
        }
    }

    /// The result at a column where the operands are `x`.
    pub fn element(self, x: &[Val<'c>]) -> Val<'c> {
        match self {
            Self::Softmax { peak, factor } => (x[0] - peak).exp() * factor,
            Self::LogSoftmax { peak, log_sum } => x[0] - peak - log_sum,
            Self::Normalize(norm) => norm.element(x[0]),
            Self::NormalizeGradient([mean, projection]) => (x[0] - mean - x[1] * projection) * x[2],
            // A row that was masked out afterwards passes no NaN back.
            Self::RmsNormalizeGradient { norm, projection, is_masked } => {
                (!is_masked).select((x[0] - norm.element(x[1]) * projection) * norm.scale * norm.factor, 0)
            }
        }
    }

    /// The second result of a norm.
    pub fn scale(self) -> Val<'c> {
        let Self::Normalize(norm) = self else { unreachable!("only norms have a second result") };
        norm.scale * norm.factor
    }
}
