"""Runs the cuts in ONNX Runtime, on at most one pool of threads and one arena however many there are.

A session always has its own. So if ONNX Runtime is to have the threads, the heavy cuts share a session. The
others get sessions with neither: one each for the longest few, and one for the rest.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto

from brgemm import log
from brgemm.arrays import Array
from brgemm.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.ort import joining, options
from brgemm.frontends.onnx.ort.cuts import PRODUCTS, Cut, Run
from brgemm.frontends.onnx.ort.joining import Ports
from brgemm.frontends.onnx.reading import stock
from brgemm.frontends.onnx.reading.graph import Graph, ancestors
from brgemm.frontends.onnx.reading.model import NUMERIC, Model
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import RUN_OPTIONS
from brgemm.runtime import cpus

MOST_ALONE = 8  # light cuts. A session takes 0.6 MB, but joining one doubles the cost of a short run
# Words in the names of the operators that do much work for each element.
HEAVY = (*PRODUCTS, "Pool", "Resize", "Sample", "Norm", "FT", "LRN", "RoiAlign", "TopK", "Tree", "SVM")


class Sessions:
    """Opens a graph's sessions. `given` is the caller's SessionOptions, or None."""

    def __init__(self, graph: Graph, given: Any, threads: int) -> None:
        self._graph = graph
        self._threads = threads
        self._options = given and options.copy(given, threads=1)

    def open(self, cuts: Sequence[Cut]) -> dict[Cut, Run]:
        longest_first = sorted(cuts, key=lambda cut: -len(cut.nodes))
        heavy = [cut for cut in longest_first if self._threads > 1 and any(map(self._is_heavy, cut.nodes))]
        pooled = self._joinable(heavy) or heavy[:1]
        light = [cut for cut in longest_first if cut not in pooled]
        runs = self._together(pooled, self._threads)
        runs |= self._together(self._joinable(light[MOST_ALONE:]), threads=1)
        return {cut: runs.get(cut) or self._alone(cut, threads=1) for cut in cuts}

    def constants(self, names: Sequence[str]) -> dict[str, Any]:
        """Static values that NumPy cannot compute."""
        stock.module(need=stock.listed(ancestors(names, self._graph.writer)))
        values = self._alone(Cut([], (), tuple(names)), threads=1)(None)
        return dict(zip(names, values if len(names) > 1 else [values], strict=True))

    def _is_heavy(self, node: Node) -> bool:
        return bool(self._graph.bodies(node)) or any(word in node.proto.op_type for word in HEAVY)

    def _alone(self, cut: Cut, threads: int) -> Run:
        graph = self._graph
        model = self._graph.model.emptied()
        large = self._fill(model.graph, cut)
        for name in cut.reads:
            model.graph.input.append(
                graph.inputs.get(name) or onnx.ValueInfoProto(name=name, type=graph.types[name].portable)
            )
        for name in cut.writes:
            model.graph.output.add(name=name)
        return partial(_run, self._open(model, large, threads), Ports(cut.reads, cut.writes))

    def _joinable(self, cuts: Sequence[Cut]) -> list[Cut]:
        return [cut for cut in cuts if joining.can_join(self._graph, cut)]

    def _together(self, cuts: Sequence[Cut], threads: int) -> dict[Cut, Run]:
        if len(cuts) < 2:
            return {cut: self._alone(cut, threads) for cut in cuts}
        bodies = {cut: onnx.GraphProto(name=cut.nodes[0].name) for cut in cuts}
        large = {name for cut, body in bodies.items() for name in self._fill(body, cut)}
        model, (tree, ports) = self._graph.model.emptied(), joining.join(self._graph, bodies)
        model.graph.MergeFrom(tree)
        session = self._open(model, large, threads)
        return {cut: partial(_run, session, ports[cut]) for cut in cuts}

    def _fill(self, body: onnx.GraphProto, cut: Cut) -> set[str]:
        """Add a cut's nodes and small constants. Gives the names of the large ones."""
        graph = self._graph
        wanted = [*(name for node in cut.nodes for name in node.reads), *cut.writes]
        constants = graph.static.intersection(wanted).difference(cut.reads)
        nodes = [*ancestors(sorted(constants), graph.writer), *cut.nodes]
        body.node.extend(node.proto for node in nodes)
        large = set()
        for name in dict.fromkeys([*wanted, *(name for node in nodes for name in node.reads)]):
            if name in graph.sparse:
                body.sparse_initializer.append(graph.sparse[name])
            elif name in graph.dense and graph.model.is_large(graph.dense[name]):
                large.add(name)
            elif name in graph.dense:
                body.initializer.append(graph.dense[name])
                body.initializer[-1].name = name
        return large

    def _open(self, model: onnx.ModelProto, large: Iterable[str], threads: int) -> Any:
        settings = options.copy(self._options, threads)
        source = self._graph.model
        if threads == 1:
            _light(settings)
        settings.execution_mode = stock.module().ExecutionMode.ORT_SEQUENTIAL  # the other has a second pool
        # A spinning pool would take the cores from the next task.
        options.set_default(settings, options.SPINNING, "0")
        options.set_default(settings, options.DATA_FOLDER, os.fsencode(source.folder))
        # Inside the model's bytes a tensor would be copied three times, so it is handed over beside them.
        beside = {}
        for name in sorted(large):
            tensor = self._graph.dense[name]
            if tensor.data_type in NUMERIC and tensor.data_location != TensorProto.EXTERNAL:
                beside[name] = stock.module().OrtValue.ortvalue_from_numpy(source.array(tensor))
                tensor = TensorProto(
                    data_type=tensor.data_type, dims=tensor.dims, data_location=TensorProto.EXTERNAL
                )
                tensor.external_data.add(key="location", value="beside")
            model.graph.initializer.append(source.whole(tensor))
            model.graph.initializer[-1].name = name
        if beside:
            settings.add_external_initializers(list(beside), list(beside.values()))
        return _session(model, settings)


