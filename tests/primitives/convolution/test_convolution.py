"""`Convolution`, against PyTorch in float64."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from support import (
    ACTIVATIONS,
    BOTH,
    EVERYWHERE,
    HOSTS,
    X86,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    ints,
    misaligned,
    needs_kernels,
    wide,
)

import brgemm
from brgemm import Convolution, InvalidArgumentError, UnsupportedError
from brgemm.isa.targets import TARGETS
from brgemm.primitives.common import strips
from brgemm.primitives.common.options import Options
from brgemm.primitives.convolution import inventory
from brgemm.primitives.weights import archive


def reference(src, wei, bias=None, *, padding=0, **options):
    src, wei = torch.tensor(wide(src)), torch.tensor(wide(wei))
    if isinstance(padding, list):
        src, padding = torch.nn.functional.pad(src, [end for ends in reversed(padding) for end in ends]), 0
    convolve = torch.nn.functional.conv1d if wei.ndim == 3 else torch.nn.functional.conv2d
    return convolve(
        src, wei, None if bias is None else torch.tensor(wide(bias)), padding=padding, **options
    ).numpy()


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def spaced(array):
    """With gaps along every axis, and the last one backwards."""
    view = np.empty([2 * size for size in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim][
        ..., ::-1
    ]
    view[...] = array
    return view


LAYOUTS = [
    np.ascontiguousarray,
    channels_last,
    np.ascontiguousarray,
    channels_last,
    np.asfortranarray,
    spaced,
]


def random_case(generator, panel, dtype=np.float32, *, few=False):
    """src, wei, bias, and the options that PyTorch takes too. Every sum is exact in float32.

    With `few` there are many groups, of a few channels.
    """
    axes, groups = generator.integers(1, 3), int(generator.choice([1, 1, 2, 5]))
    ic, oc = generator.choice([1, 1, 3, 16, 19, 70]), generator.choice([1, 1, 7, panel, 2 * panel + 9])
    if few:
        groups = int(generator.choice([4, 7, 16, 32, 35, 70]))
        ic, oc = generator.choice([1, 1, 1, 2, 3], 2)
    kernel, stride, dilation, before, after = (
        generator.choice(values, axes).tolist()
        for values in (
            [1, 1, 2, 3, 3, 7 if few else 5],
            [1, 1, 1, 2, 3],
            [1, 1, 1, 2, 9],
            [0, 0, 1, 4],
            [0, 0, 1, 2],
        )
    )
    least = np.maximum((np.array(kernel) - 1) * dilation + 1 - before - after, 1)
    sizes = least + generator.choice([0, 1, 6, 15, 37 * (3 - axes) ** 2], axes)
    options = {"stride": stride, "dilation": dilation, "padding": list(zip(before, after, strict=True))}
    src, wei = (
        ints(generator.integers(1, 3), groups * ic, *sizes, dtype=dtype),
        ints(groups * oc, ic, *kernel, dtype=dtype),
    )
    return (
        src,
        wei,
        ints(groups * oc, dtype=dtype) if generator.integers(2) else None,
        options | {"groups": groups},
    )


@pytest.mark.parametrize("target", [*EVERYWHERE, "rvv1024", "sifive-p670"])
@pytest.mark.parametrize("few", [False, True], ids=["dense", "depthwise"])
def test_random_cases_are_exact(target, few, variant):
    generator, tiny = np.random.default_rng(1), variant(target, tiny=True)
    for case in range((50 if few else 120) if target in HOSTS else 6 if few else 12):
        src, wei, bias, options = random_case(generator, TARGETS[target].panel or 16, few=few)
        conv = Convolution(wei, bias, **options, target=tiny if case % 2 else target, threads=1 + case % 3)
        expected = reference(src, wei, bias, **options)
        lay, other = generator.choice(LAYOUTS, 2)
        src, add = lay(src), ints(*expected.shape)
        note = f"{conv} {src.shape} {src.strides}"
        assert_exact(conv(src), expected, note)
        assert_exact(
            conv(src, other(np.zeros_like(add)), generator.choice([other, lay])(add)), expected + add, note
        )


@pytest.mark.parametrize("target", BOTH)
def test_depthwise_bits_depend_on_neither_threads_nor_layout(target, variant):
    src, wei, target = floats(1, 70, 23, 25), floats(70, 1, 5, 5), variant(target, tiny=True)
    options = {"padding": 2, "groups": 70}
    expected = Convolution(wei, **options, target=target, threads=1)(src)
    assert_within(expected, reference(src, wei, **options), 2e-5)
    conv = Convolution(wei, **options, target=target, threads=3)
    assert conv.explain(src).threads == 3
    assert "across the groups" in str(conv.explain(src))
    assert_same_bits(conv(channels_last(src)), expected)


@pytest.mark.parametrize("target", BOTH)
def test_a_small_depthwise_window_is_read_in_place_with_the_same_bits(target, variant):
    generator, tiny = np.random.default_rng(5), variant(target, tiny=True)
    for case in range(40 if target in HOSTS else 8):
        channels = int(generator.choice([16, 48, 240]))
        padding = [generator.integers(most, size=2).tolist() for most in (3, 5)]
        options = {"stride": 1 + case // 2 % 2, "padding": padding, "groups": channels}
        sizes = [max(1, 3 - sum(ends)) + generator.choice([0, 1, 4, 13]) for ends in padding]
        src = channels_last(floats(2, channels + 5, *sizes))[:, 2:-3, :: generator.choice([1, -1])]
        wei, bias = floats(channels, 1, 3, 3), floats(channels)
        expected = reference(src, wei, bias, **options)
        add, activation = (channels_last(floats(*expected.shape)), "relu") if case % 2 else (None, None)
        where = {"target": tiny if case % 4 else target, "threads": 1 + case % 3}
        conv = Convolution(wei, bias, **options, activation=activation, **where)
        out = channels_last(np.zeros(expected.shape, np.float32))
        assert "in place" in str(conv.explain(src, out, add)) or out.shape[-1] == 1
        assert_within(conv(src, out, add), np.maximum(expected, 0) + add if activation else expected, 1e-5)
        assert_same_bits(conv(np.ascontiguousarray(src), add=add), out)


@pytest.mark.parametrize("target", BOTH)
def test_a_deep_pointwise_layer_reads_its_pixels_in_place(target):
    src, wei = channels_last(ints(2, 205, 5, 9))[:, 3:-2], ints(70, 200, 1, 1)
    conv = Convolution(wei, stride=(1, 2), target=target)
    assert "in place" in str(conv.explain(src))
    assert_exact(conv(src), reference(src, wei, np.zeros(70), stride=(1, 2)))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_program_fuses_residuals_and_writes_into_a_concatenation(target):
    dense, other, depthwise = ints(20, 20, 3, 3), ints(20, 20, 3, 3), ints(20, 1, 3, 3)
    first, second = (Convolution(wei, padding=1, target=target) for wei in (dense, other))
    third = Convolution(depthwise, padding=1, groups=20, target=target)

    def block(x):
        y = brgemm.activate(first(x), "relu")
        joined = [brgemm.activate(second(y) + y, "relu"), brgemm.activate(third(y), "relu") + y]
        return brgemm.max_pool(np.concatenate(joined, axis=1), 1)

    x, run = ints(1, 20, 5, 6), brgemm.program(block)
    y = np.maximum(reference(x, dense, padding=1), 0)
    residual_first = np.maximum(reference(y, other, padding=1) + y, 0)
    residual_last = np.maximum(reference(y, depthwise, padding=1, groups=20), 0) + y
    assert_exact(run(x), np.concatenate([residual_first, residual_last], axis=1))
    steps = run.explain(x).steps
    assert [step.fused for step in steps] == [("relu",), ("residual", "relu"), ("relu", "residual"), ()]
    assert steps[0].name == "convolution"


@pytest.mark.parametrize("target", BOTH)
def test_a_long_pointwise_convolution_turns_its_weights_and_has_the_same_bits(target, variant, request):
    deep = min(110, strips.l1_steps(TARGETS[target]) * 5 // 4)  # a block of src no longer stays in L1
    for ic, oc, groups, threads in ((3, 29, 2, 1), (37, 35, 1, 3), (deep, 70, 1, 1)):
        where = variant(target, tiny=True) if threads > 1 else target
        wei, bias, add = floats(groups * oc, ic, 1, 1), floats(groups * oc), floats(2, groups * oc, 2, 301)
        src = floats(2, groups * ic, 2, 302)[..., 1:]
        conv = Convolution(wei, bias, groups=groups, activation="relu", target=where, threads=threads)
        if threads == 1:
            assert "along the pixels" in str(conv.explain(src))
        result = conv(src, add=add)
        assert_within(result, np.maximum(reference(src, wei, bias, groups=groups), 0) + add, 1e-4)
        assert_same_bits(conv(channels_last(src), add=add), result)
        request.getfixturevalue("short_slices")
    src, wei = ints(1, 12, 6001), ints(70, 12, 1)
    conv = Convolution(wei, target=target, threads=3)
    assert conv.explain(src).threads == 3
    assert_exact(conv(src), reference(src, wei))


@pytest.mark.parametrize("target", ["spacemit-x60", *X86, "numpy"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_sum_in_float32(target, dtype):
    generator = np.random.default_rng(2)
    for lay, add_type in zip(LAYOUTS[2:], [dtype, np.float32] * 2, strict=True):
        src, wei, bias, options = random_case(generator, 16, dtype)
        expected = reference(src, wei, bias, **options)
        add = lay(ints(*expected.shape, dtype=add_type))
        result = Convolution(wei, bias, **options, target=target)(lay(src), add=add)
        assert result.dtype == dtype
        assert_exact(result, (expected + wide(add)).astype(dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_activation_comes_after_the_bias_and_before_the_residual(activation):
    src, wei, bias, add = floats(2, 5, 6, 9), floats(20, 5, 3, 3) / 3, floats(20), floats(20, 1, 1)
    expected = ACTIVATIONS[activation](reference(src, wei, bias, padding=1)) + add
    for target in (None, "numpy"):
        assert_within(
            Convolution(wei, bias, padding=1, activation=activation, target=target)(src, add=add),
            expected,
            2e-5,
        )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_options_are_spelt_as_in_pytorch():
    src, wei = ints(2, 3, 9, 8), ints(4, 3, 2, 3)
    for options in (
        {"padding": "same", "dilation": (3, 1)},
        {"padding": "valid"},
        {"padding": (1, 2), "stride": (2,)},
    ):
        assert_exact(Convolution(wei, **options)(src), reference(src, wei, **options))
    assert_exact(
        Convolution(wei, padding=" Same", stride=np.array([1, 1]))(src[0]),
        reference(src[0], wei, padding="same"),
    )
    assert Convolution(wei)(src[:0]).shape == (0, 4, 8, 6)
    assert_exact(Convolution([[[1, 2]]], [1])([[1, 2, 3]]), [[6, 9]])


@pytest.mark.parametrize("target", EVERYWHERE)
def test_an_infinity_reaches_only_the_outputs_that_read_it(target):
    src, wei = np.ones((1, 3, 6, 7), np.float32), np.ones((5, 3, 3, 3), np.float32)
    src[0, 1, 2, 6] = np.inf
    assert_exact(Convolution(wei, padding=1, target=target)(src), reference(src, wei, padding=1))


@pytest.mark.parametrize("target", BOTH)
def test_bits_depend_on_neither_threads_nor_slices_nor_layout(target, variant, request):
    src, wei, target = floats(1, 70, 9, 11), floats(70, 70, 3, 3), variant(target, tiny=True)
    expected = Convolution(wei, padding=1, target=target, threads=1)(src)
    assert_within(expected, reference(src, wei, padding=1), 2e-4)
    for threads in (2, 3, 8):
        conv = Convolution(wei, padding=1, target=target, threads=threads)
        assert conv.explain(src).threads == threads
        assert_same_bits(conv(src), expected)
        assert_same_bits(conv(channels_last(src)), expected)
        request.getfixturevalue("short_slices")


@needs_kernels
@pytest.mark.parametrize("lay", [np.ascontiguousarray, channels_last])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "tensor"])
def test_the_result_lies_as_src_does_and_repeated_calls_skip_the_checks(lay, kind, monkeypatch):
    wei = ints(6, 4, 3, 3)
    conv, convert = (
        Convolution(wei, padding=1),
        torch.from_numpy if kind == "tensor" else lambda x: x.astype(kind),
    )
    for _ in range(3):
        src, add = lay(ints(2, 4, 5, 7)), lay(ints(2, 6, 5, 7))
        given, out = convert(src), convert(lay(np.zeros_like(add)))
        result = conv(given, add=convert(add))
        assert (type(result), result.dtype) == (type(given), given.dtype)
        assert np.asarray(result).strides == np.asarray(out).strides
        assert_exact(result, reference(src, wei, padding=1) + add)
        assert conv(given, out) is out
        assert_exact(out, reference(src, wei, padding=1))
        monkeypatch.setattr("brgemm.primitives.convolution.operation.check_call", None)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_out_may_be_an_input_and_operands_may_be_misaligned(target):
    src, wei, add = ints(2, 4, 5, 7), ints(4, 4, 3, 3), ints(2, 4, 5, 7)
    conv, expected = Convolution(wei, padding=1, target=target), reference(src, wei, padding=1) + add
    assert_exact(conv(src, np.empty_like(add), add), expected)
    assert_exact(conv(misaligned(src), misaligned(add), add.astype(">f4")), expected)
    residual = add.copy()
    assert_exact(conv(src, residual, residual), expected)
    assert_exact(conv(src, src, add), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wei": ints(4, 3)}, "the shape of wei"),
        ({"wei": ints(4, 0, 3, 3)}, "the shape of wei"),
        ({"wei": ints(4, 3, 3, 3, dtype=np.int32)}, "the type of wei"),
        ({"bias": ints(3)}, "the shape of bias"),
        ({"groups": 3}, "must divide the 4 output channels"),
        ({"stride": 0}, "stride"),
        ({"stride": 1.5}, "stride"),
        ({"dilation": (1, 1, 1)}, "dilation"),
        ({"padding": -1}, "padding"),
        ({"padding": "full"}, "padding"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"impl": "packed"}, "impl"),
    ],
)
def test_bad_options_are_named(change, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Convolution(**{"wei": ints(4, 3, 3, 3), **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": ints(1, 5, 5, 3)}, "images, 3, height, width"),
        ({"src": ints(3, 5)}, "the shape of src"),
        ({"src": ints(1, 3, 2, 5)}, "must hold a kernel"),
        ({"src": ints(1, 3, 5, 5, dtype=np.uint8)}, "the type of src"),
        ({"src": ints(1, 3, 5, 6)}, "the shape of out"),
        ({"src": ints(1, 3, 5, 5, dtype=np.float16)}, "the type of out"),
        ({"add": ints(4)}, "the shape of add"),
    ],
)
def test_bad_operands_are_named_before_anything_is_written(change, message):
    conv, out = Convolution(ints(4, 3, 3, 3)), np.zeros((1, 4, 3, 3), np.float32)
    conv(ints(1, 3, 5, 5), out.copy())
    with pytest.raises(InvalidArgumentError, match=message):
        conv(**{"src": ints(1, 3, 5, 5), "out": out, **change})
    assert not out.any()


@pytest.mark.fallback
def test_float64_goes_to_numpy_and_says_so():
    src, wei = floats(1, 3, 9, dtype=np.float64), floats(4, 3, 2, dtype=np.float64)
    conv = Convolution(wei, target="rvv256")
    assert_within(conv(src), reference(src, wei), 1e-13)
    assert "float64" in conv.explain(src).reason
    assert "NumPy" in repr(conv)
    with pytest.raises(UnsupportedError, match="float64"):
        Convolution(wei, target="rvv256", impl="jit")(src)


@pytest.mark.parametrize("groups", [2, 35])
def test_a_layer_is_saved_pickled_and_varied(groups, tmp_path):
    src, wei, bias = ints(1, 3 * groups, 8, 8), ints(70, 3, 3, 2), ints(70)
    options = {"stride": (2, 1), "padding": [(1, 0), (2, 3)], "dilation": (1, 2), "groups": groups}
    sums, kept = reference(src, wei, **options), wei.copy()
    conv = Convolution(wei, bias, **options, activation=brgemm.Clamp(-5, 9), target="rvv256")
    wei[...] = 0
    conv.save(tmp_path / "conv")
    loaded = [Convolution.load(tmp_path / "conv", target=target) for target in (None, "rvv256", "numpy")]
    for twin in (conv, *loaded, pickle.loads(pickle.dumps(conv)), copy.deepcopy(loaded[0])):
        assert_exact(twin(src), np.clip(sums + bias[:, None, None], -5, 9))
        assert_exact(twin.dequantize(), kept)
        assert groups > 2 or twin.nbytes == wei.nbytes + bias.nbytes
    assert_exact(loaded[0].variant(bias=None, threads=1, activation="relu")(src), np.maximum(sums, 0))


@pytest.mark.parametrize(
    "change", [{"shape": [4, 3, 4]}, {"groups": 3}, {"slides": [[3, 0, 1, 0, 0]]}, {"type": "float64"}]
)
def test_a_file_whose_header_lies_is_refused(change, tmp_path):
    text, *records = Convolution(ints(4, 3, 3)).__getstate__()["records"]
    header = json.dumps(json.loads(text.tobytes()) | change).encode()
    archive.save(tmp_path / "conv", [np.frombuffer(header, np.uint8), *records])
    with pytest.raises(InvalidArgumentError, match="damaged"):
        Convolution.load(tmp_path / "conv")


def test_an_inner_product_is_not_loaded_as_a_convolution(tmp_path):
    brgemm.InnerProduct(ints(4, 3)).save(tmp_path / "layer")
    with pytest.raises(InvalidArgumentError, match="does not hold a convolution"):
        Convolution.load(tmp_path / "layer")


@pytest.mark.parametrize(
    ("wei", "image", "options"),
    [
        ((64, 64, 3, 3), (4000, 4000), {}),
        ((8, 2048, 3, 3), (65, 65), {"dilation": 24}),
        ((8, 256, 3), (10**7,), {"dilation": 10**5}),
        ((8, 256, 3), (10**7,), {"stride": 10**4}),
    ],
)
def test_scratch_stays_within_l2(wei, image, options):
    src = np.broadcast_to(np.float32(0), (1, wei[1], *image))
    found = Convolution(np.zeros(wei, np.float32), **options, target="spacemit-x60").explain(src)
    assert found.impl == "jit"
    assert found.scratch <= TARGETS["spacemit-x60"].caches.l2


@pytest.mark.parametrize("name", [name for name in brgemm.targets() if name != "numpy"])
def test_a_bundle_has_every_routine(name):
    target, generator = Options.check(target=name).target, np.random.default_rng(3)
    listed = inventory.routines(target)
    for case in range(12):
        dtype, few = (np.float32, np.int8)[case % 2], case % 3 == 0
        src, wei, bias, options = random_case(generator, target.panel, dtype, few=few)
        scale = 1 if dtype == np.int8 else None
        operation = Convolution(wei, bias, **options, scale=scale, activation="gelu", target=name)._operation
        call = operation.check(None, src, None)
        assert {*operation.plan(call.problem(call.result_strides), 1).called} <= listed


def test_explaining_allocates_no_result():
    conv = Convolution(np.ones((4, 4, 3, 3), "f"), padding=10**6)
    src = np.ones((4, 3, 3), "f")
    assert "Convolution" in repr(conv)
    assert "2000001" in conv.explain(src, add=np.ones((4, 1, 1), "f")).problem
    with pytest.raises(InvalidArgumentError, match="the shape of the result"):
        Convolution(np.ones((4, 4, 3, 3), "f"), padding=2**31 - 1)(src)
