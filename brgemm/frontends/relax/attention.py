"""Attention, as Relax's operator and as importers spell it out."""

import math

from brgemm.errors import UnsupportedError
from brgemm.frontends.relax.block import Block, Call, Expr, Match, float_type, same, sizes

# How PyTorch finds the rows that are fully masked, from the outside in. It gives 0 for them.
MASKED_ROWS = ("logical_not", "astype", "max", "astype", "logical_not", "equal")


def operator(_: Block, call: Call) -> Match:
    attrs = call.attrs
    dtype = float_type(call.result, *call.args)
    if attrs.window_size is not None:
        raise UnsupportedError("it has a sliding window")
    scale = None if attrs.scale is None else attrs.scale.value
    options = {
        "dtype": dtype,
        "spelt_out": False,
        "causal": attrs.causal_mask,
        "scale": scale,
        "zero_rows": False,
    }
    return Match(call.result, f"attention, {dtype}", "attention", options, list(call.args))


def spelt_out(block: Block, last: Call) -> Match | None:
    """`softmax(q @ k * scale + mask) @ v`, where k is transposed already."""
    weights, v = _factors(block, last.result) or (None, None)
    if weights is None or (scores := _softmax_input(block, weights)) is None:
        return None
    mask = []
    scale = 1.0
    if (masked := block.made_by(scores, "add")) and same(masked.args[0].ty, scores.ty):
        scores, *mask = masked.args
    if (scaled := block.made_by(scores, "multiply", "divide")) and (factor := block.number(scaled.args[1])):
        scores = scaled.args[0]
        scale = factor if scaled.operator == "multiply" else 1 / factor
    if not (factors := _factors(block, scores)):
        return None
    operands = [*factors, v, *mask]
    dtype = float_type(last.result, *operands)
    zero_rows = block.made_by(weights, "where") is not None
    options = {"dtype": dtype, "spelt_out": True, "causal": None, "scale": scale, "zero_rows": zero_rows}
    return Match(last.result, f"spelt out, attention, {dtype}", "attention", options, operands)


def _factors(block: Block, var: Expr) -> list[Expr]:
    """The two whose product is `var`, if they have its batch axes. PyTorch's importer merges those."""
    factors = []
    if product := block.made_by(var, "matmul"):
        factors = list(product.args)
    elif (merged := _rebatched(block, var)) is not None and (product := block.made_by(merged, "matmul")):
        factors = [_rebatched(block, factor) for factor in product.args]
    alike = all(x is not None and same(sizes(x)[:-2], sizes(var)[:-2]) for x in factors)
    return factors if alike and len(sizes(var)) in (3, 4) else []


def _rebatched(block: Block, var: Expr) -> Expr:
    """The tensor that `var` is a reshape of, if its matrices are the same."""
    reshape = block.made_by(var, "reshape")
    return reshape.args[0] if reshape and same(sizes(var)[-2:], sizes(reshape.args[0])[-2:]) else None


def _softmax_input(block: Block, var: Expr) -> Expr:
    """The scores, if `var` is their softmax along the last axis."""
    guard = block.made_by(var, "where")
    softmax = block.made_by(guard.args[2] if guard else var, "nn.softmax")
    if not softmax or softmax.attrs.axis not in (-1, var.ty.ndim - 1):
        return None
    return None if guard and not _zeroes_masked_rows(block, guard, softmax.args[0]) else softmax.args[0]


def _zeroes_masked_rows(block: Block, where: Call, scores: Expr) -> bool:
    calls = {}
    tested = where.args[0]
    for name in MASKED_ROWS:
        if not (call := block.made_by(tested, name)):
            return False
        calls[name] = call
        tested = call.args[0]
    zeros = block.made_by(where.args[1], "full_like")
    largest = calls["max"].attrs
    along_rows = largest.keepdims and list(largest.axis or ()) == [-1]
    numbers = block.number(calls["equal"].args[1]), zeros and block.number(zeros.args[1])
    return bool(along_rows and tested.same_as(scores) and numbers == (-math.inf, 0))
