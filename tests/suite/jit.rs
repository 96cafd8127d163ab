//! What `#[jit]` goes on, what compiled code takes and returns, and how it meets gradients, errors and threads.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::collections::{BTreeMap, HashMap};

#[derive(Argument, Output, Clone, Debug)]
enum Scaled<T> {
    Plain(T),
    By { value: T, factor: f32 },
    Nothing,
}

#[test]
fn arguments_and_results_may_be_nested() {
    #[jit]
    fn gather_up(
        (first, second): (Tensor, &Tensor),
        mut rest: Vec<Scaled<Tensor>>,
        named: &BTreeMap<String, Option<Tensor>>,
    ) -> (Vec<Scaled<Tensor>>, BTreeMap<String, Tensor>, [usize; 1]) {
        rest.push(Scaled::By { value: first + second, factor: 0.5 });
        let present = named.iter().filter_map(|(name, value)| Some((name.clone(), value.as_ref()? * 2)));
        (rest, present.collect(), [second.rank()])
    }
    for base in [1.0, 5.0] {
        let (x, named) = (floats(&[base]), BTreeMap::from([("a".into(), None), ("b".into(), Some(floats(&[-base])))]));
        let (list, map, [rank]) = gather_up((&x * 2, &x), vec![Scaled::Nothing, Scaled::Plain(&x * 7)], &named);
        let [Scaled::Nothing, Scaled::Plain(plain), Scaled::By { value, factor: 0.5 }] = &list[..] else {
            panic!("{list:?}")
        };
        assert_values(&ops::concat(&[plain, value, &map["b"]], 0), &[7.0, 3.0, -2.0].map(|k| k * f64::from(base)));
        assert_eq!((map.len(), rank), (1, 1));
    }
    assert_eq!(report("gather_up").traces, 1);
}

#[jit]
struct Residual<C: Construct> {
    inner: C,
}

impl<C: Construct> Construct for Residual<C> {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.inner.call(x).tanh() + x
    }
}

impl<C: Construct> Residual<C> {
    #[jit]
    fn repeated(&self, x: &Tensor, times: usize) -> Tensor {
        if times == 0 {
            return x.clone();
        }
        self.repeated(&self.call(x), times - 1)
    }
}

#[test]
fn methods_and_generic_cells_nest_and_recurse_into_one_graph() {
    let (net, x) = (Residual { inner: nn::Dense::new(3, 3) }, Tensor::randn([2, 3]));
    let expected = (0..3).fold(x.clone(), |x, _| net.construct(&x));
    (0..2).for_each(|_| assert_close(&net.repeated(&x, 3), &expected, 1e-5, "three rounds"));
    assert_eq!((report("repeated").calls, report("repeated").traces), (2, 1));
}

#[test]
fn gradients_pass_through_compiled_calls_to_any_order() {
    #[jit]
    fn powers(x: &Tensor, scale: &Tensor) -> (Tensor, Tensor, Tensor) {
        (x.pow(4) * scale, x.sqrt(), x.argmax(0))
    }
    let (x, scale) = (floats(&[0.0, 2.0]), floats(&[0.5]));
    let first = |x: &Tensor| grad(x, |x| powers(x, &scale).0.sum_all()).unwrap();
    let second = |x: &Tensor| grad(x, |x| first(x).sum_all()).unwrap();
    for _ in 0..2 {
        assert_values(&first(&x), &[0.0, 16.0]);
        assert_values(&second(&x), &[0.0, 24.0]);
        assert_values(&grad(&x, |x| second(x).sum_all()).unwrap(), &[0.0, 24.0]);
        assert_values(&grad(&scale, |scale| powers(&x, scale).0.sum_all()).unwrap(), &[16.0]);
    }
}

#[test]
fn a_compiled_gradient_can_be_differentiated_from_outside() {
    #[jit]
    fn slope(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| ops::layer_norm(x, &Tensor::ones([3]), &Tensor::zeros([3]), 1e-3).select(0, 0))
    }
    let x = floats(&[0.3, -1.0, 2.0]);
    let curvature = grad(&x, |x| slope(x).map(|slope| slope.select(0, 1))).unwrap();
    let step = floats(&[0.0, 0.01, 0.0]);
    assert_close(
        &curvature,
        &((slope(&(&x + &step)).unwrap() - slope(&(&x - &step)).unwrap()) / 0.02),
        1e-3,
        "curvature",
    );
}

