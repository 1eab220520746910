"""Every row of the capability table, in every way, with its extensions present and absent."""

import itertools
import pickle
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from support import (
    EVERYWHERE,
    IMPLS,
    X86,
    assert_exact,
    ints,
    needs_avx2,
    needs_vnni,
    product,
    run_python,
    wide,
)

import brgemm
from brgemm import Descriptor, InnerProduct, UnsupportedError, inner_product
from brgemm.isa.avx2 import Avx2
from brgemm.isa.avx512 import Avx512
from brgemm.isa.capabilities import BYTES, QUANTIZED, TABLE
from brgemm.isa.targets import TARGETS

KINDS = {name: kind for kind, name in QUANTIZED.items()}
EXACT = ("int32", "int64")
ROWS = [pytest.param(row, id=f"{row.src}-{row.weights}") for row in TABLE.values()]


def ways():
    """Each row with each least set of extensions that opens one of its ways."""
    for row in TABLE.values():
        for way in row.ways:
            for choice in way.any_of:
                if choice not in Avx512.extensions:
                    extensions = {"v", choice, *way.all_of}
                    name = "-".join([row.src, row.weights, *sorted(extensions)])
                    yield pytest.param(row, way, "rvv256", extensions, id=name)
                    continue
                base, marks = ("avx2", needs_avx2) if choice in Avx2.extensions else ("avx512", needs_vnni)
                target = TARGETS[base].extended({choice})
                if row.on(target).way == way:
                    name = "-".join([row.src, row.weights, base])
                    yield pytest.param(row, way, base, target.extensions, id=name, marks=marks)


def dtype_of(name):
    return np.dtype(bfloat16 if name == "bfloat16" else name)


def data(row, mb, ic, oc):
    """src, wei and bias with exact sums, even after the weights are quantised."""
    src = ints(mb, ic, dtype=dtype_of(row.src))
    if row.weights not in KINDS:
        return src, ints(oc, ic, dtype=dtype_of(row.weights)), ints(oc, dtype=row.accumulator)
    wei = ints(oc, ic)
    wei[:, ::32] = -8 if KINDS[row.weights] == "int4" else 127
    return src, wei * np.exp2(np.arange(oc, dtype=np.float32) % 3)[:, None], ints(oc)


def rounded(x, name):
    return (
        np.rint(x).clip(np.iinfo(name).min, np.iinfo(name).max) if name in BYTES else x.astype(dtype_of(name))
    )


def is_scaled(row, out):
    return row.accumulator in EXACT and out not in EXACT


def check_row(row, target, shapes, out=None, epilogue=False, **options):
    """A layer, and a one-off call where there is one. Returns the last layer, with a src for it."""
    out = out or row.outputs[0]
    scale = 2.0**-10 if is_scaled(row, out) else None
    options |= {"target": target, "out_dtype": out, "scale": scale}
    for mb, ic, oc in shapes:
        src, wei, bias = data(row, mb, ic, oc)
        expected, sides = product(src, wei, bias) * (scale or 1), {}
        if epilogue:
            options["activation"] = "relu"
            sides = {"mul": ints(mb, oc, dtype=dtype_of(row.src if scale is None else "f4")), "add": ints(oc)}
            expected = expected.clip(0) * wide(sides["mul"]) + sides["add"]
        layer = InnerProduct(wei, bias, quantize=KINDS.get(row.weights), **options)
        results = [layer(src, **sides), layer(src, **sides)]
        if row.weights not in KINDS:
            results += [
                inner_product(src, x, bias, **options, **sides) for x in (wei, np.asfortranarray(wei))
            ]
        for y in results:
            assert y.dtype == dtype_of(out)
            assert_exact(y, rounded(expected, out), f"{mb, ic, oc} {options}")
    return layer, src


@pytest.mark.parametrize(("row", "way", "base", "extensions"), list(ways()))
def test_a_way_with_only_its_extensions(row, way, base, extensions, variant, tmp_path):
    target = variant(base, tiny=True, extensions=extensions)
    assert {(x.src, x.weights): x.way for x in brgemm.capabilities(target)}[row.src, row.weights] == way
    ragged = (13, 203, 2 * TARGETS[base].panel + 11)
    check_row(row, target, [(1, 1, 1), (1, *ragged[1:]), ragged], threads=1)
    for out in row.outputs:
        layer, src = check_row(row, target, [ragged], out, epilogue=out not in EXACT, threads=3)
        assert layer.explain(src).threads > 1
        layer.save(tmp_path / "layer")
        for copy in (InnerProduct.load(tmp_path / "layer", target=target), pickle.loads(pickle.dumps(layer))):
            assert copy(src).dtype == dtype_of(out)
            assert_exact(copy(src), layer(src))
    if row.weights not in KINDS:
        for impl in IMPLS:
            check_row(row, target, [ragged], impl=impl, threads=1)


