"""`check`: the first command to run on a board. This process runs no generated code, so it cannot crash."""

import json
import os
import platform
import subprocess
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from brgemm.cli import exercises, isolation, options
from brgemm.cli.exercises import Settings
from brgemm.cli.isolation import FAILED, FELL_BACK, PASSED, Finding, Run
from brgemm.cli.output import table
from brgemm.errors import ExecutionError, integer
from brgemm.files import system_text
from brgemm.isa.detect import CORE_NAMES, IDENTITIES, Identity, Probe, identity_in, processors
from brgemm.isa.hazards import hazards
from brgemm.isa.targets import TARGETS
from brgemm.runtime import selection, topology
from brgemm.runtime.limits import MAX_THREADS
from brgemm.runtime.probe import ask_linux, emulated

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
TO_AI_CORES = Path("/proc/set_ai_thread")  # a K3 runs a process on its A100 cores once its id is written here


def declare(parser: ArgumentParser) -> None:
    options.add(parser, "--target --threads --json")
    parser.add_argument("--stay", action="store_true", help="start nothing on a K3's other cores")


def check(args: Namespace) -> None:
    """Run each type and operation against exact results, on every kind of core, and say what to do next."""
    threads = None if args.threads is None else integer("--threads", args.threads, 1, MAX_THREADS)
    settings: Settings = {"target": selection.requested(args.target), "threads": threads, "impl": None}
    probe = ask_linux()
    runs = [_run_on(cpus, identity, settings, stay=args.stay) for identity, cpus in _kinds_of_core(probe)]
    counts = Counter(finding.status for run in runs for finding in run.findings)
    report = {
        "ok": not counts[FAILED] and not counts[FELL_BACK],
        "system": _system(probe),
        "runs": [asdict(run) for run in runs],
        "hazards": list(hazards(probe, platform.release(), system_text(HUGE_PAGES))),
    }
    print(json.dumps(report, indent=2) if args.json else _text(report, runs, counts))
    if not report["ok"]:
        raise ExecutionError(f"{counts[FAILED]} failed, and {counts[FELL_BACK]} fell back to NumPy")


def _kinds_of_core(probe: Probe) -> list[tuple[Identity, set[int]]]:
    """All the machine's CPUs, grouped by identity and cache sizes."""
    sections = processors(probe.cpuinfo)
    kinds = defaultdict(set)
    for cpu in sorted({*sections, *os.sched_getaffinity(0)}):
        sizes = tuple(topology.cache(cpu, level).size for level in (1, 2))
        kinds[identity_in(sections.get(cpu, "")), sizes].add(cpu)
    return [(identity, cpus) for (identity, _), cpus in kinds.items()]


def _run_on(cpus: set[int], identity: Identity, settings: Settings, *, stay: bool) -> Run:
    allowed = os.sched_getaffinity(0)
    if identity == IDENTITIES["spacemit-a100"] and not allowed <= cpus and TO_AI_CORES.exists() and not stay:
        return _run_on_ai_cores(cpus, settings)
    if cpus & allowed:
        has_unit = TARGETS[settings["target"] or CORE_NAMES.get(identity, "numpy")].matrix_unit
        return isolation.run(
            [exercises.MATRIX_UNIT] * bool(has_unit) + exercises.every(), cpus & allowed, settings
        )
    return Run(sorted(cpus), skipped="this process may not run on them; start `brgemm check` where it may")


def _run_on_ai_cores(cpus: set[int], settings: Settings) -> Run:
    """In a new Python, which moves before it starts: its libraries would have read the old VLEN."""
    if settings["target"] not in (None, "spacemit-a100", "rvv1024"):
        return Run(sorted(cpus), skipped=f"{settings['target']} does not run on them")
    given = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    command = [sys.executable, "-m", "brgemm", "check", "--json", "--stay", *given]
    moving = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(TO_AI_CORES)]
    done = subprocess.run([*moving, *command], capture_output=True, text=True, check=False)
    for run in json.loads(done.stdout or "{}").get("runs", []):
        if run["findings"] and cpus.issuperset(run["cpus"]):
            return replace(Run(**run), findings=[Finding(**finding) for finding in run["findings"]])
    said = " ".join(done.stderr.split()) or "it stayed where it was"
    return Run(sorted(cpus), skipped=f"{TO_AI_CORES} did not move a process to them: {said}")


def _system(probe: Probe) -> dict[str, str]:
    lines = {
        "linux": f"{platform.release()}, {probe.machine}{', under emulation' * emulated()}",
        "python": f"{platform.python_version()}, NumPy {np.__version__}",
        "cpu": probe.field("model name") or probe.field("uarch"),
        "identity": ", ".join(
            f"{x.vendor:#x} {x.core or 0:#x}" for x in probe.identities if x.vendor is not None
        ),
        "isa": probe.field("isa"),
        "hwprobe": "" if probe.hwprobe is None else hex(probe.hwprobe),
    }
    return {name: text for name, text in lines.items() if text}


def _text(report: dict[str, Any], runs: list[Run], counts: Counter[str]) -> str:
    parts = [table(report["system"])]
    for run in runs:
        parts.append(table({"cpus": ", ".join(map(str, run.cpus)), **run.facts}))
        parts += filter(None, ["\n".join(map(_line, run.findings)), *_advice(run)])
    parts += (_paragraph("hazard", text) for text in report["hazards"])
    parts.append(", ".join(f"{count} {status}" for status, count in counts.items()))
    return "\n\n".join(parts)


def _line(finding: Finding) -> str:
    threads = f", on up to {finding.threads} threads" if finding.threads > 1 else ""
    return f"{finding.status:11}{finding.name}{threads}"


def _advice(run: Run) -> list[str]:
    """Each cause once, with what it affected and what to do."""
    affected = defaultdict(list)
    for finding in run.findings:
        if finding.status != PASSED:
            affected[finding.cause, finding.remedy].append(finding.name)
    advice = [_paragraph("skipped", run.skipped)] if run.skipped else []
    for (cause, remedy), names in affected.items():
        what = names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
        lines = {"what": what, "why": cause, "to do": remedy}
        advice.append("\n".join(_paragraph(title, text) for title, text in lines.items() if text))
    return advice


def _paragraph(title: str, text: str) -> str:
    wrapper = textwrap.TextWrapper(110, f"{title:9}", " " * 9, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)
