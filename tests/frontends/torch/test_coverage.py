"""What `offload` takes and leaves: the results, and the truth of the report."""

import copy
import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest
from models import (
    IC,
    OC,
    PRODUCTS,
    RVV,
    Calling,
    all_on_kernels,
    by_hand,
    causal_lm,
    close,
    mlp,
    names,
    nn,
    on_kernels,
    pair,
    reloaded,
    torch,
    transformers,
    watched,
)
from support import needs_avx2, needs_kernels
from torch.nn import functional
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
    logits = on_kernels(model, ids).logits
    assert logits.dtype == dtype
    assert (logits - exact).norm() < 0.03 * exact.norm()


PRODUCT_SPELLINGS = {
    "linear": lambda self, x: functional.linear(x, self.w, self.b),
    "linear by name": lambda self, x: functional.linear(input=x, bias=self.b, weight=self.w),
    "computed bias": lambda self, x: functional.linear(x, self.w, self.b * x.sum()),
    "@": lambda self, x: x @ self.w.T,
    "@ data": lambda self, x: x @ self.w.data.t(),
    "matmul": lambda self, x: torch.matmul(x[0, 0], self.w.detach().mT),
    "mm": lambda self, x: x[0].mm(self.w.T),
    "addmm": lambda self, x: torch.addmm(self.b, x[0], self.w.T),
    "scaled addmm": lambda self, x: torch.addmm(self.b[None], x[0], self.w.T, beta=0.5, alpha=2),
    "weight first": lambda self, x: self.w @ x.mT,
    "weight and vector": lambda self, x: self.w @ x[0, 0],
    "slices": lambda self, x: sum(functional.linear(x, part) for part in self.w.chunk(3)),
    "einsum": lambda self, x: torch.einsum("...i, oi -> ...o", x, self.w),
    "expert": lambda self, x: x @ self.w.view(2, IC, -1)[1],
}


@pytest.mark.parametrize("spelling", PRODUCT_SPELLINGS)
def test_products_by_parameters_are_taken_however_they_are_spelt(spelling, x):
    model = Calling(PRODUCT_SPELLINGS[spelling], w=(OC, IC), b=OC)
    stock, report = pair(model)
    for src in (x, 2 * x):
        result, expected = on_kernels(model, src), stock(src)
        close(result, expected, 1e-4)
        assert result.is_contiguous()
    assert (names(report.taken), report.left, report.share) == (["(model)"], (), 1)
    assert report.nbytes


def test_a_weight_that_is_sliced_anew_on_each_call_is_not_packed_without_end():
    model = Calling(lambda self, x: functional.linear(x, self.w[: len(x)]), w=(256, IC))
    stock, report = pair(model)
    for rows in range(200, 256):
        x = torch.randn(rows, IC)
        close(model(x), stock(x))
    assert report.nbytes < 5 * model.w.nbytes


@pytest.mark.parametrize(
    "product",
    [
        lambda self, a, b: a @ b.mT,
        lambda self, a, b: torch.bmm(a[0], b[0].mT),
        lambda self, a, b: torch.einsum("bhqd,bhkd->qhbk", a, b),
        lambda self, a, b: a[:1] @ b[:, :1].mT,
        lambda self, a, b: functional.linear(a, b[0, 0], b[0, 0, :, 0]),
        lambda self, a, b: torch.baddbmm(a[0, :, :1, :1], a[0], b[0].mT, alpha=0.5),
        lambda self, a, b: torch.baddbmm(torch.full((1,), torch.nan), a[0], b[0].mT, beta=0),
    ],
)
def test_products_of_activations_are_taken_on_rvv(product):
    model, (a, b) = Calling(product), torch.randn(2, 2, 3, 40, 33)
    stock, report = pair(model, target=RVV)
    with watched() as (_, operators):
        result = model(a, b)
    close(result, stock(a, b), 1e-4)
    assert not operators & {"aten::bmm", "aten::baddbmm", *PRODUCTS}
    assert report.share == 1


ROW_MODULES = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()),
    *(nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardtanh(-0.5, 0.25), nn.Softmax(-1)),
    *(nn.LayerNorm(IC), nn.LayerNorm((5, IC)), nn.LayerNorm(IC, elementwise_affine=False), nn.RMSNorm(IC)),
    *(transformers.activations.ACT2FN[f"gelu_{x}"] for x in ("fast", "accurate", "python", "new")),
]


