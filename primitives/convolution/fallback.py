"""Convolution in NumPy, for machines and types that have no kernel: one matrix product for each tap."""

from typing import Any

import numpy as np

from brgemm.arrays import Array, cast
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.primitives.convolution.checks import ConvolutionCall


def compute(call: ConvolutionCall, activation: Activation, result: Array) -> None:
    filters, slides = call.filters, call.filters.slides
    axis = call.channel_axis
    working = np.dtype(np.float64 if call.dtype == np.float64 else np.float32)
    outputs = call.shape[axis + 1 :]
    weights = cast(filters.unpacked(), working).reshape(filters.groups, -1, *filters.shape[1:])
    bias = None if filters.bias is None else filters.bias.reshape(-1, *[1] * len(slides))
    add = None if call.add is None else np.broadcast_to(call.add, call.shape)
    for image in np.ndindex(call.shape[:axis]):
        padded = np.pad(cast(call.src[image], working), [(0, 0), *((x.before, x.after) for x in slides)])
        sums = np.zeros((*weights.shape[:2], np.prod(outputs)), working)
        for tap in np.ndindex(filters.shape[2:]):
            window: Any = (
                slice(i * x.dilation, i * x.dilation + count * x.stride, x.stride)
                for i, x, count in zip(tap, slides, outputs, strict=True)
            )
            shifted = padded[(..., *window)].reshape(filters.groups, filters.shape[1], -1)
            sums += np.ascontiguousarray(weights[(..., *tap)]) @ shifted
        residual = None if add is None else cast(add[image], working)
        y = post_ops(sums.reshape(-1, *outputs), activations.split(activation), bias=bias, add=residual)
        result[image] = cast(y, call.dtype)
