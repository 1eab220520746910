"""Repeated calls skip Python's checks: generated code recognises operands like ones that passed them.

On an in-order RISC-V core, reading two arrays' shapes, strides and addresses in Python costs more than a
small layer's arithmetic. So the lookup reads the ndarray objects itself. Their layout, and a tuple's, is
part of the C ABI of NumPy and CPython, whose accessors (PyArray_DATA, PyTuple_GET_ITEM) are inline.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.ir import Function, Value
from brgemm.isa.targets import PAGE, Isa
from brgemm.jit.routine import Routine, signature
from brgemm.kernels.driver import DONE, OPERANDS, REFUSED, Record
from brgemm.runtime.native import ffi

if TYPE_CHECKING:
    from brgemm.primitives.gemm.executor import Job

REMEMBERED = 64
MOST_AXES = 6
SIGNATURE_WORDS = len(OPERANDS) * (2 + 2 * MOST_AXES)
RAN, UNKNOWN = -1, -2  # or the index of the shortcut that fits
# A bundle may be made by another Python, so sizes that differ between versions are data.
TABLE = ("object_head", "tuple_head", "none", "ndarray", "given", "count", "entries")
ENTRY = ("length", "job", "enter", "immediate", *(f"fixed_{name}" for name in OPERANDS), "signature")
DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = 0, 8, 16, 24, 40, 48  # after the object's head
KIND, WRITEABLE = 8, 0x400


@dataclass(frozen=True)
class Lookup(Routine):
    """With `choice` 0, finds the entry for a tuple of operands, and runs it if it needs nothing of Python.

    Otherwise `choice` is a workspace's address (0 for the stack) plus one more than an entry's index, and
    the result is that of the job's first slice.
    """

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*table *operands choice"), "i64")
        table, index = Record(f["table"], TABLE), f.variable((f["choice"] & PAGE - 1) - 1)
        items, searching = f["operands"] + table.tuple_head, f["choice"].eq(0)

        def entry_at(index: Value) -> Record:
            return Record((table.entries.address + 8 * index).load("ptr"), ENTRY)

        with f.when(searching):
            words, length = self._describe(f, table, items)
            with f.loop(table.count) as i, f.when(entry_at(i).length.eq(length)):
                expected, differences = entry_at(i).signature.address, f.variable(0)
                with f.loop(length, 8) as at:
                    differences.set(differences | ((words + at).load() - (expected + at).load()))
                with f.when(differences.eq(0)):
                    index.set(i)
            with f.when(index < 0):
                f.leave(UNKNOWN)
            with f.when(entry_at(index).immediate.eq(0)):
                f.leave(index)

        entry, addresses = entry_at(index), f.stack(f"[{len(OPERANDS)} x i64]")
        with f.loop(8 * len(OPERANDS), 8) as at:
            (addresses + at).store((entry.fixed_out.address + at).load())
        with f.loop(table.given * 8, 8) as at, f.when((items + at).load().ne(table.none)):
            (addresses + at).store(((items + at).load("ptr") + table.object_head + DATA).load())
        status, space = f.variable(REFUSED), f["choice"] & -PAGE
        with f.when(((items.load("ptr") + table.object_head + FLAGS).load("i32") & WRITEABLE).ne(0)):
            status.set(f.call("i64", entry.enter, entry.job, space, addresses, 0))
        f.leave(f.where(searching, f.where(status.eq(DONE), RAN, UNKNOWN), status))
        return f

    def _describe(self, f: Function, table: Record, items: Value) -> tuple[Value, Value]:
        """What `_signature` gives, and its size in bytes."""
        words, length = f.stack(f"[{SIGNATURE_WORDS} x i64]"), f.variable(0)

        def append(word: Value | int) -> None:
            (words + length).store(word)
            length.set(length + 8)

        with f.loop(table.given * 8, 8) as at:
            absent = (items + at).load().eq(table.none)
            with f.when(absent):
                append(0)
            with f.when(absent.eq(0)):
                array = (items + at).load("ptr") + table.object_head
                with f.when((array + -8).load().ne(table.ndarray)):
                    f.leave(UNKNOWN)
                dtype, ndim = array + DTYPE, (array + NDIM).load("i32").cast("zext", "i64")
                code = (dtype.load("ptr") + table.object_head + KIND).load("i32").cast("zext", "i64")
                append(f.where((code & 0xFF).eq(ord("V")), dtype.load(), code & 0xFFFFFF))
                append(ndim)
                with f.when(ndim > MOST_AXES):
                    f.leave(UNKNOWN)
                with f.loop(ndim * 8, 8) as axis:
                    for field in (SHAPE, STRIDES):
                        append(((array + field).load("ptr") + axis).load())
        return words, length.get()


def _signature(operands: Sequence[Array | None]) -> list[int]:
    words = []
    for x in operands:
        if x is None:
            words.append(0)
            continue
        # An unpickled array has a dtype object of its own, so a plain type is known by its letters.
        letters = int.from_bytes((x.dtype.kind + x.dtype.char + x.dtype.byteorder).encode(), "little")
        words += [id(x.dtype) if x.dtype.kind == "V" else letters, x.ndim]
        words += [word for axis in zip(x.shape, x.strides, strict=True) for word in axis]
    return words


class _Entry:
    def __init__(
        self, job: Job, given: Sequence[Array | None], fixed: Sequence[Array | None], result: Array
    ) -> None:
        self.job, self.shape, self.dtype = job, result.shape, result.dtype
        self.signature = _signature(given)
        self._held = fixed, [x.dtype for x in given if x is not None]
        addresses = [0] * len(given) + [0 if x is None else x.ctypes.data for x in fixed]
        addresses += [0] * (len(OPERANDS) - len(addresses))
        head = [
            8 * len(self.signature),
            job.record.ctypes.data,
            job.enter,
            job.small and given[0] is not None,
        ]
        self._words = np.array([*head, *addresses, *self.signature], np.int64)
        self.address = self._words.ctypes.data


class Shortcuts:
    """An unchanging table, so a thread that holds one can use it while another thread replaces it."""

    __slots__ = ("_address", "_entries", "_lookup", "_words")

    def __init__(self, entries: Sequence[_Entry] = (), given: int = 0) -> None:
        self._entries = entries
        head = [object.__basicsize__, tuple.__basicsize__, id(None), id(np.ndarray), given, len(entries)]
        self._words = np.array([*head, *(entry.address for entry in entries)], np.int64)
        self._address = self._words.ctypes.data
        self._lookup: Any = lambda *_: UNKNOWN
        if entries:
            self._lookup = ffi.cast("int64_t (*)(int64_t, int64_t, int64_t)", entries[0].job.lookup)

    def run(self, operands: tuple[Any, ...]) -> Any:
        """The result for the first operands, in the driver's order; or None if they need the full checks."""
        index = self._lookup(self._address, id(operands), 0)
        if index == RAN:
            return operands[0]
        if index == UNKNOWN:
            return None
        entry = self._entries[index]
        if operands[0] is None:
            operands = (np.empty(entry.shape, entry.dtype), *operands[1:])
        if entry.job.small:
            done = self._lookup(self._address, id(operands), index + 1) == DONE
        else:
            done = entry.job.run(partial(self._start, operands, index))
        return operands[0] if done else None

    def _start(self, operands: tuple[Any, ...], index: int, space: int) -> int:
        return int(self._lookup(self._address, id(operands), space + index + 1))

    def adding(
        self, job: Job, given: Sequence[Any], fixed: Sequence[Array | None], result: Array
    ) -> Shortcuts:
        """With an entry for operands like the `given` ones. The job's other operands are always `fixed`."""
        entry = _Entry(job, given, fixed, result)
        others = [old for old in self._entries[: REMEMBERED - 1] if old.signature != entry.signature]
        return Shortcuts([entry, *others], len(given))


NONE = Shortcuts()
