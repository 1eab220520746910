"""The micro-kernel of depthwise convolutions: each lane is a channel, and meets only its own weights.

Taps whose pixels are as far apart as those of neighbouring outputs make a *slide*: the pixel that one tap
reads for one output, the next tap reads for the output before. So a slide loads each pixel once.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, product

import numpy as np

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, FLOAT, accumulator, staged_type, widen
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.records import WORD, Float, Pointer, Signature, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import shifted
from brgemm.kernels.micro.tile import Hop, TileArguments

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
                    to_pixels, to_weights = Hop(entry).a.get(), Hop(entry).b.get()  # one wait for both
                    weights = _apart(given.b + to_weights, given.ldb, taps)
                    pixels = _apart(given.a + to_pixels, given.lda, self.rows + taps - 1)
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
                    sums[row].set(_added(isa, lanes, sums[row].get(), pixel, weight, self.operand))
            pixel = ahead
            if not lanes.f.keep_order:
                lanes.f.barrier()  # or LLVM would hoist later pixels' loads until the sums spill


class WindowArguments(Signature):
    """Strides are in bytes."""

    sources: Pointer  # to the addresses of the first output's pixels, line by line
    src_pixel: Word  # from one output's to the next's
    pixels: Word
    channels: Word  # whole vectors
    wei: Pointer
    bias: Pointer
    out: Pointer
    out_pixel: Word
    out_line: Word
    scale: Pointer  # this and the rest are for bytes
    src_zero: Word
    out_zero: Word
    low: Float  # the limits of a scaled sum
    high: Float


@dataclass(frozen=True)
class WindowTile(Routine):
    """A small window, for a few lines. It goes through one pixel's channels before the next's.

    src and out are float32, or bytes of one type. Terms are summed in the order of a `DepthwiseTile`.
    """

    lines: int
    stride: int
    type: str

    def emit(self, isa: Isa) -> Function:
        given, size = WindowArguments(), ELEMENTS[self.type].size
        f, operand = given.f, staged_type(self.type)
        f.keep_order = isa.backend.hand_scheduled
        lanes = isa.vector(f, _lmul(isa))
        # At a stride of 2 each pass over floats meets one new column, so each line is still read in order.
        passes = [[1], [0, 2]] if self.stride == 2 and size == FLOAT else [[0, 1, 2]]
        with f.loop(given.pixels) as pixel:
            src, out = pixel * given.src_pixel, given.out + pixel * given.out_pixel
            for taps in passes:
                with f.loop(given.channels, lanes.width) as channel:
                    outs = _apart(out + channel * size, given.out_line, self.lines)
                    starts = [given.bias + channel * FLOAT] * self.lines if taps is passes[0] else outs
                    sums = [lanes.load(address, accumulator(operand)) for address in starts]
                    weights: dict[tuple[int, int], Value] = {}
                    pixels = _early(self._loads(given, lanes, taps, weights, channel, src + channel * size))
                    if size < FLOAT:
                        wide = _early(widen(x, self.type, operand) for x in pixels)
                        pixels = _early(x - given.src_zero.cast("trunc", "i16") for x in wide)
                    for (line, column), x in zip(product(self._lines, taps), pixels, strict=True):
                        for row in reversed(range(self.lines)):
                            if 0 <= (tap := line - row * self.stride) < SMALL:
                                sums[row] = _added(isa, lanes, sums[row], x, weights[tap, column], operand)
                    results = sums if size == FLOAT else self._requantized(given, lanes, sums, channel)
                    for address, result in zip(outs, results, strict=True):
                        lanes.store(address, result)
        return f

    @property
    def _lines(self) -> range:
        return range((self.lines - 1) * self.stride + SMALL)

    def _loads(
        self,
        given: WindowArguments,
        lanes: Lanes,
        taps: list[int],
        weights: dict[tuple[int, int], Value],
        channel: Value,
        offset: Value,
    ) -> Iterator[Value]:
        """Those columns' pixels, line by line. Each weight goes into `weights` just before it is needed."""
        operand = staged_type(self.type)
        size = ELEMENTS[operand].size
        filters = given.wei + channel * (SMALL**2 * size)
        for line in self._lines:
            places = [line * SMALL + column for column in taps]
            sources = [(given.sources + place * WORD).load("ptr") for place in places]
            starts = [filters + place * lanes.width * size for place in places]
            for column, start, source in zip(taps, starts, [x + offset for x in sources], strict=True):
                if line < SMALL:
                    weights[line, column] = lanes.load(start, operand)
                yield lanes.load(source, self.type)

    def _requantized(
        self, given: WindowArguments, lanes: Lanes, sums: list[Value], channel: Value
    ) -> list[Value]:
        """As `Finish` would. All take each step before any takes the next, which hides its latency."""
        scale = lanes.load(given.scale + channel * FLOAT, "float32")
        floats = [widen(total, "int32", "float32") for total in sums]
        scaled = [y * scale for y in floats]
        steps = [lanes.round_within(y, given.low.get(), given.high.get()) for y in scaled]
        return [shifted(x, given.out_zero.cast("trunc", "i16")) for x in steps]


def _early(values: Iterable[Value]) -> Iterator[Value]:
    """Gives each once the next has been emitted, so that an in-order core does not wait for it."""
    return (x for x, _ in pairwise(chain(values, [None])) if x is not None)


def _added(isa: Isa, lanes: Lanes, total: Value, pixel: Value, weight: Value, operand: str) -> Value:
    total = lanes.fma(total, pixel, weight, operand)
    return total if total.is_float or not isa.backend.dots_pairs else lanes.pinned(total)


def _apart(first: Value, stride: Value, count: int) -> list[Value]:
    """Addresses, all computed at once: between two short vector instructions, each would stall the core."""
    addresses, twice = [first, first + stride], stride + stride  # two chains, for two pipes
    while len(addresses) < count:
        addresses.append(addresses[-2] + twice)
    return addresses[:count]
