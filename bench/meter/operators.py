"""The riscv64 side of the meter for block-quantised layers, convolution, attention and networks.

Each runner meters one call, checks its result against float64, and exits if it is wrong.
"""

import ctypes as C
import sys
from functools import partial

import numpy as np
from shapes import NETWORKS, sizes
from subjects import THREADS, meter, ok, pointer

rng = np.random.default_rng(0)
DISTINCT = 37  # rows of weights, repeated, so that QEMU need not decode millions for the reference
ZERO_POINT = 119
# GGUF: weights and bytes in a block, and where its float16 scales lie.
BLOCKS = {"q4_0": (32, 18, [0]), "q8_0": (32, 34, [0]), "q4_k": (256, 144, [0, 2]), "q6_k": (256, 210, [208])}


def floats(*shape):
    return rng.random(shape, np.float32) * 2 - 1


def check(call, src, out, expected, tolerance):
    """`src` is negated before the metered call, so a remembered result fails."""
    meter(call, lambda: (out.fill(np.nan), np.negative(src, out=src)))
    want = expected()
    if not np.linalg.norm(out - want) <= tolerance * np.linalg.norm(want):
        sys.exit("the result is wrong")


def quantised_layer(kind, ic, oc):
    """A layer of random blocks, and a function that computes the same in float64."""
    import brgemm

    weights, size, scales = BLOCKS[kind]
    blocks = rng.integers(0, 256, (DISTINCT, ic // weights, size), np.uint8)
    if kind == "q8_0":
        blocks[blocks == 128] = 129  # quantisers never write -128
    for at in scales:
        blocks[..., at : at + 2] = (floats(DISTINCT, ic // weights, 1) / 64).astype(np.float16).view(np.uint8)
    rows, which = blocks.reshape(DISTINCT, -1), np.arange(oc) % DISTINCT
    load = partial(brgemm.QuantizedWeights.from_gguf, kind=kind.upper())
    layer = brgemm.InnerProduct(load(rows[which]), compute="int8", threads=THREADS)
    return layer, lambda src: (src @ load(rows).dequantize().T.astype(float))[:, which]


def quantised(kind, shape):
    mb, ic, oc = sizes(shape, "mb ic oc")
    layer, exact = quantised_layer(kind, ic, oc)
    src, out = floats(mb, ic), floats(mb, oc)
    check(partial(layer, src, out=out), src, out, lambda: exact(src), 0.01)


def integers(shape):
    """uint8 src with a zero point times int8 weights, into int32."""
    import brgemm

    mb, ic, oc = sizes(shape, "mb ic oc")
    src, rows = rng.integers(256, size=(mb, ic), dtype=np.uint8), rng.integers(-128, 128, (DISTINCT, ic))
    which, out = np.arange(oc) % DISTINCT, np.empty((mb, oc), np.int32)
    layer = brgemm.InnerProduct(rows.astype(np.int8)[which], src_zero_point=ZERO_POINT, threads=THREADS)
    meter(partial(layer, src, out=out), lambda: np.invert(src, out=src))
    if not np.array_equal(out, ((src.astype(int) - ZERO_POINT) @ rows.T)[:, which]):
        sys.exit("the result is wrong")


def convolution(library, shape, depthwise):
    """Padded to keep the size at stride 1. Channels are last, but for brgemm's dense convolutions."""
    ic, oc, ih, iw, kh, kw, stride = sizes(shape, "ic oc ih iw kh kw s")
    oh, ow = (ih - 1) // stride + 1, (iw - 1) // stride + 1
    groups = ic if depthwise else 1
    src, out = floats(1, ic, ih, iw), floats(1, oc, oh, ow)
    wei, bias = floats(oc, ic // groups, kh, kw), floats(oc)
    if depthwise or library != "brgemm":
        src, wei, out = (np.moveaxis(np.moveaxis(x, 1, 3).copy(), 3, 1) for x in (src, wei, out))
    if library == "brgemm":
        import brgemm

        layer = brgemm.Convolution(
            wei, bias, stride=stride, padding=(kh // 2, kw // 2), groups=groups, threads=THREADS
        )
        call = partial(layer, src, out=out)
    else:
        lib, op, n = C.CDLL("libXNNPACK.so.0.20241108"), C.c_void_p(), C.c_size_t
        ok(lib.xnn_initialize(None))
        ok(
            lib.xnn_create_convolution2d_nhwc_f32(
                *[kh // 2, kw // 2] * 2,
                kh,
                kw,
                stride,
                stride,
                1,
                1,
                1,
                *map(n, (ic, oc, ic, oc)),
                pointer(wei),
                pointer(bias),
                C.c_float(-np.inf),
                C.c_float(np.inf),
                0,
                None,
                None,
                C.byref(op),
            )
        )
        ok(
            lib.xnn_reshape_convolution2d_nhwc_f32(
                op, n(1), n(ih), n(iw), *(C.byref(n()) for _ in range(4)), None
            )
        )
        ok(lib.xnn_setup_convolution2d_nhwc_f32(op, None, pointer(src), pointer(out)))
        call = partial(lib.xnn_run_operator, op, None)

    def expected():
        padded = np.pad(src[0].astype(float), ((0, 0), (kh // 2,) * 2, (kw // 2,) * 2))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (kh, kw), (1, 2))[:, ::stride, ::stride]
        if depthwise:
            return np.einsum("cyxij,cij->cyx", windows, wei[:, 0]) + bias[:, None, None]
        return np.tensordot(wei, windows, ((1, 2, 3), (0, 3, 4))) + bias[:, None, None]

    check(call, src, out, expected, 1e-5)


def attention(shape):
    import brgemm

    heads, kv_heads, queries, keys, depth = sizes(shape, "h kv l s d")
    q, out = floats(1, heads, queries, depth) * 4, floats(1, heads, queries, depth)
    k, v = floats(2, 1, kv_heads, keys, depth)

    def expected():
        keys, values = (np.repeat(x, heads // kv_heads, 1).astype(float) for x in (k, v))
        scores = np.exp(q @ keys.swapaxes(2, 3) / depth**0.5)
        return scores @ values / scores.sum(3, keepdims=True)

    check(partial(brgemm.attention, q, k, v, out=out, threads=THREADS), q, out, expected, 1e-5)


def network(name):
    """Through OnnxSession, with the channels first in the image and in the results."""
    import brgemm

    path = NETWORKS / f"{name}.onnx"
    if not path.exists():
        sys.exit(f"first run: python bench/onnx_files.py {NETWORKS} {name}")
    image, tolerance, *expected = np.load(path.with_suffix(".npz")).values()
    session = brgemm.OnnxSession(path, threads=THREADS)
    feeds, results = {"x": -image}, []
    meter(lambda: results.append(session.run(None, feeds)), lambda: np.copyto(feeds["x"], image))
    for got, want in zip(results[-1], expected, strict=True):
        if not np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want):
            sys.exit("the result is wrong")


def run(subject, shape):
    library, kind = subject.rsplit("-", 1)
    if kind in ("conv", "depthwise"):
        convolution(library, shape, depthwise=kind == "depthwise")
    elif kind == "network":
        network(shape)
    elif kind == "int8":
        integers(shape)
    elif kind == "attention":
        attention(shape)
    elif kind == "decoder":
        import decoder

        decoder.run(shape)
    else:
        quantised(kind, shape)
