//! Recurrent layers over sequences `[batch, positions, features]`. They are a [`scan`] or one kernel, so one graph serves every length.

use super::lstm::LstmSteps;
use super::{Construct, Dropout, by_fan_in, parameter};
use crate::cell::affine;
use crate::error::{Result, ensure};
use crate::jit::{Dispatch, Site};
use crate::ops::{self, require, where_};
use crate::tensor::{Tensor, operation_with};
use crate::{Argument, Cell, CellSettings, Parameter, Walk, scan};

/// More are a mistake, and their parameters' handles alone could fill the memory.
const MAX_LAYERS: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Kind {
    Tanh,
    Relu,
    Gru,
    Lstm,
}

#[derive(Clone, Copy, Debug, Hash)]
struct Plan {
    kind: Kind,
    inputs: usize,
    hidden: usize,
    layers: usize,
    directions: usize,
    has_bias: bool,
}

/// For each layer and direction: the weights for the input and for the state, and then any biases.
#[derive(Clone, Debug)]
struct Stack {
    plan: Plan,
    parameters: Vec<Vec<Parameter>>,
    dropout: Dropout,
}

impl Stack {
    #[track_caller]
    fn new(plan: Plan, dropout: Dropout) -> Self {
        let Plan { kind, inputs, hidden, layers, directions, has_bias } = plan;
        let gates = hidden.saturating_mul([1, 1, 3, 4][kind as usize]);
        let mut parameters = Vec::new();
        for sweep in 0..layers.min(MAX_LAYERS) * directions {
            let inputs = if sweep < directions { inputs } else { hidden.saturating_mul(directions) };
            let (shapes, mut of_layer) = ([&[gates, inputs][..], &[gates, hidden], &[gates], &[gates]], Vec::new());
            for shape in &shapes[..if has_bias { 4 } else { 2 }] {
                of_layer.push(parameter("recurrent layer", *shape, by_fan_in(hidden)));
            }
            parameters.push(of_layer);
        }
        Self { plan, parameters, dropout }
    }

    /// The state is the hidden one, and for an LSTM the cell's too. After an error every tensor carries it.
    #[track_caller]
    fn run(
        &self,
        name: &'static str,
        x: &Tensor,
        state: Option<&[Tensor]>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, Vec<Tensor>) {
        let operands = Vec::from_iter([x].into_iter().chain(state.into_iter().flatten()).chain(lengths));
        let outcome = operation_with(name, &operands, || self.layers(x, state, lengths));
        outcome.unwrap_or_else(|error| (Tensor::failed(error.clone()), vec![Tensor::failed(error); 2]))
    }

    fn layers(&self, x: &Tensor, state: Option<&[Tensor]>, lengths: Option<&Tensor>) -> Result<(Tensor, Vec<Tensor>)> {
        let (Plan { kind, inputs, hidden, layers, directions, .. }, shape) = (self.plan, x.shape());
        ensure!((1..=MAX_LAYERS).contains(&layers), Value, "the number of layers must be from 1 to 1024, not {layers}");
        ensure!(
            shape.len() == 3 && shape[2] == inputs,
            Shape,
            "the input must be [batch, positions, {inputs}], not {shape}"
        );
        let zeros = self.parameters[0][0].value().zeros_shaped((layers * directions, shape[0], hidden));
        let first = state.map_or_else(|| vec![zeros.clone(); 1 + usize::from(kind == Kind::Lstm)], <[_]>::to_vec);
        for tensor in &first {
            zeros.ty()?;
            ensure!(
                tensor.shape() == zeros.shape(),
                Shape,
                "the state must be {}, not {}",
                zeros.shape(),
                tensor.shape()
            );
        }
        let is_live = lengths.map(|lengths| live_positions(x, lengths)).transpose()?;
        let (mut x, mut lasts) = (x.transpose(0, 1), Vec::new());
        // Whatever pads a sequence, NaN included, must reach no gradient.
        x = is_live.iter().fold(x, |x, is_live| where_(is_live, x, 0));
        for layer in 0..layers {
            let (input, mut outputs) = (if layer > 0 { self.dropout.construct(&x) } else { x }, Vec::new());
            for direction in 0..directions {
                let (sweep, ordered) =
                    (layer * directions + direction, |x: &Tensor| if direction == 1 { x.flip(0) } else { x.clone() });
                let state = first.iter().map(|x| x.select(0, sweep)).collect();
                let (last, output) = self.sweep(sweep, &ordered(&input), state, is_live.as_ref().map(ordered))?;
                outputs.push(ordered(&output));
                lasts.push(last);
            }
            x = ops::concat(&outputs, -1);
        }
        x.ty()?;
        let stacked = |part: usize| ops::stack(&Vec::from_iter(lasts.iter().map(|last| &last[part])), 0);
        Ok((x.transpose(0, 1), (0..first.len()).map(stacked).collect()))
    }

