"""An offloaded model's parts, hooks and subclasses work as before, or are left with a reason."""

import copy

import pytest
from models import (
    IC,
    OC,
    RVV,
    all_on_kernels,
    by_hand,
    causal_lm,
    close,
    mlp,
    names,
    nn,
    on_kernels,
    pair,
    torch,
    watched,
)
from support import needs_kernels
from torch.nn.utils import parametrizations, prune

from brgemm import offload

pytestmark = needs_kernels


def test_models_that_were_not_offloaded_are_untouched(x):
    model, other = mlp(), mlp()
    offload(model, "int4", RVV)
    model(x)
    with pytest.raises(RuntimeError):
        model(x[..., 1:])
    assert not torch.overrides.has_torch_function((x,))
    with watched() as (layers, operators):
        other(x)
    assert not layers
    assert "aten::gelu" in operators


def test_parts_work_alone(x):
    model = mlp()
    stock, _ = pair(model)
    close(on_kernels(model[0], x), stock[0](x))
    close(on_kernels(model[0].forward, x), stock[0](x))
    close(on_kernels(model[:2], x), stock[:2](x))


def test_parts_can_be_replaced(x):
    model = mlp(nn.LeakyReLU(0.1))
    offload(model, target=RVV)
    model[1].negative_slope = 0.5
    close(all_on_kernels(model, x), by_hand(model, x))
    model[0], model[1] = nn.Linear(IC, OC), nn.Softplus()
    close(model(x), by_hand(model, x))


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("hook_first", [True, False])
def test_hooks_see_what_they_saw_before(part, hook_first, x):
    model = mlp()
    stock = copy.deepcopy(model)
    if not hook_first:
        offload(model)
    for each in (model, stock):
        each[part].register_forward_hook(lambda module, args, result: result - 1)
    if hook_first:
        offload(model)
    close(on_kernels(model, x), stock(x))


def test_global_hooks_see_every_module(x):
    model, seen = mlp(), []
    offload(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        on_kernels(model, x)
    assert seen == [*model, model]


def test_a_tied_head_follows_its_embedding(ids):
    model = causal_lm(tie_word_embeddings=True)
    stock, _ = pair(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    close(on_kernels(model, ids).logits, stock(ids).logits, 1e-4)
    for each in (model, stock):
        each.get_input_embeddings().weight.mul_(0.5)
    close(on_kernels(model, ids).logits, stock(ids).logits, 1e-4)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True}], ids=["post", "pre"])
def test_transformer_encoder_does_not_skip_what_was_taken(padded, options, x):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(IC, 2, OC, batch_first=True, **options), 2)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    stock, report = pair(model)
    close(on_kernels(model, x, src_key_padding_mask=mask), stock(x, src_key_padding_mask=mask))
    parts = ("self_attn", "self_attn.out_proj", "linear1", "linear2")
    assert {f"layers.{i}.{part}" for i in (0, 1) for part in parts} <= set(names(report.taken))


@pytest.mark.parametrize("mask", [None, nn.Transformer.generate_square_subsequent_mask(5)])
def test_a_causal_hint_means_what_it_means_to_stock(mask, x):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(IC, 2, OC, batch_first=True), 2)
    stock, _ = pair(model)
    close(on_kernels(model, x, mask, is_causal=True), stock(x, mask, is_causal=True))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 8}, {"add_bias_kv": True}], ids=str)
def test_multihead_attention(need_weights, options, x):
    model = nn.MultiheadAttention(IC, 2, batch_first=True, **options)
    stock, _ = pair(model, target=RVV)
    memory, mask = torch.randn(2, 9, options.get("kdim", IC)), torch.rand(2, 9) < 0.3
    arguments = x, memory, memory, mask, need_weights
    close(on_kernels(model, *arguments), stock(*arguments))


class Named(nn.Linear):
    pass


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_subclasses_of_linear_are_taken(x):
    model = nn.Sequential(Named(IC, IC), Doubled(IC, OC))
    stock, report = pair(model)
    close(on_kernels(model, x), stock(x))
    assert names(report.taken) == ["0", "1"]


@pytest.mark.parametrize("removed", [True, False])
def test_accelerates_hook(removed, x):
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.add_hook_to_module(nn.Linear(IC, OC), hooks.ModelHook())
    model = hooks.remove_hook_from_module(layer) if removed else nn.Sequential(layer)
    expected = model(x)
    offload(model)
    close(on_kernels(model, x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: parametrizations.weight_norm(nn.Linear(IC, OC)), "weight is computed"),
        (lambda: prune.l1_unstructured(nn.Linear(IC, OC), "weight", 0.5), "weight is computed"),
        (lambda: nn.Linear(IC, OC, dtype=torch.float64), "float64"),
        (lambda: nn.Linear(IC, OC, device="meta"), "on meta"),
        (lambda: nn.Linear(IC, OC).share_memory(), "others can write"),
        (lambda: nn.LazyLinear(OC), "UninitializedParameter"),
        (lambda: nn.Conv3d(IC, OC, 1), "Conv3d"),
        (lambda: torch.jit.script(nn.Linear(IC, OC)), "TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(IC, OC)))[0], "quantised"),
    ],
)
def test_what_is_left_has_a_reason(make, reason):
    report = offload(nn.Sequential(Named(IC, IC), make()))
    assert (names(report.taken), names(report.left)) == (["0"], ["1"])
    assert reason in report.left[0].reason


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_pruning_after_offloading(name, x):
    model = mlp()
    offload(model)
    prune.l1_unstructured(model[0], name, 0.5)
    parametrizations.weight_norm(model[2]).parametrizations.weight.original0.mul_(2)
    close(model(x), by_hand(model, x))
    assert names(offload(model).left) == ["0", "2"][name == "bias" :]


@pytest.mark.parametrize("bias", [True, False])
def test_stock_layers_follow_their_attributes(bias, x):
    model = nn.Sequential(nn.Linear(IC, IC, bias), nn.LayerNorm(IC, bias=bias), nn.Dropout(1.0))
    stock, _ = pair(model, target=RVV)
    changes = (
        lambda model: None,
        lambda model: setattr(model[1], "eps", 0.5),
        lambda model: model[1].weight.data.mul_(3),
        lambda model: setattr(model[0], "bias", None if bias else nn.Parameter(x[0, 0].clone())),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: model.train(),
    )
    for change in changes:
        change(model), change(stock)
        close(model(x), stock(x))
