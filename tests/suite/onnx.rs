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
            assert_close(&output, wanted, 1e-5, name);
            assert_eq!(output.dtype(), wanted.dtype(), "{name}");
        }
    }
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
