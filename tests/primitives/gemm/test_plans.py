"""Guards, plans, the choice of target, and the partitioner."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from support import BOTH, IMPLS, assert_exact, needs_avx2, operands, product, run_python

import brgemm
from brgemm import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache
from brgemm.primitives.gemm.partition import Grid, Output, grids, pieces, shares, widest
from brgemm.primitives.gemm.plan import make_plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.layout import panels_for
from brgemm.runtime import selection


def plan(mb, ic, oc, order="F", **options):
    src, wei = np.empty((mb, ic), np.float32), np.empty((oc, ic), np.float32, order)
    return brgemm.explain(src, wei, **{"target": "rvv256", **options})


GUARDS = [
    ((8, 64, 16), ()),
    ((8, 64, 15), ("small_oc",)),
    ((8, 63, 16), ("small_ic",)),
    ((8, 63, 15), ("small_oc", "small_ic")),
    ((3, 64, 1024), ("l1_conflict",)),
    ((1, 64, 3072), ("l1_conflict",)),
    ((3, 64, 1025), ()),
    ((3, 64, 512), ()),
    ((4, 64, 2048), ()),
    ((5, 64, 2047), ()),
    ((5, 64, 2048), ("tlb_thrash",)),
]


@pytest.mark.parametrize(("shape", "guards"), GUARDS)
def test_guards_fire_at_their_limits_whatever_the_layout(shape, guards):
    for order in "CF":
        assert plan(*shape, order).guards == plan(*shape, order, impl="numpy").guards == guards


@pytest.mark.parametrize(("shape", "guards"), [case for case in GUARDS if case[1]])
def test_a_guard_routes_to_another_kernel(shape, guards):
    routed = plan(*shape)
    assert routed.impl in ("packed", "dot")
    assert all(guard in routed.declined["direct"] for guard in guards)
    assert plan(*shape, impl="direct").impl == "direct"
    src, wei, bias = operands(*shape)
    y = brgemm.inner_product(src, np.asfortranarray(wei), bias, target="rvv256")
    assert_exact(y, product(src, wei, bias))


def test_guard_limits_follow_a_known_cores_geometry():
    target = TARGETS["spacemit-x60"]
    assert "tlb_thrash" in plan(5, 64, target.limits.tlb_oc, target=target.name).guards
    assert "tlb_thrash" not in plan(5, 64, target.limits.tlb_oc - 1, target=target.name).guards


def test_each_implementation_is_chosen_for_what_it_suits():
    assert plan(4, 64, 64).impl == "direct"
    assert plan(1, 1000, 1000, "C").impl == "dot"
    assert plan(256, 512, 512, "C").impl == "packed"
    assert "OC-contiguous" in plan(8, 64, 64, "C").declined["direct"]
    assert "IC-contiguous" in plan(8, 64, 64, "F").declined["dot"]
    for oc, impl in ((1, "dot"), (256, "packed")):
        src, wei, _ = operands(4, 1024, oc)
        assert brgemm.InnerProduct(wei, target="rvv256").explain(src).impl == impl


@pytest.mark.parametrize("impl", [None, "jit", *IMPLS, "numpy"])
def test_a_plan_accounts_for_every_implementation(impl):
    made = plan(32, 768, 3072, impl=impl, threads=4)
    assert made.target == "rvv256"
    assert set(made.declined) == set(IMPLS) - {made.impl}
    assert all(made.declined.values())
    for part in (
        "mb32ic768oc3072",
        made.impl,
        made.target,
        made.split,
        "tlb_thrash",
        *made.declined.values(),
    ):
        assert part in str(made)


def test_explain_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "build", None)
    assert plan(11, 77, 99, target="sifive-x280", activation="silu").impl in IMPLS
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", BOTH)
def test_threads_follow_the_work(target):
    def split(*shape):
        made = plan(*shape, "C", target=target, threads=8)
        return made.threads, made.split

    assert split(4, 16, 16) == (1, "none")
    assert split(4096, 1024, 16) == (8, "mb")
    assert split(1, 4096, 4096) == (8, "oc")
    assert split(2048, 1024, 2048)[0] == 8


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (4, 768, 768), (16, 384, 1536), (128, 768, 768)])
def test_the_implementation_is_chosen_before_the_threads(shape):
    for order in "CF":
        assert len({plan(*shape, order, threads=threads).impl for threads in (1, 2, 8, 64)}) == 1


def owners(rectangles, sizes):
    count, mb = np.zeros(sizes, np.uint8), sizes[1]
    for first, products, part, parts, column, columns in rectangles:
        cells = count[first : first + products, mb * part // parts : mb * (part + 1) // parts, column:][
            ..., :columns
        ]
        assert cells.size
        assert cells.shape[::2] == (products, columns)
        cells += 1
    return count


@pytest.mark.parametrize("threads", [1, 3, 8, 64])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 1, 32000), (1, 5000, 10), (1, 128, 768), (1, 997, 1031), (12, 256, 256), (200, 7, 9)],
)
def test_every_tile_has_one_owner_and_the_load_is_even(sizes, threads):
    def heaviest(grid):
        return (
            ceil_div(sizes[0], grid.products)
            * ceil_div(sizes[1], grid.rows)
            * ceil_div(widest(output, grid), 32)
        )

    output = Output(*sizes, 32)
    found = list(grids(output, threads, cluster=4))
    for grid in found:
        assert len(shares(output, grid)) == grid.threads <= threads
        assert (owners(pieces(output, grid, Grid(2, 1, 2)), sizes) == 1).all()
        assert all(share.column % 32 == 0 for share in shares(output, grid))
    assert min(map(heaviest, found)) <= 1.2 * heaviest(Grid()) / threads + 1


@pytest.mark.parametrize("threads", [8, 64])
@pytest.mark.parametrize("shape", [(1, 4096, 32000), (512, 768, 3072), (1001, 1024, 1003), (8192, 512, 10)])
@pytest.mark.parametrize("target", ["spacemit-x60", "xuantie-c920v2"])
def test_real_plans_load_their_threads_evenly(target, shape, threads):
    mb, _, oc = shape
    made = plan(*shape, "C", target=target, threads=threads)
    assert (owners(made.job_plan.shares, (1, mb, oc)) == 1).all()
    assert (owners(made.job_plan.pieces, (1, mb, oc)) == 1).all()
    assert max(share.columns / share.row_parts for share in made.job_plan.shares) <= 1.25 * oc / made.threads


def layer_plan(mb, ic, oc, target="spacemit-x60", threads=8, **changes):
    core = replace(TARGETS[target], **changes)
    problem = Problem(mb, ic, oc, layouts=(panels_for(core, "float32"),), src_stride=4 * ic)
    return make_plan(problem, core, None, threads)


def test_a_layer_that_waits_for_the_bus_takes_fewer_threads():
    assert 1 < layer_plan(1, 4096, 4096).work.threads < 8
    assert layer_plan(1, 4096, 4096, costs=replace(TARGETS["spacemit-x60"].costs, bus=0)).work.threads == 8


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_one_row_shares_a_layers_weights_among_threads(target):
    assert layer_plan(1, 64, 128, target).work.threads == 1
    assert layer_plan(1, 128, 512, target, threads=2).work.threads == 2


def test_the_blocks_of_a_cluster_fit_its_l2_together():
    caches = TARGETS["spacemit-x60"].caches
    made = layer_plan(1024, 2048, 1024)
    copies = caches.l2_cores if made.tiling.pack_src else 1
    assert copies * made.blocks.rows * made.blocks.outer_steps * 4 <= caches.l2 / 2


def test_the_memory_model_chooses_blocks_that_the_pipeline_alone_would_not():
    """Every K block costs instructions, so only misses can be a reason to have them."""
    blocks = layer_plan(64, 768, 768, threads=1).blocks
    assert blocks.inner_steps < blocks.outer_steps


def test_src_is_packed_where_its_rows_would_be_too_many_streams():
    assert layer_plan(2, 1024, 1024, threads=1).tiling.gather_src
    assert not layer_plan(32, 1024, 1024, "sifive-p670", threads=1).tiling.gather_src


def test_target_names():
    cores = "spacemit-x60 spacemit-x100 spacemit-a100 xuantie-c908 xuantie-c920v2 sifive-x280 sifive-p670"
    assert set(brgemm.targets()) >= {"rvv128", "rvv256", "rvv512", "rvv1024", *cores.split(), "avx2", "numpy"}
    assert plan(2, 3, 4, target=" SpacemiT-X60 ").target == "spacemit-x60"


def test_the_default_target_is_the_host_or_the_setting(monkeypatch):
    assert plan(2, 3, 4, target=None).target == brgemm.host().name
    monkeypatch.setenv("BRGEMM_TARGET", "rvv512")
    assert plan(2, 3, 4, target=None).target == "rvv512"
    assert plan(2, 3, 4, target="rvv128").target == "rvv128"


def test_a_target_runs_in_process_on_any_cpu_that_has_what_it_needs(monkeypatch):
    monkeypatch.setattr(selection, "host", lambda: TARGETS["spacemit-x100"])
    here = {name for name, target in TARGETS.items() if selection.in_process(target)}
    assert here == {"rvv256", "spacemit-x60", "spacemit-x100"}


def test_a_named_target_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setattr(selection, "host", lambda: replace(TARGETS["numpy"], note="this CPU lacks fma"))
    src, wei, _ = operands(2, 29, 31)
    with pytest.raises(UnsupportedError, match="lacks fma"):
        brgemm.inner_product(src, wei, target="avx2")


@pytest.mark.parametrize("impl", ["jit", *IMPLS])
def test_a_forced_kernel_never_falls_back(impl):
    src, wei, _ = operands(2, 3, 4)
    with pytest.raises(UnsupportedError, match="float64"):
        brgemm.inner_product(src.astype(float), wei.astype(float), target="rvv256", impl=impl)
    with pytest.raises(UnsupportedError, match="numpy"):
        brgemm.inner_product(src, wei, target="numpy", impl=impl)
    with pytest.raises(UnsupportedError, match="numpy"):
        brgemm.InnerProduct(wei, target="numpy", impl=impl)


def test_a_plan_is_logged_once(caplog, variant):
    src, wei, _ = operands(2, 3, 4)
    target = variant("rvv256")
    with caplog.at_level(logging.INFO, "brgemm"):
        for _ in range(3):
            brgemm.inner_product(src, wei, target=target)
    assert sum("mb2ic3oc4" in message for message in caplog.messages) == 1


@needs_avx2
@pytest.mark.parametrize("verbose", ["1", "0"])
def test_verbose_setting(verbose, tmp_path):
    code = "sys.stderr = sys.stdout; brgemm.inner_product(ones(2, 3), ones(4, 3))"
    printed = run_python(code, BRGEMM_VERBOSE=verbose, BRGEMM_CACHE_DIR=tmp_path)
    assert ("compiled" in printed and "mb2ic3oc4" in printed) if verbose == "1" else not printed


@needs_avx2
@pytest.mark.parametrize(("groups", "ic", "pace"), [(1, 700, 1), (2, 700, 2), (5, 700, 4), (20, 13, 0)])
def test_row_groups_share_the_prefetching(groups, ic, pace):
    src, wei, bias = operands(groups * TARGETS["avx2"].tuning.rows, ic, 512)
    layer = brgemm.InnerProduct(wei, bias, target="avx2", threads=1, impl="packed")
    assert layer.explain(src).job_plan.tiling.pace == pace
    assert_exact(layer(src), product(src, wei, bias))
