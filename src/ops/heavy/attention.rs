//! Scaled dot-product attention.

use super::softmax::shifted;
use super::{gradient_kernel, sizeless};
use crate::backend::host_kernels;
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Op, Order, Precision, Signature, Type, Types};
use crate::ops::where_;
use crate::shape::guards::equal;
use crate::shape::{AxisList, Dim, Size};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients, heavy};
use crate::tensor::{Tensor, apply, make};
use smallvec::smallvec;

/// Heads inside positions, as the projections on either side have them.
const ORDER: Order = Order::Axes([0, 2, 1, 3]);

/// Takes queries, keys, values and perhaps an additive mask, each `[batch, heads, _, _]`, and with dropout a random state.
/// It gives the mixed values, and two numbers for each query: its largest score, and the reciprocal of the sum of
/// `exp(score - largest)`. Their log-sum-exp would lose the second to a large first.
#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub scale: f64,
    /// The last query sees every key, and each earlier one sees one fewer.
    pub causal: bool,
    /// With `causal`, the most keys that a query sees: the last ones.
    pub window: Option<u64>,
    pub dropout: Option<Dropout>,
}

/// Zeroes each weight whose number in what [`Op::Random`] gives for `stream` is below the probability.
#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub probability: f64,
    pub stream: u64,
}

impl Dropout {
    /// Of the elements that stay.
    pub fn factor(probability: f64) -> f64 {
        if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 }
    }
}

impl Attention {
    /// For queries, keys and values that are multiplied along so many times their features.
    fn count(&self, [q, k, v]: [&AxisList; 3], [deep, wide]: [usize; 2]) -> u64 {
        let (queries, keys) = (q[2] as u64, k[2] as u64);
        let hidden = if self.causal { queries.min(keys) * queries.min(keys).saturating_sub(1) / 2 } else { 0 };
        let seen = (queries * keys - hidden).min(self.window.map_or(u64::MAX, |window| window.saturating_mul(queries)));
        2 * (q[0] * q[1]) as u64 * seen * (deep * q[3] + wide * v[3]) as u64
    }

    fn mask<'a, T>(&self, operands: &'a [T]) -> Option<&'a T> {
        operands[..operands.len() - self.dropout.iter().len()].get(3)
    }

    /// Each row of a batch has its own random state.
    fn merged(&self, definition: impl Definition, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        if self.dropout.is_some() { Ok(None) } else { batch.merged(definition, batch.operands.len()) }
    }
}

impl Signature for Attention {
    host_kernels!(&ATTENTION);
    sizeless!();

    fn name(&self) -> &'static str {
        "attention"
    }

    fn attributes(&self) -> Attributes {
        let number = |number| Attribute::Number(Number::Float(number));
        let mut attributes =
            Attributes::from([("scale", number(self.scale)), ("causal", Attribute::Flag(self.causal))]);
        attributes.0.extend(self.window.map(|window| ("window", Attribute::Count(window))));
        if let Some(Dropout { probability, stream }) = self.dropout {
            let factor = number(Dropout::factor(probability));
            attributes.0.extend([
                ("dropout", number(probability)),
                ("factor", factor),
                ("stream", Attribute::Count(stream)),
            ]);
        }
        attributes
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let [q, k, v] = [0, 1, 2].map(|position| operands[position]);
        let (depth, key_depth, keys, values) = (&q.shape[3], &k.shape[3], &k.shape[2], &v.shape[2]);
        ensure!(equal(depth, key_depth), Shape, "queries have {depth} features but keys have {key_depth}");
        ensure!(equal(keys, values), Shape, "there are {keys} keys but {values} values");
        let per_query = |dtype, features| Type { dtype, ..q.resized(3, features) };
        Ok(smallvec![per_query(precision.result, v.shape[3].clone()), per_query(precision.accumulator, Size::Const(2))])
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        self.count([0, 1, 2].map(|position| &operands[position]), [1, 1])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        ORDER
    }
}

impl Definition for Attention {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (q, k) = (&operands[0], &operands[1]);
        let mut scores = q.matmul(&k.t()) * self.scale;
        if let Some(mask) = self.mask(operands) {
            scores += mask;
        }
        if self.causal {
            let count = |len: Dim| make(Op::Iota(len.size()?), q.device());
            let (keys, last_seen) = (count(k.dim(2))?, (count(q.dim(2))? + (k.dim(2) - q.dim(2))).unsqueeze(1));
            let is_far = self.window.map(|window| (&last_seen - &keys).ge(window.min(i32::MAX as u64)));
            scores = scores.masked_fill(
                &is_far.into_iter().fold(keys.gt(last_seen), |hidden, far| hidden | far),
                f64::NEG_INFINITY,
            );
        }
        let powers = shifted(&scores)?.exp();
        let total = powers.sum_keepdim(-1);
        // A query that sees no key takes nothing.
        let mut weights = &powers / where_(&total.eq(0), 1, &total);
        if let Some((Dropout { probability, stream }, state)) = self.dropout.zip(operands.last()) {
            let draws = apply(Op::Random { stream, shape: weights.ty()?.shape.clone() }, &[state])?;
            weights = where_(&draws.ge(probability), weights * Dropout::factor(probability), 0);
        }
        Ok(Some(vec![weights.matmul(&operands[2])]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        // The kernels give nothing for a mask.
        if !step.can_use_kernels() || self.mask(step.wanted) == Some(&true) {
            return Ok(None);
        }
        let g = step.gradient(0);
        let operands = Vec::from_iter([&g].into_iter().chain(step.results).chain(step.operands));
        Ok(Some(heavy(AttentionGradient(*self), g.dtype().widened(), &operands)?.into_iter().map(Some).collect()))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        self.merged(*self, batch)
    }
}

/// From the gradient, the two results and the operands, to the gradients of queries, keys and values.
#[derive(Clone, Copy)]
pub(crate) struct AttentionGradient(pub Attention);

impl Signature for AttentionGradient {
    host_kernels!(&ATTENTION);
    sizeless!();

    fn name(&self) -> &'static str {
        "attention_gradient"
    }

    fn attributes(&self) -> Attributes {
        self.0.attributes()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        Ok(operands[3..6].iter().map(|ty| Type::new(precision.result, &ty.shape)).collect())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        self.0.count([3, 4, 5].map(|position| &operands[position]), [3, 2])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        ORDER
    }
}

gradient_kernel!(AttentionGradient, |self, batch| self.0.merged(*self, batch));
