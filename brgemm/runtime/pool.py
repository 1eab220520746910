"""The thread pool's protocol, as generated code. A machine supplies the threads.

One caller at a time publishes a function and a number of shares. Workers and the caller claim shares
until none is left, so a job never waits for a worker to wake, and runs even with no workers at all.
"""

from dataclasses import dataclass

from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.jit.routine import Routine, signature

MAX_THREADS = 256
# Words of the control block. `syscall` is the address of a function like libc's.
SYSCALL, QUIT, EPOCH, SLEEPERS, BUSY, FUNCTION, ARGUMENT, UNCLAIMED, UNFINISHED = range(9)
FUTEX = {"riscv64": 98, "x86_64": 202}
SCHED_YIELD = {"riscv64": 124, "x86_64": 24}
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # private to the process
SPINS = 300  # yields before a worker sleeps: long enough to span Python between two layers


class _Control:
    def __init__(self, f: Function, isa: Isa, address: Value) -> None:
        self.f, self.arch, self.address = f, isa.arch, address

    def at(self, word: int) -> Value:
        return self.address + 8 * word

    def read(self, word: int) -> Value:
        return self.f.emit("i64", f"load atomic i64, {self.at(word)} seq_cst, align 8")

    def update(self, how: str, word: int, operand: Int) -> Value:
        return self.f.emit("i64", f"atomicrmw {how} {self.at(word)}, {self.f.value(operand)} seq_cst")

    def pause(self) -> None:
        # Yielding, unlike spinning, lets a worker that shares this CPU get on.
        self.f.call("i64", self.at(SYSCALL).load(), SCHED_YIELD[self.arch])

    def futex(self, operation: int, value: Int) -> None:
        self.f.call("i64", self.at(SYSCALL).load(), FUTEX[self.arch], self.at(EPOCH), operation, value, 0)

    def run_shares(self, spins: Variable | None = None) -> None:
        f = self.f
        again = f.variable(self.read(UNCLAIMED) > 0)
        with f.repeat(again):
            # A claim that comes too late drives the count below zero, until the next job overwrites it.
            share = self.update("sub", UNCLAIMED, 1)
            again.set(share > 1)
            with f.when(share > 0):
                f.call("void", self.at(FUNCTION).load(), self.at(ARGUMENT).load(), share)
                self.update("sub", UNFINISHED, 1)
                if spins is not None:
                    spins.set(0)


def parallel_for(f: Function, isa: Isa, pool: Value, function: Value, argument: Value, count: Value) -> None:
    """Emit `function(argument, i)` for each i below `count`: on the pool, or here if it is taken."""
    control, mine = _Control(f, isa, pool), f.variable(count > 1)
    with f.when(mine):
        mine.set(control.update("xchg", BUSY, 1).eq(0))
    with f.when(mine):
        control.at(FUNCTION).store(function)
        control.at(ARGUMENT).store(argument)
        control.at(UNFINISHED).store(count - 1)
        control.update("xchg", UNCLAIMED, count - 1)
        control.update("add", EPOCH, 1)
        with f.when(control.read(SLEEPERS) > 0):
            control.futex(FUTEX_WAKE, count - 1)
    with f.loop(f.where(mine, 1, count)) as share:
        f.call("void", function, argument, share)
    with f.when(mine):
        control.run_shares()
        waiting = f.variable(control.read(UNFINISHED) > 0)
        with f.repeat(waiting):
            control.pause()
            waiting.set(control.read(UNFINISHED) > 0)
        control.update("xchg", BUSY, 0)


@dataclass(frozen=True)
class Worker(Routine):
    """A pool thread's whole life."""

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*pool"))
        control, spins = _Control(f, isa, f["pool"]), f.variable(0)
        with f.repeat(f.variable(f.value(1, "i1"))):
            epoch = control.read(EPOCH)
            with f.when(control.read(QUIT).ne(0)):
                f.leave()
            control.run_shares(spins)
            spins.set(spins + 1)
            with f.when(spins < SPINS):
                control.pause()
            with f.when(spins >= SPINS):
                control.update("add", SLEEPERS, 1)
                control.futex(FUTEX_WAIT, epoch & 0xFFFFFFFF)
                control.update("sub", SLEEPERS, 1)
                spins.set(0)
        return f
