"""Every fused form gives ONNX Runtime's result for NaN, infinity and fully masked rows, or fails as it does.

Only the public interface is used, so these hold however the patterns are found and run.
"""

import numpy as np
import pytest
from graphs import OnnxSession, model_for, onnxruntime
from support import floats, ints, needs_kernels

from brgemm import BrgemmError

pytestmark = needs_kernels
LOWEST = float(np.finfo(np.float32).min)
SPECIAL = np.nan, np.inf, -np.inf
NUMBERS = {"zero": 0.0, "half": 0.5, "two": 2.0, "eps": 1e-5, "lowest": LOWEST, "minus_inf": -np.inf}
MS = "com.microsoft"


def spoilt(feed, values=SPECIAL):
    """The feed with one special number: first, last or in the middle of one float input."""
    for name, x in feed.items():
        if x.dtype.kind == "f" and x.size:
            for value in values:
                for place in {0, x.size // 2, x.size - 1}:
                    changed = x.copy()
                    changed.flat[place] = value
                    yield {**feed, name: changed}


def check(body, feeds, outputs="y", *, opset=21, tolerance=2e-4, taken=True, **constants):
    """The first feed is ordinary, and must run wholly on kernels."""
    model = model_for(body, feeds[0], outputs, opset=opset, **{**NUMBERS, **constants})
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # or it would round src
    try:
        stock = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:
        if opset <= 21:
            raise
        pytest.skip(f"this ONNX Runtime lacks opset {opset}")
    session = OnnxSession(model, threads=1)
    assert bool(session.report.taken) == taken
    for feed in feeds:
        try:
            expected = stock.run(None, feed)
        except Exception:
            assert feed is not feeds[0]
            with pytest.raises(BrgemmError):
                session.run(None, feed)
            continue
        changed = {name: x for name, x in feed.items() if x is not feeds[0][name]}
        for ours, theirs in zip(session.run(None, feed), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=str(changed), strict=True)
        assert feed is not feeds[0] or not taken or session.report.share in (1, None)


def with_rows(feed, name, *values):
    """The feed with the first row of a mask, or the start of it, or all of the mask, set to each value."""
    for value in values:
        for count in (1, feed[name].shape[-1], feed[name].size):
            changed = feed[name].copy()
            changed.flat[:count] = value
            yield {**feed, name: changed}


@pytest.mark.parametrize("keys", [1, 5])
@pytest.mark.parametrize("guard", ["z = Identity(p)", "n = IsNaN(p) z = Where(n, zero, p)"])
@pytest.mark.parametrize(
    "masking",
    [
        "a = Mul(s, half)",
        "a = Add(s, m)",
        "a = Where(seen, s, minus_inf)",
        "a = Where(seen, s, lowest)",
        "h = Where(seen, s, lowest) a = Add(h, m)",
        "h = Add(s, m) a = Where(hidden, minus_inf, h)",
    ],
)
def test_attention_spelt_out(masking, guard, keys):
    feed = {"q": floats(1, 2, 3, 4), "k": floats(1, 2, 4, keys), "v": floats(1, 2, keys, 4)}
    feed |= {"m": floats(3, keys), "seen": np.tri(3, keys, dtype=bool)}
    feed["hidden"] = ~feed["seen"]
    masks = [*with_rows(feed, "m", -np.inf, LOWEST), *with_rows(feed, "seen", False)]
    masks += with_rows(feed, "hidden", True)
    # The last node makes it a stretch, and so a program.
    body = f"s = MatMul(q, k) {masking} p = Softmax(a) {guard} o = MatMul(z, v) y = Add(o, o)"
    check(body, [feed, *spoilt(feed), *masks, {**feed, "v": 0 * feed["v"]}])


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("inputs", ["", ", m", ", seen", ", m, past, past", ", , , , lengths"])
@pytest.mark.parametrize(("keys", "dtype"), [(3, np.float32), (70, np.float32), (3, np.float16)])
def test_onnxs_attention(causal, inputs, keys, dtype):
    total = keys + 2 * ("past" in inputs)
    feed = {"q": floats(1, 2, 3, 4), "k": floats(1, 1, keys, 4), "v": floats(1, 1, keys, 4)}
    feed |= {"m": floats(3, total), "seen": np.ones((3, total), bool), "past": floats(1, 1, 2, 4)}
    feed = {name: x if x.dtype == bool else x.astype(dtype) for name, x in feed.items()}
    feed["lengths"] = np.array([max(keys - 1, 3)])
    masks = [*with_rows(feed, "m", -np.inf, np.finfo(dtype).min), *with_rows(feed, "seen", False)]
    lengths = [{**feed, "lengths": np.array([length])} for length in (0, 1, keys + 1, -1)]
    outputs = "y, keys, values" if "past" in inputs else "y"
    body = f"{outputs} = Attention<is_causal={causal}>(q, k, v{inputs})"
    check(body, [feed, *spoilt(feed), *masks, *lengths], outputs, opset=24, tolerance=1e-2)


def paddings(feed, *masks):
    return [{**feed, "pad": np.array(mask, np.int32)} for mask in masks]


PADDINGS = [
    *([0, 3], [1, 2], [3], [3, 2, 1, 0], [1, 1, 2, 2], [3, 2, *[0] * 6], [3, 2, 1]),
    *([[0], [1]], [[0]], [[1, 1, 0]], [[0, 0, 0], [0, 1, 2]], [[-1, 1, 1], [1, 1, 0]], np.ones((2, 4))),
    *(np.tri(3, k=-1)[None].repeat(2, 0), np.ones((2, 1, 3)), np.ones((1, 3, 3))),
]
FILTERS = ["", *(f", mask_filter_value={value:.9e}" for value in (LOWEST, -3.4e38, -5))]


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("inputs", ["", ", pad", ", pad, , m"])
def test_onnx_runtimes_attention(causal, filter, inputs):
    feed = {"x": floats(2, 3, 8), "pad": np.ones((2, 3), np.int32), "m": floats(2, 2, 3, 3)}
    feeds = [feed, *spoilt(feed), *paddings(feed, *PADDINGS), *with_rows(feed, "m", -np.inf, LOWEST)]
    body = f"y = {MS}.Attention<num_heads=2, unidirectional={causal}{filter}>(x, w, b{inputs})"
    check(body, feeds, tolerance=3e-3, w=floats(8, 24) / 3, b=floats(24))  # -10000 leaves three decimals


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("filter", FILTERS[:2])
@pytest.mark.parametrize("inputs", ["", ", , pad", ", , , m", ", , , , past, past"])
def test_multi_head_attention(dtype, causal, filter, inputs):
    def operands(keys, batch=2):
        return {name: floats(batch, keys, 8, dtype=dtype) for name in "kv"}

    feed = {"q": floats(2, 3, 8, dtype=dtype), **operands(3), "pad": np.ones((2, 3), np.int32)}
    feed |= {"m": floats(2, 2, 3, 3, dtype=dtype), "past": floats(2, 2, 2, 4, dtype=dtype)}
    shapes = [operands(5), operands(2), operands(1), operands(3, batch=1), {"m": feed["m"][:, :, :1]}]
    masks = [*paddings(feed, *PADDINGS), *with_rows(feed, "m", -np.inf, np.finfo(dtype).min)]
    outputs = "y, keys, values" if "past" in inputs else "y"
    node = f"{MS}.MultiHeadAttention<num_heads=2, unidirectional={causal}{filter}>"
    body = f"{outputs} = {node}(q, k, v{inputs})"
    feeds = [feed, *spoilt(feed), *masks, *({**feed, **others} for others in shapes)]
    check(body, feeds, outputs, tolerance=1e-2)


@pytest.mark.parametrize("rotary", ["", ", cos, sin"])
def test_group_query_attention(rotary):
    def feed_for(tokens, past):
        feed = {"q": floats(1, tokens, 32), "k": floats(1, tokens, 16), "v": floats(1, tokens, 16)}
        feed |= {"past_k": floats(1, 1, past, 16), "past_v": floats(1, 1, past, 16)}
        return {**feed, "last": np.int32([past + tokens - 1]), "total": np.array(past + tokens, np.int32)}

    feeds = [feed_for(3, 0), feed_for(1, 4), feed_for(2, 3)]
    feeds += [*(other for feed in feeds for other in spoilt(feed)), feed_for(3, 4), feed_for(1, 5)]
    node = f"{MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary={int(bool(rotary))}>"
    body = f"y, keys, values = {node}(q, k, v, past_k, past_v, last, total{rotary})"
    check(body, feeds, "y, keys, values", cos=floats(5, 8), sin=floats(5, 8))


RMS = "s = Pow(c, two) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e) n = Div(c, r) y = Mul(n, g)"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, g, g)",
        "y = SimplifiedLayerNormalization(x, g)",
        f"y = {MS}.SkipLayerNormalization<epsilon=1e-5>(x, skip, g, g, g)",
        f"y = {MS}.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, skip, g)",
        f"m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) {RMS}",
        f"c = Identity(x) {RMS}",
    ],
)
def test_norms(body, dtype):
    feed = {"x": floats(1, 3, 24, dtype=dtype), "skip": floats(1, 3, 24, dtype=dtype)}
    large = {name: np.where(np.arange(24) == 5, dtype(4e4), x) for name, x in feed.items()}
    zeros = {name: 0 * x for name, x in feed.items()}
    numbers = {"g": floats(24, dtype=dtype), "two": dtype(2), "eps": dtype(1e-3)}
    check(body, [feed, *spoilt(feed), large, zeros], opset=17, tolerance=5e-3, **numbers)


