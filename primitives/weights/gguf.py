"""GGUF's quantised types, each mapped onto a block format with no change to any weight."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.formats import BLOCK_FORMATS, BlockFormat
from brgemm.primitives.weights import codec

Unpacked = tuple[Array, dict[str, Array]]  # the levels, and the other fields, as `codec.encode` takes them
HALVES = 2  # of our blocks, in one of a K type


@dataclass(frozen=True)
class GgufType:
    steps: int  # in a block
    size: int  # its bytes
    format: BlockFormat
    unpack: Callable[[Array], Unpacked] | None = None  # None if the blocks are the format's own

    def convert(self, data: Array) -> Array:
        """A copy of a tensor's rows, in `format`."""
        if not self.unpack:
            return np.array(data, order="C")
        ic = data.shape[1] // self.size * self.steps
        rows = codec.empty_rows(self.format, len(data), ic)
        for chunk in codec.chunks(len(data), ic):
            blocks = np.ascontiguousarray(data[chunk]).reshape(-1, self.size)
            codec.encode(rows[chunk], self.format, *self.unpack(blocks))
        return rows


def _split(stored: Array, width: int, run: int) -> Array:
    """Fields of `width` bits, a byte each. Each `run` bytes give all their lowest fields, then the next."""
    quads = np.ascontiguousarray(stored).reshape(-1, run).view(np.uint32)
    fields = [quads >> bit & (2**width - 1) * codec.EACH_BYTE for bit in range(0, 8, width)]
    return np.stack(fields, axis=1)


def _joined(nibbles: Array, tops: Array) -> Array:
    joined: Array = nibbles.reshape(-1) | tops.reshape(-1) << 4
    return joined


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _q5_0(blocks: Array) -> Unpacked:
    tops = np.unpackbits(np.ascontiguousarray(blocks[:, 2:6]), bitorder="little").view(np.uint32)
    return _joined(_split(blocks[:, 6:], 4, 16), tops), {"scale": _half(blocks, 0)}


def _two_tiers(blocks: Array) -> dict[str, Array]:
    """Eight scales and eight minima of 6 bits. The last four of each are split between two bytes."""
    scales, minima, nibbles = (blocks[:, at : at + 4].view(np.uint32) for at in (4, 8, 12))

    def eight(first_four: Array, low_bits: Array) -> Array:
        last_four = low_bits & 0x0F0F0F0F | first_four >> 2 & 0x30303030
        return np.hstack([first_four & 0x3F3F3F3F, last_four]).view(np.int8)

    return {
        "scale": _half(blocks, 0).repeat(HALVES),
        "minimum": _half(blocks, 2).repeat(HALVES),
        "part_scale": eight(scales, nibbles),
        "part_minimum": -eight(minima, nibbles >> 4),
    }


def _q4_k(blocks: Array) -> Unpacked:
    return _split(blocks[:, 16:], 4, 32), _two_tiers(blocks)


def _q5_k(blocks: Array) -> Unpacked:
    return _joined(_split(blocks[:, 48:], 4, 32), _split(blocks[:, 16:48], 1, 32)), _two_tiers(blocks)


def _q6_k(blocks: Array) -> Unpacked:
    levels = _joined(_split(blocks[:, :128], 4, 64), _split(blocks[:, 128:192], 2, 32))
    return levels, {
        "scale": _half(blocks, 208).repeat(HALVES),
        "part_scale": blocks[:, 192:208].view(np.int8),
    }


TYPES = {
    "Q4_0": GgufType(32, 18, BLOCK_FORMATS["int4-g32-float16"]),
    "Q4_1": GgufType(32, 20, BLOCK_FORMATS["q4_1"]),
    "Q5_0": GgufType(32, 22, BLOCK_FORMATS["q5_0"], _q5_0),
    "Q8_0": GgufType(32, 34, BLOCK_FORMATS["int8-g32-float16"]),
    "Q4_K": GgufType(256, 144, BLOCK_FORMATS["q4_k"], _q4_k),
    "Q5_K": GgufType(256, 176, BLOCK_FORMATS["q5_k"], _q5_k),
    "Q6_K": GgufType(256, 210, BLOCK_FORMATS["q6_k"], _q6_k),
}
