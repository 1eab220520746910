"""Stretches become programs, for the shapes that come again."""

import os
import sys

import numpy as np
import pytest
from graphs import (
    OnnxSession,
    compare,
    fused,
    model_for,
    model_of,
    node_cases,
    onnx,
    onnxruntime,
    run_node_case,
)
from support import BOTH, finish, floats, ints, needs_kernels, start_python

from brgemm import ExecutionError, InvalidArgumentError
from brgemm.frontends.onnx.programs import stretches
from brgemm.frontends.onnx.reading import numpy_operators, stock
from brgemm.graph.running import Executable

pytestmark = needs_kernels


@pytest.fixture
def builds(monkeypatch):
    """Each program that is made."""
    made, make = [], Executable.__init__
    monkeypatch.setattr(Executable, "__init__", lambda self, *given: make(self, *given) or made.append(self))
    return made


def calls_in(function, *arguments):
    """Of Python's functions and of built-in ones."""
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def stack_of(layers):
    layer = """s{i} = Shape(v{i}) p{i} = MatMul(v{i}, w) r{i} = Reshape(p{i}, s{i}) a{i} = Add(r{i}, v{i})
               v{j} = LayerNormalization(a{i}, b)"""
    body = " ".join(layer.format(i=i, j=i + 1) for i in range(layers))
    return model_of(f"v0 = Identity(x) {body} y = Identity(v{layers})")


def test_a_repeated_shape_runs_no_python_for_each_layer():
    def calls(layers):
        feed = {"x": floats(3, 8)}
        return calls_in(compare(stack_of(layers), feed, feed, tolerance=1e-3).run, None, feed)

    assert calls(2) == calls(9)


def test_a_shape_is_built_when_it_comes_again(builds):
    session = OnnxSession(stack_of(2))
    counts = []
    for rows in (1, 2, 3, 4, 2, 1, 2, 5, 5, 5):
        session.run(None, {"x": floats(rows, 8)})
        counts.append(len(builds))
    assert counts == [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]


def test_many_shapes_in_turn_earn_their_programs(builds, monkeypatch):
    monkeypatch.setattr(stretches, "FREE_BUILDS", 2)
    feeds = [{"x": floats(rows, 8)} for rows in range(40, 60)]
    compare(stack_of(1), *feeds, *feeds, tolerance=1e-4)
    assert 2 < len(builds) <= 2 + 4 * len(feeds) / stretches.WALKS_A_BUILD


def decoder(layers):
    """As Whisper is exported: with its heads merged into the batch, and its weights among the outputs."""
    layer = """n{i} = LayerNormalization(h{i}, b) q{i} = MatMul(n{i}, w) k{i} = MatMul(n{i}, w2)
        qs{i} = Reshape(q{i}, split) qt{i} = Transpose<perm=[0, 2, 1, 3]>(qs{i})
        ks{i} = Reshape(k{i}, split) kt{i} = Transpose<perm=[0, 2, 1, 3]>(ks{i})
        present{i} = Concat<axis=2>(past{i}, kt{i}) qm{i} = Reshape(qt{i}, merged)
        vm{i} = Reshape(present{i}, merged) km{i} = Transpose<perm=[0, 2, 1]>(vm{i})
        s{i} = MatMul(qm{i}, km{i}) size{i} = Shape<start=1, end=2>(vm{i})
        four{i} = Concat<axis=0>(lead, size{i}) three{i} = Concat<axis=0>(heads, size{i})
        p{i} = Softmax(s{i}) weights{i} = Reshape(p{i}, four{i}) pm{i} = Reshape(weights{i}, three{i})
        a{i} = MatMul(pm{i}, vm{i}) j{i} = Reshape(a{i}, joined) o{i} = MatMul(j{i}, w) r{i} = Add(o{i}, h{i})
        u{i} = MatMul(r{i}, w2) g{i} = Relu(u{i}) d{i} = MatMul(g{i}, w) h{j} = Add(d{i}, r{i})"""
    start = """length = Shape<start=2, end=3>(past0) next = Add(length, one)
               position = Slice(table, length, next) h0 = Add(x, position)"""
    body = " ".join(
        [start, *(layer.format(i=i, j=i + 1) for i in range(layers)), f"y = MatMul(h{layers}, w)"]
    )
    feed = {"x": floats(1, 1, 8), **{f"past{i}": floats(1, 2, 1, 4) for i in range(layers)}}
    outputs = ["y", *(f"{name}{i}" for name in ("present", "weights") for i in range(layers))]
    sizes = {"split": [1, -1, 2, 4], "merged": [2, -1, 4], "lead": [1, 2, 1], "heads": [2, 1], "one": [1]}
    weights = {"w": floats(8, 8) / 3, "w2": floats(8, 8) / 3, "table": floats(64, 8)}
    return model_for(body, feed, ", ".join(outputs), joined=[1, 1, 8], **weights, **sizes), feed, outputs


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_growing_past_builds_nothing_anew(with_weights, builds, remainder):
    model, first, outputs = decoder(2)
    names = outputs if with_weights else outputs[:3]
    session, theirs = OnnxSession(model), onnxruntime.InferenceSession(model.SerializeToString())
    counts = []
    for _ in range(2):  # the second sequence meets every length again
        feed = dict(first)
        for _ in range(20):
            feed["x"] = floats(1, 1, 8)
            results = session.run(names, feed)
            for actual, expected in zip(results, theirs.run(names, feed), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)
            feed["past0"], feed["past1"] = results[1:3]
            counts.append(len(builds))
    assert counts[4] == counts[-1] == 1 + 3  # the first shape, and what lies round the two attentions
    assert sum("attention" in row.what for row in session.report.taken) == 2
    assert (session.report.share, remainder) == (1, [])


