//! Levels of compilation, and the ways to see inside.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::jit::{JitConfig, Level};
use sporecast::prelude::*;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[test]
fn every_level_computes_the_same_and_only_the_first_does_not_fuse() {
    let (net, x) = (nn::Dense::new(4, 3), Tensor::randn([5, 4]));
    let function = |x: &Tensor| (net.call(x).relu() * 2 + 1).tanh();
    for (level, kernels) in [(Level::O0, 6), (Level::O1, 2), (Level::O2, 2)] {
        let compiled = jit::closure(function).hash_args(&net).config(JitConfig::new().level(level));
        (0..3).for_each(|_| assert_close(&compiled.call(&x), &function(&x), 1e-6, &format!("{level:?}")));
        assert_eq!(jit::inspect(|| compiled.call(&x)).unwrap().kernels, kernels);
    }
}

#[test]
fn a_graph_reads_with_its_lines_and_counts_its_work() {
    #[jit]
    fn powers(x: &Tensor, w: &Tensor) -> Tensor {
        scan(w.clone(), x, |h, _| (h.matmul(w), ())).0
    }
    let line = format!("{}:{}", file!(), line!() - 2);
    let inspection = jit::inspect(|| powers(&Tensor::ones([5]), &Tensor::ones([3, 3]))).unwrap();
    let text = inspection.traced.text();
    assert!(
        text.contains("x.dim(0) steps") && text.lines().any(|row| row.contains("= matmul(") && row.contains(&line)),
        "{text}"
    );
    assert_eq!((inspection.kernels, inspection.flops), (1, 5 * 2 * 27));
    assert!(inspection.to_string().contains("fusion"));

    let folder = tempfile::tempdir().unwrap();
    inspection.save(folder.path().join("graphs")).unwrap();
    assert_eq!(folder.path().join("graphs").read_dir().unwrap().count(), 2 * (1 + inspection.passes.len()));
    let dot = std::fs::read_to_string(folder.path().join("graphs/11_fusion.dot")).unwrap();
    assert!(dot.starts_with("digraph") && dot.contains("subgraph cluster") && dot.contains(&line), "{dot}");
    assert_eq!(dot.matches('{').count(), dot.matches('}').count());
}

#[test]
fn fullgraph_makes_a_read_an_error_with_its_line() {
    #[jit(fullgraph)]
    fn peeking(total: &Parameter, x: &Tensor) -> Result<Tensor> {
        total.assign(&x.sum_all())?;
        Ok(x * x.sum_all().item::<f32>()?)
    }
    let line = format!("{}:{}", file!(), line!() - 2);
    #[jit]
    fn around_peeking(total: &Parameter, x: &Tensor) -> Result<Tensor> {
        peeking(total, x)
    }
    let total = Parameter::frozen(Tensor::zeros([]));
    for function in [peeking, peeking, around_peeking] {
        assert_error(&function(&total, &Tensor::ones([2])).unwrap_err(), ErrorKind::Compile, &line);
    }
    assert_values(&total.value(), &[0.0]);
}

#[jit]
struct Pair {
    first: nn::Dense,
    second: nn::Dense,
}

impl Construct for Pair {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.second.call(&self.first.call(x).relu().sqrt())
    }
}

#[test]
fn a_dump_holds_one_cells_forward_and_backward_tensors() {
    let (net, x) = (Pair { first: nn::Dense::new(2, 3), second: nn::Dense::new(3, 1) }, Tensor::ones([4, 2]));
    let folder = tempfile::tempdir().unwrap();
    let step = || value_and_grad(&net, || net.call(&x).sum_all()).unwrap().1;
    step();
    let dump = io::set_dump(&net.second, folder.path()).unwrap();
    let grads = step();
    drop(dump);
    step();
    let index = std::fs::read_to_string(folder.path().join("index.tsv")).unwrap();
    let files = Vec::from_iter(index.lines().skip(1).map(|line| line.split('\t').next().unwrap()));
    let load = |file: &str| io::load_checkpoint(folder.path().join(file)).unwrap();
    assert_eq!(
        (files[0], files.len() + 1),
        ("000000_forward_matmul.safetensors", folder.path().read_dir().unwrap().count())
    );
    assert_eq!(index.matches("forward_matmul").count(), 1, "{index}");
    assert_close(&load(files[0])["input0"], &net.first.call(&x).relu().sqrt(), 1e-6, "the input");
    let gradient = values(grads.get(&net.second.weight).unwrap());
    assert!(
        files.iter().any(|file| file.contains("backward") && values(&load(file)["output0"]) == gradient),
        "{index}"
    );
    assert_error(&io::set_dump(&net, folder.path()).unwrap_err(), ErrorKind::Io, "index.tsv");
}

#[test]
fn the_first_nan_is_named_forward_and_backward() {
    #[jit]
    fn shaky(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| (x - x.stop_gradient()).abs().sqrt().sum_all() + (x + 1).log().sum_all())
    }
    #[jit]
    fn cancelling(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| (x * 1e30 - x * 1e30).sum_all() * 1e30)
    }
    shaky(&floats(&[-2.0])).unwrap();
    let error = jit::find_nan(|| shaky(&floats(&[-2.0]))).unwrap_err();
    assert_error(&error, ErrorKind::Value, "log: it is the first to produce NaN");
    assert_error(
        &jit::find_nan(|| cancelling(&floats(&[1.0]))).unwrap_err(),
        ErrorKind::Value,
        "its gradient is the first",
    );
    let poisoned = floats(&[f32::NAN]);
    assert_fails(&jit::find_nan(|| poisoned.exp()), ErrorKind::Value, "first to be given NaN");
    poisoned.exp().check().unwrap();
}

#[test]
fn comparing_with_eager_code_passes_sound_calls_and_names_a_frozen_value() {
    static SCALE: AtomicU32 = AtomicU32::new(2);
    #[jit(compile_once)]
    fn drifting(total: &Parameter, x: &Tensor) -> Result<Tensor> {
        let y = x.exp() * SCALE.load(Relaxed);
        total.assign(&(total.value() + 1))?;
        Ok(cond(&y.sum_all().gt(0), || y.masked_select(&x.rand_like().lt(2)).sum_all(), || y.sum_all()))
    }
    let line = format!("{}:{}", file!(), line!() - 4);
    let total = Parameter::frozen(Tensor::zeros([]));
    let call = |len: usize| jit::compare_with_eager(1e-5, || drifting(&total, &Tensor::zeros([len])));
    [2, 3, 2].into_iter().for_each(|len| assert_values(&call(len).unwrap(), &[2.0 * len as f64]));
    SCALE.store(3, Relaxed);
    let error = call(2).unwrap_err();
    assert_error(&error, ErrorKind::Compile, "frozen a value of the host's");
    assert_error(&error, ErrorKind::Compile, &line);
    assert_values(&total.value(), &[3.0]);
    assert_traces("drifting", 1);
}
