"""Weights to and from the stored formats, one output channel a row."""

from typing import Any

import numpy as np

from brgemm.arrays import BFLOAT16, Array, cast
from brgemm.errors import InvalidArgumentError
from brgemm.integers import ceil_div

FLOAT32 = np.dtype(np.float32)
GROUP = 32
SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)
CHUNK = 1 << 18  # weights quantised at a time, which bounds the temporaries


def _padded(matrix: Array, multiple: int) -> Array:
    padded = np.zeros((len(matrix), ceil_div(matrix.shape[1], multiple) * multiple), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def quantize(wei: Array, kind: str) -> tuple[Array, Array | None]:
    """Rows in the format `int8` with a scale for each, or in `int4x64`, which holds its own scales."""
    step = max(1, CHUNK // max(1, wei.shape[1]))
    parts = []
    for first in range(0, max(1, len(wei)), step):
        chunk = wei[first : first + step]
        chunk = cast(chunk, FLOAT32) if chunk.itemsize < 4 else chunk
        for fault, found in (("NaN", np.isnan(chunk)), ("infinity", np.isinf(chunk))):
            _refuse(found.any(axis=1), first, f"holds {fault}")
        peak = np.abs(chunk).max(axis=1, initial=0)
        _refuse((peak > 2.0**127) | ((peak > 0) & (peak < 2.0**-119)), first, "needs a scale out of range")
        parts.append((_int8 if kind == "int8" else _int4)(cast(chunk, FLOAT32)))
    rows, scales = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return rows, scales if kind == "int8" else None


def _refuse(channels: Any, first: int, fault: str) -> None:
    if channels.any():
        raise InvalidArgumentError(
            f"wei cannot be quantised: output channel {first + channels.argmax()} {fault}"
        )


def _levels(values: Array, scale: Array, low: int, high: int) -> Array:
    levels: Array = np.rint(values / np.where(scale == 0, 1, scale)[..., None]).clip(low, high)
    return levels


def _int8(wei: Array) -> tuple[Array, Array]:
    scale = np.abs(wei).max(axis=1, initial=0) / np.float32(127)
    return _levels(wei, scale, -127, 127).astype(np.int8), scale


def _int4(wei: Array) -> tuple[Array, Array]:
    blocks = ceil_div(wei.shape[1], 2 * GROUP)
    groups = _padded(wei, 2 * GROUP).reshape(len(wei), blocks, 2, GROUP)
    # The levels run from -8 to 7, so the scale's sign gives the longer side to the larger extreme.
    above, below = groups.max(axis=-1, initial=0), -groups.min(axis=-1, initial=0)
    size = np.maximum(np.maximum(above, below) / 8, np.minimum(above, below) / 7)
    scale = cast(np.where(above > below, -size, size), BFLOAT16)
    nibbles = (_levels(groups, cast(scale, FLOAT32), -8, 7) + 8).astype(np.uint32)
    words = np.bitwise_or.reduce(nibbles.reshape(len(wei), blocks, 8, 8) << SHIFTS, axis=-1)
    rows = np.concatenate([np.ascontiguousarray(scale).view(np.uint32), words], axis=-1)
    return rows.reshape(len(wei), 9 * blocks).view(np.int32), np.empty(0)


def pair_up(wei: Array) -> Array:
    """bfloat16 rows in the format `bfloat16x2`."""
    return _padded(wei, 2).view(np.int32)


def decode(rows: Array, format: str, ic: int) -> Array:
    """The (OC, IC) weights that rows in any format stand for, before any scale per channel."""
    if format == "bfloat16x2":
        return np.ascontiguousarray(rows).view(BFLOAT16)[:, :ic]
    if format != "int4x64":
        return rows
    blocks = rows.view(np.uint32).reshape(len(rows), rows.shape[1] // 9, 9)
    scale = cast(np.ascontiguousarray(blocks[..., :1]).view(BFLOAT16), FLOAT32)
    levels = (blocks[..., 1:, None] >> SHIFTS & 15).astype(np.float32).reshape(*scale.shape, GROUP) - 8
    weights: Array = (levels * scale[..., None]).reshape(len(rows), 2 * GROUP * blocks.shape[1])
    return weights[:, :ic]
