"""The table of PyTorch's functions that matter, and the function mode that looks each call up in it."""

import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _get_function_stack_at,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.torch import products, rowwise
from brgemm.frontends.torch.attention import ATTENTION, attend
from brgemm.frontends.torch.convolution import convolve
from brgemm.frontends.torch.layers import CONVOLUTION, PRODUCT
from brgemm.frontends.torch.operands import is_transformed
from brgemm.frontends.torch.sites import Declined, Site, running

T = TypeVar("T")


class Operation(NamedTuple):
    """`run` takes the running module's site and the call's own arguments. It may raise Declined."""

    kind: str | None  # under which a declined call is reported. None for what is taken only if it is large
    run: Callable[..., Tensor | None]
    count: Callable[..., int] = lambda *_, **__: 0  # its multiply-adds, from its result and its arguments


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
    for term, operand in zip(inputs.split(","), operands, strict=False):
        head, _, tail = term.partition("...")
        summed |= dict(zip(head, operand.shape, strict=False))
        summed |= dict(zip(tail[::-1], operand.shape[::-1], strict=False))
    kept = output or [letter for letter in summed if len(re.findall(letter, inputs)) == 1]
    return result.numel() * math.prod(size for letter, size in summed.items() if letter not in kept)


def _recurrent_size(_: Tensor, input: Tensor, *others: Any) -> int:
    weights = next(x for x in others if isinstance(x, list) and x[0].ndim == 2)
    return math.prod(input.shape[:-1]) * sum(x.numel() for x in weights if x.ndim == 2)


def _table(rows: dict[str, Operation]) -> dict[Any, Operation]:
    """Each key lists names. They stand for every function and method that is so called."""
    return {
        getattr(home, name): operation
        for names, operation in rows.items()
        for name, home in itertools.product(names.split(), (torch, Tensor, functional))
        if hasattr(home, name)
    }


# A copy of PyTorch's own function that does not hand itself to the mode, so that the mode sees its steps.
_multi_head_steps = FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)

# What has multiply-adds is looked at on every target, so that the report can list it.
EVERYWHERE = _table(
    {
        "linear": Operation(PRODUCT, products.linear, _product_size),
        "addmm": Operation(PRODUCT, products.addmm, _sum_size),
        "matmul __matmul__": Operation("matmul", products.matmul, _product_size),
        "mm": Operation("matmul", products.mm, _product_size),
        "bmm": Operation("matmul", products.bmm, _product_size),
        "baddbmm": Operation("matmul", products.baddbmm, _sum_size),
        "conv1d": Operation(CONVOLUTION, partial(convolve, 1), _convolution_size),
        "conv2d": Operation(CONVOLUTION, partial(convolve, 2), _convolution_size),
        "scaled_dot_product_attention": Operation(ATTENTION, attend, _attention_size),
        "einsum": Operation("einsum", products.einsum, _einsum_size),
        "_grouped_mm": Operation(PRODUCT, products.grouped_mm, _product_size),
        "conv3d": Operation(CONVOLUTION, _no_kernel, _convolution_size),
        "conv_transpose1d conv_transpose2d conv_transpose3d": Operation(
            CONVOLUTION, _no_kernel, _transposed_size
        ),
        "lstm gru rnn_tanh rnn_relu": Operation(PRODUCT, _no_kernel, _recurrent_size),
    }
)
WHERE_PYTORCH_IS_SCALAR = EVERYWHERE | _table(
    {
        "layer_norm": Operation("layer_norm", rowwise.layer_norm),
        "rms_norm": Operation("rms_norm", rowwise.rms_norm),
        "contiguous": Operation(None, rowwise.contiguous),
        "cat concat": Operation(None, rowwise.concatenate),
        "softmax": Operation("softmax", rowwise.softmax),
        **{
            name: Operation(rowwise.KINDS.get(name, name), rowwise.activation(name))
            for name in rowwise.ACTIVATIONS
        },
        "add __add__ __radd__": Operation(None, rowwise.binary("add")),
        "add_ __iadd__": Operation(None, rowwise.binary("add", inplace=True)),
        "mul __mul__ __rmul__": Operation(None, rowwise.binary("multiply")),
    }
)
WHERE_PYTORCH_IS_SCALAR[functional.batch_norm] = Operation(
    "batch_norm", rowwise.batch_norm
)  # torch's differs


class Interceptor(TorchFunctionMode):
    """It is on only while an offloaded module runs, and only in that thread."""

    def __init__(self, table: dict[Any, Operation]) -> None:
        self._table: dict[Any, Any] = table | {functional.multi_head_attention_forward: _multi_head_steps}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Every call of PyTorch comes here, down to `tensor.shape`, so the usual way out is kept short.
        if func not in self._table:
            return func(*args, **kwargs) if kwargs else func(*args)
        operation, kwargs = self._table[func], kwargs or {}
        if _is_slight(operation, args) or is_transformed() or not running.modules:
            return func(*args, **kwargs)
        if operation is _multi_head_steps:
            with self:
                return operation(*args, **kwargs)

        site = running.modules[-1]._brgemm_site
        try:
            result = operation.run(site, *args, **kwargs)
        except (Declined, InvalidArgumentError, UnsupportedError) as error:
            reason = str(error)  # PyTorch takes the call, or raises the error that its users expect
        except (TypeError, ValueError, AttributeError, RuntimeError):
            reason = "its arguments are of a kind that kernels do not take"
        else:
            return func(*args, **kwargs) if result is None else result
        result = func(*args, **kwargs)
        if operation.kind:
            _note_left(site, operation, reason, result, args, kwargs)
        return result


def _is_slight(operation: Any, args: Any) -> bool:
    """Sums, products and copies of small tensors are common, and quickest in PyTorch."""
    if operation is _multi_head_steps or operation.kind:
        return False
    first = args[0] if args else None
    if type(first) in (list, tuple) and first:
        first = first[0]
    return type(first) is not Tensor or first.numel() < rowwise.LEAST_ELEMENTS


def _note_left(site: Site, operation: Operation, reason: str, result: Any, args: Any, kwargs: Any) -> None:
    assert operation.kind
    record = site.record(operation.kind)
    record.reason = f"{operation.kind}: {reason}"
    first = result[0] if type(result) is tuple else result
    if type(first) is Tensor and not first.is_nested:
        with suppress(TypeError, AttributeError):  # a rare spelling goes uncounted
            record.left += operation.count(first, *args, **kwargs)


_INTERCEPTORS = {False: Interceptor(EVERYWHERE), True: Interceptor(WHERE_PYTORCH_IS_SCALAR)}


def heard(site: Site, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` with the mode on."""
    try:
        running.intercepting = True
        with _INTERCEPTORS[site.scalar_peer]:
            return function(*args, **kwargs)
    finally:
        running.intercepting = False


def unheard(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` with the mode off, until an offloaded module turns it on again."""
    depth = _len_torch_function_stack()
    if not depth or type(_get_function_stack_at(depth - 1)) is not Interceptor:
        return function(*args, **kwargs)
    mode = _pop_torch_function_stack()
    try:
        running.intercepting = False
        return function(*args, **kwargs)
    finally:
        running.intercepting = True
        _push_on_torch_function_stack(mode)
