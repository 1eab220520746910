"""Convolutions in one or two dimensions, with constant weights.

Each takes in what follows it, in this order: a BatchNormalization, the Add of a bias, and an activation.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import activations, elementwise, layers, weights
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task, Tensor
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Kind
from brgemm.integers import ceil_div
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.convolution.layer import Convolution

Padding = Sequence[tuple[int, int]]  # before and after, on each axis
MOST_PHASES = 4096  # of a ConvTranspose: the product of its strides


class Filters(NamedTuple):
    key: Any  # equal for the same values
    values: Array  # (OC, IC / groups, *window)
    bias: Array


def read_weights(graph: Graph, name: str) -> Array:
    values = weights.required(graph, name, "its weights are")
    if values.ndim not in (3, 4):
        raise UnsupportedError(f"it is {values.ndim - 2}-D")
    if not values.size:
        raise UnsupportedError("it has no weights")
    return values


def read_bias(graph: Graph, name: str, oc: int) -> Array:
    bias = weights.required(graph, name, "its bias is") if name else np.zeros(oc, np.int32)
    if bias.shape != (oc,):
        raise UnsupportedError(f"its bias has the shape {bias.shape}")
    return bias


def _filters(graph: Graph, node: Node) -> Filters:
    values = read_weights(graph, node.input(1))
    if not np.isfinite(values).all():  # whether padding is multiplied by them is up to the implementation
        raise UnsupportedError("its weights are not all finite")
    if node.op == "ConvTranspose":
        values = values.swapaxes(0, 1)
    bias = read_bias(graph, node.input(2), len(values))
    return Filters((graph.key(node.input(1)), node.op), values, bias.astype(np.float32))


def _with_batch_norm(chain: Chain, filters: Filters) -> Filters:
    """Folds in the one that follows, if that loses nothing."""
    norm, (key, values, bias) = chain.next("BatchNormalization"), filters
    if not norm or values.dtype != np.float32:
        return filters
    try:
        gain, mean, shift = weights.of_batch_norm(chain.graph, norm)
    except UnsupportedError:
        return filters
    if gain.shape != bias.shape:
        return filters
    key = key, chain.graph.key(norm.writes[0])
    folded = Filters(key, (values.T * gain).T, (bias - mean) * gain + shift)
    if not (np.isfinite(folded.values).all() and np.isfinite(folded.bias).all()):
        return filters
    chain.absorb("batch norm", norm)
    return folded


def _with_bias(chain: Chain, filters: Filters) -> Filters:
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


def _packed(context: Context, filters: Filters, dtype: np.dtype[Any], **options: Any) -> Convolution:
    _, group_ic, *window = filters.values.shape
    trial = np.empty((1, group_ic * options.get("groups", 1), *_reach(window, options["dilation"])), dtype)
    make = partial(Convolution, filters.values)
    return layers.shared(context, filters.key, make, trial, **{"bias": filters.bias, **options})


def _describe(values: Array, groups: int = 1) -> str:
    oc, group_ic, *window = values.shape
    return f"{group_ic * groups} -> {oc}, {' x '.join(map(str, window))}, {values.dtype}"


def stated_padding(node: Node, rank: int) -> Padding:
    pads = node.attribute("pads", [0] * 2 * rank) if node.attribute("auto_pad") != "VALID" else [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise UnsupportedError(f"it has {len(pads)} pads")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def same_padding(sizes: Sequence[int], reach: Sequence[int], stride: Sequence[int], upper: bool) -> Padding:
    """That gives an output for every `stride` inputs. `upper` puts an odd one at the end."""
    padding = []
    for size, span, step in zip(sizes, reach, stride, strict=True):
        total = max((ceil_div(size, step) - 1) * step + span - size, 0)
        halves = total // 2, total - total // 2
        padding.append(halves if upper else (halves[1], halves[0]))
    return tuple(padding)


def convolution(context: Context, node: Node) -> list[Task]:
    chain = Chain(context, node)
    dtype = context.float_type(node.input(0))
    filters = _filters(context.graph, node)
    activation = activations.inside(node)
    residual = node.input(3)
    if not (activation or residual):
        filters = _with_bias(chain, _with_batch_norm(chain, filters))
        activation = chain.absorb_activation()
    conv = sliding(context, node, filters, dtype, activation=None if residual else activation)
    add = elementwise.arithmetic(context, "Add", dtype)
    activate = elementwise.activate(context, activation if residual else None, dtype)

    def run(src: Tensor, term: Tensor) -> Tensor:
        return conv(src) if term is None else activate(add(conv(src), term))

    return [task(chain, filters, (node.input(0), residual), run)]


def task(chain: Chain, filters: Filters, reads: tuple[str, ...], run: Callable[..., Tensor]) -> Task:
    what = _describe(filters.values, chain.nodes[0].attribute("group", 1))
    return chain.task(what, math.prod(filters.values.shape[1:]), reads, run)


def sliding(
    context: Context, node: Node, filters: Filters, dtype: np.dtype[Any], **options: Any
) -> Callable[..., Tensor]:
    """The call of a layer with the node's strides, dilations, padding and groups, and these `options`."""
    window = filters.values.shape[2:]
    stride, dilation = (tuple(node.attribute(name, [1] * len(window))) for name in ("strides", "dilations"))
    if not len(window) == len(stride) == len(dilation):
        raise UnsupportedError("its strides or dilations do not suit its weights")

    padding = stated_padding(node, len(window))
    pad_for = None
    if (mode := node.attribute("auto_pad", "")).startswith("SAME"):
        pad_for = partial(
            same_padding, reach=_reach(window, dilation), stride=stride, upper=mode == "SAME_UPPER"
        )
        padding = ((0, 0),) * len(window)
        sizes: Any = (
            window if max(stride) == 1 else context.graph.shape(node.input(0))[2:]
        )  # at a stride of 1, any will do
        if sizes and None not in sizes:
            padding, pad_for = pad_for(sizes), None

    moves = {"stride": stride, "padding": padding, "dilation": dilation, "groups": node.attribute("group", 1)}
    conv = _packed(context, filters, dtype, **moves, **options)

    def padding_first(src: Tensor, **keywords: Any) -> Tensor:
        assert pad_for
        zero = keywords.get("src_zero_point", options.get("src_zero_point", 0))
        return conv(_padded(src, pad_for(src.shape[2:]), zero), **keywords)

    return padding_first if pad_for else conv


