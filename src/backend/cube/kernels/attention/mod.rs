//! Scaled dot-product attention and its gradients: the [`fused`] kernels where they have passed their trial, and
//! otherwise the [`plain`] ones.

mod dropout;
mod fused;
mod plain;
mod projection;

use crate::backend::cube::launch::{Case, Contest, Schedule, check_count};
use crate::backend::cube::view::{Form, View};
use crate::error::Result;
use crate::ir::Attributes;
use dropout::Dropout;
use fused::Shape;

/// Attention takes the plain kernels unless it has a score for each so many units of the device.
const UNITS_PER_SCORE: usize = 512;

#[derive(Clone, Copy)]
struct Options {
    scale: f32,
    is_causal: bool,
    /// The most keys that a query sees.
    window: Option<u64>,
    dropout: Option<Dropout>,
}

/// The arrays of a forward or a backward pass.
struct Attention<'a> {
    options: Options,
    /// Queries, keys and values.
    inputs: &'a [View],
    mask: Option<&'a View>,
    /// The random state, if there is dropout.
    state: Option<&'a View>,
    mixed: &'a View,
    statistics: &'a View,
    /// Backward, the gradient of `mixed`, and those of the inputs.
    gradients: Option<(&'a View, &'a [View])>,
}

impl<'a> Attention<'a> {
    /// The operands and the results are those of `attention` or of `attention_gradient`.
    fn new(options: Options, operands: &'a [View], results: &'a [View]) -> Self {
        let is_backward = results.len() == 3;
        let (outputs, rest) = if is_backward { (&operands[1..3], &operands[3..]) } else { (results, operands) };
        let (rest, state) = rest.split_at(rest.len() - options.dropout.iter().len());
        Self {
            options,
            inputs: &rest[..3],
            mask: rest.get(3),
            state: state.first(),
            mixed: &outputs[0],
            statistics: &outputs[1],
            gradients: is_backward.then(|| (&operands[0], results)),
        }
    }

    /// The numbers of queries and of keys.
    fn lens(&self) -> [usize; 2] {
        [0, 1].map(|at| self.inputs[at].shape[2])
    }

    /// The last key that the first query sees.
    fn lead(&self) -> i64 {
        let [queries, keys] = self.lens().map(|len| len as i64);
        keys - if self.options.is_causal { queries } else { 1 }
    }

    fn add(&self, schedule: &mut Schedule, shape: Option<Shape>) -> Result<()> {
        match shape {
            Some(shape) => fused::add(schedule, self, shape),
            None => plain::add(schedule, self),
        }
    }
}

/// Adds the launches of `attention` or of `attention_gradient`.
pub fn add(schedule: &mut Schedule, attributes: &Attributes, operands: &[View], results: &[View]) -> Result<()> {
    let options = Options {
        scale: attributes.number("scale") as f32,
        is_causal: attributes.flag("causal"),
        window: attributes.find("window").map(|_| attributes.count("window")),
        dropout: attributes.find("dropout").map(|_| Dropout {
            probability: attributes.number("dropout") as f32,
            factor: attributes.number("factor") as f32,
            stream: attributes.count("stream"),
        }),
    };
    let attention = Attention::new(options, operands, results);
    attention.lens().into_iter().try_for_each(check_count)?;
    let shape = choose(schedule, &attention, [operands, results]);
    attention.add(schedule, shape)
}

fn choose(schedule: &Schedule, attention: &Attention, [operands, results]: [&[View]; 2]) -> Option<Shape> {
    let (Attention { inputs, mask, state, gradients, .. }, device) = (attention, schedule.device);
    let ([deep, wide], shapes) = ([1, 2].map(|at| inputs[at].shape[3]), Shape::all(device, attention));
    let scores = (attention.statistics.len() / 2).saturating_mul(attention.lens()[1]);
    if shapes.is_empty() || scores < device.parallelism.div_ceil(UNITS_PER_SCORE) {
        return None;
    }
    let options = Options {
        scale: (deep as f32).sqrt().recip() * 4.0,
        window: attention.options.window.map(|_| 50),
        dropout: attention.options.dropout.map(|_| Dropout { probability: 0.25, factor: 4.0 / 3.0, stream: 0 }),
        ..attention.options
    };
    // The kernels' code depends only on whether features come in vectors, while the rest of a layout changes with lengths.
    let form = |view: &View| {
        let has_vectors = view.vector_axis() == Some(3) && mask.is_none_or(|mask| !std::ptr::eq(mask, view));
        Form::row_major(view.dtype, view.rank(), has_vectors)
    };
    let forms = Vec::from_iter(operands.iter().chain(results).map(form));
    let case = |[items, heads, queries, keys]: [usize; 4]| {
        let shape = |len, features| [items, heads, len, features];
        let inputs = [shape(queries, deep), shape(keys, deep), shape(keys, wide)];
        let (outputs, scores) = ([shape(queries, wide), shape(queries, 2)], shape(queries, keys));
        let mut shapes = Vec::from_iter(inputs.iter().chain(mask.map(|_| &scores)).map(|shape| &shape[..]));
        shapes.extend(state.map(|state| &state.shape[..]));
        match gradients {
            Some(_) => shapes = [&[&outputs[0][..], &outputs[0], &outputs[1]], &shapes[..], &shapes[..3]].concat(),
            None => shapes.extend(outputs.iter().map(|shape| &shape[..])),
        }
        Case::new(&forms, &shapes, results.len())
    };
    let side = (16 * device.parallelism).isqrt();
    let forward = |schedule: &mut Schedule, case: &Case| {
        Attention { gradients: None, ..Attention::new(options, &case.operands, &case.results) }.add(schedule, None)
    };
    let contest = Contest {
        kind: format!("attention {deep} {wide} {:?}", [options.is_causal, options.window.is_some(), state.is_some()]),
        forms: &forms,
        candidates: shapes.iter().map(|shape| shape.candidate(inputs[0].dtype)).collect(),
        cases: &|| vec![case([2, 2, 139, 173]), case([1, side.div_ceil(32), side, side])],
        add: &|schedule, at, case| {
            Attention::new(options, &case.operands, &case.results).add(schedule, at.map(|at| shapes[at]))
        },
        prepare: gradients.map(|_| &forward as _),
    };
    schedule.choose(&contest, 0).map(|at| shapes[at])
}