@pytest.mark.parametrize("original", ROW_MODULES, ids=repr)
def test_norms_and_activations_are_taken_on_rvv(original, x):
    model = copy.deepcopy(original)
    for parameter in model.parameters():
        parameter.normal_()
    stock, report = pair(model, target=RVV)
    ready = report.taken
    for make in (lambda: 4 * x, lambda: (4 * x).mT.contiguous().mT, lambda: torch.cat([x, x], -1)[..., ::2]):
        ours, theirs = make(), make()
        result, expected = all_on_kernels(model, ours), stock(theirs)
        close((result, ours), (expected, theirs))
        assert (result.stride(), result is ours) == (expected.stride(), expected is theirs)
    assert len(ready) == 1
    assert report.taken == ready


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: functional.gelu(x, approximate="tanh") + torch.tanh(x) * x.sigmoid(),
        lambda self, x: functional.layer_norm(x, x.shape[-1:], self.w, eps=1e-3).relu_(),
        lambda self, x: x.softmax(dim=2, dtype=torch.float32) * 3,
        lambda self, x: (x * x).add_(x) + 0.5,
        lambda self, x: x.transpose(0, 1).contiguous().view(-1) * 2,
        lambda self, x: functional.batch_norm(x.mT.contiguous(), self.w, self.w.exp(), -self.w, self.w),
        lambda self, x: x.mT + x.mT.contiguous() + torch.add(x, x, alpha=2).mT + self.w[:, None],
    ],
)
def test_functions_are_taken_on_rvv(function):
    model, x = Calling(function, w=IC), torch.randn(3, 200, IC)
    stock, report = pair(model, target=RVV)
    close(all_on_kernels(model, x), stock(x))
    assert report.taken


@pytest.mark.parametrize(
    ("join", "copied"),
    [
        (lambda x: torch.cat([x, x[:, :1]], dim=-2), True),
        (lambda x: torch.concat((x, x[..., 3:], x), 2), True),
        (lambda x: torch.cat([x, x[:0]]), False),
        (lambda x: torch.cat([x.bfloat16(), x.bfloat16()]), True),
        (lambda x: torch.cat([x.half(), x.bfloat16()]), False),
        (lambda x: torch.cat([x, x.long()]), False),
        (lambda x: torch.cat([x, torch.empty(0)], 1), False),
        (lambda x: torch.cat([x, x], axis=1), False),
        (lambda x: torch.cat([x, x], out=torch.empty(0)), False),
        (lambda x: torch.cat([x[None].movedim(-1, 1)] * 2, 1), False),
    ],
)
def test_cat_gives_what_pytorch_gives_on_rvv(join, copied):
    model, x = Calling(lambda self, x: join(x), w=IC), torch.randn(3, 200, IC)
    offload(model, target=RVV)
    with torch.profiler.profile() as profile:
        result = model(x)
    expected = join(x)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
    assert any(event.name == "aten::cat" for event in profile.events()) != copied


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1), (2, 4, 7, 9)),
        (lambda: nn.Conv2d(4, 6, (1, 3), (2, 1), (0, 2), 2, groups=2, bias=False), (4, 7, 9)),
        (lambda: nn.Conv2d(4, 4, 2, padding="same", groups=4), (1, 4, 5, 6)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (1, 4, 5, 6)),
        (lambda: nn.Conv2d(4, 6, 3, padding="valid").to(memory_format=torch.channels_last), (2, 4, 5, 6)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (2, 4, 11)),
        (lambda: nn.Sequential(parametrizations.weight_norm(nn.Conv1d(4, 6, 3))), (2, 4, 11)),
        (
            lambda: Calling(lambda self, x: functional.conv2d(x, self.w, None, [2], 1), w=(6, 4, 3, 3)),
            (1, 4, 8, 8),
        ),
    ],
)
def test_convolutions_are_taken_on_rvv(make, shape):
    model = make()
    stock, report = pair(model, target=RVV, quantize="int4")
    first = torch.randn(shape)
    for x in (first, first.movedim(1, -1).contiguous().movedim(-1, 1)):
        result, expected = all_on_kernels(model, x), stock(x)
        close(result, expected)
        assert result.stride() == expected.stride()
        for each in (model, stock):
            next(each.parameters()).data.mul_(2)
    assert report.share == 1
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.cat([first, first], 1 if len(shape) == 4 or shape[1] == 4 else 0))


@pytest.mark.parametrize(
    ("kv_heads", "options"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.5}),
        (2, {"enable_gqa": True}),
        (1, {}),
        (4, {"attn_mask": torch.arange(9).expand(2, 1, 5, 9) < 6}),
        (4, {"attn_mask": torch.linspace(-3, 3, 45).view(5, 9)}),
    ],
)
def test_attention_is_taken_on_rvv(kv_heads, options):
    model = Calling(lambda self, *inputs: functional.scaled_dot_product_attention(*inputs, **options))
    stock, report = pair(model, target=RVV)
    query, (key, value) = torch.randn(2, 5, 4, 16).transpose(1, 2), torch.randn(2, 2, kv_heads, 9, 16)
    for q in (query, query.contiguous()):
        result, expected = all_on_kernels(model, q, key, value), stock(q, key, value)
        close(result, expected)
        assert result.stride() == expected.stride()
    assert ([row.what for row in report.taken], report.share) == (["attention"], 1)
    with pytest.raises(RuntimeError):
        model(query, *torch.randn(2, 2, 3, 9, 16))