    /// One layer in one direction, over `[positions, batch, features]`.
    fn sweep(
        &self,
        sweep: usize,
        x: &Tensor,
        state: Vec<Tensor>,
        is_live: Option<Tensor>,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let weights = Vec::from_iter(self.parameters[sweep].iter().map(Parameter::value));
        let may_fuse = self.plan.kind == Kind::Lstm && is_live.is_none();
        // An LSTM's gates take the sum of both biases.
        let (bias, own_bias) = match weights.get(2..4) {
            Some([bias, tensor]) if self.plan.kind == Kind::Lstm => (Some(bias + tensor), None),
            _ => (weights.get(2).cloned(), weights.get(3)),
        };
        let input = affine(x, &weights[0], bias.as_ref());
        if may_fuse && LstmSteps::is_fused(&input, &weights[1], &state) {
            let first = Vec::from_iter(state.iter().map(|tensor| tensor.unsqueeze(0)));
            let steps = LstmSteps { output_gate_second: false };
            let (last, outputs) = steps.run(&input.unsqueeze(1), &weights[1].unsqueeze(0), &first)?;
            return Ok((last.iter().map(|tensor| tensor.squeeze(0)).collect(), outputs.squeeze(1)));
        }
        Ok(scan(state, &(input, is_live), |state, (input, is_live)| {
            let next = self.step(&input, &affine(&state[0], &weights[1], own_bias), &state);
            let chosen = |new: &Tensor, old: &Tensor| {
                is_live.iter().fold(new.cast(old.dtype()), |new, is_live| where_(is_live, new, old))
            };
            let output = chosen(&next[0], &state[0].uniform_like(0.0));
            (Vec::from_iter(next.iter().zip(&state).map(|(new, old)| chosen(new, old))), output)
        }))
    }

    /// The next state, from what the input and the hidden state give the gates.
    fn step(&self, input: &Tensor, tensor: &Tensor, state: &[Tensor]) -> Vec<Tensor> {
        let part = |gates: &Tensor, gate: usize| gates.narrow(-1, gate * self.plan.hidden, self.plan.hidden);
        let sum = |gate: usize| part(input, gate) + part(tensor, gate);
        match self.plan.kind {
            Kind::Tanh => vec![sum(0).tanh()],
            Kind::Relu => vec![sum(0).relu()],
            Kind::Gru => {
                let new = (part(input, 2) + sum(0).sigmoid() * part(tensor, 2)).tanh();
                vec![sum(1).sigmoid() * (&state[0] - &new) + new]
            }
            Kind::Lstm => {
                let cell = sum(1).sigmoid() * &state[1] + sum(0).sigmoid() * sum(2).tanh();
                vec![sum(3).sigmoid() * cell.tanh(), cell]
            }
        }
    }
}

/// `[positions, batch, 1]`.
fn live_positions(x: &Tensor, lengths: &Tensor) -> Result<Tensor> {
    let (lengths, batch) = (ops::positions(lengths)?, x.dim(0));
    ensure!(lengths.shape() == [batch], Shape, "the lengths must have the shape [{batch}], not {}", lengths.shape());
    require(&(lengths.ge(0) & lengths.le(x.dim(1))), "each length must be from 0 to the number of positions")?;
    Ok(x.counting(x.dim(1)).unsqueeze(1).lt(lengths).unsqueeze(2))
}

impl Argument for Stack {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(&self.plan);
        for (sweep, parameters) in self.parameters.iter().enumerate() {
            let (layer, suffix) = (sweep / self.plan.directions, ["", "_reverse"][sweep % self.plan.directions]);
            for (name, parameter) in ["weight_ih", "weight_hh", "bias_ih", "bias_hh"].iter().zip(parameters) {
                walk.field(format_args!("{name}_l{layer}{suffix}"), parameter);
            }
        }
        walk.field("dropout", &self.dropout);
    }
}

