//! All steps of an LSTM layer, forward and backward. A task takes some rows of one direction through every position, so threads do not
//! wait for each other, and each keeps its direction's weights in its own cache. All operands are row-major `f32`.

use super::gemm::{self, Gemm, Packed};
use super::kernel::{Address, Epilogue, Kernel, Operand};
use super::simd::math::{sigmoid, tanh};
use super::simd::{Level, Vector, vectorize};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Attributes;
use pulp::Simd;
use std::ops::Range;

/// The multiplications of all steps that are worth handing to another thread.
const GRAIN: usize = 1 << 18;
/// The fewest rows that a direction's batch is cut into.
const MIN_ROWS: usize = 4;
/// Weights of more elements leave a core's cache, so all threads share each step unless there are rows for them.
const MAX_CACHED: usize = 1 << 18;
/// From so many rows in all steps together, packing the weights pays.
const MIN_PACKED_ROWS: usize = 16;

pub(super) struct Steps {
    level: Level,
    positions: usize,
    directions: usize,
    batch: usize,
    hidden: usize,
    /// Where the input, forget, cell and output gates start in a row.
    gates: [usize; 4],
    /// The shape and the strides with which a step multiplies by one direction's weights.
    weights: ([usize; 2], [isize; 2]),
    /// The rows of each part of the batch, and their product.
    parts: Vec<(Range<usize>, Gemm)>,
    tasks: usize,
}

/// Some rows of one direction.
struct Part<'a> {
    steps: &'a Steps,
    direction: usize,
    rows: Range<usize>,
    product: &'a Gemm,
    weights: Address,
    packed: Option<&'a Packed>,
}

impl Steps {
    /// `gates` is `[positions, directions, batch, 4 * hidden]`.
    pub fn new(level: Level, attributes: &Attributes, gates: Operand, is_backward: bool) -> Self {
        let &[positions, directions, batch, width] = gates.shape else { unreachable!("the type rule has checked it") };
        let (hidden, order) =
            (width / 4, if attributes.flag("output_gate_second") { [0, 2, 3, 1] } else { [0, 1, 2, 3] });
        let (shape, strides) =
            if is_backward { ([width, hidden], [hidden as isize, 1]) } else { ([hidden, width], [1, hidden as isize]) };
        let threads = threads::tasks_for(gates.len().saturating_mul(hidden), GRAIN);
        let count = threads.div_ceil(directions.max(1)).min(batch / MIN_ROWS).max(1);
        let are_apart = 2 * directions * count > threads || width * hidden <= MAX_CACHED;
        let (count, tasks) = if are_apart && threads > 1 { (count, directions * count) } else { (1, 1) };
        let part = |part: usize| {
            let (rows, epilogue) =
                (threads::share(batch, part, count), Epilogue { addend: !is_backward, ..Epilogue::NONE });
            let (shapes, steps) = (shape.map(|len| [rows.len(), len]), shape.map(|len| [len as isize, 1]));
            let [a, out] = [0, 1].map(|at| Operand { dtype: DType::F32, shape: &shapes[at], strides: &steps[at] });
            (
                rows,
                gemm::prepare(
                    level,
                    epilogue,
                    &[a, Operand { dtype: DType::F32, shape: &shape, strides: &strides }],
                    out,
                ),
            )
        };
        let (gates, parts) = (order.map(|place| place * hidden), (0..count).map(part).collect());
        Self { level, positions, directions, batch, hidden, gates, weights: (shape, strides), parts, tasks }
    }

    /// # Safety
    /// `weights` is `[directions, 4 * hidden, hidden]`.
    unsafe fn each_part(&self, weights: Address, run: &(dyn Fn(Part) -> Result<()> + Sync)) -> Result<()> {
        if self.batch == 0 || self.hidden == 0 {
            return Ok(());
        }
        let (shape, strides) = &self.weights;
        threads::try_run(self.tasks, &|task| {
            for index in threads::share(self.directions * self.parts.len(), task, self.tasks) {
                let (direction, (rows, product)) = (index / self.parts.len(), &self.parts[index % self.parts.len()]);
                let weights = Address::of(weights.cast::<f32>().wrapping_add(direction * shape[0] * shape[1]));
                // SAFETY: the caller's promise.
                let pack = || unsafe { gemm::pack(self.level, Operand { dtype: DType::F32, shape, strides }, weights) };
                let pays = self.positions * rows.len() >= MIN_PACKED_ROWS && product.wants_packed();
                let packed = pays.then(pack).transpose()?;
                run(Part { steps: self, direction, rows: rows.clone(), product, weights, packed: packed.as_ref() })?;
            }
            Ok(())
        })
    }
}

