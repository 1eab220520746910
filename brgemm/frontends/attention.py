"""Tells an ordinary result of attention from a corner, where each framework has an answer of its own."""

import numpy as np

from brgemm.arrays import Array


def is_ordinary(result: Array) -> bool:
    """Whether no score was NaN or +inf, and every query saw a key.

    Those corners fill a whole row with NaN or zeros, so the first column nearly always settles it.
    """
    return bool(result.size and (abs(result[..., 0]).min() > 0 or abs(result).max(axis=-1).min() > 0))


def are_finite(*arrays: Array) -> bool:
    return all(np.isfinite(x).all() for x in arrays)
