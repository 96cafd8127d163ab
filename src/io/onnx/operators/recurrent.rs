//! ONNX's recurrent layers, each as one `scan` or one kernel over both directions.

use super::call::{Call, operators};
use crate::error::{Result, ensure, error};
use crate::nn::lstm::LstmSteps;
use crate::ops::{self, where_};
use crate::tensor::Tensor;
use crate::transform::scan;

type Function = fn(&Tensor, f64, f64) -> Tensor;

/// A function that an attribute names, with its alpha and beta.
#[derive(Clone, Copy)]
pub(super) struct Activation(Function, f64, f64);

impl Activation {
    /// It takes the numbers that it needs, and has defaults where there are no more.
    pub fn new(
        name: &str,
        alpha: &mut dyn FnMut() -> Option<f32>,
        beta: &mut dyn FnMut() -> Option<f32>,
    ) -> Result<Self> {
        let (function, defaults): (Function, &[f32]) = match &*name.to_ascii_lowercase() {
            "relu" => (|x, _, _| x.relu(), &[]),
            "tanh" => (|x, _, _| x.tanh(), &[]),
            "sigmoid" => (|x, _, _| x.sigmoid(), &[]),
            "softsign" => (|x, _, _| x.softsign(), &[]),
            "softplus" => (|x, _, _| x.softplus(), &[]),
            "hardswish" => (|x, _, _| x.hardswish(), &[]),
            "leakyrelu" => (|x, alpha, _| x.leaky_relu(alpha), &[0.01]),
            "thresholdedrelu" => (|x, alpha, _| where_(&x.gt(alpha), x, 0), &[1.0]),
            "elu" => (|x, alpha, _| x.elu(alpha), &[1.0]),
            "affine" => (|x, alpha, beta| x * alpha + beta, &[1.0, 0.0]),
            "scaledtanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, &[1.0, 1.0]),
            "hardsigmoid" => (|x, alpha, beta| (x * alpha + beta).clamp(0, 1), &[0.2, 0.5]),
            "clip" => (|x, low, high| x.clamp(low, high), &[f32::MIN, f32::MAX]),
            _ => return Err(error!(Format, "there is no activation `{name}`")),
        };
        let alpha = defaults.first().map_or(0.0, |default| alpha().unwrap_or(*default));
        Ok(Self(function, alpha.into(), defaults.get(1).map_or(0.0, |default| beta().unwrap_or(*default)).into()))
    }

    pub fn apply(self, x: &Tensor) -> Tensor {
        self.0(x, self.1, self.2)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Rnn,
    Gru,
    Lstm,
}

/// The directions of a layer that take their steps together. Each tensor has an axis for them first.
struct Directions<'a> {
    call: &'a Call<'a>,
    /// `[directions, gates * hidden, hidden]`.
    weight: Tensor,
    /// That of a GRU's new state, where the reset gate scales it.
    reset_bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
}

impl Directions<'_> {
    /// The next state, from what the input and the biases give the gates.
    fn step(&self, kind: Kind, input: &Tensor, state: &[Tensor]) -> Vec<Tensor> {
        let (hidden, size) = (&state[0], self.weight.dim(2));
        let part = |gates: &Tensor, gate: usize| gates.narrow(-1, size * gate, size);
        let activate = |function: usize, x: Tensor| {
            let bound = self.call.float("clip", 0.0);
            self.activations[function].apply(&if self.call.has("clip") { x.clamp(-bound, bound) } else { x })
        };
        let product =
            |x: &Tensor, first: usize, gates: usize| x.matmul(&self.weight.narrow(1, size * first, size * gates).t());
        match kind {
            Kind::Rnn => vec![activate(0, product(hidden, 0, 1) + input)],
            Kind::Gru => {
                let sums = product(hidden, 0, 2 + usize::from(self.reset_bias.is_some()));
                let [update, reset] = [0, 1].map(|gate| activate(0, part(input, gate) + part(&sums, gate)));
                let kept = match &self.reset_bias {
                    Some(bias) => reset * (part(&sums, 2) + bias),
                    None => product(&(reset * hidden), 2, 1),
                };
                let new = activate(1, part(input, 2) + kept);
                vec![update * (hidden - &new) + new]
            }
            Kind::Lstm => {
                let sums = product(hidden, 0, 4);
                let sum = |gate: usize| part(input, gate) + part(&sums, gate);
                let gate = |gate: usize, cell: &Tensor| {
                    activate(0, self.peepholes.iter().fold(sum(gate), |sum, weights| sum + part(weights, gate) * cell))
                };
                let admitted = gate(0, &state[1]);
                let kept = if self.call.flag("input_forget") { 1f32 - &admitted } else { gate(2, &state[1]) };
                let cell = kept * &state[1] + admitted * activate(1, sum(3));
                vec![gate(1, &cell) * self.activations[2].apply(&cell), cell]
            }
        }
    }

    /// The last state and the outputs. The inputs are `[positions, directions, batch, ..]`.
    fn run(&self, kind: Kind, state: Vec<Tensor>, inputs: (Tensor, Option<Tensor>)) -> Result<(Vec<Tensor>, Tensor)> {
        let call = self.call;
        let has_options = call.has("activations") || call.has("clip") || call.flag("input_forget");
        let is_plain = kind == Kind::Lstm && !has_options && self.peepholes.is_none() && inputs.1.is_none();
        if is_plain && LstmSteps::is_fused(&inputs.0, &self.weight, &state) {
            return LstmSteps { output_gate_second: true }.run(&inputs.0, &self.weight, &state);
        }
        Ok(scan(state, &inputs, |state: Vec<Tensor>, (input, is_live)| {
            let next = self.step(kind, &input, &state);
            let chosen = |(new, old): (&Tensor, &Tensor)| {
                is_live.iter().fold(new.clone(), |new, is_live| where_(is_live, new, old))
            };
            (Vec::from_iter(next.iter().zip(&state).map(chosen)), chosen((&next[0], &next[0].uniform_like(0.0))))
        }))
    }
}

