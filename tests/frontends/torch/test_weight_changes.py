"""Whatever PyTorch code does to a weight or a bias, the next call gives what the stock model would."""

import copy
from unittest import mock

import numpy as np
import pytest
from models import IC, OC, by_hand, close, mlp, nn, on_kernels, pair, torch
from support import needs_kernels
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import brgemm
from brgemm import offload
from brgemm.frontends.torch.layers import Recipe

pytestmark = needs_kernels


def step(model, **options):
    with torch.enable_grad():
        model(torch.randn(4, IC)).sum().backward()
    model(torch.randn(4, IC))
    torch.optim.AdamW(model.parameters(), lr=0.1, **options).step()


def cut(model):
    model[2].weight.data, model[2].bias.data = model[2].weight.data[:20], model[2].bias.data[:20]


def in_inference_mode(model):
    with torch.inference_mode():
        model[0].weight.data.mul_(2)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "load_state_dict, assigning": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "new weight": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(OC, IC))),
    "new bias": lambda model: setattr(model[2], "bias", nn.Parameter(torch.randn(IC))),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(OC, IC)),
    "same data, other strides": lambda model: setattr(
        model[0].weight, "data", model[0].weight.view(IC, OC).T
    ),
    "fewer rows": cut,
    "weight in place": lambda model: model[0].weight[3].add_(1),
    "bias in place": lambda model: model[0].bias.data.zero_(),
    "through data": lambda model: model[0].weight.data.copy_(torch.randn(OC, IC)),
    "through a view's data": lambda model: model[0].weight.T[1].data.data.fill_(1),
    "through state_dict": lambda model: model.state_dict()["0.weight"].data.neg_(),
    "out": lambda model: torch.randn(OC, IC, out=model[0].weight.data),
    "foreach": lambda model: torch._foreach_mul_([p.data for p in model.parameters()], 2),
    "one flat vector": lambda model: vector_to_parameters(
        2 * parameters_to_vector(model.parameters()), model.parameters()
    ),
    "inference mode": in_inference_mode,
    "to and back": lambda model: model.bfloat16().float(),
    "optimizer": step,
    "fused optimizer": lambda model: step(model, fused=True),
}


def mapped(model, folder):
    """With its parameters in a file's pages, as `from_pretrained` leaves them."""
    torch.save(model.state_dict(), folder / "weights.pt")
    model.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
    return model


def no_packing():
    return mock.patch.object(Recipe, "pack", side_effect=AssertionError("it packed again"))


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_follows(change, from_file, x, tmp_path):
    model = mapped(mlp(), tmp_path) if from_file else mlp()
    offload(model)
    before = model(x)
    CHANGES[change](model)
    after = on_kernels(model, x)
    assert not torch.equal(after, before)
    close(after, by_hand(model, x), 1e-4)
    with no_packing():
        close(model(x), after, 0)


def test_an_edit_requantises_and_reading_costs_nothing(x):
    layer = nn.Linear(IC, OC)
    offload(layer, "int4")
    alias = layer.weight.data
    layer(x)
    alias.normal_()
    expected = brgemm.InnerProduct(layer.weight.clone(), layer.bias, quantize="int4")(x)
    close(on_kernels(layer, x), expected, 0)
    with no_packing():
        layer.weight.data.abs().max(), layer.state_dict(), copy.deepcopy(layer.weight), repr(layer.weight)
        close(on_kernels(layer.eval().to("cpu"), x), expected, 0)


def test_an_edit_that_cannot_be_quantised_goes_to_pytorch(x):
    layer = nn.Linear(IC, OC)
    report = offload(layer, "int8")
    layer.weight.data[1, 1] = torch.nan
    assert layer(x).isnan().sum() == 10
    assert "NaN" in report.left[0].reason


def test_weights_made_in_inference_mode(x):
    with torch.inference_mode():
        model = mlp()
        offload(model)
        model(x)
        model[0].weight.mul_(2)
        close(on_kernels(model, x), by_hand(model, x))


