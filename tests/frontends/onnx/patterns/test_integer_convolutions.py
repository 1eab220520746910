"""8-bit convolutions, against ONNX's reference, its own cases and stock ONNX Runtime."""

import runpy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import OnnxSession, compare, fused, model_for, node_cases, onnx, onnxruntime, run_node_case
from support import BOTH, ROOT, assert_within, floats, ints, needs_kernels

from brgemm.graph.running import Executable

pytestmark = needs_kernels
QDQ = """d = DequantizeLinear(x, s, z) v = DequantizeLinear<axis=0>(w, ws, wz)
         e = DequantizeLinear<axis=0>(c, cs)"""
ROUNDED = "y = QuantizeLinear(r, ys, yz)"


def quantised(body, dtype=np.uint8, weights=(6, 6, 3, 3), scales=(6,), **constants):
    """A model, and a feed for it."""
    feed, ws = {"x": ints(2, 6, *(7, 8)[: len(weights) - 2], dtype=dtype)}, (1 + abs(floats(*scales))) / 999
    numbers = {"s": 0.05, "z": dtype(100), "ys": 0.11, "yz": dtype(20), "lo": -1.0, "hi": 6.0}
    held = {"w": ints(*weights, dtype=np.int8), "ws": ws, "wz": ints(*scales, dtype=np.int8) // 8}
    bias = {"b": floats(6), "c": 99 * ints(6, dtype=np.int8).astype(np.int32), "cs": ws * np.float32(0.05)}
    return model_for(body, feed, opset=21, ir=10, **{**numbers, **held, **bias, **constants}), feed


def as_the_reference(model, feed, **options):
    """Our session, once it is within one level, and on that level nearly everywhere."""
    session = OnnxSession(model, **options)
    (expected,) = pytest.importorskip("onnx.reference").ReferenceEvaluator(model).run(None, feed)
    assert len(np.unique(expected)) > 20
    for _ in range(2):
        (actual,) = session.run(None, feed)
        assert actual.dtype == expected.dtype
        assert_within(actual, expected, {"float32": 1e-4, "int32": 0}.get(expected.dtype.name, 1))
        assert np.isclose(actual, expected, 0, 1e-4).mean() > 0.99
    return session


def in_one_node(model, feed, attributes="", target=None):
    held = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    body = f"y = QLinearConv{attributes}(x, s, z, w, ws, wz, ys, yz, c)"
    return OnnxSession(model_for(body, feed, **held), target)


@pytest.mark.parametrize("case", node_cases("qlinearconv", "convinteger"))
def test_onnx_node_case(case, remainder):
    assert run_node_case(case).report.taken
    assert not remainder


@pytest.mark.parametrize(("dtype", "scales"), [(np.uint8, (6,)), (np.int8, ())])
@pytest.mark.parametrize(
    ("tail", "fusions"),
    [
        ("y = Conv(d, v)", ""),
        ("y = Conv(d, v, b)", ""),
        (f"r = Conv<pads=[1, 2, 0, 1]>(d, v, e) {ROUNDED}", ", quantize"),
        (f'r = Conv<auto_pad="SAME_UPPER", strides=[2, 3]>(d, v, e) {ROUNDED}', ", quantize"),
        (f"p = Conv(d, v, b) r = Relu(p) {ROUNDED}", ", relu, quantize"),
        (f"p = Conv(d, v, e) r = Clip(p, lo, hi) {ROUNDED}", ", Clamp(lo=-1.0, hi=6.0), quantize"),
        (f"p = Conv(d, v, e) r = LeakyRelu<alpha=0.5>(p) {ROUNDED}", ", LeakyRelu(slope=0.5), quantize"),
        (f"p = Conv(d, v, e) r = HardSwish(p) {ROUNDED}", ", hardswish"),
        ("p = Conv(d, v, b) y = Relu(p)", None),
    ],
)
def test_qdq(tail, fusions, dtype, scales, remainder):
    session = as_the_reference(*quantised(f"{QDQ} {tail}", dtype, scales=scales))
    assert fusions is None or fused(session) == [f"dequantize{fusions}"]
    assert session.report.taken[0].what.endswith("int8")
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("weights", [(6, 1, 3, 3), (6, 3, 2), (6, 6, 1, 1)])
def test_both_forms_with_groups_and_in_one_dimension(weights, target, remainder):
    attributes = f"<group={6 // weights[1]}, pads={[1] * 2 * (len(weights) - 2)}>"
    model, feed = quantised(f"{QDQ} r = Conv{attributes}(d, v, e) {ROUNDED}", weights=weights)
    (expected,) = as_the_reference(model, feed, target=target).run(None, feed)
    assert_within(in_one_node(model, feed, attributes, target).run(None, feed)[0], expected, 0)
    assert not remainder


def test_a_dead_channels_bias_may_fill_int32(remainder):
    bias, scales = (
        np.int32([0, 2**31 - 1, -(2**31), 0, 5, 9]),
        np.float32([2e-3, 1e-7, 1e-8, 2e-3, 2e-3, 2e-3]),
    )
    constants = {"c": bias, "ws": scales, "cs": scales * np.float32(0.05)}
    model, feed = quantised(f"{QDQ} r = Conv(d, v, e) {ROUNDED}", **constants)
    (expected,) = as_the_reference(model, feed).run(None, feed)
    assert_within(in_one_node(model, feed).run(None, feed)[0], expected, 1)
    assert not remainder


def test_scales_along_the_input_channels_are_multiplied_out():
    body = "d = DequantizeLinear(x, s, z) v = DequantizeLinear<axis=1>(w, ws) y = Conv(d, v)"
    assert as_the_reference(*quantised(body)).report.taken[0].what.endswith("float32")


def test_weights_that_the_graph_quantises(remainder):
    body = f"""d = DequantizeLinear(x, s, z) q = QuantizeLinear<axis=0>(w, ws, wz)
               v = DequantizeLinear<axis=0>(q, ws, wz) r = Conv(d, v, b) {ROUNDED}"""
    session = as_the_reference(*quantised(body, w=floats(6, 6, 3, 3) / 9))
    assert session.report.taken[0].what.endswith("int8")
    assert not remainder


@pytest.mark.parametrize("padding", ["pads=[1, 1, 1, 1]", 'auto_pad="SAME_LOWER", strides=[2, 2]'])
def test_dynamic_quantisation_brings_a_zero_point_with_each_run(padding, remainder):
    body = f"""u, s, z = DynamicQuantizeLinear(x) i = ConvInteger<{padding}>(u, w, z, wz)
               f = Cast<to=1>(i) y = Mul(f, s)"""
    feeds = [{"x": floats(1, 4, 5, 6) + shift} for shift in (0, 1, 9)]
    model = model_for(body, feeds[0], w=ints(5, 4, 3, 3, dtype=np.uint8), wz=np.uint8(121))
    assert fused(compare(model, *feeds, atol=1e-3)) == ["cast"]
    assert not remainder


def statically_quantised(path, form, images):
    quantization = pytest.importorskip("onnxruntime.quantization")
    feeds = SimpleNamespace(get_next=partial(next, ({"x": x} for x in images), None))
    # Seven bits of weight, since ONNX Runtime's AVX2 kernel saturates sums of two products at 16 bits.
    settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, path, feeds, quantization.QuantFormat[form], **settings)