fn activations(call: &Call, kind: Kind, directions: usize) -> Result<Vec<Activation>> {
    let defaults =
        [&["Tanh"][..], &["Sigmoid", "Tanh"], &["Sigmoid", "Tanh", "Tanh"]][kind as usize].repeat(directions);
    let given = Vec::from_iter(call.texts("activations").iter().map(String::as_str));
    ensure!(
        given.is_empty() || given.len() >= defaults.len(),
        Format,
        "it needs {} activations, not {given:?}",
        defaults.len()
    );
    let (mut alphas, mut betas) = (
        call.floats(usize::MAX, "activation_alpha")?.into_iter(),
        call.floats(usize::MAX, "activation_beta")?.into_iter(),
    );
    let names = if given.is_empty() { &defaults[..] } else { &given[..defaults.len()] };
    names.iter().map(|name| Activation::new(name, &mut || alphas.next(), &mut || betas.next())).collect()
}

/// The outputs at every position, and the last state.
pub(super) fn layer(call: &Call, kind: Kind) -> Result<Vec<Tensor>> {
    let is_backward: &[bool] = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let time_first = |x: &Tensor| if call.flag("layout") { x.transpose(0, 1) } else { x.clone() };
    let (given, weights, recurrent) = (call.ranked(0, 3)?, call.ranked(1, 3)?.widened(), call.ranked(2, 3)?.widened());
    let (x, size, count) = (time_first(&given).widened(), recurrent.dim(2), is_backward.len());
    let gates = size * [1, 3, 4][kind as usize];
    let fits = [&weights, &recurrent].iter().all(|weights| weights.dim(0) == count && weights.dim(1) == gates);
    ensure!(
        fits,
        Shape,
        "its weights {} and {} must begin with [{count}, {gates}]",
        weights.shape(),
        recurrent.shape()
    );
    let biases = call.optional(3)?.map_or_else(|| x.zeros_shaped((count, gates * 2)), |biases| biases.widened());
    ensure!(
        biases.shape() == (count, gates * 2),
        Shape,
        "its biases must be [{count}, {}], not {}",
        gates * 2,
        biases.shape()
    );
    let is_live = call.optional(4)?.map(|lengths| x.counting(x.dim(0)).unsqueeze(1).lt(lengths).unsqueeze(2));
    let x = is_live.iter().fold(x, |x, is_live| where_(is_live, x, 0));
    let start = |at| {
        Ok(call
            .optional(at)?
            .map_or_else(|| x.zeros_shaped((count, x.dim(1), size)), |state| time_first(&state).widened()))
    };
    let first = (5..6 + usize::from(kind == Kind::Lstm)).map(start).collect::<Result<Vec<_>>>()?;
    let (activations, peepholes) = (activations(call, kind, count)?, call.optional(7)?);
    let ordered = |x: &Tensor, at: usize| if is_backward[at] { x.flip(0) } else { x.clone() };

    let (names, each) = (call.texts("activations"), activations.len() / count);
    let are_alike = !call.has("activation_alpha")
        && !call.has("activation_beta")
        && names.chunks(each).all(|some| names.starts_with(some));
    let [bias, mut own_bias] = [0, 1].map(|half| biases.narrow(1, gates * half, gates));
    let reset_bias =
        (kind == Kind::Gru && call.flag("linear_before_reset")).then(|| own_bias.narrow(1, size * 2, size));
    if reset_bias.is_some() {
        own_bias = own_bias.narrow(1, 0, size * 2).pad(&[(0, size)], 0);
    }
    let (bias, together, mut outputs, mut states) =
        (bias + own_bias, if are_alike { count } else { 1 }, Vec::new(), Vec::new());
    for start in (0..count).step_by(together) {
        let (part, range) = (|x: &Tensor| x.narrow(0, start, together), start..start + together);
        let stacked = |make: &dyn Fn(usize) -> Tensor| {
            ops::stack(&Vec::from_iter(range.clone().map(|at| ordered(&make(at), at))), 1)
        };
        let input = stacked(&|at| x.matmul(&weights.select(0, at).t()) + bias.select(0, at));
        let [reset_bias, peepholes] =
            [&reset_bias, &peepholes].map(|rows| rows.as_ref().map(|rows| part(rows).widened().unsqueeze(1)));
        let directions = Directions {
            call,
            weight: part(&recurrent),
            reset_bias,
            peepholes,
            activations: &activations[start * each..],
        };
        let (state, output) = directions.run(
            kind,
            first.iter().map(part).collect(),
            (input, is_live.as_ref().map(|is_live| stacked(&|_| is_live.clone()))),
        )?;
        outputs.extend(range.map(|at| ordered(&output.select(1, at - start), at)));
        states.push(state);
    }
    let outputs = ops::stack(&outputs, 1);
    let outputs = if call.flag("layout") { outputs.permute([2, 0, 1, 3]) } else { outputs };
    let last = |part: usize| time_first(&ops::concat(&Vec::from_iter(states.iter().map(|state| &state[part])), 0));
    Ok([outputs].into_iter().chain((0..first.len()).map(last)).map(|x| x.cast(given.dtype())).collect())
}

operators! {
    |c| one {}
    many {
        "GRU" => layer(c, Kind::Gru)?,
        "LSTM" => layer(c, Kind::Lstm)?,
        "RNN" => layer(c, Kind::Rnn)?,
    }
}
