//! What every export must do.

use crate::support::assert_close;
use sporecast::prelude::*;
use std::path::PathBuf;

/// Exports the cell with the first input, and checks the files on all. With `SPORECAST_ONNX_DIR`, the ONNX files and their results
/// stay there for `tests/onnx_runtime.py`.
#[track_caller]
pub fn assert_exports(name: &str, cell: &dyn Construct, inputs: &[Tensor], imports: bool) {
    let scratch = tempfile::tempdir().unwrap();
    let kept = std::env::var_os("SPORECAST_ONNX_DIR").map_or(scratch.path().into(), PathBuf::from);
    let (native, onnx) = (scratch.path().join("net.sporecast"), kept.join(format!("{name}.onnx")));
    let wanted = Vec::from_iter(inputs.iter().map(|x| cell.construct(x)));
    for path in [native.clone()].into_iter().chain(cfg!(feature = "onnx").then_some(onnx)) {
        io::export(cell, &inputs[0], &path).unwrap_or_else(|error| panic!("{name}: {error}"));
        if path == native || imports {
            let graph = io::load(&path).unwrap();
            for (x, wanted) in inputs.iter().zip(&wanted) {
                let output =
                    graph.run(&[x]).unwrap_or_else(|error| panic!("{name}, {}: {error}", path.display())).remove(0);
                assert_close(&output, wanted, 1e-4, &format!("{name}, {}", path.display()));
                assert_eq!(output.dtype(), wanted.dtype(), "{name}");
            }
        }
    }
    let named = |name: &'static str, tensors: &[Tensor]| {
        Vec::from_iter(tensors.iter().enumerate().map(|(at, tensor)| (format!("{name}{at}"), tensor.clone())))
    };
    io::save_tensors(
        [named("input", inputs), named("output", &wanted)].concat(),
        kept.join(format!("{name}.safetensors")),
    )
    .unwrap();
}