def at_each_level(path, images):
    """Stock's first result, with no optimisation and with all."""
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        session = onnxruntime.InferenceSession(path, options)
        yield np.concatenate([session.run(None, {"x": x})[0] for x in images])


@pytest.fixture
def files(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return runpy.run_path(ROOT / "bench/onnx_files.py")


@pytest.mark.parametrize(("network", "form"), [("yolov8nx64", "QDQ"), ("mobilenetv2x64", "QOperator")])
def test_a_network_stays_in_8_bits(network, form, files, tmp_path, monkeypatch, remainder):
    files["seeded"](path := tmp_path / f"{network}.onnx")
    image, _, exact, *_ = np.load(path.with_suffix(".npz")).values()
    statically_quantised(path, form, [image])
    stock = [*at_each_level(path, [image])]
    remainder.clear()  # of the calibration's session
    programs, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, *given: programs.append(self) or run(self, *given))
    ours = OnnxSession(path).run(None, {"x": image})[0]
    assert np.linalg.norm(ours - exact) < 1.5 * max(np.linalg.norm(y - exact) for y in stock)
    (steps,) = (program.explain().steps for program in programs)
    assert not any(step.reason for step in steps)
    assert sum("float32" in str(step) for step in steps) <= 3  # the results
    assert not remainder


@pytest.mark.download
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("network", ["resnet18", "mobilenetv3"])
def test_published_networks_keep_their_top_five(network, form, files, tmp_path):
    files["FILES"][network](path := tmp_path / "model.onnx")
    images = [
        sum(floats(1, 3, n, n).repeat(224 // n, 2).repeat(224 // n, 3) for n in (2, 7, 28)) / 2
        for _ in range(4)
    ]
    statically_quantised(path, form, images)
    session, (plain, optimised) = OnnxSession(path), at_each_level(path, images)
    ours = np.concatenate([session.run(None, {"x": x})[0] for x in images])
    # Logits of 8 bits have ties, so a class may be as far below stock's fifth as stock is from itself.
    level = np.diff(np.unique(plain)).min()
    chosen = np.take_along_axis(optimised, np.argsort(-ours)[:, :5], 1)
    assert (chosen >= np.sort(optimised)[:, [-5]] - abs(plain - optimised).max() - 1.5 * level).all()
    assert (session.report.share, session.report.left) == (1, ())
