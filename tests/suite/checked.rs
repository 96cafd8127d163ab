//! A compiled call checks itself: whatever its code reads, it computes what eager code does.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::{Kernels, Operation, TensorType};
use sporecast::prelude::*;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex, OnceLock, RwLock};

fn times(factor: f32) -> nn::Dense {
    nn::Dense::from_parameters(Parameter::new(Tensor::full([1, 1], factor)), None)
}

#[test]
fn numbers_data_positions_and_shapes_that_keep_changing_cost_one_trace_together() {
    static STEP: AtomicUsize = AtomicUsize::new(0);
    static PAST: Mutex<Option<Tensor>> = Mutex::new(None);
    #[jit(fullgraph)]
    struct Drifting {
        #[cell(skip)]
        shift: f32,
        scale: f32,
    }
    impl Construct for Drifting {
        fn construct(&self, x: &Tensor) -> Tensor {
            let (step, past) = (STEP.load(Relaxed), PAST.lock().unwrap().clone().unwrap());
            let sum = (0..3).fold(x.select(0, step), |sum, power| sum + (step + 2).pow(power + 1));
            let scaled = cond(&sum.gt(0), || &sum * self.scale, || -&sum);
            scaled + self.shift + floats(&vec![2.0; step + 1]).sum_all() + past.sum_all()
        }
    }
    for step in 0..40 {
        STEP.store(step, Relaxed);
        *PAST.lock().unwrap() = Some(Tensor::ones([step + 2, 3]));
        let (cell, n) = (Drifting { shift: step as f32 + 0.5, scale: step as f32 + 3.0 }, step as f64);
        let sum = n + (1..4).map(|power| (n + 2.0).powi(power)).sum::<f64>();
        assert_values(&cell.call(&counting([50])), &[sum * (n + 3.0) + n + 0.5 + 2.0 * (n + 1.0) + 3.0 * (n + 2.0)]);
    }
    assert_traces("Drifting", 2);
    let why = report("Drifting").reasons.remove(1);
    assert!(why.reason.contains("is an input from now on") && why.line.starts_with(file!()), "{why:?}");
}

#[test]
fn a_model_s_loss_and_hooks_see_each_step_s_state() -> Result<()> {
    let (factor, hooked) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(1.0f32)));
    let train = |is_compiled: bool| -> Result<Tensor> {
        let (net, [annealing, counter], hooked) = (times(1.0), [(); 2].map(|()| factor.clone()), hooked.clone());
        let (weight, start) = (net.weight.clone(), net.weight.value());
        (*hooked.lock().unwrap(), ()) = (1.0, counter.store(0, Relaxed));
        net.register_forward_hook(move |_, y| {
            *hooked.lock().unwrap() += 0.25;
            y * *hooked.lock().unwrap()
        })?;
        let loss = move |y: &Tensor, target: &Tensor| {
            (y - target).square().mean_all() / (annealing.fetch_add(1, Relaxed) + 2)
                + (weight.value() - &start).square().sum_all()
        };
        let (opt, x, target) =
            (optim::SGD::new(net.trainable_params(), 0.1), Tensor::ones([6, 1]), Tensor::zeros([6, 1]));
        if is_compiled {
            train::Model::new(net.clone(), loss, opt).train(
                1,
                &data::Dataset::from_tensors((x, target)).batch(1),
                &mut [],
            )?;
        } else {
            let (x, target) = (x.narrow(0, 0, 1), target.narrow(0, 0, 1));
            (0..6).try_for_each(|_| opt.step(&value_and_grad(&net, || loss(&net.call(&x), &target))?.1))?;
        }
        Ok(net.weight.value())
    };
    assert_close(&train(true)?, &train(false)?, 1e-6, "the weight");
    Ok(())
}

#[test]
fn models_and_tensors_from_outside_the_arguments_are_inputs() {
    static MODEL: RwLock<Option<nn::Dense>> = RwLock::new(None);
    #[jit(fullgraph)]
    fn serve_latest(x: &Tensor) -> Tensor {
        MODEL.read().unwrap().as_ref().unwrap().call(x)
    }
    for factor in [2.0, 3.0, 4.0] {
        let net = times(factor);
        *MODEL.write().unwrap() = Some(net.clone());
        assert_values(&serve_latest(&floats(&[5.0])), &[5.0 * f64::from(factor)]);
        let (_, gradients) = value_and_grad(&net, || serve_latest(&floats(&[factor])).square()).unwrap();
        assert_values(gradients.get(&net.weight).unwrap(), &[2.0 * f64::from(factor).powi(3)]);
    }
    assert_traces("serve_latest", 2);

    let anchor = floats(&[1.0]);
    let distance = jit::closure(|x: &Tensor| x - &anchor);
    for (x, expected) in [(&anchor, 0.0), (&floats(&[4.0]), 3.0), (&anchor, 0.0)] {
        assert_values(&distance.call(x), &[expected]);
    }
}

