import pytest


@pytest.fixture(autouse=True)
def remainder(monkeypatch):
    """The operators of each ONNX Runtime session that the library opens."""
    from graphs import onnx, onnxruntime

    sessions, stock_session = [], onnxruntime.InferenceSession

    def record(model, options=None, **keywords):
        if options:
            sessions.append([node.op_type for node in onnx.load_from_string(model).graph.node])
        return stock_session(model, options, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record)
    return sessions
