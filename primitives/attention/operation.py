"""Attention on the shell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from brgemm.arrays import Array
from brgemm.isa.capabilities import Way
from brgemm.kernels.drivers.attention import FEATURES, POSITIONS, Operands
from brgemm.primitives.attention import fallback
from brgemm.primitives.attention.checks import AttentionCall, Problem, check_call, query_class
from brgemm.primitives.attention.plan import AttentionPlan, KeyClass, key_classes
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Operation
from brgemm.runtime import cpus
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import Variation
from brgemm.strides import Sizes

DECODING_QUERIES = 16  # the most in a step, with speculation
AT = Operands(*range(len(Operands._fields)))  # each operand's position


class KeyedProblem(NamedTuple):
    heads: Problem
    keys: KeyClass

    def __str__(self) -> str:
        return f"attention of {self.heads}, from {self.keys.counts.start} keys"


@dataclass(frozen=True)
class Attend(Operation[AttentionCall, KeyedProblem]):
    """Its operands are out, q, k, v and mask."""

    causal: object
    scale: object

    def check(self, *given: Any) -> AttentionCall:
        out, q, k, v, mask = given
        return check_call(q, k, v, mask, causal=self.causal, scale=self.scale, out=out)

    def problem(self, call: AttentionCall, out_strides: Sizes) -> KeyedProblem | None:
        if call.shape[FEATURES] > 1 and out_strides[FEATURES] != call.dtype.itemsize:
            return None
        return KeyedProblem(call.problem, self._classes(call)[0])

    def way(self, problem: KeyedProblem) -> Way:
        return float_way(self.options.target, problem.heads.types)

    def plan(self, problem: KeyedProblem, cpus: int) -> AttentionPlan:
        keys = replace(problem.keys, threads=min(problem.keys.threads, cpus))
        return AttentionPlan(problem.heads, self.options.target, keys)

    def on_numpy(self, call: AttentionCall, result: Array) -> None:
        fallback.compute(call, result)

    def variations(
        self, call: AttentionCall, problem: KeyedProblem, given: Arrays
    ) -> Iterable[tuple[KeyedProblem, Variation]]:
        """Calls may differ in their number of keys, or if square in their length; and in most strides."""
        varying, mask_axes = [AT.k, AT.v], [FEATURES]
        free = {(operand, -axis) for operand in AT[1:] for axis in range(1, len(call.shape) + 1)}
        if call.is_square:
            varying, mask_axes = [AT.out, AT.q, AT.k, AT.v], [POSITIONS, FEATURES]
            free |= {(AT.out, axis) for axis in range(-len(call.shape), FEATURES)}
        labels = {(operand, POSITIONS): 0 for operand in varying}
        if (mask := given[AT.mask]) is not None:
            along_keys = (axis for axis in mask_axes if mask.ndim >= -axis and mask.shape[axis] == call.keys)
            labels |= {(AT.mask, axis): 0 for axis in along_keys}
        for keys in reversed(self._classes(call)):
            sizes = query_class(call.queries) if call.is_square else keys.counts
            yield problem._replace(keys=keys), Variation(labels, sizes, free)

    def _classes(self, call: AttentionCall) -> list[KeyClass]:
        """The call's own class of key counts; and if it may be a step of decoding, all the later ones."""
        target = self.options.target
        if not target.isa.arch:
            return [KeyClass(range(1, 2), threads=1)]
        most_keys = call.problem.queries if call.is_square else call.keys
        classes = key_classes(call.problem, target, cpus.available(self.options.threads))
        later = [keys for keys in classes if keys.counts.stop > most_keys]
        return later if call.queries <= DECODING_QUERIES and not call.is_square else later[:1]
