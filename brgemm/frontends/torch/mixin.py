"""Changes how one module runs, by giving it a subclass of its own class.

It stays the same object, so its parameters, hooks, name and every reference to it stay good.
"""

import functools
from typing import Any, SupportsIndex

from torch import nn


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A class made at run time has no name that pickle could import.
        made = type(self)
        if "_stock_class" not in vars(made):
            return super().__reduce_ex__(protocol)
        return _blank, made.__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _subclass(mixin: type, stock: type) -> type[nn.Module]:
    # transformers finds some modules by the name of their class.
    return type(stock.__name__, (mixin, stock), {"_stock_class": stock, "__module__": __name__})


def _blank(mixin: type, stock: type) -> nn.Module:
    return object.__new__(_subclass(mixin, stock))


def stock_class(module: nn.Module) -> type[nn.Module]:
    stock: type[nn.Module] = vars(type(module)).get("_stock_class", type(module))
    return stock


def install(module: nn.Module, mixin: type | None) -> None:
    """Replace any earlier mixin. None gives the module its own class back."""
    stock: type = stock_class(module)
    wanted = _subclass(mixin, stock) if mixin else stock
    if type(module) is not wanted:
        module.__class__ = wanted


def qualified(thing: Any) -> str:
    """The full name of a class or function. It tells those of transformers apart without importing it."""
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


def stock_forward(module: nn.Module) -> Any:
    """The function that calling the module ran before any mixin, or None if the call is diverted."""
    stock = stock_class(module)
    if "forward" in vars(module) or stock.__call__ is not nn.Module.__call__:
        return None
    return stock.forward
