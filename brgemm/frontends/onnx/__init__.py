"""Runs an ONNX model's layers on generated kernels, and what is left in ONNX Runtime."""

from brgemm.frontends.onnx.session import OnnxSession

__all__ = ["OnnxSession"]