def _padded(x: Tensor, padding: Padding, zero: Any) -> Tensor:
    for axis, ends in enumerate(padding, 2):
        before, after = (np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), zero, x.dtype) for n in ends)
        x = np.concatenate([before, x, after], axis) if any(ends) else x
    return x


def transposed(context: Context, node: Node) -> list[Task]:
    """Each phase of the output, one position in every `stride`, is a plain convolution of the input."""
    graph = context.graph
    chain = Chain(context, node)
    plain = node.attribute("group", 1) == 1 and set(node.attribute("dilations", [1])) == {1}
    if not plain or node.attribute("output_shape") or node.attribute("auto_pad", "").startswith("SAME"):
        raise UnsupportedError("it is transposed, with groups, dilation or padding that follows from a shape")
    dtype = context.float_type(node.input(0))
    filters = _with_bias(chain, _with_batch_norm(chain, _filters(graph, node)))
    oc, ic, *window = filters.values.shape
    rank = len(window)
    stride, extra = node.attribute("strides", [1] * rank), node.attribute("output_padding", [0] * rank)
    padding = stated_padding(node, rank)
    if not rank == len(stride) == len(extra) or min(stride) < 1 or min(*extra, *map(min, padding)) < 0:
        raise UnsupportedError("its strides or its padding do not suit its weights")
    if math.prod(stride) > MOST_PHASES or any(more >= step for more, step in zip(extra, stride, strict=True)):
        raise UnsupportedError(
            f"its strides multiply to over {MOST_PHASES}, or are within its output_padding"
        )
    reach = [size + more for size, more in zip(window, extra, strict=True)]
    activation = chain.absorb_activation()
    # Phases with fewer taps get a convolution of their own, since a tap of 0 would turn infinity into NaN.
    convolutions = [
        (phases, _of_phases(context, filters, dtype, stride, phases, activation))
        for phases in itertools.product(*map(_equal_phases, window, stride))
    ]
    # Outputs that no tap reaches. There are none if the windows are whole strides.
    untouched = elementwise.activate(context, activation, filters.bias.dtype)(filters.bias)
    is_covered = not any(extra) and not any(np.remainder(window, stride))

    def interleave(sizes: Sequence[int], *results: Array) -> Array:
        batch = len(results[0])
        full = [(size - 1) * step + span for size, step, span in zip(sizes, stride, reach, strict=True)]
        counts = list(map(ceil_div, full, stride))
        y = np.empty((batch, oc, *np.multiply(counts, stride)), dtype)
        if not is_covered:
            y.T[...] = untouched[:, None]
        by_phase = _by_phase(y, stride)
        for (phases, _), result in zip(convolutions, results, strict=True):
            place = by_phase[:, :, *phases, *map(slice, result.shape[2:])]
            place[...] = result.reshape(place.shape)
        kept = (
            slice(before, max(size - after, 0)) for size, (before, after) in zip(full, padding, strict=True)
        )
        return np.ascontiguousarray(y[:, :, *kept])

    def run(src: Tensor) -> Tensor:
        return interleave(src.shape[2:], *[conv(src) for _, conv in convolutions])

    depth = ic * math.prod(window) / math.prod(stride)
    return [replace(chain.task(_describe(filters.values), depth, (node.input(0),), run), kind=Kind.PYTHON)]


def _equal_phases(window: int, stride: int) -> list[slice]:
    """The phases along one axis that have any taps, in runs that have equally many."""
    ends = sorted({0, window % stride, min(window, stride)})
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _of_phases(
    context: Context,
    filters: Filters,
    dtype: np.dtype[Any],
    stride: Sequence[int],
    phases: Sequence[slice],
    activation: Activation,
) -> Convolution:
    """The convolution whose channels are these phases of each output channel."""
    oc, ic, *window = filters.values.shape
    room = [(0, -size % step) for size, step in zip(window, stride, strict=True)]
    taps = [ceil_div(size - run.start, step) for size, step, run in zip(window, stride, phases, strict=True)]
    values = _by_phase(np.pad(filters.values, [(0, 0), (0, 0), *room]), stride)
    values = values[
        :, :, *phases, *(slice(count - 1, None, -1) for count in taps)
    ]  # a later tap reads earlier
    values = np.moveaxis(values, 1, 1 + len(taps)).reshape(-1, ic, *taps)
    key = filters.key, *stride, *(run.start for run in phases)
    own = Filters(key, values, filters.bias.repeat(len(values) // oc))
    padding = tuple((count - 1, count - 1) for count in taps)
    return _packed(context, own, dtype, padding=padding, dilation=(1,) * len(taps), activation=activation)


def _by_phase(x: Array, stride: Sequence[int]) -> Array:
    """(A, B, *(sizes * stride)) as (A, B, *stride, *sizes). It is a view, if x is contiguous."""
    split = [n for size, step in zip(x.shape[2:], stride, strict=True) for n in (size // step, step)]
    x = x.reshape(*x.shape[:2], *split)
    return x.transpose(0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2))
