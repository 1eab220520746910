"""Repeated calls, and calls with a new number of rows, skip Python's checks and nothing else."""

import sys

import numpy as np
import pytest
from support import assert_exact, ints, needs_kernels, operands, product, wide

import brgemm
from brgemm import InnerProduct, InvalidArgumentError, inner_product, matmul, tables
from brgemm.primitives.common import operation
from brgemm.primitives.gemm.problem import row_class

pytestmark = needs_kernels


def python_calls(call):
    """The library's functions that a call enters, and its result."""
    entered = []

    def watch(frame, event, _):
        if event == "call" and "brgemm" in frame.f_globals["__name__"]:
            entered.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        return entered, call()
    finally:
        sys.setprofile(None)


@pytest.fixture(params=["layer", "inner_product", "matmul"])
def entry(request):
    """A function of src, and its weights."""
    wei = ints(37, 19)
    layer = InnerProduct(wei, threads=1)
    return {
        "layer": layer,
        "inner_product": lambda src, out=None: inner_product(src, wei, out=out, threads=1),
        "matmul": lambda src, out=None: matmul(src, wei.T, out, threads=1),
    }[request.param], wei


@pytest.mark.parametrize(
    "shapes", [[(33,), (64,), (47,)], [(1, 65), (1, 100)], [(3, 6), (2, 16), (5, 5)]], ids=str
)
def test_one_shortcut_serves_a_class_of_rows(shapes, entry):
    call, wei = entry
    for given_out in (False, True):
        for index, shape in enumerate(shapes):
            src, out = ints(*shape, 19), np.empty((*shape, 37), np.float32) if given_out else None
            entered, result = python_calls(lambda: call(src, out))  # noqa: B023
            assert_exact(result, product(src, wei))
            assert index == 0 or len(entered) <= 2, entered


def test_classes_cover_every_count_once_and_are_few():
    for tile_rows in (1, 4, 6, 12):
        classes = {row_class(mb, tile_rows) for mb in range(1, 4097)}
        assert sorted(mb for rows in classes for mb in rows) == list(range(1, 4097))
        assert len(classes) <= 14


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("target", ["spacemit-x60", brgemm.host().name])
def test_every_count_of_rows_is_right(target, threads, variant):
    (src, wei, bias), name = operands(70, 70, 45), variant(target, tiny=True)
    layer, expected = InnerProduct(wei, bias, target=name, threads=threads), product(src, wei, bias)
    for mb in range(1, 71):
        frame = np.full((mb + 1, 45), 7777, np.float32)
        layer(src[:mb], frame[:mb], add=expected[:mb].astype(np.float32))
        assert_exact(frame, [*2 * expected[:mb], [7777] * 45], f"mb{mb}")


def test_other_sizes_must_still_agree():
    src, wei, _ = operands(60, 19, 37)
    layer, sides = InnerProduct(wei), ints(60, 37)
    layer(src[:40], sides[:40].copy(), add=sides[:40])
    for out, add in ((sides[:41].copy(), sides[:40]), (sides[:40].copy(), sides[:41])):
        with pytest.raises(InvalidArgumentError, match="shape"):
            layer(src[:40], out, add=add)
    assert_exact(layer(src[:40], sides[:40].copy(), add=sides[:1]), product(src[:40], wei) + sides[:1])


def test_leading_axes_must_still_be_one_run_of_rows():
    src, wei = ints(4, 9, 19), ints(37, 19)
    layer = InnerProduct(wei)
    for x in (src, src[:, :8], src[::-1], src[:, ::-1][::-1]):
        assert_exact(layer(x), product(x, wei))


def test_stacks_of_matrices_share_a_shortcut_within_a_class():
    a, b = ints(2, 3, 64, 19), ints(3, 19, 21)
    matmul(a[:, :, :33].copy(), b, threads=1)
    entered, result = python_calls(lambda: matmul(a, b, threads=1))
    assert_exact(result, wide(a) @ wide(b))
    assert len(entered) <= 2


def test_a_result_with_channels_last_comes_from_a_shortcut_too():
    src = ints(2, 5, 6, 3).transpose(0, 3, 1, 2)
    conv = brgemm.Convolution(ints(4, 3, 3, 3), threads=1)
    conv(src)
    entered, result = python_calls(lambda: conv(src))
    assert entered == ["__call__"]
    assert result.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_exact(result, conv(src.copy()))


def test_a_layer_keeps_its_shortcuts_however_many_plans_the_process_makes(monkeypatch):
    src, wei, _ = operands(40, 19, 37)
    layer = InnerProduct(wei, threads=1)
    layer(src)
    monkeypatch.setattr(tables, "MOST_KEYS", 1)
    operation._jobs.clear()
    inner_product(src, wei[:5])
    assert python_calls(lambda: layer(src[:35]))[0] == ["__call__"]


def test_the_target_setting_is_part_of_a_shortcut(monkeypatch):
    src, wei, _ = operands(3, 19, 37)
    inner_product(src, wei)
    monkeypatch.setenv("BRGEMM_TARGET", "no such target")
    with pytest.raises(InvalidArgumentError, match="BRGEMM_TARGET"):
        inner_product(src, wei)


def test_a_calls_own_zero_point_does_not_excuse_the_layers():
    src, wei = ints(3, 19, dtype=np.int8), ints(37, 19, dtype=np.int8)
    layer = InnerProduct(wei, src_zero_point=200)
    for _ in range(2):
        assert_exact(layer(src, src_zero_point=np.int8(5)), product(wide(src) - 5, wei))
    with pytest.raises(InvalidArgumentError, match="src_zero_point"):
        layer(src)


def test_a_calls_own_zero_point_is_checked_for_overflow():
    src, wei = np.zeros((1, 70_000), np.int8), np.zeros((1, 70_000), np.int8)
    layer = InnerProduct(wei)
    for _ in range(2):
        layer(src, src_zero_point=np.int8(1))
    with pytest.raises(InvalidArgumentError, match="overflow"):
        layer(src, src_zero_point=np.int8(127))


def test_shortcuts_keep_no_reference_and_lose_none():
    src, wei, _ = operands(3, 19, 19)
    layer, out = InnerProduct(wei), np.empty_like(src)

    def counts():
        for _ in range(50):
            layer(src, out), layer(src), layer(out, out)
        return [sys.getrefcount(x) for x in (src, out, src.dtype)]

    assert counts() == counts()
    assert sys.getrefcount(layer(src)) == sys.getrefcount(src.copy())


def test_a_result_too_large_for_memory_is_a_memory_error():
    layer = InnerProduct(ints(1024, 1), threads=1)
    with pytest.raises(MemoryError):
        layer(np.broadcast_to(np.float32(1), (2**45, 1)))
