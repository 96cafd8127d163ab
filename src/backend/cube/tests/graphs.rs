//! Compiled plans: parameters that change in place, faults that leave them alone, replays, and sizes as arguments.

use super::limits::assert_refused;
use super::*;
use crate::backend::contract::Executable;
use crate::backend::cube::binding::Binding;
use crate::backend::cube::launch::Generated;
use crate::backend::cube::replay;
use crate::backend::cube::runtime::{Buffer, Queue};
use crate::compiler::{Level, Plan, Role, plan};
use crate::error::{ErrorKind, Operation, Origin};
use crate::ir::{Binary, Graph, Node, Reduction, Unary, Value};
use DType::*;
use cubecl::prelude::KernelMetadata;
use std::collections::HashSet;
use std::sync::Arc;

/// Stands for the plan's one symbol while a graph is built.
const LENGTH: usize = 977;

#[derive(Default)]
struct Builder {
    graph: Graph,
    roles: Vec<Role>,
}

impl Builder {
    fn input(&mut self, role: Role, dtype: DType, shape: &[usize]) -> Value {
        self.roles.push(role);
        let (op, types) = (Op::Input(self.roles.len() - 1), [Type::new(dtype, &sizes(shape))].into());
        self.graph.push(Node { op, operands: Default::default(), types, origin: Origin::current() })
    }

    fn op(&mut self, op: Op, operands: &[Value]) -> Value {
        let types = op.infer(&operands.iter().map(|&value| self.graph.ty(value)).collect::<Vec<_>>()).unwrap();
        self.graph.push(Node { op, operands: operands.into(), types, origin: Origin::current() })
    }

    fn sum(&mut self, x: Value, axis: usize) -> Value {
        self.op(Op::Reduce(Reduction::Sum, [axis].as_slice().into(), self.graph.ty(x).dtype), &[x])
    }

    fn product(&mut self, a: Value, b: Value) -> Value {
        self.op(heavy(Product), &[a, b])
    }

    fn descend(&mut self, parameter: Value, gradient: Value) -> Value {
        let rate = self.op(Op::Fill(Number::Float(0.125), self.graph.ty(parameter).clone()), &[]);
        let step = self.op(Op::Binary(Binary::Mul), &[gradient, rate]);
        self.op(Op::Binary(Binary::Sub), &[parameter, step])
    }

    fn compile(mut self, outputs: &[Value], device: Device) -> Arc<Plan> {
        let symbolic = |size: &Size| if *size == LENGTH.into() { Size::symbol(0) } else { size.clone() };
        for node in &mut self.graph.nodes {
            node.op = node.op.map_sizes(&symbolic);
            node.types.iter_mut().for_each(|ty| *ty = ty.map_sizes(symbolic));
        }
        self.graph.outputs = outputs.into();
        Arc::new(plan(&Level::O2.optimise(self.graph, &device), &self.roles, &[8], &device))
    }
}

/// Trains a table of embeddings and a classifier. It also keeps a running total, which it updates before it can fail.
struct Trainer {
    step: Arc<dyn Executable>,
    parameters: Vec<Array>,
}

impl Trainer {
    fn plan(device: Device) -> Arc<Plan> {
        let mut graph = Builder::default();
        let table = graph.input(Role::Updated(1), F32, &[6, 4]);
        let weights = graph.input(Role::Updated(2), F32, &[4, 3]);
        let total = graph.input(Role::Updated(3), F32, &[1, 3]);
        let [tokens, labels] = [(); 2].map(|()| graph.input(Role::Argument, I64, &[LENGTH]));
        let columns = graph.sum(weights, 0);
        let total = graph.op(Op::Binary(Binary::Add), &[total, columns]);
        let x = {
            let _operation = Operation::enter("embedding");
            graph.op(Op::IndexSelect(0), &[table, tokens])
        };
        let logits = graph.product(x, weights);
        let losses = graph.op(heavy(CrossEntropy), &[logits, labels]);
        let loss = graph.sum(losses, 0);
        let ones = graph.op(Op::Fill(Number::Float(1.0), graph.graph.ty(losses).clone()), &[]);
        let slopes = graph.op(heavy(CrossEntropyGradient), &[ones, logits, labels]);
        let [xt, wt] = [x, weights].map(|value| graph.op(Op::Permute([1, 0].as_slice().into()), &[value]));
        let (for_weights, for_x) = (graph.product(xt, slopes), graph.product(slopes, wt));
        let zeros = graph.op(Op::Fill(Number::Float(0.0), graph.graph.ty(table).clone()), &[]);
        let for_table = graph.op(Op::IndexAdd(0), &[zeros, tokens, for_x]);
        let outputs = [loss, graph.descend(table, for_table), graph.descend(weights, for_weights), total];
        graph.compile(&outputs, device)
    }

