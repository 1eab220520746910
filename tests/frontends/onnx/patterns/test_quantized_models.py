"""Quantised products, in each of the forms that tools write."""

import numpy as np
import pytest
from graphs import OnnxSession, compare, fused, model_of, node_cases, run_node_case
from support import BOTH, assert_exact, floats, ints, misaligned, needs_kernels

pytestmark = needs_kernels
QUANTISED = """u, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(u, w, z, wz) f = Cast<to=1>(i)
               t = Mul(s, ws) p = Mul(f, t) y = Add(b, p)"""


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(), (8,)])
def test_dynamic_quantisation(dtype, shape, remainder):
    # Halved, since ONNX Runtime's AVX2 kernel saturates sums of two products at 16 bits.
    w, zero = ints(8, 8, dtype=dtype) // 2, ints(*shape, dtype=dtype) // 2
    model = model_of(QUANTISED, w=w, wz=zero, ws=floats(*shape) / 64)
    inputs = [floats(3, 8), floats(3, 8) + 1, abs(floats(5, 8)), np.zeros((1, 8), np.float32)]
    assert fused(compare(model, *({"x": x} for x in inputs))) == ["quantize, cast, mul, add"]
    assert not remainder


@pytest.mark.parametrize("target", ["rvv128", "rvv1024", *BOTH])
def test_dynamic_quantisation_has_onnx_runtimes_bits(target, remainder):
    """Also with the range's ends in each part of the search: first, in a later vector, and in the tail."""
    body = "u, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(u, w, z)"
    signature = "(float[n, 7] x) => (uint8[n, 7] u, float s, uint8 z, int32[n, 8] i)"
    ties = np.arange(-3, 508, dtype=np.float32).reshape(-1, 7).clip(-3, 507)  # the scale is 2
    inputs = [ties, floats(1, 7), floats(7, 64).T, -abs(floats(40, 7)), 1e-30 * floats(9, 7)]
    for place in (0, 150, 286):
        inputs.append(floats(41, 7))
        inputs[-1].flat[[place, place - 1]] = 9, -7
    model = model_of(body, signature, w=ints(7, 8, dtype=np.int8) // 2)
    compare(model, *({"x": x} for x in inputs), tolerance=0, target=target)
    assert not remainder


def test_layers_share_a_quantiser(remainder):
    body = f"""{QUANTISED} j = MatMulInteger(u, v, z) g = Cast<to=1>(j) r = Mul(b, s) q = Mul(r, g)
               n = Abs(t) k = Sub(q, n)"""
    w, v = ints(2, 8, 8, dtype=np.int8) // 2
    signature = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] k)"
    session = compare(model_of(body, signature, w=w, v=v, wz=np.int8(0), ws=0.01))
    assert fused(session) == ["quantize, cast, mul", "quantize, cast, mul, add"]
    assert remainder == [["Abs", "Mul", "Sub"]]


@pytest.mark.parametrize("target", BOTH)
def test_dynamic_quantisation_of_no_rows(target):
    model = model_of(QUANTISED, w=ints(8, 8, dtype=np.int8), wz=np.int8(0), ws=0.01)
    assert OnnxSession(model, target).run(None, {"x": floats(0, 8)})[0].shape == (0, 8)


def test_integer_sums_are_exact(remainder):
    x, w = ints(3, 300, dtype=np.uint8), ints(300, 8, dtype=np.int8)
    model = model_of("y = MatMulInteger(x, w, z)", "(uint8[n, 300] x, uint8 z) => (int32[n, 8] y)", w=w)
    (y,) = OnnxSession(model).run(None, {"x": x, "z": np.uint8(200)})
    assert_exact(y, (x.astype(int) - 200) @ w)
    assert not remainder


