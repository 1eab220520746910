"""Pooling, resizing and padding: ONNX's own cases, random settings against ONNX Runtime, and 8-bit forms."""

import itertools
import random
import runpy

import numpy as np
import pytest
from graphs import compare, model_for, node_cases, onnxruntime, run_node_case
from onnx.reference import ReferenceEvaluator
from support import ROOT, assert_exact, assert_within, floats, ints

from brgemm import OnnxSession
from brgemm.graph.running import Executable

LEFT = ("_3d_", "argmax", "cubic", "antialias", "crop", "not_larger", "not_smaller", "_symmetric")
LEFT += ("downsample_scales_linear_align_corners", "dilations_same")
MODULES = "maxpool", "averagepool", "globalmaxpool", "globalaveragepool", "resize", "upsample"


@pytest.mark.parametrize("case", node_cases(*MODULES))
def test_onnxs_cases_are_met_or_left(case):
    if any(word in case.name for word in LEFT):
        assert not OnnxSession(case.model).report.taken
    else:
        assert run_node_case(case).report.taken


@pytest.mark.parametrize("case", node_cases("pad"))
def test_onnxs_cases_of_padding(case, remainder):
    """A product beside it keeps the model from going to ONNX Runtime whole."""
    model = model_for("product = MatMul(other, w)", {"other": floats(1, 8)}, "product", opset=21, ir=10)
    for field in ("node", "input", "output"):
        getattr(model.graph, field).extend(getattr(case.model.graph, field))
    inputs, (expected,) = case.data_sets[0]
    feeds = dict(zip((value.name for value in case.model.graph.input), map(np.asarray, inputs), strict=True))
    assert_exact(OnnxSession(model).run(None, {"other": floats(1, 8), **feeds})[1], expected)
    assert not remainder


def check(body, x, *, taken=True, opset=20, **constants):
    """After a convolution that changes nothing, so that a program runs it with the channels last."""
    channels = x.shape[1]
    same = np.eye(channels, dtype=x.dtype).reshape(channels, channels, *[1] * (x.ndim - 2))
    model = model_for(f"s = Conv(x, same) {body}", {"x": x}, opset=opset, same=same, **constants)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    stock, ours = onnxruntime.InferenceSession(model.SerializeToString(), options), OnnxSession(model)
    for feed in ({"x": x}, {"x": np.concatenate([x, -x])}):  # the first is a program, and the second a walk
        expected = stock.run(None, feed)[0]
        np.testing.assert_allclose(ours.run(None, feed)[0], expected, 0, 2e-5, err_msg=body, strict=True)
    assert taken is None or bool(ours.report.cuts) != taken, body
    return ours


def test_random_pools():
    pick, taken = random.Random(0), 0
    for _ in range(100):
        rank, op, opset = pick.choice([1, 2, 2]), pick.choice(["Max", "Average"]), pick.choice([17, 19, 22])
        kernel = pick.choices(range(1, 5), k=rank)
        settings = {"kernel_shape": kernel, "strides": pick.choices([1, 2, 3], k=rank)}
        settings["ceil_mode"] = pick.randrange(2)
        if pick.random() < 0.3:
            settings["auto_pad"] = pick.choice(['"SAME_UPPER"', '"SAME_LOWER"', '"VALID"'])
            settings["strides"] = list(map(min, settings["strides"], kernel))
        else:
            settings["pads"] = [pick.randrange(size) for size in 2 * kernel]
            settings |= {"dilations": pick.choices([1, 2], k=rank)} if op == "Max" or opset > 17 else {}
        settings |= {"count_include_pad": pick.randrange(2)} if op == "Average" else {}
        body = f"y = {op}Pool<{', '.join(f'{name}={value}' for name, value in settings.items())}>(s)"
        x = floats(1, 3, *pick.choices(range(7, 12), k=rank))
        taken += not check(body, x, taken=None, opset=opset).report.cuts
    assert taken > 85


@pytest.mark.parametrize(
    "coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners"]
)
def test_random_resizing(coordinates):
    pick = random.Random(coordinates)
    modes = [f'nearest_mode="{x}"' for x in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
    for mode, by_size, _ in itertools.product([*modes, 'mode="linear"'], (True, False), range(3)):
        x = floats(1, 2, *pick.choices(range(3, 15), k=2))
        node = f'y = Resize<{mode}, coordinate_transformation_mode="{coordinates}">'
        if by_size:
            sizes = np.int64(pick.choices(range(1, 30), k=2))
            leading = "n = Shape<end=2>(s) z = Concat<axis=0>(n, sizes)"
            check(f'{leading} {node}(s, "", "", z)', x, sizes=sizes)
        else:
            scales = (
                [1, 2, 3] if coordinates == "align_corners" else [0.4, 0.5, 0.6, 1, 1.05, 1.5, 2, 2.05, 3]
            )
            check(f'{node}(s, "", k)', x, k=np.float32([1, 1, *pick.choices(scales, k=2)]))


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Upsample<scales=[1.0, 1.0, 1.5, 2.0]>(s)", 7),
        ('y = Upsample<mode="linear">(s, up)', 9),
        ("y = Resize(s, mixed)", 10),
        ('y = Resize<mode="linear">(s, mixed)', 10),
        ('y = Resize(s, "", every)', 13),
        ("y = ReduceMean<axes=[2, 3], keepdims=0>(s)", 13),
        ("y = ReduceMean<axes=[2, 1]>(s)", 13),
        ("y = ReduceMean(s, last)", 18),
        ("z = Unsqueeze(s, one) y = GlobalAveragePool(z)", 18),
        ("y = GlobalMaxPool(s)", 18),
        ("y = Pad<pads=[0, 1, 2, 0, 0, 0, 1, 3], value=1.5>(s)", 10),
        ("y = Pad(s, pads, value)", 18),
        *((f'y = Pad<mode="{mode}">(s, pads)', 19) for mode in ("edge", "reflect")),
        ('y = Pad<mode="wrap">(s, long, "", last)', 19),
    ],
)
def test_other_forms(body, opset):
    scales = {"up": [1, 1, 2, 2.5], "mixed": [1, 1, 0.6, 1.7], "every": [2, 0.7, 1.5, 2]}
    sizes = {"one": [2], "last": [-1, -2], "pads": [0, 0, 2, -1, 0, 0, 0, 3], "long": [9, 0, 1, 12]}
    constants = {name: np.float32(x) for name, x in scales.items()} | {
        k: np.int64(x) for k, x in sizes.items()
    }
    check(body, floats(1, 3, 5, 7), opset=opset, value=-2.0, **constants)


