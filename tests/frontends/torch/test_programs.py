"""Modules that only chain layers run as one program, whatever their class, and as written if they change."""

import copy

import pytest
from models import (
    IC,
    RVV,
    all_on_kernels,
    causal_lm,
    close,
    mlp,
    nn,
    on_kernels,
    pair,
    torch,
    transformers,
)
from support import needs_kernels
from torch.nn import functional

pytestmark = needs_kernels


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act, self.drop = (
            nn.Linear(IC, IC),
            nn.Linear(IC, IC),
            nn.ReLU(inplace=True),
            nn.Dropout(),
        )
        self.gated = True

    def forward(self, x):
        hidden = functional.gelu(self.a(x))
        return x + self.drop(self.b(x) * hidden if self.gated else hidden)


class ReadTwice(Block):
    def forward(self, x):
        hidden = self.a(x)
        return torch.tanh(hidden) + hidden


class Overwritten(Block):
    def forward(self, x):
        hidden = self.a(x)
        self.act(self.drop(hidden))
        return self.b(hidden) * hidden


class OutOfOrder(Block):
    def forward(self, x):
        return torch.sigmoid((self.a(x) + x) * x)


class WritesItsInput(Block):
    def forward(self, x):
        return self.a(self.act(x))


class TwoInputs(Block):
    def forward(self, x, residual):
        return self.a(x) + residual


def fusions(report):
    return [(row.name, row.what) for row in report.fusions]


@pytest.mark.parametrize("target", [None, RVV])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (mlp, [("0", "gelu")]),
        (lambda: mlp(transformers.activations.NewGELUActivation()), [("0", "gelu_tanh")]),
        (lambda: causal_lm().model.layers[0].mlp, [("gate_proj", "silu * up_proj")]),
        (Block, [("a", "gelu"), ("b", "* a + residual")]),
        (ReadTwice, []),
        (Overwritten, [("a", "relu"), ("b", "* a")]),
        (OutOfOrder, [("a", "+ residual")]),
    ],
)
def test_what_follows_a_linear_layer_is_fused(make, expected, target, x):
    model = make()
    stock, report = pair(model, target=target)
    assert fusions(report) == expected
    for src in (x, x[:1], x[0, 0]):
        close(all_on_kernels(model, src), stock(src))
    assert fusions(report) == expected


def test_a_repeated_call_is_neither_traced_checked_nor_planned_again(x, monkeypatch):
    model = nn.Sequential(nn.LayerNorm(IC), Block())
    stock, _ = pair(model)
    model(x)
    for name in ("frontends.torch.tracing.trace", "frontends.torch.packed.find", "runtime.shortcuts._Entry"):
        monkeypatch.setattr(f"brgemm.{name}", None)
    close(all_on_kernels(model, 2 * x), stock(2 * x))


def test_an_input_is_still_written_in_place(x):
    model, other = WritesItsInput(), x.clone()
    stock, _ = pair(model)
    close((on_kernels(model, x), x), (stock(other), other))


def test_inputs_may_be_one_tensor_strided_or_broadcast(x):
    model = TwoInputs()
    stock, _ = pair(model)
    for inputs in [(x, x), (x, x[0]), (x.transpose(0, 1), x[0, 0]), (x, 2), (x[0], x), (x, x.double())] * 2:
        close(on_kernels(model, *inputs), stock(*inputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "gated", False),
        lambda model: setattr(model, "b", copy.deepcopy(model.a)),
        lambda model: setattr(model.b, "weight", model.a.weight),
        lambda model: setattr(model.b, "bias", None),
        lambda model: setattr(model.a, "forward", torch.neg),
        lambda model: model.drop.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda model: model.train(),
    ],
)
def test_a_program_follows_its_module(change, x):
    model = Block()
    stock, _ = pair(model)
    model(x)
    results = []
    for each in (model, stock):
        change(each)
        torch.manual_seed(1)
        results.append(each(x))
    close(*results)


def test_a_sequential_can_grow(x):
    model = mlp()
    stock, _ = pair(model)
    model(x)
    close(model.append(nn.Tanh())(x), stock.append(nn.Tanh())(x))


def test_a_call_that_needs_gradients_follows_one_that_did_not(x):
    model = mlp().requires_grad_(False)
    pair(model)
    with torch.enable_grad():
        assert not model(x).requires_grad
        assert model(x.clone().requires_grad_()).requires_grad
        assert model.requires_grad_()(x).requires_grad


def test_autocast_follows_a_plain_call(x):
    model = mlp()
    stock, _ = pair(model)
    model(x)
    with torch.autocast("cpu"):
        close(model(x), stock(x), 0)
