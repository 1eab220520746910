"""A model's declared inputs, outputs and metadata, and the check of a feed against them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from brgemm.errors import invalid
from brgemm.frontends.onnx.reading import stock

NO_VERSION = 2**63 - 1  # what ONNX Runtime gives for a model that states none


@dataclass(frozen=True)
class Argument:
    """Spelt as in ONNX Runtime's `NodeArg`."""

    name: str
    shape: list[int | str | None]
    type: str

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Argument":
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in value.type.tensor_type.shape.dim
        ]
        return cls(value.name, shape, spell(value.type))


def spell(type: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    match kind := type.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            return f"{kind.removesuffix('_type')}({element(getattr(type, kind).elem_type)})"
        case "sequence_type":
            return f"seq({spell(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({spell(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(type.map_type.key_type)},{spell(type.map_type.value_type)})"
    return "undefined"


class Input:
    """A feed may reach a layer without passing through ONNX Runtime, so its checks are made here."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        self.argument = Argument.of(value)
        self.optional = value.type.HasField("optional_type")
        self._sizes = [(axis, size) for axis, size in enumerate(self.argument.shape) if isinstance(size, int)]
        code = value.type.tensor_type.elem_type
        numeric = 0 < code <= onnx.TensorProto.UINT64 and code != onnx.TensorProto.STRING
        self._dtype = helper.tensor_dtype_to_np_dtype(code) if numeric else None
        self._last_shape: tuple[int, ...] | None = None  # that passed

    def check(self, feed: Any) -> Any:
        if self._dtype is None:
            return feed
        if type(feed) is np.ndarray and feed.shape == self._last_shape and feed.dtype is self._dtype:
            return feed if feed.flags.aligned else feed.copy()
        name, shape = self.argument.name, self.argument.shape
        array = feed if type(feed) is np.ndarray else self._convert(feed)
        if array.dtype != self._dtype:
            raise invalid(f"the type of {name}", str(array.dtype), f"must be {self._dtype}")
        if shape and (array.ndim != len(shape) or any(array.shape[i] != size for i, size in self._sizes)):
            raise invalid(f"the shape of {name}", array.shape, f"must be {shape}")
        self._last_shape = array.shape
        return array if array.flags.aligned else array.copy()

    def _convert(self, feed: Any) -> Any:
        if stock.is_a(feed, "OrtValue") and feed.is_tensor():
            return feed.numpy()
        try:
            return np.asarray(feed, self._dtype if isinstance(feed, list) else None)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise invalid(self.argument.name, feed, f"must be an array of {self._dtype}") from error


@dataclass(frozen=True)
class Metadata:
    """Spelt as in ONNX Runtime's `ModelMetadata`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Metadata":
        return cls(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            domain=model.domain,
            description=model.doc_string,
            graph_description=model.graph.doc_string,
            version=model.model_version if model.HasField("model_version") else NO_VERSION,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )
