"""OnnxSession against stock ONNX Runtime and ONNX's own cases. Graphs are written in ONNX's text syntax."""

import importlib
import random
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import EVERYWHERE, ROOT, assert_exact, floats, ints, needs_kernels

from brgemm import ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.primitives.fallback import compute

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.backend.test")  # Debian's build fails to import after ONNX Runtime
onnxruntime = pytest.importorskip("onnxruntime")

from brgemm import OnnxSession  # noqa: E402

pytestmark = [needs_kernels, pytest.mark.usefixtures("kernels_only")]
PRODUCTS = {"Gemm", "MatMul", "MatMulInteger"}
ONE_PRODUCT = [[op] for op in PRODUCTS]
XY = "(float[n, 8] x) => (float[n, m] y)"


@pytest.fixture(autouse=True)
def remainder(monkeypatch):
    """The operators of each ONNX Runtime session that the library opens."""
    sessions, stock_session = [], onnxruntime.InferenceSession

    def record(model, options=None, **keywords):
        if options:
            sessions.append([node.op_type for node in onnx.load_from_string(model).graph.node])
        return stock_session(model, options, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record)
    return sessions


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
            patch.setattr("brgemm.primitives.fallback.compute", compute)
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


ERF = "d = Div(q, root) e = Erf(d) f = Add(e, one)"
TANH = "d = Mul(c, k) e = Add(q, d) f = Mul(e, s) g = Tanh(f) h = Add(one, g) i = Mul(q, half) y = Mul(i, h)"
NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "k": 0.044715, "s": (2 / np.pi) ** 0.5}


def activated(tail, signature=XY, **keywords):
    return model_of(f"p = MatMul(x, w) q = Add(b, p) {tail}", signature, **{**NUMBERS, **keywords})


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
    assert fused(compare(model, *({"x": x} for x in inputs))) == ["cast, mul, add"]
    assert remainder == [["DynamicQuantizeLinear", "Mul"]]


def test_integer_sums_are_exact(remainder):
    x, w = ints(3, 300, dtype=np.uint8), ints(300, 8, dtype=np.int8)
    model = model_of("y = MatMulInteger(x, w, z)", "(uint8[n, 300] x, uint8 z) => (int32[n, 8] y)", w=w)
    (y,) = OnnxSession(model).run(None, {"x": x, "z": np.uint8(200)})
    assert_exact(y, (x.astype(int) - 200) @ w)
    assert not remainder


def test_weights_from_constant_nodes(remainder):
    body = """c = Constant<value=float[2, 8] {1, 2, 3, 4, 5, 6, 7, 8, 8, 7, 6, 5, 4, 3, 2, 1}>()
              t = Transpose(c) i = Identity(t) y = MatMul(x, i)"""
    compare(model_of(body))
    assert not remainder


def test_shared_constants(remainder):
    body = "c = Neg(b) p = MatMul(x, w) q = Sub(p, c) r = MatMul(q, w) s = Sub(r, c) y = Gemm(s, w, c)"
    twice = compare(model_of(body), tolerance=2e-4).report
    assert not PRODUCTS.intersection(op for ops in remainder for op in ops)
    assert twice.nbytes == OnnxSession(model_of("y = MatMul(x, w)")).report.nbytes


def test_an_initializer_can_be_overridden(remainder):
    signature = "(float[n, 8] x, float[8, 8] w, float[8] b) => (float[n, 8] y)"
    x, w, b = floats(3, 8), floats(8, 8), floats(8)
    model = activated("y = Relu(q)", signature)
    session = compare(model, {"x": x})
    assert not remainder
    assert [value.name for value in session.get_inputs()] == ["x"]
    assert [value.name for value in session.get_overridable_initializers()] == ["w", "b"]
    compare(model, {"x": x, "w": w}, {"x": x}, {"x": x, "b": b}, {"x": x, "w": w, "b": b})


def test_initializers_of_old_models_are_constant():
    signature = "(float[n, 8] x, float[8, 8] w, float[8] b) => (float[n, 8] y)"
    session = compare(model_of("p = MatMul(x, w) y = Sub(p, b)", signature, ir=3, opset=8))
    assert session.report.taken
    with pytest.raises(InvalidArgumentError, match="'b': must be one of x"):
        session.run(None, {"x": floats(1, 8), "b": floats(8)})


