"""What `offload` keeps for each module: its settings, and who ran its operations."""

import threading
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from brgemm.runtime import selection

SCALAR_ARCHES = ("riscv64",)  # for which PyTorch has no vector code
FASTER = "PyTorch is as fast on this target"
FUSION = "fusion"  # how the kind of such a record begins


class Declined(Exception):
    """This call is for PyTorch. The message says why."""


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    quantize: str | None = None
    compute: str | None = None


@dataclass(slots=True)
class Record:
    """One kind of operation in one module."""

    what: str = ""  # set once kernels are ready for it, or have run it
    reason: str = ""  # why PyTorch last had to run it, or will have to
    weights: int = 0  # how many it multiplies by
    ran: bool = False  # on kernels
    absorbed: bool = False  # a product does it on the way out, so it may never run by itself
    taken: int = 0  # multiply-adds, on kernels ...
    left: int = 0  # ... and in PyTorch
    nbytes: dict[object, int] = field(default_factory=dict)  # of each packed weight


class Site:
    """A copy or a pickle of a site keeps its name and settings, and starts afresh in all else."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.records: dict[str, Record] = {}  # by kind
        self.runners: dict[object, Any] = {}  # by the input's type. See programs.py
        self.thread_counts: dict[int, int] = {}  # ours, by PyTorch's
        self.called = False
        self.target = selection.resolve(settings.target)
        self.scalar_peer = self.target.isa.arch in SCALAR_ARCHES  # so nearly anything is worth taking
        self.listens = True  # the function mode is turned on for the module's own code ...
        self.settled = self.scalar_peer  # ... and that is no longer in question

    def record(self, kind: str) -> Record:
        return self.records.get(kind) or self.records.setdefault(kind, Record())

    def note(self, kind: str, multiply_adds: int = 0) -> None:
        """Kernels have run an operation that has no packed weights."""
        record = self.record(kind)
        if not record.ran:
            record.what, record.ran = kind, True
        record.taken += multiply_adds

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.name, self.settings)


def describe(*parts: object) -> str:
    return ", ".join(str(part).removeprefix("torch.") for part in parts if part)


def site_of(module: nn.Module) -> Site | None:
    site: Site | None = vars(module).get("_brgemm_site")
    return site


class _Running(threading.local):
    """The offloaded modules that this thread is inside."""

    def __init__(self) -> None:
        self.modules: list[Any] = []  # the outermost first
        self.intercepting = False  # the function mode is on


running = _Running()
