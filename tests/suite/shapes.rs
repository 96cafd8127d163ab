//! Shape generalisation: random programs on random sequences of shapes, compiled against eager.

use crate::programs::{Hidden, Step, has_failed, programs, programs_with_hidden_state, run, runner, sizes};
use crate::support::{assert_close, assert_within, cases, report, stress, values};
use proptest::prelude::*;
use sporecast::jit::{Extent, JitConfig, Level, Signature, Symbol};
use sporecast::prelude::*;
use std::collections::{HashMap, HashSet};

/// The shapes of two inputs, and whether the first holds integers.
type Call = ([Vec<usize>; 2], bool);

/// Each call changes the one before a little: often one size, now and then a rank or the type.
fn calls() -> impl Strategy<Value = Vec<Call>> {
    let changes = prop::collection::vec((0..20u8, any::<usize>(), sizes()), 3..9);
    (prop::collection::vec(sizes(), 0..4), changes).prop_map(|(shape, changes)| {
        let mut call = ([shape.clone(), shape], false);
        let change = |(kind, place, size): (u8, usize, usize)| {
            let before = call.clone();
            let ([first, second], is_integer) = &mut call;
            let set = |shape: &mut Vec<usize>| shape.iter_mut().rev().nth(place % 3).map(|axis| *axis = size);
            match kind {
                0..10 => _ = (set(first), set(second)),
                10..13 => _ = set(first),
                13..16 => _ = set(second),
                16 if first.len() < 4 => first.insert(0, size),
                17 => _ = second.pop(),
                18 => *is_integer ^= true,
                _ => {}
            }
            before
        };
        changes.into_iter().map(change).collect()
    })
}

fn inputs((shapes, is_integer): &Call) -> [Tensor; 2] {
    let [x, y] = shapes.each_ref().map(Tensor::randn);
    [if *is_integer { (x * 2).cast(DType::I64) } else { x }, y]
}

fn forward(program: &[Step], weight: &Parameter, x: &Tensor, y: &Tensor) -> Vec<Tensor> {
    run(program, &[weight.value(), y.clone(), x.clone()])
}

/// The last value, and the gradients for the weight and the second input.
fn differentiate(weight: &Parameter, y: &Tensor, function: impl FnOnce(&Tensor) -> Tensor) -> Result<[Tensor; 3]> {
    let mut last = y.clone();
    let (_, grads, mut inputs) = value_and_grad_at(weight, &[y], |inputs| {
        last = function(&inputs[0]);
        (&last * 0.3).sin().sum_all()
    })?;
    Ok([last, grads.get(weight).unwrap().clone(), inputs.remove(0)])
}

fn eager(program: &[Step], weight: &Parameter, x: &Tensor, y: &Tensor) -> Result<[Tensor; 3]> {
    differentiate(weight, y, |y| forward(program, weight, x, y).pop().unwrap())
}

#[jit]
fn compiled_gradient(program: &[Step], weight: &Parameter, x: &Tensor, y: &Tensor) -> Result<[Tensor; 3]> {
    eager(program, weight, x, y)
}

#[jit]
fn compiled_forward(program: &[Step], weight: &Parameter, x: &Tensor, y: &Tensor) -> Tensor {
    forward(program, weight, x, y).pop().unwrap()
}

/// The largest difference.
fn distance(actual: &Tensor, expected: &Tensor) -> f64 {
    values(actual).iter().zip(values(expected)).fold(0.0, |most, (a, e)| (a - e).abs().max(most))
}

/// The tensor with a few units of its last place added or taken away.
fn jittered(x: &Tensor) -> Tensor {
    x * (Tensor::randn(x.shape()) * f32::EPSILON + 1)
}

#[test]
fn random_programs_equal_eager_in_values_and_gradients() {
    check_against_eager(programs());
}

#[test]
fn random_programs_with_hidden_state_reads_and_branches_equal_eager() {
    check_against_eager(programs_with_hidden_state());
}

