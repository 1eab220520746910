"""`offload_relax`: binds the result of each match to a call of brgemm, and drops what is then unused."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from brgemm.errors import InvalidArgumentError, UnsupportedError, invalid
from brgemm.frontends.relax import attention, calls, layers
from brgemm.frontends.relax.block import Block, Call, Expr, Match
from brgemm.frontends.report import Fusion, Left, Report, Taken
from brgemm.primitives.common.options import Options

# By the operator that each starts with. UnsupportedError is the reason for leaving it.
PATTERNS: dict[str, Callable[[Block, Call], Match]] = {
    "matmul": layers.product,
    "nn.conv1d": layers.convolution,
    "nn.conv2d": layers.convolution,
    "nn.attention": attention.operator,
    "nn.attention_bias": attention.operator,
}
REPORTED = ("conv", "einsum", "attention")  # parts of the names of the other operators that multiply
CLAIMED = ("Composite", "Codegen")  # attributes of the functions that belong to another back end


def offload_relax(module: Any, target: str | None = None) -> tuple[Any, Report]:
    """A Relax module in which brgemm does what it can, and the report of that.

    Args:
        module: A `tvm.IRModule` that is not yet legalised, with its weights bound as constants. It is not
            changed, and is itself the result if nothing matches.
        target: As for a layer. It has nothing to do with `tvm.compile`'s.
    """
    if not isinstance(module, tvm.IRModule):
        raise invalid("module", module, "must be a tvm.IRModule")
    target = Options.check(target=target, threads=None).named
    findings = _Findings()
    result = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and not any(key in function.attrs for key in CLAIMED):
            result[name] = _Rewriter(name.name_hint, function, target, findings).rewritten()
    return relax.transform.Normalize()(result) if findings.taken else module, findings.report()


@dataclass
class _Findings:
    taken: list[Taken] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    nbytes: dict[str, int] = field(default_factory=dict)  # by recipe
    weights_taken: int = 0
    weights_left: int = 0

    def report(self) -> Report:
        weights = self.weights_taken + self.weights_left
        return Report(
            taken=tuple(self.taken),
            fusions=tuple(self.fusions),
            left=tuple(self.left),
            nbytes=sum(self.nbytes.values()),
            share=self.weights_taken / weights if weights else None,
        )


class _Declined(NamedTuple):
    row: Left
    weights: int


class _Rewriter:
    """Of one function."""

    def __init__(self, name: str, function: Expr, target: str | None, findings: _Findings) -> None:
        self._name = name
        self._function = function
        self._target = target
        self._findings = findings
        self._values = dict(relax.analysis.get_var2val(function).items())
        self._declined: dict[Expr, _Declined] = {}

    def rewritten(self) -> Expr:
        function, findings = self._function, self._findings
        taken_before = len(findings.taken)
        body = self._sequence(function.body)
        if len(findings.taken) > taken_before:
            function = relax.Function(
                function.params, body, function.ret_ty, function.is_pure, function.attrs
            )
            function = relax.analysis.remove_all_unused(function)
        for var in relax.analysis.bound_vars(function):  # spelt-out attention has taken its products away
            if declined := self._declined.get(var):
                findings.left.append(declined.row)
                findings.weights_left += declined.weights
        return function

    def _sequence(self, sequence: Expr) -> Expr:
        readers = defaultdict(list, {var: [None] for var in relax.analysis.free_vars(sequence.body)})
        for binding in (binding for block in sequence.blocks for binding in block.bindings):
            for var in relax.analysis.free_vars(binding.value):
                readers[var].append(binding.var)
        blocks = []
        for block in sequence.blocks:
            new = self._replacements(Block(block, self._values, readers))
            for binding in block.bindings:
                if isinstance(choice := binding.value, relax.If):
                    branches = map(self._sequence, (choice.true_branch, choice.false_branch))
                    new[binding.var] = relax.If(choice.cond, *branches)
            bindings = [relax.VarBinding(x.var, new[x.var]) if x.var in new else x for x in block.bindings]
            blocks.append(type(block)(bindings))
        return relax.SeqExpr(blocks, sequence.body)

    def _replacements(self, block: Block) -> dict[Expr, Expr]:
        """The calls of brgemm, by the variable that each gives."""
        replacements = {}
        for var, call in block.calls.items():
            name = f"{self._name}/{var.name}"
            try:
                if match := _match_at(block, call):
                    replacements[match.result] = self._emit(name, match)
            except (UnsupportedError, InvalidArgumentError) as error:
                constants = (block.constant(operand) for operand in call.args)
                weights = sum(constant.size for constant in constants if constant is not None)
                self._declined[var] = _Declined(Left(name, str(error)), weights)
        return replacements

    def _emit(self, name: str, match: Match) -> Expr:
        constants = [np.ascontiguousarray(x) for x in match.constants]
        digest = hashlib.sha256()
        for constant in constants:
            digest.update(f"{constant.shape} {constant.dtype}".encode())
            digest.update(constant.data)
        recipe = json.dumps([match.operation, {**match.options, "target": self._target}, digest.hexdigest()])

        findings = self._findings
        if recipe not in findings.nbytes:  # the kernel is not kept, since the module may never run
            findings.nbytes[recipe] = calls.make_kernel(recipe, constants).nbytes
        findings.weights_taken += constants[0].size if constants else 0
        findings.taken.append(Taken(name, match.what))
        if match.fusions:
            findings.fusions.append(Fusion(name, ", ".join(match.fusions)))
        operands = (tvm.ir.StringImm(recipe), *match.operands, *map(relax.const, constants))
        return relax.call_dps_packed(calls.FUNCTION, operands, match.result.ty)


def _match_at(block: Block, call: Call) -> Match | None:
    if match := attention.spelt_out(block, call):
        return match
    if call.operator in PATTERNS:
        return PATTERNS[call.operator](block, call)
    if any(part in call.operator for part in REPORTED):
        raise UnsupportedError(f"no pattern starts with {call.operator}")
    return None
