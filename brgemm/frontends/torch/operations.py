"""The table of PyTorch's functions that matter, and the function mode that looks each call up in it."""

import itertools
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from brgemm.errors import FallbackWarning, InvalidArgumentError, UnsupportedError
from brgemm.frontends.torch import internals, products, rowwise, transformer
from brgemm.frontends.torch.attention import attend
from brgemm.frontends.torch.convolution import convolve
from brgemm.frontends.torch.internals import is_transformed, mode_at, mode_count
from brgemm.frontends.torch.operands import GRADIENTS
from brgemm.frontends.torch.packed import UNWATCHED
from brgemm.frontends.torch.records import ATTENTION, CONVOLUTION, PRODUCT, Declined, Record, Site, running
from brgemm.frontends.torch.released import Released

PLAIN_TYPES = ((), (Tensor,))  # what a mode is told of a call with no subclass among its arguments


class Operation(NamedTuple):
    """`run` takes the running module's site and the call's own arguments. It may raise Declined."""

    kind: str | None  # under which a declined call is reported. None for what is taken only if it is large
    run: Callable[..., Any]
    count: Callable[..., int] = lambda *_, **__: 0  # its multiply-adds, from its result and its arguments
    in_steps: bool = False  # `run` takes no site, and calls PyTorch's functions, which are then taken


def _no_kernel(*_: object, **__: object) -> None:
    raise Declined("there is no kernel for it")


def _product_size(result: Tensor, input: Tensor, *_: object, **__: object) -> int:
    return result.numel() * input.shape[-1]


def _sum_size(result: Tensor, _: Tensor, left: Tensor, *__: object, **___: object) -> int:
    return result.numel() * left.shape[-1]


def _convolution_size(result: Tensor, input: Tensor, weight: Tensor, *_: object, **__: object) -> int:
    return result.numel() * math.prod(weight.shape[1:])


def _transposed_size(_: Tensor, input: Tensor, weight: Tensor, *__: object, **___: object) -> int:
    return _convolution_size(input, input, weight)


def _attention_size(result: Tensor, query: Tensor, key: Tensor, *_: object, **__: object) -> int:
    return (query.numel() + result.numel()) * key.shape[-2]


