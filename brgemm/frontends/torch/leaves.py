"""A short way through PyTorch's own commonest layers, whose `forward` is one known call.

It gives what that call would give under the mode. Between small layers, the long way is most of the time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from brgemm.errors import BrgemmError
from brgemm.frontends.torch import packed
from brgemm.frontends.torch.internals import PARAMETERS, dual_level, is_transformed
from brgemm.frontends.torch.operands import FLOAT_TYPES, new, obstacle, read, read_beside
from brgemm.frontends.torch.records import Declined, Record, Site
from brgemm.primitives.rows.functions import layer_norm

# As they are before anyone patches them.
FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (nn.Linear, nn.LayerNorm, nn.Dropout)}


class _Ready(NamedTuple):
    """For a layer whose weights are as `version` says."""

    version: packed.Version
    settings: tuple[Any, ...]
    call: Callable[..., Any]  # takes src and out=
    types: Any  # that src may have: only `dtype`
    dtype: Any
    width: int  # of the result
    record: Record
    multiply_adds: int  # for each element of src


def run(module: nn.Module, site: Site, input: Any) -> Tensor | None:
    """None if the call must go the long way. No function mode may be on."""
    if type(input) is not Tensor or is_dynamo_compiling():
        return None
    if type(module) is nn.Dropout:
        return None if module.training or is_transformed() else input
    start = perf_counter()
    state = module.__dict__
    weight, bias = state[PARAMETERS].get("weight"), state[PARAMETERS].get("bias")
    if type(weight) is not nn.Parameter or "weight" in state or "bias" in state:  # as after pruning
        return None
    weights = [weight] if bias is None else [weight, bias]
    if is_grad_enabled() and any(x.requires_grad for x in weights):
        return None
    settings = get_num_threads(), dual_level(), bias is None, state.get("eps"), state.get("normalized_shape")
    try:
        ready = site.ready
        if ready is None or ready.settings != settings or not ready.version.holds(weights):
            if is_transformed():  # `holds` would have seen it, as it compares this thread's state too
                return None
            site.ready = None  # so that old packed weights go first
            ready = site.ready = _prepare(module, site, weights, settings)
        _, _, call, types, dtype, width, record, multiply_adds = ready
        src = read(input, types)
        result, out = new((*src.shape[:-1], width), dtype)
        call(src, out=out)
    except (Declined, BrgemmError):
        return None
    record.ran = True
    record.taken += src.size * multiply_adds
    site.usage.seconds_taken += perf_counter() - start
    return result


def _prepare(module: Any, site: Site, weights: Sequence[Tensor], settings: tuple[Any, ...]) -> _Ready:
    weight, bias = module.weight, module.bias
    is_norm = type(module) is nn.LayerNorm
    if (
        any(type(x) is not nn.Parameter or obstacle(x, "it") for x in weights)
        or weight.ndim != (1 if is_norm else 2)
        or (is_norm and not (site.scalar_peer and weight.shape == module.normalized_shape))
        or not (version := packed.Version(weights)).is_watched
    ):
        raise Declined("it is not the usual layer")
    width = len(weight)
    types = {weight.dtype: FLOAT_TYPES[weight.dtype]}
    shift = read_beside(bias, weight, (width,))
    if is_norm:
        call = partial(layer_norm, weight=read(weight), bias=shift, eps=module.eps, **site.options())
        record = site.record("layer_norm")
        record.what = "layer_norm"
        return _Ready(version, settings, call, types, weight.dtype, width, record, 0)
    if use := packed.find(site, weight, False):
        return _Ready(
            version, settings, use.layer(site, shift), types, weight.dtype, width, use.record, width
        )
    raise Declined("its weight is not packed")
