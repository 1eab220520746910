"""The report of an offloaded model, which follows the model's calls."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from brgemm.frontends.report import Fusion, Left, Report, Taken
from brgemm.frontends.torch.sites import FUSION, Site


def _live(name: str) -> Any:
    return property(lambda self: getattr(self.snapshot(), name))


class LiveReport(Report):
    """Before the model's first call, `taken` lists what is ready. From then on it lists what has run."""

    _sites: Sequence[Site]
    _counted: bool
    taken, fusions, left, nbytes, share, share_of = (_live(field.name) for field in fields(Report))

    def __init__(self, sites: Sequence[Site], *, counted: bool) -> None:
        """`counted` says that the function mode sees every call, so that multiply-adds can be counted."""
        vars(self).update(_sites=sites, _counted=counted)

    def snapshot(self) -> Report:
        """The report as it stands now."""
        called = any(site.called for site in self._sites)
        taken, fusions, left, records = [], [], [], []
        for site in self._sites:
            for kind, record in list(site.records.items()):  # another thread may be adding to them
                records.append(record)
                if kind.startswith(FUSION):
                    fusions += [Fusion(site.name, record.what)] if record.ran or not called else []
                elif record.ran or (record.what and not called and not record.absorbed):
                    taken.append(Taken(site.name, record.what))
                elif record.reason:
                    left.append(Left(site.name, record.reason))
                elif record.what and not record.absorbed:
                    left.append(Left(site.name, "it is ready, but has not run"))

        by_multiply_adds = called and self._counted
        if by_multiply_adds:
            part = sum(record.taken for record in records)
            whole = part + sum(record.left for record in records)
        else:
            part = sum(record.weights for record in records if record.ran or (record.what and not called))
            whole = sum(record.weights for record in records)
        return Report(
            taken=tuple(taken),
            fusions=tuple(fusions),
            left=tuple(left),
            nbytes=sum(sum(record.nbytes.values()) for record in records),
            share=part / whole if whole else None,
            share_of="multiply-adds" if by_multiply_adds else "weights",
        )

    def __repr__(self) -> str:
        return repr(self.snapshot())

    def __eq__(self, other: object) -> bool:
        return self.snapshot() == (other.snapshot() if isinstance(other, LiveReport) else other)

    def __hash__(self) -> int:
        return hash(self.snapshot())

    def __reduce__(self) -> tuple[Any, ...]:
        now = self.snapshot()
        return Report, tuple(getattr(now, field.name) for field in fields(now))
