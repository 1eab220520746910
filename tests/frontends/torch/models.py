"""Small PyTorch models, and checks of who computed their results."""

import copy
import io
from contextlib import contextmanager
from unittest import mock

import pytest

import brgemm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

IC, OC = 32, 48
RVV = "rvv256"  # where everything is taken, and not products alone


def aten(names):
    return {f"aten::{name}" for name in names.split()}


PRODUCTS = aten("linear addmm mm _transformer_encoder_layer_fwd _native_multi_head_attention")
ARITHMETIC = PRODUCTS | aten(
    "convolution scaled_dot_product_attention layer_norm rms_norm batch_norm "
    "relu relu_ gelu silu tanh sigmoid leaky_relu hardtanh relu6 hardswish hardsigmoid_"
)
VIEWS = aten(
    "alias as_strided chunk detach expand flatten item _local_scalar_dense narrow numpy_T permute reshape "
    "_reshape_alias select slice split split_with_sizes squeeze t transpose unbind unsqueeze view"
)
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

    def spy(layer, *args, **kwargs):
        layers.append(layer)
        return call(layer, *args, **kwargs)

    with (
        mock.patch.object(brgemm.InnerProduct, "__call__", spy),
        torch.autograd.profiler.profile() as profile,
    ):
        yield layers, operators
    operators.update(event.name for event in profile.function_events)


def on_kernels(call, *args, **kwargs):
    """The result of a call in which PyTorch ran no linear layer."""
    with watched() as (layers, operators):
        result = call(*args, **kwargs)
    assert layers
    assert not operators & PRODUCTS
    return result


def all_on_kernels(call, *args, **kwargs):
    """The result of a call in which PyTorch ran no product, convolution, attention, norm or activation."""
    with watched() as (_, operators):
        result = call(*args, **kwargs)
    assert not operators & ARITHMETIC
    return result


def on_pytorch(call, *args):
    with watched() as (layers, _):
        result = call(*args)
    assert not layers
    return result


def compiled(model, *, dynamic=None, **options):
    torch.compiler.reset()
    return torch.compile(model, backend=brgemm.torch_backend, dynamic=dynamic, options=options)


def operators_of(call, *args, **kwargs):
    """The result of a repeated call, and the operators of PyTorch's that computed or copied in it."""
    call(*args, **kwargs)
    with torch.autograd.profiler.profile() as profile:
        result = call(*args, **kwargs)
    return result, {x.name for x in profile.function_events if x.name.startswith("aten::")} - VIEWS


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def pair(model, **options):
    """A stock copy of the model, and the report of offloading the model itself."""
    stock = copy.deepcopy(model.eval())
    return stock, brgemm.offload(model, **options)


def mlp(act=None):
    return nn.Sequential(nn.Linear(IC, OC), act or nn.GELU(), nn.Linear(OC, IC))


class Calling(nn.Module):
    """A module of the user's own, whose `forward` is `function(self, *inputs)`."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 4))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def by_hand(model, x):
    first, act, second = model
    return act(x @ first.weight.T + first.bias) @ second.weight.T + second.bias


def causal_lm(kind="llama", **options):
    if kind != "gpt2":
        options |= {"num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def names(rows):
    return [row.name for row in rows]
