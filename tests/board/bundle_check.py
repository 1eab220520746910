"""For riscv64 Python, with the wheel or BRGEMM_BUNDLE: everything runs on RVV kernels, with no llvmlite."""

import json
import os
import sys
import warnings
from argparse import ArgumentParser
from contextlib import redirect_stdout
from io import StringIO

sys.modules["llvmlite"] = None
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

import numpy as np  # noqa: E402

import brgemm  # noqa: E402
from brgemm import cli, files  # noqa: E402
from brgemm.cli import case, options, reference  # noqa: E402
from brgemm.cli.benchdnn import Shape  # noqa: E402
from brgemm.runtime import selection  # noqa: E402

CALLS = [
    "--layer",
    "",
    "--transposed",
    "--layer --dtype=f16",
    "--dtype=u8",
    "--quantize=int4",
    "--quantize=int8 --compute=int8",
]
generator = np.random.default_rng(0)
parser = ArgumentParser()
options.add(parser, options.CALL)


def check_every_operation():
    with redirect_stdout(StringIO()) as printed:
        cli.main(["check", "--json", "--threads=4"])
    (run,) = json.loads(printed.getvalue())["runs"]
    others = [finding for finding in run["findings"] if finding["status"] not in ("passed", "not in use")]
    assert not others, others
    assert run["facts"]["kernels"] in ("from the wheel", "from the bundle")
    assert run["findings"][-1]["threads"] == 4
    print(f"{len(run['findings'])} exercises passed on {run['facts']['target']}, {run['facts']['kernels']}")


def check_random_shapes():
    for line in CALLS * 3:
        shape = Shape(*(int(most ** generator.random()) for most in (40, 200, 200)))
        subject = case.from_shape(parser.parse_args(["--impl=jit", *line.split()]), shape)
        call, plan = subject.prepare()
        reference.check(subject, plan.problem, call())


def check_threads():
    """Runs while the pool is still empty."""
    src, wei = np.ones((48, 256), np.float32), np.ones((256, 256), np.float32)
    layer = brgemm.InnerProduct(wei, threads=4, impl="jit")
    before = len(os.listdir("/proc/self/task"))
    assert layer.explain(src).threads == 4
    assert (layer(src) == 256).all()
    assert len(os.listdir("/proc/self/task")) == before + 3


def main():
    target = selection.resolve(None)
    assert target.isa.arch == "riscv64"
    assert selection.in_process(target)
    assert not (files.cache_folder() / "kernels").exists(), "a disk cache could hide a missing kernel"
    check_threads()
    check_every_operation()
    check_random_shapes()


if __name__ == "__main__":
    main()
