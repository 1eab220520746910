"""While a program is traced, its thread's operations are recorded, and not run."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from brgemm.errors import TraceError
from brgemm.runtime.native import native

T = TypeVar("T")


class Recorder(ABC):
    @abstractmethod
    def record(self, operation: Any, given: tuple[Any, ...]) -> Any:
        """In place of `Operation.run`."""

    @abstractmethod
    def position(self, cache: Any, tokens: int, limit: int, what: str) -> Any:
        """In place of `KVCache.position`."""

    @abstractmethod
    def advance(self, cache: Any, tokens: int) -> None:
        """In place of `KVCache.advance`."""

    @abstractmethod
    def new_layer(self, layer: object, sources: tuple[object, ...]) -> None:
        """The function has made a layer, which copies its `sources`."""

    def during(self, function: Callable[[], T]) -> T:
        """Call the function with this as the thread's recorder, and with no shortcuts to go round it."""
        machine = native()
        try:
            thread.recorder = self
            machine.pause_shortcuts(True)
            return function()
        finally:
            thread.recorder = None
            machine.pause_shortcuts(False)


class _Thread(threading.local):
    recorder: Recorder | None = None


thread = _Thread()


def refuse(why: str) -> None:
    """Raise if this thread is tracing."""
    if thread.recorder:
        raise TraceError.here(why)


def note_new_layer(layer: object, *sources: object) -> None:
    """For a layer's constructor. A front end that packs while it traces watches its weights itself."""
    if thread.recorder and not sys._getframe(2).f_globals.get("__name__", "").startswith("brgemm."):
        thread.recorder.new_layer(layer, sources)
