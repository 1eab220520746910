"""The thread pool's protocol, as generated code. A machine supplies the threads.

One caller at a time posts share i to worker i, so that a share finds its data in the same caches on every
call. The caller runs share 0, and then any that no worker has taken. So a job never waits for a worker to
wake, and runs even with no workers at all.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Pointer, Signature, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.runtime.limits import MAX_THREADS

FUTEX_WAIT, FUTEX_WAKE = 137, 138  # the _BITSET forms, private to the process
FUTEX_BITS = 32
SLOT_BYTES = 128  # so that no two workers poll one cache line


class Control(Struct):
    """The head of the pool's memory. It has the place of slot 0, since the caller needs none."""

    syscall: Word  # the address of a function like libc's
    quit: Word
    epoch: Word  # counts the jobs. Sleepers wait on it
    busy: Word  # a caller has the pool
    function: Word
    argument: Pointer
    unfinished: Word  # posted shares
    generation: Word  # goes up when the number of threads that calls may use is in doubt
    placed_for: Word  # the caller's CPU, when Python last placed the workers
    spare: Pointer  # a workspace for calls that do not return to Python for one
    spare_busy: Word
    get_specific: Word  # the address of pthread_getspecific, or 0 ...
    team_key: Word  # ... and the key under which a thread keeps the address of GOMP_parallel
    pause_key: Word  # under which a thread keeps whether shortcuts must leave its calls to Python

    def team(self) -> Value:
        """The function that runs the calling thread's OpenMP team, if that stands in for the pool; or 0."""
        f = self.address.f
        team = f.variable(0)
        with f.when(self.get_specific.ne(0)):
            team.set(f.call("i64", self.get_specific, self.team_key))
        return team.get()

    def slot(self, index: Int) -> "Slot":
        return Slot(self.address + index * SLOT_BYTES)

    def ask_linux(self, number: int, *arguments: Int) -> Value:
        """Emit a system call."""
        return self.address.f.call("i64", self.syscall, number, *arguments)

    def pause(self, isa: Isa) -> None:
        # Yielding, unlike spinning, lets a worker that shares this CPU get on.
        self.ask_linux(isa.backend.sched_yield)

    def futex(self, isa: Isa, operation: int, value: Int, workers: Int) -> None:
        """Wait while the epoch is `value`, or wake up to `value` threads. `workers` is a mask of them."""
        self.ask_linux(isa.backend.futex, self.epoch.address, operation, value, 0, 0, workers)


class Slot(Struct):
    """One worker's."""

    index: Word
    posted: Word  # its share is waiting. Whoever clears this runs it
    awake: Word


POOL_BYTES = MAX_THREADS * SLOT_BYTES


class ShareArguments(Signature, optional_from="skip"):
    """Of a function that the pool runs. Only `Pinned` has reason to name the last two."""

    space: Pointer
    share: Word
    skip: Word  # bytes from a job's parameters to those that this share is to read
    reserve: Word  # the last so many pieces are left to faster threads


def _futex_bit(index: Value) -> Value:
    return index.like(1) << (index & FUTEX_BITS - 1)


def parallel_for(isa: Isa, control: Control, function: Value, space: Value, count: Value) -> None:
    """Emit `function(space, i)` for each i below `count`: on the pool, or all here if it is taken."""
    f = count.f
    pooled = f.variable(count > 1)
    with f.when(pooled):
        pooled.set(control.busy.atomic("xchg", 1).eq(0))
    with f.when(pooled):
        _post(isa, control, function, space, count)
    with f.loop(f.where(pooled, 1, count)) as share:
        ShareArguments.call(function, space=space, share=share)
    with f.when(pooled):
        with f.loop(count, counter=f.variable(1)) as index:
            _run_if_posted(control, control.slot(index), index)
        waiting = f.variable(control.unfinished.atomic_get() > 0)
        with f.repeat(waiting):
            control.pause(isa)
            waiting.set(control.unfinished.atomic_get() > 0)
        control.busy.atomic("xchg", 0)


def _post(isa: Isa, control: Control, function: Value, space: Value, count: Value) -> None:
    f = count.f
    control.function.set(function)
    control.argument.set(space)
    control.unfinished.set(count - 1)
    with f.loop(count, counter=f.variable(1)) as index:
        control.slot(index).posted.atomic("xchg", 1)
    # A worker that is about to sleep either sees the new epoch, or is seen to be asleep.
    control.epoch.atomic("add", 1)
    sleepers = f.variable(0)
    with f.loop(count, counter=f.variable(1)) as index, f.when(control.slot(index).awake.atomic_get().eq(0)):
        sleepers.set(sleepers | _futex_bit(index))
    with f.when(sleepers.ne(0)):
        control.futex(isa, FUTEX_WAKE, MAX_THREADS, sleepers)


def _run_if_posted(control: Control, slot: Slot, index: Value) -> Value:
    """Whether the slot's share was waiting, and has now been run."""
    f = index.f
    taken = f.variable(slot.posted.atomic_get().ne(0))
    with f.when(taken):
        taken.set(slot.posted.atomic("xchg", 0).ne(0))
    with f.when(taken):
        ShareArguments.call(control.function, space=control.argument, share=index)
        control.unfinished.atomic("sub", 1)
    return taken


class WorkerArguments(Signature):
    slot: Pointer


@dataclass(frozen=True)
class Worker(Routine):
    """A pool thread's whole life."""

    def emit(self, isa: Isa) -> Function:
        given = WorkerArguments()
        f = given.f
        slot = Slot(given.slot)
        index = slot.index.get()
        idle = f.variable(0)
        control = Control(given.slot + index * -SLOT_BYTES)
        slot.awake.atomic("xchg", 1)
        with f.forever():
            epoch = control.epoch.atomic_get()
            with f.when(control.quit.atomic_get().ne(0)):
                slot.awake.atomic("xchg", 0)
                f.leave()
            idle.set(idle + 1)
            with f.when(isa.suits_core(f)), f.when(_run_if_posted(control, slot, index)):
                idle.set(0)
            with f.when(idle < isa.backend.idle_yields):
                control.pause(isa)
            with f.when(idle >= isa.backend.idle_yields):
                slot.awake.atomic("xchg", 0)
                control.futex(isa, FUTEX_WAIT, epoch & 0xFFFFFFFF, _futex_bit(index))
                slot.awake.atomic("xchg", 1)
                idle.set(0)
        return f


class DismissArguments(Signature):
    control: Pointer


@dataclass(frozen=True)
class Dismiss(Routine):
    """Tells every worker to end. Python cannot order two stores, and on RISC-V they may pass each other."""

    def emit(self, isa: Isa) -> Function:
        given = DismissArguments()
        control = Control(given.control)
        control.quit.atomic("xchg", 1)
        control.epoch.atomic("add", 1)
        control.futex(isa, FUTEX_WAKE, MAX_THREADS, -1)
        return given.f


class ReseatArguments(Signature, returns="i64"):
    control: Pointer
    set_affinity: Word  # the address of pthread_setaffinity_np, and its arguments
    thread: Word
    size: Word
    mask: Pointer


@dataclass(frozen=True)
class Reseat(Routine):
    """Gives a worker other CPUs; or 0, during a job. A share must not lose the matrix unit as it runs."""

    def emit(self, isa: Isa) -> Function:
        given = ReseatArguments()
        f = given.f
        control = Control(given.control)
        with f.when(control.busy.atomic("xchg", 1).ne(0)):
            f.leave(0)
        f.call("i32", given.set_affinity, given.thread, given.size, given.mask)
        control.busy.atomic("xchg", 0)
        f.leave(1)
        return f