def test_external_data(tmp_path, remainder):
    model, x = model_of("p = MatMul(x, w) y = Sub(p, b)"), floats(3, 8)
    expected = compare(model).run(None, {"x": x})
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="d", size_threshold=0)
    assert_exact(OnnxSession(path).run(None, {"x": x}), expected)
    assert remainder[-1] == ["Sub"]

    (links := tmp_path / "links").mkdir()  # as in Hugging Face's cache
    for name in ("m.onnx", "d"):
        (links / name).symlink_to(tmp_path / name)
    assert_exact(OnnxSession(links / "m.onnx").run(None, {"x": x}), expected)

    (tmp_path / "d").unlink()
    with pytest.raises(InvalidArgumentError, match="'w' cannot be read"):
        OnnxSession(path)


def test_a_loop_reads_outer_values():
    body = """p = MatMul(x, w)
              l = Loop<body=step(int64 i, bool go, float[] s) => (bool on, float[] t) {
                  on = Identity(go) inner = MatMul(s, w) t = Add(inner, p) }>(count, , x)
              y = MatMul(l, w)"""
    report = compare(model_of(body, count=np.int64(2), w=floats(8, 8) / 3)).report
    assert [row.name for row in report.taken] == ["p", "y"]
    assert [(row.name, row.reason) for row in report.left] == [("inner", "it is inside the Loop l")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("v = com.microsoft.QuickGelu(x)", "r = Neg(v)"),
        ("v = SequenceConstruct(x, x)", "r = SequenceAt(v, zero)"),
        ("v = SequenceEmpty()", "s = SequenceInsert(v, p) r = SequenceAt(s, zero)"),
        ("v = Cast<to=8>(x)", "r = Cast<to=1>(v)"),
        ("v = Size(x)", "r = Cast<to=1>(v)"),
    ],
)
def test_values_of_any_type_cross_a_cut(before, after, remainder):
    # The If makes the second half wait for the layer.
    body = f"""{before} a = Abs(x) p = MatMul(a, w) m = ReduceMax<keepdims=0>(p) go = Equal(m, m)
               y = If<then_branch=t() => (float[] o) {{ {after} o = Add(r, p) }},
                      else_branch=e() => (float[] k) {{ k = Neg(p) }}>(go)"""
    assert compare(model_of(body, zero=np.int64(0))).report.taken
    assert len(remainder) == 2


def test_a_type_that_cannot_cross_leaves_the_graph_whole():
    body = """v = Cast<to=16>(x) a = Abs(x) p = MatMul(a, w) s = Shape(p) r = Reshape(v, s)
              f = Cast<to=1>(r) y = Add(f, p)"""
    report = compare(model_of(body)).report
    assert not report.taken
    assert "'v' cannot pass" in report.left[0].reason


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = Transpose(x) y = MatMul(x, t)", "no constant weights"),
        ("n = Neg(w) y = MatMul(x, n)", "computed by other nodes"),
        ("d = Cast<to=11>(x) p = MatMul(d, wide) y = Cast<to=1>(p)", "float64"),
        ('y = Einsum<equation="ij,jk->ik">(x, w)', "no pattern starts with Einsum"),
    ],
)
def test_a_graph_with_no_match_runs_in_one_session(body, reason, remainder):
    report = compare(model_of(body, wide=floats(8, 8, dtype=float))).report
    assert (len(report.taken), len(report.left), len(remainder)) == (0, 1, 1)
    assert reason in str(report)


def test_outputs_in_any_order_belong_to_the_caller():
    signature = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] z, float[n, 8] x, float[8] b, float[8] c)"
    model, feed = model_of("y = MatMul(x, w) z = Neg(y) c = Neg(b)", signature), {"x": floats(3, 8)}
    session, stock = compare(model), onnxruntime.InferenceSession(model.SerializeToString())
    for names in (["z", "y"], ["x"], ["b", "c", "z"], ("y",), [], None):
        for actual, expected in zip(session.run(names, feed), stock.run(names, feed), strict=True):
            np.testing.assert_allclose(actual, expected, 2e-5, 2e-5)
            assert not np.shares_memory(actual, feed["x"])
            actual.fill(np.nan)
    for ours, theirs in (
        (session.get_inputs(), stock.get_inputs()),
        (session.get_outputs(), stock.get_outputs()),
    ):
        assert [(x.name, x.shape, x.type) for x in ours] == [(x.name, x.shape, x.type) for x in theirs]


