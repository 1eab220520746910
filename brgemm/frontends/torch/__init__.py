"""Runs the linear layers of a PyTorch model on generated kernels."""

from brgemm.frontends.torch.model import offload

__all__ = ["offload"]
