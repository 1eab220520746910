"""Wall time on x86-64 against NumPy and PyTorch, on the layers of meter/peers.csv.

    python bench/x86.py [--json FILE] [SHAPE ...]

Subjects take turns, several rounds over, and each figure is the best round's median: on a shared host,
neighbours only ever add time.
"""

import argparse
import csv
import json
import random
import re
import statistics
import time
from functools import partial
from pathlib import Path

import numba
import numpy as np
import threadpoolctl
import torch

import brgemm

# Long enough for idle threads to stop spinning: OpenBLAS's take about 0.1 s, and OpenMP's a few milliseconds.
QUIET_SECONDS = {"numpy": 0.15, "linear": 0.03, "onednn": 0.03, "numba": 0.03}
PEERS = ("numpy", "linear", "onednn")


@numba.njit(parallel=True, fastmath=True)
def plain_loop(src, wei, bias):
    out = np.empty((len(src), len(wei)), np.float32)
    for j in numba.prange(len(wei)):
        for i in range(len(src)):
            total = bias[j]
            for k in range(src.shape[1]):
                total += src[i, k] * wei[j, k]
            out[i, j] = total
    return out


def subjects(shape, threads):
    """Each allocates its result, as its users would have it do."""
    mb, ic, oc = map(int, re.findall(r"\d+", shape))
    rng = np.random.default_rng(0)
    src, wei, bias = (rng.standard_normal(s, np.float32) for s in ((mb, ic), (oc, ic), oc))
    x, w, b = map(torch.tensor, (src, wei, bias))
    packed = torch.ops.mkldnn._reorder_linear_weight(w, mb)

    def numpy():
        y = src @ wei.T
        y += bias
        return y

    calls = {
        "layer": partial(brgemm.InnerProduct(wei, bias, threads=threads, impl="jit"), src),
        "oneshot": partial(brgemm.inner_product, src, wei, bias, threads=threads, impl="jit"),
        "numpy": numpy,
        "linear": partial(torch.nn.functional.linear, x, w, b),
        "onednn": partial(torch.ops.mkldnn._linear_pointwise, x, packed, b, "none", [], ""),
        "numba": partial(plain_loop, src, wei, bias),
    }
    expected = src.astype(float) @ wei.T + bias
    for call in calls.values():
        np.testing.assert_allclose(np.asarray(call()), expected, atol=1e-2)
    return calls


def median_seconds(call, duration=0.02):
    times, end = [], time.perf_counter() + duration
    while len(times) < 7 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(shapes, rounds):
    """Microseconds, by shape, thread count and subject. A round visits them all, to spread out the noise."""
    calls = {(shape, threads): subjects(shape, threads) for shape in shapes for threads in (1, 2)}
    best = {shape: {1: {}, 2: {}} for shape in shapes}
    blas, rng = threadpoolctl.ThreadpoolController().select(user_api="blas"), random.Random(0)
    for _ in range(rounds):
        for (shape, threads), named in calls.items():
            torch.set_num_threads(threads)
            numba.set_num_threads(threads)
            with blas.limit(limits=threads):
                for name in rng.sample(list(named), len(named)):
                    row, microseconds = best[shape][threads], 1e6 * median_seconds(named[name])
                    row[name] = min(row.get(name, microseconds), microseconds)
                    time.sleep(QUIET_SECONDS.get(name, 0.002) if threads > 1 else 0)
    return {
        shape: {t: {name: row[name] for name in calls[shape, t]} for t, row in rows.items()}
        for shape, rows in best.items()
    }


def scaling(shape, pairs=60):
    """Two threads over one. The cores' speeds drift apart, so it is the median of close pairs."""
    one, two = (subjects(shape, threads)["layer"] for threads in (1, 2))
    time.sleep(QUIET_SECONDS["numpy"])
    return statistics.median(median_seconds(one, 0.01) / median_seconds(two, 0.01) for _ in range(pairs))


def call_costs():
    src, wei = np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)
    ours, theirs = (
        median_seconds(partial(*call), 0.2)
        for call in ((brgemm.InnerProduct(wei), src), (np.matmul, src, wei))
    )
    print(f"tiny call: {1e6 * ours:.2f} us, np.matmul {1e6 * theirs:.2f} us")

    layer, src = (
        brgemm.InnerProduct(np.ones((768, 768), np.float32), threads=2),
        np.ones((128, 768), np.float32),
    )
    time.sleep(1)
    for pause in (0, 0.001):
        layer(src)
        time.sleep(pause)
        before = time.process_time() - time.thread_time()
        time.sleep(0.2)
        used = time.process_time() - time.thread_time() - before
        print(f"pool's CPU time from {1e3 * pause:.0f} ms after a call: {1e6 * used:.0f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    peers = csv.DictReader((Path(__file__).parent / "meter/peers.csv").read_text().splitlines())
    with torch.inference_mode():
        results = measure(
            args.shapes or list(dict.fromkeys(row["shape"] for row in peers if row["subject"] == "openblas")),
            args.rounds,
        )

    for threads in (1, 2):
        print(f"\n{threads} thread(s), microseconds")
        ratios = {"layer": [], "oneshot": []}
        for shape, by_threads in results.items():
            row = by_threads[threads]
            ratios["layer"].append(min(row[name] for name in PEERS) / row["layer"])
            ratios["oneshot"].append(min(row[name] for name in PEERS[:2]) / row["oneshot"])
            print(
                f"{shape:17}" + "".join(f" {name} {us:7.1f}" for name, us in row.items()),
                *(f"| {name} {values[-1]:.2f}x" for name, values in ratios.items()),
                f"| scaling {scaling(shape):.2f}" if threads > 1 else "",
            )
        for name, values in ratios.items():
            print(f"{name}: geometric mean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}")
    call_costs()
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
