"""Weights that come quantised, and `compute="int8"`."""

import itertools
import pickle
import runpy
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, uint4
from support import (
    BOTH,
    EVERYWHERE,
    ROOT,
    X86,
    assert_accurate,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    ints,
    needs_kernels,
    product,
    wide,
)

import brgemm
from brgemm import InnerProduct, InvalidArgumentError, QuantizedWeights
from brgemm.isa.formats import GROUPED
from brgemm.isa.targets import TARGETS
from brgemm.primitives.weights.layout import panels_for

# Where each type's float16 scales lie in its block.
GGUF = {
    **{kind: [0] for kind in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS")},
    **{kind: [0, 2] for kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q6_K": [208],
    "MXFP4": [],
}
GGUF_FLOATS = ["F32", "F16", "BF16"]
FLOAT8 = {"float8_e4m3fn": float8_e4m3fn, "float8_e5m2": float8_e5m2}
WITH_ZVFH = ["spacemit-x60", *X86]


def random_gguf(kind, oc, ic, fill=None):
    """Blocks of any bytes but for their scales, some of which are subnormal; and the package's weights."""
    type = gguf.GGMLQuantizationType[kind]
    steps, size = gguf.GGML_QUANT_SIZES[type]
    blocks = ints(oc, ic // steps, size, dtype=np.uint8)
    if fill is not None:
        blocks[:] = np.resize(np.uint8(fill), oc)[:, None, None]
    for at in GGUF[kind]:
        scales = floats(oc, ic // steps, 1) * np.exp2(ints(oc, 1, 1) * 2 - 11)
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = 120 + ints(oc, ic // steps) + 8 * ints(oc, 1)
    data = blocks.reshape(oc, -1)
    return QuantizedWeights.from_gguf(data, type), gguf.dequantize(data, type)


def random_weights(oc, ic, *, bits=4, group=32, scale=np.float32, zero=None, levels=None):
    """Weights, their values, and their packed size."""
    shape = (oc,) if group is None else (oc, -(-ic // group))
    scales = (floats(*shape) * (7e-10 if scale is bfloat16 else 0.7)).astype(scale)
    if levels:
        values = (floats(oc, ic) * np.exp2(3 * ints(oc, ic) - 7)).astype(levels)
    else:
        values = ints(oc, ic, dtype=np.uint8 if zero else np.int8) >> 8 - bits
    zeros = {None: None, "whole": ints(*shape, dtype=np.uint8) >> 8 - bits}.get(zero, zero)
    if zero == "fraction":
        zeros = abs(floats(*shape)) * 2 ** (bits - 1)

    def spread(x):
        x = np.float32(x)
        return x[:, None] if group is None else x.repeat(group, axis=1)[:, :ic]

    expected = (values.astype(np.float32) - (0 if zeros is None else spread(zeros))) * spread(scales)
    size = (
        oc * ic * bits / 8 + scales.nbytes + scales.size * {None: 0, "whole": bits / 8, "fraction": 4}[zero]
    )
    return QuantizedWeights(values, scales, zeros, bits=bits, group=group), expected, size


def in_format(format, oc, ic):
    fields = {name: field.type for name, field in format.fields.items()}
    wei, expected, _ = random_weights(
        oc,
        ic,
        bits=format.bits,
        group=format.steps if "scale" in fields else None,
        scale=bfloat16 if fields.get("scale") == "bfloat16" else fields.get("scale", "float32"),
        zero={"int8": "whole", "float32": "fraction"}.get(fields.get("zero")),
        levels=FLOAT8.get(format.levels),
    )
    assert f" {format.name})" in repr(wei)
    return wei, expected


def whole_levels(mb, ic):
    """src that rounding leaves as it is: each 16 values have a peak of 127 times a power of two."""
    src = ints(mb, ic, dtype=np.int8).clip(-127).astype(np.float32)
    src[:, ::16] = 127
    return src * np.exp2(ints(mb, -(-ic // 32))).repeat(32, axis=1)[:, :ic]


def assert_block_sums(actual, src, wei):
    """Beyond rounding src, only float32's rounding is lost, relative to each channel's largest weight."""
    size = product(abs(src), np.broadcast_to(abs(wei).max(axis=1, keepdims=True), wei.shape))
    assert (abs(actual - product(src, wei)) <= 2.0**-20 * size).all()


def check(wei, expected, target, *, block_sums=True, **options):
    """Both computes, on one row and on several tiles of rows."""
    src = whole_levels(7, expected.shape[1])
    for compute in (None, "int8")[: 1 + block_sums]:
        layer = InnerProduct(wei, compute=compute, target=target, **options)
        y = layer(src)
        (assert_block_sums if compute else assert_accurate)(y, src, expected)
        assert_exact(layer.dequantize(), expected)
        if target != "numpy":
            assert_same_bits(layer(src[3]), y[3])


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *itertools.product(["spacemit-x60", brgemm.host().name, "numpy"], GGUF),
        *itertools.product(["rvv128", "spacemit-a100"], ["Q4_K", "Q6_K"]),
        ("rvv128", "IQ4_NL"),
        ("spacemit-a100", "MXFP4"),
        ("sifive-p670", "Q3_K"),
        ("sifive-p670", "Q8_0"),
        ("sifive-x280", "Q4_0"),
    ],
)
def test_gguf_types(target, kind):
    wei, expected = random_gguf(kind, max(8, TARGETS[target].panel) + 5, 512)
    assert wei.shape == expected.shape
    assert_exact(wei.dequantize(), expected)
    check(wei, expected, target)


@pytest.mark.parametrize("kind", GGUF_FLOATS)
def test_gguf_floats(kind):
    type, src = gguf.GGMLQuantizationType[kind], floats(3, 45)
    data = gguf.quantize(floats(37, 45), type)
    expected = gguf.dequantize(data, type).copy()
    forms = [QuantizedWeights.from_gguf(x, type) for x in (data, np.asfortranarray(data.view(np.uint8)))]
    size, data[:] = data.nbytes, 0
    for wei in forms:
        assert (wei.shape, wei.nbytes) == (expected.shape, size)
        assert_exact(pickle.loads(pickle.dumps(wei)).dequantize(), expected)
        assert_accurate(InnerProduct(wei)(src), src, expected)
    for bad in (data[0], data.view(np.uint8)[:, 1:], data.astype(np.float64)):
        with pytest.raises(InvalidArgumentError, match="data"):
            QuantizedWeights.from_gguf(bad, type)


@pytest.mark.parametrize("target", [*WITH_ZVFH, "numpy"])
def test_every_exponent_of_mxfp4(target):
    blocks = ints(253, 2, 17, dtype=np.uint8)
    blocks[..., 0] = np.arange(253)[:, None]
    blocks[:, 1, 0] = blocks[::-1, 0, 0]  # so that one channel has both ends of the range
    data = blocks.reshape(253, -1)
    wei, expected = (
        QuantizedWeights.from_gguf(data, "MXFP4"),
        gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4),
    )
    src = np.eye(64, dtype=np.float32)
    assert_exact(InnerProduct(wei, target=target)(src).T, expected)
    rounded = InnerProduct(wei, compute="int8", target=target)(src).T
    assert_within(rounded, expected, 1e-6 * abs(expected) + 2.0**-138)
    blocks[7, 1, 0] = 255
    with pytest.raises(InvalidArgumentError, match="not finite in row 7"):
        QuantizedWeights.from_gguf(data, "MXFP4")


@pytest.mark.parametrize("format", GROUPED, ids=lambda format: format.name)
def test_every_grouped_format(format):
    target = "spacemit-x60"  # test_any_grouping runs this machine's
    check(*in_format(format, 37, 3 * max(32, format.steps) - 5), target, block_sums=format.has_integers)


@pytest.mark.parametrize("target", ["rvv256", *WITH_ZVFH])
def test_a_layer_multiplies_by_exactly_the_weights(target):
    cases = [random_gguf(kind, 3, 256) for kind in GGUF]
    for dtype in FLOAT8.values():
        levels = np.arange(256, dtype=np.uint8).view(dtype)
        levels = levels[np.isfinite(levels.astype(np.float32))][None]
        cases.append((QuantizedWeights(levels, [3]), 3 * levels.astype(np.float32)))
    for wei, expected in cases:
        assert_exact(InnerProduct(wei, target=target)(np.eye(wei.shape[1], dtype=np.float32)).T, expected)


@pytest.mark.parametrize(("lmul", "vectors", "unroll"), [(1, 3, 32), (2, 1, 4)])
def test_a_tuned_profile(lmul, vectors, unroll, variant):
    name = variant("spacemit-x60", tiny=True)
    target = TARGETS[name]
    changes = {"lmul": lmul, "vectors": vectors, "unroll": unroll, "prefetch": True}
    object.__setattr__(target, "tuning", type(target.tuning)(**vars(target.tuning) | changes))
    for wei, expected in (random_gguf("Q6_K", 29, 256), random_weights(29, 43, group=16)[:2]):
        check(wei, expected, name)
        src = floats(2, wei.shape[1])
        assert_accurate(InnerProduct(wei, target=name)(src), src, expected)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_K", "Q6_K", "Q8_0", "Q3_K", "IQ4_NL", "MXFP4"])
@pytest.mark.parametrize("target", WITH_ZVFH)
def test_no_block_sum_overflows(target, kind):
    wei, expected = random_gguf(kind, 5, 256, fill=[0x00, 0xFF, 0x80, 0x7F, 0x77])
    src = np.float32([127, -127] * 3)[:, None].repeat(256, axis=1)
    layer = InnerProduct(wei, compute="int8", target=target)
    for rows in (src[:1], src[1:2], src):
        assert_block_sums(layer(rows), rows, expected)


@pytest.mark.parametrize("target", [*WITH_ZVFH, "numpy"])
def test_rounding_costs_under_one_percent_at_any_scale(target):
    wei = floats(40, 200)
    for kind, (size, gain) in itertools.product(
        ("int4", "int8"), [(1, 1), (1e-39, 1e9), (1e-20, 1), (1e30, 1)]
    ):
        layer = InnerProduct(wei * np.float32(gain), quantize=kind, compute="int8", target=target)
        src = floats(7, 200) * np.float32(size)
        expected = product(src, layer.dequantize())
        assert 0.002 < np.linalg.norm(layer(src) - expected) / np.linalg.norm(expected) < 0.01
    assert_exact(layer(0 * src), 0 * expected)


@pytest.mark.parametrize("target", [*WITH_ZVFH, "numpy"])
def test_rounding_overflows_only_where_the_result_does(target):
    """Sums of levels are far larger than these results. Each row has a size of its own."""
    oc, ic = 19, 1100
    levels, scales = ints(oc, ic, dtype=np.uint8) >> 4, np.full(oc, 1e-6)
    layers = {
        "a scale for each channel": {"wei": (1 + abs(floats(oc, ic))) / 1e4, "quantize": "int8"},
        "a scale for each block": {"wei": (1 + abs(floats(oc, ic))) / 1e4, "quantize": "int4"},
        "zero points": {"wei": QuantizedWeights(levels, scales, np.full(oc, 3), bits=4)},
    }
    src = (1 + abs(floats(5, ic)).clip(0, 2)) * np.float32([[1e38], [1], [1e35], [1e-34], [1]])
    src[4, -1] = 1e38  # in a part that another thread may round
    for name, options in layers.items():
        layer = InnerProduct(**options, compute="int8", target=target, threads=2)
        rows = src / 32 if name == "zero points" else src
        expected = product(rows, layer.dequantize())
        assert_within(layer(rows), expected, 0.01 * abs(expected), name)


@pytest.mark.parametrize("target", [*WITH_ZVFH, "numpy"])
def test_nan_and_infinity_spoil_their_own_row_only(target):
    wei, src = floats(37, 70), floats(7, 70)
    wei[5] = 0
    layer = InnerProduct(wei, quantize="int4", compute="int8", activation="relu", target=target)
    clean = layer(src)
    src[1, 0], src[2, 69], src[3, 33] = np.nan, np.inf, -np.inf
    clean[1:4] = np.nan
    np.testing.assert_array_equal(layer(src), clean)


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize("target", WITH_ZVFH)
def test_bits_depend_on_neither_batch_nor_threads(target, compute, variant, short_slices):
    (wei, _), src, bias = random_gguf("Q4_K", 75, 512), floats(19, 512), floats(75)
    expected = InnerProduct(wei, bias, compute=compute, target=target, threads=1)(src)
    layer = InnerProduct(wei, bias, compute=compute, target=variant(target, tiny=True), threads=3)
    assert layer.explain(src).threads > 1
    for rows in (19, 17, 6, 3, 2, 1):
        assert_same_bits(layer(src[:rows]), expected[:rows])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("target", [*WITH_ZVFH, "rvv1024", "numpy"])
@pytest.mark.fallback  # only float16 on rvv1024
def test_block_sums_with_each_src_and_an_epilogue(target, dtype):
    levels, bias = ints(37, 45).astype(np.int8), ints(37)
    wei = QuantizedWeights(levels, np.exp2(ints(37, 3)), bits=4, group=16)
    layer = InnerProduct(wei, bias, compute="int8", activation="relu", out_dtype="float32", target=target)
    wider = np.full((2, 3, 50), np.nan, dtype)
    src, mul = wider[..., :45], ints(2, 3, 37)
    src[...] = whole_levels(6, 45).reshape(src.shape)
    assert (layer.explain(src).impl == "numpy") == (
        target == "numpy" or (target, dtype) == ("rvv1024", np.float16)
    )
    expected = product(src, wei.dequantize(), bias).clip(0) * mul + bias
    for _ in range(2):
        np.testing.assert_allclose(layer(src, mul=mul, add=bias), expected, rtol=1e-6)


@needs_kernels
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(st.integers(0, 40), st.integers(0, 300)),
    st.sampled_from([4, 8]),
    st.sampled_from([None, 16, 32, 64, 128]),
    st.sampled_from([np.float32, np.float16, bfloat16]),
    st.sampled_from([None, "whole", "fraction"]),
)
def test_any_grouping(shape, bits, group, scale, zero):
    wei, expected, _ = random_weights(*shape, bits=bits, group=group, scale=scale, zero=zero)
    assert_exact(wei.dequantize(), expected)
    if expected.size:
        check(wei, expected, None)
    else:
        assert_exact(InnerProduct(wei, compute="int8")(ints(2, shape[1])), np.zeros((2, shape[0])))


@pytest.mark.parametrize("target", BOTH)
def test_layers_stay_near_their_packed_size(target):
    oc = panels_for(TARGETS[target], "float32").width  # the widest panel, so that no channel is padding
    for kind in GGUF:
        steps, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        held = InnerProduct(random_gguf(kind, oc, 512)[0], compute="int8", target=target).nbytes
        assert 1 <= held / (oc * 512 // steps * size) <= (1 if steps == 32 and kind != "MXFP4" else 1.06)
    types = [(x, zero) for x in (np.float32, np.float16, bfloat16) for zero in (None, "whole")]
    for bits, group in itertools.product((4, 8), (None, 16, 32, 64, 128)):
        for scale, zero in (*types, (np.float32, "fraction")):
            wei, _, size = random_weights(oc, 512, bits=bits, group=group, scale=scale, zero=zero)
            assert InnerProduct(wei, target=target).nbytes <= 1.15 * size, (bits, group, scale, zero)
        wei, _, size = random_weights(oc, 512, bits=8, group=group, scale=np.float16, levels=float8_e4m3fn)
        assert InnerProduct(wei, target=target).nbytes <= 1.15 * size


@pytest.mark.parametrize("target", [*WITH_ZVFH, "numpy"])
def test_huge_scales(target):
    levels, scales = ints(3, 64).astype(np.int8), np.exp2(np.float32([[124, 120], [0, 1], [101, 90]]))
    src, expected = np.eye(64, dtype=np.float32) * 127 / 128, levels * scales.repeat(32, axis=1)
    expected[:, ::32] = -8 * scales
    levels[:, ::32] = -8
    for compute in (None, "int8"):
        for wei, kind in ((QuantizedWeights(levels, scales, bits=4, group=32), None), (expected, "int4")):
            assert_exact(
                InnerProduct(wei, quantize=kind, compute=compute, target=target)(src), product(src, expected)
            )


def test_inputs_as_people_have_them():
    torch = pytest.importorskip("torch")
    levels, scales, zeros = (
        ints(5, 70, dtype=np.uint8) >> 4,
        abs(floats(5, 3)),
        ints(5, 3, dtype=np.uint8) % 17,
    )
    expected = QuantizedWeights(levels, scales, zeros, bits=4, group=32).dequantize()
    forms = [
        (levels.astype(np.int32, "F"), scales.astype(">f8"), zeros.astype(np.float16)),
        (levels.tolist(), scales.tolist(), zeros.tolist()),
        (levels.astype(uint4), scales, zeros),
        (torch.tensor(levels).to(torch.int8), torch.tensor(scales, requires_grad=True), torch.tensor(zeros)),
        (levels.astype(np.int8) - 8, scales, zeros.astype(int) - 8),
    ]
    for form in forms:
        assert_exact(QuantizedWeights(*form, bits=4, group=np.int64(32)).dequantize(), expected)
    assert_exact(QuantizedWeights(levels, 2, 8, bits=4).dequantize(), 2 * wide(levels) - 16)
    eights = torch.tensor(levels).to(torch.float8_e4m3fn).T
    assert_exact(QuantizedWeights(eights, torch.tensor(0.5)).dequantize(), levels.T / 2)

    data = gguf.quantize(floats(4, 64), gguf.GGMLQuantizationType.Q4_0)
    values, wei = (
        gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_0),
        QuantizedWeights.from_gguf(data, " q4_0 "),
    )
    assert_exact(QuantizedWeights.from_gguf(np.asfortranarray(data)[::-1], "Q4_0").dequantize(), values[::-1])
    data[:] = 0
    assert_exact(pickle.loads(pickle.dumps(wei)).dequantize(), values)


@pytest.mark.parametrize(
    "changes",
    [
        *({"levels": np.zeros(shape, np.int8)} for shape in ((40,), (2, 40, 1))),
        *({"levels": np.full((2, 40), x)} for x in (np.int8(8), np.int8(-9), np.uint8(16), 0.5, True, "1")),
        {"levels": np.full((2, 40), 256), "bits": 8, "zero_points": 3},
        {"levels": np.full((2, 40), np.nan).astype(float8_e4m3fn), "bits": 8},
        {"levels": np.full((2, 40), np.inf).astype(float8_e5m2), "bits": 8},
        *({"scales": np.ones(shape)} for shape in ((3,), (2, 3), (1, 2), (2, 2, 1))),
        *({"scales": np.full((2, 2), x)} for x in (np.nan, -np.inf, 1e39, 1j)),
        {"scales": np.ones((2, 2)), "group": None},
        *({"zero_points": x} for x in (np.ones((2, 3)), [np.nan, 0], "8")),
        {"zero_points": 1, "levels": np.zeros((2, 40), float8_e5m2), "bits": 8},
        *({"bits": x} for x in (5, 4.0, "4", True, None)),
        {"bits": 4, "levels": np.zeros((2, 40), float8_e5m2)},
        *({"group": x} for x in (0, -1, 48, 256, 32.0)),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_bad_argument_is_named(changes):
    good = {"levels": np.zeros((2, 40), np.int8), "scales": np.ones((2, 2)), "bits": 4, "group": 32}
    with pytest.raises(InvalidArgumentError, match=next(iter(changes))):
        QuantizedWeights(**good | changes)


def test_bad_gguf_tensors_are_refused_by_name():
    data = np.zeros((3, 288), np.uint8)
    for type in gguf.GGMLQuantizationType:
        if type.name not in (*GGUF, *GGUF_FLOATS):
            with pytest.raises(InvalidArgumentError, match=f"kind is '{type.name}'"):
                QuantizedWeights.from_gguf(data, type)
    spoilt = data.copy()
    spoilt[2, 146:148] = np.float16([np.inf]).view(np.uint8)
    for bad in (data[0], data[:, 1:], data[None], data.view(np.float16), spoilt):
        with pytest.raises(InvalidArgumentError, match="data"):
            QuantizedWeights.from_gguf(bad, "Q4_K")


def test_what_a_layer_refuses():
    wei, eights = random_gguf("Q4_0", 3, 32)[0], QuantizedWeights(np.zeros((3, 32), float8_e5m2), 1)
    for other in (ints(3, 32), ints(3, 32, dtype=np.int8), eights):
        with pytest.raises(InvalidArgumentError, match=r"compute.*wei is (float32|int8|float8_e5m2)"):
            InnerProduct(other, compute="int8")
    for name, value in {
        "compute": "int4",
        "quantize": "int4",
        "scale": 2,
        "wei_zero_point": 1,
        "bias": [1],
    }.items():
        with pytest.raises(InvalidArgumentError, match=name):
            InnerProduct(wei, **{name: value})
    with pytest.raises(InvalidArgumentError, match="only InnerProduct"):
        brgemm.inner_product(ints(32), wei)


@pytest.mark.parametrize("compute", [None, " Int8 "])
@pytest.mark.parametrize("target", EVERYWHERE)
def test_saving_and_pickling(target, compute, tmp_path):
    wei, expected = random_gguf("Q5_K", 37, 256)
    src, layer = floats(3, 256), InnerProduct(wei, [1] * 37, compute=compute, target=target)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(src), layer(src))
    layer.save(tmp_path / "layer")
    for other in ("rvv256", brgemm.host().name, "numpy"):
        loaded = InnerProduct.load(tmp_path / "layer", target=other)
        assert_exact(loaded.dequantize(), expected)
        assert_same_bits(loaded(src), InnerProduct(wei, [1] * 37, compute=compute, target=other)(src))
        assert ("compute='int8'" in repr(loaded)) == bool(compute)


@pytest.mark.parametrize("kind", [*GGUF, *GGUF_FLOATS])
def test_every_gguf_type_moves_between_targets(kind, tmp_path):
    if kind in GGUF:
        (wei, expected), compute = random_gguf(kind, 37, 256), "int8"
    else:
        expected, compute = ints(37, 256), None
        wei = QuantizedWeights.from_gguf(gguf.quantize(expected, gguf.GGMLQuantizationType[kind]), kind)
    layer = InnerProduct(wei, compute=compute)
    layer.save(tmp_path / "layer")
    assert_exact(pickle.loads(pickle.dumps(layer)).dequantize(), expected)
    for target in ("spacemit-x60", "numpy"):
        assert_exact(InnerProduct.load(tmp_path / "layer", target=target).dequantize(), expected)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {"quantize": "int4"}),
        ("f4", {"quantize": "int8", "compute": "int8"}),
        ("f4", {}),
        (bfloat16, {}),
        ("i1", {"wei_zero_point": 3}),
    ],
)
@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore")
def test_numpy_works_in_bounded_pieces(dtype, options):
    wei, src = np.resize(ints(7, 2048, dtype=dtype), (2048, 2048)), wide(whole_levels(2, 2048))
    layer = InnerProduct(wei, **options)
    expected = product(src, layer.dequantize())
    tracemalloc.start()
    try:
        y, peak = layer(src), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(y, expected, atol=1e-6 * abs(expected).max())
    assert peak < wei.size


def test_the_gguf_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "gguf_layer.py"), run_name="__main__")
    assert capsys.readouterr().out.count("agrees with float64") == 2
