"""The generated side of the shortcuts: it recognises a call's operands, and runs the job that suits them.

On an in-order RISC-V core, reading two arrays' shapes, strides and addresses in Python costs more than a
small layer's arithmetic. So this code reads the ndarray objects itself. Their layout, and a tuple's, is part
of the C ABI of NumPy and CPython, whose accessors (PyArray_DATA, PyTuple_GET_ITEM) are inline.
"""

from dataclasses import dataclass
from typing import Annotated

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import WORD, Pointer, Signature, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.operands import MOST_AXES, MOST_OPERANDS, ArrayHeader
from brgemm.runtime.pool import Control, all_awake
from brgemm.runtime.shares import DONE, REFUSED, EnterArguments, JobHeader

RAN, UNKNOWN = -1, -2  # what a search gives, if not the index of an entry that needs Python's help
ONE = MOST_OPERANDS * ArrayHeader.SIZE // WORD  # the index of the word after the headers, which holds 1
WRITEABLE = 0x400  # NumPy's flag
TYPE_OFFSET = -WORD  # of an object's type, from the end of its head
LETTERS_OFFSET = WORD  # of a dtype's kind, character and byte order, from the end of its head


class NumpyArray(Struct):
    """What follows the object's head in an ndarray."""

    data: Pointer
    ndim: Word  # in the low 32 bits
    sizes: Pointer
    strides: Pointer
    base: Pointer
    dtype: Pointer
    flags: Word


class Table(Struct):
    """The address of each entry follows. A bundle may be made by another Python, so its sizes are data."""

    object_head: Word  # bytes
    tuple_head: Word
    none: Word  # the address of None
    ndarray: Word  # the address of that type
    given: Word  # operands in the tuple
    count: Word  # of entries


class Entry(Struct):
    """The calls that one job suits. Its rules follow, and then the headers of the operands not given."""

    job: Pointer
    brief: Word  # the job needs no help from Python ...
    counts_cpus: Word  # ... if the number of CPUs is known not to have changed
    factor_count: Word
    factors: Annotated[Words, MOST_AXES]  # the words whose product is the call's size
    least_size: Word
    most_size: Word
    rule_count: Word
    itemsizes: Annotated[Words, MOST_OPERANDS]  # NumPy's versions keep these in different places


class Rule(Struct):
    """With the headers read as an array of words: words[index] == constant * words[left] * words[right]."""

    index: Word
    constant: Word
    left: Word
    right: Word


class LookupArguments(Signature, returns="i64"):
    table: Pointer
    operands: Pointer  # a tuple of ndarrays and Nones
    resume: Pointer  # null for a search, or a Resume


class Resume(Struct):
    """Asks for one slice of an entry's job. The result is the slice's status."""

    entry: Word
    space: Pointer
    slice: Word


@dataclass(frozen=True)
class Lookup(Routine):
    """A search finds the operands' entry. It runs the job too, if it is brief and has an output."""

    def emit(self, isa: Isa) -> Function:
        given = LookupArguments()
        f, table, searching = given.f, Table(given.table), given.resume.eq(0)
        words = Words(f.stack(f"[{ONE + 1} x i64]", WORD))
        words[ONE].set(1)
        _describe(table, Words(given.operands + table.tuple_head), words.address)
        resume, index, stop = Resume(given.resume), f.variable(0), f.variable(table.count)
        with f.when(given.resume.ne(0)):
            index.set(resume.entry)
            stop.set(index + 1)

        with f.loop(stop, counter=index):
            entry = Entry(Words(table.address + Table.SIZE)[index].cast("inttoptr", "ptr"))
            with f.when(_matches(entry, words)):
                with f.when(ArrayHeader(words.address).data.eq(0)):
                    f.leave(index)
                job = JobHeader(entry.job)
                _complete(entry, words, table.given, job.operands)
                with f.when(searching):
                    f.leave(_run_if_brief(entry, job, words.address, index))
                f.leave(
                    EnterArguments.call(
                        job.enter,
                        job=job.address,
                        space=resume.space,
                        operands=words.address,
                        slice=resume.slice,
                    )
                )
        f.leave(f.where(searching, UNKNOWN, REFUSED))
        return f


def _describe(table: Table, items: Words, headers: Value) -> None:
    """Fill in a header for each item. One that no job may use gets a kind that matches no rule."""
    f = headers.f
    with f.loop(table.given) as position:
        header, item = ArrayHeader.at(headers, position), items[position].get()
        body = item.cast("inttoptr", "ptr") + table.object_head
        header.data.set(0)
        header.ndim.set(0)
        header.kind.set(f.where(item.eq(table.none), 0, -1))
        with f.when((body + TYPE_OFFSET).load().eq(table.ndarray)):
            array = NumpyArray(body)
            ndim = array.ndim & 0xFFFFFFFF
            with f.when((ndim < MOST_AXES + 1) & ((position > 0) | (array.flags & WRITEABLE).ne(0))):
                letters = (array.dtype + table.object_head + LETTERS_OFFSET).load() & 0xFFFFFF
                record = (letters & 0xFF).eq(ord("V"))
                header.kind.set(f.where(record, array.dtype.cast("ptrtoint", "i64"), letters))
                header.data.set(array.data)
                header.ndim.set(ndim)
                with f.loop(ndim) as axis:
                    header.sizes[ndim - 1 - axis].set(Words(array.sizes)[axis])
                    header.strides[ndim - 1 - axis].set(Words(array.strides)[axis])


def _matches(entry: Entry, words: Words) -> Value:
    f = entry.address.f
    size = f.variable(1)
    with f.loop(entry.factor_count) as factor:
        size.set(size * words[entry.factors[factor]])
    holds, checked = f.variable((size >= entry.least_size) & (entry.most_size >= size)), f.variable(0)
    again = f.variable(holds)
    with f.repeat(again):
        rule = Rule.at(entry.address + Entry.SIZE, checked)
        holds.set(words[rule.index].eq(rule.constant * words[rule.left] * words[rule.right]))
        checked.set(checked + 1)
        again.set(holds & (checked < entry.rule_count))
    return holds


def _complete(entry: Entry, words: Words, given: Value, count: Value) -> None:
    """Add to the headers what the entry knows."""
    f = entry.address.f
    with f.loop(given) as position:
        ArrayHeader.at(words.address, position).itemsize.set(entry.itemsizes[position])
    fixed = Words(Rule.at(entry.address + Entry.SIZE, entry.rule_count).address)
    appended = Words(ArrayHeader.at(words.address, given).address)
    with f.loop((count - given) * (ArrayHeader.SIZE // WORD)) as word:
        appended[word].set(fixed[word])


def _run_if_brief(entry: Entry, job: JobHeader, headers: Value, index: Value) -> Value:
    """Run the job in the spare workspace, if that is possible. Gives the search's result."""
    f, control = index.f, Control(job.pool)
    ready, result = f.variable(entry.brief.ne(0)), f.variable(index)
    with f.when(ready & entry.counts_cpus.ne(0)):
        # Python keeps workers off the caller's CPU when it wakes them, so it sees every call after a pause.
        awake = control.team().ne(0) | all_awake(control, job.threads)
        ready.set(awake & job.generation.eq(control.generation) & (job.trusted_calls > 0))
        job.trusted_calls.set(job.trusted_calls - 1)
    with f.when(ready), f.when(control.spare_busy.atomic("xchg", 1).eq(0)):
        status = EnterArguments.call(
            job.enter, job=job.address, space=control.spare, operands=headers, slice=0
        )
        control.spare_busy.atomic("xchg", 0)
        result.set(f.where(status.eq(DONE), RAN, UNKNOWN))
    return result
