"""Every operation says here when NumPy does its work, so that nothing is slow in silence."""

import sys
import warnings
from dataclasses import dataclass
from types import FrameType

from brgemm.errors import FallbackWarning
from brgemm.isa.detect import has_vector_unit
from brgemm.runtime import selection

LARGE_CALL = 1_000_000  # multiply-adds
CONVERT = "convert the operands to types that have kernels, such as float32 (`brgemm info` lists them)"

_warned: set[str] = set()


@dataclass(frozen=True)
class Fallback:
    """Stands where a job would, for work that goes to NumPy."""

    reason: str  # a remedy follows it after a semicolon, unless the operands' types are the cause
    requested: bool  # NumPy was asked for by name

    def __str__(self) -> str:
        return f"numpy, {self.reason}"


def with_remedy(reason: str) -> str:
    return reason if "; " in reason else f"{reason}; {CONVERT}"


def note(fallback: Fallback, multiply_adds: int) -> None:
    """Called just before NumPy computes. Warns once for each cause."""
    if fallback.requested or multiply_adds < LARGE_CALL or fallback.reason in _warned:
        return
    if has_vector_unit(selection.probed()):
        message = f"NumPy is doing the work of brgemm's kernels, slowly: {with_remedy(fallback.reason)}"
        warnings.warn(message, FallbackWarning, stacklevel=_callers_level())
    _warned.add(fallback.reason)


def _callers_level() -> int:
    """The `stacklevel` at which a warning from the function that asks points to the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "brgemm":
        frame, level = frame.f_back, level + 1
    return level
