"""`keep_weights=False`: what becomes of the float weights, and of everything that needed them."""

import copy
import weakref
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from models import IC, OC, causal_lm, close, mlp, nn, on_kernels, reloaded, torch
from support import needs_kernels

import brgemm
from brgemm import offload

pytestmark = needs_kernels


def released(model, **options):
    """A twin that keeps its weights. The model itself releases them."""
    twin = copy.deepcopy(model.eval())
    offload(twin, **options)
    offload(model, keep_weights=False, **options)
    return twin


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_results_are_the_same(kind, quantize, ids):
    model = causal_lm(kind, tie_word_embeddings=True)
    twin = released(model, quantize=quantize)
    with torch.inference_mode():
        close(on_kernels(model, ids).logits, twin(ids).logits, 0)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert type(model.lm_head.weight) is nn.Parameter


def test_each_float_weight_is_freed():
    model = mlp()
    storages = [weakref.ref(model[index].weight.untyped_storage()) for index in (0, 2)]
    offload(model, "int8", keep_weights=False)
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reading_gives_the_dequantised_values(dtype, tmp_path):
    model = causal_lm().to(dtype)
    layer = model.model.layers[0].mlp.up_proj
    values = torch.from_numpy(brgemm.InnerProduct(layer.weight, quantize="int4").dequantize()).to(dtype)
    offload(model, "int4", keep_weights=False)
    weight = layer.weight
    assert (weight.shape, weight.dtype, isinstance(weight, nn.Parameter)) == ((OC, IC), dtype, True)
    with torch.inference_mode():
        close(weight.reshape(-1).to("cpu").clone(), values.flatten(), 0)
    close(weight.data.T[3:5] * 1, values.T[3:5], 0)
    assert weight[0].tolist() == values[0].tolist()
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path).model.layers[0].mlp.up_proj.weight, values, 0)


def test_gradients_use_the_dequantised_values(x):
    model, plain = mlp(), mlp()
    offload(model, "int8", keep_weights=False)
    plain.load_state_dict(model.state_dict())
    with torch.enable_grad():
        for each in (model, plain):
            each(x).square().sum().backward()
    close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    with pytest.raises(brgemm.UnsupportedError, match="keep_weights"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[0].weight[1].zero_(),
        lambda model: setattr(model[0].weight, "data", torch.zeros(OC, IC)),
        lambda model: torch.add(torch.zeros(OC, IC), 1, out=model[0].weight.data),
        lambda model: model.load_state_dict({"0.weight": torch.zeros(OC, IC)}, strict=False),
        lambda model: model.load_state_dict({"0.bias": torch.ones(OC), "2.weight": torch.eye(IC)}, False),
        lambda model: model.load_state_dict(mlp().state_dict()),
        lambda model: offload(model, target="numpy"),
        offload,
        lambda model: model.double(),
    ],
)
def test_a_change_is_refused(change, x):
    model = mlp()
    twin = released(model, quantize="int8")
    with pytest.raises((brgemm.BrgemmError, RuntimeError), match="keep_weights"):
        change(model)
    close(on_kernels(model.to("cpu").float(), x), twin(x), 0)


READINGS = {
    "numpy": lambda weight: torch.tensor(weight.detach().numpy()),
    "asarray": lambda weight: torch.tensor(np.asarray(weight.data)),
    "dlpack": lambda weight: torch.tensor(np.from_dlpack(weight.detach())),
    "to_dlpack": lambda weight: torch.from_dlpack(torch.to_dlpack(weight.detach())),
    "shared": lambda weight: weight.share_memory_().clone(),
    "storage": lambda weight: torch.empty(0).set_(weight.untyped_storage(), 0, weight.shape).clone(),
    "set_": lambda weight: torch.empty(0).set_(weight.detach()).clone(),
    "data": lambda weight: setattr(other := torch.empty(0), "data", weight) or other.clone(),
    "bits": lambda weight: weight.detach().view(torch.int32).view(torch.float32),
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64).float(),
    "new parameter": lambda weight: nn.Parameter(weight.detach()) * 1,
    "pickled for a worker": lambda weight: ForkingPickler.loads(ForkingPickler.dumps(weight)).clone(),
    "as an input": lambda weight: torch.as_tensor(brgemm.matmul(weight, torch.eye(IC))),
    "as weights": lambda weight: torch.from_numpy(brgemm.InnerProduct(weight).dequantize()),
}


@pytest.mark.parametrize("reading", READINGS)
def test_any_reading_gives_the_values_or_an_error(reading):
    layer = nn.Linear(IC, OC)
    expected = layer.weight.detach().clone()
    offload(layer, keep_weights=False)
    with suppress(brgemm.BrgemmError, RuntimeError):
        close(READINGS[reading](layer.weight), expected, 0)
    close(layer.share_memory().weight * 1, expected, 0)


def test_a_released_weight_is_on_the_cpu():
    layer = nn.Linear(IC, OC)
    offload(layer, keep_weights=False)
    weight = layer.weight
    made = weight.new(2), weight.new_tensor([1]), weight.new_ones(2), torch.ones(2).to(weight), weight[[0, 2]]
    assert all(each.is_cpu and not each.is_meta for each in (weight, weight.T, *made))


def test_other_compilers_leave_released_layers_on_kernels(x):
    model = mlp()
    offload(model, "int4", keep_weights=False)
    close(torch.compile(model, backend="eager")(x), model(x), 0)


def test_biases_can_still_change(x):
    model = mlp()
    twin = released(model, quantize="int8")
    for each in (model, twin):
        each[0].bias.data.add_(1)
    close(on_kernels(model, x), twin(x), 0)


def test_attention_splits_a_released_weight(x):
    model = nn.MultiheadAttention(IC, 2)
    twin = released(model)
    close(on_kernels(model, x, x + 1, x + 2), twin(x, x + 1, x + 2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_stay_packed(duplicate, tmp_path):
    model, x = nn.Sequential(nn.Linear(512, 512)), torch.randn(3, 512)
    offload(model, "int4", keep_weights=False)
    other = duplicate(model)
    close(on_kernels(other, x), model(x), 0)
    torch.save(other, tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size < 512 * 512 * 0.65
