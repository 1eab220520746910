"""Wall time on x86-64 against NumPy, PyTorch and ONNX Runtime, on the twelve layers of `brgemm bench`.

    python bench/x86.py [--target avx512] [--json FILE] [SHAPE ...]

Subjects take turns, several rounds over, and each figure is the best round's median: on a shared host,
neighbours only ever add time.
"""

import argparse
import json
import math
import random
import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import threadpoolctl
import torch
from onnx import helper, numpy_helper

import brgemm
from brgemm.cli import benchdnn
from brgemm.cli.bench import SHAPES
from brgemm.isa.records import Pointer, Signature, Word
from brgemm.jit.routine import Routine
from brgemm.runtime import selection

# Long enough for idle threads to stop spinning: OpenBLAS's take about 0.1 s, and OpenMP's a few milliseconds.
QUIET_SECONDS = {"numpy": 0.15, "linear": 0.03, "onednn": 0.03}
# Each column of the table: our subject, its threads, and the peers of which the fastest counts.
COLUMNS = {
    "`InnerProduct`": ("layer", 1, ("numpy", "linear", "onednn")),
    "`InnerProduct`, 2 threads": ("layer", 2, ("numpy", "linear", "onednn")),
    "`inner_product`": ("oneshot", 1, ("numpy", "linear")),
    "uint8 x int8": ("integers", 1, ("MatMulInteger",)),
    'int4, `compute="int8"`': ("int4", 1, ("MatMulNBits",)),
}
GROUP = 32


def float_subjects(sizes, options):
    """Each allocates its result, as its users would have it do."""
    (mb, ic, oc), rng = sizes, np.random.default_rng(0)
    src, wei, bias = (rng.standard_normal(s, np.float32) for s in ((mb, ic), (oc, ic), oc))
    x, w, b = map(torch.tensor, (src, wei, bias))
    packed = torch.ops.mkldnn._reorder_linear_weight(w, mb)

    def numpy():
        y = src @ wei.T
        y += bias
        return y

    calls = {
        "layer": partial(brgemm.InnerProduct(wei, bias, **options), src),
        "oneshot": partial(brgemm.inner_product, src, wei, bias, **options),
        "numpy": numpy,
        "linear": partial(torch.nn.functional.linear, x, w, b),
        "onednn": partial(torch.ops.mkldnn._linear_pointwise, x, packed, b, "none", [], ""),
    }
    expected = src.astype(float) @ wei.T + bias
    for call in calls.values():
        np.testing.assert_allclose(np.asarray(call()), expected, atol=1e-2)
    return calls


def in_onnx_runtime(operator, src, constants, **attributes):
    """A call of a one-node model on one thread."""
    node = helper.make_node(operator, ["src", *constants], ["y"], **attributes)
    source = helper.make_tensor_value_info("src", helper.np_dtype_to_tensor_dtype(src.dtype), src.shape)
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(
        [node], operator, [source], [helper.make_empty_tensor_value_info("y")], initializers
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"src": src})


