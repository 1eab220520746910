"""`offload`: checks everything, then packs each weight, and gives each module its site."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from brgemm.errors import InvalidArgumentError, UnsupportedError, choice, invalid
from brgemm.frontends.report import Report
from brgemm.frontends.torch import memory, mixin, operands, packed, programs, rowwise, standins, tracing
from brgemm.frontends.torch.layers import CONVOLUTION, PRODUCT, Recipe, Window
from brgemm.frontends.torch.packed import Owner, Role
from brgemm.frontends.torch.released import Contents, Released, restore
from brgemm.frontends.torch.sites import FASTER, Declined, Settings, Site, describe, site_of
from brgemm.frontends.torch.standins import stock_class
from brgemm.frontends.torch.summary import LiveReport
from brgemm.isa.capabilities import QUANTIZED, way_for
from brgemm.runtime import selection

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
        return self.module._parameters[self.name]  # type: ignore[return-value]

    @property
    def kind(self) -> str:
        return CONVOLUTION if isinstance(self.role, Window) else PRODUCT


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
    settings = _settings(quantize, target, compute)
    if any(isinstance(parameter, Released) for parameter in model.parameters()):
        raise InvalidArgumentError(
            "model was offloaded with keep_weights=False, so its float weights are gone. Load it again"
        )

    heads = set(_heads(model)) if settings.quantize == "int4" else set()
    sites = {
        module: Site(name or "(model)", replace(settings, quantize="int8") if module in heads else settings)
        for name, module in model.named_modules()
    }
    weights = [weight for module, site in sites.items() for weight in _survey(module, site)]
    weights = [weight for weight in weights if _passes_trial(weight)]

    releasable = set() if keep_weights else _releasable(model, weights)
    for parameter in model.parameters():
        packed.forget(parameter)
    for module, site in sites.items():
        mixin.uninstall(module)
        if site.target.isa.arch and not mixin.obstacle(module):
            mixin.install(module, site, wrap=module is model or _is_wrapped(module, sites))
    sizes = [weight.parameter.numel() for weight in weights]
    with _Progress(sum(sizes)) as bar:
        for weight, size in zip(weights, sizes, strict=True):
            _pack(weight, model, release=weight in releasable)
            bar.update(size)
    for module, site in sites.items():
        if isinstance(module, mixin.Offloaded) and standins.is_harmless(stock_class(module).forward):
            _foresee(module, site)
    return LiveReport(list(sites.values()), counted=sites[model].scalar_peer)


def _settings(quantize: str | None, target: str | None, compute: str | None) -> Settings:
    quantize = None if quantize is None else choice("quantize", quantize, QUANTIZED)
    compute = None if compute is None else choice("compute", compute, ["int8"])
    if compute and not quantize:
        raise invalid("compute", compute, "needs quantised weights: pass quantize= as well")
    selection.check_runnable(selection.resolve(target))
    return Settings(None if target is None else selection.requested(target), quantize, compute)


def _heads(model: nn.Module) -> Iterator[Any]:
    """The output layers, where int4 costs the most accuracy."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if hasattr(module, "get_output_embeddings"):
            yield module.get_output_embeddings()
        if module._parameters.get("weight") in tables or name.rpartition(".")[2] in HEAD_NAMES:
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


def _is_wrapped(module: nn.Module, sites: dict[nn.Module, Site]) -> bool:
    """Whether the module gets our `forward`. Every call of that costs a little, so it must have a use."""
    site, stock = sites[module], stock_class(module)
    is_pytorchs = stock.__module__.startswith("torch.nn.")
    if is_pytorchs and stock.forward is nn.Module.forward:
        return False  # a container
    if site.scalar_peer:
        return not is_pytorchs or bool(module._modules or site.records) or stock in rowwise.MODULES
    may_be_formula = not is_pytorchs and not module._modules
    return may_be_formula or any(PRODUCT in sites[part].records for part in module.modules())


