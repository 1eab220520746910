"""The disk cache, and the bounds on kernels and memory."""

import errno
import gc
import importlib
import os
import pwd
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import assert_exact, finish, ints, needs_avx2, product, run_python, start_python

import brgemm
from brgemm import files, tables
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.dot import Dot
from brgemm.runtime.job import Job
from brgemm.runtime.native import native

PACKAGE = Path(brgemm.__file__).parent
ROUTINE, ISA = Dot(1, 1, 1), TARGETS["rvv256"].isa
LAYER = "assert (brgemm.InnerProduct(ones(40, 70), ones(40), target=TARGET)(ones(7, 70)) == 71).all()"


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache. Gives the list of routines that have been compiled."""
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    compiled, build = [], cache.build
    monkeypatch.setattr(cache, "build", lambda routine, isa: compiled.append(routine) or build(routine, isa))
    return compiled


def entries():
    return sorted((files.cache_folder() / "kernels").iterdir())


def test_an_entry_is_compiled_once_and_is_private(builds):
    assert cache.blob(ROUTINE, ISA) == cache.blob(ROUTINE, ISA)
    (entry,) = entries()
    assert builds == [ROUTINE]
    assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-1],
    "only the checksum": lambda data: data[:32],
    "longer": lambda data: data + b"\0",
    "flipped checksum": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "flipped code": lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_recompiled_and_repaired(damage, builds):
    good = cache.blob(ROUTINE, ISA)
    (entry,) = entries()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert cache.blob(ROUTINE, ISA) == cache.blob(ROUTINE, ISA) == good
    assert len(builds) == 2


def test_an_entry_under_anothers_name_is_not_run(builds):
    other = replace(ROUTINE, columns=2)
    first = cache.blob(ROUTINE, ISA)
    (entry,) = entries()
    entry.rename(entry.with_name(cache.entry_name(other, ISA)))
    assert cache.blob(other, ISA) != first
    assert builds == [ROUTINE, other]


def test_another_machine_or_generator_misses(builds, monkeypatch):
    for isa in (ISA, replace(ISA, vlen=512), replace(ISA, extensions=frozenset(["v", "zvfh"]))):
        cache.blob(ROUTINE, isa)
    monkeypatch.setattr(cache, "generator", lambda: "another")
    cache.blob(ROUTINE, ISA)
    assert len(builds) == len(entries()) == 4


def digested(monkeypatch):
    """The modules whose text goes into the generator's version."""
    paths, read = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: paths.append(path) or read(path))
    cache.generator.__wrapped__()
    names = (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths)
    return {name.removesuffix(".__init__") for name in names}


def test_the_generators_version_covers_every_module_that_shapes_a_kernel(monkeypatch):
    """Those that define a routine, the compiler and the linker, with all that they import."""
    imports = pytest.importorskip("grimp").build_graph("brgemm", cache_dir=None)
    for plumbing in ("arrays", "errors", "once", "jit.cache"):  # these check, convert, lock and store
        imports.remove_module(f"brgemm.{plumbing}")
    users = imports.find_downstream_modules("brgemm.jit.routine")
    for name in users:
        if not name.startswith(("brgemm.frontends", "brgemm.__main__")):
            importlib.import_module(name)
    shaping = {kind.__module__ for kind in kinds_of(Routine)} & imports.modules
    shaping |= {"brgemm.jit.compiler", "brgemm.jit.linker"}
    assert len(shaping) > 20
    shaping = shaping.union(*map(imports.find_upstream_modules, shaping))
    assert shaping - digested(monkeypatch) == set()


def kinds_of(base):
    return [kind for child in base.__subclasses__() for kind in (child, *kinds_of(child))]


@pytest.mark.parametrize(
    ("source", "changes"),
    [("isa/rvv.py", True), ("cli/__init__.py", False), ("primitives/__init__.py", False)],
)
def test_only_an_edit_to_the_generator_changes_its_version(source, changes, monkeypatch):
    assert (PACKAGE / source).exists()
    read, before = Path.read_bytes, cache.generator()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == PACKAGE / source))
    assert (cache.generator.__wrapped__() != before) == changes


@pytest.mark.parametrize("fault", ["writable by others", "another user's"])
def test_a_folder_that_is_not_private_is_not_trusted(fault, builds, monkeypatch):
    cache.blob(ROUTINE, ISA)
    if fault == "writable by others":
        entries()[0].parent.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    cache.blob(ROUTINE, ISA)
    assert len(builds) == 2


