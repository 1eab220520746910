"""Meters ONNX models in riscv64 Python: stock ONNX Runtime, then OnnxSession, for each one.

    ci/lab meter
    python bench/onnx_files.py models
    bench/run-meter --script bench/meter/onnx_layer.py models/minilm-layer.onnx models/whisper-layer.onnx

Sizes that a model leaves open are one sequence of 16 tokens. After the word `ours`, stock is not metered.
"""

import os
import sys

import numpy as np
import onnx  # noqa: F401  (Debian's build must be imported before ONNX Runtime)
import onnxruntime
from subjects import meter

from brgemm import OnnxSession

SIZES = {"batch": 1, "tokens": 16}
THREADS = int(os.environ.get("BRGEMM_NUM_THREADS", "1"))


def compare(path, *, with_stock):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    stock, ours = onnxruntime.InferenceSession(path, options), OnnxSession(path, options)
    generator = np.random.default_rng(0)
    shapes = {value.name: [SIZES.get(size, size) for size in value.shape] for value in ours.get_inputs()}
    feeds = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    error = abs(ours.run(None, feeds)[0] - stock.run(None, feeds)[0]).max()
    quantised = any("int8" in row.what for row in ours.report.taken)
    if ours.report.left or not error < (0.1 if quantised else 1e-4):
        sys.exit(f"{ours.report}\nthe largest error is {error}")
    print(f"{path}: ONNX Runtime {onnxruntime.__version__}, error {error:.1e}")
    for session in (stock, ours) if with_stock else (ours,):
        session.run(None, feeds)  # ONNX Runtime plans its memory in the first run
        meter(lambda session=session: session.run(None, feeds))


if __name__ == "__main__":
    for index, path in enumerate(sys.argv[1:], 1):
        if path != "ours":
            compare(path, with_stock="ours" not in sys.argv[:index])
