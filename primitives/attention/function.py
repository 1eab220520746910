"""`attention` and `explain_attention`."""

from typing import Any, TypedDict, Unpack, overload

from brgemm.arrays import AnyTensor, Array, ArrayLike
from brgemm.primitives.attention.operation import Attend
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Explanation
from brgemm.runtime.shortcuts import ShortcutsBySettings

_shortcuts = ShortcutsBySettings()


class Keywords(TypedDict, total=False):
    """The keyword arguments of `attention`."""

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
        causal: Query i sees only keys 0 to i, whatever the mask lets it see.
        scale: By default 1 / sqrt(depth).
        out: Takes the result: (..., heads, queries, value depth), in q's type. It may overlap an input.
        threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.

    Returns:
        `out` if it is given, a tensor if `q` is one, and otherwise an ndarray.
    """
    given = out, q, k, v, mask  # the driver's Operands
    settings = causal, scale, threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    options = Options.check(target=target, threads=threads, impl=impl)
    return Attend(options, causal, scale).run(given, _shortcuts.of(settings))


def explain_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Explanation:
    """How `attention` would run with the same arguments. Nothing is compiled or run.

    Args:
        q, k, v, mask, causal, scale, out, threads, target, impl: As for `attention`.
    """
    options = Options.check(target=target, threads=threads, impl=impl)
    return Attend(options, causal, scale).explain(out, q, k, v, mask)
