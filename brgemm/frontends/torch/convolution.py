"""`conv1d` and `conv2d`, where PyTorch is scalar."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from brgemm.frontends.torch import packed, threads
from brgemm.frontends.torch.layers import CONVOLUTION, Recipe, Window
from brgemm.frontends.torch.operands import new, read, read_bias
from brgemm.frontends.torch.sites import FASTER, Declined, Site

CHANNELS_LAST = (0, 2, 3, 1)


def convolve(
    axes: int,
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Along so many spatial `axes`."""
    if not site.scalar_peer:
        raise Declined(FASTER)
    src, shift = read(input), read_bias(bias, input)
    if weight.ndim != axes + 2 or weight.dtype is not input.dtype:
        raise Declined("its weight does not suit its input")
    window = Window.of(axes, stride, padding, dilation, groups)
    use = packed.find(site, weight, window)
    if use:
        layer = use.layer(site, shift)
    else:  # a computed weight, as under weight_norm. Packing it is little beside the convolution
        layer = Recipe.of(weight, window, site.settings).pack(weight)
        layer = layer.variant(bias=shift, threads=threads.count(site), activation=None)

    oc, *filter_shape = weight.shape
    shape = (*src.shape[: -axes - 1], oc, *window.result_sizes(src.shape[-axes:], filter_shape[1:]))
    last = src.ndim == weight.ndim == 4 and (_has_channels_last(input) or _has_channels_last(weight))
    result, out = new(shape, input.dtype, CHANNELS_LAST if last else None)
    layer(src, out)
    multiply_adds = out.size * math.prod(filter_shape)
    if use:
        use.record.ran = True
        use.record.taken += multiply_adds
    else:
        site.note(CONVOLUTION, multiply_adds)
    return result


def _has_channels_last(tensor: Tensor) -> bool:
    """PyTorch's own test, by which it lays out a result."""
    return tensor.stride(1) <= tensor.stride(3) and suggest_memory_format(tensor) is torch.channels_last
