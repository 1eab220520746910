"""A layer over the blocks of a Dask array. Layers pickle, so they reach worker processes too.

Needs the `examples` extra.
"""

import dask.array as da
import numpy as np

import brgemm

IC, OC = 256, 64


def main():
    generator = np.random.default_rng(0)
    wei = generator.standard_normal((OC, IC), np.float32)
    src = generator.standard_normal((2000, IC), np.float32)

    # One thread a call, since Dask runs the blocks side by side. Each block holds whole rows.
    layer = brgemm.InnerProduct(wei, activation="relu", threads=1)
    blocks = da.from_array(src, chunks=(500, IC))
    result = blocks.map_blocks(layer, chunks=(blocks.chunks[0], OC), meta=np.empty((0, 0), np.float32))

    exact = np.maximum(src.astype(np.float64) @ wei.T, 0)
    for scheduler in ("threads", "processes"):
        out = result.compute(scheduler=scheduler, num_workers=2)
        np.testing.assert_allclose(out, exact, atol=1e-3)
        print(f"on {scheduler}, {out.shape} agrees with float64 within {abs(out - exact).max():.1e}")


if __name__ == "__main__":
    main()
