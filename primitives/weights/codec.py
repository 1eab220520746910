"""Weights to and from the stored formats in NumPy, one output channel a row."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from brgemm.arrays import FLOAT32, Array, cast, dtype_of
from brgemm.integers import round_up
from brgemm.isa.formats import FLOAT8, FORMATS, QUAD, BlockFormat, Field, Plane

CHUNK = 1 << 17  # weights at a time, which bounds the temporaries
EACH_BYTE = 0x01010101
EXPONENT_MASKS = {"float16": 0x7C00, "bfloat16": 0x7F80}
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
    """The first channel that has a field of 16 bits which is NaN or infinite."""
    faults = np.zeros(len(rows), bool)
    for name, x in fields_of(rows, format).items():
        if mask := EXPONENT_MASKS.get(format.fields[name].type):
            faults |= (x.view(np.uint16) & mask == mask).any(axis=(1, 2, 3))
    return int(faults.argmax()) if faults.any() else None


def _places(plane: Plane) -> Iterator[tuple[int, int, int, int]]:
    """Each quad of a plane's steps; the quad in which it is stored; and its first bit there, and its mask.

    Levels move four at a time, in long loops: NumPy has no vector code on a board.
    """
    width = len(plane.bits)
    for quad in range(plane.steps // QUAD):
        turn, stored_quad = divmod(quad, plane.size // QUAD)
        yield quad, stored_quad, turn * width, (2**width - 1) * EACH_BYTE


def encode(rows: Array, format: BlockFormat, levels: Array, fields: Mapping[str, Array]) -> None:
    """Fill `rows`. `levels` has a byte for each step of whole blocks, with any centre already added."""
    stored = fields_of(rows, format)
    for name, values in fields.items():
        stored[name][...] = cast(values, stored[name].dtype).reshape(stored[name].shape)
    levels = np.ascontiguousarray(levels).view(np.uint8)
    if format.stored_bits == 8:
        stored["levels"][...] = levels.reshape(stored["levels"].shape)
        return
    for name, plane in format.planes.items():
        quads = levels.reshape(-1, plane.steps).view(np.uint32)
        packed = np.zeros((len(quads), plane.size // QUAD), np.uint32)
        for quad, stored_quad, stored_bit, mask in _places(plane):
            packed[:, stored_quad] |= (quads[:, quad] >> plane.bits[0] & mask) << stored_bit
        stored[name][...] = packed.view(np.uint8).reshape(stored[name].shape)


@functools.cache
def float8_values(name: str) -> Array:
    """What each of the 256 bytes stands for."""
    byte = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":
        return (byte << 8).view(np.float16).astype(np.float32)
    values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    values[[0x7F, 0xFF]] = np.nan
    return values


def _levels(stored: Mapping[str, Array], format: BlockFormat) -> Array:
    """As float32, with the centre still on."""
    if format.levels in FLOAT8:
        return float8_values(format.levels).take(stored["levels"])
    if format.stored_bits == 8:
        return stored["levels"].view(np.int8).astype(np.float32)
    levels = np.zeros(sum(x.size for x in stored.values()) * 8 // format.stored_bits, np.uint8)
    for name, plane in format.planes.items():
        quads = levels.reshape(-1, plane.steps).view(np.uint32)
        packed = np.ascontiguousarray(stored[name]).reshape(-1, plane.size).view(np.uint32)
        for quad, stored_quad, stored_bit, mask in _places(plane):
            quads[:, quad] |= (packed[:, stored_quad] >> stored_bit & mask) << plane.bits[0]
    return np.array(format.stored_table, np.float32)[levels] if format.table else levels.astype(np.float32)


def _weights(rows: Array, format: BlockFormat) -> Array:
    fields = fields_of(np.ascontiguousarray(rows), format)
    blocks = rows.shape[1] // format.rows
    planes = {name: fields.pop(name) for name in format.planes}
    weights = _levels(planes, format).reshape(len(rows), blocks, format.parts, format.part)
    if (pair := fields.pop("part_pair", None)) is not None:
        fields |= {"part_scale": pair & 15, "part_minimum": pair >> 4}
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
    return weights.reshape(len(rows), blocks * format.steps)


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
