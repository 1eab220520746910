"""Profile files: a target's name and tuning as JSON. `brgemm tune` writes one, and a bundle carries one."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from brgemm import files
from brgemm.errors import choice, integer, invalid
from brgemm.isa.backend import Isa
from brgemm.isa.targets import KIB, MAX_ROWS, TARGETS, Target, Tuning

FORMAT = 1
IN_BUNDLE = "profile.json"


def check(tuning: Tuning, isa: Isa) -> Tuning:
    """Refuse a tuning for which the kernels would not compile, or would spill."""
    for name, allowed in (("lmul", isa.lmuls), ("unroll", (4, 8, 16, 32))):
        if integer(name, getattr(tuning, name), 1, 32) not in allowed:
            raise invalid(name, getattr(tuning, name), f"must be one of {allowed}")
    groups = isa.registers // tuning.lmul
    integer("vectors", tuning.vectors, 1, min(4, groups // 4))
    integer("rows", tuning.rows, 1, min(MAX_ROWS, isa.tile_rows(tuning.vectors, tuning.lmul)))
    integer("inner_bytes", tuning.inner_bytes, KIB, 256 * KIB)
    integer("outer_bytes", tuning.outer_bytes, 4 * KIB, 4096 * KIB)
    if not isinstance(tuning.prefetch, bool):
        raise invalid("prefetch", tuning.prefetch, "must be true or false")
    return tuning


def write(path: Path, target: Target, **origin: str) -> None:
    """`origin` says what the profile is good for, and must match when it is read."""
    content = {"format": FORMAT, "target": target.name, **origin, "tuning": asdict(target.tuning)}
    with files.replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read(path: Path, **origin: str) -> Target:
    """Raises OSError or ValueError if the file is missing, damaged or foreign."""
    try:
        content = json.loads(path.read_bytes())
        for key, expected in {"format": FORMAT, **origin}.items():
            if content[key] != expected:
                raise ValueError(f"its {key} is {content[key]!r}, not {expected!r}")
        target = TARGETS[choice("target", content["target"], TARGETS)]
        return replace(target, tuning=check(Tuning(**content["tuning"]), target.isa), note=str(path))
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not a whole profile ({error!r})") from error
