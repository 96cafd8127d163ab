//! Weighted sums of slices along one axis, as every interpolation is.

use super::{apply, elements, sizeless};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Order, Precision, Signature, Type, Types};
use crate::shape::AxisList;
use crate::shape::guards::all_equal;
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, Gradients, Row, Step};

/// Up to so many taps, adding their terms one by one is cheaper than holding them all.
const FEW_TAPS: i64 = 4;

/// Takes `i64` positions and their weights, both `[taps, new size]`, and then the tensor. A weight of 0 takes nothing from
/// its element, even NaN.
#[derive(Clone, Copy)]
pub(crate) struct Resample {
    pub axis: usize,
}

impl Signature for Resample {
    sizeless!();

    fn name(&self) -> &'static str {
        "resample"
    }

    fn attributes(&self) -> Attributes {
        [("axis", Attribute::Count(self.axis as u64))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (positions, weights, x) = (operands[0], operands[1], operands[2]);
        let are_taps = positions.dtype == DType::I64 && positions.rank() == 2 && weights.dtype.is_float();
        let fits =
            are_taps && all_equal(&positions.shape, &weights.shape) && x.dtype.is_float() && self.axis < x.rank();
        ensure!(fits, Shape, "cannot resample axis {} of {x} at {positions} with the weights {weights}", self.axis);
        Ok([Type::new(precision.result, &x.resized(self.axis, positions.shape[1].clone()).shape)].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * operands[0][0] as u64 * elements(&results[0])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::LikeLastOperand
    }
}

impl Definition for Resample {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (positions, x, axis) = (&operands[0], &operands[2], self.axis);
        let weights = operands[1].with_trailing_axes(x.rank().saturating_sub(axis + 1));
        let term = |tap: i64| weights.select(0, tap).chain(x.index_select(axis, &positions.select(0, tap)));
        Ok(Some(vec![match positions.ty()?.shape[0].constant() {
            Some(taps @ 1..=FEW_TAPS) => (1..taps).fold(term(0), |sum, tap| sum + term(tap)),
            _ => weights.chain(x.index_select(axis, positions)).sum(axis),
        }]))
    }

    fn gradient(&self, _: &Step) -> Result<Option<Gradients>> {
        Ok(None)
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        let [Row::Shared(positions), Row::Shared(weights), Row::Each(x)] = batch.operands else { return Ok(None) };
        Ok(Some(vec![apply(Self { axis: self.axis + 1 }, batch.heavy.precision.result, &[positions, weights, x])?]))
    }
}