#[test]
fn gradients_leave_and_enter_compiled_code_with_each_instances_own_parameters() {
    #[jit]
    fn gradients(net: &nn::Dense, x: &Tensor) -> Result<Gradients> {
        Ok(value_and_grad(net, || net.call(x).sum_all())?.1)
    }
    #[jit]
    fn update(opt: &optim::SGD, grads: &Gradients) -> Result<()> {
        opt.step(grads)
    }
    for input in [1.0, 3.0] {
        let net = nn::Dense::from_parameters(Parameter::new(Tensor::zeros([1, 2])), None);
        update(&optim::SGD::new(net.trainable_params(), 0.5), &gradients(&net, &Tensor::full([4, 2], input)).unwrap())
            .unwrap();
        assert_values(&net.weight.value(), &[-2.0 * input; 2]);
    }
    assert_eq!((report("gradients").traces, report("update").traces), (1, 1));
}

fn learn(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(x), labels))?;
    opt.step(&grads).map(|()| loss)
}

fn classifier() -> (nn::SequentialCell, optim::Adam) {
    set_seed(3);
    let net = nn::SequentialCell::new()
        .append(nn::Dense::new(4, 8).has_bias(false))
        .append(nn::BatchNorm::new(8))
        .append(nn::ReLU)
        .append(nn::Dropout::new(0.2))
        .append(nn::Dense::new(8, 3));
    net.set_train(true);
    let opt = optim::Adam::new(net.trainable_params(), 0.01);
    (net, opt)
}

fn state(cell: &impl Cell) -> Vec<f64> {
    cell.get_parameters().iter().flat_map(|parameter| values(&parameter.value())).collect()
}

#[test]
fn fifty_steps_under_a_schedule_equal_eager_with_one_trace() {
    #[jit]
    fn scheduled(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        learn(net, opt, x, labels)
    }
    let [compiled, eager] = [scheduled, learn].map(|step| {
        let (net, opt) = classifier();
        for number in 1..=50 {
            let x = Tensor::randn([[16, 7, 16, 30][number % 4], 4]);
            opt.set_learning_rate(0.02 / (number as f64).sqrt()).unwrap();
            step(&net, &opt, &x, &x.narrow(1, 0, 3).argmax(1)).unwrap();
        }
        state(&(net, opt))
    });
    assert_near(&compiled, &eager, 2e-6, "the state after training");
    assert_eq!(report("scheduled").traces, 1);
}

#[test]
fn a_step_that_fails_changes_no_parameter() {
    #[jit]
    fn fallible(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        learn(net, opt, x, labels)
    }
    let (net, opt) = classifier();
    let step =
        |labels: &[i64]| fallible(&net, &opt, &counting([3, 4]), &integers(labels)).and_then(|loss| loss.check());
    for _ in 0..3 {
        let before = state(&(&net, &opt));
        assert_error(&step(&[0, 3, 1]).unwrap_err(), ErrorKind::Index, "cross_entropy");
        assert_error(&step(&[0, 1]).unwrap_err(), ErrorKind::Shape, "labels must be");
        assert_eq!(state(&(&net, &opt)), before);
        step(&[0, 2, 1]).unwrap();
        assert_ne!(state(&(&net, &opt)), before);
    }
}

