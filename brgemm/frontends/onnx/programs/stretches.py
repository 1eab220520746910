"""A stretch is calls that one program can stand for. It keeps a program for the shapes that come again.

Building one costs as much as dozens of walks, so other shapes are walked. If only some shapes keep changing,
as a past does while it grows, the calls that they reach are walked, and those between are stretches again.
"""

import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from brgemm import log
from brgemm.errors import BrgemmError
from brgemm.frontends.onnx.programs.built import Built
from brgemm.frontends.onnx.walk import Call, Kind, Tally, Walk
from brgemm.graph.running import ExplainedStep
from brgemm.graph.tracing import label
from brgemm.primitives.common.options import Options
from brgemm.runtime import cpus
from brgemm.tables import remember

MOST_PROGRAMS = 32  # of one stretch
MOST_SEEN = 512  # shapes that it has walked once
MOST_SPLITS = 8  # sets of inputs that change together
FREE_BUILDS = 16  # after which each must be earned ...
WALKS_A_BUILD = 32  # ... by so many walks, so that building never takes much longer than walking has
LEAST_KERNELS = 2  # in a stretch


@dataclass(frozen=True)
class Shared:
    """What a model's stretches have in common."""

    options: Options
    tally: Tally
    constants: dict[str, Any] = field(default_factory=dict)  # of one graph
    steps: dict[str, ExplainedStep] = field(default_factory=dict)  # each call's last, in the latest program


def joined(
    calls: Sequence[Call], writes: Collection[str], shared: Shared, apart: Collection[int] = ()
) -> list[Call]:
    """The same work, with one call for each stretch. The calls with a place in `apart` join none."""
    groups = list(_groups(calls, set(shared.constants), apart))
    live = set(writes)
    result = []
    for group, is_stretch in reversed(groups):
        if is_stretch and _kernels(group) >= LEAST_KERNELS:
            made = dict.fromkeys(name for call in group for name in call.writes)
            read = dict.fromkeys(name for call in group for name in call.reads)
            reads = tuple(name for name in read if name not in made and name not in shared.constants)
            wanted = tuple(name for name in made if name in live)
            result.append(Call("", Stretch(group, reads, wanted, shared).run, reads, wanted))
        else:
            result += reversed(group)
        live.update(name for call in group for name in call.reads)
    return result[::-1]


def _kernels(calls: Sequence[Call]) -> int:
    return sum(call.kind is Kind.KERNEL for call in calls)


def _groups(
    calls: Sequence[Call], known: set[str], apart: Collection[int]
) -> Iterator[tuple[list[Call], bool]]:
    """The calls in groups, each of which is a stretch or is not. `known` gains the values that shapes decide.

    A call that cannot be traced runs before the stretch under way if it needs none of its kernels, and
    otherwise after it. The stretch goes on until one of its kernels needs such a result.
    """
    before, stretch, after = list[Call](), list[Call](), list[Call]()
    computed = set[str]()  # the values that need the stretch's kernels ...
    free = set[str]()  # ... and its others
    late = set[str]()  # those of `after`
    for place, call in enumerate(calls):
        is_known = call.kind is Kind.SHAPE or (call.kind is not Kind.KERNEL and known.issuperset(call.reads))
        known.update(call.writes if is_known else ())
        traced = is_known or (call.kind is not Kind.PYTHON and known.issuperset(call.frozen))
        traced &= place not in apart
        if traced and call.kind in (Kind.KERNEL, Kind.PYTHON) and not late.isdisjoint(call.reads):
            yield from ((before, False), (stretch, True))
            before, stretch, after = after, [], []
            computed, free, late = set(), set(), set()
        if not late.isdisjoint(call.reads) or not (traced or computed.isdisjoint(call.reads)):
            after.append(call)
            late.update(call.writes)
        elif traced:
            stretch.append(call)
            is_computed = call.kind is Kind.KERNEL or not computed.isdisjoint(call.reads)
            (computed if is_computed else free).update(call.writes)
        else:
            before += [*_take_sources(stretch, free, call), call]
    yield from ((before, False), (stretch, True), (after, False))


def _take_sources(stretch: list[Call], free: set[str], reader: Call) -> list[Call]:
    """Removes and gives the calls that `reader` depends on. Their values leave `free`."""
    wanted = free.intersection(reader.reads)
    sources = []
    place = len(stretch)
    while wanted:
        place -= 1
        if not wanted.isdisjoint(stretch[place].writes):
            sources.append(source := stretch.pop(place))
            free.difference_update(source.writes)
            wanted = free.intersection([*wanted, *source.reads])
    return sources[::-1]


def _frozen(calls: Sequence[Call]) -> set[str]:
    """The values whose numbers a trace of these calls would read."""
    frozen = set[str]()
    for call in reversed(calls):
        passes_on = call.kind is Kind.VIEW and not frozen.isdisjoint(call.writes)
        frozen.update(call.reads if passes_on or call.kind is Kind.PYTHON else call.frozen)
    return frozen


