"""Writes the folder `onnx`: a graph of unusual settings with ONNX Runtime's results, and files that must be refused."""

import pathlib

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

folder = pathlib.Path(__file__).with_name("onnx")
folder.mkdir(exist_ok=True)
random = np.random.default_rng(0)
nodes, weights, outputs = [], [], []


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def operand(value):
    if isinstance(value, str):
        return value
    weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(weights)}"))
    return weights[-1].name


def node(kind, *operands, results=1, **settings):
    names = [f"{kind}{len(nodes)}.{at}" for at in range(results)]
    nodes.append(helper.make_node(kind, [operand(own) for own in operands], names, **settings))
    outputs.extend(names)
    return names[0]


def model(nodes, outputs, weights=(), opset=19):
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


def weighted(**fields):
    weight = TensorProto(name="y", data_type=TensorProto.FLOAT, **fields)
    return model([], ["y"], [weight])


def external(**entries):
    entries = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
    return weighted(dims=[4], data_location=TensorProto.EXTERNAL, external_data=entries)


def branching(inner):
    return helper.make_node("If", ["x"], ["y"], then_branch=helper.make_graph([inner], "branch", [], []))


make = helper.make_node
bad = {
    "cycle": model([make("Relu", ["z"], ["y"]), make("Add", ["x", "y"], ["z"])], ["y"]),
    "missing": model([branching(make("Det", ["x"], ["z"])), make("Relu", ["y"], ["z"], domain="own")], ["z"]),
    "old": model([make("Relu", ["x"], ["y"])], ["y"], opset=9),
    "huge": weighted(dims=[1 << 30], raw_data=b"1234"),
    "outside": external(location="../mlp.ckpt"),
    "beyond": external(location="settings.data", offset="99999", length="16"),
}
for name, own in bad.items():
    (folder / f"{name}.onnx").write_bytes(own.SerializeToString())
