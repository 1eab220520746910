"""How weights lie in memory. Strides are in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from brgemm.arrays import Array
from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS, BlockFormat
from brgemm.isa.targets import LINE, Target
from brgemm.primitives.weights.codec import field_bytes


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

    The rows of a narrow last panel are closed up, so that reading it skips no cache line. That is not done
    where a block has several rows: its decoder, or the matrix unit, counts on the width.
    """

    format: str
    width: int

    @property
    def _element_size(self) -> int:
        return ELEMENTS[FORMATS[self.format].stored].size

    def last_pitch(self, oc: int) -> int:
        """Elements from row to row in the last panel of `oc` channels."""
        if FORMATS[self.format].rows > 1:
            return self.width
        return min(self.width, round_up(oc % self.width or self.width, LINE // self._element_size))

    def strides(self, depth: int, columns: int) -> Strides:
        """For the strip that ends after `columns` channels."""
        format = FORMATS[self.format]
        ldb = self.last_pitch(columns) * self._element_size
        column = depth // format.steps * format.rows * self._element_size
        return Strides(column=column, block=format.rows * ldb, ldb=ldb)

    def shape(self, oc: int, ic: int) -> tuple[int, int, int]:
        """Of the array that holds them: panels, stored rows, and columns."""
        return ceil_div(oc, self.width), FORMATS[self.format].rows_for(ic), self.width

    def close_up(self, panels: Array, oc: int) -> None:
        """Give the last panel its own pitch, after it has been filled like the others."""
        narrow = panels[-1, :, : self.last_pitch(oc)].flatten()
        panels[-1].reshape(-1)[: narrow.size] = narrow

    def rows(self, panels: Array, oc: int, channels: slice = slice(None)) -> Array:
        """The stored row of each of `channels`, out of the panels of `oc`."""
        first, stop, _ = channels.indices(oc)
        rows = np.empty((stop - first, panels.shape[1]), panels.dtype)
        for start in range(first - first % self.width, stop, self.width):
            low = max(first, start)
            high = min(stop, start + self.width)
            panel = panels[start // self.width]
            part = rows[low - first : high - first]
            columns = slice(low - start, high - start)
            if format := BLOCK_FORMATS.get(self.format):
                for in_rows, in_panel in _field_views(format, part, panel):
                    in_rows[...] = in_panel[columns]
            else:
                pitch = self.last_pitch(min(oc, start + self.width))
                blocks = panel.reshape(-1)[: len(panel) * pitch].reshape(-1, pitch, FORMATS[self.format].rows)
                part.reshape(len(part), len(blocks), -1)[...] = blocks.swapaxes(0, 1)[columns]
        return rows

    def fill(self, panels: Array, rows: Array) -> None:
        """Put rows of a block format, or a matrix unit's, into panels, and zeros into the columns left."""
        whole = np.zeros((len(panels), self.width, rows.shape[1]), rows.dtype)
        whole.reshape(-1, rows.shape[1])[: len(rows)] = rows
        if self.format not in BLOCK_FORMATS:
            run = f"V{FORMATS[self.format].steps}"
            panels.view(run).reshape(len(panels), -1, self.width)[...] = whole.view(run).swapaxes(1, 2)
            return
        for in_rows, in_panels in _field_views(BLOCK_FORMATS[self.format], whole, panels):
            in_panels[...] = in_rows


def _field_views(format: BlockFormat, rows: Array, panel: Array) -> Iterator[tuple[Array, Array]]:
    """Each field in some rows and in a panel, both as (columns, blocks, parts, units that lie together).

    Both may have a first axis of panels.
    """
    *stack, stored_rows, width = panel.shape
    blocks = stored_rows // format.rows
    for name, field in format.fields.items():
        unit = f"u{format.unit(name)}"
        in_rows = field_bytes(rows.reshape(*rows.shape[:-1], blocks, format.rows), format, field).view(unit)
        in_panel = field_bytes(panel.reshape(*stack, blocks, -1), format, field, width).view(unit)
        yield in_rows, np.moveaxis(in_panel.reshape(*stack, *in_rows.shape[-3:], width), -1, -4)


class BytePlace(NamedTuple):
    offset: int  # in a panel's block, for the first column
    move: int  # to the next column


def byte_places(panels: Panels) -> Iterator[BytePlace]:
    """Of each byte of a block, in an order that is the same for any panels of its format."""
    format = BLOCK_FORMATS[panels.format]
    for name, field in format.fields.items():
        unit = format.unit(name)
        for part, byte in product(range(format.parts if field.stride else 1), range(field.size)):
            first_of_unit = field.offset + part * field.stride + byte - byte % unit
            yield BytePlace(first_of_unit * panels.width + byte % unit, unit)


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


def panel_vectors(target: Target, format: str) -> int:
    """Decoding a block of several steps leaves room for only one group of several registers."""
    return 1 if FORMATS[format].steps > 1 and target.tuning.lmul > 1 else target.tuning.vectors


def panels_for(target: Target, format: str) -> Panels:
    return Panels(format, panel_vectors(target, format) * target.tuning.lmul * target.isa.lanes)


def block_panels(target: Target, format: BlockFormat, compute: str | None) -> Panels:
    """Those that the kernels read: for block sums, as the back end's dot product wants them."""
    layout = panels_for(target, format.laid(target.isa.backend.vector.DOT.DEPTH if compute else 1).name)
    return replace(layout, width=target.tuning.lmul * target.isa.lanes) if compute else layout
