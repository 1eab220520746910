"""What OnnxSession takes and fuses, against stock ONNX Runtime and ONNX's own cases."""

import importlib

import numpy as np
import pytest
from graphs import (
    ERF,
    PRODUCTS,
    TANH,
    XY,
    OnnxSession,
    activated,
    compare,
    fused,
    model_of,
    onnx,
)
from support import BOTH, EVERYWHERE, assert_exact, floats, ints, needs_kernels

from brgemm.primitives.gemm.fallback import compute

pytestmark = needs_kernels
ONE_PRODUCT = [[op] for op in PRODUCTS]


def node_cases():
    for name in ("gemm", "matmul", "matmulinteger"):
        importlib.import_module(f"onnx.backend.test.case.node.{name}")
    # The public collector takes most of a minute, as it makes every operator's cases.
    cases = onnx.backend.test.case.node._NodeTestCases
    return [case for case in cases if [node.op_type for node in case.model.graph.node] in ONE_PRODUCT]


@pytest.mark.parametrize("listed", [False, True], ids=["constant", "overridable"])
@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_case(case, listed, remainder):
    model = onnx.load_from_string(case.model.SerializeToString())
    (inputs, (expected,)), names = case.data_sets[0], [value.name for value in model.graph.input]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, inputs[1:], names[1:]))
    if not listed:
        del model.graph.input[1:]
    with pytest.MonkeyPatch.context() as patch:
        if not inputs[0].size:  # there is nothing to multiply
            patch.setattr("brgemm.primitives.gemm.fallback.compute", compute)
        session = OnnxSession(model)
        (actual,) = session.run(None, {names[0]: inputs[0]})
    np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)
    ours = inputs[1].ndim == 2
    assert (len(session.report.taken), len(session.report.left), len(remainder)) == (ours, not ours, not ours)


@pytest.mark.parametrize("constant", ["a", "w"])
@pytest.mark.parametrize("flags", ["", ", transA=1", ", transB=1", ", transA=1, transB=1"])
@pytest.mark.parametrize("c_shape", [(), (1,), (5,), (1, 5), (3, 1), (3, 5)])
@pytest.mark.parametrize("c_fed", [False, True])
def test_gemm(constant, flags, c_shape, c_fed, remainder):
    arrays = {
        "a": floats(*(3, 7)[:: -1 if "transA" in flags else 1]),
        "w": floats(*(7, 5)[:: -1 if "transB" in flags else 1]),
        "c": floats(*c_shape),
    }
    constants = {name: arrays.pop(name) for name in ([constant] if c_fed else [constant, "c"])}
    inputs = ", ".join(f"float{list(x.shape) or ''} {name}" for name, x in arrays.items())
    body = f"y = Gemm<alpha=0.3, beta=-2.0{flags}>(a, w, c)"
    model = model_of(body, f"({inputs}) => (float[3, 5] y)", **constants)
    if constant == "a":
        del model.graph.initializer[0]
    compare(model, {name: np.asarray(x) for name, x in arrays.items()})
    assert not remainder


def test_gemm_with_beta_zero_ignores_c():
    session = compare(model_of("y = Gemm<beta=0.0>(x, w, b)", b=np.full(8, np.nan, np.float32)))
    assert session.report.taken


@pytest.mark.parametrize("body", ["y = Gemm<alpha=0.3, beta=2.0>(x, w, b)", "p = Gemm(x, w, b) y = Relu(p)"])
def test_float16(body, remainder):
    x, w, b = (floats(*shape, dtype=np.float16) for shape in ((3, 8), (8, 8), (8,)))
    compare(model_of(body, XY.replace("float", "float16"), w=w, b=b), {"x": x}, tolerance=4e-3)
    assert not remainder


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("add", ["p, b", "b, p"])
def test_matmul_add_keeps_dynamic_shapes(target, add, remainder):
    model = model_of(f"p = MatMul(x, w) y = Add({add})", "(float[] x) => (float[] y)")
    session = compare(model, *({"x": floats(*s, 8)} for s in [(), (1,), (9,), (2, 3)]), target=target)
    if target == "numpy":
        assert [row.name for row in session.report.left] == ["p"]
        assert remainder == [["MatMul", "Add"]]
    else:
        assert fused(session) == ["bias"]
        assert not remainder


