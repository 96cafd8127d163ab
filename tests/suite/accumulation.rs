//! A window of accumulated batches makes the step of one large batch.

use crate::support::*;
use data::Dataset;
use optim::Accumulate;
use sporecast::prelude::*;
use train::Model;

fn net() -> nn::Dense {
    nn::Dense::from_parameters(Parameter::new(counting([3, 4]).cos()), None)
}

/// Of the first three, none counts for a loss that ignores -100.
fn items() -> (Tensor, Tensor) {
    let labels = integers(&[-100, -100, -100, 0, 2, -100, 1, 1, 2, 0, -100, 2, 2, 1, 0, 1, -100, 0, 2]);
    (counting([19, 4]).sin(), labels)
}

fn momentum(net: &nn::Dense) -> optim::Momentum {
    optim::Momentum::new(net.trainable_params(), 0.3, 0.5).weight_decay(0.1).schedule(optim::Schedule::step(1, 0.8))
}

fn weighted() -> nn::CrossEntropyLoss {
    nn::CrossEntropyLoss::new().weight(&floats(&[1.0, 5.0, 0.2]))
}

#[jit]
fn compiled_loss(logits: &Tensor, labels: &Tensor) -> Tensor {
    nn::CrossEntropyLoss::new().loss(logits, labels)
}

#[jit]
fn compiled_sum(x: &Tensor) -> Tensor {
    x.square().sum_all()
}

#[test]
fn a_loop_of_one_s_own_weighs_each_batch_by_its_divisor() {
    let criterion = weighted();
    type Loss<'a> = &'a (dyn Fn(&nn::Dense, &Tensor, &Tensor) -> Tensor + Sync);
    let losses: [Loss; 17] = [
        &|net, x, _| net.call(x).square().mean_all(),
        &|net, x, labels| ops::cross_entropy(&net.call(x), &labels.relu()),
        &|net, x, labels| criterion.loss(&net.call(x), labels),
        &|net, x, labels| criterion.loss(&net.call(x), labels) * 0.5 + net.weight.value().square().mean_all(),
        &|net, x, labels| compiled_loss(&net.call(x), labels),
        &|net, x, _| -(net.call(x).tanh() * x.narrow(1, 0, 1).abs()).sum_all() / x.narrow(1, 0, 1).abs().sum_all(),
        &|net, x, _| net.weight.value().square().mean_all() + net.call(x).square().mean_all(),
        &|net, x, _| net.weight.value().pow(2).sum_all() / 2 + ops::mse_loss(&net.call(x), &x.narrow(1, 0, 3)),
        &|net, x, _| net.call(x).square().mean(0).mean_all(),
        &|net, x, _| net.call(x).square().mean(0).sum_all(),
        &|net, x, _| net.call(x).square().sum_all() / 2 / x.dim(0),
        &|net, x, _| (net.call(x).square().sum(1) / x.abs().sum(1)).mean_all(),
        &|net, x, _| (net.call(x).square().sum(1) + net.call(x).abs().mean_all()).mean_all(),
        &|net, x, _| compiled_sum(&net.call(x)) / x.dim(0),
        &|net, x, _| recompute(|| net.call(x).square().sum_all()) / x.dim(0),
        &|net, x, _| scan(Tensor::zeros([]), &net.call(x), |sum, row| (sum + row.square().sum_all(), ())).0 / x.dim(0),
        &|net, x, labels| {
            let tasks = [net.call(x), -net.call(x)].map(|logits| criterion.loss(&logits, labels));
            ops::stack(&tasks, 0).mean_all()
        },
    ];
    for (index, loss) in losses.into_iter().enumerate() {
        for is_compiled in [false, true] {
            let (whole, parts, (x, labels)) = (net(), net(), items());
            let (plain, opt) = (momentum(&whole), Accumulate::new(momentum(&parts), 3));
            let step = maybe_compiled(is_compiled, |(x, labels): &(Tensor, Tensor)| {
                opt.step(&value_and_grad(&parts, || loss(&parts, x, labels))?.1)
            });
            let flush = maybe_compiled(is_compiled, |(): &()| opt.flush());
            for sizes in [&[3, 14, 2][..], &[7, 12], &[9, 1, 9]] {
                x.split(0, sizes).into_iter().zip(labels.split(0, sizes)).for_each(|batch| step(&batch));
                flush(&());
                plain.step(&value_and_grad(&whole, || loss(&whole, &x, &labels)).unwrap().1).unwrap();
                assert_close(&parts.weight.value(), &whole.weight.value(), 1e-5, &format!("loss {index}, {sizes:?}"));
            }
        }
    }
}

#[test]
fn one_graph_serves_every_step_of_a_window() {
    #[jit]
    fn accumulating_step(net: &nn::Dense, opt: &dyn Optimizer, x: &Tensor) -> Result<()> {
        opt.step(&value_and_grad(net, || net.call(x).square().mean_all())?.1)
    }
    let net = net();
    let opt = Accumulate::new(optim::Adam::new(net.trainable_params(), 0.1), 3);
    (2..9).for_each(|rows| accumulating_step(&net, &opt, &counting([rows, 4])).unwrap());
    assert_traces("accumulating_step", 1);
}

