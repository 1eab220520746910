"""Each compiled form gives eager PyTorch's values and strides, and runs none of its operators."""

from unittest import mock

import pytest
from models import IC, OC, RVV, Calling, aten, close, compiled, nn, operators_of, torch
from support import needs_kernels
from torch.nn import functional as F

from brgemm.frontends.torch.compiled.stretch import Stretch

pytestmark = needs_kernels
COPIES = aten("clone contiguous copy_ empty empty_like empty_strided _unsafe_view")


def long_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def check(model, *inputs, tolerance=2e-5, **options):
    """As a program, and then step by step, as for shapes that are new."""
    expected, run = model(*inputs), compiled(model, **options)
    result, operators = operators_of(run, *inputs)
    assert not operators
    with mock.patch.object(Stretch, "_find", return_value=None):
        stepwise, stepwise_operators = operators_of(run, *inputs)
    assert stepwise_operators <= COPIES  # of weights, which a program makes once
    for ours in (result, stepwise):
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
        pairs = zip(*((x,) if torch.is_tensor(x) else x for x in (ours, expected)), strict=True)
        assert all(long_strides(a) == long_strides(b) for a, b in pairs)


def with_weights(function):
    return Calling(function, w=(OC, IC), b=OC, gain=IC)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def up(self, x):
    return F.linear(x, self.w, self.b)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


