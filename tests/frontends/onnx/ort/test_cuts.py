"""Threads and memory do not grow with the cuts, and NumPy keeps the cuts few."""

import os

import numpy as np
import pytest
from graphs import OnnxSession, as_array, compare, model_of, node_cases, onnxruntime
from support import floats, needs_kernels

from brgemm import ExecutionError, InvalidArgumentError
from brgemm.frontends.onnx.ort.sessions import MOST_ALONE
from brgemm.frontends.onnx.reading import numpy_operators
from brgemm.frontends.onnx.reading.model import NUMERIC
from brgemm.frontends.onnx.reading.node import Node

pytestmark = needs_kernels


def alternating(between, count, **keywords):
    layers = " ".join(f"p{i} = MatMul(v{i}, w) {between.format(i=i, j=i + 1)}" for i in range(count))
    body = f"v0 = Identity(x) {layers} y = Identity(v{count})"
    return model_of(body, w=floats(8, 8) / 3, stack=floats(2, 8, 8) / 4, **keywords)


EINSUM = 'Einsum<equation="ij,bjk->bik">'
HEAVY = f"h{{i}} = {EINSUM}(p{{i}}, stack) v{{j}} = ReduceSum<axes=[0], keepdims=0>(h{{i}})"


@pytest.mark.parametrize(
    ("between", "pools"), [("v{j} = LogSoftmax(p{i})", 0), (HEAVY, 1)], ids=["light", "heavy"]
)
def test_there_is_one_pool_at_most(between, pools, remainder):
    model, feed = alternating(between, 12, opset=12), {"x": floats(3, 8)}
    compare(model, threads=4)
    assert len(remainder) == (1 if pools else MOST_ALONE + 1)
    before = set(os.listdir("/proc/self/task"))
    session = OnnxSession(model, threads=4)
    session.run(None, feed)
    assert len(set(os.listdir("/proc/self/task")) - before) == 3 * pools


def test_only_a_pool_has_an_arena_and_it_does_not_spin(monkeypatch):
    opened, stock = [], onnxruntime.InferenceSession

    def record(model, options, **keywords):
        spins = options.get_session_config_entry("session.intra_op.allow_spinning")
        opened.append((options.intra_op_num_threads, options.enable_cpu_mem_arena, spins))
        return stock(model, options, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record)
    OnnxSession(alternating(f"{HEAVY} s{{j}} = Sin(x)", 3, opset=12), threads=2)
    OnnxSession(alternating("v{j} = Sin(p{i})", 2), threads=2)
    assert opened == [(2, True, "0"), (1, False, "0"), (1, False, "0")]


@pytest.mark.parametrize("opset", [9, 12])
def test_heavy_cuts_of_different_types_share_a_session(opset, remainder):
    def wide(y, x, weights):
        return f"{y}1 = Cast<to=11>({x}) {y}2 = MatMul({y}1, {weights}) {y} = Cast<to=1>({y}2)"

    body = f"""{wide("a", "x", "stack")} i = ArgMax<axis=2>(a) p = MatMul(a, w) {wide("c", "p", "large")}
               f = Cast<to=1>(i) d = Max(c, f) e = Less(p, a) q = MatMul(d, back) {wide("g", "q", "stack")}
               k = Cast<to=1>(e) y = Max(g, k)"""
    constants = {"stack": floats(2, 8, 8, dtype=float), "large": floats(2, 8, 300, dtype=float)}
    signature = "(float[n, 8] x) => (float[] y, int64[] i)"
    model = model_of(body, signature, opset=opset, back=floats(300, 8) / 99, **constants)
    assert len(compare(model, threads=2, tolerance=2e-4).report.taken) == 2
    assert len(remainder) == (1 if opset > 10 else 3)


def test_the_share_is_of_the_multiply_adds_once_there_has_been_a_run():
    session = OnnxSession(
        model_of(
            "p = MatMul(x, w) d = Cast<to=11>(p) t = Transpose(d) y = MatMul(d, t)",
            "(float[n, 8] x) => (double[] y)",
        )
    )
    assert (session.report.share, session.report.share_of) == (1, "weights")
    session.run(None, {"x": floats(24, 8)})
    assert (session.report.share, session.report.share_of) == (8 / (8 + 24), "multiply-adds")


def test_shape_arithmetic_needs_no_session_and_follows_the_shapes(remainder):
    body = """p = MatMul(x, w) s = Shape(p) n = Gather(s, zero) u = Unsqueeze(n, first)
              to = Concat<axis=0>(u, rest) r = Reshape(p, to) t = Transpose<perm=[1, 0, 2]>(r)
              y = MatMul(t, small)"""
    numbers = {"zero": np.int64(0), "first": np.array([0]), "rest": np.array([2, 4])}
    model = model_of(
        body, "(float[n, 8] x) => (float[] y, int64[] to, float[] t)", small=floats(4, 4), **numbers
    )
    session = compare(model, *({"x": floats(rows, 8)} for rows in (3, 3, 5, 0)))
    assert not remainder
    for _ in range(2):
        _, to, t = session.run(None, {"x": floats(3, 8)})
        assert to.tolist() == [3, 2, 4]
        assert t.flags.c_contiguous
        to.fill(0)


@pytest.mark.parametrize(
    ("tail", "error"), [("y = Reshape(p, i)", ExecutionError), ("y = Gather(p, i)", InvalidArgumentError)]
)
def test_a_numpy_operator_fails_as_onnx_runtime_does(tail, error, remainder):
    session = OnnxSession(model_of(f"p = MatMul(x, w) {tail}", "(float[n, 8] x, int64[1] i) => (float[] y)"))
    with pytest.raises(error, match="node y"):
        session.run(None, {"x": floats(3, 8), "i": [7]})
    assert not remainder


def is_numeric(case):
    graph = case.model.graph
    return all(value.type.tensor_type.elem_type in NUMERIC for value in (*graph.input, *graph.output))


@pytest.mark.parametrize(
    "case", node_cases(*(op.lower() for op in numpy_operators.OPERATORS if op != "Cast"), only=is_numeric)
)
def test_a_numpy_operator_passes_onnxs_node_cases(case):
    graph = case.model.graph
    node, (inputs, outputs) = Node(graph.node[0]), case.data_sets[0]
    values = {"": None, **{value.name: as_array(x) for value, x in zip(graph.input, inputs, strict=True)}}
    results = numpy_operators.OPERATORS[node.op](node)(*(values[name] for name in node.inputs))
    for actual, expected in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
        assert type(actual) is np.ndarray
        assert not any(actual is x for x in values.values())
        np.testing.assert_allclose(actual, as_array(expected), case.rtol, case.atol, strict=True)
