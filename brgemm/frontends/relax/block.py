"""A block of Relax bindings as edges, and what the patterns ask of its expressions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import relax

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.expressions import Made
from brgemm.frontends.spellings import spelling_of

Expr: TypeAlias = Any  # TVM has no type annotations. An Expr has no truth value either
FLOATS = ("float32", "float16")
IN_ONNX = {  # the names that expressions have for operators
    "add": "Add",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "erf": "Erf",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "nn.relu": "Relu",
}


@dataclass(frozen=True)
class Call:
    """`result = operator(*args)`."""

    result: Expr
    operator: str  # without "relax."
    args: Sequence[Expr]
    attrs: Any

    @classmethod
    def of(cls, result: Expr, value: Expr) -> "Call | None":
        if not (isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)):
            return None
        return cls(result, value.op.name.removeprefix("relax."), value.args, value.attrs)


@dataclass
class Match:
    """A call of brgemm that gives the variable `result`."""

    result: Expr
    what: str  # for the report
    operation: str
    options: dict[str, Any]
    operands: list[Expr]
    constants: list[Array] = field(default_factory=list)  # the weights and any bias, after the operands
    fusions: list[str] = field(default_factory=list)


def _reshaped(x: Array, call: Call) -> Array:
    return x.reshape([int(size) for size in sizes(call.result)])


FOLDED: dict[str, Callable[[Array, Call], Array]] = {  # the operators that importers put round weights
    "permute_dims": lambda x, call: x.transpose(call.attrs.axes),
    "astype": lambda x, call: x.astype(str(call.result.ty.dtype)),
    **dict.fromkeys(("reshape", "expand_dims", "squeeze"), _reshaped),
}


class Block:
    """A match stays within one block, whose variables the next may not see.

    `values` and `readers` cover the whole function. A reader is a variable, or None for the result.
    """

    def __init__(self, block: Expr, values: Mapping[Expr, Expr], readers: Mapping[Expr, list[Expr]]) -> None:
        self._values = values
        self._readers = readers
        bindings = (binding for binding in block.bindings if isinstance(binding, relax.VarBinding))
        self.calls = {x.var: call for x in bindings if (call := Call.of(x.var, x.value))}
        # The activations that alone read their input, by that input.
        spellings = filter(None, (spelling_of(self, var) for var in self.calls))
        self.activations = {x.x: x for x in spellings if self.is_enclosed(x.x, x.nodes)}

    def made_by(self, var: Expr, *operators: str) -> Call | None:
        """The call that gives `var`, if it is one of these. Broadcasts that change nothing do not count."""
        call = self.calls.get(var)
        if call and call.operator == "broadcast_to" and same(call.args[0].ty, var.ty):
            return self.made_by(call.args[0], *operators)
        return call if call and call.operator in operators else None

    def readers(self, var: Expr) -> dict[str, Call]:
        """By operator. Empty unless all are in this block, are of different operators, and keep the type."""
        calls = [self.calls.get(reader) for reader in self._readers[var]]
        found = {call.operator: call for call in calls if call and same(call.result.ty, var.ty)}
        return found if len(found) == len(calls) else {}

    def constant(self, expr: Expr) -> Array | None:
        calls = []
        while isinstance(expr, relax.Var):
            call = Call.of(expr, value := self._values.get(expr))
            if call and call.operator in FOLDED and all(hasattr(size, "value") for size in sizes(expr)):
                calls.append(call)
                value = call.args[0]
            expr = value
        if not isinstance(expr, tvm.ir.GenericConst):
            return None
        array: Array = expr.value.numpy()
        for call in reversed(calls):
            array = FOLDED[call.operator](array, call)
        return array

    def scalar(self, expr: Expr) -> Array | None:
        value = self.constant(expr)
        return value.reshape(()) if value is not None and value.shape in ((), (1,)) else None

    def number(self, expr: Expr) -> float | None:
        return None if (value := self.scalar(expr)) is None else float(value)

    # With `scalar`, these are the `Edges` that expressions are matched on. A variable stands for its call.

    def made(self, var: Expr) -> Made | None:
        call = self.calls.get(var)
        return Made(IN_ONNX.get(call.operator, call.operator), list(call.args), [var]) if call else None

    def source(self, expr: Expr) -> int:
        return int(expr.__chandle__())

    def is_enclosed(self, var: Expr, others: Collection[Expr]) -> bool:
        return set(others).issuperset(self._readers[var])


def same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def sizes(tensor: Expr) -> list[Expr]:
    """Numbers or symbols. Empty if they are not known."""
    shape = getattr(tensor.ty, "shape", None)
    return list(shape) if isinstance(shape, relax.ShapeExpr) else []


def float_type(*tensors: Expr) -> str:
    """Their common type. Raises UnsupportedError unless a kernel can take them."""
    types = {str(tensor.ty.dtype) for tensor in tensors}
    if len(types) > 1 or not types.issubset(FLOATS):
        raise UnsupportedError(
            f"its tensors are {' and '.join(sorted(types))}, not all float32 or all float16"
        )
    if not all(map(sizes, tensors)):
        raise UnsupportedError("a shape is not known, even as symbols")
    if any(x.ty.vdevice is not None and x.ty.vdevice.target.kind.name != "llvm" for x in tensors):
        raise UnsupportedError("its tensors are not on the CPU")
    return types.pop()
