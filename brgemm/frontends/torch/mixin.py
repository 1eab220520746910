"""Makes a module run under the function mode, by giving it a subclass of its own class.

It stays the same object, so its parameters, hooks, name and every reference to it stay good.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, SupportsIndex

import torch
from torch import Tensor, fx, jit, nn
from torch.compiler import is_dynamo_compiling

from brgemm.frontends.torch import programs, standins, threads
from brgemm.frontends.torch.operands import is_transformed
from brgemm.frontends.torch.operations import heard, unheard
from brgemm.frontends.torch.released import Released
from brgemm.frontends.torch.sites import Site, running
from brgemm.frontends.torch.standins import stock_class
from brgemm.runtime.native import native

SITE = "_brgemm_site"


class Offloaded(nn.Module):
    _brgemm_site: Site | None = None  # as in a new instance, such as a slice of a Sequential
    _stock_class: type[nn.Module]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if isinstance(parameter, Released) and not keep_vars:
                destination[prefix + name] = parameter.dequantized()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A class made at run time has no name that pickle could import.
        if "_stock_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return blank, (self._stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    special, traceable = _SPECIAL.get(stock.forward), standins.is_harmless(stock.forward)

    @functools.wraps(stock.forward)  # transformers reads the signature
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        site = self._brgemm_site
        if is_dynamo_compiling() or site is None:
            return stock.forward(self, *args, **kwargs)
        modules, site.called = running.modules, True
        depth = len(modules)
        try:
            modules.append(self)
            if not depth:
                return _on_pytorchs_threads(forward, self, args, kwargs)
            if traceable and args and not kwargs:
                result = unheard(programs.run, site, self, args)
                if result is not None:
                    return result
            body = special or stock.forward
            if running.intercepting or not site.listens:
                result = body(self, *args, **kwargs)
            else:
                result = heard(site, body, self, *args, **kwargs)
            if not (site.settled or is_transformed()):
                site.listens, site.settled = _must_listen(self), True
            return result
        finally:
            del modules[depth:]

    # transformers finds things by a class's full name, and torch.fx would not look inside one from torch.nn.
    home = __name__ if stock.__module__.startswith("torch.") else stock.__module__
    names = {"__module__": home, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (Offloaded, stock), {"forward": forward, "_stock_class": stock, **names})


def _must_listen(module: nn.Module) -> bool:
    """Where only products by weights are taken, the mode just slows down a module that has shown none."""
    has_matrix = any(x is not None and x.ndim > 1 for x in module._parameters.values())
    return has_matrix or isinstance(module, nn.TransformerEncoderLayer)  # which would take its fast path


def _on_pytorchs_threads(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.get_num_threads() == 1:
        return forward(module, *args, **kwargs)
    machine = native()
    own_team = machine.team
    try:
        machine.use_team(threads.team())
        return forward(module, *args, **kwargs)
    finally:
        machine.use_team(own_team)


# Under a function mode, PyTorch's transformer modules leave their fast paths, so we see their steps. But
# those paths also take nested tensors, which is how an encoder comes to give zeros at padded positions.


def _encoder(module: Any, *args: Any, **kwargs: Any) -> Any:
    return unheard(nn.TransformerEncoder.forward, module, *args, **kwargs)


def _encoder_layer(module: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(src, Tensor) and src.is_nested):
        return nn.TransformerEncoderLayer.forward(module, src, *args, **kwargs)
    lengths, padded = [len(part) for part in src.unbind()], src.to_padded_tensor(0.0)
    padding = torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]
    result = nn.TransformerEncoderLayer.forward(module, padded, src_key_padding_mask=padding)
    return torch.nested.as_nested_tensor(
        [rows[:length] for rows, length in zip(result, lengths, strict=True)]
    )


def _attention(module: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(query, Tensor) and query.is_nested):
        return nn.MultiheadAttention.forward(module, query, *args, **kwargs)
    return unheard(nn.MultiheadAttention.forward, module, query, *args, **kwargs)


_SPECIAL: dict[object, Callable[..., Any]] = {
    nn.TransformerEncoder.forward: _encoder,
    nn.TransformerEncoderLayer.forward: _encoder_layer,
    nn.MultiheadAttention.forward: _attention,
}


def blank(stock: type) -> nn.Module:
    """What a pickle of an offloaded module is loaded into."""
    return object.__new__(_subclass(stock))


def obstacle(module: nn.Module) -> str:
    """Why the module must keep its class, if it must."""
    if isinstance(module, jit.ScriptModule):
        return "it is compiled by TorchScript"
    if nn.utils.parametrize.is_parametrized(module):
        return "its weight is computed, not a parameter"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "its weight is an UninitializedParameter until its first call"
    stock = stock_class(module)
    if stock.__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")):
        return "PyTorch has quantised it"
    copies_itself = (
        stock.__reduce__ is not object.__reduce__ or stock.__reduce_ex__ is not object.__reduce_ex__
    )
    if isinstance(module, fx.GraphModule) or (copies_itself and not issubclass(stock, Offloaded)):
        return "its class copies itself in its own way"
    try:
        _subclass(stock)
    except Exception as error:  # from anyone's __init_subclass__ or metaclass
        return f"its class cannot be subclassed: {error}"
    return ""


def install(module: nn.Module, site: Site, *, wrap: bool = True) -> None:
    """Without `wrap`, the module keeps its class, and runs as its parent does."""
    stock = stock_class(module)
    own = vars(module)
    # Tools that wrap `forward` leave the class's own bound to the instance when they are removed.
    bound = own.get("forward")
    if isinstance(bound, MethodType) and bound.__self__ is module and bound.__func__ is stock.forward:
        del own["forward"]
    own[SITE] = site
    if wrap and not issubclass(stock, Offloaded):
        module.__class__ = _subclass(stock)


def uninstall(module: nn.Module) -> None:
    vars(module).pop(SITE, None)
    if type(module) is not stock_class(module):
        module.__class__ = stock_class(module)
