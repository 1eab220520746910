"""Compiles kernels into the copy of the package that this imports. `ci/wheel` runs it, with its arguments."""

import sys

from brgemm.cli import building
from brgemm.errors import BrgemmError, choice
from brgemm.isa import levels
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache, packaged

RVV_TARGETS = [name for name, target in TARGETS.items() if target.isa.arch == "riscv64"]


def main(names: list[str]) -> None:
    targets = [TARGETS[choice("a target", name, RVV_TARGETS)] for name in names or RVV_TARGETS]
    blobs = {name: blob for name, blob in building.entries(targets) if blob}
    isas = {level for target in targets for level in levels.stored(target.isa)}
    packaged.write(packaged.PATH, blobs, isas, cache.generator())
    print(
        f"compiled {len(blobs)} kernels for {', '.join(target.name for target in targets)}", file=sys.stderr
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BrgemmError as error:
        sys.exit(f"wheel: {error}")
