"""The matrix unit, as far as a QEMU without it can show. `ci/test-matrix-unit` runs the instruction."""

import itertools
import pickle
import struct
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_exact, ints, misaligned, product

import brgemm
from brgemm import Convolution, InnerProduct
from brgemm.cli import main
from brgemm.isa.capabilities import TABLE
from brgemm.isa.detect import IDENTITIES, Probe, matrix_cpus
from brgemm.isa.targets import MAX_ROWS, TARGETS
from brgemm.jit import cache, compiler
from brgemm.kernels.micro.matrix_product import matrix_tile
from brgemm.kernels.micro.tile import Tile
from brgemm.primitives import inventory
from brgemm.primitives.common import jobs
from brgemm.runtime import matrix_unit

CORES = ["spacemit-x60", "spacemit-a100"]


@pytest.fixture
def twins(monkeypatch):
    """The unit is on a CPU that no thread can reach. So plans are made for it, and its RVV twins run them."""

    def confirmed(target):
        unit = target.matrix_unit
        if not unit or not matrix_unit.switched_on():
            return target
        return replace(target, matrix_unit=replace(unit, cpus=frozenset([1023]), threads=unit.cpu_limit))

    monkeypatch.setattr(matrix_unit, "confirmed", confirmed)


def uses_unit(layer, src):
    return "matrix unit" in str(layer.explain(src))


def cpuinfo(*names):
    lines = "processor\t: {}\nmvendorid\t: {:#x}\nmarchid\t\t: {:#x}\n"
    return "\n".join(lines.format(cpu, *IDENTITIES[name]) for cpu, name in enumerate(names))


@pytest.mark.parametrize(
    ("cores", "side", "expected"),
    [
        (["spacemit-x60"] * 8, 4, range(4)),
        (["spacemit-x100"] * 8 + ["spacemit-a100"] * 8, 4, range(8)),
        (["spacemit-x100"] * 8 + ["spacemit-a100"] * 8, 8, range(8, 16)),
        (["xuantie-c908"] * 2, 4, []),
    ],
)
@pytest.mark.parametrize("emulated", [False, True])
def test_only_an_identity_promises_the_unit(cores, side, expected, emulated):
    probe = Probe("riscv64", cpuinfo(*cores))
    assert matrix_cpus(probe, range(len(cores)), side, emulated=emulated) == list(expected)
    assert matrix_cpus(Probe("riscv64"), [0], side, emulated=emulated) == [0] * emulated


@pytest.mark.parametrize(("a", "b"), list(itertools.product(["uint8", "int8"], repeat=2)))
def test_the_words_have_their_signs_and_no_sum_is_spilt(a, b):
    target = TARGETS["spacemit-x60"]
    twin = Tile(matrix_tile(target.matrix_unit, target.isa, a, b))
    tile = twin.for_matrix_unit()
    text, code = compiler.assembly(tile, target.isa), cache.blob(tile, target.isa)
    wanted = 0xE200002B | (2 * (a == "int8") + (b == "int8")) << 12
    words = [struct.unpack_from("<I", code, place)[0] for place in range(0, len(code) - 3, 2)]
    assert sum(word & 0xFE00707F == wanted for word in words) == text.count("vmadot") >= MAX_ROWS
    assert "vlenb" not in text
    assert "vmadot" not in compiler.assembly(twin, target.isa)


@pytest.mark.parametrize("target", CORES)
def test_where_the_probe_traps_rvv_does_the_work(target, capfd):
    src, wei = ints(3, 20, dtype=np.uint8), ints(9, 20, dtype=np.int8)
    layer = InnerProduct(wei, target=target)
    assert_exact(layer(src), product(src, wei))
    assert not uses_unit(layer, src)
    main(["info", f"--target={target}"])
    printed = capfd.readouterr()
    assert "gives the known answer" in printed.out
    assert not printed.err


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("BRGEMM_MATRIX_UNIT", "off")
    with pytest.raises(brgemm.InvalidArgumentError, match="BRGEMM_MATRIX_UNIT"):
        InnerProduct(ints(2, 2, dtype=np.int8), target="spacemit-x60")


