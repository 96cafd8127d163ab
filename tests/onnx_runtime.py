"""Checks the files that the tests leave in SPORECAST_ONNX_DIR with ONNX's checker and ONNX Runtime."""

import pathlib
import sys

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

onnxruntime.set_default_logger_severity(3)
paths = sorted(pathlib.Path(sys.argv[1]).glob("*.onnx"))
assert paths, "there is no file to check"
for path in paths:
    print(path.stem, flush=True)
    onnx.checker.check_model(path, full_check=True)
    session, tensors = onnxruntime.InferenceSession(path), load_file(path.with_suffix(".safetensors"))
    for at in range(len(tensors) // 2):
        (output,), wanted = session.run(None, {"input": tensors[f"input{at}"]}), tensors[f"output{at}"]
        np.testing.assert_allclose(output, wanted, atol=1e-4 * np.abs(wanted).max(initial=1), strict=True)
print(f"ONNX Runtime gives our results for all {len(paths)} files")
