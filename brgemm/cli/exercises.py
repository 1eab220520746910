"""What `check` runs: each type and operation, on small integers whose sums are exact in float32."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypedDict
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import brgemm
from brgemm import arrays
from brgemm.arrays import Array
from brgemm.cli.reference import ACTIVATION_ERROR, ROUNDING, wide
from brgemm.errors import ExecutionError
from brgemm.isa.capabilities import BYTES, COMPUTES, FLOATS, QUANTIZED, TABLE, Capability
from brgemm.isa.elements import element
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.gemm.plan import GENERATED
from brgemm.primitives.rows.functions import (
    combine,
    combine_levels,
    copy,
    dequantize,
    quantize_dynamic,
    translate,
)
from brgemm.primitives.rows.levels import Levels
from brgemm.primitives.weights import gguf
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.runtime import cpus, matrix_unit, selection

# MB, IC and OC. The small ones have tails on every target, and the last is worth several threads.
ONE_ROW, FEW_ROWS, THREADED = (1, 67, 141), (13, 67, 141), (48, 256, 256)
MOST_DOUBLINGS = 6  # of THREADED, in search of work for every thread
SHORTEST_GROUP = 16  # of values that share a scale
GGUF_IC = 256
GGUF_ERROR = 1e-5  # of the sum of the products' sizes
SOFTMAX_ERROR = 1e-5
BYTE_SCALE = 2.0**-10  # spreads sums of 8-bit products over the range of a byte


class Settings(TypedDict):
    target: str | None
    threads: int | None
    impl: str | None


class NotInUseError(Exception):
    """An exercise has nothing to run."""


class Exercise(NamedTuple):
    name: str
    # Raises if a result is wrong. Gives the most threads that it planned, if it knows.
    run: Callable[[Settings], int | None]
    types: tuple[str, str] = ("float32", "float32")  # the row of the capability table that it needs


def every() -> list[Exercise]:
    plain = {types: row for types, row in TABLE.items() if row.weights not in QUANTIZED.values()}
    found = [Exercise(" x ".join(types), partial(_types, row), types) for types, row in plain.items()]
    for src, (kind, weights) in product(FLOATS, QUANTIZED.items()):
        found.append(Exercise(f'{src} x quantize="{kind}"', partial(_quantize, src, kind), (src, weights)))
    for compute in (None, *COMPUTES):
        suffix = f', compute="{compute}"' if compute else ""
        found += [
            Exercise(f"QuantizedWeights{suffix}", partial(_grouped, compute)),
            Exercise(f"QuantizedWeights from GGUF{suffix}", partial(_gguf, compute)),
        ]
    found.append(Exercise("QuantizedWeights of float8", _float8))
    for name, operation in (("Convolution", _convolution), ("attention", _attention)):
        found += [Exercise(f"{name}, {type}", partial(operation, type), (type, type)) for type in FLOATS]
    return [
        *found,
        Exercise("Convolution, uint8 x int8", partial(_convolution, "uint8"), ("uint8", "int8")),
        Exercise("direct, packed and dot", _implementations),
        Exercise("activations, mul and add", _epilogues),
        Exercise("zero points", _zero_points),
        Exercise("norms, softmax and rope", _rows),
        Exercise("element-wise work in 8 bits", _levels),
        Exercise("pooling, resizing and padding", _images),
        Exercise("KVCache", _cache),
        Exercise("program", _program),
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


def _product(src: Array, wei: Array) -> Array:
    return wide(src) @ wide(wei).swapaxes(-1, -2)


def _compare(what: str, actual: Any, expected: Array, tolerance: float = 0) -> None:
    """`tolerance` is absolute up to 1, and relative above. Only exponentials and roots need any."""
    actual, expected = wide(actual), wide(expected)
    if (wrong := ~(abs(actual - expected) <= tolerance * np.maximum(1, abs(expected)))).any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        raise ExecutionError(
            f"{wrong.sum()} of {wrong.size} results of {what} are wrong: "
            f"{list(place)} is {actual[place]:.9g}, not {expected[place]:.9g}"
        )


def _run_layer(layer: brgemm.InnerProduct, src: Array, expected: Array) -> int:
    for call in ("a layer's first call", "a layer's repeated call"):
        _compare(call, layer(src), expected)
    rows = [expected.shape[-1] - 1, 0]
    _compare("lookup", layer.lookup(rows), layer.dequantize()[rows])
    return layer.explain(src).threads


def _types(row: Capability, settings: Settings) -> int:
    """A layer and a one-off call, for each type of result."""
    threads = []
    runs = (ONE_ROW, row.outputs[0]), *((FEW_ROWS, x) for x in row.outputs), (THREADED, "float32")
    for shape, out in runs:
        mb, ic, oc = shape
        src, wei = _draw(row.src, mb, ic), _draw(row.weights, oc, ic)
        bias = _draw("float32", oc).astype(row.accumulator)
        scale = BYTE_SCALE if element(row.src).is_integer and out != row.accumulator else None
        expected = arrays.rounded((_product(src, wei) + bias) * (scale or 1), out, zero_point=0)
        given: dict[str, Any] = {"scale": scale, "out_dtype": out, **settings}
        threads.append(_run_layer(brgemm.InnerProduct(wei, bias, **given), src, expected))
        if shape != THREADED:
            _compare("inner_product", brgemm.inner_product(src, wei, bias, **given), expected)
    return max(threads)


def _roundable(type: str, mb: int, ic: int) -> Array:
    """A src that `compute="int8"` leaves as it is, since each of its blocks has a scale of 1."""
    src = _draw("float32", mb, ic)
    src[:, ::SHORTEST_GROUP] = 127
    return arrays.cast(src, arrays.dtype_of(type))


def _quantize(type: str, kind: str, settings: Settings) -> int:
    threads = []
    for (mb, ic, oc), compute in product((ONE_ROW, FEW_ROWS, THREADED), (None, *COMPUTES)):
        src, wei = _roundable(type, mb, ic), _draw("float32", oc, ic)
        wei[:, ::SHORTEST_GROUP] = 127 if kind == "int8" else -8  # so that nothing is lost here either
        layer = brgemm.InnerProduct(wei, quantize=kind, compute=compute, out_dtype="float32", **settings)
        threads.append(_run_layer(layer, src, _product(src, wei)))
    return max(threads)


def _run_quantized(wei: QuantizedWeights, values: Array, compute: str | None, settings: Settings) -> int:
    layer = brgemm.InnerProduct(wei, compute=compute, **settings)
    sources = (_roundable("float32", mb, wei.shape[1]) for mb, _, _ in (ONE_ROW, FEW_ROWS))
    return max(_run_layer(layer, src, _product(src, values)) for src in sources)


def _grouped(compute: str | None, settings: Settings) -> int:
    """Levels of 4 and 8 bits, with and without zero points. The last group is short."""
    _, ic, oc = FEW_ROWS
    threads = []
    for bits, group, has_zeros in ((4, 16, True), (4, 128, False), (8, 32, True), (8, 64, False)):
        groups = np.arange(ic) // group
        levels = _draw("int8", oc, ic) >> 8 - bits
        zeros = _draw("float32", oc, groups[-1] + 1) * has_zeros
        scales = 2 ** np.sign(_draw("float32", groups[-1] + 1, oc)).T
        wei = QuantizedWeights(levels, scales, zeros if has_zeros else None, bits=bits, group=group)
        values = (levels - zeros[:, groups]) * scales[:, groups]
        threads.append(_run_quantized(wei, values, compute, settings))
    return max(threads)


def _gguf(compute: str | None, settings: Settings) -> int:
    """Random blocks of each type, against the decoder that NumPy runs."""
    oc = FEW_ROWS[2]
    threads = []
    for name, type in gguf.TYPES.items():
        # Whichever of these bytes are scales, those are finite.
        wei = QuantizedWeights.from_gguf(_draw("uint8", oc, GGUF_IC // type.steps * type.size) & 0xBB, name)
        layer = brgemm.InnerProduct(wei, compute=compute, **settings)
        values = wei.dequantize()
        for src in (_roundable("float32", mb, GGUF_IC) for mb, _, _ in (ONE_ROW, FEW_ROWS)):
            size = _product(abs(src), abs(values))
            _compare(name, layer(src) / size, _product(src, values) / size, GGUF_ERROR)
        threads.append(layer.explain(src).threads)
    return max(threads)


@dataclass(frozen=True)
class _Float8:
    """Stands for an array of ml_dtypes, which a board may not have."""

    dtype: str
    bits: Array

    def __array__(self, *_: object, **__: object) -> Array:
        return self.bits


def _float8(settings: Settings) -> int:
    """Each level is 1, 2 or 4, with either sign."""
    _, ic, oc = FEW_ROWS
    threads = []
    exponents = _draw("uint8", oc, ic) % 3
    negative = _draw("float32", oc, ic) < 0
    values = np.where(negative, -1.0, 1.0) * 2**exponents
    for name, mantissa_bits, bias in (("float8_e4m3fn", 3, 7), ("float8_e5m2", 2, 15)):
        levels: Any = _Float8(name, (negative * 128 + (exponents + bias << mantissa_bits)).astype(np.uint8))
        threads.append(_run_quantized(QuantizedWeights(levels, np.ones(oc)), values, None, settings))
    return max(threads)


def _implementations(settings: Settings) -> None:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("float32", mb, ic), _draw("float32", oc, ic)
    for impl in GENERATED if settings["impl"] == "jit" else [settings["impl"]]:
        for weights in (wei, np.asfortranarray(wei)):
            result = brgemm.inner_product(src, weights, target=settings["target"], impl=impl)
            _compare(str(impl), result, _product(src, wei))


def _epilogues(settings: Settings) -> None:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("float32", mb, ic) / 16, _draw("float32", oc, ic)
    signs = np.sign(_draw("float32", mb, oc))
    add = _draw("float32", oc)
    chosen: list[Activation] = [*activations.NAMES, brgemm.Clamp(-1, 6), brgemm.LeakyRelu(0.125)]
    for activation in chosen:
        name, *parameters = activations.split(activation)
        expected = activations.FUNCTIONS[name](_product(src, wei), *parameters)
        layer = brgemm.InnerProduct(wei, activation=activation, **settings)
        _compare(name, layer(src, mul=signs), expected * signs, ACTIVATION_ERROR)
    _compare("add", brgemm.InnerProduct(wei, **settings)(src, add=add), _product(src, wei) + add)


def _zero_points(settings: Settings) -> int:
    mb, ic, oc = FEW_ROWS
    src, wei = _draw("uint8", mb, ic), _draw("uint8", oc, ic)
    given: dict[str, Any] = {"src_zero_point": 7, "wei_zero_point": 100, **settings}
    expected = _product(wide(src) - 7, wide(wei) - 100)
    _compare("inner_product", brgemm.inner_product(src, wei, **given), expected)
    return _run_layer(brgemm.InnerProduct(wei, **given), src, expected)


def _rows(settings: Settings) -> None:
    x, cos, sin = (_draw("float32", FEW_ROWS[0], depth) for depth in (70, 35, 35))
    exact = wide(x)
    centred = exact - exact.mean(axis=1, keepdims=True)
    results: dict[Callable[..., Any], Array] = {
        brgemm.layer_norm: centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5),
        brgemm.rms_norm: exact / np.sqrt((exact * exact).mean(axis=1, keepdims=True) + 1e-6),
        brgemm.softmax: np.exp(exact) / np.exp(exact).sum(axis=1, keepdims=True),
    }
    for function, expected in results.items():
        _compare(function.__name__, function(x, **settings), expected, SOFTMAX_ERROR)
    _compare("activate", brgemm.activate(x, "relu", **settings), np.maximum(exact, 0))
    _compare("add", combine("add", x[:, ::2], cos[0], **settings), exact[:, ::2] + cos[0])
    _compare("copy", copy(np.tile(x, (4, 1)).T, **settings), np.tile(exact, (4, 1)).T)
    turned = (exact.view(complex) * (cos + 1j * sin)).view(float)
    _compare("rope", brgemm.rope(x, cos, sin, interleaved=True, **settings), turned)


def _program(settings: Settings) -> None:
    mb, ic, _ = FEW_ROWS
    src, wei = _draw("float32", mb, ic), _draw("float32", ic, ic)
    layer = brgemm.InnerProduct(wei, **settings)
    run = brgemm.program(lambda x: (x + layer(brgemm.activate(layer(x), "relu"))).T - 1)
    for _ in range(2):  # the second call takes a shortcut
        _compare("program", run(src), (src + _product(np.maximum(_product(src, wei), 0), wei)).T - 1)


def _levels(settings: Settings) -> None:
    x = _draw("uint8", 3, 700)
    table = _draw("int8", 256)
    _compare("translate", translate(x, table.tobytes(), "int8", **settings), table[x])
    halves, wholes = Levels("uint8", 0.5, 100), Levels("uint8", 1.0, 100)
    _compare("add", combine_levels("add", x, x, (halves, halves, wholes), **settings), x)
    values = x.astype(np.float32) - 100
    _compare("quantize", dequantize(*quantize_dynamic(values, **settings), **settings), values)


def _matmul(settings: Settings) -> None:
    mb, ic, oc = FEW_ROWS
    a, b = _draw("float32", 3, mb, ic), _draw("float32", 3, ic, oc)
    _compare("matmul", brgemm.matmul(a, b, **settings), wide(a) @ wide(b))


def _kernel(settings: Settings) -> None:
    m, k, n = FEW_ROWS
    a, b, c = _draw("float32", 3, m, k), _draw("float32", 3, k, n), _draw("float32", m, n)
    expected = (wide(a) @ wide(b)).sum(axis=0) + c
    if settings["impl"] == "jit":  # a kernel takes no impl=, so a layer says whether NumPy would stand in
        brgemm.inner_product(a[0], a[0], **settings)
    kernel = brgemm.kernel(brgemm.Descriptor(m, n, k, beta=1), settings["target"])
    _compare("kernel", kernel(a, b, c), expected)


def _convolution(type: str, settings: Settings) -> int:
    """Padded, with channels first and last, in one group, in two with a stride, and depthwise."""
    threads = []
    wei_type = "int8" if type in BYTES else type
    cases = (18, 38, 1, 1, False), (18, 38, 2, 2, True), (64, 64, 64, 1, True), (18, 36, 18, 2, False)
    for ic, oc, groups, stride, last in cases:
        src = _draw(type, 1, 13, 21, ic).transpose(0, 3, 1, 2) if last else _draw(type, 1, ic, 13, 21)
        windows = sliding_window_view(np.pad(wide(src[0]), [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2))
        wei = _draw(wei_type, oc, ic // groups, 3, 3)
        parts = zip(
            np.split(wide(wei), groups), np.split(windows[:, ::stride, ::stride], groups), strict=True
        )
        expected = np.concatenate([np.tensordot(w, x, ([1, 2, 3], [0, 3, 4])) for w, x in parts])
        scale = BYTE_SCALE if type in BYTES and last else None
        out = "int32" if type in BYTES and not scale else type
        layer = brgemm.Convolution(
            wei, stride=stride, padding=1, groups=groups, scale=scale, out_dtype=out, **settings
        )
        _compare("Convolution", layer(src), arrays.rounded(expected[None] * (scale or 1), out, zero_point=0))
        threads.append(layer.explain(src).threads)
    return max(threads)


def _images(settings: Settings) -> None:
    """With channels first and last. Doubling the pixels and taking the mean of each four changes nothing."""
    for type, axes in product(("float32", "uint8"), ((0, 1, 2, 3), (0, 3, 1, 2))):
        src = _draw(type, 1, 35, 6, 35).transpose(axes)
        doubled = brgemm.resize(src, scale=2, **settings)
        _compare("resize", doubled, src.repeat(2, axis=2).repeat(2, axis=3))
        _compare("average_pool", brgemm.average_pool(doubled, 2, **settings), src)
        peaks = brgemm.adaptive_pool(brgemm.pad(src, 1, "edge", **settings), mode="max", **settings)
        _compare("adaptive_pool", peaks, src.max(axis=(2, 3), keepdims=True))


def _attention(type: str, settings: Settings) -> int:
    """A causal prompt with grouped heads, and then a masked step of decoding."""
    k, v = _draw(type, 2, 45, 24), _draw(type, 2, 45, 19)
    scale = 1 / 32
    threads = []
    for queries, mask in ((45, None), (1, _draw("float32", 1, 45) > 0)):
        q = _draw(type, 4, queries, 24)
        seen = np.tri(queries) if mask is None else mask
        weights = np.exp(_product(q, k.repeat(2, axis=0)) * scale) * seen
        expected = weights / weights.sum(axis=-1, keepdims=True) @ wide(v).repeat(2, axis=0)
        given: dict[str, Any] = {"causal": mask is None, "scale": scale, **settings}
        tolerance = SOFTMAX_ERROR + ROUNDING[type][0]
        _compare("attention", brgemm.attention(q, k, v, mask, **given), expected, tolerance)
        threads.append(brgemm.explain_attention(q, k, v, mask, **given).threads)
    return max(threads)


def _cache(settings: Settings) -> int:
    """A prompt, and then a step of decoding."""
    q, k, v = (_draw("float16", heads, 41, 24).astype(np.float32) for heads in (4, 2, 2))
    given: dict[str, Any] = {"causal": True, "scale": 1 / 32, **settings}
    weights = np.exp(_product(q, k.repeat(2, axis=0)) * given["scale"]) * np.tri(41)
    expected = weights / weights.sum(axis=-1, keepdims=True) @ wide(v).repeat(2, axis=0)
    cache = brgemm.KVCache(2, 24, 50)
    threads = brgemm.explain_attention(q, k, v, cache=cache, **given).threads
    for tokens in (slice(40), slice(40, None)):
        result = brgemm.attention(q[:, tokens], k[:, tokens], v[:, tokens], cache=cache, **given)
        _compare("cached attention", result, expected[:, tokens], SOFTMAX_ERROR + ROUNDING["float32"][0])
    return threads


def _matrix_unit(settings: Settings) -> int:
    """Each pair of types, in layers that are made with the unit, and then without it."""
    target = selection.resolve(settings["target"])
    if not matrix_unit.confirmed(target).confirmed_unit:
        raise NotInUseError(matrix_unit.state(target))
    cases: list[tuple[Any, Array, Array]] = [
        (brgemm.InnerProduct, _draw(a, mb, ic), _draw(b, oc, ic))
        for (a, b), (mb, ic, oc) in [
            *product(product(BYTES, BYTES), [FEW_ROWS]),
            (("uint8", "int8"), THREADED),
        ]
    ]
    cases.append((brgemm.Convolution, _draw("uint8", 19, 6, 23), _draw("int8", 37, 19, 3, 3)))
    threads: list[int] = []
    for kind, src, wei in cases:
        with mock.patch.dict(os.environ, {matrix_unit.SETTING: "0"}):
            in_rvv = kind(wei, src_zero_point=7, **settings)(src)
        layer = kind(wei, src_zero_point=7, **settings)
        _compare(f"{kind.__name__} of {src.dtype} x {wei.dtype}, on the matrix unit", layer(src), in_rvv)
        threads.append(layer.explain(src).threads)
    return max(threads)


MATRIX_UNIT = Exercise("the matrix unit against RVV", _matrix_unit, ("uint8", "int8"))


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
