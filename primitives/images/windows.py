"""Rules that say which positions of src each result reads, along one axis, and with what weights."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError
from brgemm.integers import ceil_div
from brgemm.kernels.drivers.images import Windows

MOST_POSITIONS = 2**26  # along one axis, since each has an entry in a table


class Rule(ABC):
    """A subclass is a frozen dataclass."""

    dilation: int = 1  # from one tap to the next

    @abstractmethod
    def outputs(self, inputs: int) -> int:
        """How many results so many positions give. It is under 1 if they are too few."""

    @abstractmethod
    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        """For the results at the positions `result`. Each field may be one number for all."""


@dataclass(frozen=True)
class Pool(Rule):
    """A sliding window. With `ceil_mode` the last may overhang, but must not start in the padding."""

    kernel: int
    stride: int
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    ceil_mode: bool = False
    counts_padding: bool = False  # in a mean. An overhang never counts

    def outputs(self, inputs: int) -> int:
        room = inputs + sum(self.padding) - (self.kernel - 1) * self.dilation - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        return last + (last * self.stride < inputs + self.padding[0])

    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        start = result * self.stride - self.padding[0]

        def taps_before(position: int) -> Any:
            return np.clip(-((start - position) // self.dilation), 0, self.kernel)

        taps = taps_before(inputs) - taps_before(0)
        weight = 1 / np.maximum(1, taps_before(inputs + self.padding[1]) if self.counts_padding else taps)
        return Windows(start + taps_before(0) * self.dilation, taps, weight, weight)


@dataclass(frozen=True)
class Parts(Rule):
    """So many windows of nearly one size, which cover the axis."""

    count: int = 1

    def outputs(self, inputs: int) -> int:
        return self.count

    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        first = result * inputs // self.count
        taps = -(-(result + 1) * inputs // self.count) - first
        return Windows(first, taps, 1 / taps, 1 / taps)


@dataclass(frozen=True)
class Pad(Rule):
    """Negative padding crops. `mode` is one of MODES."""

    MODES: ClassVar = ("constant", "edge", "reflect", "wrap")
    padding: tuple[int, int]
    mode: str = "constant"

    def outputs(self, inputs: int) -> int:
        if min(self.padding) < 0 < max(self.padding) and self.mode != "constant":
            raise InvalidArgumentError(f"padding is {self.padding}: only constant padding may also crop")
        return inputs + sum(self.padding)

    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        position = result - self.padding[0]
        if self.mode == "constant":
            return Windows(position, (position >= 0) & (position < inputs), 1, 1)
        if self.mode == "reflect" and inputs > 1:
            position = inputs - 1 - abs(position % (2 * inputs - 2) - (inputs - 1))
        return nearest(position % inputs if self.mode == "wrap" else position, inputs)


@dataclass(frozen=True)
class Interpolate(Rule):
    """PyTorch's resizing, with its roundings to float32. `mode` is one of MODES."""

    MODES: ClassVar = ("nearest", "nearest-exact", "linear")
    size: int | None
    scale: float | None  # if there is no size
    mode: str
    align_corners: bool = False

    def outputs(self, inputs: int) -> int:
        return self.size or math.floor(inputs * (self.scale or 1))

    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        outputs = len(result)
        step = float(np.float32(1 / self.scale if self.scale else inputs / outputs))
        if self.mode != "linear":
            return nearest(np.float32((result + 0.5 * (self.mode == "nearest-exact")) * step), inputs)
        if outputs == inputs:
            return nearest(result, inputs)
        if self.align_corners:
            return linear(np.float32(result * float(np.float32((inputs - 1) / max(1, outputs - 1)))), inputs)
        return linear(np.float32((result + 0.5) * step - 0.5), inputs)


def nearest(coordinates: ArrayLike, inputs: int) -> Windows[ArrayLike]:
    """The position at or before each coordinate, or else the nearest end."""
    return Windows(np.clip(np.floor(coordinates), 0, inputs - 1), 1, 1, 1)


def linear(coordinates: ArrayLike, inputs: int) -> Windows[ArrayLike]:
    """The two positions round each coordinate. As in the frameworks, a weight of 0 still passes on a NaN."""
    fraction, first = np.modf(np.clip(coordinates, 0, inputs - 1))
    return Windows(first, np.minimum(2, inputs - first), 1 - fraction, fraction)