@pytest.mark.parametrize("target", [None, "rvv256"])
def test_a_layer_norm_of_a_row_with_little_or_no_spread(target):
    x = np.float32([0.1, 12345.678, -7.7e9, 1.3e30, 3e38])[:, None].repeat(100, axis=1)
    x = np.concatenate([x, floats(3, 100) + np.float32([[30], [1e3], [1e5]])])
    model = model_for("y = LayerNormalization(x, g)", {"x": x}, g=np.ones(100, np.float32))
    (y,) = OnnxSession(model, target).run(None, {"x": x})
    assert not y[:5].any()
    wide = x[5:].astype(float)
    mean = wide.mean(axis=1, keepdims=True)
    spread = np.sqrt(wide.var(axis=1, keepdims=True) + 1e-5)
    rounding = np.spacing(mean.astype(np.float32)) / 2 / spread  # of the mean, which no float32 avoids
    assert (abs(y[5:] - (wide - mean) / spread) < 1.05 * rounding + 1e-6).all()


ACTIVATIONS = ["Relu(p)", "Sigmoid(p)", "Tanh(p)", "LeakyRelu(p)", "LeakyRelu<alpha=0.0>(p)", "Softmax(p)"]


@pytest.mark.parametrize(
    "tail", [*ACTIVATIONS, "Clip(p, zero, two)", "Clip(p, , two)", "Mul(p, x)", "Add(p, x)"]
)
@pytest.mark.parametrize("head", ["MatMul(x, w)", "Conv(x, filters)"])
def test_what_follows_a_layer(head, tail):
    feed = {"x": floats(1, 4, 2, 4)}
    check(f"p = {head} y = {tail}", [feed, *spoilt(feed)], w=floats(4, 4), filters=floats(4, 4, 1, 1))


