"""The operators that `offload` takes, and their results."""

import copy
import itertools

import pytest
from models import (
    IC,
    OC,
    PRODUCTS,
    RVV,
    Calling,
    all_on_kernels,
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
from support import needs_avx2, needs_kernels
from torch.nn import functional
from torch.nn.utils import parametrizations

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
    "einsum of a list": lambda self, x: torch.einsum("bi,oi->bo", [x[0], self.w]),
    "expert": lambda self, x: x @ self.w.view(2, IC, -1)[1],
}


@pytest.mark.parametrize("spelling", PRODUCT_SPELLINGS)
def test_products_by_parameters_are_taken_however_they_are_spelt(spelling, x):
    model = Calling(PRODUCT_SPELLINGS[spelling], w=(OC, IC), b=OC)
    stock, report = pair(model)
    for src in (x, 2 * x):
        result, expected = on_kernels(model, src), stock(src)
        close(result, expected, 1e-4)
        assert result.stride() == expected.stride()
    assert (names(report.taken), report.left, report.share) == (["(model)"], (), 1)
    assert report.nbytes


def long_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("tokens", [1, 5])
def test_einsum_lays_its_result_out_as_pytorch_does(tokens):
    model, x = Calling(None, w=(OC, IC)), torch.randn(2, tokens, IC)
    stock, report = pair(model)
    for output in map("".join, itertools.permutations("bto")):
        for product in (
            lambda self, x, output=output: torch.einsum(f"bti,oi->{output}", x, self.w),
            lambda self, x, output=output: torch.einsum(f"oi,bti->{output}", self.w, x),
            lambda self, x, output=output: torch.einsum(f"io,tbi->{output}", self.w.T, x.transpose(0, 1)),
        ):
            model.function = stock.function = product
            close(model(x), stock(x))
            assert long_strides(model(x)) == long_strides(stock(x)), output
            assert report.share == 1


@pytest.mark.parametrize("scales", [{"alpha": 0}, {"beta": 0}, {"alpha": 0, "beta": 0}], ids=str)
@pytest.mark.parametrize("poisoned", [0, 1])
def test_addmm_ignores_what_pytorch_ignores(scales, poisoned):
    model = Calling(lambda self, c, x: torch.addmm(c, x, self.w, **scales), w=(64, 64))
    stock, _ = pair(model)
    inputs = torch.randn(2, 5, 64)
    inputs[poisoned] = torch.nan
    torch.testing.assert_close(model(*inputs), stock(*inputs), equal_nan=True)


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
    *(nn.Hardswish(), nn.Hardsigmoid(inplace=True)),
    *(nn.LayerNorm(IC), nn.LayerNorm((5, IC)), nn.LayerNorm(IC, elementwise_affine=False), nn.RMSNorm(IC)),
]


@pytest.mark.parametrize("original", ROW_MODULES, ids=repr)
def test_norms_and_activations_are_taken_on_rvv(original, x):
    model = copy.deepcopy(original)
    for parameter in model.parameters():
        parameter.normal_()
    stock, report = pair(model, target=RVV)
    for make in (lambda: 4 * x, lambda: (4 * x).mT.contiguous().mT, lambda: torch.cat([x, x], -1)[..., ::2]):
        ours, theirs = make(), make()
        is_left = isinstance(model, nn.RMSNorm) and ours.stride(1) == 1  # its layout depends on the version
        result, expected = model(ours) if is_left else all_on_kernels(model, ours), stock(theirs)
        close((result, ours), (expected, theirs))
        assert (result.stride(), result is ours) == (expected.stride(), expected is theirs)
    assert len(report.taken) == 1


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
    sequence_first = query.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    for q in (query, query.contiguous(), sequence_first, torch.cat([query, query], -1)[..., 16:]):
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
