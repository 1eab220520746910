"""The decoder of block formats: one part of a block, for one vector of columns."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.formats import FLOAT8, BlockFormat, Field
from brgemm.isa.ir import Deferred, Int, Value
from brgemm.isa.vector import Lanes, plain_nibbles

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
    if format.bits == 8:
        return list(range(0, format.part, format.together))
    half = format.part // 2
    return [step for low in range(0, half, format.together) for step in (low + half, low)]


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
        self.format, self.lanes, self.panel, self.in_order = format, lanes, panel, isa.in_order
        part = block + index * (format.fields["levels"].stride * panel)

        def address(field: Field, together: int) -> Value:
            return (part if field.stride else block) + (field.offset * panel + column * together)

        def load(field: Field) -> Value:
            return lanes.load(address(field, field.size), "int16" if field.type == "float16" else field.type)

        self._numbers = {
            name: Deferred(lanes.f, "", partial(load, field))
            for name, field in format.fields.items()
            if name != "levels"
        }
        self._levels = partial(address, format.fields["levels"], format.together)

    def load_numbers(self) -> None:
        """Now, and not when they are needed. A core's own prefetcher follows only loads that go in order."""
        for number in self._numbers.values():
            number.place()

    def _field(self, name: str) -> Value:
        """As float32."""
        x, type = self._numbers[name].get(), self.format.fields[name].type
        return self.lanes.widen_finite_half(x) if type == "float16" else self.lanes.widen(x, type, "float32")

    def _both_tiers(self, name: str) -> Value:
        if f"part_{name}" not in self._numbers:
            return self._field(name)
        return self.lanes.half_times_byte(self._numbers[name].get(), self._numbers[f"part_{name}"].get())

    def scale(self) -> Value | None:
        return self._both_tiers("scale") if "scale" in self.format.fields else None

    def offset(self, scale: Value | None) -> Value | None:
        """What a weight has beyond its signed level times the scale."""
        if scale is not None and "zero" in self.format.fields:
            return (self.format.zero_excess - self._field("zero")) * scale
        if scale is not None and "minimum" in self.format.fields:
            return _fma(scale, scale.like(self.format.centre), self._both_tiers("minimum"))
        return None

    def _addresses(self, stored: Iterable[int]) -> Iterator[Value]:
        """Of those bytes of the part's last plane. Those of the plane before count back from 0."""
        format = self.format
        start, skipped = self._levels(), format.part_bytes - format.part * len(format.planes[-1]) // 8
        addresses = (start + (skipped + byte) * self.panel for byte in stored)
        return in_batches(addresses, ADDRESS_BATCH if self.in_order else 1)

    def _loads(self, stored: Iterable[int], load: Stage) -> Iterator[Value]:
        return ahead(map(load, self._addresses(stored)), int(self.in_order))

    def _dot_rows(self, stored: range) -> Iterator[Value]:
        """Those bytes, as vectors for `Lanes.DOT`."""
        dot, lanes = self.lanes.DOT, self.lanes
        count = dot.rows_a_load(lanes, self.panel)
        for address in self._addresses(stored[:: self.format.together * count]):
            yield from dot.load(lanes, address, count)

    @property
    def _top_plane(self) -> range:
        return range(self.format.part // 2 - self.format.part_bytes, 0)

    def _with_top_bits(
        self, nibbles: Iterator[Value], steps: Sequence[int], plane: list[Value], batch: int
    ) -> Iterator[Value]:
        """The levels of those steps, from their nibbles and the vectors of the other plane."""
        format, width = self.format, self.format.bits - 4

        def moved(step: int) -> Value:
            turn, byte = divmod(step, format.part * width // 8)
            x, left = plane[byte // format.together], 4 - turn * width
            return x << left if left > 0 else x >> -left if left else x

        tops = in_batches(map(moved, steps), batch, lambda x: x & (1 << format.bits) - 16)
        return in_batches(tops, batch, lambda x: next(nibbles) | x)

    def levels(self, alongside: int) -> Iterator[Value]:
        """The vectors for `Lanes.DOT`, as they are stored and in `dot_order`."""
        format, lead = self.format, int(self.in_order)
        if format.bits == 8:
            return ahead(self._dot_rows(range(format.part)), lead)
        rows = self._dot_rows(range(format.part // 2))
        if format.bits == 4:
            return self.lanes.DOT.nibbles(self.lanes, rows, alongside)
        plane = list(self._dot_rows(self._top_plane))
        nibbles = in_batches(plain_nibbles(ahead(rows, lead)), 1 + lead)
        return self._with_top_bits(nibbles, dot_order(format), plane, 1 + lead)

    def weights(self, batch: int, *, spread: bool = False) -> Iterator[Value]:
        """Each step in order, as float32. An in-order core has registers for `batch` of them.

        With `spread`, the last stage is left until each is asked for, so that it can overlap a store.
        """
        format, lanes, batch = self.format, self.lanes, batch if self.in_order else 1
        self.load_numbers()
        if format.levels in FLOAT8:
            *stages, last = self._from_float8()
            stored = self._loads(range(format.part), partial(lanes.load, element="int8"))
        else:
            *stages, last = lanes.coding_stages() + self._from_coded_floats()
            stored = self._steps(batch)
        if spread:
            return map(last, in_batches(stored, batch, *stages))
        return in_batches(stored, batch, *stages, last)

    def _from_coded_floats(self) -> list[Stage]:
        """The stages that turn a stored level, as `Lanes.coding_stages` leaves it, into its weight."""
        format, origin, unit = self.format, self.lanes.CODED_ORIGIN, self.lanes.CODED_UNIT
        middle, scale = origin + format.centre * unit, self.scale()
        if scale is None and (origin, unit) == (0, 1):
            return []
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
        format, half = self.format, self.format.part // 2
        load = partial(self.lanes.load_levels, element="int8" if format.bits == 8 else "uint8")
        if format.bits == 8:
            return self._loads(range(format.part), load)

        def nibbles() -> Iterator[Value]:
            yield from (x & 15 for x in self._loads(range(half), load))
            self.lanes.f.barrier()  # or LLVM would keep all those bytes, to save loading them again
            yield from (x >> 4 for x in self._loads(range(half), load))

        if format.bits == 4:
            return nibbles()
        plane = list(self._loads(self._top_plane, load))
        return self._with_top_bits(nibbles(), range(format.part), plane, batch)

    def _from_float8(self) -> list[Stage]:
        """By way of float16. e5m2 is its high byte, and e4m3 fits one bit lower, at another bias."""
        scale, widen = self.scale(), self.lanes.widen_finite_half
        if self.format.levels == "float8_e5m2":
            scaling: list[Stage] = [] if scale is None else [lambda x: x * scale]
            return [lambda x: x.cast("zext", "i16") * 256, widen, *scaling]
        factor = E4M3_FROM_HALF if scale is None else scale * E4M3_FROM_HALF
        return [lambda x: x.cast("sext", "i16") * 128, lambda x: x & ~0x4000, widen, lambda x: x * factor]


def _fma(x: Value, factor: Value, addend: Value) -> Value:
    return x.f.call(x.type, "@llvm.fma", factor, x, addend)
