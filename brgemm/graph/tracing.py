"""Records what a function does with values, as a graph."""

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays, tensors
from brgemm.arrays import Array
from brgemm.errors import TraceError
from brgemm.graph.checking import AnyOperation, Shared, literal
from brgemm.graph.values import Value
from brgemm.graph.views import Strided
from brgemm.primitives.attention.cache import KVCache
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.recording import Recorder
from brgemm.primitives.rows.copy import Copy
from brgemm.strides import Sizes


@dataclass(eq=False, slots=True)
class Node:
    operation: AnyOperation
    given: tuple[Any, ...]  # as for `Operation.run`, with values in place of arrays
    result: Value  # which is `given[0]`, if there is one
    labels: tuple[str, ...] = ()  # a front end's names for it, and for the later nodes ...
    fused: tuple[str, ...] = ()  # ... whose work it has taken over
    apart: str = ""  # why it did not go into the product before it


class Limit(NamedTuple):
    """The arguments of `KVCache.position`, with the tokens counted from the start of the call."""

    tokens: int
    limit: int
    what: str


@dataclass
class CacheUse:
    storage: Value
    tokens: int = 0  # that a call appends
    tightest: Limit | None = None


@dataclass
class Graph:
    """A call's arrays are its results, its caches' storage, its arguments and `positions`, in that order."""

    positions: Value  # lengths of caches, each at some point of the call
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    caches: list[CacheUse] = field(default_factory=list)  # the arguments first
    arguments: list[Value] = field(default_factory=list)
    position_of: list[tuple[int, int]] = field(default_factory=list)  # each one's cache, and tokens so far
    constants: dict[Value, Array] = field(default_factory=dict)  # arrays that the function closes over ...
    own_caches: list[KVCache] = field(default_factory=list)  # ... and caches ...
    tensors: list[tuple[Any, int]] = field(default_factory=list)  # ... and tensors, with their addresses
    packed: list[tuple[Array, int]] = field(default_factory=list)  # see `Trace.finish`, with their checksums

    def is_stale(self) -> bool:
        has_moved = any(tensor.data_ptr() != address for tensor, address in self.tensors)
        return has_moved or any(_checksum(array) != checksum for array, checksum in self.packed)

    @property
    def written(self) -> list[Value]:
        return [*self.results, *(use.storage for use in self.caches)]


