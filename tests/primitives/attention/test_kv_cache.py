"""`KVCache` and `attention(cache=)`, against float64 on the keys and values as they are stored."""

import copy
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from support import (
    BOTH,
    EVERYWHERE,
    HOSTS,
    X86,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    misaligned,
    needs_kernels,
    wide,
)

import brgemm
from brgemm import InvalidArgumentError, KVCache, attention, explain_attention
from brgemm.isa.targets import TARGETS
from brgemm.kernels.drivers.kv_cache import PANEL
from brgemm.primitives.attention import append, plan
from brgemm.primitives.attention.operation import Attend, AttendCached
from brgemm.primitives.common.options import Options
from brgemm.runtime import job

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
HALVES = ["spacemit-x60", *EVERYWHERE]  # with float16 instructions, and without


def reference(q, k, v, mask=None, causal=False):
    k, v = (wide(x).repeat(len(q) // len(x), axis=0) for x in (k, v))
    scores = wide(q) @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
    _, queries, keys = scores.shape
    if mask is not None:
        scores += (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)[..., :keys]
    weights = np.exp(scores) * (np.tri(queries, keys, keys - queries) if causal else 1)
    return weights @ v / np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)


def step(tokens, heads=4, kv_heads=2, depth=16):
    """q, k and v, with each token's heads side by side as a model has them."""
    return [floats(tokens, count, depth).swapaxes(0, 1) for count in (heads, kv_heads, kv_heads)]


def held(cache):
    keys, values = append.stored(cache.storage, len(cache), cache.depth)
    return keys.view(TYPES[cache.dtype]), values.view(TYPES[cache.dtype])


def spoil(cache, **options):
    """Fill the rest of the cache with what must never be seen."""
    length = len(cache)
    junk = np.resize(
        np.float32([np.nan, np.inf, -np.inf, 6e4]), (cache.kv_heads, cache.capacity - length, cache.depth)
    )
    cache.append(junk, junk, **options)
    cache.truncate(length)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((target, dtype) for target in (*HOSTS, "numpy") for dtype in TYPES),
        ("spacemit-x60", "float16"),
        ("spacemit-a100", "float16"),
        ("rvv256", "float16"),
        ("sifive-p670", "bfloat16"),
    ],
)
def test_random_conversations(target, dtype, variant):
    generator, tiny = np.random.default_rng(4), variant(target, tiny=True)
    for case in range(12 if target in HOSTS else 2):
        kv_heads, group = generator.integers(1, 4, 2)
        depth = generator.choice([1, 21, PANEL, 2 * PANEL + 8])
        cache = KVCache(kv_heads, depth, 500, dtype)
        options = {"target": tiny if case % 2 else target, "threads": 1 + case % 3}
        keys = values = np.empty((kv_heads, 0, depth), TYPES[dtype])
        for tokens in generator.permutation([0, 1, 1, 3, PANEL - 1, 8 * PANEL + 1]):
            spoil(cache, **options)
            _, k, v = step(tokens, kv_heads, kv_heads, depth)
            queries = min(tokens or 1, 40) if generator.integers(3) else generator.choice([1, 5, 40])
            q = floats(kv_heads * group, queries, depth)
            keys = np.concatenate([keys, k.astype(keys.dtype)], axis=1)
            values = np.concatenate([values, v.astype(keys.dtype)], axis=1)
            masks = [None, floats(queries, keys.shape[1]) > -1, floats(len(q), 1, 500)]
            mask, causal = masks[generator.integers(3)], bool(generator.integers(3))
            result = attention(q, k, v, mask, cache=cache, causal=causal, **options)
            assert_within(
                result, reference(q, keys, values, mask, causal), 2e-5, f"{cache}, {q.shape}, {k.shape}"
            )
            assert len(cache) == keys.shape[1]


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("tokens", [1, 30])
def test_bits_depend_on_no_threads_capacity_or_slices(target, tokens, variant, request):
    target, (_, *past), now = variant(target, tiny=True), step(470), step(tokens, heads=6)

    def run(capacity, threads):
        cache = KVCache(2, 16, capacity)
        cache.append(*past, target=target, threads=threads)
        return attention(*now, cache=cache, causal=True, target=target, threads=threads)

    expected = run(470 + tokens, 1)
    assert_same_bits(run(3000, 3), expected)
    assert_same_bits(run(512, 8), expected)
    request.getfixturevalue("short_slices")
    assert_same_bits(run(600, 4), expected)


