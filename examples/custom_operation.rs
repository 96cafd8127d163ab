//! Defines an operation with a gradient, a host kernel and a CubeCL kernel, and trains a parameter through it.
//!
//! `cargo run --example custom_operation`, or on a GPU:
//! `SPORECAST_DEVICE=wgpu cargo run --features wgpu --example custom_operation`

use sporecast::ops::{HostArray, Kernels, Operation, TensorType};
use sporecast::prelude::*;

/// `sqrt(x * x + y * y + floor * floor)`, of two tensors of one shape.
#[derive(PartialEq)]
struct Length {
    floor: f32,
}

impl Operation for Length {
    fn name(&self) -> &'static str {
        "length"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        match operands {
            [x, y] if x.dtype == y.dtype && x.shape == y.shape => Ok(vec![x.clone()]),
            _ => Err(sporecast::Error::other("it takes two tensors of one type and shape")),
        }
    }

    fn kernels(&self) -> Kernels {
        let floor = self.floor;
        let kernels =
            Kernels::new().host(&[DType::F32], move |operands, results| on_host(operands, &mut results[0], floor));
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "cubecl-cpu"))]
        let kernels = kernels
            .cube(&[DType::F32], move |client, operands, results| gpu::launch(client, operands, &results[0], floor));
        kernels
    }

    fn gradient(&self, operands: &[Tensor], results: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(operands.iter().map(|operand| &gradients[0] * operand / &results[0]).collect())
    }

    /// It works element by element, so one more axis changes nothing.
    fn batch(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(vec![length(&operands[0], &operands[1], self.floor)])
    }
}

fn on_host(operands: &[HostArray], result: &mut HostArray, floor: f32) -> Result<()> {
    let pairs = operands[0].elements::<f32>()?.iter().zip(operands[1].elements::<f32>()?);
    for (length, (x, y)) in result.elements_mut::<f32>()?.iter_mut().zip(pairs) {
        *length = (x * x + y * y + floor * floor).sqrt();
    }
    Ok(())
}

/// A program of your own needs `cubecl = "0.11"` among its dependencies for this.
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "cubecl-cpu"))]
mod gpu {
    use cubecl::prelude::*;

    #[cube(launch)]
    fn kernel(x: &[f32], y: &[f32], out: &mut [f32], len: u32, floor: f32) {
        let at = ABSOLUTE_POS;
        if at < len as usize {
            out[at] = (x[at] * x[at] + y[at] * y[at] + floor * floor).sqrt();
        }
    }

    pub fn launch(client: &Client, operands: &[TensorBinding], result: &TensorBinding, floor: f32) {
        let (len, buffer) = (result.size(), |array: &TensorBinding| array.clone().into_buffer_arg());
        let units = CubeDim::new(client, len);
        let cubes = cubecl::calculate_cube_count_elemwise(client, len, units);
        kernel::launch(
            client,
            cubes,
            units,
            buffer(&operands[0]),
            buffer(&operands[1]),
            buffer(result),
            len as u32,
            floor,
        );
    }
}

#[track_caller]
fn length(x: &Tensor, y: &Tensor, floor: f32) -> Tensor {
    ops::custom(Length { floor }, &[x, y]).map(|mut results| results.remove(0)).into()
}

/// Moves a point towards the place whose distances to the towns add up to the least.
#[jit]
fn step(point: &Parameter, opt: &optim::Adam, towns: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(point, || {
        let offsets = towns - point.value();
        length(&offsets.select(1, 0), &offsets.select(1, 1), 1e-3).sum_all()
    })?;
    opt.step(&grads)?;
    Ok(loss)
}

fn main() -> Result<()> {
    // For four towns, that is where the diagonals cross: at (2, 2).
    let towns = Tensor::from_vec(vec![0.0f32, 0.0, 4.0, 0.0, 7.0, 7.0, 0.0, 4.0], [4, 2]);
    let point = Parameter::new(Tensor::zeros([2]) - 1.0);
    let opt = optim::Adam::new(point.trainable_params(), 0.1);
    for _ in 0..300 {
        step(&point, &opt, &towns)?;
    }
    let found = point.value().to_vec::<f32>()?;
    println!("point: {:.3} {:.3}", found[0], found[1]);
    Ok(())
}
