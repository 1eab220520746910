"""Graphs in ONNX's text syntax, and their comparison with stock ONNX Runtime."""

import random

import numpy as np
import pytest
from support import floats

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.backend.test")  # Debian's build fails to import after ONNX Runtime
onnxruntime = pytest.importorskip("onnxruntime")

from brgemm import OnnxSession  # noqa: E402

PRODUCTS = {"Gemm", "MatMul", "MatMulInteger"}
XY = "(float[n, 8] x) => (float[n, m] y)"
ERF = "d = Div(q, root) e = Erf(d) f = Add(e, one)"
TANH = "d = Mul(c, k) e = Add(q, d) f = Mul(e, s) g = Tanh(f) h = Add(one, g) i = Mul(q, half) y = Mul(i, h)"
NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "k": 0.044715, "s": (2 / np.pi) ** 0.5}


def model_of(body, signature=XY, *, opset=20, ir=9, **constants):
    """With the weights w, (8, 8), and the bias b unless they are given."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["" : {opset}, "com.microsoft" : 1]> g {signature} {{ {body} }}'
    )
    for name, value in {"w": floats(8, 8), "b": floats(8), **constants}.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def shuffled(model):
    copy = onnx.load_from_string(model.SerializeToString())
    del copy.graph.node[:]
    copy.graph.node.extend(random.Random(0).sample(list(model.graph.node), len(model.graph.node)))
    return copy


def compare(model, *feeds, tolerance=2e-5, **options):
    """Our session, once it matches the stock one on each feed, cold and warm. We get shuffled nodes."""
    onnxruntime.set_default_logger_severity(3)
    stock = onnxruntime.InferenceSession(model.SerializeToString())
    session = OnnxSession(shuffled(model), **options)
    for feed in 2 * (feeds or ({"x": floats(3, 8)}, {"x": floats(1, 8)})):
        for actual, expected in zip(session.run(None, feed), stock.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    return session


def fused(session):
    return sorted(row.what for row in session.report.fusions)


def activated(tail, signature=XY, **keywords):
    return model_of(f"p = MatMul(x, w) q = Add(b, p) {tail}", signature, **{**NUMBERS, **keywords})