fn check_against_eager(programs: impl Strategy<Value = Vec<Step>>) {
    const TOLERANCE: f64 = 1e-4;
    // What is left where terms of about 1 cancel.
    const ROUNDING: f64 = 2e-6;
    let (results, sensitive) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let check = |(program, calls): (Vec<Step>, Vec<Call>)| {
        set_seed(0);
        let weight = Parameter::new(Tensor::randn([3, 3]));
        // Every call is made twice, so that it also follows the path that it has made.
        for (seed, call) in (1..).zip(calls.iter().flat_map(|call| [call; 2])) {
            let [x, y] = inputs(call);
            let seeded = |function: &dyn Fn() -> Result<[Tensor; 3]>| {
                set_seed(seed);
                Hidden::set(seed);
                (function().unwrap(), Tensor::rand([1]) + Hidden::uses())
            };
            let (expected, next_draw) = seeded(&|| eager(&program, &weight, &x, &y));
            let inside = seeded(&|| compiled_gradient(&program, &weight, &x, &y));
            let around = seeded(&|| differentiate(&weight, &y, |y| compiled_forward(&program, &weight, &x, y)));
            for (way, (actual, draw)) in [("inside", inside), ("around", around)] {
                assert_close(&draw, &next_draw, 0.0, "the next random number, and the uses of hidden state");
                for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                    assert_eq!(actual.dtype(), expected.dtype());
                    let largest =
                        values(expected).into_iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
                    let mut bound = TOLERANCE * largest + ROUNDING;
                    // Some programs magnify rounding. Eager code then differs as much from itself, on almost the same inputs.
                    if distance(actual, expected) > bound {
                        let moved = |attempt| {
                            set_seed(attempt);
                            let (weight, y) = (Parameter::new(jittered(&weight.value())), jittered(&y));
                            // Integers become floats for it, which may let a step through that had failed.
                            let x = jittered(&x);
                            let moved = &seeded(&|| eager(&program, &weight, &x, &y)).0[index];
                            if moved.shape() == expected.shape() { distance(moved, expected) } else { 0.0 }
                        };
                        bound += 4.0 * (0..16).map(moved).fold(0.0, f64::max);
                        sensitive.set(sensitive.get() + 1);
                    }
                    results.set(results.get() + 1);
                    let case = format!("result {index} at {call:?}, with the gradient {way}");
                    assert_eq!(actual.shape().to_vec(), expected.shape().to_vec(), "{case}");
                    assert_within(&values(actual), &values(expected), bound, &case);
                }
            }
        }
        Ok(())
    };
    runner(cases(if stress() { 100_000 } else { 500 })).run(&(programs, calls()), check).unwrap();
    println!("{} results, of which {} are sensitive to rounding", results.get(), sensitive.get());
    assert!(sensitive.get() <= 2 + results.get() / 1000);
    let reports = ["compiled_gradient", "compiled_forward"].map(report);
    // Under a gradient call, the programs with a `bprop` run eagerly.
    assert!(
        reports.iter().zip([100, 5]).all(|(report, share)| report.eager_calls <= report.calls / share),
        "{}\n{}",
        reports[0],
        reports[1]
    );
}

/// The rule of one axis, from a kind and two small numbers, and whether a size meets it.
fn rule((kind, low, step): (u8, usize, usize), size: usize) -> (Extent, bool) {
    let symbol = Symbol::new(&format!("{kind} {low} {step}"));
    match kind {
        0 => (low.into(), size == low),
        1 => (symbol.min(low).max(low + 4 * step).into(), (low..=low + 4 * step).contains(&size)),
        2 => (symbol.min(0).divisor(step).remainder(low % step).into(), size % step == low % step),
        _ => (Extent::Any, true),
    }
}

