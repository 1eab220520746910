"""Blocks that hand an activation, a gate or a residual to the linear layer before it.

A block looks at its parts on every call and changes none of them. So a part may be shared, replaced,
hooked or called on its own, and the block then does what it did before. Parts are read from `_modules`
where they must be there, since a module's attributes take ten times as long.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from brgemm.frontends.torch.activations import recognise
from brgemm.frontends.torch.linear import Offloaded
from brgemm.frontends.torch.mixin import Mixin, stock_class, stock_forward
from brgemm.kernels.activations import Activation


@dataclass(frozen=True)
class Site:
    """A fusion that a block would make now, if the layer were taken."""

    layer: nn.Module
    activation: Activation
    what: str


def _skippable(*parts: Any) -> bool:
    """Whether no hook expects to see any of these modules called."""
    if is_dynamo_compiling() or _global_forward_hooks or _global_forward_pre_hooks:
        return False
    for part in parts:
        if isinstance(part, nn.Module) and (
            part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__
        ):
            return False
    return True


def _site(layer: Any, act: Any, then: str = "") -> Iterator[Site]:
    if _skippable(layer, act) and (activation := recognise(act)):
        yield Site(layer, activation, f"{activation}{then}")


def _fused(layer: Any, act: Any, src: Any, mul: Any = None) -> Tensor | None:
    activation = recognise(act) if isinstance(layer, Offloaded) and _skippable(layer, act) else None
    return None if activation is None else layer._run(src, activation, mul)


def _activated(layer: Any, act: Any, src: Any) -> Any:
    result = _fused(layer, act, src)
    return act(layer(src)) if result is None else result


class Block(Mixin):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        yield from ()


class Chain(Block):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        for layer, act in pairwise(block):
            yield from _site(layer, act)

    def forward(self: Any, input: Any) -> Any:
        steps: list[Any] = [*self, None]
        index = 0
        while index < len(steps) - 1:
            result = _fused(steps[index], steps[index + 1], input)
            if result is None:
                input, index = steps[index](input), index + 1
            else:
                input, index = result, index + 2
        return input


class Intermediate(Block):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        return _site(block.dense, block.intermediate_act_fn)

    def forward(self: Any, hidden_states: Any) -> Any:
        return _activated(self._modules["dense"], self.intermediate_act_fn, hidden_states)


class Residual(Block):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        if _adds(block.dense, block.dropout):
            yield Site(block.dense, None, "+ residual")

    def forward(self: Any, hidden_states: Any, input_tensor: Any) -> Any:
        parts, total = self._modules, None
        dense, dropout = parts["dense"], parts["dropout"]
        if isinstance(dense, Offloaded) and _adds(dense, dropout):
            total = dense._run(hidden_states, add=input_tensor)
        return parts["LayerNorm"](dropout(dense(hidden_states)) + input_tensor if total is None else total)


def _adds(layer: Any, dropout: Any) -> bool:
    return type(dropout) is nn.Dropout and not dropout.training and _skippable(layer, dropout)


class Mlp(Block):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        return _site(block.c_fc, block.act)

    def forward(self: Any, hidden_states: Any) -> Any:
        return self.dropout(self.c_proj(_activated(self.c_fc, self.act, hidden_states)))


class GatedMlp(Block):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        return _site(block.gate_proj, block.act_fn, " * up_proj")

    def forward(self: Any, x: Any) -> Any:
        parts = self._modules
        gate, act, up = parts["gate_proj"], self.act_fn, parts["up_proj"](x)
        hidden = _fused(gate, act, x, up)
        return parts["down_proj"](act(gate(x)) * up if hidden is None else hidden)


class NoFastPath(Block):
    """TransformerEncoderLayer's fast path reads its layers' weights and never calls them."""

    @property
    def activation_relu_or_gelu(self) -> int:
        return 0  # the one condition of that path which means nothing else

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        vars(self)["activation_relu_or_gelu"] = value


class EncoderLayer(NoFastPath):
    @staticmethod
    def sites(block: Any) -> Iterator[Site]:
        return _site(block.linear1, block.activation)

    def _ff_block(self: Any, x: Any) -> Any:
        return self.dropout2(self.linear2(self.dropout(_activated(self.linear1, self.activation, x))))


# Classes of transformers, and the names that their forward uses. A release that uses others is not fused.
_TRANSFORMERS: list[tuple[type[Block], set[str], set[str]]] = [
    (
        Intermediate,
        {"BertIntermediate", "RobertaIntermediate", "XLMRobertaIntermediate", "MPNetIntermediate"},
        {"dense", "intermediate_act_fn"},
    ),
    (
        Residual,
        {f"{model}{part}Output" for model in ("Bert", "Roberta", "XLMRoberta") for part in ("", "Self")},
        {"dense", "dropout", "LayerNorm"},
    ),
    (Mlp, {"GPT2MLP"}, {"c_fc", "act", "c_proj", "dropout"}),
    (
        GatedMlp,
        {"LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP"},
        {"gate_proj", "act_fn", "up_proj", "down_proj"},
    ),
]


def block_for(module: nn.Module) -> type[Block] | None:
    forward = stock_forward(module)
    if isinstance(module, nn.TransformerEncoderLayer):
        stock: Any = stock_class(module)
        known = nn.TransformerEncoderLayer
        unchanged = forward is known.forward and stock._ff_block is known._ff_block
        return EncoderLayer if unchanged and "_ff_block" not in vars(module) else NoFastPath
    if forward is nn.Sequential.forward:
        return Chain
    if getattr(forward, "__module__", "").startswith("transformers.models."):
        for block, classes, names in _TRANSFORMERS:
            if forward.__qualname__.split(".")[0] in classes and set(forward.__code__.co_names) == names:
                return block
    return None