@pytest.mark.parametrize("target", CORES)
def test_inner_products(target, twins, variant):
    """Tiny caches reach the blocks along IC, and threads past the fourth get shares of their own."""
    where = {"target": variant(target, tiny=True), "threads": 8}
    for mb, ic, oc in [(1, 1, 1), (4, 7, 33), (2, 700, 40), (16, 33, 36 * 16 + 5)]:
        src, wei = ints(mb, ic, dtype=np.uint8), ints(oc, ic, dtype=np.int8)
        layer = InnerProduct(wei, np.full(oc, 5, np.int32), src_zero_point=200, **where)
        assert uses_unit(layer, src)
        assert_exact(layer(misaligned(src)), product(src - np.int32(200), wei) + 5)
        assert_exact(layer.lookup([oc - 1, 0]), wei[[oc - 1, 0]])
    src, wei = ints(128, 77, dtype=np.uint8), ints(45, 77, dtype=np.int8)
    for layout in (wei, np.asfortranarray(wei)):
        assert "matrix unit" in str(brgemm.explain(src, layout, **where))
        assert_exact(brgemm.inner_product(src, layout, **where), product(src, wei))
    wide = src[:1].astype(np.int16) * 100
    assert_exact(InnerProduct(wei, **where)(wide), product(wide, wei))


@pytest.mark.parametrize("target", CORES)
@pytest.mark.parametrize(
    ("ic", "oc", "kernel", "stride", "dilation", "groups", "last"),
    [
        (3, 20, 7, 2, 1, 1, False),
        (16, 40, 3, 1, 2, 2, True),
        (75, 70, 1, 3, 1, 1, True),
        (5, 96, 1, 1, 1, 2, True),
        (24, 160, 1, 1, 1, 1, True),
        (130, 33, 3, 2, 2, 1, True),
        (9, 40, 2, 3, 1, 2, False),
    ],
)
def test_convolutions(target, ic, oc, kernel, stride, dilation, groups, last, twins, variant):
    src, wei = ints(groups * ic, 9, 14, dtype=np.uint8), ints(groups * oc, ic, kernel, kernel, dtype=np.int8)
    src = np.ascontiguousarray(src.transpose(1, 2, 0)).transpose(2, 0, 1) if last else src
    padding = 0 if kernel == stride else 2  # without any, the pixels make one line
    slides = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    layer = Convolution(wei, src_zero_point=200, target=variant(target, tiny=True), threads=8, **slides)
    assert uses_unit(layer, src)

    reach = (kernel - 1) * dilation + 1
    for zero, result in ((200, layer(src)), (3, layer(src, src_zero_point=3))):
        padded = np.pad(src - np.int32(zero), [(0, 0), (padding, padding), (padding, padding)])
        windows = sliding_window_view(padded, (reach, reach), (1, 2))
        windows = windows[:, ::stride, ::stride, ::dilation, ::dilation]
        parts = zip(np.split(wei, groups), np.split(windows, groups), strict=True)
        assert_exact(result, np.concatenate([np.tensordot(w, x, ([1, 2, 3], [0, 3, 4])) for w, x in parts]))


@pytest.mark.parametrize(("kind", "shape"), [(InnerProduct, (37, 19)), (Convolution, (37, 19, 1))])
def test_stored_layers_go_between_machines(kind, shape, twins, tmp_path, monkeypatch):
    wei, src = ints(*shape, dtype=np.int8), ints(1, *shape[1:], dtype=np.uint8)
    expected = product(src.reshape(1, -1) - np.int32(9), wei.reshape(37, -1))
    layer = kind(wei, src_zero_point=9, target="spacemit-x60")
    for target in ("spacemit-a100", "rvv256", None, "spacemit-x60"):
        layer.save(tmp_path / "layer")
        layer = kind.load(tmp_path / "layer", target=target, mmap=True)
        assert uses_unit(layer, src) == (target in CORES)
        assert_exact(layer(src).reshape(1, -1), expected)
    stored = pickle.dumps(layer)
    monkeypatch.setenv("BRGEMM_MATRIX_UNIT", "0")
    assert not uses_unit(pickle.loads(stored), src)
    assert_exact(pickle.loads(stored)(src).reshape(1, -1), expected)


def test_the_wheel_lists_all_that_the_unit_loads(twins, variant, monkeypatch):
    def load(plan, *rest, real=jobs.load):
        loaded.update(plan.routines)
        return real(plan, *rest)

    loaded, name = set(), variant("spacemit-x60")
    monkeypatch.setattr(jobs, "load", load)
    src, wei = ints(16, 1024, dtype=np.uint8), ints(300, 1024, dtype=np.int8)
    layer = InnerProduct(wei, src_zero_point=1, target=name)
    layer(src), layer.lookup([0]), brgemm.inner_product(src, wei, target=name)
    Convolution(wei[:, :9, None], target=name)(src[:9, :16])

    target = TARGETS[name]
    monkeypatch.undo()
    listed = inventory.runtime(target) | inventory.convolution.routines(target)
    assert any(routine.on_matrix_unit for routine in loaded)
    assert not loaded - listed - inventory.gemm.routines(target, TABLE["uint8", "int8"])