@pytest.mark.parametrize(("x", "b"), [((8,), (5,)), ((8, 5), (5, 1)), ((2, 8, 3), (5, 1))])
def test_weights_on_the_left(x, b, remainder):
    body, signature = "p = MatMul(w, x) q = Add(p, b) y = Relu(q)", f"(float{list(x)} x) => (float[] y)"
    session = compare(model_of(body, signature, w=floats(5, 8), b=floats(*b)), {"x": floats(*x)})
    assert fused(session) == ["bias, relu"]
    assert not remainder


def test_a_row_vector_is_no_bias_for_weights_on_the_left(remainder):
    model = model_of("p = MatMul(w, x) y = Add(p, b)", "(float[8, 8] x) => (float[8, 8] y)")
    compare(model, {"x": floats(8, 8)})
    assert remainder == [["Add"]]


@pytest.mark.parametrize(
    ("tail", "name"),
    [
        ("y = Relu(q)", "relu"),
        ("y = Sigmoid(q)", "sigmoid"),
        ("y = Tanh(q)", "tanh"),
        ("y = LeakyRelu(q)", "LeakyRelu(slope=0.01)"),
        ("y = LeakyRelu<alpha=0.25>(q)", "LeakyRelu(slope=0.25)"),
        ("y = Clip(q, half, three)", "Clamp(lo=0.5, hi=3.0)"),
        ("y = Clip(q, , one)", "Clamp(lo=-3.4028234663852886e+38, hi=1.0)"),
        ("y = Gelu(q)", "gelu"),
        ('y = Gelu<approximate="tanh">(q)', "gelu_tanh"),
        ("y = com.microsoft.Gelu(q)", "gelu"),
        ("y = com.microsoft.FastGelu(q)", "gelu_tanh"),
        ("g = Sigmoid(q) y = Mul(g, q)", "silu"),
        (f"{ERF} g = Mul(q, f) y = Mul(g, half)", "gelu"),
        (f"{ERF} g = Mul(half, q) y = Mul(f, g)", "gelu"),
        (f"{ERF} h = Constant<value_float=0.5>() g = Mul(f, h) y = Mul(q, g)", "gelu"),
        (f"c = Pow(q, three) {TANH}", "gelu_tanh"),
        (f"a = Mul(q, q) c = Mul(q, a) {TANH}", "gelu_tanh"),
    ],
)
def test_activation_is_fused(tail, name, remainder):
    assert fused(compare(activated(tail))) == [f"bias, {name}"]
    assert not remainder


def test_clip_with_attributes():
    model = activated("y = Clip<min=0.0, max=6.0>(q)", opset=10)
    assert fused(compare(model)) == ["bias, Clamp(lo=0.0, hi=6.0)"]


@pytest.mark.parametrize(
    "tail",
    [
        f"{ERF} g = Mul(q, f) y = Mul(g, three)",
        f"{ERF} g = Mul(x, f) y = Mul(g, half)",
        "d = Div(root, q) e = Erf(d) f = Add(e, one) g = Mul(q, f) y = Mul(g, half)",
        "y = Clip(q, three, one)",
        "low = ReduceMin<keepdims=0>(x) y = Clip(q, low)",
        "y = Add(q, q)",
    ],
)
def test_a_lookalike_is_not_fused(tail):
    assert fused(compare(activated(tail))) == ["bias"]


@pytest.mark.parametrize("name", "pqdefg")
@pytest.mark.parametrize(
    "reader",
    [
        "",
        "z = Neg({})",
        "t = Constant<value=bool {{1}}>() z = If<then_branch=a() => (float[] u) {{ u = Neg({}) }},"
        " else_branch=b() => (float[] v) {{ v = Neg(x) }}>(t)",
    ],
    ids=["caller", "node", "subgraph"],
)
def test_a_value_that_something_else_reads_is_kept(name, reader):
    tail = f"{ERF} g = Mul(q, f) y = Mul(g, half) {reader.format(name)}"
    session = compare(activated(tail, f"(float[n, 8] x) => (float[] y, float[] {'z' if reader else name})"))
    assert len(session.report.taken) == 1
    assert fused(session) == ([] if name == "p" else ["bias"])


def test_gated_block_with_a_residual_needs_no_session(remainder):
    body = """g = MatMul(x, w) s = Sigmoid(g) a = Mul(g, s) u = MatMul(x, w2) h = Mul(a, u)
              d = MatMul(h, w) y = Add(x, d)"""
    session = compare(model_of(body, w2=floats(8, 8)), tolerance=2e-4)
    assert len(session.report.taken) == 3
    assert "add" in fused(session)
    assert not remainder


