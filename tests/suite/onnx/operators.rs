//! Each family of operators against ONNX Runtime, or ONNX's reference evaluator for the newest.

use crate::support::*;
use sporecast::prelude::*;

fn check(family: &str, tolerance: f64) -> Result<io::GraphCell> {
    let graph = io::load(format!("tests/data/onnx/{family}.onnx"))?;
    let saved = io::load_checkpoint(format!("tests/data/onnx/{family}.safetensors"))?;
    for case in [0, 1, 0] {
        for (name, output) in graph.outputs().iter().zip(graph.run(&[&saved[&format!("{case} x")]])?) {
            let (expected, case) = (&saved[&format!("{case} {name}")], format!("{name} at the sizes {case}"));
            assert_eq!(output.dtype(), expected.dtype(), "{case}");
            assert_close(&output, expected, if expected.dtype().is_float() { tolerance } else { 0.0 }, &case);
        }
    }
    Ok(graph)
}

/// All graphs of a process share one report.
fn check_both_ways(family: &str) {
    let body = || {
        check(family, 2e-5).unwrap();
        let is_compiled = std::env::var("SPORECAST_JIT").as_deref() == Ok("1");
        assert!(!is_compiled || report("GraphCell").eager_calls == 0, "{}", report("GraphCell"));
    };
    in_own_process(&[("SPORECAST_JIT", "1")], body);
    if !is_own_process() && Device::default_device().unwrap() == Device::CPU {
        in_own_process(&[("SPORECAST_JIT", "0")], body);
    }
}

macro_rules! families {
    ($($name:ident $family:literal;)*) => {$(
        #[test]
        fn $name() {
            check_both_ways($family);
        }
    )*};
}

families! {
    branches_loops_functions_and_sequences "control";
    recurrent_layers "recurrent";
    resizing_and_sampling "sampling";
    indices_and_sizes_that_depend_on_data "indexing";
    the_oldest_opset "opset7";
    the_newest_opset "newest";
    quantized_operators "quantized";
    what_onnx_runtimes_optimizer_writes "fused";
}

#[test]
fn loops_that_grow_go_step_by_step() {
    check("stepwise", 2e-5).unwrap();
}

#[test]
fn packed_weights_become_blocks_where_the_file_allows_it() {
    let parameters = check("rounded", 2e-2).unwrap().get_parameters();
    let blocks = parameters.iter().map(|parameter| parameter.value().dtype()).filter(|dtype| dtype.is_quantized());
    assert_eq!(Vec::from_iter(blocks), [DType::Q4_0, DType::Q5_0, DType::Q8_0]);
}

#[test]
fn imported_control_flow_and_layers_train() {
    for family in ["control", "recurrent"] {
        let graph = io::load(format!("tests/data/onnx/{family}.onnx")).unwrap();
        let x = io::load_checkpoint(format!("tests/data/onnx/{family}.safetensors")).unwrap().remove("0 x").unwrap();
        let loss = |x: &Tensor| {
            ops::stack(&Vec::from_iter(graph.run(&[x]).unwrap()[..5].iter().map(Tensor::mean_all)), 0).sum_all()
        };
        let (direction, gradient) = (counting(x.shape()).cos(), grad(&x, |x| Ok(loss(x))).unwrap());
        let expected = finite_differences(&Tensor::zeros([]), |step| loss(&(&x + step * &direction)));
        assert_within(&values(&(gradient * direction).sum_all()), &expected, 2e-3, family);
    }
}

#[test]
fn exported_control_flow_is_imported_again() {
    let function = crate::graphs::Function(|x| {
        let sums = scan(x.i(0).zeros_like(), x, |sum, row| (&sum + &row, sum * row)).1;
        let shrunk = while_loop(sums, |y| y.abs().max_all().gt(1), |y| y / 2);
        cond(
            &x.sum_all().gt(0),
            || shrunk.masked_select(&shrunk.gt(-9)).sum_all() + &shrunk,
            || shrunk.cumprod(1).rfft(0).sum_all() - &shrunk,
        )
    });
    let folder = tempfile::tempdir().unwrap();
    io::export(&function, &counting([3, 2]), folder.path().join("loops.onnx")).unwrap();
    let graph = io::load(folder.path().join("loops.onnx")).unwrap();
    for x in [counting([3, 2]), -counting([5, 4])] {
        assert_close(&graph.call(&x), &function.call(&x), 1e-5, "the file");
    }
}

/// It writes 2 GiB.
#[test]
#[ignore = "slow"]
fn two_gibibytes_of_weights_go_into_a_second_file() {
    let (folder, rows) = (tempfile::tempdir().unwrap(), (1 << 19) + 3);
    let net = nn::Embedding::new(rows, 1024).weight_init(nn::Init::Constant(0.0));
    net.embedding_table.assign(&(Tensor::arange(rows).unsqueeze(1) + Tensor::zeros([1024]))).unwrap();
    let (ids, path) = (Tensor::from([1, rows - 1]), folder.path().join("large.onnx"));
    io::export(&net, &ids, &path).unwrap();
    drop(net);
    assert!(path.metadata().unwrap().len() < 1 << 20 && path.with_extension("onnx.data").exists());
    assert_values(&io::load(&path).unwrap().call(&ids).i((.., 1023)), &[1.0, (rows - 1) as f64]);
}
