import pytest


@pytest.fixture(autouse=True)
def remainder(monkeypatch):
    """The operators of each ONNX Runtime session that the library opens, but for Shape, which counts work."""
    from graphs import onnx, onnxruntime

    sessions, stock_session = [], onnxruntime.InferenceSession

    def operators(graph):
        for node in graph.node:
            yield node.op_type
            yield from (op for a in node.attribute for op in operators(a.g))

    def record(model, sess_options=None, **keywords):
        session = stock_session(model, sess_options, **keywords)
        if keywords:
            is_bytes = isinstance(model, bytes)
            proto = onnx.load_from_string(model) if is_bytes else onnx.load(model, load_external_data=False)
            sessions.append(sorted(op for op in operators(proto.graph) if op != "Shape"))
        return session

    monkeypatch.setattr(onnxruntime, "InferenceSession", record)
    return sessions
