"""Writes a graph for each family of operators into the folder `onnx`, with ONNX Runtime's results at two sizes of its input.

Every graph takes `x`, of the shape [2, positions, 16].
"""

import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto as Types
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

folder = pathlib.Path(__file__).with_name("onnx")
random = np.random.default_rng(0)
f32, i32, i8, u8 = np.float32, np.int32, np.int8, np.uint8
MS = {"domain": "com.microsoft"}


def normal(*shape: int, scale: float = 0.5) -> np.ndarray:
    return f32(random.normal(size=shape) * scale)


def integers(dtype: type, *shape: int) -> np.ndarray:
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def small(*shape: int) -> np.ndarray:
    """Weights with which ONNX Runtime's sums of 16 bits do not saturate."""
    return integers(i8, *shape) // 2


class Graph:
    names = 0

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[Types] = []
        self.outputs: list[str] = []
        self.functions: list[onnx.FunctionProto] = []

    def operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        Graph.names += 1
        self.weights.append(value if isinstance(value, Types) else numpy_helper.from_array(np.asarray(value)))
        self.weights[-1].name = f"w{Graph.names}"
        return self.weights[-1].name

    def make(self, kind: str, *operands: Any, results: int = 1, **settings: Any) -> Any:
        """A node whose results are not compared."""
        Graph.names += 1
        names = [f"{kind}{Graph.names}.{at}" for at in range(results)]
        self.nodes.append(helper.make_node(kind, [self.operand(operand) for operand in operands], names, **settings))
        return names if results > 1 else names[0]

    def __call__(self, kind: str, *operands: Any, results: int = 1, **settings: Any) -> Any:
        names = self.make(kind, *operands, results=results, **settings)
        self.outputs += names if results > 1 else [names]
        return names

    def proto(self, inputs: list[onnx.ValueInfoProto], outputs: list[str]) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, "net", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.weights)


def body(inputs: dict[str, int], build: Callable[[Graph], list[str]]) -> onnx.GraphProto:
    graph = Graph()
    outputs = [graph.make("Identity", name) for name in build(graph)]
    shape = lambda dtype: None if dtype == Types.FLOAT else []
    return graph.proto([helper.make_tensor_value_info(name, dtype, shape(dtype)) for name, dtype in inputs.items()], outputs)


def family(opset: int, by_reference: bool = False) -> Callable[[Callable[[Graph], None]], None]:
    def write(build: Callable[[Graph], None]) -> None:
        graph, tensors = Graph(), {}
        build(graph)
        imports = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("own", 1))]
        x = helper.make_tensor_value_info("x", Types.FLOAT, [2, "positions", 16])
        model = helper.make_model(graph.proto([x], graph.outputs), ir_version=10, opset_imports=imports, functions=graph.functions)
        model = onnx.shape_inference.infer_shapes(model) if build.__name__ == "control" else model
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
        session = ReferenceEvaluator(model) if by_reference else onnxruntime.InferenceSession(model.SerializeToString(), options)
        for case, x in enumerate([normal(2, 5, 16, scale=1), normal(2, 7, 16, scale=1)]):
            results = zip(["x", *graph.outputs], [x, *session.run(None, {"x": x})])
            tensors |= {f"{case} {name}": np.array(value, order="C") for name, value in results}
        onnx.save(model, folder / f"{build.__name__}.onnx")
        save_file(tensors, folder / f"{build.__name__}.safetensors")

    return write


def positions(g: Graph) -> str:
    return g.make("Gather", g.make("Shape", "x"), 1)


def images(g: Graph) -> str:
    """[2, 2, positions, 4]."""
    return g.make("Transpose", g.make("Reshape", g.make("Slice", "x", [0], [8], [2]), [2, -1, 2, 4]), perm=[0, 2, 1, 3])


