"""Convolutions, against stock ONNX Runtime and ONNX's own cases."""

import pytest
from graphs import compare, fused, model_of, node_cases, run_node_case
from support import BOTH, floats, needs_kernels

pytestmark = needs_kernels
IMAGE = "(float[n, 4, h, k] x) => (float[] y)"
IMAGES = {"x": floats(2, 4, 7, 6)}, {"x": floats(1, 6, 9, 4).transpose(0, 3, 1, 2)}


def conv_model(body, signature=IMAGE, **constants):
    return model_of(body, signature, **{"w": floats(4, 4, 3, 3) / 4, "b": floats(4), **constants})


@pytest.mark.parametrize("case", node_cases("conv"))
def test_onnx_node_case(case, remainder):
    assert run_node_case(case).report.taken
    assert not remainder


@pytest.mark.parametrize("case", node_cases("convtranspose"))
def test_onnx_node_case_of_a_transposed_one(case, remainder):
    ours = not any(word in case.name for word in ("3d", "shape", "same", "dilations", "group"))
    assert (len(run_node_case(case).report.taken), len(remainder)) == (ours, not ours)


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads=[2, 0, 1, 3], strides=[2, 1], dilations=[1, 2]", (4, 4, 3, 2)),
        ('auto_pad="SAME_UPPER"', (4, 4, 2, 3)),
        ('auto_pad="SAME_LOWER", strides=[2, 3]', (4, 4, 3, 2)),
        ('auto_pad="VALID", group=2', (4, 2, 1, 1)),
    ],
)
def test_any_padding(attributes, weights, remainder):
    assert compare(conv_model(f"y = Conv<{attributes}>(x, w, b)", w=floats(*weights)), *IMAGES).report.taken
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(
    ("tail", "fusions"),
    [
        ("r = LeakyRelu(c) y = Add(x, r)", "LeakyRelu(slope=0.01), add"),
        ("r = Add(c, x) y = Relu(r)", "add, relu"),
        ("r = BatchNormalization(c, b, b, b, v) s = Add(r, column) y = Relu(s)", "batch norm, bias, relu"),
        ("y = HardSwish(c)", "hardswish"),
        ("g = HardSigmoid<alpha=0.16666667>(c) y = Mul(g, c)", "hardswish"),
        ("y = HardSigmoid<alpha=0.25>(c)", "HardSigmoid(alpha=0.25, beta=0.5)"),
    ],
)
def test_what_follows_is_fused(tail, fusions, target, remainder):
    constants = {"v": abs(floats(4)) + 1, "column": floats(4, 1, 1)}
    model = conv_model(f"c = Conv<pads=[1, 1, 1, 1]>(x, w, b) {tail}", **constants)
    assert fused(compare(model, *IMAGES, target=target)) == [fusions]
    assert not remainder


@pytest.mark.parametrize("activation", ['"Relu"', '"Clip", activation_params=[0.0, 0.5]'])
@pytest.mark.parametrize("residual", ["", ", x"])
def test_fused_conv(activation, residual, remainder):
    node = f"com.microsoft.FusedConv<pads=[1, 1, 1, 1], activation={activation}>(x, w, b{residual})"
    assert compare(conv_model(f"c = {node} y = Add(c, half)", half=0.5), *IMAGES).report.taken
    assert not remainder


@pytest.mark.parametrize(
    ("attributes", "taps"),
    [
        ("strides=[8], pads=[4, 4]", 16),
        ("strides=[3], pads=[0, 1], output_padding=[2]", 5),
        ("strides=[4]", 2),
    ],
)
def test_transposed_lines(attributes, taps, remainder):
    body = f"c = ConvTranspose<{attributes}>(x, w, b) y = Tanh(c)"
    model = conv_model(body, "(float[n, 3, t] x) => (float[] y)", w=floats(3, 4, taps))
    assert fused(compare(model, {"x": floats(2, 3, 9)}, {"x": floats(1, 3, 1)})) == ["tanh"]
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
def test_a_mobile_block_with_a_split_and_an_excitation(target, remainder):
    body = """d = Conv<group=4, pads=[1, 1, 1, 1]>(x, each) n = BatchNormalization(d, b, b, b, v)
              r = Clip(n, zero, six) first, second = Split<axis=1, num_outputs=2>(r)
              corner = Slice(x, starts, ends, axes) g = HardSigmoid(corner) m = Mul(r, g)
              j = Concat<axis=1>(second, m, first) y = Conv(j, w)"""
    constants = {"each": floats(4, 1, 3, 3), "w": floats(3, 8, 1, 1), "v": abs(floats(4)) + 1}
    numbers = {"zero": 0.0, "six": 6.0, "starts": [0, 0], "ends": [1, 1], "axes": [2, 3]}
    session = compare(conv_model(body, **constants, **numbers), *IMAGES, target=target)
    assert fused(session) == ["batch norm, Clamp(lo=0.0, hi=6.0)"]
    assert not remainder


def test_a_3d_one_is_left_and_counted():
    body = "u = Unsqueeze(x, axes) c = Conv(u, deep) s = Squeeze(c, axes) y = Conv(s, w)"
    session = compare(conv_model(body, axes=[2], deep=floats(4, 4, 1, 1, 1), w=floats(12, 4, 1, 1)), *IMAGES)
    assert [row.reason for row in session.report.left] == ["it is 3-D"]
    assert session.report.share == 3 / 4
