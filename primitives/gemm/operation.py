"""Matrix products on the shell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from brgemm.arrays import Array
from brgemm.isa.capabilities import Way
from brgemm.kernels.gemm_record import Operands
from brgemm.primitives.common.operation import EMPTY, Operation
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import fallback, plan
from brgemm.primitives.gemm.checks import ProductCall, check_call
from brgemm.primitives.gemm.plan import IMPLS, Plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.record import ProductPlan
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT, Variation
from brgemm.strides import Sizes

AT = Operands(*range(len(Operands._fields)))  # each operand's position

check_options = partial(Options.check, impls=IMPLS)


class Product(Operation[ProductCall, Problem]):
    """What a layer, `inner_product` and `matmul` share. They differ in where the weights come from."""

    def problem(self, call: ProductCall, out_strides: Sizes) -> Problem | None:
        problem = call.problem
        if problem.oc > 1 and out_strides[-1] != call.dtype.itemsize:
            return None
        return replace(problem, mb=problem.row_class(self.options.target)[-1], out_stride=out_strides[-2])

    def way(self, problem: Problem) -> Way:
        return plan.way_of(problem, self.options.target)

    def plan(self, problem: Problem, cpus: int) -> ProductPlan:
        forced = self.options.impl if self.options.impl in plan.GENERATED else problem.layer_impl
        return plan.make_plan(problem, self.options.target, forced, cpus)

    def on_numpy(self, call: ProductCall, result: Array) -> None:
        fallback.compute(call, result.reshape(call.driver_shape or call.shape))

    def variations(
        self, call: ProductCall, problem: Problem, given: Arrays
    ) -> Iterable[tuple[Problem, Variation]]:
        """The axes that make up the rows may have any sizes whose product is in the class."""
        rows, ndim = problem.row_class(self.options.target), len(call.shape)
        if len(rows) == 1:
            return [(problem, EXACT)]
        src = given[AT.src]
        assert src is not None
        labels = {}
        for axis in (axis for axis in range(-ndim, -1) if call.shape[axis] > 1):
            labels[AT.out, axis] = axis
            labels[AT.src, axis + ndim - src.ndim] = axis  # src has these axes first, whatever follows them
            for position in (AT.mul, AT.add):
                side = given[position]
                if side is not None and side.ndim >= -axis and side.shape[axis] > 1:
                    labels[position, axis] = axis
        return [(problem, Variation(labels, rows))]

    def describe(self, *given: Any) -> Plan:
        """The public form of `explain` for products."""
        call = self.check(*given)
        return self._described(call.problem, self.planned(call))

    def describe_problem(self, problem: Problem) -> Plan:
        return self._described(problem, self.planned_for(problem) if problem.multiply_adds else EMPTY)

    def _described(self, problem: Problem, found: object) -> Plan:
        target = self.options.target
        guards = problem.guards(target.limits)
        if isinstance(found, Fallback):
            return Plan(problem, "numpy", target.name, guards, dict.fromkeys(plan.GENERATED, found.reason))
        assert isinstance(found, ProductPlan)
        return Plan(problem, found.impl, target.name, guards, found.declined, found)


@dataclass(frozen=True, eq=False)
class LayerProduct(Product):
    """By weights that have been arranged for `impl`. Its operands are out, src, mul, add and src_zero."""

    weights: Weights
    impl: str

    def check(self, *given: Any) -> ProductCall:
        out, src, mul, add, _ = given
        return check_call(src, self.weights, self.options, out=out, mul=mul, add=add, layer_impl=self.impl)
