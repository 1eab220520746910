"""The AVX-512 back end. QEMU cannot run it, so on other CPUs its kernels are only compiled and read."""

import pickle
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import ACTIVATIONS, IMPLS, assert_exact, assert_within, floats, ints, operands, product, wide

import brgemm
from brgemm import InnerProduct, inner_product
from brgemm.isa.avx512 import VNNI
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.isa.targets import TARGETS
from brgemm.jit import compiler
from brgemm.primitives.gemm.arrange import layer_panels
from brgemm.primitives.gemm.plan import make_plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.layout import block_panels
from brgemm.runtime import selection

PLAIN = TARGETS["avx512"]
ROWS, PANEL, LANES = PLAIN.tuning.rows, PLAIN.panel, PLAIN.isa.lanes
STACK_VECTOR = re.compile(r"[yz]mm\d+.*\(%r[sb]p\)|\(%rsp\).*[yz]mm\d")


def hot_loop(problem, target):
    """The longest run of instructions in the problem's tallest kernel."""
    kernel = next(iter(make_plan(problem, target, None, 1).kernels.values()))
    return max(re.split(r"^\.LBB\w+:", compiler.assembly(kernel, target.isa), flags=re.MULTILINE), key=len)


@pytest.mark.parametrize("mb", [1, 2, 256])
@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize(
    ("src", "weights"), [("float32", "float32"), ("float32", "float16"), ("uint8", "int8"), ("int8", "uint8")]
)
def test_hot_loops_use_whole_registers_and_do_not_spill(src, weights, vnni, mb):
    target = PLAIN.extended({VNNI} if vnni else set())
    layouts = (layer_panels(target, weights, weights, None, zero_points=False),)
    loop = hot_loop(Problem(mb, 1024, 1024, src=src, weights=weights, layouts=layouts), target)
    assert re.search(rf"{'vfmadd' if src == 'float32' else 'vpdpbusd' if vnni else 'vpmaddwd'}.*zmm", loop)
    assert not STACK_VECTOR.search(loop)
    assert vnni or "vpdp" not in loop


@pytest.mark.parametrize("mb", [1, 256])
@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize("format", ["int4-g32-float16", "int8-g32-float16"])
def test_block_sums_do_not_spill(format, vnni, mb):
    target = PLAIN.extended({VNNI} if vnni else set())
    layouts = (block_panels(target, BLOCK_FORMATS[format], "int8"),)
    loop = hot_loop(
        Problem(mb, 1024, 1024, weights=f"quantized-{format[:4]}", layouts=layouts, compute="int8"), target
    )
    assert re.search(rf"{'vpdpbusd' if vnni else 'vpmaddubsw'}.*zmm", loop)
    assert not STACK_VECTOR.search(loop)


@pytest.fixture(params=["plain", "vnni"])
def target(request, variant):
    extensions = PLAIN.extensions | ({VNNI} if request.param == "vnni" else set())
    try:
        selection.check_runnable(replace(PLAIN, isa=replace(PLAIN.isa, extensions=extensions)))
    except brgemm.UnsupportedError:
        pytest.skip(f"this CPU lacks AVX-512{' VNNI' if VNNI in extensions else ''}, and QEMU cannot run it")
    return variant("avx512", extensions=extensions)


@pytest.mark.parametrize("impl", IMPLS)
def test_float32_with_every_kind_of_tail(impl, target):
    for mb, ic, oc in [(1, 37, 2 * PANEL + LANES), (2 * ROWS + 1, 149, PANEL + 2 * LANES + 5), (3, 1, 1)]:
        (src, wei, bias), frame = operands(mb, ic, oc), np.full((mb, oc + 1), 7777, np.float32)
        inner_product(src, wei, bias, out=frame[:, :oc], target=target, impl=impl, threads=1)
        assert_exact(frame, np.c_[product(src, wei, bias), [7777] * mb])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_layer_with_its_epilogue(dtype, target):
    src, wei, bias = operands(ROWS + 2, 35, PANEL + 3)
    layer = InnerProduct((wei / 8).astype(dtype), bias, target=target, activation="gelu", threads=1)
    expected = ACTIVATIONS["gelu"](product(src, wei / 8, bias))
    rounding = max(2e-6, float(ml_dtypes.finfo(dtype).eps))
    for rows in (1, len(src)):
        assert_within(
            layer(src[:rows].astype(dtype)), expected[:rows], rounding * np.maximum(1, abs(expected[:rows]))
        )


