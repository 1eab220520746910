"""Convolutions in one or two dimensions, with constant weights.

What can follow one into its task:

    Conv or FusedConv   [BatchNormalization]  [Add a bias]  [activation]  [Add]
    ConvTranspose       [BatchNormalization]  [Add a bias]  [activation]
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.patterns import activations, layers, rows, weights
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.integers import ceil_div
from brgemm.primitives.convolution.layer import Convolution

Padding = Sequence[tuple[int, int]]  # before and after, on each axis


class _Filters(NamedTuple):
    key: Any  # equal for the same values
    values: Array  # (OC, IC / groups, *window)
    bias: Array


def _filters(graph: Graph, node: Node) -> _Filters:
    values = weights.required(graph, node.input(1), "its weights are")
    if values.ndim not in (3, 4):
        raise UnsupportedError(f"it is {values.ndim - 2}-D")
    if node.op == "ConvTranspose":
        values = values.swapaxes(0, 1)
    bias = weights.required(graph, node.input(2), "its bias is") if node.input(2) else np.zeros(len(values))
    if bias.shape != (len(values),):
        raise UnsupportedError(f"its bias has the shape {bias.shape}")
    return _Filters(node.input(1), values, bias.astype(np.float32))


def _with_batch_norm(chain: Chain, filters: _Filters) -> _Filters:
    """Folds in the one that follows, if that loses nothing."""
    norm, (key, values, bias) = chain.next("BatchNormalization"), filters
    if not norm or len(norm.writes) != 1 or norm.attribute("training_mode") or values.dtype != np.float32:
        return filters
    given = [chain.graph.constant(name) for name in norm.inputs[1:]]
    statistics = [x.astype(np.float32) for x in given if x is not None and x.shape == bias.shape]
    if len(statistics) != len(given):
        return filters
    weight, shift, mean, variance = statistics
    gain = weight / np.sqrt(variance + np.float32(norm.attribute("epsilon", 1e-5)))
    folded = _Filters((key, norm.writes[0]), (values.T * gain).T, (bias - mean) * gain + shift)
    if not (np.isfinite(folded.values).all() and np.isfinite(folded.bias).all()):
        return filters
    chain.absorb("batch norm", norm)
    return folded


def _with_bias(chain: Chain, filters: _Filters) -> _Filters:
    """Folds in the Add that follows, if its other operand is a constant for each channel."""
    if not (add := chain.next("Add")):
        return filters
    term, (oc, _, *window) = chain.graph.constant(add.other_input(chain.result)), filters.values.shape
    if term is None or not layers.fits(term.shape, (1, oc, *[1] * len(window))):
        return filters
    chain.absorb("bias", add)
    return filters._replace(bias=filters.bias + term.ravel())


def _reach(window: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """The inputs that a window spans."""
    return [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]


def _packed(context: Context, filters: _Filters, dtype: np.dtype[Any], **options: Any) -> Convolution:
    _, group_ic, *window = filters.values.shape
    trial = np.empty((1, group_ic * options.get("groups", 1), *_reach(window, options["dilation"])), dtype)
    make = partial(Convolution, filters.values)
    return layers.shared(context, filters.key, make, trial, bias=filters.bias, **options)


def _describe(values: Array, groups: int = 1) -> str:
    oc, group_ic, *window = values.shape
    return f"{group_ic * groups} -> {oc}, {' x '.join(map(str, window))}, {values.dtype}"


def _stated_padding(node: Node, rank: int) -> Padding:
    pads = node.attribute("pads", [0] * 2 * rank) if node.attribute("auto_pad") != "VALID" else [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise UnsupportedError(f"it has {len(pads)} pads")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _same_padding(sizes: Sequence[int], reach: Sequence[int], stride: Sequence[int], upper: bool) -> Padding:
    """That gives an output for every `stride` inputs. `upper` puts an odd one at the end."""
    padding = []
    for size, span, step in zip(sizes, reach, stride, strict=True):
        total = max((ceil_div(size, step) - 1) * step + span - size, 0)
        halves = total // 2, total - total // 2
        padding.append(halves if upper else (halves[1], halves[0]))
    return tuple(padding)


def convolution(context: Context, node: Node) -> list[Task]:
    graph, chain, groups = context.graph, Chain(context, node), node.attribute("group", 1)
    if groups > 1 and graph.shape(node.input(1))[1:2] == (1,):
        raise UnsupportedError("it is depthwise")
    dtype, filters = rows.float_type(graph, node.input(0)), _filters(graph, node)
    activation, residual = activations.inside(node), node.input(3)
    if not (activation or residual):
        filters = _with_bias(chain, _with_batch_norm(chain, filters))
        activation = chain.absorb_activation()
    window = filters.values.shape[2:]
    stride, dilation = (tuple(node.attribute(name, [1] * len(window))) for name in ("strides", "dilations"))
    if not len(window) == len(stride) == len(dilation):
        raise UnsupportedError("its strides or dilations do not suit its weights")

    padding, pad_for = _stated_padding(node, len(window)), None
    if (mode := node.attribute("auto_pad", "")).startswith("SAME"):
        pad_for = partial(
            _same_padding, reach=_reach(window, dilation), stride=stride, upper=mode == "SAME_UPPER"
        )
        padding = ((0, 0),) * len(window)
        if max(stride) == 1:  # so it does not depend on the size
            padding, pad_for = pad_for(window), None

    # FusedConv adds its residual before the activation, and a Convolution after it.
    activate = rows.kernel(context, activation, dtype) if activation and residual else None
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    conv = _packed(context, filters, dtype, activation=None if residual else activation, **options)
    what, depth = _describe(filters.values, groups), math.prod(filters.values.shape[1:])
    sides = {} if residual else {"Add": 1}
    return [chain.task(what, depth, (node.input(0), residual), _runner(conv, pad_for, activate), **sides)]


def _runner(
    conv: Convolution,
    pad_for: Callable[[Sequence[int]], Padding] | None,
    activate: Callable[[Array], Array] | None,
) -> Callable[[Array, Array | None], Array]:
    def run(src: Array, add: Array | None) -> Any:
        if pad_for:
            src = np.pad(src, [(0, 0), (0, 0), *pad_for(src.shape[2:])])
        src = np.ascontiguousarray(src)  # so that the result too has its channels first
        try:
            y = conv(src, add=add)
        except InvalidArgumentError:
            y = conv(src) + add  # which may be the larger
        return activate(y) if activate else y

    return run


def transposed(context: Context, node: Node) -> list[Task]:
    """Each phase of the output, one position in every `stride`, is a plain convolution of the input."""
    graph, chain = context.graph, Chain(context, node)
    plain = node.attribute("group", 1) == 1 and set(node.attribute("dilations", [1])) == {1}
    if not plain or node.attribute("output_shape") or node.attribute("auto_pad", "").startswith("SAME"):
        raise UnsupportedError("it is transposed, with groups, dilation or padding that follows from a shape")
    dtype = rows.float_type(graph, node.input(0))
    filters = _with_bias(chain, _with_batch_norm(chain, _filters(graph, node)))
    _, ic, *window = filters.values.shape
    rank = len(window)
    stride, extra = node.attribute("strides", [1] * rank), node.attribute("output_padding", [0] * rank)
    padding = _stated_padding(node, rank)
    if not rank == len(stride) == len(extra) or min(stride) < 1 or min(*extra, *map(min, padding)) < 0:
        raise UnsupportedError("its strides or its padding do not suit its weights")
    reach = [size + more for size, more in zip(window, extra, strict=True)]
    taps = [ceil_div(span, step) for span, step in zip(reach, stride, strict=True)]

    by_phase = _Filters(
        key=(filters.key, *stride, *taps),
        values=_phases(filters.values, stride, taps),
        bias=filters.bias.repeat(math.prod(stride)),
    )
    full, activation = tuple((count - 1, count - 1) for count in taps), chain.absorb_activation()
    conv = _packed(context, by_phase, dtype, padding=full, dilation=(1,) * rank, activation=activation)

    def run(src: Array) -> Array:
        y, kept = _interleaved(conv(np.ascontiguousarray(src)), stride), []
        for size, step, span, (before, after) in zip(src.shape[2:], stride, reach, padding, strict=True):
            kept.append(slice(before, max((size - 1) * step + span - after, 0)))
        return np.ascontiguousarray(y[:, :, *kept])

    depth = ic * math.prod(window) / math.prod(stride)
    return [chain.task(_describe(filters.values), depth, (node.input(0),), run)]


def _phases(values: Array, stride: Sequence[int], taps: Sequence[int]) -> Array:
    """(OC, IC, *window) as (OC * phases, IC, *taps). The taps are reversed, as a later one reads earlier."""
    oc, ic, *window = values.shape
    room = [(0, count * step - size) for count, step, size in zip(taps, stride, window, strict=True)]
    split = [size for pair in zip(taps, stride, strict=True) for size in pair]
    values = np.pad(values, [(0, 0), (0, 0), *room]).reshape(oc, ic, *split)
    tap_axes, phase_axes = range(2, values.ndim, 2), range(3, values.ndim, 2)
    return np.flip(values, tuple(tap_axes)).transpose(0, *phase_axes, 1, *tap_axes).reshape(-1, ic, *taps)


def _interleaved(y: Array, stride: Sequence[int]) -> Any:
    """(N, OC * phases, *sizes) as (N, OC, *(sizes * stride))."""
    batch, channels, *sizes = y.shape
    oc, rank = channels // math.prod(stride), len(sizes)
    order = [axis for phase in range(2, 2 + rank) for axis in (phase + rank, phase)]
    wide = [size * step for size, step in zip(sizes, stride, strict=True)]
    return y.reshape(batch, oc, *stride, *sizes).transpose(0, 1, *order).reshape(batch, oc, *wide)
