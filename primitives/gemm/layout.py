"""How weights lie in memory. Strides are in bytes."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from brgemm.arrays import Array
from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import LINE


@dataclass(frozen=True)
class Strides:
    """What the driver needs to find its way in one strip of weights."""

    column: int  # from one output channel to the next
    block: int  # from one block of the format to the next, along IC
    ldb: int  # between the rows that a kernel or a packer reads


@dataclass(frozen=True)
class Rows:
    """Each output channel is contiguous, as in a C-ordered (OC, IC) matrix."""

    format: str
    stride: int

    def strides(self, depth: int, columns: int) -> Strides:
        return Strides(column=self.stride, block=ELEMENTS[self.format].size, ldb=self.stride)


@dataclass(frozen=True)
class Columns:
    """Each step along IC is contiguous, as in a Fortran-ordered (OC, IC) matrix."""

    format: str
    stride: int

    def strides(self, depth: int, columns: int) -> Strides:
        return Strides(column=ELEMENTS[self.format].size, block=self.stride, ldb=self.stride)


@dataclass(frozen=True)
class Panels:
    """`width` output channels side by side, for all of IC, and then the next `width`.

    The rows of a narrow last panel are closed up, so that reading it skips no cache line.
    """

    format: str
    width: int

    @property
    def _element_size(self) -> int:
        return ELEMENTS[FORMATS[self.format].stored].size

    def last_pitch(self, oc: int) -> int:
        """Elements from row to row in the last panel of `oc` channels."""
        return min(self.width, round_up(oc % self.width or self.width, LINE // self._element_size))

    def strides(self, depth: int, columns: int) -> Strides:
        """For the strip that ends after `columns` channels."""
        format, ldb = FORMATS[self.format], self.last_pitch(columns) * self._element_size
        column = depth // format.steps * format.rows * self._element_size
        return Strides(column=column, block=format.rows * ldb, ldb=ldb)

    def shape(self, oc: int, ic: int) -> tuple[int, int, int]:
        """Of the array that holds them: panels, stored rows, and columns."""
        format = FORMATS[self.format]
        return ceil_div(oc, self.width), ceil_div(ic, format.steps) * format.rows, self.width

    def close_up(self, panels: Array, oc: int) -> None:
        """Give the last panel its own pitch, after it has been filled like the others."""
        narrow = panels[-1, :, : self.last_pitch(oc)].flatten()
        panels[-1].reshape(-1)[: narrow.size] = narrow

    def rows(self, panels: Array, oc: int) -> Array:
        """The stored row of each output channel."""
        count, rows, width = panels.shape
        pitch = self.last_pitch(oc)
        whole = panels[:-1].transpose(0, 2, 1).reshape((count - 1) * width, rows)
        last = panels[-1].reshape(-1)[: rows * pitch].reshape(rows, pitch).T
        return np.concatenate([whole, last])[:oc]


Layout: TypeAlias = Rows | Columns | Panels


def layouts_of(data: Array, format: str) -> tuple[Layout, ...]:
    """Each way in which stored weights can be read. A matrix with one row or column may have two, or none."""
    if data.ndim == 3:
        return (Panels(format, data.shape[2]),)
    (oc, ic), (oc_stride, ic_stride) = data.shape, data.strides
    columns = [Columns(format, ic_stride)] if oc == 1 or oc_stride == data.itemsize else []
    rows = [Rows(format, oc_stride)] if ic == 1 or ic_stride == data.itemsize else []
    return (*columns, *rows)


def dense(format: str, oc: int, ic: int, *, transposed: bool) -> tuple[Layout, ...]:
    """The layouts of a C-ordered matrix, or of a Fortran-ordered one, without making it."""
    size = ELEMENTS[format].size
    columns, rows = Columns(format, oc * size), Rows(format, ic * size)
    if 1 in (oc, ic):
        return columns, rows
    return (columns,) if transposed else (rows,)
