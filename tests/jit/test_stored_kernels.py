"""Bundles and the wheel's kernels: which CPUs they serve, what they share, and what is said of damage."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest

from brgemm.cli import building, main
from brgemm.errors import UnsupportedError
from brgemm.isa import levels
from brgemm.isa.capabilities import TABLE
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache, compiler, packaged, profiles
from brgemm.kernels.micro.dot import Dot
from brgemm.kernels.micro.epilogue import Finish
from brgemm.primitives import inventory
from brgemm.runtime import job, selection

GENERIC, X60 = TARGETS["rvv256"], TARGETS["spacemit-x60"]
RVV = [target for target in TARGETS.values() if target.isa.arch == "riscv64"]
WITH_ZVFH = GENERIC.extended(frozenset(["zfhmin", "zvfhmin", "zvfh"]))  # as hwprobe describes such a core
PLAIN, HALF = Dot(1, 1, 1), Finish("float32", "float16", "", 1)


def few_routines(target):
    return {PLAIN, *job.ROUTINES, *[HALF] * bool(TABLE["float32", "float16"].on(target).way)}


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Listings are short and caches empty. Calling it makes this process that CPU, with no compiler."""
    monkeypatch.setattr(inventory, "listings", lambda target, *_: [partial(few_routines, target)])
    monkeypatch.setattr(packaged, "PATH", tmp_path / "kernels.bin")
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path / "cache"))

    def forget():
        packaged.kernels.cache_clear()
        selection.forget()

    def become(host):
        monkeypatch.setattr(selection, "host", lambda: host)
        monkeypatch.setattr(compiler, "obstacle", lambda: "llvmlite cannot be imported")
        monkeypatch.setattr(compiler, "installed", lambda: False)
        monkeypatch.setattr(cache, "_usable", set())
        forget()
        return selection.resolve(None)

    yield become
    forget()


def make_wheel(*targets, generator=None):
    blobs = dict(building.entries(targets))
    isas = {level for target in targets for level in levels.stored(target.isa)}
    packaged.write(packaged.PATH, blobs, isas, generator or cache.generator())
    return blobs


@pytest.fixture
def bundle(board, tmp_path, monkeypatch):
    assert main(["precompile", "--target=rvv256", "-o", str(tmp_path / "bundle")]) == 0
    monkeypatch.setenv("BRGEMM_BUNDLE", str(tmp_path / "bundle"))
    return tmp_path / "bundle"


def complaint(routine, isa):
    with pytest.raises(UnsupportedError) as caught:
        cache.require([routine], isa)
    return str(caught.value)


def test_every_target_is_a_level_and_every_mix_of_extensions_runs_a_stored_one():
    for target in TARGETS.values():
        assert levels.stored(target.isa)[0] == target.isa
    names = sorted(GENERIC.isa.backend.extensions)
    for target in RVV:
        for extra in (mix for count in range(len(names) + 1) for mix in combinations(names, count)):
            isa = target.extended(frozenset(extra)).isa
            best = levels.runnable(isa)[0]
            assert best in levels.stored(target.isa)
            assert best.extensions - isa.extensions <= (
                {"zfhmin", "zvfhmin"} if "zvfh" in isa.extensions else set()
            )
            assert ("zvfh" in best.extensions) == ("zvfh" in isa.extensions)


def test_the_wheel_serves_each_cpu_with_the_compilers_code_and_stores_it_once(board):
    targets = [GENERIC, X60, TARGETS["spacemit-x100"], TARGETS["spacemit-a100"]]
    assert make_wheel(GENERIC) == make_wheel(GENERIC, X60)
    blobs = make_wheel(*targets)
    assert (
        sum(name in blobs for name in (cache.entry_name(PLAIN, isa) for isa in levels.stored(GENERIC.isa)))
        == 1
    )
    content = packaged.PATH.read_bytes()
    assert {content.count(blob) for blob in blobs.values()} == {1}

    hosts = [*targets, WITH_ZVFH, GENERIC.extended(frozenset(["zfhmin", "zvfhmin"]))]
    expected = {
        (x, host): cache.build(x, host.isa) for host in hosts for x in few_routines(host) & {PLAIN, HALF}
    }
    for (routine, host), blob in expected.items():
        assert cache.blob(routine, board(host).isa) == blob
    assert "no kernels for riscv64 512" in complaint(PLAIN, board(TARGETS["rvv512"]).isa)
    assert "not one that the wheel holds" in complaint(Dot(1, 2, 1), board(X60).isa)


def test_what_the_wheel_has_no_code_for_is_given_up_only_without_a_compiler(board, monkeypatch):
    make_wheel(GENERIC)
    rare = GENERIC.extended(frozenset(["zvfbfwma"]))
    assert board(rare).extensions == {"v"}

    selection.tuned_path("rvv256").parent.mkdir()
    blocks, tile = replace(GENERIC.tuning, inner_bytes=2048), replace(GENERIC.tuning, rows=2)
    profiles.write(selection.tuned_path("rvv256"), replace(GENERIC, tuning=blocks), cpu=selection.cpu_name())
    assert board(GENERIC).tuning == blocks
    profiles.write(selection.tuned_path("rvv256"), replace(GENERIC, tuning=tile), cpu=selection.cpu_name())
    with pytest.warns(UserWarning, match="its tile needs llvmlite"):
        assert board(rare).tuning == GENERIC.tuning

    monkeypatch.setattr(compiler, "obstacle", lambda: "")
    selection.forget()
    assert (selection.resolve(None).tuning, selection.resolve(None).extensions) == (tile, rare.extensions)


def test_damage_to_the_wheels_kernels_is_named(board):
    blobs = make_wheel(X60)
    whole = packaged.PATH.read_bytes()
    code, index = whole.index(blobs[cache.entry_name(PLAIN, X60.isa)]), whole.index(b"\n") + 1
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, index, code))
    for damaged in (b"", whole[:index], whole[: code + 1], *flipped):
        packaged.PATH.write_bytes(damaged)
        assert "kernels.bin is truncated or damaged" in complaint(PLAIN, board(X60).isa)
    packaged.write(packaged.PATH, {}, [X60.isa], "another")
    assert "sources have changed" in complaint(PLAIN, board(X60).isa)


def test_a_generic_bundle_has_float16_kernels_for_a_core_with_zvfh(bundle, board):
    assert not TABLE["float16", "float16"].on(board(GENERIC)).way
    for host in (WITH_ZVFH, TARGETS["spacemit-x100"]):
        target = board(host)
        assert selection.bundled(target)
        assert target.caches == host.caches
        assert TABLE["float16", "float16"].on(target).way.name == "widening multiply-add"
        cache.require([PLAIN, HALF], target.isa)


def test_what_is_wrong_with_a_bundle_is_named(bundle, board, capsys):
    isa, entry = board(GENERIC).isa, bundle / cache.entry_name(PLAIN, GENERIC.isa)
    assert "for another target, rvv256" in complaint(PLAIN, TARGETS["rvv128"].isa)
    entry.write_bytes(entry.read_bytes()[:40])
    assert "has truncated or damaged files" in complaint(PLAIN, isa)
    assert "BRGEMM_BUNDLE" not in complaint(PLAIN, isa)
    assert main(["info"]) == 0
    assert "1 of its files are truncated" in capsys.readouterr().out
    entry.unlink()
    assert "missing from the bundle" in complaint(PLAIN, isa)
    (bundle / "profile.json").write_text("{")
    assert "is damaged" in complaint(PLAIN, isa)
    (bundle / "profile.json").unlink()
    assert "cannot be read" in complaint(PLAIN, isa)
