"""Convolution on the shell."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from brgemm.arrays import Array
from brgemm.isa.capabilities import BYTES, Way, way_for
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Operation, Variations
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import JobPlan
from brgemm.primitives.convolution import fallback, window
from brgemm.primitives.convolution.checks import ConvolutionCall, Problem, check_call
from brgemm.primitives.convolution.depthwise import DepthwisePlan
from brgemm.primitives.convolution.filters import Filters
from brgemm.primitives.convolution.matrix import UnitPlan
from brgemm.primitives.convolution.plan import ConvolutionPlan
from brgemm.primitives.convolution.pointwise import PointwisePlan
from brgemm.primitives.weights.sums import never_overflows
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT
from brgemm.strides import Sizes
from brgemm.tables import remember

EAGER_SHAPES = 2  # that get a shortcut at first sight
ADD = 2  # its position among the operands


@dataclass(frozen=True, eq=False)
class Convolve(Operation[ConvolutionCall, Problem]):
    """Its operands are out, src and add."""

    name = "convolution"
    has_epilogue = True

    filters: Filters
    add_first: bool = False  # the activation follows `add`, as in ResNet
    _seen: dict[Sizes, None] = field(default_factory=dict)  # results' shapes

    def check(self, *given: Any) -> ConvolutionCall:
        out, src, add = given
        return check_call(self.filters, self.options, src, out=out, add=add, add_first=self.add_first)

    def problem(self, call: ConvolutionCall, out_strides: Sizes) -> Problem | None:
        return call.problem(out_strides)

    def way(self, problem: Problem) -> Way:
        if problem.src in BYTES:
            return way_for(self.options.target, problem.src, self.filters.type)
        return float_way(self.options.target, (problem.src, problem.out))

    def plan(self, problem: Problem, cpus: int) -> JobPlan:
        if problem.packing.across_groups:
            in_place = window.suits(problem, self.options)
            return (window.WindowPlan if in_place else DepthwisePlan)(problem, self.options, cpus)
        if problem.packing.for_unit:
            return UnitPlan(problem, self.options, cpus)
        turns = problem.taps == 1 and problem.src not in BYTES
        if turns and (pointwise := PointwisePlan(problem, self.options, cpus)).suits:
            return pointwise
        return ConvolutionPlan(problem, self.options, cpus)

    def on_numpy(self, call: ConvolutionCall, result: Array) -> None:
        fallback.compute(call, self.options, result)

    @property
    def _ends_in_floats(self) -> bool:
        """Whether the epilogue's result is neither exact integers nor rounded to bytes."""
        exact = self.filters.type in BYTES and self.filters.scale is None
        return not exact and self.options.out_dtype not in BYTES

    def sides(self, given: tuple[Any, ...]) -> dict[str, int]:
        return {"add": ADD} if given[ADD] is None and self._ends_in_floats else {}

    def followed_by(self, activation: Activation, given: tuple[Any, ...]) -> Self | None:
        if self.options.activation or not self._ends_in_floats:
            return None
        options = replace(self.options, activation=activation)
        return replace(self, options=options, add_first=given[ADD] is not None)

    def best_order(self, call: ConvolutionCall) -> Sizes:
        return call.channels_last

    def with_options(self, options: Options) -> Self:
        return replace(self, options=options, filters=self.filters.for_target(options.target))

    def kind(self) -> Hashable:
        filters = self.filters
        # Whether integer sums can overflow depends on the weights' values, unless they never can.
        values = (
            None if filters.type not in BYTES or never_overflows(filters.ic, filters.bias) else id(filters)
        )
        layer = (
            filters.shape,
            filters.type,
            filters.groups,
            filters.slides,
            filters.packing,
            filters.scale is None,
        )
        return self.options, self.add_first, *layer, filters.src_zero_point, values

    def hold(self) -> Arrays:
        return self.filters.operands

    def variations(self, call: ConvolutionCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        """A layer that keeps meeting new sizes, as in speech, learns only those that come again."""
        worth = len(self._seen) < EAGER_SHAPES or call.shape in self._seen
        remember(self._seen, call.shape, None)
        return [(problem, EXACT)] if worth else []
