"""From the arguments of `attention` to a checked call."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, flag, invalid, real
from brgemm.isa.capabilities import FLOATS
from brgemm.kernels.drivers.kv_cache import FEATURES, HEADS, POSITIONS
from brgemm.kernels.micro.activations import FLOAT32_MAX
from brgemm.primitives.common.checks import check_broadcasts, check_out, read_floats
from brgemm.primitives.common.operation import Call
from brgemm.primitives.common.plan import size_class
from brgemm.runtime.operands import MOST_AXES


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on, but for the number of keys."""

    heads: int  # of the result, over the whole batch
    group: int  # heads that share their keys and values
    queries: int  # the most in their class
    depth: int
    value_depth: int
    q: str  # types
    k: str
    v: str
    mask: str | None
    causal: bool
    scale: float
    capacity: int = 0  # of the cache that holds the keys and values, if there is one
    nan_if_masked: bool = False  # a query whose keys are all masked gives NaN, and not zeros

    @property
    def types(self) -> set[str]:
        return {self.q, self.k, self.v, self.mask or self.q}

    @property
    def multiply_adds_a_key(self) -> int:
        return self.heads * self.queries * (self.depth + self.value_depth)

    def seen(self, keys: int) -> int:
        """How many of the keys any query sees."""
        return min(keys, self.queries) if self.causal and not self.capacity else keys

    def __str__(self) -> str:
        notes = [f"{self.mask} mask"] * bool(self.mask) + ["causal"] * self.causal
        notes += [f"{self.k} cache"] * bool(self.capacity)
        sizes = f"{self.heads} heads in groups of {self.group}, depth {self.depth}"
        return ", ".join([sizes, self.q, *notes])


@dataclass(frozen=True, kw_only=True)
class AttentionCall(Call):
    problem: Problem
    q: Array
    k: Array
    v: Array
    mask: Array | None

    @property
    def keys(self) -> int:
        """Or the most that a cache can hold."""
        return self.problem.capacity or int(self.k.shape[POSITIONS])

    @property
    def queries(self) -> int:
        return self.shape[POSITIONS]

    @property
    def is_square(self) -> bool:
        """As in an encoder or a prompt, where the next call is likely to have another length for both."""
        return self.queries == self.keys > 1 and not self.problem.capacity

    def __str__(self) -> str:
        bound = "up to " if self.problem.capacity else ""
        return f"{self.queries} queries, {bound}{self.keys} keys, {self.problem}"


def query_class(queries: int) -> range:
    """The numbers of queries that share their jobs with this one."""
    return size_class(queries, per_octave=2)


def check_call(
    q: Any, k: Any, v: Any, mask: Any, *, causal: object, scale: object, out: Any, cached: bool = False
) -> AttentionCall:
    """If `cached`, k and v are only the last keys and values, and the mask's last size is left unchecked."""
    list_type = arrays.float_type(q, k, v) if any(isinstance(x, list | tuple) for x in (q, k, v)) else None
    q, k, v = (read_operand(name, value, list_type) for name, value in (("q", q), ("k", k), ("v", v)))
    depth = q.shape[FEATURES]
    keys = k.shape[POSITIONS]
    if k.shape[FEATURES] != depth or not depth:
        raise InvalidArgumentError(
            f"q is {q.shape} and k is {k.shape}: their last sizes must be equal, and not 0"
        )
    if v.shape[POSITIONS] != keys:
        raise InvalidArgumentError(
            f"k is {k.shape} and v is {v.shape}: they must hold as many keys as values"
        )
    factor = 1 / math.sqrt(depth) if scale is None else real("scale", scale)
    if abs(factor) > FLOAT32_MAX:
        raise invalid("scale", scale, "must be finite in float32")

    leading, group = _leading_axes(q, k, v)
    shape = (*leading, q.shape[POSITIONS], v.shape[FEATURES])
    if mask is not None:
        mask = arrays.read("mask", mask)
        mask_keys = mask.shape[FEATURES] if cached and mask.ndim else keys
        mask = _check_mask(mask, (*shape[:-1], mask_keys), exact=np.float64 in (q.dtype, k.dtype, v.dtype))
    problem = Problem(
        heads=math.prod(leading),
        group=group,
        queries=query_class(shape[POSITIONS])[-1],
        depth=depth,
        value_depth=shape[FEATURES],
        q=arrays.type_name(q.dtype),
        k=arrays.type_name(k.dtype),
        v=arrays.type_name(v.dtype),
        mask=None if mask is None else arrays.type_name(mask.dtype),
        causal=flag("causal", causal),
        scale=factor,
    )
    return AttentionCall(
        inputs=(q, k, v, mask),
        out=check_out(out, shape, q.dtype),
        shape=shape,
        dtype=q.dtype,
        multiply_adds=problem.multiply_adds_a_key * keys if math.prod(shape) else 0,
        problem=problem,
        q=q,
        k=k,
        v=v,
        mask=mask,
    )


def read_operand(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    array = read_floats(name, value, list_type)
    if not -POSITIONS <= array.ndim <= MOST_AXES:
        raise invalid(f"the shape of {name}", array.shape, f"must have from 2 to {MOST_AXES} dimensions")
    return array


def _leading_axes(q: Array, k: Array, v: Array) -> tuple[tuple[int, ...], int]:
    """The result's batch axes and its heads, if it has any; and how many heads share both keys and values."""
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    try:
        batch = np.broadcast_shapes(*(x.shape[:HEADS] for x in (q, k, v)))
    except ValueError:
        raise InvalidArgumentError(f"{shapes}: the sizes before the heads must broadcast") from None
    if max(q.ndim, k.ndim, v.ndim) < -HEADS:
        return (), 1
    heads, *shared = (x.shape[HEADS] if x.ndim >= -HEADS else 1 for x in (q, k, v))
    if heads == 1:
        heads = max(shared) if all(shared) else 0
    if heads and any(not count or heads % count for count in shared):
        raise InvalidArgumentError(f"{shapes}: the heads of k and of v must each divide the {heads} heads")
    return (*batch, heads), math.gcd(*(heads // count for count in shared)) if heads else 1


def _check_mask(mask: Array, scores: tuple[int, ...], *, exact: bool) -> Array:
    """A float64 mask is narrowed, unless the arithmetic is `exact`, in float64 too."""
    type = arrays.type_name(mask.dtype)
    if type not in ("bool", *FLOATS, "float64"):
        raise invalid(
            "the type of mask", type, "must be bool, where True lets a key be seen, or a float to add"
        )
    check_broadcasts("mask", mask, scores)
    if type != "float64" or exact:
        return mask
    # Broadcast axes stay unexpanded, and a finite value stays finite.
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    return np.where(np.isinf(mask), mask, np.clip(mask, -FLOAT32_MAX, FLOAT32_MAX)).astype(np.float32)
