"""Code that was written for InferenceSession."""

import numpy as np
import pytest
from graphs import OnnxSession, compare, model_of, onnx, onnxruntime
from support import assert_exact, floats, needs_kernels

from brgemm import ExecutionError, InvalidArgumentError, UnsupportedError

pytestmark = needs_kernels
CPU = "CPUExecutionProvider"
BODY = "p = MatMul(x, w) y = Sin(p)"


def session_options(**attributes):
    options = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def test_every_way_to_give_the_arguments():
    model, feed = model_of(BODY), {"x": floats(3, 8)}
    expected, data = compare(model).run(None, feed), model.SerializeToString()
    options = session_options(intra_op_num_threads=2, log_severity_level=3)
    for session in (
        OnnxSession(data, options),
        OnnxSession(data, options, [CPU], [{}]),
        OnnxSession(data, None, onnxruntime.get_available_providers()),
        OnnxSession(path_or_bytes=data, sess_options=options, providers=[(CPU, {})]),
        OnnxSession(data, "rvv256", sess_options=options),
    ):
        np.testing.assert_allclose(session.run(None, feed), expected, atol=1e-5)
        assert session.report.taken
        assert session.get_providers() == [CPU]
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == (2, True)


def test_cuts_inherit_the_options(monkeypatch):
    options = session_options(graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    options.add_session_config_entry("session.disable_prepacking", "1")
    inherited, stock = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, given, **_: inherited.append(given) or stock(model, given),
    )
    assert OnnxSession(model_of(BODY), options).get_session_options() is options
    assert inherited[0].graph_optimization_level == options.graph_optimization_level
    assert inherited[0].get_session_config_entry("session.disable_prepacking") == "1"


def test_an_initializer_that_the_options_replace_is_not_ignored():
    options, x = session_options(), floats(3, 8)
    zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((8, 8), np.float32))
    options.add_initializer("w", zeros)
    session = OnnxSession(model_of(BODY), options)
    assert_exact(session.run(None, {"x": x})[0], 0 * x)
    assert "replaces the initializer 'w'" in session.report.left[0].reason


@pytest.mark.parametrize("version", [None, 7])
def test_metadata(version):
    model = model_of(BODY)
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "abcd"
    onnx.helper.set_model_props(model, {"sample_rate": "22050"})
    model.MergeFrom(onnx.ModelProto(model_version=version))
    ours, stock = (make(model.SerializeToString()) for make in (OnnxSession, onnxruntime.InferenceSession))
    for name in dir(stock.get_modelmeta()):
        if not name.startswith("_"):
            assert getattr(ours.get_modelmeta(), name) == getattr(stock.get_modelmeta(), name)
    assert ours.get_provider_options() == stock.get_provider_options()


def test_ort_values():
    session, x = OnnxSession(model_of(BODY)), floats(3, 8)
    (y,) = session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)})
    assert_exact(y.numpy(), session.run(None, {"x": x})[0])


def test_a_run_can_be_terminated():
    session, options = OnnxSession(model_of("y = MatMul(x, w)")), onnxruntime.RunOptions()
    session.run(None, {"x": floats(3, 8)}, options)
    options.terminate = True
    with pytest.raises(ExecutionError, match="terminate"):
        session.run(None, {"x": floats(3, 8)}, options)


def test_an_absent_provider_gives_way_to_the_cpu():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        assert OnnxSession(model_of(BODY), providers=["CUDAExecutionProvider", CPU]).report.taken


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"providers": ["CUDAExecutionProvider"]}, UnsupportedError, "CUDAExecutionProvider"),
        ({"providers": [(CPU, {"use_arena": "0"})]}, UnsupportedError, "use_arena"),
        ({"providers": CPU}, InvalidArgumentError, "providers is"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, InvalidArgumentError, "provider_options is"),
        ({"sess_options": session_options(enable_profiling=True)}, UnsupportedError, "enable_profiling"),
        (
            {"target": session_options(optimized_model_filepath="o")},
            UnsupportedError,
            "optimized_model_filepath",
        ),
        ({"sess_options": {}}, InvalidArgumentError, "sess_options is"),
        ({"quantize": "int3"}, InvalidArgumentError, "quantize is"),
        ({"compute": "int8"}, InvalidArgumentError, "needs quantised weights"),
        ({"compute": "int4"}, InvalidArgumentError, "compute is"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        OnnxSession(model_of(BODY), **arguments)


@pytest.mark.parametrize("method", ["io_binding", "run_async", "end_profiling"])
def test_methods_that_are_lacking(method):
    session = OnnxSession(model_of(BODY))
    assert not hasattr(session, method)
    with pytest.raises(UnsupportedError, match=method):
        getattr(session, method)
