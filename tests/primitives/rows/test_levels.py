"""Work on 8-bit levels, against ONNX's formulas."""

from itertools import product

import numpy as np
import pytest
from support import EVERYWHERE, assert_same_bits, assert_within, floats, ints, wide

import brgemm
from brgemm.primitives.rows.functions import combine_levels, dequantize, quantize, quantize_dynamic, translate
from brgemm.primitives.rows.levels import Levels

TYPES = ["int8", "uint8"]


def layouts(x):
    return x, x.T, x[:, :16], x[::-1, ::2], x[0, 0, ...], x[:0]


def rounded(values, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.rint(values) + int(zero_point), limits.min, limits.max).astype(zero_point.dtype)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("type", TYPES)
def test_quantising_and_back_has_onnxs_bits(type, target):
    scale, zero_point = np.array(0.3, np.float32), np.array(100, type)
    ties = (np.arange(-300, 300, dtype=np.float32).reshape(8, 75) + 0.5) * scale
    ties[1, :3] = np.inf, -np.inf, 1e38
    for x in layouts(ties) * 2:
        with np.errstate(over="ignore"):
            levels = quantize(x, scale, zero_point, target=target)
            assert_same_bits(levels, rounded(x / scale, zero_point))
        expected = (levels.astype(np.float32) - np.float32(100)) * scale
        assert_same_bits(dequantize(levels, scale, zero_point, target=target), expected)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_any_scale_divides_exactly_beside_each_tie(target):
    zero_point, odd = np.array(-7, np.int8), np.float32([2 - 2**-23, 1 + 2**-23, 1e-42, 1e-30, 3e35, -0.3])
    for scale in np.concatenate([np.exp(9 * floats(60)), odd]):
        ties = (np.arange(-130, 140, dtype=np.float32) + 0.5) * scale
        x = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(np.float32)
        x[0, :4] = np.inf, -np.inf, 3e38, -3e38
        with np.errstate(over="ignore", under="ignore"):
            assert_same_bits(quantize(x, scale, zero_point, target=target), rounded(x / scale, zero_point))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_range_passes_over_nan_which_takes_the_lowest_level(target):
    x = np.float32([np.nan, -51, 204, np.nan] * 9)
    levels, scale, zero_point = quantize_dynamic(x, target=target)
    assert (levels.tolist(), scale, zero_point) == ([0, 0, 255, 0] * 9, 1, 51)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_dynamic_range_includes_zero(target):
    for x in (floats(5, 77), floats(9, 9).T + 9, -abs(floats(3)), np.zeros(4, "f"), np.zeros((0, 2), "f")):
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.float32(255) or np.float32(1)
        zero_point = rounded(-low / scale, np.uint8(0))
        expected = rounded(x / scale, zero_point), scale, zero_point
        for actual, wanted in zip(quantize_dynamic(x, target=target), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("target", [*EVERYWHERE, "rvv128"])
def test_a_table_translates_every_byte(target):
    table = ints(256, dtype=np.int8)
    for type in TYPES:
        for x in layouts(ints(40, 77, dtype=type)):
            assert_same_bits(translate(x, table.tobytes(), "int8", target=target), table[x.view(np.uint8)])


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_arithmetic_is_within_one_level_for_every_pair(name, target):
    for types in product(TYPES, repeat=3):
        levels = tuple(map(Levels, types, (0.043, 0.11, 0.9 if name == "multiply" else 0.13), (3, 120, 60)))
        left, right = (np.arange(256).astype(type) for type in types[:2])
        exact = getattr(np, name)((wide(left)[:, None] - 3) * 0.043, (wide(right) - 120) * 0.11)
        expected = rounded(exact / levels[2].scale, np.array(60, types[2]))
        for columns, repeats in ((256, 1), (13, 1), (250, 250)):
            column = left[:, None].repeat(repeats, axis=1)
            actual = combine_levels(name, column, right[:columns], levels, target=target)
            assert actual.dtype == types[2]
            assert_within(actual, expected[:, :columns], 1)
            assert (actual != expected[:, :columns]).mean() < 0.01


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_program_finds_each_calls_range(target):
    def there_and_back(x):
        return dequantize(*quantize_dynamic(x.T, target=target), target=target)

    program = brgemm.program(there_and_back, target=target)
    for x in (floats(5, 77), floats(5, 77) * 9 + 4):
        assert_same_bits(program(x), there_and_back(x))
    assert target == "numpy" or not any(step.reason for step in program.explain(x).steps)
