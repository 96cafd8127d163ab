//! `cond`, `while_loop` and `scan`.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn branching(x: &Tensor, w: &Tensor) -> Tensor {
    cond(&x.sum_all().gt(0), || x.matmul(w).tanh(), || x.sin() * w.sum(0))
}

fn doubling(x: &Tensor, w: &Tensor) -> Tensor {
    let start = (x.clone(), Tensor::arange(1).sum_all());
    let (x, steps) =
        while_loop(start, |(x, _)| x.square().sum_all().lt(20), |(x, n)| (x.matmul(w).tanh() * 0.1 + x * 1.7, n + 1));
    x / (steps + 1)
}

fn recurrent(x: &Tensor, w: &Tensor) -> Tensor {
    let step = |h: Tensor, x: Tensor| {
        let h = (h.matmul(w) + x).tanh();
        (h.clone(), h.square())
    };
    let (last, all) = scan(w.sum(0), x, step);
    all + last
}

fn nested(x: &Tensor, w: &Tensor) -> Tensor {
    scan(w.clone(), x, |w, row| (&w * 0.9, doubling(&(branching(&row, &w) + 2), &w))).1
}

type Model = fn(&Tensor, &Tensor) -> Tensor;
const MODELS: [Model; 4] = [branching, doubling, recurrent, nested];

#[jit(fullgraph)]
fn run_model(model: usize, x: &Tensor, w: &Tensor) -> Tensor {
    MODELS[model](x, w)
}

fn both_gradients(x: &Tensor, w: &Tensor, model: impl Fn(&Tensor, &Tensor) -> Tensor) -> Result<Vec<Tensor>> {
    Ok(value_and_grad_at(&(), &[x, w], |inputs| model(&inputs[0], &inputs[1]).sin().sum_all())?.2)
}

#[jit(fullgraph)]
fn gradients_of_model(model: usize, x: &Tensor, w: &Tensor) -> Result<Vec<Tensor>> {
    both_gradients(x, w, MODELS[model])
}

#[test]
fn control_flow_equals_eager_code_and_finite_differences_with_one_trace() {
    set_seed(3);
    let w = Tensor::randn([2, 2]) * 0.5;
    for (index, model) in MODELS.into_iter().enumerate() {
        for (rows, shift) in [(3, 1.0), (2, -1.0), (1, 6.0), (3, -0.4)] {
            let (x, case) = (Tensor::rand([rows, 2]) * 0.3 + shift, format!("model {index} at {shift}"));
            assert_close(&run_model(index, &x.stop_gradient(), &w.stop_gradient()), &model(&x, &w), 1e-5, &case);
            let eager = both_gradients(&x, &w, model).unwrap();
            let inside = gradients_of_model(index, &x.stop_gradient(), &w.stop_gradient()).unwrap();
            let around = both_gradients(&x, &w, |x, w| run_model(index, x, w)).unwrap();
            for (actual, expected) in inside.iter().chain(&around).zip(eager.iter().cycle()) {
                assert_close(actual, expected, 1e-4, &case);
            }
            if rows == 2 {
                assert_near(
                    &values(&inside[1]),
                    &finite_differences(&w, |w| model(&x, w).sin().sum_all()),
                    1e-2,
                    &case,
                );
            }
        }
    }
    assert_traces("run_model", 8);
    assert_traces("gradients_of_model", 4);
}

#[test]
fn loops_have_second_derivatives() {
    // Both give x^4 for these inputs.
    fn powers(x: &Tensor) -> Tensor {
        let by_scan = scan(x.ones_like(), &x.broadcast_to([4]), |product, x| (product * x, ())).0;
        let by_while = while_loop((x.clone(), x.zeros_like()), |(_, n)| n.lt(2), |(x, n)| (x.square(), n + 1)).0;
        cond(&x.gt(0), || by_scan.clone(), || by_while.clone())
    }
    #[jit(fullgraph)]
    fn curvature(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| grad(x, powers))
    }
    for x in [2.0, -3.0] {
        assert_values(&curvature(&Tensor::full([], x)).unwrap(), &[12.0 * x * x]);
    }
    assert_traces("curvature", 1);
}

#[test]
fn a_scan_of_any_length_shares_one_graph() {
    fn sums(xs: &(Tensor, Tensor)) -> (Tensor, Tensor) {
        scan(Tensor::zeros([2]), xs, |sum, (a, b)| (&sum + &a * b, sum + 1))
    }
    #[jit(fullgraph)]
    fn compiled_sums(xs: &(Tensor, Tensor)) -> (Tensor, Tensor) {
        sums(xs)
    }
    for len in [0usize, 3, 1, 0, 5] {
        let xs = (Tensor::ones([len, 2]), Tensor::full([len], 2));
        for (last, all) in [sums(&xs), compiled_sums(&xs)] {
            assert_values(&last, &[2.0 * len as f64; 2]);
            assert_eq!(all.shape().to_vec(), [len, 2]);
            assert_values(&all, &Vec::from_iter((0..2 * len).map(|at| (at / 2 * 2 + 1) as f64)));
        }
    }
    assert_traces("compiled_sums", 1);
}

