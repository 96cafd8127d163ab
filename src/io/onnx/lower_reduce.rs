//! Reductions and sorting as ONNX's operators. Those leave NaN to the runtime, and ONNX Runtime adds and multiplies
//! integers as floats, so both take more nodes.

use super::builder::{Builder, int, nodes};
use super::schema::Attribute;
use crate::dtype::{DType, Number};
use crate::ir::{Extreme, Reduction, Type};

/// Enough for the 2^36 elements that a tensor has at most.
const MAX_HALVINGS: u32 = 37;

/// 1 for each NaN, else 0.
fn nan_marks(f: &mut Builder, x: &String) -> String {
    let is_nan = nodes!(f t (IsNaN x));
    f.cast(&is_nan, DType::F32)
}

/// `if_nan` where the largest of some marks is 1.
fn unless_marked(f: &mut Builder, largest_marks: &String, if_nan: &String, result: &String) -> String {
    let t = DType::F32;
    nodes!(f t (Where (Greater largest_marks [0.0]) if_nan result))
}

/// With one more element at the end of an axis.
fn extended(f: &mut Builder, x: &str, axis: usize, value: f64, t: DType) -> String {
    let [amounts, value, axes] = [f.integers(&[0, 1]), f.number(value, t), f.integers(&[axis as i64])];
    f.node("Pad", &[x, &amounts, &value, &axes])
}

fn strided(f: &mut Builder, x: &str, axis: usize, [start, end, step]: [i64; 3]) -> String {
    let [start, end, axes, step] = [start, end, axis as i64, step].map(|bound| f.integers(&[bound]));
    f.node("Slice", &[x, &start, &end, &axes, &step])
}

fn integer_sum(f: &mut Builder, x: &str, axis: usize, t: DType) -> String {
    let [x, along] = [extended(f, x, axis, 0.0, t), f.integer(axis as i64)];
    let sums = f.node("CumSum", &[&x, &along]);
    strided(f, &sums, axis, [-1, i64::MAX, 1])
}

/// Multiplies neighbours until one element is left. `len` is that of the axis, if it is fixed.
fn integer_product(f: &mut Builder, x: &str, axis: usize, len: Option<i64>, t: DType) -> String {
    let mut products = extended(f, x, axis, 1.0, t);
    for _ in 0..len.map_or(MAX_HALVINGS, |len| i64::BITS - len.leading_zeros()) {
        let all = extended(f, &products, axis, 1.0, t);
        let [even, odd] = [[0, -1, 2], [1, i64::MAX, 2]].map(|bounds| strided(f, &all, axis, bounds));
        products = nodes!(f t (Mul even odd));
    }
    strided(f, &products, axis, [0, 1, 1])
}

/// `x` has the shape of `ty`.
pub(super) fn reduce(f: &mut Builder, reduction: Reduction, x: &String, axes: &[usize], ty: &Type, t: DType) -> String {
    let is_extreme = matches!(reduction, Reduction::Max | Reduction::Min);
    if !t.is_float() && !is_extreme {
        return axes.iter().fold(x.clone(), |x, &axis| match reduction {
            Reduction::Sum => integer_sum(f, &x, axis, t),
            _ => integer_product(f, &x, axis, ty.shape[axis].constant(), t),
        });
    }
    let axes = &f.integers(&Vec::from_iter(axes.iter().map(|&axis| axis as i64)));
    let attributes = [int("noop_with_empty_axes", 1)];
    let reduced = f.with(&format!("Reduce{reduction:?}"), &[x, axes], &attributes);
    if !t.is_float() || !is_extreme {
        return reduced;
    }
    let marks = nan_marks(f, x);
    let [largest_marks, nan] = [f.with("ReduceMax", &[&marks, axes], &attributes), f.number(f64::NAN, t)];
    unless_marked(f, &largest_marks, &nan, &reduced)
}

pub(super) fn max_pool(f: &mut Builder, x: &String, attributes: &[Attribute], t: DType) -> String {
    let [maxima, marks] = [f.with("MaxPool", &[x], attributes), nan_marks(f, x)];
    let [largest_marks, nan] = [f.with("MaxPool", &[&marks], attributes), f.number(f64::NAN, t)];
    unless_marked(f, &largest_marks, &nan, &maxima)
}

pub(super) fn arg_reduce(f: &mut Builder, extreme: Extreme, x: &String, axis: usize, t: DType) -> String {
    let attributes = [int("axis", axis)];
    let positions = f.with(if extreme == Extreme::Max { "ArgMax" } else { "ArgMin" }, &[x], &attributes);
    if !t.is_float() {
        return positions;
    }
    let [marks, axes] = [nan_marks(f, x), f.integers(&[axis as i64])];
    let [largest_marks, first_nan] = [f.node("ReduceMax", &[&marks, &axes]), f.with("ArgMax", &[&marks], &attributes)];
    unless_marked(f, &largest_marks, &first_nan, &positions)
}

pub(super) fn arg_sort(f: &mut Builder, extreme: Extreme, x: &String, count: &str, t: DType) -> String {
    let top =
        |f: &mut Builder, keys: &str| f.several("TopK", &[keys, count], 2, &[int("largest", extreme == Extreme::Max)]);
    if !t.is_float() {
        return top(f, x).remove(1);
    }
    // NaN sorts as infinity first. The places that these two then share are taken from a sort that tells them apart.
    let keys = nodes!(f t (Where (IsNaN x) [f64::INFINITY] x));
    let ranks = nodes!(f t (Where (IsNaN x) [2.0] (Where (Equal x [f64::INFINITY]) [1.0] [0.0])));
    let (by_key, by_rank) = (top(f, &keys), top(f, &ranks));
    let (positions, ranks, special_positions) = (&by_key[1], &by_rank[0], &by_rank[1]);
    nodes!(f t (Where (Greater ranks [0.0]) special_positions positions))
}

/// Turns `u64`s that were cast to `i64` into `i64`s of the same order, and back.
pub(super) fn flip_sign_bit(f: &mut Builder, x: &str) -> String {
    let sign_bit = f.scalar(Number::Int(i64::MIN.into()), DType::I64);
    f.node("Add", &[x, &sign_bit])
}
