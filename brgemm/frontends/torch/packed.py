"""Packed copies of a model's weights, found from whichever view of a parameter an operation is given."""

import math
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch._C import _is_cow_tensor  # type: ignore[attr-defined]

from brgemm.arrays import Array
from brgemm.errors import BrgemmError
from brgemm.frontends.torch import memory, threads
from brgemm.frontends.torch.layers import Layer, Recipe, Window
from brgemm.frontends.torch.operands import GRADIENTS, PLAIN, obstacle
from brgemm.frontends.torch.released import Released
from brgemm.frontends.torch.sites import Declined, Record, Site, running, site_of
from brgemm.kernels.micro.activations import Activation

MOST_COPIES = 3  # of a storage, in all its packed views. Further views are multiplied as they lie
Role: TypeAlias = bool | Window  # for a matrix, whether it is (IC, OC); or a convolution's window
_packing = threading.RLock()
os.register_at_fork(
    before=_packing.acquire, after_in_parent=_packing.release, after_in_child=_packing.release
)


class Use:
    """One site's way to multiply by one view of a parameter."""

    def __init__(self, packed: Layer, recipe: Recipe, record: Record) -> None:
        self.packed, self.record, self.oc = packed, record, recipe.shape[0]
        self._layers: dict[tuple[int, Activation], tuple[bytes | None, Layer]] = {}

    def layer(self, site: Site, bias: Array | None, activation: Activation = None) -> Any:
        """For this thread. A bias is small, and may be computed, so its values are compared."""
        key, stamp = (get_num_threads(), activation), None if bias is None else bias.tobytes()
        known = self._layers.get(key)
        if known is None or known[0] != stamp:
            layer = self.packed.variant(bias=bias, threads=threads.count(site), activation=activation)
            known = self._layers[key] = stamp, layer
        return known[1]


class Copies:
    """All that was packed from one storage. The storage holds it, so they are freed together."""

    def __init__(self) -> None:
        self.marked = False  # see memory.py
        self.layers: dict[Recipe, Layer] = {}
        # A string says why there is no kernel, and None that the view is not packed.
        self.uses: dict[tuple[Any, ...], Use | str | None] = {}


class Owner(NamedTuple):
    site: Site
    name: str
    parameter: Tensor


def find(site: Site, weight: Any, role: Role, module: nn.Module | None = None) -> Use | None:
    """How to multiply by `weight`, which is packed if need be. None unless it is a parameter that can be.

    It is first looked for in `module`, or else in the running one.
    """
    kind = type(weight)
    if kind is Released:
        copies = weight.contents.__dict__.get("_brgemm_copies")
    elif kind in PLAIN and weight.layout is torch.strided and not weight.is_neg():
        copies = weight.untyped_storage().__dict__.get("_brgemm_copies")
        if copies is not None and copies.marked and not _is_cow_tensor(weight):
            copies = None
    else:
        raise Declined(obstacle(weight, "its weight"))
    if weight.requires_grad and is_grad_enabled():
        raise Declined(GRADIENTS)

    key = (site, role, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    try:
        use = copies.uses[key]
    except (AttributeError, KeyError):
        with _packing:
            use = _first_use(weight, role, key, running.modules[-1] if module is None else module)
    if type(use) is str:
        raise Declined(use)
    return use  # type: ignore[no-any-return]


def forget(parameter: Tensor) -> None:
    """Drop whatever was packed from this parameter's storage."""
    if not obstacle(parameter, "it"):
        vars(parameter.untyped_storage())["_brgemm_copies"] = Copies()


def prepare(owner: Owner, role: Role, model: nn.Module) -> Use | None:
    """Pack a whole parameter ahead of its first call. Raises Declined if there is no kernel for it."""
    with _packing:
        return _pack(owner, owner.parameter, role, model)


def _first_use(weight: Tensor, role: Role, key: tuple[Any, ...], module: nn.Module) -> Use | str | None:
    if type(weight) is not Released and (reason := obstacle(weight, "its weight")):
        return reason
    owner = _owner(weight, module)
    if owner is None:
        return None
    use: Use | str | None
    try:
        use = _pack(owner, weight, role, running.modules[0])
    except (BrgemmError, Declined) as error:
        use = str(error)
    copies = _copies(owner.parameter)
    if use is not None or not copies.layers:
        copies.uses[key] = use
    return use


def _pack(owner: Owner, view: Tensor, role: Role, model: nn.Module) -> Use | None:
    parameter, recipe = owner.parameter, Recipe.of(view, role, owner.site.settings)
    quantized = bool(recipe.settings.quantize)
    if type(parameter) is not Released and not _watch(parameter, model, quantized=quantized):
        return None
    copies, record = _copies(parameter), owner.site.record(recipe.kind)
    if recipe not in copies.layers:
        stored = parameter.untyped_storage().nbytes() // parameter.itemsize
        if sum(math.prod(other.shape) for other in copies.layers) > MOST_COPIES * stored:
            return None
        if type(parameter) is not Released:
            layer = recipe.pack(parameter)
        elif recipe == parameter.contents.recipe:
            layer = parameter.contents.layer
        else:
            layer = recipe.pack(parameter.contents.values())
        copies.layers[recipe] = layer
        record.nbytes[owner.name, recipe.offset, recipe.shape] = layer.nbytes
    if not record.ran or view is parameter:
        record.what = recipe.describe()
    return Use(copies.layers[recipe], recipe, record)


def _copies(parameter: Tensor) -> Copies:
    """Those that are still good."""
    holder = vars(parameter.contents if type(parameter) is Released else parameter.untyped_storage())
    copies: Copies | None = holder.get("_brgemm_copies")
    if copies is None or (copies.marked and not _is_cow_tensor(parameter)):
        copies = holder["_brgemm_copies"] = Copies()
    return copies


def _watch(parameter: Tensor, model: nn.Module, *, quantized: bool) -> bool:
    """Arrange to learn of the next write. False if that cannot be, so that a copy could go stale."""
    copies = _copies(parameter)
    if not copies.marked and not memory.mark_unchanged(parameter):
        # NumPy or another process may write to foreign memory, so it is read on every call, if that will do.
        if parameter.untyped_storage().is_shared() or not (quantized or memory.is_private_file(parameter)):
            return False
        memory.move(parameter, (x for x in model.parameters() if not obstacle(x, "it")))
        memory.mark_unchanged(parameter)
        copies = _copies(parameter)
    copies.marked = True
    return True


def _owner(weight: Tensor, likely: nn.Module) -> Owner | None:
    """The parameter that `weight` is a view of, in the `likely` module or else anywhere in the model."""

    def home(tensor: Tensor) -> object:
        if type(tensor) is Released:
            return tensor.contents
        return None if obstacle(tensor, "it") else tensor.untyped_storage()

    def candidates() -> Iterator[nn.Module]:
        yield likely
        # Activations come here on every call, and must not cost a search.
        base = weight if weight._base is None else weight._base
        if isinstance(base, nn.Parameter) or "_brgemm_copies" in vars(wanted):
            yield from running.modules[0].modules()

    wanted = home(weight)
    for module in candidates():
        for name, parameter in module._parameters.items():
            if parameter is not None and home(parameter) is wanted and (site := site_of(module)):
                return Owner(site, name, parameter)
    return None
