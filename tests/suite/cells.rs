//! Cells, parameters and their names.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::collections::{BTreeMap, HashMap};

fn one() -> Parameter {
    Parameter::new(floats(&[1.0]))
}

#[derive(Cell)]
enum Tree {
    Leaf(Parameter),
    Fork { left: Box<Tree>, right: Option<Box<Tree>> },
}

#[test]
fn parameters_are_named_by_their_paths_and_tied_ones_are_listed_once() {
    #[derive(Cell)]
    struct Everything {
        r#type: Tree,
        sorted: BTreeMap<u8, Vec<Parameter>>,
        hashed: HashMap<String, nn::BatchNorm>,
        tied: (Parameter, [Parameter; 1]),
        #[cell(skip)]
        _hidden: std::sync::Mutex<Parameter>,
    }
    let shared = one();
    let cell = Everything {
        r#type: Tree::Fork { left: Box::new(Tree::Leaf(shared.clone())), right: None },
        sorted: [(7, vec![one(), Parameter::new(integers(&[1]))])].into(),
        hashed: ["b", "a"].map(|name| (name.into(), nn::BatchNorm::new(1))).into(),
        tied: (shared, [one()]),
        _hidden: one().into(),
    };
    let expected =
        ["type.left.0", "sorted.7.0", "hashed.a.gamma", "hashed.a.beta", "hashed.b.gamma", "hashed.b.beta", "tied.1.0"];
    assert_eq!(cell.trainable_params().names(), expected);
    assert_eq!(cell.get_parameters().len(), expected.len() + 5);
    assert!(!cell.is_training());
    cell.set_train(true);
    assert!(cell.hashed["b"].is_training());
}

#[test]
fn a_tied_weight_gets_the_sum_of_its_gradients_and_one_update() {
    let first = nn::Dense::from_parameters(Parameter::new(Tensor::full([1, 1], 3)), None);
    let net = (first.clone(), first);
    let (_, grads) = value_and_grad(&net, || net.1.call(&net.0.call(&floats(&[1.0])))).unwrap();
    optim::SGD::new(net.trainable_params(), 0.25).step(&grads).unwrap();
    assert_values(&net.1.weight.value(), &[1.5]);
}

#[test]
fn assigning_casts_keeps_the_shape_and_leaves_other_parameters_alone() {
    let start = floats(&[1.0, 2.0]);
    let [p, q] = [(); 2].map(|()| Parameter::new(start.clone()));
    let (_, grads) = value_and_grad(&[&p, &q], || p.value().sum_all()).unwrap();
    assert_values(grads.get(&q).unwrap(), &[0.0, 0.0]);
    p.assign(&integers(&[3, 4])).unwrap();
    assert_error(&p.assign(&floats(&[1.0])).unwrap_err(), ErrorKind::Shape, "has the shape [2], not [1]");
    assert_eq!([&p, &q].map(|parameter| parameter.value().to_vec::<f32>().unwrap()), [[3.0, 4.0], [1.0, 2.0]]);
}

#[test]
fn a_tuple_refuses_two_parameters_of_one_name_and_clones_under_a_prefix() {
    assert_error(&ParameterTuple::new([("w", one()), ("w", one())]).unwrap_err(), ErrorKind::Value, "named `w`");
    let tuple = ParameterTuple::new([("w", one())]).unwrap();
    let average = tuple.clone_with("average", |value| value * 2);
    assert_values(&(average.named("average.w").unwrap().value() - &tuple[0]), &[1.0]);
}

#[test]
fn weight_decay_skips_norms_and_a_step_skips_what_is_frozen() {
    #[jit]
    fn decay(cell: &ParameterTuple, opt: &optim::SGD) -> Result<()> {
        opt.step(&value_and_grad(cell, || Tensor::zeros([]))?.1)
    }
    let cell = ParameterTuple::new(["weight", "norm.gamma", "norm.beta", "frozen"].map(|name| (name, one()))).unwrap();
    let opt = optim::SGD::new(cell.clone(), 1.0).weight_decay(0.5);
    decay(&cell, &opt).unwrap();
    cell[3].set_requires_grad(false);
    decay(&cell, &opt).unwrap();
    assert_values(&ops::concat(&Vec::from_iter(cell.iter().map(Parameter::value)), 0), &[0.25, 1.0, 1.0, 0.5]);
}

#[test]
fn an_optimizer_refuses_impossible_settings_and_another_models_gradients() {
    let [p, q] = [one(), one()];
    let (_, grads) = value_and_grad(&p, || p.value()).unwrap();
    let rows: [(Box<dyn Optimizer>, _); 4] = [
        (Box::new(optim::SGD::new(q, 0.1)), "none of the 1 gradients"),
        (Box::new(optim::SGD::new(p.clone(), -0.1)), "learning rate must be at least 0"),
        (Box::new(optim::SGD::new(p.clone(), 0.1).nesterov(true)), "needs a momentum"),
        (Box::new(optim::Adam::new(p.clone(), 0.1).betas(0.9, 1.0)), "less than 1"),
    ];
    rows.iter().for_each(|(opt, words)| assert_error(&opt.step(&grads).unwrap_err(), ErrorKind::Value, words));
    assert_values(&p.value(), &[1.0]);
}

#[test]
fn tensors_and_cells_move_between_devices() {
    let (device, net) = (Device::default_device().unwrap(), nn::Dense::new(2, 2));
    assert!(Device::all().contains(&device) && device.to_string().parse::<Device>().unwrap() == device);
    let (x, expected) = (counting([3, 2]).to(Device::CPU), net.call(&counting([3, 2])));
    net.to(Device::CPU).unwrap();
    assert_close(&net.call(&x), &expected, 1e-6, "on the CPU");
    let gradient = grad(&x, |x| x.to(device).square().sum_all()).unwrap();
    assert_eq!((gradient.device(), values(&gradient)), (Device::CPU, values(&(&x * 2))));
    if device != Device::CPU {
        assert_fails(&(x + expected), ErrorKind::Device, "move one with `to`");
    }
}

#[test]
fn a_moment_that_decays_never_becomes_subnormal() {
    let p = one();
    let opt = optim::Momentum::new(p.clone(), 0.1, 0.6);
    let moment = opt.get_parameters().named("moments.0").unwrap().clone();
    moment.assign(&floats(&[1e-30])).unwrap();
    for _ in 0..60 {
        opt.step(&[(p.clone(), floats(&[0.0]))].into_iter().collect()).unwrap();
        assert!(!moment.value().item::<f32>().unwrap().is_subnormal());
    }
}
