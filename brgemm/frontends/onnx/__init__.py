"""Runs an ONNX model's linear layers on generated kernels, and the remainder in ONNX Runtime."""

from brgemm.frontends.onnx.session import OnnxSession

__all__ = ["OnnxSession"]
