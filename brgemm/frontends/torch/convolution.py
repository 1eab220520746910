"""`conv1d` and `conv2d`, where PyTorch is scalar."""

import math
from typing import Any

from torch import Tensor

from brgemm.frontends.torch import packed
from brgemm.frontends.torch.internals import has_channels_last
from brgemm.frontends.torch.layers import Window
from brgemm.frontends.torch.operands import new, read, read_beside
from brgemm.frontends.torch.records import FASTER, Declined, Site

CHANNELS_LAST = {4: (0, 2, 3, 1), 3: (1, 2, 0)}  # the order of the axes in memory, by their number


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
    src = read(input)
    shift = read_beside(bias, input, weight.shape[:1])
    if weight.ndim != axes + 2 or weight.dtype is not input.dtype:
        raise Declined("its weight does not suit its input")
    window = Window.of(axes, stride, padding, dilation, groups)
    use = packed.convolution(site, weight, window)
    oc, *filter_shape = weight.shape
    shape = (*src.shape[: -axes - 1], oc, *window.result_sizes(src.shape[-axes:], filter_shape[1:]))
    order = None
    if axes == 2 and (
        has_channels_last(input if src.ndim == 4 else input[None]) or has_channels_last(weight)
    ):
        order = CHANNELS_LAST[src.ndim]
    result, out = new(shape, input.dtype, order)
    use.layer(site, shift)(src, out)
    use.record.ran = True
    use.record.taken += out.size * math.prod(filter_shape)
    return result
