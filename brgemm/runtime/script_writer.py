"""Writes a script for `RunScript`."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm.arrays import address_of
from brgemm.isa.backend import Isa
from brgemm.isa.records import WORD
from brgemm.runtime import interpreter
from brgemm.runtime.native import c_address, native
from brgemm.runtime.script import ARGUMENTS, LOAD, VALUE, Action, RunScript, ScriptHead
from brgemm.runtime.steps import Cursor

C_INT = 0xFFFFFFFF  # the mask for an answer of that type
_LOCATIONS = struct.Struct(f"{2 * ARGUMENTS}q")


@dataclass(frozen=True)
class Answer:
    """One of a script's words, plus a constant."""

    index: int
    offset: int = 0

    def __add__(self, offset: int) -> "Answer":
        return Answer(self.index, self.offset + offset)


class _Script(np.ndarray[Any, np.dtype[np.int64]]):
    held: list[object]  # what it points at


class ScriptWriter:
    """Answers go into new words, or `into` one of the first `reserved`. Word 0 must stay 0.

    A `Cursor` lies before the words, so that `RunSteps` can take them for its bases.
    """

    def __init__(self, reserved: int) -> None:
        self.given = Answer(reserved)  # the built-in function's argument
        self._start = Answer(reserved + 1)  # the address of word 0
        self._word_count = reserved + 2
        self._actions: list[bytes] = []
        self._held: list[object] = []

    def constant(self, item: object) -> int:
        """The address of an object, which the script keeps alive."""
        self._held.append(item)
        return id(item)

    def address(self, answer: Answer) -> Answer:
        return self._start + answer.index * WORD

    def call(
        self,
        function: str | int,
        *arguments: Answer | int,
        into: int | None = None,
        expected: int | None = None,
        mask: int = -1,
        owned: bool = False,
    ) -> Answer:
        """`function` is a C function's name or address, LOAD or VALUE. The keywords are as in `Action`."""
        if into is None:
            into = self._word_count
            self._word_count += 1
        action = Action.pack(
            function=c_address(function) if isinstance(function, str) else function,
            answer=into,
            mask=0 if expected is None else mask,
            expected=expected or 0,
            owned=owned,
        )
        places = [(0, x) if isinstance(x, int) else (x.index, x.offset) for x in arguments]
        words = [word for place in places for word in place]
        self._actions.append(action + _LOCATIONS.pack(*words, *[0] * (2 * ARGUMENTS - len(words))))
        return Answer(into)

    def load(self, address: Answer | int, **keywords: Any) -> Answer:
        return self.call(LOAD, address, **keywords)

    def value(self, value: Answer | int, **keywords: Any) -> Answer:
        return self.call(VALUE, value, **keywords)

    def finish(
        self, result: Answer, isa: Isa, *, threads: int, recheck: Callable[[], bool] | None
    ) -> Callable[[Any], Any]:
        """The built-in function. The keywords are as in `ScriptHead`."""
        words = np.zeros(Cursor.SIZE // WORD + self._word_count, np.int64)[Cursor.SIZE // WORD :]
        owned = np.zeros(len(self._actions), np.int64)
        words[self._start.index] = address_of(words)
        head = ScriptHead.pack(
            python=interpreter.ADDRESSES,
            pool=native().pool_address,
            threads=threads,
            recheck=self.constant(recheck) if recheck else 0,
            circumstances=-1,
            words=address_of(words),
            owned=address_of(owned),
            given=self.given.index,
            result=result.index,
            count=len(self._actions),
        )
        script = np.frombuffer(bytearray().join([head, *self._actions]), np.int64).view(_Script)
        script.held = [*self._held, words, owned]
        return interpreter.builtin(native().address(RunScript(), isa), script)
