"""OnnxSession's constants, cuts, feeds and errors."""

import gc
import runpy
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, ModuleType

import numpy as np
import pytest
from graphs import (
    PRODUCTS,
    OnnxSession,
    activated,
    compare,
    model_of,
    onnx,
    onnxruntime,
)
from support import ROOT, assert_exact, finish, floats, needs_kernels, start_python

from brgemm import ExecutionError, InvalidArgumentError, UnsupportedError

pytestmark = needs_kernels


def test_weights_from_constant_nodes(remainder):
    body = """c = Constant<value=float[2, 8] {1, 2, 3, 4, 5, 6, 7, 8, 8, 7, 6, 5, 4, 3, 2, 1}>()
              t = Transpose(c) i = Identity(t) y = MatMul(x, i)"""
    compare(model_of(body))
    assert not remainder


def test_shared_constants(remainder):
    body = "c = Abs(b) p = MatMul(x, w) q = Sub(p, c) r = MatMul(q, w) s = Sub(r, c) y = Gemm(s, w, c)"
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
    model, x = model_of("p = MatMul(x, w) y = Max(p, b)"), floats(3, 8)
    expected = compare(model).run(None, {"x": x})
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="d", size_threshold=0)
    assert_exact(OnnxSession(path).run(None, {"x": x}), expected)
    assert remainder[-1] == ["Max"]

    (links := tmp_path / "links").mkdir()  # as in Hugging Face's cache
    for name in ("m.onnx", "d"):
        (links / name).symlink_to(tmp_path / name)
    assert_exact(OnnxSession(links / "m.onnx").run(None, {"x": x}), expected)

    (tmp_path / "second name").hardlink_to(tmp_path / "d")
    assert_exact(OnnxSession(path).run(None, {"x": x}), expected)

    (tmp_path / "d").unlink()
    with pytest.raises(InvalidArgumentError, match="'w' cannot be read"):
        OnnxSession(path)


@pytest.mark.parametrize("location", ["../d", "{}/d", "link"])
@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "y = Max(x, w)"])
def test_external_data_outside_the_models_folder_is_refused(location, body, tmp_path):
    model = model_of(body)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="d", size_threshold=0)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path / "d")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidArgumentError, match="outside its folder"):
        OnnxSession(folder / "m.onnx")


@pytest.mark.parametrize("listed", ["", ", float[8, 2048] w"])
@pytest.mark.parametrize("external", [False, True])
def test_large_tensors_in_a_file(listed, external, tmp_path):
    """They are read one by one, and a session does not depend on the model's file once it is made."""
    body = "p = MatMul(x, w) s = Sin(p) y = MatMul(s, stack)"
    model = model_of(
        body, f"(float[n, 8] x{listed}) => (float[] y)", w=floats(8, 2048), stack=floats(2, 2048, 64) / 32
    )
    feed = {"x": floats(3, 8)}
    overriding = {**feed, "w": floats(8, 2048)} if listed else feed
    session = compare(model, feed, overriding, tolerance=2e-4)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=external)
    from_file = OnnxSession(path)
    path.write_bytes(bytes(path.stat().st_size))
    for feeds in (feed, overriding):
        assert_exact(from_file.run(None, feeds), session.run(None, feeds))


