"""Every private name of PyTorch's that the front end needs, and a test of what it assumes of them.

A missing name does not stop the import. `self_test` reports it, and then nothing is taken.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from brgemm.errors import UnsupportedError

_missing: list[str] = []


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        _missing.append(f"torch.{path}")
        return None


# Memory. Before any operator writes to a storage, PyTorch clears that storage's copy-on-write mark.
mark = _find("_lazy_clone")
is_marked = _find("_C._is_cow_tensor")
storage_address = _find("_C._data_address")  # unlike `data_ptr`, this does not count as a write
has_storage = _find("_C._has_storage")
tensor_holders = _find("Tensor._use_count")
_storage_object = _find("UntypedStorage._cdata")
COUNT_OFFSET = 8  # of the reference count in that C++ object. PyTorch 2.6 has no function that reads it
_layout_guard = _find("_C._dynamo.guards.TensorGuards")
base_of = operator.attrgetter("_base")
empty_strided = _find("_C._dynamo.guards._empty_strided_cpu")  # `torch.empty` takes several times as long

# This thread's stack of function modes.
mode_count = _find("_C._len_torch_function_stack")
mode_at = _find("_C._get_function_stack_at")
push_mode = _find("_C._push_on_torch_function_stack")
pop_mode = _find("_C._pop_torch_function_stack")
without_modes = _find("_C.DisableTorchFunction")
DEVICE_MODE = "torch.utils._device"  # where the mode that sets a default device is defined

# Tensors without memory.
make_wrapper = _find("Tensor._make_wrapper_subclass")
no_torch_function = _find("_C._disabled_torch_function_impl")
forbid_address = _find("_C._set_throw_on_mutable_data_ptr")
schema_of = operator.attrgetter("_schema")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_map_only = _find("utils._pytree.tree_map_only")

# Modules and operators.
CONVERT = "_apply"  # the method behind a module's `to`, `half` and the like
PARAMETERS = "_parameters"  # a module's own, in a dict
QUANTIZED_WEIGHTS = "_packed_params"  # an attribute of the layers that PyTorch has quantised
GROUPED_MM = "_grouped_mm"
NATIVE_FUNCTIONS = _find("_C._nn")  # the home of some that `functional` only wraps
LIBRARY = _find("_C.__file__")
native_attention = _find("_native_multi_head_attention")
native_encoder_layer = _find("_transformer_encoder_layer_fwd")
attention_backend = _find("_fused_sdp_choice")
FLASH = 1  # one of its answers
_suggest_memory_format = _find("_prims_common.suggest_memory_format")
uncompiled = _find("_disable_dynamo")  # `torch.compiler.disable` would import the compiler at once
MODULE_GLOBALS = vars(nn.modules.module)  # of the frames from which PyTorch calls a `forward`

_fake_tensor = _find("_subclasses.FakeTensor")
_autocasts = _find("_C._is_any_autocast_enabled")
tracing_state = _find("_C._get_tracing_state")
_functorch_is_active = _find("_C._are_functorch_transforms_active")
_dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
dual_level = functools.partial(getattr, forward_ad, "_current_level")  # -1 outside forward-mode autograd


def is_transformed() -> bool:
    """Whether something needs to see PyTorch's own operators, or changes their meaning."""
    return bool(
        is_dynamo_compiling()
        or _autocasts()
        or tracing_state()
        or _functorch_is_active()
        or _dispatch_mode_count()
        or dual_level() >= 0
    )


def storage_holders(tensor: Tensor) -> int:
    """How many tensors lie in this one's storage, itself included."""
    storage = tensor.untyped_storage()
    count = ctypes.c_uint32.from_address(_storage_object.__get__(storage) + COUNT_OFFSET)
    return count.value - 1  # less `storage` itself


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that as many other tensors have these ones' types, shapes and strides.

    It also fails once autocast, a tracer, a transform or a dispatch mode has come or gone.
    """
    return _layout_guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def has_channels_last(tensor: Tensor) -> bool:
    """PyTorch's own test, by which it lays out a convolution's result."""
    return tensor.stride(1) <= tensor.stride(3) and _suggest_memory_format(tensor) is torch.channels_last


def hint(number: Any) -> Any:
    """What a symbolic number of Dynamo's is in the call that is being compiled. It adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def symbols(values: Any) -> set[Any]:
    """The unknowns in the sizes, strides and integers among some of Dynamo's values."""
    numbers = []
    for x in tree_leaves(values):
        numbers += [*x.shape, *x.stride(), x.storage_offset()] if is_plain_fake(x) else [x]
    return set().union(*(x.node.expr.free_symbols for x in numbers if isinstance(x, torch.SymInt)))


