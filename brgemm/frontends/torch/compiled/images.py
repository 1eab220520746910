"""The lowerings of convolutions, batch norms, pooling, resizing and padding."""

import math
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from brgemm.frontends.torch import packed
from brgemm.frontends.torch.compiled.lowerings import Lowering, arithmetic, array, type_of
from brgemm.frontends.torch.layers import Window, per_axis
from brgemm.frontends.torch.operands import read
from brgemm.frontends.torch.records import Declined, Site
from brgemm.frontends.torch.rowwise import scale_and_shift
from brgemm.primitives.images import functions

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
RESIZE_MODES = {
    "nearest": "nearest",
    "nearest-exact": "nearest-exact",
    "linear": "linear",
    "bilinear": "linear",
}


def convolve(
    axes: int,
    site: Site,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    norm: tuple[Any, ...] = (),
) -> Any:
    """`norm` holds the arguments, after the input, of a batch norm that is folded into the weights."""
    type_of(input, weight, bias)
    if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None):
        raise Declined("its weight or its bias is computed")
    window = Window.of(axes, stride, padding, dilation, groups)
    shift = array(bias)
    if norm:
        if input.ndim != axes + 2:
            raise Declined("the batch norm is not along its channels")
        scale, offset = _statistics(input, *norm)
        window = window._replace(gains=scale.tobytes())
        shift = offset if shift is None else shift * scale + offset
    return packed.convolution(site, weight, window).layer(site, shift)(array(input))


def _statistics(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, Any]:
    """A batch norm's scale and shift, from its arguments."""
    if training or type_of(input, running_mean, running_var, weight, bias) != "float32":
        raise Declined("it is taken only out of training, in float32")
    gain, offset = (None if x is None else read(x) for x in (weight, bias))
    scale, shift = scale_and_shift(gain, offset, read(running_mean), read(running_var), eps)
    if not np.isfinite([scale, shift]).all():
        raise Declined("its statistics are not finite")
    return scale, shift


def batch_norm(site: Site, input: Any, *args: Any, **kwargs: Any) -> Any:
    scale, shift = (x.reshape(-1, *[1] * (input.ndim - 2)) for x in _statistics(input, *args, **kwargs))
    return arithmetic("add", site, arithmetic("multiply", site, input, scale), shift)


def max_pool(
    axes: int,
    site: Site,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        raise Declined("it gives indices")
    window = [per_axis(axes, x) for x in (kernel_size, stride or kernel_size, padding, dilation)]
    return functions.max_pool(array(input), *window, ceil_mode=ceil_mode, **site.options())


def average_pool(
    axes: int,
    site: Site,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override:
        raise Declined("it has a divisor of its own")
    kernel, steps, ends = (per_axis(axes, x) for x in (kernel_size, stride or kernel_size, padding))
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, **site.options()}
    return functions.average_pool(array(input), kernel, steps, ends, **options)


def adaptive_pool(
    mode: str, axes: int, site: Site, input: Any, output_size: Any, return_indices: bool = False
) -> Any:
    if return_indices:
        raise Declined("it gives indices")
    sizes = [new or old for new, old in zip(per_axis(axes, output_size), input.shape[-axes:], strict=True)]
    return functions.adaptive_pool(array(input), sizes, mode, **site.options())


def mean(site: Site, input: Any, dim: Any, keepdim: bool = False) -> Any:
    """Over an image's pixels, or over one axis that has others after it."""
    axes = sorted(axis % input.ndim for axis in per_axis(1, dim))
    if axes == [2, 3] and input.ndim == 4:
        pooled = adaptive_pool("average", 2, site, input, 1)
    elif len(axes) == 1 and axes[0] < input.ndim - 1:
        lines = array(input).reshape(math.prod(input.shape[: axes[0]]), input.shape[axes[0]], -1)
        pooled = adaptive_pool("average", 1, site, lines.swapaxes(1, 2), 1)
    else:
        raise Declined("it is not a pooling")
    sizes = enumerate(input.shape)
    return pooled.reshape(
        [1 if axis in axes else size for axis, size in sizes if keepdim or axis not in axes]
    )


def interpolate(
    site: Site,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if antialias or mode not in RESIZE_MODES:
        raise Declined("it is not nearest or linear resizing")
    axes = input.ndim - 2
    if size is None:
        scale_factor = per_axis(axes, scale_factor)
        size = [math.floor(old * ratio) for old, ratio in zip(input.shape[2:], scale_factor, strict=True)]
        axes_sizes = zip(input.shape[2:], size, scale_factor, strict=True)
        if any(new in (old, 2 * old) and new != old * ratio for old, new, ratio in axes_sizes):
            raise Declined("PyTorch's kernels differ on whether to round such a scale")
    by_scale = scale_factor is not None and not recompute_scale_factor
    options = {"scale": scale_factor} if by_scale else {"size": per_axis(axes, size)}
    options |= {"align_corners": bool(align_corners), **site.options()}
    return functions.resize(array(input), mode=RESIZE_MODES[mode], **options)


def pad(site: Site, input: Any, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    ends = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if len(ends) == 1 and input.ndim == 4:
        ends.insert(0, (0, 0))
    return functions.pad(array(input), ends, PAD_MODES[mode], 0 if value is None else value, **site.options())


IMAGES: dict[str, Lowering] = {"batch_norm": batch_norm, "mean": mean, "interpolate": interpolate, "pad": pad}
for count in (1, 2):
    IMAGES |= {
        f"conv{count}d": partial(convolve, count),
        f"max_pool{count}d": partial(max_pool, count),
        f"avg_pool{count}d": partial(average_pool, count),
        f"adaptive_avg_pool{count}d": partial(adaptive_pool, "average", count),
        f"adaptive_max_pool{count}d": partial(adaptive_pool, "max", count),
    }
