"""Writes the folder `mindir/layers` with MindSpore 2.10 and NumPy 1: its usual layers, and loops."""

import os
import pathlib

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.train.mind_ir_pb2 import ModelProto
from safetensors.numpy import save_file

Tensors = tuple[Tensor, ...]
random = np.random.default_rng(0)


def normal(*shape: int) -> Tensor:
    return Tensor(random.standard_normal(shape).astype(np.float32))


class Each(nn.Cell):
    def __init__(self, *layers: nn.Cell) -> None:
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x: Tensor) -> Tensors:
        outputs = ()
        for layer in self.layers:
            outputs += (layer(x),)
        return outputs


class Recurrent(nn.Cell):
    def __init__(self, layer: nn.Cell) -> None:
        super().__init__()
        self.layer = layer

    def construct(self, x: Tensor) -> Tensors:
        outputs, state = self.layer(x)
        return outputs, state[-1]


class Attention(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 6, 0.0, activation="gelu")
        self.decoder = nn.TransformerDecoderLayer(4, 2, 6, 0.0)

    def construct(self, x: Tensor) -> Tensors:
        return (self.decoder(x, self.encoder(x)),)


class While(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.dense = nn.Dense(4, 4)

    def construct(self, x: Tensor) -> Tensors:
        steps = Tensor(0, ms.int32)
        while x.abs().sum() < 100:
            x, steps = x * 1.5 + self.dense(x) * 0.01, steps + 1
        return x, steps


class Nested(nn.Cell):
    def construct(self, x: Tensor) -> Tensors:
        step = Tensor(0, ms.int32)
        while step < 50:
            while x.max() > 0.5:
                x = x * 0.9
            x = x - 0.3 if x.sum() > 0 else x + 0.2
            step = step + 1
            if step > 40:
                break
        return x * 2, step


class Functions(nn.Cell):
    def construct(self, x: Tensor) -> Tensors:
        largest = ops.argmax(x, 1)
        return (
            ops.stack(ops.split(x, 2, 1)), ops.unstack(x)[1], x[None].squeeze(), x.flip((1,)), ops.tril(x), ops.triu(x, 1),
            largest, ops.one_hot(largest, 4), ops.topk(x, 2)[0], ops.topk(x, 2)[1], ops.CumSum(True, True)(x, 1),
            ops.prod(x, 1), ops.norm(x, 2, 1), x.std(), ops.clamp(x, -0.5, 0.5), ops.masked_fill(x, x > 0, 1.0),
            ops.floor(x), ops.round(x), ops.sign(x), x % 2, x // 2, ops.log1p(x.abs()), ops.reciprocal(x), ops.softplus(x),
        )


class Losses(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.labels, self.targets = Tensor([1, 0, 3], ms.int32), normal(3, 4).sigmoid()
        sparse = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        self.of_labels = nn.CellList([nn.CrossEntropyLoss(), nn.NLLLoss(), sparse])
        weighted = nn.BCEWithLogitsLoss("sum", normal(4).abs(), normal(4).abs())
        self.of_targets = nn.CellList([nn.MSELoss(), nn.L1Loss(), nn.SmoothL1Loss(), nn.BCEWithLogitsLoss(), weighted])

    def construct(self, x: Tensor) -> Tensors:
        outputs = ()
        for loss in self.of_labels:
            outputs += (loss(x, self.labels),)
        for loss in self.of_targets:
            outputs += (loss(x, self.targets),)
        return outputs


ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(1)
activations = Each(
    nn.LeakyReLU(0.1), nn.ELU(), nn.PReLU(4), nn.SeLU(), nn.Mish(), nn.Softsign(), nn.GELU(False), nn.FastGelu(),
    nn.LogSigmoid(), nn.CELU(0.7), nn.Hardtanh(), nn.SoftShrink(), nn.HShrink(), nn.Tanhshrink(), nn.Softmin(), nn.GLU(),
    nn.Threshold(0.1, 2.0), nn.Dropout(p=0.5),
)
images = Each(
    nn.Conv2dTranspose(4, 2, 3, 2, has_bias=True), nn.Conv2dTranspose(4, 2, 3, 2, pad_mode="pad", padding=1),
    nn.Conv2dTranspose(4, 2, 1, 2, pad_mode="valid"), nn.Conv2d(4, 4, 3, group=4), nn.GroupNorm(2, 4),
    nn.ZeroPad2d((1, 0, 2, 1)), nn.ReflectionPad2d(1), nn.ReplicationPad2d(1), nn.Pad(((0, 0), (0, 0), (1, 2), (0, 1))),
    nn.ConstantPad2d(1, 0.5), nn.Upsample(size=(9, 8)), nn.Upsample(size=(9, 8), mode="bilinear"), nn.PixelShuffle(2),
    nn.MaxPool2d(3, 2, pad_mode="pad", padding=1), nn.MaxPool2d(3, 2, pad_mode="pad", padding=1, ceil_mode=True),
    nn.AvgPool2d(3, 2, pad_mode="pad", padding=1), nn.AvgPool2d(3, 2, pad_mode="pad", padding=1, count_include_pad=False),
    nn.AdaptiveAvgPool2d((None, 4)), nn.AdaptiveMaxPool2d((2, 4)),
)
sequences = Each(
    nn.Conv1d(4, 3, 3), nn.Conv1dTranspose(4, 3, 3, 2), nn.MaxPool1d(2, 2), nn.AvgPool1d(2, 2), nn.BatchNorm1d(4),
    nn.AdaptiveAvgPool1d(2), nn.AdaptiveMaxPool1d(2), nn.Dense(6, 3),
)
volumes = Each(nn.Conv3d(2, 3, 2), nn.MaxPool3d(2, 2), nn.MaxPool3d(2, 2, "same"), nn.AvgPool3d(2, 2), nn.BatchNorm3d(2))
cases: dict[str, tuple[nn.Cell, Tensor]] = {
    "activations": (activations, normal(3, 4)),
    "attention": (Attention(), normal(5, 2, 4)),
    "embedding": (Each(nn.Embedding(9, 4)), Tensor([[1, 2], [8, 0]], ms.int32)),
    "functions": (Functions(), normal(3, 4)),
    "gru": (Recurrent(nn.GRU(4, 5)), normal(2, 2, 4)),
    "images": (images, normal(1, 4, 6, 6)),
    "losses": (Losses(), normal(3, 4)),
    "lstm": (Recurrent(nn.LSTM(4, 5, 2, bidirectional=True)), normal(3, 2, 4)),
    "nested": (Nested(), normal(2, 4)),
    "rnn": (Recurrent(nn.RNN(4, 5)), normal(2, 2, 4)),
    "sequences": (sequences, normal(2, 4, 6)),
    "volumes": (volumes, normal(1, 2, 3, 4, 4)),
    "while": (While(), normal(2, 4)),
}
folder = pathlib.Path(__file__).with_name("mindir") / "layers"
folder.mkdir(exist_ok=True)
os.chdir(folder)
results: dict[str, np.ndarray] = {}
for name, (net, x) in cases.items():
    results[name] = x.asnumpy()
    results |= {f"{name} {at}": output.asnumpy().copy() for at, output in enumerate(net(x))}
    ms.export(net, x, file_name=name, file_format="MINDIR")
    # The compiler's notes are most of the file.
    path = pathlib.Path(f"{name}.mindir")
    model = ModelProto.FromString(path.read_bytes())
    for node in (node for graph in [model.graph, *model.functions] for node in graph.node):
        for field in ["domain", "node_attr", "primal_attr"]:
            node.ClearField(field)
    path.chmod(0o644)
    path.write_bytes(model.SerializeToString())
save_file(results, "results.safetensors")
