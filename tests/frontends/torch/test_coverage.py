"""What `offload` takes, fuses and leaves: the results, and the truth of the report."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
from models import (
    ACTIVATIONS,
    IC,
    OC,
    PRODUCTS,
    SMALL,
    by_hand,
    causal_lm,
    close,
    mlp,
    names,
    nn,
    on_kernels,
    on_pytorch,
    pair,
    torch,
    transformers,
    watched,
)
from support import needs_kernels
from torch.nn.utils import parametrizations, prune

import brgemm
from brgemm import offload

pytestmark = needs_kernels


@pytest.mark.parametrize("shape", [(IC,), (1, IC), (9, IC), (2, 3, 4, IC)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_takes_any_leading_dimensions(shape, bias):
    layer, x = nn.Linear(IC, OC, bias), torch.randn(shape)
    stock, report = pair(layer)
    assert names(report.taken) == ["(model)"]
    close(on_kernels(layer, x), stock(x))


def test_strided_and_named_input(x):
    layer = nn.Linear(IC, OC)
    stock, _ = pair(layer)
    for view in (x.transpose(0, 1), x[:, -1], x[:1].expand(3, 5, IC), torch.randn(IC, 4).T):
        close(on_kernels(layer, input=view), stock(view))
    assert layer(x[:0]).shape == (0, 5, OC)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(dtype, ids):
    model = causal_lm().to(dtype)
    exact = copy.deepcopy(model).float()(ids).logits
    offload(model)
    logits = on_kernels(model, ids, fused=True).logits
    assert logits.dtype == dtype
    assert (logits - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    "act",
    [
        *(nn.ReLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()),
        *(nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardtanh(-0.5, 0.25)),
        *(transformers.activations.ACT2FN[f"gelu_{x}"] for x in ("fast", "accurate", "python", "new")),
    ],
    ids=repr,
)
def test_sequential_fuses(act, x):
    model = mlp(act)
    stock, report = pair(model)
    assert names(report.fusions) == ["0"]
    with mock.patch.object(type(act), "forward", side_effect=AssertionError("not fused")):
        result = on_kernels(model, 8 * x)
    close(result, stock(8 * x))


def test_unknown_activations_are_not_fused(x):
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + 1

    for act in (Shifted(), nn.Softplus()):
        model = mlp(act)
        stock, report = pair(model)
        assert not report.fusions
        close(on_kernels(model, x), stock(x))


def test_shared_layer_and_activation(x):
    layer, act = nn.Linear(IC, IC), nn.Tanh()
    model = nn.Sequential(layer, act, act, layer, nn.ReLU(), layer, nn.LayerNorm(IC), act)
    stock, report = pair(model)
    assert (names(report.taken), [row.what for row in report.fusions]) == (["0"], ["tanh", "relu"])
    close(on_kernels(model, x), stock(x))


def test_parts_of_a_fused_block_still_work_alone(x):
    model = mlp()
    stock, _ = pair(model)
    close(on_kernels(model[0], x), stock[0](x))
    close(model[1](x), stock[1](x))
    close(on_kernels(model[:1], x), stock[:1](x))
    close(on_kernels(model[:2], x, fused=True), stock[:2](x))


def test_block_follows_replaced_parts(x):
    model = mlp(nn.LeakyReLU(0.1))
    offload(model)
    model[1].negative_slope = 0.5
    close(on_kernels(model, x), by_hand(model, x))
    model[1] = nn.Softplus()
    close(on_kernels(model, x), by_hand(model, x))
    model[0], model[1] = nn.Linear(IC, OC), nn.ReLU()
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
        assert not offload(model).fusions
    close(on_kernels(model, x), stock(x))


def test_global_hooks_see_every_module(x):
    model, seen = mlp(), []
    offload(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        on_kernels(model, x)
    assert seen == [*model, model]


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_encoders(kind, ids):
    config = transformers.AutoConfig.for_model(kind, **SMALL, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, add_pooling_layer=False)
    stock, report = pair(model)
    fusions = ["gelu"] if kind == "mpnet" else ["+ residual", "gelu", "+ residual"]
    assert (len(report.taken), [row.what for row in report.fusions]) == (12, fusions * 2)
    close(on_kernels(model, ids, fused=True)[0], stock(ids)[0], 1e-4)


def test_residual_is_fused_only_while_dropout_is_off(x):
    block = transformers.BertModel(transformers.BertConfig(**SMALL)).encoder.layer[0].attention.output
    stock, _ = pair(block)
    with watched() as (_, operators):
        result = block(x, 2 * x)
    assert not operators & {"aten::add", *PRODUCTS}
    close(result, stock(x, 2 * x))
    close(on_kernels(block, x[0], x), stock(x[0], x))  # the residual is the larger
    torch.manual_seed(1)
    expected = stock.train()(x, x)
    torch.manual_seed(1)
    close(on_kernels(block.train(), x, x), expected)


@pytest.mark.parametrize(
    ("kind", "fusion"),
    [
        ("gpt2", "gelu_tanh"),
        ("gemma", "gelu_tanh * up_proj"),
        *((kind, "silu * up_proj") for kind in ("llama", "mistral", "qwen2", "qwen3")),
    ],
)
def test_decoders_with_tied_heads(kind, fusion, ids):
    model = causal_lm(kind, tie_word_embeddings=True)
    stock, report = pair(model)
    assert [row.what for row in report.fusions] == [fusion] * 2
    assert model.lm_head.weight is model.get_input_embeddings().weight
    close(on_kernels(model, ids, fused=True).logits, stock(ids).logits, 1e-4)
    for each in (model, stock):
        each.get_input_embeddings().weight.mul_(0.5)
    close(on_kernels(model, ids, fused=True).logits, stock(ids).logits, 1e-4)


def test_t5_reads_its_weights(ids):
    config = transformers.T5Config(vocab_size=96, d_model=IC, d_kv=16, d_ff=OC, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    stock, _ = pair(model)
    logits = on_kernels(model, ids, decoder_input_ids=ids).logits
    close(logits, stock(ids, decoder_input_ids=ids).logits, 1e-4)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True}], ids=["post", "pre"])
def test_transformer_encoder_does_not_skip_what_was_taken(padded, options, x):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(IC, 2, OC, batch_first=True, **options), 2)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    stock, report = pair(model)
    assert names(report.taken) == [f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)]
    assert names(report.left) == [f"layers.{i}.self_attn{end}" for i in (0, 1) for end in ("", ".out_proj")]
    assert len(report.fusions) == 2
    with watched() as (layers, operators):
        result = model(x, src_key_padding_mask=mask)
    assert len(set(layers)) == 4
    assert not operators & ACTIVATIONS
    close(result, stock(x, src_key_padding_mask=mask))


def test_encoder_layer_subclass_keeps_its_own_block(x):
    class Halved(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) / 2

    model = Halved(IC, 2, OC, dropout=0, batch_first=True)
    expected = model(x)  # in training mode, which has no fast path
    assert not offload(model.eval()).fusions
    with watched() as (layers, _):
        close(model(x), expected)
    assert len(layers) == 2


class Named(nn.Linear):
    pass


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patched():
    layer = nn.Linear(IC, OC)
    layer.forward = torch.relu
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(IC, OC), "Doubled has its own forward"),
        (patched, "its own forward"),
        (lambda: parametrizations.weight_norm(nn.Linear(IC, OC)), "weight is computed"),
        (lambda: prune.l1_unstructured(nn.Linear(IC, OC), "bias", 0.5), "bias is computed"),
        (lambda: nn.Linear(IC, OC, dtype=torch.float64), "float64"),
        (lambda: nn.Linear(IC, OC, device="meta"), "on meta"),
        (lambda: nn.LazyLinear(OC), "UninitializedParameter"),
        (lambda: nn.Conv1d(IC, OC, 1), "Conv1d is not a linear layer"),
    ],
)
def test_what_is_left_has_a_reason(make, reason):
    model = nn.Sequential(Named(IC, IC), make(), nn.ReLU())
    kind = type(model[1])
    report = offload(model)
    assert (names(report.taken), report.fusions, names(report.left)) == (["0"], (), ["1"])
    assert reason in report.left[0].reason
    assert type(model[1]) is kind


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_pruning_after_offloading(name, x):
    model = mlp()
    offload(model)
    prune.l1_unstructured(model[0], name, 0.5)
    parametrizations.weight_norm(model[2]).parametrizations.weight.original0.mul_(2)
    close(on_pytorch(model, x), by_hand(model, x))
    assert names(offload(model).left) == ["0", "2"]


def test_int4_keeps_the_head_at_int8(ids):
    model = causal_lm()
    stock, report = pair(model, quantize="int4")
    assert [row.name for row in report.taken if "int4" not in row.what] == ["lm_head"]
    assert "int8" in report.taken[-1].what
    x = torch.randn(3, IC)
    for layer, kind in ((model.lm_head, "int8"), (model.model.layers[0].self_attn.q_proj, "int4")):
        close(on_kernels(layer, x), brgemm.InnerProduct(layer.weight, quantize=kind)(x), 0)
    logits = on_kernels(model, ids, fused=True).logits
    assert torch.cosine_similarity(logits.flatten(), stock(ids).logits.flatten(), 0) > 0.9


def test_a_tied_layer_is_a_head_whatever_its_name():
    model = nn.Sequential(nn.Embedding(96, IC), nn.Linear(IC, IC), nn.Linear(IC, 96))
    model[2].weight = model[0].weight
    assert ["int8" in row.what for row in offload(model, "int4").taken] == [False, True]


def test_report_prints_a_table_and_counts_the_memory():
    model = nn.Sequential(nn.Embedding(9, 512), nn.Linear(512, 768), nn.ReLU())
    report = offload(model)
    assert report.nbytes == brgemm.InnerProduct(model[1].weight, model[1].bias).nbytes
    assert str(report).splitlines() == [
        "taken  1  512 -> 768, float32",
        "fused  1  relu",
        "left   0  Embedding is not a linear layer",
        "1 taken, 1 fused, 1 left; 1.6 MB of packed weights",
    ]


def test_bad_arguments_change_nothing():
    model = mlp()
    model[2].weight[1, 1] = torch.nan
    for arguments, message in [
        ((model.state_dict(),), "model is"),
        ((model, "int3"), "quantize is 'int3'"),
        ((model, None, "z80"), "target is 'z80'"),
        ((model, "int8"), "2: wei cannot be quantised"),
    ]:
        with pytest.raises(brgemm.InvalidArgumentError, match=message):
            offload(*arguments)
    assert (type(model), type(model[0])) == (nn.Sequential, nn.Linear)


def test_rvv_target(x):
    model = causal_lm().model.layers[0].mlp
    stock, _ = pair(model, target="rvv256")
    with watched() as (layers, _):
        close(model(x), stock(x))
    assert [layer.explain(torch.zeros(n)).target for layer, n in zip(layers, (IC, IC, OC), strict=True)] == [
        "rvv256"
    ] * 3


def test_importing_brgemm_does_not_import_torch():
    code = "import sys, brgemm; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


SENTENCES = ["A vector unit multiplies many numbers at once.", "It rained.", "Where is the nearest station?"]


@pytest.mark.download
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    expected = model(**batch).last_hidden_state
    offload(model)
    assert (on_kernels(model, **batch).last_hidden_state - expected).abs().max() < 1e-4
    offload(model, "int8")
    states = on_kernels(model, **batch).last_hidden_state
    pooled = [(each * batch.attention_mask[..., None]).sum(1) for each in (states, expected)]
    assert torch.cosine_similarity(*pooled).min() >= 0.999


@pytest.mark.download
def test_smollm2():
    from pydoc_data.topics import topics

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(SENTENCES[0][:-1], return_tensors="pt") | {"max_new_tokens": 24, "do_sample": False}
    ids = tokenizer(" ".join(topics["objects"].split()), return_tensors="pt").input_ids[:, :512]
    text, loss = model.generate(**prompt), model(ids, labels=ids).loss
    offload(model)
    assert torch.equal(on_kernels(model.generate, **prompt, fused=True), text)
    offload(model, "int8")
    assert abs((on_kernels(model, ids, labels=ids).loss - loss).exp() - 1) < 0.01