@pytest.mark.parametrize(
    ("row", "way", "base", "extensions"), [x for x in ways() if x.values[0].weights not in KINDS]
)
def test_a_way_in_a_public_kernel(row, way, base, extensions, variant):
    target, (m, k, n) = variant(base, extensions=extensions), (2, 7, TARGETS[base].panel + 3)
    src, wei, bias = data(row, m, 2 * k, n)
    a, b = src.reshape(m, 2, k).swapaxes(0, 1), wei.T.reshape(2, k, n)
    for out in row.outputs:
        alpha = 2.0**-10 if is_scaled(row, out) else 1
        beta, c = int(out not in BYTES), ints(m, n).astype(dtype_of(out))
        expected = rounded(product(src, wei, bias) * alpha + beta * wide(c), out)
        types = {"dtype": a.dtype, "b_dtype": b.dtype, "out_dtype": out}
        descriptor = Descriptor(m, n, k, alpha=alpha, beta=beta, bias=True, **types)
        for where in (target, "numpy"):
            assert_exact(
                brgemm.kernel(descriptor, where)(a, b, c.copy(), bias=bias), expected, f"{where} {out}"
            )


@pytest.mark.parametrize("row", [x for x in ROWS if x.values[0].weights != "uint8"])
@pytest.mark.parametrize("target", ["xuantie-c920v2", "sifive-x280", "spacemit-a100"])
def test_a_row_at_the_other_vlens(target, row):
    ic, oc = 131, TARGETS[target].panel + 5
    check_row(row, target, [(1, ic, oc), (8, ic, oc)], impl="packed")


@pytest.mark.parametrize("row", ROWS)
def test_a_row_in_numpy(row):
    for out in row.outputs:
        check_row(row, "numpy", [(1, 1, 1), (13, 203, 75), (2, 0, 3)], out, epilogue=out not in EXACT)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.fallback
def test_a_row_without_its_extensions(row, variant):
    needed = {name for way in row.ways for name in ("v", *way.all_of, *way.any_of)}
    sets = [("rvv256", x) for x in ([], ["v"], ["v", "zfhmin"], ["v", "zvfhmin"])]
    refusals = 0
    for base, extensions in sets:
        status = row.on(TARGETS[target := variant(base, extensions=extensions)])
        if status.way:
            continue
        refusals += 1
        absent = rf"\b({'|'.join(needed - set(extensions))})\b"
        assert re.search(absent, status.missing)
        layer, src = check_row(row, target, [(3, 70, 37)])
        assert layer.explain(src).impl == "numpy"
        assert status.missing in layer.explain(src).declined["packed"]
        with pytest.raises(UnsupportedError, match=absent):
            check_row(row, target, [(3, 70, 37)], impl="jit")
    assert refusals


def test_the_table_has_the_promised_rows():
    halves, floats = ("float16", "bfloat16"), ("float32", "float16", "bfloat16")
    promised = [
        *((x, x) for x in floats),
        *(("float32", x) for x in halves),
        *itertools.product(BYTES, BYTES),
        *itertools.product(["int16"], ["int8", "int16"]),
        *itertools.product(floats, KINDS),
    ]
    for target in ("spacemit-x60", "avx2"):
        assert {(row.src, row.weights) for row in brgemm.capabilities(target) if row.way} >= set(promised)


HALVES = ["spacemit-x60", "spacemit-x100", *X86, "numpy"]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("target", HALVES)
def test_sums_are_kept_in_float32(target, dtype):
    ones = np.ones((2, 4096), dtype)
    for impl in [None] if target == "numpy" else IMPLS:
        assert_exact(inner_product(ones, ones, target=target, impl=impl), np.full((2, 2), 4096))
    assert_exact(InnerProduct(ones, target=target)(ones), np.full((2, 2), 4096))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:test_types")
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("target", HALVES)
def test_every_16_bit_value_is_read_and_results_round_to_even(target, dtype):
    values, impl = np.arange(2**16, dtype=np.uint16).view(dtype), None if target == "numpy" else "packed"
    layer = InnerProduct(values[:, None], target=target, impl=impl, out_dtype="float32")
    for src in (np.ones(1, dtype), np.ones(1, np.float32)):
        np.testing.assert_array_equal(layer(src), values.astype(np.float32))

    finite = values[np.isfinite(values.astype(np.float32))][::7].astype(np.float32)
    ties = finite + np.spacing(finite) * 2 ** (22 - finfo(dtype).nmant)
    special = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0x7F7FFFFF]).view(np.float32)
    sums = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special])
    zeros = np.zeros((len(sums), 1), dtype)
    y = inner_product(zeros[0], zeros, sums, target=target, impl=impl)
    np.testing.assert_array_equal(wide(y), wide(sums.astype(dtype)))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_bfloat16_in_any_layout(target):
    src, wei = ints(5, 38, dtype=bfloat16)[:, ::2], ints(19, 21, dtype=bfloat16).T[::-1]
    for out in (np.empty((5, 21), bfloat16), np.empty((21, 5), bfloat16).T, np.empty((5, 21), np.float32)):
        assert_exact(inner_product(src, wei, out=out, target=target), product(src, wei))
        assert_exact(InnerProduct(wei, [1] * 21, target=target)(src, out, mul=2), 2 * product(src, wei) + 2)


def test_bfloat16_tensors_need_no_ml_dtypes():
    pytest.importorskip("torch")
    code = """
        import torch
        x = torch.ones(2, 70, dtype=torch.bfloat16)
        print(brgemm.InnerProduct(x)(x).tolist(), brgemm.inner_product(x, x).dtype)
    """
    printed = run_python(code, before="import sys; sys.modules['ml_dtypes'] = None")
    assert printed == "[[70.0, 70.0], [70.0, 70.0]] torch.bfloat16"
