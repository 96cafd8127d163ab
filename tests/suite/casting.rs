//! Cells that are cast, and files that are read or written in a named type.

use crate::support::*;
use DType::{BF16, F16, F32, F64, I64};
use sporecast::ops::AttentionOptions;
use sporecast::prelude::*;
use sporecast::{ErrorKind, bf16, f16};

/// Each element as the crate `half` rounds it.
fn rounded(elements: &[f64], dtype: DType) -> Vec<f64> {
    let round = |&element: &f64| match dtype {
        BF16 => bf16::from_f32(element as f32).to_f64(),
        F16 => f16::from_f32(element as f32).to_f64(),
        _ => element,
    };
    elements.iter().map(round).collect()
}

#[track_caller]
fn assert_rounded(actual: &Tensor, exact: &[f64], dtype: DType) {
    assert_eq!(actual.dtype(), dtype);
    assert!(values(actual) == rounded(exact, dtype), "{actual} in {dtype}");
}

fn named(dtype: DType) -> io::Options {
    io::Options::new().dtype(dtype)
}

#[derive(Cell)]
struct Net {
    words: nn::Embedding,
    norm: nn::BatchNorm,
    head: nn::Dense,
    calls: Parameter,
}

impl Net {
    fn new() -> Self {
        set_seed(3);
        let words = nn::Embedding::new(5, 4).weight_init(nn::Init::Normal(1.0));
        let head =
            nn::Dense::from_parameters(words.embedding_table.clone(), Some(Parameter::frozen(Tensor::randn([5]))));
        Self { words, norm: nn::BatchNorm::new(4), head, calls: Parameter::new(Tensor::scalar(257i64)) }
    }
}

impl Construct for Net {
    fn construct(&self, ids: &Tensor) -> Tensor {
        self.head.call(&self.norm.call(&self.words.call(ids)))
    }
}

#[test]
fn a_cast_rounds_every_float_parameter_whether_or_not_it_has_been_computed() -> Result<()> {
    let exact = Net::new().get_parameters();
    for (dtype, is_computed) in [(BF16, false), (BF16, true), (F16, false), (F16, true), (F64, false), (F64, true)] {
        if !supports(dtype) {
            continue;
        }
        let net = Net::new();
        if is_computed {
            net.call(&integers(&[1, 2])).check()?;
        }
        net.cast(dtype)?;
        for (name, exact) in exact.names().iter().zip(&exact) {
            let parameter = net.get_parameters().named(name).unwrap().clone();
            assert_rounded(&parameter.value(), &values(&exact.value()), if name == "calls" { I64 } else { dtype });
            assert_eq!(parameter.requires_grad(), exact.requires_grad());
        }
        assert!(net.head.weight == net.words.embedding_table);
        net.set_train(true);
        assert_eq!(net.call(&integers(&[1, 2])).dtype(), dtype);
    }
    Ok(())
}

#[test]
fn compiled_code_follows_a_cast_and_its_way_back() -> Result<()> {
    #[jit]
    fn recast(net: &nn::Dense, x: &Tensor) -> Tensor {
        net.call(x)
    }
    let net = nn::Dense::from_parameters(Parameter::new(floats(&[1.001]).unsqueeze(0)), None);
    for (dtype, expected) in [(F32, f64::from(1.001f32)), (F16, 1.0 + 1.0 / 1024.0), (BF16, 1.0), (F32, 1.0)] {
        net.cast(dtype)?;
        let x = Tensor::ones([1, 1]).cast(dtype);
        let y = recast(&net, &x);
        assert_eq!((y.dtype(), values(&y)), (dtype, vec![expected]));
    }
    assert_traces("recast", 3);
    Ok(())
}

#[test]
fn an_optimizer_keeps_small_steps_whenever_it_was_made() -> Result<()> {
    for (is_made_first, is_compiled) in [(true, false), (true, true), (false, true)] {
        let w = Parameter::new(Tensor::ones([1]));
        if !is_made_first {
            w.cast(BF16)?;
        }
        let (opt, scaler) = (optim::Accumulate::new(optim::Adam::new(w.clone(), 1e-3), 1), amp::LossScaler::new());
        let step = maybe_compiled(is_compiled, |(): &()| opt.step(&value_and_grad(&w, || w.value().sum_all())?.1));
        step(&());
        (&opt, &scaler).cast(BF16)?;
        // Under a constant gradient each of Adam's steps is the rate, of which one alone would round to nothing.
        (0..100).for_each(|_| step(&()));
        assert_rounded(&w.value(), &[0.9], BF16);
        let state = (&opt, &scaler).get_parameters().filter(|_, state| *state != w);
        assert!(state.iter().all(|state| [F32, I64].contains(&state.value().dtype())), "{state:?}");
        w.cast(F32)?;
        step(&());
        assert_each(&w.value(), &[rounded(&[0.9], BF16)[0] - 1e-3], 1e-5);
    }
    Ok(())
}

