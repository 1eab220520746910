"""Attention, against stock ONNX Runtime and ONNX's own cases."""

import numpy as np
import pytest
from graphs import compare, model_of, node_cases, run_node_case
from support import BOTH, floats, needs_kernels

pytestmark = needs_kernels
LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {"root": 2.0, "half": 0.5, "zero": 0.0, "lowest": LOWEST, "small": -9.0}
QKV = "(float[] q, float[] k, float[] v, float[] m, bool[] seen) => (float[] y)"
PLAIN = "s = MatMul(q, k) d = Div(s, root) a = Add(d, m) p = Softmax(a) y = MatMul(p, v)"


def operands(q=(2, 3, 4, 8), k=(2, 3, 8, 5), v=(2, 3, 5, 6), m=(2, 1, 1, 5)):
    seen = np.tri(q[-2:][0], k[-1], dtype=bool)
    return {"q": floats(*q), "k": floats(*k), "v": floats(*v), "m": np.asarray(floats(*m)), "seen": seen}


def is_ours(case):
    node = case.model.graph.node[0]
    softcap = any(attribute.name == "softcap" and attribute.f for attribute in node.attribute)
    return not softcap and not any(node.output[3:]) and "bf16" not in case.name


@pytest.mark.parametrize("case", node_cases("attention", only=is_ours))
def test_onnx_node_case(case, remainder):
    assert run_node_case(case, fed=9).report.taken
    assert not remainder


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        """a = Mul(q, half) b2 = Mul(half, k) s = MatMul(a, b2) t = Add(m, s) p = Softmax(t) n = IsNaN(p)
           z = Where(n, zero, p) y = MatMul(z, v)""",
        """e = Shape<start=-1>(q) f = Cast<to=1>(e) r = Sqrt(f) a = Div(q, r) s = MatMul(a, k)
           p = Softmax<axis=3>(s) c = Cast<to=1>(p) y = MatMul(c, v)""",
        "s = MatMul(q, k) h = Where(seen, s, lowest) a = Add(h, m) p = Softmax(a) y = MatMul(p, v)",
        "s = MatMul(q, k) a = Add(s, m) h = Where(seen, lowest, a) p = Softmax(h) y = MatMul(p, v)",
        """t = Transpose<perm=[0, 1, 3, 2]>(k) s = com.microsoft.FusedMatMul<alpha=0.3, transB=1>(q, t)
           p = Softmax(s) y = MatMul(p, v)""",
    ],
)
def test_spellings(body, target, remainder):
    feeds = operands(), operands(q=(2, 3, 1, 8), k=(2, 1, 8, 5), v=(2, 1, 5, 6), m=())
    (row,) = compare(model_of(body, QKV, **NUMBERS), *feeds, target=target).report.taken
    assert "attention" in row.what
    assert not remainder


def test_fewer_axes_and_a_row_that_is_all_padding(remainder):
    padded = {**operands(), "m": np.array([0, LOWEST], np.float32).reshape(2, 1, 1, 1).repeat(5, -1)}
    feeds = padded, operands((3, 4, 8), (3, 8, 5), (3, 5, 6), (4, 5)), operands((4, 8), (8, 5), (5, 6), (5,))
    compare(model_of(PLAIN, QKV, **NUMBERS), *feeds)
    assert not remainder


def test_odd_shapes_run_node_by_node(remainder):
    feeds = (
        operands((8,), (8, 5), (5, 6), ()),
        operands(q=(1, 1, 4, 8)),
        operands(m=(7, 1, 1, 1, 5)),
        operands(q=(2, 3, 0, 8)),
    )
    compare(model_of(PLAIN, QKV, **NUMBERS), *feeds)
    assert not remainder


@pytest.mark.parametrize(
    "middle",
    [
        "p = Softmax<axis=1>(s)",
        "h = Where(seen, s, small) p = Softmax(h)",
        "a = Add(s, m) d = Div(a, root) p = Softmax(d)",
    ],
)
def test_a_lookalike_is_two_products(middle):
    model = model_of(f"s = MatMul(q, k) {middle} y = MatMul(p, v)", QKV, **NUMBERS)
    assert [row.what for row in compare(model, operands()).report.taken] == 2 * ["MatMul, unpacked, float32"]


