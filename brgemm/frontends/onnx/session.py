"""`OnnxSession`: ONNX Runtime's `InferenceSession`, with most of the work on generated kernels."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnxruntime

from brgemm.errors import (
    BrgemmError,
    FallbackWarning,
    InvalidArgumentError,
    UnsupportedError,
    choice,
    invalid,
)
from brgemm.frontends.onnx import summary
from brgemm.frontends.onnx.executor.executor import Executor
from brgemm.frontends.onnx.ort import options, sessions
from brgemm.frontends.onnx.ort.cuts import Tally
from brgemm.frontends.onnx.patterns import search
from brgemm.frontends.onnx.patterns.tasks import Settings
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.model import OVERRIDES_FROM, load
from brgemm.frontends.onnx.reading.signature import Argument, Input, Metadata
from brgemm.frontends.report import Report
from brgemm.isa.capabilities import QUANTIZED
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.primitives.common.options import Options
from brgemm.runtime import job

QUANTIZED_WEIGHTS = ("DequantizeLinear", "com.microsoft.MatMulNBits")  # the operators that may read some


class _Prepared(NamedTuple):
    run: Callable[[tuple[str, ...], Mapping[str, Any], Any], list[Any]]
    report: Report
    tally: Tally | None  # None if ONNX Runtime runs the model as it is


class OnnxSession:
    """Runs a model's products, convolutions, attention and norms on generated kernels.

    ONNX Runtime runs what is left. `.report` says who runs what. Several threads may call `run` at once.

    Args:
        path: A model's file, its bytes or a `ModelProto`. `path_or_bytes` is ONNX Runtime's name for it.
        target: As for a layer. A `SessionOptions` here is taken as `sess_options`.
        providers: Must come down to "CPUExecutionProvider".
        provider_options: Must be empty for that provider.
        threads: For the kernels and for ONNX Runtime. By default, `sess_options.intra_op_num_threads`.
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
        if isinstance(target, onnxruntime.SessionOptions) and sess_options is None:
            target, sess_options = None, target
        options.check(sess_options)
        options.check_providers(providers, provider_options)
        if threads is None and sess_options and sess_options.intra_op_num_threads > 0:
            threads = sess_options.intra_op_num_threads
        checked = Options.check(target=target, threads=threads)
        self._sess_options = sess_options
        self._settings = Settings(
            target=checked.named,
            threads=checked.threads,
            quantize=None if quantize is None else choice("quantize", quantize, QUANTIZED),
            compute=None if compute is None else choice("compute", compute, ["int8"]),
        )
        model = load(
            path_or_bytes if path is None else path, options.entry(sess_options, options.DATA_FOLDER)
        )
        graph = Graph(model)
        if compute and not quantize and not any(node.op in QUANTIZED_WEIGHTS for node in graph.nodes):
            raise invalid("compute", compute, "needs quantised weights: pass quantize= as well")
        self._prepared = self._prepare(graph)
        if not self.report.taken and self.report.left:
            _warn_without_kernels(checked.target)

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
        self._model = model.in_memory() if self._defaults and self._prepared.tally else None
        self._overridden = frozenset[str](), self._prepared

    def _prepare(self, graph: Graph) -> _Prepared:
        """Cut the graph round what we can run. Failing that, ONNX Runtime gets all of it."""
        given, threads = self._sess_options, self._settings.threads
        reasons, obstacle = {}, search.obstacle(graph)
        if replaced := options.replaced_initializer(given, graph.dense):
            obstacle = f"sess_options replaces the initializer {replaced!r}"
        if not obstacle:
            findings = search.find(graph, self._settings)
            reasons = findings.reasons
            if any(task.what for task in findings.tasks):
                try:
                    executor = Executor(
                        findings.context, findings.tasks, sessions.Sessions(graph, given, threads)
                    )
                    return _Prepared(executor.run, summary.describe(findings), findings.context.tally)
                except BrgemmError as error:
                    obstacle = str(error)
            del findings  # with its layers
        run = sessions.whole(graph.model, given, threads)
        return _Prepared(run, summary.nothing_taken(graph, reasons, obstacle), tally=None)

    @property
    def report(self) -> Report:
        """Who runs what. Its share is of the weights at first, and then of the runs' multiply-adds."""
        _, report, tally = self._prepared
        return summary.after_runs(report, tally) if tally else report

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs called `output_names`, in that order; or all of them, for None.

        `input_feed` maps each input's name to an array, a list or an `OrtValue`. `run_options` is ONNX
        Runtime's `RunOptions`.
        """
        names, feeds = self._check_names(output_names), self._check_feeds(input_feed)
        if run_options is not None and not isinstance(run_options, onnxruntime.RunOptions):
            raise invalid("run_options", run_options, "must be an onnxruntime.RunOptions")
        prepared = self._prepared
        if self._model and (fed := self._defaults.intersection(feeds)):
            known, prepared = self._overridden
            if known != fed:
                prepared = self._prepare(Graph(self._model, fed))
                self._overridden = fed, prepared
        return prepared.run(names, feeds, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, with `OrtValue`s for results."""
        results = self.run(output_names, input_dict_ort_values, run_options)
        return [onnxruntime.OrtValue.ortvalue_from_numpy(result) for result in results]

    def get_inputs(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name not in self._defaults]

    def get_overridable_initializers(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name in self._defaults]

    def get_outputs(self) -> list[Argument]:
        return list(self._outputs)

    def get_modelmeta(self) -> Metadata:
        return self._metadata

    def get_session_options(self) -> Any:
        return self._sess_options or onnxruntime.SessionOptions()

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
        if not name.startswith("_") and hasattr(
            onnxruntime.capi.onnxruntime_inference_collection.Session, name
        ):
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


def _warn_without_kernels(target: Target) -> None:
    """If the target could run kernels, but there is neither a compiler nor a bundle."""
    try:
        cache.require(job.ROUTINES if target.isa.arch else (), target.isa)
    except UnsupportedError as error:
        warnings.warn(f"ONNX Runtime runs the whole model: {error}", FallbackWarning, stacklevel=3)


class _Lacking(UnsupportedError, AttributeError):
    """Also an AttributeError, so that code which asks `hasattr` first takes its other way."""
