//! All steps of an LSTM layer as one heavy operation. It is not among the others, because its decomposition is a [`scan`].

use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Precision, Signature, Type, Types};
use crate::ops;
use crate::ops::heavy::{elements, gradient_kernel, sizeless};
use crate::shape::AxisList;
use crate::shape::guards::{all_equal, equal};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients, heavy};
use crate::tensor::{Tensor, tape};
use crate::transform::scan;
use smallvec::smallvec;

/// Takes what the input and the biases give the gates, `[positions, directions, batch, 4 * hidden]`, the weights of the state,
/// `[directions, 4 * hidden, hidden]`, and the first hidden state and cell, `[directions, batch, hidden]`. Gives those two at every
/// position, and the gates.
#[derive(Clone, Copy)]
pub(crate) struct LstmSteps {
    /// ONNX's order of the gates, in place of input, forget, cell, output.
    pub output_gate_second: bool,
}

impl LstmSteps {
    /// Whether a kernel takes these operands. Otherwise the caller's own `scan` is as good.
    pub fn is_fused(input: &Tensor, weights: &Tensor, state: &[Tensor]) -> bool {
        let is_plain =
            |x: &Tensor| x.dtype() == DType::F32 && x.device() == crate::backend::Device::CPU && !x.is_split();
        [input, weights].into_iter().chain(state).all(is_plain) && !tape::is_exported() && input.dim(0) > 0
    }

    /// The last state, and the outputs.
    pub fn run(self, input: &Tensor, weights: &Tensor, state: &[Tensor]) -> Result<(Vec<Tensor>, Tensor)> {
        let results = if Self::is_fused(input, weights, state) {
            // A `scan` takes one draw, and later ones must not depend on the device.
            ops::Fork::new(input.device())?;
            heavy(self, DType::F32, &[input, weights, &state[0], &state[1]])?.to_vec()
        } else {
            self.decompose(&[&[input.clone(), weights.clone()], state].concat())?.unwrap_or_default()
        };
        Ok((results[..2].iter().map(|states| states.select(0, -1)).collect(), results[0].clone()))
    }
}

/// The type of a state at every position.
fn states_type(gates: &Type, weights: &Type, first: &Type, precision: Precision) -> Result<Type> {
    let fits = (gates.rank(), weights.rank()) == (4, 3)
        && all_equal(&weights.shape[..2], &[gates.shape[1].clone(), gates.shape[3].clone()])
        && equal(&gates.shape[3], &(&weights.shape[2] * &4usize.into()))
        && all_equal(&first.shape, &gates.row().resized(2, weights.shape[2].clone()).shape);
    ensure!(fits, Shape, "the gates {gates}, the weights {weights} and the state {first} do not fit each other");
    Ok(Type::new(precision.result, &first.shape).stacked(gates.shape[0].clone()))
}

impl Signature for LstmSteps {
    host_kernels!(&LSTM);
    sizeless!();

    fn name(&self) -> &'static str {
        "lstm"
    }

    fn attributes(&self) -> Attributes {
        [("output_gate_second", Attribute::Flag(self.output_gate_second))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let states = |first: usize| states_type(operands[0], operands[1], operands[first], precision);
        Ok(smallvec![states(2)?, states(3)?, Type::new(precision.accumulator, &operands[0].shape)])
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        2 * elements(&operands[0]) * operands[1][2] as u64
    }

    fn needs_row_major(&self, _: usize) -> bool {
        true
    }
}

impl Definition for LstmSteps {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (weights, order) = (&operands[1], if self.output_gate_second { [0, 2, 3, 1] } else { [0, 1, 2, 3] });
        let step = |(hidden, cell): (Tensor, Tensor), input: Tensor| {
            let (sums, size) = (hidden.matmul(&weights.t()) + input, weights.dim(2));
            let [input, forget, new, output] = order.map(|place: usize| sums.narrow(-1, size * place, size));
            let cell = forget.sigmoid() * cell + input.sigmoid() * new.tanh();
            let state = (output.sigmoid() * cell.tanh(), cell);
            (state.clone(), state)
        };
        let (_, (hidden, cells)) = scan((operands[2].clone(), operands[3].clone()), &operands[0], step);
        Ok(Some(vec![hidden, cells]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        if !step.can_use_kernels() {
            return Ok(None);
        }
        let ([_, weights, first, first_cell], [hidden, cells, gates]) = (step.operands, step.results) else {
            unreachable!("the type rule has checked them")
        };
        let operands = [gates, weights, cells, first_cell, &step.gradient(0), &step.gradient(1)];
        let gradients = heavy(LstmGradient(*self), DType::F32, &operands)?;
        let of_weights = || {
            let before = ops::concat(&[first.unsqueeze(0), hidden.narrow(0, 0, hidden.dim(0) - 1)], 0);
            let by_direction = |x: &Tensor| x.transpose(0, 1).flatten(1, 2);
            by_direction(&gradients[0]).t().matmul(&by_direction(&before))
        };
        step.each(|at| Ok(if at == 1 { of_weights() } else { gradients[at.saturating_sub(1)].clone() })).map(Some)
    }

    fn batch(&self, _: &Batch) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }
}

/// From the gates, the weights, the cells, the first cell and the gradients of the hidden states and the cells. Gives the gradients of
/// all operands but the weights.
struct LstmGradient(LstmSteps);

impl Signature for LstmGradient {
    host_kernels!(&LSTM);
    sizeless!();

    fn name(&self) -> &'static str {
        "lstm_gradient"
    }

    fn attributes(&self) -> Attributes {
        self.0.attributes()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let states = states_type(operands[0], operands[1], operands[3], precision)?;
        let fits = [2, 4, 5].iter().all(|&at| all_equal(&operands[at].shape, &states.shape));
        ensure!(fits, Shape, "the cells and the gradients must be {states}");
        Ok(smallvec![Type::new(precision.result, &operands[0].shape), states.row(), states.row()])
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        self.0.flops(operands, results)
    }

    fn needs_row_major(&self, _: usize) -> bool {
        true
    }
}

gradient_kernel!(LstmGradient, |self, _batch| Ok(None));
