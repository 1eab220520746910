"""`InnerProduct.lookup`, and the same operation on a plain table."""

import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import EVERYWHERE, X86, assert_exact, assert_same_bits, floats, ints, misaligned, needs_kernels
from test_quantized_weights import GGUF, in_format, random_gguf

from brgemm import InnerProduct, InvalidArgumentError
from brgemm.isa.formats import GROUPED
from brgemm.isa.targets import TARGETS
from brgemm.primitives.common.options import Options
from brgemm.primitives.weights.embedding import Embedding
from brgemm.primitives.weights.stored import Weights

CORES = ["spacemit-x60", *X86]


def check(layer, expected):
    every_row = np.arange(len(expected))[::-1]
    assert_exact(layer.lookup(every_row), expected[every_row])


@pytest.mark.parametrize("target", [*CORES, "numpy"])
def test_gguf_types(target):
    for kind in GGUF:
        wei, expected = random_gguf(kind, TARGETS[target].panel + 3, 1280)  # more blocks than lanes
        for compute in (None, "int8"):
            check(InnerProduct(wei, compute=compute, target=target), expected)


@needs_kernels
def test_grouped_formats():
    for format in GROUPED:
        wei, expected = in_format(format, 19, 3 * max(32, format.steps) - 5)
        check(InnerProduct(wei, compute="int8" if format.has_integers else None), expected)


@pytest.mark.parametrize("target", [*CORES, "numpy"])
def test_plain_types_in_each_layout(target):
    oc, ic = 2 * TARGETS[target].panel + 3, 45  # the last panel is closed up
    for impl in (None,) if target == "numpy" else ("packed", "direct", "dot"):
        for dtype in (np.float32, np.float16, bfloat16):
            wei = floats(oc, ic, dtype=dtype)
            check(InnerProduct(wei, floats(oc), activation="relu", impl=impl, target=target), wei)
    for dtype, zeros in ((np.int8, None), (np.uint8, None), (np.uint8, ints(oc, dtype=np.uint8))):
        wei, scale = ints(oc, ic, dtype=dtype), floats(oc)
        expected = (wei.astype(np.float32) - (0 if zeros is None else zeros[:, None])) * scale[:, None]
        check(InnerProduct(wei, scale=scale, wei_zero_point=zeros, target=target), expected)


@pytest.mark.fallback
def test_a_type_without_kernels():
    wei = floats(5, 3, 4, dtype=np.float64)
    check(InnerProduct(wei), wei.reshape(5, 12).astype(np.float32))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_indices_as_people_have_them(target):
    wei = floats(200, 9)
    layer, grid = InnerProduct(wei, target=target), np.arange(24).reshape(2, 3, 4) * 5
    forms = [grid.astype(type) for type in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4")]
    forms += [grid.T, grid[:, ::-2, 1:], misaligned(grid), grid.tolist(), grid.reshape(2, 1, 3, 1, 2, 1, 2)]
    forms += [np.uint8([199]), 7, np.int16(7), np.array(7), np.broadcast_to(3, (2, 2)), grid[:0], []]
    for indices in forms * 2:
        result = layer.lookup(indices)
        assert result.dtype == np.float32
        assert_exact(result, wei[np.asarray(indices, np.int64)])
    for out in (np.zeros((3, 4, 20), "f")[..., 2:11], np.zeros((3, 4, 9), "f", order="F")):
        assert layer.lookup(grid[1], out) is out
        assert_exact(out, wei[grid[1]])
    assert InnerProduct(wei[:, :0], target=target).lookup([1, 2]).shape == (2, 0)
    assert_exact(pickle.loads(pickle.dumps(layer)).lookup(3), wei[3])


def test_tensors():
    torch = pytest.importorskip("torch")
    wei = floats(20, 9)
    layer = InnerProduct(wei)
    for _ in range(2):
        assert torch.equal(layer.lookup(torch.tensor([[3, 1]])), torch.tensor(wei[None, [3, 1]]))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_bad_index_is_refused_before_anything_is_written(target):
    layer, out = InnerProduct(floats(200, 9), target=target), np.zeros((2, 9), np.float32)
    for type, bad in (("i1", -100), ("i4", -1), ("i8", 200), ("u1", 255), ("u8", 2**64 - 1), ("i8", 2**32)):
        layer.lookup(np.array([0, 1], type), out)  # which leaves a shortcut
        out[:] = 0
        with pytest.raises(InvalidArgumentError, match=f"indices is {bad}.*0 to 199"):
            layer.lookup(np.array([0, bad], type), out)
        assert not out.any()
    for bad in ([1.0], [True], "1", None, [2**70], np.broadcast_to(0, (2**20, 2**20))):
        with pytest.raises(InvalidArgumentError, match="indices"):
            layer.lookup(bad)
    with pytest.raises(InvalidArgumentError, match="indices"):
        InnerProduct(floats(0, 9), target=target).lookup([0])


@needs_kernels
def test_a_repeated_call_skips_the_checks(monkeypatch):
    wei = floats(50, 9)
    layer = InnerProduct(wei)
    layer.lookup(np.arange(6))
    monkeypatch.setattr(Embedding, "check", None)
    assert_exact(layer.lookup(np.arange(40)[::-6]), wei[39::-6])


@pytest.mark.parametrize("target", CORES)
def test_threads_and_slices(target, variant, short_slices):
    (wei, expected), indices = random_gguf("Q4_0", 37, 64), ints(5, 7, dtype=np.uint8) % 37
    layer = InnerProduct(wei, target=variant(target, tiny=True), threads=3)
    assert_exact(layer.lookup(indices), expected[indices])


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_table_in_place_with_indices_from_the_end(target):
    for table in (floats(7, 40), floats(14, 80)[::-2, ::2], floats(40, 7).T):
        gather = Embedding(Options.check(target=target), Weights.check(table), wraps=True)
        table[3] = 5
        assert_same_bits(gather.run((None, np.int8([-7, -1, 3]))), table[[-7, -1, 3]])
        with pytest.raises(InvalidArgumentError, match="-8"):
            gather.run((None, [-8]))
