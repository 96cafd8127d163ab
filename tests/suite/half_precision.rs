//! What should add up does so in `f32`, whatever the type of the parameters.

use crate::support::*;
use DType::{BF16, F16, F32};
use sporecast::prelude::*;

fn parameter(value: f64, dtype: DType) -> Parameter {
    Parameter::new(Tensor::full([1], value).cast(dtype))
}

#[test]
fn the_gradient_of_a_weight_that_is_used_many_times_is_summed_in_f32() {
    let losses: [fn(&Tensor, &Tensor) -> Tensor; 7] = [
        |w, xs| scan(w.zeros_like(), xs, |sum, _| (sum + w, ())).0,
        |w, xs| scan((w.zeros_like(), w.clone()), xs, |(sum, w), _| ((sum + &w, w), ())).0.0,
        |w, xs| scan(w.zeros_like(), xs, |sum, x| (cond(&x.ge(0), || &sum + w, || sum.clone()), ())).0,
        |w, xs| xs.unbind(0).iter().fold(w.zeros_like(), |sum, _| sum + w),
        |w, xs| (xs.ones_like().cast(w.dtype()) * w).cast(F32),
        |w, xs| w.index_select(0, &xs.zeros_like()).cast(F32),
        |w, xs| vmap(xs, |_| recompute(|| w.cast(F32))),
    ];
    let steps = if cases(1) == 1 { 1001 } else { 301 };
    for loss in losses {
        let w = parameter(1.0, BF16);
        let gradients = |xs: &Tensor| {
            let of_input = grad(&w.value(), |w| loss(w, xs).sum_all())?;
            Ok((value_and_grad(&w, || loss(&w.value(), xs).sum_all())?.1.get(&w).unwrap().clone(), of_input))
        };
        for (of_parameter, of_input) in both_ways(&Tensor::arange(steps), gradients) {
            assert_eq!(of_parameter.to_vec::<f32>().unwrap(), [steps as f32]);
            assert_eq!(of_input.to_vec::<sporecast::bf16>().unwrap(), [sporecast::bf16::from_f32(steps as f32)]);
        }
    }
}

#[test]
fn a_gradient_may_lie_outside_the_range_of_its_parameter() {
    #[jit]
    fn widened(net: &nn::Dense, x: &Tensor) -> Tensor {
        net.call(x).sum_all()
    }
    let net = nn::Dense::from_parameters(Parameter::new(Tensor::ones([1, 2]).cast(F16)), None);
    let gradient = |x: &Tensor| Ok(value_and_grad(&net, || widened(&net, x))?.1.get(&net.weight).unwrap().clone());
    both_ways(&floats(&[1e-9, 1e6]), gradient).iter().for_each(|gradient| assert_each(gradient, &[1e-9, 1e6], 1e-6));
}

#[test]
fn a_half_parameter_trains_as_its_f32_twin() {
    let rules: [fn(Parameter) -> Box<dyn Optimizer>; 7] = [
        |w| Box::new(optim::Adam::new(w, 1e-3)),
        |w| Box::new(optim::AdamW::new(w, 1e-4).weight_decay(0.5)),
        |w| Box::new(optim::SGD::new(w, 1e-4)),
        |w| Box::new(optim::Momentum::new(w, 1e-5, 0.9)),
        |w| Box::new(optim::RMSProp::new(w, 1e-4)),
        |w| Box::new(optim::Adagrad::new(w, 1e-3)),
        |w| Box::new(optim::Accumulate::new(optim::Adam::new(w, 1e-3), 4)),
    ];
    // Each step is slow on a software device.
    for (index, rule) in rules.into_iter().enumerate().take(if cases(1) == 1 { 7 } else { 1 }) {
        for (dtype, is_compiled) in [(BF16, false), (BF16, true), (F16, true)] {
            let [half, twin] = [dtype, F32].map(|dtype| {
                let w = parameter(1.0, dtype);
                let opt = rule(w.clone());
                let step =
                    maybe_compiled(is_compiled, |(): &()| opt.step(&value_and_grad(&w, || w.value().sum_all())?.1));
                (0..200).for_each(|_| step(&()));
                w.value()
            });
            assert!(values(&twin)[0] < 0.99 && half.dtype() == dtype);
            assert_eq!(values(&half), values(&twin.cast(dtype)), "rule {index} in {dtype}");
            if index == 0 {
                assert_each(&twin, &[0.8], 1e-4);
            }
        }
    }
}

