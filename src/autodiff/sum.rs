//! Adds up the gradient of one tensor. Half precision is added in `f32`. Gradients of slices and look-ups wait until the
//! total is needed, because spreading each over the whole tensor would take time by their number times its size.

use crate::error::Result;
use crate::ir::{Op, Span};
use crate::ops::concat;
use crate::tensor::replay::zeros;
use crate::tensor::trace::as_recorded;
use crate::tensor::{Tensor, apply};

#[derive(Clone, Default)]
pub(crate) struct Sum {
    dense: Option<Tensor>,
    slices: Vec<Slice>,
    /// The positions that `slices` cover, each as often as it comes.
    covered: i64,
    lookups: Vec<Lookup>,
}

#[derive(Clone)]
struct Slice {
    axis: usize,
    start: i64,
    end: i64,
    gradient: Tensor,
}

#[derive(Clone)]
struct Lookup {
    /// What adds its gradient to the whole.
    op: Op,
    indices: Tensor,
    gradient: Tensor,
}

impl Sum {
    pub fn add(&mut self, gradient: Tensor) -> Result<()> {
        let sum = self.dense.take().map_or_else(|| gradient.clone(), |sum| sum.widened() + gradient.widened());
        self.dense = Some(sum.into_checked()?);
        Ok(())
    }

    /// Adds the gradient of a slice of `whole`.
    pub fn add_slice(&mut self, whole: &Tensor, span: &Span, gradient: Tensor) -> Result<()> {
        let (axis, size) = whole.axis(span.axis)?;
        let (Some(start), Some(len @ 1..), 1) = (span.start.constant(), span.len.constant(), span.step) else {
            return self.add(apply(Op::Unslice(Span { len: size, ..span.clone() }), &[&gradient])?);
        };
        self.slices.push(Slice { axis, start, end: start + len, gradient });
        self.covered += len;
        // Slices that overlap could otherwise take far more memory than the whole.
        if self.covered > as_recorded(&size) { self.join_slices(whole) } else { Ok(()) }
    }

    /// Adds the gradient of a look-up. `op` is `IndexAdd` or `ScatterAdd`.
    pub fn add_lookup(&mut self, op: Op, indices: Tensor, gradient: &Tensor) {
        self.lookups.push(Lookup { op, indices, gradient: gradient.widened() });
    }

    /// The indices and the gradients of rows of `table`, if it has only been used to look those up.
    pub fn rows(&self, table: &Tensor) -> Option<(Tensor, Tensor)> {
        let are_rows = self.lookups.iter().all(|lookup| lookup.op == Op::IndexAdd(0));
        (are_rows && self.dense.is_none() && self.slices.is_empty()).then(|| match &self.lookups[..] {
            [] => (table.counting(0), table.zeros_shaped((0, table.dim(1))).widened()),
            lookups => join_lookups(lookups),
        })
    }

    /// The gradient of `whole`. If that has half precision, this may have either that or `f32`.
    pub fn total(mut self, whole: &Tensor) -> Result<Tensor> {
        self.join_slices(whole)?;
        let mut total = self.dense.map_or_else(|| wide_zeros(whole), Ok)?;
        for alike in self.lookups.chunk_by(|a, b| a.op == b.op) {
            let (indices, gradient) = join_lookups(alike);
            total = apply(alike[0].op.clone(), &[&total.widened(), &indices, &gradient])?;
        }
        Ok(total)
    }

    /// Lays the slices side by side, in as few layers as their overlaps allow, and adds each layer.
    fn join_slices(&mut self, whole: &Tensor) -> Result<()> {
        let mut slices = std::mem::take(&mut self.slices);
        self.covered = 0;
        let place = |slice: &Slice| (slice.axis, slice.start, slice.end);
        slices.sort_by_key(place);
        slices.dedup_by(|next, kept| {
            let is_same = place(next) == place(kept);
            if is_same {
                kept.gradient = kept.gradient.widened() + next.gradient.widened();
            }
            is_same
        });
        let mut layers = Vec::<Vec<Slice>>::new();
        for slice in slices {
            let follows = |last: &Slice| last.axis == slice.axis && last.end <= slice.start;
            match layers.iter_mut().find(|layer| layer.last().is_some_and(follows)) {
                Some(layer) => layer.push(slice),
                None => layers.push(vec![slice]),
            }
        }
        layers.iter().try_for_each(|layer| self.add(spread(layer, whole)?))
    }
}

/// Zeros in the shape of `x`, and in the type in which its gradient is added up.
pub(crate) fn wide_zeros(x: &Tensor) -> Result<Tensor> {
    let mut ty = x.ty()?.into_owned();
    ty.dtype = ty.dtype.widened();
    zeros(ty, x.device())
}

fn joined(parts: Vec<Tensor>, axis: usize) -> Tensor {
    if let [only] = &parts[..] { only.clone() } else { concat(&parts, axis) }
}

/// They have one `op`.
fn join_lookups(lookups: &[Lookup]) -> (Tensor, Tensor) {
    let (indices, gradients) = lookups.iter().map(|lookup| (lookup.indices.clone(), lookup.gradient.clone())).unzip();
    match lookups[0].op {
        Op::ScatterAdd(axis) => (joined(indices, axis), joined(gradients, axis)),
        Op::IndexAdd(axis) => (joined(indices, 0), joined(gradients, axis)),
        _ => unreachable!("nothing else adds at indices"),
    }
}

/// Slices of one axis, in order and apart, with zeros between and around them.
fn spread(layer: &[Slice], whole: &Tensor) -> Result<Tensor> {
    let (&Slice { axis, start, .. }, mut parts) = (&layer[0], Vec::new());
    let mut end = start;
    for slice in layer {
        if slice.start > end {
            parts.push(zeros(slice.gradient.ty()?.resized(axis, (slice.start - end).into()), whole.device())?);
        }
        parts.push(slice.gradient.clone());
        end = slice.end;
    }
    let (joined, len) = (joined(parts, axis), whole.axis(axis)?.1);
    if len.constant() == Some(end - start) {
        return Ok(joined);
    }
    apply(Op::Unslice(Span { axis, start: start.into(), step: 1, len }), &[&joined])
}
