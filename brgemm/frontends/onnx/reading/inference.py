"""The type of each value in a graph, and its shape as far as that is known before a run."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as native

from brgemm.frontends.onnx.reading.model import NUMERIC
from brgemm.frontends.onnx.reading.signature import Argument

FATAL_ONLY = 4  # errors reach the caller as exceptions, so they need not be logged too
# The types that ONNX Runtime both hands to Python and takes back.
PORTABLE = re.compile(r"(seq\()?tensor\((float|float16|double|bool|string|u?int(?:8|16|32|64))\)\)?")


@dataclass(frozen=True)
class Type:
    shape: tuple[int | None, ...] = ()
    dtype: np.dtype[Any] | None = None  # of a tensor of one of NumPy's numeric types
    portable: onnx.TypeProto | None = None  # with no shape, if the value can pass between sessions

    @classmethod
    def of(cls, value: Any) -> "Type":
        """`value` is an `Argument`, or ONNX Runtime's like of one."""
        shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
        if not (found := PORTABLE.fullmatch(value.type)):
            return cls(shape)
        element = onnx.TensorProto.DataType.Value(found[2].upper())
        tensor = helper.make_tensor_type_proto(element, None)
        if found[1]:
            return cls(portable=helper.make_sequence_type_proto(tensor))
        return cls(shape, NUMERIC.get(element), tensor)


UNKNOWN = Type()


def unstarted_session(model: bytes, options: Any = None) -> Any:
    """A session that has checked a model and inferred its types, and has made no kernel."""
    if options is None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = 1
    return native.InferenceSession(options, model, False, False)


def infer(outline: onnx.ModelProto) -> tuple[dict[str, Type], bool]:
    """The types of a model's outputs, and whether ONNX Runtime gave them.

    Only it knows its own operators, and only onnx may know a new opset. An invalid model has no types, so
    nothing is taken from it.
    """
    try:
        values = unstarted_session(outline.SerializeToString()).outputs_meta
        return {value.name: Type.of(value) for value in values}, True
    except Exception:  # its exceptions have no base of their own
        try:
            graph = onnx.shape_inference.infer_shapes(outline, check_type=True, strict_mode=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}, False
        values = [Argument.of(value) for value in (*graph.output, *graph.value_info, *graph.input)]
        values += [
            Argument.of(helper.make_tensor_value_info(x.name, x.data_type, x.dims)) for x in graph.initializer
        ]
        return {value.name: Type.of(value) for value in values}, False
