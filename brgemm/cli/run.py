"""`run`: one inner product, checked against float64."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from brgemm import arrays, files
from brgemm.arrays import Array
from brgemm.cli import benchdnn, case, options, reference
from brgemm.cli.info import where
from brgemm.cli.output import require_writable, say
from brgemm.errors import InvalidArgumentError


def declare(parser: ArgumentParser) -> None:
    inputs = f"a problem, {options.PROBLEM}; or .npy files: src wei [bias]"
    parser.add_argument("inputs", nargs="+", metavar="input", help=inputs)
    options.output(parser, "FILE", "save the result as .npy")
    options.add(parser, options.CALL)


def run(args: Namespace) -> None:
    """Run a problem, or .npy files, and check the result against float64."""
    if args.output:
        require_writable(args.output)
    subject = _case(args)
    call, plan = subject.prepare()
    result = call()
    say(problem=str(plan.problem), impl=plan.impl + ("" if plan.job_plan else f": {plan.declined['packed']}"))
    say(target=f"{plan.target}, {where(plan.job_plan.target if plan.job_plan else None)}")
    say(threads=f"{plan.threads}, split {plan.split}")
    worst = reference.check(subject, plan.problem, result)
    say(check=f"passed: the worst difference from float64 is {worst:.2g} of the bound")
    if args.output:
        with files.replacing(args.output) as file:
            # .npy has no bfloat16, and float32 holds it exactly.
            np.save(file, arrays.cast(result, arrays.FLOAT32) if result.dtype == arrays.BFLOAT16 else result)
        say(saved=str(args.output))


def _case(args: Namespace) -> case.Case:
    text = " ".join(args.inputs)
    try:
        shape = benchdnn.parse(text)
    except InvalidArgumentError:
        if not any(word.lower().endswith(".npy") or Path(word).is_file() for word in args.inputs):
            raise
    else:
        return case.from_shape(args, shape)

    if len(args.inputs) not in (2, 3):
        raise InvalidArgumentError(
            f"run takes a problem, or two or three .npy files (src wei [bias]): {text}"
        )
    if args.dtype or args.wei_dtype:
        raise InvalidArgumentError("--dtype and --wei-dtype are for a problem; files have their own types")
    src, wei, *bias = map(_load, args.inputs)
    ic = math.prod(wei.shape[1:])
    if wei.ndim > 1:
        case.require_memory(benchdnn.Shape(src.size // ic if ic else math.prod(src.shape[:-1]), ic, len(wei)))
    return case.from_arrays(args, src, wei, bias[0] if bias else None)


def _load(path: str) -> Array:
    try:
        # Mapping never unpickles, and cannot be made to allocate by a header that claims too much.
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # NumPy's header parser lets several kinds through
        raise InvalidArgumentError(f"{path} is not a whole .npy file of numbers: {error}") from error
    if array.dtype == "V2":  # how NumPy saves ml_dtypes' bfloat16
        array = array.view(arrays.BFLOAT16)
    if array.dtype.kind == "c":
        raise InvalidArgumentError(f"{path} is complex, which cannot be checked against float64")
    return arrays.read(path, array)
