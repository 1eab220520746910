"""Every operation says here when NumPy does its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fallback:
    """Stands where a job would, for work that goes to NumPy."""

    reason: str
    requested: bool  # NumPy was asked for by name


def note(fallback: Fallback, multiply_adds: int) -> None:
    """Called just before NumPy computes."""