class Trace(Recorder):
    """`options` are those of a value's own operators."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.labels: tuple[str, ...] = ()
        self.joined: dict[tuple[int, ...], tuple[Value, list[Value]]] = {}  # by the axis and the parts' ids
        self.graph = Graph(positions=Value(self, (1,), np.dtype(np.int64)))
        self._known: dict[int, tuple[object, Value]] = {}  # arrays, by id
        self._cache_numbers: dict[int, tuple[KVCache, int]] = {}  # by id
        self._positions: dict[tuple[int, int], Value] = {}
        self._results = Shared(self._result_of)
        self._new_layers: list[tuple[weakref.ref[object], Array]] = []  # with each array that they copied

    def argument(self, array: Array) -> Value:
        self.graph.arguments.append(Value(self, array.shape, array.dtype))
        return self.graph.arguments[-1]

    def cache_argument(self, cache: KVCache) -> KVCache:
        """A stand-in, which the function can tell from the same cache closed over."""
        stand_in = object.__new__(type(cache))
        storage = self._new_storage(cache)
        # With a value for its length too, any use after the trace is refused.
        vars(stand_in).update(vars(cache), storage=storage, _length=storage)
        self._cache_numbers[id(stand_in)] = stand_in, len(self.graph.caches) - 1
        return stand_in

    def cache_number(self, cache: KVCache) -> int:
        if id(cache) not in self._cache_numbers:
            storage = cache.storage
            if isinstance(storage, Value):
                storage.current()  # raises, since it is another trace's
            self._known[id(storage)] = storage, self._new_storage(cache)
            self._cache_numbers[id(cache)] = cache, len(self.graph.caches) - 1
            self.graph.own_caches.append(cache)
        return self._cache_numbers[id(cache)][1]

    def _new_storage(self, cache: KVCache) -> Value:
        self.graph.caches.append(CacheUse(Value(self, cache.storage.shape, cache.storage.dtype)))
        return self.graph.caches[-1].storage

    def result(self, array: Any) -> int:
        """Makes it one of the program's results, and gives its number."""
        value = self.value_of(array)
        self.graph.results.append(Value(self, value.shape, value.dtype.newbyteorder("=")))
        self.write(value, self.graph.results[-1])
        return len(self.graph.results) - 1

    def value_of(self, array: Any) -> Value:
        if isinstance(array, Value):
            return array.current()
        if id(array) not in self._known:
            view = arrays.view("an array that the function closes over", array)
            value = Value(self, view.shape, view.dtype)
            self.graph.constants[value] = view
            self._known[id(array)] = array, value
            if tensors.torch_of(array):
                if array.is_neg() or array.is_conj():
                    raise TraceError.here("a lazily negated or conjugated tensor cannot be read in place")
                self.graph.tensors.append((array, array.data_ptr()))
        return self._known[id(array)][1]

    def write(self, part: Value, destination: Value) -> None:
        self.graph.nodes.append(Node(Copy(self.options), (destination, part), destination, self.labels))

    def record(self, operation: AnyOperation, given: tuple[Any, ...]) -> Value:
        given = tuple([x if x is None or not is_array(x) else self.value_of(x) for x in given])
        out = given[0]
        if out is not None and not any(out is use.storage for use in self.graph.caches):
            raise TraceError.here("a program's operations take no out=: use their results")
        keys = [x if x is None else (x.shape, x.dtype) if type(x) is Value else literal(x) for x in given]
        shape, dtype = self._results.get(operation, given, keys)
        result = Value(self, shape, dtype, computed=True) if out is None else out
        self.graph.nodes.append(Node(operation, given, result, self.labels))
        return result

    def _result_of(
        self, operation: AnyOperation, given: Sequence[Any], _: bool
    ) -> tuple[Sizes, np.dtype[Any]]:
        call = operation.check(*[self._stand_in(x) if isinstance(x, Value) else x for x in given])
        return call.shape, call.dtype

    def _stand_in(self, value: Value) -> Array:
        constants = self.graph.constants
        return constants[value] if value in constants else np.zeros(value.shape, value.dtype)

    def position(self, cache: KVCache, tokens: int, limit: int, what: str) -> Value:
        graph = self.graph
        number = self.cache_number(cache)
        use = graph.caches[number]
        wanted = Limit(use.tokens + tokens, limit, what)
        if use.tightest is None or limit - wanted.tokens < use.tightest.limit - use.tightest.tokens:
            use.tightest = wanted
        moment = number, use.tokens
        if moment not in self._positions:
            element = Strided(shape=(1,), axes=(0,), steps=(1,), start=(len(graph.position_of),))
            self._positions[moment] = graph.positions.seen(element)
            graph.position_of.append(moment)
        return self._positions[moment]

    def advance(self, cache: KVCache, tokens: int) -> None:
        self.graph.caches[self.cache_number(cache)].tokens += tokens

    def new_layer(self, layer: object, sources: tuple[object, ...]) -> None:
        self._new_layers += [(weakref.ref(layer), arrays.view("wei", x)) for x in sources if is_array(x)]

    def finish(self) -> None:
        """A layer that the function has not kept would be made anew by each call, and so would see writes."""
        self.graph.packed = [(x, _checksum(x)) for layer, x in self._new_layers if layer() is None]
        self._new_layers = []


def _checksum(array: Array) -> int:
    return zlib.crc32(array.tobytes())


def label(*names: str) -> None:
    """Lets a front end find the next operations in an explanation. Outside a trace it does nothing."""
    if isinstance(trace := recording.thread.recorder, Trace):
        trace.labels = names


def is_array(item: object) -> bool:
    """Whether it has memory that could change, as numbers have not. Or it stands for such."""
    if isinstance(item, _ARRAYS):
        return True
    return not isinstance(item, np.generic) and any(hasattr(item, x) for x in _PROTOCOLS)


_ARRAYS = Value, np.ndarray, memoryview
_PROTOCOLS = "__dlpack__", "__array__", "__array_interface__"