    fn new(device: Device) -> Self {
        let step = Arc::from(device.backend().bind(&Self::plan(device), &[3]).unwrap());
        Self { step, parameters: [[6, 4], [4, 3], [1, 3]].map(|shape| random(device, &shape)).into() }
    }

    fn step_on(&mut self, tokens: &Array, labels: &Array) -> Result<Array> {
        let inputs: Vec<_> = self.parameters.iter().chain([tokens, labels]).collect();
        let mut outputs = Vec::new();
        self.step.run(&inputs, &|_| true, &mut |array| outputs.push(array))?;
        self.parameters = outputs.split_off(1);
        Ok(outputs.remove(0))
    }

    fn step(&mut self, round: i64) -> Array {
        let [tokens, labels] = [6, 3].map(|count| [round % count, 1, (round * 5 + 2) % count]);
        let device = self.parameters[0].device();
        self.step_on(&integers(device, I64, &tokens), &integers(device, I64, &labels)).unwrap()
    }

    fn snapshot(&self) -> Vec<Vec<Number>> {
        self.parameters.iter().map(numbers).collect()
    }
}

fn runtime(device: Device) -> &'static Runtime {
    runtime_of(device).expect("a CubeCL device")
}

/// Devices that no other test uses.
fn private() -> Vec<Device> {
    runtimes().into_iter().map(|runtime| variant(runtime, "private", |_| ())).collect()
}

#[test]
fn a_hot_step_replays_and_overwrites_nothing_that_is_held() {
    let devices = private();
    agree(&[&devices, least()].concat(), CLOSE, "training", |device| {
        let (mut trainer, mut held) = (Trainer::new(device), Vec::new());
        for round in 0..40 {
            held.push(trainer.step(round));
            if round == 1 || round == 10 {
                held.push(trainer.parameters[0].clone());
            }
        }
        [held, trainer.parameters].concat()
    });
    for runtime in devices.into_iter().map(runtime) {
        // Holding a parameter gives it new memory, and the step is captured again.
        let replayed = if matches!(runtime.capabilities.units, Units::Threads(_)) { 0 } else { 7 + 25 };
        assert_eq!(runtime.queue().state.replays.replayed, replayed, "on {}", runtime.name);
    }
}

#[test]
fn a_step_that_fails_changes_no_parameter() {
    for device in [&private(), least()].concat() {
        let (mut trainer, mut reference) = (Trainer::new(device), Trainer::new(Device::CPU));
        let (fine, far) = (integers(device, I64, &[0, 1, 2]), integers(device, I64, &[0, 9, 2]));
        let spoilt = run(Op::IndexSelect(0), &[&fine, &integers(device, I64, &[0, 1, 7])]);
        // Before the capture, at it, and after it.
        for round in 0..4 {
            let before = trainer.snapshot();
            let cases = [(&far, &fine, "embedding: index 9 "), (&fine, &far, "label 9 "), (&spoilt, &fine, "index 7 ")];
            for (tokens, labels, words) in cases.iter().cycle().skip(round as usize).take(4) {
                assert_refused(trainer.step_on(tokens, labels).unwrap().wait(), ErrorKind::Index, words);
                assert_eq!(trainer.snapshot(), before);
            }
            assert_close(&trainer.step(round), &reference.step(round), CLOSE, "the loss of a later step");
        }
    }
}

#[test]
fn a_step_with_no_result_reports_its_fault_at_once() {
    for device in actual() {
        let mut graph = Builder::default();
        let (x, indices) = (graph.input(Role::Updated(0), F32, &[2]), graph.input(Role::Argument, I64, &[2]));
        let shuffled = graph.op(Op::IndexSelect(0), &[x, indices]);
        let step = device.backend().bind(&graph.compile(&[shuffled], device), &[]).unwrap();
        let inputs = [floats(device, F32, &[1.0, 2.0]), integers(device, I64, &[1, 2])];
        assert_refused(step.run(&Vec::from_iter(&inputs), &|_| true, &mut drop), ErrorKind::Index, "index 2 ");
        assert_eq!(inputs[0].to_vec::<f32>().unwrap(), [1.0, 2.0]);
    }
}

