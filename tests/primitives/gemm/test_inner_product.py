"""float32 results on generated kernels, for every implementation, VLEN and kind of core."""

import itertools
import mmap

import numpy as np
import pytest
from support import (
    BOTH,
    CORES,
    IMPLS,
    X86,
    assert_accurate,
    assert_exact,
    assert_same_bits,
    floats,
    ints,
    operands,
    product,
)

import brgemm
from brgemm.isa.targets import TARGETS
from brgemm.kernels.micro.dot import WORTH_ALIGNING


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", CORES)
def test_ragged_shape_is_exact(target, impl):
    src, wei, bias = operands(7, 67, 131)
    options, expected = {"target": target, "impl": impl}, product(src, wei, bias)
    for weights in (wei, np.asfortranarray(wei)):
        assert brgemm.explain(src, weights, bias, **options).impl == impl
        assert_exact(brgemm.inner_product(src, weights, bias, **options), expected)
    assert_exact(brgemm.InnerProduct(wei, bias, **options)(src), expected)
    assert_exact(brgemm.inner_product(src, wei, **options), product(src, wei))


@pytest.mark.parametrize("target", [name for name in TARGETS if TARGETS[name].isa.arch == "riscv64"])
def test_every_named_core_runs(target):
    src, wei, bias = operands(7, 67, 131)
    y = brgemm.InnerProduct(wei, bias, target=target)(src)
    assert y.dtype == np.float32
    assert_exact(y, product(src, wei, bias))


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", CORES)
def test_inactive_lanes_never_join_a_sum(target, impl):
    isa = TARGETS[target].isa
    lengths = {n for lmul in isa.lmuls for vl in [lmul * isa.lanes] for n in (vl - 1, vl, vl + 1, 2 * vl + 3)}
    for ic in sorted({1, 17, *lengths}):
        ones = np.ones((1, ic), np.float32)
        assert_exact(brgemm.inner_product(ones, ones, target=target, impl=impl), [[ic]])


@pytest.mark.parametrize("oc", [1, 9])
@pytest.mark.parametrize("target", X86)
def test_bits_do_not_depend_on_alignment(target, oc):
    lanes = TARGETS[target].isa.lanes
    pitch = (WORTH_ALIGNING + 1) * lanes

    def moved(array, elements):
        """With NaN all round it, in rows that are whole vectors apart."""
        frame = np.full((len(array) + 1) * pitch, np.nan, np.float32)
        view = frame[elements:][: len(array) * pitch].reshape(-1, pitch)[:, : array.shape[1]]
        view[:] = array
        return view

    src, wei = floats(5, pitch - 3), floats(oc, pitch - 3)
    results = [
        brgemm.inner_product(moved(src, 3 * shift % lanes), moved(wei, shift), target=target, impl="dot")
        for shift in range(lanes)
    ]
    assert_accurate(results[0], src, wei)
    for result in results[1:]:
        assert_same_bits(result, results[0])


def check_edges(target, cases):
    src, wei, bias = operands(33, 50, 33)
    layouts = {"direct": np.asfortranarray(wei), "packed": wei, "dot": wei}
    for mb, oc, ic, impl in cases:
        frame, expected = np.full((2, mb + 2, oc + 2), 7777, np.float32)
        call = src[:mb, :ic], layouts[impl][:oc, :ic], bias[:oc]
        expected[1:-1, 1:-1] = product(*call)
        brgemm.inner_product(*call, out=frame[1:-1, 1:-1], target=target, impl=impl)
        assert_exact(frame, expected, f"{impl} mb{mb}ic{ic}oc{oc}")


@pytest.mark.parametrize("ic", [1, 7, 50])
@pytest.mark.parametrize("target", BOTH)
def test_every_edge_tile(target, ic):
    """Each implementation meets each pair of MB and OC at one of the three depths."""
    turn, sizes = [1, 7, 50].index(ic), range(1, 34)
    check_edges(target, ((mb, oc, ic, IMPLS[(mb + oc + turn) % 3]) for mb in sizes for oc in sizes))


@pytest.mark.parametrize("target", [core for core in CORES if core not in BOTH])
def test_edges_of_the_targets_own_tile(target):
    core = TARGETS[target]
    rows, lanes, panel = core.tuning.rows, core.isa.lanes, core.panel
    widths = [1, lanes, lanes + 1, 2 * lanes + 1, panel - 1, panel, panel + 1, 4 * panel + 3]
    for mb, oc, impl in itertools.product([1, 2, rows, 2 * rows + 1], widths, IMPLS):
        src, wei, bias = operands(mb, 2 * core.tuning.unroll + 5, oc)
        y = brgemm.inner_product(src, wei, bias, target=target, impl=impl)
        assert_exact(y, product(src, wei, bias), f"{impl} mb{mb}oc{oc}")


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", BOTH)
def test_every_remainder_of_the_unrolled_loop(target, impl):
    for ic in range(1, 2 * TARGETS[target].tuning.unroll + 6):
        src, wei, bias = operands(5, ic, 19)
        y = brgemm.inner_product(src, wei, bias, target=target, impl=impl)
        assert_exact(y, product(src, wei, bias), f"ic{ic}")


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", BOTH)
def test_old_contents_of_out_are_not_read(target, impl):
    out = np.full((3, 17), np.nan, np.float32)
    src, wei = np.ones((3, 5), np.float32), np.ones((17, 5), np.float32)
    assert brgemm.inner_product(src, wei, out=out, target=target, impl=impl) is out
    assert_exact(out, np.full((3, 17), 5))


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", BOTH)
def test_nan_and_infinity_stay_in_their_row_and_column(target, impl):
    src, wei = np.ones((7, 67), np.float32), np.ones((35, 67), np.float32)
    src[2, -1], wei[-1, 0] = np.nan, np.inf
    expected = np.full((7, 35), 67.0)
    expected[:, -1], expected[2] = np.inf, np.nan
    np.testing.assert_array_equal(brgemm.inner_product(src, wei, target=target, impl=impl), expected)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", CORES)
