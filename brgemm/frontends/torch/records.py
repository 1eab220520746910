"""What `offload` keeps for each module: its settings, and who ran its operations."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from brgemm.errors import choice, invalid
from brgemm.isa.capabilities import QUANTIZED
from brgemm.runtime import cpus, selection

SCALAR_ARCHES = ("riscv64",)  # for which PyTorch has no vector code
FASTER = "PyTorch is as fast on this target"
SITE = "_brgemm_site"  # a module's attribute
ROOT = "(model)"  # the name of the outermost module
PRODUCT, CONVOLUTION, ATTENTION = "product", "convolution", "attention"  # kinds of record


class Declined(Exception):
    """This call is for PyTorch. The message says why."""


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    quantize: str | None = None
    compute: str | None = None

    @classmethod
    def check(cls, quantize: Any = None, target: Any = None, compute: Any = None) -> Self:
        quantize = None if quantize is None else choice("quantize", quantize, QUANTIZED)
        compute = None if compute is None else choice("compute", compute, ["int8"])
        if compute and not quantize:
            raise invalid("compute", compute, "needs quantised weights: pass quantize= as well")
        selection.check_runnable(selection.resolve(target))
        return cls(None if target is None else selection.requested(target), quantize, compute)


@dataclass(slots=True)
class Record:
    """One kind of operation in one module."""

    what: str = ""  # set once kernels are ready for it, or have run it
    declined: str = ""  # why PyTorch last had to run it, or why its weight is not packed
    ran: bool = False  # on kernels
    taken: int = 0  # multiply-adds, on kernels ...
    left: int = 0  # ... and in PyTorch
    nbytes: dict[object, int] = field(default_factory=dict)  # of each packed weight


@dataclass
class Usage:
    """What the sites of one model share. A copy or a pickle of it starts afresh."""

    seconds: float = 0  # in all its calls ...
    seconds_taken: float = 0  # ... and in the operations that were taken
    unseen: str = ""  # why a whole call was left to PyTorch, if one was
    warned: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()


class Site:
    """One module's settings and records. A copy or a pickle of it starts with no records."""

    def __init__(
        self, name: str, settings: Settings, usage: Usage | None = None, holds_released: bool = False
    ) -> None:
        self.name = name
        self.settings = settings
        self.usage = usage or Usage()
        self.holds_released = holds_released  # a weight of the module, or of one inside it
        self.is_root = name == ROOT
        self.weights = 0  # how many of its own it may multiply by
        self.foreseen = ""  # why no kernel is ready for them
        self.records: dict[str, Record] = {}  # by kind
        self.target = selection.resolve(settings.target)
        self.scalar_peer = self.target.isa.arch in SCALAR_ARCHES  # so nearly anything is worth taking
        self.listens = True  # the function mode is turned on for the module's own code ...
        self.settled = self.scalar_peer  # ... and that is no longer in question
        self.ready: Any = None  # see leaves.py
        self._thread_counts: dict[int, int] = {}  # ours, by PyTorch's

    def record(self, kind: str) -> Record:
        return self.records.get(kind) or self.records.setdefault(kind, Record())

    def note(self, kind: str, multiply_adds: int = 0) -> None:
        """Kernels have run an operation that has no packed weights."""
        record = self.record(kind)
        if not record.ran:
            record.what, record.ran = kind, True
        record.taken += multiply_adds

    def threads(self) -> int:
        """PyTorch's count for the calling thread, within what was available when the site first met it."""
        wanted = torch.get_num_threads()
        known = self._thread_counts
        return known.get(wanted) or known.setdefault(wanted, min(wanted, cpus.available()))

    def options(self) -> dict[str, Any]:
        """For a public function, which then raises rather than let NumPy do the work."""
        return {"threads": self.threads(), "target": self.settings.target, "impl": "jit"}

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.name, self.settings, self.usage, self.holds_released)


def describe(*parts: object) -> str:
    return ", ".join(str(part).removeprefix("torch.") for part in parts if part)


def site_of(module: nn.Module) -> Site | None:
    return vars(module).get(SITE)


Inputs = tuple[Sequence[Any], Sequence[Site]]  # values, and the site that packs each if it is a parameter
NO_INPUTS: Inputs = (), ()


class _Running(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, Site]] = []  # of offloaded modules, the outermost first
        self.inputs: Inputs = NO_INPUTS  # of a compiled graph
        self.listening = False  # the function mode is on
        self.census: dict[int, list[Tensor] | None] | None = None  # see writes.py


running = _Running()