@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize("oc", [1, 8])
def test_an_operand_may_be_larger_than_the_product(op, oc, remainder):
    signature = "(float[n, 8] x, float[] r) => (float[] y)"
    model = model_of(f"p = MatMul(x, w) y = {op}(r, p)", signature, w=floats(8, oc))
    shapes = [(), (8,), (3, 1), (3, 8), (2, 3, 8), (1, 1, 1)]
    compare(model, *({"x": floats(n, 8), "r": np.asarray(floats(*s))} for n in (1, 3) for s in shapes))
    assert not remainder


def test_a_bias_gives_the_result_its_rank(remainder):
    compare(activated("y = Relu(q)", "(float[n, 8] x) => (float[] y)", b=floats(1, 1, 8)))
    assert not remainder


def test_sessions_are_as_few_as_the_longest_path_needs(remainder):
    body = """a = Abs(x) n = Neg(x) p = MatMul(a, w) q = MatMul(n, w) r = MatMul(x, w)
              s = Cos(p) t = Add(q, s) u = Sub(t, r) y = Sub(u, n)"""
    assert len(compare(model_of(body)).report.taken) == 3
    assert list(map(sorted, remainder)) == [["Abs", "Neg"], ["Add", "Cos", "Sub", "Sub"]]


QUANTISED = """u, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(u, w, z, wz) f = Cast<to=1>(i)
               t = Mul(s, ws) p = Mul(f, t) y = Add(b, p)"""


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(), (8,)])
def test_dynamic_quantisation(dtype, shape, remainder):
    # Halved, since ONNX Runtime's AVX2 kernel saturates sums of two products at 16 bits.
    w, zero = ints(8, 8, dtype=dtype) // 2, ints(*shape, dtype=dtype) // 2
    model = model_of(QUANTISED, w=w, wz=zero, ws=floats(*shape) / 64)
    inputs = [floats(3, 8), floats(3, 8) + 1, abs(floats(5, 8)), np.zeros((1, 8), np.float32)]
    assert fused(compare(model, *({"x": x} for x in inputs))) == ["quantize, cast, mul, add"]
    assert not remainder


@pytest.mark.parametrize("target", ["rvv128", "rvv1024", *BOTH])
def test_dynamic_quantisation_has_onnx_runtimes_bits(target, remainder):
    """Also with the range's ends in each part of the search: first, in a later vector, and in the tail."""
    body = "u, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(u, w, z)"
    signature = "(float[n, 7] x) => (uint8[n, 7] u, float s, uint8 z, int32[n, 8] i)"
    ties = np.arange(-3, 508, dtype=np.float32).reshape(-1, 7).clip(-3, 507)  # the scale is 2
    inputs = [ties, floats(1, 7), floats(7, 64).T, -abs(floats(40, 7)), 1e-30 * floats(9, 7)]
    for place in (0, 150, 286):
        inputs.append(floats(41, 7))
        inputs[-1].flat[[place, place - 1]] = 9, -7
    model = model_of(body, signature, w=ints(7, 8, dtype=np.int8) // 2)
    compare(model, *({"x": x} for x in inputs), tolerance=0, target=target)
    assert not remainder


def test_layers_share_a_quantiser(remainder):
    body = f"""{QUANTISED} j = MatMulInteger(u, v, z) g = Cast<to=1>(j) r = Mul(b, s) q = Mul(r, g)
               n = Neg(t) k = Sub(q, n)"""
    w, v = ints(2, 8, 8, dtype=np.int8) // 2
    signature = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] k)"
    session = compare(model_of(body, signature, w=w, v=v, wz=np.int8(0), ws=0.01))
    assert fused(session) == ["quantize, cast, mul", "quantize, cast, mul, add"]
    assert remainder == [["Neg", "Sub"]]


def test_dynamic_quantisation_of_no_rows(monkeypatch):
    monkeypatch.setattr("brgemm.primitives.gemm.fallback.compute", compute)
    model = model_of(QUANTISED, w=ints(8, 8, dtype=np.int8), wz=np.int8(0), ws=0.01)
    assert OnnxSession(model).run(None, {"x": floats(0, 8)})[0].shape == (0, 8)


def test_integer_sums_are_exact(remainder):
    x, w = ints(3, 300, dtype=np.uint8), ints(300, 8, dtype=np.int8)
    model = model_of("y = MatMulInteger(x, w, z)", "(uint8[n, 300] x, uint8 z) => (int32[n, 8] y)", w=w)
    (y,) = OnnxSession(model).run(None, {"x": x, "z": np.uint8(200)})
    assert_exact(y, (x.astype(int) - 200) @ w)
    assert not remainder
