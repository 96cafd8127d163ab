//! Attention whose scores are never stored: on tensor cores for half precision, and otherwise in `f32`.
//!
//! One program serves all passes. A cube *holds* some queries, or some keys and values, and *sweeps* blocks of the others
//! through shared memory. No two cubes add to one result, so every run gives the same bits.

mod cores;
mod cube;
mod pass;
mod units;

use super::dropout::Dropping;
use super::{Attention, projection};
use crate::backend::cube::capabilities::{Capabilities, Units};
use crate::backend::cube::code::{PLANE, Slot, Word};
use crate::backend::cube::kernels::stage::{Reader, Sink};
use crate::backend::cube::launch::{Call, Candidate, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;
use std::ops::RangeInclusive;

/// With fewer queries, most units would multiply zeros, and the scores take less memory than the keys.
const MIN_QUERIES: usize = 16;

/// What multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Engine {
    Cores,
    Units,
}

impl Engine {
    /// Those of a cube.
    const fn units(self) -> u32 {
        match self {
            Self::Cores => 4 * PLANE,
            Self::Units => 8 * PLANE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    name: &'static str,
    engine: Engine,
    /// The rows that a cube holds, and those that it sweeps at once.
    rows: u32,
    block: u32,
}

/// With the features, rounded up to a power of two, for which a unit's registers suffice.
type Shapes = &'static [(Shape, RangeInclusive<u32>)];

const FORWARD: Shapes = &[
    (Shape { name: "attention 128x32", engine: Engine::Cores, rows: 128, block: 32 }, 32..=64),
    (Shape { name: "attention 64x64", engine: Engine::Cores, rows: 64, block: 64 }, 32..=64),
    (Shape { name: "attention 64x32", engine: Engine::Cores, rows: 64, block: 32 }, 128..=128),
    (Shape { name: "f32 attention 64x128", engine: Engine::Units, rows: 64, block: 128 }, 32..=128),
    (Shape { name: "f32 attention 64x64", engine: Engine::Units, rows: 64, block: 64 }, 32..=128),
    (Shape { name: "f32 attention 32x128", engine: Engine::Units, rows: 32, block: 128 }, 256..=256),
    (Shape { name: "f32 attention 32x64", engine: Engine::Units, rows: 32, block: 64 }, 256..=256),
];
const BACKWARD: Shapes = &[
    (Shape { name: "attention gradient 64x32", engine: Engine::Cores, rows: 64, block: 32 }, 32..=64),
    (Shape { name: "attention gradient 64x16", engine: Engine::Cores, rows: 64, block: 16 }, 128..=128),
    (Shape { name: "f32 attention gradient 64x128", engine: Engine::Units, rows: 64, block: 128 }, 32..=128),
    (Shape { name: "f32 attention gradient 64x64", engine: Engine::Units, rows: 64, block: 64 }, 32..=128),
    (Shape { name: "f32 attention gradient 32x128", engine: Engine::Units, rows: 32, block: 128 }, 256..=256),
    (Shape { name: "f32 attention gradient 32x64", engine: Engine::Units, rows: 32, block: 64 }, 256..=256),
];

/// The features of keys and of values as the kernel has them, with zeros at the end.
fn padded_features(attention: &Attention) -> u32 {
    let longest = attention.inputs[1].shape[3].max(attention.inputs[2].shape[3]);
    longest.clamp(32, 1 << 16).next_power_of_two() as u32
}

impl Shape {
    /// Those for tensor cores if there are any, and otherwise the others.
    pub(super) fn all(device: &Capabilities, attention: &Attention) -> Vec<Self> {
        let (dtype, features) = (attention.inputs[0].dtype, padded_features(attention));
        let factors = || attention.inputs.iter().chain(attention.gradients.map(|(gradient, _)| gradient));
        let shared_bytes = |shape: Self| match shape.engine {
            Engine::Cores => (device.has_matrix_instructions && factors().all(|view| view.dtype == dtype))
                .then(|| cores::Cores::shared_bytes(shape, features))
                .filter(|_| dtype.is_half()),
            Engine::Units => (device.has_quick_barriers && device.units == Units::Cubes(shape.engine.units()))
                .then(|| units::Units::shared_bytes(shape, features))
                .filter(|_| dtype.widened() == DType::F32 && attention.lens()[0] >= MIN_QUERIES),
        };
        let fits = |(shape, range): &&(Self, RangeInclusive<u32>)| {
            range.contains(&features)
                && factors().all(|view| view.len() > 0)
                && shared_bytes(*shape).is_some_and(|bytes| bytes <= device.max_shared_bytes)
        };
        let shapes = if attention.gradients.is_some() { BACKWARD } else { FORWARD };
        let mut shapes = shapes.iter().filter(fits).map(|(shape, _)| *shape).peekable();
        let best = shapes.peek().map(|shape| shape.engine);
        // A later shape without tensor cores is only for a device that lacks the shared memory for the first.
        shapes
            .filter(|shape| Some(shape.engine) == best)
            .take(if best == Some(Engine::Units) { 1 } else { usize::MAX })
            .collect()
    }

    /// For inputs of this type.
    pub(super) fn candidate(self, dtype: DType) -> Candidate {
        let rounding = 2.0 * Candidate::rounding_of(dtype);
        Candidate { name: self.name, rounding, is_preferred: true }
    }
}

pub(super) fn add(schedule: &mut Schedule, attention: &Attention, shape: Shape) -> Result<()> {
    let Some((gradient, [queries, keys, values])) = attention.gradients else {
        return launch(schedule, attention, shape, false, [None, Some(attention.mixed)], None);
    };
    let projections = projection::add(schedule, [gradient, attention.mixed])?;
    let mut pass = |holds_keys, results| launch(schedule, attention, shape, holds_keys, results, Some(&projections));
    pass(false, [Some(queries), None])?;
    if padded_features(attention) <= 64 {
        return pass(true, [Some(keys), Some(values)]);
    }
    // The sums of both would not fit the registers.
    pass(true, [Some(keys), None]).and_then(|()| pass(true, [None, Some(values)]))
}

fn launch(
    schedule: &mut Schedule,
    attention: &Attention,
    shape: Shape,
    holds_keys: bool,
    results: [Option<&View>; 2],
    projections: Option<&View>,
) -> Result<()> {
    let (Attention { options, inputs, .. }, lens) = (attention, attention.lens());
    let by_query = [Some(&inputs[0]), attention.gradients.map(|(gradient, _)| gradient)];
    let by_key = [Some(&inputs[1]), Some(&inputs[2])];
    let (mut held, swept) = if holds_keys { (by_key, by_query) } else { (by_query, by_key) };
    held[1] = held[1].filter(|_| results[0].is_some());
    let tiles = lens[usize::from(holds_keys)].div_ceil(shape.rows as usize);
    let are_neighbours = |view: &View| shape.engine == Engine::Cores && view.strides[3] == 1;

    let mut launch = Call::of_planes(schedule, shape.engine.units() / PLANE);
    let call = &mut launch;
    let fused = FusedAttention {
        dtype: inputs[0].dtype,
        shape,
        features: padded_features(attention),
        holds_keys,
        is_causal: options.is_causal,
        results: results.map(|view| {
            view.map(|view| Array::of_features(call, view, |call| Sink::new(call, view, are_neighbours(view))))
        }),
        statistics: Array::new(call, attention.statistics, |call| {
            call.bind(attention.statistics, 1, projections.is_none())
        }),
        held: held.map(|view| {
            view.map(|view| Array::of_features(call, view, |call| Reader::of_pairs(call, view, are_neighbours(view))))
        }),
        swept: swept
            .into_iter()
            .flatten()
            .map(|view| Array::of_features(call, view, |call| Reader::new(call, view, are_neighbours(view))))
            .collect(),
        projections: projections.map(|view| Array::input(call, view)),
        mask: attention.mask.map(|view| Array::input(call, view)),
        dropout: options.dropout.zip(attention.state).map(|(dropout, state)| Dropping::new(call, dropout, state)),
        counts: [inputs[0].shape[1], tiles].map(|count| call.word(count)),
        lens: lens.map(|len| call.word(len)),
        scale: call.word(options.scale.to_bits()),
        lead: call.word(attention.lead()),
        window: call.word(options.window.unwrap_or(u64::MAX).min(lens[1] as u64)),
    };
    let cubes = inputs[0].shape[0] * inputs[0].shape[1] * tiles;
    launch.launch(fused, cubes.saturating_mul(shape.engine.units() as usize))
}

/// An array of four axes, with the lengths of its last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Array<T> {
    memory: T,
    strides: [Word; 4],
    lens: [Word; 2],
    /// The length of its rows, if they are whole vectors of features. The code then needs no register for each column's offset.
    dense_len: Option<u32>,
}

impl<T> Array<T> {
    fn new(call: &mut Call, view: &View, bind: impl FnOnce(&mut Call) -> T) -> Self {
        let (strides, lens) =
            ([0, 1, 2, 3].map(|at| call.word(view.strides[at])), [2, 3].map(|at| call.word(view.shape[at])));
        Self { memory: bind(call), strides, lens, dense_len: None }
    }

