//! Max and sum pooling, and their gradients. Each unit gathers one pixel of the target from a window of the source.

use super::image::{Image, Sight};
use super::reduce::beats;
use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Extreme, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Max,
    MaxGradient,
    Sum,
    SumGradient,
}

/// The arrays of the walk.
const TARGET: usize = 0;
const SOURCE: usize = 1;
const TAPS: usize = 2;
const ROW: usize = 3;
const COLUMN: usize = 4;

/// `taps` are written with the maxima, and read for their gradient.
pub fn add(
    schedule: &mut Schedule,
    kind: Kind,
    window: &Window,
    source: &View,
    taps: Option<&View>,
    target: &View,
) -> Result<()> {
    let sight = Sight { window, is_backward: matches!(kind, Kind::MaxGradient | Kind::SumGradient) };
    let area = window.kernel[0].saturating_mul(window.kernel[1]);
    schedule.check_iterations(area.saturating_add(2 * window.kernel[0]))?;
    let axis = |axis: usize| {
        let (number, tap) = (target.strides[axis], taps.map_or(0, |taps| taps.strides[axis]));
        let strides = match axis {
            0 | 1 => [number, source.strides[axis], tap, 0, 0],
            2 => [number, 0, if sight.is_backward { 0 } else { tap }, sight.pace(0), 0],
            _ => [number, 0, if sight.is_backward { 0 } else { tap }, 0, sight.pace(1)],
        };
        Axis::new(target.shape[axis], strides)
    };
    let space = Space::new(5, target.order().into_iter().map(axis));
    let mut call = Call::new(schedule, target.len().saturating_mul(area));
    let pooling = Pooling {
        kind,
        target: call.output(target),
        taps: match taps {
            Some(taps) => Some((call.bind(taps, 1, kind == Kind::Max), sight.image(&mut call, taps)?)),
            None => None,
        },
        source: (call.input(source), sight.image(&mut call, source)?),
        walk: call.walk(&space),
        kernel: window.kernel.map(|len| call.word(len)),
        reach: [0, 1].map(|axis| call.word(sight.reach(axis))),
    };
    call.launch(pooling, target.len())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pooling {
    kind: Kind,
    target: Slot,
    source: (Slot, Image),
    taps: Option<(Slot, Image)>,
    walk: Walk,
    kernel: [Word; 2],
    reach: [Word; 2],
}

impl Program for Pooling {
    fn write(&self, code: &Code) {
        let ([height, width], reach) =
            (self.kernel.map(|word| code.word(word)), self.reach.map(|word| code.word(word)));
        code.each(|task| {
            let point = self.walk.at(code, task);
            let [plane, tap_plane, row, column] = [SOURCE, TAPS, ROW, COLUMN].map(|array| point.offset(array));
            let start = code.float(DType::F32, if self.kind == Kind::Max { f64::NEG_INFINITY } else { 0.0 });
            let [value, tap] = code.fold(code.up_to(height), [start, code.index(u32::MAX)], |down, state| {
                code.fold(code.up_to(width), state, |across, [value, best]| {
                    let (spot, tap) = ([row + down * reach[0], column + across * reach[1]], down * width + across);
                    let (exists, offset) = self.source.1.locate(code, spot);
                    let pixel = code.load_if(exists, self.source.0, plane + offset);
                    match (self.kind, &self.taps) {
                        (Kind::Max, _) => {
                            let wins = exists & beats(Extreme::Max, [pixel, tap], [value, best]);
                            [wins.select(pixel, value), wins.select(tap, best)]
                        }
                        (Kind::MaxGradient, Some((taps, image))) => {
                            let chosen = code.load_if(exists, *taps, tap_plane + image.locate(code, spot).1);
                            [value + chosen.bits().eq(tap).select(pixel, 0), best]
                        }
                        _ => [value + pixel, best],
                    }
                })
            });
            code.store(self.target, point.offset(TARGET), value);
            if let (Kind::Max, Some((taps, _))) = (self.kind, &self.taps) {
                code.store(*taps, tap_plane, tap.reinterpret(DType::I32));
            }
        });
    }
}
