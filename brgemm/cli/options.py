"""The options that several commands share."""

import argparse
import math
from argparse import ArgumentParser

from brgemm.errors import invalid
from brgemm.isa.capabilities import QUANTIZED
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu
from brgemm.primitives.gemm.plan import GENERATED
from brgemm.runtime import selection

ACTIVATIONS = ", ".join([*activations.NAMES, "clamp:LO:HI", "leaky_relu:SLOPE"])
PROBLEM = "as benchdnn spells it, such as mb32ic768oc3072"


def target(parser: ArgumentParser) -> None:
    parser.add_argument("--target", help=f"{', '.join(selection.targets())} (default: this machine)")


def execution(parser: ArgumentParser) -> None:
    target(parser)
    parser.add_argument("--threads", type=int, metavar="N", help="at most this many (default: every CPU)")
    parser.add_argument("--impl", help=f"force {', '.join(GENERATED)} or numpy, or jit for any but numpy")


def types(parser: ArgumentParser) -> None:
    parser.add_argument("--dtype", metavar="TYPE", help="of src: f32 (the default), f16, bf16, s8 or u8")
    parser.add_argument("--wei-dtype", metavar="TYPE", help="of the weights (default: as src)")
    parser.add_argument("--out-dtype", metavar="TYPE", help="of the result")
    parser.add_argument("--quantize", metavar="KIND", help=f"{' or '.join(QUANTIZED)} weights, in a layer")
    parser.add_argument("--compute", metavar="TYPE", help="int8 also rounds src, beside --quantize")


def activation(parser: ArgumentParser) -> None:
    parser.add_argument("--activation", metavar="NAME", help=ACTIVATIONS)


def call(parser: ArgumentParser) -> None:
    """All that describes one call, except its operands."""
    execution(parser)
    types(parser)
    activation(parser)
    parser.add_argument("--layer", action="store_true", help="an InnerProduct, not a one-off inner_product")
    parser.add_argument("--transposed", action="store_true", help="the weights are OC-contiguous")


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


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0, and at most a day")
    return value
