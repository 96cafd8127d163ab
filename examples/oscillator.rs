//! Solves a differential equation with a network: the damped oscillator `u'' + 2 u' + 26 u = 0` from `u = 1` and
//! `u' = -1`, whose solution is `exp(-t) cos(5 t)`. The loss is the equation itself, so one compiled step takes two
//! derivatives by time and a third by the weights.

use sporecast::prelude::*;

const END: f64 = 2.0;
const STEPS: usize = 4000;

#[jit]
struct Motion {
    hidden: [nn::Dense; 2],
    out: nn::Dense,
}

impl Construct for Motion {
    /// From times `[n, 1]` to positions. Whatever the weights, they start as the equation's must.
    fn construct(&self, t: &Tensor) -> Tensor {
        let features = self.hidden.iter().fold((t - END / 2.0) * 4, |x, layer| layer.call(&x).sin());
        1.0 - t + (t * 3).tanh().square() * self.out.call(&features)
    }
}

#[jit(fullgraph)]
fn train_step(net: &Motion, opt: &optim::Adam, rate: Mutable<f64>) -> Result<Tensor> {
    let t = Tensor::rand([64, 1]) * END;
    // Each position depends on its own time alone, so the gradient of their sum holds every derivative.
    let speed = |t: &Tensor| grad(t, |t| net.call(t).sum_all());
    let (loss, grads) = value_and_grad(net, || -> Result<Tensor> {
        let acceleration = grad(&t, |t| speed(t).map(|speed| speed.sum_all()))?;
        Ok((acceleration + speed(&t)? * 2 + net.call(&t) * 26).square().mean_all())
    })?;
    opt.learning_rate().assign(&Tensor::full([], rate))?;
    opt.step(&grads)?;
    Ok(loss)
}

fn main() -> Result<()> {
    set_seed(1);
    let net = Motion { hidden: [nn::Dense::new(1, 32), nn::Dense::new(32, 32)], out: nn::Dense::new(32, 1) };
    let opt = optim::Adam::new(net.trainable_params(), 1e-2);
    for step in 1..=STEPS {
        let loss = train_step(&net, &opt, mutable(1e-2 * 0.01f64.powf(step as f64 / STEPS as f64)))?;
        if step % (STEPS / 8) == 0 {
            println!("step {step}: mean squared residual {:.5}", loss.item::<f32>()?);
        }
    }
    println!("{}", jit::report());
    let t = Tensor::linspace(0.0, END, 200).unsqueeze(1);
    let error = net.call(&t) - (-&t).exp() * (&t * 5).cos();
    println!("largest error: {:.5}", error.abs().max_all().item::<f32>()?);
    Ok(())
}
