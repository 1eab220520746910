"""Norms, softmax, activations, sums and products of elements, on the row routines."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from brgemm.arrays import Array
from brgemm.frontends.torch import threads
from brgemm.frontends.torch.operands import PLAIN, new, read
from brgemm.frontends.torch.rows import Rows
from brgemm.frontends.torch.sites import Declined, Site
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu, split
from brgemm.tensors import borrow

Call = tuple[Any, Activation, bool]  # an input, an activation, and whether it is applied in place
LEAST_ELEMENTS = 1 << 13  # for a sum or a copy. PyTorch's scalar loop is quicker than our call on fewer
# Their checks cost too much for every call.
_leaky_relu, _clamp = functools.lru_cache(LeakyRelu), functools.lru_cache(Clamp)


@functools.lru_cache(256)
def _shared(
    operation: Activation, eps: float, weight_offset: float, count: int, named: str | None, _: str
) -> Rows:
    """All sites share one, so that it is learnt once. The last argument is what `named` stood for."""
    return Rows(operation, eps=eps, weight_offset=weight_offset, threads=count, target=named)


def rows_for(site: Site, operation: Activation, eps: float = 0, weight_offset: float = 0) -> Rows:
    return _shared(operation, eps, weight_offset, threads.count(site), site.settings.target, site.target.name)


def _norm(
    site: Site, rows: Rows, input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    src = read(input)
    scale, shift = None if weight is None else read(weight), None if bias is None else read(bias)
    if not shape or src.shape[-len(shape) :] != tuple(shape):
        raise Declined("its shapes do not match")
    if not src.flags.c_contiguous:
        src = read(input := input.contiguous())
    result, out = new(src.shape, input.dtype)
    if len(shape) > 1:
        if any(x is not None and x.shape != tuple(shape) for x in (scale, shift)):
            raise Declined("its shapes do not match")
        src, out = (x.reshape(-1, math.prod(shape)) for x in (src, out))
        scale, shift = (None if x is None else x.reshape(-1) for x in (scale, shift))
    rows(src, scale, shift, out)
    site.note(rows.operation)
    return result


def layer_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = False,
) -> Tensor:
    return _norm(site, rows_for(site, "layer_norm", eps), input, normalized_shape, weight, bias)


def rms_norm(
    site: Site, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        if input.dtype is not torch.float32:
            raise Declined("its default eps, in 16 bits, depends on the version of PyTorch")
        eps = torch.finfo(torch.float32).eps
    return _norm(site, rows_for(site, "rms_norm", eps), input, normalized_shape, weight, None)


def softmax(
    site: Site, input: Tensor, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 0
) -> Tensor:
    if dim not in (-1, input.ndim - 1):
        raise Declined("it is not along the last axis")
    read(input)
    input = input.contiguous() if dtype is None else input.to(dtype).contiguous()
    return _each(site, rows_for(site, "softmax"), input)


def _each(site: Site, rows: Rows, input: Tensor, other: Any = None) -> Tensor:
    """The result has the layout of the input, as PyTorch's has. `other` is a number, or laid out the same."""
    src = read(input)
    if src.flags.c_contiguous:
        result, out = new(src.shape, input.dtype)
    else:
        result = torch.empty_like(input)
        order = sorted(range(src.ndim), key=result.stride, reverse=True)
        src, out = read(dense := input.permute(order).contiguous()), read(result).transpose(order)
        other = other if other is None or not other.ndim else other.transpose(order)
        input = dense  # which keeps a copy alive
    rows(src, other, None, out)
    site.note(rows.operation)
    return result


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _copy(to: Array, source: Array) -> None:
    """NumPy moves whole rows, where PyTorch's scalar code takes some fifteen cycles for each element."""
    np.copyto(_bits(to), _bits(source))


def _overwrite(input: Tensor, result: Tensor) -> Tensor:
    if not input.is_contiguous() or input.is_inference() != torch.is_inference_mode_enabled():
        return input.copy_(result)
    _copy(borrow(input), borrow(result))
    increment_version(input)
    return input


def contiguous(site: Site, input: Tensor) -> Tensor | None:
    if input.is_contiguous():
        return input
    if input.stride(-1) != 1:
        return None
    source = read(input)
    result, out = new(source.shape, input.dtype)
    _copy(out, source)
    return result