@pytest.mark.parametrize(("src_zero", "wei_zero"), [(0, 0), (3, 0), (0, 100), (3, 100)])
@pytest.mark.parametrize(("src_type", "wei_type"), [("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")])
def test_integers_are_exact(src_type, wei_type, src_zero, wei_zero, target):
    for ic in (131, 132):  # rows of src that end inside a word are packed
        src, wei = ints(64, ic, dtype=src_type), ints(PANEL + LANES + 5, ic, dtype=wei_type)
        src[0], src[1] = np.iinfo(src_type).max, np.iinfo(src_type).min
        wei[0], wei[1] = np.iinfo(wei_type).min, np.iinfo(wei_type).max
        bias = ints(len(wei), dtype="i4") if ic % 2 else None
        options = {"target": target, "threads": 1, "src_zero_point": src_zero, "wei_zero_point": wei_zero}
        layer = InnerProduct(wei, bias, **options)
        expected = product(wide(src) - src_zero, wide(wei) - wei_zero, bias)
        assert_exact(layer(src), expected)
        assert_exact(layer(src[:1]), expected[:1])
        assert_exact(pickle.loads(pickle.dumps(layer))(src), expected)
        assert_exact(inner_product(src, wei, bias, **options), expected)


@pytest.mark.parametrize("other", ["avx2", "rvv256", "numpy"])
@pytest.mark.parametrize("dtype", ["f4", "i1", "u1"])
def test_saved_layers_cross_to_other_targets_and_back(dtype, other, target, tmp_path):
    src, wei = ints(5, 37, dtype=dtype), ints(PANEL + 3, 37, dtype=dtype)
    for saver, loader in [(target, other), (other, target)]:
        InnerProduct(wei, target=saver).save(tmp_path / saver)
        assert_exact(InnerProduct.load(tmp_path / saver, target=loader)(src), product(src, wei))


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantised_weights(quantize, compute, target):
    src, wei, _ = operands(11, 100, LANES + 5, floats)
    layer = InnerProduct(wei, quantize=quantize, compute=compute, target=target, threads=1)
    assert_exact(layer.dequantize(), InnerProduct(wei, quantize=quantize, target="numpy").dequantize())
    for rows in (1, len(src)):
        expected = product(src[:rows], layer.dequantize())
        assert np.linalg.norm(layer(src[:rows]) - expected) <= (0.01 if compute else 1e-5) * np.linalg.norm(
            expected
        )


def test_the_other_operations(target):
    a, b, c = ints(2, 7, 5), ints(2, 5, 37), ints(7, 37)
    expected = (wide(a) @ wide(b)).sum(axis=0) + c
    assert_exact(brgemm.kernel(brgemm.Descriptor(7, 37, 5, beta=1), target)(a, b, c), expected)

    src, wei = ints(1, 5, 9, 11), ints(7, 5, 3, 3)
    convolved = [
        brgemm.Convolution(wei, padding=1, target=name, threads=1)(src) for name in (target, "numpy")
    ]
    assert_exact(*convolved)

    for queries in (1, 19):
        q, k, v = floats(1, 2, queries, 24), floats(1, 2, 37, 24), floats(1, 2, 37, 24)
        scores = np.exp(wide(q) @ wide(k).swapaxes(2, 3) / 24**0.5)
        expected = scores @ wide(v) / scores.sum(axis=3, keepdims=True)
        assert_within(brgemm.attention(q, k, v, target=target, threads=1), expected, 1e-5)
