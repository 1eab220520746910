"""The decoder of block formats: one part of a block, for one vector of columns."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.formats import FLOAT8, BlockFormat
from brgemm.isa.ir import Deferred, Int, Value, element_of
from brgemm.isa.vector import Lanes

T = TypeVar("T")
Stage = Callable[[Value], Value]
E4M3_FROM_HALF = 2.0**8  # the ratio of the two types' exponent biases
ADDRESS_BATCH = 8


def ahead(values: Iterator[T], distance: int) -> Iterator[T]:
    """The same values, each emitted `distance` turns early, so that an in-order core need not wait for it."""
    waiting: deque[T] = deque()
    for value in values:
        waiting.append(value)
        if len(waiting) > distance:
            yield waiting.popleft()
    yield from waiting


def in_batches(values: Iterator[Value], size: int, *stages: Stage) -> Iterator[Value]:
    """The values after some stages of work. Each stage is done for `size` of them before the next begins."""
    while batch := list(islice(values, size)):
        for stage in stages:
            batch = [stage(x) for x in batch]
        yield from batch


def dot_order(format: BlockFormat) -> list[int]:
    """The first step of each vector that `StoredPart.levels` gives."""
    size = format.planes["levels"].size
    turns = range(format.part - size, -1, -size)  # a byte's high bits come first
    return [byte + turn for byte in range(0, size, format.together) for turn in turns]


def _bits(x: Value, first: int, count: int) -> Value:
    """Those bits of each byte."""
    x = x >> first if first else x
    return x if first + count == 8 else x & (1 << count) - 1


class StoredPart:
    """The part with that `index` in the block at `block`, for the `lanes` from `column` of a `panel` on.

    On an in-order core, a scalar instruction waits for the vector work before it to end, and so does each
    change of element width. So for such a core, like instructions are emitted in batches.
    """

    def __init__(
        self,
        format: BlockFormat,
        isa: Isa,
        lanes: Lanes,
        block: Value,
        *,
        index: Int,
        panel: int,
        column: int,
    ) -> None:
        self.format = format
        self.lanes = lanes
        self.panel = panel
        self.in_order = isa.in_order
        part = block + index * (format.fields["levels"].stride * panel)

        def address(name: str) -> Value:
            field = format.fields[name]
            return (part if field.stride else block) + (field.offset * panel + column * format.unit(name))

        def load(name: str) -> Value:
            type = format.fields[name].type
            return lanes.load(address(name), "int16" if type == "float16" else type)

        self._numbers = {
            name: Deferred(lanes.f, "", partial(load, name))
            for name in format.fields
            if name not in format.planes
        }
        self._address = address
        self._index = lanes.f.value(index)

    def load_numbers(self) -> None:
        """Now, and not when they are needed. A core's own prefetcher follows only loads that go in order."""
        for number in self._numbers.values():
            number.place()

    def _field(self, name: str) -> Value:
        """As float32."""
        x = self._numbers[name].get()
        type = self.format.fields[name].type
        return self.lanes.widen_finite_half(x) if type == "float16" else self.lanes.widen(x, type, "float32")

    def _both_tiers(self, name: str) -> Value:
        if "part_pair" in self._numbers:
            byte = _bits(self._numbers["part_pair"].get(), 0 if name == "scale" else 4, 4)
        elif f"part_{name}" in self._numbers:
            byte = self._numbers[f"part_{name}"].get()
        else:
            return self._field(name)
        return self.lanes.half_times_byte(self._numbers[name].get(), byte)

    def scale(self) -> Value | None:
        return self._both_tiers("scale") if "scale" in self.format.fields else None

    def offset(self, scale: Value | None) -> Value | None:
        """What a weight has beyond its signed level times the scale."""
        if scale is not None and "zero" in self.format.fields:
            return (self.format.zero_excess - self._field("zero")) * scale
        if scale is not None and "minimum" in self.format.fields:
            return _fma(scale, scale.like(self.format.centre), self._both_tiers("minimum"))
        return None

    def _addresses(self, name: str, every: int = 1) -> Iterator[Value]:
        """Of the part's bytes in a plane."""
        start = self._address(name)
        size = self.format.planes[name].size
        if not self.format.fields[name].stride:  # two parts share them
            start = start + (self._index >> 1) * (size * self.panel)
        addresses = (start + byte * self.panel for byte in range(0, size, every))
        return in_batches(addresses, ADDRESS_BATCH if self.in_order else 1)

    def _loads(self, name: str, load: Stage) -> Iterator[Value]:
        return ahead(map(load, self._addresses(name)), int(self.in_order))

    def _dot_rows(self, name: str) -> Iterator[Value]:
        """The same bytes, as vectors for `Lanes.DOT`."""
        dot = self.lanes.DOT
        lanes = self.lanes
        count = dot.rows_a_load(lanes, self.panel)
        for address in self._addresses(name, self.format.together * count):
            yield from dot.load(lanes, address, count)

    def _completed(
        self,
        lows: Iterator[Value],
        steps: Sequence[int],
        load_plane: Callable[[str], Iterator[Value]],
        batch: int,
    ) -> Iterator[Value]:
        """The levels of those steps, from what the field `levels` has of them."""
        format = self.format
        if format.table:
            return in_batches(lows, batch, self.lanes.table(format.stored_table))
        if not (tops := format.planes.get("tops")):
            return lows
        plane = list(load_plane("tops"))
        if tops.steps > format.part:  # the second part has the high nibbles
            shift = ((self._index & 1) * 4).cast("trunc", element_of(plane[0].type))
            plane = [x >> shift for x in plane]

        def moved(step: int) -> Value:
            turn, byte = divmod(step, tops.size)
            x = plane[byte // format.together]
            left = tops.bits[0] - turn * len(tops.bits)
            return x << left if left > 0 else x >> -left if left else x

        mask = (1 << format.bits) - (1 << tops.bits[0])
        masked = in_batches(map(moved, steps), batch, lambda x: x & mask)
        return in_batches(masked, batch, lambda x: next(lows) | x)

    def levels(self, alongside: int) -> Iterator[Value]:
        """The vectors for `Lanes.DOT`, as they would be stored without a table, and in `dot_order`."""
        format = self.format
        lead = int(self.in_order)
        rows = self._dot_rows("levels")
        if format.bits == 4:
            return self.lanes.DOT.nibbles(self.lanes, rows, alongside)
        if (width := len(format.planes["levels"].bits)) == 8:
            return ahead(rows, lead)
        lows = (
            _bits(row, first, width) for row in ahead(rows, lead) for first in range(8 - width, -1, -width)
        )
        return self._completed(in_batches(lows, 1 + lead), dot_order(format), self._dot_rows, 1 + lead)

    def weights(self, batch: int, *, spread: bool = False) -> Iterator[Value]:
        """Each step in order, as float32. An in-order core has registers for `batch` of them.

        With `spread`, the last stage is left until each is asked for, so that it can overlap a store.
        """
        format = self.format
        lanes = self.lanes
        batch = batch if self.in_order else 1
        self.load_numbers()
        if format.levels in FLOAT8:
            *stages, last = self._from_float8()
            stored = self._loads("levels", partial(lanes.load, element="int8"))
        else:
            *stages, last = lanes.coding_stages() + self._from_coded_floats()
            stored = self._steps(batch)
        if spread:
            return map(last, in_batches(stored, batch, *stages))
        return in_batches(stored, batch, *stages, last)

    def _from_coded_floats(self) -> list[Stage]:
        """The stages that turn a stored level, as `Lanes.coding_stages` leaves it, into its weight."""
        format = self.format
        origin = self.lanes.CODED_ORIGIN
        unit = self.lanes.CODED_UNIT
        middle = origin + format.centre * unit
        scale = self.scale()
        if scale is None and (origin, unit) == (0, 1):
            return []
        if scale is not None and format.has_any_scale:
            return [lambda x: _fma(x, x.like(1 / unit), x.like(-middle / unit)), lambda x: x * scale]
        if scale is None:
            factor = self.lanes.f.value(1 / unit, self.lanes.type("float32"))
        else:
            factor = scale * (1 / unit)

        def less(number: float) -> list[Stage]:
            return [lambda x: x - number] if number else []

        if "minimum" in format.fields:
            minimum = self._both_tiers("minimum")
            return [*less(origin), lambda x: _fma(x, factor, minimum)]
        if "zero" in format.fields and format.fields["zero"].type == "int8":
            coded_zero = self._field("zero") * unit + middle
            return [lambda x: x - coded_zero, lambda x: x * factor]
        if "zero" in format.fields:
            zero = self._field("zero") * unit
            return [*less(middle - format.zero_excess * unit), lambda x: x - zero, lambda x: x * factor]
        if middle and (scale is None or format.fields["scale"].size == 2):
            at_zero = factor * -middle  # exact, since both have few bits
            return [lambda x: _fma(x, factor, at_zero)]
        return [*less(middle), lambda x: x * factor]

    def _steps(self, batch: int) -> Iterator[Value]:
        """The stored levels, in order."""
        width = len(self.format.planes["levels"].bits)
        load = partial(self.lanes.load_levels, element="int8" if width == 8 else "uint8")

        def lows() -> Iterator[Value]:
            for first in range(0, 8, width):
                if first:
                    self.lanes.f.barrier()  # or LLVM would keep all those bytes, to save loading them again
                loaded = self._loads("levels", load)
                yield from (x if width == 8 else _bits(x, first, width) for x in loaded)

        return self._completed(lows(), range(self.format.part), partial(self._loads, load=load), batch)

    def _from_float8(self) -> list[Stage]:
        """By way of float16. e5m2 is its high byte, and e4m3 fits one bit lower, at another bias."""
        scale = self.scale()
        widen = self.lanes.widen_finite_half
        if self.format.levels == "float8_e5m2":
            scaling: list[Stage] = [] if scale is None else [lambda x: x * scale]
            return [lambda x: x.cast("zext", "i16") * 256, widen, *scaling]
        factor = E4M3_FROM_HALF if scale is None else scale * E4M3_FROM_HALF
        return [lambda x: x.cast("sext", "i16") * 128, lambda x: x & ~0x4000, widen, lambda x: x * factor]


def _fma(x: Value, factor: Value, addend: Value) -> Value:
    return x.f.call(x.type, "@llvm.fma", factor, x, addend)
