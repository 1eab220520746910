"""Reads a model. Its large tensors stay on disk until a layer or a session wants them."""

import math
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, helper, numpy_helper

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError, invalid
from brgemm.frontends.onnx.reading import wire

# The types that NumPy, ONNX and ONNX Runtime all hold in the same way.
NUMERIC = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
    if code != TensorProto.STRING
}
NIBBLES: dict[int, np.dtype[Any]] = {
    TensorProto.INT4: np.dtype(np.int8),
    TensorProto.UINT4: np.dtype(np.uint8),
}
OVERRIDES_FROM = 4  # the IR version. Before it, every initializer had to be listed as an input
MAPPED_FROM = 2**20  # bytes of external data. A map keeps a file descriptor


class UnreadableError(InvalidArgumentError):
    """A tensor's data is missing or malformed, so ONNX Runtime could not run its node either."""


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    folder: Path  # of its external data
    path: Path | None = None
    has_external_data: bool = False
    unread: wire.Places = field(default_factory=dict)  # the initializers whose bytes are still in that file

    def array(self, tensor: TensorProto) -> Array:
        """A tensor's values. Those of four bits get a byte each."""
        try:
            raw = self._raw(tensor)
            if raw is None:
                values = numpy_helper.to_array(tensor)
            elif tensor.data_type in NUMERIC:
                values = raw.view(NUMERIC[tensor.data_type]).reshape(tensor.dims)
            else:
                values = numpy_helper.to_array(_holding(tensor, raw))
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise UnreadableError(f"the tensor {tensor.name!r} cannot be read: {error}") from error
        return values.astype(NIBBLES[tensor.data_type]) if tensor.data_type in NIBBLES else values

    def whole(self, tensor: TensorProto) -> TensorProto:
        """The tensor as its file has it."""
        raw = self._raw(tensor) if id(tensor) in self.unread else None
        return tensor if raw is None else _holding(tensor, raw)

    def is_large(self, tensor: TensorProto) -> bool:
        elsewhere = id(tensor) in self.unread or tensor.data_location == TensorProto.EXTERNAL
        return elsewhere or math.prod(tensor.dims) >= wire.LARGE

    def emptied(self) -> onnx.ModelProto:
        """A model with the same opsets and functions, and an empty graph."""
        proto = self.proto
        return onnx.ModelProto(
            ir_version=max(proto.ir_version, OVERRIDES_FROM),
            opset_import=proto.opset_import,
            functions=proto.functions,
            graph=onnx.GraphProto(name=proto.graph.name or "graph"),
        )

    def in_memory(self) -> "Model":
        """A copy that outlives changes to the model's file, or to the caller's message."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for own, tensor in zip(proto.graph.initializer, self.proto.graph.initializer, strict=True):
            if id(tensor) in self.unread:
                own.CopyFrom(self.whole(tensor))
        return replace(self, proto=proto, path=None, unread={})

    def _raw(self, tensor: TensorProto) -> Array | None:
        """The bytes of a tensor that the message does not hold."""
        if self.path and id(tensor) in self.unread:
            _, place = self.unread[id(tensor)]
            return np.fromfile(self.path, np.uint8, place.stop - place.start, offset=place.start)
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self.folder / os.fsdecode(entries["location"])
        offset = int(entries.get("offset", 0))
        if not file.is_file():
            raise OSError(f"{file} is not a file")
        length = int(entries.get("length", 0)) or file.stat().st_size - offset
        if tensor.data_type in NUMERIC:
            length = min(length, math.prod(tensor.dims) * NUMERIC[tensor.data_type].itemsize)
        if length < MAPPED_FROM:
            return np.fromfile(file, np.uint8, length, offset=offset)
        return np.asarray(np.memmap(file, np.uint8, "r", offset, length))


def _holding(tensor: TensorProto, raw: Array) -> TensorProto:
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())


def load(source: object, folder: str = "") -> Model:
    """`source` is a path, bytes or a ModelProto. The last two have their external data in `folder`."""
    try:
        if isinstance(source, onnx.ModelProto):
            model = Model(source, Path(folder).absolute())
        elif isinstance(source, bytes):
            model = Model(onnx.ModelProto.FromString(source), Path(folder).absolute())
        elif isinstance(source, str | os.PathLike):
            model = _read(Path(source).absolute())
        else:
            raise TypeError("must be a path, a model's bytes or a ModelProto")
    except (OSError, TypeError, ValueError) as error:
        raise invalid("path", source, f"cannot be read: {error}") from error
    except DecodeError as error:
        raise invalid("path", source, "is not an ONNX model") from error
    if not model.proto.graph.output:
        raise invalid("path", source, "is not an ONNX model with outputs")
    return _confined(model)


def _read(path: Path) -> Model:
    if path.suffix.lower() == ".ort":
        raise UnsupportedError(f"{path.name} is in the ORT format: give the .onnx file that it came from")
    if not path.is_file():  # a pipe, perhaps
        return Model(onnx.ModelProto.FromString(path.read_bytes()), path.parent)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        proto, unread = wire.parse(data)
    return Model(proto, path.parent, path, unread=unread)


def _confined(model: Model) -> Model:
    """The model, once its external data is known to lie in its own folder.

    Hugging Face's cache links both a model and its data into another folder. As in ONNX Runtime, links
    that stay beside the real model are followed.
    """
    graph, functions = model.proto.graph, model.proto.functions
    tensors = [*_tensors(graph), *(x for function in functions for x in _attribute_tensors(function.node))]
    entries = [entry for x in tensors for entry in x.external_data if entry.key == "location"]
    files = [(model.folder / os.fsdecode(entry.value)).resolve() for entry in entries]
    outside = [file for file in files if not file.is_relative_to(model.folder.resolve())]
    model = replace(model, has_external_data=bool(files))
    if not outside:
        return model
    real_folder = model.path and model.path.resolve().parent
    if not real_folder or not all(file.is_relative_to(real_folder) for file in files):
        raise InvalidArgumentError(f"the model's data cannot be read: {outside[0]} is outside its folder")
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(real_folder))
    return replace(model, folder=real_folder)


def _tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(graph.node)


def _attribute_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
