"""Runs the MindIR files that the tests leave in SPORECAST_MINDIR_DIR in MindSpore."""

import pathlib
import sys

import mindspore as ms
import numpy as np
from safetensors.numpy import load_file


def check(path: pathlib.Path) -> None:
    graph, tensors = ms.nn.GraphCell(ms.load(str(path))), load_file(path.with_suffix(".safetensors"))
    for at in range(len(tensors) // 2):
        output, wanted = graph(ms.Tensor(tensors[f"input{at}"])).asnumpy(), tensors[f"output{at}"]
        np.testing.assert_allclose(output, wanted, atol=1e-4 * np.abs(wanted).max(initial=1), strict=True)


ms.set_context(mode=ms.GRAPH_MODE)
paths, faults = sorted(pathlib.Path(sys.argv[1]).glob("*.mindir")), 0
for path in paths:
    try:
        check(path)
    except Exception as error:
        print(f"{path}: {error}", flush=True)
        faults += 1
print(f"{len(paths) - faults} of the {len(paths)} files give our results")
sys.exit(faults > 0 or not paths)
