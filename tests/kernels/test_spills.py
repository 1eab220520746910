"""No RVV kernel moves a whole register group through the stack in a hot loop."""

import itertools
import os
import re
from dataclasses import replace

import pytest

import brgemm
from brgemm.isa.capabilities import BYTES, QUANTIZED, TABLE
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.isa.targets import MAX_ROWS, TARGETS
from brgemm.jit import compiler
from brgemm.kernels.micro.dot import Dot
from brgemm.primitives.gemm.plan import kernels_for
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import tilings
from brgemm.primitives.weights import gguf
from brgemm.primitives.weights.layout import block_panels, dense, panels_for

MULTIPLY_ADD = re.compile(r"\bv[fw]*(macc|madd)")
WHOLE_STORE, WHOLE_LOAD = re.compile(r"\bvs[1248]r\.v"), re.compile(r"\bvl[1248]r(e\d+)?\.v")
VECTOR_FRAME = re.compile(r"\bsub\s+sp, sp, ")
# Registers are allotted alike at every VLEN, so these have each tile shape, schedule and way between them.
CORES = ["rvv256", "spacemit-x60", "spacemit-a100", "spacemit-x100", "xuantie-c920v2"]


def hot_loops(assembly):
    """The lines of each innermost loop that has a multiply-add."""
    lines = assembly.splitlines()
    labels = {line.split(":")[0]: i for i, line in enumerate(lines) if line.startswith(".LBB")}
    jumps = ((re.search(r"^\s+(b\w+|j)\s.*?(\.LBB\w+)", line), i) for i, line in enumerate(lines))
    loops = [(labels[jump[2]], i) for jump, i in jumps if jump and labels[jump[2]] < i]
    loops = [(start, end) for start, end in loops if any(map(MULTIPLY_ADD.search, lines[start:end]))]
    for start, end in loops:
        if not any(start <= first and last <= end for first, last in set(loops) - {(start, end)}):
            yield lines[start:end]


def spills(assembly):
    loops = list(hot_loops(assembly))
    assert loops, "no hot loop was found"
    # LLVM also loads operands as whole registers, so a load counts only where the stack has room for vectors.
    moves = [WHOLE_STORE, WHOLE_LOAD] if VECTOR_FRAME.search(assembly) else [WHOLE_STORE]
    return [line for loop in loops for line in loop if any(move.search(line) for move in moves)]


def test_a_spill_would_be_seen():
    isa = TARGETS["rvv256"].isa
    plain = Problem(100, 100, 100, layouts=(panels_for(TARGETS["rvv256"], "float32"),))
    tiling = next(tilings(plain, TARGETS["rvv256"], "packed", "float32"))
    found = spills(compiler.assembly(tiling.kernel(isa.registers // tiling.tile.lmul + 1, tail=False), isa))
    assert any(map(WHOLE_STORE.search, found))
    assert any(map(WHOLE_LOAD.search, found))


def problems(target, row, way):
    """Shapes that reach every tile, as a layer keeps its weights and as a one-off call finds them."""
    panels = panels_for(target, way.packed)
    width, lanes = panels.width, target.isa.lanes
    zeros = [frozenset(), frozenset(["src_zero", "wei_zero"])] if row.src in BYTES else [frozenset()]
    for mb, operands in itertools.product([*range(1, MAX_ROWS + 1), 5 * MAX_ROWS], zeros):
        # Only one or two rows get tiles that are wider than a panel, and so have longer tails.
        for tail in range(0, width * (8 if mb <= 2 else 1) + 1, lanes):
            oc = 8 * width + tail
            problem = Problem(mb, 256, oc, src=row.src, weights=row.weights, operands=operands)
            yield "packed", replace(problem, layouts=(panels,))
            for impl in ("direct", "packed", "dot"):
                layouts = dense(row.weights, oc, 256, transposed=impl == "direct")
                yield impl, replace(problem, layouts=layouts)


def planned_kernels():
    """Each micro-kernel that the planner can choose, with one target that has it."""
    found = {}
    for name, row in itertools.product(CORES, TABLE.values()):
        target = TARGETS[name]
        if (way := row.on(target).way) and row.weights not in QUANTIZED.values():
            for impl, problem in problems(target, row, way):
                for tiling in tilings(problem, target, impl, way.operand):
                    for tail in (False, True):
                        for kernel in kernels_for(
                            tiling, range(problem.mb, problem.mb + 1), problem.oc, tail=tail
                        ).values():
                            found.setdefault((kernel, target.isa.in_order), target)
    return [(kernel, target) for (kernel, _), target in found.items()]


def most_crowded(kernels):
    """Of the kernels that differ only in size, the one that needs the most registers."""
    largest = {}
    shapes = [(getattr(kernel, "shape", kernel), kernel, target) for kernel, target in kernels]
    for shape, kernel, target in sorted(shapes, key=lambda x: x[0].rows * getattr(x[0], "columns", 1)):
        sizes = dict.fromkeys(["rows", "columns"] if isinstance(kernel, Dot) else ["rows"], 0)
        largest[replace(shape, **sizes), target.isa.in_order] = kernel, target
    return list(largest.values())


def test_planned_kernels():
    """BRGEMM_TEST_EVERY_TILE=1 checks the smaller tiles too, which takes a minute."""
    kernels = planned_kernels()
    kernels = kernels if os.environ.get("BRGEMM_TEST_EVERY_TILE") else most_crowded(kernels)
    spilling = [f"{on.name}: {kernel}" for kernel, on in kernels if spills(compiler.assembly(kernel, on.isa))]
    assert len(kernels) > 50
    assert not spilling, "\n".join(spilling)


@pytest.mark.parametrize("name", ["spacemit-x60", "xuantie-c920v2"])
def test_tiles_of_block_formats(name):
    """A sum or a few scales may wait on the stack during a part, but nothing moves in each step."""
    target, spilling = TARGETS[name], []
    formats = [kind.format for kind in gguf.TYPES.values()]
    formats += [BLOCK_FORMATS[x] for x in ("int4-g16-float32-int8", "int8-g32-float32-float32")]
    for format, (compute, mb) in itertools.product(formats, [(None, 2), ("int8", 1), ("int8", 8)]):
        problem = Problem(mb, 256, 256, layouts=(block_panels(target, format, compute),), compute=compute)
        tiling = next(tilings(problem, target, "packed", compute or "float32"))
        if len(spills(compiler.assembly(tiling.kernel(tiling.tile.rows, tail=False), target.isa))) > 8:
            spilling.append((format.name, compute, mb))
    assert not spilling


@pytest.mark.parametrize("target", ["spacemit-x60", "spacemit-a100", "spacemit-x100", "xuantie-c920v2"])
def test_public_kernels(target):
    core, spilling = TARGETS[target], []
    rows = [row for row in TABLE.values() if row.weights not in QUANTIZED.values() and row.src != "int8"]
    for row, batch in zip(rows, itertools.cycle(["stride", "offset", "address"]), strict=False):
        options = {"dtype": row.src, "b_dtype": row.weights, "out_dtype": "float32", "activation": "gelu"}
        zeros = {"a_zero_point": 3, "b_zero_point": 5} if row.weights == "uint8" else {}
        descriptor = brgemm.Descriptor(60, core.panel, 64, batch, bias=True, **options, **zeros)
        if spills(brgemm.kernel(descriptor, target).asm):
            spilling.append(descriptor)
    assert not spilling, "\n".join(map(str, spilling))
