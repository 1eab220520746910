"""A layer as a list of arrays, for its file and its pickle.

The first is JSON, as bytes: the format version, the layer's settings and the other records' names.
Version 2 added block formats, bytes in words, and `compute`.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import UnsupportedError, integer, invalid
from brgemm.integers import ceil_div
from brgemm.isa.capabilities import BYTES, QUANTIZED
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS
from brgemm.kernels.micro import activations
from brgemm.primitives.common.options import Options
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.quantize import FORMAT_OF
from brgemm.primitives.weights.stored import Weights, type_in_blocks

VERSION = 2
ARRAYS = ("data", "bias", "scale", "zero_point")
LONGEST_AXIS = 2**48
# How version 1 kept `quantize=` weights: one int8 each; or 64 steps in nine words, of which the first has
# two bfloat16 scales and each other has eight nibbles in order.
OLD_INT8, OLD_INT4 = (QUANTIZED["int8"], "int8"), (QUANTIZED["int4"], "int4x64")
OLD_STEPS, OLD_WORDS = 64, 9
IN_WORDS = ("bfloat16", "bfloat16x2"), *((type, f"{type}x{steps}") for type in BYTES for steps in (4, 8, 16))


def to_records(weights: Weights, options: Options) -> list[Array]:
    names = [name for name in ARRAYS if getattr(weights, name) is not None]
    header = {
        "brgemm_layer": VERSION,
        "records": names,
        **{name: getattr(weights, name) for name in ("shape", "type", "format", "src_zero_point")},
        "activation": activations.split(options.activation),
        "out_dtype": options.out_dtype,
        "out_zero_point": options.out_zero_point,
        "compute": options.compute,
    }
    return [np.frombuffer(json.dumps(header).encode(), np.uint8), *(getattr(weights, name) for name in names)]


def from_records(records: Iterable[Array]) -> tuple[Weights, dict[str, Any]]:
    """The weights, and the keyword arguments that give their options.

    Kernels trust what the header says, so all of it is checked, even though the checksum held.
    """
    records = iter(records)
    header = json.loads(next(records, np.empty(0, np.uint8)).tobytes())
    if (version := integer("its version", header["brgemm_layer"], 1, LONGEST_AXIS)) > VERSION:
        raise UnsupportedError(f"the layer has format version {version}; this release reads up to {VERSION}")
    names = header["records"]
    if not isinstance(names, list) or names != [name for name in ARRAYS if name in names or name == "data"]:
        raise invalid("its list of records", names, f"must be data, and then any of {', '.join(ARRAYS[1:])}")
    found = dict(zip(names, records, strict=True))
    data = np.require(found.pop("data"), requirements="A")
    # Views would keep the whole file in memory, even after the data had been repacked.
    small = {name: record.copy() for name, record in found.items()}

    weights = _with_channels(_weights(header, data), small, header["src_zero_point"])
    settings = {
        "activation": _activation(header["activation"]),
        "compute": header.get("compute"),
        **{name: header[name] for name in ("out_dtype", "out_zero_point")},
    }
    weights.check_compute(Options.check(target="numpy", **settings).compute)
    return weights, settings


def _activation(stored: Any) -> activations.Activation:
    if not (isinstance(stored, list) and len(stored) == 3 and stored[0] in [*activations.FUNCTIONS]):
        raise invalid("its activation", stored, "must be a known name and two numbers")
    return activations.join(*stored)


def _weights(header: dict[str, Any], data: Array) -> Weights:
    shape, type, format = (header[name] for name in ("shape", "type", "format"))
    if not isinstance(shape, list) or not 2 <= len(shape) <= 5:
        raise invalid("its shape", shape, "must have 2 to 5 dimensions")
    shape = tuple(integer("a size in its shape", size, 0, LONGEST_AXIS) for size in shape)
    if not isinstance(type, str) or not isinstance(format, str):
        raise invalid("its type and format", (type, format), "must be names")
    if format == "bfloat16" and data.dtype == np.uint16:
        data = data.view(arrays.BFLOAT16)
    weights = Weights(data, shape, type, format)

    if (type, format) == OLD_INT4:
        _check_data(weights, "int32", ceil_div(weights.ic, OLD_STEPS) * OLD_WORDS)
        return _from_old_int4(weights)
    if format in BLOCK_FORMATS:
        agrees = type == type_in_blocks(BLOCK_FORMATS[format])
    else:
        agrees = type == format or (type, format) in (OLD_INT8, *IN_WORDS)
    if not agrees:
        raise invalid("its format", format, f"does not match its header's type, {type!r}")
    if known := FORMATS.get(format):
        _check_data(weights, known.stored, known.rows_for(weights.ic))
    elif data.ndim != 2 or data.dtype.kind not in "biufc":
        raise invalid("its format", format, "is not one that this release reads")
    else:
        _check_data(weights, format, weights.ic)
    return _from_old_int8(weights) if (type, format) == OLD_INT8 else weights


def _check_data(weights: Weights, stored: str, rows: int) -> None:
    """`rows` is the number of stored elements in a channel."""
    data = weights.data
    shapes: list[tuple[int, ...]] = [(weights.oc, rows)]
    if data.ndim == 3 and data.size:
        shapes.append((ceil_div(weights.oc, data.shape[2]), rows, data.shape[2]))
    if data.shape not in shapes or arrays.type_name(data.dtype) != stored:
        raise ValueError("its data record does not match its header")


def _from_old_int8(weights: Weights) -> Weights:
    format = FORMAT_OF["int8"]
    return replace(
        weights, data=codec.padded(weights.rows(), format.steps).view(np.uint8), format=format.name
    )


def _from_old_int4(weights: Weights) -> Weights:
    format = FORMAT_OF["int4"]
    oc = weights.oc
    old = replace(weights, format="int32").rows()
    blocks = ceil_div(weights.ic, format.steps)
    words = old.reshape(oc, old.shape[1] // OLD_WORDS, OLD_WORDS)
    scales = arrays.cast(np.ascontiguousarray(words[..., 0]).view(arrays.BFLOAT16), FLOAT32)[:, :blocks]
    if (channel_scales := codec.headroom(abs(scales).max(axis=1, initial=0))) is not None:
        scales /= channel_scales[:, None]
    rows = codec.empty_rows(format, oc, weights.ic)
    for chunk in codec.chunks(oc, weights.ic):
        pairs = np.ascontiguousarray(words[chunk, :, 1:]).view(np.uint8)
        levels = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), words.shape[1] * OLD_STEPS)
        codec.encode(rows[chunk], format, levels[:, : blocks * format.steps], {"scale": scales[chunk]})
    return Weights.in_blocks(rows, weights.shape, format, channel_scales)


def _with_channels(weights: Weights, found: dict[str, Array], src_zero_point: object) -> Weights:
    """With the records that have a value for each output channel, which pass a new layer's checks."""
    for name, type in (("scale", np.float32), ("zero_point", np.int16)):
        if name in found and (found[name].shape != (weights.oc,) or found[name].dtype != type):
            raise ValueError(f"its {name} record does not match its header")
    weights = weights.with_bias(found.get("bias"))
    scale = found.get("scale")
    if format := BLOCK_FORMATS.get(weights.format):
        if scale is None and "scale" not in format.fields:
            raise ValueError("it has no scale record, which does not match its header")
        weights = weights if scale is None else replace(weights, scale=scale)
        scale = None  # it is the blocks' own, not one for integer sums
    return weights.requantized(scale=scale, zero_point=found.get("zero_point"), src_zero_point=src_zero_point)