#[test]
fn parameters_can_swap_and_return_their_old_values() {
    agree(&every(), EXACT, "a swap", |device| {
        let mut graph = Builder::default();
        let [a, b, c] = [1, 2, 3].map(|output| graph.input(Role::Updated(output), F32, &[3]));
        let negated = graph.op(Op::Unary(Unary::Neg), &[c]);
        let step = device.backend().bind(&graph.compile(&[a, b, a, negated, negated], device), &[]).unwrap();
        let all = floats(device, F32, &[1.0, 2.0, 3.0, 4.0]);
        let tail = run(Op::Slice(crate::ir::Span { axis: 0, start: Size::ONE, step: 1, len: Size::Const(3) }), &[&all]);
        let (mut parameters, mut held) = (vec![tail, floats(device, F32, &[5.0; 3]), random(device, &[3])], vec![all]);
        for _ in 0..3 {
            let mut outputs = Vec::new();
            step.run(&Vec::from_iter(&parameters), &|_| true, &mut |array| outputs.push(array)).unwrap();
            parameters = outputs.drain(1..4).collect();
            held.append(&mut outputs);
        }
        [held, parameters].concat()
    });
}

#[test]
fn a_region_with_more_operands_than_a_kernel_binds_is_split() {
    agree(&[&actual(), least()].concat(), CLOSE, "a long sum", |device| {
        let mut graph = Builder::default();
        let terms: Vec<_> = (0..40).map(|_| graph.input(Role::Argument, F32, &[5, 40])).collect();
        let sum = terms.into_iter().reduce(|sum, term| graph.op(Op::Binary(Binary::Add), &[sum, term])).unwrap();
        let peak = graph.op(Op::Reduce(Reduction::Max, [1].as_slice().into(), F32), &[sum]);
        let doubled = graph.op(Op::Binary(Binary::Add), &[peak, peak]);
        let spread = graph.op(Op::Broadcast(sizes(&[5, 40])), &[doubled]);
        let shifted = graph.op(Op::Binary(Binary::Sub), &[sum, spread]);
        let program = device.backend().bind(&graph.compile(&[shifted, doubled], device), &[]).unwrap();
        let inputs: Vec<_> = (0..40).map(|index| sample(device, F32, &[5, 40], f64::from(index))).collect();
        let mut outputs = Vec::new();
        program.run(&Vec::from_iter(&inputs), &|_| false, &mut |array| outputs.push(array)).unwrap();
        outputs
    });
}

#[test]
fn two_hundred_lengths_share_a_few_kernels() {
    let block = |device| {
        let mut graph = Builder::default();
        let x = graph.input(Role::Argument, F32, &[LENGTH, 96]);
        let weights = graph.input(Role::Weight, F32, &[96, 96]);
        let normal = graph.op(heavy(Normalize { epsilon: 1e-5 }), &[x]);
        let projected = graph.product(normal, weights);
        let active = graph.op(Op::Unary(Unary::Tanh), &[projected]);
        let heads = graph.op(Op::Reshape(sizes(&[1, LENGTH, 2, 48])), &[active]);
        let heads = graph.op(Op::Permute([0, 2, 1, 3].into()), &[heads]);
        let options = Attention { scale: 0.2, causal: true, window: None, dropout: None };
        let mixed = graph.op(heavy(options), &[heads; 3]);
        let total = graph.sum(mixed, 2);
        graph.compile(&[total], device)
    };
    for device in [&actual(), wide()].concat() {
        let (plan, mut kernels, mut novel) = (block(device), HashSet::new(), Vec::new());
        for length in 1..=200 {
            let known = kernels.len();
            for launch in
                Binding::new(&runtime(device).capabilities, &runtime(device), &plan, &[length]).unwrap().launches
            {
                if let Some(generated) = (&*launch as &dyn Any).downcast_ref::<Generated>() {
                    kernels.insert(generated.kernel.id());
                }
            }
            novel.extend((kernels.len() > known).then_some(length));
        }
        assert!(kernels.len() <= 24 && novel.len() <= 10, "{} kernels on {device}, new at {novel:?}", kernels.len());
        for length in novel {
            agree(&[device], [1e-3, 1e-3], length, |device| {
                let (inputs, mut outputs) = ([length as usize, 96].map(|rows| random(device, &[rows, 96])), Vec::new());
                let program = device.backend().bind(&block(device), &[length]).unwrap();
                program.run(&Vec::from_iter(&inputs), &|_| false, &mut |array| outputs.push(array)).unwrap();
                outputs
            });
        }
    }
}

#[test]
fn memory_stays_flat_while_nobody_reads_a_running_total() {
    for device in private() {
        let (mut trainer, mut total) = (Trainer::new(device), floats(device, F32, &[0.0]));
        let mut usage = |rounds| {
            for round in 0..rounds {
                total = run(Op::Binary(Binary::Add), &[&total, &trainer.step(round)]);
            }
            runtime(device).finish(&runtime(device).no_fault).unwrap();
            runtime(device).queue().client.memory_report(cubecl::MemoryScope::CurrentStream).usage().number_allocs
        };
        let (early, late) = (usage(20), usage(300));
        assert!(late <= early + 2, "{early} allocations on {device} grew to {late}");
        total.wait().unwrap();
    }
}