#[test]
fn a_cast_that_fails_changes_nothing() {
    let cell = [1.001, -1e9].map(|value| Parameter::new(floats(&[f32::INFINITY, value])));
    let inside_jit = jit::closure(|(): &()| cell.cast(BF16));
    let inside_gradient = value_and_grad(&cell, || cell.cast(BF16).map(|()| Tensor::ones([])));
    let broken = (&cell, nn::Conv2d::new(3, 3, 1).groups(2));
    for (outcome, kind, words) in [
        (cell.cast(I64), ErrorKind::DType, "f16, bf16, f32 or f64, not to i64"),
        (cell.cast(F16), ErrorKind::Value, "`1` has the f32 -1000000000.0, which would become -inf in f16"),
        (inside_jit.call(&()), ErrorKind::Value, "cast it before the call"),
        (inside_gradient.map(drop), ErrorKind::Value, "cast it before the call"),
        (broken.cast(BF16), ErrorKind::Value, "do not divide into 2 groups"),
    ] {
        assert_error(&outcome.unwrap_err(), kind, words);
        assert_eq!(cell[0].value().to_vec::<f32>().unwrap(), [f32::INFINITY, 1.001]);
    }
    let lazy = Parameter::new(nn::initializer(nn::Init::Constant(1e9), [2]));
    lazy.cast(F16).unwrap();
    assert_fails(&lazy.value(), ErrorKind::Value, "would become inf in f16");
}

#[test]
fn parameters_from_one_tensor_are_apart_whoever_else_holds_it() -> Result<()> {
    let start = nn::initializer(nn::Init::Constant(1.0), [2]);
    let pair = [(); 2].map(|()| Parameter::new(start.clone()));
    let opt = optim::SGD::new(pair.clone(), 1.0);
    let loss = || (pair[0].value() * 2 + pair[1].value() * 3 + &start).sum_all();
    maybe_compiled(true, |(): &()| opt.step(&value_and_grad(&pair, loss)?.1))(&());
    assert_values(&ops::concat(&[pair[0].value(), pair[1].value(), start], 0), &[-1.0, -1.0, -2.0, -2.0, 1.0, 1.0]);
    Ok(())
}

#[test]
fn every_format_is_read_and_written_in_the_named_type() -> Result<()> {
    // The matrix is more than one piece, and its last is not full.
    let (folder, matrix) = (tempfile::tempdir().unwrap(), Tensor::randn([3, 100_001]));
    let (exact, others) = (values(&matrix), [("ids", integers(&[257])), ("scalar", Tensor::full([], 0.1))]);
    let tensors = Vec::from_iter(others.into_iter().chain([("matrix", matrix)]));
    let index = folder.path().join("model.safetensors.index.json");
    std::fs::write(&index, r#"{"weight_map": {"matrix": "a.safetensors"}}"#).unwrap();
    let check = |weights: &io::Weights, dtype| {
        assert_rounded(&weights.tensors["matrix"], &exact, dtype);
        assert_rounded(&weights.tensors["scalar"].reshape([1]), &[0.1], dtype);
        assert_rounded(&weights.tensors["ids"], &[257.0], I64);
    };
    for name in ["a.safetensors", "a.sporecast"].into_iter().chain(cfg!(feature = "mindspore").then_some("a.ckpt")) {
        let path = folder.path().join(name);
        io::save_tensors(tensors.clone(), &path)?;
        check(&io::Weights::open_with(&path, &named(BF16))?, BF16);
        let narrow = folder.path().join(format!("narrow_{name}"));
        io::Weights::open(&path)?.save_with(&narrow, &named(F16))?;
        check(&io::Weights::open(&narrow)?, F16);
        assert_rounded(&io::Weights::open_with(&narrow, &named(F32))?.tensors["matrix"], &rounded(&exact, F16), F32);
    }
    check(&io::Weights::open_with(folder.path(), &named(F16))?, F16);
    Ok(())
}

#[test]
fn a_named_type_that_cannot_hold_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, graph) = (folder.path().join("a.safetensors"), folder.path().join("a.sporecast"));
    io::save_tensors([("weight", floats(&[1.0, 1e5]).unsqueeze(0))], &path)?;
    let (net, x) = (nn::Dense::new(2, 1).has_bias(false), Tensor::ones([2, 2]));
    io::export(&net, &x, &graph)?;
    let overflow = "`weight` has the f32 100000.0, which would become inf in f16";
    for (outcome, kind, words) in [
        (io::Weights::open_with(&path, &named(I64)).map(drop), ErrorKind::DType, "not i64"),
        (io::Weights::open_with(&path, &named(F16))?.load_into(&net).map(drop), ErrorKind::Value, overflow),
        (io::Weights::open(&path)?.save_with(&path, &named(F16)), ErrorKind::Value, overflow),
        (io::load_with(&graph, &named(F16)).map(drop), ErrorKind::Value, "only for weights"),
        (io::export_with(&net, &x, &graph, &named(F16)), ErrorKind::Value, "only for weights"),
    ] {
        assert_error(&outcome.unwrap_err(), kind, words);
    }
    assert_values(&io::load_checkpoint(&path)?["weight"], &[1.0, 1e5]);
    Ok(())
}

