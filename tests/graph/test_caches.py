"""KV caches in programs."""

import copy
import sys

import numpy as np
import pytest
from support import (
    BOTH,
    EVERYWHERE,
    HOSTS,
    assert_same_bits,
    assert_within,
    floats,
    needs_kernels,
    product,
    wide,
)

import brgemm
from brgemm import InnerProduct, InvalidArgumentError, KVCache, attention, program, rope
from brgemm.errors import TraceError
from brgemm.kernels.drivers.kv_cache import PANEL
from brgemm.primitives.common.operation import Operation

HEADS, KV_HEADS, DEPTH, WIDTH = 4, 2, 16, 24
LAYERS = 2


def by_head(x):
    return x.reshape(len(x), x.shape[1] // DEPTH, DEPTH).swapaxes(0, 1)


def by_token(x):
    return x.swapaxes(0, 1).reshape(x.shape[1], HEADS * DEPTH)


def new_caches(capacity=100, dtype="float16"):
    return [KVCache(KV_HEADS, DEPTH, capacity, dtype) for _ in range(LAYERS)]


def lengths(caches):
    return [len(cache) for cache in caches]


class Decoder:
    """Layers of attention, with one set of weights."""

    def __init__(self, positions=100):
        shapes = [(heads * DEPTH, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)] + [(WIDTH, HEADS * DEPTH)]
        self.weights = [floats(*shape) / 8 for shape in shapes]
        self.q, self.k, self.v, self.o = map(InnerProduct, self.weights)
        self.angles = np.outer(np.arange(positions), np.geomspace(1, 0.01, DEPTH // 2))
        self.cos, self.sin = np.float32([np.cos(self.angles), np.sin(self.angles)])
        self.traces = 0

    def __call__(self, x, caches, mask=None):
        self.traces += 1
        for cache in caches:
            q, k = (rope(by_head(layer(x)), self.cos, self.sin, cache) for layer in (self.q, self.k))
            x = x + self.o(by_token(attention(q, k, by_head(self.v(x)), mask, cache=cache, causal=True)))
        return x

    def exact(self, x):
        """Of a whole text, with no cache."""
        x, turns = wide(x), np.exp(1j * self.angles[: len(x)])
        for _ in range(LAYERS):
            q, k, v = (by_head(product(x, wei)) for wei in self.weights[:3])
            q, k = ((y[..., : DEPTH // 2] + 1j * y[..., DEPTH // 2 :]) * turns for y in (q, k))
            k, v = (y.repeat(HEADS // KV_HEADS, axis=0) for y in (k, v))
            weights = np.exp((q @ k.conj().swapaxes(1, 2)).real / DEPTH**0.5) * np.tri(len(x))
            x = x + product(by_token(weights @ v / weights.sum(axis=2, keepdims=True)), self.weights[3])
        return x


def converse(step, x, caches, prompt):
    """A prompt, and then a token at a time."""
    return np.concatenate([step(part, caches) for part in np.split(x, range(prompt, len(x)))])


@pytest.mark.parametrize("target", ["spacemit-x60", *EVERYWHERE])
def test_a_growing_cache_agrees_with_float64_and_is_no_new_trace(target):
    model, x, caches = Decoder(), floats(PANEL + 2, WIDTH), new_caches()
    step = program(model, target=target)
    assert_within(converse(step, x, caches, PANEL - 2), model.exact(x), 2e-3)
    assert all(bool(each.reason) == (target == "numpy") for each in step.explain(x[:1], caches).steps)
    assert step(x[:0], caches).shape == (0, WIDTH)
    assert lengths(caches) == [len(x)] * LAYERS
    assert model.traces == 3


@needs_kernels
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_step_is_one_native_call_with_the_bits_of_direct_calls(dtype, monkeypatch):
    model, x = Decoder(), floats(12, WIDTH)
    expected, step = converse(model, x, new_caches(dtype=dtype), 7), program(model)
    converse(step, x[:8], new_caches(dtype=dtype), 7)
    monkeypatch.setattr(Operation, "run", None)
    assert_same_bits(converse(step, x, new_caches(dtype=dtype), 7), expected)


@pytest.mark.parametrize("target", BOTH)
def test_bits_depend_on_no_threads_capacity_or_slices(target, variant, request):
    model, x, target = Decoder(), floats(43, WIDTH), variant(target, tiny=True)

    def run(threads, capacity):
        return converse(program(model, threads=threads, target=target), x, new_caches(capacity), 40)

    expected = run(1, len(x))
    assert_same_bits(run(3, 700), expected)
    request.getfixturevalue("short_slices")
    assert_same_bits(run(4, 64), expected)


def test_truncating_forgets_even_what_is_not_finite():
    model, x, caches = Decoder(), floats(9, WIDTH), new_caches(dtype="float32")
    step = program(model)
    step(x[:5], caches)
    step(np.full_like(x, np.nan), caches)
    for cache in caches:
        cache.truncate(4)
    assert_within(converse(step, x[4:], caches, 1), model.exact(x)[4:], 1e-5)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize(
    ("positions", "capacity", "factor", "mask", "message"),
    [
        (9, 5, 1, None, "2 tokens after the cache's 4 would pass its capacity, 5"),
        (5, 9, 1, None, "2 tokens after the cache's 4 would pass the rows of cos and sin, 5"),
        (9, 9, 1e6, None, "too large for a float16 cache"),
        (9, 9, 1, np.ones(7, bool), "the 6 keys"),
    ],
    ids=["capacity", "table", "range", "mask"],
)
def test_a_refused_call_changes_no_length(target, positions, capacity, factor, mask, message):
    model, x = Decoder(positions), floats(6, WIDTH)
    caches = [KVCache(KV_HEADS, DEPTH, 7, "float32"), KVCache(KV_HEADS, DEPTH, capacity)]  # the last refuses
    step = program(model, target=target)
    for tokens in x[:2], x[2:4]:
        step(tokens, caches)
    with pytest.raises(InvalidArgumentError, match=message):
        step(x[4:] * factor, caches, mask)
    assert lengths(caches) == [4, 4]
    assert_within(step(x[4:5], caches), model.exact(x[:5])[4:], 2e-3)


def test_a_mask_as_long_as_the_capacity_is_no_new_trace():
    model, x, mask = Decoder(), floats(6, WIDTH), np.arange(100) % 3 != 1
    step, caches, others = program(model), new_caches(), new_caches()
    results = [step(token[None], caches, mask) for token in x]
    assert model.traces == 1
    for keys, result in enumerate(results, 1):
        assert_same_bits(result, model(x[keys - 1 : keys], others, mask[:keys]))


def test_one_call_may_use_a_cache_many_times():
    model, x, caches = Decoder(), floats(8, WIDTH), new_caches(11, "float32")
    run = program(lambda x: [model(x[:3], caches), model(x[3:], caches)])
    assert_within(np.concatenate(run(x)), model.exact(x), 1e-5)
    with pytest.raises(InvalidArgumentError, match="8 tokens after the cache's 8"):
        run(x)
    assert lengths(caches) == [8, 8]


def test_caches_keep_their_own_lengths_and_grow_with_no_result():
    (short, long), (q, k, v) = new_caches(), floats(3, KV_HEADS, 3, DEPTH)
    long.append(k, v)
    expected = [copy.copy(cache) for cache in (short, long)]

    def function(first, second):
        first.append(k, v)
        attention(q, v, k, cache=second)
        return second

    run = program(function)
    for order in 1, -1:
        assert run(*[short, long][::order]) is [short, long][::order][1]
        function(*expected[::order])
    assert lengths([short, long]) == [6, 9]
    for cache, other in zip([short, long], expected, strict=True):
        assert_same_bits(attention(q, k, v, cache=cache), attention(q, k, v, cache=other))


def test_one_cache_cannot_stand_for_two():
    model, x, (cache, _) = Decoder(), floats(1, WIDTH), new_caches()
    for call in (
        lambda: program(model)(x, [cache, cache]),
        lambda: program(lambda given: model(x, [given, cache]))(cache),
    ):
        with pytest.raises(InvalidArgumentError, match="one cache twice"):
            call()
    assert len(cache) == 0


@pytest.mark.parametrize(
    "freeze", [len, bool, copy.copy, lambda cache: cache.truncate(0), lambda _: KVCache(1, 1, 1)]
)
def test_what_would_freeze_a_cache_is_refused(freeze):
    cache, _ = new_caches()
    for function in (freeze, lambda _: freeze(cache)):
        with pytest.raises(TraceError, match=r"\.py, line \d+: a cache"):
            program(function)(cache)


def test_a_traced_cache_is_no_use_after_its_trace():
    kept, model, x = [], Decoder(), floats(KV_HEADS, 1, DEPTH)
    program(kept.append)(new_caches()[0])
    for use in (
        len,
        lambda cache: cache.append(x, x),
        lambda cache: rope(x, model.cos, model.sin, cache),
        program(lambda cache: cache.append(x, x)),
    ):
        with pytest.raises(brgemm.BrgemmError, match=r"test_caches\.py, line"):
            use(kept[0])


@needs_kernels
@pytest.mark.usefixtures("short_slices")
def test_ctrl_c_at_any_line_grows_all_the_caches_or_none(variant):
    model, x, caches = Decoder(), floats(3, WIDTH), new_caches()
    step = program(model, target=variant(HOSTS[0]))
    expected = converse(step, x, caches, 1)[2:]

    def is_interrupted_after(lines):
        def count(frame, event, _):
            nonlocal lines
            lines -= event == "line"
            if lines < 0:
                raise KeyboardInterrupt
            return count if frame.f_globals["__name__"].startswith(watched) else None

        before = sys.gettrace()
        try:
            sys.settrace(count)
            step(x[2:], caches)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    watched = "brgemm.graph", "brgemm.primitives", "brgemm.runtime.job"
    lines, seen = 0, set()
    while True:
        for cache in caches:
            cache.truncate(2)
        if not is_interrupted_after(lines := lines + 1):
            break
        seen.add(tuple(lengths(caches)))
        if len(caches[0]) == 2:
            assert_same_bits(step(x[2:], caches), expected)
    assert seen == {(2, 2), (3, 3)}
