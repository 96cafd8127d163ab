"""Runs the example `run_model` as a user would: PROGRAM, and a folder to write to."""

import pathlib
import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file, save_file

program, folder, data = sys.argv[1], pathlib.Path(sys.argv[2]), pathlib.Path(__file__).with_name("data")
wanted, inputs, outputs = load_file(data / "mlp.io.safetensors"), folder / "in.safetensors", folder / "out.safetensors"
save_file({"x": wanted["input"]}, inputs)
subprocess.run([program, data / "mlp.mindir", inputs, outputs], check=True)
(output,) = load_file(outputs).values()
np.testing.assert_allclose(output, wanted["output"], atol=1e-5, strict=True)

refusal = subprocess.run([program, data / "onnx/cycle.onnx", inputs, outputs], capture_output=True, text=True)
assert refusal.returncode == 1 and "cycle" in refusal.stderr, refusal
print("run_model gives MindSpore's result, and refuses a bad file")
