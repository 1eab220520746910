"""The program that a walk records, for one set of shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from brgemm.frontends.onnx.patterns import doubts
from brgemm.frontends.onnx.walk import Tally, Walk
from brgemm.graph.closure import Closure
from brgemm.graph.function import Program
from brgemm.graph.running import ExplainedStep
from brgemm.graph.tracing import label
from brgemm.graph.values import Value
from brgemm.primitives.common.options import Options
from brgemm.runtime import cpus


class Built:
    """It takes and gives what the walk does, or gives None if the walk must do the run.

    The operands with a place in `frozen` become constants. `counted` is the walk's tally, and `tally` ours.
    """

    def __init__(
        self,
        walk: Walk,
        counted: Tally,
        given: Sequence[Any],
        frozen: Sequence[int],
        options: Options,
        tally: Tally,
    ) -> None:
        self._frozen = {place: given[place].copy() for place in frozen}
        self._tally = tally
        self._threads = options.threads
        self._results: list[Any] = []  # each an array that shapes decide, or else its place in the program's
        probes: list[Value] = []

        def function(*arguments: Value) -> list[Any]:
            waiting = iter(arguments)
            operands = [self._frozen[x] if x in self._frozen else next(waiting) for x in range(len(given))]
            with doubts.collected_in(probes):
                made = walk.run(*operands)
            label()
            values: list[Any] = []
            for x in made if walk.gives_many else [made]:
                self._results.append(len(values) if isinstance(x, Value) else x.view())  # callers get a copy
                values += [x] if isinstance(x, Value) else []
            return [*values, np.concatenate(probes, None)] if probes else values

        program = Program(function, options.threads, options.named)
        self._executable = program.executable(*self._arguments(given))
        self._has_probe = bool(probes)
        self._multiply_adds = counted.taken

    def _arguments(self, given: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([x for place, x in enumerate(given) if place not in self._frozen])

    def steps(self) -> tuple[ExplainedStep, ...]:
        return self._executable.explain().steps

    def run(self, given: tuple[Any, ...]) -> Any:
        """For operands like those that it was built for."""
        executable = self._executable
        arguments = self._arguments(given)
        if executable.should_learn:
            executable.learn((arguments, {}), Closure(None), cpus.unchanged(self._threads))
        try:
            arrays = executable.shortcut((arguments, {})) if executable.shortcut else None
            return self._finished(executable.run(list(arguments), []) if arrays is None else arrays)
        except ValueError:  # the walk names the node
            return None

    def again(self, given: tuple[Any, ...]) -> Any:
        """For any operands: generated code sees whether they are like those."""
        shortcut = self._executable.shortcut
        if self._frozen:
            for place, x in self._frozen.items():
                if given[place].shape != x.shape or given[place].tobytes() != x.tobytes():
                    return None
            given = self._arguments(given)
        if not shortcut or (arrays := shortcut((given, {}))) is None:
            return None
        return self._finished(arrays)

    def _finished(self, arrays: list[Any]) -> Any:
        if self._has_probe and doubts.is_spoilt(arrays[-1]):
            return None
        self._tally.taken += self._multiply_adds
        if len(self._results) > 1:
            return [arrays[x] if type(x) is int else x for x in self._results]
        return arrays[0] if type(self._results[0]) is int else self._results[0]
