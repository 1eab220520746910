"""A thin typed builder for one LLVM function, written as text.

Values overload Python's operators and control flow uses `with`, so that a generator reads like the
code it emits. Variables are stack slots, which the compiler promotes to registers.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Int: TypeAlias = "Value | int"
Operand: TypeAlias = "Value | int | float"

SIZE_OF = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "ptr": 8, "half": 2, "float": 4}  # bytes


def element_of(type: str) -> str:
    return type.rstrip(">").rpartition(" ")[2]


def retyped(type: str, element: str) -> str:
    """The scalar or vector type that has `type`'s shape and another element."""
    return f"{type.rpartition(' ')[0]} {element}>" if type.startswith("<") else element


class Value:
    """A scalar or a vector. Integers are signed, and a pointer plus an integer moves by bytes."""

    def __init__(self, f: Function, type: str, name: str) -> None:
        self.f = f
        self.type = type
        self.name = name

    def get(self) -> Value:
        return self

    def __str__(self) -> str:
        return f"{self.type} {self.get().name}"

    @property
    def is_float(self) -> bool:
        return element_of(self.type) in ("half", "float")

    def like(self, other: Operand) -> Value:
        return self.f.value(other, self.type)

    def cast(self, how: str, element: str) -> Value:
        type = retyped(self.type, element)
        return self if type == self.type else self.f.emit(type, f"{how} {self} to {type}")

    def bits_as(self, type: str) -> Value:
        """The same bits, as a type that may have another number of elements."""
        return self.f.emit(type, f"bitcast {self} to {type}")

    def lane(self, index: int) -> Value:
        return self.f.emit(element_of(self.type), f"extractelement {self}, i64 {index}")

    def _binary(self, integer: str, floating: str, other: Operand) -> Value:
        opcode = floating if self.is_float else integer
        type = retyped(self.type, "i1") if "cmp" in opcode else self.type
        return self.f.emit(type, f"{opcode} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> Value:
        if other == 0 and not self.is_float:
            return self.get()
        if self.type == "ptr":
            return self.f.emit("ptr", f"getelementptr i8, {self}, {self.f.value(other)}")
        return self._binary("add", "fadd", other)

    def __mul__(self, other: Operand) -> Value:
        return self.get() if other == 1 else self._binary("mul", "fmul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("sdiv", "fdiv", other)

    def __mod__(self, other: Int) -> Value:
        return self._binary("srem", "", other)

    def __xor__(self, other: Int) -> Value:
        return self._binary("xor", "", other)

    def __and__(self, other: Int) -> Value:
        return self._binary("and", "", other)

    def __or__(self, other: Int) -> Value:
        return self._binary("or", "", other)

    def __lshift__(self, other: Int) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Int) -> Value:
        return self._binary("lshr", "", other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary("icmp slt", "fcmp olt", other)

    def __gt__(self, other: Operand) -> Value:
        return self._binary("icmp sgt", "fcmp ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._binary("icmp sge", "fcmp oge", other)

    def eq(self, other: Operand) -> Value:
        return self._binary("icmp eq", "fcmp oeq", other)

    def ne(self, other: Operand) -> Value:
        return self._binary("icmp ne", "fcmp une", other)

    def __abs__(self) -> Value:
        return self.f.call(self.type, "@llvm.fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value while code is being generated")

    def load(self, type: str = "i64") -> Value:
        return self.f.emit(type, f"load {type}, {self}, align {SIZE_OF[element_of(type)]}")

    def store(self, value: Operand) -> None:
        value = self.f.value(value)
        self.f.do(f"store {value}, {self}, align {SIZE_OF[element_of(value.type)]}")


class Variable(Value):
    """A value in memory, read afresh at each use."""

    def __init__(self, address: Value, type: str = "i64") -> None:
        super().__init__(address.f, type, "")
        self.address = address

    def get(self) -> Value:
        return self.address.load(self.type)

    def set(self, value: Operand) -> None:
        self.address.store(self.like(value))

    def atomic_get(self) -> Value:
        return self.f.emit(self.type, f"load atomic {self.type}, {self.address} seq_cst, align 8")

    def atomic(self, operation: str, operand: Int) -> Value:
        """Apply "add", "sub" or "xchg" in one step that all threads see in order. Gives the old value."""
        return self.f.emit(self.type, f"atomicrmw {operation} {self.address}, {self.like(operand)} seq_cst")


class Deferred(Value):
    """A value whose instructions are emitted at its first use, or earlier at `place`."""

    def __init__(self, f: Function, type: str, emit: Callable[[], Value]) -> None:
        super().__init__(f, type, "")
        self._emit = emit
        self._value: Value | None = None

    def place(self) -> None:
        if self._value is None:
            self._value = self._emit()

    def get(self) -> Value:
        self.place()
        assert self._value is not None
        return self._value


class Function:
    """One function under construction. `parameters` maps names to types."""

    def __init__(self, parameters: dict[str, str], returns: str = "void") -> None:
        self.arguments = {name: Value(self, type, f"%{name}") for name, type in parameters.items()}
        self.returns = returns
        self.keep_order = False  # set by a generator that has scheduled its instructions itself
        self.any_vlen = False  # see Isa.accept_longer_vectors
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __getitem__(self, name: str) -> Value:
        return self.arguments[name]

    def text(self, name: str, attributes: str) -> str:
        head = f"define {self.returns} @{name}({', '.join(map(str, self.arguments.values()))})"
        attributes += ' nounwind noinline "no-builtins" "no-jump-tables"="true"'
        end = "  ret void" if self.returns == "void" else "  unreachable"
        return "\n".join([f"{head} {attributes} {{", *self._slots, *self._lines, end, "}\n"])

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, type: str, instruction: str) -> Value:
        name = self._fresh("%v")
        self.do(instruction if type == "void" else f"{name} = {instruction}")
        return Value(self, type, name)

    def value(self, x: Operand, type: str | None = None) -> Value:
        """`x` as a value of `type`: a number becomes a constant, and a scalar fills a vector."""
        if isinstance(x, Value):
            if type is None or x.type == type or not type.startswith("<"):
                return x.get()
            first = self.emit(type, f"insertelement {type} poison, {x}, i64 0")
            everywhere = f"{retyped(type, 'i32')} zeroinitializer"
            return self.emit(type, f"shufflevector {first}, {type} poison, {everywhere}")
        type = type or "i64"
        element = element_of(type)
        if element == "ptr":
            literal = "null"
        elif element in ("half", "float"):  # LLVM spells every float as the bits of a double
            literal = "0x" + struct.pack(">d", ctypes.c_float(x).value).hex()
        else:
            literal = str(x)
        return Value(self, type, f"splat ({element} {literal})" if type != element else literal)

    def call(self, returns: str, callee: str | Value, *arguments: Int | str) -> Value:
        """Call an intrinsic, which LLVM declares by itself, or an address."""
        name = callee if isinstance(callee, str) else callee.cast("inttoptr", "ptr").get().name
        listed = ", ".join(a if isinstance(a, str) else str(self.value(a)) for a in arguments)
        return self.emit(returns, f"call {returns} {name}({listed})")

    def where(self, condition: Value, yes: Operand, no: Operand) -> Value:
        type = next((x.type for x in (yes, no) if isinstance(x, Value)), "i64")
        type = retyped(condition.type, element_of(type))
        return self.emit(type, f"select {condition}, {self.value(yes, type)}, {self.value(no, type)}")

    def min(self, a: Int, b: Int) -> Value:
        return self.call("i64", "@llvm.smin", a, b)

    def max(self, a: Int, b: Int) -> Value:
        return self.call("i64", "@llvm.smax", a, b)

    def ceil_div(self, a: Int, b: Int) -> Value:
        return (self.value(a) + b - 1) / b

    def barrier(self) -> None:
        """Emits no instruction, but keeps LLVM from moving loads across this point."""
        self.do('fence syncscope("singlethread") seq_cst')

    def stack(self, type: str, align: int = 64) -> Value:
        name = self._fresh("%s")
        self._slots.append(f"  {name} = alloca {type}, align {align}")
        return Value(self, "ptr", name)

    def variable(self, initial: Operand) -> Variable:
        initial = self.value(initial)
        variable = Variable(self.stack(initial.type, 8), initial.type)
        variable.set(initial)
        return variable

    def leave(self, result: Int | None = None) -> None:
        self.do("ret void" if result is None else f"ret {self.value(result)}")
        self._lines.append(f"{self._fresh('dead')}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        self.do(f"br {condition}, label %{then}, label %{after}")
        self._lines.append(f"{then}:")
        yield
        self.do(f"br label %{after}")
        self._lines.append(f"{after}:")

    @contextmanager
    def repeat(self, again: Variable) -> Iterator[None]:
        """Run the body while `again` holds. The test is at the bottom: one branch an iteration."""
        with self.when(again):
            body, after = self._fresh("loop"), self._fresh("done")
            self.do(f"br label %{body}")
            self._lines.append(f"{body}:")
            yield
            self.do(f"br {again}, label %{body}, label %{after}")
            self._lines.append(f"{after}:")

    @contextmanager
    def block(self) -> Iterator[Callable[[Value], None]]:
        """Gives a function that skips the rest of the body if a condition holds."""
        after = self._fresh("after")

        def skip_if(condition: Value) -> None:
            following = self._fresh("then")
            self.do(f"br {condition}, label %{after}, label %{following}")
            self._lines.append(f"{following}:")

        yield skip_if
        self.do(f"br label %{after}")
        self._lines.append(f"{after}:")

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Run the body until it leaves the function, or a `block` round it."""
        with self.repeat(self.variable(self.value(1, "i1"))):
            yield

    @contextmanager
    def loop(self, stop: Int, step: Int = 1, counter: Variable | None = None) -> Iterator[Value]:
        """`for i in range(0, stop, step)`, or from wherever `counter` stands."""
        counter = self.variable(0) if counter is None else counter
        again = self.variable(counter < stop)
        with self.repeat(again):
            index = counter.get()
            yield index
            counter.set(index + step)
            again.set(counter < stop)