def test_a_softmax_of_masked_rows():
    feed = {"x": floats(3, 4), "m": floats(3, 4)}
    feeds = [feed, *spoilt(feed), *with_rows(feed, "m", -np.inf, LOWEST)]
    check("p = MatMul(x, w) a = Add(p, m) y = Softmax(a)", feeds, w=floats(4, 4))


@pytest.mark.parametrize("flags", ["alpha=0.0", "beta=0.0", "alpha=0.0, beta=0.0", "alpha=-2.0, beta=0.5"])
@pytest.mark.parametrize("rows", [1, 3])
def test_gemm(flags, rows):
    feed = {"x": floats(rows, 8), "c": floats(rows, 4)}
    check(f"y = Gemm<{flags}>(x, w, c)", [feed, *spoilt(feed)], w=floats(8, 4))


@pytest.mark.parametrize(
    ("node", "window"),
    [
        ("Conv<pads=[1, 1, 1, 1]>", (3, 3)),
        ("Conv<strides=[2, 3], dilations=[2, 1]>", (2, 2)),
        ('Conv<auto_pad="SAME_UPPER", strides=[2, 2]>', (3, 2)),
        ("ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]>", (3, 3)),
        ("ConvTranspose<strides=[3, 2], output_padding=[0, 1]>", (5, 4)),
        ("ConvTranspose<strides=[4, 1]>", (2, 3)),
        ("ConvTranspose<strides=[2, 2]>", (4, 2)),
    ],
)
def test_convolutions(node, window):
    feed, w = {"x": floats(2, 3, 4, 5)}, floats(3, 3, *window)
    body = f"c = {node}(x, w, b) y = LeakyRelu(c)"
    check(body, [feed, *spoilt(feed)], w=w, b=floats(3))
    w.flat[0] = np.inf
    check(body, [feed], w=w, b=floats(3), taken=False)


def test_a_huge_stride_is_left():
    body, feed = "y = ConvTranspose<strides=[5000, 5000]>(x, w)", {"x": floats(1, 8, 1, 1)}
    check(body, [feed], w=floats(8, 8, 3, 3), taken=False)


QUANTIZED = {
    "weights": "d = DequantizeLinear<axis=1>(w, scales) y = MatMul(x, d)",
    "four bits": f"y = {MS}.MatMulNBits<K=32, N=4, bits=4, block_size=32>(x, nibbles, scales)",
    "dynamic, in blocks": f"""y = {MS}.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level=4>(
                                  x, nibbles, scales)""",
    "static": """q = QuantizeLinear(x, half, middle) e = DequantizeLinear(q, half, middle)
                 d = DequantizeLinear<axis=1>(w, scales) y = MatMul(e, d)""",
    "dynamic": f"y = {MS}.DynamicQuantizeMatMul(x, w, scales)",
    "dynamic, spelt out": """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) f = Cast<to=1>(p)
                             t = Mul(s, scales) y = Mul(f, t)""",
}


@pytest.mark.parametrize("form", QUANTIZED)
def test_quantised_products(form):
    feed = {"x": floats(3, 32)}
    # With larger weights, ONNX Runtime's sums of pairs saturate on AVX2.
    weights = {
        "w": ints(32, 4, dtype=np.int8) // 2,
        "nibbles": np.arange(64, dtype=np.uint8).reshape(4, 1, 16) * 3,
    }
    numbers = {"scales": np.float32([1, 2, 3, -1]) / 256, "middle": np.uint8(128)}
    # A scale that comes from NaN or infinity has no defined levels: ONNX Runtime's depend on its position.
    special = () if "dynamic" in form else spoilt(feed)
    check(QUANTIZED[form], [feed, *special, {"x": 0 * feed["x"]}], tolerance=2e-2, **weights, **numbers)
