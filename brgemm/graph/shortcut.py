"""A repeated call of a program, as a script. It leaves to Python all that would raise or be traced again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from brgemm.graph.arguments import PLAIN_TYPES
from brgemm.graph.closure import UNBOUND, Closure
from brgemm.graph.tracing import CacheUse, Graph, is_array
from brgemm.graph.values import Value
from brgemm.isa.records import WORD
from brgemm.primitives.attention.cache import KVCache
from brgemm.runtime.interpreter import ENVIRONMENT, NEW_LIKE_ARRAY
from brgemm.runtime.lookup import ALIGNED, LETTERS, LETTERS_OFFSET, TYPE_OFFSET, NumpyArray
from brgemm.runtime.operands import letters_of
from brgemm.runtime.script_writer import C_INT, Answer, ScriptWriter
from brgemm.runtime.sequence import FIRST_ARRAY
from brgemm.strides import Sizes, dense

Shortcut = Callable[[Any], Any]  # from (arguments, keywords) to a call's outputs, or to None
HEAD = object.__basicsize__  # a sequence's length follows it, and so does what a cell holds
SIGN = -(2**63)
TARGET_KEY = b"BRGEMM_TARGET"


def no_shortcut(_: Any) -> None:
    return None


class CallWriter:
    """Writes what `Program` and `Executable` do round a call's steps."""

    def __init__(self, script: ScriptWriter, graph: Graph) -> None:
        self._script = script
        self._graph = graph
        self._bases = {x: number for number, x in enumerate([*graph.written, *graph.arguments], FIRST_ARRAY)}
        self._arrays: list[Answer] = []
        self._allocated = graph.results
        self._caches: list[tuple[Answer | int, KVCache]] = []
        self._new_lengths: list[Answer] = []

    def check(self, given: Any, strides: Sequence[Sizes], closure: Closure) -> bool:
        """That a call is like the `given` one. False if a script cannot tell.

        A front end may give the results' arrays too, after the arguments.
        """
        script, graph = self._script, self._graph
        target = ENVIRONMENT, TARGET_KEY, ENVIRONMENT.get(TARGET_KEY, UNBOUND)
        for namespace, name, meaning in [target, *closure.names]:
            expected = 0 if meaning is UNBOUND else script.constant(meaning)
            script.call("PyDict_GetItem", *map(script.constant, (namespace, name)), expected=expected)
        for cell, meaning in closure.cells:
            script.load(script.constant(cell) + HEAD, expected=script.constant(meaning))
        if graph.tensors or graph.packed or not self._read(script.given, given):
            return False
        if len(self._arrays) > len(graph.arguments):
            self._allocated = []
            strides = [*strides, *(dense(x.shape, x.dtype.itemsize) for x in graph.results)]
        for array, value, steps in zip(
            self._arrays, [*graph.arguments, *graph.results], strides, strict=False
        ):
            self._bind(array, value, steps)
        self._caches += [(script.constant(cache), cache) for cache in graph.own_caches]
        lengths = [self._bind_cache(*x, use) for x, use in zip(self._caches, graph.caches, strict=True)]
        if len(lengths) > 1:
            distinct = script.call("PySet_New", 0, owned=True)
            for cache, _ in self._caches:
                script.call("PySet_Add", distinct, cache, expected=0, mask=C_INT)
            script.call("PySet_Size", distinct, expected=len(lengths))
        if positions := [script.value(lengths[cache] + tokens) for cache, tokens in graph.position_of]:
            script.value(script.address(positions[0]), into=FIRST_ARRAY + len(self._bases))
        return all(x.dtype in PLAIN_TYPES for x in graph.results)

    def _read(self, found: Answer, item: Any) -> bool:
        """As `Arguments` does. The script holds each item, since another thread may change a list."""
        script = self._script
        kind = type(item)
        if kind is np.ndarray:
            self._arrays.append(found)
            return item.dtype in PLAIN_TYPES and item.flags.aligned
        if kind not in (list, tuple, dict, KVCache):
            script.value(found, expected=script.constant(item))
            return item is None or kind in (bool, int, float, str) or _is_plain_object(item)
        script.load(found + HEAD + TYPE_OFFSET, expected=id(kind))
        if kind is KVCache:
            self._caches.append((found, item))
            return True
        script.load(found + HEAD, expected=len(item))
        if kind is dict:
            parts = {"PyDict_Keys": item, "PyDict_Values": item.values()} if item else {}
            return all(self._read(script.call(x, found, owned=True), list(y)) for x, y in parts.items())
        return all(
            self._read(script.call("PySequence_GetItem", found, index, owned=True), x)
            for index, x in enumerate(item)
        )

    def _bind(self, array: Answer, value: Value, strides: Sizes) -> None:
        script = self._script
        script.load(array + HEAD + TYPE_OFFSET, expected=id(np.ndarray))
        script.load(_field(array, "ndim"), expected=value.ndim, mask=C_INT)
        script.load(_field(array, "flags"), expected=ALIGNED, mask=ALIGNED)
        letters = script.load(_field(array, "dtype")) + HEAD + LETTERS_OFFSET
        script.load(letters, expected=letters_of(value.dtype), mask=LETTERS)
        for name, sizes in (("sizes", value.shape), ("strides", strides)):
            start = script.load(_field(array, name))
            for axis, size in enumerate(sizes):
                script.load(start + axis * WORD, expected=size)
        script.load(_field(array, "data"), into=self._bases[value])

    def _bind_cache(self, cache: Answer | int, sample: KVCache, use: CacheUse) -> Answer:
        """Gives its length."""
        script = self._script
        storage = use.storage

        def attribute(name: str) -> Answer:
            return script.call("PyObject_GetAttr", cache, script.constant(name), owned=True)

        self._bind(attribute("storage"), storage, dense(storage.shape, storage.dtype.itemsize))
        for name in ("depth", "capacity"):
            script.call("PyLong_AsLongLong", attribute(name), expected=getattr(sample, name))
        length = script.call("PyLong_AsLongLong", attribute("_length"), expected=0, mask=SIGN)
        if use.tightest:
            script.value(length + (use.tightest.tokens - use.tightest.limit - 1), expected=SIGN, mask=SIGN)
        self._new_lengths.append(script.call("PyLong_FromLongLong", length + use.tokens, owned=True))
        return length

    def allocate(self) -> Answer:
        """Gives the list of outputs."""
        script = self._script
        outputs = script.call("PyList_New", 0, owned=True)
        results = []
        for value in self._allocated:
            like = script.constant(np.broadcast_to(np.zeros((), value.dtype), value.shape))
            results.append(script.call(NEW_LIKE_ARRAY, like, owned=True))
            script.load(_field(results[-1], "data"), into=self._bases[value])
        for output in [*results, *(cache for cache, _ in reversed(self._caches))]:
            script.call("PyList_Append", outputs, output, expected=0, mask=C_INT)
        return outputs

    def grow_caches(self) -> None:
        for (cache, _), length in zip(self._caches, self._new_lengths, strict=True):
            self._script.call("PyObject_SetAttr", cache, self._script.constant("_length"), length)


def _field(array: Answer, name: str) -> Answer:
    return array + HEAD + NumpyArray.offset(name)


def _is_plain_object(item: object) -> bool:
    """Whether it is a constant that equals only itself."""
    return type(item).__hash__ is object.__hash__ and not is_array(item) and not isinstance(item, KVCache)
