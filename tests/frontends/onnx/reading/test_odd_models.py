"""A model's names and its length are not trusted."""

import os
import sys

import numpy as np
import pytest
from graphs import OnnxSession, compare, model_of, onnx, onnxruntime
from support import floats, needs_kernels

from brgemm import BrgemmError

pytestmark = needs_kernels
WIDE = "(float[n, 32] x) => (float[] y)"


def assert_file_runs_as(path, model):
    feed = {"x": floats(2, 32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(OnnxSession(path).run(None, feed), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("tail", ["MatMul(h, c)", 'Einsum<equation="ij,jk->ik">(h, c)'])
def test_a_constant_whose_tensor_has_an_initializers_name(tail, tmp_path):
    model = model_of(f"h = MatMul(x, w) y = {tail}", WIDE, w=floats(32, 32))
    value = onnx.numpy_helper.from_array(floats(32, 32), "w")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=value))
    onnx.save(model, tmp_path / "m.onnx")
    assert_file_runs_as(tmp_path / "m.onnx", model)


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "y = Sin(x)"])
def test_an_output_that_is_listed_twice(body):
    session = compare(model_of(f"{body} z = Neg(y)", "(float[n, 8] x) => (float[] y, float[] y, float[] z)"))
    assert [output.name for output in session.get_outputs()] == ["y", "y", "z"]
    first, second, _ = session.run(None, {"x": floats(1, 8)})
    assert "Sin" in body or not np.shares_memory(first, second)


def test_a_name_like_our_own():
    model = model_of("a = Sin(x) p = MatMul(a, w) y = Cos(p)")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "brgemm.internal/run_options"
    compare(model)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("first", ["MatMul(x, w)", "Sin(x)"])
def test_a_folder_whose_name_is_not_utf8(first, external, tmp_path):
    model = model_of(f'h = {first} y = Einsum<equation="ij,jk->ik">(h, w)', WIDE, w=floats(32, 32))
    copy, folder = onnx.load_from_string(model.SerializeToString()), tmp_path / "plain"
    folder.mkdir()
    onnx.save(copy, folder / "m.onnx", save_as_external_data=external, location="data")
    assert_file_runs_as(folder.rename(tmp_path / os.fsdecode(b"caf\xe9")) / "m.onnx", model)


@pytest.mark.parametrize("axes", [[0, 0], [0, -3], [1, 0, 1]])
def test_squeeze_with_an_axis_named_twice(axes):
    model = model_of("p = MatMul(x, w) y = Squeeze(p, axes)", "(float[] x) => (float[] y)", axes=axes)
    compare(model, {"x": floats(1, 1, 8)})


@pytest.mark.parametrize("tail", ["Reshape(p, i)", "Slice(p, i, i, twice)"])
def test_what_only_numpy_would_accept_is_refused(tail):
    model = model_of(f"p = MatMul(x, w) y = {tail}", "(float[] x, int64[] i) => (float[] y)", twice=[0, 0])
    with pytest.raises(BrgemmError):
        OnnxSession(model).run(None, {"x": floats(2, 8), "i": [-2, 8]})


CHAINS = {
    "constants": ("c0 = Neg(b)", "c{j} = Neg(c{i}) x{j} = Add(x{i}, c{j})"),
    "large constants": ("c0 = Neg(large)", "c{j} = Neg(c{i}) x{j} = Add(x{i}, c{j})"),
    "constants that are left": ("c0 = Sin(b)", "c{j} = Sin(c{i}) x{j} = Mul(x{i}, c{j})"),
    "sizes": ("c0 = Shape(x0)", "c{j} = Identity(c{i}) x{j} = Reshape(x{i}, c{j})"),
    "weights": ("c0 = Identity(eye)", "c{j} = Transpose(c{i}) x{j} = MatMul(x{i}, c{j})"),
    "copies": ("c0 = Identity(x0)", "c{j} = Identity(c{i}) x{j} = Add(x{i}, c{j})"),
    "cuts": ("c0 = Neg(b)", "c{j} = Neg(c{i}) p{i} = MatMul(x{i}, eye) x{j} = Max(p{i}, c{j})"),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_opening_is_linear_in_a_chain_whose_every_link_is_read(chain):
    def calls_to_open(length):
        first, link = CHAINS[chain]
        links = " ".join(link.format(i=i, j=i + 1) for i in range(length))
        body = f"x0 = MatMul(x, w) {first} {links} y = Identity(x{length})"
        model = model_of(body, large=floats(200, 1, 8), eye=np.eye(8, dtype=np.float32))
        model.graph.output[0].type.tensor_type.ClearField("shape")
        if length == 40:
            assert compare(model, tolerance=1e-3, threads=1).report.taken
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            OnnxSession(model, threads=1)
        finally:
            sys.setprofile(None)
        return len(calls)

    short, middle, long = map(calls_to_open, (40, 70, 100))
    assert long - middle < 1.05 * (middle - short)