def test_an_activation_with_tensor_bounds_is_left(x):
    model = mlp(nn.Hardtanh(torch.tensor(-0.5), torch.tensor(0.5)))
    stock, report = pair(model, target=RVV)
    close(on_kernels(model, x), stock(x))
    assert (names(report.taken), names(report.left)) == (["0", "2"], ["1"])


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


def test_int4_keeps_the_head_at_int8(ids):
    model = causal_lm()
    stock, report = pair(model, quantize="int4")
    assert [row.name for row in report.taken if "int8" in row.what] == ["lm_head"]
    x = torch.randn(3, IC)
    for layer, kind in ((model.lm_head, "int8"), (model.model.layers[0].self_attn.q_proj, "int4")):
        close(on_kernels(layer, x), brgemm.InnerProduct(layer.weight, quantize=kind)(x), 0)
    logits = on_kernels(model, ids).logits
    assert torch.cosine_similarity(logits.flatten(), stock(ids).logits.flatten(), 0) > 0.9


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_int8_compute(quantize, keep_weights, x):
    model = mlp()
    first, second = (
        brgemm.InnerProduct(
            layer.weight, layer.bias, quantize=quantize, compute="int8", activation=activation
        )
        for layer, activation in ((model[0], "gelu"), (model[2], None))
    )
    report = offload(model, quantize, compute=" INT8 ", keep_weights=keep_weights)
    for each in (model, reloaded(model)):
        close(on_kernels(each, x), second(first(x)), 0)
    assert "int8 compute" in report.taken[0].what


def test_a_tied_layer_is_a_head_whatever_its_name():
    model = nn.Sequential(nn.Embedding(96, IC), nn.Linear(IC, IC), nn.Linear(IC, 96))
    model[2].weight = model[0].weight
    assert ["int8" in row.what for row in offload(model, "int4").taken] == [False, True]


def test_report_prints_a_table_and_counts_the_memory():
    model = nn.Sequential(nn.Embedding(9, 512), nn.Linear(512, 768), nn.ReLU())
    report = offload(model, target=RVV)
    assert report.nbytes == brgemm.InnerProduct(model[1].weight, model[1].bias, target=RVV).nbytes
    assert str(report).splitlines() == [
        "taken  1  512 -> 768, float32",
        "taken  2  relu",
        "left   0  Embedding is not a linear layer",
        "2 taken, 0 fused, 1 left; 1.6 MB of packed weights; 100% of the weights taken",
    ]


def test_report_claims_only_what_ran(x):
    model = Calling(
        lambda self, x: torch.einsum("bti,oi,o->bto", self.used(x), self.read.weight, self.w), w=OC
    )
    model.used, model.read, model.idle = nn.Linear(IC, 3 * OC), nn.Linear(3 * OC, OC), nn.Linear(IC, OC)
    report = offload(model, target=RVV)
    assert names(report.taken) == ["used", "read", "idle"]
    with torch.enable_grad():
        model(x)
    assert (report.taken, report.share) == ((), 0)
    assert "gradients" in str(report)
    report = offload(model, target=RVV)
    model(x)
    assert (names(report.taken), names(report.left)) == (["used"], ["(model)", "read", "idle"])
    assert (report.share, report.share_of) == (IC / (IC + OC), "multiply-adds")
    assert pickle.loads(pickle.dumps(report)) == report


@needs_avx2
def test_on_x86_code_with_no_product_by_weights_is_left_alone(x):
    heard = []

    def forward(self, x):
        heard.append(torch.overrides.has_torch_function((x,)))
        return self.inner(x.cos())

    model = Calling(forward)
    model.inner = Calling(lambda self, x: x @ self.layer.weight.T)
    model.inner.layer = nn.Linear(IC, OC)
    offload(model)
    for _ in range(2):
        on_kernels(model, x)
    assert heard == [True, False]


def test_a_long_offload_shows_progress_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr("brgemm.frontends.torch.model.PROGRESS_DELAY", 0)
    for terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", mock.Mock(wraps=io.StringIO(), isatty=lambda t=terminal: t))
        offload(mlp())
        assert ("Packing" in sys.stderr.getvalue()) == terminal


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
            offload(*arguments, keep_weights=False)
    with pytest.raises(brgemm.InvalidArgumentError, match="needs quantised weights"):
        offload(model, compute="int8")
    assert type(model[0].weight) is nn.Parameter
    assert (type(model), type(model[0])) == (nn.Sequential, nn.Linear)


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
    assert torch.equal(on_kernels(model.generate, **prompt), text)
    offload(model, "int8")
    assert abs((on_kernels(model, ids, labels=ids).loss - loss).exp() - 1) < 0.01
