"""Element-wise work, views and concatenation on 8-bit tensors, against ONNX Runtime with no optimisation."""

import numpy as np
import pytest
from graphs import model_for, onnxruntime, shuffled
from support import BOTH, assert_within, floats, ints

from brgemm import OnnxSession

TYPES = [np.int8, np.uint8]
SCALES = {"s": 0.047, "t": 0.031, "u": 0.071, "gate": 1 / 255}
NUMBERS = {"zero": 0.0, "one": 1.0, "three": 3.0, "six": 6.0, "half": 0.5, "root": 2**0.5}
LAYER = "m = MatMul(features, w) "  # a model without a layer would go to ONNX Runtime whole
A, B = "a = DequantizeLinear(x, s, z) ", "b2 = DequantizeLinear(other, t, v) "


def through(name, levels="u, v"):
    """From `name`, to bytes and back to `name_`."""
    return f" {name}8 = QuantizeLinear({name}, {levels}) {name}_ = DequantizeLinear({name}8, {levels}) "


def quantised(body):
    return f"{A} {B} {body} y = QuantizeLinear(r, u, z)"


@pytest.fixture
def check(remainder):
    def check(body, type, *, outputs="y", target=None, other=(4, 8, 8), left=(), **constants):
        """Gives the names of the steps that a run takes, but for the layer and copies."""
        low = np.iinfo(type).min
        x = np.arange(256).astype(type).reshape(4, 8, 8)
        feed = {"x": x, "other": ints(*other, dtype=type), "features": floats(8, 8)}
        zeros = {"z": type(low + 120), "v": type(low + 37), "least": type(low)}
        model = model_for(LAYER + body, feed, f"{outputs}, m", **SCALES, **NUMBERS, **zeros, **constants)
        plain = onnxruntime.SessionOptions()
        plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        stock = onnxruntime.InferenceSession(model.SerializeToString(), plain)
        session = OnnxSession(shuffled(model), target)
        # By a program, and then by a walk, as the shapes of all the inputs change.
        for given in (feed, {name: value[..., :4, :].copy() for name, value in feed.items()}):
            for actual, expected in zip(session.run(None, given), stock.run(None, given), strict=True):
                assert actual.dtype == expected.dtype
                assert_within(actual, expected, 1 if actual.itemsize == 1 else 1e-5)
                assert actual.itemsize > 1 or (actual != expected).mean() < 0.02
        assert [op for ops in remainder for op in ops if "Quantize" not in op] == list(left)
        return sorted(name for name in steps if name not in ("inner_product", "copy"))

    steps = []
    with pytest.MonkeyPatch.context() as patch:
        from brgemm.graph.running import Executable

        def record(self, *arguments, build=Executable.__init__):
            build(self, *arguments)
            steps[:] = [step.reason or step.name for step in self.explain().steps]

        patch.setattr(Executable, "__init__", record)
        yield check


CHAINS = {
    "requantising": "r = Identity(a)",
    "silu": "g = Sigmoid(a)" + through("g", "gate, least") + "r = Mul(a, g_)",
    "silu in floats": "g = Sigmoid(a) r = Mul(g, a)",
    "hardswish": "r = HardSwish(a)",
    "hardswish in parts": "c = Add(a, three) d = Clip(c, zero, six)"
    + through("d")
    + "e = Mul(a, d_) r = Div(e, six)",
    "hardsigmoid": "r = HardSigmoid<alpha = 0.3>(a)",
    "leaky_relu": "r = LeakyRelu<alpha = 0.2>(a)",
    "gelu in parts": "c = Div(a, root)"
    + through("c")
    + "d = Erf(c_) e = Add(d, one) f = Mul(a, e) r = Mul(f, half)",
    "round a view": "c = Tanh(a) d = Transpose(c)" + through("d", "gate, z") + "e = Flatten(d_) r = Relu(e)",
}


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("body", CHAINS.values(), ids=CHAINS)
def test_a_chain_is_one_table(body, type, check):
    assert check(quantised(body), type) == ["translate"]


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize(("op", "name"), [("Add", "add"), ("Sub", "subtract"), ("Mul", "multiply")])
def test_arithmetic_on_two_tensors(op, name, type, target, check):
    assert check(quantised(f"r = {op}(a, b2)"), type, target=target, other=(4, 1, 1)) == [name]


@pytest.mark.parametrize("clamp", ["Relu(c)", "Clip(c, half, three)"])
def test_a_clamp_after_a_sum(clamp, check):
    assert check(quantised(f"c = Add(a, b2) r = {clamp}"), np.int8) == ["add", "translate"]


def test_a_constant_operand(check):
    body = "k = DequantizeLinear(row, t, v) r = Add(k, a)"
    assert check(quantised(body), np.int8, row=ints(8, dtype=np.int8)) == ["add"]


def test_views_between_equal_levels_do_no_work(check):
    body = (
        "c = Reshape(a, sizes)"
        + through("c", "s, z")
        + "d, e = Split<num_outputs = 2>(c_) y = QuantizeLinear(e, s, z)"
    )
    assert check(A + body, np.uint8, sizes=[0, -1]) == []


@pytest.mark.parametrize("type", TYPES)
def test_each_part_of_a_concatenation_takes_one_step(type, check):
    """An activation and its requantising; bytes that have the result's levels already; and floats."""
    body = "g = Sigmoid(a)" + through("g") + "k = DequantizeLinear(other, u, z) n = Unsqueeze(m, axes) "
    body += "r = Concat<axis = 0>(g_, k, n)"
    assert check(quantised(body), type, axes=[0]) == ["scale", "translate"]


ONE_NODE = {
    "QLinearAdd(x, s, z, other, t, v, u, z)": ["add"],
    "QLinearMul(x, s, z, other, t, v, u, v)": ["multiply"],
    "QLinearSigmoid(x, s, z, gate, least)": ["translate"],
    "QLinearLeakyRelu<alpha = 0.3>(x, s, z, t, v)": ["translate"],
    "QLinearConcat<axis = -1>(s, z, x, s, z, other, t, v)": ["translate"],
}


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("node", ONE_NODE)
def test_onnx_runtimes_own_operators(node, type, check):
    assert check(f"y = com.microsoft.{node}", type) == ONE_NODE[node]


def test_silu_in_onnx_runtimes_own_operators(check):
    body = "g = com.microsoft.QLinearSigmoid(x, s, z, gate, least) "
    assert check(body + "y = com.microsoft.QLinearMul(x, s, z, g, gate, least, t, v)", np.uint8) == [
        "translate"
    ]


def test_the_caller_may_read_any_value_on_the_way(check):
    check(quantised(CHAINS["round a view"]), np.int8, outputs="y, a, c, d, d8, d_, e, r")


def test_a_row_of_constants_is_no_table(check):
    steps = check(quantised("r = Mul(a, row)"), np.int8, row=floats(8))
    assert steps == ["multiply", "scale", "scale"]


def test_a_sum_that_float32_decides_is_done_in_floats(check):
    body = A + "c = Transpose<perm = [0, 1, 2]>(a) r = Sub(a, c) y = QuantizeLinear(r, tiny, z)"
    assert check(body, np.int8, tiny=1e-9).count("scale") == 2


def test_an_operator_with_a_computed_scale_is_left(check):
    body = (
        "most = ReduceMax<keepdims = 0>(features) y = com.microsoft.QLinearAdd(x, most, z, other, t, v, u, z)"
    )
    check(body, np.uint8, left=["QLinearAdd", "ReduceMax"])
