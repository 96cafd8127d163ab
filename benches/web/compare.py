"""Times MiniLM and a tiny MLP in Chromium on one thread, in sporecast and in onnxruntime-web, in turns.

usage: python benches/web/compare.py MODULE.wasm
Build the module in this folder, as docs/platforms.md says. It needs npm, and `pip install huggingface_hub onnx playwright`.
"""

import pathlib
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from playwright.sync_api import sync_playwright

# Gives the milliseconds of ours and theirs in the round with the middle ratio, and the first number of each result.
COMPARE = """async ([name, lengths, type]) => {
    const ort = await import("/ort.wasm.min.mjs");
    ort.env.wasm.numThreads = 1;
    const file = new Uint8Array(await (await fetch(name)).arrayBuffer());
    const session = await ort.InferenceSession.create(file);
    const unused = new Proxy({}, { get: () => new Proxy({}, { get: () => () => {} }) });
    const { exports } = (await WebAssembly.instantiateStreaming(fetch("ours.wasm"), unused)).instance;
    const start = exports.reserve(file.length);
    new Uint8Array(exports.memory.buffer, start, file.length).set(file);
    exports.load();
    const ones = (len) => new ort.Tensor(type, type == "int64" ? new BigInt64Array(len).fill(1n) : new Float32Array(len).fill(1), [1, len]);
    const theirs = async (len) => {
        const outputs = await session.run(Object.fromEntries(session.inputNames.map((input) => [input, ones(len)])));
        return outputs[session.outputNames[0]].data[0];
    };
    const time = async (run) => {
        let [units, start] = [0, performance.now()];
        for (; performance.now() < start + 1000; units++) for (const len of lengths) await run(len);
        return (performance.now() - start) / units;
    };
    const rounds = [];
    for (let round = 0; round < 4; round++) rounds.push([await time(exports.run), await time(theirs)]);
    return [...rounds.slice(1).sort((a, b) => a[1] / a[0] - b[1] / b[0])[1], exports.run(lengths[0]), await theirs(lengths[0])];
}"""


def tiny_mlp() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 18]>
        mlp (float[1, 32] x) => (float[1, 8] y) {
            a = Gemm(x, w0, b0)  b = Relu(a)  c = Gemm(b, w1, b1)  d = Relu(c)  y = Gemm(d, w2, b2)
        }""")
    random = np.random.default_rng(0)
    for layer, shape in enumerate([(32, 64), (64, 64), (64, 8)]):
        for name, own in [("w", shape), ("b", shape[1:])]:
            values = random.standard_normal(own, np.float32) / 8
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{name}{layer}"))
    return model


with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    subprocess.run(["npm", "install", "--silent", "--prefix", scratch, "onnxruntime-web"], check=True)
    folder = pathlib.Path(scratch) / "node_modules" / "onnxruntime-web" / "dist"
    onnx.save(tiny_mlp(), folder / "tiny.onnx")
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")
    shutil.copy(sys.argv[1], folder / "ours.wasm")
    serve = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", folder, "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{server.stdout.readline().split()[5]}")
            for case in [["tiny.onnx", [32], "float32"], ["minilm.onnx", [8, 13, 21, 34, 55, 89, 128], "int64"]]:
                ours, theirs, *firsts = page.evaluate(COMPARE, case)
                np.testing.assert_allclose(*firsts, atol=1e-4)
                print(f"{case[0]:12} sporecast {ours:.4g} ms, onnxruntime-web {theirs:.4g} ms: {theirs / ours:.2f} times as fast")
        finally:
            server.terminate()