#[test]
fn text_from_a_shape_and_plain_results_are_each_call_s_own() {
    #[jit]
    fn by_text(x: &Tensor) -> (Tensor, String) {
        let text = format!("{}", x.shape());
        (if text == "[2]" { x + 1 } else { -x }, text)
    }
    for (len, value) in [(2, 2.0), (3, -1.0), (2, 2.0), (1, -1.0)] {
        let (y, text) = by_text(&Tensor::ones([len]));
        assert_eq!((values(&y), text), (vec![value; len], format!("[{len}]")));
    }
    assert_traces("by_text", 2);
}

#[test]
fn maps_in_any_order_give_the_right_result_on_a_bounded_number_of_paths() {
    #[jit]
    fn in_any_order(x: &Tensor) -> (Tensor, Vec<usize>) {
        let functions: [fn(&Tensor) -> Tensor; 6] =
            [Tensor::sin, Tensor::cos, Tensor::exp, Tensor::tanh, Tensor::abs, Tensor::square];
        let map = HashMap::<_, _>::from_iter(functions.into_iter().enumerate());
        (map.values().fold(x.clone(), |x, function| function(&x)), map.into_keys().collect())
    }
    let functions = [f64::sin, f64::cos, f64::exp, f64::tanh, f64::abs, |x| x * x];
    for _ in 0..cases(1000).max(80) {
        let (y, order) = in_any_order(&floats(&[0.25]));
        assert_within(&values(&y), &[order.into_iter().fold(0.25, |x, at| functions[at](x))], 1e-4, "the chain");
    }
    assert_eq!(report("in_any_order").traces, 32);
}

#[test]
fn what_the_code_puts_aside_has_its_elements_and_its_gradient() {
    static MASK: OnceLock<Tensor> = OnceLock::new();
    static ASIDE: Mutex<Vec<(Tensor, Dim)>> = Mutex::new(Vec::new());
    #[jit(fullgraph)]
    fn putting_aside(x: &Tensor, fails: bool) -> Result<Tensor> {
        let mask = MASK.get_or_init(|| Tensor::arange(2) + 1);
        ASIDE.lock().unwrap().push((x.square(), x.dim(0)));
        if fails { x.reshape([7]).check().map(|()| x.clone()) } else { Ok(x * mask) }
    }
    assert!(putting_aside(&floats(&[1.0, 2.0]), true).is_err());
    for first in [3.0, 4.0, 5.0] {
        let loss = |x: &Tensor| Ok((putting_aside(x, false)? + ASIDE.lock().unwrap().pop().unwrap().0).sum_all());
        assert_values(&grad(&floats(&[first, 1.0]), loss).unwrap(), &[2.0 * f64::from(first) + 1.0, 4.0]);
        assert_values(&putting_aside(&floats(&[first, 1.0]), false).unwrap(), &[first.into(), 2.0]);
    }
    let aside = ASIDE.lock().unwrap();
    assert_eq!(
        Vec::from_iter(aside.iter().map(|(tensor, len)| (values(tensor)[0], len.get()))),
        [1.0, 9.0, 16.0, 25.0].map(|square| (square, 2))
    );
}

/// Its operand, counting how often that is computed.
#[derive(PartialEq)]
struct Counted;

static KERNEL_RUNS: AtomicUsize = AtomicUsize::new(0);

impl Operation for Counted {
    fn name(&self) -> &'static str {
        "counted"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(operands.to_vec())
    }

    fn kernels(&self) -> Kernels {
        Kernels::new().host(&[DType::F32], |operands, results| {
            KERNEL_RUNS.fetch_add(1, Relaxed);
            results[0].elements_mut::<f32>()?.copy_from_slice(operands[0].elements()?);
            Ok(())
        })
    }

    fn gradient(&self, _: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(gradients.to_vec())
    }
}

