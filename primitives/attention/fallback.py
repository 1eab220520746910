"""Attention in NumPy, for machines and types that have no kernel."""

import numpy as np

from brgemm.arrays import Array, cast
from brgemm.primitives.attention.checks import AttentionCall

MOST_SCORES = 1 << 18  # at a time, unless one query has more


def compute(call: AttentionCall, result: Array) -> None:
    if not call.multiply_adds:
        result[...] = np.zeros((), result.dtype)
        return
    problem = call.problem
    keys = min(call.keys, call.queries) if problem.causal else call.keys
    working = np.dtype(np.float64 if "float64" in problem.types else np.float32)
    heads = result if result.ndim > 2 else result[None]
    *batch, count = heads.shape[:-2]

    def of_head(array: Array, index: tuple[int, ...]) -> Array:
        own = array.shape[-3] if array.ndim > 2 else 1
        spread = np.broadcast_to(array, (*batch, own, *array.shape[-2:]))
        return spread[(*index[:-1], index[-1] * own // count)]  # type: ignore[no-any-return]

    masks = None if call.mask is None else np.broadcast_to(call.mask, (*heads.shape[:-1], call.keys))
    step = max(1, MOST_SCORES // keys)
    for index in np.ndindex(*batch, count):
        q = cast(of_head(call.q, index), working)
        k, v = (cast(of_head(x, index)[:keys], working) for x in (call.k, call.v))
        for first in range(0, call.queries, step):
            rows = slice(first, first + step)
            scores = q[rows] @ k.T * working.type(problem.scale)
            if masks is not None:
                mask = masks[index][rows, :keys]
                scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else cast(mask, working)
            if problem.causal:
                scores[~np.tri(len(scores), keys, first, bool)] = -np.inf
            heads[index][rows] = cast(_weighted(scores, v), result.dtype)


def _weighted(scores: Array, v: Array) -> Array:
    peak = scores.max(axis=1, keepdims=True)
    masked = peak == -np.inf
    weights = np.exp(scores - np.where(masked, 0, peak))
    return np.where(masked, 0, weights @ v / weights.sum(axis=1, keepdims=True))
