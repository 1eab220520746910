"""ONNX Runtime itself, which is imported only when something needs it."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import onnx

from brgemm import once
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.reading.node import Node

FATAL_ONLY = 4  # errors reach the caller as exceptions, so they need not be logged too
OLD_OPSET = 13  # which every version knows
MOST_LISTED = 12  # nodes, in a message


def module(need: str = "this") -> Any:
    """`need` says what it is for, in case it is not installed."""
    try:
        return once.module("onnxruntime")
    except ImportError as error:
        raise UnsupportedError(f"onnxruntime is not installed, and is needed for {need}") from error


@functools.cache
def knows(opset: int = 0) -> bool:
    """Whether it is installed, and recent enough."""
    try:
        unstarted_session(trivial_model(opset), quiet_options())
    except Exception:  # its exceptions have no base of their own
        return False
    return True


def trivial_model(opset: int = 0) -> bytes:
    head = f'<ir_version: 7, opset_import: ["" : {opset or OLD_OPSET}]>'
    text = head + " g (float x) => (float y) { y = Neg(x) }"
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def state() -> Any:
    """The extension module, which has its exceptions."""
    return module().capi.onnxruntime_pybind11_state


def listed(nodes: Sequence[Node]) -> str:
    """For a message. Each operator comes once before any comes twice."""
    firsts = {node.op: node for node in reversed(nodes)}
    ordered = sorted(nodes, key=lambda node: firsts[node.op] is not node)
    text = ", ".join(f"{node.proto.op_type} {node.name}" for node in ordered[:MOST_LISTED])
    return text + f" and {len(nodes) - MOST_LISTED} more" * (len(nodes) > MOST_LISTED)


def is_a(value: object, name: str) -> bool:
    """Whether the value is of this class of ONNX Runtime's. Whoever has one has imported it."""
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), name, ()))


def quiet_options() -> Any:
    options = module().SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = 1
    return options


def unstarted_session(model: bytes, options: Any) -> Any:
    """A session that has checked a model and inferred its types, and has made no kernel."""
    return state().InferenceSession(options, model, False, False)
