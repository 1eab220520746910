"""The report of an offloaded model, which follows the model's calls."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from brgemm.frontends.report import Left, Report, Taken
from brgemm.frontends.torch.records import CONVOLUTION, PRODUCT, ROOT, Record, Site

LIVE = "taken", "left", "nbytes", "share", "share_of", "time_left"


def _live(name: str) -> Any:
    return property(lambda self: getattr(self.snapshot(), name))


class LiveReport(Report):
    """Before the model's first call, `taken` lists what is ready. From then on it lists what has run."""

    _sites: Sequence[Site]  # the root's first
    taken, left, nbytes, share, share_of, time_left = map(_live, LIVE)

    def __init__(self, sites: Sequence[Site]) -> None:
        vars(self)["_sites"] = sites

    def snapshot(self) -> Report:
        """The report as it stands now."""
        sites = self._sites
        usage = self._sites[0].usage
        called = bool(usage.seconds or usage.unseen or any(any(_multiply_adds(site)) for site in sites))
        taken = []
        nbytes = 0
        left = [Left(ROOT, usage.unseen)] if usage.unseen else []
        for site in sites:
            for record in list(site.records.values()):  # another thread may be adding to them
                nbytes += sum(record.nbytes.values())
                if record.ran or (record.what and not called):
                    taken.append(Taken(site.name, record.what))
                if record.declined or (called and record.what and not record.ran):
                    left.append(Left(site.name, record.declined or "it is ready, but has not run"))
            if site.foreseen and not any(x.what or x.declined for x in _by_weights(site)):
                left.append(Left(site.name, site.foreseen))

        # Elsewhere the function mode does not see every call, so multiply-adds cannot be counted.
        counted = called and sites[0].scalar_peer
        return Report(
            taken=tuple(taken),
            left=tuple(left),
            nbytes=nbytes,
            share=_share_of_multiply_adds(sites) if counted else _share_of_weights(sites, called),
            share_of="multiply-adds" if counted else "weights",
            time_left=max(0, 1 - usage.seconds_taken / usage.seconds) if usage.seconds else None,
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


def _by_weights(site: Site) -> list[Record]:
    return [site.records[kind] for kind in (PRODUCT, CONVOLUTION) if kind in site.records]


def _multiply_adds(site: Site) -> tuple[int, int]:
    """Those by the site's weights that were taken, and those that were left."""
    return sum(x.taken for x in _by_weights(site)), sum(x.left for x in _by_weights(site))


def _share_of_weights(sites: Sequence[Site], called: bool) -> float | None:
    """Weights that PyTorch has also multiplied by count in part."""
    part = 0.0
    whole = sum(site.weights for site in sites)
    for site in sites:
        taken, left = _multiply_adds(site)
        if taken:
            part += site.weights * taken / (taken + left)
        elif not called and any(record.what for record in _by_weights(site)):
            part += site.weights
    return part / whole if whole else None


def _share_of_multiply_adds(sites: Sequence[Site]) -> float | None:
    """Weights that no product was seen to use count as left, and as used as much as the others."""
    records = [record for site in sites for record in list(site.records.values())]
    taken = sum(record.taken for record in records)
    seen = taken + sum(record.left for record in records)
    weights = sum(site.weights for site in sites)
    unseen_weights = sum(site.weights for site in sites if not any(_multiply_adds(site)))
    if not seen:
        return 0.0 if weights else None
    return taken / seen * (1 - unseen_weights / weights if weights else 1)
