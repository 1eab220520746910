"""The generated loop that enters one job after another."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import WORD, Pointer, Signature, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.operands import MOST_OPERANDS, ArrayHeader
from brgemm.runtime.shares import DONE, REFUSED, UNFINISHED, EnterArguments, JobHeader


class Location(Struct):
    base: Word  # its number
    distance: Word  # in bytes


class StepRecord(Struct):
    """The `Location` of each operand follows."""

    job: Location  # nowhere, for a step that Python runs
    headers: Location  # of the operands, all but their addresses
    cost: Word  # multiply-adds, for each thread and each slice


STEP_BYTES = StepRecord.SIZE + MOST_OPERANDS * Location.SIZE


class Cursor(Struct):
    step: Word
    slice: Word  # 1 once that step has begun


class RunStepsArguments(Signature, returns="i64"):
    steps: Pointer
    count: Word
    cursor: Pointer
    space: Pointer
    budget: Word  # of `StepRecord.cost`


@dataclass(frozen=True)
class RunSteps(Routine):
    """Goes on from the cursor until the steps end, the budget is spent, or a step is left to Python."""

    def emit(self, isa: Isa) -> Function:
        given = RunStepsArguments()
        f = given.f
        cursor = Cursor(given.cursor)
        bases = Words(given.cursor + Cursor.SIZE)
        headers = f.stack(f"[{MOST_OPERANDS * ArrayHeader.SIZE} x i8]", WORD)

        def found(location: Location) -> Value:
            return (bases[location.base] + location.distance).cast("inttoptr", "ptr")

        with f.loop(given.count, counter=cursor.step) as index:
            step = StepRecord(given.steps + index * STEP_BYTES)
            job = JobHeader(found(step.job))
            with f.when(job.address.eq(0)):
                f.leave(REFUSED)
            samples = found(step.headers)
            with f.loop(job.operands.get()) as position:
                data = found(Location.at(step.address + StepRecord.SIZE, position))
                ArrayHeader.at(headers, position).copy(ArrayHeader.at(samples, position), data)
            unfinished = f.variable(f.value(1, "i1"))
            with f.repeat(unfinished):
                with f.when(given.budget < 1):
                    f.leave(UNFINISHED)
                given.budget.set(given.budget - step.cost)
                status = EnterArguments.call(
                    job.enter,
                    job=job.address,
                    space=given.space,
                    operands=headers,
                    slice=cursor.slice,
                    trusted=1,
                )
                unfinished.set(status.eq(UNFINISHED))
                cursor.slice.set(f.where(unfinished, 1, 0))
                with f.when(status.ne(DONE) & status.ne(UNFINISHED)):
                    f.leave(status)
        f.leave(DONE)
        return f