def concatenate(site: Site, tensors: Any, dim: int = 0) -> Tensor | None:
    """A KV cache is copied like this for every token."""
    parts = [read(tensor) for tensor in tensors]
    first, dtype = parts[0], tensors[0].dtype
    alike = all(x.dtype is first.dtype and x.strides[-1:] == (x.itemsize,) for x in parts)
    if not (alike and first.flags.c_contiguous and -first.ndim <= dim < first.ndim):
        return None  # PyTorch may promote the type, or choose another layout
    shape = list(first.shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors if tensor.ndim == first.ndim)
    result, out = new(tuple(shape), dtype)
    np.concatenate([_bits(x) for x in parts], dim, _bits(out))
    return result


def batch_norm(
    site: Site,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    src = read(input)
    if training or input.dtype is not torch.float32 or src.ndim < 3 or not src.flags.c_contiguous:
        raise Declined("it is taken only out of training, on float32 with the channels first")
    given = [None if x is None else read(x) for x in (running_mean, running_var, weight, bias)]
    if any(x is not None and (x.shape, x.dtype) != (src.shape[1:2], src.dtype) for x in given):
        raise Declined("its shapes or types do not match")
    mean, variance, gain, offset = given
    if mean is None or variance is None:
        raise Declined("it has no running statistics")
    with np.errstate(all="ignore"):
        scale = (1 if gain is None else gain) / np.sqrt(variance + np.float32(eps))
        shift = (0 if offset is None else offset) - mean * scale
    result, out = new(src.shape, input.dtype)
    planes = *src.shape[:2], -1
    rows_for(site, "scale_rows")(src.reshape(planes), scale, shift, out.reshape(planes))
    site.note("batch_norm")
    return result


def _plain(activation: str, *, inplace: bool = False) -> Callable[..., Call]:
    return lambda input, inplace=inplace: (input, activation, inplace)


def _gelu(input: Any, approximate: str = "none") -> Call:
    if approximate not in ("none", "tanh"):
        raise Declined("it is an unknown GELU")
    return input, "gelu" if approximate == "none" else "gelu_tanh", False


def _leaky(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Call:
    return input, _leaky_relu(*_numbers(negative_slope)), inplace


def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Call:
    return input, _clamp(*_numbers(min_val, max_val)), inplace


# For each of PyTorch's functions by its name, what reads its arguments.
ACTIVATIONS: dict[str, Callable[..., Call]] = {
    **{name: _plain(name) for name in ("relu", "silu", "sigmoid", "tanh")},
    "relu_": _plain("relu", inplace=True),
    "gelu": _gelu,
    "leaky_relu": _leaky,
    "hardtanh": _hardtanh,
    "relu6": lambda input, inplace=False: _hardtanh(input, 0, 6, inplace),
}


KINDS = {"relu_": "relu", "hardtanh": "clamp", "relu6": "clamp"}  # of record, where that is not the name
# The kind of record for each of PyTorch's modules that calls for a row routine.
MODULES = {
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    nn.BatchNorm2d: "batch_norm",
    nn.Softmax: "softmax",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.GELU: "gelu",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardtanh: "clamp",
    nn.ReLU6: "clamp",
}


def activation(name: str) -> Callable[..., Tensor]:
    """The operation for one of ACTIVATIONS."""

    def run(site: Site, *args: Any, **kwargs: Any) -> Tensor:
        input, which, inplace = ACTIVATIONS[name](*args, **kwargs)
        result = _each(site, rows_for(site, which), input)
        return _overwrite(input, result) if inplace else result

    return run


def name_of(operation: Activation) -> str:
    """The kind of record for one of the row routines' operations."""
    return split(operation)[0]


def _numbers(*settings: object) -> tuple[Any, ...]:
    if not all(type(setting) in (int, float) for setting in settings):
        raise Declined("its settings are not plain numbers")
    return settings


def binary(operation: str, *, inplace: bool = False) -> Callable[..., Tensor | None]:
    """The operation for "add" or "multiply". Odd cases are too many to report, so it gives None."""

    def run(site: Site, input: Any, other: Any) -> Tensor | None:
        if type(other) in (int, float) and input.dtype is torch.float32:
            with np.errstate(over="ignore"):
                second = np.array(other, np.float32)
        elif type(other) in PLAIN and other.dtype is input.dtype and input.is_floating_point():
            second = read(other)
            if second.shape != input.shape or (inplace and np.may_share_memory(read(input), second)):
                return None
        else:
            return None
        result = _each(site, rows_for(site, operation), input, second)
        return _overwrite(input, result) if inplace else result

    return run
