"""`offload`: finds what the kernels can run, packs it, and only then changes the model."""

from collections.abc import Iterator
from typing import Any

from torch import jit, nn

from brgemm.errors import InvalidArgumentError, choice, invalid
from brgemm.frontends.report import Fusion, Left, Report, Taken
from brgemm.frontends.torch import blocks, linear
from brgemm.frontends.torch.mixin import install, stock_class
from brgemm.frontends.torch.packed import Packed, Settings
from brgemm.isa.capabilities import QUANTIZED
from brgemm.kernels.activations import Activation
from brgemm.runtime import selection

HEAD_NAMES = ("lm_head", "head", "classifier", "score")


def offload(model: nn.Module, quantize: str | None = None, target: str | None = None) -> Report:
    """Run the model's linear layers on generated kernels, in calls that need no gradients.

    The model is changed in place, or not at all if this raises. `quantize` is "int8" or "int4".
    Offloading again starts afresh from the parameters, which are never changed.
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", model, "must be a torch.nn.Module")
    quantize = None if quantize is None else choice("quantize", quantize, QUANTIZED)
    selection.check_runnable(selection.resolve(target))
    target = None if target is None else selection.requested(target)

    names = {module: name or "(model)" for name, module in model.named_modules()}
    kinds = {module: kind for module in names if (kind := blocks.block_for(module))}
    sites = [(block, site) for block, kind in kinds.items() for site in kind.sites(block)]
    endings: dict[nn.Module, set[Activation]] = {}
    for _, site in sites:
        endings.setdefault(site.layer, set()).add(site.activation)

    reasons = dict(_obstacles(names))
    heads = set(_heads(names)) if quantize == "int4" else set()
    taken: dict[nn.Module, Packed] = {}
    for module, name in names.items():
        if linear.is_linear(module) and module not in reasons:
            settings = Settings(linear.is_conv1d(module), "int8" if module in heads else quantize, target)
            packed = _pack(name, module, settings, endings.get(module, {None}))
            if packed.obstacle:
                reasons[module] = packed.obstacle
            else:
                taken[module] = packed
    sites = [(block, site) for block, site in sites if site.layer in taken]

    fused = {block for block, _ in sites}
    for module in names:
        linear.release(module)
        if module in taken:
            linear.take(module, taken[module])
        elif module in fused or (
            isinstance(module, nn.TransformerEncoderLayer) and not taken.keys().isdisjoint(module.modules())
        ):
            install(module, kinds[module])

    return Report(
        tuple(Taken(names[module], _describe(packed)) for module, packed in taken.items()),
        tuple(Fusion(names[site.layer], site.what) for _, site in sites),
        tuple(Left(name, reasons[module]) for module, name in names.items() if module in reasons),
        sum(layer.nbytes for packed in taken.values() for layer in packed.layers.values() if layer),
    )


def _obstacles(names: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str]]:
    """Each module with a matrix of weights that is left for what it is, and why."""
    for module in names:
        if isinstance(module, nn.MultiheadAttention):
            yield module, "MultiheadAttention multiplies by its weights itself"
            yield module.out_proj, "MultiheadAttention reads its weights and never calls it"
        elif linear.is_linear(module):
            if reason := linear.obstacle(module):
                yield module, reason
        elif any(nn.parameter.is_lazy(x) or x.ndim > 1 for x in module.parameters(recurse=False)):
            if isinstance(module, jit.ScriptModule):
                yield module, "it is compiled by TorchScript"
            elif not isinstance(module, nn.utils.parametrize.ParametrizationList):
                yield module, f"{stock_class(module).__name__} is not a linear layer"


def _heads(names: dict[nn.Module, str]) -> Iterator[Any]:
    """The output layers, where int4 costs the most accuracy."""
    tables = {module.weight for module in names if isinstance(module, nn.Embedding)}
    for module, name in names.items():
        if hasattr(module, "get_output_embeddings"):
            yield module.get_output_embeddings()  # type: ignore[operator]
        if module._parameters.get("weight") in tables or name.rpartition(".")[2] in HEAD_NAMES:
            yield module


def _pack(name: str, module: nn.Module, settings: Settings, endings: set[Activation]) -> Packed:
    packed = Packed(settings, module._parameters["weight"], module._parameters["bias"])
    try:
        for activation in endings:
            packed.pack(activation)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from error
    return packed


def _describe(packed: Packed) -> str:
    assert packed.weight is not None
    settings, shape = packed.settings, packed.weight.shape
    ic, oc = shape if settings.transposed else reversed(shape)
    words = [f"{ic} -> {oc}", str(packed.dtype).removeprefix("torch.")]
    if settings.quantize:
        words.append(f"{settings.quantize} weights")
    if not packed.tracked:
        words.append("made in inference mode, so changes in place are not seen")
    return ", ".join(words)
