"""Repeated calls skip Python's checks: generated code recognises operands like ones that passed them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brgemm import strides, tensors
from brgemm.arrays import Array
from brgemm.isa.records import WORD
from brgemm.runtime import interpreter
from brgemm.runtime.interpreter import ENVIRONMENT
from brgemm.runtime.job import Arrays, Job
from brgemm.runtime.lookup import ONE, Entry, Rule, Table
from brgemm.runtime.operands import MOST_AXES, MOST_OPERANDS, ArrayHeader, header, kind_of
from brgemm.tables import remember

MOST_ENTRIES = 128  # in one table
GIL_FREE_WORK = 50_000  # multiply-adds, from which a job lets other threads run
Axis = tuple[int, int]  # an operand's position, and one of its axes as a negative number


@dataclass(frozen=True)
class Variation:
    """How a call's operands may differ from the sample's, and still suit its job.

    Axes with one label are of one size, which may be any. The product of the labels' sizes must be in
    `sizes`. Strides are the sample's, with two exceptions. Those in `free_strides` may be any. And where an
    operand has several labelled axes, the outer ones follow from the inner, so that they can be read as one.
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


def _padded(words: Collection[int], count: int) -> list[int]:
    return [*words, *[0] * (count - len(words))]


class _Entry:
    """One job, for operands like the `given` ones. The job's other operands are always `fixed`."""

    def __init__(self, job: Job, given: Arrays, fixed: Arrays, result: Array, variation: Variation) -> None:
        self._in_python = job.run_described
        self._held = fixed, [array.dtype for array in (*given, result) if array is not None]
        # Each label's size is read from the first input that has it.
        inputs = sorted((axis for axis in variation.labels if axis[0]), reverse=True)
        sources = {variation.labels[axis]: _word(axis[0], "sizes", axis[1]) for axis in inputs}
        input_rules = [
            rule for at in range(1, len(given)) for rule in self._rules(at, given[at], variation, sources)
        ]
        rules = [*input_rules, *self._rules(0, result, variation, sources)]
        self.pattern = variation.sizes, given[0] is None, b"".join(rules)
        result_labels = [variation.labels.get((0, axis)) for axis in range(-result.ndim, 0)]
        sizes = [
            size if label is None else 1 for size, label in zip(result.shape, result_labels, strict=True)
        ]
        head = Entry.pack(
            factor_count=len(sources),
            factors=_padded(sources.values(), MOST_AXES),
            least_size=variation.sizes[0],
            most_size=variation.sizes[-1],
            rule_count=len(rules),
            input_rule_count=len(input_rules),
            job=job.record.ctypes.data,
            brief=job.brief,
            counts_cpus=bool(job.cpus),
            keeps_gil=job.work.multiply_adds < GIL_FREE_WORK and job.work.threads == 1,
            in_python=id(self._in_python),
            itemsizes=_padded([0 if x is None else x.itemsize for x in (result, *given[1:])], MOST_OPERANDS),
            result_dtype=id(result.dtype) if given[0] is None else 0,
            result_ndim=result.ndim,
            result_constants=_padded(sizes, MOST_AXES),
            result_words=_padded([ONE if x is None else sources[x] for x in result_labels], MOST_AXES),
            result_order=_padded(strides.order_of(result.strides)[::-1], MOST_AXES),
        )
        headers = (header(array, 0 if array is None else array.ctypes.data) for array in fixed)
        self._words = np.frombuffer(bytearray(b"".join([head, *rules, *headers])), np.int64)
        self.address = self._words.ctypes.data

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


class _Table(np.ndarray[Any, np.dtype[np.int64]]):
    """The words of a `Table`. It keeps what they point at alive, for as long as any call uses them."""

    entries: Sequence[_Entry]


class Shortcuts:
    """The calls like which others may skip the checks.

    `run` takes a tuple of a job's first operands, in which an output of None asks for a new one. It gives the
    output, or None if the operands need the full checks. Adding replaces `run`, so other threads may call it.
    """

    __slots__ = ("_entries", "run")

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self.run: Callable[[tuple[Any, ...]], Any] = lambda _: None

    def run_on_tensors(self, given: tuple[Any, ...]) -> Any:
        """Like `run`, when some operands are PyTorch's. A new output is a tensor if the first input is."""
        out, src = given[0], given[1]
        try:
            views = [x if x is None or type(x) is np.ndarray else tensors.borrow(x) for x in given]
            if out is None and type(src) is not np.ndarray:
                sample = self.run((True, *views[1:]))
                if sample is None:
                    return None
                out = tensors.empty_like(src, sample)
                views[0] = tensors.borrow(out)
        except (AttributeError, TypeError, RuntimeError):  # one is not a plain tensor
            return None
        result = self.run(tuple(views))
        return result if out is None or result is None else out

    def add(self, job: Job, given: Arrays, fixed: Arrays, result: Array, variation: Variation) -> bool:
        """A shortcut to `job`, for operands like the `given` ones and a result like `result`, if one can be.

        The job's other operands are always the `fixed` ones. `job` must run in this process.
        """
        if any(x.ndim > MOST_AXES or not x.size for x in (*given, result) if x is not None):
            return False
        new = _Entry(job, given, fixed, result, variation)
        entries = [new, *(entry for entry in self._entries if entry.pattern != new.pattern)][:MOST_ENTRIES]
        head = Table.pack(python=interpreter.ADDRESSES, given=len(given), count=len(entries))
        addresses = np.array([entry.address for entry in entries], np.int64)
        table = np.concatenate([np.frombuffer(head, np.int64), addresses]).view(_Table)
        table.entries = self._entries = entries
        self.run = interpreter.builtin(job.lookup, table)
        return True


class ShortcutsBySettings:
    """A public function's. `settings` are its arguments that are not arrays, as the caller gave them.

    Those that may be numbers come with their types, since True == 1 == 1.0. BRGEMM_TARGET counts too.
    """

    def __init__(self) -> None:
        self._known: dict[object, Shortcuts] = {}

    def run(self, settings: object, given: tuple[Any, ...]) -> Any:
        """The output; or None if the call needs the full checks."""
        try:
            known = self._known[settings, ENVIRONMENT.get(b"BRGEMM_TARGET")]
        except (KeyError, TypeError):
            return None
        result = known.run(given)
        return known.run_on_tensors(given) if result is None else result

    def of(self, settings: object) -> Shortcuts | None:
        """Those to add to; or None if a setting is unhashable."""
        key = settings, ENVIRONMENT.get(b"BRGEMM_TARGET")
        try:
            return self._known.get(key) or remember(self._known, key, Shortcuts())
        except TypeError:
            return None