@pytest.mark.parametrize("target", ["spacemit-x60", *BOTH])
def test_every_float16_is_rounded_and_read_exactly(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = halves[:0x7C00].astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    numbers = np.concatenate(
        [ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65519.996, 1e-40])]
    )
    for given in (np.resize(numbers, (1, 1500, 64)), halves.reshape(1, -1, 64)):
        cache = KVCache(1, 64, 1500)
        cache.append(given, given, target=target)
        for kept in held(cache):
            np.testing.assert_array_equal(kept, given.astype(np.float16))
    v = halves[::31].reshape(-1, 1, 45)
    result = attention(*np.zeros((2, *v.shape), np.float32), v, cache=KVCache(len(v), 45, 1), target=target)
    np.testing.assert_array_equal(result, v)


@pytest.mark.parametrize("target", HALVES)
def test_a_number_that_would_overflow_is_refused(target):
    cache, operands = KVCache(2, 16, 9), step(2)
    attention(*operands, cache=cache, target=target)  # so that the driver sees the next call first
    for name, operand in zip("kv", operands[1:], strict=True):
        operand[1, 1, 15] = -65520
        with pytest.raises(InvalidArgumentError, match=f"{name} holds -65520.*float16"):
            attention(*operands, cache=cache, target=target)
        assert len(cache) == 2
        assert np.isfinite(attention(*operands, cache=KVCache(2, 16, 9, "float32"), target=target)).all()
        operand[1, 1, 15] = np.nan
        assert np.isnan(attention(*operands, cache=copy.copy(cache), target=target)[2:, :, 15]).all()
        operand[1, 1, 15] = 0


@pytest.mark.parametrize("target", ["spacemit-x60", "rvv256", *X86])
def test_the_driver_refuses_what_the_checks_do(target, monkeypatch):
    """In a program, only the driver sees the values."""
    for operation in (append.Append, AttendCached):
        monkeypatch.setattr(operation, "check_values", lambda *_: None)
    cache, (q, k, v) = KVCache(2, 16, 9), step(2)
    for operands in ((q, k, v + 65530), (q, k, v, floats(3))):
        with pytest.raises(brgemm.ExecutionError, match="refused"):
            attention(*operands, cache=cache, target=target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(zip("qkv", step(6), strict=True)), "6 tokens after the cache's 4 would pass its capacity, 9"),
        ({"k": floats(1, 2, 16), "v": floats(1, 2, 16)}, r"the shape of k .* must be \(2, 2, 16\)"),
        ({"k": floats(2, 2, 2, 16)}, "the shape of k"),
        ({"k": floats(16)}, "the shape of k"),
        ({"v": floats(2, 2, 8)}, "the shape of v"),
        ({"v": floats(2, 3, 16)}, "the shape of v"),
        ({"v": np.ones((2, 2, 16), np.int8)}, "the type of v"),
        ({"q": floats(3, 2, 16)}, "must each divide"),
        ({"q": floats(4, 2, 8)}, "last sizes must be equal"),
        ({"mask": floats(2, 4)}, "the 6 keys"),
        ({"mask": floats(2, 7)}, "the 6 keys"),
        ({"mask": floats(3, 6)}, "the shape of mask"),
        ({"cache": []}, "must be a KVCache"),
    ],
)
def test_a_refused_call_changes_nothing(change, message):
    cache, out = KVCache(2, 16, 9), np.empty((4, 2, 16), np.float32)
    for keys in (2, 4):
        attention(*step(2), floats(2, keys), cache=cache, out=out)
    before = [x.copy() for x in (*held(cache), out)]
    arguments = dict(zip("qkv", step(2), strict=True), mask=floats(2, 6), cache=cache, out=out) | change
    with pytest.raises(InvalidArgumentError, match=message):
        attention(**arguments)
    for now, then in zip((*held(cache), out), before, strict=True):
        assert_exact(now, then)


