"""What a number of rows costs the first time it is seen, once another of its class has been.

    bench/run-meter --script bench/meter/row_counts.py

It prints two lines of JSON for each entry point: a repeated count, and then a new one.
"""

from functools import partial

import numpy as np
from subjects import meter

import brgemm

ROWS = 48
src, wei = np.ones((ROWS, 64), np.float32), np.ones((64, 64), np.float32)
stack = np.stack([src, src])
ENTRY_POINTS = {
    "InnerProduct": (brgemm.InnerProduct(wei), src),
    "inner_product": (partial(brgemm.inner_product, wei=wei), src),
    "matmul": (partial(brgemm.matmul, b=wei), src),
    "matmul on a stack": (partial(brgemm.matmul, b=np.stack([wei, wei])), stack),
}

for name, (call, rows) in ENTRY_POINTS.items():
    # `meter` makes three calls, and prices the last.
    for counts in ([ROWS - 1] * 3, [ROWS - 2, ROWS - 3, ROWS]):
        inputs = [rows[..., :count, :].copy() for count in reversed(counts)]
        meter(lambda call=call, inputs=inputs: call(inputs.pop()))
    assert (call(rows) == 64).all(), name
