"""A 3 x 3 convolution with ReLU, twice: as a `Convolution`, and by hand as a batch-reduce kernel.

Neither unfolds the image. Set BRGEMM_TARGET=spacemit-x60 to run both on RVV kernels.
"""

import numpy as np

import brgemm

HEIGHT, WIDTH, IC, OC, TAPS = 16, 20, 24, 32, 3

generator = np.random.default_rng(0)
image = generator.standard_normal((IC, HEIGHT, WIDTH), np.float32)
weights = generator.standard_normal((OC, IC, TAPS, TAPS), np.float32)
bias = generator.standard_normal(OC, np.float32)

conv = brgemm.Convolution(weights, bias, activation="relu")
result = conv(image)
print(conv.explain(image))

# With channels last, a line of the output is the sum of nine products, one for each tap: a shifted line of
# the image, times that tap's weights.
pixels, by_tap = image.transpose(1, 2, 0).copy(), weights.transpose(2, 3, 1, 0).copy()
lines = np.empty((HEIGHT - TAPS + 1, WIDTH - TAPS + 1, OC), np.float32)
descriptor = brgemm.Descriptor(lines.shape[1], OC, IC, batch="offset", bias=True, activation="relu")
kernel = brgemm.kernel(descriptor)
dy, dx = np.indices((TAPS, TAPS)).reshape(2, -1)
for y, line in enumerate(lines):
    offsets = ((y + dy) * WIDTH + dx) * IC, (dy * TAPS + dx) * IC * OC
    kernel(pixels, by_tap, line, offsets=offsets, bias=bias)

windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.float64), (TAPS, TAPS), axis=(1, 2))
exact = np.maximum(np.einsum("ihwyx,oiyx->ohw", windows, weights) + bias[:, None, None], 0)
np.testing.assert_allclose(result, exact, atol=1e-3)
np.testing.assert_allclose(lines.transpose(2, 0, 1), exact, atol=1e-3)
print(f"{result.shape} on {kernel.target} agrees with float64 within {abs(result - exact).max():.1e}")
