"""A saved layer: `.npy` records one after another in one file.

The first record is JSON, as bytes: the format version, the layer's settings and the other records' names.
The last is a CRC-32 of everything before it, in every version, so that damage is told from a newer format.
Each record starts at a multiple of 64 bytes.
"""

import io
import json
import math
import mmap
import os
import stat
import tokenize
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from brgemm import arrays, files
from brgemm.arrays import Array
from brgemm.errors import BrgemmError, InvalidArgumentError, UnsupportedError, invalid
from brgemm.integers import ceil_div
from brgemm.isa.formats import FORMATS
from brgemm.kernels import activations
from brgemm.primitives.gemm.options import Options
from brgemm.primitives.gemm.weights import Weights

FORMAT = 1
ARRAYS = ("data", "bias", "scale", "zero_point")
ALIGNMENT = 64


class FileError(InvalidArgumentError, OSError):
    """The system would not read or write a layer's file."""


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


def from_records(records: list[Array]) -> tuple[Weights, dict[str, Any]]:
    """The weights, and the keyword arguments that give their options."""
    header = _header(records[0])
    found = {
        name: np.require(x, requirements="A") for name, x in zip(header["records"], records[1:], strict=True)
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


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise invalid("path", path, "must be a str or a path")
    return Path(os.path.realpath(os.fsdecode(path)))  # so that a save follows a link and does not replace it


def _head(array: Array) -> bytes:
    head = io.BytesIO()
    npy.write_array_header_1_0(head, npy.header_data_from_array_1_0(array))
    return head.getvalue()


def save(path: Any, weights: Weights, options: Options) -> None:
    place = _path(path)
    try:
        old = place.stat().st_mode if place.exists() else None
        if old is not None and not stat.S_ISREG(old):
            raise OSError("it is not a regular file")
        with files.replacing(place) as file:
            if old is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(old))
            checksum = 0
            for record in to_records(weights, options):
                plain = np.ascontiguousarray(
                    record.view(np.uint16) if record.dtype == arrays.BFLOAT16 else record
                )
                for part in (
                    _head(plain),
                    plain.reshape(-1).view(np.uint8).data,
                    bytes(-plain.nbytes % ALIGNMENT),
                ):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            file.write(_trailer(checksum))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FileError(f"cannot save a layer to {path}: {error.strerror or error}") from error


def _trailer(checksum: int) -> bytes:
    record = np.array([checksum], np.uint32)
    return _head(record) + record.tobytes()


def load(path: Any) -> tuple[Weights, dict[str, Any]]:
    source = _path(path)
    try:
        with source.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        end = -len(_trailer(0))
        if memory[end:] != _trailer(zlib.crc32(memoryview(memory)[:end])):
            raise ValueError("its checksum does not match")
        records = [_record(memory)]
        records += [_record(memory) for _ in _header(records[0])["records"]]
        return from_records(records)
    except UnsupportedError:
        raise
    except OSError as error:
        raise FileError(f"cannot load a layer from {path}: {error.strerror or error}") from error
    except (
        ValueError,
        KeyError,
        TypeError,
        SyntaxError,
        OverflowError,
        tokenize.TokenError,
        BrgemmError,
    ) as error:
        raise InvalidArgumentError(f"{path} is damaged, or is not a saved layer: {error}") from error


def _record(memory: Any) -> Array:
    npy.read_magic(memory)
    shape, _, dtype = npy.read_array_header_1_0(memory)
    array = np.frombuffer(memory, dtype, math.prod(shape), memory.tell()).reshape(shape)
    memory.seek(ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT, os.SEEK_CUR)
    return array
