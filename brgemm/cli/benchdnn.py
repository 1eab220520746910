"""Problems as oneDNN's benchdnn spells them, such as `mb32ic768oc3072`."""

import math
import re
from typing import NamedTuple

from brgemm.errors import InvalidArgumentError

DEFAULT_MB = 2
MAX_SIZE, MAX_IC, MAX_ELEMENTS = 2**31 - 1, 2**24, 2**40
_FIELD = re.compile(r"[\s_]*(mb|ic|id|ih|iw|oc)\s*([0-9]+)[\s_]*", re.IGNORECASE | re.ASCII)


class Shape(NamedTuple):
    mb: int
    ic: int  # times any spatial sizes
    oc: int

    def __str__(self) -> str:
        return f"mb{self.mb}ic{self.ic}oc{self.oc}"


def parse(text: str) -> Shape:
    try:
        return _shape(_fields(text.strip()))
    except ValueError as error:
        raise InvalidArgumentError(f"the problem is {text[:80]!r}: {error}") from None


def _fields(text: str) -> dict[str, int]:
    fields: dict[str, int] = {}
    while found := _FIELD.match(text):
        name = found[1].lower()
        digits = found[2]
        text = text[found.end() :]
        if name in fields:
            raise ValueError(f"{name} is given twice")
        if len(digits) > 20 or not 1 <= int(digits) <= MAX_SIZE:
            raise ValueError(f"{name} must be from 1 to {MAX_SIZE}")
        fields[name] = int(digits)
    if not fields or text[:1] not in ("", "n", "N"):  # what follows an n is the problem's name
        where = f"cannot read {text[:20]!r}; " if fields else ""
        raise ValueError(f"{where}it must be spelt like mb32ic768oc3072")
    return fields


def _shape(fields: dict[str, int]) -> Shape:
    if missing := [name for name in ("ic", "oc") if name not in fields]:
        raise ValueError(f"it needs {' and '.join(missing)}")
    depth, height, width = (fields.get(name) for name in ("id", "ih", "iw"))
    if depth and bool(height) != bool(width):
        raise ValueError("id needs both ih and iw, or neither")
    # The highest spatial size alone stands for a cube or a square.
    spatial = (depth or 1, height or depth or 1, width or height or depth or 1)
    mb, ic, oc = fields.get("mb", DEFAULT_MB), fields["ic"] * math.prod(spatial), fields["oc"]
    if ic > MAX_IC:
        raise ValueError(f"ic, times any spatial sizes, must be at most {MAX_IC}")
    if max(mb * ic, oc * ic, mb * oc) > MAX_ELEMENTS:
        raise ValueError("an operand would have more than 2**40 elements")
    return Shape(mb, ic, oc)