@pytest.mark.parametrize(
    "sizes",
    [
        ([2, 3, 4, 5], [6, 4, 5]),  # as Whisper and BART are exported
        ([2, 3, -1, 5], [-1, 4, 5]),
        ([2, 3, 5, 4], [6, 4, 5]),  # these move scores to other rows or keys
        ([1, 1, 6, 20], [6, 4, 5]),
    ],
)
@pytest.mark.parametrize("last", ["z = Identity(p)", "u = Reshape(p, parted) z = Reshape(u, merged)"])
def test_reshapes_round_the_mask_and_the_weights(sizes, last, remainder):
    body = f"""s = MatMul(q, k) r = Reshape(s, parted) a = Add(r, m) t = Reshape(a, merged) p = Softmax(t)
               {last} y = MatMul(z, v)"""
    mask = (2, 1, 1, 5) if sizes[0][-1] == 5 else (sizes[0][-1],)
    feed = operands((6, 4, 8), (6, 8, 5), (6, 5, 7), mask)
    (row,) = compare(model_of(body, QKV, parted=sizes[0], merged=sizes[1]), feed).report.taken
    assert "attention" in row.what
    assert not remainder


def test_layers_round_a_softmax_stay_layers():
    report = compare(model_of("s = MatMul(x, w) p = Softmax(s) y = MatMul(p, w)")).report
    assert [row.what for row in report.taken] == 2 * ["MatMul, 8 -> 8, float32"]


def model_with_inputs(body, feed, outputs="float[] y", **constants):
    def declare(name, x):
        shape = f"[{', '.join('?' * x.ndim)}]" if x.ndim else ""
        return f"{'float' if x.dtype.kind == 'f' else 'int32'}{shape} {name}"

    return model_of(body, f"({', '.join(map(declare, feed, feed.values()))}) => ({outputs})", **constants)


PADDINGS = [[5, 3], [[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], np.tri(5)[None].repeat(2, 0)]


@pytest.mark.parametrize("padding", [*PADDINGS, [5, 4, 1, 2]])
def test_onnx_runtimes_attention(padding, remainder):
    feed = {"x": floats(2, 5, 8), "pad": np.array(padding, np.int32), "m": floats(1, 2, 5, 5)}
    body = "y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[8, 8, 4]>(x, w, b, pad, , m)"
    # Beside the filler of -10000, a score keeps three decimals.
    session = compare(model_with_inputs(body, feed, w=floats(8, 20) / 3, b=floats(20)), feed, tolerance=2e-3)
    assert len(session.report.taken) == 2
    assert not remainder


@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        ("", "b"),
        (", scale=0.2", ", pad, m"),
        (", unidirectional=1", "b, , , past, past"),
        (", unidirectional=1", "b"),
    ],
)
def test_multi_head_attention(flags, inputs, remainder):
    feed = {"q": floats(2, 5, 8), "k": floats(2, 5, 8), "m": floats(2, 2, 5, 5), "past": floats(2, 2, 3, 4)}
    feed["pad"] = np.array([5, 2], np.int32)
    body = f"y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2{flags}>(q, k, q, {inputs})"
    outputs = "float[] y, float[] keys, float[] values" if "past" in inputs else "float[] y"
    assert compare(model_with_inputs(body, feed, outputs, b=floats(24)), feed).report.taken
    assert not remainder


@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        ("", "q, k, v"),
        (", do_rotary=1", "all, , "),
        (", do_rotary=1, rotary_interleaved=1, scale=0.1", "q, k, v"),
    ],
)
def test_group_query_attention(flags, inputs, remainder):
    def feed_for(tokens, past, unused=0):
        sizes = {"q": 64, "k": 32, "v": 32, "all": 128}
        caches = {name: floats(1, 2, past + unused, 16) for name in ("past_k", "past_v")}
        lengths = {
            "last": np.array([past + tokens - 1], np.int32),
            "total": np.array(past + tokens, np.int32),
        }
        return {**{name: floats(1, tokens, size) for name, size in sizes.items()}, **caches, **lengths}

    body = f"""y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{flags}>(
                   {inputs}, past_k, past_v, last, total{", cos, sin" if flags else ""})"""
    outputs = "float[] y, float[] keys, float[] values"
    model = model_with_inputs(body, feed_for(1, 1), outputs, cos=floats(16, 8), sin=floats(16, 8))
    assert compare(model, feed_for(5, 0), feed_for(1, 5), feed_for(3, 6)).report.taken
    assert not remainder
    assert compare(model, feed_for(1, 5, unused=1)).report.share == 0
    assert remainder == [["GroupQueryAttention"]]
