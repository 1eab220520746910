"""From a call of PyTorch's to its lowering. One that is made of other calls is lowered through those."""

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from brgemm import arrays, tensors
from brgemm.frontends.torch import internals, products, transformer
from brgemm.frontends.torch.compiled.images import IMAGES
from brgemm.frontends.torch.compiled.lowerings import LOWERINGS, Lowering, array
from brgemm.frontends.torch.compiled.views import ATTRIBUTES, VIEWS
from brgemm.frontends.torch.records import Declined, Site
from brgemm.graph.arguments import replaced
from brgemm.graph.tracing import is_array

HOMES = (torch, functional, operator, internals.NATIVE_FUNCTIONS)


def name_of(target: Any) -> str:
    """Of a method, or of a function of PyTorch's or Python's own. Empty for any other."""
    if isinstance(target, str):
        return target
    name = getattr(target, "__name__", "")
    return name if target is getattr or any(getattr(home, name, None) is target for home in HOMES) else ""


def on_pytorch(target: Any, *args: Any, **kwargs: Any) -> Any:
    return (
        getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
    )


def lowering_of(target: Any) -> Lowering:
    name = name_of(target)
    if name in VIEWS:
        return partial(_view, target, VIEWS[name])
    if target in COMPOSITES:
        return partial(_in_steps, COMPOSITES[target])
    if lowering := LOWERINGS.get(name) or IMAGES.get(name):
        return lowering
    raise Declined("there is no operation for it")


def _view(target: Any, ours: Callable[..., Any], site: Site, input: Any, *args: Any, **kwargs: Any) -> Any:
    """A weight's view stays a tensor, by which its packed copy is found."""
    if not isinstance(input, Tensor):
        return ours(input, *args, **kwargs)
    result = on_pytorch(target, input, *args, **kwargs)
    is_copy = isinstance(result, Tensor) and result.untyped_storage() is not input.untyped_storage()
    return tensors.view(result) if is_copy else result  # nothing else would keep a copy alive


class _Operand:
    """Enough of a tensor for the functions in COMPOSITES. What is done to it is lowered."""

    is_nested = False

    def __init__(self, site: Site, value: Any) -> None:
        self.site = site
        self.value = value
        self.dtype = getattr(torch, arrays.type_name(array(value).dtype))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _unwrapped((args, dict(kwargs)))
        return _wrapped(self.site, lowering_of(target)(self.site, *args, **kwargs))

    def method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.call(name, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return self.call(getattr, self, name) if name in ATTRIBUTES else partial(self.method, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.is_floating_point:
            return args[0].dtype.is_floating_point
        return args[0].call(func, *args, **kwargs or {})

    def __getitem__(self, index: Any) -> Any:
        return self.call(operator.getitem, self, index)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    __add__ = partialmethod(method, "add")
    __mul__ = partialmethod(method, "mul")
    __matmul__ = partialmethod(method, "matmul")


def _wrapped(site: Site, values: Any) -> Any:
    """One value gets one operand, since self-attention is known by identity."""
    made: dict[int, _Operand] = {}
    return replaced(values, lambda x: made.setdefault(id(x), _Operand(site, x)) if is_array(x) else x)


def _unwrapped(operands: Any) -> Any:
    return replaced(operands, lambda x: x.value if isinstance(x, _Operand) else x)


def _in_steps(function: Callable[..., Any], site: Site, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _wrapped(site, (args, kwargs))
    return _unwrapped(function(*args, **kwargs))


def _einsum(equation: str, *operands: Any) -> Any:
    first, second = products.listed(operands)
    return products.Contraction(equation, first, second).compute(operator.matmul)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    functional.multi_head_attention_forward: internals.multi_head_steps,
    internals.native_attention: transformer.multi_head_attention,
    internals.native_encoder_layer: transformer.encoder_layer,
    torch.einsum: _einsum,
}


def node_name(node: fx.Node) -> str:
    return name_of(node.target) if node.op in ("call_function", "call_method") else ""


def example(node: Any) -> Any:
    """What Dynamo knows of a node's result: a tensor without data, a number, or a tuple of those."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node
