"""Small PyTorch models, and checks of who computed their results."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest

import brgemm
from brgemm.primitives.gemm import fallback

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

IC, OC = 32, 48
PRODUCTS = {"aten::linear", "aten::addmm", "aten::_transformer_encoder_layer_fwd"}
ACTIVATIONS = {f"aten::{name}" for name in ("relu", "gelu", "silu", "tanh", "sigmoid", "erf")}
SMALL = {
    "vocab_size": 96,
    "hidden_size": IC,
    "intermediate_size": OC,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@contextmanager
def watched():
    """Yields the layers that get called, and a set that ends up with the operators that PyTorch ran."""
    layers, operators, call = [], set(), brgemm.InnerProduct.__call__

    def spy(layer, src, *args, **kwargs):
        if isinstance(src, torch.Tensor):
            layers.append(layer)
        return call(layer, src, *args, **kwargs)

    with (
        mock.patch.object(brgemm.InnerProduct, "__call__", spy),
        mock.patch.object(fallback, "compute", side_effect=AssertionError("NumPy did the work")),
        torch.autograd.profiler.profile() as profile,
    ):
        yield layers, operators
    operators.update(event.name for event in profile.function_events)


def on_kernels(call, *args, fused=False, **kwargs):
    """The result of a call in which PyTorch ran no linear layer, nor any activation if they are `fused`."""
    with watched() as (layers, operators):
        result = call(*args, **kwargs)
    assert layers
    assert not operators & (PRODUCTS | ACTIVATIONS if fused else PRODUCTS)
    return result


def on_pytorch(call, *args):
    with watched() as (layers, _):
        result = call(*args)
    assert not layers
    return result


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def pair(model, **options):
    """A stock copy of the model, and the report of offloading the model itself."""
    stock = copy.deepcopy(model.eval())
    return stock, brgemm.offload(model, **options)


def mlp(act=None):
    return nn.Sequential(nn.Linear(IC, OC), act or nn.GELU(), nn.Linear(OC, IC))


def by_hand(model, x):
    first, act, second = model
    return act(x @ first.weight.T + first.bias) @ second.weight.T + second.bias


def causal_lm(kind="llama", **options):
    if kind != "gpt2":
        options |= {"num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def names(rows):
    return [row.name for row in rows]
