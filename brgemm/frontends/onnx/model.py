"""Reads a model. Its external data stays on disk until a layer or a session wants it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from brgemm.errors import invalid


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    folder: str  # of its external data


def load(source: object) -> Model:
    proto, folder = onnx.ModelProto(), ""
    try:
        if isinstance(source, onnx.ModelProto):
            proto = source
        elif isinstance(source, bytes):
            proto.ParseFromString(source)
        elif isinstance(source, str | os.PathLike):
            path = Path(source).absolute()
            proto.ParseFromString(path.read_bytes())
            folder = str(_follow_links(proto, path) if path.is_symlink() else path.parent)
        else:
            raise TypeError("must be a path, a model's bytes or a ModelProto")
    except (OSError, TypeError, ValueError) as error:
        raise invalid("path", source, f"cannot be read: {error}") from error
    except DecodeError as error:
        raise invalid("path", source, "is not an ONNX model") from error
    if not proto.graph.output:
        raise invalid("path", source, "is not an ONNX model with outputs")
    return Model(proto, folder)


def _follow_links(proto: onnx.ModelProto, path: Path) -> Path:
    """The folder of a linked model's data, whose locations this may rewrite.

    Hugging Face's cache links both the model and its data into one folder, and onnx refuses links.
    As in ONNX Runtime, only links that stay beside the real model are followed.
    """
    real = path.resolve().parent
    entries = [entry for x in _tensors(proto) for entry in x.external_data if entry.key == "location"]
    files = [(path.parent / entry.value).resolve() for entry in entries]
    if not all(file.is_relative_to(real) for file in files):
        return path.parent
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(real))
    return real


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