def test_the_oldest_entries_make_room(builds, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(cache, "build", lambda *_: bytes(1000))
    routines = [replace(ROUTINE, columns=columns) for columns in range(1, 9)]
    for age, routine in enumerate(routines):
        cache.blob(routine, ISA)
        os.utime(files.cache_folder() / "kernels" / cache.entry_name(routine, ISA), (age, age))
    assert {entry.name for entry in entries()} == {cache.entry_name(x, ISA) for x in routines[-3:]}


def test_the_cache_is_trimmed_now_and_then(builds, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100 * cache.TRIMS_A_FILLING * 20)  # so about one compile in 20
    monkeypatch.setattr(cache, "generator", lambda: "the same names in every run")
    monkeypatch.setattr(cache, "build", lambda *_: bytes(100))
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for columns in range(1000):
        cache.blob(replace(ROUTINE, columns=columns), ISA)
    assert 25 < len(listings) < 100
    assert sum(entry.stat().st_size for entry in entries()) < 1.25 * cache.MAX_BYTES


def test_a_full_disk_leaves_nothing_behind(builds, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "_checksum", full)  # called with the draft open
    assert cache.blob(ROUTINE, ISA)
    assert entries() == []


def test_no_home_at_all_writes_nothing(builds, tmp_path, monkeypatch):
    """As in a container that runs under a user id which it does not know."""
    for name in ("BRGEMM_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cache.blob(ROUTINE, ISA)
    assert list(tmp_path.iterdir()) == []


def test_with_nowhere_to_write_kernels_live_in_memory(tmp_path):
    (home := tmp_path / "a file").touch()  # unlike a read-only folder, this stops root too
    code = f"TARGET = 'rvv256'; {LAYER}; print('done')"
    assert run_python(code, HOME=home, XDG_CACHE_HOME=None, BRGEMM_CACHE_DIR=None) == "done"


def test_eight_processes_share_a_cold_cache_and_a_warm_start_needs_no_llvm(tmp_path):
    code = f"TARGET = 'rvv256'; {LAYER}; print('llvmlite' in sys.modules)"
    racing = [start_python(code, BRGEMM_CACHE_DIR=tmp_path) for _ in range(8)]
    assert "True" in [finish(process)[0] for process in racing]
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".bin"}
    assert run_python(code, BRGEMM_CACHE_DIR=tmp_path) == "False"


@needs_avx2
def test_a_warm_start_in_process_needs_no_llvm():
    code = f"TARGET = 'avx2'; {LAYER}; print('llvmlite' in sys.modules)"
    run_python(code)
    assert run_python(code) == "False"


def test_a_plan_does_not_load_llvm(tmp_path):
    code = """
        plan = brgemm.explain(ones(7, 70), ones(40, 70), target="rvv256")
        print(plan.impl != "numpy", "llvmlite.binding" in sys.modules)
    """
    assert run_python(code, BRGEMM_CACHE_DIR=tmp_path) == "True False"


def test_a_digest_is_the_same_in_every_process():
    descriptor = "brgemm.Descriptor(3, 4, 5, activation=brgemm.Clamp(0, 6))"
    assert run_python(f"print({descriptor}.digest)", PYTHONHASHSEED=1) == eval(descriptor).digest


@needs_avx2
def test_kernels_and_memory_level_off_as_the_batch_grows(monkeypatch):
    src, wei = ints(2000, 70), ints(40, 70)
    layer, expected = brgemm.InnerProduct(wei, threads=1), product(src, wei)
    monkeypatch.setattr(tables, "MOST_KEYS", 16)
    before = len(native()._addresses)

    def run(sizes):
        for mb in sizes:
            assert_exact(layer(src[:mb]), expected[:mb])
        gc.collect()
        return len(native()._addresses) - before, sum(type(x) is Job for x in gc.get_objects())

    kernels, jobs = run(range(1, 200))
    more_kernels, more_jobs = run(range(200, 2001, 7))
    assert more_kernels <= kernels + 2 < 80
    assert more_jobs <= jobs + 2 * 16


@pytest.mark.parametrize("target", ["spacemit-x60", "sifive-p670"])
def test_kernel_count_is_bounded_as_shapes_vary(target):
    routines, generator = set(), np.random.default_rng(0)
    for mb, ic, oc in np.exp(generator.uniform(0, 8, (400, 3))).astype(int):
        src, wei = np.empty((mb, ic), np.float32), np.empty((oc, ic), np.float32)
        routines |= set(brgemm.explain(src, wei, target=target).job_plan.routines)
    assert len(routines) < 150


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("target", ["spacemit-x60", pytest.param("avx2", marks=needs_avx2)])
def test_scratch_stays_within_a_few_l2_sizes(target, dtype):
    shapes = [(1, 10**5, 5000), (10**5, 64, 64), (5000, 5000, 5000), (300, 10**5, 300), (300, 2000, 10**5)]
    for mb, ic, oc in shapes:
        for order in "CF":
            src, wei = np.empty((mb, ic), dtype), np.empty((oc, ic), dtype, order)
            plan = brgemm.explain(src, wei, target=target, threads=1)
            scratch = plan.job_plan.work.scratch
            assert scratch <= 4 * plan.job_plan.target.caches.l2