def test_a_truncated_file(tmp_path):
    data = model_of("y = MatMul(x, w)", w=floats(8, 2048)).SerializeToString()
    for length in (3, 4, 100, 5000, len(data) - 1):
        (path := tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(InvalidArgumentError, match="is not an ONNX model"):
            OnnxSession(path)


def test_weights_behind_a_long_chain(remainder):
    chain = " ".join(f"w{i + 1} = Identity(w{i}) x{i + 1} = Identity(x{i})" for i in range(1500))
    model = model_of(f"w0 = Identity(w) x0 = Identity(x) {chain} p = MatMul(x1500, w1500) y = Relu(p)")
    x, w = floats(3, 8), onnx.numpy_helper.to_array(model.graph.initializer[0])
    np.testing.assert_allclose(OnnxSession(model).run(None, {"x": x})[0], np.maximum(x @ w, 0), atol=1e-5)
    assert not remainder


def test_an_output_may_be_declared_with_the_wrong_rank():
    model = model_of(
        "s = Sin(x) p = MatMul(s, w) y = Max(p, s)", "(float[] x) => (float[a, b] s, float[a, b] y)"
    )
    assert compare(model, {"x": floats(2, 3, 8)}).report.taken


def test_a_session_keeps_neither_the_model_nor_its_weights():
    body = """s = Shape(x) r = Reshape(x, s) p = Gemm<alpha=0.5>(r, w, x) t = Sin(p) c = Transpose(w)
              q = MatMul(t, c) y = Relu(q)"""
    session = OnnxSession(model_of(body))
    seen, waiting = set(), [session]
    while waiting:
        if id(thing := waiting.pop()) not in seen and not isinstance(thing, type | ModuleType):
            seen.add(id(thing))
            assert type(thing).__name__ not in ("Graph", "Node", "ModelProto", "TensorProto", "NodeProto")
            assert not (isinstance(thing, np.ndarray) and thing.shape == (8, 8))
            waiting += thing.__closure__ or () if isinstance(thing, FunctionType) else gc.get_referents(thing)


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
        ("n = Abs(w) y = MatMul(x, n)", "computed by other nodes"),
        ("d = Cast<to=11>(x) p = MatMul(d, wide) y = Cast<to=1>(p)", "float64"),
        (
            'c = Constant<value=float[8] {1,2,3,4,5,6,7,8}>() y = Einsum<equation="ij,j->ij">(x, c)',
            "Einsum",
        ),
        ('y = com.microsoft.FusedGemm<activation="Softsign">(x, w)', "Softsign"),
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
        ("p = MatMul(x, w) y = Add(p, r)", InvalidArgumentError, "node y: .*broadcast"),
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
        ("d = Cast<to=11>(x) y = MatMul(d, w)", "bound to different types"),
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


def test_a_lack_of_kernels_is_not_silent(tmp_path):
    onnx.save(model_of("p = MatMul(x, w) y = Add(p, x)"), path := tmp_path / "m.onnx")
    code = f"print(brgemm.OnnxSession('{path}').run(None, {{'x': ones(2, 8)}})[0].shape)"
    without_compiler = "import sys; sys.modules['llvmlite'] = None"
    printed, complaints = finish(start_python(code, before=without_compiler, BRGEMM_CACHE_DIR=tmp_path))
    assert printed == "(2, 8)"
    assert complaints.count("FallbackWarning: ONNX Runtime runs the whole model") == 1


def test_the_example(capsys):
    runpy.run_path(ROOT / "examples/offload_onnx.py")
    assert "2 taken" in capsys.readouterr().out


@pytest.fixture
def bench():
    return runpy.run_path(ROOT / "bench/onnx_models.py")


@pytest.mark.download
@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm(file, bench, remainder):
    path = bench["download"](file)
    session = OnnxSession(path)
    difference, _, cosine = bench["accuracy"](onnxruntime.InferenceSession(path), session)
    assert cosine > 0.985  # quantised, stock has 0.994 with its own unoptimised results
    assert file != "model" or difference < 1e-4
    assert (session.report.share, remainder) == (1, [])


@pytest.mark.download
def test_a_cnn_and_a_voice(bench, tmp_path):
    for path, feeds in (bench["network"](tmp_path, "resnet18"), bench["piper"]()):
        difference, share = bench["agreement"](path, feeds)
        assert difference < 1e-3
        assert share > 0.95


@pytest.mark.download
def test_whisper_as_it_is_published(bench, remainder):
    """With and without the attention weights, which it lists among its outputs."""
    for path, feeds in bench["whisper"]().values():
        stock, session = onnxruntime.InferenceSession(path), OnnxSession(path)
        for names in (None, [stock.get_outputs()[0].name]):
            for ours, theirs in zip(session.run(names, feeds), stock.run(names, feeds), strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-3, 1e-3, strict=True)
        assert (session.report.share, remainder) == (1, [])
