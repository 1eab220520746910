"""Packed copies of a model's weights, found from whichever view of a parameter an operation is given."""

import itertools
import math
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn

from brgemm.arrays import Array
from brgemm.errors import BrgemmError
from brgemm.frontends.torch import writes
from brgemm.frontends.torch.internals import base_of, is_marked, layout_check
from brgemm.frontends.torch.layers import Layer, Recipe, Window
from brgemm.frontends.torch.operands import GRADIENTS, PLAIN, obstacle
from brgemm.frontends.torch.records import CONVOLUTION, Declined, Record, Site, running, site_of
from brgemm.frontends.torch.released import Released

MOST_COPIES = 3  # of a storage, in all its packed views. Further views are multiplied as they lie
COPIES = "_brgemm_copies"  # an attribute of a storage, or of a released weight's contents
UNWATCHED = "its weight lies in memory that others can write, so it is neither packed nor quantised"
Role: TypeAlias = bool | Window  # for a matrix, whether it is (IC, OC); or a convolution's window
_serials = itertools.count()
_packing = threading.RLock()
os.register_at_fork(
    before=_packing.acquire, after_in_parent=_packing.release, after_in_child=_packing.release
)


class Use:
    """One site's way to multiply by one view of a parameter."""

    def __init__(self, packed: Layer, recipe: Recipe, record: Record) -> None:
        self.packed = packed
        self.record = record
        self.oc = recipe.shape[0]
        self._layers: dict[int, tuple[bytes | None, Layer]] = {}  # by PyTorch's thread count

    def layer(self, site: Site, bias: Array | None) -> Any:
        """For this thread. A bias is small, and may be computed, so its values are compared."""
        stamp = None if bias is None else bias.tobytes()
        known = self._layers.get(get_num_threads())
        if known is None or known[0] != stamp:
            layer = self.packed.variant(bias=bias, threads=site.threads(), activation=None)
            known = self._layers[get_num_threads()] = stamp, layer
        return known[1]


class Copies:
    """All that was packed from one storage. The storage holds it, so they are freed together."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.watched = False
        self.holders = math.inf  # when watching last failed. It is tried again once there are fewer
        self.layers: dict[Recipe, Layer] = {}
        self.uses: dict[tuple[Any, ...], Use | str] = {}  # a string says why there is no kernel
        self.programs: dict[Hashable, Any] = {}  # of compiled graphs


class Owner(NamedTuple):
    site: Site
    name: str
    parameter: Tensor


def find(site: Site, weight: Any, role: Role) -> Use | None:
    """How to multiply by `weight`, which is packed if need be. None unless it is a parameter that can be."""
    kind = type(weight)
    if kind is not Released and (kind not in PLAIN or weight.layout is not torch.strided or weight.is_neg()):
        raise Declined(obstacle(weight, "its weight"))
    if weight.requires_grad and is_grad_enabled():
        raise Declined(GRADIENTS)

    copies = _good_copies(weight)
    key = (site, role, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    use = copies.uses.get(key) if copies else None
    if use is None:
        with _packing:
            use = _first_use(weight, role, key)
    if isinstance(use, str):
        raise Declined(use)
    return use


def convolution(site: Site, weight: Tensor, window: Window) -> Use:
    """A computed weight, as under weight_norm, is packed for one call. That is little beside convolving."""
    if use := find(site, weight, window):
        return use
    recipe = Recipe.of(weight, window, site.settings)
    record = site.record(CONVOLUTION)
    use = Use(recipe.pack(weight), recipe, record)
    record.what = record.what or CONVOLUTION
    return use


class Version:
    """Some weights as they are now. Unless `is_watched`, a write to one could go unseen."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        with _packing:
            self.is_watched = all(map(_watch, weights, weights))
        self._places = _places_of(weights) if self.is_watched else None
        # Dynamo may skip its own guards on a parameter that is still the same object.
        self._same_layouts = layout_check(weights)

    def holds(self, weights: Sequence[Tensor]) -> bool:
        try:
            return (
                self._same_layouts(*weights)
                and all(map(is_marked, weights))
                and _places_of(weights) == self._places
            )
        except KeyError:  # one has a new storage
            return False