def quantised_subjects(sizes, options):
    (mb, ic, oc), rng = sizes, np.random.default_rng(0)
    # Weights of 7 bits, since ONNX Runtime saturates on more where the CPU lacks VNNI.
    src, wei = rng.integers(0, 256, (mb, ic), np.uint8), rng.integers(-64, 64, (oc, ic), np.int8)
    calls = {
        "integers": partial(brgemm.InnerProduct(wei, **options), src),
        "MatMulInteger": in_onnx_runtime("MatMulInteger", src, {"wei": wei.T.copy()}),
    }
    np.testing.assert_array_equal(calls["integers"](), calls["MatMulInteger"]()[0])

    groups, src = math.ceil(ic / GROUP), rng.standard_normal((mb, ic), np.float32)
    levels, scales = rng.integers(0, 16, (oc, groups * GROUP), np.uint8), rng.random((oc, groups), np.float32)
    nibbles = (levels[:, ::2] | levels[:, 1::2] << 4).reshape(oc, groups, GROUP // 2)
    weights = brgemm.QuantizedWeights(levels[:, :ic], scales, 8, bits=4, group=GROUP)
    attributes = {
        "domain": "com.microsoft",
        "K": ic,
        "N": oc,
        "bits": 4,
        "block_size": GROUP,
        "accuracy_level": 4,
    }
    calls |= {
        "int4": partial(brgemm.InnerProduct(weights, compute="int8", **options), src),
        "MatMulNBits": in_onnx_runtime(
            "MatMulNBits", src, {"wei": nibbles, "scales": scales.ravel()}, **attributes
        ),
    }
    expected = src @ weights.dequantize().T
    for y in (calls["int4"](), calls["MatMulNBits"]()[0]):
        assert np.linalg.norm(y - expected) <= 0.02 * np.linalg.norm(expected)
    return calls


def subjects(shape, threads, target):
    """Those that the table needs on that many threads."""
    sizes, options = benchdnn.parse(shape), {"threads": threads, "target": target, "impl": "jit"}
    calls = float_subjects(sizes, options) | (quantised_subjects(sizes, options) if threads == 1 else {})
    wanted = {name for ours, count, peers in COLUMNS.values() if count == threads for name in (ours, *peers)}
    return {name: call for name, call in calls.items() if name in wanted}


def median_seconds(call, duration=0.02):
    times, end = [], time.perf_counter() + duration
    while len(times) < 7 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(shapes, rounds, target):
    """Microseconds, by shape, thread count and subject. A round visits them all, to spread out the noise."""
    calls = {(shape, threads): subjects(shape, threads, target) for shape in shapes for threads in (1, 2)}
    best = {shape: {1: {}, 2: {}} for shape in shapes}
    blas, rng = threadpoolctl.ThreadpoolController().select(user_api="blas"), random.Random(0)
    for _ in range(rounds):
        for (shape, threads), named in calls.items():
            torch.set_num_threads(threads)
            with blas.limit(limits=threads):
                for name in rng.sample(list(named), len(named)):
                    row, microseconds = best[shape][threads], 1e6 * median_seconds(named[name])
                    row[name] = min(row.get(name, microseconds), microseconds)
                    time.sleep(QUIET_SECONDS.get(name, 0.002) if threads > 1 else 0)
    return best


@dataclass(frozen=True)
class Peak(Routine):
    """`count` rounds of multiply-adds that touch no memory and do not wait for each other."""

    SUMS = 12

    class Arguments(Signature):
        memory: Pointer
        count: Word

    def emit(self, isa):
        given = self.Arguments()
        lanes = isa.vector(given.f, 1)
        x = lanes.load(given.memory, "float32")
        sums = [given.f.variable(x + float(index)) for index in range(self.SUMS)]
        with given.f.loop(given.count):
            for total in sums:
                total.set(lanes.fma(total.get(), x, x, "float32"))
        lanes.store(given.memory, sum(total.get() for total in sums[1:]) * sums[0] * 0.0)
        return given.f


def peak_gflops(target, count=100_000):
    """The best of many short runs, spread over seconds, since a neighbour may share the core for a while."""
    core, memory = selection.resolve(target), np.zeros(16, np.float32)
    machine = selection.machine(core)
    call = partial(machine.call, machine.address(Peak(), core.isa), memory.ctypes.data, count)
    return 2e-9 * count * Peak.SUMS * core.isa.lanes / min(median_seconds(call) for _ in range(500))


def call_costs():
    src, wei = np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)
    calls = partial(brgemm.InnerProduct(wei), src), partial(np.matmul, src, wei)
    ours, theirs = (median_seconds(call, 0.2) for call in calls)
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


def print_table(results):
    def row(*cells):
        print("|", " | ".join(cells), "|")

    row("Shape", *(f"{title}: {what}" for title in COLUMNS for what in ("µs", "speed-up")))
    row("---", *["--:"] * 2 * len(COLUMNS))
    speedups = {title: [] for title in COLUMNS}
    for shape, by_threads in results.items():
        cells = []
        for title, (ours, threads, peers) in COLUMNS.items():
            times = by_threads[threads]
            speedups[title].append(min(times[name] for name in peers) / times[ours])
            cells += [f"{times[ours]:,.{int(times[ours] < 100)}f}", f"{speedups[title][-1]:.2f}x"]
        row(f"`{shape}`", *cells)
    means = (f"**{statistics.geometric_mean(column):.2f}x**" for column in speedups.values())
    row("**Geometric mean**", *(cell for mean in means for cell in ("", mean)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES.split())
    parser.add_argument("--target")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with torch.inference_mode():
        results = measure(args.shapes, args.rounds, args.target)
    print_table(results)
    fastest = max(
        2e-3 * math.prod(benchdnn.parse(shape)) / times[1]["layer"] for shape, times in results.items()
    )
    peak = peak_gflops(args.target)
    print(f"\nfastest float32 layer: {fastest:.0f} GFLOPS, {fastest / peak:.0%} of the core's {peak:.0f}")
    call_costs()
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
