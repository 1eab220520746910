"""Module paths of earlier releases. Pickles record them, so each must go on leading to its classes."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

NEW_PATHS = {
    "brgemm.activations": "brgemm.kernels.micro.activations",
    "brgemm.descriptor": "brgemm.kernels.micro.descriptor",
    "brgemm.frontends.torch.mixin": "brgemm.frontends.torch.legacy",
    "brgemm.frontends.torch.sites": "brgemm.frontends.torch.records",
    "brgemm.kernels.activations": "brgemm.kernels.micro.activations",
    "brgemm.kernels.descriptor": "brgemm.kernels.micro.descriptor",
    "brgemm.primitives.layer": "brgemm.primitives.gemm.layer",
    "brgemm.primitives.quantized_weights": "brgemm.primitives.weights.quantized_weights",
    "brgemm.primitives.report": "brgemm.frontends.report",
    "brgemm.primitives.torch_offload": "brgemm.frontends.torch",
    "brgemm.primitives.torch_offload.blocks": "brgemm.frontends.torch.legacy",
    "brgemm.primitives.torch_offload.linear": "brgemm.frontends.torch.legacy",
    "brgemm.primitives.torch_offload.mixin": "brgemm.frontends.torch.legacy",
    "brgemm.primitives.torch_offload.packed": "brgemm.frontends.torch.legacy",
}


class _Redirect(MetaPathFinder, Loader):
    """Imports an old path as a module that holds the new one's names."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(NEW_PATHS[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def install() -> None:
    # First in line, since an upgrade can leave an old folder behind, with only its bytecode in it.
    sys.meta_path.insert(0, _Redirect())
