"""A case: the operands and settings of one call, as the command line gives them."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import brgemm
from brgemm import arrays
from brgemm.arrays import Array
from brgemm.cli.benchdnn import Shape
from brgemm.cli.options import parse_activation
from brgemm.errors import InvalidArgumentError, choice
from brgemm.isa.capabilities import BYTES, FLOATS
from brgemm.isa.elements import element
from brgemm.primitives.gemm.plan import Plan

TYPES = (*FLOATS, "float64", *BYTES, "int16")
BYTES_AN_ELEMENT = 32  # an operand, its packed copy, and the float64 copies that check the result


@dataclass(frozen=True)
class Case:
    src: Array
    wei: Array
    bias: Array | None
    settings: dict[str, Any]  # those that `inner_product` and `InnerProduct` share
    quantize: str | None
    layer: bool
    compute: str | None = None

    def prepare(self) -> tuple[Callable[[], Array], Plan]:
        """The call, ready to make, and its plan."""
        if self.layer:
            layer = brgemm.InnerProduct(
                self.wei, self.bias, quantize=self.quantize, compute=self.compute, **self.settings
            )
            return partial(layer, self.src), layer.explain(self.src)
        operands = self.src, self.wei, self.bias
        plan = brgemm.explain(*operands, **self.settings)
        return partial(brgemm.inner_product, *operands, **self.settings), plan


def require_memory(shape: Shape) -> None:
    mb, ic, oc = shape
    needed = BYTES_AN_ELEMENT * (mb * ic + oc * ic + 2 * mb * oc)
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InvalidArgumentError(
            f"{shape} needs about {needed / 2**30:.1f} GiB, and this machine has {present / 2**30:.1f}"
        )


def from_arrays(args: Namespace, src: Array, wei: Array, bias: Array | None) -> Case:
    settings = {name: getattr(args, name) for name in ("target", "threads", "impl", "out_dtype")}
    settings["activation"] = parse_activation(args.activation)
    out = arrays.parse_type("--out-dtype", args.out_dtype) if args.out_dtype else "int32"
    if element(wei.dtype.name).is_integer and out not in ("int32", "int64"):
        # Such a result needs a scale. This one spreads random sums over the range of a byte.
        settings["scale"] = 1 / (128 * max(1, wei[:1].size) ** 0.5)
    wei = np.asfortranarray(wei) if args.transposed else wei
    layer = args.layer or args.quantize is not None or args.compute is not None
    return Case(src, wei, bias, settings, args.quantize, layer, args.compute)


def from_shape(args: Namespace, shape: Shape) -> Case:
    """With random operands, the same each time."""
    require_memory(shape)
    generator = np.random.default_rng(0)

    def draw(type: str, *size: int) -> Array:
        if element(type).is_integer:
            width = element(type).size
            return generator.integers(256**width, size=size, dtype=f"u{width}").view(type)
        return arrays.cast(generator.standard_normal(size, np.float32), arrays.dtype_of(type))

    src = _type("--dtype", args.dtype, "float32")
    wei = _type("--wei-dtype", args.wei_dtype, src)
    bias = draw("int8", shape.oc).astype(np.int32) if element(src).is_integer else draw("float32", shape.oc)
    return from_arrays(args, draw(src, shape.mb, shape.ic), draw(wei, shape.oc, shape.ic), bias)


def _type(option: str, text: str | None, default: str) -> str:
    return default if text is None else choice(option, arrays.parse_type(option, text), TYPES)
