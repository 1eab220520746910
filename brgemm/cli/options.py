"""The flags that several commands share, each defined once."""

import argparse
import math
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from brgemm.errors import invalid
from brgemm.isa.capabilities import QUANTIZED
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu
from brgemm.primitives.gemm.plan import GENERATED
from brgemm.runtime import selection

ACTIVATIONS = ", ".join([*activations.NAMES, "clamp:LO:HI", "leaky_relu:SLOPE"])
PROBLEM = "as benchdnn spells it, such as mb32ic768oc3072"
FLAGS: dict[str, dict[str, Any]] = {
    "--target": {"help": f"{', '.join(selection.targets())} (default: this machine)"},
    "--threads": {"type": int, "metavar": "N", "help": "at most this many (default: every CPU)"},
    "--impl": {"help": f"force {', '.join(GENERATED)} or numpy, or jit for any but numpy"},
    "--dtype": {"metavar": "TYPE", "help": "of src, or a: f32 (the default), f16, bf16, s8, u8 or s16"},
    "--wei-dtype": {"metavar": "TYPE", "help": "of the weights (default: as src)"},
    "--out-dtype": {"metavar": "TYPE", "help": "of the result"},
    "--quantize": {"metavar": "KIND", "help": f"{' or '.join(QUANTIZED)} weights, in a layer"},
    "--compute": {"metavar": "TYPE", "help": "int8 also rounds src, beside --quantize"},
    "--activation": {"metavar": "NAME", "help": ACTIVATIONS},
    "--layer": {"action": "store_true", "help": "an InnerProduct, not a one-off inner_product"},
    "--transposed": {"action": "store_true", "help": "the weights are OC-contiguous"},
    "--json": {"action": "store_true", "help": "print JSON, not text"},
}
PRODUCT = "--target --threads --impl --dtype --wei-dtype --out-dtype --quantize --compute"
CALL = f"{PRODUCT} --activation --layer --transposed"  # all that describes one call, except its operands


def add(parser: ArgumentParser, flags: str) -> None:
    """Give a command those of FLAGS that `flags` names."""
    for flag in flags.split():
        parser.add_argument(flag, **FLAGS[flag])


def output(parser: ArgumentParser, metavar: str, help: str, **settings: Any) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar=metavar, help=help, **settings)


def seconds(parser: ArgumentParser, default: float, help: str) -> None:
    help += f" (default: {default})"
    parser.add_argument("--seconds", type=_duration, default=default, metavar="S", help=help)


def parse_activation(text: str | None) -> Activation:
    if text is None:
        return None
    name, *numbers = text.strip().lower().split(":")
    if name in activations.NAMES and not numbers:
        return name
    try:
        kind = {("clamp", 2): Clamp, ("leaky_relu", 1): LeakyRelu}[name, len(numbers)]
        parameters = [float(number) for number in numbers]
    except (KeyError, ValueError):
        raise invalid("activation", text, f"must be one of {ACTIVATIONS}") from None
    made: Activation = kind(*parameters)
    return made


def _duration(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0, and at most a day")
    return value
