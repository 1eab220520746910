"""Runs an ONNX model's linear layers on generated kernels, and the remainder in ONNX Runtime."""

from brgemm.primitives.onnx_offload.session import OnnxSession

__all__ = ["OnnxSession"]
