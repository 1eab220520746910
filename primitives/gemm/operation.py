"""Matrix products on the shell."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from brgemm.arrays import FLOAT32, Array
from brgemm.isa.capabilities import FLOATS, QUANTIZED, Way
from brgemm.isa.elements import element
from brgemm.kernels.gemm_record import Operands
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.operation import EMPTY, Operation, Variations
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import fallback, plan
from brgemm.primitives.gemm.arrange import arrange, suits_src
from brgemm.primitives.gemm.checks import ProductCall, check_call
from brgemm.primitives.gemm.plan import IMPLS, Plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.record import ProductPlan
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime import matrix_unit
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT, Variation
from brgemm.strides import Sizes

AT = Operands(*range(len(Operands._fields)))  # each operand's position

SHAREABLE = (*FLOATS, *QUANTIZED.values())  # weights whose values no check reads

check_options = partial(Options.check, impls=IMPLS)


class Product(Operation[ProductCall, Problem]):
    """What a layer, `inner_product` and `matmul` share. They differ in where the weights come from."""

    name = "inner_product"
    has_epilogue = True

    def problem(self, call: ProductCall, out_strides: Sizes) -> Problem | None:
        problem = call.problem
        if problem.oc > 1 and out_strides[-1] != call.dtype.itemsize:
            return None
        return replace(problem, mb=problem.row_class(self.options.target)[-1], out_stride=out_strides[-2])

    def way(self, problem: Problem) -> Way:
        return plan.way_of(problem, self.options.target)

    def plan(self, problem: Problem, cpus: int) -> ProductPlan:
        forced = self.options.impl if self.options.impl in plan.GENERATED else problem.layer_impl
        in_bytes = element(problem.src).is_byte
        target = matrix_unit.confirmed(self.options.target) if in_bytes else self.options.target
        return plan.make_plan(problem, target, forced, cpus)

    def on_numpy(self, call: ProductCall, result: Array) -> None:
        fallback.compute(call, result.reshape(call.driver_shape or call.shape))

    def variations(self, call: ProductCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        """The axes that make up the rows may have any sizes whose product is in the class."""
        rows = problem.row_class(self.options.target)
        ndim = len(call.shape)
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

    def sides(self, given: tuple[Any, ...]) -> dict[str, int]:
        free = {"add": AT.add} if given[AT.add] is None else {}
        if free and given[AT.mul] is None:
            free["mul"] = AT.mul
            has_bias = len(given) > AT.bias and given[AT.bias] is not None
            if not (has_bias or self.options.activation) and getattr(given[AT.src], "dtype", None) == FLOAT32:
                free["bias"] = AT.bias
        return free

    def followed_by(self, activation: Activation, given: tuple[Any, ...]) -> Self | None:
        if self.options.activation or given[AT.mul] is not None or given[AT.add] is not None:
            return None
        return replace(self, options=replace(self.options, activation=activation))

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
    """By weights that have been arranged for `impl`.

    Its operands are out, src, mul, add and src_zero; and in a program perhaps None and a bias.
    """

    weights: Weights
    impl: str
    unpacked: dict[str, Array] = field(default_factory=dict)  # by the type of src that first needed them so

    def check(self, *given: Any) -> ProductCall:
        weights = self.weights.with_bias(given[AT.bias]) if len(given) > AT.bias else self.weights
        return self._check(weights, given)

    def _check(self, weights: Weights, given: tuple[Any, ...]) -> ProductCall:
        out, src, mul, add, *_ = given
        call = check_call(src, weights, self.options, out=out, mul=mul, add=add, layer_impl=self.impl)
        type = call.problem.src
        if suits_src(weights.format, type):
            return call
        if type not in self.unpacked:
            self.unpacked[type] = weights.matrix()
        return self._check(replace(weights, data=self.unpacked[type], format=weights.type, sums=None), given)

    def sides(self, given: tuple[Any, ...]) -> dict[str, int]:
        free = super().sides(given)
        return free if self.weights.bias is None else {name: free[name] for name in free.keys() - {"bias"}}

    def with_options(self, options: Options) -> Self:
        if options.target == self.options.target:
            return replace(self, options=options)
        weights, impl = arrange(self.weights, options, owned=True)
        return replace(self, options=options, weights=weights, impl=impl)

    def kind(self) -> Hashable:
        weights = self.weights
        if weights.type not in SHAREABLE:
            return id(self)
        bias_type = None if weights.bias is None else weights.bias.dtype
        layout = weights.format, weights.data.shape, weights.data.strides
        return self.options, self.impl, weights.shape, layout, bias_type, weights.scale is None

    def hold(self) -> Arrays:
        weights = self.weights
        shared = weights.type in SHAREABLE
        return (weights.data, weights.bias, weights.scale, weights.zero_point, weights.sums) if shared else ()


class ShiftedProduct(LayerProduct):
    """Its operands are out, src, mul and add; and then src's zero point, as the two bytes of an int16.

    No check reads that, so a program may compute it. It must be of src's type, and no sum may overflow.
    """

    def check(self, *given: Any) -> ProductCall:
        call = self._check(replace(self.weights, src_zero_point=1), given)
        operands = Operands(None, *call.inputs)._replace(src_zero=given[AT.src_zero].view(np.int16))
        return replace(call, inputs=operands[1:])

    def on_numpy(self, call: ProductCall, result: Array) -> None:
        zero_point = int(np.asarray(Operands(None, *call.inputs).src_zero)[0])
        super().on_numpy(replace(call, weights=replace(call.weights, src_zero_point=zero_point)), result)


class RequantizedProduct(LayerProduct):
    """Its operands are out, src, mul and add; and then the call's own src_zero_point and scale."""

    def check(self, *given: Any) -> ProductCall:
        *_, zero_point, scale = given
        call = self._check(self.weights.requantized(scale=scale, src_zero_point=zero_point), given)
        return replace(call, from_values=any(isinstance(x, np.ndarray) for x in (zero_point, scale)))
