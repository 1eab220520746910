"""A layer as a list of arrays, for its file and its pickle.

The first is JSON, as bytes: the format version, the layer's settings and the other records' names.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.isa.formats import FORMATS
from brgemm.kernels import activations
from brgemm.primitives.gemm import archive
from brgemm.primitives.gemm.options import Options
from brgemm.primitives.gemm.weights import Weights

FORMAT = 1
ARRAYS = ("data", "bias", "scale", "zero_point")


def to_records(weights: Weights, options: Options) -> list[Array]:
    names = [name for name in ARRAYS if getattr(weights, name) is not None]
    header = {
        "brgemm_layer": FORMAT,
        "records": names,
        **{name: getattr(weights, name) for name in ("shape", "type", "format", "src_zero_point")},
        "activation": activations.split(options.activation),
        "out_dtype": options.out_dtype,
        "out_zero_point": options.out_zero_point,
    }
    return [np.frombuffer(json.dumps(header).encode(), np.uint8), *(getattr(weights, name) for name in names)]


def _header(record: Array) -> Any:
    header = json.loads(record.tobytes())
    if header["brgemm_layer"] != FORMAT:
        raise UnsupportedError(
            f"the layer has format version {header['brgemm_layer']}; this release reads {FORMAT}"
        )
    return header


def from_records(stored: Iterable[Array]) -> tuple[Weights, dict[str, Any]]:
    """The weights, and the keyword arguments that give their options."""
    records = iter(stored)
    header = _header(next(records, np.empty(0, np.uint8)))
    found = {
        name: np.require(x, requirements="A") for name, x in zip(header["records"], records, strict=True)
    }
    if header["format"] == "bfloat16":
        found["data"] = found["data"].view(arrays.BFLOAT16)
    weights = Weights(
        shape=tuple(header["shape"]),
        type=header["type"],
        format=header["format"],
        src_zero_point=header["src_zero_point"],
        **found,
    )
    # Kernels trust these sizes, so they are checked even though the checksum held.
    format = FORMATS.get(weights.format)
    rows = ceil_div(weights.ic, format.steps) * format.rows if format else weights.ic
    in_panels = weights.data.ndim == 3
    width = weights.data.shape[-1]
    expected = (ceil_div(weights.oc, width), rows, width) if in_panels else (weights.oc, rows)
    types = {"data": format.stored if format else weights.type, "scale": "float32", "zero_point": "int16"}
    for name, x in found.items():
        type = arrays.type_name(x.dtype)
        if x.shape != (expected if name == "data" else (weights.oc,)) or type != types.get(name, type):
            raise ValueError(f"its {name} record does not match its header")
    settings = {name: header[name] for name in ("out_dtype", "out_zero_point")}
    return weights, {"activation": activations.join(*header["activation"]), **settings}


def save(path: object, weights: Weights, options: Options) -> None:
    archive.save(path, to_records(weights, options))


def load(path: object) -> tuple[Weights, dict[str, Any]]:
    return archive.load(path, from_records)
