"""`Resample`: pooling, resizing and padding on the shell."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import integer, invalid
from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import BYTES, FLOATS, Way
from brgemm.isa.elements import limits
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.images import DIRECTIONS, NEUTRAL, WIDEST, Axis, ImageDriver, Parameters, Windows
from brgemm.primitives.common.checks import check_out, float_types, float_way
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import PlainPlan, threads_worth, vector_cycles
from brgemm.primitives.images.windows import MOST_POSITIONS, Parts, Rule
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS
from brgemm.runtime.shortcuts import EXACT
from brgemm.strides import Sizes

TYPES = (*FLOATS, "float64", *BYTES)
# An element of one tap takes as long as so many multiply-adds, if it is loaded and if it is gathered.
LOAD_STEPS, GATHER_STEPS = 4, 24
OVERHEAD_TAPS = 2  # starting and storing a result takes as long as so many
UNITS_A_THREAD = 8  # so that shares are nearly equal
MOST_KEPT_POSITIONS = 4096  # of a table that a shortcut keeps alive


class Extent(NamedTuple):
    """One of the driver's four axes, as in `Axis`."""

    size: int
    src: int
    out: int
    tap: int = 0
    most_taps: int = 1


class Problem(NamedTuple):
    driver: ImageDriver
    images: Extent
    channels: Extent
    lines: Extent
    pixels: Extent
    numbers: tuple[float, ...]  # the last four of `Parameters`


@dataclass(frozen=True, kw_only=True)
class ImageCall(Call):
    """Its inputs are src, and the tables of the lines and of the pixels."""

    src: Array
    axes: tuple[int | None, ...]  # of src, that are the driver's images, channels, lines and pixels
    rules: list[Rule]  # of the last two
    tables: list[Array]


