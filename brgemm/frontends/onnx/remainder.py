"""Runs the nodes between layers in an ONNX Runtime session."""

import re
from collections.abc import Mapping
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as status

from brgemm.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.graph import Graph
from brgemm.frontends.onnx.partition import Stage

# The types that ONNX Runtime both hands to Python and takes back.
PORTABLE = re.compile(r"(seq\()?tensor\((float|float16|double|bool|string|u?int(?:8|16|32|64))\)\)?")
FATAL_ONLY = 4  # its errors reach the caller as exceptions, so they need not be logged too


class SessionStep:
    """`types` has each value that the stage reads from outside."""

    def __init__(self, graph: Graph, stage: Stage, types: Mapping[str, onnx.TypeProto], threads: int) -> None:
        model = _extract(graph, stage, types)
        self.reads = tuple(value.name for value in model.graph.input)
        self.writes = tuple(stage.exports)

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = FATAL_ONLY
        # Each session has a pool, whose idle threads would take the cores from the next step.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if folder := graph.model.folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except (status.NotImplemented, EncodeError) as error:
            raise UnsupportedError(f"ONNX Runtime cannot run the model: {error}") from error
        except Exception as error:  # its exceptions have no base of their own
            raise InvalidArgumentError(f"ONNX Runtime refuses the model: {error}") from error

    def portable_types(self) -> dict[str, onnx.TypeProto]:
        """The results that another step can read. ONNX Runtime infers even its own operators' types."""
        types = {}
        for value in self._session.get_outputs():
            if found := PORTABLE.fullmatch(value.type):
                element = onnx.TensorProto.DataType.Value(found[2].upper())
                tensor = tensor_type(element, 0 if found[1] else len(value.shape))
                types[value.name] = helper.make_sequence_type_proto(tensor) if found[1] else tensor
        return types

    def run(self, values: dict[str, Any], options: Any) -> None:
        feeds = {name: values[name] for name in self.reads}
        try:
            results = self._session.run(self.writes, feeds, options)
        except status.InvalidArgument as error:
            raise InvalidArgumentError(str(error)) from error
        except Exception as error:
            raise ExecutionError(str(error)) from error
        values.update(zip(self.writes, results, strict=True))


def tensor_type(element: int, rank: int) -> onnx.TypeProto:
    """With every size left open, as a cut would enforce them. A rank of 0 is left open too."""
    return helper.make_tensor_type_proto(element, [None] * rank if rank else None)


def _extract(graph: Graph, stage: Stage, types: Mapping[str, onnx.TypeProto]) -> onnx.ModelProto:
    needed = dict.fromkeys([*(name for node in stage.nodes for name in node.reads), *stage.exports])
    nodes = [*graph.ancestors(name for name in needed if name in graph.static), *stage.nodes]
    needed.update((name, None) for node in nodes for name in node.reads)
    made = {name for node in nodes for name in node.writes}

    whole = graph.model.proto
    model = onnx.ModelProto(
        ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions
    )
    part = model.graph
    part.name = whole.graph.name or "remainder"
    part.node.extend(node.proto for node in nodes)
    for name in needed:
        if name in graph.dense:
            part.initializer.add().CopyFrom(graph.dense[name])
        elif name in graph.sparse:
            part.sparse_initializer.add().CopyFrom(graph.sparse[name])
        elif name not in made:
            part.input.add(name=name, type=types[name])
    declared = {value.name: value for value in whole.graph.output}
    part.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in stage.exports)
    return model
