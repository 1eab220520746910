"""`offload`: checks everything, then packs each weight, and gives each module its site."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from brgemm.errors import FallbackWarning, InvalidArgumentError, UnsupportedError, invalid
from brgemm.frontends.report import Left, Report
from brgemm.frontends.torch import attachment, internals, operands, packed, writes
from brgemm.frontends.torch.layers import Recipe, Window
from brgemm.frontends.torch.packed import Owner, Role
from brgemm.frontends.torch.records import (
    CONVOLUTION,
    FASTER,
    ROOT,
    Declined,
    Settings,
    Site,
    Usage,
    running,
)
from brgemm.frontends.torch.released import Contents, Released, restore
from brgemm.frontends.torch.summary import LiveReport

HEAD_NAMES = ("lm_head", "head", "classifier", "score")
ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
TABLES = (nn.Embedding, nn.EmbeddingBag)
PROGRESS_DELAY = 1  # seconds before the bar shows


class _Progress(tqdm):  # type: ignore[misc]
    """A bar on a terminal, once packing has taken a while."""

    monitor_interval = 0  # tqdm would otherwise leave a thread behind

    def __init__(self, total: int) -> None:
        words = {"desc": "Packing", "unit": " weights", "unit_scale": True}
        super().__init__(total=total, delay=PROGRESS_DELAY, leave=False, disable=None, **words)


class _Weight(NamedTuple):
    """A parameter that its module is known to multiply by."""

    module: nn.Module
    site: Site
    name: str
    role: Role

    @property
    def parameter(self) -> Tensor:
        return self.module.get_parameter(self.name)


def offload(
    model: nn.Module,
    quantize: str | None = None,
    target: str | None = None,
    *,
    compute: str | None = None,
    keep_weights: bool = True,
) -> Report:
    """Run the model's arithmetic on generated kernels, in calls that need no gradients.

    Args:
        model: It is changed in place, or not at all if an argument or a weight is refused. Offloading it
            again starts afresh from its parameters.
        quantize: "int8" or "int4" keeps the weights of linear products in that many bits.
        target: As for `InnerProduct`. "numpy" takes nothing, and so undoes an earlier `offload`.
        compute: "int8" also rounds the inputs of those products to 8 bits. It needs `quantize`.
        keep_weights: False releases each float weight once it is packed. The weights then cannot be changed.

    Returns:
        A report that follows the model's calls.
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", model, "must be a torch.nn.Module")
    if not isinstance(keep_weights, bool):
        raise invalid("keep_weights", keep_weights, "must be True or False")
    settings = Settings.check(quantize, target, compute)
    if any(isinstance(parameter, Released) for parameter in model.parameters()):
        raise InvalidArgumentError(
            "model was offloaded with keep_weights=False, so its float weights are gone. Load it again"
        )

    try:
        internals.self_test()
    except UnsupportedError as error:
        warnings.warn(f"{error}. Nothing is taken", FallbackWarning, stacklevel=2)
        return Report(left=(Left(ROOT, str(error)),), share=0.0)

    heads = set(_heads(model)) if settings.quantize == "int4" else set()
    usage = Usage()
    sites = {
        module: Site(name or ROOT, replace(settings, quantize="int8") if module in heads else settings, usage)
        for name, module in model.named_modules()
    }
    weights = [weight for module, site in sites.items() for weight in _survey(module, site)]
    weights = [weight for weight in weights if _passes_trial(weight)]

    releasable = set() if keep_weights else _releasable(model, weights)
    releasing = {weight.module for weight in releasable}
    for parameter in model.parameters():
        packed.forget(parameter)
    for module, site in sites.items():
        attachment.detach(module)
        if site.target.isa.arch and not attachment.obstacle(module):
            site.holds_released = not releasing.isdisjoint(module.modules())
            attachment.attach(module, site, enter=module is model or _is_entered(module, sites))
    try:
        with _Progress(sum(weight.parameter.numel() for weight in weights)) as bar:
            # Releasing comes first, since a census for the others would keep the floats alive.
            for weight in sorted(weights, key=releasable.__contains__, reverse=True):
                _pack(weight, release=weight in releasable)
                bar.update(weight.parameter.numel())
    finally:
        running.census = None
    return LiveReport(list(sites.values()))


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _heads(model: nn.Module) -> Iterator[Any]:
    """The output layers, where int4 costs the most accuracy."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if hasattr(module, "get_output_embeddings"):
            yield module.get_output_embeddings()
        if _own(module).get("weight") in tables or name.rpartition(".")[2] in HEAD_NAMES:
            yield module


def _roles(module: nn.Module) -> dict[str, Role]:
    """How the module will use its weights, by their names, as far as its class tells."""
    if isinstance(module, nn.Linear):
        return {"weight": False}
    if any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers")
        for base in type(module).__mro__
    ):
        return {"weight": True}  # GPT-2's linear layer
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        padding = module.padding if module.padding_mode == "zeros" else 0
        axes = len(module.kernel_size)
        return {"weight": Window.of(axes, module.stride, padding, module.dilation, module.groups)}
    if isinstance(module, nn.MultiheadAttention):
        return {name: False for name in ATTENTION_WEIGHTS if getattr(module, name) is not None}
    return {}


def _is_entered(module: nn.Module, sites: dict[nn.Module, Site]) -> bool:
    """Whether the module's calls go through us. That costs a little, so it must have a use."""
    if type(module).forward is nn.Module.forward or type(module) is nn.Identity:
        return False
    has_weights = any(sites[part].foreseen and not isinstance(part, TABLES) for part in module.modules())
    return sites[module].scalar_peer or has_weights


