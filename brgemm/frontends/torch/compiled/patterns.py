"""Several nodes that one operation stands for."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from brgemm.arrays import Array
from brgemm.frontends.expressions import AnyOf, Made, Named, match_at
from brgemm.frontends.spellings import spelling_of
from brgemm.frontends.torch.compiled import lowerings
from brgemm.frontends.torch.compiled.calls import example, lowering_of, node_name
from brgemm.frontends.torch.records import Site


class Step(NamedTuple):
    """`lowering(site, *args, **kwargs)` does the work of `nodes`, and gives the last one's result."""

    lowering: lowerings.Lowering
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    nodes: tuple[Node, ...]


# PyTorch's names, and those that expressions use.
OPERATORS = {name: name.title() for name in ("add", "mul", "div", "pow", "erf", "tanh", "sigmoid", "rsqrt")}
OPERATORS["truediv"] = "Div"


class _Edges:
    """Dynamo's graph, for the matcher."""

    def made(self, value: Any) -> Made | None:
        name = node_name(value) if isinstance(value, Node) else ""
        if name == "mean" and _is_row_mean(*value.args, **value.kwargs):
            return Made("RowMean", value.args[:1], [value])
        return Made(OPERATORS[name], value.args, [value]) if name in OPERATORS and not value.kwargs else None

    def source(self, value: Any) -> Any:
        return value

    def scalar(self, value: Any) -> Array | None:
        return np.array(value) if type(value) in (int, float) else None

    def is_enclosed(self, node: Node, nodes: Collection[Node]) -> bool:
        return all(user in nodes for user in node.users)


def _is_row_mean(input: Any = None, dim: Any = None, keepdim: bool = False, **others: Any) -> bool:
    return keepdim and not others and dim in (-1, [-1], (-1,), example(input).ndim - 1)


_SQUARE = AnyOf(("Pow", "x", 2.0), ("Mul", "x", "x"))
_EPS = Named("eps", lambda _, value: not isinstance(example(value), Tensor))
_GAIN = Named("gain", lambda _, value: getattr(example(value), "ndim", None) == 1)
_NORMALIZED = ("Mul", "x", ("Rsqrt", ("Add", ("RowMean", _SQUARE), _EPS)))
RMS_NORM = AnyOf(("Mul", _NORMALIZED, _GAIN), _NORMALIZED)


def _rms_norm(site: Site, x: Any, gain: Any, eps: float) -> Any:
    return lowerings.rms_norm(site, x, x.shape[-1:], gain, eps)


def ending_at(node: Node) -> Iterator[Step]:
    """The patterns whose result is this node's."""
    if (spelling := spelling_of(_Edges(), node)) and len(spelling.nodes) > 1:
        yield Step(lowerings.activate, (spelling.x, spelling.activation), {}, tuple(spelling.nodes))
    # In 16 bits the squares may overflow, and PyTorch's result is then another.
    if (match := match_at(_Edges(), RMS_NORM, node)) and example(node).dtype is torch.float32:
        yield Step(_rms_norm, tuple(map(match.values.get, ("x", "gain", "eps"))), {}, match.nodes)
    if node_name(node) == "batch_norm" and node.args and not node.kwargs:
        conv: Any = node.args[0]
        if node_name(conv) in ("conv1d", "conv2d") and len(conv.users) == 1:
            yield Step(
                lowering_of(conv.target), conv.args, {**conv.kwargs, "norm": node.args[1:]}, (conv, node)
            )
