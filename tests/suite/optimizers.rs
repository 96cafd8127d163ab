//! Rules, schedules, freezing and accumulation, against their definitions.

use crate::support::*;
use optim::Schedule;
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn gradient(parameter: &Parameter, values: &[f32]) -> Gradients {
    [(parameter.clone(), floats(values))].into_iter().collect()
}

#[test]
fn rmsprop_follows_its_rule() {
    for centered in [false, true] {
        let w = Parameter::new(floats(&[1.0]));
        let opt = optim::RMSProp::new(w.clone(), 0.1).decay(0.8).momentum(0.5).epsilon(0.01).centered(centered);
        let (mut value, mut power, mut mean, mut moment) = (1.0, 1.0, 0.0, 0.0);
        for slope in [2.0, -1.0, 0.5] {
            opt.step(&gradient(&w, &[slope as f32])).unwrap();
            (power, mean) = (0.8 * power + 0.2 * slope * slope, 0.8 * mean + 0.2 * slope);
            moment = 0.5 * moment + 0.1 * slope / f64::sqrt(power - if centered { mean * mean } else { 0.0 } + 0.01);
            value -= moment;
            assert_values(&w.value(), &[value]);
        }
    }
}

#[test]
fn schedules_give_their_factors() {
    for (schedule, expected) in [
        (Schedule::constant().warmup(4), [0.25, 0.5, 0.75, 1.0, 1.0]),
        (Schedule::linear(2, 0.5).warmup(1), [1.0, 1.0, 0.75, 0.5, 0.5]),
        (Schedule::polynomial(4, 0.0, 2.0), [1.0, 0.5625, 0.25, 0.0625, 0.0]),
        (Schedule::cosine(3, 0.2), [1.0, 0.8, 0.4, 0.2, 0.2]),
        (Schedule::exponential(2, 0.25), [1.0, 0.5, 0.25, 0.125, 0.0625]),
        (Schedule::step(2, 0.1), [1.0, 1.0, 0.1, 0.1, 0.01]),
        (Schedule::milestones(&[1, 4], 0.5), [1.0, 0.5, 0.5, 0.5, 0.25]),
        (Schedule::inverse_sqrt().warmup(2), [0.5, 1.0, (2.0f64 / 3.0).sqrt(), 0.5f64.sqrt(), 0.4f64.sqrt()]),
        (Schedule::custom(|steps| (steps + 1).recip()), [1.0, 0.5, 1.0 / 3.0, 0.25, 0.2]),
    ] {
        assert_near(&values(&schedule.factor(&Tensor::arange(5))), &expected, 1e-5, &format!("{schedule:?}"));
    }
    assert_fails(&Schedule::cosine(0, 0.0).factor(&Tensor::arange(1)), ErrorKind::Value, "at least one step");
}

#[test]
fn accumulated_batches_make_the_step_of_their_union() {
    #[jit]
    fn accumulating_step(net: &nn::Dense, opt: &dyn Optimizer, x: &Tensor) -> Result<()> {
        opt.step(&value_and_grad(net, || net.call(x).square().mean_all())?.1)
    }
    let nets = [(); 2]
        .map(|()| Generator::new(1).draw(|| Tensor::randn([2, 3])))
        .map(|own| nn::Dense::from_parameters(Parameter::new(own), None));
    let adam = |net: &nn::Dense| optim::Adam::new(net.trainable_params(), 0.1).schedule(Schedule::step(1, 0.5));
    let (whole, parts) = (adam(&nets[0]), optim::Accumulate::new(adam(&nets[1]), 3));
    for _ in 0..3 {
        let x = Tensor::randn([6, 3]);
        accumulating_step(&nets[0], &whole, &x).unwrap();
        x.chunk(0, 3).iter().for_each(|x| accumulating_step(&nets[1], &parts, x).unwrap());
        assert_close(&nets[1].weight.value(), &nets[0].weight.value(), 1e-5, "the weights");
    }
    assert_traces("accumulating_step", 2);
}

#[test]
fn frozen_parameters_stay_and_groups_must_be_known() {
    let (body, head) = (nn::Dense::new(2, 2), nn::BatchNorm::new(2));
    let opt = optim::SGD::new((&body, &head).trainable_params(), 1.0);
    let moves = || {
        let before = [&body.weight, &head.beta].map(|own| values(&own.value()));
        opt.step(
            &value_and_grad(&(&body, &head), || head.call(&body.call(&Tensor::ones([1, 2]))).sum_all()).unwrap().1,
        )
        .unwrap();
        [before[0] != values(&body.weight.value()), before[1] != values(&head.beta.value())]
    };
    let frozen = head.freeze();
    assert_eq!(moves(), [true, false]);
    frozen.set_requires_grad(true);
    assert_eq!((moves(), head.moving_mean.requires_grad()), ([true, true], false));

    let stray = optim::SGD::new(head.beta.clone(), 1.0).group(optim::Group::new(body.trainable_params()));
    assert_error(&stray.step(&gradient(&head.beta, &[1.0, 1.0])).unwrap_err(), ErrorKind::Value, "a group has");
    let clipped = gradient(&head.beta, &[-3.0, 0.5]).clip_by_value(1);
    assert_values(clipped.get(&head.beta).unwrap(), &[-1.0, 0.5]);
    assert_values(gradient(&head.beta, &[0.0, 0.0]).clip_by_global_norm(0).get(&head.beta).unwrap(), &[0.0, 0.0]);
}
