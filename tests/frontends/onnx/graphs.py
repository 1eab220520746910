"""Graphs in ONNX's text syntax, and their comparison with stock ONNX Runtime."""

import importlib
import random
from contextlib import suppress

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


def model_for(body, feed, outputs="y", **keywords):
    """With inputs of the feed's types and any shapes, and outputs of any type."""
    model = model_of(body, "() => ()", **keywords)
    for name, x in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split(", "))
    return model


def shuffled(model):
    copy = onnx.load_from_string(model.SerializeToString())
    del copy.graph.node[:]
    copy.graph.node.extend(random.Random(0).sample(list(model.graph.node), len(model.graph.node)))
    return copy


def compare(model, *feeds, tolerance=2e-5, atol=None, **options):
    """Our session, once it matches the stock one on each feed, cold and warm. We get shuffled nodes."""
    onnxruntime.set_default_logger_severity(3)
    stock = onnxruntime.InferenceSession(model.SerializeToString())
    session = OnnxSession(shuffled(model), **options)
    for feed in 2 * (feeds or ({"x": floats(3, 8)}, {"x": floats(1, 8)})):
        for actual, expected in zip(session.run(None, feed), stock.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, tolerance, atol or tolerance, strict=True)
    return session


def fused(session):
    return sorted(row.what for row in session.report.fusions)


def activated(tail, signature=XY, **keywords):
    return model_of(f"p = MatMul(x, w) q = Add(b, p) {tail}", signature, **{**NUMBERS, **keywords})


def node_cases(*modules, only=lambda case: True):
    """ONNX's own cases of one node, from these modules. Its public collector makes every operator's."""
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    for module in modules:
        with suppress(ModuleNotFoundError):  # an older onnx lacks the operator
            importlib.import_module(f"onnx.backend.test.case.node.{module}")
    single = [case for case in cases if len(case.model.graph.node) == 1]
    names = {module.replace("_", "") for module in modules}
    chosen = [case for case in single if case.model.graph.node[0].op_type.lower() in names]
    return [pytest.param(case, id=case.name) for case in chosen if only(case)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run_node_case(case, fed=1, *, listed=False):
    """Our session, once it gives the case's results. The inputs after the first `fed` become initializers."""
    model = onnx.load_from_string(case.model.SerializeToString())
    inputs, outputs = ([as_array(x) for x in values] for values in case.data_sets[0])
    names = [value.name for value in model.graph.input]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, inputs[fed:], names[fed:]))
    if not listed:
        del model.graph.input[fed:]
    session = OnnxSession(model)
    for actual, expected in zip(
        session.run(None, dict(zip(names[:fed], inputs, strict=False))), outputs, strict=True
    ):
        # Some results are close to 0 by cancellation, where the cases allow for no rounding at all.
        rounding = (
            2 * np.finfo(expected.dtype).eps * abs(expected).max(initial=0)
            if expected.dtype.kind == "f"
            else 0
        )
        np.testing.assert_allclose(actual, expected, case.rtol, case.atol + rounding, strict=True)
    return session