#[test]
fn the_digits_that_an_optimizer_keeps_follow_sparse_rows_checkpoints_and_assignments() -> Result<()> {
    let start = || {
        let table = Parameter::new(Tensor::ones([2, 1]).cast(BF16));
        table.set_sparse_grad(true);
        optim::SGD::new(table, 1e-3)
    };
    let steps = |opt: &optim::SGD, count: usize| {
        let table = &opt.parameters()[0];
        let step = |_| opt.step(&value_and_grad(table, || table.value().index_select(0, &integers(&[1])).sum_all())?.1);
        (0..count).try_for_each(step).map(|()| values(&table.value()))
    };
    let (folder, mut opt) = (tempfile::tempdir().unwrap(), start());
    // One step alone rounds to nothing.
    for _ in 0..16 {
        steps(&opt, 1)?;
        io::save_checkpoint(&opt, folder.path().join("run"))?;
        opt = start();
        io::restore(&opt, folder.path().join("run"))?;
    }
    assert_eq!(steps(&opt, 0)?, [1.0, 1.0 - 4.0 / 256.0]);
    opt.parameters()[0].assign(&Tensor::zeros([2, 1]))?;
    assert_near(&steps(&opt, 1)?, &[0.0, -1e-3], 1e-2, "after an assignment");
    Ok(())
}

#[test]
fn gradients_are_unscaled_scaled_and_added_in_f32() {
    let (w, scaler) = (parameter(1.0, F16), amp::LossScaler::new());
    let unscaled =
        |x: &Tensor| scaler.value_and_grad(&w, || (w.value() * &w).cast(F32).sum_all() * x).map(|both| both.1);
    for gradients in both_ways(&floats(&[1e-9]), unscaled) {
        assert_each(gradients.get(&w).unwrap(), &[2e-9], 1e-3);
    }
    let collected = |x: &Tensor| {
        let gradients = Gradients::from_iter([(w.clone(), x.clone()), (w.clone(), x * &w)]);
        Ok(gradients.scale(1e-20).get(&w).unwrap().clone())
    };
    both_ways(&floats(&[60000.0]).cast(F16), collected).iter().for_each(|sum| assert_each(sum, &[1.2e-15], 1e-6));
}

#[test]
fn running_statistics_of_half_precision_keep_moving() {
    for is_compiled in [false, true] {
        let mut norm = nn::BatchNorm::new(1).momentum(0.999);
        [norm.moving_mean, norm.moving_variance] = [(); 2].map(|()| Parameter::frozen(Tensor::ones([1]).cast(BF16)));
        norm.set_train(true);
        let step = maybe_compiled(is_compiled, |x: &Tensor| Ok(norm.call(x)));
        (0..100).for_each(|_| drop(step(&floats(&[1.0, 3.0]).unsqueeze(1).cast(BF16))));
        for statistic in [&norm.moving_mean, &norm.moving_variance] {
            assert_each(&statistic.value(), &[2.0 - 0.999f64.powi(100)], 4e-3);
        }
    }
}

#[test]
fn a_skipped_step_changes_nothing_but_the_scale_and_the_random_numbers() {
    // The forward pass overflows, and then only the backward pass.
    for (size, is_compiled) in [(1e6, false), (1e6, true), (1.0, false), (1.0, true)] {
        let layers = nn::SequentialCell::new().append(nn::Dense::new(2, 2)).append(nn::BatchNorm::new(2));
        let net = amp::auto_mixed_precision(layers, amp::Policy::new(amp::Level::O2, F16));
        let (calls, generator) = (Parameter::frozen(Tensor::scalar(0i64)), Generator::new(1));
        let (opt, scaler) = (optim::Adam::new(net.trainable_params(), 0.1), amp::LossScaler::new());
        net.set_train(true);
        let state = || Vec::from_iter((&net, &opt, &calls).get_parameters().iter().map(|state| values(&state.value())));
        let before = (state(), values(&generator.get_state()));
        let step = maybe_compiled(is_compiled, |x: &Tensor| {
            let loss = || {
                calls
                    .assign(&(calls.value() + 1))
                    .map(|()| (net.call(x) * generator.draw(|| x.rand_like()) * 1e3).sum_all())
            };
            scaler.step(&opt, &scaler.value_and_grad(&net, loss)?.1)
        });
        assert_values(&step(&(counting([3, 2]).square() * size)), &[0.0]);
        assert_values(&scaler.scale(), &[2f64.powi(23)]);
        assert!(state() == before.0 && values(&generator.get_state()) != before.1);
    }
}

#[test]
fn a_batch_that_is_not_finite_spoils_neither_statistics_nor_the_loss_of_an_epoch() -> Result<()> {
    let norm = nn::BatchNorm::new(2);
    norm.set_train(true);
    norm.call(&floats(&[f32::INFINITY, 1.0, 0.0, 3.0]).reshape([2, 2])).check()?;
    assert_values(&norm.moving_mean.value(), &[0.0, 0.2]);

    let net = nn::Dense::from_parameters(Parameter::new(Tensor::ones([1, 1])), None);
    let opt = optim::SGD::new(net.trainable_params(), 0.0);
    let mut model = train::Model::new(net, ops::mse_loss, opt).amp(amp::Policy::new(amp::Level::O2, F16));
    let x = floats(&[2.0, 1e6, 4.0]).unsqueeze(1);
    model.train(1, &data::Dataset::from_tensors((x.clone(), x.zeros_like())).batch(1), &mut [])?;
    assert_eq!(model.history().get("loss").unwrap(), [10.0]);
    Ok(())
}
