"""`brgemm check` passes a sound machine, and finds what is wrong with another."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest
from support import needs_avx2, needs_kernels, run_python

import brgemm
from brgemm.cli import check, exercises, isolation, main
from brgemm.cli.exercises import Exercise
from brgemm.isa.detect import IDENTITIES, Probe
from brgemm.isa.hazards import hazards
from brgemm.runtime import topology

pytestmark = [
    needs_kernels,
    pytest.mark.fallback,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
EVERY = {exercise.name: exercise for exercise in exercises.every()}


@pytest.fixture
def checked(capsys, monkeypatch):
    """Runs the command on one kind of core, with the given exercises or those of the given names."""
    monkeypatch.setattr(topology, "cache", lambda cpu, level: topology.Cache("", frozenset([cpu])))

    def run(*chosen, options=("--json",), status=0):
        monkeypatch.setattr(exercises, "every", lambda: [EVERY.get(x, x) for x in chosen])
        assert main(["check", *options]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return run


def findings(report):
    return {finding["name"]: finding for run in report["runs"] for finding in run["findings"]}


def test_everything_passes_here_on_all_threads(checked):
    report = checked(*EVERY, options=["--json", "--threads=3"])
    assert report["ok"]
    assert {name: x["status"] for name, x in findings(report).items()} == dict.fromkeys(EVERY, "passed")
    assert findings(report)["all threads"]["threads"] == 3
    assert report["runs"][0]["facts"]["target"].startswith(brgemm.host().name)


@needs_avx2
@pytest.mark.parametrize(("code", "cause"), [(b"\x0f\x0b", "crashed with SIGILL"), (b"\xc3", "are wrong")])
def test_a_kernel_that_traps_or_does_nothing_is_found(code, cause):
    program = f"""
        from brgemm.cli import exercises, main
        from brgemm.jit import cache
        sound, every = cache.blob, exercises.every()
        cache.blob = lambda routine, isa: {code!r} if "Finish" in repr(routine) else sound(routine, isa)
        exercises.every = lambda: [x for x in every if x.name in ("activations, mul and add", "matmul")]
        print("status", main(["check"]))
    """
    printed = run_python(program)
    assert "failed     activations, mul and add\npassed     matmul" in printed
    assert cause in printed
    assert "to do" in printed
    assert printed.endswith("status 1")


def test_each_crash_and_hang_is_a_finding_of_its_own(checked, monkeypatch):
    monkeypatch.setattr(isolation, "PATIENCE", 2)
    faults = {
        "SIGBUS": lambda _: signal.raise_signal(signal.SIGBUS),
        "status 7": lambda _: os._exit(7),
        "hung": lambda _: time.sleep(99),
        "ZeroDivisionError": lambda _: 1 / 0,
    }
    report = checked(*(Exercise(*fault) for fault in faults.items()), Exercise("last", lambda _: 0), status=1)
    *failed, last = findings(report).values()
    assert [(x["status"], x["name"] in x["cause"], bool(x["remedy"])) for x in failed] == [
        ("failed", True, True)
    ] * 4
    assert last["status"] == "passed"


def test_a_crash_in_detection_is_a_finding(checked, monkeypatch):
    monkeypatch.setattr("brgemm.runtime.selection.probe", lambda: signal.raise_signal(signal.SIGILL))
    (finding,) = findings(checked("matmul", "kernel", status=1)).values()
    assert (finding["name"], finding["cause"]) == ("detection", "crashed with SIGILL")


def test_a_type_that_the_cpu_lacks_is_no_failure(checked):
    printed = checked("float16 x float16", options=["--target=rvv256"])
    assert "on NumPy   float16 x float16" in printed
    assert "needs zvfh" in printed


def test_missing_kernels_are_a_failure_with_a_remedy(tmp_path):
    code = "from brgemm.cli import main; assert main(['check', '--json']) == 1"
    hidden = "import sys; sys.modules['llvmlite'] = None"
    found = findings(json.loads(run_python(code, before=hidden, BRGEMM_CACHE_DIR=tmp_path))).values()
    assert {(x["status"], "ci/wheel" in x["remedy"]) for x in found} == {("fell back", True)}


def cpuinfo(*names):
    identities = (IDENTITIES[name] for name in names)
    return "".join(
        f"processor: {i}\nmvendorid: {x.vendor:#x}\nmarchid: {x.core:#x}\n" for i, x in enumerate(identities)
    )


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs two CPUs")
def test_each_kind_of_core_gets_a_run_on_its_own_cpus(checked, monkeypatch):
    chip = Probe("x86_64", cpuinfo("spacemit-x60", "spacemit-x100", "xuantie-c908"))
    monkeypatch.setattr(check, "ask_linux", lambda: chip)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {0, 1})
    try:
        runs = checked(Exercise("where", lambda _: sum(1 << cpu for cpu in os.sched_getaffinity(0))))["runs"]
    finally:
        os.sched_setaffinity(0, allowed)
    assert [[finding["threads"] for finding in run["findings"][1:]] for run in runs] == [[1], [2], []]
    assert [run["findings"][0]["status"] for run in runs[:2]] == ["not in use"] * 2  # their matrix units
    assert "may not run on them" in runs[2]["skipped"]


def test_a_k3s_other_cores_are_reached_through_the_vendors_file(tmp_path, monkeypatch):
    """The file is a plain one here, and Python a script that says it ran on CPU 999 if it had been moved."""
    run = {"cpus": [999], "findings": [{"name": "matmul", "status": "passed"}]}
    (switch := tmp_path / "set_ai_thread").touch()
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\n[ $(cat {switch}) = $$ ] && echo '{json.dumps({'runs': [run]})}'"
    )
    python.chmod(0o755)
    monkeypatch.setattr(check, "TO_AI_CORES", switch)
    monkeypatch.setattr("sys.executable", str(python))
    settings, a100 = {"target": None, "threads": None, "impl": None}, IDENTITIES["spacemit-a100"]
    assert check._run_on({999}, a100, settings, stay=False).findings[0].status == "passed"
    assert "did not move" in check._run_on({998}, a100, settings, stay=False).skipped
    assert "may not run" in check._run_on({999}, a100, settings, stay=True).skipped


K1 = Probe("riscv64", cpuinfo("spacemit-x60"), hwprobe=4)
K3 = Probe("riscv64", cpuinfo("spacemit-x100", "spacemit-a100"), hwprobe=4, cpus=frozenset([0]))
K230 = Probe("riscv64", cpuinfo("xuantie-c908"), hwprobe=4)


@pytest.mark.parametrize(
    ("probe", "release", "huge_pages", "expected"),
    [
        (K1, "6.6.63", "[always] madvise never", ["SIGILL", "echo never", "SIGBUS"]),
        (K1, "6.12.0-9-generic", "always madvise [never]", ["off already", "SIGBUS"]),
        (K3, "6.18.3", "[always]", ["stale", "set_ai_thread", "vfwmacc"]),
        (replace(K230, hwprobe=None), "6.1.15+", "", ["SIGILL", "no hwprobe"]),
        (replace(K230, hwprobe=2**64 - 1), "6.8.0-31-generic", "", ["SIGILL", "sign-extends"]),
        (K230, "6.9", "", []),
        (replace(K230, mvendorid=0x5B7, marchid=0), "5.10", "", ["0.7.1"]),
        (Probe("riscv64", hwprobe=3), "5.10", "", []),
        (Probe("x86_64"), "5.10", "[always]", []),
    ],
)
def test_only_the_hazards_that_apply_are_mentioned(probe, release, huge_pages, expected):
    for words, hazard in zip(expected, hazards(probe, release, huge_pages), strict=True):
        assert words in hazard
