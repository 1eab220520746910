"""Notices when a name that a function closes over is bound anew."""

import dis
import functools
import sys
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

# Their names are not watched.
LIBRARIES = {*sys.stdlib_module_names, "brgemm", "numpy", "torch"} - {"__main__"}
UNBOUND = object()  # the meaning of a global name that is built in, or is not bound yet


class Closure:
    """What the global and enclosing names mean now, in a function and in the others that it names."""

    def __init__(self, function: object) -> None:
        self.names: list[tuple[dict[str, Any], str, object]] = []  # with their namespaces and meanings
        self.cells: list[tuple[CellType, object]] = []
        pending = [function]
        seen = set()
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen.add(id(item))
                pending += self._follow(item)

    def _follow(self, item: Any) -> list[object]:
        """Watch a function's names. Gives what else may hold code that it runs."""
        if isinstance(item, MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, functools.partial):
            return [item.func, *item.args, *item.keywords.values()]
        if isinstance(item, list | tuple | dict):
            return [x for x in (item.values() if isinstance(item, dict) else item) if callable(x)]
        if not isinstance(item, FunctionType):
            classes = [x for x in type(item).__mro__ if not _is_library(x.__module__)]
            methods = [x for owner in classes for x in vars(owner).values() if callable(x)]
            return [*methods, vars(item).get("__wrapped__")] if hasattr(item, "__dict__") else [*methods]
        if _is_library(item.__globals__.get("__name__")):
            return [getattr(item, "__wrapped__", None)]
        namespace = item.__globals__
        names = [(namespace, name, namespace.get(name, UNBOUND)) for name in _global_names(item.__code__)]
        cells = []
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # an enclosing name that is not bound yet
                cells.append((cell, cell.cell_contents))
        self.names += names
        self.cells += cells
        return [meaning for *_, meaning in (*names, *cells)]

    def has_changed(self) -> bool:
        try:
            return any(cell.cell_contents is not meaning for cell, meaning in self.cells) or any(
                namespace.get(name, UNBOUND) is not meaning for namespace, name, meaning in self.names
            )
        except ValueError:  # one has been deleted
            return True


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    own = [x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return frozenset(own).union(*(_global_names(x) for x in code.co_consts if isinstance(x, CodeType)))
