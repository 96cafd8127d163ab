"""Times MiniLM from an fp16 ONNX file in sporecast and in ONNX Runtime, in turns, and prints the ratio.

usage: python benches/onnx/compare.py [--f32]     It needs `pip install onnx onnxruntime sympy huggingface_hub`.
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

LENGTHS = [8, 13, 21, 34, 55, 89, 128]
ROUNDS = 5


def theirs(path: Path) -> float:
    """The median microseconds of one pass over the lengths."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = []
    for length in LENGTHS:
        tokens = np.random.randint(1000, 20000, (1, length), dtype=np.int64)
        feeds.append({"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)})
    times: list[float] = []
    while sum(times[2:]) < 2e6:
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[2:])


def ours(path: Path) -> float:
    command = ["cargo", "bench", "-q", "-p", "sporecast", "--bench", "onnx", "--features", "onnx", "--", str(path)]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["median_us"])


def main() -> None:
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "minilm.onnx"
        onnx.save(model if "--f32" in sys.argv else convert_float_to_float16(model, keep_io_types=True), path)
        rounds = [(ours(path), theirs(path)) for _ in range(ROUNDS)]
    own, other = (statistics.median(side) / 1e3 for side in zip(*rounds))
    print(f"sporecast {own:.1f} ms, ONNX Runtime {onnxruntime.__version__} {other:.1f} ms: {other / own:.2f} times as fast")


if __name__ == "__main__":
    main()