def test_feeds_may_be_lists_views_or_ort_values(remainder):
    session, x = OnnxSession(model_of("y = MatMul(x, w)")), floats(3, 8)
    expected = session.run(None, {"x": x})
    for feed in (x.tolist(), np.asfortranarray(x), onnxruntime.OrtValue.ortvalue_from_numpy(x)):
        assert_exact(session.run(None, {"x": feed}), expected)
    assert not remainder


def test_threads_share_a_session():
    session = OnnxSession(model_of("a = Abs(x) p = MatMul(a, w) y = Cos(p)"))
    feeds = [{"x": floats(1 + i % 5, 8)} for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert_exact(result, session.run(None, feed))


def test_idle_sessions_do_not_spin():
    session = OnnxSession(model_of("a = Erf(x) p = MatMul(a, w) y = Erf(p)"), threads=2)
    for step in session._program._steps[::2]:
        options = step._session.get_session_options()
        assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["q"], {"x": floats(1, 8)}, "'q': must be one of y"),
        ("y", {"x": floats(1, 8)}, "must be a list of names"),
        (None, [floats(1, 8)], "must map"),
        (None, {}, "lacks x"),
        (None, {"x": floats(1, 8), "z": 1}, "'z': must be one of x"),
        (None, {"x": np.ones((1, 8))}, "the type of x is 'float64'"),
        (None, {"x": None}, "the type of x"),
        (None, {"x": [[1], [1, 2]]}, "must be an array of float32"),
        (None, {"x": floats(8)}, "the shape of x"),
        (None, {"x": floats(1, 7)}, "the shape of x"),
    ],
)
def test_bad_calls(names, feeds, message):
    with pytest.raises(InvalidArgumentError, match=message):
        OnnxSession(model_of("y = MatMul(x, w)")).run(names, feeds)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = MatMul(r, w)", InvalidArgumentError, "node y: the shape of src"),
        ("y = Gemm(x, w, r)", InvalidArgumentError, "node y: the shape of C"),
        ("p = MatMul(x, w) y = Add(p, r)", InvalidArgumentError, "node p: .*broadcast"),
        ("s = Shape(r) y = Reshape(x, s)", ExecutionError, "Reshape"),
    ],
)
def test_shapes_that_fail_inside_the_graph(body, error, message):
    session = OnnxSession(model_of(body, "(float[] x, float[] r) => (float[] y)"))
    with pytest.raises(error, match=message):
        session.run(None, {"x": floats(3, 8), "r": floats(3, 7)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(nothing, w)", "'nothing', which nothing defines"),
        ("p = MatMul(y, w) y = Neg(p)", "cycle"),
        ("y = MatMul(x, w) y = Neg(x)", "twice"),
        ("d = Cast<to=11>(x) y = MatMul(d, w)", "'d' does not suit float32 weights"),
        ("y = Nonsense(x)", "Nonsense"),
        ("y = MatMul(x)", "refuses"),
    ],
)
def test_bad_graphs(body, message):
    with pytest.raises(InvalidArgumentError, match=message):
        OnnxSession(model_of(body))


def test_an_operator_that_onnx_runtime_lacks():
    with pytest.raises(UnsupportedError, match="Tanh"):
        OnnxSession(model_of("h = Cast<to=16>(x) t = Tanh(h) y = Cast<to=1>(t)"))


def test_bad_arguments(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("not a model")
    for path in (*(tmp_path / name for name in ("absent", "empty", "text", "")), None, 0, b"\xff"):
        with pytest.raises(InvalidArgumentError, match="path is"):
            OnnxSession(path)
    with pytest.raises(InvalidArgumentError, match="target is"):
        OnnxSession(model_of("y = Neg(x)"), "z80")


@pytest.mark.download
@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm(file, remainder):
    bench = runpy.run_path(ROOT / "bench/onnx_models.py")
    path = bench["download"](file)
    session = OnnxSession(path)
    difference, _, cosine = bench["accuracy"](onnxruntime.InferenceSession(path), session)
    assert cosine > 0.99
    assert file != "model" or difference < 1e-4
    operators = [op for ops in remainder for op in ops]
    assert len(session.report.taken) == 36
    assert sum(op in PRODUCTS for op in operators) == 12  # attention's
    assert file != "model" or "Erf" not in operators