def is_plain_fake(x: Any) -> bool:
    """Whether one of Dynamo's values stands for an ordinary tensor on the CPU."""
    return (
        type(x) is _fake_tensor and x.device.type == "cpu" and x.layout is torch.strided and not x.is_nested
    )


def _with_globals(function: Any, **names: Any) -> Any:
    return FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)


# A copy of PyTorch's function that does not hand itself to the mode, so that the mode sees its steps.
multi_head_steps = _with_globals(functional.multi_head_attention_forward, has_torch_function=lambda _: False)


def _others_override(tensors: Any) -> bool:
    """`has_torch_function`, as it would answer without our mode."""
    return mode_count() > 1 or any(
        type(x) is not Tensor and getattr(x, "__torch_function__", no_torch_function) is not no_torch_function
        for x in tensors
    )


# These modules leave their fast paths under any function mode, and the two paths differ in what they accept
# and give. The copies choose the path that they would have chosen without ours.
FAST_PATH_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_torch = SimpleNamespace(**vars(torch) | {"overrides": SimpleNamespace(has_torch_function=_others_override)})
UNDISTURBED = {kind.forward: _with_globals(kind.forward, torch=_torch) for kind in FAST_PATH_MODULES}


class Layouts(NamedTuple):
    """How this version of PyTorch lays out some results."""

    einsum_swaps: bool  # its operands, if all the second one's axes come first in the result
    flash_follows_query: bool


@functools.cache
def self_test() -> Layouts:
    """Try what is assumed of the names above. Raises UnsupportedError, with the reason, if it is untrue."""
    try:
        _require(not _missing, f"it has no {', '.join(_missing)}")
        with torch.inference_mode(False), without_modes():
            _test_memory()
            _test_state()
            matrix = torch.ones(2, 2, device="cpu")
            query = torch.ones(2, 2, 2, 2, device="cpu").permute(1, 2, 0, 3)
            attended = functional.scaled_dot_product_attention(query, query, query)
            return Layouts(
                einsum_swaps=torch.einsum("ik,jk->ji", matrix, matrix).is_contiguous(),
                flash_follows_query=attended.stride() == query.stride(),
            )
    except Exception as error:  # a private name may change in any way
        raise UnsupportedError(f"brgemm cannot work with PyTorch {torch.__version__}: {error}") from error


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def _test_memory() -> None:
    tensor = empty_strided((2, 3), (1, 2), torch.float32).fill_(1)
    address = tensor.data_ptr()
    _require(tensor.stride() == (1, 2), "it ignores the strides of a new tensor")
    _require(storage_holders(tensor) == tensor_holders(tensor) == 1, "it counts references in another way")
    check = layout_check([tensor])
    _require(check(tensor.clone()) and not check(tensor.contiguous()), "it does not compare layouts")
    view = tensor[1]
    _require(storage_holders(tensor) == tensor_holders(tensor) == 2, "it counts views in another way")
    _require(base_of(view) is tensor and has_storage(view), "a view does not know its base")
    mark(tensor)
    _require(storage_address(view) == address, "it gives another address for a storage")
    _require(is_marked(view), "it does not mark a storage")
    view.data.zero_()
    _require(not is_marked(tensor) and tensor.data_ptr() == address, "it does not show writes to a weight")
    mark(tensor).detach()
    tensor.numpy()
    _require(not is_marked(tensor) and not tensor.untyped_storage().resizable(), "it hides NumPy's views")


def _test_state() -> None:
    mode = torch.overrides.BaseTorchFunctionMode()
    depth = mode_count()
    push_mode(mode)
    _require(mode_at(depth) is pop_mode() is mode, "it keeps function modes in another way")
    tensor = torch.ones(1, device="cpu")
    with torch.autocast("cpu", enabled=False):
        check = layout_check([tensor])
    with torch.autocast("cpu"):
        _require(is_transformed() and not check(tensor), "it does not show autocast")
    _require(vars(nn.Module())[PARAMETERS] == {}, "it keeps parameters in another way")
    _require(hasattr(nn.Module, CONVERT), "it converts modules in another way")
    _require(schema_of(torch.ops.aten.zero_.default).arguments[0].alias_info.is_write, "it hides writes")
