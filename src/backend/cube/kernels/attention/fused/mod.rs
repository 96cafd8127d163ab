//! Half-precision attention on tensor cores, whose scores never leave the registers.
//!
//! One program serves all passes. A cube *holds* some queries, or some keys and values, and *sweeps* blocks of the others
//! through shared memory. No two cubes add to one result, so every run gives the same bits.

mod pass;

use super::dropout::Dropping;
use super::{Attention, projection};
use crate::backend::cube::capabilities::Capabilities;
use crate::backend::cube::code::{PLANE, SQUARE, Slot, Word};
use crate::backend::cube::kernels::stage::{Sink, Source, Stage};
use crate::backend::cube::launch::{Call, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;
use std::ops::RangeInclusive;

const PLANES: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub name: &'static str,
    /// The squares of rows that a plane holds.
    squares: u32,
    /// The rows that are swept at once.
    block: u32,
}

/// With the features, rounded up to a power of two, for which a lane's registers suffice.
type Shapes = &'static [(Shape, RangeInclusive<u32>)];

const FORWARD: Shapes = &[
    (Shape { name: "attention 128x32", squares: 2, block: 32 }, 32..=64),
    (Shape { name: "attention 64x64", squares: 1, block: 64 }, 32..=64),
    (Shape { name: "attention 64x32", squares: 1, block: 32 }, 128..=128),
];
const BACKWARD: Shapes = &[
    (Shape { name: "attention gradient 64x32", squares: 1, block: 32 }, 32..=64),
    (Shape { name: "attention gradient 64x16", squares: 1, block: 16 }, 128..=128),
];

/// The features of keys and of values as the kernel has them, with zeros at the end.
fn padded_features(attention: &Attention) -> u32 {
    let longest = attention.inputs[1].shape[3].max(attention.inputs[2].shape[3]);
    longest.clamp(32, 1 << 16).next_power_of_two() as u32
}

impl Shape {
    pub(super) fn all(device: &Capabilities, attention: &Attention) -> Vec<Self> {
        let (dtype, features) = (attention.inputs[0].dtype, padded_features(attention));
        let mut factors = attention.inputs.iter().chain(attention.gradients.map(|(gradient, _)| gradient));
        let suits = device.has_matrix_instructions
            && dtype.is_half()
            && factors.all(|view| view.dtype == dtype && view.len() > 0);
        let fits = |(shape, range): &&(Self, RangeInclusive<u32>)| {
            suits && range.contains(&features) && 2 * Stage::bytes(shape.block * features) <= device.max_shared_bytes
        };
        let shapes = if attention.gradients.is_some() { BACKWARD } else { FORWARD };
        shapes.iter().filter(fits).map(|(shape, _)| *shape).collect()
    }

    fn rows(self) -> u32 {
        PLANES * self.squares * SQUARE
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
    let tiles = lens[usize::from(holds_keys)].div_ceil(shape.rows() as usize);

    let mut launch = Call::of_planes(schedule, PLANES);
    let call = &mut launch;
    let fused = FusedAttention {
        dtype: inputs[0].dtype,
        shape,
        features: padded_features(attention),
        holds_keys,
        is_causal: options.is_causal,
        results: results
            .map(|view| view.map(|view| Array::new(call, view, |call| Sink::new(call, view, view.strides[3] == 1)))),
        statistics: Array::new(call, attention.statistics, |call| {
            call.bind(attention.statistics, 1, projections.is_none())
        }),
        held: held.map(|view| view.map(|view| Array::input(call, view))),
        swept: swept
            .into_iter()
            .flatten()
            .map(|view| Array::new(call, view, |call| Source::new(call, view, view.strides[3] == 1)))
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
    launch.launch(fused, cubes.saturating_mul((PLANES * PLANE) as usize))
}

/// An array of four axes, with the lengths of its last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Array<T> {
    memory: T,
    strides: [Word; 4],
    lens: [Word; 2],
}

impl<T> Array<T> {
    fn new(call: &mut Call, view: &View, bind: impl FnOnce(&mut Call) -> T) -> Self {
        let (strides, lens) =
            ([0, 1, 2, 3].map(|at| call.word(view.strides[at])), [2, 3].map(|at| call.word(view.shape[at])));
        Self { memory: bind(call), strides, lens }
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
    held: [Option<Array<Slot>>; 2],
    swept: Vec<Array<Source>>,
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
