"""Runs the linear layers of a PyTorch model on generated kernels."""

from brgemm.primitives.torch_offload.model import offload

__all__ = ["offload"]
