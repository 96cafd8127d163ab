//! Each pass against the graph before it, on graphs traced from random programs.

#[path = "../../tests/suite/programs.rs"]
mod programs;

use super::*;
use crate::backend::{Device, Late, Runnable};
use crate::ir::{Collective, Exchange};
use crate::tensor::apply;
use crate::tensor::trace::{self, Tracing};
use crate::{DType, Tensor};
use programs::{Step, programs, run, runner, sizes};
use proptest::prelude::*;

/// The graph of `function`, its inputs, and the values of its symbols.
fn traced(inputs: &[Tensor], function: impl FnOnce() -> Vec<Tensor>) -> (Graph, Vec<Tensor>, Vec<i64>) {
    let symbols = inputs.iter().flat_map(|x| x.shape().to_vec()).map(|size| size as i64).collect();
    let tracing = Tracing::start(&inputs.iter().map(|x| (x, true)).collect::<Vec<_>>(), Device::CPU).unwrap();
    let mut outputs: Vec<_> = function().iter().map(|x| trace::with(|recorder| recorder.value(x)).unwrap()).collect();
    let (recorded, known) = tracing.finish();
    outputs.extend(recorded.checked.iter().filter(|value| recorded.graph.node(**value).op.binds().is_some()));
    (Graph { outputs, ..recorded.graph }.map_sizes(&|size| known.resolve(size)), recorded.inputs, symbols)
}

fn execute(graph: &Graph, inputs: &[Tensor], symbols: &[i64]) -> Vec<f64> {
    let compiled = build(graph, Level::O2, &vec![Role::Argument; inputs.len()], symbols, 64, &Device::CPU);
    let (inputs, mut outputs): (Vec<_>, _) = (inputs.iter().map(|x| x.to(Device::CPU)).collect(), Vec::new());
    let (late, emit) =
        (Late { found: &mut Vec::new(), is_silent: true, guards: &[] }, &mut |array| outputs.push(array));
    let runnable = Runnable::bind(Device::CPU, &compiled, symbols).unwrap();
    assert!(
        runnable
            .run(symbols, late, &Vec::from_iter(inputs.iter().map(|input| input.array().unwrap())), &|_| false, emit)
            .is_ok()
    );
    outputs.into_iter().flat_map(|array| Tensor::stored(array).cast(DType::F64).to_vec::<f64>().unwrap()).collect()
}

#[test]
fn no_pass_changes_what_a_graph_computes() {
    let check = |(program, shape, exact): (Vec<Step>, Vec<usize>, bool)| {
        crate::set_seed(0);
        let inputs = [Tensor::randn([3, 3]), Tensor::randn(&shape), Tensor::randn(&shape)];
        let (mut graph, inputs, symbols) = traced(&inputs, || {
            let mut all = Vec::new();
            let gradient = crate::grad(&inputs[2], |x| {
                all = run(&program, &[inputs[0].clone(), inputs[1].clone(), x.clone()]);
                all[all.len() - 1].sin().sum_all()
            });
            vec![gradient.unwrap(), all.swap_remove(all.len() / 2 + 1)]
        });
        if exact {
            graph =
                graph.map_sizes(&|size| size.substitute(&|symbol| symbols.get(symbol).map(|&number| number.into())));
        }
        let mut before = execute(&graph, &inputs, &symbols);
        for pass @ Pass { name, .. } in PASSES {
            graph = pass.run(&graph, &Device::CPU);
            let after = execute(&graph, &inputs, &symbols);
            let scale = before.iter().fold(0.0, |scale, x| x.abs().max(scale));
            let same = |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= 1e-5 * scale;
            prop_assert!(
                after.len() == before.len() && after.iter().zip(&before).all(same),
                "{name}: {after:?}, not {before:?}"
            );
            before = after;
        }
        Ok(())
    };
    runner(400).run(&(programs(), prop::collection::vec(sizes(), 0..4), any::<bool>()), check).unwrap();
}