#[test]
fn a_read_ends_a_segment_and_nothing_runs_twice() -> Result<()> {
    static CODE_RUNS: AtomicUsize = AtomicUsize::new(0);
    fn step(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor) -> Result<(f32, Tensor)> {
        CODE_RUNS.fetch_add(1, Relaxed);
        let (loss, grads) = value_and_grad(net, || {
            let y = ops::custom(Counted, &[&net.call(x)])?.remove(0);
            Ok(if y.gt(0).sum_all().item::<i64>()? % 2 == 0 { y.square() } else { y.cos() }.mean_all())
        })?;
        let before = loss.item::<f32>()?;
        opt.step(&grads).map(|()| (before, loss * before))
    }
    #[jit]
    fn reading_step(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor) -> Result<(f32, Tensor)> {
        step(net, opt, x)
    }
    let train = |step: &dyn Fn(&_, &_, &_) -> Result<(f32, Tensor)>| -> Result<Tensor> {
        set_seed(3);
        let (first, seen) = (nn::Dense::new(3, 8), Arc::new(AtomicUsize::new(0)));
        let counter = seen.clone();
        first.register_forward_hook(move |_, _| _ = counter.fetch_add(1, Relaxed))?;
        let net = nn::SequentialCell::new().append(first).append(nn::Dropout::new(0.2)).append(nn::Dense::new(8, 1));
        let opt = optim::Adam::new(net.trainable_params(), 0.05);
        net.set_train(true);
        let results =
            [4, 4, 5, 4, 7, 4, 4, 5, 9, 4, 4, 4].map(|rows| step(&net, &opt, &Tensor::randn([rows, 3])).unwrap());
        assert_eq!([&CODE_RUNS, &KERNEL_RUNS, &*seen].map(|count| count.swap(0, Relaxed)), [12; 3]);
        Ok(ops::stack(&results.map(|(before, result)| result + before), 0))
    };
    assert_close(&train(&reading_step)?, &train(&step)?, 1e-4, "the losses");
    // The first call, the other branch, and the number that comes from the loss.
    assert_traces("reading_step", 3);
    assert!(report("reading_step").real.hits > 0);
    Ok(())
}

#[test]
fn a_call_that_fails_after_a_read_changes_nothing_and_fullgraph_refuses_the_read() {
    #[jit]
    fn late_failure(count: &Parameter, index: &Tensor) -> Result<Tensor> {
        count.assign(&(count.value() + 1))?;
        Ok(floats(&[count.value().item()?]).index_select(0, index))
    }
    #[jit(fullgraph)]
    fn whole_only(x: &Tensor) -> Result<Tensor> {
        Ok(x * x.sum_all().item::<f32>()?)
    }
    let count = Parameter::frozen(Tensor::zeros([]));
    for index in [3, 0, 0, 3, 0] {
        assert_eq!(late_failure(&count, &integers(&[index])).and_then(|y| y.check()).is_ok(), index == 0);
    }
    assert_values(&count.value(), &[3.0]);
    assert_error(&whole_only(&floats(&[1.0])).unwrap_err(), ErrorKind::Compile, "reads a tensor's elements");
}

#[test]
fn code_hears_of_a_kernel_s_error_where_it_asks() {
    #[jit]
    fn look_up(count: &Parameter, x: &Tensor, index: &Tensor) -> Result<Tensor> {
        count.assign(&(count.value() + 10))?;
        Ok(x.index_select(0, index))
    }
    #[jit]
    fn careful(count: &Parameter, x: &Tensor, index: &Tensor, is_fatal: bool) -> Result<Tensor> {
        count.assign(&(count.value() + 1))?;
        let found = look_up(count, x, index);
        let (found, other) = (if is_fatal { found? } else { found.unwrap_or(-x) }, x.index_select(0, &(index + 1)));
        Ok(if other.check().is_ok() { found + other } else { found }.sum_all())
    }
    let (count, x) = (Parameter::frozen(Tensor::zeros([])), floats(&[1.0, 2.0]));
    for _ in 0..2 {
        for (index, sum, counted) in [(0, 3.0, 11.0), (1, 2.0, 11.0), (5, -3.0, 1.0)] {
            count.assign(&Tensor::zeros([])).unwrap();
            assert_values(&careful(&count, &x, &integers(&[index]), false).unwrap(), &[sum]);
            assert_values(&count.value(), &[counted]);
        }
        assert_error(&careful(&count, &x, &integers(&[5]), true).unwrap_err(), ErrorKind::Index, "index 5");
        assert_values(&count.value(), &[1.0]);
    }
}

#[test]
fn code_may_set_the_seed_and_the_mode_and_make_layers() {
    fn restless(drop: &nn::Dropout, x: &Tensor) -> Tensor {
        drop.set_train(!drop.is_training());
        let before = drop.call(x);
        set_seed(4);
        nn::Dense::new(8, 8).call(&before) + Tensor::rand([8])
    }
    #[jit]
    fn compiled_restless(drop: &nn::Dropout, x: &Tensor) -> Tensor {
        restless(drop, x)
    }
    let run = |function: fn(&nn::Dropout, &Tensor) -> Tensor| {
        let drop = nn::Dropout::new(0.5);
        set_seed(1);
        ops::stack(&[(); 5].map(|()| function(&drop, &Tensor::rand([8]))), 0)
    };
    assert_close(&run(compiled_restless), &run(restless), 1e-5, "the outputs");
}

