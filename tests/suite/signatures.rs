//! Declared shapes, and the choice of caches.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::jit::{JitConfig, Shapes, Signature, Symbol};
use sporecast::prelude::*;

fn declared() -> Signature {
    let batch = Symbol::new("batch").min(3).max(19).divisor(4).remainder(3);
    Signature::new()
        .shape("x", DType::F32, (&batch, .., 2))
        .shape("pair.1", DType::F32, [&batch])
        .any_rank("pair.0", DType::I64)
}

#[test]
fn a_call_that_breaks_a_rule_is_told_the_argument_the_axis_the_rule_and_the_size() {
    #[jit(input_signature = declared())]
    fn checked(calls: &Parameter, x: &Tensor, pair: &(Tensor, Tensor)) -> Result<Tensor> {
        calls.assign(&(calls.value() + 1))?;
        Ok(x.sum([1, 2]) + &pair.1 + pair.0.sum_all())
    }
    #[jit]
    fn around_checked(calls: &Parameter, x: &Tensor, pair: &(Tensor, Tensor)) -> Result<Tensor> {
        checked(calls, x, pair)
    }
    let calls = Parameter::frozen(Tensor::zeros([]));
    for function in [checked, around_checked] {
        let call =
            |x: &[usize], len: usize| function(&calls, &Tensor::ones(x), &(Tensor::arange(2), Tensor::ones([len])));
        for (batch, width) in [(7, 3), (3, 0), (19, 1)] {
            assert_values(&call(&[batch, width, 2], batch).unwrap(), &vec![2.0 * width as f64 + 2.0; batch]);
        }
        let rows: [(&[usize], usize, &str); 6] = [
            (&[7, 1, 3], 7, "axis 2 of `x` has size 3, but the signature says 2"),
            (&[1, 1, 2], 1, "axis 0 of `x` has size 1, but `batch` must be at least 3"),
            (&[23, 1, 2], 23, "axis 0 of `x` has size 23, but `batch` must be at most 19"),
            (&[8, 1, 2], 8, "axis 0 of `x` has size 8, but `batch` must be a multiple of 4, plus 3"),
            (&[7, 1, 2], 1, "axis 0 of `pair.1` has size 1, but it must equal `batch`, which is 7 on axis 0 of `x`"),
            (&[7, 2], 7, "`x` has the shape [7, 2], but the signature says 3 axes"),
        ];
        rows.into_iter().for_each(|(x, len, words)| assert_error(&call(x, len).unwrap_err(), ErrorKind::Shape, words));
        let wrong_type = function(&calls, &Tensor::ones([3, 1, 2]), &(Tensor::ones([]), Tensor::ones([3])));
        assert_error(
            &wrong_type.unwrap_err(),
            ErrorKind::DType,
            "`pair.0` has f32 elements, but the signature says i64",
        );
    }
    assert_values(&calls.value(), &[6.0]);
    assert_traces("checked", 1);
    assert_eq!((report("checked").full.hits, report("checked").real.hits), (3, 0));
}

#[test]
fn rules_make_guards_needless() {
    fn halves(x: &Tensor) -> Tensor {
        let x = x.reshape((-1, 2)).max(0);
        if x.dim(0) < 100 { x } else { -x }
    }
    #[jit(input_signature = Signature::new().shape("x", DType::F32, [Symbol::new("n").min(2).max(64).divisor(4)]))]
    fn declared_halves(x: &Tensor) -> Tensor {
        if x.dim(0) < 100 { halves(x) } else { -halves(x) }
    }
    #[jit]
    fn free_halves(x: &Tensor) -> Tensor {
        if x.dim(0) < 100 { halves(x) } else { -halves(x) }
    }
    let x = counting([8]);
    let [declared, free] = [declared_halves, free_halves].map(|function| jit::inspect(|| function(&x)).unwrap());
    assert_eq!((declared.guards.len(), declared.declared.len(), free.guards.len()), (0, 3, 3), "{declared}\n{free}");
    assert_values(&declared_halves(&counting([12])), &[10.0, 11.0]);
}