@family(21)
def control(g: Graph) -> None:
    row, number, flag = g.make("Gather", "x", 0, axis=1), Types.INT64, Types.BOOL
    total = g.make("ReduceSum", "x", keepdims=0)
    for test in ("Greater", "Less"):
        sides = [body({}, lambda b, kind=kind: [b.make(kind, row, normal(16))]) for kind in ("Add", "Mul")]
        g("If", g.make(test, total, f32(0)), then_branch=sides[0], else_branch=sides[1])
    g("If", g.make("Greater", positions(g), 6), then_branch=body({}, lambda b: [row]), else_branch=body({}, lambda b: [total]))
    carried = {"i": number, "on": flag, "y": Types.FLOAT}
    counted = body(carried, lambda b: ["on", b.make("Add", "y", b.make("Gather", "x", "i", axis=1)), b.make("Tanh", "y")])
    g("Loop", positions(g), True, row, body=counted, results=2)
    halved = lambda b: [b.make("Greater", b.make("ReduceMax", "y", keepdims=0), f32(0.2)), b.make("Mul", "y", f32(0.5))]
    g("Loop", 2**63 - 1, True, row, body=body(carried, halved))
    g("Loop", 2, True, row, body=body(carried, halved))
    step = body({"y": Types.FLOAT, "r": Types.FLOAT}, lambda b: [b.make("Max", "y", "r"), b.make("Sub", "y", "r")])
    g("Scan", row, "x", results=2, body=step, num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1])
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(onnx.AttributeProto(name="alpha", type=onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    default, imports = helper.make_attribute("slope", 0.25), [helper.make_opsetid("", 21)]
    g.functions.append(helper.make_function("own", "Leak", ["a"], ["b"], [leaky], imports, attribute_protos=[default]))
    g("Leak", row, domain="own")
    g("Leak", row, domain="own", slope=3.0)
    parts = g.make("SequenceErase", g.make("SplitToSequence", "x", 5, axis=2), 1)
    parts = g.make("SequenceInsert", parts, "x", -1)
    g("SequenceLength", parts)
    g("SequenceAt", parts, -1)
    g("ConcatFromSequence", g.make("SequenceMap", parts, body=body({"p": Types.FLOAT}, lambda b: [b.make("Neg", "p")])), axis=2)


@family(21)
def stepwise(g: Graph) -> None:
    """Loops that no graph can hold."""
    row, carried = g.make("Gather", "x", 0, axis=1), {"i": Types.INT64, "on": Types.BOOL, "y": Types.FLOAT}
    g("Loop", "", True, row, results=2, body=body(carried, lambda b: [b.make("Less", "i", 2), b.make("Sin", "y"), "y"]))
    g("Loop", 3, True, row, body=body(carried, lambda b: ["on", b.make("Concat", "y", row, axis=0)]))


@family(21)
def recurrent(g: Graph) -> None:
    x, lengths = g.make("Transpose", "x", perm=[1, 0, 2]), i32([5, 2])
    weights = lambda count, gates: [normal(count, 3 * gates, 16), normal(count, 3 * gates, 3), normal(count, 6 * gates)]
    both = {"hidden_size": 3, "direction": "bidirectional"}
    g("LSTM", x, *weights(2, 4), lengths, normal(2, 2, 3), normal(2, 2, 3), normal(2, 9), results=3, **both)
    g("LSTM", x, *weights(1, 4), results=3, hidden_size=3, direction="reverse", input_forget=1, clip=0.8)
    for flag in (0, 1):
        g("GRU", x, *weights(2, 3), lengths, normal(2, 2, 3), results=2, linear_before_reset=flag, **both)
    g("RNN", x, *weights(2, 1), results=2, activations=["LeakyRelu", "Affine"], activation_alpha=[0.3, 0.6], activation_beta=[0.1, 0.1], **both)


@family(21)
def sampling(g: Graph) -> None:
    x = images(g)
    for mode, places in zip(["nearest", "linear", "cubic"] * 2, "half_pixel asymmetric align_corners pytorch_half_pixel half_pixel half_pixel_symmetric".split()):
        g("Resize", x, "", f32([1, 1, 1.5, 0.75]), mode=mode, coordinate_transformation_mode=places)
    g("Resize", x, "", "", [2, 2, 2, 3], mode="linear", antialias=1)
    g("Resize", x, "", "", [9, 9], axes=[2, 3], nearest_mode="ceil", keep_aspect_ratio_policy="not_larger")
    g("Resize", x, f32([0, 0, 0.2, 0.4, 1, 1, 0.9, 1.3]), "", [2, 2, 3, 3], mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)
    grid = g("AffineGrid", normal(2, 2, 3, scale=1), [2, 2, 3, 2])
    for index, (mode, padding) in enumerate((mode, padding) for mode in ("nearest", "linear", "cubic") for padding in ("zeros", "border", "reflection")):
        g("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=index % 2)
    regions = f32([[0.5, 0.2, 3.1, 4.4], [1, 1, 1.5, 9]])
    g("RoiAlign", x, regions, [1, 0], output_height=2, output_width=2)
    g("RoiAlign", x, regions, [0, 1], output_height=2, sampling_ratio=2, mode="max", coordinate_transformation_mode="output_half_pixel")
    g("MaxRoiPool", x, f32([[1, 0, 1, 3, 4], [0, 2, 3, 6, 9]]), pooled_shape=[2, 3])
    g("NonMaxSuppression", g.make("Reshape", x, [2, -1, 4]), g.make("Reshape", g.make("Slice", "x", [8], [12], [2]), [2, 2, -1]), [3], f32([0.1]), f32([-0.2]))


@family(21)
def indexing(g: Graph) -> None:
    x = images(g)
    places = g.make("Transpose", g("NonZero", g.make("Greater", x, f32(1))))
    chosen = g("GatherND", x, places)
    g("ScatterND", x, places, g.make("Neg", chosen))
    g("ScatterND", x, [[1, -1], [0, 0], [1, 1]], g.make("Gather", g.make("Gather", x, 0), [0, 1, 0]), reduction="max")
    g("GatherND", x, [[[1]], [[-2]]], batch_dims=1)
    g("Unique", g.make("Round", x), results=4, sorted=0)
    g("Unique", g.make("Sign", g.make("Gather", x, 0)), results=4, axis=1)
    g("Compress", x, [False, True, True], axis=3)
    g("ReverseSequence", "x", [4, 2], batch_axis=0, time_axis=1)
    g("SpaceToDepth", g("DepthToSpace", g.make("Reshape", "x", [1, 8, -1, 2]), blocksize=2), blocksize=2)
    g("MaxUnpool", *g.make("MaxPool", g.make("Slice", x, [0], [4], [2]), kernel_shape=[2, 2], strides=[2, 2], results=2), kernel_shape=[2, 2], strides=[2, 2])
    g("CenterCropPad", x, [6, 3], axes=[2, 3])
    g("Col2Im", g.make("Reshape", g.make("Slice", "x", [0], [3], [1]), [2, 8, 6]), [3, 3], [2, 2], pads=[1, 0, 0, 0])
    g("Range", 0, g.make("ReduceSum", g.make("Cast", g.make("Greater", x, f32(1)), to=Types.INT64), keepdims=0), 3)
    g("Det", g.make("Reshape", "x", [-1, 4, 4]))
    g("LRN", x, size=3, alpha=0.5)
    g("LpPool", x, kernel_shape=[2, 3], p=3, pads=[1, 0, 0, 1])
    g("SoftmaxCrossEntropyLoss", g.make("Transpose", "x", perm=[0, 2, 1]), g.make("ArgMin", "x", axis=2, keepdims=0), abs(normal(16)), ignore_index=3)
    g("DFT", g("DFT", g.make("Unsqueeze", "x", [3]), 6, 1), "", 2, inverse=1)
    g("STFT", g.make("Reshape", "x", [2, -1, 1]), 20, g("HannWindow", 12))
    g("BitShift", integers(u8, 9), u8(np.arange(9) % 8), direction="RIGHT")


@family(7)
def opset7(g: Graph) -> None:
    x = g.make("Reshape", g.make("Slice", "x", starts=[0], ends=[4], axes=[2]), [1, 2, -1, 4])
    g("Clip", g("Pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0), max=0.5)
    g("TopK", x, k=2, results=2)
    for mode in ("nearest", "linear"):
        g("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    g("Hardmax", g("Dropout", x), axis=2)


@family(21)
def quantized(g: Graph) -> None:
    x, scale, zero = g("DynamicQuantizeLinear", "x", results=3)
    g("MatMulInteger", x, small(16, 70), zero, small(70))
    g("MatMulInteger", integers(u8, 5, 301), integers(u8, 301, 3), u8(3), u8(250))
    g("MatMulInteger", x, integers(u8, 2, 16, 3), zero)
    g("QLinearMatMul", x, scale, zero, small(16, 3), f32(0.01), i8(0), f32(0.05), u8(120))
    image = g.make("Reshape", x, [2, 4, -1, 4])
    g("ConvInteger", image, integers(u8, 2, 4, 2, 3), zero, u8(100), pads=[1, 1, 0, 0], strides=[2, 1])
    g("QLinearConv", image, scale, zero, small(4, 1, 3, 3), abs(normal(4)) / 50, i8([0] * 4), f32(0.05), u8(120), i32([9, -900, 0, 70]), group=4)
    narrow = lambda values: helper.make_tensor("", Types.INT4, values.shape, values.flatten())
    scales, zeros = abs(normal(16)) + f32(0.1), g.operand(narrow(random.integers(-3, 3, 16)))
    g("DequantizeLinear", g.make("QuantizeLinear", "x", scales, zeros, axis=2), scales, zeros, axis=2)
    g("DequantizeLinear", narrow(random.integers(-8, 8, (3, 5))), normal(3, 3), block_size=2)
    given, wanted = [x, scale, zero], [f32(0.03), u8(100)]
    for kind in ("QLinearAdd", "QLinearMul"):
        g(kind, *given, integers(u8, 16), f32(0.01), u8(130), *wanted, **MS)
    g("QLinearLeakyRelu", *given, *wanted, alpha=0.3, **MS)
    g("QLinearSigmoid", *given, f32(1 / 256), u8(0), **MS)
    g("QLinearSoftmax", *given, f32(1 / 256), u8(0), axis=-1, opset=13, **MS)
    g("QLinearConcat", *wanted, *given, x, f32(0.01), u8(3), axis=2, **MS)
    g("QLinearWhere", np.arange(16) % 3 == 0, x, f32(0.02), u8(90), x, f32(0.01), u8(3), *wanted, **MS)
    g("QLinearGlobalAveragePool", image, scale, zero, *wanted, channels_last=1, **MS)
    g("QLinearAveragePool", image, scale, zero, *wanted, kernel_shape=[3, 3], **MS)
    g("QGemm", g.make("Reshape", x, [-1, 16]), scale, zero, small(3, 16), abs(normal(3)), i8([0] * 3), i32([5, 0, -99]), transB=1, alpha=0.5, **MS)
    g("DynamicQuantizeMatMul", "x", small(16, 3), abs(normal(3)), small(3), normal(3), **MS)
    g("MatMulIntegerToFloat", x, small(16, 3), scale, f32(0.1), zero, i8(2), normal(3), **MS)
    g("QAttention", x, small(16, 12), normal(12), scale, f32(0.01), i32([5, 3]), zero, i8(0), num_heads=2, **MS)
    wide = g.make("Tile", "x", [1, 1, 4])
    for bits, block, zeros in ((4, 32, ""), (4, 16, integers(u8, 3, 2)), (8, 32, integers(u8, 3, 2))):
        sizes = {"K": 64, "N": 3, "bits": bits, "block_size": block}
        g("MatMulNBits", wide, integers(u8, 3, 64 // block, block * bits // 8), normal(3, 64 // block), zeros, "", normal(3), **sizes, **MS)
    ids = g.make("ArgMax", g.make("Slice", "x", [0], [4], [2]), axis=2, keepdims=0)
    g("GatherBlockQuantized", integers(u8, 4, 16), ids, normal(4, 2), integers(u8, 4, 1), block_size=16, **MS)
    g("GatherBlockQuantized", narrow(random.integers(-8, 8, (4, 32))), ids, normal(4, 2), block_size=16, **MS)


@family(21)
def rounded(g: Graph) -> None:
    """Those that round their activations, each runtime in its own way."""
    wide = g.make("Tile", "x", [1, 1, 4])
    for bits, zeros in ((4, ""), (4, integers(u8, 3, 1)), (8, "")):
        g("MatMulNBits", wide, integers(u8, 3, 2, 4 * bits), normal(3, 2), zeros, K=64, N=3, bits=bits, block_size=32, accuracy_level=4, **MS)
    scales = [f32([0.002]), i8([0])] * 2
    g("DynamicQuantizeLSTM", "x", small(1, 16, 8), small(1, 2, 8), normal(1, 16), "", "", "", "", *scales, hidden_size=2, **MS)


@family(21)
def fused(g: Graph) -> None:
    x = g.make("Slice", "x", [0], [4], [2])
    for kind, operands in (("Gelu", []), ("BiasGelu", [normal(4)]), ("FastGelu", [normal(4)]), ("QuickGelu", [])):
        g(kind, x, *operands, **MS)
    g("FusedMatMul", x, x, transA=1, alpha=0.5, **MS)
    g("FusedGemm", g.make("Reshape", x, [-1, 4]), normal(3, 4), normal(3), transB=1, activation="LeakyRelu", activation_alpha=0.2, **MS)
    g("FusedConv", images(g), normal(1, 2, 2, 2), normal(1), activation="Clip", activation_params=[-0.5, 0.5], **MS)
    for kind, count in (("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)):
        names = g.make(kind, x, g.make("Sin", x), *[normal(4) for _ in range(count)], results=4, epsilon=0.01, **MS)
        g.nodes[-1].output[1:3] = ["", ""]
        g.outputs += [names[0], names[3]]
    g("SimplifiedLayerNormalization", x, normal(4), epsilon=0.01)
    ids = g.make("Cast", g.make("ArgMax", x, axis=2, keepdims=0), to=Types.INT32)
    mask = g.make("Cast", g.make("Less", g.make("Range", 0, positions(g), 1), [[4], [2]]), to=Types.INT32)
    g("EmbedLayerNormalization", ids, ids, normal(4, 4), normal(8, 4), normal(4, 4), normal(4), normal(4), mask, results=2, **MS)
    g("Attention", "x", normal(16, 10), normal(10), mask, num_heads=2, qkv_hidden_sizes=[4, 4, 2], **MS)
    g("Attention", "x", normal(16, 12), normal(12), "", normal(2, 2, 2, 3, 2), results=2, num_heads=2, unidirectional=1, **MS)
    g("MultiHeadAttention", x, normal(2, 3, 4), normal(2, 3, 6), normal(14), i32([3, 2]), num_heads=2, scale=0.3, **MS)
    g("MultiHeadAttention", x, x, x, "", "", "", normal(2, 2, 3, 2), normal(2, 2, 3, 2), results=3, num_heads=2, unidirectional=1, **MS)
    angles = np.arange(16)[:, None] * f32(0.7) ** np.arange(8)
    tables = [f32(np.cos(angles)), f32(np.sin(angles))]
    g("RotaryEmbedding", "x", [3], *tables, interleaved=1, **MS)
    g("RotaryEmbedding", images(g), g.make("Cast", ids, to=Types.INT64), *[table[:, :1] for table in tables], rotary_embedding_dim=2, num_heads=2, **MS)
    heads, total = {"num_heads": 2, "kv_num_heads": 1, "results": 3} | MS, g.make("Cast", positions(g), to=Types.INT32)
    ends = g.make("Sub", total, i32([1, 1]))
    g("GroupQueryAttention", g.make("Concat", "x", g.make("Cos", "x"), axis=2), "x", g.make("Sin", "x"), "", "", ends, total, *tables, do_rotary=1, local_window_size=3, **heads)
    token, past = g.make("Reshape", g.make("Slice", "x", [0], [4], [1]), [2, 1, 64]), [normal(2, 1, 3, 16), normal(2, 1, 3, 16)]
    g("GroupQueryAttention", token, "", "", *past, i32([3, 1]), i32(4), *tables, do_rotary=1, rotary_interleaved=1, softcap=2.0, **heads)
    g("GroupQueryAttention", token, "", "", *past, i32([1, 0]), i32(2), "", "", "", "", normal(2), **heads)


@family(29, by_reference=True)
def newest(g: Graph) -> None:
    x = images(g)
    g("Attention", x, *[g.make("Slice", x, [at], [at + 1], [1]) for at in (0, 1)], "", normal(2, 1, 2, 4), normal(2, 1, 2, 4), is_causal=1, results=4, qk_matmul_output_mode=3)
    g("Attention", x, x, x, "", "", "", [4, 2], is_causal=1, left_window_size=1, softcap=1.5)
    g("LinearAttention", "x", "x", g.make("Sin", "x"), "", g.make("Neg", g.make("Abs", "x")), q_num_heads=4, kv_num_heads=4, update_rule="gated", results=2)
    g("CausalConvWithState", g.make("Gather", x, 0, axis=3), normal(2, 1, 3), normal(2), results=2, dilation=2, activation="silu")
    g("TensorScatter", "x", normal(2, 2, 16), [4, 1], mode="circular")
    g("CumProd", "x", 1, exclusive=1)
    g("LogCumSumExp", "x", axis=1)
    g("GroupedMatMul", g.make("Gather", "x", 0, axis=1), normal(3, 16, 2), [[2, 0], [2, 2]], normal(3, 2))
    g("Unpack", g("Pack", integers(u8, 2, 7) % 3, radix=3, group_size=4), 7, radix=3, group_size=4)
    g("BitCast", g("BitCast", normal(3), to=Types.INT32), to=Types.FLOAT)
    g("DeformConv", normal(1, 2, 3, 3), normal(2, 1, 2, 2), normal(1, 16, 2, 2), normal(2), normal(1, 8, 2, 2), group=2, offset_group=2)
    g("MelWeightMatrix", 4, 16, 8000, f32(100), f32(3500))
    blocks = np.concatenate([np.float16([[0.5], [-2]]).view(u8), integers(u8, 2, 16)], 1)
    g("DequantizePacked", blocks.flatten(), format="gguf:q4_0", shape=[2, 32])
    g("TfIdfVectorizer", [[1, 2, 1, 3, 2]], mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1, pool_int64s=[1, 3, 1, 2, 1, 1], ngram_counts=[0, 2], ngram_indexes=[0, 1, 2, 3], weights=[1.0, 2.0, 3.0, 4.0])
