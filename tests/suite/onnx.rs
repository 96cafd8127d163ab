//! Importing ONNX, against ONNX Runtime and ONNX's reference evaluator.

mod export_types;
mod operators;

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn unusual_settings_give_onnx_runtimes_results_from_external_data_and_nodes_out_of_order() {
    // All graphs of a process share one report.
    in_own_process(&[], || check_unusual_settings().unwrap());
}

fn check_unusual_settings() -> Result<()> {
    let (graph, wanted) =
        (io::load("tests/data/onnx/settings.onnx")?, io::load_checkpoint("tests/data/onnx/settings.safetensors")?);
    assert_eq!(graph.inputs()[0].shape, Some(vec![None, Some(2), None, None, None]));
    for case in [0, 1, 0] {
        for (name, output) in graph.outputs().iter().zip(graph.run(&[&wanted[&format!("{case} x")]])?) {
            let wanted = &wanted[&format!("{case} {name}")];
            assert_close(&output, wanted, if wanted.dtype() == DType::F16 { 2e-3 } else { 1e-5 }, name);
            assert_eq!(output.dtype(), wanted.dtype(), "{name}");
        }
    }
    assert_eq!(report("GraphCell").eager_calls, 0, "every shape stays symbolic: {}", report("GraphCell"));
    let frozen = graph.get_parameters().iter().filter(|parameter| !parameter.requires_grad()).count();
    assert_eq!(frozen, 2, "the statistics of the batch norm");
    Ok(())
}

/// The file imports the default domain three times, and only the highest version gives these results.
#[test]
fn corner_cases_follow_the_specification_eager_and_compiled() {
    let check = || {
        let graph = io::load("tests/data/onnx/corners.onnx").unwrap();
        let expected = io::load_checkpoint("tests/data/onnx/corners.safetensors").unwrap();
        for (name, actual) in graph.outputs().iter().zip(graph.run(&[] as &[Tensor]).unwrap()) {
            let expected = &expected[name];
            assert_eq!(
                (actual.dtype(), actual.shape().to_vec()),
                (expected.dtype(), expected.shape().to_vec()),
                "{name}"
            );
            assert!(actual.dtype().is_float() || actual.eq(expected).all_all().item().unwrap(), "{name}: {actual}");
            for (a, e) in values(&actual).into_iter().zip(values(expected)) {
                let is_near = a == e || (a - e).abs() <= 1e-6 * e.abs();
                assert!(is_near && a.is_sign_negative() == e.is_sign_negative(), "{name} has {a} for {e}");
            }
        }
    };
    for jit in ["0", "1"] {
        // Only the CPU has every type.
        in_own_process(&[("SPORECAST_DEVICE", "cpu"), ("SPORECAST_JIT", jit)], check);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_eager_graph_lets_go_of_each_value_after_its_last_use() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu"), ("SPORECAST_JIT", "0")], || {
        let (folder, x) = (tempfile::tempdir().unwrap(), counting([1 << 18]));
        let chain = crate::graphs::Function(|x| (0..200).fold(x.clone(), |x, _| x + 1));
        io::export(&chain, &x, folder.path().join("chain.onnx")).unwrap();
        let (graph, before) = (io::load(folder.path().join("chain.onnx")).unwrap(), memory("VmHWM"));
        assert_eq!(values(&graph.call(&x).narrow(0, 0, 2)), [200.0, 201.0]);
        let growth = memory("VmHWM") - before;
        assert!(growth < 40 << 20, "200 steps on 1 MiB took {growth} bytes");
    });
}

#[test]
fn a_file_that_cannot_run_says_why() {
    let rows = [
        ("cycle", "it has a cycle"),
        ("missing", "not supported: 8-bit floats, StringSplit, com.microsoft.Attention with `do_rotary`, own.Relu"),
        ("endless", "nest more than 32 deep"),
        ("old", "opset 5"),
        ("new", "opset 30, in which Abs, Relu may have changed"),
        ("huge", "but the file has 4"),
        ("outside", "outside its folder"),
        ("beyond", "99999..100015"),
    ];
    for (name, words) in rows {
        assert_error(&io::load(format!("tests/data/onnx/{name}.onnx")).unwrap_err(), ErrorKind::Format, words);
    }
}

#[test]
fn a_list_beyond_the_limit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    // Empty entries of the field 8, which is the list of opsets.
    std::fs::write(folder.path().join("long.onnx"), [8 << 3 | 2, 0].repeat((1 << 20) + 1)).unwrap();
    assert_error(&io::load(folder.path().join("long.onnx")).unwrap_err(), ErrorKind::Format, "limit of 2^20");
}