def test_two_models_that_share_a_weight_both_follow(x):
    first, second = mlp(), mlp()
    second[0].weight.data = first[0].weight.data
    for model in (first, second):
        offload(model)
    for _ in range(2):
        first[0].weight.mul_(2)
        for model in (first, second):
            close(on_kernels(model, x), by_hand(model, x))


def test_a_weight_in_numpys_memory_stays_there(x):
    model, array = mlp(), np.ones((OC, IC), np.float32)
    model[0].weight = nn.Parameter(torch.from_numpy(array))
    offload(model)
    model(x)
    array *= 0.5
    assert model[0].weight[0, 0] == 0.5
    close(model(x), by_hand(model, x))


LOANS = {
    "numpy": lambda weight: weight.detach().numpy(),
    "numpy, of a row": lambda weight: np.asarray(weight.data[3]),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "dlpack, back to PyTorch": lambda weight: torch.from_dlpack(weight.detach()),
    "numpy, back to PyTorch": lambda weight: torch.from_numpy(weight.detach().numpy()),
}


@pytest.mark.parametrize("lent_first", [True, False])
@pytest.mark.parametrize("loan", LOANS)
def test_a_weight_whose_memory_is_lent_is_never_stale(loan, lent_first, x):
    model = mlp()
    view = LOANS[loan](model[0].weight) if lent_first else None
    report = offload(model)
    view = view if lent_first else LOANS[loan](model[0].weight)
    if isinstance(view, np.ndarray) and not view.flags.writeable:
        pytest.skip("this PyTorch lends memory only for reading")
    for value in (0.5, -0.25):
        model(x)
        view[...] = value
        assert model[0].weight[3, 0] == value
        close(model(x), by_hand(model, x), 1e-4)
    assert "others can write" in str(report)
    del view
    close(on_kernels(model, x), by_hand(model, x), 1e-4)


def test_a_mapped_weight_keeps_its_aliases(x, tmp_path):
    model = mapped(mlp(), tmp_path)
    model.register_buffer("transposed", model[0].weight.detach().T)
    state, row = model.state_dict(), model[0].weight.data[2]
    offload(model)
    on_kernels(model, x)
    state["0.weight"].fill_(0.5)
    row.fill_(2)
    assert model.transposed[0, :3].tolist() == model[0].weight[:3, 0].tolist() == [0.5, 0.5, 2]
    close(on_kernels(model, x), by_hand(model, x), 1e-4)


@pytest.mark.parametrize("undone", [True, False])
def test_a_storage_can_be_freed_and_filled_again(undone, x):
    model = mlp()
    offload(model)
    if undone:
        offload(model, target="numpy")
    storage = model[0].weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(model[0].weight.nbytes)
    model.load_state_dict(mlp().state_dict())
    close(model(x), by_hand(model, x))


def test_the_report_tells_when_weights_have_moved_to_shared_memory(x):
    model = mlp()
    report = offload(model, "int4")
    close(model.share_memory()(x), by_hand(model, x))
    assert (report.taken, report.nbytes, report.share) == ((), 0, 0)
    assert "others can write" in report.left[0].reason


def test_lora_is_merged_and_swapped(x, tmp_path):
    peft = pytest.importorskip("peft")
    from peft.utils.hotswap import hotswap_adapter

    def adapted():
        config = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
        return peft.get_peft_model(mlp(), config)

    model = adapted()
    adapted().save_pretrained(tmp_path)
    stock, _ = pair(model)
    before = on_kernels(model, x)
    for each in (model, stock):
        hotswap_adapter(each, tmp_path, "default", torch_device="cpu")
    close(on_kernels(model, x), stock(x))
    assert not torch.allclose(before, stock(x))
    close(on_kernels(model.merge_and_unload(), x), stock(x))


def test_lora_is_added_after_offloading(x):
    peft = pytest.importorskip("peft")
    model = mlp()
    offload(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    expected = model(x)
    merged = model.merge_and_unload()
    close(on_kernels(merged, x), expected)
    close(expected, by_hand(merged, x))
