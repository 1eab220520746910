"""Modules that spell out a norm or an activation are recognised by what they compute, and no others."""

import pytest
from models import IC, all_on_kernels, close, nn, pair, torch
from support import needs_kernels
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

pytestmark = needs_kernels
SEEN = []


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shift, self.gain, self.eps = (
            nn.Parameter(torch.ones(width)),
            nn.Parameter(torch.ones(width)),
            0.01,
        )

    def normal(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x / torch.sqrt((x**2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.shift + self.gain * self.normal(x)


class Clipped(Norm):
    def forward(self, x):
        return self.shift + self.gain * self.normal(x.clamp(-1000, 1000))


class Branching(Norm):
    def forward(self, x):
        return self.shift + self.gain * self.normal(x) if x.ndim == 2 else x


class OtherAxis(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)


class EpsOutside(Norm):
    def forward(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8)


class Remembering(Norm):
    def forward(self, x):
        self.last = x
        return self.shift + self.gain * self.normal(x)


class Telling(Norm):
    def forward(self, x):
        SEEN.append(x)
        return self.shift + self.gain * self.normal(x)


def made(kind, dtype=torch.float32):
    model = kind(IC).to(dtype)
    for parameter in model.parameters():
        parameter.normal_()
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, T5LayerNorm, CohereLayerNorm, Norm])
def test_norms_are_recognised(kind, dtype, tolerance, x):
    model, x = made(kind, dtype), x.to(dtype)
    stock, report = pair(model)
    close(all_on_kernels(model, x), stock(x), tolerance)
    assert [row.what for row in report.taken] == [
        "layer_norm" if kind in (Norm, CohereLayerNorm) else "rms_norm"
    ]


@pytest.mark.parametrize("kind", [Clipped, Branching, OtherAxis, EpsOutside, Remembering, Telling])
def test_look_alikes_run_as_written(kind, x):
    model = made(kind)
    stock, report = pair(model)
    close(model(1e4 * x), stock(1e4 * x), 0)
    assert not report.taken
    assert all(isinstance(seen, torch.Tensor) for seen in SEEN)


def test_a_formula_follows_its_module(x, monkeypatch):
    model = made(Norm)
    stock, _ = pair(model)
    model(x)
    for each in (model, stock):
        each.eps = 0.5
        each.gain.data.mul_(2)
    close(all_on_kernels(model, x), stock(x))
    close(model(x.bfloat16()), stock(x.bfloat16()), 0)
    close(model(x[..., :1]), stock(x[..., :1]), 0)
    monkeypatch.setattr(Norm, "normal", lambda self, x: x)
    close(model(x), stock(x), 0)