def levels(*shape, dtype=np.int8):
    """Halved, since ONNX Runtime's AVX2 kernel saturates sums of two products at 16 bits."""
    return ints(*shape, dtype=dtype) // 2


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        "u, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(u, w, s, ws, z, wz, b)",
    ],
)
@pytest.mark.parametrize("shape", [(), (8,)])
def test_dynamic_quantisation_as_onnx_runtime_fuses_it(body, shape, remainder):
    model = model_of(body, w=levels(8, 8), wz=levels(*shape) // 8, ws=abs(floats(*shape)) / 64)
    assert compare(model).report.taken
    assert not remainder


@pytest.mark.parametrize("case", node_cases("qlinearmatmul", only=lambda case: "2D" in case.name))
def test_onnx_node_case(case, remainder):
    assert run_node_case(case).report.taken
    assert not remainder


def static_model(body, signature, dtype, shape, **constants):
    ws = (1 + abs(floats(*shape))) / 64
    numbers = {"s": 0.05, "z": dtype(3), "ys": 0.3, "yz": dtype(20), "ws": ws, "wz": np.zeros(shape, np.int8)}
    bias = {"c": 9 * ints(8, dtype=np.int8).astype(np.int32), "cs": ws * np.float32(0.05)}
    return model_of(body, signature, **{"w": levels(8, 8), **numbers, **bias, **constants})


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(("dtype", "shape"), [(np.uint8, (8,)), (np.int8, ())])
@pytest.mark.parametrize(
    ("tail", "fusions"),
    [
        ("y = MatMul(d, v)", "dequantize"),
        ("p = MatMul(d, v) q = QuantizeLinear(p, ys, yz) y = Cast<to=1>(q)", "dequantize, quantize"),
        ("p = Gemm(d, v, b) q = QuantizeLinear(p, ys, yz) y = Cast<to=1>(q)", "dequantize, quantize"),
        (
            "p = Gemm(d, v, e) r = Relu(p) q = QuantizeLinear(r, ys, yz) y = Cast<to=1>(q)",
            "dequantize, relu, quantize",
        ),
        ("p = Gemm(d, v, e) y = Tanh(p)", "dequantize, tanh"),
        ("p = Gemm<alpha=0.5, beta=2.0>(d, v, b) y = Tanh(p)", "dequantize"),
    ],
)
def test_static_qdq(tail, fusions, dtype, shape, target, remainder):
    body = f"""d = DequantizeLinear(x, s, z) v = DequantizeLinear<axis=1>(w, ws, wz)
               e = DequantizeLinear<axis=0>(c, cs) {tail}"""
    model = static_model(body, f"({dtype.__name__}[n, 8] x) => (float[n, 8] y)", dtype, shape)
    # A sum that falls half way between two levels may be rounded to either.
    tolerance = {"atol": 1} if "Quant" in tail else {}
    assert fused(compare(model, {"x": levels(5, 8, dtype=dtype)}, target=target, **tolerance)) == [fusions]
    assert not any("MatMul" in ops or "Gemm" in ops for ops in remainder)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = QLinearMatMul(x, s, z, w, ws, wz, ys, yz)", "uint8"),
        ("y = com.microsoft.QGemm<transB=1>(x, s, z, w, ws, wz, c, ys, yz)", "uint8"),
        ("y = com.microsoft.QGemm<alpha=0.5>(x, s, z, w, ws, wz, c)", "float"),
    ],
)
def test_static_quantisation_in_one_node(body, result, remainder):
    model = static_model(body, f"(uint8[n, 8] x) => ({result}[n, 8] y)", np.uint8, (8,))
    assert compare(model, {"x": levels(5, 8, dtype=np.uint8)}).report.taken
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantize_linear_has_onnx_runtimes_bits(dtype, target, remainder):
    body = "q = QuantizeLinear(x, two, z) i = MatMulInteger(q, w)"
    signature = f"(float[n, 8] x) => ({dtype.__name__}[n, 8] q, int32[n, 8] i)"
    model = model_of(body, signature, w=levels(8, 8), two=2.0, z=dtype(5))
    ties = np.arange(-600, 600, dtype=np.float32).reshape(-1, 8)
    inputs = ties, ties[::-3], misaligned(ties), 99 * floats(9000, 8), floats(0, 8)
    compare(model, *({"x": x} for x in inputs), tolerance=0, target=target, threads=2)
    assert not remainder
