//! Which taps of a window reach real elements from each position, so that kernels never touch padding.
//! A gradient gathers just as the forward pass does, with the parts of the two images exchanged.

use crate::backend::cpu::kernel::Operand;
use crate::ir::Window;

/// Which way a kernel goes through a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    /// The source is the input and the target is the output.
    Forward,
    /// The source is the output's gradient and the target is the input's.
    Backward,
}

/// What one position of the target gathers along one axis.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reach {
    /// The first tap that meets a real element of the source.
    pub tap: usize,
    /// The position of that element.
    pub source: usize,
    /// How many taps meet one.
    pub taps: usize,
}

/// One axis of a window.
#[derive(Default)]
pub(crate) struct Sweep {
    /// One for each position of the target.
    pub reaches: Vec<Reach>,
    /// From one tap of a reach to the next.
    pub tap_step: usize,
    /// How far the source's position moves with that step.
    pub source_step: isize,
}

/// The sweeps down and across the target; both are empty if it is.
pub(crate) fn sweeps(window: &Window, direction: Direction, source: Operand, target: Operand) -> [Sweep; 2] {
    [0, 1].map(|axis| {
        let (sources, targets) = (source.shape[2 + axis], target.shape[2 + axis]);
        match direction {
            _ if target.shape.contains(&0) => Sweep::default(),
            Direction::Forward => forward(window, axis, sources, targets),
            Direction::Backward => backward(window, axis, sources, targets),
        }
    })
}

fn forward(window: &Window, axis: usize, inputs: usize, outputs: usize) -> Sweep {
    let (stride, dilation, before) = (window.stride[axis], window.dilation[axis], window.before[axis]);
    let reach = |output: usize| {
        let taps_before =
            |edge: usize| edge.saturating_sub(output * stride).div_ceil(dilation).min(window.kernel[axis]);
        let (tap, end) = (taps_before(before), taps_before(before + inputs));
        if tap == end {
            return Reach::default();
        }
        Reach { tap, source: output * stride + tap * dilation - before, taps: end - tap }
    };
    Sweep { reaches: (0..outputs).map(reach).collect(), tap_step: 1, source_step: dilation.min(inputs) as isize }
}

fn backward(window: &Window, axis: usize, outputs: usize, inputs: usize) -> Sweep {
    let mut sweep = Sweep { reaches: vec![Reach::default(); inputs], tap_step: 0, source_step: 0 };
    // From the last output to the first, each input meets its taps in rising order and at even steps.
    for (output, window_reach) in forward(window, axis, inputs, outputs).reaches.into_iter().enumerate().rev() {
        for index in 0..window_reach.taps {
            let reach = &mut sweep.reaches[window_reach.source + index * window.dilation[axis]];
            let tap = window_reach.tap + index;
            match reach.taps {
                0 => (reach.tap, reach.source) = (tap, output),
                1 => (sweep.tap_step, sweep.source_step) = (tap - reach.tap, output as isize - reach.source as isize),
                _ => {}
            }
            reach.taps += 1;
        }
    }
    sweep
}
