"""The boundary between Python and generated code: records in memory, and functions' arguments.

Each is declared once, as a class with annotated fields. Everything goes by name, and a name that is
unknown or missing raises.
"""

import ctypes
import inspect
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, get_args

from brgemm.isa.ir import SIZE_OF, Function, Int, Operand, Value, Variable

Word: TypeAlias = Annotated[Variable, "i64"]
Pointer: TypeAlias = Annotated[Variable, "ptr"]
Float: TypeAlias = Annotated[Variable, "float"]
WORD = 8  # bytes
T = TypeVar("T")


class Words:
    """An array of words. A field of six is declared as `Annotated[Words, 6]`."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, index: Int) -> Variable:
        return Variable(self.address + index * WORD)


def _require_names(owner: type, declared: Collection[str], given: Collection[str]) -> None:
    unknown, missing = {*given} - {*declared}, {*declared} - {*given}
    if unknown or missing:
        raise TypeError(f"{owner.__name__}: unknown {sorted(unknown)}, missing {sorted(missing)}")


@dataclass(frozen=True)
class _Field:
    """One field of a Struct. It starts on a word, whatever it holds."""

    offset: int
    kind: Any  # an IR type, a number of words, or a Struct

    @property
    def size(self) -> int:
        if isinstance(self.kind, str):
            return WORD
        return int(self.kind * WORD if isinstance(self.kind, int) else self.kind.SIZE)

    def __get__(self, record: "Struct", owner: type) -> Any:
        address = record.address + self.offset
        if isinstance(self.kind, str):
            return Variable(address, self.kind)
        return Words(address) if isinstance(self.kind, int) else self.kind(address)

    def pack(self, value: Any) -> bytes:
        if self.kind == "float":
            return bytes(ctypes.c_float(value)) + bytes(WORD - SIZE_OF["float"])
        if isinstance(self.kind, str):
            return struct.pack("q", value)
        if isinstance(self.kind, int):
            return struct.pack(f"{self.kind}q", *value)
        if len(value) != self.size:
            raise TypeError(f"{len(value)} bytes are not a packed {self.kind.__name__}")
        return bytes(value)


class Struct:
    """A record in memory. An instance is generated code's view of one, and `pack` is how Python fills one.

    A field is a `Word`, a `Pointer`, a `Float`, some `Words` or another Struct.
    """

    SIZE: ClassVar[int] = 0
    _fields: ClassVar[dict[str, _Field]]

    def __init_subclass__(cls) -> None:
        cls._fields = {}
        for name, annotation in inspect.get_annotations(cls).items():
            kind = get_args(annotation)[1] if get_args(annotation) else annotation
            field = cls._fields[name] = _Field(cls.SIZE, kind)
            setattr(cls, name, field)
            cls.SIZE += field.size

    def __init__(self, address: Value) -> None:
        self.address = address.get()

    @classmethod
    def at(cls, array: Value, index: Int) -> Self:
        """One of the records that lie side by side from `array` on."""
        return cls(array + index * cls.SIZE)

    @classmethod
    def offset(cls, name: str) -> int:
        return cls._fields[name].offset

    @classmethod
    def pack(cls, **values: Any) -> bytes:
        """The record's bytes. A field that is a Struct takes that Struct's packed bytes."""
        _require_names(cls, cls._fields, values)
        return b"".join(field.pack(values[name]) for name, field in cls._fields.items())


class Signature:
    """A generated function's arguments. An instance starts such a function, as `f`, and holds them.

    A call in generated code need not name the arguments from `optional_from` on, which are then 0.
    """

    _types: ClassVar[dict[str, str]]
    _returns: ClassVar[str]
    _defaults: ClassVar[dict[str, int]]

    def __init_subclass__(cls, returns: str = "void", optional_from: str = "") -> None:
        cls._types = {name: get_args(kind)[1] for name, kind in inspect.get_annotations(cls).items()}
        cls._returns = returns
        names = list(cls._types)
        cls._defaults = dict.fromkeys(names[names.index(optional_from) :], 0) if optional_from else {}

    def __init__(self) -> None:
        self.f = Function(self._types, self._returns)
        for name, argument in self.f.arguments.items():
            setattr(self, name, self.f.variable(argument))

    @classmethod
    def types(cls) -> dict[str, str]:
        """Each argument's IR type, in order."""
        return dict(cls._types)

    @classmethod
    def ordered(cls, **arguments: T) -> list[T]:
        """The arguments of a call from Python."""
        _require_names(cls, cls._types, arguments)
        return [arguments[name] for name in cls._types]

    @classmethod
    def call(cls, callee: Value, **arguments: Operand) -> Value:
        """Emit a call of the function at the address `callee`."""
        arguments = {**cls._defaults, **arguments}
        _require_names(cls, cls._types, arguments)
        f = callee.f
        values = [f.value(arguments[name], type) for name, type in cls._types.items()]
        return f.call(cls._returns, callee, *values)
