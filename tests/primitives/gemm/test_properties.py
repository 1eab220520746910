"""Random combinations of shape, layout and options, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import BOTH, IMPLS, assert_accurate, assert_exact, floats, ints, product, reseed, wide

import brgemm

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
shapes = st.tuples(st.integers(1, 40), st.integers(1, 200), st.integers(1, 140))
options = st.fixed_dictionaries({"impl": st.sampled_from([None, *IMPLS]), "threads": st.integers(1, 4)})


def draw_array(data, make, *shape, dtype=np.float32):
    """A view with its axes in any order, each stepped or reversed."""
    steps = [data.draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    order = data.draw(st.permutations(range(len(shape))))
    reseed(data.draw(st.integers(0, 9)))
    memory = make(*(shape[axis] * abs(steps[axis]) for axis in order), dtype=dtype)
    return memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("target", BOTH)
@quick
@given(shape=shapes, options=options, data=st.data())
def test_floats_are_within_the_bound(target, shape, options, data):
    mb, ic, oc = shape
    src, wei, bias, out = (draw_array(data, floats, *x) for x in ((mb, ic), (oc, ic), (oc,), (mb, oc)))
    assert_accurate(brgemm.inner_product(src, wei, bias, out=out, target=target, **options), src, wei, bias)
    assert_accurate(brgemm.InnerProduct(wei, bias, target=target, **options)(src), src, wei, bias)


@pytest.mark.parametrize("target", BOTH)
@settings(quick, max_examples=25)
@given(shape=shapes, zeros=st.tuples(st.integers(0, 255), st.integers(-128, 127)), data=st.data())
def test_integers_are_exact(target, shape, zeros, data):
    mb, ic, oc = shape
    src, wei = draw_array(data, ints, mb, ic, dtype=np.uint8), draw_array(data, ints, oc, ic, dtype=np.int8)
    options = {"src_zero_point": zeros[0], "wei_zero_point": zeros[1], "target": target}
    expected = product(wide(src) - zeros[0], wide(wei) - zeros[1])
    assert_exact(brgemm.inner_product(src, wei, **options), expected)
    assert_exact(brgemm.InnerProduct(wei, **options)(src), expected)


@pytest.mark.parametrize("target", BOTH)
@quick
@given(
    shapes=mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=9),
    options=options,
    data=st.data(),
)
def test_matmul_follows_numpy(target, shapes, options, data):
    a, b = (draw_array(data, ints, *shape) for shape in shapes.input_shapes)
    assert_exact(brgemm.matmul(a, b, target=target, **options), wide(a) @ wide(b))