impl Part<'_> {
    /// Its first row at a position, of an operand with so many times `hidden` columns. A state has the one position 0.
    fn at(&self, operand: Address, position: usize, width: usize) -> *mut f32 {
        let Steps { directions, batch, hidden, .. } = *self.steps;
        let row = (position * directions + self.direction) * batch + self.rows.start;
        operand.cast::<f32>().wrapping_add(row * width * hidden)
    }

    /// The state before a position.
    fn before(&self, states: Address, first: Address, position: usize) -> *mut f32 {
        position.checked_sub(1).map_or(self.at(first, 0, 1), |last| self.at(states, last, 1))
    }

    /// # Safety
    /// They are valid for the part's product. Only the forward one reads `addend`.
    unsafe fn multiply(&self, rows: *mut f32, addend: *mut f32, out: *mut f32) -> Result<()> {
        let inputs = [Address::of(rows), self.weights, Address::of(addend)];
        // SAFETY: the caller's promise.
        unsafe { self.product.run_with(&inputs, &[Address::of(out)], self.packed.map(|packed| (packed, 0))) }
    }

    /// Each vector of a step's states: its place among them, its place among the gates of which it has a quarter, and its length.
    #[inline(always)]
    fn vectors<S: Simd>(&self, _: S, mut visit: impl FnMut(usize, [usize; 4], usize)) {
        let Steps { hidden, gates, .. } = *self.steps;
        for row in 0..self.rows.len() {
            for column in (0..hidden.div_ceil(S::F32_LANES)).map(|vector| vector * S::F32_LANES) {
                let first = 4 * row * hidden + column;
                let places = [first + gates[0], first + gates[1], first + gates[2], first + gates[3]];
                visit(row * hidden + column, places, hidden - column);
            }
        }
    }
}

/// From what the input gives the gates, the weights and the first two states, to the hidden states, the cells and the gates.
pub(super) struct Forward(pub Steps);

impl Kernel for Forward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise, and parts have different rows.
        let run = |part: Part| unsafe {
            for position in 0..self.0.positions {
                let (gates, old_cell) =
                    (part.at(outputs[2], position, 4), part.before(outputs[1], inputs[3], position));
                let [hidden, cell] = [0, 1].map(|output| part.at(outputs[output], position, 1));
                part.multiply(part.before(outputs[0], inputs[2], position), part.at(inputs[0], position, 4), gates)?;
                vectorize!(self.0.level, |simd| part.vectors(
                    simd,
                    #[inline(always)]
                    |at, places, len| {
                        let input = sigmoid(Vector::load_up_to(simd, gates.add(places[0]), len));
                        let forget = sigmoid(Vector::load_up_to(simd, gates.add(places[1]), len));
                        let new = tanh(Vector::load_up_to(simd, gates.add(places[2]), len));
                        let output = sigmoid(Vector::load_up_to(simd, gates.add(places[3]), len));
                        let state = forget * Vector::load_up_to(simd, old_cell.add(at), len) + input * new;
                        state.store_up_to(cell.add(at), len);
                        (output * tanh(state)).store_up_to(hidden.add(at), len);
                        for (gate, place) in [input, forget, new, output].into_iter().zip(places) {
                            gate.store_up_to(gates.add(place), len);
                        }
                    }
                ));
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.each_part(inputs[1], &run) }
    }
}

/// From the gates, the weights, the cells, the first cell and the gradients of the hidden states and the cells, to the gradients of
/// what the input gives the gates and of the first two states.
pub(super) struct Backward(pub Steps);

/// A gradient times a derivative, where 0 times anything is 0.
#[inline(always)]
fn chain<S: Simd>(gradient: Vector<S>, derivative: Vector<S>) -> Vector<S> {
    gradient.when(gradient.equal(gradient.constant(0.0)), gradient * derivative)
}

impl Kernel for Backward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise, and parts have different rows.
        let run = |part: Part| unsafe {
            // The last two outputs carry the gradients from step to step.
            let carried = [1, 2].map(|output| part.at(outputs[output], 0, 1));
            carried.iter().for_each(|carried| carried.write_bytes(0, part.rows.len() * self.0.hidden));
            for position in (0..self.0.positions).rev() {
                let (gates, to) = (part.at(inputs[0], position, 4), part.at(outputs[0], position, 4));
                let [cell, of_hidden, of_cell] = [2, 4, 5].map(|input| part.at(inputs[input], position, 1));
                let old_cell = part.before(inputs[2], inputs[3], position);
                vectorize!(self.0.level, |simd| part.vectors(
                    simd,
                    #[inline(always)]
                    |at, places, len| {
                        macro_rules! load {
                            ($start:expr, $at:expr) => {
                                Vector::load_up_to(simd, $start.add($at), len)
                            };
                        }
                        let (input, forget) = (load!(gates, places[0]), load!(gates, places[1]));
                        let (new, output) = (load!(gates, places[2]), load!(gates, places[3]));
                        let (one, squashed) = (input.constant(1.0), tanh(load!(cell, at)));
                        let hidden = load!(of_hidden, at) + load!(carried[0], at);
                        let through_output = chain(hidden, output * (one - squashed * squashed));
                        let state = load!(of_cell, at) + load!(carried[1], at) + through_output;
                        chain(state, forget).store_up_to(carried[1].add(at), len);
                        let gradients = [
                            chain(state, new * input * (one - input)),
                            chain(state, load!(old_cell, at) * forget * (one - forget)),
                            chain(state, input * (one - new * new)),
                            chain(hidden, squashed * output * (one - output)),
                        ];
                        for (gradient, place) in gradients.into_iter().zip(places) {
                            gradient.store_up_to(to.add(place), len);
                        }
                    }
                ));
                part.multiply(to, to, carried[0])?;
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.each_part(inputs[1], &run) }
    }
}
