"""Checks the files that the tests leave in SPORECAST_ONNX_DIR with ONNX's checker and ONNX Runtime."""

import pathlib
import sys
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from safetensors.numpy import load_file

Tensors = dict[str, np.ndarray]

# ONNX defines their operators for f64, but ONNX Runtime has no kernels for that.
NO_F64_KERNEL = {"tan", "asin", "acos", "atan", "sinh", "asinh", "cosh", "erf", "gelu_erf"}


def check_model(path: pathlib.Path, tensors: Tensors) -> None:
    session = onnxruntime.InferenceSession(path)
    for at in range(len(tensors) // 2):
        (output,), wanted = session.run(None, {"input": tensors[f"input{at}"]}), tensors[f"output{at}"]
        np.testing.assert_allclose(output, wanted, atol=1e-4 * np.abs(wanted).max(initial=1), strict=True)


def check_primitive(path: pathlib.Path, tensors: Tensors) -> None:
    """Integers must be exact, and each float near its own value."""
    name, dtype = path.stem.split("-")
    lacks_kernel = dtype == "f64" and name in NO_F64_KERNEL
    session = ReferenceEvaluator(str(path)) if lacks_kernel else onnxruntime.InferenceSession(path)
    (output,), wanted = session.run(None, {"input": tensors["input0"]}), tensors["output0"]
    if wanted.dtype.kind == "f":
        rtol = {"f16": 2e-3, "bf16": 1e-2}.get(dtype, 1e-5)
        np.testing.assert_allclose(output, wanted, rtol=rtol, atol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(output, wanted, strict=True)


def check_failure(path: pathlib.Path, tensors: Tensors) -> None:
    session = onnxruntime.InferenceSession(path)
    session.run(None, {"input": tensors["good"]})
    np.testing.assert_raises((errors.Fail, errors.InvalidArgument), session.run, None, {"input": tensors["bad"]})


def count_faults(folder: pathlib.Path, check: Callable[[pathlib.Path, Tensors], None]) -> int:
    paths, faults = sorted(folder.glob("*.onnx")), 0
    assert paths, f"there is no file to check in {folder}"
    for path in paths:
        try:
            onnx.checker.check_model(path, full_check=True)
            check(path, load_file(path.with_suffix(".safetensors")))
        except Exception as error:
            print(f"{path}: {error}", flush=True)
            faults += 1
    print(f"{len(paths) - faults} of the {len(paths)} files in {folder} give our results")
    return faults


onnxruntime.set_default_logger_severity(4)
np.seterr(all="ignore")
root = pathlib.Path(sys.argv[1])
checks = [(root, check_model), (root / "types", check_primitive), (root / "failures", check_failure)]
sys.exit(sum(count_faults(folder, check) for folder, check in checks) > 0)
