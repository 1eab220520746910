"""Makes a module's own `forward` run under the function mode, through attributes of that one instance.

The module stays the same object, of the same class.
"""

import contextlib
import ctypes
import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import jit, nn
from torch.compiler import is_dynamo_compiling

from brgemm import once
from brgemm.errors import UnsupportedError
from brgemm.frontends.torch import internals, leaves, operations, released
from brgemm.frontends.torch.internals import (
    FAST_PATH_MODULES,
    MODULE_GLOBALS,
    UNDISTURBED,
    mode_count,
    pop_mode,
    push_mode,
)
from brgemm.frontends.torch.leaves import FORWARDS
from brgemm.frontends.torch.records import NO_INPUTS, SITE, Inputs, Site, running
from brgemm.runtime.native import native

OMP_PAUSE_SOFT = 1
# A module's attributes, and the methods of `Attachment` that they hold.
GUARDS = {"state_dict": "state_dict", "load_state_dict": "load_state_dict", internals.CONVERT: "convert"}
METHODS = {"forward": "forward", "__reduce_ex__": "reduce", **GUARDS}


class Attachment:
    """Stands for a module in the methods that the module holds.

    It refers to the module weakly, so that a deleted model is freed at once.
    """

    def __init__(self, module: nn.Module) -> None:
        self.kind = type(module)
        self.state = vars(module)
        self.alive = weakref.ref(module, lambda _, state=self.state: _remove_methods(state))  # type: ignore[misc]

    def module(self) -> Any:
        module = self.alive()
        if module is None:  # someone has kept only a method
            module = object.__new__(self.kind)
            object.__setattr__(module, "__dict__", self.state)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Attachment, (self.module(),)

    @property
    def forward(self) -> MethodType:
        return MethodType(_entry(self.kind.forward), self)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets methods of its own."""
        module = self.module()
        _, _, state, *rest = module.__class__.__reduce_ex__(module, protocol)
        if isinstance(state, dict):
            state = {
                name: value for name, value in state.items() if name not in METHODS or not _is_ours(value)
            }
        return (
            blank,
            (type(module), [name for name in METHODS if _is_ours(vars(module).get(name))]),
            state,
            *rest,
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        return released.with_values(type(module).state_dict(module, *args, **kwargs))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        released.check_loading(module, state_dict, *args, **kwargs)
        return type(module).load_state_dict(module, state_dict, *args, **kwargs)

    def convert(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        released.check_conversion(module, function)
        return getattr(type(module), internals.CONVERT)(module, function, *args, **kwargs)


def obstacle(module: nn.Module) -> str:
    """Why the module must be left as it is, if it must."""
    kind = type(module)
    if isinstance(module, jit.ScriptModule):
        return "it is compiled by TorchScript"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "its weight is an UninitializedParameter until its first call"
    if kind.__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")):
        return "PyTorch has quantised it"
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return "its class copies itself in its own way"
    return ""


def attach(module: nn.Module, site: Site, *, enter: bool) -> None:
    """Give the module its site. Without `enter` its `forward` is left alone, and runs as its caller does."""
    state = vars(module)
    forward = inspect.getattr_static(type(module), "forward")
    state[SITE] = site
    names = list(GUARDS) if site.holds_released else []
    if enter and isinstance(forward, FunctionType):
        # Tools that wrap `forward` leave the class's own bound to the instance when they are removed.
        if state.get("forward") == MethodType(forward, module):
            del state["forward"]
        names.append("forward")
    if names:
        _add_methods(module, [name for name in (*names, "__reduce_ex__") if name not in state])


def detach(module: nn.Module) -> None:
    vars(module).pop(SITE, None)
    _remove_methods(vars(module))


def blank(kind: type[nn.Module], names: list[str]) -> nn.Module:
    """What a copy or a pickle of an offloaded module is loaded into."""
    module = object.__new__(kind)
    _add_methods(module, names)
    return module


def _add_methods(module: nn.Module, names: Iterable[str]) -> None:
    with contextlib.suppress(UnsupportedError):  # a pickle may be loaded into any version of PyTorch
        internals.self_test()
        attachment = Attachment(module)
        vars(module).update({name: getattr(attachment, METHODS[name]) for name in names})


def _remove_methods(state: dict[str, Any]) -> None:
    for name in METHODS:
        if _is_ours(state.get(name)):
            del state[name]


def _is_ours(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Attachment)


@functools.lru_cache(1024)
def _entry(own: Any) -> Any:
    """The function that stands in front of one class's `forward`."""
    # It gets the globals of `own`, in which TorchScript looks names up. So it uses none of ours.
    is_compiling = is_dynamo_compiling
    run = _run
    run_uncompiled = internals.uncompiled(_run)
    frame = sys._getframe
    site_name = SITE
    callers = id(MODULE_GLOBALS)  # PyTorch 2.6's Dynamo would fail on the dict itself

    def forward(attachment: Attachment, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            # PyTorch may be calling for a replica, which has a copy of all the module's attributes.
            caller = frame(1)
            module = caller.f_locals.get("self") if id(caller.f_globals) == callers else None
            if module is None or (
                module.__dict__ is not attachment.state
                and module.__dict__.get(site_name) is not attachment.state.get(site_name)
            ):
                module = attachment.module()
            return run(module, args, kwargs)
        module = attachment.module()
        site = getattr(module, site_name, None)
        if site is not None and site.holds_released:
            return run_uncompiled(module, args, kwargs)
        if site is not None and site.is_root:
            site.usage.unseen = "the call was under torch.compile, whose back end decides what runs it"
        return module.__class__.forward(module, *args, **kwargs)

    # torch.compile limits how often one piece of code is compiled, so each class has a copy.
    entry = FunctionType(forward.__code__.replace(), own.__globals__, closure=forward.__closure__)
    functools.update_wrapper(entry, own)  # transformers reads the signature
    entry.__name__ = "forward"
    return entry


def _run(module: nn.Module, args: Any, kwargs: Any) -> Any:
    forward = type(module).forward
    site = module.__dict__.get(SITE)
    if site is None:
        return forward(module, *args, **kwargs)
    calls = running.calls
    depth = len(calls)
    if not depth:
        return hosted(module, site, lambda: _run_listening(module, site, args, kwargs))
    try:
        calls.append((module, site))
        listening = running.listening
        is_leaf = FORWARDS.get(type(module)) is forward and len(args) == 1 and not kwargs
        # Another mode must see a leaf's call. Ours would only slow down every look at a tensor.
        if is_leaf and mode_count() == listening:
            mode = listening and pop_mode()
            try:
                if (result := leaves.run(module, site, args[0])) is not None:
                    return result
            finally:
                if mode:
                    push_mode(mode)
        if listening and site.settled and not isinstance(module, FAST_PATH_MODULES):
            return forward(module, *args, **kwargs)
        return _run_listening(module, site, args, kwargs)
    finally:
        del calls[depth:]


def hosted(
    module: nn.Module,
    site: Site,
    function: Callable[[], Any],
    inputs: Inputs = NO_INPUTS,
    on_team: bool = True,
) -> Any:
    """Make a whole call of a model or of a compiled graph. `on_team` runs kernels on PyTorch's threads."""
    threaded = on_team and torch.get_num_threads() > 1
    own_team = native().team if threaded else 0
    depth = len(running.calls)
    own_inputs = running.inputs
    start = perf_counter()

    def call() -> Any:
        running.calls.append((module, site))
        running.inputs = inputs
        if threaded:
            native().use_team(_pytorchs_team())
        return function()

    def restore() -> None:
        del running.calls[depth:]
        running.inputs = own_inputs
        running.census = None
        if threaded:
            native().use_team(own_team)

    try:
        return _and_then(call, restore)
    finally:
        site.usage.seconds += perf_counter() - start


def _run_listening(module: nn.Module, site: Site, args: Any, kwargs: Any) -> Any:
    """Turn the mode on or off for the module's own code."""
    forward = type(module).forward
    before = running.listening
    if not before and operations.is_observed():
        site.usage.unseen = "the call was under a tracer or another function mode"
        operations.warn_once(site.usage.unseen, is_released=site.holds_released)
        return forward(module, *args, **kwargs)
    wanted = before or site.listens
    if forward in UNDISTURBED:
        forward, wanted = UNDISTURBED[forward], True
    elif isinstance(module, FAST_PATH_MODULES):
        # A subclass reaches PyTorch's own code, which the mode would turn from its fast path.
        wanted = not any(getattr(part, "batch_first", False) for part in module.modules())

    def call() -> Any:
        operations.listen(site, wanted)
        return forward(module, *args, **kwargs)

    if wanted is before:
        result = forward(module, *args, **kwargs)
    else:
        result = _and_then(call, lambda: operations.listen(site, before))
    if not (site.settled or internals.is_transformed()):
        site.listens, site.settled = _may_multiply(module), True
    return result


def _and_then(call: Callable[[], Any], restore: Callable[[], None]) -> Any:
    """Like `finally`, but it also holds when Ctrl-C comes in the middle of `restore`."""
    try:
        result = call()
        restore()
    except BaseException as error:
        # PyTorch lifts a mode in a generator. One that was cut short would put it back when it is freed.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(contextlib):
                frame.clear()
        restore()
        raise
    return result


def _may_multiply(module: nn.Module) -> bool:
    """Where only products by weights are taken, the mode just slows down a module that has shown none."""
    unentered = [part for part in module.children() if not _is_ours(vars(part).get("forward"))]
    own = any(x.ndim > 1 for x in module.parameters(recurse=False))
    return own or any(not isinstance(part, nn.Embedding) and _may_multiply(part) for part in unentered)


@functools.cache
def _pytorchs_team() -> int:
    """PyTorch's GOMP_parallel, or 0. Its threads spin between operators, and would starve ours."""
    library = ctypes.CDLL(internals.LIBRARY)
    if not hasattr(library, "GOMP_parallel") or not hasattr(library, "omp_pause_resource_all"):
        return 0
    # The child of a fork would wait for threads that it does not have. So they end, until next needed.
    once.BEFORE_FORK.append(functools.partial(library.omp_pause_resource_all, OMP_PAUSE_SOFT))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
