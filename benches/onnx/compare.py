"""Times ONNX files in sporecast and in ONNX Runtime, in turns, and prints the ratios.

usage: python benches/onnx/compare.py [--f32 | FOLDER...]
Each folder has a `model.onnx` and its `inputs.safetensors`. Without any, it times MiniLM from an fp16 file.
It needs `pip install onnx onnxruntime safetensors sympy huggingface_hub`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.numpy import load_file

LENGTHS = [8, 13, 21, 34, 55, 89, 128]
ROUNDS = 3


def calls(path: Path) -> list[dict[str, np.ndarray]]:
    """The inputs of each call of one unit."""
    if (saved := path.with_name("inputs.safetensors")).exists():
        return [load_file(saved)]
    tokens = [np.random.randint(1000, 20000, (1, length), dtype=np.int64) for length in LENGTHS]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} for ids in tokens]


def theirs(path: Path) -> float:
    """The median microseconds of one unit."""
    session, feeds = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), calls(path)
    times: list[float] = []
    end = time.perf_counter() + 2
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[2:])


def ours(path: Path) -> float:
    command = ["cargo", "bench", "-q", "-p", "sporecast", "--bench", "onnx", "--features", "onnx", "--", str(path)]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["median_us"])


def compare(name: str, path: Path) -> float:
    """Prints the round with the middle ratio, and gives that."""
    rounds = sorted(((ours(path), theirs(path)) for _ in range(ROUNDS)), key=lambda times: times[1] / times[0])
    own, other = (microseconds / 1e3 for microseconds in rounds[ROUNDS // 2])
    print(f"{name:16} sporecast {own:7.2f} ms, ONNX Runtime {onnxruntime.__version__} {other:7.2f} ms: {other / own:.2f} times as fast")
    return other / own


def main() -> None:
    if folders := [Path(name).absolute() for name in sys.argv[1:] if not name.startswith("--")]:
        ratios = [compare(folder.name, folder / "model.onnx") for folder in folders]
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")
        return
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "minilm.onnx"
        onnx.save(model if "--f32" in sys.argv else convert_float_to_float16(model, keep_io_types=True), path)
        compare("minilm", path)


if __name__ == "__main__":
    main()
