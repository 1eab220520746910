import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from brgemm import strides

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(SHAPES, st.data())
def test_reshaping_is_a_view_exactly_when_numpy_makes_one(shape, data):
    steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    whole = np.arange(math.prod(shape) * 2 ** steps.count(2))
    whole = whole.reshape([size * abs(step) for size, step in zip(shape, steps, strict=True)])
    array = whole[(*(slice(None, None, step) for step in steps), ...)]
    array = array.transpose(data.draw(st.permutations(range(len(shape)))))
    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
    expected = array.reshape(first, 1, -1)
    found = strides.reshaped(array.shape, array.strides, expected.shape, array.itemsize)
    assert (found is not None) == np.shares_memory(expected, array)
    if found:
        assert np.array_equal(np.lib.stride_tricks.as_strided(array, expected.shape, found), expected)
