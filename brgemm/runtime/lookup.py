"""The generated side of the shortcuts: a built-in function that recognises operands and runs their job.

On an in-order RISC-V core, reading two arrays' shapes, strides and addresses in Python costs more than a
small layer's arithmetic. So this code reads the ndarray objects itself. Their layout, and a tuple's, is part
of the C ABI of NumPy and CPython, whose accessors (PyArray_DATA, PyTuple_GET_ITEM) are inline.
"""

from dataclasses import dataclass
from typing import Annotated

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.records import WORD, Pointer, Signature, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.operands import MOST_AXES, MOST_OPERANDS, ArrayHeader
from brgemm.runtime.pool import Control
from brgemm.runtime.shares import DONE, EnterArguments, JobHeader

ONE = MOST_OPERANDS * ArrayHeader.SIZE // WORD  # the index of the word after the headers, which holds 1
ALIGNED, WRITEABLE = 0x100, 0x400  # NumPy's flags
TYPE_OFFSET = -WORD  # of an object's type, from the end of its head
LETTERS_OFFSET = WORD  # of a dtype's kind, character and byte order, from the end of its head
LETTERS = 0xFFFFFF
HASH_PRIME = 0x100000001B3
MASK_BYTES = 1024  # of CPU affinity: as many CPUs as Linux supports
ONE_INTEGER = ord("L")  # a format for PyObject_CallFunction, with its closing zero


class NumpyArray(Struct):
    """What follows the object's head in an ndarray."""

    data: Pointer
    ndim: Word  # in the low 32 bits
    sizes: Pointer
    strides: Pointer
    base: Pointer
    dtype: Pointer
    flags: Word


class Interpreter(Struct):
    """Addresses of objects and C functions. A bundle may be made by another Python, so these are data."""

    tuple_head: Word  # bytes
    none: Word
    true: Word
    ndarray: Word
    incref: Word  # Py_IncRef
    decref: Word  # Py_DecRef
    call: Word  # PyObject_CallNoArgs
    clear_error: Word  # PyErr_Clear
    call_function: Word  # PyObject_CallFunction
    release_gil: Word  # PyEval_SaveThread
    take_gil: Word  # PyEval_RestoreThread
    new_array: Word  # PyArray_NewFromDescr
    dict_item: Word  # PyDict_GetItem
    hash: Word  # PyObject_Hash
    environment: Word  # the dict behind os.environ ...
    threads_key: Word  # ... and BRGEMM_NUM_THREADS as its key
    current_cpu: Word  # sched_getcpu


class Table(Struct):
    """The address of each entry follows."""

    python: Interpreter
    given: Word  # operands in the tuple
    count: Word  # of entries


class Entry(Struct):
    """The calls that one job suits. Its rules follow, and then the headers of the operands not given."""

    factor_count: Word
    factors: Annotated[Words, MOST_AXES]  # the words whose product is the call's size
    least_size: Word
    most_size: Word
    rule_count: Word
    input_rule_count: Word  # the others, which come last, are the output's

    job: Pointer
    brief: Word  # the job needs no help from Python ...
    counts_cpus: Word  # ... if the number of CPUs is known not to have changed
    keeps_gil: Word  # it is over sooner than another thread could start
    in_python: Word  # an object that runs the job otherwise, given the headers' address
    itemsizes: Annotated[Words, MOST_OPERANDS]  # NumPy's versions keep these in different places

    # For a call that gives no output. Each size is a constant times one of the headers' words.
    result_dtype: Word  # or 0, if a call must give one
    result_ndim: Word
    result_constants: Annotated[Words, MOST_AXES]
    result_words: Annotated[Words, MOST_AXES]
    result_order: Annotated[Words, MOST_AXES]  # its axes in memory, the fastest first


class Rule(Struct):
    """With the headers read as an array of words: words[index] == constant * words[left] * words[right]."""

    index: Word
    constant: Word
    left: Word
    right: Word


class LookupArguments(Signature, returns="i64"):
    """Those of a built-in function of one argument."""

    table: Pointer  # an ndarray that holds a Table
    operands: Pointer  # a tuple of ndarrays and Nones


@dataclass(frozen=True)
class Lookup(Routine):
    """Gives the output; or None, with nothing written, if no entry suits or the job refuses.

    An output of None asks for a new one. True asks for the same, but with nothing run.
    """

    object_head: int = object.__basicsize__

    def emit(self, isa: Isa) -> Function:
        return _Lookup(isa, self.object_head).emit()


