"""`quantize=`: from float weights to levels and scales, by generated code or else in NumPy."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from brgemm import arrays
from brgemm.arrays import BFLOAT16, FLOAT32, Array, cast
from brgemm.errors import InvalidArgumentError, UnsupportedError, invalid
from brgemm.integers import ceil_div
from brgemm.isa.capabilities import TABLE, way_for
from brgemm.isa.elements import element
from brgemm.isa.formats import BLOCK_FORMATS, BlockFormat
from brgemm.kernels.moves.quantize_weights import QuantizeParameters, QuantizeWeights
from brgemm.primitives.common import jobs
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import PlainPlan, threads_worth
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.layout import Panels, block_panels
from brgemm.primitives.weights.stored import Weights, type_in_blocks
from brgemm.runtime import cpus
from brgemm.runtime.job import Work

FORMAT_OF = {"int8": BLOCK_FORMATS["int8-g32"], "int4": BLOCK_FORMATS["int4-g32-bfloat16"]}
LEAST_PEAK, GREATEST_PEAK = 2.0**-119, 2.0**127  # of a channel, so that its scale is a normal number
CYCLES_A_WEIGHT = 12  # on the X60 model
MULTIPLY_ADDS_A_WEIGHT = 100  # that take as long
CONVERTED_CHUNKS = 8  # NumPy converts this many chunks for one job


def quantized(weights: Weights, kind: str, options: Options) -> Weights:
    """In a block format: in the panels that the target wants, if it has kernels."""
    if not element(weights.type).is_float and weights.type != "float64":
        raise invalid("quantize", kind, f"needs float weights, and wei is {weights.type}")
    data, format, peaks = _in_blocks(weights.data, FORMAT_OF[kind], options)
    if kind == "int8":
        scale: Array | None = peaks / np.float32(127)
    elif (scale := codec.headroom(peaks)) is not None:
        format = FORMAT_OF[kind]
        data, _ = _in_numpy(weights.data, format, scale)
    bias = weights.bias
    if bias is not None and weights.type == "float64" == bias.dtype.name:
        bias = bias.astype(np.float32)  # asking to quantise is asking to narrow
    return replace(Weights.in_blocks(data, weights.shape, format, scale), bias=bias)


def _in_blocks(wei: Array, format: BlockFormat, options: Options) -> tuple[Array, BlockFormat, Array]:
    """The stored weights, their format, and each channel's peak."""
    if options.impl != "numpy" and wei.size:
        with suppress(UnsupportedError):  # arranging them meets the same obstacle, and reports it
            way_for(options.target, "float32", type_in_blocks(format))
            layout = block_panels(options.target, format, options.compute)
            panels, peaks = _generated(wei, layout, options)
            return panels, BLOCK_FORMATS[layout.format], peaks
    rows, peaks = _in_numpy(wei, format)
    return rows, format, peaks


def _check_peaks(peaks: Array, first: int) -> None:
    faults = {
        "holds NaN": np.isnan(peaks),
        "holds infinity": np.isinf(peaks),
        "needs a scale out of range": (peaks > GREATEST_PEAK) | ((peaks > 0) & (peaks < LEAST_PEAK)),
    }
    for fault, channels in faults.items():
        if channels.any():
            raise InvalidArgumentError(
                f"wei cannot be quantised: output channel {first + channels.argmax()} {fault}"
            )


def _checked_peaks(wei: Array, first: int) -> Array:
    peaks: Array = np.abs(wei).max(axis=1, initial=0)
    _check_peaks(peaks, first)
    return peaks


def _generated(wei: Array, layout: Panels, options: Options) -> tuple[Array, Array]:
    """The panels, and each channel's peak."""
    oc, ic = wei.shape
    target = options.target
    source = arrays.type_name(wei.dtype)
    weights_type = type_in_blocks(BLOCK_FORMATS[layout.format])
    in_place = arrays.has_rows(wei) and (row := TABLE.get((source, weights_type))) and row.on(target).way
    source = source if in_place else "float32"
    way = way_for(target, source, weights_type)
    routine = QuantizeWeights(source, layout.format)
    shape = layout.shape(oc, ic)
    available = cpus.available(options.threads)
    panel_bytes = shape[1] * shape[2]
    # A job has one output, so the peaks follow its panels, where the next chunk's will go.
    memory = arrays.aligned(shape[0] * panel_bytes + 4 * oc)
    peaks = np.empty(oc, np.float32)
    for chunk in [slice(0, oc)] if in_place else codec.chunks(oc, ic // CONVERTED_CHUNKS, layout.width):
        part = wei[chunk]
        if part.itemsize > 4:
            _checked_peaks(part, chunk.start)  # narrowing could hide a fault
        part = part if in_place else np.ascontiguousarray(cast(part, FLOAT32))
        panels = ceil_div(len(part), layout.width)
        start = chunk.start // layout.width * panel_bytes
        out = memory[start : start + panels * panel_bytes + 4 * len(part)]
        parameters = QuantizeParameters.pack(
            width=layout.width, panel_bytes=panel_bytes, peaks=panels * panel_bytes
        )
        work = Work(
            driver=routine,
            operands=2,
            multiply_adds=part.size * MULTIPLY_ADDS_A_WEIGHT,
            between_checkpoints=ic * MULTIPLY_ADDS_A_WEIGHT,
            threads=min(threads_worth(part.size * CYCLES_A_WEIGHT, target), panels, available),
            pieces=panels,
        )
        jobs.load(PlainPlan(work, parameters), way, options, available)([out, part])
        peaks[chunk] = out[panels * panel_bytes :].view(np.float32)
        _check_peaks(peaks[chunk], chunk.start)
        out[panels * panel_bytes :] = 0
    return memory[: shape[0] * panel_bytes].reshape(shape), peaks


def _in_numpy(wei: Array, format: BlockFormat, divisors: Array | None = None) -> tuple[Array, Array]:
    """The rows, and each channel's peak. With 4 bits, each channel may first be divided by a power of two."""
    rows = codec.empty_rows(format, *wei.shape)
    peaks = np.empty(len(wei), np.float32)
    for chunk in codec.chunks(*wei.shape):
        part = cast(wei[chunk], FLOAT32) if wei.itemsize < 4 else wei[chunk]
        peaks[chunk] = _checked_peaks(part, chunk.start)
        part = codec.padded(cast(part, FLOAT32), format.steps)
        if format.bits == 8:
            codec.encode(rows[chunk], format, _levels(part, peaks[chunk] / np.float32(127), -127, 127), {})
            continue
        groups = (part if divisors is None else part / divisors[chunk, None]).reshape(-1, format.steps)
        # The levels run from -8 to 7, so the scale's sign gives the longer side to the larger extreme.
        above, below = groups.max(axis=-1, initial=0), -groups.min(axis=-1, initial=0)
        size = np.maximum(np.maximum(above, below) / 8, np.minimum(above, below) / 7)
        scale = cast(np.where(above > below, -size, size), BFLOAT16)
        levels = _levels(groups, cast(scale, FLOAT32), -8, 7) + format.centre
        codec.encode(rows[chunk], format, levels, {"scale": scale})
    return rows, peaks


def _levels(values: Array, scale: Array, low: int, high: int) -> Array:
    levels: Array = np.rint(values / np.where(scale == 0, 1, scale)[:, None]).clip(low, high).astype(np.int8)
    return levels
