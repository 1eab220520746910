"""The routines that these operations can need."""

from brgemm.isa.capabilities import BYTES
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.elementwise import ARITHMETIC, CopyDriver, ElementDriver
from brgemm.kernels.drivers.levels import LevelsDriver, RangeDriver, ScaleDriver, TableDriver
from brgemm.kernels.drivers.rows import NORMS, RopeDriver, RowDriver
from brgemm.kernels.micro import activations
from brgemm.primitives.common.checks import float_types
from brgemm.primitives.rows.arithmetic import CHEAP
from brgemm.primitives.rows.copy import MOVED
from brgemm.primitives.rows.levels import table_lmul
from brgemm.primitives.rows.walking import lmul_for


def routines(target: Target) -> set[Routine]:
    if not float_types(target):
        return set()
    short, long = lmul_for(target, 1), target.isa.lmuls[-1]
    found: set[Routine] = {ElementDriver(name, ("float32",), short) for name in CHEAP}
    for types in (("float32",), tuple(float_types(target))):
        found |= {ElementDriver(name, types, long) for name in (*ARITHMETIC, *activations.FUNCTIONS)}
        found |= {RowDriver(name, types) for name in (*NORMS, "softmax")}
        found |= {RopeDriver(interleaved, types) for interleaved in (False, True)}
    for type in MOVED.values():
        found |= {CopyDriver(type, short), CopyDriver(type, long), CopyDriver(type, short, transposes=True)}
    found |= {ScaleDriver(type, quantizes) for type in BYTES for quantizes in (False, True)}
    for strided in (False, True):
        found |= {
            LevelsDriver(multiplies, lmul, strided) for multiplies in (False, True) for lmul in (short, long)
        }
        found |= {TableDriver(lmul, strided) for lmul in (short, long, table_lmul(target, 2**62))}
    return {*found, RangeDriver()}
