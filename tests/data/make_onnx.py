"""Writes the folder `onnx`: a graph of unusual settings with ONNX Runtime's results, one of corner cases with those of
ONNX's reference evaluator, and files that must be refused."""

import pathlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

folder = pathlib.Path(__file__).with_name("onnx")
folder.mkdir(exist_ok=True)
random = np.random.default_rng(0)
nodes: list[onnx.NodeProto] = []
weights: list[TensorProto] = []
outputs: list[str] = []


def normal(*shape: int) -> np.ndarray:
    return random.normal(size=shape).astype(np.float32)


def operand(value: Any) -> str:
    if isinstance(value, str):
        return value
    weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(weights)}"))
    return weights[-1].name


def node(kind: str, *operands: Any, results: int = 1, **settings: Any) -> str:
    names = [f"{kind}{len(nodes)}.{at}" for at in range(results)]
    nodes.append(helper.make_node(kind, [operand(given) for given in operands], names, **settings))
    outputs.extend(names)
    return names[0]


def model(
    nodes: list[onnx.NodeProto], outputs: list[str], weights: Sequence[TensorProto] = (), opset: int = 19
) -> onnx.ModelProto:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2, "depth", "height", "width"])
    graph = helper.make_graph(nodes, "net", [x], [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


image, line = node("Gather", "x", -1, axis=2), node("ReduceMax", "x", [2, 3], keepdims=0)
node("Conv", "x", normal(4, 1, 2, 2, 2), normal(4), group=2, strides=[2, 1, 3], dilations=[2, 1, 1], pads=[1, 0, 0, 0, 0, 1])
node("Conv", line, normal(3, 2, 4), auto_pad="SAME_LOWER", strides=[2])
node("ConvTranspose", "x", normal(2, 1, 2, 3, 1), group=2, strides=[2, 1, 1], pads=[1, 1, 0, 0, 1, 0], output_padding=[1, 0, 0])
node("ConvTranspose", image, normal(2, 1, 3, 3), normal(1), strides=[2, 2], auto_pad="SAME_LOWER")
node("MaxPool", "x", results=2, kernel_shape=[2, 3, 2], strides=[2, 2, 3], pads=[1, 1, 0, 0, 1, 1], ceil_mode=1)
node("MaxPool", image, results=2, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1)
for counts in (0, 1):
    node("AveragePool", image, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1, count_include_pad=counts)
    node("AveragePool", line, kernel_shape=[2], dilations=[2], pads=[1, 1], count_include_pad=counts)
for mode in ("constant", "reflect", "edge"):
    node("Pad", line, [2, -1], "", [-1], mode=mode)
node("Pad", line, [0, 0, 3, 0, 0, 1], mode="wrap")
node("Slice", line, [-2, 9], [-99, -(2**63)], [2, 1], [-2, -1])
for reduction in ("none", "add", "mul", "max", "min"):
    node("ScatterElements", line, [[[1, -1, 1]]], normal(1, 1, 3), axis=2, reduction=reduction)
node("CumSum", line, -1, exclusive=1, reverse=1)
node("TopK", line, [2], results=2, largest=0)
whole = node("Cast", node("Mul", line, np.float32(9)), to=TensorProto.INT32)
node("Div", whole, np.int32(-4))
node("Mod", whole, np.int32(-4), fmod=1)
sizes = node("Shape", line)
node("Div", node("Neg", sizes), 2)
node("Range", node("Gather", sizes, -1), -3, -2)
node("Reshape", line, node("Concat", [-1], node("Slice", sizes, [-1], [2**63 - 1]), axis=0))
node("Expand", np.float32(1), node("Where", node("Equal", sizes, 2), 1, sizes))
parts = [node("Split", sizes, [1, 2], results=2), f"Split{len(nodes) - 1}.1"]
node("Expand", np.float32(1), node("Clip", parts[1], 1, 5))
node("Expand", np.float32(1), node("Expand", node("ReduceSum", parts[1]), [2]))
length = node("Cast", node("ReduceMax", sizes, keepdims=0), to=TensorProto.FLOAT)
node("Range", np.float32(1), length, np.float32(2))
for rounded in (node("Ceil", node("Div", length, np.float32(3))), node("Add", node("Mul", np.float32(1.5), length), np.float32(0.25))):
    node("Range", 0, node("Cast", rounded, to=TensorProto.INT64), 1)
node("ReduceL2", node("Cast", node("Mul", line, np.float32(900)), to=TensorProto.FLOAT16), [2])
node("BatchNormalization", line, normal(2), normal(2), node("Identity", normal(2)), node("Cast", np.ones(2), to=TensorProto.FLOAT))

good = model(nodes, outputs, weights)
session, tensors = onnxruntime.InferenceSession(good.SerializeToString()), {}
for case, x in enumerate([normal(1, 2, 3, 4, 5), normal(2, 2, 4, 3, 6)]):
    tensors |= {f"{case} {name}": value for name, value in zip(["x", *outputs], [x, *session.run(None, {"x": x})])}
save_file(tensors, folder / "settings.safetensors")
(folder / "settings.data").unlink(missing_ok=True)
good.graph.node.reverse()
onnx.save(good, folder / "settings.onnx", save_as_external_data=True, location="settings.data", size_threshold=64)


nodes, weights, outputs = [], [], []
f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
node("Range", f16(0.1), f16(300), f16(0.1))
node("Range", f16(-6e4), f16(6e4), f16(2e4))
node("Cast", node("Range", bf16(3), bf16(1000), bf16(3)), to=TensorProto.FLOAT)
node("Pow", f16([1.001, 9, 0.5]), f32([2050.9, 4.9017, 1e5]))
node("Pow", f16([-1, -1.001]), np.int32([2049, 4097]))
node("Pow", f32([-1, -1, -2, 0]), np.int64([2**24 + 1, 2**40, -3, 2]))
node("Pow", f32([2, 1e30]), f64([126.700003, 1.20000005]))
node("Pow", f32([1e30]), f64(1.20000005))
node("Pow", np.int32([0, 1, -1]), np.int64([2**32, 2**32, 2**32 + 1]))
for mode in ("SAME_UPPER", "SAME_LOWER"):
    for size in (7, 8, 9):
        node("ConvTranspose", f32([[[1, 2, 3]]]), f32([[[1, 10]]]), f32([0.5]), strides=[2], auto_pad=mode, output_shape=[size])
    node("ConvTranspose", f32([[[[1, 2], [3, 4]]]]), f32([[[[1, 10]]]]), strides=[3, 5], auto_pad=mode)
node("ConvTranspose", f32([[[1, 2, 3]]]), f32([[[1, 10]]]), strides=[2], output_shape=[7])
for pads in ([0, -3, 0, 0], [0, -3, 0, 2], [0, -5, 1, 4], [0, 4, 0, -5], [-2, 0, 0, 1]):
    node("Pad", f32([[1, 2, 3], [4, 5, 6]]), pads, f32(9))
places = [0, 1, 0, 1, -2, 1]
node("ScatterElements", f32([1, 2, 3, 4]), places, f32([1, 2, 3, 4, 5, 6]), reduction="mean")
node("ScatterElements", f32([[1, 2], [3, 4]]), [[1], [1], [0]], f32([[5], [7], [9]]), reduction="mean")
for dtype, large in ((f16, 6e4), (f32, 3e38), (np.int8, -127), (np.int64, 2**63 - 1), (np.uint64, 2**64 - 1)):
    node("ScatterElements", dtype([large, 2, 3, 4]), places, dtype([large, large, 1, large, 2, 0]), reduction="mean")
node("ScatterElements", f32([[1, 2, 3], [4, 5, 6]]), random.integers(-3, 3, (2, 11)), normal(2, 11), axis=1, reduction="mul")
node("Gemm", normal(2, 3, 4), normal(5, 3), normal(5), transA=1, transB=1, alpha=0.5)
node("Gemm", normal(3), normal(3, 2), transA=1)
node("Gemm", np.int64([[2**40 + 1]]), np.int64([[3]]), alpha=2.0)
node("Mod", f32([4, -4, 0, -0.0, 5, -5]), f32([-2, 2, -3, 3, -np.inf, -np.inf]))
node("ReduceMean", np.int64([[2**51 + 1, 2**51 + 3], [-7, 4]]), [1])
# The reference evaluator would overflow in half precision, so it gets these in f32.
np.seterr(over="ignore")
twins = {}
for kind, operands, settings in [
    ("Gemm", [[[300, 300]], [[200], [200]], [[-2e4]]], {"alpha": 0.5}),
    ("Sum", [[6e4], [6e4], [-6e4]], {}),
    ("Einsum", [[300], [300], [0.01]], {"equation": "i,i,i->i"}),
    ("Conv", [[[[300, 300]]], [[[200, 200]]], [-6e4]], {}),
    ("ConvTranspose", [[[[300]]], [[[300]]], [-6e4]], {}),
    ("LayerNormalization", [[[9, 0, 0, 0]], [6e4] * 4, [-6e4, 0, 0, 0]], {}),
    ("HardSigmoid", [[1001]], {"alpha": 3.0, "beta": -3002.5}),
]:
    half = node(kind, *map(f16, operands), **settings)
    twins[half] = node(kind, *[f32(f16(values)) for values in operands], **settings)
    outputs.pop()
# With the first import, `Softmax` would be over both of the last axes.
node("Softmax", normal(2, 2, 3), axis=1)
corners = model(nodes, outputs, weights, opset=29)
del corners.graph.input[:]
results = ReferenceEvaluator(corners).run([twins.get(name, name) for name in outputs], {})
tensors = {name: np.array(value, f16 if name in twins else None) for name, value in zip(outputs, results)}
save_file(tensors, folder / "corners.safetensors")
corners.opset_import.insert(0, helper.make_opsetid("ai.onnx", 11))
corners.opset_import.append(helper.make_opsetid("", 12))
onnx.save(corners, folder / "corners.onnx")


def weighted(**fields: Any) -> onnx.ModelProto:
    weight = TensorProto(name="y", data_type=TensorProto.FLOAT, **fields)
    return model([], ["y"], [weight])


def external(**entries: str) -> onnx.ModelProto:
    pairs = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
    return weighted(dims=[4], data_location=TensorProto.EXTERNAL, external_data=pairs)


def branching(inner: onnx.NodeProto) -> onnx.NodeProto:
    return helper.make_node("If", ["x"], ["y"], then_branch=helper.make_graph([inner], "branch", [], []))


def calling_itself() -> onnx.ModelProto:
    call = helper.make_node("Again", ["x"], ["y"], domain="own")
    result = model([call], ["y"])
    result.functions.append(helper.make_function("own", "Again", ["x"], ["y"], [call], []))
    return result


make = helper.make_node
bad = {
    "cycle": model([make("Relu", ["z"], ["y"]), make("Add", ["x", "y"], ["z"])], ["y"]),
    "missing": model(
        [
            branching(make("StringSplit", ["x"], ["z"])),
            make("Relu", ["y"], ["z"], domain="own"),
            make("Cast", ["x"], ["w"], to=TensorProto.FLOAT8E5M2),
            make("Attention", ["x"], ["v"], domain="com.microsoft", do_rotary=1),
        ],
        ["z"],
    ),
    "endless": calling_itself(),
    "old": model([make("Relu", ["x"], ["y"])], ["y"], opset=5),
    "new": model([make("Relu", ["x"], ["z"]), make("Abs", ["z"], ["y"])], ["y"], opset=30),
    "huge": weighted(dims=[1 << 30], raw_data=b"1234"),
    "outside": external(location="../mlp.ckpt"),
    "beyond": external(location="settings.data", offset="99999", length="16"),
}
for name, refused in bad.items():
    (folder / f"{name}.onnx").write_bytes(refused.SerializeToString())
