//! Mixed precision and loss scaling.

use crate::support::*;
use DType::{BF16, F16, F32};
use amp::{Level, Operations, Policy};
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn kinds(x: &Tensor) -> Vec<Tensor> {
    let (product, ones) = (x.matmul(x), x.i(0).ones_like());
    let normal = ops::layer_norm(&product, &ones, &ones, 1e-5);
    vec![
        product.clone(),
        x + x,
        product.relu(),
        product.exp(),
        product.softmax(1),
        product.sum(0),
        normal,
        ops::mse_loss(&product, x),
    ]
}

#[test]
fn each_level_gives_each_kind_of_operation_its_type() {
    #[jit]
    fn compiled_kinds(x: &Tensor) -> Vec<Tensor> {
        kinds(x)
    }
    let x = counting([2, 2]) / 8;
    let policy = |level| Policy::new(level, BF16);
    for (policy, expected) in [
        (policy(Level::O0), "ffffffff"),
        (policy(Level::O1), "hfffffff"),
        (policy(Level::O2), "hhhhhhff"),
        (policy(Level::O3), "hhhhhhhh"),
        (policy(Level::Auto), "hfhfffff"),
        (
            policy(Level::Auto).low(Operations::Softmax).unchanged(Operations::Exp).full(Operations::Arithmetic),
            "hffhhfff",
        ),
    ] {
        for results in [amp::autocast(policy, || kinds(&x)), amp::autocast(policy, || compiled_kinds(&x))] {
            assert_eq!(
                String::from_iter(results.iter().map(|result| if result.dtype() == BF16 { 'h' } else { 'f' })),
                expected
            );
            results.iter().zip(kinds(&x)).for_each(|(result, exact)| assert_close(result, &exact, 2e-2, expected));
        }
    }
    assert_traces("compiled_kinds", 6);
    assert_fails(&amp::autocast(Policy::new(Level::O1, F32), || x.matmul(&x)), ErrorKind::DType, "needs f16 or bf16");
}

#[test]
fn weights_gradients_and_updates_stay_f32() {
    // Both the weight's last digits and its step are lost in bf16.
    let net = nn::Dense::from_parameters(Parameter::new(Tensor::full([1, 1], 1.001)), None);
    let opt = optim::SGD::new(net.trainable_params(), 1e-4);
    amp::autocast(Policy::new(Level::O3, BF16), || {
        let (loss, grads) = value_and_grad(&net, || net.call(&Tensor::full([1, 1], 3)).sum_all()).unwrap();
        assert_eq!((values(&loss), grads.get(&net.weight).unwrap().dtype()), (vec![3.0], F32));
        opt.step(&grads).unwrap();
    });
    assert_values(&net.weight.value(), &[1.0007]);
}

#[test]
fn a_compiled_step_skips_an_overflow_and_adjusts_its_scale() {
    #[jit]
    fn scaled_step(
        net: &amp::AutoCast<nn::Dense>,
        opt: &optim::Momentum,
        scaler: &amp::LossScaler,
        x: &Tensor,
    ) -> Result<Tensor> {
        scaler.step(opt, &scaler.value_and_grad(net, || net.call(x).sum_all() * 1e-8)?.1)
    }
    let dense = nn::Dense::from_parameters(Parameter::new(Tensor::zeros([1, 1])), None);
    let net = amp::auto_mixed_precision(dense, Policy::new(Level::O2, F16));
    let (opt, scaler) = (optim::Momentum::new(net.trainable_params(), 1e8, 1.0), amp::LossScaler::new().window(2));
    // Without scaling, a gradient of 1e-8 is 0 in f16.
    for (x, is_taken, power, weight) in
        [(1.0, true, 24, -1.0), (1e6, false, 23, -1.0), (1.0, true, 23, -3.0), (1.0, true, 24, -6.0)]
    {
        assert_eq!(
            scaled_step(&net, &opt, &scaler, &Tensor::full([1, 1], x)).unwrap().item::<bool>().unwrap(),
            is_taken
        );
        assert_values(&scaler.scale(), &[2f64.powi(power)]);
        assert_near(&values(&net.weight.value()), &[weight], 1e-3, "the weight");
    }
    assert_values(&opt.get_parameters().named("global_step").unwrap().value(), &[3.0]);
    assert_traces("scaled_step", 1);
}
