"""A trace never freezes data in silence."""

import numpy as np
import pytest
from support import assert_exact, assert_within, floats, ints, product

import brgemm
from brgemm import InnerProduct, KVCache, TraceError, program
from brgemm.graph import function as programs

OFFSET = np.ones(4, np.float32)


def assign(x):
    x[0] = 1


def add_to_argument(x):
    x += 1


def add_to_array(x):
    total = np.zeros(4, np.float32)
    total += x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[0] else -x,
        lambda x: x if x[0] == 0 else -x,
        lambda x: x * float(x[0]),
        lambda x: x * int(x[0]),
        lambda x: -np.asarray(x),
        lambda x: np.array([x, x]),
        lambda x: np.exp(-x),
        lambda x: np.sort(-x),
        lambda x: x.sum(),
        lambda x: x.tolist(),
        lambda x: x**2,
        lambda x: x[[0, 1]],
        lambda x: x[4],
        lambda x: x.reshape(3),
        lambda x: x.astype(np.int32),
        lambda x: x * len(KVCache(1, 4, 4)),
        lambda x: KVCache(1, 4, 4).truncate(0),
        lambda x: brgemm.softmax(x, out=OFFSET),
        lambda x: InnerProduct(x.reshape(2, 2)),
        assign,
        add_to_argument,
        add_to_array,
    ],
)
def test_what_a_trace_cannot_repeat_names_its_line(function):
    *_, (_, _, last_line) = function.__code__.co_lines()
    with pytest.raises(brgemm.BrgemmError, match=rf"test_tracing\.py, line {last_line}:"):
        program(function)(ints(4))
    assert_exact(brgemm.activate(OFFSET, "relu"), OFFSET)  # nothing is recorded any more


def test_a_value_is_no_use_after_its_trace():
    kept, x = [], ints(4)
    program(kept.append)(x)
    [value] = kept
    for use in (np.asarray, brgemm.softmax, lambda y: y + 1, lambda y: y[1:], program(lambda y: y)):
        with pytest.raises(brgemm.BrgemmError, match=r"test_tracing\.py, line"):
            use(value)
    with pytest.raises(TraceError, match="trace that is over"):
        program(lambda y: y + value)(x)


def test_adding_in_place_reaches_every_name():
    def function(x):
        y = alias = x * 2
        y += x
        return alias

    x = ints(4)
    assert_exact(program(function)(x), 3 * x)


def test_writes_to_closed_over_arrays_are_seen():
    wei, table, x = ints(6, 6), ints(6, 12), ints(6, 6)
    layer, strided, swapped = InnerProduct(ints(6, 6)), table[:, ::2], ints(6).astype(">f4")
    halves = ints(6, dtype=np.float16)

    def function(x):
        # A call that a shortcut knows, with no traced operand; and operands that the checks would copy.
        return brgemm.inner_product(x, strided, halves) + layer(wei) * swapped

    run = program(function)
    for _ in range(3):
        expected = function(x)
        assert_exact(run(x), expected)
        for array in (wei, table, swapped, halves):
            array[...] += 1


@pytest.mark.parametrize("kept", [False, True])
def test_a_layer_that_the_function_makes_sees_the_writes_that_it_would_without_a_program(kept):
    wei, x, layers = ints(5, 4), ints(3, 4), []

    def function(x):
        if kept and not layers:
            layers.append(InnerProduct(wei))
        return (layers[0] if kept else InnerProduct(wei))(x)

    run = program(function)
    for _ in range(2):
        for _ in range(3):
            assert_exact(run(x), function(x))
        wei += 1


def test_a_call_s_own_scale_is_read_each_time():
    wei, x, scale = ints(4, 8, dtype=np.int8), ints(2, 8, dtype=np.int8), np.ones(4, np.float32)
    layer = InnerProduct(wei)
    run = program(lambda x: (layer(x, scale=scale), brgemm.inner_product(x, wei, scale=scale)))
    for _ in range(2):
        for result in run(x):
            assert_exact(result, product(x, wei) * scale)
        scale *= 2


def plus_offset(x):
    return x + OFFSET


def test_a_name_that_is_bound_anew_is_traced_again(monkeypatch):
    gain, x, traces = np.full(4, 2, np.float32), ints(4), 0

    @program
    def function(x):
        nonlocal traces
        traces += 1
        return plus_offset(x * gain)

    assert_exact(function(x), 2 * x + 1)
    function(x[None])
    function(x)
    assert traces == 2
    gain = gain * 2
    assert_exact(function(x), 4 * x + 1)
    monkeypatch.setitem(globals(), "OFFSET", OFFSET * 5)
    assert_exact(function(x), 4 * x + 5)
    assert traces == 4


def test_traces_are_bounded():
    run = program(lambda x: x * 2)
    for rows in range(1, 2 * programs.MOST_TRACES):
        x = floats(rows)
        assert_within(run(x), 2 * x, 0)
    assert len(run._traces) == programs.MOST_TRACES
