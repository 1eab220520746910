"""Small models through each front end, with the framework's own arithmetic ruled out.

`ci/test-wheel` runs these inside riscv64 Python, on Debian's frameworks and the wheel's kernels. So they have
no `board` mark, and import their frameworks late. On any other machine they run under QEMU.
"""

import platform

import numpy as np
import pytest
from support import assert_within, floats

import brgemm

TARGET = None if platform.machine() == "riscv64" else "rvv256"
ARITHMETIC = "addmm mm bmm convolution layer_norm batch_norm gelu relu softmax scaled_dot_product_attention"
ONNX_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[1, 3, 6, 6] image) => (float[1, 8, 6, 10] y) {
    features = Conv <pads = [1, 1, 1, 1]> (image, filters)
    active = Relu (features)
    products = MatMul (active, weights)
    sums = Add (products, bias)
    normal = LayerNormalization (sums, gain)
    y = Softmax (normal)
}
"""


@pytest.mark.parametrize("front_end", ["offload", "compile"])
def test_a_pytorch_model(front_end):
    import torch
    from torch import nn

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Linear(36, 32),
        nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True),
    ).eval()
    image = torch.from_numpy(floats(1, 3, 6, 6))

    def run(call):
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            result = call(image)
        operators = {event.name.removeprefix("aten::") for event in profile.function_events}
        return result.numpy(), operators.intersection(ARITHMETIC.split())

    expected, by_pytorch = run(model)
    assert {"addmm", "convolution"} <= by_pytorch
    if front_end == "offload":
        report = brgemm.offload(model, target=TARGET)
    else:
        model = torch.compile(model, backend=brgemm.torch_backend, options={"target": TARGET}, fullgraph=True)
        run(model)  # Dynamo calls PyTorch's operators, on tensors without data
    for _ in range(2):  # a repeated call takes shortcuts
        result, by_pytorch = run(model)
        assert not by_pytorch
        assert_within(result, expected, 1e-4)
    assert front_end == "compile" or report.share == 1


def test_an_onnx_model(monkeypatch):
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(ONNX_MODEL)
    for name, shape in {"filters": (8, 3, 3, 3), "weights": (6, 10), "bias": (10,), "gain": (10,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(*shape), name))
    feeds = {"image": floats(1, 3, 6, 6)}
    stock = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (expected,) = stock.run(None, feeds)

    session = brgemm.OnnxSession(model.SerializeToString(), target=TARGET)
    for method in ("run", "run_with_ort_values", "run_with_iobinding"):  # calling any is a TypeError
        monkeypatch.setattr(onnxruntime.InferenceSession, method, None)
        monkeypatch.setattr(onnxruntime.capi._pybind_state.InferenceSession, method, None)
    for _ in range(2):
        (result,) = session.run(None, feeds)
        assert result.dtype == np.float32
        assert_within(result, expected, 1e-5)
    assert not session.report.left
    assert session.report.share == 1
