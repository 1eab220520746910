"""A repeated call of a program runs no Python of ours, and still notices whatever has changed."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import assert_exact, assert_same_bits, floats, ints, misaligned, needs_kernels, run_python

from brgemm import InvalidArgumentError, KVCache, activate, attention, program
from brgemm.graph import function as programs

pytestmark = needs_kernels
FACTOR = 2


@contextmanager
def only_the_shortcut():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "Arguments", None)
        yield


def learnt(function, *arguments, **keywords):
    run = program(function)
    for _ in range(2):
        run(*arguments, **keywords)
    with only_the_shortcut():
        run(*arguments, **keywords)
    return run


@pytest.mark.board
def test_new_arrays_in_any_structure_take_the_shortcut():
    def function(x, pair, *, named, factor):
        return [x * factor, {"sum": pair[0] + pair[1][0] - named["z"]}, None]

    def arguments():
        return (ints(2, 3), [ints(3), (ints(3, 2).T,)]), {"named": {"z": ints(1)}, "factor": 3}

    positional, keywords = arguments()
    run, results = learnt(function, *positional, **keywords), []
    for positional, keywords in (arguments(), pickle.loads(pickle.dumps(arguments()))):
        results.append((run(*positional, **keywords), function(*positional, **keywords)))
    positional, keywords = arguments()
    with only_the_shortcut():
        results.append((run(*positional, **keywords), function(*positional, **keywords)))
    for got, expected in results:
        assert_exact(got[0], expected[0])
        assert_exact(got[1]["sum"], expected[1]["sum"])
        assert got[0].flags.c_contiguous and got[0].flags.owndata and got[0].flags.writeable  # noqa: PT018


@pytest.mark.parametrize(
    "change",
    [
        lambda x: ([x[:3]], 2),
        lambda x: ([x[:, :3]], 2),
        lambda x: ([x[None]], 2),
        lambda x: ([x[0]], 2),
        lambda x: ([x.T], 2),
        lambda x: ([x[::-1]], 2),
        lambda x: ([misaligned(x)], 2),
        lambda x: ([x.astype(">f4")], 2),
        lambda x: ([np.repeat(x, 2, axis=1).astype(np.float16)[:, ::2]], 2),
        lambda x: ([memoryview(x)], 2),
        lambda x: ([x, x], 2),
        lambda x: ((x,), 2),
        lambda x: ([x], 3),
        lambda x: ([x], x),
        lambda x: ([x],),
    ],
)
def test_other_arguments_are_noticed(change):
    def function(arrays, factor=5):
        return sum(arrays[1:], arrays[0] * factor) + isinstance(arrays, tuple)

    x = ints(4, 4)
    arrays, *rest = change(x)
    expected = function(type(arrays)(map(np.asarray, arrays)), *rest)
    assert_exact(learnt(function, [x], 2)(arrays, *rest), expected)


def test_other_keywords_are_noticed():
    def function(**arrays):
        first, second = arrays.values()
        return first - second + ("c" in arrays)

    x, y = ints(2, 5)
    for keywords in {"b": y, "a": x}, {"a": x, "c": y}:
        assert_exact(learnt(function, a=x, b=y)(**keywords), function(**keywords))
    assert_exact(learnt(lambda x, y=1: x * y, x)(x, y=2), 2 * x)


@pytest.mark.board
def test_other_names_and_targets_are_noticed(monkeypatch):
    def function(x):
        traces.append(x)
        return x * FACTOR * abs(offset)

    x, offset, traces = ints(5), -3, []
    run = learnt(function, x)
    offset = 4
    assert_exact([run(x) for _ in range(3)], [8 * x] * 3)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert_exact([run(x) for _ in range(3)], [20 * x] * 3)
    monkeypatch.setitem(globals(), "abs", lambda _: 1)
    assert_exact([run(x) for _ in range(3)], [5 * x] * 3)
    monkeypatch.setenv("BRGEMM_TARGET", "numpy")
    run(x)
    assert len(traces) == 5


def test_a_program_with_a_shortcut_still_becomes_part_of_another():
    table, x = ints(5), ints(5)
    inner = learnt(lambda x: activate(x, "relu"), table)
    outer = program(lambda x: x + inner(table))
    outer(x)
    table += 1
    assert_exact(outer(x), x + np.maximum(table, 0))


def attend(x, caches):
    return [attention(x, x, x, cache=cache) for cache in caches], caches[-1]


@pytest.mark.board
def test_other_caches_take_the_shortcut_and_are_checked():
    x = floats(2, 1, 8)
    run = learnt(attend, x, [KVCache(2, 8, 4) for _ in range(2)])
    caches, others = ([KVCache(2, 8, 4) for _ in range(2)] for _ in range(2))
    for cache in caches[1], others[1]:
        cache.append(-x, 2 * x)
    for token in floats(3, 2, 1, 8):
        with only_the_shortcut():
            results, last = run(token, caches)
        assert_same_bits(np.stack(results), np.stack(attend(token, others)[0]))
        assert last is caches[1]
    for given, message in [
        (caches, "capacity, 4"),
        ([caches[0]] * 2, "one cache twice"),
        ([caches[0], KVCache(2, 7, 4)], "the shape of k"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            run(x, given)
    with pytest.raises(InvalidArgumentError, match="too large"):
        run(x * 1e9, [caches[0], KVCache(2, 8, 4)])
    assert [len(cache) for cache in caches] == [3, 4]
    for capacity, dtype in (1, "float16"), (4, "bfloat16"):
        run = learnt(attend, x, [KVCache(2, 8, 4)])
        cache, other = (KVCache(2, 8, capacity, dtype) for _ in range(2))
        assert_same_bits(run(x, [cache])[0][0], attention(x, x, x, cache=other))


def test_a_shortcut_keeps_nothing_that_it_was_given_or_made():
    x, caches = floats(2, 1, 8), [KVCache(2, 8, 9)]
    run = learnt(attend, x, caches)
    watched = x, x.dtype, caches, caches[0], caches[0].storage
    gc.collect()
    counts = [*map(sys.getrefcount, watched)]
    with only_the_shortcut():
        result = weakref.ref(run(x, caches)[0][0])
    for _ in range(5):
        run(x, caches)
    with pytest.raises(InvalidArgumentError):
        run(x, caches)
    gc.collect()
    assert [*map(sys.getrefcount, watched)] == counts
    cache = weakref.ref(caches.pop())
    del watched
    assert result() is cache() is None


def test_threads_share_a_shortcut():
    def converse(tokens):
        cache = KVCache(2, 8, len(tokens))
        return np.stack([run(token, cache) for token in tokens])

    run, texts = program(lambda x, cache: attention(x, x, x, cache=cache)), floats(4, 200, 2, 1, 8)
    expected = [converse(text) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(np.stack([*pool.map(converse, texts)]), np.stack(expected))


def test_a_shortcut_follows_the_number_of_threads_and_a_fork():
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        layer, x = brgemm.InnerProduct(ones(256, 256)), ones(128, 256)
        run, before = brgemm.program(layer), len(os.listdir("/proc/self/task"))
        for threads in "1", "3":
            os.environ["BRGEMM_NUM_THREADS"] = threads
            assert all((run(x) == 256).all() for _ in range(3))
            print(len(os.listdir("/proc/self/task")) - before, flush=True)
        if os.fork():
            os.wait()
        else:
            before = len(os.listdir("/proc/self/task"))
            assert (run(x) == 256).all()
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code).split() == ["0", "2", "2"]