/// The most memory that `work` takes beyond what the process has, as a share of so many bytes.
#[cfg(target_os = "linux")]
fn peak(case: &str, bytes: usize, work: impl FnOnce() -> Result<()>) -> f64 {
    memory_recycle();
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = memory("VmRSS");
    work().unwrap();
    let share = memory("VmHWM").saturating_sub(before) as f64 / bytes as f64;
    println!("{case}: {share:.2} of {} MiB", bytes >> 20);
    share
}

#[test]
#[cfg(target_os = "linux")]
fn no_way_to_half_precision_holds_a_copy_in_f32() {
    const WIDTH: usize = 512;
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let layers = if stress() { 256 } else { 48 };
        let new =
            || Vec::from_iter((0..layers).map(|_| nn::Dense::new(WIDTH, WIDTH).weight_init(nn::Init::Constant(0.1))));
        let (folder, bytes) = (tempfile::tempdir().unwrap(), 4 * layers * WIDTH * WIDTH);
        let [wide, narrow, table] = ["wide", "narrow", "table"].map(|name| folder.path().join(name));
        let compute = |net: &[nn::Dense]| net.get_parameters().iter().try_for_each(|weight| weight.value().check());
        let used = new();
        compute(&used).unwrap();
        io::save_checkpoint(&used, &wide).unwrap();
        io::save_tensors([("table", Tensor::ones([layers * WIDTH, WIDTH]))], &table).unwrap();
        assert!(peak("saving as bf16", bytes, || io::Weights::of(&used).save_with(&narrow, &named(BF16))) < 0.25);
        assert!(peak("casting a cell in use", bytes, || used.cast(BF16)) < 0.25);

        // The weights in bf16 are a half, and with a copy in `f32` they would be one and a half.
        let [started, from_wide, from_narrow] = [(); 3].map(|()| new());
        let cast = |net: &[nn::Dense]| net.cast(BF16);
        assert!(
            peak("casting new cells", bytes, || cast(&started).and(cast(&from_wide)).and(cast(&from_narrow))) < 0.05
        );
        assert!(peak("starting values", bytes, || compute(&started)) < 0.9);
        assert!(peak("an f32 file", bytes, || io::restore(&from_wide, &wide)) < 0.9);
        assert!(peak("a bf16 file", bytes, || io::restore(&from_narrow, &narrow)) < 0.9);
        for net in [used, started, from_wide, from_narrow] {
            assert_rounded(&net[layers - 1].weight.value().i((0, ..1)), &[0.1], BF16);
        }
        // One tensor is there twice while it moves to its device. Read as `f32`, it would take twice as much.
        let read = || io::Weights::open_with(&table, &named(BF16))?.tensors["table"].check();
        assert!(peak("one f32 tensor named as bf16", bytes, read) < 1.25);
    })
    .inspect(|output| print!("{output}"));
}

#[test]
fn a_loaded_graph_that_is_cast_keeps_narrow_weights_and_its_file_s_types() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), nn::Dense::new(4, 2), Tensor::randn([3, 4]));
    let path = folder.path().join("net.sporecast");
    io::export(&net, &x, &path)?;
    let graph = io::load(&path)?;
    for cell in [&graph as &dyn Cell, &net] {
        cell.cast(DType::BF16)?;
    }
    net.cast(DType::F32)?;
    assert!(graph.get_parameters().iter().all(|parameter| parameter.value().dtype() == DType::BF16));
    assert_close(&graph.call(&x), &net.call(&x), 1e-6, "the output");
    let gradients = value_and_grad(&graph, || graph.call(&x).sum_all())?.1;
    assert_close(gradients.iter().last().unwrap().1, &Tensor::full([2], 3), 0.0, "the bias's gradient");
    Ok(())
}

#[test]
fn attention_keeps_a_parameter_s_small_gradient() {
    let values = Parameter::new(Tensor::ones([1, 1, 256, 8]).cast(DType::F16));
    let gradients = both_ways(&values, |values| {
        let (query, keys) = (Tensor::zeros([1, 1, 1, 8]).cast(DType::F16), values.value().zeros_like());
        let mixed = || ops::attention(&query, &keys, &values.value(), &AttentionOptions::new());
        Ok(value_and_grad(values, || mixed().cast(DType::F32).sum_all() * 2f64.powi(-20))?.1.get(values).cloned())
    });
    gradients.into_iter().for_each(|gradient| assert_values(&gradient.unwrap(), &[2f64.powi(-28); 256 * 8]));
}
