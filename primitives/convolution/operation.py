"""Convolution on the shell."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from brgemm.arrays import Array
from brgemm.isa.capabilities import Way
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Operation
from brgemm.primitives.common.plan import JobPlan
from brgemm.primitives.convolution import fallback
from brgemm.primitives.convolution.checks import ConvolutionCall, Problem, check_call
from brgemm.primitives.convolution.filters import Filters
from brgemm.primitives.convolution.plan import ConvolutionPlan
from brgemm.primitives.convolution.pointwise import PointwisePlan
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT, Variation
from brgemm.strides import Sizes
from brgemm.tables import remember

EAGER_SHAPES = 2  # that get a shortcut at first sight


@dataclass(frozen=True, eq=False)
class Convolve(Operation[ConvolutionCall, Problem]):
    """Its operands are out, src and add."""

    filters: Filters
    _seen: dict[Sizes, None] = field(default_factory=dict)  # results' shapes

    def check(self, *given: Any) -> ConvolutionCall:
        out, src, add = given
        return check_call(self.filters, src, out=out, add=add)

    def problem(self, call: ConvolutionCall, out_strides: Sizes) -> Problem | None:
        return call.problem(out_strides)

    def way(self, problem: Problem) -> Way:
        return float_way(self.options.target, (problem.src, problem.out))

    def plan(self, problem: Problem, cpus: int) -> JobPlan:
        target, activation = self.options.target, self.options.activation
        if problem.taps == 1 and (pointwise := PointwisePlan(problem, target, activation, cpus)).suits:
            return pointwise
        return ConvolutionPlan(problem, target, activation, cpus)

    def on_numpy(self, call: ConvolutionCall, result: Array) -> None:
        fallback.compute(call, self.options.activation, result)

    def variations(
        self, call: ConvolutionCall, problem: Problem, given: Arrays
    ) -> Iterable[tuple[Problem, Variation]]:
        """A layer that keeps meeting new sizes, as in speech, learns only those that come again."""
        worth = len(self._seen) < EAGER_SHAPES or call.shape in self._seen
        remember(self._seen, call.shape, None)
        return [(problem, EXACT)] if worth else []
