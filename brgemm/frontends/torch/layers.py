"""The layers that stand for views of parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from brgemm.errors import UnsupportedError
from brgemm.frontends.torch.operands import FLOAT_TYPES, read
from brgemm.frontends.torch.records import CONVOLUTION, PRODUCT, Declined, Settings, describe
from brgemm.isa.capabilities import way_for
from brgemm.primitives.convolution.layer import Convolution
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.runtime import selection

Layer: TypeAlias = InnerProduct | Convolution


def per_axis(axes: int, given: Any) -> tuple[Any, ...]:
    """From one setting for all axes, or one for each."""
    settings = tuple(given) if isinstance(given, tuple | list) else (given,)
    return settings * axes if len(settings) == 1 else settings


class Window(NamedTuple):
    """A convolution's arguments, each with a number for every axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...] | str  # or "same"
    dilation: tuple[int, ...]
    groups: int
    gains: bytes = b""  # a float32 for each output channel, which is folded into its weights

    @classmethod
    def of(cls, axes: int, stride: Any, padding: Any, dilation: Any, groups: int) -> Self:
        if padding != "same":
            padding = per_axis(axes, 0 if padding == "valid" else padding)
        return cls(per_axis(axes, stride), padding, per_axis(axes, dilation), groups)

    def result_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> Sequence[int]:
        if isinstance(self.padding, str):
            return sizes
        axes = zip(sizes, kernel, self.stride, self.padding, self.dilation, strict=True)
        return [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]


class Recipe(NamedTuple):
    """Where in a storage some weights lie, OC first, and how they are packed."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    window: Window | None
    settings: Settings

    @classmethod
    def of(cls, view: Tensor, role: bool | Window, settings: Settings) -> Self:
        """`role` is a convolution's window, or whether a matrix is (IC, OC)."""
        order = slice(None, None, -1 if role is True else 1)
        window = role if isinstance(role, Window) else None
        if window:
            settings = Settings(settings.target)  # a convolution is never quantised
        shape = tuple(view.shape)[order]
        strides = view.stride()[order]
        return cls(shape, strides, int(view.storage_offset()), view.dtype, window, settings)

    @property
    def kind(self) -> str:
        return CONVOLUTION if self.window else PRODUCT

    def locate(self, source: Tensor) -> Tensor:
        """The weights, in the storage of `source`."""
        if source.dtype is not self.dtype:
            raise Declined("its weight is viewed as another type")
        return source.detach().as_strided(self.shape, self.strides, self.offset)

    def pack(self, source: Tensor) -> Layer:
        """Raises Declined if no kernel would run the layer."""
        settings = self.settings
        weights = read(self.locate(source))
        if self.window:
            name = describe(self.dtype)
            try:
                way_for(selection.resolve(settings.target), name, name)
            except UnsupportedError as error:
                raise Declined(str(error)) from error
            window = self.window._asdict()
            if gains := window.pop("gains"):
                weights = (weights.T * np.frombuffer(gains, np.float32)).T
            return Convolution(weights, **window, target=settings.target)
        layer = InnerProduct(
            weights, target=settings.target, quantize=settings.quantize, compute=settings.compute
        )
        plan = layer.explain(np.zeros((1, self.shape[1]), FLOAT_TYPES[self.dtype]))
        if plan.impl == "numpy":
            raise Declined(plan.declined["packed"])
        return layer

    def describe(self) -> str:
        oc, ic, *kernel = self.shape
        if self.window:
            size = "x".join(map(str, kernel))
            return describe(f"{size} convolution, {ic * self.window.groups} -> {oc}", self.dtype)
        quantize, compute = self.settings.quantize, self.settings.compute
        return describe(
            f"{ic} -> {oc}", self.dtype, quantize and f"{quantize} weights", compute and f"{compute} compute"
        )
