"""Run in riscv64 Python, with BRGEMM_BUNDLE set: layers of every kind run on RVV kernels with no llvmlite."""

import os
import sys
import warnings
from argparse import Namespace
from pathlib import Path

sys.modules["llvmlite"] = None
warnings.simplefilter("error")

import numpy as np  # noqa: E402

import brgemm  # noqa: E402
from brgemm import files  # noqa: E402
from brgemm.cli import case, reference  # noqa: E402
from brgemm.cli.benchdnn import Shape  # noqa: E402
from brgemm.isa.capabilities import QUANTIZED  # noqa: E402
from brgemm.kernels import activations  # noqa: E402
from brgemm.runtime import selection  # noqa: E402

generator = np.random.default_rng(0)
plans = []


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in (folder, *folder.iterdir())}


def random_shape():
    return Shape(*(int(most ** generator.random()) for most in (40, 200, 200)))


def check(shape, **options):
    """One call on generated kernels, within its bound of float64."""
    unset = "target threads out_dtype activation quantize layer transposed dtype wei_dtype"
    subject = case.from_shape(Namespace(**dict.fromkeys(unset.split()) | {"impl": "jit"} | options), shape)
    call, plan = subject.prepare()
    reference.check(subject, plan.problem, call())
    plans.append(plan)
    return plan


def check_shapes():
    for _ in range(12):
        for options in ({"layer": True}, {}, {"transposed": True}):
            check(random_shape(), **options)
    for impl in ("direct", "packed", "dot"):
        assert check(Shape(7, 70, 45), impl=impl).impl == impl


def check_activations():
    for name in (*activations.NAMES, "clamp:-1:6", "leaky_relu:0.1"):
        check(Shape(5, 20, 40), layer=True, activation=name)


def check_types():
    kinds = {name: kind for kind, name in QUANTIZED.items()}
    for row in brgemm.capabilities():
        weights = {"quantize": kinds[row.weights]} if row.weights in kinds else {"wei_dtype": row.weights}
        for index, out in enumerate(row.outputs if row.way else ()):
            plan = check(random_shape(), dtype=row.src, out_dtype=out, layer=index % 2 == 0, **weights)
            assert (plan.problem.src, plan.problem.weights, plan.problem.out) == (row.src, row.weights, out)


def check_zero_points():
    src, wei = (generator.integers(256, size=(rows, 50), dtype=np.uint8) for rows in (9, 35))
    expected = (src.astype(np.int32) - 7) @ (wei.astype(np.int32) - 100).T
    options = {"src_zero_point": 7, "wei_zero_point": 100, "impl": "jit"}
    assert np.array_equal(brgemm.InnerProduct(wei, **options)(src), expected)
    assert np.array_equal(brgemm.inner_product(src, wei, **options), expected)


def check_threads():
    """Runs first, while the pool is still empty."""
    src, wei = np.ones((48, 256), np.float32), np.ones((256, 256), np.float32)
    layer = brgemm.InnerProduct(wei, threads=4, impl="jit")
    before = len(os.listdir("/proc/self/task"))
    assert layer.explain(src).threads == 4
    assert (layer(src) == 256).all()
    assert len(os.listdir("/proc/self/task")) == before + 3
    assert check(Shape(48, 200, 130), threads=4, activation="gelu").threads > 1


def main():
    bundle, target = Path(os.environ["BRGEMM_BUNDLE"]), selection.resolve(None)
    assert target.isa.arch == "riscv64"
    assert selection.in_process(target)
    assert selection.bundled(target)
    assert not (files.cache_folder() / "kernels").exists(), "a disk cache could hide a missing kernel"
    before = snapshot(bundle)
    for part in (check_threads, check_shapes, check_activations, check_types, check_zero_points):
        part()
    assert snapshot(bundle) == before, "the bundle was written to"
    assert {plan.target for plan in plans} == {target.name}
    print(f"{len(plans)} problems ran on {target.name} kernels from the bundle, with no llvmlite")


if __name__ == "__main__":
    main()
