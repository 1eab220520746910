"""What stands in a model for a weight whose floats `keep_weights=False` has released."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from brgemm import tensors
from brgemm.errors import UnsupportedError
from brgemm.frontends.torch import internals
from brgemm.frontends.torch.internals import tree_leaves, tree_map_only
from brgemm.frontends.torch.layers import Layer, Recipe


class Contents:
    """Stands for the storage of a contiguous weight: the layer that was packed from all of it."""

    def __init__(self, recipe: Recipe, layer: Layer) -> None:
        self.recipe, self.layer = recipe, layer

    def values(self) -> Tensor:
        """The storage's dequantised values, as a flat tensor."""
        weights = torch.from_numpy(self.layer.dequantize())
        flat = torch.empty(weights.numel(), dtype=self.recipe.dtype, device="cpu")
        self.recipe.locate(flat).copy_(weights)
        return flat

    def pack(self, recipe: Recipe) -> Layer:
        """The layer for all of the weight, or for a view of it."""
        return self.layer if recipe == self.recipe else recipe.pack(self.values())

    def __getstate__(self) -> tuple[Recipe, Tensor]:
        # torch.save stores a tensor as it is, where it would swell bytes by half.
        return self.recipe, torch.frombuffer(bytearray(pickle.dumps(self.layer)), dtype=torch.uint8)

    def __setstate__(self, state: tuple[Recipe, Tensor]) -> None:
        self.recipe, self.layer = state[0], pickle.loads(tensors.view(state[1].cpu()).data)


class Released(Tensor):
    """It has the weight's shape and type, and so have its views. Reading gives dequantised values."""

    contents: Contents
    __torch_function__ = internals.no_torch_function

    @staticmethod
    def __new__(cls: Any, contents: Contents, shape: Any, strides: Any, offset: Any) -> "Released":
        # It only says that it is on the CPU. Otherwise `other.data = self` would take its null address.
        kind = {"dtype": contents.recipe.dtype, "device": "meta", "dispatch_device": True}
        with torch.inference_mode(False):  # a view of a normal tensor must be normal too
            tensor: Released = internals.make_wrapper(cls, shape, strides, offset, **kind)
        internals.forbid_address(tensor)  # or C++ would hand out a null pointer
        tensor.contents = contents
        return tensor

    @property
    def place(self) -> tuple[Any, ...]:
        return tuple(self.shape), self.stride(), self.storage_offset()

    def dequantized(self) -> Tensor:
        return self.contents.values().as_strided(*self.place)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        kwargs = kwargs or {}
        for index, argument in enumerate(internals.schema_of(func).arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.alias_info and argument.alias_info.is_write and cls in map(type, tree_leaves(given)):
                _refuse_change()
        if func.is_view:
            # Those that may copy, such as `to` and `reshape`, come apart into plainer operators.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if func is not torch.ops.aten.view.dtype:
                return cls._view(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def _view(cls, func: Any, args: Any, kwargs: Any) -> Any:
        """A tensor without data tells where the view lies."""
        contents = args[0].contents
        size = torch.Size(contents.recipe.shape).numel()
        ghost = torch.empty(size, dtype=args[0].dtype, device="meta").as_strided(*args[0].place)
        views = func(ghost, *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda x: cls(contents, x.shape, x.stride(), x.storage_offset()), views)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # `Module.to` assigns even when it changes nothing.
        if type(value) is not Released or value.contents is not self.contents or value.place != self.place:
            _refuse_change()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantized().numpy()
        array.flags.writeable = False
        return array

    # These two would go by the device that it really has.
    new: Any = property(lambda self: torch.empty(0, dtype=self.dtype, device="cpu").new)
    new_tensor: Any = property(lambda self: self.new().new_tensor)

    def tolist(self) -> Any:
        return self.dequantized().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_memory()

    def untyped_storage(self) -> NoReturn:
        _refuse_memory()

    def data_ptr(self) -> NoReturn:
        _refuse_memory()

    def share_memory_(self) -> "Released":
        return self  # it never changes, so another process's copy is as good

    def is_shared(self) -> bool:
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self.contents, self.place, isinstance(self, nn.Parameter), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return restore(*self.__reduce_ex__(None)[1])  # the contents never change, so copies share them

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Released({self.contents.recipe.describe()})"


def restore(contents: Contents, place: tuple[Any, ...], is_parameter: bool, requires_grad: bool) -> Tensor:
    tensor = Released(contents, *place)
    with torch.inference_mode(False):
        return nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _released(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = module.named_parameters(remove_duplicate=False)
    return ((name, x) for name, x in named if isinstance(x, Released))


def with_values(state: dict[str, Any]) -> dict[str, Any]:
    """A `state_dict`, with values in place of released weights. `keep_vars` keeps the parameters."""
    for name, value in state.items():
        if type(value) is Released and not isinstance(value, nn.Parameter):
            state[name] = value.dequantized()
    return state


def check_loading(module: nn.Module, state: Any, strict: bool = True, assign: bool = False, **_: Any) -> None:
    """Refuse a `load_state_dict` that would fail halfway."""
    if not assign and any(name in state for name, _ in _released(module)):
        _refuse_change()


def check_conversion(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Refuse a `to` that would fail halfway."""
    if any(convert(weight) is not weight for _, weight in _released(module)):
        _refuse_change()


def _refuse_memory() -> NoReturn:
    raise UnsupportedError(
        "this weight has no memory: offload(keep_weights=False) released it. clone() gives its values"
    )


def _refuse_change() -> NoReturn:
    raise UnsupportedError(
        "this weight cannot be changed: offload(keep_weights=False) released it. Load the model again"
    )
