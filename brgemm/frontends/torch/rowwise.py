"""Norms, softmax, activations, arithmetic and copies, where PyTorch is scalar."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from brgemm.arrays import Array
from brgemm.frontends.torch.operands import new, new_like, read, read_beside
from brgemm.frontends.torch.records import Declined, Site
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu
from brgemm.primitives.rows import functions
from brgemm.tensors import borrow

LEAST_ELEMENTS = 1 << 13  # for a sum or a copy. PyTorch's scalar loop is quicker than our call on fewer
# Their checks cost too much for every call.
_leaky_relu = functools.lru_cache(LeakyRelu)
_clamp = functools.lru_cache(Clamp)


def _named(name: str) -> Callable[[], Activation]:
    return lambda: name


# For each of PyTorch's functions by its name: the activation, from the arguments after the input.
ACTIVATIONS: dict[str, Any] = {
    **{name: _named(name) for name in ("relu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid")},
    "gelu": lambda approximate="none": {"none": "gelu", "tanh": "gelu_tanh"}[approximate],
    "leaky_relu": lambda negative_slope=0.01: _leaky_relu(*_numbers(negative_slope)),
    "hardtanh": lambda min_val=-1.0, max_val=1.0: _clamp(*_numbers(min_val, max_val)),
    "relu6": lambda: _clamp(0, 6),
}


def _numbers(*settings: object) -> tuple[Any, ...]:
    if not all(type(setting) in (int, float) for setting in settings):
        raise Declined("its settings are not plain numbers")
    return settings


def activation(name: str, *, inplace: bool = False) -> Callable[..., Tensor]:
    """The operation for one of ACTIVATIONS."""

    def run(site: Site, input: Tensor, *args: Any, inplace: bool = inplace, **kwargs: Any) -> Tensor:
        src = read(input)
        which = ACTIVATIONS[name](*args, **kwargs)
        result, out = new_like(input)
        functions.activate(src, which, out=out, **site.options())
        site.note(name)
        return _overwrite(site, input, result) if inplace else result

    return run


def binary(name: str, *, inplace: bool = False) -> Callable[..., Tensor | None]:
    """The operation for "add" or "multiply". Odd cases are too many to report, so it gives None."""

    def run(site: Site, input: Tensor, other: Any) -> Tensor | None:
        if not input.is_floating_point() or 0 in input.stride():  # then `other` has a say in the layout
            return None
        if type(other) in (int, float) and input.dtype is torch.float32:
            with np.errstate(over="ignore"):
                right = np.array(other, np.float32)
        elif other.dtype is input.dtype and other.numel() <= input.numel():
            right = read(other)
        else:
            return None
        left = read(input)
        if inplace and np.may_share_memory(left, right):
            return None
        result, out = new_like(input)
        functions.combine(name, left, right, out=out, **site.options())
        site.note(name)
        return _overwrite(site, input, result) if inplace else result

    return run


def layer_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = False,
) -> Tensor:
    return _norm(site, functions.layer_norm, input, normalized_shape, eps, weight, bias)


def rms_norm(
    site: Site, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if not input.is_contiguous() and not torch.empty_like(input).is_contiguous():
        raise Declined("the layout of its result depends on the version of PyTorch")
    if eps is None and input.dtype is not torch.float32:
        raise Declined("its default eps, in 16 bits, depends on the version of PyTorch")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(site, functions.rms_norm, input, normalized_shape, eps, weight)


def _norm(site: Site, norm: Any, input: Tensor, shape: Any, eps: float, *parameters: Tensor | None) -> Tensor:
    src, shape = read(input), tuple(shape)
    vectors = [read_beside(parameter, input, shape) for parameter in parameters]
    if not shape or src.shape[-len(shape) :] != shape:
        raise Declined("its shapes do not match")
    result, out = new(src.shape, input.dtype)
    rows, out, *vectors = over_last_axes(len(shape), src, out, *vectors)
    norm(rows, *vectors, eps, out=out, **site.options())
    site.note(norm.__name__)
    return result


def over_last_axes(count: int, *operands: Any) -> Sequence[Any]:
    """With so many last axes merged into one."""
    return (
        operands if count == 1 else [x if x is None else x.reshape(*x.shape[:-count], -1) for x in operands]
    )


def softmax(
    site: Site, input: Tensor, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 0
) -> Tensor:
    if dim not in (-1, input.ndim - 1):
        raise Declined("it is not along the last axis")
    input = input if dtype is None else input.to(dtype)
    src = read(input)
    result, out = new(src.shape, input.dtype)
    functions.softmax(src, out=out, **site.options())
    site.note("softmax")
    return result


def scale_and_shift(gain: Any, offset: Any, mean: Any, variance: Any, eps: float) -> tuple[Array, Array]:
    """What a batch norm does to each channel."""
    with np.errstate(all="ignore"):
        scale = (1 if gain is None else gain) / np.sqrt(variance + np.float32(eps))
        return scale, (0 if offset is None else offset) - mean * scale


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
    gain, offset, mean, variance = (
        read_beside(x, input, src.shape[1:2]) for x in (weight, bias, running_mean, running_var)
    )
    scale, shift = scale_and_shift(gain, offset, mean, variance, eps)
    result, out = new(src.shape, input.dtype)
    planes = *src.shape[:2], -1
    scaled = functions.combine("multiply", src.reshape(planes), scale[:, None], **site.options())
    functions.combine("add", scaled, shift[:, None], out=out.reshape(planes), **site.options())
    site.note("batch_norm")
    return result


def _overwrite(site: Site, input: Tensor, result: Tensor) -> Tensor:
    if not input.is_contiguous() or input.is_inference() != torch.is_inference_mode_enabled():
        return input.copy_(result)
    functions.copy(read(result), out=borrow(input), **site.options())
    increment_version(input)
    return input


def contiguous(site: Site, input: Tensor) -> Tensor | None:
    if input.stride(-1) != 1:
        return None
    source = read(input)
    result, out = new(source.shape, input.dtype)
    functions.copy(source, out=out, **site.options())
    return result


def concatenate(site: Site, tensors: Any, dim: int = 0) -> Tensor | None:
    """A KV cache grows like this for every token. NumPy copies it, as a kernel would be planned each time."""
    parts = [read(tensor) for tensor in tensors]
    first = parts[0]
    alike = all(x.dtype is first.dtype and x.strides[-1:] == (x.itemsize,) for x in parts)
    if not (alike and first.flags.c_contiguous):
        return None  # PyTorch may promote the type, or choose another layout
    shape = list(first.shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    result, out = new(tuple(shape), tensors[0].dtype)
    bits = f"u{out.itemsize}"
    np.concatenate([x.view(bits) for x in parts], dim, out.view(bits))
    return result