def _places_of(weights: Sequence[Tensor]) -> list[tuple[int, Any]]:
    return [(x.untyped_storage().__dict__[COPIES].serial, x.storage_offset()) for x in weights]


def forget(parameter: Tensor) -> None:
    """Drop whatever was packed from this parameter's storage, and stop watching it."""
    if not obstacle(parameter, "it"):
        vars(parameter.untyped_storage()).pop(COPIES, None)
        writes.unwatch(parameter.untyped_storage())


def prepare(owner: Owner, role: Role) -> Use | None:
    """Pack a whole parameter ahead of its first call. Raises Declined if there is no kernel for it."""
    with _packing:
        return _pack(owner, owner.parameter, role)


def _home(tensor: Any) -> object:
    """What holds a tensor's values."""
    return tensor.contents if type(tensor) is Released else tensor.untyped_storage()


def _good_copies(tensor: Tensor) -> Copies | None:
    copies: Copies | None = _home(tensor).__dict__.get(COPIES)
    return None if copies and copies.watched and not is_marked(tensor) else copies


def copies_of(parameter: Tensor) -> Copies:
    if (copies := _good_copies(parameter)) is None:
        copies = vars(_home(parameter))[COPIES] = Copies()
    return copies


def _first_use(weight: Tensor, role: Role, key: tuple[Any, ...]) -> Use | str | None:
    if type(weight) is not Released and (reason := obstacle(weight, "its weight")):
        return reason
    owner = _owner(weight)
    if owner is None:
        return None
    use: Use | str | None
    try:
        use = _pack(owner, weight, role)
    except (BrgemmError, Declined) as error:
        use = str(error)
    if use is not None:
        copies_of(owner.parameter).uses[key] = use
    return use


def _pack(owner: Owner, view: Tensor, role: Role) -> Use | None:
    parameter = owner.parameter
    recipe = Recipe.of(view, role, owner.site.settings)
    record = owner.site.record(recipe.kind)
    if type(parameter) is not Released and not _watch(parameter, view):
        record.declined = UNWATCHED
        record.nbytes.clear()
        return None
    copies = copies_of(parameter)
    if recipe not in copies.layers:
        is_released = type(parameter) is Released
        stored = parameter.numel() if is_released else parameter.untyped_storage().nbytes() // view.itemsize
        if sum(math.prod(other.shape) for other in copies.layers) > MOST_COPIES * stored:
            return None
        layer = parameter.contents.pack(recipe) if type(parameter) is Released else recipe.pack(parameter)
        copies.layers[recipe] = layer
        record.nbytes[owner.name, recipe.offset, recipe.shape] = layer.nbytes
        record.declined = ""
    if not record.ran or view is parameter:
        record.what = recipe.describe()
    return Use(copies.layers[recipe], recipe, record)


def _watch(parameter: Tensor, view: Tensor) -> bool:
    """Arrange to learn of the next write. False if that cannot be, so that a copy could go stale."""
    copies = copies_of(parameter)
    holders = writes.holders(parameter)
    if not copies.watched and holders < copies.holders:
        if writes.watch(parameter, view):
            copies = copies_of(parameter)  # of its new storage, if it has moved
            copies.watched = True
        else:
            copies.holders = holders
    return copies.watched


def _owner(weight: Tensor) -> Owner | None:
    """The parameter that `weight` is a view of."""
    home = _home(weight)
    # Activations come here on every call, and must not cost a search.
    is_likely = (
        isinstance(weight, nn.Parameter) or isinstance(base_of(weight), nn.Parameter) or COPIES in vars(home)
    )
    for owner in _parameters(everywhere=is_likely):
        is_readable = isinstance(owner.parameter, Released) or not obstacle(owner.parameter, "it")
        if is_readable and _home(owner.parameter) is home:
            return owner
    return None


def _parameters(*, everywhere: bool) -> Iterator[Owner]:
    """The running module's, and then perhaps all those of its model or its compiled graph."""
    for module in itertools.chain(
        [running.calls[-1][0]], running.calls[0][0].modules() if everywhere else ()
    ):
        if site := site_of(module):
            yield from (Owner(site, *named) for named in module.named_parameters(recurse=False))
    if everywhere:
        given = zip(*running.inputs, strict=True)
        yield from (Owner(site, "weight", x) for x, site in given if isinstance(x, nn.Parameter))
