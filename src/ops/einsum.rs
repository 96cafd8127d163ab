//! Sums of products in Einstein's notation, as permutations around matrix products.

use super::operand::{broadcast, expand, promote};
use crate::error::{Result, ensure, error};
use crate::shape::guards::equal;
use crate::shape::{Size, Sizes, product};
use crate::tensor::{Tensor, operation};
use std::borrow::Borrow;

/// A letter's code, or below 0 an axis of `...`, counted from the last.
type Label = i32;

#[derive(Clone)]
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// Multiplies the operands, whose axes the equation names by letters, and sums over the letters that are not after its
/// `->`. Without an arrow the result has the letters that come once, in the order of their codes. `...` stands for
/// any other axes, a letter that comes twice in one operand takes a diagonal, and axes of size 1 broadcast.
///
/// Operands are multiplied from left to right, so put those first whose product is small.
///
/// ```
/// # use sporecast::prelude::*;
/// let (queries, keys) = (Tensor::ones([2, 5, 8]), Tensor::ones([2, 7, 8]));
/// assert_eq!(ops::einsum("bqd,bkd->bqk", &[queries, keys]).shape().to_vec(), [2, 5, 7]);
/// ```
#[track_caller]
pub fn einsum(equation: &str, operands: &[impl Borrow<Tensor>]) -> Tensor {
    let operands: Vec<&Tensor> = operands.iter().map(Borrow::borrow).collect();
    operation("einsum", &operands, || {
        let (terms, result) = parse(&equation.replace(' ', ""), &operands)?;
        let dtype = operands.iter().try_fold(operands[0].dtype(), |dtype, tensor| promote(dtype, tensor.dtype()))?;
        let is_needed = |label: &Label, from: usize| {
            result.contains(label) || terms[from..].iter().any(|term| term.labels.contains(label))
        };
        let mut sum = terms[0].without_diagonals()?.summed(&|label| is_needed(label, 1));
        for (next, term) in (2..).zip(&terms[1..]) {
            let term = term.without_diagonals()?.summed(&|label| is_needed(label, next) || sum.labels.contains(label));
            sum = sum.times(&term, &|label| is_needed(label, next))?;
        }
        let sum = sum.arranged(&result);
        Ok(if dtype.is_float() && !dtype.is_half() { sum } else { sum.cast(dtype) })
    })
}

fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Term>, Vec<Label>)> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let (names, count) = (Vec::from_iter(left.split(',')), operands.len());
    ensure!(names.len() == count, Value, "`{equation}` names {} operands, but there are {count}", names.len());
    let term = |(name, &tensor): (&&str, &&Tensor)| {
        let rank = tensor.ty()?.rank();
        let labels = labels(name, rank.saturating_sub(name.replace("...", "").len()))?;
        ensure!(labels.len() == rank, Shape, "`{name}` names {} axes, but its operand has {rank}", labels.len());
        Ok(Term { tensor: tensor.widened(), labels })
    };
    let terms = names.iter().zip(operands).map(term).collect::<Result<Vec<_>>>()?;
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let Some(right) = right else {
        let runs = all.chunk_by(|a, b| a == b).filter(|run| run[0] < 0 || run.len() == 1);
        return Ok((terms, runs.map(|run| run[0]).collect()));
    };
    let result = labels(right, all.first().map_or(0, |&first| (-first).max(0) as usize))?;
    let is_sound = |(at, label): (usize, &Label)| all.contains(label) && !result[..at].contains(label);
    ensure!(
        result.iter().enumerate().all(is_sound),
        Value,
        "each letter of `{right}` must come once, and be an operand's"
    );
    Ok((terms, result))
}

fn labels(name: &str, unnamed: usize) -> Result<Vec<Label>> {
    let letters = |part: &str| {
        let code = |letter: char| letter.is_ascii_alphabetic().then_some(letter as Label);
        let codes = part.chars().map(code).collect::<Option<Vec<_>>>();
        codes.ok_or_else(|| error!(Value, "`{name}` must have only letters and at most one `...`"))
    };
    match name.split_once("...") {
        Some((before, after)) => Ok([letters(before)?, (-(unnamed as Label)..0).collect(), letters(after)?].concat()),
        None => letters(name),
    }
}

impl Term {
    fn arranged(&self, labels: &[Label]) -> Tensor {
        let axis = |label: &Label| self.labels.iter().position(|number| number == label);
        self.tensor.permute(Vec::from_iter(labels.iter().filter_map(axis)))
    }

    fn sizes(&self, labels: &[Label]) -> Result<Sizes> {
        let shape = &self.tensor.ty()?.shape;
        Ok(labels
            .iter()
            .filter_map(|label| Some(shape[self.labels.iter().position(|number| number == label)?].clone()))
            .collect())
    }

    fn without_diagonals(&self) -> Result<Self> {
        let Self { tensor: x, labels } = self;
        let earlier = |axis: usize| Some((labels[..axis].iter().position(|number| *number == labels[axis])?, axis));
        let Some((first, second)) = (0..labels.len()).find_map(earlier) else { return Ok(self.clone()) };
        let (a, b) = (x.axis(first)?.1, x.axis(second)?.1);
        ensure!(equal(&a, &b), Shape, "a letter names axes of sizes {a} and {b} in one operand");
        let places = x.counting(x.dim(first)).with_trailing_axes(labels.len().saturating_sub(first + 1));
        let tensor = x.gather(second, &expand(&places, &x.ty()?.resized(second, Size::ONE).shape)?).squeeze(second);
        Self { tensor, labels: [&labels[..second], &labels[second + 1..]].concat() }.without_diagonals()
    }

    fn summed(self, stays: &dyn Fn(&Label) -> bool) -> Self {
        let axes = Vec::from_iter((0..self.labels.len()).filter(|&axis| !stays(&self.labels[axis])));
        let tensor = if axes.is_empty() { self.tensor } else { self.tensor.sum(axes) };
        Self { tensor, labels: self.labels.into_iter().filter(stays).collect() }
    }

    fn times(&self, other: &Self, stays: &dyn Fn(&Label) -> bool) -> Result<Self> {
        let (shared, rows): (Vec<_>, Vec<_>) = self.labels.iter().partition(|label| other.labels.contains(label));
        let columns = Vec::from_iter(other.labels.iter().copied().filter(|label| !shared.contains(label)));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.into_iter().partition(stays);
        let both = |labels: &[Label]| broadcast(&self.sizes(labels)?, &other.sizes(labels)?);
        let (batches, depth, height, width) =
            (both(&batch)?, both(&inner)?, self.sizes(&rows)?, other.sizes(&columns)?);
        let matrices = |term: &Self, labels: [&[Label]; 3], sizes: [&[Size]; 3]| {
            expand(&term.arranged(&labels.concat()), &sizes.concat())?.reshaped(sizes.map(product))
        };
        let a = matrices(self, [&batch, &rows, &inner], [&batches, &height, &depth])?;
        let b = matrices(other, [&batch, &inner, &columns], [&batches, &depth, &width])?;
        let products = if inner.is_empty() { a * b } else { a.matmul(&b) };
        let tensor = products.reshaped([&batches[..], &height, &width].concat())?;
        Ok(Self { tensor, labels: [batch, rows, columns].concat() })
    }
}
