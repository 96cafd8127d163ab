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
fn a_thawed_parameter_counts_its_own_steps() {
    let rules: [fn(ParameterTuple) -> Box<dyn Optimizer>; 3] = [
        |parameters| Box::new(optim::Adam::new(parameters, 0.01)),
        |parameters| Box::new(optim::AdamW::new(parameters, 0.01).weight_decay(0.0)),
        |parameters| Box::new(optim::SGD::new(parameters, 0.01).momentum(0.5).dampening(0.5)),
    ];
    for (rule, is_compiled, is_frozen) in
        rules.iter().flat_map(|rule| [(rule, false, true), (rule, true, true), (rule, true, false)])
    {
        let [early, late] = [(); 2].map(|()| Parameter::new(floats(&[0.0])));
        let opt = rule([early.clone(), late.clone()].into());
        let step = maybe_compiled(is_compiled, |trained: &Vec<Parameter>| {
            opt.step(&value_and_grad(trained, || -(early.value() + &late).sum_all())?.1)
        });
        // It is frozen, or else left out of the gradient call.
        late.set_requires_grad(!is_frozen);
        let first = if is_frozen { vec![early.clone(), late.clone()] } else { vec![early.clone()] };
        (0..cases(1000)).for_each(|_| step(&first));
        late.set_requires_grad(true);
        for count in 1..=10 {
            step(&vec![early.clone(), late.clone()]);
            assert_each(&late.value(), &[0.01 * f64::from(count)], 1e-5);
        }
    }
}

#[test]
fn only_fields_named_gamma_or_beta_are_spared_decay() {
    #[derive(Cell)]
    struct Net {
        beta_head: nn::Dense,
        gamma: nn::Dense,
        alphabetagamma: Parameter,
        beta_norm: nn::LayerNorm,
    }
    for is_compiled in [false, true] {
        let [beta_head, gamma] = [(); 2].map(|()| nn::Dense::new(1, 1).has_bias(false));
        let net =
            Net { beta_head, gamma, alphabetagamma: Parameter::new(floats(&[0.0])), beta_norm: nn::LayerNorm::new(1) };
        let all = net.trainable_params();
        all.iter().for_each(|parameter| parameter.assign(&parameter.value().ones_like()).unwrap());
        let opt = optim::AdamW::new(all.clone(), 0.5).weight_decay(1.0);
        let zeros = || all.iter().map(|parameter| (parameter.clone(), parameter.value().zeros_like())).collect();
        maybe_compiled(is_compiled, |(): &()| opt.step(&zeros()))(&());
        assert_eq!(
            Vec::from_iter(all.iter().map(|parameter| values(&parameter.value())[0])),
            [0.5, 0.5, 0.5, 1.0, 1.0]
        );
    }
}

#[test]
fn a_gradient_whose_square_overflows_still_moves_adam() {
    let w = Parameter::new(floats(&[1.0]));
    optim::Adam::new(w.clone(), 0.1).step(&gradient(&w, &[3e19])).unwrap();
    assert_values(&w.value(), &[0.9]);
}

#[test]
fn frozen_parameters_stay_and_groups_must_be_known() {
    let (body, head) = (nn::Dense::new(2, 2), nn::BatchNorm::new(2));
    let opt = optim::SGD::new((&body, &head).trainable_params(), 1.0);
    let moves = || {
        let before = [&body.weight, &head.beta].map(|parameter| values(&parameter.value()));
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