def _einsum_size(result: Tensor, equation: str, *operands: Any) -> int:
    """An estimate: the result's size times that of each letter that is summed over."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, operand in zip(inputs.split(","), products.listed(operands), strict=False):
        head, _, tail = term.partition("...")
        summed |= dict(zip(head, operand.shape, strict=False))
        summed |= dict(zip(tail[::-1], operand.shape[::-1], strict=False))
    kept = output or [letter for letter in summed if len(re.findall(letter, inputs)) == 1]
    return result.numel() * math.prod(size for letter, size in summed.items() if letter not in kept)


def _table(rows: dict[str, Operation]) -> dict[Any, Operation]:
    """Each key lists names. They stand for every function and method that is so called."""
    return {
        getattr(home, name): operation
        for names, operation in rows.items()
        for name, home in itertools.product(names.split(), (torch, Tensor, functional))
        if hasattr(home, name)
    }


# What has multiply-adds is looked at on every target, so that the report can list it.
EVERYWHERE = _table(
    {
        "linear": Operation(PRODUCT, products.linear, _product_size),
        "addmm": Operation(PRODUCT, products.addmm, _sum_size),
        "matmul __matmul__": Operation("matmul", products.matmul, _product_size),
        "mv": Operation("matmul", _no_kernel, _product_size),
        "mm": Operation("matmul", products.mm, _product_size),
        "bmm": Operation("matmul", products.bmm, _product_size),
        "baddbmm": Operation("matmul", products.baddbmm, _sum_size),
        "conv1d": Operation(CONVOLUTION, partial(convolve, 1), _convolution_size),
        "conv2d": Operation(CONVOLUTION, partial(convolve, 2), _convolution_size),
        "scaled_dot_product_attention": Operation(ATTENTION, attend, _attention_size),
        "einsum": Operation("einsum", products.einsum, _einsum_size),
        internals.GROUPED_MM: Operation(PRODUCT, products.grouped_mm, _product_size),
        "conv3d": Operation(CONVOLUTION, _no_kernel, _convolution_size),
        "conv_transpose1d conv_transpose2d conv_transpose3d": Operation(
            CONVOLUTION, _no_kernel, _transposed_size
        ),
        "lstm gru rnn_tanh rnn_relu bilinear": Operation(PRODUCT, _no_kernel),
    }
) | {
    functional.multi_head_attention_forward: Operation(ATTENTION, internals.multi_head_steps, in_steps=True),
    internals.native_attention: Operation(ATTENTION, transformer.multi_head_attention, in_steps=True),
    internals.native_encoder_layer: Operation(ATTENTION, transformer.encoder_layer, in_steps=True),
}
WHERE_PYTORCH_IS_SCALAR = EVERYWHERE | _table(
    {
        "layer_norm": Operation("layer_norm", rowwise.layer_norm),
        "rms_norm": Operation("rms_norm", rowwise.rms_norm),
        "contiguous": Operation(None, rowwise.contiguous),
        "cat concat": Operation(None, rowwise.concatenate),
        "softmax": Operation("softmax", rowwise.softmax),
        **{name: Operation(name, rowwise.activation(name)) for name in rowwise.ACTIVATIONS},
        "relu_": Operation("relu", rowwise.activation("relu", inplace=True)),
        "add __add__ __radd__": Operation(None, rowwise.binary("add")),
        "add_ __iadd__": Operation(None, rowwise.binary("add", inplace=True)),
        "mul __mul__ __rmul__": Operation(None, rowwise.binary("multiply")),
    }
)
# `torch.batch_norm` takes its arguments in another order.
WHERE_PYTORCH_IS_SCALAR[functional.batch_norm] = Operation("batch_norm", rowwise.batch_norm)


class Interceptor(TorchFunctionMode):
    """It is on only while an offloaded module runs, and only in that thread."""

    def __init__(self, table: dict[Any, Operation]) -> None:
        self._table = table

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Every call of PyTorch comes here, down to `tensor.shape`, so the usual way out is kept short.
        if func not in self._table:
            return func(*args, **kwargs) if kwargs else func(*args)
        operation, kwargs = self._table[func], kwargs or {}
        if (not operation.kind and _is_slight(func, args)) or is_dynamo_compiling() or not running.calls:
            return func(*args, **kwargs)

        site = running.calls[-1][1]
        start = perf_counter()
        try:
            if types not in PLAIN_TYPES:
                raise Declined(f"an input is a {types[0].__name__}")
            if is_transformed():
                raise Declined("the call is under autocast, a transform or a dispatch mode")
            if operation.in_steps:
                with self:
                    return operation.run(*args, **kwargs)
            result = operation.run(site, *args, **kwargs)
        except (Declined, InvalidArgumentError, UnsupportedError) as error:
            reason = str(error)  # PyTorch takes the call, or raises the error that its users expect
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):
            if func is functional.multi_head_attention_forward:
                raise  # from PyTorch's own code
            reason = "its arguments are of a kind that kernels do not take"
        else:
            if result is None:
                return func(*args, **kwargs)
            site.usage.seconds_taken += perf_counter() - start
            return result
        result = func(*args, **kwargs)
        if operation.kind:
            _note_left(site.record(operation.kind), operation, reason, result, args, kwargs)
            warn_once(reason, is_released=Released in map(type, (*args, *kwargs.values())))
        return result


def _is_slight(func: Any, args: Any) -> bool:
    """Sums, products and copies of small tensors are common, and quickest in PyTorch."""
    first = args[0] if args else None
    if type(first) in (list, tuple) and first:
        first = first[0]
    if type(first) is not Tensor or first.numel() < rowwise.LEAST_ELEMENTS:
        return True
    return func is Tensor.contiguous and first.is_contiguous()


def _note_left(
    record: Record, operation: Operation, reason: str, result: Any, args: Any, kwargs: Any
) -> None:
    if record.declined != UNWATCHED:  # which says more
        record.declined = f"{operation.kind}: {reason}"
    first = result[0] if type(result) is tuple else result
    if type(first) is Tensor:
        with suppress(TypeError, AttributeError, RuntimeError):  # a rare spelling goes uncounted
            record.left += int(operation.count(first, *args, **kwargs))


def warn_once(reason: str, *, is_released: bool) -> None:
    """Warn of a slow call that was hardly meant to be. A model in training is meant to need gradients."""
    model, site = running.calls[0]
    if site.usage.warned or not (is_released or (reason == GRADIENTS and not model.training)):
        return
    site.usage.warned = True
    message = f"PyTorch, not brgemm, is running this offloaded model: {reason}."
    if is_released:
        message += " Its released weights are dequantised for every call, which is slow."
    if reason == GRADIENTS:
        message += " Call it under torch.no_grad() or torch.inference_mode(): eval() is not enough."
    warnings.warn(message, FallbackWarning, stacklevel=1)


_INTERCEPTORS = {False: Interceptor(EVERYWHERE), True: Interceptor(WHERE_PYTORCH_IS_SCALAR)}


def offered(function: Any) -> Callable[..., Any]:
    """One of the table's functions, as it is under the mode."""

    def taken_if_possible(*args: Any, **kwargs: Any) -> Any:
        return _INTERCEPTORS[running.calls[-1][1].scalar_peer].__torch_function__(function, (), args, kwargs)

    return taken_if_possible


def is_observed() -> bool:
    """Whether a tracer or a caller's own mode is on. It must see every call, and none that we would add."""
    modes = (type(mode_at(index)) for index in range(mode_count()))
    return bool(internals.tracing_state()) or any(
        x is not Interceptor and x.__module__ != internals.DEVICE_MODE for x in modes
    )


def listen(site: Site, on: bool) -> None:
    """Turn this thread's mode on or off, whatever it was. Other modes stay."""
    modes = [type(mode_at(index)) for index in range(mode_count())]
    if on and Interceptor not in modes:
        internals.push_mode(_INTERCEPTORS[site.scalar_peer])
    elif not on and Interceptor in modes:
        later = [internals.pop_mode() for _ in modes[modes.index(Interceptor) :]]
        for mode in reversed(later):
            if type(mode) is not Interceptor:
                internals.push_mode(mode)
    running.listening = on