#[test]
fn a_step_that_returns_no_tensor_still_reports_a_bad_label() {
    #[jit]
    fn silent(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<()> {
        learn(net, opt, x, labels).map(drop)
    }
    let (net, opt) = classifier();
    let before = state(&(&net, &opt));
    let error = silent(&net, &opt, &counting([3, 4]), &integers(&[0, 3, 1])).unwrap_err();
    assert_error(&error, ErrorKind::Index, "label 3");
    assert_eq!(state(&(&net, &opt)), before);
}

#[test]
fn a_late_failure_undoes_earlier_assignments() {
    #[jit]
    fn count_then_look_up(
        count: &Parameter,
        index: &Tensor,
        refuse: bool,
    ) -> Result<Tensor, Box<dyn std::error::Error>> {
        count.assign(&(count.value() + 1))?;
        if refuse { Err("refused".into()) } else { Ok(count.value().index_select(0, index)) }
    }
    let count = Parameter::new(floats(&[0.0]));
    for (index, refuse, works) in [(0, false, true), (1, false, false), (0, true, false), (0, false, true)] {
        assert_eq!(count_then_look_up(&count, &integers(&[index]), refuse).is_ok_and(|x| x.check().is_ok()), works);
    }
    assert_values(&count.value(), &[2.0]);
}

#[test]
fn a_tensor_that_is_sent_to_another_thread_during_the_call_is_an_error() {
    #[jit]
    fn spread(x: &Tensor) -> Tensor {
        let doubled = x * 2;
        std::thread::scope(|scope| scope.spawn(|| &doubled + 1).join().unwrap())
    }
    assert_fails(&spread(&floats(&[1.0])), ErrorKind::Compile, "on another thread");
}

#[test]
fn a_panic_while_tracing_leaves_the_thread_usable() {
    #[jit]
    fn fragile(p: &Parameter, panics: bool) -> Result<Tensor> {
        p.assign(&(p.value() + 1))?;
        let loss = || if panics { std::panic::resume_unwind(Box::new(())) } else { p.value().sum_all() };
        Ok(value_and_grad(p, loss)?.0)
    }
    let p = Parameter::new(floats(&[0.0]));
    assert!(std::panic::catch_unwind(|| fragile(&p, true)).is_err());
    assert_values(&(p.value() + 1), &[1.0]);
    assert_values(&fragile(&p, false).unwrap(), &[1.0]);
}

#[test]
fn a_panic_in_construct_leaves_no_scope_open() {
    #[derive(Cell)]
    struct Fragile {
        dense: nn::Dense,
        panics: bool,
    }
    impl Construct for Fragile {
        fn construct(&self, x: &Tensor) -> Tensor {
            if self.panics { std::panic::resume_unwind(Box::new(())) } else { self.dense.call(x) }
        }
    }
    let scopes: [fn(&Fragile, &Tensor) -> Tensor; 10] = [
        |net, x| net.call(x),
        |net, x| grad(x, |x| net.call(x).sum_all()).into(),
        |net, x| jacfwd(x, |x| net.call(x)).into(),
        |net, x| recompute(|| net.call(x)),
        |net, x| cond(&x.sum_all().gt(0), || net.call(x), || x.clone()),
        |net, x| scan(x.clone(), x, |carry, _| (net.call(&carry), carry)).0,
        |net, x| vmap(x, |row| net.call(&row)),
        |net, x| amp::autocast(amp::Policy::new(amp::Level::O3, DType::BF16), || net.call(x)),
        |net, x| Generator::new(1).draw(|| net.call(x)),
        |net, x| jit::find_nan(|| net.call(x)),
    ];
    let (mut net, x) = (Fragile { dense: nn::Dense::new(2, 2), panics: false }, Tensor::ones([3, 2]));
    // It would notice a precision, a generator, a search for NaN or a trace that was left behind.
    let probe = |dense: &nn::Dense| {
        set_seed(5);
        values(&ops::concat(&[dense.call(&Tensor::randn([1, 2])), (-x.clone()).sqrt()], 0))
    };
    let before = probe(&net.dense);
    for (index, scope) in scopes.into_iter().enumerate() {
        let compiled = |net: &Fragile| jit::closure(|x: &Tensor| scope(net, x)).hash_args((net, index)).call(&x);
        for way in [&(|net: &Fragile| scope(net, &x)) as &dyn Fn(&Fragile) -> Tensor, &compiled] {
            net.panics = true;
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| way(&net))).is_err());
            assert_near(&probe(&net.dense), &before, 0.0, &format!("after scope {index}"));
            assert!(!x.matmul(&x).check().unwrap_err().to_string().contains("Fragile"));
            net.panics = false;
            way(&net).check().unwrap();
        }
    }
}

#[test]
fn threads_share_one_trace_lose_no_update_and_see_whole_steps() {
    #[jit]
    fn advance(pair: &[Parameter; 2], x: &Tensor) -> Result<Tensor> {
        pair.iter().try_for_each(|p| p.assign(&(p.value() + 1)))?;
        Ok(x.sum_all())
    }
    #[jit]
    fn gap(pair: &[Parameter; 2]) -> Tensor {
        pair[0].value() - &pair[1]
    }
    let pair = [(); 2].map(|()| Parameter::new(floats(&[0.0])));
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let pair = &pair;
            scope.spawn(move || {
                for len in thread..thread + 100 {
                    assert_values(&advance(pair, &Tensor::ones([len])).unwrap(), &[len as f64]);
                    assert_values(&gap(pair), &[0.0]);
                }
            });
        }
    });
    assert_eq!((state(&pair), report("advance").traces), (vec![600.0; 2], 1));
}

