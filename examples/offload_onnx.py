"""Runs a small ONNX model through OnnxSession, and checks it against stock ONNX Runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from brgemm import OnnxSession

model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 20]>
    classifier (float[batch, 64] x) => (float[batch, 10] probabilities) {
        hidden = MatMul(x, w1)
        biased = Add(hidden, b1)
        active = Gelu(biased)
        logits = Gemm<transB = 1>(active, w2, b2)
        probabilities = Softmax(logits)
    }
""")
rng = np.random.default_rng(0)
for name, shape in {"w1": (64, 256), "b1": 256, "w2": (10, 256), "b2": 10}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f4") / 8, name))

with tempfile.TemporaryDirectory() as folder:
    onnx.save(model, path := Path(folder, "classifier.onnx"))
    session, stock = OnnxSession(path), onnxruntime.InferenceSession(path)
print(session.report)

feeds = {"x": rng.standard_normal((5, 64), "f4")}
(probabilities,) = session.run(["probabilities"], feeds)
np.testing.assert_allclose(probabilities, stock.run(None, feeds)[0], atol=1e-5)
print("classes:", probabilities.argmax(axis=1))