def on_demand(graph: Graph, node: Node, reads: Sequence[str], writes: Sequence[str]) -> Callable[..., Any]:
    """Runs a node on the values in `reads`. The session opens on first use."""
    model = graph.model.emptied()
    given = [name for name in dict.fromkeys(reads) if name]
    model.graph.node.append(node.proto)
    model.graph.input.extend(onnx.ValueInfoProto(name=x, type=graph.types[x].portable) for x in given)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in writes)
    data = model.SerializeToString()
    need = f"{stock.listed([node])}, with operands that no kernel takes"

    @functools.cache
    def session() -> Any:
        stock.module(need)
        log.info("ONNX Runtime runs %s", need)
        return _session(data, _light(options.copy(None, threads=1)))

    def run(*operands: Array) -> Any:
        feeds = dict(zip(reads, operands, strict=True))
        return _run(session(), Ports(given, writes), None, *(feeds[name] for name in given))

    return run


def _light(settings: Any) -> Any:
    settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
    return settings


def whole(model: Model, given: Any, threads: int | None) -> Callable[..., list[Any]]:
    """The `run` of a stock session."""
    if model.path and os.fsencode(model.path) != str(model.path).encode(errors="replace"):
        model = model.in_memory()  # ONNX Runtime opens only names that are UTF-8
    lacks_folder = model.has_external_data and not (model.path or options.entry(given, options.DATA_FOLDER))
    if given is None or lacks_folder or threads not in (None, given.intra_op_num_threads):
        given = options.copy(given, cpus.available(threads))  # only if need be: a copy loses custom operators
    if lacks_folder:
        options.set_default(given, options.DATA_FOLDER, os.fsencode(model.folder))
    return partial(_run_whole, _session(model.path or model.proto, given))


def _session(model: onnx.ModelProto | Path | bytes, settings: Any) -> Any:
    try:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return stock.module().InferenceSession(source, settings, providers=[options.CPU])
    except (stock.state().NotImplemented, EncodeError) as error:
        raise UnsupportedError(f"ONNX Runtime cannot run the model: {error}") from error
    except Exception as error:  # its exceptions have no base of their own
        raise InvalidArgumentError(f"ONNX Runtime refuses the model: {error}") from error


def _run_whole(session: Any, outputs: Sequence[str], feeds: dict[str, Any]) -> list[Any]:
    """RUN_OPTIONS is taken out of the feeds."""
    try:
        run_options = feeds.pop(RUN_OPTIONS)
        return list(session.run(outputs, feeds, run_options))
    except stock.state().InvalidArgument as error:
        raise InvalidArgumentError(str(error)) from error
    except Exception as error:
        raise ExecutionError(str(error)) from error


def _run(session: Any, ports: Ports, run_options: Any, *values: Any) -> Any:
    feeds = {RUN_OPTIONS: run_options, **ports.fixed, **dict(zip(ports.inputs, values, strict=True))}
    results = _run_whole(session, ports.outputs, feeds)
    return results if len(results) > 1 else results[0]
