"""Runs a module's `forward` on stand-ins, to learn what it computes, and remembers what that depended on."""

import dis
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import nn

_SIDE_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME", "MAKE_FUNCTION", "PUSH_EXC_INFO")  # bytecodes
_TORCH_STATE = ("is_", "get_", "set_", "rand", "manual_seed")  # how the names of such functions begin
_MISSING = object()


class Opaque(Exception):
    """The code does something that stand-ins do not allow."""


def refuse(*_: object) -> NoReturn:
    raise Opaque


class Symbol:  # noqa: PLW1641
    """Stands for a tensor. Python's defaults would let the code branch on it, or seem to write to it."""

    __bool__ = __eq__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refuse


@dataclass(slots=True)
class Part:
    """A module that the code used. It does not hold the module, so that a model is in no reference cycle."""

    parent: int  # among the parts. The first is the module that was traced
    name: str
    kind: Any
    forward: object  # its stock class's
    attributes: dict[str, object] = field(default_factory=dict)  # as they were read. A method is its function
    children: tuple[str, ...] | None = None  # if the code looped over them


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_stock_class", type(module))


def locate(root: nn.Module, parts: list[Part]) -> list[Any] | None:
    """The module for each part, or None if any has changed in a way that the code might notice."""
    modules: list[Any] = []
    for part in parts:
        module: Any = modules[part.parent]._modules.get(part.name) if modules else root
        if (
            type(module) is not part.kind
            or getattr(part.kind, "_stock_class", part.kind).forward is not part.forward
        ):
            return None
        for name, known in part.attributes.items():
            value = getattr(module, name, _MISSING)
            if value is not known and (type(value) is not MethodType or value.__func__ is not known):
                return None
        if part.children is not None and part.children != tuple(module._modules):
            return None
        modules.append(module)
    return modules


class StandIn:
    """Stands for a module. It gives plain settings, harmless methods and more stand-ins, and nothing else.

    `parameter` makes the symbol for a part's parameter, and `call` stands for calling a child.
    """

    def __init__(
        self,
        module: nn.Module,
        parts: list[Part],
        index: int,
        parameter: Callable[[int, str], Symbol],
        call: Callable[..., Symbol],
    ) -> None:
        vars(self)["_hidden"] = module, parts, index, parameter, call

    __setattr__ = refuse

    def __getattr__(self, name: str) -> Any:
        module, parts, index, parameter, call = self._hidden
        if name not in vars(module) and not hasattr(type(module), name):
            if module._parameters.get(name) is not None:
                return parameter(index, name)
            if (child := module._modules.get(name)) is not None:
                parts.append(Part(index, name, type(child), stock_class(child).forward))
                return StandIn(child, parts, len(parts) - 1, parameter, call)
        if isinstance(getattr(type(module), name, None), property):
            raise Opaque
        value = getattr(module, name)
        if isinstance(value, MethodType) and value.__self__ is module:
            parts[index].attributes[name] = value.__func__
            return MethodType(harmless(value.__func__), self)
        if not _is_plain(value):
            raise Opaque
        parts[index].attributes[name] = value
        return value

    def __call__(self, *inputs: Symbol) -> Any:
        module, _, index, _, call = self._hidden
        return call(self, module, index, *inputs)

    def __iter__(self) -> Iterator[Any]:
        module, parts, index, _, _ = self._hidden
        if type(module).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise Opaque
        parts[index].children = tuple(module._modules)
        return (getattr(self, name) for name in module._modules)


def _is_plain(value: object) -> bool:
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return (value.__module__ or "").split(".")[0] == "torch"
    if isinstance(value, tuple):
        return all(type(item) is int for item in value)
    return isinstance(value, int | float | str | None)


def harmless(function: Any) -> Any:
    return function if is_harmless(function) else refuse()


@functools.lru_cache(1024)
def is_harmless(function: Any) -> bool:
    """Whether a function can reach nothing but its arguments and the functions of torch and math."""
    if type(function) is not FunctionType or function.__closure__:
        return False
    for step in dis.get_instructions(function):
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            if not isinstance(value, ModuleType) or value.__name__.split(".")[0] not in ("torch", "math"):
                return False
        elif step.opname in _SIDE_EFFECTS or str(step.argval).startswith(_TORCH_STATE):
            return False
    return True
