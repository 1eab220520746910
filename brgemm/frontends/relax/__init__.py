"""Turns a Relax module's products, convolutions and attention into calls of brgemm. TVM compiles the rest."""

from brgemm.frontends.relax.rewriter import offload_relax

__all__ = ["offload_relax"]
