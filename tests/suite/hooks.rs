//! Hooks on cells and parameters, eager and compiled.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::sync::{Arc, Mutex};

/// `2 x`.
fn doubling() -> nn::Dense {
    nn::Dense::from_parameters(Parameter::new(Tensor::full([1, 1], 2)), None)
}

type Sighting = (&'static str, Vec<f64>);

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Sighting>>>);

impl Log {
    fn observer(&self, name: &'static str) -> impl Fn(&Tensor) + use<> {
        let log = self.clone();
        move |x| log.0.lock().unwrap().push((name, values(x)))
    }

    fn take(&self) -> Vec<Sighting> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn slopes(net: &nn::Dense, x: &Tensor) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
    value_and_grad_at(net, &[x], |x| net.call(&x[0]).square().sum_all())
}

#[test]
fn hooks_replace_values_in_order_and_observers_see_every_call() {
    #[jit]
    fn hooked_slopes(net: &nn::Dense, x: &Tensor) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        slopes(net, x)
    }
    #[jit]
    fn hooked_forward(net: &nn::Dense, x: &Tensor) -> Tensor {
        net.call(x)
    }
    let around =
        |net: &nn::Dense, x: &Tensor| value_and_grad_at(net, &[x], |x| hooked_forward(net, &x[0]).square().sum_all());
    let recomputed = |net: &nn::Dense, x: &Tensor| {
        value_and_grad_at(net, &[x], |x| recompute(|| net.call(&x[0]).square()).sum_all())
    };
    for run in [slopes, hooked_slopes, around, recomputed] {
        let (net, log) = (doubling(), Log::default());
        let after = log.observer("after");
        let handles = [
            net.register_forward_pre_hook(|x| x + 1).unwrap(),
            net.register_forward_pre_hook(|x| x * 3).unwrap(),
            net.register_forward_pre_hook(log.observer("before")).unwrap(),
            net.register_forward_hook(|x, y| y + x).unwrap(),
            net.register_forward_hook(move |_, y| after(y)).unwrap(),
            net.register_backward_pre_hook(log.observer("incoming")).unwrap(),
            net.register_backward_pre_hook(|gradient| gradient / 2).unwrap(),
            net.register_backward_hook(log.observer("outgoing")).unwrap(),
            net.weight.register_hook(|gradient| -gradient),
            net.weight.register_hook(log.observer("weight")),
        ];
        for (x, rows) in [(1.0, 1), (2.0, 2), (0.0, 3), (1.0, 2)] {
            let (loss, gradients, inputs) = run(&net, &Tensor::full([rows, 1], x)).unwrap();
            let (seen, count) = (3.0 * (x + 1.0), rows as f64);
            let (y, each) = (3.0 * seen, |value: f64| vec![value; rows]);
            assert_values(&loss, &[y * y * count]);
            assert_values(&inputs[0], &each(9.0 * y));
            assert_values(gradients.get(&net.weight).unwrap(), &[-y * seen * count]);
            let expected =
                [("before", each(seen)), ("after", each(y)), ("incoming", each(2.0 * y)), ("outgoing", each(3.0 * y))];
            assert_eq!(log.take(), [&expected[..], &[("weight", vec![-y * seen * count])]].concat());
        }
        handles.iter().chain(&handles).for_each(sporecast::HookHandle::remove);
        assert_values(&run(&net, &Tensor::ones([1, 1])).unwrap().0, &[4.0]);
        assert!(log.take().is_empty());
    }
    assert_traces("hooked_slopes", 2);
    assert_eq!(report("hooked_forward").eager_calls, 4, "the calls that have backward hooks");
}

#[test]
fn an_observer_sees_each_step_of_a_loop_and_may_read_what_a_step_has_updated() {
    #[jit]
    fn watched_step(net: &nn::Dense, opt: &optim::SGD, xs: &Tensor) -> Result<()> {
        opt.step(&value_and_grad(net, || scan((), xs, |(), x| ((), net.call(&x))).1.sum_all())?.1)
    }
    let (net, log) = (doubling(), Log::default());
    let (opt, weight, see) = (optim::SGD::new(net.trainable_params(), 0.0), net.weight.clone(), log.observer("y"));
    let handle = net.register_forward_hook(move |_, y| see(&(y + weight.value().sum_all()))).unwrap();
    for _ in 0..2 {
        watched_step(&net, &opt, &counting([2, 1])).unwrap();
        assert_eq!(log.take(), [("y", vec![2.0]), ("y", vec![4.0])]);
    }
    handle.remove();
    assert_traces("watched_step", 1);
}

#[test]
fn a_hook_belongs_to_one_cell() {
    let (first, x) =
        (nn::Dense::new(1, 1).weight_init(nn::Init::Constant(2.0)).bias_init(nn::Init::Constant(0.0)), floats(&[1.0]));
    let tied = nn::Dense::from_parameters(first.weight.clone(), Some(Parameter::new(floats(&[0.0]))));
    first.register_forward_hook(|_, y| y * 10).unwrap();
    assert_values(&ops::concat(&[first.call(&x), tied.call(&x), doubling().call(&x)], 0), &[20.0, 2.0, 2.0]);
    assert_error(&nn::ReLU.register_forward_hook(|_, _| ()).unwrap_err(), ErrorKind::Value, "`CellSettings` field");
    first.weight.register_hook(|gradient| gradient.sum_all());
    assert_error(
        &slopes(&first, &x).unwrap_err(),
        ErrorKind::Gradient,
        "it gives f32 [] for a parameter that is f32 [1, 1]",
    );
}