#[test]
fn a_branch_that_is_not_taken_neither_fails_nor_spoils_the_gradient() {
    #[jit(fullgraph)]
    fn guarded(x: &Tensor, index: &Tensor) -> Result<Tensor> {
        grad(x, |x| cond(&index.lt(2), || x.log().index_select(0, index), || x.sum_all()))
    }
    assert_values(&guarded(&floats(&[0.0, -1.0]), &Tensor::scalar(7i64)).unwrap(), &[1.0, 1.0]);
    assert_values(&guarded(&floats(&[1.0, 4.0]), &Tensor::scalar(1i64)).unwrap(), &[0.0, 0.25]);
    let failed = guarded(&floats(&[1.0, 4.0]), &Tensor::scalar(-1i64)).and_then(|result| result.check());
    assert_error(&failed.unwrap_err(), ErrorKind::Index, "index -1 is out of range");
}

#[test]
fn branches_and_loops_assign_parameters() {
    fn step(net: &nn::Dense, opt: &optim::Adam, count: &Parameter, xs: &Tensor) -> Result<Tensor> {
        let (_, losses) = scan((), xs, |(), x| -> Result<_> {
            let (loss, grads) = value_and_grad(net, || net.call(&x).square().sum_all())?;
            cond(&loss.is_finite(), || opt.step(&grads), || count.assign(&(count.value() + 1)))?;
            Ok(((), loss))
        })?;
        Ok(losses)
    }
    #[jit(fullgraph)]
    fn skipping_step(net: &nn::Dense, opt: &optim::Adam, count: &Parameter, xs: &Tensor) -> Result<Tensor> {
        step(net, opt, count, xs)
    }
    let train = |step: fn(&nn::Dense, &optim::Adam, &Parameter, &Tensor) -> Result<Tensor>| {
        set_seed(1);
        let (net, count) = (nn::Dense::new(1, 2), Parameter::frozen(Tensor::zeros([])));
        let opt = optim::Adam::new(net.trainable_params(), 0.1);
        let batches = [&[1.0, f32::NAN, 2.0][..], &[f32::NAN, 3.0]].map(|xs| floats(xs).unsqueeze(1));
        let losses = batches.map(|xs| step(&net, &opt, &count, &xs).unwrap());
        assert_values(&count.value(), &[2.0]);
        [ops::concat(&losses, 0), net.weight.value()]
    };
    train(skipping_step)
        .iter()
        .zip(train(step))
        .for_each(|(actual, expected)| assert_close(actual, &expected, 1e-5, "training"));
    assert_traces("skipping_step", 1);
}

#[test]
fn a_failure_in_any_step_changes_no_parameter() {
    #[jit(fullgraph)]
    fn look_up_and_count(count: &Parameter, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let (_, found) = scan((), indices, |(), index| ((), table.index_select(0, &index)));
        count.assign(&(count.value() + 1))?;
        Ok(found)
    }
    let (count, table) = (Parameter::frozen(Tensor::zeros([])), floats(&[5.0, 6.0]));
    assert_values(&look_up_and_count(&count, &table, &integers(&[1, 0])).unwrap(), &[6.0, 5.0]);
    assert_error(&look_up_and_count(&count, &table, &integers(&[0, 2, 1])).unwrap_err(), ErrorKind::Index, "index 2");
    assert_values(&count.value(), &[1.0]);
}