ROWS = {
    "products": lambda self, x: (
        x @ self.w.T,
        torch.addmm(self.b, x[0], self.w.t()),
        self.w @ x.mT,
        torch.bmm(x, x.mT),
        F.linear(x, self.w.chunk(3)[1], x[0, 0, :16]),
        F.linear(x, x[0]),
    ),
    "copies of weights": lambda self, x: (
        x @ self.w.T.contiguous(),
        x.relu() * self.w.T.reshape(-1)[:IC] + torch.cat([self.gain[8:], self.b[:8]]),
        self.gain.expand(5, -1).clone().add_(x[0]).tanh(),
    ),
    "einsum": lambda self, x: (torch.einsum("bti,oi->bto", x, self.w), torch.einsum("bqd,bkd->bqk", [x, x])),
    "activations": lambda self, x: tuple(
        f(up(self, x))
        for f in (F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid, F.relu6, F.hardswish, F.hardsigmoid)
    ),
    "settings": lambda self, x: (
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x * 2, 0.2, True),
        F.hardtanh(x, -0.5, 0.25),
    ),
    "spelt GELUs": lambda self, x: (
        0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0)))),
        x * 0.5 * (1.0 + torch.erf(x / 1.4142135623730951)),
        x * torch.sigmoid(1.702 * x),
    ),
    "norms": lambda self, x: (
        F.layer_norm(x, (IC,), self.gain, -self.gain, 1e-3),
        F.layer_norm(x, (5, IC)),
        F.rms_norm(x, (IC,), self.gain),
        self.gain * rms(x),
        rms(x.float()).type_as(x) * (1 + self.gain),
    ),
    "softmax": lambda self, x: (x.softmax(-1), F.softmax(x, dim=1, dtype=torch.float32)),
    "arithmetic": lambda self, x: (1 - x.relu() / 3, -x / (2 + x * x) - self.gain, x.mT + x[0, 0, 0]),
    "attention": lambda self, x: (
        F.scaled_dot_product_attention(heads(x), heads(x), heads(x), is_causal=True, scale=0.5),
        F.scaled_dot_product_attention(heads(x), heads(x)[:, :1], heads(x)[:, 1:], enable_gqa=True),
        F.scaled_dot_product_attention(heads(x), heads(x), heads(x), x[0, :, :5]),
    ),
    "views": lambda self, x: (
        up(self, x).permute(2, 0, 1).flatten(1).relu(),
        up(self, x).narrow(-1, -8, 8).unsqueeze(-1).expand(3, -1, -1, -1, 2).contiguous(),
        torch.stack(up(self, x).unbind(1)[::2], -1).squeeze(0).tanh(),
        torch.cat(up(self, x).split([8, 40], 2)[::-1], -1).select(1, -2).movedim(0, 1).clone(),
        torch.cat(up(self, x).chunk(5, -1)[1:], -1)[..., None, 1::3].view_as(x[..., :13]) * 2,
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows(name, x):
    check(with_weights(ROWS[name]), x)


EPILOGUES = {
    "activation, gate, residual": lambda y, a, b: F.silu(y) * a + b,
    "gate, activation, residual": lambda y, a, b: F.silu(y * a) + b,
    "residual, gate, activation": lambda y, a, b: F.silu((y + b) * a),
    "activation, residual, gate": lambda y, a, b: (F.silu(y) + b) * a,
}


@pytest.mark.parametrize("order", EPILOGUES)
def test_what_follows_a_product_keeps_its_order(order, x):
    check(
        with_weights(lambda self, x, a, b: EPILOGUES[order](up(self, x), a, b)), x, *torch.randn(2, 2, 5, OC)
    )


def test_activations_at_their_corners():
    x = torch.tensor([[torch.nan, torch.inf, -1e30, 1e30, -3, 3, 0, 6]])
    functions = F.relu, F.silu, torch.tanh, torch.sigmoid, F.relu6, F.leaky_relu, F.hardswish, F.hardsigmoid
    check(lambda x: tuple(f(x) for f in functions), x)


def test_a_mask_of_bools_may_hide_every_key(x):
    mask = torch.rand(2, 1, 5, 5) < 0.7
    mask[0, 0, 2] = False
    check(
        lambda x, mask: F.scaled_dot_product_attention(heads(x), heads(x), heads(x), mask[..., :5]), x, mask
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(dtype, x):
    def forward(self, x):
        y = up(self, self.gain * rms(x.float()).to(dtype))
        return torch.cat([F.silu(y) * 0.1 + 1, x], -1)

    check(with_weights(forward).to(dtype), x.to(dtype), tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_own_transformer_modules(batch_first, x):
    model = Calling(lambda self, x: (self.encoder(x), *self.attention(x, x[..., :8], x[..., 8:16])))
    model.encoder = nn.TransformerEncoderLayer(IC, 2, OC, batch_first=batch_first, norm_first=batch_first)
    model.attention = nn.MultiheadAttention(IC, 2, kdim=8, vdim=8, batch_first=batch_first)
    check(model.eval(), x)


def batch_norm(kind, channels):
    norm = kind(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


class Block(nn.Module):
    """MobileNetV3's, with squeeze and excite, and then the ending of ResNet's."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(8, 16, 1), batch_norm(nn.BatchNorm2d, 16), nn.Hardswish(True))
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False)
        self.excite = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Hardsigmoid(inplace=True))
        self.project = nn.Sequential(nn.Conv2d(16, 8, 3, padding="same"), batch_norm(nn.BatchNorm2d, 8))
        self.norm = batch_norm(nn.BatchNorm2d, 16)

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        y = self.project(y * self.excite(y.mean((2, 3), keepdim=True)))
        y += x
        y.relu_()
        return self.norm(torch.cat([y, *x.chunk(2, 1)[::-1]], 1))


@pytest.mark.parametrize(
    ("layout", "target"), [(torch.contiguous_format, None), (torch.channels_last, None), (None, RVV)]
)
def test_a_block_of_a_cnn(layout, target):
    check(Block().eval(), torch.randn(2, 8, 7, 9).to(memory_format=layout), target=target)


IMAGES = {
    "max": lambda x: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), dilation=(2, 1), ceil_mode=True),
        F.adaptive_max_pool2d(x, (3, None)),
        F.max_pool1d(x[0], 2, ceil_mode=True),
    ),
    "average": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool1d(x[0], 4, 3, 2),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_avg_pool2d(x, 1).flatten(1),
        x.mean([-2, -1]),
        x[0].mean(1),
    ),
    "resize": lambda x: (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, (5, 13), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
        F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, 11, mode="bilinear", align_corners=True),
    ),
    "pad": lambda x: (
        F.pad(x, (1, 2, 0, -1), value=-torch.inf).relu(),
        F.pad(x, (2, 0)),
        *(F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate")),
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    image = torch.randn(2, 4, 8, 9)
    image[0, 0, 3, 3] = torch.nan
    check(IMAGES[name], image)


def test_a_convolution_along_one_axis():
    model = nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1, padding_mode="circular"), batch_norm(nn.BatchNorm1d, 6))
    check(model.eval(), torch.randn(2, 4, 11))


LEFT = {
    "indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "a divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "cubic": lambda x: F.interpolate(x, 5, mode="bicubic"),
    "antialias": lambda x: F.interpolate(x, 5, mode="bilinear", antialias=True),
    "a scale near 2": lambda x: F.interpolate(x, scale_factor=2.05),
    "channels padded": lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)),
    "training": lambda x: F.batch_norm(x, None, None, training=True),
    "alpha": lambda x: torch.add(x, x, alpha=2).div(x, rounding_mode="floor"),
    "two types": lambda x: x.double() + x,
    "empty": lambda x: x[:, :0].relu(),
    "an index": lambda x: x[[1, 0]],
    "parts of a result": lambda x: x.max(1).values,
}


def test_forms_that_were_not_proved_are_left():
    image = torch.randn(2, 4, 8, 9)
    results = compiled(lambda x: {name: function(x.relu() + 1) for name, function in LEFT.items()})(image)
    for name, function in LEFT.items():
        close(results[name], function(image.relu() + 1), 0)
