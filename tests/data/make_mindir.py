"""Writes the folder `mindir` with MindSpore 2.10 and NumPy 1: graphs with branches, external weights and many
operators, encrypted ones, and checkpoints in slices and of `qint4x2`."""

import os
import pathlib

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops
from safetensors.numpy import save_file

KEY = b"0123456789abcdef"


class Branches(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b = nn.Dense(6, 3), nn.Dense(6, 3)

    def construct(self, x: Tensor) -> Tensor:
        if x.sum() > 0:
            y = self.a(x)
        elif x.max() > 0:
            y = ops.tanh(self.b(x))
        else:
            y = -self.b(x)
        return y * 2


class Operators(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.pool = nn.Conv2d(1, 2, 2, dilation=2, has_bias=True), nn.AvgPool2d(2, 2)

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        images = self.pool(self.conv(x.reshape(1, 1, 4, 6)))
        joined = ops.concat([x[1:, ::2], ops.sigmoid(x[:3, 3:])], 1)
        return images, ops.log_softmax(joined - 1, -1) / 3, ops.exp(x).mean(0), x.astype(ms.int32), ops.sqrt(x * x).T


class Slices(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.first_row = ops.StridedSlice(begin_mask=1, shrink_axis_mask=1)
        self.first_column = ops.StridedSlice(begin_mask=2, shrink_axis_mask=2)
        self.last_axis = ops.StridedSlice(begin_mask=2, ellipsis_mask=1, shrink_axis_mask=2)
        self.open_end = ops.StridedSlice(end_mask=1, shrink_axis_mask=1)
        self.backwards = ops.StridedSlice(begin_mask=1, end_mask=2)

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        return (
            self.first_row(x, (2, 1), (3, 5), (1, 1)),
            self.first_row(x, (-1, 0), (0, 6), (2, 2)),
            self.first_column(x, (1, 3), (4, 4), (1, 1)),
            self.last_axis(x, (0, 3), (4, 4), (1, 1)),
            self.open_end(x, (2, 0), (3, 6), (1, 1)),
            self.backwards(x, (1, 5), (0, 0), (-1, -2)),
        )


class Types(nn.Cell):
    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        return mint.sum(x * 3, 1, dtype=ms.int32), ops.Cast()(x * 3, ms.int32), (x * 3).to(ms.int8)


folder = pathlib.Path(__file__).with_name("mindir")
folder.mkdir(exist_ok=True)
os.chdir(folder)
ms.set_seed(0)
x = np.random.default_rng(0).random((4, 6), np.float32)
results: dict[str, np.ndarray] = {}
nets = {"branches": Branches(), "operators": Operators(), "types": Types(), "external_graph": nn.Dense(6, 20)}
for name, net in nets.items():
    if name == "external_graph":
        # Above this many kilobytes, the weights go to a file of their own.
        ms.train.serialization.TOTAL_SAVE = 0
    ms.export(net, Tensor(x), file_name=name.removesuffix("_graph"), file_format="MINDIR")
    for case, inputs in enumerate([x * 3, x - 0.8, -x]):
        outputs = net(Tensor(inputs))
        results[f"input {case}"] = inputs
        for at, output in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
            results[f"{name} {case} {at}"] = np.ascontiguousarray(output.asnumpy())
save_file(results, "results.safetensors")

for mode in ["gcm", "cbc"]:
    ms.export(net, Tensor(x), file_name=mode, file_format="MINDIR", enc_key=KEY, enc_mode=f"AES-{mode.upper()}")
ms.export(Slices(), Tensor(x), file_name="sm4", file_format="MINDIR", enc_key=KEY, enc_mode="SM4-CBC")
ms.export(Slices(), Tensor(x), file_name="slices", file_format="MINDIR")
slices = {str(at): np.ascontiguousarray(output.asnumpy()) for at, output in enumerate(Slices()(Tensor(x)))}
save_file({"input": x, **slices}, "slices.safetensors")

# Above this many kilobytes, a tensor of a checkpoint is cut into slices.
ms.train.serialization.SLICE_SIZE = 1
ms.save_checkpoint([{"name": "counting", "data": Tensor(np.arange(700, dtype=np.float32).reshape(20, 35))}], "sliced.ckpt")

# Two integers share each byte of `qint4x2`.
integers = np.array([[-8, 7, 1, -1], [2, 3, -4, 0]], dtype=np.int8)
packed = ms.Parameter(Tensor(integers[:, ::2] & 15 | integers[:, 1::2] << 4, dtype=ms.qint4x2), name="w")
for kind in ["ckpt", "safetensors"]:
    ms.save_checkpoint([{"name": "w", "data": packed}], f"int4.{kind}", format=kind)
