"""A numba loop round a kernel: a block-sparse matrix times a dense one, with no Python between blocks.

A function pointer needs a target that runs in this process, and checks nothing. Needs the `numba` extra.
"""

import numba
import numpy as np

import brgemm

BLOCK, N = 16, 64

generator = np.random.default_rng(0)
present = generator.random((12, 20)) < 0.25
blocks = generator.standard_normal((present.sum(), BLOCK, BLOCK), np.float32)
dense = generator.standard_normal((present.shape[1] * BLOCK, N), np.float32)

# Block row i owns blocks starts[i] to starts[i + 1], and each meets the rows of `dense` for its column.
starts = np.append(0, present.sum(axis=1).cumsum())
a_offsets, b_offsets = np.arange(len(blocks)) * BLOCK * BLOCK, present.nonzero()[1] * BLOCK * N

kernel = brgemm.kernel(brgemm.Descriptor(BLOCK, N, BLOCK, batch="offset")).ctypes


@numba.njit(nogil=True)
def multiply(a, b, c, starts, a_offsets, b_offsets):
    for i in range(len(c)):
        count = starts[i + 1] - starts[i]
        a_at, b_at = a_offsets[starts[i] :].ctypes.data, b_offsets[starts[i] :].ctypes.data
        kernel(a.ctypes.data, b.ctypes.data, c[i].ctypes.data, count, a_at, b_at, 0)  # 0: no bias


out = np.empty((len(present), BLOCK, N), np.float32)
multiply(blocks, dense, out, starts, a_offsets, b_offsets)

filled = np.zeros((*present.shape, BLOCK, BLOCK))
filled[present] = blocks
exact = filled.swapaxes(1, 2).reshape(len(present), BLOCK, -1) @ dense
np.testing.assert_allclose(out, exact, atol=1e-3)
print(f"{len(blocks)} blocks: the product agrees with float64 within {abs(out - exact).max():.1e}")