#[test]
fn compile_once_skips_the_code_unless_that_reads_elements() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    #[jit(compile_once)]
    fn trusted(x: &Tensor, reads: bool) -> Tensor {
        RUNS.fetch_add(1, Relaxed);
        let sum = x.masked_select(&x.gt(0)).sum_all();
        if reads { x * sum.item::<f32>().unwrap() } else { x * sum }
    }
    for (reads, runs) in [(false, 1), (true, 3)] {
        [1.0, 2.0, 3.0]
            .into_iter()
            .for_each(|x| assert_values(&trusted(&floats(&[x, -1.0]), reads), &[(x * x).into(), (-x).into()]));
        assert_eq!(RUNS.swap(0, Relaxed), runs);
    }
}

#[test]
fn a_skipped_layer_still_has_its_gradient_when_the_code_goes_another_way() -> Result<()> {
    let train = |is_compiled| -> Result<Tensor> {
        set_seed(5);
        let (net, step) = (
            (nn::Dense::new(4, 4), nn::BatchNorm::new(4), nn::MultiheadAttention::new(4, 2).dropout(0.3)),
            AtomicUsize::new(0),
        );
        let opt = optim::Adam::new(net.trainable_params(), 0.01);
        net.set_train(true);
        let function = maybe_compiled(is_compiled, |x: &Tensor| {
            let step = step.fetch_add(1, Relaxed);
            let (loss, grads) = value_and_grad(&net, || {
                let y = net.2.call(&net.1.call(&net.0.call(x)).unsqueeze(0));
                if step % 3 == 2 { y.sin() } else { y.square() }.mean_all()
            })?;
            (step % 4 != 3).then(|| opt.step(&grads)).transpose().map(|_| loss)
        });
        let losses =
            ops::stack(&[3, 3, 3, 3, 5, 2, 3, 6, 3, 3, 3, 4].map(|rows| function(&Tensor::randn([rows, 4]))), 0);
        Ok(ops::concat(&[losses, net.1.moving_variance.value()], 0))
    };
    assert_close(&train(true)?, &train(false)?, 1e-4, "the losses and a statistic");
    Ok(())
}

fn on_threads<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (work, start) = (&work, &Barrier::new(4));
    let run = move |thread| (start.wait(), Vec::from_iter((0..cases(200).max(10)).map(|_| work(thread)))).1;
    std::thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|index| scope.spawn(move || run(index)))
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn threads_lose_no_update() {
    #[jit]
    fn through_the_host(count: &Parameter) -> Result<()> {
        count.assign(&Tensor::full([], (count.value() + 1).item::<f32>()?))
    }
    #[jit]
    fn shared_step(opt: &optim::SGD, gradients: &Gradients) -> Result<()> {
        opt.step(gradients)
    }
    let count = Parameter::frozen(Tensor::zeros([]));
    let calls = on_threads(|_| through_the_host(&count).unwrap()).len() as f64;
    assert_values(&count.value(), &[calls]);

    let weight = Parameter::new(Tensor::zeros([]));
    let (opt, gradients) = (
        optim::SGD::new(weight.trainable_params(), 1.0),
        Gradients::from_iter([(weight.clone(), Tensor::full([], -1))]),
    );
    on_threads(|thread| match thread {
        0 => opt.step(&gradients).unwrap(),
        1 => shared_step(&opt, &gradients).unwrap(),
        _ => opt.step_if(&Tensor::ones([]).gt(0), &gradients).unwrap(),
    });
    assert_values(&weight.value(), &[calls]);
    let opt = optim::Accumulate::new(opt, 2);
    on_threads(|_| opt.step(&gradients).unwrap());
    assert_values(&weight.value(), &[1.5 * calls]);
}

#[test]
fn a_step_that_another_thread_takes_between_a_read_and_the_end_counts() {
    let count = Parameter::frozen(Tensor::zeros([]));
    let bump = jit::closure(|count: &Parameter| count.assign(&(count.value() + 10)));
    let waiting = jit::closure(|count: &Parameter| {
        let next = count.value() + 1;
        next.item::<f32>()?;
        std::thread::scope(|scope| scope.spawn(|| bump.call(count)).join().unwrap())?;
        count.assign(&next)
    });
    (0..3).for_each(|_| waiting.call(&count).unwrap());
    assert_values(&count.value(), &[33.0]);
}

