"""What OnnxSession takes and fuses, against stock ONNX Runtime and ONNX's own cases."""

import numpy as np
import pytest
from graphs import (
    ERF,
    TANH,
    XY,
    OnnxSession,
    activated,
    compare,
    fused,
    model_of,
    node_cases,
    run_node_case,
)
from support import EVERYWHERE, floats, needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize("listed", [False, True], ids=["constant", "overridable"])
@pytest.mark.parametrize("case", node_cases("gemm", "matmul", "matmulinteger"))
def test_onnx_node_case(case, listed, remainder):
    report = run_node_case(case, listed=listed).report
    assert (len(report.taken), len(report.left), len(remainder)) == (1, 0, 0)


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
        assert remainder == [["Add", "MatMul"]]
    else:
        assert fused(session) == ["bias"]
        assert not remainder


@pytest.mark.parametrize(("x", "b"), [((8,), (5,)), ((8, 5), (5, 1)), ((2, 8, 3), (5, 1))])
def test_weights_on_the_left(x, b, remainder):
    body, signature = "p = MatMul(w, x) q = Add(p, b) y = Relu(q)", f"(float{list(x)} x) => (float[] y)"
    session = compare(model_of(body, signature, w=floats(5, 8), b=floats(*b)), {"x": floats(*x)})
    assert fused(session) == ["bias, relu"]
    assert not remainder


def test_a_row_vector_is_no_bias_for_weights_on_the_left():
    model = model_of("p = MatMul(w, x) y = Add(p, b)", "(float[8, 8] x) => (float[8, 8] y)")
    assert not fused(compare(model, {"x": floats(8, 8)}))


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
        ("y = com.microsoft.QuickGelu<alpha=1.0>(q)", "silu"),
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


def test_a_constant_factor_is_fused():
    assert fused(compare(activated("r = Relu(q) m = Mul(half, r) y = Add(m, x)"))) == ["bias, relu, mul, add"]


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
        "y = com.microsoft.QuickGelu(q)",
        "y = com.microsoft.QuickGelu<alpha=1.702>(q)",
        "y = com.microsoft.QuickGelu<alpha=0.5>(q)",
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
    body = """a = Abs(x) n = Sin(x) p = MatMul(a, w) q = MatMul(n, w) r = MatMul(x, w)
              s = Cos(p) t = Add(q, s) u = Sub(t, r) y = Sub(u, n)"""
    assert len(compare(model_of(body)).report.taken) == 3
    assert remainder == [["Abs", "Sin"], ["Add", "Cos", "Sub", "Sub"]]


@pytest.mark.parametrize("flags", ["", "<transA=1, alpha=0.5>", "<transB=1>"])
@pytest.mark.parametrize("operands", ["x, t", "t, x"])
def test_fused_matmul_behind_a_transpose(flags, operands, remainder):
    model = model_of(
        f"t = Transpose(w) y = com.microsoft.FusedMatMul{flags}({operands})", "(float[] x) => (float[] y)"
    )
    assert compare(model, {"x": floats(8, 8)}, {"x": floats(2, 8, 8)}).report.taken
    assert not remainder


@pytest.mark.parametrize("activation", ['"Relu"', '"Tanh"', '"LeakyRelu", activation_alpha=0.2'])
@pytest.mark.parametrize("flags", ["", ", transB=1, beta=0.5"])
def test_fused_gemm(activation, flags, remainder):
    assert compare(
        model_of(f"y = com.microsoft.FusedGemm<activation={activation}{flags}>(x, w, b)")
    ).report.taken
    assert not remainder


@pytest.mark.parametrize(("op", "name"), [("BiasGelu", "gelu"), ("FastGelu", "gelu_tanh")])
def test_a_gelu_with_a_bias_is_fused(op, name, remainder):
    assert fused(compare(model_of(f"p = MatMul(x, w) y = com.microsoft.{op}(p, b)"))) == [f"bias, {name}"]
    assert not remainder


def test_float16_weights_behind_a_cast_stay_float16(remainder):
    model = model_of("c = Cast<to=1>(w) t = Transpose(c) y = MatMul(x, t)", w=floats(8, 8, dtype=np.float16))
    assert "float16" in compare(model).report.taken[0].what
    assert not remainder


def test_float16_weights_are_widened_for_a_target_that_cannot_read_them(variant, remainder):
    model = model_of("c = Cast<to=1>(w) y = MatMul(x, c)", w=floats(8, 8, dtype=np.float16))
    assert compare(model, target=variant("rvv256", extensions={"v"})).report.taken
    assert not remainder


@pytest.mark.parametrize(("alpha", "w", "x"), [(1e30, 1e10, 1e-20), (1e-30, 1e-20, 1e30)])
def test_alpha_is_not_folded_into_the_weights(alpha, w, x, remainder):
    model = model_of(f"y = Gemm<alpha={alpha:e}>(x, w)", w=np.full((8, 8), w, np.float32))
    (y,) = OnnxSession(model).run(None, {"x": np.full((1, 8), x, np.float32)})
    np.testing.assert_allclose(y, 8 * alpha * w * x, 1e-6)
    assert not remainder
