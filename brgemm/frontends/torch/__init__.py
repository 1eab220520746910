"""Runs a PyTorch model's arithmetic on generated kernels, one operation at a time, as the model calls them.

`offload` (model.py) gives each module a `Site` (records.py), and runs the module's own `forward` under a
function mode (attachment.py). The mode looks each call up in a table (operations.py), whose entries run it
or decline it. Packed weights belong to the storage of their floats (packed.py), and go when that is written
(writes.py). Every private name of PyTorch's is in internals.py. compiled/ is the back end of torch.compile.
"""

from brgemm.frontends.torch.model import offload

__all__ = ["offload"]
