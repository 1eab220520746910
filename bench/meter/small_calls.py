"""What a repeated call costs, where there is next to no work.

    bench/run-meter --script bench/meter/small_calls.py

It prints a line of JSON for each of CALLS.
"""

from functools import partial

import numpy as np
from subjects import meter

import brgemm

row, matrix, stack = (np.ones(shape, np.float32) for shape in [(1, 8), (8, 8), (3, 8, 8)])
layer = brgemm.InnerProduct(matrix)
CALLS = [partial(layer, row), partial(brgemm.matmul, stack, stack), partial(brgemm.program(layer), row)]

for call in CALLS:
    meter(call)
    assert (call() == 8).all()
