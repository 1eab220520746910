"""Weights to and from the stored formats in NumPy, one output channel a row."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from brgemm.arrays import Array, cast, dtype_of
from brgemm.integers import round_up
from brgemm.isa.formats import FLOAT8, FORMATS, QUAD, BlockFormat, Field

FLOAT32 = np.dtype(np.float32)
CHUNK = 1 << 17  # weights at a time, which bounds the temporaries
EACH_BYTE = 0x01010101
# Kernels multiply a block's scale by up to 2**20. A channel with a larger one keeps this factor apart.
HUGE, HEADROOM = 2.0**100, 2.0**28


def chunks(oc: int, ic: int, multiple: int = 1) -> Iterator[slice]:
    """The channels, a few at a time."""
    step = round_up(max(1, CHUNK // max(1, ic)), multiple)
    return (slice(first, min(oc, first + step)) for first in range(0, oc, step))


def padded(matrix: Array, multiple: int) -> Array:
    """A C-ordered copy, with zeros after each row."""
    result = np.zeros((len(matrix), round_up(matrix.shape[1], multiple)), matrix.dtype)
    result[:, : matrix.shape[1]] = matrix
    return result


def headroom(largest: Array) -> Array | None:
    """The scale for each channel to leave to the epilogue, given its largest one, if any channel needs it."""
    return np.where(largest > HUGE, HEADROOM, 1).astype(np.float32) if (largest > HUGE).any() else None


def empty_rows(format: BlockFormat, oc: int, ic: int) -> Array:
    return np.empty((oc, format.rows_for(ic)), np.uint8)


def field_bytes(blocks: Array, format: BlockFormat, field: Field, columns: int = 1) -> Array:
    """A view of a field in blocks of that many columns, as (..., parts or 1, bytes)."""
    if not field.stride:
        return blocks[..., None, field.offset * columns : (field.offset + field.size) * columns]
    head = format.rows - format.parts * field.stride
    parts = blocks[..., head * columns :].reshape(*blocks.shape[:-1], format.parts, field.stride * columns)
    return parts[..., (field.offset - head) * columns : (field.offset - head + field.size) * columns]


def fields_of(rows: Array, format: BlockFormat) -> dict[str, Array]:
    """Views of C-ordered rows, each (channels, blocks, parts or 1, count)."""
    blocks = rows.reshape(len(rows), rows.shape[1] // format.rows, format.rows)
    return {name: field_bytes(blocks, format, x).view(dtype_of(x.type)) for name, x in format.fields.items()}


def first_not_finite(rows: Array, format: BlockFormat) -> int | None:
    """The first channel that has a float16 field which is NaN or infinite."""
    halves = [x.view(np.uint16) for x in fields_of(rows, format).values() if x.dtype == np.float16]
    faults = np.any([((x & 0x7C00) == 0x7C00).any(axis=(1, 2, 3)) for x in halves], axis=0)
    return int(faults.argmax()) if faults.any() else None


def _places(format: BlockFormat) -> Iterator[tuple[int, int, int, int, int]]:
    """Where the bits of each quad of a part's levels are stored.

    Gives the quad, the first of those bits and a mask of them, then the stored quad and the first bit there.
    """
    first_stored = 0
    for bits in format.planes:
        width = len(bits)
        plane_quads = format.part * width // (8 * QUAD)
        for quad in range(format.part // QUAD):
            turn, within = divmod(quad, plane_quads)
            yield quad, bits[0], (2**width - 1) * EACH_BYTE, first_stored + within, turn * width
        first_stored += plane_quads


def encode(rows: Array, format: BlockFormat, levels: Array, fields: Mapping[str, Array]) -> None:
    """Fill `rows`. `levels` has a byte for each step of whole blocks, with any centre already added."""
    stored = fields_of(rows, format)
    for name, values in fields.items():
        stored[name][...] = cast(values, stored[name].dtype).reshape(stored[name].shape)
    planes = np.ascontiguousarray(levels).view(np.uint8)
    if format.bits < 8:
        # Four levels at a time, in long loops: NumPy has no vector code on a board.
        quads = planes.reshape(-1, format.part).view(np.uint32)
        planes = np.zeros((len(quads), format.part_bytes // QUAD), np.uint32)
        for quad, bit, mask, stored_quad, stored_bit in _places(format):
            planes[:, stored_quad] |= (quads[:, quad] >> bit & mask) << stored_bit
    stored["levels"][...] = planes.view(np.uint8).reshape(stored["levels"].shape)


@functools.cache
def float8_values(name: str) -> Array:
    """What each of the 256 bytes stands for."""
    byte = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":
        return (byte << 8).view(np.float16).astype(np.float32)
    values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    values[[0x7F, 0xFF]] = np.nan
    return values


def _levels(stored: Array, format: BlockFormat) -> Array:
    """As float32, with the centre still on."""
    if format.levels in FLOAT8:
        return float8_values(format.levels).take(stored)
    if format.bits == 8:
        return stored.view(np.int8).astype(np.float32)
    planes = np.ascontiguousarray(stored).reshape(-1, format.part_bytes).view(np.uint32)
    quads = np.zeros((len(planes), format.part // QUAD), np.uint32)
    for quad, bit, mask, stored_quad, stored_bit in _places(format):
        quads[:, quad] |= (planes[:, stored_quad] >> stored_bit & mask) << bit
    return quads.view(np.uint8).astype(np.float32)


def _weights(rows: Array, format: BlockFormat) -> Array:
    fields = fields_of(np.ascontiguousarray(rows), format)
    levels = fields.pop("levels")
    weights = _levels(levels, format).reshape(*levels.shape[:2], format.parts, format.part)
    numbers: dict[str, Any] = {name: cast(x, FLOAT32) for name, x in fields.items()}
    if "minimum" not in numbers:
        weights -= format.centre
    if "zero" in numbers:
        weights += format.zero_excess
        weights -= numbers["zero"]
    if "scale" in numbers:
        weights *= numbers["scale"] * numbers.get("part_scale", 1)
    if "minimum" in numbers:
        weights += numbers["minimum"] * numbers.get("part_minimum", 1)
    return weights.reshape(len(rows), levels.shape[1] * format.steps)


def decode(rows: Array, name: str, ic: int) -> Array:
    """The (OC, IC) weights that rows in any format stand for, before any scale per channel."""
    format = FORMATS.get(name)
    if isinstance(format, BlockFormat):
        with np.errstate(over="ignore", under="ignore"):
            return _weights(rows, format)[:, :ic]
    if format and format.in_words:
        return np.ascontiguousarray(rows).view(dtype_of(format.in_words))[:, :ic]
    return rows


def as_words(wei: Array) -> Array:
    """Rows of a narrower type, in the format that keeps that type in words."""
    return padded(wei, QUAD // wei.itemsize).view(np.int32)