#[test]
fn threads_that_share_a_generator_repeat_no_draw() {
    #[jit]
    fn drawn(generator: &Generator, reads: bool) -> Tensor {
        let numbers = generator.draw(|| Tensor::rand([3]));
        if reads { floats(&numbers.to_vec::<f32>().unwrap()) } else { numbers }
    }
    let (generator, weight) = (Generator::new(1), Parameter::new(Tensor::ones([])));
    let under_gradient =
        |draw: &dyn Fn() -> Tensor| value_and_grad_aux(&weight, || (weight.value().square(), draw())).unwrap().0.1;
    let ways: [&(dyn Fn(usize) -> Tensor + Sync); 2] = [
        &|thread| match thread {
            0 => generator.draw(|| Tensor::rand([3])),
            1 => drawn(&generator, false),
            2 => under_gradient(&|| generator.draw(|| Tensor::rand([3]))),
            _ => under_gradient(&|| drawn(&generator, false)),
        },
        &|_| drawn(&generator, true),
    ];
    let mut draws =
        Vec::from_iter(ways.into_iter().flat_map(|way| on_threads(|thread| format!("{:?}", values(&way(thread))))));
    let count = draws.len();
    draws.sort();
    draws.dedup();
    assert_eq!(draws.len(), count);
}

#[test]
fn a_dump_of_compiled_code_has_the_files_of_eager_code() -> Result<()> {
    #[jit(fullgraph)]
    fn dumped_step(net: &nn::Dense, x: &Tensor) -> Result<Gradients> {
        Ok(value_and_grad(net, || net.call(x).tanh().sum_all())?.1)
    }
    let (net, folders) = (nn::Dense::new(3, 2), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    dumped_step(&net, &counting([2, 3]))?;
    for (folder, is_compiled) in folders.iter().zip([false, true]) {
        let _dump = io::set_dump(&net, folder.path())?;
        for x in [counting([2, 3]) / 9, counting([4, 3]) / -20] {
            if is_compiled {
                dumped_step(&net, &x)?
            } else {
                value_and_grad(&net, || net.call(&x).tanh().sum_all())?.1
            };
        }
    }
    let [eager, compiled] = folders.each_ref().map(|folder| {
        let index = std::fs::read_to_string(folder.path().join("index.tsv")).unwrap();
        let files = index.lines().filter_map(|line| line.split('\t').next()).filter(|name| name.contains("matmul"));
        Vec::from_iter(files.map(|name| io::load_checkpoint(folder.path().join(name)).unwrap()["output0"].clone()))
    });
    assert_eq!((eager.len(), compiled.len()), (4, 4));
    eager.iter().zip(&compiled).for_each(|(eager, compiled)| assert_close(compiled, eager, 1e-5, "a product"));
    assert_traces("dumped_step", 2);
    Ok(())
}

#[test]
fn compile_once_tells_an_argument_from_the_same_tensor_outside() -> Result<()> {
    #[jit(compile_once)]
    struct Anchored {
        weight: Parameter,
        #[cell(skip)]
        start: Tensor,
    }
    impl Construct for Anchored {
        fn construct(&self, x: &Tensor) -> Tensor {
            (self.weight.value() - &self.start) * x
        }
    }
    let (weight, x) = (Parameter::new(floats(&[1.0])), floats(&[1.0]));
    let net = Anchored { start: weight.value(), weight };
    assert_values(&net.call(&x), &[0.0]);
    for value in [3.0, 5.0] {
        net.weight.assign(&floats(&[value]))?;
        assert_values(&net.call(&x), &[f64::from(value) - 1.0]);
    }

    let distance = jit::closure(|point: &Tensor| point - &x).compile_once();
    assert_values(&distance.call(&x), &[0.0]);
    assert_values(&distance.call(&floats(&[5.0])), &[4.0]);
    Ok(())
}

#[test]
fn a_gradient_rule_runs_in_the_backward_pass_of_a_gradient_call_around_the_function() -> Result<()> {
    #[jit]
    fn scaled(x: &Tensor, scale: &Parameter) -> Tensor {
        let scale = scale.clone();
        bprop(x, |x| x * 1, move |_, _, gradient| gradient * scale.value())
    }
    let scale = Parameter::frozen(floats(&[1.0]));
    for value in [10.0, 20.0, 30.0] {
        let gradient = grad(&floats(&[2.0]), |x| {
            let y = scaled(x, &scale);
            scale.assign(&floats(&[value])).map(|()| y.sum_all())
        })?;
        assert_values(&gradient, &[value.into()]);
    }
    Ok(())
}
