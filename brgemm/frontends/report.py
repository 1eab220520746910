"""What was taken over from a model, what was fused, and what was left."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SCREEN_LINES = 23  # with the line of totals, a terminal's 24
NAME_WIDTH = 60


@dataclass(frozen=True)
class Taken:
    """A layer that runs on generated kernels."""

    name: str
    what: str


@dataclass(frozen=True)
class Fusion:
    """Work that is done in one pass with a layer's own."""

    name: str
    what: str


@dataclass(frozen=True)
class Left:
    """A layer that the framework still runs."""

    name: str
    reason: str


@dataclass(frozen=True)
class Unfused:
    """Work that follows a layer, but has a pass of its own."""

    name: str
    reason: str


@dataclass(frozen=True)
class Cut:
    """Nodes that the framework runs in one go, between our programs. It has its first one's name."""

    name: str
    what: str


@dataclass(frozen=True, repr=False)
class Report:
    """Prints on one screen, with like rows on one line. The attributes hold every row."""

    taken: tuple[Taken, ...] = ()
    fusions: tuple[Fusion, ...] = ()
    left: tuple[Left, ...] = ()
    nbytes: int = 0  # the packed weights, held on top of whatever the framework holds
    share: float | None = field(default=None, compare=False)  # how much was taken, from 0 to 1, if known
    share_of: str = field(default="weights", compare=False)  # or "multiply-adds", once calls were counted
    unfused: tuple[Unfused, ...] = ()
    cuts: tuple[Cut, ...] = ()
    time_in_cuts: float | None = field(default=None, compare=False)  # their share of all runs so far
    time_left: float | None = field(default=None, compare=False)  # the part of the calls' time not taken

    def __repr__(self) -> str:
        rows = [
            *(_Row("taken", row.name, row.what) for row in self.taken),
            *(_Row("fused", row.name, row.what) for row in self.fusions),
            *(_Row("left", row.name, row.reason) for row in self.left),
            *(_Row("cut", row.name, row.what) for row in self.cuts),
            *(_Row("apart", row.name, row.reason) for row in self.unfused),
        ]
        total = (
            f"{len(self.taken)} taken, {len(self.fusions)} fused, {len(self.left)} left; "
            f"{self.nbytes / 1e6:.1f} MB of packed weights"
        )
        if self.share is not None:
            # Rounded down, so that 100% means all.
            total += f"; {math.floor(self.share * 1000) / 10:g}% of the {self.share_of} taken"
        if self.cuts:
            total += f"; {len(self.cuts)} cut{'s' * (len(self.cuts) > 1)}"
        if self.time_in_cuts is not None:
            total += f", with {math.ceil(self.time_in_cuts * 100)}% of the time"
        if self.time_left is not None:
            total += f"; {self.time_left:.0%} of the time spent elsewhere"
        return "\n".join([*_table(rows), total])


class _Row(NamedTuple):
    kind: str
    name: str
    text: str


def _without_numbers(text: str) -> str:
    return re.sub(r"(?<![A-Za-z\d])\d+", "*", text)


# Ever looser ideas of which rows are alike. The first that fits the screen is used.
_LIKENESSES: tuple[Callable[[_Row], Hashable], ...] = (
    lambda row: (row.kind, _without_numbers(row.name), row.text),
    lambda row: (row.kind, _without_numbers(row.name), _without_numbers(row.text)),
    lambda row: (row.kind, row.text),
    lambda row: (row.kind, _without_numbers(row.text)),
)


def _table(rows: Sequence[_Row]) -> list[str]:
    for likeness in _LIKENESSES:
        groups: dict[Hashable, list[_Row]] = {}
        for row in rows:
            groups.setdefault(likeness(row), []).append(row)
        if len(groups) <= SCREEN_LINES:
            break
    lines = [_merge(group) for group in groups.values()]
    width = max((len(line.name) for line in lines), default=0)
    table = [f"{line.kind:5}  {line.name:{width}}  {line.text}" for line in lines]
    if len(table) > SCREEN_LINES:
        table[SCREEN_LINES - 1 :] = ["...    the rest are in .taken, .fusions, .left, .cuts and .unfused"]
    return table


def _merge(group: Sequence[_Row]) -> _Row:
    """One row that stands for all of these."""
    name = _pattern([row.name for row in group])
    if len(name) > NAME_WIDTH:
        name = "..." + name[3 - NAME_WIDTH :]
    count = f" (x{len(group)})" if len(group) > 1 else ""
    return _Row(group[0].kind, name + count, _pattern([row.text for row in group]))


def _pattern(texts: Sequence[str]) -> str:
    """The words that the texts share, with a star wherever they differ."""
    split = [re.findall(r"[A-Za-z]+\d*|\d+|.", text) for text in texts]
    forwards = [words[0] if len(set(words)) == 1 else "*" for words in zip(*split, strict=False)]
    if len({len(words) for words in split}) == 1:
        return "".join(forwards)
    start = [*forwards, "*"].index("*")
    ends = zip(*(reversed(words[start:]) for words in split), strict=False)
    backwards = [*(words[0] if len(set(words)) == 1 else "*" for words in ends), "*"]
    return "".join([*forwards[:start], *reversed(backwards[: backwards.index("*") + 1])])
