"""`brgemm precompile`: a bundle has every kernel, needs no llvmlite, and respects what is in its folder."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from support import run_python

import brgemm
from brgemm import arrays
from brgemm.cli import main
from brgemm.isa.avx512 import VNNI
from brgemm.isa.capabilities import BYTES, QUANTIZED
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache, profiles
from brgemm.kernels.micro import activations
from brgemm.primitives import inventory
from brgemm.primitives.gemm.inventory import routines
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.primitives.weights.stored import type_in_blocks
from brgemm.runtime import selection
from brgemm.runtime.job import Job
from brgemm.runtime.native import Native

X60 = TARGETS["spacemit-x60"]
TALL = replace(X60.tuning, rows=11, lmul=2, unroll=8, prefetch=True)
NO_LLVM = "import sys; sys.modules['llvmlite'] = None"


class Recorder(Native):
    """A machine that runs nothing, and notes which routines are asked of it."""

    def __init__(self):
        self.asked, self.pool_address = set(), 0

    def address(self, routine, isa):
        self.asked.add(routine)
        return 0

    def call(self, address, *arguments):
        return 0


def random_plan(rng, target, row):
    """The plan of a call with real arrays, so that nothing is assumed about how a layer arranges them."""

    def size(most):
        return rng.choice([rng.randint(1, 30), int(most ** rng.random()), 2 ** rng.randint(0, 9)])

    mb, ic, oc = size(3000), size(700), size(1200)
    quantize = next((kind for kind, name in QUANTIZED.items() if name == row.weights), None)
    src = np.zeros((mb, ic + rng.choice([0, 5])), arrays.dtype_of(row.src))[:, :ic]
    wei = np.zeros((oc, ic), arrays.dtype_of(row.src if quantize else row.weights), rng.choice("CF"))
    out = rng.choice(row.outputs)
    exact = out in ("int32", "int64")
    epilogue = not exact and rng.random() < 0.5
    activation = activations.join(rng.choice(list(activations.FUNCTIONS)), 0.5, 2) if epilogue else None
    add = np.ones(oc, np.float32) if epilogue and rng.random() < 0.5 else None
    integers = dict.fromkeys(["scale", "wei_zero_point", "src_zero_point"])
    if row.accumulator != "float32":
        integers["scale"] = None if exact else 0.5
        integers["wei_zero_point"] = rng.choice([0, 3]) * (row.weights in BYTES)
        integers["src_zero_point"] = rng.choice([0, 3]) * (row.src in BYTES)
    impl = "jit" if quantize else rng.choice(["jit", "jit", "packed", "direct", "dot"])
    if any(integers[name] for name in ("wei_zero_point", "src_zero_point")[: 1 + (impl == "dot")]):
        impl = "jit"
    threads = rng.choice([1, 2, 8, 64])

    if quantize or rng.random() < 0.5:
        settings = {"threads": threads, "impl": impl, "activation": activation, "out_dtype": out}
        if quantize:
            formats = [
                x for x in BLOCK_FORMATS.values() if x.together == 1 and type_in_blocks(x) == row.weights
            ]
            format = rng.choice(formats) if rng.random() < 0.8 else None
            settings["compute"] = rng.choice([None, "int8"]) if not format or format.has_integers else None
            if format:
                wei, quantize = QuantizedWeights.__new__(QuantizedWeights), None
                wei._hold(np.zeros((oc, format.rows_for(ic)), np.uint8), format.name, ic)
        return InnerProduct(wei, target=target.name, quantize=quantize, **settings, **integers).explain(
            src, add=add
        )
    settings = {"threads": threads, "impl": impl, "activation": activation, "out_dtype": out}
    return brgemm.explain(src, wei, add=add, target=target.name, **settings, **integers)


@pytest.mark.parametrize(
    "target",
    [
        X60,
        TARGETS["avx2"],
        TARGETS["avx512"].extended({VNNI}),
        replace(TARGETS["spacemit-a100"], tuning=TALL),
    ],
    ids=lambda target: target.name,
)
def test_no_random_call_needs_a_routine_that_is_not_listed(target, monkeypatch):
    machine, rng = Recorder(), random.Random(target.name)
    monkeypatch.setattr(selection, "resolve", lambda _: target)
    monkeypatch.setattr(selection, "check_runnable", lambda _: None)
    monkeypatch.setattr(selection, "machine", lambda *_: machine)
    monkeypatch.setattr(Job, "__call__", lambda *_: True)  # the quantiser's
    for row in inventory.table_rows(target):
        if row.src in BYTES and (row.src, row.weights) != ("uint8", "int8"):
            continue  # these rows are alike, and are slow to list
        listed = routines(target, row) | inventory.runtime(target)
        for _ in range(60):
            machine.asked.clear()
            plan = random_plan(rng, target, row)
            assert {*plan.job_plan.routines, *machine.asked} - listed == set(), plan


@pytest.fixture
def precompile(monkeypatch, capsys):
    """Runs the command for the first `rows` of the capability table only. ci/test makes a whole bundle."""
    all_rows = inventory.table_rows

    def run(folder, *options, rows=0, status=0):
        monkeypatch.setattr(inventory, "table_rows", lambda target: all_rows(target)[:rows])
        assert main(["precompile", "-o", str(folder), *map(str, options)]) == status
        return "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_a_bundle_runs_without_llvmlite_and_carries_its_profile(precompile, tmp_path):
    bundle, profile = tmp_path / "new" / "bundle", tmp_path / "tuned.json"
    profiles.write(profile, replace(X60, tuning=TALL), cpu="a board")
    precompile(bundle, "--profile", profile, rows=1)
    before = contents(bundle)
    code = """
        from brgemm.cli import main
        main(["info"])
        for line in ["mb44ic300oc100 --layer --threads=2", "mb1ic99oc7 --activation=gelu", "mb5ic9oc77"]:
            main(["run", "--impl=jit", *line.split()])
        main(["explain", "mb44ic300oc128", "--layer"])
    """
    settings = {"BRGEMM_BUNDLE": bundle, "BRGEMM_TARGET": X60.name, "BRGEMM_CACHE_DIR": tmp_path / "cache"}
    printed = run_python(code, before=NO_LLVM, **settings)
    assert f"bundle   {bundle}, in use" in printed
    assert "llvmlite none" in printed
    assert printed.count("check    passed") == 3
    assert "11 x 16, LMUL 2" in printed
    assert contents(bundle) == before


def test_a_bundle_takes_the_tuned_profile_in_use(precompile, tmp_path, monkeypatch):
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    profiles.write(selection.tuned_path(X60.name), replace(X60, tuning=TALL), cpu=selection.cpu_name())
    precompile(tmp_path / "bundle", "--target", X60.name)
    assert profiles.read(tmp_path / "bundle" / "profile.json", generator=cache.generator()).tuning == TALL


def test_writing_again_drops_stale_entries_mends_damaged_ones_and_keeps_other_files(precompile, tmp_path):
    foreign = {"notes.txt": b"mine", f"{'0' * 32}.bin": b"named like an entry"}
    for name, content in foreign.items():
        (tmp_path / name).write_bytes(content)
    precompile(tmp_path, "--target=rvv128")
    stale = contents(tmp_path).keys() - foreign - {"profile.json"}
    precompile(tmp_path, "--target=rvv256")
    entries = contents(tmp_path).keys() - foreign - {"profile.json"}
    assert entries
    assert stale
    assert not entries & stale
    assert json.loads((tmp_path / "profile.json").read_text())["target"] == "rvv256"

    entry = tmp_path / entries.pop()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1])
    precompile(tmp_path, "--target=rvv256")
    assert entry.read_bytes() == whole
    assert {name: (tmp_path / name).read_bytes() for name in foreign} == foreign


def test_refusals_change_nothing(precompile, tmp_path):
    (tmp_path / "profile.json").write_text('{"name": "mine"}')
    profiles.write(tmp_path / "x60.json", X60)
    before, new = contents(tmp_path), tmp_path / "new"
    assert "not a bundle's" in precompile(tmp_path, "--target=rvv256", status=2)
    assert "cannot make the folder" in precompile(tmp_path / "x60.json", "--target=rvv256", status=2)
    assert "no kernels" in precompile(new, "--target=numpy", status=1)
    assert "cannot use the profile" in precompile(new, "--profile", tmp_path / "profile.json", status=2)
    assert "not avx2" in precompile(new, "--target=avx2", "--profile", tmp_path / "x60.json", status=2)
    assert contents(tmp_path) == before


def test_a_bundle_from_another_release_gets_a_warning(tmp_path, monkeypatch, capsys):
    profiles.write(tmp_path / "profile.json", replace(X60, tuning=TALL), generator="older")
    monkeypatch.setenv("BRGEMM_BUNDLE", str(tmp_path))
    assert main(["info", "--target", X60.name]) == 0
    printed, warning = capsys.readouterr()
    assert "not used" in printed
    assert "ignoring the bundle" in warning