def _matrix_size(parameter: Tensor) -> int:
    """0 for a vector, and for a table with a batch axis of 1 in front, which is there to be added."""
    if nn.parameter.is_lazy(parameter) or parameter.ndim < 2 or (parameter.ndim > 2 and len(parameter) == 1):
        return 0
    return parameter.numel() if sum(size > 1 for size in parameter.shape) > 1 else 0


def _survey(module: nn.Module, site: Site) -> Iterator[_Weight]:
    """Fill in the site with what can be foreseen, and give the weights to pack."""
    name = type(module).__name__
    own = _own(module)
    roles = _roles(module)
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return  # its module counts these
    if isinstance(module, TABLES):
        site.foreseen = f"{name} is not a linear layer"
        return
    obstacle = attachment.obstacle(module)
    size = sum(x.numel() if key in roles and not obstacle else _matrix_size(x) for key, x in own.items())
    if nn.utils.parametrize.is_parametrized(module):
        size += sum(map(_matrix_size, module.get_submodule("parametrizations").parameters()))
    if hasattr(module, internals.QUANTIZED_WEIGHTS) and callable(unpack := getattr(module, "weight", None)):
        size += unpack().numel()
    if not (size or roles):
        return
    site.weights = size
    if obstacle:
        site.foreseen = obstacle
    elif roles:
        site.foreseen = "its weight is computed, not a parameter"  # unless it is packed
        yield from (_Weight(module, site, key, role) for key, role in roles.items() if key in own)
    elif hasattr(module, "transposed"):  # a convolution
        site.foreseen = f"{name} has no kernel"
    else:
        site.foreseen = f"no product by {name}'s weights has been seen"


def _passes_trial(weight: _Weight) -> bool:
    """Whether the weight has a kernel. Raises if it cannot be quantised. Only two of its rows are packed."""
    parameter, site = weight.parameter, weight.site
    try:
        if reason := operands.obstacle(parameter, "its weight"):
            raise Declined(reason)
        if not site.target.isa.arch:
            raise Declined(f"the target {site.target.name} has no kernels")
        if isinstance(weight.role, Window) and not site.scalar_peer:
            raise Declined(f"{CONVOLUTION}: {FASTER}")
        if isinstance(weight.role, bool) and parameter.ndim != 2:
            raise Declined("its weight is not a matrix")
        recipe = Recipe.of(parameter, weight.role, site.settings)
        if recipe.settings.quantize:
            rows = recipe.locate(parameter)
            try:
                _try_extremes(rows, recipe)
            except InvalidArgumentError:
                recipe.pack(parameter)  # for a message with the right channel in it
    except Declined as error:
        site.foreseen = str(error)
        return False
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{site.name}: {error}") from error
    return True


def _try_extremes(rows: Tensor, recipe: Recipe) -> None:
    """Quantising can fail only on the rows with the greatest and the least magnitude."""
    peaks = torch.maximum(rows.amax(1), -rows.amin(1)).float().nan_to_num(torch.inf, torch.inf)
    extremes = rows[[int(peaks.argmax()), int(peaks.masked_fill(peaks == 0, torch.inf).argmin())]]
    Recipe.of(extremes, False, recipe.settings).pack(extremes)


def _releasable(model: nn.Module, weights: list[_Weight]) -> set[_Weight]:
    """Those whose memory no other tensor of the model shares."""
    spans = [
        _span(x)
        for module in model.modules()
        for x in (*_own(module).values(), *module.buffers(recurse=False), *vars(module).values())
        if not operands.obstacle(x, "it")
    ]

    def is_alone(start: int, stop: int) -> bool:
        return sum(start < other_stop and other_start < stop for other_start, other_stop in spans) == 1

    return {weight for weight in weights if is_alone(*_span(weight.parameter))}


def _span(tensor: Tensor) -> tuple[int, int]:
    """The addresses between which a tensor lies."""
    start = internals.storage_address(tensor) + tensor.storage_offset() * tensor.itemsize
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _pack(weight: _Weight, *, release: bool) -> None:
    module, site, name, role = weight
    try:
        if release:
            module.register_parameter(name, _release(weight))
            writes.trim()
        use = packed.prepare(Owner(site, name, weight.parameter), role)
        if use and (bias := _own(module).get("bias")) is not None:
            use.record.nbytes["bias"] = bias.numel() * torch.float32.itemsize
    except Declined as error:
        site.foreseen = str(error)


def _release(weight: _Weight) -> Any:
    """Pack a weight, and give the parameter that is to stand for it."""
    parameter = weight.parameter
    settings = weight.site.settings
    layer = Recipe.of(parameter, weight.role, settings).pack(parameter)
    writes.page_out(parameter)
    ghost = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    contents = Contents(Recipe.of(ghost, weight.role, settings), layer)
    return restore(contents, (ghost.shape, ghost.stride(), 0), True, parameter.requires_grad)
