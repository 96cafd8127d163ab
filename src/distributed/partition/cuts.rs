//! The ways in which ranks can share the work of a node. One that has none here runs whole on every rank, which is always right.

use crate::ir::{Graph, Node, Op, Reduction, Type};
use crate::shape::AxisList;
use smallvec::SmallVec;

/// Each rank does the node's work for a stretch of some axes.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    /// The axis of each operand, or `None` if every rank needs all of it.
    pub operands: SmallVec<[Option<usize>; 3]>,
    /// That of every result, or `None` if each rank gets a term of their sum.
    pub result: Option<usize>,
    /// The number of ranks must divide it.
    pub len: usize,
}

pub(super) fn shape(ty: &Type) -> AxisList {
    ty.shape.iter().map(|size| size.constant().unwrap_or(0) as usize).collect()
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

pub(super) fn cuts(graph: &Graph, node: &Node) -> Vec<Cut> {
    let (result, operands) =
        (shape(&node.types[0]), Vec::from_iter(node.operands.iter().map(|&operand| shape(graph.ty(operand)))));
    let cut = |of_operands: &[Option<usize>], axis: Option<usize>| {
        let first = || of_operands.iter().zip(&operands).find_map(|(axis, shape)| Some(shape[(*axis)?]));
        Cut {
            operands: of_operands.into(),
            result: axis,
            len: axis.map(|axis| result[axis]).or_else(first).unwrap_or(0),
        }
    };
    // All operands but the last few have the result's axis.
    let along = |axis: usize, unsplit: usize| {
        cut(&Vec::from_iter((0..operands.len()).map(|at| (at + unsplit < operands.len()).then_some(axis))), Some(axis))
    };
    let all_but = |kept: &[usize]| {
        Vec::from_iter((0..result.len()).filter(|axis| !kept.contains(axis)).map(|axis| along(axis, 0)))
    };
    let (each, last) =
        (|make: &dyn Fn(usize) -> Cut| Vec::from_iter((0..result.len()).map(make)), result.len().saturating_sub(1));
    let mut cuts = match &node.op {
        op if op.is_pointwise() => all_but(&[]),
        Op::Input(_) | Op::Fill(..) | Op::StopGradient | Op::Barrier | Op::Copy => all_but(&[]),
        Op::Random { .. } => each(&|axis| along(axis, 1)),
        Op::Broadcast(_) => each(&|axis| along(axis, usize::from(operands[0][axis] == 1))),
        Op::Permute(axes) => each(&|axis| cut(&[Some(axes[axis])], Some(axis))),
        // Two axes are cut alike if as many elements come before each.
        Op::Reshape(_) => Vec::from_iter((0..result.len()).filter_map(|axis| {
            let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
            let from = (0..operands[0].len()).rfind(|&from| before(&operands[0], from) == before(&result, axis))?;
            Some(Cut { len: common_divisor(result[axis], operands[0][from]), ..cut(&[Some(from)], Some(axis)) })
        })),
        Op::Slice(span) | Op::Unslice(span) => all_but(&[span.axis]),
        Op::Concat(axis) | Op::ArgReduce(_, axis) | Op::Gather(axis) | Op::ScatterAdd(axis) => all_but(&[*axis]),
        Op::CumulativeSum | Op::ArgSort(..) => all_but(&[last]),
        Op::Reduce(reduction, axes, dtype) => {
            let sums = axes.iter().filter(|_| *reduction == Reduction::Sum && !dtype.is_half());
            [all_but(axes), sums.map(|&axis| cut(&[Some(axis)], None)).collect()].concat()
        }
        Op::IndexSelect(chosen) => {
            let of_result =
                each(&|axis| if axis == *chosen { cut(&[None, Some(0)], Some(axis)) } else { along(axis, 1) });
            let of_table = node.types[0].dtype.is_float().then(|| cut(&[Some(*chosen), None], None));
            of_result.into_iter().chain(of_table).collect()
        }
        Op::Heavy(heavy) if heavy.is_built_in() => match heavy.name() {
            "matmul" => {
                let inner = operands[1].len() - 2;
                let rows = (0..last).map(|axis| along(axis, usize::from(axis >= inner)));
                rows.chain([cut(&[None, Some(inner + 1)], Some(last)), cut(&[Some(last), Some(inner)], None)]).collect()
            }
            "conv" if heavy.attributes().count("groups") == 1 => {
                vec![along(0, 1), cut(&[None, Some(0)], Some(1)), cut(&[Some(1); 2], None)]
            }
            "conv" => vec![along(0, 1)],
            "attention" => [0, 1].map(|axis| along(axis, heavy.attributes().find("dropout").iter().len())).into(),
            "max_pool" | "sum_pool" => all_but(&[2, 3]),
            "softmax" | "log_softmax" | "normalize" | "rms_normalize" | "rotate" => all_but(&[last]),
            "cross_entropy" => all_but(&[]),
            "lstm" => vec![cut(&[Some(2), None, Some(1), Some(1)], Some(2))],
            _ => Vec::new(),
        },
        _ => Vec::new(),
    };
    cuts.retain(|cut| cut.len > 1 && !result.contains(&0));
    cuts
}
