"""The cost of building a layer with `quantize=`, and of one from GGUF blocks.

    bench/run-meter --script bench/meter/quantizing.py

Each line of the meter's output is one of the cases, in the order printed. Divide its cycles by the weights.
"""

from functools import partial

import numpy as np
from subjects import THREADS, meter

import brgemm

OC, IC = 512, 1024


def from_gguf(data, kind):
    return brgemm.InnerProduct(brgemm.QuantizedWeights.from_gguf(data, kind), compute="int8")


wei = np.random.default_rng(0).standard_normal((OC, IC), np.float32)
for kind in ("int4", "int8"):
    print(f"quantize={kind}: {wei.size} weights")
    meter(partial(brgemm.InnerProduct, wei, quantize=kind, threads=THREADS))
for kind, steps, size in (("Q4_0", 32, 18), ("Q4_K", 256, 144), ("Q6_K", 256, 210)):
    print(f"{kind}: {wei.size} weights")
    meter(partial(from_gguf, np.ones((OC, IC // steps * size), np.uint8), kind))
