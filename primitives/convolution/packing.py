"""How a convolution's weights lie for the kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.integers import round_up
from brgemm.isa.elements import element
from brgemm.isa.targets import Target
from brgemm.kernels.micro import depthwise
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime import matrix_unit
from brgemm.strides import Sizes

FEW_INPUTS = 16  # the most channels in a group that are staged one at a time


@dataclass(frozen=True)
class Packing:
    """For each group, for each strip of its output channels: (taps, input channels, columns).

    Where lanes run across groups, the first two change places: for each output channel of a group, for each
    strip of groups. Then, and for a matrix unit, the last strip is filled with zeros.
    """

    strip: int  # columns in a whole one, or 0 for no limit
    type: str  # of the kept weights. int16 stands for bytes less their zero point
    together: int = 1  # input channels that lie side by side in each column. Zeros fill the last
    across_groups: bool = False

    @classmethod
    def of(cls, target: Target, weights: Weights, groups: int) -> "Packing":
        """The one that `target`'s kernels read."""
        isa = target.isa
        kept = kept_type(weights.type)
        outputs = weights.oc // groups
        if outputs < groups and outputs <= isa.lanes and weights.shape[1] <= FEW_INPUTS:
            return cls(depthwise.columns(isa), kept, across_groups=True)
        in_bytes = element(weights.type).is_byte and weights.zero_point is None
        if in_bytes and (unit := matrix_unit.confirmed(target).confirmed_unit):
            return cls(unit.panel, weights.type, together=unit.depth)
        return cls(target.panel, kept, together=2 if kept == "int16" and isa.backend.dots_pairs else 1)

    @property
    def for_unit(self) -> bool:
        return element(self.type).is_byte

    @property
    def stored_columns(self) -> int:
        """Each strip has a multiple of so many."""
        return self.strip if self.across_groups or self.for_unit else 1

    def pack(self, weights: Array, groups: int) -> Array:
        """Flat, from weights of the kept type."""
        plain = self._by_group(weights, groups)
        if (padded := self._padded(plain.shape)) != plain.shape:
            plain = np.pad(plain, [(0, room - size) for room, size in zip(padded, plain.shape, strict=True)])
        data = arrays.aligned(plain.nbytes).view(plain.dtype)
        for packed, part in self._strips(data, plain):
            packed[...] = part
        return data

    def unpack(self, data: Array, shape: Sizes, groups: int) -> Array:
        weights = np.empty(shape, data.dtype)
        wanted = self._by_group(weights, groups)
        plain = np.empty(self._padded(wanted.shape), data.dtype)
        for packed, part in self._strips(data, plain):
            part[...] = packed
        wanted[...] = plain[tuple(map(slice, wanted.shape))]
        return weights

    def by_column(self, values: Array, groups: int) -> Array:
        """One value for each output channel, in the order of the weights' columns."""
        if not self.across_groups:
            return values
        return np.pad(self._by_group(values, groups), [(0, 0), (0, -groups % self.strip)]).reshape(-1)

    def _by_group(self, values: Array, groups: int) -> Array:
        """A view whose first axis is cut in two, of which the second is the strips' columns."""
        view = values.reshape(groups, -1, *values.shape[1:])
        return view.swapaxes(0, 1) if self.across_groups else view

    def _padded(self, shape: Sizes) -> Sizes:
        repeats, columns, inputs, *kernel = shape
        return repeats, round_up(columns, self.stored_columns), round_up(inputs, self.together), *kernel

    def _strips(self, data: Array, plain: Array) -> Iterator[tuple[Array, Array]]:
        """Matching views of the packed and the plain weights: of the whole strips, and of the narrower last.

        Each is (repeats, strips, columns, input channels / together, together, *kernel).
        """
        repeats, channels, inputs, *kernel = plain.shape
        rows, filter_size = inputs // self.together, inputs * math.prod(kernel)
        width = self.strip or channels
        whole = channels - channels % width
        for first, stop, columns in ((0, whole, width), (whole, channels, channels - whole)):
            if stop > first:
                packed = data.reshape(repeats, -1)[:, first * filter_size : stop * filter_size]
                packed = packed.reshape(repeats, -1, *kernel, rows, columns, self.together)
                yield (
                    np.moveaxis(packed, (-2, -3, -1), (2, 3, 4)),
                    plain[:, first:stop].reshape(repeats, -1, columns, rows, self.together, *kernel),
                )


def kept_type(type: str) -> str:
    if element(type).is_byte:
        return "int16"
    return "float64" if type == "float64" else "float32"