BRANCHES = """y, z = If<
    then_branch=t() => (float[] a, float[] o) { o = Identity(x) p = MatMul(x, w) a = Add(p, h) },
    else_branch=e() => (float[] c, float[] k) <float[1] two = {2}> {
        t = Transpose(w) p = MatMul(h, t) c = Mul(p, two) k = MatMul(c, w) }>(go)"""


def choices(rows=3):
    return [{"x": floats(rows, 8), "go": np.array([go])} for go in (True, False)]


@pytest.mark.parametrize("target", BOTH)
def test_both_branches_of_an_if_are_taken(target, remainder):
    model = model_for(f"h = MatMul(x, w) {BRANCHES}", choices()[0], "y, z")
    session = compare(model, *choices(), *choices(1), tolerance=1e-4, target=target)
    assert (len(session.report.taken), session.report.share, remainder) == (4, 1, [])
    assert session.report.nbytes == 2 * OnnxSession(model_of("y = MatMul(x, w)"), target).report.nbytes
    feed = choices()[0]
    assert not np.shares_memory(session.run(["z"], feed)[0], feed["x"])
    with pytest.raises(ExecutionError, match="its condition has 2 elements"):
        session.run(None, {**feed, "go": np.array([True, True])})


def test_branches_may_nest_have_cuts_and_use_one_name_for_two_constants(remainder):
    def branch(result, number, tail):
        weights = ", ".join([str(number)] * 8)
        return f"""g() => (float[] {result}) {{ c = Constant<value=float[8, 1] {{{weights}}}>()
                   p = MatMul(x, c) {result} = {tail}(p) }}"""

    inner = f"If<then_branch={branch('a', 1, 'Sin')}, else_branch={branch('d', 2, 'Neg')}>(again)"
    body = (
        f"y = If<then_branch=t() => (float[] i) {{ i = {inner} }}, else_branch={branch('e', 3, 'Neg')}>(go)"
    )
    feeds = [{**feed, "again": np.array(again)} for feed in choices() for again in (True, False)]
    report = compare(model_for(body, feeds[0]), *feeds).report
    assert (len(report.taken), [cut.what for cut in report.cuts], remainder) == (3, ["Sin"], [["Sin"]])


def test_the_report_shows_the_cuts_and_what_was_not_fused():
    body = """p = MatMul(x, w) r = Relu(p) a = Add(r, p) q = MatMul(a, w) e = Add(q, x) t = Tanh(e)
              s = Sin(t) c = Cos(s) y = MatMul(c, w)"""
    session = compare(model_of(body), tolerance=1e-4)
    report = session.report
    assert fused(session) == ["add"]
    assert [(cut.name, cut.what) for cut in report.cuts] == [("s", "Sin, Cos")]
    reasons = {row.name: row.reason for row in report.unfused}
    assert reasons["p"] == "Relu r is apart, since Add a also reads its input"
    assert "past its activation" in reasons["t"]
    assert 0 < report.time_in_cuts <= 1
    assert "1 cut, with" in str(report)


def test_numpys_work_on_the_feeds_does_not_part_a_program(builds):
    body = """p = MatMul(x, w) u = Unsqueeze(keep, last) f = Cast<to=1>(u) m = Mul(p, f)
              e = Gather(table, keep) a = Add(m, e) y = MatMul(a, w)"""
    feed = {"x": floats(3, 8), "keep": np.array([1, 0, 1])}
    session = compare(
        model_for(body, feed, last=[-1], table=floats(2, 8)), feed, {**feed, "keep": feed["keep"] ^ 1}
    )
    assert len(builds) == 1
    with pytest.raises(InvalidArgumentError, match="node e"):
        session.run(None, {**feed, "keep": np.array([1, 2, 1])})


def test_a_mask_that_each_layer_makes_is_made_once(monkeypatch):
    layer = """c{i} = Constant<value_float={filler}>() m{i} = Where(seen, zero, c{i}) p{i} = MatMul(v{i}, w)
               v{j} = Add(p{i}, m{i})"""
    body = " ".join(layer.format(i=i, j=i + 1, filler=x) for i, x in enumerate([-1.0, -1.0, -2.0, -1.0]))
    feed, made = {"v0": floats(3, 8), "seen": floats(3, 8) > 0}, []
    where = numpy_operators.elementwise(lambda *operands: made.append(None) or np.where(*operands))
    monkeypatch.setitem(numpy_operators.OPERATORS, "Where", where)
    compare(model_for(body, feed, "v4", zero=0.0), feed, tolerance=1e-3)
    assert len(made) == 2 * 2  # in two runs


