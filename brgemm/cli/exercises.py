"""What `check` runs: each type and operation, on small integers whose sums are exact in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import brgemm
from brgemm import arrays
from brgemm.arrays import Array
from brgemm.cli.reference import ACTIVATION_ERROR, ROUNDING
from brgemm.errors import ExecutionError
from brgemm.isa.capabilities import BYTES, FLOATS, TABLE, Capability
from brgemm.kernels import activations
from brgemm.kernels.activations import Activation
from brgemm.primitives.gemm.options import GENERATED
from brgemm.runtime import cpus, selection

# MB, IC and OC. The small ones have tails on every target, and the last is worth several threads.
ONE_ROW, FEW_ROWS, THREADED = (1, 67, 141), (13, 67, 141), (48, 256, 256)
MOST_DOUBLINGS = 6  # of THREADED, in search of work for every thread
SOFTMAX_ERROR = 1e-5
BYTE_SCALE = 2.0**-10  # spreads sums of 8-bit products over the range of a byte


class Settings(TypedDict):
    target: str | None
    threads: int | None
    impl: str | None


class Exercise(NamedTuple):
    name: str
    run: Callable[
        [Settings], int
    ]  # raises if a result is wrong. Gives the most threads that it planned, or 0
    types: tuple[str, str] = ("float32", "float32")  # the row of the capability table that it needs


def every() -> list[Exercise]:
    plain = {types: row for types, row in TABLE.items() if row.weights in (*FLOATS, *BYTES)}
    found = [Exercise(" x ".join(types), partial(_types, row), types) for types, row in plain.items()]
    found += [
        Exercise(f'{src} x quantize="{kind}"', partial(_quantize, src, kind), (src, src))
        for kind in ("int8", "int4")
        for src in FLOATS
    ]
    for name, operation in (("Convolution", _convolution), ("attention", _attention)):
        found += [Exercise(f"{name}, {type}", partial(operation, type), (type, type)) for type in FLOATS]
    return [
        *found,
        Exercise("direct, packed and dot", _implementations),
        Exercise("activations, mul and add", _epilogues),
        Exercise("zero points", _zero_points),
        Exercise("matmul", _matmul),
        Exercise("kernel", _kernel),
        Exercise("all threads", _all_threads),
    ]


def _draw(type: str, *shape: int) -> Array:
    """The same values each time. An 8-bit type gets its whole range."""
    generator = np.random.default_rng(shape)
    if type in BYTES:
        return generator.integers(256, size=shape, dtype=np.uint8).view(type)
    return arrays.cast(generator.integers(-4, 5, shape).astype(np.float32), arrays.dtype_of(type))


def _wide(array: Any) -> Array:
    return arrays.cast(arrays.view("a result", array), np.dtype(np.float64))


def _product(src: Array, wei: Array) -> Array:
    return _wide(src) @ _wide(wei).swapaxes(-1, -2)


def _compare(what: str, actual: Any, expected: Array, tolerance: float = 0) -> None:
    """`tolerance` is absolute up to 1, and relative above. Only what takes an exponential needs any."""
    actual, expected = _wide(actual), _wide(expected)
    if (wrong := ~(abs(actual - expected) <= tolerance * np.maximum(1, abs(expected)))).any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        raise ExecutionError(
            f"{wrong.sum()} of {wrong.size} results of {what} are wrong: "
            f"{list(place)} is {actual[place]:.9g}, not {expected[place]:.9g}"
        )


def _run_layer(layer: brgemm.InnerProduct, src: Array, expected: Array) -> int:
    for call in ("a layer's first call", "a layer's repeated call"):
        _compare(call, layer(src), expected)
    return layer.explain(src).threads


def _types(row: Capability, settings: Settings) -> int:
    """A layer and a one-off call, for each type of result."""
    threads = []
    for shape, out in (
        (ONE_ROW, row.outputs[0]),
        *((FEW_ROWS, x) for x in row.outputs),
        (THREADED, "float32"),
    ):
        mb, ic, oc = shape
        src, wei = _draw(row.src, mb, ic), _draw(row.weights, oc, ic)
        bias = _draw("float32", oc).astype(row.accumulator)
        scale = BYTE_SCALE if row.src in BYTES and out != "int32" else None
        expected = arrays.rounded((_product(src, wei) + bias) * (scale or 1), out, zero_point=0)
        given: dict[str, Any] = {"scale": scale, "out_dtype": out, **settings}
        threads.append(_run_layer(brgemm.InnerProduct(wei, bias, **given), src, expected))
        if shape != THREADED:
            _compare("inner_product", brgemm.inner_product(src, wei, bias, **given), expected)
    return max(threads)


def _quantize(type: str, kind: str, settings: Settings) -> int:
    threads = []
    for mb, ic, oc in (ONE_ROW, FEW_ROWS, THREADED):
        src, wei = _draw(type, mb, ic), _draw("float32", oc, ic)
        wei[:, ::32] = 127 if kind == "int8" else -8  # so that every scale is 1, and nothing is lost
        layer = brgemm.InnerProduct(wei, quantize=kind, out_dtype="float32", **settings)
        threads.append(_run_layer(layer, src, _product(src, wei)))
    return max(threads)


def _implementations(settings: Settings) -> int:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("float32", mb, ic), _draw("float32", oc, ic)
    for impl in GENERATED if settings["impl"] == "jit" else [settings["impl"]]:
        for weights in (wei, np.asfortranarray(wei)):
            result = brgemm.inner_product(src, weights, target=settings["target"], impl=impl)
            _compare(str(impl), result, _product(src, wei))
    return 0


def _epilogues(settings: Settings) -> int:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("float32", mb, ic) / 16, _draw("float32", oc, ic)
    signs, add = np.sign(_draw("float32", mb, oc)), _draw("float32", oc)
    chosen: list[Activation] = [*activations.NAMES, brgemm.Clamp(-1, 6), brgemm.LeakyRelu(0.125)]
    for activation in chosen:
        name, *parameters = activations.split(activation)
        expected = activations.FUNCTIONS[name](_product(src, wei), *parameters)
        layer = brgemm.InnerProduct(wei, activation=activation, **settings)
        _compare(name, layer(src, mul=signs), expected * signs, ACTIVATION_ERROR)
    _compare("add", brgemm.InnerProduct(wei, **settings)(src, add=add), _product(src, wei) + add)
    return 0


def _zero_points(settings: Settings) -> int:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("uint8", mb, ic), _draw("uint8", oc, ic)
    given: dict[str, Any] = {"src_zero_point": 7, "wei_zero_point": 100, **settings}
    expected = _product(_wide(src) - 7, _wide(wei) - 100)
    _compare("inner_product", brgemm.inner_product(src, wei, **given), expected)
    return _run_layer(brgemm.InnerProduct(wei, **given), src, expected)


def _matmul(settings: Settings) -> int:
    mb, ic, oc = FEW_ROWS
    a, b = _draw("float32", 3, mb, ic), _draw("float32", 3, ic, oc)
    _compare("matmul", brgemm.matmul(a, b, **settings), _wide(a) @ _wide(b))
    return 0


def _kernel(settings: Settings) -> int:
    m, k, n = FEW_ROWS
    a, b, c = _draw("float32", 3, m, k), _draw("float32", 3, k, n), _draw("float32", m, n)
    expected = (_wide(a) @ _wide(b)).sum(axis=0) + c
    if settings["impl"] == "jit":  # a kernel takes no impl=, so a layer says whether NumPy would stand in
        brgemm.inner_product(a[0], a[0], **settings)
    kernel = brgemm.kernel(brgemm.Descriptor(m, n, k, beta=1), settings["target"])
    _compare("kernel", kernel(a, b, c), expected)
    return 0


def _convolution(type: str, settings: Settings) -> int:
    """Padded, with channels first and last, in one group and in two with a stride."""
    src, threads = _draw(type, 1, 18, 13, 21), []
    channels_last = np.ascontiguousarray(src.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    windows = sliding_window_view(np.pad(_wide(src[0]), [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2))
    for groups, stride, layout in ((1, 1, src), (2, 2, channels_last)):
        wei = _draw(type, 38, src.shape[1] // groups, 3, 3)
        parts = zip(
            np.split(_wide(wei), groups), np.split(windows[:, ::stride, ::stride], groups), strict=True
        )
        expected = np.concatenate([np.tensordot(w, x, ([1, 2, 3], [0, 3, 4])) for w, x in parts])
        layer = brgemm.Convolution(wei, stride=stride, padding=1, groups=groups, **settings)
        _compare("Convolution", layer(layout), arrays.rounded(expected[None], type, zero_point=0))
        threads.append(layer.explain(layout).threads)
    return max(threads)


def _attention(type: str, settings: Settings) -> int:
    """A causal prompt with grouped heads, and then a masked step of decoding."""
    k, v, scale, threads = _draw(type, 2, 45, 24), _draw(type, 2, 45, 19), 1 / 32, []
    for queries, mask in ((45, None), (1, _draw("float32", 1, 45) > 0)):
        q = _draw(type, 4, queries, 24)
        seen = np.tri(queries) if mask is None else mask
        weights = np.exp(_product(q, k.repeat(2, axis=0)) * scale) * seen
        expected = weights / weights.sum(axis=-1, keepdims=True) @ _wide(v).repeat(2, axis=0)
        given: dict[str, Any] = {"causal": mask is None, "scale": scale, **settings}
        _compare(
            "attention", brgemm.attention(q, k, v, mask, **given), expected, SOFTMAX_ERROR + ROUNDING[type][0]
        )
        threads.append(brgemm.explain_attention(q, k, v, mask, **given).threads)
    return max(threads)


def _all_threads(settings: Settings) -> int:
    """A layer that is large enough for every thread, where the machine is quick enough for that."""
    mb, ic, oc = THREADED
    emulated = not selection.in_process(selection.resolve(settings["target"]))
    for _ in range(1 if emulated else MOST_DOUBLINGS):
        src, wei = _draw("float32", mb, ic), _draw("float32", oc, ic)
        layer = brgemm.InnerProduct(wei, **settings)
        if layer.explain(src).threads == cpus.available(settings["threads"]):
            break
        mb, oc = 2 * mb, oc + THREADED[2]
    return _run_layer(layer, src, _product(src, wei))
