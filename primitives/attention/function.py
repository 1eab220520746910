"""`attention` and `explain_attention`."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from os import environ
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy import ndarray

from brgemm import arrays, log
from brgemm.arrays import AnyTensor, Array, ArrayLike, Tensor
from brgemm.jit import cache
from brgemm.kernels.drivers.attention import FEATURES, POSITIONS, Operands
from brgemm.primitives.attention import fallback
from brgemm.primitives.attention.checks import Call, Problem, check_call, query_class
from brgemm.primitives.attention.plan import KeyClass, Schedule, key_classes
from brgemm.primitives.common import strips as staged
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.strips import Explanation
from brgemm.runtime import cpus
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job, run_fresh
from brgemm.runtime.shortcuts import NONE, Shortcuts, Variation
from brgemm.tables import remember
from brgemm.tensors import borrow, torch_of

DECODING_QUERIES = 16  # the most in a step, with speculation

# What os.environ keeps its bytes in. Its own `get` takes a tenth of a small call.
_environment: dict[bytes, bytes] = vars(environ)["_data"]
_shortcuts: dict[Hashable, Shortcuts] = {}
_jobs: dict[Hashable, Job | Fallback] = {}


class Keywords(TypedDict, total=False):
    """The keyword arguments of `attention`."""

    causal: bool
    scale: float | None
    out: ArrayLike | None
    threads: int | None
    target: str | None
    impl: str | None


@overload
def attention(  # type: ignore[overload-overlap]
    q: AnyTensor, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> AnyTensor: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> Array: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Array | Tensor:
    """`softmax(q @ k.T * scale + mask) @ v`, as PyTorch's `scaled_dot_product_attention` with `enable_gqa`.

    Args:
        q: (..., heads, queries, depth). An array of any layout, a CPU tensor or a list, as k and v may be.
        k: (..., KV heads, keys, depth). Each of its heads serves the next `heads / KV heads` of q's.
        v: (..., KV heads, keys, value depth).
        mask: Broadcasts to (..., heads, queries, keys). Either bool, where True lets a query see a key, or
            floats to add to the scores. A query that sees no key gives zeros.
        causal: Query i sees only keys 0 to i, whatever the mask lets it see.
        scale: By default 1 / sqrt(depth).
        out: Takes the result: (..., heads, queries, value depth), in q's type. It may overlap an input.
        threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.

    Returns:
        `out` if it is given, a tensor if `q` is one, and otherwise an ndarray.
    """
    given = out, q, k, v, mask  # the driver's Operands
    where = _environment.get(b"BRGEMM_TARGET") if target is None else target
    key: Any = causal, scale, threads, type(threads), where, impl
    try:
        known = _shortcuts.get(key, NONE)
    except TypeError:  # an unhashable option, which the checks will name
        key, known = None, NONE
    result: Any = known.run(given) if type(q) is ndarray else None
    if result is not None or (result := _on_tensors(known, *given)) is not None:
        return result  # type: ignore[no-any-return]

    options = staged.check_options(target=target, threads=threads, impl=impl)
    call = check_call(q, k, v, mask, causal=causal, scale=scale, out=out)
    result = _execute(call, options)
    if key and (learnt := _learn(known, given, call, result, options)):
        remember(_shortcuts, key, learnt)
    return arrays.returned(result, like=q, out=out)


def _on_tensors(known: Shortcuts, out: Any, q: Any, k: Any, v: Any, mask: Any) -> Any:
    """The result by a shortcut, when some operands are tensors; or None."""
    if known is NONE:
        return None
    with suppress(AttributeError, IndexError, TypeError, RuntimeError):  # one is not a plain tensor
        if out is None and torch_of(q):
            out = q.new_empty((*q.shape[:FEATURES], v.shape[FEATURES]))
        views = tuple([x if x is None or type(x) is ndarray else borrow(x) for x in (out, q, k, v, mask)])
        result = known.run(views)
        return result if out is None or result is None else out
    return None


def _classes(call: Call, options: Options) -> list[KeyClass]:
    """The call's own class of key counts; and if it may be a step of decoding, all the later ones."""
    if not options.target.isa.arch:
        return [KeyClass(range(call.keys, call.keys + 1), threads=1)]
    classes = key_classes(call.problem, options.target, cpus.available(options.threads))
    most_keys = call.problem.queries if call.is_square else call.keys
    later = [keys for keys in classes if keys.counts.stop > most_keys]
    return later if call.queries <= DECODING_QUERIES and not call.is_square else later[:1]


