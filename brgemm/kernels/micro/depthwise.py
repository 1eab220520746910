"""The micro-kernel of depthwise convolutions: each lane is a channel, and meets only its own weights.

Taps whose pixels are as far apart as those of neighbouring outputs make a *slide*: the pixel that one tap
reads for one output, the next tap reads for the output before. So a slide loads each pixel once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from brgemm.isa.backend import Isa
from brgemm.isa.elements import accumulator
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.records import WORD, Pointer, Signature, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.tile import Hop, TileArguments
from brgemm.kernels.moves.stage import FLOAT

SLIDE_TAPS = (1, 2, 3, 5)  # in the order in which slides are summed
MOST_ROWS = 9  # which leaves 7 of 16 register groups for a slide's weights and two pixels
SMALL = 3  # taps along each axis of a window whose weights all fit the registers


def _lmul(isa: Isa) -> int:
    return min(2, isa.lmuls[-1])


def columns(isa: Isa) -> int:
    """The channels of a tile."""
    return _lmul(isa) * isa.lanes


def slide_table(slides: Sequence[tuple[int, int, int]]) -> bytes:
    """For a tile's `hops`. Each slide is its number of taps, and its first one's offsets in a and in b."""
    words: list[int] = []
    for taps in SLIDE_TAPS:
        starts = [start for count, *start in slides if count == taps]
        words += [len(starts), *(offset for start in starts for offset in start)]
    return np.array(words, np.int64).tobytes()


@dataclass(frozen=True)
class DepthwiseTile(Routine):
    """It takes `TileArguments`. `ldb` is from tap to tap in a slide, `init` is one row, and no lane idles."""

    rows: int
    operand: str

    def emit(self, isa: Isa) -> Function:
        given = TileArguments()
        f, type = given.f, accumulator(self.operand)
        f.keep_order = isa.backend.hand_scheduled
        lanes = isa.vector(f, _lmul(isa))
        with given.each_tile():
            bias = lanes.load(given.init, type)
            sums = [f.variable(bias) for _ in range(self.rows)]
            entry = f.variable(given.hops)
            for taps in SLIDE_TAPS:
                count = entry.load()
                entry.set(entry + WORD)
                with f.loop(count):
                    pixels = _apart(given.a + Hop(entry).a, given.lda, self.rows + taps - 1)
                    weights = _apart(given.b + Hop(entry).b, given.ldb, taps)
                    entry.set(entry + Hop.SIZE)
                    self._slide(isa, lanes, sums, pixels, weights)
            for total, address in zip(sums, _apart(given.c.get(), given.ldc, self.rows), strict=True):
                lanes.store(address, total.get())
        return f

    def _slide(
        self, isa: Isa, lanes: Lanes, sums: list[Variable], pixels: list[Value], weights: list[Value]
    ) -> None:
        """Each vector is loaded one pixel before its first use, for the sake of in-order cores."""
        loaded: list[Value] = []
        pixel = None
        for position in range(-1, len(pixels)):
            following = position + 1
            loaded += [lanes.load(address, self.operand) for address in weights[following : following + 1]]
            ahead = lanes.load(pixels[following], self.operand) if following < len(pixels) else None
            for tap, weight in enumerate(loaded):
                if pixel is not None and 0 <= (row := position - tap) < self.rows:
                    total = lanes.fma(sums[row].get(), pixel, weight, self.operand)
                    sums[row].set(
                        total if total.is_float or not isa.backend.dots_pairs else lanes.pinned(total)
                    )
            pixel = ahead
            if not lanes.f.keep_order:
                lanes.f.barrier()  # or LLVM would hoist later pixels' loads until the sums spill


class WindowArguments(Signature):
    """Strides are in bytes."""

    sources: Pointer  # to the addresses of the first output's pixels, line by line
    src_pixel: Word  # from one output's to the next's
    pixels: Word
    channel_bytes: Word  # whole vectors
    wei: Pointer
    bias: Pointer
    out: Pointer
    out_pixel: Word
    out_line: Word


@dataclass(frozen=True)
class WindowTile(Routine):
    """A small window, for a few lines of floats. It goes through one pixel's channels before the next's.

    Each sum takes its terms in the order that `DepthwiseTile` gives them.
    """

    lines: int
    stride: int

    def emit(self, isa: Isa) -> Function:
        given = WindowArguments()
        f = given.f
        f.keep_order = isa.backend.hand_scheduled
        lanes = isa.vector(f, _lmul(isa))
        with f.loop(given.pixels) as pixel:
            offset, out = pixel * given.src_pixel, given.out + pixel * given.out_pixel
            # At a stride of 2 each pass meets one new column, so each line is still read in order.
            for phase in reversed(range(self.stride)):
                with f.loop(given.channel_bytes, lanes.width * FLOAT) as channel:
                    outs = _apart(out + channel, given.out_line, self.lines)
                    starts = outs if phase < self.stride - 1 else [given.bias + channel] * self.lines
                    sums = [lanes.load(address, "float32") for address in starts]
                    for line, x, weights in self._pixels(given, lanes, phase, channel, offset + channel):
                        for row in reversed(range(self.lines)):
                            if 0 <= (tap := line - row * self.stride) < SMALL:
                                sums[row] = lanes.fma(sums[row], x, weights[tap], "float32")
                    for address, total in zip(outs, sums, strict=True):
                        lanes.store(address, total)
        return f

    def _pixels(
        self, given: WindowArguments, lanes: Lanes, phase: int, channel: Value, offset: Value
    ) -> Iterator[tuple[int, Value, list[Value]]]:
        """Each one's line, its vector and its column's weights, once the next one has been loaded."""
        filters, vector = given.wei + channel * SMALL**2, lanes.width * FLOAT
        weights: dict[int, list[Value]] = {column: [] for column in range(phase, SMALL, self.stride)}
        waiting = []
        for line in range((self.lines - 1) * self.stride + SMALL):
            taps = [line * SMALL + column for column in weights]
            sources = [(given.sources + tap * WORD).load("ptr") for tap in taps]
            addresses = [(filters + tap * vector, x + offset) for tap, x in zip(taps, sources, strict=True)]
            for loaded, (weight, source) in zip(weights.values(), addresses, strict=True):
                if line < SMALL:
                    loaded.append(lanes.load(weight, "float32"))
                waiting.append((line, lanes.load(source, "float32"), loaded))
                if len(waiting) > 1:
                    yield waiting.pop(0)
        yield from waiting


def _apart(first: Value, stride: Value, count: int) -> list[Value]:
    """Addresses, all computed at once: between two short vector instructions, each would stall the core."""
    addresses, twice = [first, first + stride], stride + stride  # two chains, for two pipes
    while len(addresses) < count:
        addresses.append(addresses[-2] + twice)
    return addresses[:count]
