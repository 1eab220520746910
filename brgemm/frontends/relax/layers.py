"""The patterns with constant weights: a product or a convolution, then a bias, then an activation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.relax.block import Block, Call, Expr, Match, float_type, same, sizes
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu

# Those that only Relax has. The others are in `spellings`.
ACTIVATIONS: dict[str, Callable[[Call], Activation]] = {
    "nn.gelu": lambda _: "gelu",
    "nn.gelu_tanh": lambda _: "gelu_tanh",
    "nn.silu": lambda _: "silu",
    "nn.leakyrelu": lambda call: LeakyRelu(call.attrs.alpha or np.nan),  # with 0, TVM turns -inf into NaN
    "clip": lambda call: Clamp(*(getattr(bound, "value", np.nan) for bound in call.args[1:])),
}


def product(block: Block, call: Call) -> Match:
    src, right = call.args
    # PyTorch's importer repeats the weights for each matrix of src.
    if repeated := block.made_by(right, "broadcast_to"):
        is_matrix = same(sizes(repeated.args[0]), sizes(right)[-2:])
        right = repeated.args[0] if is_matrix and same(sizes(src)[:-1], sizes(call.result)[:-1]) else right
    weights = _weights(block, right)
    dtype = float_type(call.result, src, right)
    if weights.ndim != 2:
        raise UnsupportedError(f"its weights are {weights.ndim}-D")
    what = f"matmul, {weights.shape[0]} -> {weights.shape[1]}, {dtype}"
    return _with_epilogue(block, Match(call.result, what, "product", {}, [src], [weights.T]), axis=-1)


def convolution(block: Block, call: Call) -> Match:
    attrs = call.attrs
    weights = _weights(block, call.args[1])
    dtype = float_type(call.result, *call.args)
    if not np.isfinite(weights).all():  # TVM multiplies the padding by them
        raise UnsupportedError("its weights are not all finite")
    rank = len(attrs.strides)

    def axes(layout: str, leading: str) -> list[int]:
        wanted = leading + "HW"[-rank:]
        if sorted(layout) != sorted(wanted):
            raise UnsupportedError(f"its layout is {layout}")
        return [layout.index(letter) for letter in wanted]

    weights = weights.transpose(axes(attrs.kernel_layout, "OI"))
    padding = list(attrs.padding)
    options: dict[str, Any] = {
        "stride": list(attrs.strides),
        "padding": list(zip(padding[:rank], padding[rank:], strict=True)),
        "dilation": list(attrs.dilation),
        "groups": attrs.groups,
        "src_axes": axes(attrs.data_layout, "NC"),
        "out_axes": axes(attrs.out_layout, "NC"),
    }
    oc, group_ic, *window = weights.shape
    what = f"conv{rank}d, {group_ic * attrs.groups} -> {oc}, {' x '.join(map(str, window))}, {dtype}"
    match = Match(call.result, what, "convolution", options, [call.args[0]], [weights])
    return _with_epilogue(block, match, axis=options["out_axes"][1] - weights.ndim)


def _weights(block: Block, expr: Expr) -> Array:
    if (weights := block.constant(expr)) is None:
        raise UnsupportedError("it has no constant weights")
    return weights


def _with_epilogue(block: Block, match: Match, axis: int) -> Match:
    """With the bias along this negative axis, and then the activation, if they alone read the result."""
    readers = block.readers(match.result)
    oc = len(match.constants[0])
    if readers.keys() == {"add"}:
        a, b = readers["add"].args
        bias = block.constant(b if a.same_as(match.result) else a)
        if bias is not None and (
            bias.size == 1 or (bias.ndim >= -axis and bias.size == bias.shape[axis] == oc)
        ):
            match.constants.append(np.broadcast_to(bias.ravel(), oc))
            match.result = readers["add"].result
            match.fusions.append("bias")
    activation, match.result = _activation(block, match.result)
    match.options["activation"] = activations.split(activation)
    if activation:
        match.fusions.append(str(activation))
    return match


def _activation(block: Block, x: Expr) -> tuple[Activation, Expr]:
    """The activation that alone reads `x`, and its result."""
    if (spelling := block.activations.get(x)) and same(spelling.nodes[-1].ty, x.ty):
        return spelling.activation, spelling.nodes[-1]
    readers = block.readers(x)
    if len(readers) == 1 and (call := next(iter(readers.values()))).operator in ACTIVATIONS:
        with suppress(InvalidArgumentError):  # parameters that are symbols, NaN or crossed
            return ACTIVATIONS[call.operator](call), call.result
    return None, x
