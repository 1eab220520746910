"""The generated side of a job: `Enter` starts each slice, and a driver runs one `Share` on each thread.

A workspace holds a `CallState`, the scratch that all threads share, and then each thread's `Progress` and
scratch. Loop counters live there, so a driver can return to Python at a checkpoint, and later carry on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.records import Pointer, Signature, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.pool import Control, ShareArguments, parallel_for

DONE, UNFINISHED, REFUSED, WRONG_CORE = range(4)  # how a slice ends
MOST_LOOPS = 8  # resumable ones, in a driver
CHECKPOINT_ELEMENTS = 1 << 15  # between the checkpoints of work that goes element by element
STATE_BYTES = 128  # of a CallState or a Progress, with padding


class JobHeader(Struct):
    """The start of a job's record. The operation's own parameters follow it."""

    enter: Word  # the addresses of Enter ...
    driver: Word  # ... of the driver ...
    prepare: Word  # ... and of what runs once before it, or 0
    pool: Pointer
    member: Word  # the address of Member
    operands: Word  # how many
    threads: Word
    prepare_threads: Word
    pieces: Word
    budget: Word  # checkpoints that a thread passes in the first slice
    shared_bytes: Word
    thread_bytes: Word
    seating: Word  # bytes from the parameters to a `Seating`, if the job has one
    circumstances: Word  # in which Python last found the number of threads right. Shortcuts keep this


class CallState(Struct):
    job: Pointer
    operands: Pointer  # to their headers
    slice: Word
    status: Word
    next_piece: Word
    team_function: Word  # what an OpenMP team is running ...
    team_shares: Word  # ... how many times ...
    team_claimed: Word  # ... and how many of those have been taken


class Progress(Struct):
    piece: Word
    counters: Annotated[Words, MOST_LOOPS]


class Share:
    """Starts a driver's function, as `f`, and gives it its part of the job."""

    def __init__(self) -> None:
        given = ShareArguments()
        self.f = given.f
        self.index = given.share.get()
        self._call = CallState(given.space)
        self._job = JobHeader(self._call.job)
        self.parameters = self._job.address + JobHeader.SIZE + given.skip
        self._reserve = given.reserve
        self.shared_scratch = given.space + STATE_BYTES
        own = self.shared_scratch + self._job.shared_bytes + self.index * self._job.thread_bytes
        self._progress = Progress(own)
        self.scratch = own + STATE_BYTES
        self._budget = self.f.variable(self._job.budget << self._call.slice)
        self._loops = 0

    @property
    def prepare_threads(self) -> Value:
        return self._job.prepare_threads

    def operands(self, count: int) -> list[ArrayHeader]:
        return [ArrayHeader.at(self._call.operands, index) for index in range(count)]

    @contextmanager
    def pieces(self) -> Iterator[Value]:
        """A loop over the piece that has this thread's number, then over any that no other has taken."""
        f = self.f
        piece = self._progress.piece
        with f.when(self._call.slice.eq(0)):
            piece.set(self.index)
            for loop in range(MOST_LOOPS):
                self._progress.counters[loop].set(0)
        again = f.variable(piece < self._job.pieces)
        with f.repeat(again):
            yield piece.get()
            piece.set(self._job.pieces)
            with f.when(self._call.next_piece + self._reserve < self._job.pieces):
                piece.set(self._call.next_piece.atomic("add", 1))
            again.set(piece < self._job.pieces)

    @contextmanager
    def blocks(self, total: Int, step: Int) -> Iterator[tuple[Value, Value]]:
        """A resumable loop inside `pieces`, which gives each block's start and size."""
        assert self._loops < MOST_LOOPS
        counter: Variable = self._progress.counters[self._loops]
        self._loops += 1
        with self.f.loop(total, step, counter) as start:
            yield start, self.f.min(step, total - start)
        counter.set(0)

    @contextmanager
    def equal_part(self, total: Value, step: Int) -> Iterator[tuple[Value, Value]]:
        """A whole driver's loops, if each piece is an equal part of `total`. Gives `blocks` of this one's."""
        with self.pieces() as piece:
            start, stop = (total * index / self._job.pieces for index in (piece, piece + 1))
            with self.blocks(stop - start, step) as (block, count):
                self.checkpoint()
                yield start + block, count

    def checkpoint(self) -> None:
        """The slice may end here. Only `pieces` and `blocks` may loop round it, since they are run again."""
        with self.f.when(self._budget.eq(0)):
            self._call.status.set(UNFINISHED)
            self.f.leave()
        self._budget.set(self._budget - 1)

    def refuse(self) -> None:
        """End the job because of an operand's value. The operation's `check_values` then says why."""
        self._call.status.set(REFUSED)
        self.f.leave()