def test_a_maximum_passes_over_nan_as_onnxs_reference_pool_does():
    x = np.float32([np.nan, 1, 2, np.nan, -np.inf, -np.inf]).reshape(1, 1, 6)
    model = model_for("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", {"x": x})
    assert_exact(OnnxSession(model).run(None, {"x": x})[0].ravel(), [1, 2, -np.inf])


EIGHT_BIT = [
    "MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(f)",
    "AveragePool<kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1>(f)",
    "GlobalAveragePool(f)",
    "ReduceMean(f, last)",
    'Resize(f, "", up)',
    'Resize<mode="linear">(f, "", up)',
    "Pad(f, pads)",
    "Pad(f, pads, value)",
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("result", ["scale, zero", "other_scale, other_zero"])
@pytest.mark.parametrize("node", EIGHT_BIT)
def test_bytes_stay_bytes(node, result, dtype):
    feed = {"x": ints(1, 19, 5, 6, dtype=dtype)}
    body = f"f = DequantizeLinear(x, scale, zero) g = {node} y = QuantizeLinear(g, {result})"
    levels = {"scale": 0.1, "zero": dtype(7), "other_scale": 0.07, "other_zero": dtype(40)}
    sizes = {"last": np.int64([2, 3]), "pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1])}
    model = model_for(body, feed, up=np.float32([1, 1, 2, 1.5]), value=1.3, **levels, **sizes)
    session = OnnxSession(model)
    expected = ReferenceEvaluator(model).run(None, feed)[0]
    assert_within(session.run(None, feed)[0], expected, 1)
    assert "Pad" in node or [row.what.split()[-1] for row in session.report.taken] == [dtype.__name__]


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    "node", ["GlobalAveragePool<", "AveragePool<kernel_shape=[2, 3], pads=[1, 0, 1, 1], "]
)
def test_onnx_runtimes_own_pools_of_bytes(node, channels_last, remainder):
    feed = {"x": ints(2, 9, 5, 6, dtype=np.uint8)}
    body = f"y = com.microsoft.QLinear{node}channels_last={channels_last}>(x, scale, zero, finer, other)"
    levels = {"scale": 0.1, "zero": np.uint8(120), "finer": 0.04, "other": np.uint8(99)}
    assert compare(model_for(body, feed, **levels), feed, atol=1, tolerance=0).report.taken
    assert not remainder


def networks():
    return runpy.run_path(ROOT / "bench/onnx_files.py")


@pytest.mark.parametrize("network", ["yolov8nx64", "mobilenetv3x64"])
def test_a_network_is_one_program_with_no_copy(network, tmp_path, monkeypatch, remainder):
    monkeypatch.syspath_prepend(ROOT / "bench")
    networks()["seeded"](path := tmp_path / f"{network}.onnx")
    image, tolerance, *expected = np.load(path.with_suffix(".npz")).values()
    programs, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, *given: programs.append(self) or run(self, *given))
    for got, want in zip(OnnxSession(path).run(None, {"x": image}), expected, strict=True):
        assert_within(got, want, tolerance * abs(want).max())
    (steps,) = (program.explain().steps for program in programs)
    assert not [step for step in steps if step.reason or step.name in ("copy", "activate")]
    assert not remainder


@pytest.mark.download
@pytest.mark.parametrize("network", ["resnet18", "mobilenetv3"])
def test_published_networks_are_taken_whole(network, tmp_path, monkeypatch, remainder):
    monkeypatch.syspath_prepend(ROOT / "bench")
    networks()["FILES"][network](path := tmp_path / "model.onnx")
    feed, session = {"x": floats(1, 3, 224, 224)}, OnnxSession(path)
    ours, stock = (x.run(None, feed)[0][0] for x in (session, onnxruntime.InferenceSession(path)))
    assert_exact(np.argsort(-ours)[:5], np.argsort(-stock)[:5])
    assert_within(ours, stock, 1e-3)
    assert (session.report.share, session.report.left, remainder) == (1, (), [])