@dataclass(frozen=True)
class Resample(Operation[ImageCall, Problem]):
    """Its operands are out and src. The result has src's type, and channels last if src has.

    Attributes:
        rules: For the last axis of src, or for the last two. Before those may come channels, and images.
        reduction: "sum", "max" or "fmax", as in `NEUTRAL`. Rules with one tap copy by "max".
        fill: The maximum of a window with no taps, which is how constant padding comes about.
        scale, src_zero_point: For a sum of bytes, with the options' `out_zero_point`: src's scale over the
            result's, and src's zero point.
    """

    rules: tuple[Rule, ...]
    reduction: str
    fill: float = -math.inf
    scale: float = 1.0
    src_zero_point: int = 0

    def check(self, *given: Any) -> ImageCall:
        src = arrays.read_whole("src", given[1], FLOAT32)
        if (type := arrays.type_name(src.dtype)) not in TYPES:
            raise invalid("the type of src", type, f"must be one of {', '.join(TYPES)}")
        if type in BYTES and self.fill != -math.inf:
            integer("value", int(self.fill) if self.fill % 1 == 0 else self.fill, *limits(type))
        leading = src.ndim - len(self.rules)
        if not 0 <= leading <= 2:
            sizes = "height, " * (len(self.rules) - 1) + "width"
            raise invalid("the shape of src", src.shape, f"must be ([[images,] channels,] {sizes})")
        inputs = src.shape[leading:]
        outputs = tuple(rule.outputs(size) for rule, size in zip(self.rules, inputs, strict=True))
        if not all(1 <= size <= MOST_POSITIONS for size in (*inputs, *outputs)):
            rule = f"its pixels would give {outputs}, and both must be from 1 to {MOST_POSITIONS} a side"
            raise invalid("the shape of src", src.shape, rule)
        shape = (*src.shape[:leading], *outputs)

        axes: list[int | None] = [None, *range(leading, src.ndim)][-2:]
        rules = [Parts(), *self.rules][-2:]
        if outputs[-1] == 1 < outputs[0]:  # vectors then run down the only column
            axes.reverse()
            rules.reverse()
        tables = [_table(rule, _along(src.shape, axis)) for axis, rule in zip(axes, rules, strict=True)]
        return ImageCall(
            inputs=(src, *tables),
            out=check_out(given[0], shape, src.dtype),
            shape=shape,
            dtype=src.dtype,
            multiply_adds=math.prod(shape) * math.prod(map(_most_taps, tables)),
            order=_order(src, leading),
            src=src,
            axes=(*[None, None, *range(leading)][-2:], *axes),
            rules=rules,
            tables=tables,
        )

    def problem(self, call: ImageCall, out_strides: Sizes) -> Problem | None:
        images, channels, *spatial = (
            Extent(*(_along(x, axis) for x in (call.shape, call.src.strides, out_strides)))
            for axis in call.axes
        )
        lines, pixels = (
            extent._replace(tap=extent.src * rule.dilation, most_taps=_most_taps(table))
            for extent, rule, table in zip(spatial, call.rules, call.tables, strict=True)
        )
        size = call.dtype.itemsize
        if pixels.size > 1 and pixels.out == size:
            direction = "pixels"
        elif channels.size == 1 or channels.out == size:
            direction = "channels" if channels.size == 1 or channels.src == size else "planes"
        else:
            return None
        type = arrays.type_name(call.dtype)
        reduction = "max" if self.reduction == "fmax" and type in BYTES else self.reduction
        numbers = self._fill(type), self.scale, self.src_zero_point, self.options.out_zero_point
        return Problem(ImageDriver(reduction, type, direction), images, channels, lines, pixels, numbers)

    def _fill(self, type: str) -> float:
        return max(self.fill, limits(type)[0]) if type in BYTES else self.fill

    def way(self, problem: Problem) -> Way:
        return float_way(self.options.target, [problem.driver.type])

    def plan(self, problem: Problem, cpus: int) -> PlainPlan:
        target = self.options.target
        driver, images, channels, lines, pixels, (fill, scale, src_zero, out_zero) = problem
        extents = {"images": images, "channels": channels, "lines": lines, "pixels": pixels}
        taps = lines.most_taps * pixels.most_taps + OVERHEAD_TAPS
        steps = taps * (LOAD_STEPS if driver.direction == "channels" else GATHER_STEPS)
        results = math.prod(extent.size for extent in extents.values())
        worth = threads_worth(vector_cycles(results * steps, target), target)
        threads = min(worth, cpus)

        # A unit of work is part of one line: whole vectors, and as many positions across them as fit.
        in_unit = min(ceil_div(CHECKPOINT_ELEMENTS, taps), ceil_div(results, UNITS_A_THREAD * threads))
        along, across = ("pixels", "channels") if driver.direction == "pixels" else ("channels", "pixels")
        blocks = dict.fromkeys(extents, 1)
        blocks[along] = min(extents[along].size, round_up(in_unit, 4 * target.isa.lanes))
        parts = ceil_div(extents[across].size * blocks[along], max(in_unit, blocks[along]))
        blocks[across] = ceil_div(extents[across].size, parts)
        units = math.prod(ceil_div(extent.size, blocks[name]) for name, extent in extents.items())

        work = Work(
            driver=driver,
            operands=4,
            multiply_adds=results * steps,
            between_checkpoints=blocks[along] * blocks[across] * steps,
            threads=min(threads, units),
            pieces=min(threads, units),
            scalable=worth > 1,
        )
        axes = {name: Axis.pack(block=blocks[name], **extent._asdict()) for name, extent in extents.items()}
        record = Parameters.pack(
            units=units, fill=fill, scale=scale, src_zero=src_zero, out_zero=out_zero, **axes
        )
        return PlainPlan(work, record)

    def variations(self, call: ImageCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        return (
            [(problem, EXACT)] if max(problem.lines.size, problem.pixels.size) <= MOST_KEPT_POSITIONS else []
        )

    def on_numpy(self, call: ImageCall, result: Array) -> None:
        type = arrays.type_name(call.dtype)
        requantizes = type in BYTES and self.reduction == "sum"
        y = arrays.cast(call.src, np.dtype(np.float64)) - self.src_zero_point * requantizes
        for axis, rule, table in zip(call.axes[2:], call.rules, call.tables, strict=True):
            if axis is not None:
                y = self._reduced(y.swapaxes(axis, -1), _entries(table), rule.dilation).swapaxes(axis, -1)
        for axis, table in zip(call.axes[2:], call.tables, strict=True):
            if axis is not None and self.reduction != "sum":
                y.swapaxes(axis, -1)[..., _entries(table).taps == 0] = self._fill(type)
        zero_point = self.options.out_zero_point * requantizes
        result[...] = arrays.rounded(y * self.scale if requantizes else y, type, zero_point)

    def _reduced(self, x: Array, windows: Windows[Array], dilation: int) -> Array:
        """Along the last axis. Taps are taken in lots, each of about x's size."""
        combine = {"sum": np.add, "max": np.maximum, "fmax": np.fmax}[self.reduction]
        first, taps, lead, other = (field[:, None] for field in windows)

        every = np.arange(max(1, taps.max()))
        total: Array = np.full((*x.shape[:-1], len(taps)), NEUTRAL[self.reduction])
        for tap in np.array_split(every, min(len(every), ceil_div(len(every) * len(taps), x.shape[-1]))):
            values = x[..., first + np.where(tap < taps, tap, 0) * dilation]
            values = values * np.where(tap, other, lead) if self.reduction == "sum" else values
            total = combine(total, combine.reduce(np.where(tap < taps, values, NEUTRAL[self.reduction]), -1))
        return total


def _along(sizes: Sizes, axis: int | None) -> int:
    return 1 if axis is None else sizes[axis]


def _order(src: Array, leading: int) -> Sizes | None:
    """Channels last, if src has them so."""
    channels = leading - 1
    spatial = [abs(src.strides[axis]) for axis in range(leading, src.ndim) if src.shape[axis] > 1]
    if leading and src.shape[channels] > 1 and 0 < abs(src.strides[channels]) <= min(spatial, default=2**63):
        return (*range(channels), *range(leading, src.ndim), channels)
    return None


def _table(rule: Rule, inputs: int) -> Array:
    outputs = rule.outputs(inputs)
    table = np.zeros((len(Windows._fields), outputs + WIDEST), np.int32)
    entries = _entries(table)
    for field, values in zip(entries, rule.windows(inputs, np.arange(outputs)), strict=True):
        field[...] = values
    entries.first[entries.taps == 0] = 0  # a lane without taps still reads there
    return table


def _entries(table: Array) -> Windows[Array]:
    rows = table[:, :-WIDEST]
    return Windows(*rows[:2], *rows[2:].view(np.float32))


def _most_taps(table: Array) -> int:
    return max(1, int(_entries(table).taps.max()))


def routines(target: Target) -> set[Routine]:
    """All that `Resample` can need on a target."""
    kinds = [(reduction, type) for reduction in NEUTRAL for type in float_types(target)]
    kinds += [(reduction, type) for reduction in ("sum", "max") for type in BYTES]
    return {ImageDriver(*kind, direction) for kind in kinds for direction in DIRECTIONS}