class _Lookup:
    def __init__(self, isa: Isa, object_head: int) -> None:
        given = LookupArguments()
        self.f = given.f
        self.isa = isa
        self.object_head = object_head
        self.table = Table(NumpyArray(given.table + object_head).data)
        self.python = self.table.python
        self.items = Words(given.operands + self.python.tuple_head)
        self.only_allocates = self.items[0].eq(self.python.true)
        self.allocates = self.only_allocates | self.items[0].eq(self.python.none)
        self.headers = self.f.stack(f"[{ONE + 1} x i64]", WORD)
        self.words = Words(self.headers)

    def emit(self) -> Function:
        f, python = self.f, self.python
        self.words[ONE].set(1)
        with f.loop(self.table.given) as position:
            self._describe(position, self.items[position].get())
        with f.loop(self.table.count) as index:
            entry = Entry(Words(self.table.address + Table.SIZE)[index].cast("inttoptr", "ptr"))
            with f.when(self._matches(entry)):
                control = Control(JobHeader(entry.job).pool)
                with f.when(f.call("i64", control.get_specific, control.pause_key).ne(0)):
                    self._leave_with_none()
                out = self._output(entry)
                with f.when(self.only_allocates):
                    f.leave(out)
                self._complete(entry)
                with f.when(self._run(entry, out)):
                    f.leave(out)
                f.call("void", python.decref, out)
                self._leave_with_none()
        self._leave_with_none()
        return f

    def _leave_with_none(self) -> None:
        self.f.call("void", self.python.incref, self.python.none)
        self.f.leave(self.python.none)

    def _describe(self, position: Value, item: Value) -> None:
        """Fill in an item's header. One that no job may use gets a kind that matches no rule."""
        f = self.f
        header = ArrayHeader.at(self.headers, position)
        body = item.cast("inttoptr", "ptr") + self.object_head
        header.data.set(0)
        header.ndim.set(0)
        header.kind.set(f.where(item.eq(self.python.none), 0, -1))
        with f.when((body + TYPE_OFFSET).load().eq(self.python.ndarray)):
            array = NumpyArray(body)
            ndim = array.ndim & 0xFFFFFFFF
            with f.when((ndim < MOST_AXES + 1) & ((position > 0) | (array.flags & WRITEABLE).ne(0))):
                letters = (array.dtype + self.object_head + LETTERS_OFFSET).load() & LETTERS
                record = (letters & 0xFF).eq(ord("V"))
                header.kind.set(f.where(record, array.dtype.cast("ptrtoint", "i64"), letters))
                header.data.set(array.data)
                header.ndim.set(ndim)
                with f.loop(ndim) as axis:
                    header.sizes[ndim - 1 - axis].set(Words(array.sizes)[axis])
                    header.strides[ndim - 1 - axis].set(Words(array.strides)[axis])

    def _matches(self, entry: Entry) -> Value:
        f, words = self.f, self.words
        size = f.variable(1)
        with f.loop(entry.factor_count) as factor:
            size.set(size * words[entry.factors[factor]])
        in_class = (size >= entry.least_size) & (entry.most_size >= size)
        holds = f.variable(in_class & (self.allocates.eq(0) | entry.result_dtype.ne(0)))
        rule_count = f.where(self.allocates, entry.input_rule_count, entry.rule_count)
        checked = f.variable(0)
        again = f.variable(holds)
        with f.repeat(again):
            rule = Rule.at(entry.address + Entry.SIZE, checked)
            holds.set(words[rule.index].eq(rule.constant * words[rule.left] * words[rule.right]))
            checked.set(checked + 1)
            again.set(holds & (checked < rule_count))
        return holds

    def _output(self, entry: Entry) -> Value:
        """A new reference to the caller's output, or to a new one. Leaves if there is no memory for that."""
        f, python = self.f, self.python
        out = f.variable(self.items[0])
        # A new array takes over a reference to its type.
        f.call("void", python.incref, f.where(self.allocates, entry.result_dtype, out))
        with f.when(self.allocates):
            shape, strides = (Words(f.stack(f"[{MOST_AXES} x i64]", WORD)) for _ in range(2))
            step = f.variable(entry.itemsizes[0])
            with f.loop(entry.result_ndim) as index:
                axis = entry.result_order[index].get()
                shape[axis].set(entry.result_constants[axis] * self.words[entry.result_words[axis]])
                strides[axis].set(step)
                step.set(step * shape[axis])
            layout = entry.result_dtype, entry.result_ndim, shape.address, strides.address
            out.set(f.call("i64", python.new_array, python.ndarray, *layout, 0, 0, 0))
            with f.when(out.eq(0)):
                f.leave(0)
            self._describe(f.value(0), out.get())
        return out.get()

    def _complete(self, entry: Entry) -> None:
        """Add to the headers what the entry knows."""
        f = self.f
        given = self.table.given.get()
        with f.loop(given) as position:
            ArrayHeader.at(self.headers, position).itemsize.set(entry.itemsizes[position])
        fixed = Rule.at(entry.address + Entry.SIZE, entry.rule_count).address
        with f.loop(JobHeader(entry.job).operands - given) as index:
            source = ArrayHeader.at(fixed, index)
            ArrayHeader.at(self.headers, given + index).copy(source, source.data)

    def _run(self, entry: Entry, out: Value) -> Value:
        """Whether the job ran. Leaves if Python raised."""
        f = self.f
        python = self.python
        job = JobHeader(entry.job)
        control = Control(job.pool)
        ready = f.variable(entry.brief.ne(0))
        # Python counts the CPUs, and starts and places the workers. It need not, while nothing has changed.
        digest, cpu = f.variable(job.circumstances), f.variable(control.placed_for)
        with f.when(entry.counts_cpus.ne(0)):
            digest_now, cpu_now = circumstances(self.isa, python, control, job.threads)
            digest.set(digest_now)
            cpu.set(cpu_now)
            ready.set(ready & digest.eq(job.circumstances) & cpu.eq(control.placed_for))
        with f.when(ready):
            ready.set(control.spare_busy.atomic("xchg", 1).eq(0))

        done = f.variable(f.value(0, "i1"))
        with f.when(ready):
            self._run_in_spare(entry, job, done)
        with f.when(ready.eq(0)):
            format = f.stack("i64", WORD)
            format.store(ONE_INTEGER)
            function = python.call_function.cast("inttoptr", "ptr").name
            answer = f.emit(
                "i64", f"call i64 (i64, ptr, ...) {function}({entry.in_python}, {format}, {self.headers})"
            )
            with f.when(answer.eq(0)):
                f.call("void", python.decref, out)
                f.leave(0)
            done.set(answer.eq(python.true))
            with f.when(done):
                job.circumstances.set(digest)
                control.placed_for.set(cpu)
            f.call("void", python.decref, answer)
        return done

    def _run_in_spare(self, entry: Entry, job: JobHeader, done: Variable) -> None:
        f = self.f
        control = Control(job.pool)
        thread = self.f.variable(0)
        with f.when(entry.keeps_gil.eq(0)):
            thread.set(f.call("i64", self.python.release_gil))
        status = EnterArguments.call(
            job.enter, job=job.address, space=control.spare, operands=self.headers, slice=0, trusted=0
        )
        control.spare_busy.atomic("xchg", 0)
        with f.when(thread.ne(0)):
            f.call("void", self.python.take_gil, thread)
        done.set(status.eq(DONE))


def circumstances(isa: Isa, python: Interpreter, control: Control, threads: Value) -> tuple[Value, Value]:
    """A hash of all that decides how many threads a call may use; and the CPU to place its workers for."""
    f = threads.f
    digest = f.variable(control.generation * HASH_PRIME ^ control.team())
    setting = f.call("i64", python.dict_item, python.environment, python.threads_key)
    with f.when(setting.ne(0)):
        digest.set(digest * HASH_PRIME ^ f.call("i64", python.hash, setting))
    mask = f.stack(f"[{MASK_BYTES} x i8]", WORD)
    filled = control.ask_linux(isa.backend.sched_getaffinity, 0, MASK_BYTES, mask)
    with f.loop(filled, WORD) as offset:
        digest.set(digest * HASH_PRIME ^ (mask + offset).load())
    cpu = f.variable(control.placed_for)
    with f.when((threads > 1) & control.team().eq(0)):
        cpu.set(f.call("i32", python.current_cpu).cast("sext", "i64"))
    return digest.get(), cpu.get()