#[test]
fn the_passes_leave_few_kernels_and_the_planner_few_slots() {
    /// A function of a square matrix, and the kernels and the arena slots of its plan.
    type Row = (&'static str, fn(&Tensor) -> Tensor, usize, usize);
    let rows: [Row; 7] = [
        ("dead code", |x| [x.matmul(x), x.exp()][1].clone(), 1, 0),
        ("constant folding", |x| x * Tensor::arange(4).cast(DType::F32).sum_all().sqrt(), 1, 0),
        ("simplification", |x| -(-(x.t().t() * 1.0)), 0, 0),
        ("common subexpressions", |x| x.matmul(x) * x.matmul(x), 2, 1),
        ("epilogues", |x| (x.matmul(x) + x.select(0, 0)).relu(), 1, 0),
        ("fusion", |x| ((x - x.mean_keepdim(-1)).gelu() * x).softmax(-1), 1, 0),
        ("memory planning", |x| (0..9).fold(x.clone(), |y, _| y.matmul(x)), 9, 2),
    ];
    for (name, function, kernels, slots) in rows {
        let x = Tensor::ones([8, 8]);
        let (graph, inputs, symbols) = traced(std::slice::from_ref(&x), || vec![function(&x)]);
        let graph = graph.map_sizes(&|size| size.evaluate(&symbols).unwrap().into());
        let plan =
            plan(&Level::O2.optimise(graph, &Device::CPU), &vec![Role::Argument; inputs.len()], &symbols, &Device::CPU);
        assert_eq!((plan.steps.len(), plan.slots), (kernels, slots), "{name}");
    }
}

#[test]
fn norms_and_bounds_join_convolutions_and_those_form_a_chain() {
    let inputs =
        [Tensor::ones([1, 4, 5, 5]), Tensor::ones([4, 4, 1, 1]), Tensor::ones([4, 1, 3, 3]), Tensor::ones([4])];
    let [x, dense, depthwise, ones] = &inputs;
    let (graph, tensors, symbols) = traced(&inputs, || {
        let layer = |x: &Tensor, weights, groups, epsilon| {
            let sums = crate::ops::conv2d(x, weights, None, &crate::ops::Conv2dOptions::new().groups(groups));
            crate::ops::batch_norm(&sums, ones, ones, ones, ones, epsilon)
        };
        vec![layer(&layer(&layer(x, dense, 1, 0.1).relu6(), depthwise, 4, 0.2).clamp(0, 6), dense, 1, 0.3).exp()]
    });
    let graph = Level::O2.optimise(graph.map_sizes(&|size| size.evaluate(&symbols).unwrap().into()), &Device::CPU);
    let plan = plan(&graph, &vec![Role::Argument; tensors.len()], &symbols, &Device::CPU);
    let [chain] = &plan.chains[..] else { panic!("{plan:?}") };
    let steps = Vec::from_iter(plan.steps[chain.clone()].iter().map(|step| step.op.operations().join(" ")));
    assert_eq!(steps, ["conv norm relu min", "conv norm relu min", "conv norm"]);
}

/// The plan of `function` for any sizes, and the values of its symbols.
fn whole_plan(inputs: &[Tensor], function: impl FnOnce() -> Vec<Tensor>) -> (Compiled, Vec<i64>) {
    let (graph, inputs, symbols) = traced(inputs, function);
    let graph = Level::O2.optimise(graph, &Device::CPU);
    (build(&graph, Level::O2, &vec![Role::Argument; inputs.len()], &symbols, 0, &Device::CPU), symbols)
}

#[test]
fn appends_and_collectives_are_steps_of_one_plan() {
    let (old, new) = (Tensor::ones([3, 2]), Tensor::ones([1, 2]));
    let (compiled, _) = whole_plan(&[old.clone(), new.clone()], || {
        let once = apply(Op::Append, &[&old, &new.exp()]).unwrap();
        let sum = Op::Collective(Collective {
            exchange: Exchange::Sum,
            group: crate::shape::ProcessGroup::ALONE,
            purpose: "a test",
        });
        vec![apply(Op::Append, &[&once, &apply(sum, &[&once.sum_keepdim(0)]).unwrap()]).unwrap(), once]
    });
    let Compiled::Plan(plan) = compiled else { panic!("the graph has been cut") };
    let steps = Vec::from_iter(plan.steps.iter().map(|step| step.op.operations().join(" ")));
    assert_eq!(steps, ["exp", "append", "sum", "collective", "append"]);
}

#[test]
fn a_bound_plan_refuses_inputs_and_sizes_that_it_was_not_made_for() {
    let x = Tensor::ones([4, 6]);
    let (compiled, symbols) = whole_plan(std::slice::from_ref(&x), || vec![x.narrow(1, 2, 3).exp()]);
    let runnable = Runnable::bind(Device::CPU, &compiled, &symbols).unwrap();
    let run = |input: Tensor| {
        let (input, late) = (
            input.to(Device::CPU).array().unwrap().clone(),
            Late { found: &mut Vec::new(), is_silent: true, guards: &[] },
        );
        match runnable.run(&symbols, late, &[&input], &|_| false, &mut drop) {
            Err(error) => error.to_string(),
            _ => String::new(),
        }
    };
    let dense = |shape: [usize; 2]| Tensor::from_vec(vec![0.0f32; shape[0] * shape[1]], shape).to(Device::CPU);
    assert_eq!(run(dense([4, 6])), "");
    assert!(run(dense([4, 5])).contains("was given f32 [4, 5] where f32 [4, 6] belongs"));
    assert!(run(dense([4, 6]).cast(DType::BF16)).contains("was given bf16 [4, 6] where f32 [4, 6] belongs"));
    assert!(run(dense([6, 4]).t()).contains("not row-major"));
    let error = Runnable::bind(Device::CPU, &compiled, &[4, 3]).err().expect("the slice does not fit");
    assert!(error.to_string().contains("does not fit these sizes"));
}