def test_error_bound(target, impl):
    for ic in (1, 3, 700):
        src, wei, bias = operands(7, ic, 131, floats)
        src *= np.exp(3 * floats(7, ic))
        assert_accurate(brgemm.inner_product(src, wei, bias, target=target, impl=impl), src, wei, bias)


@pytest.mark.parametrize("target", ["rvv256", "sifive-p670", *X86])
def test_cache_blocks(target, variant):
    name, reached = variant(target, tiny=True), set()
    shapes = [(37, 301, 75), (300, 45, 70), (270, 30, 20), (20, 170, 450), (2, 1500, 70)]
    for (mb, ic, oc), impl in itertools.product(shapes, IMPLS):
        src, wei, bias = operands(mb, ic, oc)
        add, options = ints(mb, oc), {"target": name, "impl": impl, "threads": 1}
        layer, expected = brgemm.InnerProduct(wei, bias, **options), product(src, wei, bias)
        assert_exact(brgemm.inner_product(src, wei, bias, **options), expected, f"{impl} {mb, ic, oc}")
        assert_exact(layer(src, add=add), expected + add, f"{impl} layer {mb, ic, oc}")
        for plan in (brgemm.explain(src, wei, bias, **options), layer.explain(src)):
            blocks = plan.job_plan.blocks
            loops = {
                "rows": blocks.rows < mb,
                "columns": blocks.columns < oc,
                "outer": blocks.outer_steps < ic,
                "inner": blocks.inner_steps < blocks.outer_steps,
                "kept": blocks.keep_staged,
                "packed src": plan.job_plan.tiling.pack_src,
            }
            reached |= {loop for loop, taken in loops.items() if taken}
    assert reached == set(loops), "these shapes no longer reach every loop of the driver"


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", BOTH)
def test_negative_strides_across_blocks(target, impl, variant):
    src, wei, bias = operands(37, 301, 75)
    options = {"target": variant(target, tiny=True), "impl": impl, "threads": 2}
    for weights in (wei[::-1], np.asfortranarray(wei)[:, ::-1]):
        out = brgemm.inner_product(src[::-1], weights, bias, out=ints(37, 75)[::-1], **options)
        assert_exact(out, product(src[::-1], weights, bias))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("target", BOTH)
def test_a_job_resumes_where_its_slice_ended(target, threads, variant, short_slices):
    options = {"target": variant(target, tiny=True), "threads": threads}
    for shape, impl in itertools.product([(37, 301, 75), (300, 45, 70)], IMPLS):
        src, wei, bias = operands(*shape)
        assert_exact(brgemm.inner_product(src, wei, bias, impl=impl, **options), product(src, wei, bias))
    a, b = ints(5, 7, 67), ints(5, 67, 75)
    assert_exact(brgemm.matmul(a, b, **options), a.astype(int) @ b.astype(int))


@pytest.mark.parametrize("impl", [None, *IMPLS])
@pytest.mark.parametrize("target", BOTH)
def test_bits_do_not_depend_on_the_thread_count(target, impl, variant):
    options = {"target": variant(target, tiny=True), "impl": impl, "activation": "gelu"}
    for shape in ((37, 150, 75), (1, 300, 700), (100, 150, 3)):
        src, wei, bias = operands(*shape, floats)
        alone = brgemm.inner_product(src, wei, bias, threads=1, **options)
        for threads in (2, 3, 8):
            assert 1 < brgemm.explain(src, wei, bias, threads=threads, **options).threads <= threads
            assert_same_bits(brgemm.inner_product(src, wei, bias, threads=threads, **options), alone)


@pytest.mark.parametrize("oc", [3, 75])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("target", BOTH)
def test_a_rows_bits_do_not_depend_on_its_batch(target, quantize, oc, variant):
    src, wei, bias = operands(40, 301, oc, floats)
    name = variant(target, tiny=True)
    layer = brgemm.InnerProduct(wei, bias, target=name, activation="gelu", quantize=quantize, threads=2)
    whole = layer(src)
    for first, mb in ((39, 1), (3, 2), (1, 5), (20, 13)):
        assert_same_bits(layer(src[first : first + mb]), whole[first : first + mb])


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", BOTH)
def test_rows_more_than_4_gib_apart(target, impl):
    stride = 2**32 + 64
    memory = mmap.mmap(-1, stride + 4096, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    src, wei, out = (np.ndarray((2, 2), np.float32, memory, at, (stride, 4)) for at in (0, 64, 128))
    wei = wei.T if impl == "direct" else wei
    src[...], wei[...] = [[1, 2], [3, 4]], [[5, 6], [7, 8]]
    brgemm.inner_product(src, wei, out=out, target=target, impl=impl)
    assert_exact(out, [[17, 23], [39, 53]])
