"""`Convolution` on 8-bit operands, against PyTorch in float64."""

import pickle

import numpy as np
import pytest
from support import BOTH, EVERYWHERE, HOSTS, assert_exact, assert_within, floats, ints
from test_convolution import LAYOUTS, channels_last, random_case, reference

import brgemm
from brgemm import Convolution, InvalidArgumentError
from brgemm.isa.targets import TARGETS


def exact_sums(src, wei, bias, src_zero_point, wei_zero_point, **options):
    zeros = np.reshape(wei_zero_point, (-1, *[1] * (wei.ndim - 1)))
    return reference(src.astype(int) - src_zero_point, wei.astype(int) - zeros, bias, **options)


@pytest.mark.parametrize("target", [*EVERYWHERE, "rvv128", "rvv1024"])
def test_random_sums_are_exact_and_padding_is_the_zero_point(target, variant):
    generator, tiny = np.random.default_rng(4), variant(target, tiny=True)
    for case in range(60 if target in HOSTS else 8):
        src_type, wei_type = generator.choice(["int8", "uint8"], 2)
        src, wei, _, options = random_case(
            generator, TARGETS[target].panel or 16, wei_type, few=case % 3 == 0
        )
        src, bias = generator.choice(LAYOUTS)(src.view(src_type)), ints(len(wei), dtype=np.int32) * 1000
        zeros = {
            "src_zero_point": int(ints(1, dtype=src_type)[0]),
            "wei_zero_point": ints(len(wei), dtype=wei_type) if case % 4 == 0 else 0,
        }
        where = {"target": tiny if case % 2 else target, "threads": 1 + case % 3}
        conv = Convolution(wei, bias, **options, **zeros, **where)
        result = conv(src)
        assert result.dtype == np.int32
        assert_exact(result, exact_sums(src, wei, bias, **zeros, **options), f"{conv} {src.strides}")


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("groups", [1, 36])
def test_the_extremes_do_not_saturate(target, groups):
    src, wei = np.zeros((1, 36, 4, 5), np.uint8), np.full((36, 36 // groups, 3, 3), -128, np.int8)
    zeros = {"src_zero_point": 255, "wei_zero_point": 127}
    result = Convolution(wei, padding=1, groups=groups, **zeros, target=target)(src)
    assert_exact(result, exact_sums(src, wei, None, **zeros, padding=1, groups=groups))


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("groups", [1, 37])
@pytest.mark.parametrize("lay", [np.asarray, channels_last])
def test_the_epilogue_scales_each_channel_and_requantises(target, groups, lay):
    src, wei = lay(ints(2, 37, 5, 7, dtype=np.uint8)), ints(37, 37 // groups, 3, 3, dtype=np.int8)
    bias, scale = ints(37, dtype=np.int32) * 999, np.float32(2) ** -(7 + np.arange(37, dtype=np.float32) % 5)
    options = {"padding": 1, "groups": groups, "src_zero_point": 131, "wei_zero_point": 0}
    real = exact_sums(src, wei, bias, **options) * scale[:, None, None]
    options |= {"scale": scale, "target": target}
    add = lay(floats(*real.shape))
    result = Convolution(wei, bias, **options, activation="relu")(src, add=add)
    assert_within(result, np.maximum(real, 0) + add, 1e-3)
    for type, zero, activation in (("uint8", 120, None), ("int8", -7, "relu")):
        conv = Convolution(wei, bias, **options, out_dtype=type, out_zero_point=zero, activation=activation)
        levels = np.rint(np.maximum(real, 0) if activation else real) + zero
        result = conv(src)
        assert result.dtype == type
        assert_exact(result, np.clip(levels, np.iinfo(type).min, np.iinfo(type).max))


@pytest.mark.parametrize("target", BOTH)
def test_a_small_depthwise_window_requantises_in_its_tile_with_the_same_bits(target, variant):
    generator, tiny = np.random.default_rng(6), variant(target, tiny=True)
    activations = [None, "relu", brgemm.Clamp(-20.5, 33.3), brgemm.Clamp(900, 999)]
    for case in range(40 if target in HOSTS else 8):
        type, channels = ("int8", "uint8")[case % 2], int(generator.choice([16, 48, 240]))
        padding = [generator.integers(most, size=2).tolist() for most in (3, 5)]
        sizes = [max(1, 3 - sum(ends)) + generator.choice([1, 4, 13]) for ends in padding]
        src = channels_last(ints(2, channels + 5, *sizes, dtype=type))[:, 2:-3]
        wei, bias = ints(channels, 1, 3, 3, dtype=np.uint8), ints(channels, dtype=np.int32) * 999
        src_zero, out_zero = ints(2, dtype=type).tolist()
        options = {"stride": 1 + case // 2 % 2, "padding": padding, "groups": channels, "out_dtype": type}
        options |= {"src_zero_point": src_zero, "out_zero_point": out_zero, "wei_zero_point": 128}
        options |= {"scale": floats(channels) / 200, "activation": activations[generator.integers(4)]}
        conv = Convolution(wei, bias, **options, target=tiny if case % 4 else target, threads=1 + case % 3)
        expected = Convolution(wei, bias, **options, target="numpy")(src)
        assert "in place" in str(conv.explain(src)) or expected.shape[-1] == 1
        assert_exact(conv(src), expected)


@pytest.mark.parametrize("groups", [1, 6])
def test_a_layer_is_saved_and_takes_new_parameters_for_a_call(groups, tmp_path):
    src, wei = ints(1, 6, 9, dtype=np.int8), ints(6, 6 // groups, 3, dtype=np.uint8)
    bias, zeros = ints(6, dtype=np.int32), ints(6, dtype=np.uint8)
    options = {"padding": 2, "groups": groups, "wei_zero_point": zeros}
    result = {"scale": 2.0**-9, "out_dtype": "int8", "out_zero_point": 3}
    conv = Convolution(wei, bias, **options, **result, src_zero_point=-9)

    def expected(zero, scale):
        return np.clip(np.rint(exact_sums(src, wei, bias, zero, **options) * scale) + 3, -128, 127)

    conv.save(tmp_path / "conv")
    loaded = [Convolution.load(tmp_path / "conv", target=target) for target in (None, "rvv256", "numpy")]
    for twin in (conv, *loaded, pickle.loads(pickle.dumps(conv))):
        assert_exact(twin(src), expected(-9, 2.0**-9))
        assert_exact(twin(src, scale=2.0**-8, src_zero_point=5), expected(5, 2.0**-8))
        assert_exact(twin.dequantize(), (wei.astype(int) - zeros[:, None, None]) * 2.0**-9)


def test_like_layers_keep_their_own_parameters_in_a_program():
    src = ints(1, 8, 5, 5, dtype=np.uint8)
    layers = [
        Convolution(ints(8, 8, 3, 3, dtype=np.int8), padding=1, scale=scale, src_zero_point=zero)
        for scale, zero in ((0.5, 0), (0.25, 3), (2, 3), (2, 4))
    ]
    results = brgemm.program(lambda x: [layer(x) for layer in layers])(src)
    for layer, result in zip(layers, results, strict=True):
        assert_exact(result, layer(src))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": floats(1, 3, 5)}, "must be int8 or uint8"),
        ({"bias": floats(4)}, "the type of bias"),
        ({"bias": np.full(4, 2**31 - 1)}, "can overflow"),
        ({"activation": "relu"}, "needs a float result"),
        ({"out_dtype": "uint8"}, "without scale="),
        ({"src_zero_point": -1}, "src_zero_point"),
        ({"wei_zero_point": 200}, "wei_zero_point"),
        ({"scale": [1, 2]}, "the shape of scale"),
        ({"scale": 1, "out_zero_point": 3}, "out_zero_point"),
        ({"wei": np.ones((1, 3, 30000), np.int8), "padding": "same"}, "can overflow"),
        ({"wei": floats(4, 3, 3), "src": floats(1, 3, 5), "scale": 2}, "only for int8"),
    ],
)
def test_bad_integer_options_are_named(change, message):
    options = {"wei": np.ones((4, 3, 3), np.int8), "src": ints(1, 3, 5, dtype=np.uint8), **change}
    src = options.pop("src")
    with pytest.raises(InvalidArgumentError, match=message):
        Convolution(**options)(src)
