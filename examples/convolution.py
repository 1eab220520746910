"""A 3 x 3 convolution as an offset batch, with no im2col copy.

A row of the output is the sum of nine products, one for each tap: a shifted row of the image, times that
tap's weights. Set BRGEMM_TARGET=spacemit-x60 to run it on RVV kernels.
"""

import numpy as np

import brgemm

HEIGHT, WIDTH, IC, OC, TAPS = 16, 20, 24, 32, 3

generator = np.random.default_rng(0)
image = generator.standard_normal((HEIGHT, WIDTH, IC), np.float32)
weights = generator.standard_normal((TAPS, TAPS, IC, OC), np.float32)
bias = generator.standard_normal(OC, np.float32)
out = np.empty((HEIGHT - TAPS + 1, WIDTH - TAPS + 1, OC), np.float32)

kernel = brgemm.kernel(brgemm.Descriptor(out.shape[1], OC, IC, batch="offset", bias=True, activation="relu"))
dy, dx = np.indices((TAPS, TAPS)).reshape(2, -1)
for y, row in enumerate(out):
    offsets = ((y + dy) * WIDTH + dx) * IC, (dy * TAPS + dx) * IC * OC
    kernel(image, weights, row, offsets=offsets, bias=bias)

windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.float64), (TAPS, TAPS), axis=(0, 1))
exact = np.maximum(np.einsum("hwiyx,yxio->hwo", windows, weights) + bias, 0)
np.testing.assert_allclose(out, exact, atol=1e-3)
print(f"{out.shape} on {kernel.target} agrees with float64 within {abs(out - exact).max():.1e}")
