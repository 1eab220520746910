"""`bench`: wall time beside NumPy."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import brgemm
from brgemm import arrays, files
from brgemm.cli import benchdnn, case, options, reference, timing
from brgemm.cli.benchdnn import Shape
from brgemm.cli.info import describe, emulated
from brgemm.cli.output import progress, require_writable
from brgemm.primitives.gemm.operation import check_options
from brgemm.runtime import cpus, selection

# Those on which the peer libraries were measured.
SHAPES = """
    mb1ic2048oc1000 mb1ic4096oc4096 mb2ic1024oc1024 mb4ic1024oc4096 mb16ic240oc4096 mb32ic2048oc1000
    mb32ic768oc3072 mb128ic768oc768 mb256ic256oc128 mb128ic72oc36 mb128ic13oc512 mb128ic256oc1
"""
EMULATED_SHAPES = "mb1ic256oc256 mb16ic128oc128"
MEANINGLESS = "this ran under emulation, so its times mean nothing"
ALONE = "layer on one thread"
BURST = 0.03  # seconds: long enough for sleeping threads and cold caches not to count
QUIET = 0.15  # seconds for which OpenBLAS's idle threads may spin, and take CPUs from whoever is next


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("problems", nargs="*", metavar="problem", help=f"{options.PROBLEM} (default: twelve)")
    options.add(parser, f"{options.PRODUCT} --json")
    options.seconds(parser, 2, "for each problem")
    options.output(parser, "FILE", "also save the JSON")
    parser.set_defaults(activation=None, layer=True, transposed=False)


def bench(args: Namespace) -> None:
    """Time a layer and a one-off call beside NumPy's float32 product, and show how the layer scales."""
    target = check_options(target=args.target, threads=args.threads, impl=args.impl).target
    threads = cpus.available(args.threads)
    meaningless = emulated(target)
    shapes = [*map(benchdnn.parse, args.problems or (EMULATED_SHAPES if meaningless else SHAPES).split())]
    for shape in shapes:
        case.require_memory(shape)
    if args.output:
        require_writable(args.output)

    with threadpool_limits(threads, "blas"):
        results = [_measure(args, shape, threads) for shape in progress("timing", iterable=shapes)]
    report = {
        "brgemm": brgemm.__version__,
        "numpy": np.__version__,
        "cpu": selection.cpu_name(),
        "target": target.name,
        "profile": target.note if target.isa.arch and target.note else None,
        "threads": threads,
        "emulated": meaningless,
        "warning": MEANINGLESS if meaningless else None,
        "results": results,
        "speedup": {
            name: geometric_mean(result["speedup"][name] for result in results)
            for name in results[0]["speedup"]
        },
    }
    text = json.dumps(report, indent=2)
    if args.output:
        with files.replacing(args.output) as file:
            file.write(f"{text}\n".encode())
    print(text if args.json else f"{describe(target)}, threads {threads}\n{_table(report)}")
    if meaningless:
        print(f"warning: {MEANINGLESS}", file=sys.stderr if args.json else sys.stdout)


def _measure(args: Namespace, shape: Shape, threads: int) -> dict[str, Any]:
    layer = case.from_shape(args, shape)
    subjects = {"layer": layer} if args.quantize else {"layer": layer, "one-off": replace(layer, layer=False)}
    calls: dict[str, Callable[[], object]] = {}
    plans = {}
    for name, subject in subjects.items():
        call, plan = subject.prepare()
        reference.check(subject, plan.problem, call())
        calls[name], plans[name] = call, plan
    if threads > 1:
        calls[ALONE], _ = replace(layer, settings=layer.settings | {"threads": 1}).prepare()
    assert layer.bias is not None
    src, wei, bias = (arrays.cast(x, arrays.FLOAT32) for x in (layer.src, layer.wei, layer.bias))
    calls["numpy"] = lambda: src @ wei.T + bias

    rounds = timing.interleaved(calls, args.seconds, burst=BURST, pause=QUIET * (threads > 1))
    seconds = {name: min(times) for name, times in rounds.items()}
    return {
        "problem": str(shape),
        "types": [plan.problem.src, plan.problem.weights, plan.problem.out],
        "impl": {name: plan.impl for name, plan in plans.items()},
        "seconds": seconds,
        "gflops": {name: 2e-9 * shape.mb * shape.ic * shape.oc / time for name, time in seconds.items()},
        "speedup": {name: seconds["numpy"] / seconds[name] for name in subjects},
        "threads": plans["layer"].threads,
        "scaling": seconds.get(ALONE, seconds["layer"]) / seconds["layer"],
    }


def _table(report: dict[str, Any]) -> str:
    names = list(report["speedup"])
    lines = [
        f"{'problem':24}{'numpy':>12}"
        + "".join(f"{name:>12}{'GFLOPS':>8}{'speed-up':>10}  impl  " for name in names)
        + f"{'threads':>8}{'scaling':>9}"
    ]
    for result in report["results"]:
        cells = (
            f"{1e6 * result['seconds'][name]:9.1f} us{result['gflops'][name]:8.1f}"
            f"{result['speedup'][name]:9.2f}x  {result['impl'][name]:6}"
            for name in names
        )
        numpy = f"{1e6 * result['seconds']['numpy']:9.1f} us"
        scaling = f"{result['scaling']:8.2f}x"
        lines.append(f"{result['problem']:24}{numpy}{''.join(cells)}{result['threads']:8}{scaling}")
    lines.append(f"{'geometric mean':28}" + "".join(f"{report['speedup'][name]:37.2f}x" for name in names))
    return "\n".join(line.rstrip() for line in lines)
