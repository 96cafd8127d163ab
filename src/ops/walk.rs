//! Windows that move along any number of axes, made of the operations on two.

use super::{Operand, Sweep};
use crate::error::{Result, ensure};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// Of the taps along all axes but the last two, each of which is a convolution.
pub(crate) const MAX_PLANES: usize = 1 << 12;

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Walk {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [Dim; 2],
}

impl Walk {
    pub fn still() -> Self {
        Self { kernel: 1, stride: 1, dilation: 1, pads: [0.into(); 2] }
    }

    pub fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    pub fn steps(&self, len: Dim) -> Dim {
        (len + self.pads[0] + self.pads[1] - self.reach()) / self.stride + 1
    }

    /// The length that the transposed convolution covers.
    pub fn spread(&self, len: Dim) -> Dim {
        (len - 1) * self.stride + self.reach()
    }

    /// The padding that gives `len / stride` steps, rounded up.
    pub fn same_padding(&self, len: Dim) -> Dim {
        (self.spread((len + (self.stride - 1)) / self.stride) - len).max(0)
    }
}

pub(crate) fn sweep(walks: [Walk; 2], groups: usize) -> Sweep {
    let [before, after] = [0, 1].map(|side| walks.map(|walk| walk.pads[side]));
    Sweep { stride: walks.map(|walk| walk.stride), dilation: walks.map(|walk| walk.dilation), groups, before, after }
}

/// Runs `work` on the planes along axis 2, as part of the batch.
pub(crate) fn by_planes(x: &Tensor, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let result = work(&x.transpose(1, 2).flatten(0, 1))?.into_checked()?;
    Ok(result.reshape([&[x.dim(0), x.dim(2)], &result.shape()[1..]].concat()).transpose(1, 2))
}

pub(crate) fn over_taps(walk: &Walk, term: impl Fn(usize) -> Result<Tensor>) -> Result<Tensor> {
    (1..walk.kernel).try_fold(term(0)?, |sum, tap| Ok(sum + term(tap)?))
}

pub(crate) fn convolve(x: &Tensor, weight: &Tensor, walks: &[Walk], groups: usize) -> Result<Tensor> {
    match *walks {
        [rows, columns] => sweep([rows, columns], groups).convolve(x, weight, None),
        [only] => Ok(convolve(&x.unsqueeze(2), &weight.unsqueeze(2), &[Walk::still(), only], groups)?.squeeze(2)),
        _ => over_taps(&walks[0], |tap| {
            let (walk, start) = (walks[0], Dim::from(tap * walks[0].dilation));
            let steps = walk.steps(x.dim(2));
            ensure!(steps > 0, Shape, "the window spans {} planes, which is more than there are", walk.reach());
            let planes = x.pad_axis(2, walk.pads, 0).slice_step(
                2,
                start..start + (steps - 1) * walk.stride + 1,
                walk.stride as i64,
            );
            by_planes(&planes, |planes| convolve(planes, &weight.select(2, tap), &walks[1..], groups))
        }),
    }
}

/// The elements of each window, along a new last axis.
pub(crate) fn taps(x: &Tensor, walks: &[Walk], outside: impl Operand) -> Tensor {
    walks.iter().enumerate().fold(x.unsqueeze(-1), |taps, (at, walk)| {
        let (axis, last) = (at + 2, x.rank() + 1);
        let sources =
            (x.counting(walk.steps(x.dim(axis))) * walk.stride).unsqueeze(1) + x.counting(walk.kernel) * walk.dilation;
        let order = Vec::from_iter((0..=last).filter(|&other| other != axis + 1).chain([axis + 1]));
        taps.pad_axis(axis, walk.pads, &outside).index_select(axis, &sources).permute(order).flatten(-2, -1)
    })
}
