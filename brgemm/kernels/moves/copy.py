"""Copies rows one after another, for a core whose prefetcher cannot follow them side by side."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function
from brgemm.isa.records import Pointer, Signature, Word
from brgemm.jit.routine import Routine


class CopyRowsArguments(Signature):
    src: Pointer
    src_stride: Word  # bytes
    dst: Pointer
    dst_stride: Word
    rows: Word
    count: Word  # elements in a row


@dataclass(frozen=True)
class CopyRows(Routine):
    element: str

    def emit(self, isa: Isa) -> Function:
        given = CopyRowsArguments()
        f = given.f
        size = ELEMENTS[self.element].size
        whole = isa.vector(f, isa.lmuls[-1])
        f.keep_order = isa.in_order
        with f.loop(given.rows) as row:
            src, dst = given.src + row * given.src_stride, given.dst + row * given.dst_stride
            # Two vectors at a time, so that an in-order core does not wait for each load.
            done = f.variable(0)
            with f.loop(given.count - (2 * whole.width - 1), 2 * whole.width, done) as index:
                offsets = index * size, (index + whole.width) * size
                for offset, x in [(offset, whole.load(src + offset, self.element)) for offset in offsets]:
                    whole.store(dst + offset, x)
            for index, lanes in whole.sweep(given.count - done):
                offset = (done + index) * size
                lanes.store(dst + offset, lanes.load(src + offset, self.element))
        return f