#[test]
fn threads_share_a_step_and_a_device() {
    let train = |mut trainer: Trainer| (0..12).map(|round| trainer.step(round)).collect::<Vec<_>>();
    let expected = train(Trainer::new(Device::CPU));
    for device in private() {
        let step = Trainer::new(device).step;
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let losses = train(Trainer { step: step.clone(), ..Trainer::new(device) });
                    losses
                        .iter()
                        .zip(&expected)
                        .for_each(|(array, wanted)| assert_close(array, wanted, CLOSE, "a loss"));
                });
            }
        });
    }
}

#[test]
fn memory_that_the_device_refuses_is_an_error_and_changes_no_parameter() {
    for runtime in runtimes() {
        // Past the limit that CubeCL itself enforces, where a buffer can be so large; else past ours.
        let len = (runtime.capabilities.max_bytes as usize / runtime.capabilities.stored(I64).unwrap().size() + 64)
            .min(1 << 31);
        let device = variant(runtime, "hopeful", |capabilities| {
            (capabilities.max_bytes, capabilities.wide_from) = (2 * capabilities.max_bytes, None)
        });
        let mut graph = Builder::default();
        let x = graph.input(Role::Updated(0), F32, &[1]);
        let many = graph.op(Op::Iota(len.into()), &[]);
        let sum = graph.sum(many, 0);
        let new = graph.op(Op::Cast(F32), &[sum]);
        let new = graph.op(Op::Binary(Binary::Add), &[x, new]);
        let (plan, parameter) = (graph.compile(&[new], device), floats(device, F32, &[3.0]));
        let outcome = device.backend().bind(&plan, &[]).and_then(|step| step.run(&[&parameter], &|_| true, &mut drop));
        assert_refused(outcome, ErrorKind::Memory, "cannot allocate");
        assert_eq!(run(Op::Unary(Unary::Neg), &[&parameter]).to_vec::<f32>().unwrap(), [-3.0]);
    }
}

#[test]
fn a_capture_that_fails_loses_no_buffer() {
    for device in private() {
        let arrays = [1.0, 2.0].map(|value| floats(device, F32, &[value; 4]));
        let table = arrays.each_ref().map(|array| Buffer::of(array).handle.clone());
        let mut queue = runtime(device).queue();
        // SAFETY: nothing else uses the two arrays.
        let copy = |queue: &mut Queue| unsafe { queue.transfer(std::iter::once(table.each_ref())) }.unwrap();
        queue.client.graph_prepare().unwrap();
        copy(&mut queue);
        if queue.client.start_capture().is_ok() {
            copy(&mut queue);
            // A recording cannot hold an upload.
            queue.upload(16, &[1]).unwrap();
        }
        assert!(replay::end_capture(&mut queue, &table).unwrap().is_none());
        drop(queue);
        assert_eq!(arrays[1].to_vec::<f32>().unwrap(), [1.0; 4]);
    }
}

#[test]
fn the_updates_of_many_parameters_share_launches() {
    const COUNT: usize = 20;
    let lens = || (0..COUNT).map(|at| if at % 2 == 0 { 20_000 + 4 * at } else { 3 + at });
    let plan = |device| {
        let mut graph = Builder::default();
        let parameters =
            Vec::from_iter(lens().enumerate().map(|(at, len)| graph.input(Role::Updated(at), F32, &[len])));
        let gradients = Vec::from_iter(lens().map(|len| graph.input(Role::Argument, F32, &[len])));
        let outputs = Vec::from_iter(
            parameters.into_iter().zip(gradients).map(|(value, gradient)| graph.descend(value, gradient)),
        );
        graph.compile(&outputs, device)
    };
    agree(&every(), [1e-6, 1e-6], "the parameters", |device| {
        let gradient = |len| run(Op::Unary(Unary::Exp), &[&random(device, &[len])]);
        let inputs = Vec::from_iter(lens().map(|len| random(device, &[len])).chain(lens().map(gradient)));
        let (step, mut outputs) = (device.backend().bind(&plan(device), &[1]).unwrap(), Vec::new());
        step.run(&Vec::from_iter(&inputs), &|_| true, &mut |array| outputs.push(array)).unwrap();
        outputs
    });
    for device in actual().into_iter().filter(|&device| matches!(runtime(device).capabilities.units, Units::Cubes(_))) {
        let binding = Binding::new(&runtime(device).capabilities, &runtime(device), &plan(device), &[1]).unwrap();
        assert!(binding.launches.len() == COUNT && binding.batched.len() <= COUNT / 3, "{}", binding.batched.len());
    }
}