class EnterArguments(Signature, returns="i64"):
    job: Pointer
    space: Pointer
    operands: Pointer  # to their headers
    slice: Word  # 0 for the first. A thread passes `budget << slice` checkpoints
    trusted: Word  # the operands are known to be aligned and apart


@dataclass(frozen=True)
class Enter(Routine):
    """Runs one slice of a job. It refuses operands of which one is misaligned or overlaps the output."""

    def emit(self, isa: Isa) -> Function:
        given = EnterArguments()
        f = given.f
        job = JobHeader(given.job)
        call = CallState(given.space)

        def on_threads(function: Value, count: Value) -> None:
            team = f.variable(0)
            with f.when(count > 1):
                team.set(Control(job.pool).team())
            with f.when(team.ne(0)):
                call.team_function.set(function)
                call.team_shares.set(count)
                call.team_claimed.set(0)
                # 0 asks for the usual number of threads. OpenMP would end those that a smaller team left out.
                f.call("void", team, job.member, given.space, 0, 0)
            with f.when(team.eq(0)):
                parallel_for(isa, Control(job.pool), function, given.space.get(), count)

        with f.when(isa.suits_core(f).eq(0)):
            f.leave(WRONG_CORE)
        call.job.set(given.job)
        call.operands.set(given.operands)
        call.slice.set(given.slice)
        call.status.set(DONE)
        first = given.slice.eq(0)
        with f.when(first):
            with f.when(given.trusted.eq(0)):
                self._check(given.operands, job.operands)
            call.next_piece.set(job.threads)
        # Two turns at most: `prepare`, if there is one and this is the first slice, and then the driver.
        with f.loop(2, counter=f.variable(f.where(first & job.prepare.ne(0), 0, 1))) as turn:
            preparing = turn.eq(0)
            function = f.where(preparing, job.prepare, job.driver)
            on_threads(function, f.where(preparing, job.prepare_threads, job.threads))
            with f.when(call.status.eq(REFUSED)):
                f.leave(REFUSED)
        f.leave(call.status)
        return f

    def _check(self, operands: Value, count: Value) -> None:
        f = operands.f
        out_low, out_high = f.variable(0), f.variable(0)
        with f.loop(count) as index:
            operand = ArrayHeader.at(operands, index)
            with f.when(operand.data.ne(0)):
                low, high, misaligned = operand.extent()
                with f.when(misaligned | ((low < out_high) & (out_low < high))):
                    f.leave(REFUSED)
                with f.when(index.eq(0)):
                    out_low.set(low)
                    out_high.set(high)


class MemberArguments(Signature):
    space: Pointer


@dataclass(frozen=True)
class Member(Routine):
    """One thread of an OpenMP team. It claims shares until none is left."""

    def emit(self, isa: Isa) -> Function:
        given = MemberArguments()
        f = given.f
        call = CallState(given.space)
        with f.when(isa.suits_core(f)), f.forever():
            share = call.team_claimed.atomic("add", 1)
            with f.when(share >= call.team_shares):
                f.leave()
            ShareArguments.call(call.team_function, space=given.space, share=share)
        return f
