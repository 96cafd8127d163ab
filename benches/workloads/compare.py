#!/usr/bin/env python3
"""Times `mobilenet_infer` and `lstm_train` beside PyTorch and ONNX Runtime, and prints the round with the middle speed-up.

It needs torch, onnx, onnxscript and onnxruntime.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

PEERS = {"mobilenet_infer": ["torch", "onnxruntime"], "lstm_train": ["torch"]}
# As in mobilenet.rs.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
THREADS = len(os.sched_getaffinity(0))


def mobilenet_infer(peer: str) -> Callable[[], object]:
    import torch
    from torch import nn

    def normalised(inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]

    class Residual(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x) + x

    layers, inputs = [*normalised(3, 32, 3, 2), nn.ReLU6()], 32
    for factor, outputs, blocks, first_stride in STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * factor
            block = [*normalised(inputs, wide, 1), nn.ReLU6()] if factor > 1 else []
            block += [*normalised(wide, wide, 3, stride, wide), nn.ReLU6(), *normalised(wide, outputs, 1)]
            layers.append((Residual if stride == 1 and inputs == outputs else nn.Sequential)(*block))
            inputs = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    net, x = nn.Sequential(*layers, *normalised(inputs, 1280, 1), nn.ReLU6(), *head).eval(), torch.randn(1, 3, 224, 224)
    torch.set_grad_enabled(False)
    if peer == "torch":
        return lambda: net(x)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "net.onnx")
        torch.onnx.export(net, (x,), path, input_names=["x"], external_data=False, verbose=False)
        session, feed = onnxruntime.InferenceSession(path, options), {"x": x.numpy()}
    return lambda: session.run(None, feed)


def lstm_train(_peer: str) -> Callable[[], object]:
    import torch
    from torch import nn

    lstm, head = nn.LSTM(64, 256, 2, batch_first=True), nn.Linear(256, 10)
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 1e-3, fused=True)
    x, labels = torch.randn(32, 64, 64), torch.randint(10, (32 * 64,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(lstm(x)[0]).flatten(0, 1), labels).backward()
        optimizer.step()

    return step


def measure(workload: str, peer: str) -> None:
    """Prints what timing.rs does."""
    import torch

    torch.set_num_threads(THREADS)
    unit = {"mobilenet_infer": mobilenet_infer, "lstm_train": lstm_train}[workload](peer)
    unit()
    unit()
    ends = [time.perf_counter()]
    while ends[-1] < ends[0] + 2:
        unit()
        ends.append(time.perf_counter())
    print(json.dumps({"median_us": 1e6 * statistics.median(end - start for start, end in zip(ends, ends[1:]))}))


def median_us(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])["median_us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(PEERS))
    parser.add_argument("--ours", default="cargo bench -q --bench workloads --", help="the command for our side")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", help="time only this peer, in this process")
    args = parser.parse_args()
    for workload in args.workloads:
        if args.peer:
            measure(workload, args.peer)
            continue
        rounds = []
        for _ in range(args.rounds):
            ours = median_us([*shlex.split(args.ours), workload])
            theirs = {peer: median_us([sys.executable, __file__, workload, "--peer", peer]) for peer in PEERS[workload]}
            rounds.append((min(theirs.values()) / ours, ours, list(theirs.items())))
        speed_up, ours, theirs = statistics.median_low(rounds)
        peers = "  ".join(f"{peer} {us:.0f} us" for peer, us in theirs)
        print(f"{workload:16} sporecast {ours:.0f} us  {peers}  {speed_up:.2f}x", flush=True)


if __name__ == "__main__":
    main()
