"""A script: calls of C functions and loads, each with the answer that it expects, as one built-in function.

After a model's weights have passed through the caches, each object that Python touches is a miss to memory.
A script does what the Python round a program would, and touches only the arguments.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Pointer, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.lookup import Interpreter, LookupArguments, NumpyArray, circumstances
from brgemm.runtime.pool import Control
from brgemm.runtime.steps import Location

LOAD, VALUE = range(2)  # in place of a function: the word at the first argument, or that argument itself
ARGUMENTS = 5


class Action(Struct):
    """The `Location` of each argument follows: one of the script's words, plus a constant."""

    function: Word
    answer: Word  # the index of the word that takes it
    mask: Word  # the script ends unless these bits of it ...
    expected: Word  # ... are these
    owned: Word  # it is a new reference, to be dropped at the end. If it is null, the script ends too


ACTION_BYTES = Action.SIZE + ARGUMENTS * Location.SIZE


class ScriptHead(Struct):
    """Its actions follow."""

    python: Interpreter
    pool: Pointer
    threads: Word
    recheck: Word  # an object that says whether the CPUs are as planned, and readies the workers; or 0
    circumstances: Word  # in which it last said so
    words: Pointer
    owned: Pointer  # room for a word for each action
    given: Word  # the index of the word that takes the function's argument ...
    result: Word  # ... and of the one that it gives
    count: Word  # of actions


@dataclass(frozen=True)
class RunScript(Routine):
    """Gives None if an answer is not as expected. Holding the spare workspace guards its words too."""

    object_head: int = object.__basicsize__

    def emit(self, isa: Isa) -> Function:
        given = LookupArguments()
        f = given.f
        script = ScriptHead(NumpyArray(given.table + self.object_head).data)
        python = script.python
        control = Control(script.pool)
        words = Words(script.words.get())
        result = f.variable(python.none)

        holds_spare = f.variable(_cpus_suit(isa, script))
        with f.when(holds_spare):
            holds_spare.set(control.spare_busy.atomic("xchg", 1).eq(0))
        owned, owned_count = Words(script.owned.get()), f.variable(0)
        with f.when(holds_spare), f.block() as stop_if:
            words[script.given].set(given.operands.cast("ptrtoint", "i64"))
            with f.loop(script.count) as index:
                action = Action(script.address + ScriptHead.SIZE + index * ACTION_BYTES)
                answer = _answer(action, words)
                stop_if(f.where(action.owned.ne(0), answer.eq(0), (answer & action.mask).ne(action.expected)))
                words[action.answer].set(answer)
                with f.when(action.owned.ne(0)):
                    owned[owned_count].set(answer)
                    owned_count.set(owned_count + 1)
            result.set(words[script.result])
        f.call("void", python.incref, result)
        with f.when(holds_spare):
            with f.when(result.eq(python.none)):
                f.call("void", python.clear_error)  # Python will meet it again
            with f.loop(owned_count) as index:
                f.call("void", python.decref, owned[index])
            control.spare_busy.atomic("xchg", 0)
        f.leave(result)
        return f


def _answer(action: Action, words: Words) -> Value:
    f = action.address.f

    def argument(index: int) -> Value:
        location = Location.at(action.address + Action.SIZE, index)
        return words[location.base] + location.distance

    answer = f.variable(argument(0))
    with f.when(action.function.eq(LOAD)):
        answer.set(answer.cast("inttoptr", "ptr").load())
    with f.when(action.function > VALUE):
        answer.set(f.call("i64", action.function, answer, *map(argument, range(1, ARGUMENTS))))
    return answer.get()


def _cpus_suit(isa: Isa, script: ScriptHead) -> Value:
    """Python is asked only if something has changed. Leaves if it raises."""
    f = script.address.f
    python = script.python
    control = Control(script.pool)
    suit = f.variable(script.recheck.eq(0))
    with f.when(script.recheck.ne(0)):
        digest, cpu = circumstances(isa, python, control, script.threads)
        suit.set(digest.eq(script.circumstances) & cpu.eq(control.placed_for))
        with f.when(suit.eq(0)):
            answer = f.call("i64", python.call, script.recheck)
            with f.when(answer.eq(0)):
                f.leave(0)
            suit.set(answer.eq(python.true))
            f.call("void", python.decref, answer)
            with f.when(suit):
                script.circumstances.set(digest)
                control.placed_for.set(cpu)
    return suit
