//! Matrix products as sums of products, and their contest.

use super::contraction::{BIAS, LEFT, OUT, RIGHT};
use super::library::Routine;
use super::method::Method;
use super::strategy::Strategy;
use super::{Product, axis};
use crate::backend::cube::launch::{Case, Contest, Schedule};
use crate::backend::cube::view::{Form, View};
use crate::error::Result;
use crate::ir::Epilogue;

/// A smaller product takes the plain kernel: in its depth, its longer side, or its multiplications for each unit of the device.
const MIN_DEPTH: usize = 32;
const MIN_SIDE: usize = 64;
const MIN_WORK: usize = 4;

/// The rows, the columns and the depth of the ragged case, where they must have whole vectors.
const RAGGED: [usize; 3] = [152, 280, 104];

/// The operands are two matrices, or batches of them, and then the terms of the epilogue.
pub fn matmul(schedule: &mut Schedule, epilogue: Epilogue, operands: &[View], out: &View) -> Result<()> {
    let method = choose(schedule, epilogue, operands, out);
    add(schedule, method, epilogue, operands, out)
}

/// `out = left * right`.
pub fn multiply(schedule: &mut Schedule, left: &View, right: &View, out: &View) -> Result<()> {
    schedule.scoped(|schedule| matmul(schedule, Epilogue::NONE, &[left.clone(), right.clone()], out))
}

fn add(
    schedule: &mut Schedule,
    method: Option<Method>,
    epilogue: Epilogue,
    operands: &[View],
    out: &View,
) -> Result<()> {
    let (left, right, terms) = (&operands[0], &operands[1], &operands[2..]);
    let (down, across) = (out.rank() - 2, out.rank() - 1);
    let stride = |array: usize, axis: usize| (array, [left, right, out][array].strides[axis]);
    let axes = [
        (0..down).map(|at| axis(out.shape[at], &[stride(LEFT, at), stride(RIGHT, at), stride(OUT, at)])).collect(),
        vec![axis(out.shape[down], &[stride(LEFT, down), stride(OUT, down)])],
        vec![axis(out.shape[across], &[stride(RIGHT, across), stride(OUT, across), (BIAS, 1)])],
        vec![axis(left.shape[across], &[stride(LEFT, across), stride(RIGHT, down)])],
    ];
    let product = Product { left, right, out, axes, sight: None, epilogue, terms: (terms, across) };
    product.add(schedule, method, |schedule, strategy, sums| Routine::matmul(schedule, strategy, [left, right, sums]))
}

fn choose(schedule: &Schedule, epilogue: Epilogue, operands: &[View], out: &View) -> Option<Method> {
    let (device, down, across) = (schedule.device, out.rank() - 2, out.rank() - 1);
    let [rows, columns, depth] = [out.shape[down], out.shape[across], operands[0].shape[across]];
    let is_large = out.len().saturating_mul(depth) >= MIN_WORK * device.parallelism;
    if !is_large || depth < MIN_DEPTH || rows.max(columns) < MIN_SIDE {
        return None;
    }
    let methods = Method::all(device, [LEFT, RIGHT].map(|at| operands[at].dtype), Strategy::PRODUCTS);
    if methods.is_empty() {
        return None;
    }

    // The classes: few rows, a result that half fills the device, the same with a long sum, and a large one.
    let side = (16 * device.parallelism).isqrt().next_multiple_of(16);
    let classes = [[8, 4 * side, side], [side; 3], [side, side, 8 * side], [4 * side, 2 * side, side]];
    let class = match () {
        () if rows.min(columns) <= 32 => 0,
        () if out.len() >= 4 * side * side => 3,
        () => 1 + usize::from(depth >= 4 * side),
    };
    let forms = Vec::from_iter(operands.iter().chain([out]).map(View::form));
    let case = |batch: usize, sizes: [usize; 3]| {
        let has = |form: &Form, axis| form.vector_axis == Some(axis);
        let (left, right, result) = (&forms[LEFT], &forms[RIGHT], &forms[operands.len()]);
        let needs_vectors = [
            has(left, down) || has(result, down),
            has(right, across) || has(result, across),
            has(left, across) || has(right, down),
        ];
        let [rows, columns, depth] = [0, 1, 2].map(|at| sizes[at] + if needs_vectors[at] { 0 } else { 3 });
        let batched =
            |matrix: [usize; 2]| Vec::from_iter((0..down).map(|at| if at < 2 { batch } else { 1 }).chain(matrix));
        let [left, right, result] = [[rows, depth], [depth, columns], [rows, columns]].map(batched);
        let (bias, addend) = (epilogue.bias.then_some([columns]), epilogue.addend.then_some(&result[..]));
        let terms = bias.as_ref().map(|shape| &shape[..]).into_iter().chain(addend);
        Case::new(&forms, &Vec::from_iter([&left[..], &right].into_iter().chain(terms).chain([&result[..]])), 1)
    };
    let contest = Contest {
        kind: format!("matmul {epilogue:?}"),
        forms: &forms,
        candidates: methods.iter().map(Method::candidate).collect(),
        cases: &|| [case(2, RAGGED)].into_iter().chain(classes.map(|sizes| case(1, sizes))).collect(),
        add: &|schedule, at, case| add(schedule, at.map(|at| methods[at]), epilogue, &case.operands, &case.results[0]),
        prepare: None,
    };
    schedule.choose(&contest, class).map(|at| methods[at])
}
