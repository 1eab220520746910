"""Attention on the shell."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import Way
from brgemm.kernels.drivers.attention import Operands
from brgemm.kernels.drivers.kv_cache import FEATURES, HEADS, POSITIONS
from brgemm.primitives.attention import fallback
from brgemm.primitives.attention.append import Append, stored
from brgemm.primitives.attention.checks import AttentionCall, Problem, check_call, query_class
from brgemm.primitives.attention.plan import AttentionPlan, KeyClass, key_classes, readable
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Operation, Variations
from brgemm.runtime import cpus
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import Axis, Variation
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
    masked_rows: float = field(default=0.0, kw_only=True)  # of queries that see no key: 0, or NaN as in ONNX

    def check(self, *given: Any) -> AttentionCall:
        out, q, k, v, mask = given
        call = check_call(q, k, v, mask, causal=self.causal, scale=self.scale, out=out)
        return replace(call, problem=replace(call.problem, nan_if_masked=True)) if self.masked_rows else call

    def best_order(self, call: AttentionCall) -> Sizes | None:
        """A query's heads side by side, as the product that follows reads them."""
        axes = range(len(call.shape))
        return (*axes[:HEADS], axes[POSITIONS], axes[HEADS], axes[FEATURES]) if len(axes) >= -HEADS else None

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
    ) -> Variations[KeyedProblem]:
        """Calls may differ in their number of keys, or if square in their length; and in most strides."""
        varying, mask_axes = [AT.k, AT.v], [FEATURES]
        free = _input_axes(call)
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


@dataclass(frozen=True)
class AttendCached(Attend):
    """Its further operands are a cache's storage and its length. k and v are already written there."""

    depth: int
    capacity: int

    def check(self, *given: Any) -> AttentionCall:
        out, q, k, v, mask, storage, length = given
        call = check_call(q, k, v, mask, causal=self.causal, scale=self.scale, out=out, cached=True)
        Append(self.options, self.depth, self.capacity).check(storage, call.k, call.v, length)
        type = arrays.type_name(storage.dtype)
        problem = replace(call.problem, k=type, v=type, capacity=self.capacity)
        return replace(
            call,
            inputs=(*call.inputs, storage, length),
            problem=problem,
            multiply_adds=problem.multiply_adds_a_key * self.capacity if math.prod(call.shape) else 0,
        )

    def check_values(self, call: AttentionCall) -> None:
        _, keys = _held(call)
        if call.mask is not None and call.mask.shape[FEATURES:] not in ((), (1,), (keys,), (self.capacity,)):
            rule = f"must end in 1, the {keys} keys with the new ones, or the capacity {self.capacity}"
            raise invalid("the shape of mask", call.mask.shape, rule)

    def way(self, problem: KeyedProblem) -> Way:
        target = self.options.target
        heads = problem.heads
        return float_way(target, {heads.q, heads.mask or heads.q, readable(target, heads.k)})

    def on_numpy(self, call: AttentionCall, result: Array) -> None:
        k, v = stored(*_held(call), self.depth)
        fallback.compute(replace(call, k=k, v=v), result)

    def variations(
        self, call: AttentionCall, problem: KeyedProblem, given: Arrays
    ) -> Variations[KeyedProblem]:
        """A mask may grow with the cache: the driver checks its last size."""
        free = _input_axes(call)
        mask = given[AT.mask]
        if mask is None or not mask.ndim:
            return [(problem, Variation(free_strides=free))]
        return [(problem, Variation({(AT.mask, FEATURES): 0}, range(1, self.capacity + 1), free))]


def _input_axes(call: AttentionCall) -> set[Axis]:
    return {(operand, -axis) for operand in AT[1:] for axis in range(1, len(call.shape) + 1)}


def _held(call: AttentionCall) -> tuple[Array, int]:
    """A cache's storage, and the number of its keys with the call's own."""
    *_, storage, length = call.inputs
    assert storage is not None
    assert length is not None
    return storage, int(length[0]) + call.k.shape[POSITIONS]
