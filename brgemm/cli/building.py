"""Compiles every routine that some targets can need, on all CPUs. Bundles and the wheel are made of them."""

import operator
import signal
from collections import defaultdict
from collections.abc import Collection, Generator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from brgemm.cli.output import progress
from brgemm.errors import ExecutionError
from brgemm.isa import levels
from brgemm.isa.backend import Isa
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.primitives import inventory
from brgemm.runtime import cpus

MOST_PROCESSES = 16  # each holds its own LLVM
ORDERS_AT_ONCE = 8
Entry = tuple[str, bytes | None]  # a name, and its code


class Order(NamedTuple):
    """One routine, for the levels of one kind of core."""

    routine: Routine
    isas: list[Isa]  # poorest first
    present: set[str]  # the names of its entries that need no compiling


def entries(targets: Collection[Target], present: Collection[str] = ()) -> Generator[Entry, None, None]:
    """Each entry's name and code. The code is None for a name in `present`."""
    # Processes, since LLVM compiles under one lock. Ctrl-C is this process's to handle.
    pool = ProcessPoolExecutor(
        min(cpus.available(), MOST_PROCESSES),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        orders = _orders(_needs(pool, targets), present)
        results = pool.map(_build, orders, chunksize=ORDERS_AT_ONCE)
        for built in progress("compiling", iterable=results, total=len(orders)):
            yield from built
    except BrokenExecutor as error:
        raise ExecutionError("a compiling process died; run the command again to carry on") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _needs(pool: Executor, targets: Collection[Target]) -> dict[Routine, set[Isa]]:
    """The levels at which each routine may be called."""
    listings = []
    served = []  # for each listing, the levels that it is for
    for target in targets:
        isas = levels.stored(target.isa)
        poorer = None
        for position, isa in enumerate(isas):
            richer = replace(target, isa=isa)
            for listing in inventory.listings(richer, poorer):
                listings.append(listing)
                served.append(isas[position:])
            poorer = richer
    needs = defaultdict(set)
    lists = progress("listing", iterable=pool.map(operator.call, listings), total=len(listings))
    for routines, isas in zip(lists, served, strict=True):
        for routine in routines:
            needs[routine].update(isas)
    return needs


def _orders(needs: dict[Routine, set[Isa]], present: Collection[str]) -> list[Order]:
    """In a fixed order, in which like code is close together."""
    orders = []
    for routine in sorted(needs, key=repr):
        for top in sorted({levels.stored(isa)[-1] for isa in needs[routine]}, key=str):
            isas = [isa for isa in reversed(levels.runnable(top)) if isa in needs[routine]]
            names = (cache.entry_name(routine, isa) for isa in isas)
            orders.append(Order(routine, isas, {name for name in names if name in present}))
    return orders


def _build(order: Order) -> list[Entry]:
    """A level is left out if its IR is that of the one before, whose code it can run."""
    built = []
    previous = None
    for isa in order.isas:
        text = order.routine.emit(isa).text("", "")
        name = cache.entry_name(order.routine, isa)
        if text != previous:
            built.append((name, None if name in order.present else cache.build(order.routine, isa)))
        previous = text
    return built