def _survey(module: nn.Module, site: Site) -> Iterator[_Weight]:
    """Fill in the site's records with what can be foreseen, and give the weights to pack."""
    roles, reason = _roles(module), mixin.obstacle(module)
    matrices = {
        name: 0 if nn.parameter.is_lazy(x) else x.numel()
        for name, x in module._parameters.items()
        if x is not None
        and (nn.parameter.is_lazy(x) or sum(size > 1 for size in x.shape) > 1 or name in roles)
    }
    is_quantised_layer = hasattr(module, "_packed_params") and hasattr(module, "weight")
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return
    if isinstance(module, TABLES):
        site.record(PRODUCT).reason = f"{stock_class(module).__name__} is not a linear layer"
    elif reason and (roles or matrices or is_quantised_layer):
        record = site.record(PRODUCT)
        record.reason, record.weights = reason, sum(matrices.values())
    elif roles:
        for name, role in roles.items():
            weight = _Weight(module, site, name, role)
            record = site.record(weight.kind)
            record.weights += matrices.get(name, 0)
            if name in matrices:
                yield weight
            else:
                record.reason = "its weight is computed, not a parameter"
    elif matrices:
        is_convolution = isinstance(module, nn.modules.conv._ConvNd)
        record, name = site.record(CONVOLUTION if is_convolution else PRODUCT), stock_class(module).__name__
        record.reason = (
            f"{name} has no kernel" if is_convolution else f"no product by {name}'s weights has been seen"
        )
        record.weights = sum(matrices.values())


def _foresee(module: nn.Module, site: Site) -> None:
    """Fill in the records of the module's program, if it will have one."""
    parameters = list(module.parameters())
    if any(not isinstance(x, Released) and operands.obstacle(x, "it") for x in parameters):
        return
    dtype = parameters[0].dtype if parameters else torch.float32
    trace = tracing.trace(module, dtype)
    modules = standins.locate(module, trace.parts)
    if site.scalar_peer and not trace.steps and (kind := rowwise.MODULES.get(stock_class(module))):
        site.record(kind).what = kind  # the function mode will take it
    if not modules or programs.is_hooked(modules) or not programs.is_worthwhile(site, trace):
        return
    owners = [
        site_of(modules[step.weight[0]]) for step in trace.steps if step.operation == PRODUCT and step.weight
    ]
    if all(owner and owner.record(PRODUCT).what for owner in owners):
        with suppress(UnsupportedError):
            way_for(site.target, describe(dtype), describe(dtype))
            programs.foresee(site, trace, modules)


def _passes_trial(weight: _Weight) -> bool:
    """Whether the weight has a kernel. Raises if it cannot be quantised. Only two of its rows are packed."""
    parameter, site = weight.parameter, weight.site
    try:
        if reason := operands.obstacle(parameter, "its weight"):
            raise Declined(reason)
        if weight.kind == CONVOLUTION and not site.scalar_peer:
            raise Declined(f"{CONVOLUTION}: {FASTER}")
        if weight.kind == PRODUCT and parameter.ndim != 2:
            raise Declined("its weight is not a matrix")
        recipe = Recipe.of(parameter, weight.role, site.settings)
        if recipe.settings.quantize:
            rows = recipe.locate(parameter)
            try:
                _try_extremes(rows, recipe)
            except InvalidArgumentError:
                recipe.pack(parameter)  # for a message with the right channel in it
    except Declined as error:
        site.record(weight.kind).reason = str(error)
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
    """Those that are whole, and whose memory no other parameter or buffer of the model shares."""

    def place(tensor: Tensor) -> tuple[int, int]:
        return id(tensor.untyped_storage()), int(tensor.storage_offset())

    tensors = [
        x for module in model.modules() for x in (*module._parameters.values(), *module._buffers.values())
    ]
    users = Counter(place(x) for x in tensors if x is not None and not operands.obstacle(x, "it"))
    return {weight for weight in weights if users[place(weight.parameter)] == 1}


def _pack(weight: _Weight, model: nn.Module, *, release: bool) -> None:
    module, site, name, role = weight
    parameter, record = weight.parameter, site.record(weight.kind)
    try:
        if release:
            recipe = Recipe.of(parameter, role, site.settings)
            layer = recipe.pack(parameter)
            memory.page_out(parameter)
            ghost = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            contents = Contents(Recipe.of(ghost, role, site.settings), layer)
            place = ghost.shape, ghost.stride(), 0
            parameter = module._parameters[name] = restore(contents, place, True, parameter.requires_grad)  # type: ignore[assignment]
            memory.trim()
        if packed.prepare(Owner(site, name, parameter), role, model) is None:
            record.reason = "its weight lies in memory that others can write, so it is not packed"
        elif (bias := module._parameters.get("bias")) is not None:
            record.nbytes["bias"] = bias.numel() * torch.float32.itemsize
    except Declined as error:
        record.reason = str(error)
