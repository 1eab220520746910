"""Runs a PyTorch model's arithmetic on generated kernels.

`offload` (model.py) gives each module a `Site` (sites.py) and a `forward` that turns on a torch function mode
(mixin.py). The mode looks each call up in a table (operations.py), whose entries run it or decline it.
A module that only chains layers is traced instead (tracing.py), and runs as a program (programs.py).
Packed weights belong to the storage of their floats, and go when that is written (packed.py).
"""

from brgemm.frontends.torch.model import offload

__all__ = ["offload"]
