"""GGUF's quantised types, each mapped onto a block format with no change to any weight."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from brgemm.arrays import BFLOAT16, Array
from brgemm.isa.formats import BLOCK_FORMATS, BlockFormat
from brgemm.primitives.weights import codec

Unpacked = tuple[Array, dict[str, Array]]  # the levels, and the other fields, as `codec.encode` takes them
HALVES = 2  # of our blocks, in one of a K type
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# MXFP4's scales, as the bits of bfloat16: 2**(byte - 128), of which two are subnormal; and then NaN.
POWERS = np.array([0x20, 0x40, *(exponent << 7 for exponent in range(1, 254)), 0x7FC0], np.uint16)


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


def _joined(lows: Array, tops: Array, low_bits: int = 4) -> Array:
    joined: Array = lows.reshape(-1) | tops.reshape(-1) << low_bits
    return joined


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _five_bits(stored: Array) -> Array:
    tops = np.unpackbits(np.ascontiguousarray(stored[:, :4]), bitorder="little").view(np.uint32)
    return _joined(_split(stored[:, 4:], 4, 16), tops)


def _q5_0(blocks: Array) -> Unpacked:
    return _five_bits(blocks[:, 2:]), {"scale": _half(blocks, 0)}


def _q5_1(blocks: Array) -> Unpacked:
    return _five_bits(blocks[:, 4:]), {"scale": _half(blocks, 0), "minimum": _half(blocks, 2)}


def _q2_k(blocks: Array) -> Unpacked:
    return _split(blocks[:, 16:80], 2, 32), {
        "scale": _half(blocks, 80).repeat(HALVES),
        "minimum": -_half(blocks, 82).repeat(HALVES),
        "part_pair": blocks[:, :16],
    }


def _q3_k(blocks: Array) -> Unpacked:
    levels = _joined(_split(blocks[:, 32:96], 2, 32), _split(blocks[:, :32], 1, 32), low_bits=2)
    scales = _joined(_split(blocks[:, 96:104], 4, 8), _split(blocks[:, 104:108], 2, 4))
    return levels, {"scale": _half(blocks, 108).repeat(HALVES), "part_scale": scales.view(np.int8) - 32}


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


def _iq4_xs(blocks: Array) -> Unpacked:
    """The eight scales have their top two bits in one little-endian number, and their nibbles in the next."""
    part = np.arange(8, dtype=np.uint32)
    tops = blocks[:, 2:4].view(np.uint16) >> 2 * part & 3
    scales = _joined(blocks[:, 4:8].view(np.uint32) >> 4 * part & 15, tops).astype(np.int8) - 32
    return _split(blocks[:, 8:], 4, 16), {"scale": _half(blocks, 0).repeat(HALVES), "part_scale": scales}


def _mxfp4(blocks: Array) -> Unpacked:
    return _split(blocks[:, 1:], 4, 16), {"scale": POWERS[blocks[:, 0]].view(BFLOAT16)}


TYPES = {
    "Q4_0": GgufType(32, 18, BLOCK_FORMATS["int4-g32-float16"]),
    "Q4_1": GgufType(32, 20, BLOCK_FORMATS["q4_1"]),
    "Q5_0": GgufType(32, 22, BLOCK_FORMATS["q5_0"], _q5_0),
    "Q5_1": GgufType(32, 24, BLOCK_FORMATS["q5_1"], _q5_1),
    "Q8_0": GgufType(32, 34, BLOCK_FORMATS["int8-g32-float16"]),
    "Q2_K": GgufType(256, 84, BLOCK_FORMATS["q2_k"], _q2_k),
    "Q3_K": GgufType(256, 110, BLOCK_FORMATS["q3_k"], _q3_k),
    "Q4_K": GgufType(256, 144, BLOCK_FORMATS["q4_k"], _q4_k),
    "Q5_K": GgufType(256, 176, BLOCK_FORMATS["q5_k"], _q5_k),
    "Q6_K": GgufType(256, 210, BLOCK_FORMATS["q6_k"], _q6_k),
    "IQ4_NL": GgufType(32, 18, BLOCK_FORMATS["iq4_nl"]),
    "IQ4_XS": GgufType(256, 136, BLOCK_FORMATS["iq4_xs"], _iq4_xs),
    "MXFP4": GgufType(32, 17, BLOCK_FORMATS["mxfp4"], _mxfp4),
}
