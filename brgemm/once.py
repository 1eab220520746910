"""Work that a process does once: importing, compiling, loading code and starting workers.

All of it happens under one lock, which a fork waits for. So a child never inherits such work half done,
with a module's or LLVM's lock held by a thread that it does not have.
"""

import ctypes
import importlib
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")
AMPLE_STACK = 1 << 20  # for LLVM, and for the deepest chain of imports
ATTRIBUTE_WORDS = 16  # more than any pthread_attr_t

LOCK = threading.RLock()
# What a fork does while it holds LOCK. A module that loads late adds to these lists, since a hook that is
# registered while another thread forks would have only its second half run.
BEFORE_FORK: list[Callable[[], object]] = []
IN_CHILD: list[Callable[[], object]] = []

_libc = ctypes.CDLL(None)
_this_thread = threading.local()
_imported: dict[str, ModuleType] = {}  # unlike those in sys.modules, these are known to be whole


def locked(work: Callable[[], T]) -> T:
    """Do the work under LOCK. If this thread's stack is small, another thread does it meanwhile."""
    if _stack_bytes() >= AMPLE_STACK:
        with LOCK:
            return work()
    outcome: Future[T] = Future()

    def stand_in() -> None:
        try:
            with LOCK:
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with LOCK:
        usual = threading.stack_size(8 * AMPLE_STACK)
        try:
            (thread := threading.Thread(target=stand_in, name="brgemm")).start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return outcome.result()


def module(name: str) -> ModuleType:
    """Import a module during a call."""
    if name not in _imported or _imported[name] is not sys.modules.get(name):
        _imported[name] = locked(lambda: importlib.import_module(name))
    return _imported[name]


def _stack_bytes() -> int:
    if not hasattr(_this_thread, "stack"):  # asking reads a long file, on the main thread
        attributes = (ctypes.c_uint64 * ATTRIBUTE_WORDS)()
        size = ctypes.c_size_t(AMPLE_STACK)
        if not _libc.pthread_getattr_np(ctypes.c_void_p(threading.get_ident()), attributes):
            _libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            _libc.pthread_attr_destroy(attributes)
        _this_thread.stack = size.value
    return int(_this_thread.stack)


def _before_fork() -> None:
    LOCK.acquire()
    for hook in BEFORE_FORK:
        hook()


def _in_child() -> None:
    for hook in IN_CHILD:
        hook()
    LOCK.release()


# Later hooks run first. That of `logging` must come second, as a thread that holds LOCK may need its lock.
os.register_at_fork(before=_before_fork, after_in_parent=LOCK.release, after_in_child=_in_child)
