"""Repeated calls skip Python's checks: generated code recognises operands like ones that passed them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.records import WORD
from brgemm.runtime.job import Arrays, Job
from brgemm.runtime.lookup import ONE, RAN, UNKNOWN, Entry, Resume, Rule, Table
from brgemm.runtime.native import ffi
from brgemm.runtime.operands import MOST_AXES, MOST_OPERANDS, ArrayHeader, header, kind_of

MOST_ENTRIES = 128  # in one table
Axis = tuple[int, int]  # an operand's position, and one of its axes as a negative number


@dataclass(frozen=True)
class Variation:
    """How a call's operands may differ from the sample's, and still suit its job.

    Axes with one label are of one size, which may be any. The product of the labels' sizes must be in
    `sizes`. Strides are the sample's, with two exceptions. Those in `free_strides` may be any. And where an
    operand has several labelled axes, the outer ones follow from the inner, so that they can be read as one.
    The output's labels must be those of operand 1, on consecutive axes.
    """

    labels: Mapping[Axis, int] = field(default_factory=dict)
    sizes: range = range(1, 2)
    free_strides: Collection[Axis] = ()


EXACT = Variation()


def _word(position: int, name: str, axis: int = -1) -> int:
    """The index of a header's field, among all the headers' words."""
    return (position * ArrayHeader.SIZE + ArrayHeader.offset(name)) // WORD - axis - 1


def _rule(index: int, constant: int = 1, left: int = ONE, right: int = ONE) -> bytes:
    return Rule.pack(index=index, constant=constant, left=left, right=right)


class _Entry:
    """One job, for operands like the `given` ones. The job's other operands are always `fixed`."""

    def __init__(self, job: Job, given: Arrays, fixed: Arrays, result: Array, variation: Variation) -> None:
        self.job, self.dtype = job, result.dtype
        self._held = fixed, [array.dtype for array in given if array is not None]
        # Each label's size is read from the first input that has it.
        inputs = sorted((axis for axis in variation.labels if axis[0]), reverse=True)
        sources = {variation.labels[axis]: _word(axis[0], "sizes", axis[1]) for axis in inputs}
        rules = [
            rule for position, x in enumerate(given) for rule in self._rules(position, x, variation, sources)
        ]
        self.pattern = variation.sizes, b"".join(rules)
        head = Entry.pack(
            job=job.record.ctypes.data,
            brief=job.brief,
            counts_cpus=bool(job.cpus),
            factor_count=len(sources),
            factors=[*sources.values(), *[ONE] * (MOST_AXES - len(sources))],
            least_size=variation.sizes[0],
            most_size=variation.sizes[-1],
            rule_count=len(rules),
            itemsizes=[0 if x is None else x.itemsize for x in given] + [0] * (MOST_OPERANDS - len(given)),
        )
        headers = (header(array, 0 if array is None else array.ctypes.data) for array in fixed)
        self._words = np.frombuffer(bytearray(b"".join([head, *rules, *headers])), np.int64)
        self.address = self._words.ctypes.data
        self._plan_result(result.shape, variation)

    def _plan_result(self, shape: tuple[int, ...], variation: Variation) -> None:
        """A new result's shape is `before`, then the `varying` part of operand 1's, and then `after`."""
        own, copied = ([axis for operand, axis in variation.labels if operand == x] for x in (0, 1))
        self.before, self.varying, self.after = shape, slice(0), shape[:0]
        if own:
            self.before, self.after = shape[: min(own)], shape[len(shape) + max(own) + 1 :]
            self.varying = slice(min(copied), max(copied) + 1 or None)

    @staticmethod
    def _rules(
        position: int, array: Array | None, variation: Variation, sources: dict[int, int]
    ) -> Iterator[bytes]:
        yield _rule(_word(position, "kind"), 0 if array is None else kind_of(array))
        if array is None:
            return
        yield _rule(_word(position, "ndim"), array.ndim)
        inner = None  # the nearest labelled axis so far
        for axis in range(-1, -array.ndim - 1, -1):
            size, stride = _word(position, "sizes", axis), _word(position, "strides", axis)
            label = variation.labels.get((position, axis))
            yield _rule(size, array.shape[axis]) if label is None else _rule(size, left=sources[label])
            if (position, axis) in variation.free_strides or (label is None and array.shape[axis] == 1):
                continue
            if label is None or inner is None:
                yield _rule(stride, array.strides[axis])
            else:
                yield _rule(
                    stride, left=_word(position, "strides", inner), right=_word(position, "sizes", inner)
                )
            inner = inner if label is None else axis


class Shortcuts:
    """An unchanging table, so a thread that holds one can use it while another thread replaces it."""

    __slots__ = ("_address", "_entries", "_lookup", "_words")

    def __init__(self, entries: Sequence[_Entry] = (), given: int = 0) -> None:
        self._entries = entries
        head = Table.pack(
            object_head=object.__basicsize__,
            tuple_head=tuple.__basicsize__,
            none=id(None),
            ndarray=id(np.ndarray),
            given=given,
            count=len(entries),
        )
        self._words = np.array([*np.frombuffer(head, np.int64), *(x.address for x in entries)], np.int64)
        self._address = self._words.ctypes.data
        self._lookup: Any = lambda *_: UNKNOWN
        if entries:
            self._lookup = ffi.cast("int64_t (*)(int64_t, int64_t, int64_t)", entries[0].job.lookup)

    def run(self, operands: tuple[Any, ...]) -> Array | None:
        """The result for a job's first operands, or None if they need the full checks.

        An output of None asks for a new one. For the sake of small calls, a brief job enters no more Python.
        """
        index = self._lookup(self._address, id(operands), 0)
        if index >= 0 and operands[0] is None:
            entry = self._entries[index]
            shape = entry.before + operands[1].shape[entry.varying] + entry.after
            operands = (np.empty(shape, entry.dtype), *operands[1:])
            index = self._lookup(self._address, id(operands), 0)
        result: Array = operands[0]
        if index == RAN:
            return result
        if index != UNKNOWN and self._entries[index].job.run(partial(self._run_slice, operands, index)):
            return result
        return None

    def _run_slice(self, operands: tuple[Any, ...], index: int, space: int, size: int) -> int:
        resume = ffi.new("char[]", Resume.pack(entry=index, space=space, slice=size))
        return int(self._lookup(self._address, id(operands), int(ffi.cast("intptr_t", resume))))

    def adding(
        self, job: Job, given: Arrays, fixed: Arrays, result: Array, variation: Variation = EXACT
    ) -> "Shortcuts":
        """With a shortcut to `job`, for operands like the `given` ones and a result like `result`.

        The job's other operands are always the `fixed` ones. `job` must run in this process.
        """
        arrays = [x for x in (*given, result) if x is not None]
        if any(x.ndim > MOST_AXES or not math.prod(x.shape) for x in arrays):
            return self
        outputs = [result, None] if given[0] is None else [given[0]]
        new = [_Entry(job, [out, *given[1:]], fixed, result, variation) for out in outputs]
        patterns = [entry.pattern for entry in new]
        old = [entry for entry in self._entries if entry.pattern not in patterns]
        return Shortcuts([*new, *old][:MOST_ENTRIES], len(given))


NONE = Shortcuts()
