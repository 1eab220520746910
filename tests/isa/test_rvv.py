"""What the RVV back end must do for real cores, which QEMU would let pass."""

import re

import numpy as np
import pytest
from support import assert_exact, ints, operands, product, wide

import brgemm
from brgemm.isa.targets import LINE, TARGETS
from brgemm.jit import compiler
from brgemm.kernels.micro.nest import TileShape
from brgemm.kernels.micro.product import product_for
from brgemm.kernels.micro.tile import Tile
from brgemm.runtime import selection


@pytest.mark.parametrize("src_type", [np.float16, np.float32])
def test_no_widening_float_instruction_has_a_fractional_lmul(src_type):
    target, widenings = TARGETS["spacemit-a100"], 0
    src, wei = ints(9, 70, dtype=src_type), ints(target.panel + 3, 70, dtype=np.float16)
    layer = brgemm.InnerProduct(wei, target=target.name, out_dtype="float32")
    assert_exact(layer(src), product(src, wei))
    for routine in layer.explain(src).job_plan.routines:
        for line in compiler.assembly(routine, target.isa).splitlines():
            if "vset" in line:
                setting = line
            elif "vfw" in line:
                widenings += 1
                assert not re.search(r"mf\d", setting), routine
    assert widenings


@pytest.mark.parametrize("name", ["rvv128", "rvv256", "rvv1024"])
def test_prefetching_skips_no_line(name):
    target, tuning = TARGETS[name], TARGETS[name].tuning
    shape = TileShape(2, 1, tuning.lmul, 1, 4, product_for("float32", "float32", "float32"))
    steps = 4 + 1  # the unrolled loop's, and the lone one
    hints = compiler.assembly(Tile(shape, prefetch=1), target.isa).count("prefetch.r")
    assert hints >= (steps - 1) * target.panel * 4 // LINE


@pytest.fixture
def moved(monkeypatch):
    """Runs the code of any target on a core whose VLEN is the argument."""
    machine = selection.machine

    def move(vlen):
        monkeypatch.setattr(selection, "machine", lambda *_: machine(TARGETS[f"rvv{vlen}"]))

    return move


def test_a_public_kernel_is_right_on_a_longer_vector_and_traps_on_a_shorter(moved):
    kernel = brgemm.kernel(brgemm.Descriptor(3, 37, 5, ldc=200, activation="relu"), "rvv256")
    a, b, c = ints(2, 3, 5), ints(2, 5, 37), np.full((3, 200), 7, np.float32)

    def call_the_function():
        machine = selection.machine(TARGETS["rvv256"])
        function = machine.address(kernel.routine, TARGETS["rvv256"].isa)
        with machine.mapped([c, a, b]) as (at_c, at_a, at_b):
            machine.call(function, at_a, at_b, at_c, len(a), a[0].size, b[0].size, 0)

    moved(1024)
    call_the_function()
    assert_exact(c[:, :37], np.maximum((wide(a) @ wide(b)).sum(axis=0), 0))
    assert (c[:, 37:] == 7).all()
    moved(128)
    with pytest.raises(brgemm.ExecutionError):
        call_the_function()


def test_a_job_refuses_a_core_with_another_vlen(moved, variant):
    (src, wei, bias), out = operands(3, 9, 70), np.zeros((3, 70), np.float32)
    moved(1024)
    layer = brgemm.InnerProduct(wei, bias, target=variant("rvv256"))
    assert_exact(layer.dequantize(), wei)
    with pytest.raises(brgemm.ExecutionError, match="another VLEN"):
        layer(src, out)
    assert not out.any()
