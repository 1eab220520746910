"""Norms, softmax, and the activations that follow no product."""

import numpy as np
import pytest
from graphs import ERF, NUMBERS, compare, model_of, node_cases, run_node_case
from support import BOTH, floats, needs_kernels

pytestmark = needs_kernels
X3 = "(float[n, t, 8] x) => (float[] y)"
FEEDS = {"x": floats(2, 3, 8) + 1}, {"x": floats(8, 1, 5).T}
CENTRE = "m = ReduceMean<axes=[-1]>(x) c = Sub(x, m)"
ROOT = "v = ReduceMean<axes=[2]>(s) e = Add(v, eps) r = Sqrt(e)"


def norm_model(body, signature=X3, **keywords):
    numbers = {name: NUMBERS[name] for name in ("one", "half", "three", "root")}
    return model_of(
        body, signature, **{"opset": 17, "g": floats(8), "eps": 0.01, "two": 2.0, **numbers, **keywords}
    )


@pytest.mark.parametrize("case", node_cases("layernormalization", "rmsnormalization"))
def test_onnx_node_case(case, remainder):
    assert run_node_case(case).report.taken
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (f"{CENTRE} s = Pow(c, two) {ROOT} n = Div(c, r) p = Mul(n, g) y = Add(b, p)", "layer norm"),
        (f"{CENTRE} d = Sub(x, m) s = Mul(d, d) {ROOT} y = Div(c, r)", "layer norm"),
        (f"s = Pow(x, two) {ROOT} i = Reciprocal(r) n = Mul(x, i) y = Mul(g, n)", "RMS norm"),
        (
            f"f = Cast<to=1>(x) s = Pow(f, two) {ROOT} i = Div(one, r) n = Mul(i, x) "
            "k = Cast<to=1>(n) y = Mul(k, g)",
            "RMS norm",
        ),
        ("y = SimplifiedLayerNormalization<epsilon=0.01>(x, g)", "RMS norm"),
        ("n = Neg(x) a = Mul(n, x) y = com.microsoft.SkipLayerNormalization(x, a, g, b, g)", "layer norm"),
        ("n, , , t = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g, b) y = Sub(n, t)", "RMS norm"),
    ],
)
def test_spellings(body, kind, target, remainder):
    (row,) = compare(norm_model(body), *FEEDS, target=target).report.taken
    assert kind in row.what
    assert not remainder


@pytest.mark.parametrize(
    "body",
    [
        f"s = Pow(x, three) a = Abs(s) {ROOT.replace('(s)', '(a)')} y = Div(x, r)",
        f"s = Pow(x, two) {ROOT.replace('[2]', '[1]')} y = Div(x, r)",
        f"s = Pow(x, two) {ROOT} n = Div(x, r) y = Add(n, v)",
    ],
    ids=["cube", "another axis", "a part is needed"],
)
def test_a_lookalike_is_left(body):
    assert not compare(norm_model(body), *FEEDS).report.taken


def test_a_weight_that_broadcasts(remainder):
    assert compare(norm_model("y = LayerNormalization(x, g)", g=floats(1)), *FEEDS).report.taken
    assert not remainder


@pytest.mark.parametrize(
    "tail",
    [
        "y = Softmax(q)",
        "y = Softmax<axis=2>(q)",
        "y = Relu(q)",
        "y = Clip(q, half, three)",
        "u = Sigmoid(q) y = Mul(u, q)",
        f"{ERF} u = Mul(q, f) y = Mul(u, half)",
        "u = Mul(q, x) y = Add(u, q)",
    ],
)
def test_work_between_layers_needs_no_session(tail, remainder):
    compare(norm_model(f"q = LayerNormalization(x, g) {tail}"), *FEEDS, {"x": floats(9, 9, 8)})
    assert not remainder


@pytest.mark.parametrize(("opset", "axis"), [(12, ""), (13, "<axis=1>")])
def test_a_softmax_over_other_axes(opset, axis, remainder):
    compare(norm_model(f"p = MatMul(x, w) y = Softmax{axis}(p)", opset=opset), *FEEDS)
    assert not remainder


def test_a_relu_between_onnx_runtimes_nodes_makes_no_cut(remainder):
    compare(norm_model("p = MatMul(x, w) a = Sin(p) r = Clip(a, half) y = Cos(r)"), *FEEDS)
    assert remainder == [["Clip", "Cos", "Sin"]]


def test_float16(remainder):
    model = norm_model(
        "y = LayerNormalization(x, g)", X3.replace("float", "float16"), g=floats(8, dtype=np.float16)
    )
    compare(model, {"x": floats(2, 3, 8, dtype=np.float16)}, tolerance=4e-3)
    assert not remainder
