"""Meters a start: `import brgemm` after NumPy, making a small layer, and that layer's first call.

    bench/run-meter --script bench/meter/start_up.py

A child process goes first, so that bytecode and kernels are on disk, as they are after a first run.
"""

import importlib
import os
import sys
from contextlib import contextmanager, nullcontext

import numpy as np
from subjects import ARM, DISARM, START, STOP, mark


@contextmanager
def metered(what):
    mark(ARM)
    mark(START)
    yield
    mark(STOP)
    mark(DISARM)
    print(f"{what}: {sum(name.startswith('brgemm') for name in sys.modules)} of its modules are loaded")


def start(stage):
    src, wei = np.ones((8, 64), np.float32), np.ones((32, 64), np.float32)
    with stage("import"):
        brgemm = importlib.import_module("brgemm")
    with stage("layer"):
        layer = brgemm.InnerProduct(wei)
    with stage("first call"):
        result = layer(src)
    if layer.explain(src).impl == "numpy" or (result != src @ wei.T).any():
        sys.exit("no kernel ran, or its result is wrong")


if not os.fork():
    start(nullcontext)
    os._exit(0)
os.wait()
start(metered)
