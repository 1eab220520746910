"""`OnnxSession`: ONNX Runtime's `InferenceSession`, with most of the work on generated kernels."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import onnx

from brgemm.errors import (
    BrgemmError,
    ExecutionError,
    FallbackWarning,
    InvalidArgumentError,
    UnsupportedError,
    choice,
    invalid,
)
from brgemm.frontends.onnx import summary
from brgemm.frontends.onnx.ort import options, sessions
from brgemm.frontends.onnx.patterns import search
from brgemm.frontends.onnx.patterns.tasks import Context
from brgemm.frontends.onnx.programs.runner import Runner
from brgemm.frontends.onnx.reading import stock
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.model import OVERRIDES_FROM, load
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.reading.signature import Argument, Input, Metadata
from brgemm.frontends.onnx.walk import RUN_OPTIONS, Tally
from brgemm.frontends.report import Report
from brgemm.isa.capabilities import QUANTIZED
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.primitives.common.options import Options
from brgemm.runtime import cpus, job

QUANTIZED_WEIGHTS = ("DequantizeLinear", "com.microsoft.MatMulNBits")  # the operators that may read some
LACKING = {  # InferenceSession's other methods
    *("io_binding", "run_with_iobinding", "run_async", "run_with_ortvaluevector", "end_profiling"),
    *("get_profiling_start_time_ns", "get_tuning_results", "set_tuning_results", "set_ep_dynamic_options"),
    *("get_input_memory_infos", "get_output_memory_infos", "get_input_epdevices"),
    *("get_provider_graph_assignment_info", "create_ortvalue_from_shape_and_type", "release_captured_graph"),
}


class _Prepared(NamedTuple):
    run: Callable[[tuple[str, ...], dict[str, Any]], list[Any]]
    report: Callable[[], Report]
    is_ours: bool  # or else ONNX Runtime runs the model as it is
    timed: Tally | None = None  # if there are cuts


class OnnxSession:
    """Runs a model's products, convolutions, attention and norms on generated kernels.

    ONNX Runtime runs what is left. `.report` says who runs what. Several threads may call `run` at once.

    Args:
        path: A model's file, its bytes or a `ModelProto`. `path_or_bytes` is ONNX Runtime's name for it.
        target: As for a layer. A `SessionOptions` here is taken as `sess_options`.
        providers: Must come down to "CPUExecutionProvider".
        provider_options: Must be empty for that provider.
        threads: The most that are ever busy. By default, `sess_options.intra_op_num_threads`.
        quantize: "int8" or "int4" keeps the float weights of products in fewer bits.
        compute: "int8" rounds the input of each product with quantised weights to 8 bits.
        sess_options: ONNX Runtime's. Profiling and saving the optimised model are refused.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes | onnx.ModelProto | None = None,
        target: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        threads: int | None = None,
        quantize: str | None = None,
        compute: str | None = None,
        sess_options: Any = None,
        path_or_bytes: str | os.PathLike[str] | bytes | None = None,
    ) -> None:
        if stock.is_a(target, "SessionOptions") and sess_options is None:
            target, sess_options = None, target
        options.check(sess_options)
        options.check_providers(providers, provider_options)
        if threads is None and sess_options and sess_options.intra_op_num_threads > 0:
            threads = sess_options.intra_op_num_threads
        self._options = Options.check(target=target, threads=threads)
        self._sess_options = sess_options
        self._quantize = None if quantize is None else choice("quantize", quantize, QUANTIZED)
        self._compute = None if compute is None else choice("compute", compute, ["int8"])
        model = load(
            path_or_bytes if path is None else path, options.entry(sess_options, options.DATA_FOLDER)
        )
        graph = Graph(model)
        if compute and not quantize and not _has_quantized_weights(graph.nodes):
            raise invalid("compute", compute, "needs quantised weights: pass quantize= as well")
        self._prepared = self._prepare(graph)
        if not self.report.taken and self.report.left:
            _warn_without_kernels(self._options.target)

        declared = model.proto.graph
        overrides = model.proto.ir_version >= OVERRIDES_FROM
        self._inputs = {v.name: Input(v) for v in declared.input if overrides or v.name in graph.inputs}
        self._defaults = frozenset(self._inputs.keys() - graph.inputs.keys())
        self._absent = {name: None for name in graph.inputs if self._inputs[name].optional}
        self._required = graph.inputs.keys() - self._absent.keys()
        self._outputs = [Argument.of(value) for value in declared.output]  # one may be listed twice
        self._output_names = tuple(output.name for output in self._outputs)
        self._known_outputs = frozenset(self._output_names)
        self._metadata = Metadata.of(model.proto)
        # Packing has copied the weights, so the model is kept only if it may have to be cut afresh.
        self._model = model.in_memory() if self._defaults and self._prepared.is_ours else None
        self._overridden = frozenset[str](), self._prepared

    def _prepare(self, graph: Graph) -> _Prepared:
        """Cut the graph round what we can run. Failing that, ONNX Runtime gets all of it."""
        given = self._sess_options
        reasons = {}
        obstacle = search.obstacle(graph)
        if replaced := options.replaced_initializer(given, graph.dense):
            obstacle = f"sess_options replaces the initializer {replaced!r}"
        if not obstacle:
            findings, stock_threads = self._search(graph)
            reasons = findings.reasons
            if left := findings.left():
                stock.module(need=stock.listed(left))
            if findings.has_layers or not stock.knows(graph.opset):
                try:
                    runner = Runner(findings, given, stock_threads)
                    context = findings.context
                    first = summary.describe(findings, stock_threads)
                    report = partial(summary.after_runs, first, context.tally, context.steps)
                    return _Prepared(runner.run, report, True, context.tally if first.cuts else None)
                except BrgemmError as error:
                    if not stock.knows():
                        raise
                    obstacle = str(error)
            del findings  # with its layers
        stock.module(need=f"the whole model, since {obstacle}")
        run = sessions.whole(graph.model, given, self._options.threads)
        whole = summary.nothing_taken(graph, reasons, obstacle)
        return _Prepared(run, lambda: whole, is_ours=False)

    def _search(self, graph: Graph) -> tuple[search.Findings, int]:
        """Also gives ONNX Runtime's threads. They are either all the kernels' or all its own."""
        findings = search.find(Context(graph, self._options, self._quantize, self._compute))
        threads = cpus.available(self._options.threads)
        if threads == 1 or not findings.has_layers or not summary.is_mostly_left(findings):
            return findings, 1
        del findings
        alone = replace(self._options, threads=1)
        return search.find(Context(graph, alone, self._quantize, self._compute)), threads

    @property
    def report(self) -> Report:
        """Who runs what. Runs add their programs' fusions, and make the share one of multiply-adds."""
        return self._prepared.report()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs called `output_names`, in that order; or all of them, for None.

        `input_feed` maps each input's name to an array, a list or an `OrtValue`. `run_options` is ONNX
        Runtime's `RunOptions`.
        """
        names = self._check_names(output_names)
        feeds = self._check_feeds(input_feed)
        if run_options is not None and not stock.is_a(run_options, "RunOptions"):
            raise invalid("run_options", run_options, "must be an onnxruntime.RunOptions")
        prepared = self._prepared
        if self._model and (fed := self._defaults.intersection(feeds)):
            known, prepared = self._overridden
            if known != fed:
                prepared = self._prepare(Graph(self._model, fed))
                self._overridden = fed, prepared
        feeds[RUN_OPTIONS] = run_options
        if run_options is not None and run_options.terminate:
            raise ExecutionError("the run was stopped by run_options.terminate")
        if not prepared.timed:
            return prepared.run(names, feeds)
        start = time.perf_counter()
        results = prepared.run(names, feeds)
        prepared.timed.seconds += time.perf_counter() - start
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, with `OrtValue`s for results."""
        results = self.run(output_names, input_dict_ort_values, run_options)
        return [stock.module("OrtValues").OrtValue.ortvalue_from_numpy(result) for result in results]

    def get_inputs(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name not in self._defaults]

    def get_overridable_initializers(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name in self._defaults]

    def get_outputs(self) -> list[Argument]:
        return list(self._outputs)

    def get_modelmeta(self) -> Metadata:
        return self._metadata

    def get_session_options(self) -> Any:
        return self._sess_options or stock.module("SessionOptions").SessionOptions()

    def get_providers(self) -> list[str]:
        return [options.CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {options.CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Only checks them, as the constructor does."""
        options.check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """There is one provider, so this changes nothing."""

    enable_fallback = disable_fallback

    def __getattr__(self, name: str) -> Any:
        if name in LACKING:
            raise _Lacking(f"OnnxSession does not support InferenceSession.{name}")
        raise AttributeError(f"'OnnxSession' object has no attribute {name!r}")

    def _check_names(self, names: object) -> tuple[str, ...]:
        if names is None:
            return self._output_names
        if not isinstance(names, list | tuple):
            raise invalid("output_names", names, "must be a list of names, or None")
        for name in names:
            if not isinstance(name, str) or name not in self._known_outputs:
                raise invalid("an output's name", name, f"must be one of {', '.join(self._output_names)}")
        return tuple(names or self._output_names)

    def _check_feeds(self, feeds: object) -> dict[str, Any]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise invalid("input_feed", feeds, "must map the inputs' names to arrays")
        checked: dict[str, Any] = dict(self._absent)
        for name, feed in feeds.items():
            if name not in self._inputs:
                raise invalid("an input's name", name, f"must be one of {', '.join(self._inputs)}")
            checked[name] = self._inputs[name].check(feed)
        if not self._required <= checked.keys():
            raise InvalidArgumentError(
                f"input_feed lacks {', '.join(sorted(self._required - checked.keys()))}"
            )
        return checked


def _has_quantized_weights(nodes: Iterable[Node]) -> bool:
    return any(
        node.op in QUANTIZED_WEIGHTS
        or any(_has_quantized_weights(map(Node, body.node)) for body in node.subgraphs)
        for node in nodes
    )


def _warn_without_kernels(target: Target) -> None:
    """If the target could run kernels, but there is neither a compiler nor a bundle."""
    try:
        cache.require(job.ROUTINES if target.isa.arch else (), target.isa)
    except UnsupportedError as error:
        warnings.warn(f"ONNX Runtime runs the whole model: {error}", FallbackWarning, stacklevel=3)


class _Lacking(UnsupportedError, AttributeError):
    """Also an AttributeError, so that code which asks `hasattr` first takes its other way."""
