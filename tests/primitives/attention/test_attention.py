"""`attention`, against PyTorch in float64."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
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
from brgemm import InvalidArgumentError, UnsupportedError, attention, explain_attention
from brgemm.isa.targets import TARGETS
from brgemm.primitives.attention import checks, plan
from brgemm.primitives.attention.operation import Attend
from brgemm.primitives.common.options import Options
from brgemm.runtime import job

ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def reference(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (torch.tensor(wide(x)) for x in (q, k, v))
    added = torch.zeros(q.shape[-2], k.shape[-2], dtype=torch.float64)
    if mask is not None:
        added = added + torch.tensor(np.where(mask, 0, -np.inf) if mask.dtype == bool else wide(mask))
    if causal:
        added = added.masked_fill(torch.ones(added.shape[-2:]).tril() == 0, -math.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, added, scale=scale, enable_gqa=q.ndim > 2).numpy()


def check(q, k, v, mask=None, *, causal=False, scale=None, **options):
    actual = attention(q, k, v, mask, causal=causal, scale=scale, **options)
    expected = reference(q, k, v, mask, causal, scale)
    assert actual.dtype == q.dtype
    note = (
        f"{q.shape} {q.strides}, {k.shape} {k.strides}, {v.shape}, {getattr(mask, 'shape', None)}, {causal}"
    )
    assert_within(actual, expected, 2e-5 + ROUNDING[q.dtype.name] * abs(expected), note)
    return actual


def qkv(heads=4, kv_heads=2, queries=7, keys=19, depth=16, dtype=np.float32):
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [floats(1, *shape, depth, dtype=dtype) for shape in shapes]


def laid_out(array, generator):
    """The same values with the axes in another order in memory, and perhaps with gaps or backwards."""
    order, step = generator.permutation(array.ndim), generator.choice([1, 1, 1, 2, -1])
    room = np.empty([array.shape[axis] * abs(step) + 1 for axis in order], array.dtype)
    view = room[(slice(None, None, step),) * array.ndim].transpose(np.argsort(order))
    view = view[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def random_case(generator, panel, dtype=np.float32):
    kv_heads, group, batch = generator.integers(1, 4, 3)
    queries = generator.choice([1, 2, 7, 50, 61])
    keys = generator.choice([1, 5, panel - 1, panel, panel + 1, 3 * panel + 9, 300])
    depth, value_depth = generator.choice([1, 8, 21, panel, panel + 8], 2)
    scores = batch, kv_heads * group, queries, keys
    operands = [
        floats(*scores[:3], depth, dtype=dtype),
        floats(batch, kv_heads, keys, depth, dtype=dtype),
        floats(batch, kv_heads, keys, value_depth, dtype=dtype),
    ]
    if kind := generator.integers(3):
        shape = [size if generator.integers(3) else 1 for size in scores][generator.integers(3) :]
        operands.append(floats(*shape) > -0.5 if kind == 1 else floats(*shape, dtype=dtype))
    operands = [laid_out(x, generator) if generator.integers(2) else x for x in operands]
    return operands, {
        "causal": bool(generator.integers(2)),
        "scale": generator.choice([None, None, 0.2, -0.3, 0]),
    }


@pytest.mark.parametrize("target", [*EVERYWHERE, "rvv1024", "sifive-p670"])
def test_random_cases(target, variant):
    generator, tiny = np.random.default_rng(1), variant(target, tiny=True)
    for case in range(80 if target in HOSTS else 12):
        operands, options = random_case(generator, TARGETS[target].panel or 16)
        check(*operands, **options, target=tiny if case % 2 else target, threads=1 + case % 3)


@pytest.mark.parametrize("target", [*BOTH, "rvv128", "rvv512", "rvv1024"])
@pytest.mark.parametrize(("queries", "keys"), [(7, 19), (2, plan.BLOCK_KEYS + 40)])
def test_small_dense_heads_give_the_bits_of_staged_ones(target, queries, keys):
    q, k, v = qkv(heads=2, queries=queries, keys=keys, depth=21)
    for causal in (False, True):
        dense = check(q, k, v, causal=causal, target=target)
        room = np.full((1, 2, queries + 2, 21), 7, np.float32)
        for out in (room[:, :, 1:-1], floats(1, 2, queries, 30)[..., :21]):
            for operands in ((q, k, v), (np.asfortranarray(q), k, np.asfortranarray(v))):
                assert_same_bits(attention(*operands, causal=causal, out=out, target=target), dense)
        assert (room[:, :, [0, -1]] == 7).all()


@pytest.mark.parametrize("target", ["spacemit-x60", *X86, "numpy"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_sum_in_float32(target, dtype):
    generator = np.random.default_rng(2)
    for _ in range(5):
        operands, options = random_case(generator, 16, dtype)
        check(*operands, **options, target=target)
    q, k, v = qkv()
    check(q, k.astype(dtype), v.astype(dtype), target=target)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_extreme_scores_and_masks(target, variant):
    target, (q, k, v) = variant(target, tiny=True), qkv(keys=600)
    seen = floats(7, 600) > 0
    seen[2], seen[3, :590] = False, False
    for mask in (seen, np.where(seen, 0, -np.inf)):
        assert_exact(check(q, k, v, mask, target=target)[:, :, 2], np.zeros((1, 4, 16)))
    for least in (np.finfo(np.float32).min, np.finfo(np.float64).min):  # finite, so the row is an average
        result = attention(q, k, v, np.where(seen, least * 0, least), target=target)
        assert_within(result[0, 0, 2], wide(v[0, 0]).mean(axis=0), 1e-6)
    check(np.rint(q * 30), np.rint(k * 30), v, scale=1, target=target)  # exact scores, of about 1e4

    q[0, 1, 3, 5] = np.nan
    nans = np.isnan(attention(q, k, v, target=target))
    assert nans[0, 1, 3].all()
    assert nans.sum() == 16
    for strange in (np.nan, -np.nan, np.inf):  # in one score, early or late
        for key in (0, 599):
            mask = np.zeros((7, 600), np.float32)
            mask[4, key] = strange
            assert np.isnan(attention(q, k, v, mask, target=target)[0, 0]).all(axis=1).tolist() == [
                i == 4 for i in range(7)
            ]


@pytest.mark.parametrize("target", EVERYWHERE)
def test_causal_never_reads_keys_past_the_last_query(target):
    q, k, v = qkv(keys=50)
    expected = check(q, k, v, causal=True, target=target)
    k[:, :, 7:] = v[:, :, 7:] = np.nan
    assert_same_bits(attention(q, k, v, causal=True, target=target), expected)


@pytest.mark.parametrize("target", BOTH)
def test_bits_depend_on_neither_threads_nor_slices(target, variant, request):
    target = variant(target, tiny=True)
    for operands, causal in ((qkv(2, 1, 290, 300, 4), True), (qkv(5, 1, 1, 550), False)):
        expected = check(*operands, causal=causal, target=target, threads=1)
        assert explain_attention(*operands, causal=causal, target=target, threads=3).threads == 3
        for threads in (2, 3, 8):
            assert_same_bits(attention(*operands, causal=causal, target=target, threads=threads), expected)
        request.getfixturevalue("short_slices")
        assert_same_bits(attention(*operands, causal=causal, target=target, threads=4), expected)


@needs_kernels
@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize("cache", ["sliced", "concatenated"])
def test_a_growing_cache_is_checked_and_planned_once(kind, cache, monkeypatch):
    q, k, v = qkv(6, 2, 1, 700, 64)
    seen = floats(1, 700) > -1
    seen[0, 0] = True
    for keys in (1, 2, 3, 64, 65, 256, 257, 700):
        operands = [q, k[:, :, :keys], v[:, :, :keys], seen[:, :keys]]
        if cache == "concatenated":
            operands = [x.copy() for x in operands]
        assert_within(attention(*map(kind, operands), threads=2), reference(*operands), 1e-5)
        monkeypatch.setattr("brgemm.primitives.attention.operation.check_call", None)


@needs_kernels
def test_prompts_of_about_one_length_share_a_shortcut(monkeypatch):
    for length in (50, 49, 64, 57):
        q, k, v = (x.swapaxes(1, 2) for x in floats(3, 2, length, 3, 8))
        check(q, k, v, floats(2, 1, 1, length), causal=True, threads=2)
        check(q, k, v, floats(length, length) > -2, out=np.empty_like(q), threads=2)
        monkeypatch.setattr("brgemm.primitives.attention.operation.check_call", None)


@needs_kernels
def test_a_shortcut_takes_no_call_that_the_checks_refuse():
    q, k, v = qkv()
    mask = floats(19)
    check(q, k, v, mask)
    for operands in ((q, k, v[:, :, 1:], mask), (q, k, v, mask[1:]), (q, k[..., 1:], v, mask)):
        with pytest.raises(InvalidArgumentError):
            attention(*operands)
    check(q, k, v, mask[:1])
    check(misaligned(q), k, v, mask)
    assert_exact(attention(q, k[:, :, :0], v[:, :, :0], mask[:0]), np.zeros_like(q))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_batch_axes_and_heads_broadcast(target):
    q, k, v = floats(2, 1, 6, 3, 8), floats(3, 2, 5, 8), floats(1, 1, 3, 5, 4)
    full = [np.broadcast_to(x, (2, 3, *x.shape[-3:])) for x in (q, k, v)]
    assert_within(attention(q, k, v, target=target), reference(*full), 1e-5)
    check(q[0, 0, 0], k[0, 0], v[0, 0, 0], target=target)
    lone = attention(q[0, 0, 0], k[0], v[0, 0, 0], target=target)
    assert_within(lone, [reference(q[0, 0, 0], head, v[0, 0, 0]) for head in k[0]], 1e-5)
    assert attention(q[:, :, :, :0], k, v, target=target).shape == (2, 3, 6, 0, 4)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_out_may_lie_anyhow_or_be_an_input(target):
    q, k, v = qkv()
    expected = check(q, k, v, target=target)
    heads_inside = np.empty((1, 7, 4, 16), np.float32).swapaxes(1, 2)
    for out in (heads_inside, heads_inside, np.empty(q.shape, np.float32, "F"), q.astype(">f4"), q):
        assert attention(q, k, v, out=out, target=target) is out
        assert_exact(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_and_lists(dtype):
    q, k, v = (torch.tensor(x).to(dtype) for x in qkv())
    expected = reference(q.double(), k.double(), v.double())
    for out in (None, None, torch.empty_like(q), torch.empty_like(q)):
        result = attention(q, k, v, out=out)
        assert result.dtype == dtype
        assert out is None or result is out
        assert_within(result.double(), expected, 1e-5 + 2.0**-8 * abs(expected))
    assert_exact(attention([[1, 2]], [[0, 0], [0, 0]], [[2], [4]], [True, True]), [[3]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": floats(16)}, "the shape of q"),
        ({"k": floats(1, 2, 19, 15)}, "last sizes must be equal"),
        ({"v": floats(1, 2, 18, 16)}, "as many keys as values"),
        ({"k": floats(1, 3, 19, 16)}, "must each divide the 4 heads"),
        ({"k": floats(2, 2, 19, 16), "v": floats(3, 2, 19, 16)}, "must broadcast"),
        ({"v": np.ones((1, 2, 19, 16), np.int8)}, "the type of v"),
        ({"mask": np.ones(19, np.int64)}, "the type of mask"),
        ({"mask": floats(2, 1, 1, 19)}, "the shape of mask"),
        ({"causal": "yes"}, "causal"),
        ({"scale": math.nan}, "scale"),
        ({"scale": 1e39}, "scale"),
        ({"threads": [1]}, "threads"),
        ({"impl": "dot"}, "impl"),
        ({"q": floats(1, 4, 7, 16, dtype=np.float16)}, "the type of out"),
        ({"q": floats(1, 4, 6, 16)}, "the shape of out"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(change, message):
    arguments = dict(zip("qkv", qkv(), strict=True), out=np.zeros((1, 4, 7, 16), np.float32)) | change
    with pytest.raises(InvalidArgumentError, match=message):
        attention(**arguments)
    assert not arguments["out"].any()


@pytest.mark.fallback
def test_float64_goes_to_numpy_and_says_so():
    operands = qkv(dtype=np.float64)
    assert_within(attention(*operands, causal=True), reference(*operands, causal=True), 1e-13)
    assert "float64" in explain_attention(*operands, target="rvv256").reason
    with pytest.raises(UnsupportedError, match="float64"):
        attention(*operands, target="rvv256", impl="jit")


def test_memory_does_not_grow_with_queries_times_keys():
    huge = np.broadcast_to(np.float32(0), (8, 100_000, 64))
    found = explain_attention(huge, huge, huge, target="spacemit-x60")
    assert found.impl == "jit"
    assert found.scratch < TARGETS["spacemit-x60"].caches.l2
    tracemalloc.start()
    attention(*qkv(1, 1, 2000, 2000, 4), target="numpy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2000 * 2000 * 4 / 2


@pytest.mark.parametrize("name", [name for name in brgemm.targets() if name != "numpy"])
def test_a_bundle_has_every_routine(name):
    target, generator = TARGETS[name], np.random.default_rng(3)
    listed = plan.routines(target)
    for _ in range(20):
        operands, options = random_case(generator, target.panel, ml_dtypes.bfloat16)
        call = checks.check_call(*[*operands, None][:4], **options, out=None)
        made = plan.AttentionPlan(call.problem, target, next(plan.key_classes(call.problem, target, 1)))
        assert {*made.routines} - {*job.ROUTINES} <= listed


def test_a_step_of_decoding_is_one_slice_even_if_its_heads_leave_threads_idle():
    """Only such a job has a shortcut that needs no Python."""
    operation = Attend(Options.check(target="spacemit-x60", threads=8), False, None)
    work = operation.planned(operation.check(None, *qkv(9, 3, 1, 257, 64), None)).work
    assert 1 < work.threads < 8
    assert work.multiply_adds <= work.threads * TARGETS["spacemit-x60"].isa.backend.first_slice
