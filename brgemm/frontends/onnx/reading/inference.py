"""The type of each value in a graph, and its shape as far as that is known before a run."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from brgemm.frontends.onnx.reading import stock
from brgemm.frontends.onnx.reading.model import NUMERIC
from brgemm.frontends.onnx.reading.node import INTERNAL, STANDARD
from brgemm.frontends.onnx.reading.signature import Argument

# The types that ONNX Runtime both hands to Python and takes back.
PORTABLE = re.compile(r"(seq\()?tensor\((float|float16|double|bool|string|u?int(?:8|16|32|64))\)\)?")
# ONNX Runtime's own operators, which onnx does not know. Their results have the type of the first of these
# inputs that is there. A model with any other such operator gets its types from ONNX Runtime.
TYPED_AS = {
    **dict.fromkeys(("FusedMatMul", "FusedGemm", "FusedConv", "MatMulNBits", "DynamicQuantizeMatMul"), (0,)),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), (0,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "SimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (0,)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu"), (0,)),
    "QLinearConcat": (1,),
    "DequantizeLinear": (1,),
    "QuantizeLinear": (2,),
    "MatMulIntegerToFloat": (2,),
    "QGemm": (8, 1),
}
ANY_SHAPE = helper.make_tensor_value_info(f"{INTERNAL}shape", onnx.TensorProto.INT64, [None])
STATISTIC = helper.make_tensor_value_info(f"{INTERNAL}statistic", onnx.TensorProto.FLOAT, None)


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


def infer(outline: onnx.ModelProto) -> dict[str, Type]:
    """The types of a model's outputs. An invalid model has none, so nothing is taken from it."""
    types = _by_onnx(outline)
    if all(value.name in types for value in outline.graph.output):
        return types
    try:
        values = stock.unstarted_session(outline.SerializeToString(), stock.quiet_options()).outputs_meta
    except Exception:  # its exceptions have no base of their own
        return types
    return {value.name: Type.of(value) for value in values}


def _by_onnx(outline: onnx.ModelProto) -> dict[str, Type]:
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    model.graph.input.extend([ANY_SHAPE, STATISTIC])
    _make_standard(model.graph)
    try:
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return {}
    constants = (helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer)
    values = map(Argument.of, (*graph.output, *graph.value_info, *outline.graph.input, *constants))
    return {value.name: Type.of(value) for value in values if "undefined" not in value.type}


def _make_standard(graph: onnx.GraphProto) -> None:
    """Replace each node of TYPED_AS by Reshapes, whose results have the same types."""
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _make_standard(attribute.g)
        is_own = node.domain == "com.microsoft" or (node.domain in STANDARD and "Simplified" in node.op_type)
        inputs = dict(enumerate(node.input))
        if is_own and (like := next(filter(None, map(inputs.get, TYPED_AS.get(node.op_type, ()))), None)):
            sources = dict.fromkeys((1, 2), STATISTIC.name) if "Norm" in node.op_type else {}
            results = [(sources.get(index, like), name) for index, name in enumerate(node.output) if name]
            del graph.node[place]
            for source, name in results:
                graph.node.insert(place, helper.make_node("Reshape", [source, ANY_SHAPE.name], [name]))
