"""From a routine to LLVM IR, assembly or an object file. The only module that imports llvmlite.

LLVM's global context is not thread-safe, so all of this runs under the lock in `once`.
"""

import functools
import re
from typing import Any

from brgemm import once
from brgemm.errors import UnsupportedError
from brgemm.isa import matrix_unit
from brgemm.isa.backend import Isa
from brgemm.jit.routine import Routine

OLDEST_LLVM = 22  # older ones do not declare the RVV intrinsics by themselves
OLDEST_LLVMLITE = (0, 50)


@functools.cache
def _load() -> tuple[Any, str]:
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        return None, f"llvmlite cannot be imported ({error})"
    if binding.llvm_version_info[0] < OLDEST_LLVM:
        return None, f"llvmlite has LLVM {binding.llvm_version_info[0]}, and the kernels need llvmlite 0.50"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding, ""


def installed() -> bool:
    """Whether llvmlite is there and new enough. Unlike `obstacle`, it does not load LLVM."""
    try:
        version = once.module("llvmlite").__version__
    except ImportError:
        return False
    return tuple(map(int, re.findall(r"\d+", version))) >= OLDEST_LLVMLITE


def obstacle() -> str:
    """Why nothing can be compiled here. Empty if it can."""
    return once.locked(_load)[1]


def llvm() -> Any:
    if obstacle():
        raise UnsupportedError(f"{obstacle()}; this needs the compiler, so install the extra `jit`")
    return _load()[0]


@functools.cache
def _machine(isa: Isa, on_matrix_unit: bool) -> Any:
    # A named CPU would bring in extensions unasked, so the features are spelt out.
    extensions = isa.extensions | {matrix_unit.STAND_IN} if on_matrix_unit else isa.extensions
    options = isa.backend.llvm_options(isa.vlen, extensions)
    target = llvm().Target.from_triple(f"{isa.arch}-unknown-linux-gnu")
    return target.create_target_machine(reloc="pic", codemodel="small", **options)


def _module(routine: Routine, isa: Isa, name: str) -> Any:
    binding = llvm()
    machine = _machine(isa, routine.on_matrix_unit)
    function = routine.emit(isa)
    module = binding.parse_assembly(function.text(name, f'"tune-cpu"="{isa.schedule}"'))
    module.name = name
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    if function.keep_order:
        module.get_function(name).add_function_attribute("optnone")
    return module


def ir(routine: Routine, isa: Isa, name: str = "brgemm_kernel") -> str:
    return once.locked(lambda: str(_module(routine, isa, name)))


def assembly(routine: Routine, isa: Isa, name: str = "brgemm_kernel") -> str:
    text = once.locked(
        lambda: _machine(isa, routine.on_matrix_unit).emit_assembly(_module(routine, isa, name))
    )
    return matrix_unit.spelt(text)


def object_file(routine: Routine, isa: Isa, name: str = "brgemm_kernel") -> bytes:
    return once.locked(
        lambda: bytes(_machine(isa, routine.on_matrix_unit).emit_object(_module(routine, isa, name)))
    )
