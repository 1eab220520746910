"""Convolution and attention in this very process, with their operands against protected pages."""

import platform

import numpy as np
import pytest
from support import assert_exact, assert_within, floats, ints, needs_kernels
from test_board import guarded

import brgemm
from brgemm.primitives.rows.functions import combine, copy

pytestmark = [pytest.mark.board, needs_kernels]
# Compiling is slow inside riscv64 Python, so there these keep to few types, and to tiles of one or two rows.
TYPES = ["float32"] if platform.machine() == "riscv64" else ["float32", "float16"]


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_convolution_stays_inside_its_operands(dtype, at_end):
    wei, options = ints(9, 19, 3, 3), {"padding": 1, "stride": (1, 6)}
    conv = brgemm.Convolution(wei, **options, threads=1, impl="jit")
    for order in "CF":
        src, add = ints(19, 3, 11, dtype=dtype).copy(order), ints(9, 3, 2, dtype=dtype).copy(order)
        expected = brgemm.Convolution(wei, **options, target="numpy")(src, add=add)
        src, add, out = (guarded(x, at_end) for x in (src, add, add))
        for _ in range(2):  # the second call takes the shortcut
            out[...] = np.nan
            assert_exact(conv(src, out, add), expected)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_attention_stays_inside_a_growing_cache(dtype, at_end):
    for keys in (1, 32, 37):
        operands = [floats(2, 1, 9, dtype=dtype), *floats(2, 1, keys, 9, dtype=dtype), floats(keys) > -1]
        q, k, v, mask, out = (guarded(x, at_end) for x in (*operands, operands[0]))
        brgemm.attention(q, k, v, mask, out=out, threads=1, impl="jit")
        assert_within(out, brgemm.attention(*operands, target="numpy"), 1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_work_on_rows_stays_inside_its_operands(dtype, at_end):
    x, out, weight, table = (
        guarded(floats(*shape, dtype=dtype), at_end) for shape in [(9, 38), (9, 38), (38,), (10, 19)]
    )
    across = guarded(x.copy("F"), at_end)
    for function, operands in [
        (brgemm.layer_norm, (x, weight, weight)),
        (brgemm.rope, (x, table, table, 1)),
        (combine, ("multiply", across, weight)),
        (copy, (across,)),
    ]:
        function(*operands, out=out, threads=1, impl="jit")
        assert_within(out, function(*operands, target="numpy"), 1e-5 if dtype == "float32" else 1e-2)