class Stretch:
    def __init__(
        self, calls: list[Call], reads: Sequence[str], writes: Sequence[str], shared: Shared
    ) -> None:
        self._calls = calls
        self._reads = reads
        self._writes = writes
        self._shared = shared
        self._walk = self._walk_of(calls, shared.tally)
        self._frozen_names = _frozen(calls)
        self._frozen = [place for place, name in enumerate(reads) if name in self._frozen_names]
        self._programs: dict[Hashable, Built | None] = {}  # None where no program can be built
        self._latest: Built | None = None  # of the run before
        self._seen: dict[Hashable, None] = {}
        self._last: tuple[Hashable, ...] | None = None  # the key of the run before
        self._credit = FREE_BUILDS * WALKS_A_BUILD  # in walks
        # By which inputs changed: what each call's operands were like; after two such runs, the split.
        self._splits: dict[Hashable, list[Hashable] | Walk] = {}

    def _walk_of(self, calls: Sequence[Call], tally: Tally) -> Walk:
        return Walk(calls, self._reads, self._writes, self._shared.constants, tally)

    def run(self, *given: Any) -> Any:
        if (built := self._latest) and (results := built.again(given)) is not None:
            return results
        likeness: list[Hashable] = [(x.shape, x.strides) for x in given]
        for place in self._frozen:
            likeness[place] = given[place].shape, given[place].tobytes()
        key = *likeness, cpus.available(self._shared.options.threads)
        last, self._last = self._last, key
        self._latest = built = self._programs.get(key)
        if not built:
            changed = tuple(map(operator.ne, key, last or key))
            if key in self._programs or not self._is_due(key, changed):
                return self._without_program(given, key, changed)
            self._credit -= WALKS_A_BUILD
            built = remember(self._programs, key, self._build(given), MOST_PROGRAMS)
        results = built.run(given) if built else None
        return self._walk.run(*given) if results is None else results

    def _is_due(self, key: Hashable, changed: tuple[bool, ...]) -> bool:
        """Whether to build: for the first shapes, for those of the run before, and for others seen before."""
        if self._credit < WALKS_A_BUILD:
            return False
        is_split = self._splits.get(changed, self._walk) is not self._walk
        has_room = len(self._programs) < MOST_PROGRAMS
        return not any(changed) or (key in self._seen and has_room and not is_split)

    def _without_program(self, given: tuple[Any, ...], key: Hashable, changed: tuple[bool, ...]) -> Any:
        remember(self._seen, key, None, MOST_SEEN)
        self._credit = min(self._credit + 1, FREE_BUILDS * WALKS_A_BUILD)
        if all(changed[:-1]) or not any(changed):
            return self._walk.run(*given)
        earlier = self._splits.get(changed)
        if isinstance(earlier, Walk):
            return earlier.run(*given)
        if earlier is None and len(self._splits) >= MOST_SPLITS:
            return self._walk.run(*given)
        operands: list[Hashable] = []
        watched = [call._replace(run=partial(self._watched, call, operands)) for call in self._calls]
        results = self._walk_of(watched, self._shared.tally).run(*given)
        self._splits[changed] = self._split(earlier, operands) if earlier else operands
        return results

    def _watched(self, call: Call, seen: list[Hashable], *operands: Any) -> Any:
        named = ((name, x) for name, x in zip(call.reads, operands, strict=True) if name)
        varying = ((name, x) for name, x in named if name not in self._shared.constants)
        seen.append(
            tuple((x.shape, x.tobytes() if name in self._frozen_names else x.strides) for name, x in varying)
        )
        return call.run(*operands)

    def _split(self, earlier: list[Hashable], later: list[Hashable]) -> Walk:
        """With the calls whose operands differed apart, unless those are most of the kernels."""
        apart = {place for place, differs in enumerate(map(operator.ne, earlier, later)) if differs}
        if not apart or 2 * _kernels([self._calls[place] for place in apart]) > _kernels(self._calls):
            return self._walk
        return self._walk_of(joined(self._calls, self._writes, self._shared, apart), self._shared.tally)

    def _build(self, given: tuple[Any, ...]) -> Built | None:
        counted = Tally()
        walk = self._walk_of([call._replace(run=partial(_labelled, call)) for call in self._calls], counted)
        try:
            built = Built(walk, counted, given, self._frozen, self._shared.options, self._shared.tally)
        # A walk may still have an answer, as for a chain of a thousand views, or else it says what is wrong.
        except (BrgemmError, RecursionError) as error:
            log.info("no program runs the nodes from %s, for these shapes: %s", self._calls[0].name, error)
            return None
        self._shared.steps.update((step.labels[0], step) for step in built.steps() if step.labels)
        return built


def _labelled(call: Call, *operands: Any) -> Any:
    label(call.name)
    return call.run(*operands)