#[test]
fn a_signature_that_makes_no_sense_is_refused() {
    let rows = [
        (Signature::new().shape("imput", DType::F32, [..]), "names `imput`, but the tensors are [\"input\"]"),
        (Signature::new().shape("input", DType::F32, [Symbol::new("n").divisor(0)]), "less than its divisor"),
        (Signature::new().shape("input", DType::F32, [Symbol::new("n").max(3).divisor(4)]), "no size meets"),
    ];
    for (signature, words) in rows {
        assert_fails(
            &jit::closure(Tensor::exp).input_signature(signature).call(&Tensor::ones([4])),
            ErrorKind::Value,
            words,
        );
    }
    assert_error(&nn::ReLU.set_inputs(Signature::new()).unwrap_err(), ErrorKind::Value, "nowhere to keep a setting");
}

#[jit]
struct Wrapped {
    inner: nn::Dense,
}

impl Construct for Wrapped {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.inner.call(x)
    }
}

#[test]
fn settings_belong_to_one_cell_and_follow_it() {
    let up_to = |most| Signature::new().shape("input", DType::F32, (Symbol::new("rows").max(most), 2));
    let [first, second] = [(); 2].map(|()| Wrapped { inner: nn::Dense::new(2, 1) });
    let call = |cell: &Wrapped, rows: usize| cell.call(&Tensor::ones([rows, 2]));
    call(&first, 9).check().unwrap();
    first.set_inputs(up_to(8)).unwrap();
    let moved = Box::new(first);
    assert_fails(&call(&moved, 9), ErrorKind::Shape, "at most 8");
    [call(&moved, 8), call(&second, 9), moved.inner.call(&Tensor::ones([9, 2]))]
        .iter()
        .for_each(|y| y.check().unwrap());
    // The graph around an eager cell hears of its rules too.
    moved.inner.set_inputs(up_to(4)).unwrap();
    call(&moved, 4).check().unwrap();
    assert_fails(&call(&moved, 8), ErrorKind::Shape, "in cell: suite::signatures::Wrapped.inner");

    let before = report("Wrapped").real.entries;
    second.set_jit_config(JitConfig::new().shapes(Shapes::Exact)).unwrap();
    (1..4).for_each(|rows| call(&second, rows).check().unwrap());
    assert_eq!(report("Wrapped").real.entries, before + 3);
}

#[test]
fn generalisation_can_be_off_or_start_at_full() {
    #[jit(shapes = exact)]
    fn always_exact(x: &Tensor) -> Tensor {
        x.sum_all()
    }
    #[jit(shapes = full)]
    fn full_at_once(x: &Tensor) -> Tensor {
        x.sum_all()
    }
    for rows in 0..20 {
        let x = Tensor::ones([rows, 2]);
        [always_exact(&x), full_at_once(&x)].iter().for_each(|sum| assert_values(sum, &[2.0 * rows as f64]));
    }
    let entries = |name| [report(name).real, report(name).partial, report(name).full].map(|cache| cache.entries);
    assert_eq!((entries("always_exact"), entries("full_at_once")), ([16, 0, 0], [0, 0, 1]));
}

#[test]
fn compiling_ahead_runs_nothing_and_serves_the_first_call() {
    fn inputs() -> Signature {
        Signature::new().shape("x", DType::F32, (Symbol::new("rows").divisor(3), 2))
    }
    #[jit(input_signature = inputs())]
    fn noisy_update(total: &Parameter, x: &Tensor) -> Result<Tensor> {
        total.assign(&(total.value() + x.sum_all() + 1))?;
        Ok(x.rand_like())
    }
    set_seed(4);
    let total = Parameter::frozen(Tensor::zeros([]));
    jit::compile(|| noisy_update(&total, &inputs().example("x"))).unwrap();
    assert_values(&total.value(), &[0.0]);
    let (ahead, noise) = (report("noisy_update"), noisy_update(&total, &Tensor::ones([9, 2])).unwrap());
    assert_eq!((ahead.traces, ahead.full.entries, ahead.compile_time), (1, 1, report("noisy_update").compile_time));
    assert_values(&total.value(), &[19.0]);
    set_seed(4);
    assert_close(&noise, &Tensor::rand([9, 2]), 0.0, "the first draw");
    assert_error(
        &jit::compile(|| noisy_update(&total, &Tensor::ones([4, 2]))).unwrap_err(),
        ErrorKind::Shape,
        "multiple of 3",
    );
    assert_error(&jit::compile(|| Tensor::ones([1])).unwrap_err(), ErrorKind::Compile, "calls nothing");
}
