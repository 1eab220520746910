"""Meters one MiniLM encoder layer at 16 tokens in riscv64 Python: stock ONNX Runtime, then OnnxSession.

    BRGEMM_LAB_EXTRA=python3-onnxruntime,python3-onnx ci/lab meter
    model=$(hf download --quiet Xenova/all-MiniLM-L6-v2 onnx/model.onnx)
    bench/run-meter --script bench/meter/minilm_onnx.py "$model"

The layer is cut from the published file, with its weights and dynamic shapes. `onnx/model_quantized.onnx`
works too.
"""

import sys

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from subjects import meter

from brgemm import OnnxSession

TOKENS, WIDTH = 16, 384
STATES, RESULT = (f"/encoder/layer.{i}/output/LayerNorm/Add_1_output_0" for i in (0, 1))
MASK = "/Mul_output_0"


def second_layer(path):
    model = onnx.load(path)
    needed, nodes = {RESULT}, []
    for node in reversed(model.graph.node):
        if (needed - {STATES, MASK}).intersection(node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    states, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "tokens", WIDTH])
        for name in (STATES, RESULT)
    )
    mask = helper.make_tensor_value_info(MASK, onnx.TensorProto.FLOAT, ["batch", 1, 1, "tokens"])
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "layer", [states, mask], [result], weights)
    return helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    ).SerializeToString()


def main(path):
    layer = second_layer(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    stock, ours = onnxruntime.InferenceSession(layer, options), OnnxSession(layer, threads=1)
    feeds = {
        STATES: np.random.default_rng(0).standard_normal((1, TOKENS, WIDTH), np.float32),
        MASK: np.zeros((1, 1, 1, TOKENS), np.float32),
    }
    # Two rounds, because ONNX Runtime plans its memory in the first.
    for _ in range(2):
        error = abs(ours.run(None, feeds)[0] - stock.run(None, feeds)[0]).max()
    quantised = any("int8" in row.what for row in ours.report.taken)
    if len(ours.report.taken) != 6 or not error < (0.1 if quantised else 1e-4):
        sys.exit(f"{ours.report}\nthe largest error is {error}")
    print(f"metering ONNX Runtime {onnxruntime.__version__}, then OnnxSession: error {error:.1e}")
    meter(lambda: stock.run(None, feeds))
    meter(lambda: ours.run(None, feeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
