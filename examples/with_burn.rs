//! Puts a compiled sporecast model in the middle of a Burn program: `cargo run --example with_burn --features burn`.

use burn_tensor::{Device as BurnDevice, Distribution, Tensor as BurnTensor};
use sporecast::prelude::*;

#[jit]
fn score(layer: &nn::Dense, x: &Tensor) -> Tensor {
    layer.call(x).softmax(-1)
}

fn main() -> Result<()> {
    let device = BurnDevice::flex();
    let features = BurnTensor::<2>::random([3, 8], Distribution::Normal(0.0, 1.0), &device);

    let shares = score(&nn::Dense::new(8, 4), &Tensor::from_burn(features));

    let shares: BurnTensor<2> = shares.to_burn(&device)?;
    println!("the shares of each row add up to {}", shares.sum_dim(1).into_data());
    Ok(())
}