#[test]
fn a_weight_can_be_given_and_control_flow_hides_it_both_ways() {
    for is_compiled in [false, true] {
        for (is_given, expected) in [(true, -2.5), (false, -2.0)] {
            let w = Parameter::new(Tensor::zeros([]));
            let opt = Accumulate::new(optim::SGD::new(w.clone(), 1.0), 2);
            let step = maybe_compiled(is_compiled, |x: &Tensor| {
                let loss = || cond(&x.sum_all().gt(0), || (x * &w).mean_all(), || w.value());
                let gradients = value_and_grad(&w, loss)?.1;
                opt.step(&if is_given { gradients.weighted(x.dim(0)) } else { gradients })
            });
            [floats(&[1.0]), floats(&[3.0; 3])].iter().for_each(step);
            assert_values(&w.value(), &[expected]);
        }
    }
}

#[test]
fn a_model_steps_what_is_left_at_the_end_of_each_epoch() -> Result<()> {
    fn compare<L: Loss + 'static>(case: &str, loss: impl Fn() -> L) -> Result<()> {
        let (whole, parts, set) = (net(), net(), Dataset::from_tensors(items()));
        let mut plain = Model::new(whole.clone(), loss(), momentum(&whole)).max_norm(0.7);
        let mut model = Model::new(parts.clone(), loss(), Accumulate::new(momentum(&parts), 4)).max_norm(0.7);
        // Ten batches, of which the last has one item.
        plain.train(2, &set.clone().batch(8), &mut [])?;
        model.train(2, &set.clone().batch(2), &mut [])?;
        assert_close(&parts.weight.value(), &whole.weight.value(), 1e-5, case);
        let [small, large] = [&model.history(), &plain.history()].map(|history| history.get("loss").unwrap()[1].into());
        assert_near(&[small], &[large], 1e-5, case);
        assert_near(&[model.eval(&set.clone().batch(3))?["loss"]], &[plain.eval(&set.batch(19))?["loss"]], 1e-5, case);
        Ok(())
    }
    compare("a function", || |logits: &Tensor, labels: &Tensor| ops::cross_entropy(logits, &labels.relu()))?;
    compare("ignored labels", nn::CrossEntropyLoss::new)?;
    compare("class weights", weighted)?;
    compare("a function that ignores labels", || |logits: &Tensor, labels: &Tensor| compiled_loss(logits, labels))?;
    compare("a mean of means", || |logits: &Tensor, _: &Tensor| logits.square().mean(0).mean_all())?;
    compare("two divisions", || |logits: &Tensor, _: &Tensor| logits.square().sum_all() / 2 / logits.dim(0))?;
    compare("a sum", || nn::CrossEntropyLoss::new().reduction(nn::Reduction::Sum))
}

#[test]
fn an_epoch_of_ignored_labels_has_a_loss_of_zero() -> Result<()> {
    let (net, set) = (net(), Dataset::from_tensors(items()).slice(0..3).batch(2));
    let mut model = Model::new(net.clone(), nn::CrossEntropyLoss::new(), momentum(&net));
    model.train(1, &set, &mut [])?;
    assert_eq!(f64::from(model.history().get("loss").unwrap()[0]), 0.0);
    Ok(())
}

#[test]
fn a_parameter_is_stepped_if_any_batch_of_the_window_has_used_it() {
    let rules: [fn(optim::AdamW) -> Box<dyn Optimizer>; 2] =
        [|adam| Box::new(Accumulate::new(adam, 2)), |adam| Box::new(Accumulate::new(Accumulate::new(adam, 2), 1))];
    for (rule, is_compiled) in rules.iter().flat_map(|rule| [(rule, false), (rule, true)]) {
        let [parameters, twins] = [(); 2].map(|()| [1.0, 2.0, 3.0].map(|value| Parameter::new(floats(&[value]))));
        let adam =
            |parameters: &[Parameter; 3]| optim::AdamW::new(parameters.clone(), 0.1).epsilon(1.0).weight_decay(0.5);
        let (opt, plain) = (rule(adam(&parameters)), adam(&twins));
        let step = maybe_compiled(is_compiled, |used: &Parameter| {
            opt.step(&value_and_grad(used, || used.value().square().sum_all())?.1)
        });
        for window in [[0, 1], [1, 1], [2, 0], [0, 0]] {
            window.iter().for_each(|&used| step(&parameters[used]));
            // Half of the gradient of each square.
            plain.step(&window.iter().map(|&used| (twins[used].clone(), twins[used].value())).collect()).unwrap();
            parameters
                .iter()
                .zip(&twins)
                .for_each(|(parameter, twin)| assert_close(&parameter.value(), &twin.value(), 1e-5, "a parameter"));
        }
    }
}
