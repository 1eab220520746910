"""Element-wise operations on 8-bit levels, for the front ends."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import BYTES, Way
from brgemm.isa.elements import limits
from brgemm.isa.targets import Target
from brgemm.kernels.drivers.levels import LevelsDriver, RangeDriver, ScaleDriver, TableDriver, Term
from brgemm.primitives.common.checks import check_out, float_way
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import PlainPlan, size_class
from brgemm.primitives.rows.arithmetic import broadcast_shape
from brgemm.primitives.rows.walking import HEAVY, LIGHT, Problem, Walking, lmul_for, walked_call, write
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.shortcuts import Variation
from brgemm.strides import Sizes


class Levels(NamedTuple):
    """Bytes that stand for `(level - zero_point) * scale`. The methods compute as ONNX's reference does."""

    type: str
    scale: float
    zero_point: int

    def to_floats(self, levels: Array) -> Array:
        return (levels.astype(FLOAT32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def from_floats(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return arrays.rounded(values / np.float32(self.scale), self.type, self.zero_point)

    def every_value(self) -> Array:
        """What each of the 256 bytes stands for, in the order of a table."""
        return self.to_floats(np.arange(256, dtype=np.uint8).view(self.type))

    def table_to(self, other: "Levels") -> bytes:
        """For `translate` to requantise with."""
        return other.from_floats(self.every_value()).tobytes()


def _read(name: str, value: Any, *types: str) -> Array:
    array = arrays.read(name, value)
    if arrays.type_name(array.dtype) not in types:
        raise invalid(f"the type of {name}", arrays.type_name(array.dtype), f"must be {' or '.join(types)}")
    return array


class _OnLevels(Walking):
    def types(self, problem: Problem) -> tuple[str, ...]:
        return BYTES


@dataclass(frozen=True)
class Scale(_OnLevels):
    """From float32 to levels, or back. Its operands are out, src, one scale and one zero point."""

    quantizes: bool

    def check(self, *given: Any) -> Call:
        scale = _read("the scale", given[2], "float32")
        zero = _read("the zero point", given[3], *BYTES)
        if scale.size != 1 or zero.size != 1:
            raise invalid("the number of scales or zero points", max(scale.size, zero.size), "must be 1")
        src = _read("src", given[1], "float32" if self.quantizes else zero.dtype.name)
        inputs = src, scale.reshape(()), zero.reshape(())
        return walked_call(given[0], inputs, src.shape, zero.dtype if self.quantizes else FLOAT32, like=[src])

    def cost(self) -> int:
        return HEAVY if self.quantizes else LIGHT

    def driver(self, problem: Problem) -> ScaleDriver:
        return ScaleDriver(problem.types[-1], self.quantizes)

    def on_numpy(self, call: Call, result: Array) -> None:
        src, scale, zero = map(np.asarray, call.inputs)
        levels = Levels(zero.dtype.name, float(scale), int(zero))
        write(result, levels.from_floats(src) if self.quantizes else levels.to_floats(src))


@dataclass(frozen=True)
class Translate(_OnLevels):
    """Any function of one level. Its operands are out and src."""

    table: bytes  # the result for each of the 256 bytes
    type: str  # of the result

    def check(self, *given: Any) -> Call:
        src = _read("src", given[1], *BYTES)
        return walked_call(given[0], [src], src.shape, np.dtype(self.type), like=[src])

    def own_parameters(self) -> bytes:
        assert len(self.table) == 256
        return self.table

    def driver(self, problem: Problem) -> TableDriver:
        return TableDriver(table_lmul(self.options.target, problem.axes[0].size), _is_strided(problem))

    def on_numpy(self, call: Call, result: Array) -> None:
        write(result, np.frombuffer(self.table, self.type)[np.asarray(call.inputs[0]).view(np.uint8)])


def _is_strided(problem: Problem) -> bool:
    return any(stride != 1 for stride in problem.axes[0].strides)


def table_lmul(target: Target, columns: int) -> int:
    """Bytes fill a quarter of a group's registers, so long rows can take four times the lanes."""
    lmul = lmul_for(target, columns)
    return 4 * lmul if target.isa.backend.free_tails and columns >= 16 * lmul * target.isa.lanes else lmul


@dataclass(frozen=True)
class LevelsArithmetic(_OnLevels):
    """Within one level of the same in float32. Its operands are out, left and right, which broadcast."""

    name: str  # "add", "subtract" or "multiply"
    left: Levels
    right: Levels
    result: Levels

    def check(self, *given: Any) -> Call:
        inputs = _read("left", given[1], self.left.type), _read("right", given[2], self.right.type)
        return walked_call(
            given[0], inputs, broadcast_shape(*inputs), np.dtype(self.result.type), like=inputs
        )

    def cost(self) -> int:
        return HEAVY

    def own_parameters(self) -> bytes:
        left, right = self.left, self.right
        left_scale = left.scale * (right.scale if self.name == "multiply" else 1)
        right_scale = right.scale * (-1 if self.name == "subtract" else 1)
        terms = b""
        for levels, scale in ((self.result, 0), (left, left_scale), (right, right_scale)):
            flip = -limits(levels.type)[0]
            terms += Term.pack(
                flip=flip, zero_point=levels.zero_point + flip, factor=scale / self.result.scale
            )
        return terms

    def driver(self, problem: Problem) -> LevelsDriver:
        lmul = lmul_for(self.options.target, problem.axes[0].size)
        return LevelsDriver(self.name == "multiply", lmul, _is_strided(problem))

    def on_numpy(self, call: Call, result: Array) -> None:
        left, right = map(np.asarray, call.inputs)
        values = getattr(np, self.name)(self.left.to_floats(left), self.right.to_floats(right))
        write(result, self.result.from_floats(values))


class FitRange(Operation[Call, range]):
    """As `RangeDriver`. Its operands are out and a vector, and its problem is that one's size class."""

    def check(self, *given: Any) -> Call:
        src = arrays.with_rows(_read("src", given[1], "float32"))
        out = check_out(given[0], (2,), FLOAT32)
        return Call(inputs=[src], out=out, shape=(2,), dtype=FLOAT32, multiply_adds=src.size)

    def problem(self, call: Call, out_strides: Sizes) -> range:
        return size_class(call.multiply_adds, per_octave=1)

    def way(self, problem: range) -> Way:
        return float_way(self.options.target, ["float32"])

    def plan(self, problem: range, cpus: int) -> PlainPlan:
        work = problem[-1] * LIGHT
        return PlainPlan(Work(driver=RangeDriver(), operands=2, multiply_adds=work, between_checkpoints=work))

    def variations(self, call: Call, problem: range, given: Arrays) -> Variations[range]:
        return [(problem, Variation({(1, -1): 0}, problem))]

    def on_numpy(self, call: Call, result: Array) -> None:
        [src] = map(np.asarray, call.inputs)
        low, high = np.fmin.reduce(src, initial=0), np.fmax.reduce(src, initial=0)
        result[0] = 1 if low == high else (high - low) / np.float32(255)
        result[1] = np.fmin(-low / result[0], 255)