#[test]
fn the_profiler_lists_each_kernel_with_its_line_and_its_work() {
    const LINE: u32 = line!() + 3;
    #[jit]
    fn profiled(x: &Tensor, weight: &Tensor) -> Tensor {
        let product = x.matmul(weight);
        (product.tanh() * 2).exp()
    }
    let (x, weight, folder) = (Tensor::ones([5, 7]), Tensor::ones([7, 3]), tempfile::tempdir().unwrap());
    let ((), profile) = jit::profile(|| (0..2).for_each(|_| profiled(&x, &weight).check().unwrap()));
    let rows: Vec<_> =
        profile.kernels.iter().map(|kernel| (&*kernel.name, kernel.launches, kernel.flops, kernel.bytes)).collect();
    assert_eq!(
        rows,
        [("matmul", 2, 2 * 210, 2 * 4 * (35 + 21 + 15)), ("tanh mul exp", 2, 2 * 45, 2 * 4 * (15 + 1 + 15))]
    );
    assert!(profile.to_string().contains(&format!("f32 [5, 7], f32 [7, 3]  {}:{LINE}:", file!())), "{profile}");
    let path = folder.path().join("trace.json");
    profile.save_chrome_trace(&path).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let names: Vec<_> =
        trace["traceEvents"].as_array().unwrap().iter().map(|event| event["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["matmul", "tanh mul exp"].repeat(2));
}

#[test]
fn a_result_that_gets_no_gradient_passes_nothing_back() {
    #[jit]
    fn several(x: &Tensor, other: &Tensor) -> [Tensor; 3] {
        [x.square().sum_all(), x.matmul(other), x.sum_all()]
    }
    let (x, nan) = (floats(&[1.0, 2.0]), floats(&[f32::NAN; 2]));
    let rows: [(&[usize], _); 4] =
        [(&[0], [2.0, 4.0]), (&[0, 2], [3.0, 5.0]), (&[1, 2], [f64::NAN; 2]), (&[2], [1.0, 1.0])];
    for (used, expected) in rows {
        let loss = |x: &[Tensor]| {
            let results = several(&x[0], &x[1]);
            used.iter().fold(Tensor::zeros([]), |sum, &index| sum + &results[index])
        };
        let (_, _, gradients) = value_and_grad_at(&(), &[&x, &nan], loss).unwrap();
        assert_values(&gradients[0], &expected);
        assert_values(&gradients[1], if used.contains(&1) { &[1.0, 2.0] } else { &[0.0, 0.0] });
    }
}

#[test]
fn a_weight_that_is_assigned_in_the_forward_pass_still_gets_its_gradient() {
    fn clipped(w: &Parameter, reads: bool) -> Result<Tensor> {
        w.assign(&w.value().clamp(-1, 1))?;
        let loss = (w.value() * 3).sum_all();
        if reads { loss.item::<f32>().map(|_| loss) } else { Ok(loss) }
    }
    #[jit]
    fn compiled_clipped(w: &Parameter, reads: bool) -> Result<Tensor> {
        clipped(w, reads)
    }
    for (function, reads) in [clipped, compiled_clipped]
        .into_iter()
        .flat_map(|function| [(function, false), (function, true), (function, false)])
    {
        let w = Parameter::new(floats(&[5.0]));
        let (loss, grads) = value_and_grad(&w, || function(&w, reads).map(|loss| loss + &w)).unwrap();
        assert_values(&ops::concat(&[&loss, grads.get(&w).unwrap()], 0), &[4.0, 4.0]);
    }
}

#[test]
fn a_compiled_call_on_another_thread_is_refused_a_gradient_from_the_first_call_on() {
    #[jit]
    fn total(w: &Parameter) -> Tensor {
        w.value().sum_all()
    }
    let w = Parameter::new(floats(&[1.0]));
    for _ in 0..2 {
        let loss = || total(&w) + std::thread::scope(|scope| scope.spawn(|| total(&w)).join().unwrap());
        assert_error(&value_and_grad(&w, loss).unwrap_err(), ErrorKind::Gradient, "another thread");
    }
}

#[test]
fn threads_lose_no_eager_optimizer_step() {
    let w = Parameter::new(floats(&[0.0]));
    let (opt, grads) = (optim::SGD::new(w.clone(), 1.0), Gradients::from_iter([(w.clone(), floats(&[-1.0]))]));
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| (0..100).for_each(|_| opt.step(&grads).unwrap())))
    });
    assert_values(&w.value(), &[400.0]);
}

#[test]
fn a_hash_map_is_seen_in_its_own_order() {
    #[jit]
    fn in_order(map: &HashMap<u8, Tensor>) -> Tensor {
        ops::concat(&Vec::from_iter(map.values()), 0)
    }
    for _ in 0..10 {
        let map = HashMap::from([1, 2, 3].map(|key| (key, floats(&[key.into()]))));
        assert_values(&in_order(&map), &Vec::from_iter(map.keys().map(|&key| f64::from(key))));
    }
}
