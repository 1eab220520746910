"""Parses a model's file without the bytes of its large initializers, which are most of it.

Protobuf would copy them all, and hold them until the last one is packed. Its format is a series of tagged
fields, and a message can be merged from any of them, so the large ones are simply stepped over.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

LARGE = 4096  # bytes
VARINT, WITH_LENGTH = 0, 2  # kinds of field
FIXED_SIZES = {1: 8, 5: 4}  # the other kinds
# By each tensor's id, since names may repeat. Holding the tensor keeps its id.
Places: TypeAlias = dict[int, tuple[onnx.TensorProto, slice]]


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: slice


def parse(data: mmap.mmap) -> tuple[onnx.ModelProto, Places]:
    """The model, and where in `data` the `raw_data` of each large initializer lies."""
    model = onnx.ModelProto()
    places = Places()
    for graph in _merge_all_but(model, model.GRAPH_FIELD_NUMBER, data, slice(0, len(data))):
        for initializer in _merge_all_but(model.graph, model.graph.INITIALIZER_FIELD_NUMBER, data, graph):
            tensor = model.graph.initializer.add()
            for raw in list(_merge_all_but(tensor, tensor.RAW_DATA_FIELD_NUMBER, data, initializer)):
                places[id(tensor)] = tensor, raw
    return model, places


def _merge_all_but(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto, number: int, data: mmap.mmap, within: slice
) -> Iterator[slice]:
    """Fill a message in, but for its large fields of this number, whose contents are yielded."""
    merged = within.start
    for field in _fields(data, within):
        if field.number == number and field.content.stop - field.content.start >= LARGE:
            message.MergeFromString(data[merged : field.start])
            merged = field.content.stop
            yield field.content
    message.MergeFromString(data[merged : within.stop])


def _fields(data: mmap.mmap, within: slice) -> Iterator[_Field]:
    start = within.start
    while start < within.stop:
        tag, content = _varint(data, start)
        number, kind = divmod(tag, 8)
        if kind == VARINT:
            _, end = _varint(data, content)
        elif kind == WITH_LENGTH:
            length, content = _varint(data, content)
            end = content + length
        elif kind in FIXED_SIZES:
            end = content + FIXED_SIZES[kind]
        else:
            raise DecodeError("a field is of an unknown kind")
        if end > within.stop:
            raise DecodeError("a field is cut short")
        yield _Field(number, start, slice(content, end))
        start = end


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    """A number stored seven bits to a byte, and where it ends."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError("a number is cut short")