#[test]
fn signatures_refuse_just_the_calls_that_break_them_and_mutable_numbers_act_as_plain_ones() {
    let (admitted, refused) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let check = |(program, calls, rules, level): (Vec<Step>, Vec<Call>, Vec<_>, Level)| {
        let (weight, rules) = (Parameter::new(Tensor::ones([3, 3])), &rules[..calls[0].0[0].len()]);
        let axes = Vec::from_iter(rules.iter().map(|&kind| rule(kind, 0).0));
        let compiled = jit::closure(|(x, y, scale, cut): &(Tensor, Tensor, Mutable<f64>, Mutable<usize>)| {
            let last = forward(&program, &weight, x, &(y * scale)).pop().unwrap();
            last.flatten(0, -1).slice(0, cut..)
        });
        let compiled = compiled.hash_args((&program, &weight)).config(JitConfig::new().level(level).fullgraph(true));
        let compiled = compiled.input_signature(Signature::new().shape("input.0", DType::F32, axes));
        for (number, call) in calls.iter().enumerate() {
            let ([x, y], (scale, cut), shape) = (inputs(call), (0.5 + number as f64, number % 3), &call.0[0]);
            let agrees =
                |(a, b): (usize, usize)| rules[a] != rules[b] || !(1..3).contains(&rules[a].0) || shape[a] == shape[b];
            let meets = |axis: usize| rule(rules[axis], shape[axis]).1 && (0..axis).all(|other| agrees((axis, other)));
            let is_valid = !call.1 && shape.len() == rules.len() && (0..shape.len()).all(meets);
            set_seed(0);
            let actual = compiled.call(&(x.clone(), y.clone(), mutable(scale), mutable(cut)));
            prop_assert_eq!(actual.check().is_ok(), is_valid, "{}", actual);
            let count = if is_valid { &admitted } else { &refused };
            count.set(count.get() + 1);
            if is_valid {
                set_seed(0);
                let expected = forward(&program, &weight, &x, &(y * scale)).pop().unwrap();
                assert_close(&actual, &expected.flatten(0, -1).slice(0, cut..), 1e-4, &format!("{call:?}"));
            }
        }
        Ok(())
    };
    let rules = prop::collection::vec((0..7u8, 0..3usize, 1..3usize), 3);
    let levels = prop::sample::select(vec![Level::O0, Level::O1, Level::O2]);
    runner(cases(300)).run(&(programs(), calls(), rules, levels), check).unwrap();
    assert!(admitted.get() > 0 && refused.get() > 0);
}

#[jit(compile_once)]
fn counted(_case: u64, program: &[Step], weight: &Parameter, x: &Tensor, y: &Tensor) -> Tensor {
    forward(program, weight, x, y).pop().unwrap()
}

/// All that a guard could ask: which sizes in the run are 0, 1 or 2, and which are equal.
fn pattern(all: &[Tensor]) -> Vec<Vec<usize>> {
    let sizes: Vec<_> = all.iter().flat_map(|x| x.shape().to_vec()).collect();
    let class = |size: usize| if size <= 2 { size } else { 3 + sizes.iter().position(|&other| other == size).unwrap() };
    all.iter().map(|x| x.shape().to_vec().into_iter().map(class).collect()).collect()
}

/// The caches of one family with one trace, as the design describes them.
#[derive(Default)]
struct Model {
    first: Option<Vec<usize>>,
    seen: HashMap<Vec<usize>, usize>,
    patterns: HashSet<Vec<Vec<usize>>>,
    traces: u64,
}

impl Model {
    /// There is none once the partial cache may be full, or where an earlier binding may serve.
    fn serve(&mut self, sizes: Vec<usize>) -> Option<&'static str> {
        let times = self.seen.entry(sizes.clone()).or_default();
        *times += 1;
        if *self.first.get_or_insert(sizes.clone()) == sizes || *times >= 4 {
            return Some("real");
        }
        let is_new = *times == 1;
        let has_kin = self.seen.keys().any(|other| *other != sizes && other.iter().zip(&sizes).any(|(a, b)| a == b));
        if has_kin { (is_new && self.seen.len() <= 5).then_some("partial") } else { Some("full") }
    }
}

#[test]
fn traces_are_bounded_and_each_call_is_served_by_the_cache_that_the_design_names() {
    let (case, predicted) = (std::cell::Cell::new(0), std::cell::RefCell::new(HashSet::new()));
    let counts = || {
        jit::report()
            .function("counted")
            .map_or([0; 4], |report| [report.traces, report.real.hits, report.partial.hits, report.full.hits])
    };
    let check = |(program, calls): (Vec<Step>, Vec<Call>)| {
        case.set(case.get() + 1);
        let (weight, mut families) = (Parameter::new(Tensor::ones([3, 3])), HashMap::<_, Model>::new());
        for call in calls.iter().cycle().take(4 * calls.len()) {
            let ([x, y], before) = (inputs(call), counts());
            prop_assert!(!has_failed(&counted(case.get(), &program, &weight, &x, &y)));
            let after = counts();
            let family = families.entry((x.rank(), y.rank(), x.dtype())).or_default();
            family.traces += after[0] - before[0];
            family.patterns.insert(pattern(&forward(&program, &weight, &x, &y)));
            prop_assert!(family.traces <= family.patterns.len() as u64, "{} traces at {call:?}", family.traces);
            let served: Vec<_> = (1..4)
                .filter(|&cache| after[cache] > before[cache])
                .map(|cache| ["", "real", "partial", "full"][cache])
                .collect();
            // A size that depends on data cuts the first call into segments.
            let expected = family.serve(call.0.concat()).filter(|_| program.iter().all(|step| step.0 != 44));
            if let Some(expected) = expected.filter(|_| family.traces == 1) {
                predicted.borrow_mut().insert(expected);
                prop_assert_eq!(served, [expected], "at {:?}", call);
            }
        }
        Ok(())
    };
    runner(cases(300)).run(&(programs(), calls()), check).unwrap();
    assert_eq!(predicted.borrow().len(), 3, "the cases reach every cache");
}