def test_a_chain_of_views_too_long_for_a_program():
    chain = " ".join(f"v{i + 1} = Transpose(v{i})" for i in range(1500))
    model = model_of(f"v0 = MatMul(x, w) {chain} y = MatMul(v1500, w)")
    x, w = floats(3, 8), onnx.numpy_helper.to_array(model.graph.initializer[0])
    np.testing.assert_allclose(OnnxSession(model).run(None, {"x": x})[0], x @ w @ w, atol=1e-4)


def test_a_rotary_table_needs_no_session(remainder):
    body = "s = Sin(x) c = Cos(x) p = MatMul(s, w) y = Mul(p, c)"
    compare(model_of(body))
    assert not remainder


def test_a_program_is_made_for_the_sizes_that_it_reads():
    """Those of `other` reach the second stretch as numbers, in an array whose shape stays the same."""
    body = """a = MatMul(x, w) p = MatMul(a, w) s = Sin(p) n = Sin(other) z = Max(n, n) to = Shape(z)
              q = MatMul(s, w) r = Reshape(q, to) y = Add(r, r) fed = Reshape(y, sizes)"""
    x = floats(3, 8)
    feeds = [{"x": x, "other": floats(*shape), "sizes": np.array(shape[::-1])} for shape in ((4, 6), (2, 12))]
    compare(model_for(body, feeds[0], "y, fed"), *feeds, *feeds[:1] * 3, *feeds[1:] * 3, tolerance=1e-4)


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_zero_point_may_change_between_runs_of_a_program(dtype, target, builds):
    w, x = ints(40, 8, dtype=np.int8), ints(3, 40, dtype=dtype)
    feed = {"x": x, "z": np.array(0, dtype)}
    model = model_for("i = MatMulInteger(x, w, z) f = Cast<to=1>(i) y = Add(f, f)", feed, w=w)
    session = OnnxSession(model, target)
    for zero in (0, np.iinfo(dtype).max, np.iinfo(dtype).min, 7):
        (y,) = session.run(None, {"x": x, "z": np.array(zero, dtype)})
        np.testing.assert_array_equal(y, 2 * (x.astype(int) - zero) @ w)
    assert [step.reason for program in builds for step in program.explain().steps if step.reason] == []
    assert len(builds) == 1


@pytest.mark.parametrize("between", ["Sin({})", 'Einsum<equation="ij,bjk->ik">({}, large)'])
def test_one_pool_has_the_threads(between, tmp_path):
    body = f"p = MatMul(x, w) c = {between.format('p')} q = MatMul(c, w) y = {between.format('q')}"
    model = model_of(body, "(float[n, 256] x) => (float[] y)", w=floats(256, 256), large=floats(3, 256, 256))
    onnx.save(model, path := tmp_path / "m.onnx")
    code = f"""import os, onnxruntime
before = len(os.listdir("/proc/self/task"))
session = brgemm.OnnxSession({os.fspath(path)!r}, threads=3)
session.run(None, {{"x": ones(512, 256)}})
print(len(os.listdir("/proc/self/task")) - before, "has the threads" in str(session.report))"""
    printed, _ = finish(start_python(code))
    assert printed == f"2 {'Einsum' in between}"


def test_without_onnx_runtime(tmp_path):
    attention = "t = Transpose(x) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, x) y = com.microsoft.Gelu(a)"
    bodies = [attention, "y = Relu(x)", "p = MatMul(x, w) s = Sin(p) y = com.microsoft.Rfft(s)"]
    for number, body in enumerate([*bodies, "s = Sin(b) p = MatMul(x, w) y = Mul(p, s)"]):
        onnx.save(model_of(body), tmp_path / f"{number}.onnx")
    code = f"""
for number in range(4):
    try:
        session = brgemm.OnnxSession(f"{tmp_path}/{{number}}.onnx", providers=["CPUExecutionProvider"])
        print(round(float(session.run(None, {{"x": ones(2, 8)}})[0][0, 0]), 4))
    except brgemm.UnsupportedError as error:
        print(error)"""
    printed, _ = finish(start_python(code, before="import sys; sys.modules['onnxruntime'] = None"))
    needed = "onnxruntime is not installed, and is needed for"
    assert printed.splitlines() == ["0.8413", "1.0", f"{needed} Sin s, Rfft y", f"{needed} Sin s"]


BETWEEN_LAYERS = "add sub mul div neg concat split slice expand clip hardswish hardsigmoid prelu softmax if"


def is_of_floats(case):
    return case.model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("case", node_cases(*BETWEEN_LAYERS.split(), only=is_of_floats))
def test_onnx_node_case(case, remainder, monkeypatch):
    """As if there were no ONNX Runtime, which would get a model with no layer whole."""
    monkeypatch.setattr(stock, "knows", lambda opset=0: False)
    run_node_case(case, fed=1 if "clip" in case.name else 9)
    assert not remainder or case.name == "test_clip_min_greater_than_max"
