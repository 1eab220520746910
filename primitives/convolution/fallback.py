"""Convolution in NumPy, for machines and types that have no kernel: one matrix product for each tap."""

from typing import Any

import numpy as np

from brgemm.arrays import Array, cast, rounded, type_name
from brgemm.isa.capabilities import BYTES
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.primitives.common.options import Options
from brgemm.primitives.convolution.checks import ConvolutionCall


def compute(call: ConvolutionCall, options: Options, result: Array) -> None:
    filters = call.filters
    slides = call.filters.slides
    axis = call.channel_axis
    floats = np.dtype(np.float64 if call.dtype == np.float64 else np.float32)
    working = np.dtype(np.float64) if filters.type in BYTES else floats  # which holds integer sums exactly
    outputs = call.shape[axis + 1 :]
    weights = cast(filters.unpacked(), working).reshape(filters.groups, -1, *filters.shape[1:])
    bias, scale = (
        None if x is None else x.reshape(-1, *[1] * len(slides)) for x in (filters.bias, filters.scale)
    )
    add = None if call.add is None else np.broadcast_to(call.add, call.shape)
    for image in np.ndindex(call.shape[:axis]):
        src = cast(call.src[image], working) - filters.src_zero_point
        padded = np.pad(src, [(0, 0), *((x.before, x.after) for x in slides)])
        sums: Array = np.zeros((*weights.shape[:2], np.prod(outputs)), working)
        for tap in np.ndindex(filters.shape[2:]):
            window: Any = (
                slice(i * x.dilation, i * x.dilation + count * x.stride, x.stride)
                for i, x, count in zip(tap, slides, outputs, strict=True)
            )
            shifted = padded[(..., *window)].reshape(filters.groups, filters.shape[1], -1)
            sums += np.ascontiguousarray(weights[(..., *tap)]) @ shifted
        y = sums.reshape(-1, *outputs) + (0 if bias is None else bias)
        if call.dtype != np.int32:
            residual = {} if add is None else {"old" if call.add_first else "add": cast(add[image], floats)}
            y = post_ops(cast(y, floats), activations.split(options.activation), scale=scale, **residual)
        result[image] = rounded(y, type_name(call.dtype), options.out_zero_point)