    fn of_features(call: &mut Call, view: &View, bind: impl FnOnce(&mut Call) -> T) -> Self {
        Self {
            dense_len: (view.vector_axis() == Some(3)).then_some(view.shape[3] as u32),
            ..Self::new(call, view, bind)
        }
    }
}

impl Array<Slot> {
    fn input(call: &mut Call, view: &View) -> Self {
        Self::new(call, view, |call| call.input(view))
    }
}

/// Of each two arrays, the first has the features of keys and the second those of values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct FusedAttention {
    dtype: DType,
    shape: Shape,
    features: u32,
    holds_keys: bool,
    is_causal: bool,
    /// The scores' gradients times the first swept array, and the weights times the second.
    results: [Option<Array<Sink>>; 2],
    statistics: Array<Slot>,
    held: [Option<Array<Reader>>; 2],
    swept: Vec<Array<Reader>>,
    /// Only a backward pass has them.
    projections: Option<Array<Slot>>,
    mask: Option<Array<Slot>>,
    dropout: Option<Dropping>,
    /// The heads, and the cubes for each.
    counts: [Word; 2],
    /// The queries and the keys.
    lens: [Word; 2],
    scale: Word,
    /// The last key that the first query sees.
    lead: Word,
    /// The most keys that a query sees.
    window: Word,
}
