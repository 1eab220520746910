"""What was taken over from a model, what was fused, and what was left."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Taken:
    """A layer that runs on generated kernels."""

    name: str
    what: str


@dataclass(frozen=True)
class Fusion:
    """Work that a layer's kernel does on its way out."""

    name: str
    what: str


@dataclass(frozen=True)
class Left:
    """A layer that the framework still runs."""

    name: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    taken: tuple[Taken, ...] = ()
    fusions: tuple[Fusion, ...] = ()
    left: tuple[Left, ...] = ()
    nbytes: int = 0  # the packed weights, held on top of whatever the framework holds

    def __repr__(self) -> str:
        rows = [
            *(("taken", row.name, row.what) for row in self.taken),
            *(("fused", row.name, row.what) for row in self.fusions),
            *(("left", row.name, row.reason) for row in self.left),
        ]
        width = max((len(name) for _, name, _ in rows), default=0)
        total = (
            f"{len(self.taken)} taken, {len(self.fusions)} fused, {len(self.left)} left; "
            f"{self.nbytes / 1e6:.1f} MB of packed weights"
        )
        return "\n".join([*(f"{kind:5}  {name:{width}}  {text}" for kind, name, text in rows), total])