macro_rules! recurrent {
    ($($(#[$doc:meta])* $name:ident $kind:ident, $state:ty, $split:expr, $join:expr;)*) => {$(
        $(#[$doc])*
        ///
        /// Its parameters have MindSpore's and PyTorch's names and layout, such as `weight_ih_l0` and `bias_hh_l1_reverse`.
        /// `call` gives the last layer's output at every position.
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(Stack, CellSettings);

        impl $name {
            /// One layer, with biases. The parameters start uniform in `±1 / sqrt(hidden_size)`.
            #[track_caller]
            pub fn new(input_size: usize, hidden_size: usize) -> Self {
                let plan = Plan { kind: Kind::$kind, inputs: input_size, hidden: hidden_size, layers: 1, directions: 1, has_bias: true };
                Self(Stack::new(plan, Dropout::new(0.0)), CellSettings::new())
            }

            /// Stacks so many layers. The parameters start afresh.
            #[track_caller]
            pub fn num_layers(self, layers: usize) -> Self {
                Self(Stack::new(Plan { layers, ..self.0.plan }, self.0.dropout), self.1.fork())
            }

            /// Also reads backwards, which doubles the output's features. The parameters start afresh.
            #[track_caller]
            pub fn bidirectional(self, bidirectional: bool) -> Self {
                Self(Stack::new(Plan { directions: 1 + usize::from(bidirectional), ..self.0.plan }, self.0.dropout), self.1.fork())
            }

            /// Keeps the biases, or drops them. The parameters start afresh.
            #[track_caller]
            pub fn has_bias(self, has_bias: bool) -> Self {
                Self(Stack::new(Plan { has_bias, ..self.0.plan }, self.0.dropout), self.1.fork())
            }

            /// The probability of dropping between layers while training.
            pub fn dropout(self, p: f64) -> Self {
                Self(Stack { dropout: Dropout::new(p), ..self.0 }, self.1.fork())
            }

            /// The output at every position, and the last state. A state's tensors are `[layers * directions, batch,
            /// hidden_size]`, and start as zeros unless given. Past its length, a sequence's outputs are zero and its
            /// state stays.
            #[track_caller]
            pub fn run(&self, x: &Tensor, state: Option<&$state>, lengths: Option<&Tensor>) -> (Tensor, $state) {
                let (output, last) = self.0.run(stringify!($name), x, state.map($split).as_deref(), lengths);
                (output, $join(&last[..]))
            }
        }

        impl Argument for $name {
            fn walk(&self, walk: &mut Walk<'_>) {
                walk.own_cell(self);
                self.0.walk(walk);
                walk.field("settings", &self.1);
            }
        }

        impl Cell for $name {
            fn own_settings(&self) -> Option<&CellSettings> {
                Some(&self.1)
            }
        }

        impl Dispatch for $name {
            fn is_layer(&self) -> bool {
                true
            }

            fn jit_site(&self) -> Option<&'static Site> {
                None
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                self.run(x, None, None).0
            }
        }
    )*};
}

fn listed(hidden: &Tensor) -> Vec<Tensor> {
    vec![hidden.clone()]
}

fn first(state: &[Tensor]) -> Tensor {
    state[0].clone()
}

recurrent! {
    /// Elman's recurrent network, with `tanh`.
    RNN Tanh, Tensor, listed, first;
    /// Gated recurrent units, whose gates are in the order reset, update, new.
    GRU Gru, Tensor, listed, first;
    /// Long short-term memory, whose gates are in the order input, forget, cell, output. Its state is `(hidden, cell)`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let lstm = nn::LSTM::new(3, 8).num_layers(2).bidirectional(true);
    /// let (outputs, (hidden, _)) = lstm.run(&Tensor::randn([2, 5, 3]), None, Some(&Tensor::from_vec(vec![5, 2], [2])));
    /// assert_eq!((outputs.shape().to_vec(), hidden.shape().to_vec()), (vec![2, 5, 16], vec![4, 2, 8]));
    /// ```
    LSTM Lstm, (Tensor, Tensor), |(hidden, cell)| vec![hidden.clone(), cell.clone()], |state: &[Tensor]| (first(state), first(&state[1..]));
}

impl RNN {
    /// Uses ReLU in the place of `tanh`.
    pub fn relu(mut self, relu: bool) -> Self {
        self.0.plan.kind = if relu { Kind::Relu } else { Kind::Tanh };
        Self(self.0, self.1.fork())
    }
}
