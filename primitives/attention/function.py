"""`attention` and `explain_attention`."""

from typing import Any, TypedDict, Unpack, overload

from brgemm.arrays import AnyTensor, Array, ArrayLike
from brgemm.errors import invalid
from brgemm.primitives.attention.cache import KVCache
from brgemm.primitives.attention.operation import Attend, AttendCached
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Explanation
from brgemm.runtime.shortcuts import ShortcutsBySettings

_shortcuts = ShortcutsBySettings()


class Keywords(TypedDict, total=False):
    """The keyword arguments of `attention`."""

    cache: KVCache | None
    causal: bool
    scale: float | None
    out: ArrayLike | None
    threads: int | None
    target: str | None
    impl: str | None


@overload
def attention(  # type: ignore[overload-overlap]
    q: AnyTensor, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> AnyTensor: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> Array: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    cache: KVCache | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v`, as PyTorch's `scaled_dot_product_attention` with `enable_gqa`.

    Args:
        q: (..., heads, queries, depth). An array of any layout, a CPU tensor or a list, as k and v may be.
        k: (..., KV heads, keys, depth). Each of its heads serves the next `heads / KV heads` of q's.
        v: (..., KV heads, keys, value depth).
        mask: Broadcasts to (..., heads, queries, keys). Either bool, where True lets a query see a key, or
            floats to add to the scores. A query that sees no key gives zeros.
        cache: k and v are appended to it, and the queries see all that it then holds. The mask's last size
            may also be its capacity. If the call raises, the cache is as it was.
        causal: Query i sees only keys 0 to i, whatever the mask lets it see. With a cache it counts from the
            end instead: the last query sees every key, and each earlier one a key fewer.
        scale: By default 1 / sqrt(depth).
        out: Takes the result: (..., heads, queries, value depth), in q's type. It may overlap an input.
        threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.

    Returns:
        `out` if it is given, a tensor if `q` is one, and otherwise an ndarray.
    """
    given = out, q, k, v, mask  # the driver's Operands
    settings = causal, scale, threads, type(threads), target, impl
    if cache is None:
        if (result := _shortcuts.run(settings, given)) is not None:
            return result
        options = Options.check(target=target, threads=threads, impl=impl)
        return Attend(options, causal, scale).run(given, _shortcuts.of(settings))

    tokens, length = _checked(cache).place(k)
    cache.write(k, v, length, threads=threads, target=target, impl=impl)
    operands = *given, cache.storage, length
    key = settings, cache.depth, cache.capacity
    if (result := _shortcuts.run(key, operands)) is None:
        options = Options.check(target=target, threads=threads, impl=impl)
        operation = AttendCached(options, causal, scale, cache.depth, cache.capacity)
        result = operation.run(operands, _shortcuts.of(key))
    cache.advance(tokens)
    return result


def explain_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    cache: KVCache | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Explanation:
    """How `attention` would run with the same arguments. Nothing is compiled, run or appended.

    Args:
        q, k, v, mask, cache, causal, scale, out, threads, target, impl: As for `attention`.
    """
    options = Options.check(target=target, threads=threads, impl=impl)
    if cache is None:
        return Attend(options, causal, scale).explain(out, q, k, v, mask)
    _, length = _checked(cache).place(k)
    operation = AttendCached(options, causal, scale, cache.depth, cache.capacity)
    return operation.explain(out, q, k, v, mask, cache.storage, length)


def _checked(cache: object) -> KVCache:
    if not isinstance(cache, KVCache):
        raise invalid("cache", cache, "must be a KVCache")
    return cache
