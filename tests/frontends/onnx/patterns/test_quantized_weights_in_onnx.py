"""Float products whose weights are quantised, in the file or by `quantize=`."""

import numpy as np
import pytest
from graphs import OnnxSession, compare, fused, model_of, onnx
from support import BOTH, assert_exact, floats, ints, needs_kernels

from brgemm import InnerProduct

pytestmark = needs_kernels
IC, OC = 200, 5
SIGNATURE = f"(float[n, {IC}] x) => (float[n, {OC}] y)"
FEEDS = {"x": floats(1, IC)}, {"x": floats(7, IC)}


def nbits_model(bits=4, block=32, zero_points="", flags="", dtype=np.float32):
    blocks = -(-IC // block)
    zeros = {
        "": 0.0,
        "packed": ints(OC * -(-blocks * bits // 8), dtype=np.uint8),
        "floats": 8 + floats(OC, blocks),
    }
    attributes = f"K={IC}, N={OC}, bits={bits}, block_size={block}{flags}"
    return model_of(
        f"p = com.microsoft.MatMulNBits<{attributes}>(x, w, s, {zero_points and 'z'}, , b) y = Relu(p)",
        SIGNATURE.replace("float", "float16" if dtype == np.float16 else "float"),
        w=ints(OC, blocks, block * bits // 8, dtype=np.uint8),
        s=floats(OC * blocks, dtype=dtype) / 2 ** (bits + 2),
        z=zeros[zero_points],
        b=floats(OC, dtype=dtype),
    )


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(
    ("bits", "block", "zero_points"),
    [
        (4, 32, ""),
        (4, 16, "packed"),
        (4, 256, "packed"),
        (4, 64, "floats"),
        (8, 128, "packed"),
        (2, 32, "packed"),
    ],
)
def test_matmul_nbits(bits, block, zero_points, target, remainder):
    assert fused(compare(nbits_model(bits, block, zero_points), *FEEDS, target=target)) == ["relu"]
    assert not remainder


def test_matmul_nbits_in_float16(remainder):
    compare(nbits_model(dtype=np.float16), {"x": floats(3, IC, dtype=np.float16)}, tolerance=1e-2)
    assert not remainder


@pytest.mark.parametrize(("flags", "compute"), [(", accuracy_level=4", None), ("", "int8")])
def test_src_is_rounded_only_on_request(flags, compute):
    exact = nbits_model()
    rounded = nbits_model(flags=flags)
    rounded.graph.ClearField("initializer")
    rounded.graph.initializer.extend(exact.graph.initializer)
    session = OnnxSession(rounded, compute=compute)
    (y,), (expected,) = session.run(None, FEEDS[1]), compare(exact, *FEEDS).run(None, FEEDS[1])
    assert 1e-5 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 2e-2
    assert "src as int8" in session.report.taken[0].what


@pytest.mark.parametrize(
    ("type", "attributes", "scales", "held"),
    [
        ("INT8", "axis=1", (OC,), "int8"),
        ("UINT8", "axis=0", (), "uint8"),
        ("INT4", "axis=0, block_size=32", (7, OC), "int4 in groups of 32"),
        ("UINT4", "axis=0, block_size=48", (5, OC), "int4 in groups of 16"),
        ("INT8", "axis=0", (IC,), "float32"),
    ],
)
def test_weights_behind_dequantize_linear(type, attributes, scales, held, remainder):
    def tensor(name, shape):
        values = ints(*shape, dtype=np.uint8) % 16 - (0 if type.startswith("U") else np.int16(8))
        return onnx.helper.make_tensor(
            name, getattr(onnx.TensorProto, type), shape, np.ravel(values).tolist()
        )

    body = f"v = DequantizeLinear<{attributes}>(levels, s, z) y = MatMul(x, v)"
    model = model_of(body, SIGNATURE, opset=21, ir=10, s=floats(*scales) / 64)
    model.graph.initializer.extend([tensor("levels", (IC, OC)), tensor("z", scales)])
    # Stock would round src to 8 bits, unless its weights are needed as floats too.
    model.graph.output.add(name="v")
    assert compare(model, *FEEDS).report.taken[0].what.endswith(held)
    assert not remainder


@pytest.mark.parametrize(("quantize", "compute"), [("int8", None), (" INT4", None), ("int4", "int8")])
def test_quantize_is_as_for_a_layer(quantize, compute):
    w = floats(IC, OC)
    session = OnnxSession(model_of("y = MatMul(x, w)", SIGNATURE, w=w), quantize=quantize, compute=compute)
    layer = InnerProduct(w.T, quantize=quantize, compute=compute)
    assert_exact(session.run(None, FEEDS[1])[0], layer(FEEDS[1]["x"]))
    assert session.report.nbytes == layer.nbytes