def _job(problem: Problem, options: Options, keys: KeyClass) -> Job | Fallback:
    key = problem, options, keys, cpus.available(options.threads)
    if found := _jobs.get(key):
        return found
    job = staged.with_kernels(
        options, problem.types, lambda way: Schedule(problem, options.target, keys).job(way, options.threads)
    )
    how = f"numpy, {job.reason}" if isinstance(job, Fallback) else f"jit, {job.work.threads} threads"
    log.info("attention of %s, from %s keys on %s: %s", problem, keys.counts.start, options.target.name, how)
    return remember(_jobs, key, job)


def _own_job(call: Call, options: Options) -> Job | Fallback:
    return _job(call.problem, options, _classes(call, options)[0])


def _is_empty(call: Call) -> bool:
    return not call.keys or 0 in call.shape


def _writable(out: Array) -> bool:
    return arrays.has_rows(out) and staged.kernels_can_write(out)


def _execute(call: Call, options: Options) -> Array:
    """The result, which is `call.out` if there is one."""
    out, operands = call.out, Operands(call.out, call.q, call.k, call.v, call.mask)
    if _is_empty(call):
        result = np.zeros(call.shape, call.q.dtype)
    else:
        if (
            out is not None
            and _writable(out)
            and isinstance(job := _own_job(call, options), Job)
            and job(operands)
        ):
            return out
        result = np.empty(call.shape, call.q.dtype)
        multiply_adds = call.problem.multiply_adds_a_key * call.keys
        if not run_fresh(partial(_own_job, call, options), operands._replace(out=result), multiply_adds):
            fallback.compute(call, result)
    if out is None:
        return result
    out[...] = result
    return out


def _learn(
    known: Shortcuts, given: tuple[Any, ...], call: Call, result: Array, options: Options
) -> Shortcuts | None:
    """`known` with shortcuts for this call and those like it, if the caller's own arrays will do."""
    inputs = call.q, call.k, call.v, call.mask
    operands = staged.shortcut_operands(given, (call.out, *inputs))
    if _is_empty(call) or not operands or not _writable(result):
        return None
    if any(x is not None and np.may_share_memory(result, x) for x in inputs):
        return None
    sample = result.view(given[1].dtype) if type(given[1]) is ndarray else result
    if torch_of(given[1]) and call.out is None:
        operands[0] = sample  # a repeated call makes a tensor, and passes that
    for keys in reversed(_classes(call, options)):
        job = _job(call.problem, options, keys)
        if not (isinstance(job, Job) and job.native):
            return None
        known = known.adding(job, operands, (), sample, _variation(call, keys))
    return known


def _variation(call: Call, keys: KeyClass) -> Variation:
    """Calls may differ in their number of keys, or if square in their length; and in most strides."""
    at, mask_shape = Operands(*range(len(Operands._fields))), () if call.mask is None else call.mask.shape
    varying, mask_axes = [at.k, at.v], [FEATURES]
    free = {(operand, -axis) for operand in at[1:] for axis in range(1, len(call.shape) + 1)}
    if call.is_square:
        varying, mask_axes = [at.out, at.q, at.k, at.v], [POSITIONS, FEATURES]
        free |= {(at.out, axis) for axis in range(-len(call.shape), FEATURES)}
    labels = {(operand, POSITIONS): 0 for operand in varying}
    labels |= {
        (at.mask, axis): 0 for axis in mask_axes if mask_shape[axis : axis + 1 or None] == (call.keys,)
    }
    return Variation(labels, query_class(call.queries) if call.is_square else keys.counts, free)


def explain_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Explanation:
    """How `attention` would run with the same arguments. Nothing is compiled or run.

    Args:
        q, k, v, mask, causal, scale, out, threads, target, impl: As for `attention`.
    """
    options = staged.check_options(target=target, threads=threads, impl=impl)
    call = check_call(q, k, v, mask, causal=causal, scale=scale, out=out)
    problem, name = f"{call.queries} queries, {call.keys} keys, {call.problem}", options.target.name
    if _is_empty(call):
        return Explanation(problem, "numpy", name, reason="a dimension is empty")

    def explained(_: object) -> Explanation:
        schedule = Schedule(call.problem, options.target, _classes(call, options)[0])
        cache.require(schedule.routines, options.target.isa)
        return Explanation(problem, "jit", name, schedule.threads, schedule.scratch, details=schedule.details)

    found = staged.with_kernels(options, call.problem.types, explained)
    return Explanation(problem, "numpy", name, reason=found.reason) if isinstance(found, Fallback) else found
