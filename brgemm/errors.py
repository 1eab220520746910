"""The errors that this library raises, and its warning."""

import linecache
import numbers
import reprlib
import sys
import traceback
from collections.abc import Collection

import numpy as np


class BrgemmError(Exception):
    """Base of every error that this library raises."""


class InvalidArgumentError(BrgemmError, ValueError):
    """An argument breaks a rule. Nothing has been written."""


class TraceError(InvalidArgumentError):
    """A program's function does something that a trace cannot repeat. The message names the line."""

    @classmethod
    def here(cls, what: str) -> "TraceError":
        """At the innermost line that is neither this library's nor NumPy's."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("brgemm", "numpy"):
                text = linecache.getline(frame.f_code.co_filename, line).strip()
                return cls(f"{frame.f_code.co_filename}, line {line}: {what}\n    {text}".rstrip())
        return cls(what)


class UnsupportedError(BrgemmError):
    """The request is valid, but something that it needs is missing."""


class ExecutionError(BrgemmError):
    """Something failed while running."""


class FallbackWarning(RuntimeWarning):
    """NumPy computed a large call, on a CPU where generated kernels would be much faster."""


def invalid(name: str, value: object, rule: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}: {rule}")


def integer(name: str, value: object, low: int, high: int) -> int:
    """`value` as an int, if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise invalid(name, value, f"must be an integer from {low} to {high}")
    return int(value)


def real(name: str, value: object) -> float:
    """`value` as a float, if it is a real number other than NaN."""
    if not isinstance(value, numbers.Real) or value != value:
        raise invalid(name, value, "must be a number")
    try:
        return float(value)
    except OverflowError:
        raise invalid(name, value, "must fit a float") from None


def flag(name: str, value: object) -> bool:
    """`value` as a bool, if it is one of Python's or NumPy's, or is 0 or 1."""
    if not isinstance(value, numbers.Real | np.bool_) or value not in (False, True):
        raise invalid(name, value, "must be True or False")
    return bool(value)


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    """The member of `allowed` that `value` spells, whatever its letter case and surrounding spaces."""
    if not isinstance(value, str) or (word := value.strip().lower()) not in allowed:
        raise invalid(name, value, f"must be one of {', '.join(allowed)}")
    return word
