"""Many jobs in one native call: the list that `RunSteps` follows, and its workspace.

A call's workspace holds a `Cursor`, the address of each base, the jobs' own workspace, and then the arena.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from brgemm.arrays import Array, address_of
from brgemm.integers import round_up
from brgemm.isa.records import WORD
from brgemm.isa.targets import PAGE
from brgemm.runtime.job import UNLIMITED, Job, Space, run_slices
from brgemm.runtime.machine import Machine
from brgemm.runtime.native import SPARE_BYTES, Native
from brgemm.runtime.pool import Control
from brgemm.runtime.script_writer import Answer, ScriptWriter
from brgemm.runtime.shares import DONE
from brgemm.runtime.steps import STEP_BYTES, Cursor, RunSteps, RunStepsArguments

NOWHERE, ARENA, FIRST_ARRAY = range(3)  # the numbers of the bases. The call's arrays come last
SCRIPT_SLICES = 16  # the most work in a script, which Ctrl-C cannot enter: some tenths of a second


class Reference(NamedTuple):
    """Where an operand starts."""

    base: int | Array  # a base's number, or an array that is the same in every call
    offset: int = 0


ABSENT = Reference(NOWHERE)


class BoundJob(NamedTuple):
    """Its operands must be aligned, and no input may share an element with the output."""

    job: Job
    headers: Array  # packed, with any addresses
    operands: Sequence[Reference]


class JobSequence:
    """Steps that many calls run, each call on its own `arrays` and arena.

    Only the first `written` of those arrays are written. A step of None is left to Python, as is one whose
    job refuses its operands or has another machine than the first.
    """

    def __init__(self, steps: Sequence[BoundJob | None], *, arrays: int, written: int, arena: int) -> None:
        jobs = self._choose_machine([step.job for step in steps if step])
        self.threads = max((job.work.threads for job in jobs), default=1)
        self.scratch = max((job.space_bytes for job in jobs), default=0)
        self._work = sum(step.job.work.multiply_adds // step.job.work.threads for step in steps if step)
        self._counts_cpus = any(job.cpus for job in jobs)
        self._written = written
        self._first_fixed = FIRST_ARRAY + arrays
        self._fixed: dict[int, tuple[tuple[int, int], Array]] = {}  # by id, with where each starts
        self.native = [step is not None and step.job in jobs for step in steps]

        words = np.zeros((len(steps), STEP_BYTES // WORD), np.int64)
        for row, step, native in zip(words, steps, self.native, strict=True):
            if step and native:
                record = self._record(step)
                row[: len(record)] = record
        # This process knows the fixed arrays' addresses already. Another must be given them each time.
        fixed = [] if isinstance(self._machine, Native) else [array for _, array in self._fixed.values()]
        self._mapped = [*fixed, words]
        self._head = struct.Struct(f"{Cursor.SIZE // WORD + self._first_fixed + len(fixed)}q")
        self._jobs_at = round_up(self._head.size, PAGE)
        self._arena_at = self._jobs_at + round_up(self.scratch, PAGE)
        self._space_bytes = self._arena_at + arena

    def _choose_machine(self, jobs: list[Job]) -> set[Job]:
        """Gives the jobs that it can run."""
        self._machine: Machine | None = None
        able = set()
        for job in dict.fromkeys(jobs):
            if machine := (self._machine or job.machine).joined(job.machine):
                self._machine = machine
                self._isa = job.isa
                able.add(job)
        if self._machine:
            self._run_steps = self._machine.address(RunSteps(), self._isa)
        return able

    def _record(self, step: BoundJob) -> list[int]:
        work = step.job.work
        cost = min(work.multiply_adds // work.threads, self._isa.backend.first_slice)
        words = [*self._location(step.job.record, 0), *self._location(step.headers, 0), cost]
        for base, offset in step.operands:
            words += (base, offset) if isinstance(base, int) else self._location(base, offset)
        return words

    def _location(self, array: Array, offset: int) -> tuple[int, int]:
        if (known := self._fixed.get(id(array))) is None:
            is_here = isinstance(self._machine, Native)
            start = (NOWHERE, address_of(array)) if is_here else (self._first_fixed + len(self._fixed), 0)
            known = self._fixed[id(array)] = start, array
        (base, distance), _ = known
        return base, distance + offset

    def run(self, arrays: list[Array], in_python: Callable[[int, list[int]], None]) -> None:
        """`in_python` runs a step, given its index and the address of each base."""
        space = Space.take(self._space_bytes)
        index = 0
        while (index := self._run_from(index, space, arrays)) < len(self.native):
            in_python(index, [0, space.address + self._arena_at, *map(address_of, arrays)])
            index += 1
        space.give_back()

    def _run_from(self, index: int, space: Space, arrays: list[Array]) -> int:
        """Gives the index of the first step that has not been run."""
        machine = self._machine
        count = len(self.native)
        if machine is None or index == count or not self.native[index]:
            return index
        memory = space.memory[: self._space_bytes]
        with machine.mapped([memory, *arrays, *self._mapped], 1 + self._written) as (start, *bases, steps):
            machine.write(start, self._head.pack(index, 0, 0, start + self._arena_at, *bases))
            if self.threads > 1:
                machine.start_threads(self.threads, self._isa)
            budget = self._isa.backend.first_slice
            # In the order of RunStepsArguments, whose `ordered` would show in a step of decoding.
            arguments = self._run_steps, steps, count, start, start + self._jobs_at
            done = run_slices(lambda size: machine.call(*arguments, budget << size))
        return count if done else int(memory[:WORD].view(np.int64)[0])

    def new_script(self) -> ScriptWriter | None:
        """One whose first words are the bases; or None unless the steps are native, brief and small."""
        if not isinstance(self._machine, Native) or not all(self.native) or self._space_bytes > SPARE_BYTES:
            return None
        if self._work > SCRIPT_SLICES * self._isa.backend.first_slice:
            return None
        script = ScriptWriter(reserved=self._first_fixed)
        pause_key = script.load(self._machine.pool_address + Control.offset("pause_key"))
        script.call("pthread_getspecific", pause_key, expected=0)
        return script

    def run_in(self, script: ScriptWriter) -> None:
        """Add the steps to a script that has set the bases of the call's arrays."""
        assert self._machine
        spare = script.load(self._machine.pool_address + Control.offset("spare"))
        script.value(spare + self._arena_at, into=ARENA)
        cursor = script.address(Answer(NOWHERE)) + -Cursor.SIZE
        script.call("memset", cursor, 0, Cursor.SIZE)
        arguments: list[Answer | int] = RunStepsArguments.ordered(
            steps=address_of(self._mapped[-1]),
            count=len(self.native),
            cursor=cursor,
            space=spare + self._jobs_at,
            budget=UNLIMITED,
        )
        script.constant(self)
        thread = script.call("PyEval_SaveThread")
        status = script.call(self._run_steps, *arguments)
        script.call("PyEval_RestoreThread", thread)
        script.value(status, expected=DONE)

    def finished(
        self, script: ScriptWriter, result: Answer, suits: Callable[[], bool]
    ) -> Callable[[Any], Any]:
        """The script's function. `suits` says whether there are as many CPUs as the jobs were planned for."""

        def recheck() -> bool:
            assert self._machine
            if as_planned := suits():
                self._machine.start_threads(self.threads, self._isa)
            return as_planned

        return script.finish(
            result, self._isa, threads=self.threads, recheck=recheck if self._counts_cpus else None
        )
