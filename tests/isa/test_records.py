"""Records and arguments go by name, and Python and generated code agree on where a field is."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from support import BOTH

from brgemm.isa.records import Float, Pointer, Signature, Struct, Word, Words
from brgemm.isa.targets import TARGETS
from brgemm.jit.routine import Routine
from brgemm.runtime import selection


class Inner(Struct):
    half: Float
    count: Word


class Outer(Struct):
    first: Word
    three: Annotated[Words, 3]
    inner: Inner


class Arguments(Signature, returns="i64"):
    records: Pointer
    index: Word


@dataclass(frozen=True)
class Digits(Routine):
    def emit(self, isa):
        given = Arguments()
        record = Outer.at(given.records, given.index)
        doubled = (record.inner.half * 2.0).cast("fptosi", "i64")
        given.f.leave(record.first * 1000 + record.three[2] * 100 + doubled * 10 + record.inner.count)
        return given.f


@pytest.mark.parametrize("target", BOTH)
def test_generated_code_reads_what_python_packed(target):
    packed = Outer.pack(inner=Inner.pack(count=4, half=1.5), three=[9, 9, 2], first=1)
    records, machine = (
        np.frombuffer(bytearray(bytes(Outer.SIZE) + packed), np.int64),
        selection.machine(TARGETS[target]),
    )
    function = machine.address(Digits(), TARGETS[target].isa)
    with machine.mapped([records]) as (address,):
        assert machine.call(function, *Arguments.ordered(index=1, records=address)) == 1234


def test_a_name_that_is_unknown_or_missing_raises():
    given = Arguments()
    with pytest.raises(TypeError, match=r"unknown \['cuont'\], missing \['count'\]"):
        Inner.pack(half=1, cuont=2)
    with pytest.raises(TypeError, match=r"missing \['index'\]"):
        Arguments.ordered(records=0)
    with pytest.raises(TypeError, match=r"unknown \['extra'\]"):
        Arguments.call(given.index, records=0, index=0, extra=0)
    with pytest.raises(AttributeError, match="frist"):
        _ = Outer(given.records).frist
    with pytest.raises(TypeError, match="Inner"):
        Outer.pack(first=1, three=[1, 2, 3], inner=b"short")