def test_bad_caches_and_lengths_are_refused():
    for arguments in [
        (0, 8, 8),
        (1, 8.0, 8),
        (1, 8, -1),
        (1, 8, 8, "int8"),
        (2**31, 2**31, 2**31),
        (2**20, 64, 2**30),
    ]:
        with pytest.raises(InvalidArgumentError):
            KVCache(*arguments)
    cache = KVCache(2, 16, 9, np.float32)
    cache.append(*step(3)[1:])
    for length in (-1, 4, 1.0):
        with pytest.raises(InvalidArgumentError, match="length"):
            cache.truncate(length)
    cache.capacity = 99
    with pytest.raises(InvalidArgumentError, match="cannot be changed"):
        cache.append(*step(3)[1:])


@pytest.mark.fallback
def test_input_as_users_have_it():
    torch = pytest.importorskip("torch")
    operands = [x.astype(np.float16).astype(np.float32) for x in step(3)]
    expected = reference(*operands, causal=True)
    kinds = [
        misaligned,
        torch.tensor,
        np.ndarray.tolist,
        np.asfortranarray,
        np.float64,
        lambda x: x.astype(">f4")[None],
    ]
    for kind in kinds * 2:
        result = attention(*map(kind, operands), cache=KVCache(2, 16, 3), causal=True)
        assert_within(wide(result).reshape(expected.shape), expected, 1e-5)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_tokens(dtype, copied):
    cache, now = KVCache(2, 16, 5000, dtype), step(1)
    assert len(copied(cache)) == 0
    cache.append(*step(40)[1:])
    other = copied(cache)
    expected = attention(*now, cache=cache)
    cache.truncate(0)
    spoil(cache)
    assert_same_bits(attention(*now, cache=other), expected)
    assert len(pickle.dumps(other)) < 20_000


@needs_kernels
def test_decoding_is_checked_and_planned_once(monkeypatch):
    cache = KVCache(2, 16, 70)
    for keys in range(1, 71):
        (q, k, v), mask = step(1), floats(1, keys)
        assert_within(attention(q, k, v, mask, cache=cache), reference(q, *held(cache), mask), 1e-5)
        if keys == 2:
            monkeypatch.setattr(AttendCached, "check", None)
            monkeypatch.setattr(append.Append, "check", None)


def test_an_explanation_appends_nothing_and_says_how_keys_are_read():
    cache = KVCache(2, 16, 99)
    assert "read as they lie" in str(explain_attention(*step(1), cache=cache, target="spacemit-x60"))
    assert explain_attention(*step(1), cache=cache, target="rvv128").impl == "jit"
    assert len(cache) == 0


@pytest.mark.parametrize("target", [*HOSTS, "numpy"])
def test_masked_rows_may_be_nan_as_in_onnx(target):
    operation = Attend(Options.check(target=target), False, None, masked_rows=math.nan)
    result = operation.run((None, *step(2), np.array([[False, False], [True, False]])))
    assert np.isnan(result[:, 0]).all()
    assert np.isfinite(result[:, 1]).all()


@pytest.mark.parametrize("name", [name for name in brgemm.targets() if name != "numpy"])
def test_a_bundle_has_every_routine(name):
    options = Options(TARGETS[name], name, threads=1)
    listed = {*plan.routines(options.target), *append.routines(options.target), *job.ROUTINES}
    for dtype in TYPES:
        for tokens in (1, 4, 40):
            (q, k, v), storage, length = step(tokens), KVCache(2, 16, 50, dtype).storage, np.zeros(1, int)
            for operation, given in (
                (append.Append(options, 16, 50), (storage, k.astype(np.float16), v, length)),
                (AttendCached(options, True, None, 16, 50), (None, q, k, v, None, storage, length)),
            ):
                call = operation.check(*given)
                assert {*operation.plan(operation.problem(call, call.result_strides), 1).routines} <= listed
