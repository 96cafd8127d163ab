//! Importing ONNX, against ONNX Runtime.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn unusual_settings_give_onnx_runtimes_results_from_external_data_and_nodes_out_of_order() -> Result<()> {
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
    assert_eq!(report("GraphCell").eager_calls, 0, "every shape stays symbolic");
    let frozen = graph.get_parameters().iter().filter(|own| !own.requires_grad()).count();
    assert_eq!(frozen, 2, "the statistics of the batch norm");
    Ok(())
}

#[test]
fn a_file_that_cannot_run_says_why() {
    let rows = [
        ("cycle", "it has a cycle"),
        ("missing", "not supported: Det, If, own.Relu"),
        ("old", "opset 9"),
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
