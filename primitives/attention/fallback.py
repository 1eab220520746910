"""Attention in NumPy, for machines and types that have no kernel."""

import numpy as np

from brgemm.arrays import Array, cast
from brgemm.primitives.attention.checks import AttentionCall

MOST_SCORES = 1 << 18  # at a time, unless one query has more


def compute(call: AttentionCall, result: Array) -> None:
    """With a cache, `call.k` and `call.v` must be all that it holds."""
    problem = call.problem
    all_keys = call.k.shape[-2]
    if not call.multiply_adds or not all_keys:
        result[...] = np.zeros((), result.dtype)
        return
    past = all_keys - call.queries if problem.capacity else 0
    keys = min(all_keys, call.queries + past) if problem.causal else all_keys
    working = np.dtype(np.float64 if "float64" in problem.types else np.float32)
    heads = result if result.ndim > 2 else result[None]
    *batch, count = heads.shape[:-2]

    def of_head(array: Array, index: tuple[int, ...]) -> Array:
        own = array.shape[-3] if array.ndim > 2 else 1
        spread = np.broadcast_to(array, (*batch, own, *array.shape[-2:]))
        return spread[(*index[:-1], index[-1] * own // count)]  # type: ignore[no-any-return]

    masks = call.mask
    if masks is not None:
        masks = np.broadcast_to(np.atleast_1d(masks)[..., :keys], (*heads.shape[:-1], keys))
    step = max(1, MOST_SCORES // keys)
    for index in np.ndindex(*batch, count):
        q = cast(of_head(call.q, index), working)
        k, v = (cast(of_head(x, index)[:keys], working) for x in (call.k, call.v))
        for first in range(0, call.queries, step):
            rows = slice(first, first + step)
            scores = q[rows] @ k.T * working.type(problem.scale)
            if masks is not None:
                mask = masks[index][rows]
                scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else cast(mask, working)
            if problem.causal:
                scores[~np.tri(len(scores), keys, first + past, bool)] = -np.inf
            heads[index][rows] = cast(_weighted(scores, v, problem.nan_if_masked), result.dtype)


def _weighted(scores: Array, v: Array, nan_if_masked: bool) -> Array:
    peak = scores.max(axis=1, keepdims=True)
    masked = peak == -np.inf
    weights = np.exp(scores - np.where(masked, 0, peak))
    return np.where(masked & (not nan_if_masked), 0, weights @ v / weights.sum(axis=1, keepdims=True))