#[test]
fn random_numbers_in_branches_and_loops_are_those_of_eager_code() {
    #[jit]
    fn inner_noise(x: &Tensor) -> Tensor {
        x.rand_like()
    }
    fn noisy(x: &Tensor) -> [Tensor; 3] {
        let chosen = |x: Tensor| cond(&x.gt(0), || x.rand_like() + inner_noise(&x), || x.clone());
        let (_, rows) = scan((), x, |(), x| ((), chosen(x)));
        [rows, while_loop(Tensor::zeros([]), |sum| sum.lt(2), |sum| &sum + sum.rand_like()), x.rand_like()]
    }
    #[jit(fullgraph)]
    fn compiled_noisy(x: &Tensor) -> [Tensor; 3] {
        noisy(x)
    }
    for (seed, x) in [(1, [1.0, -1.0, 1.0]), (2, [1.0; 3])] {
        let run = |function: fn(&Tensor) -> [Tensor; 3]| (set_seed(seed), function(&floats(&x)), Tensor::rand([])).1;
        let (actual, expected) = (run(compiled_noisy), run(noisy));
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, 1e-6, "draws"));
        assert_ne!(values(&actual[0])[0], values(&actual[0])[2], "each step draws anew");
    }
    // The gradient computes each step again, with the same mask.
    #[jit(fullgraph)]
    fn dropped_rows(x: &Tensor) -> Result<(Tensor, Tensor)> {
        let (y, pullback) = vjp(x, |x| scan((), x, |(), x| ((), ops::dropout(&x, 0.5))).1)?;
        Ok((pullback.call(&y.ones_like())?, y))
    }
    let (gradient, y) = dropped_rows(&Tensor::ones([4, 16])).unwrap();
    assert_close(&gradient, &y, 0.0, "the mask");
}

#[test]
fn what_cannot_be_one_graph_goes_step_by_step_and_says_why() {
    type Row = (fn(&Tensor) -> Tensor, &'static str);
    const ROWS: [Row; 5] = [
        (|x| cond(&x.sum_all().gt(0), || x.sum_all(), || x.clone()), "different shapes"),
        (|x| while_loop(x.clone(), |x| x.abs().sum_all().lt(9), |x| ops::concat(&[&x, &x], 0)), "changes its shape"),
        (|x| scan((), x, |(), x| ((), &x * x.item::<f32>().unwrap())).1, "reads a tensor's elements"),
        (|x| cond(&x.sum_all().gt(99), || x.reshape([7]), || x * 2), "fails when it is traced"),
        (|x| cond(&x.sum_all().gt(0), || x.masked_select(&x.gt(1)), || x.clone()), "depends on data"),
    ];
    #[jit]
    fn unstageable(row: usize, x: &Tensor) -> Tensor {
        ROWS[row].0(x)
    }
    #[jit(fullgraph)]
    fn strictly(row: usize, x: &Tensor) -> Tensor {
        unstageable(row, x)
    }
    for (row, (function, reason)) in ROWS.into_iter().enumerate() {
        for x in [floats(&[1.0, 2.0]), floats(&[-1.0, -3.0])] {
            assert_close(&unstageable(row, &x), &function(&x), 0.0, reason);
        }
        assert!(report("unstageable").notes.iter().any(|note| note.contains(reason)), "{}", report("unstageable"));
        assert_fails(&strictly(row, &floats(&[1.0, 2.0])), ErrorKind::Compile, reason);
    }
}

#[test]
fn misuse_gives_errors_that_name_the_cause() {
    let x = floats(&[1.0, 2.0]);
    let same = || x.clone();
    assert_fails(&cond(&x.sum_all(), same, same), ErrorKind::DType, "cond: the condition must be bool");
    assert_fails(&cond(&x.gt(0), same, same), ErrorKind::Shape, "has 2 elements, not 1");
    assert_fails(&while_loop(same(), |x| x.reshape([3]).gt(0), |x| x), ErrorKind::Shape, "reshape");
    assert_fails(
        &scan((), &(same(), floats(&[1.0])), |(), (a, _)| ((), a)).1,
        ErrorKind::Shape,
        "one is 2 and another 1",
    );
    assert_fails(&scan((), &x.sum_all(), |(), a| ((), a)).1, ErrorKind::Shape, "no axis");

    #[jit]
    fn leaking(x: &Tensor) -> Tensor {
        let leak = std::cell::OnceCell::new();
        cond(&x.sum_all().gt(0), || leak.get_or_init(|| x * 2).sum_all(), || x.sum_all()) + leak.get().unwrap()
    }
    assert_fails(&leaking(&x), ErrorKind::Compile, "made inside a branch, a loop");
}

#[test]
fn printing_happens_on_every_call_and_step_but_not_again_for_the_gradient() {
    #[jit(fullgraph)]
    fn chatty(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| {
            let rows = scan((), x, |(), x| ((), cond(&x.gt(1), || ops::print("large", &x).square(), || x.clone()))).1;
            ops::print("total", &rows.sum_all())
        })
    }
    let body = || (0..2).for_each(|_| assert_values(&chatty(&floats(&[1.0, 2.0, 3.0])).unwrap(), &[1.0, 4.0, 6.0]));
    let Some(output) = in_own_process(&[], body) else { return };
    let lines = output
        .lines()
        .filter_map(|line| Some(line[line.find("large:").or(line.find("total:"))?..].split_once("  ")?.0));
    assert_eq!(Vec::from_iter(lines), ["large: 2.0000", "large: 3.0000", "total: 14.0000"].repeat(2));
}