#[test]
fn a_range_follows_the_length_of_its_input() {
    #[jit]
    fn range(x: &Tensor) -> (Tensor, Dim) {
        (Tensor::arange(x.dim(0)), x.dim(0) * 2)
    }
    for len in [2, 4, 0, 1] {
        let (range, twice) = range(&Tensor::zeros([len]));
        assert_eq!((range.to_vec::<i64>().unwrap(), twice.get()), (Vec::from_iter(0..len as i64), 2 * len));
    }
    assert_eq!(report("range").traces, 1);
}

#[test]
fn a_broadcast_that_depends_on_a_size_of_one_is_kept_apart() {
    #[jit]
    fn gradient_of_sum(x: &Tensor, z: &Tensor) -> Result<Tensor> {
        grad(z, |z| (x + z).sum_all())
    }
    for (rows, other_rows, expected) in [(3, 1, 3.0), (3, 3, 1.0), (5, 1, 5.0), (1, 1, 1.0), (0, 1, 0.0), (2, 2, 1.0)] {
        let gradient = gradient_of_sum(&Tensor::zeros([rows, 4]), &Tensor::zeros([other_rows, 4])).unwrap();
        assert_eq!(gradient.to_vec::<f32>().unwrap(), vec![expected; other_rows * 4]);
    }
    assert_eq!(report("gradient_of_sum").traces, 2);
}

#[test]
fn sizes_that_are_equal_by_chance_stay_apart() {
    #[jit]
    fn outer(x: &Tensor, y: &Tensor) -> Tensor {
        x.unsqueeze(1) * y
    }
    for (rows, columns) in [(3, 3), (3, 5), (1, 4), (0, 1), (6, 2)] {
        assert_eq!(outer(&Tensor::ones([rows]), &Tensor::ones([columns])).shape().to_vec(), [rows, columns]);
    }
    assert_eq!(report("outer").traces, 1);
}

#[test]
fn a_slice_stops_at_the_start_of_a_short_axis() {
    #[jit]
    fn last_five(x: &Tensor) -> Tensor {
        x.slice(0, -5..)
    }
    for len in [3i64, 8, 3, 0] {
        assert_eq!(last_five(&Tensor::arange(len)).to_vec::<i64>().unwrap(), Vec::from_iter((len - 5).max(0)..len));
    }
    assert_eq!(report("last_five").traces, 1);
}

#[test]
fn sizes_stay_general_through_deep_stacks_of_strides_and_slices() {
    fn deep(x: &Tensor) -> Tensor {
        let options = ops::Conv2dOptions::new().stride(2).padding(ops::Padding::Same);
        let x = (0..30).fold(x.clone(), |x, _| x.slice(2, 1..).slice(3, ..-1).slice(2, -400..));
        [3, 1, 3, 2, 7, 3, 3]
            .into_iter()
            .fold(x, |x, side| ops::conv2d(&x, &Tensor::full([1, 1, side, side], 0.2), None, &options))
    }
    #[jit]
    fn compiled_deep(x: &Tensor) -> Tensor {
        deep(x)
    }
    for side in [33, 34, 35, 160] {
        let x = Tensor::randn([1, 1, side, side + 1]);
        assert_close(&compiled_deep(&x), &deep(&x), 1e-5, "the last image");
    }
    assert_eq!(report("compiled_deep").traces, 1, "{}", report("compiled_deep"));
}
