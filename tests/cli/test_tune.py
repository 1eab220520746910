"""`brgemm tune`, and the profiles that it saves. The search is tested against a made-up machine."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import assert_exact, needs_kernels, operands, product

import brgemm
from brgemm.cli import main, search, trial
from brgemm.cli.benchdnn import Shape
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache, profiles
from brgemm.runtime import selection

X60 = TARGETS["spacemit-x60"]
POOR = {"rows": 1, "lmul": 1, "vectors": 1, "unroll": 4, "inner_bytes": 1024, "outer_bytes": 4096}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    return tmp_path


def save_poor_profile():
    host = brgemm.host()
    path = selection.tuned_path(host.name)
    profiles.write(path, replace(host, tuning=replace(host.tuning, **POOR)), cpu=selection.cpu_name())
    return path


def best_on(monkeypatch, speed, *, start=X60.tuning, exact=lambda tuning: True):
    def speeds(workloads, seconds):
        values = [speed(tuning) for (tuning,) in workloads]
        return [value / values[0] for value in values]

    monkeypatch.setattr(trial, "WORKLOAD", ())
    monkeypatch.setattr(trial.Trial, "prepare", lambda self, tuning: [tuning] if exact(tuning) else None)
    monkeypatch.setattr(trial, "speeds", speeds)
    found = search.Search(replace(X60, tuning=start), X60.tuning, 60)
    assert len(list(found.steps())) == search.STEPS
    return found.best


def test_each_setting_moves_to_a_clear_gain(monkeypatch):
    wanted = {"rows": 12, "lmul": 2, "unroll": 8, "prefetch": True}
    wanted |= {name: getattr(X60.tuning, name) // 2 for name in ("inner_bytes", "outer_bytes")}
    best = best_on(monkeypatch, lambda t: 1.1 ** sum(getattr(t, name) == x for name, x in wanted.items()))
    assert best == replace(X60.tuning, **wanted)


def test_a_slight_gain_changes_nothing(monkeypatch):
    assert best_on(monkeypatch, lambda tuning: 1 if tuning == X60.tuning else 1.02) == X60.tuning


def test_one_lucky_timing_changes_nothing(monkeypatch):
    timed = {X60.tuning}

    def lucky_once(tuning):
        first = tuning not in timed
        timed.add(tuning)
        return 2 if first else 1

    assert best_on(monkeypatch, lucky_once) == X60.tuning


def test_the_starting_profile_is_kept_only_if_it_beats_the_defaults(monkeypatch):
    odd = replace(X60.tuning, **POOR)
    assert best_on(monkeypatch, lambda tuning: 2 if tuning == odd else 1, start=odd) == odd
    assert best_on(monkeypatch, lambda tuning: 2 if tuning == X60.tuning else 1, start=odd) == X60.tuning


def test_a_fast_but_wrong_candidate_is_passed_over(monkeypatch):
    with pytest.warns(UserWarning, match="wrong results"):
        best = best_on(monkeypatch, lambda tuning: tuning.unroll, exact=lambda tuning: tuning.unroll != 32)
    assert best == X60.tuning
    with pytest.raises(brgemm.ExecutionError, match="wrong results"), pytest.warns(UserWarning, match="rows"):
        best_on(monkeypatch, lambda tuning: 1, exact=lambda tuning: False)


@needs_kernels
def test_a_trial_times_one_thread_and_all(monkeypatch):
    monkeypatch.setattr(trial, "WORKLOAD", [(Shape(64, 256, 256), True)])
    monkeypatch.setenv("BRGEMM_NUM_THREADS", "3")
    calls = trial.Trial(brgemm.host()).prepare(brgemm.host().tuning)
    assert [call.func.work.threads for call in calls] == [1, 3]


@needs_kernels
def test_a_trial_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(trial, "WORKLOAD", [(Shape(5, 40, 40), True)])
    host = brgemm.host()
    honest = trial.Trial(host)
    monkeypatch.setattr(np, "einsum", lambda _, src, wei: src @ wei.T + np.eye(5, 40, dtype="f4"))
    assert honest.prepare(host.tuning)
    assert trial.Trial(host).prepare(host.tuning) is None


@needs_kernels
def test_tune_replaces_a_poor_profile_and_reset_removes_it(folder, capsys):
    def printed(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    path, (src, wei, bias) = save_poor_profile(), operands(13, 100, 50)
    assert f"tuned, from {path}" in printed("info")
    assert brgemm.InnerProduct(wei).explain(src).job_plan.tiling.tile.rows == 1

    assert "before   rows=1 " in printed("tune", "--seconds=0.5")
    tuning = selection.resolve(None).tuning
    assert tuning.rows * tuning.vectors * tuning.lmul > 1  # that tile is several times slower
    assert json.loads(path.read_text())["tuning"]["rows"] == tuning.rows
    assert_exact(brgemm.InnerProduct(wei, bias)(src), product(src, wei, bias))

    assert "removed" in printed("tune", "--reset")
    assert "profile  defaults" in printed("info")
    assert "no tuned profile" in printed("tune", "--reset")


@needs_kernels
@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"cpu": "', '"cpu": "another '),
        lambda text: text.replace('"rows": 1', '"rows": 40'),
        lambda text: text.replace('"lmul": 1', '"lmul": 16'),
        lambda text: text.replace('"unroll": 4', '"unroll": "4"'),
        lambda text: text.replace('"unroll"', '"colour"'),
    ],
)
def test_a_damaged_or_foreign_profile_gets_a_warning_and_the_defaults(folder, capsys, spoil):
    path = save_poor_profile()
    path.write_text(spoil(path.read_text()))
    assert main(["info"]) == 0
    printed, warning = capsys.readouterr()
    assert "profile  defaults" in printed
    assert warning.startswith(f"brgemm: warning: ignoring the profile {path}")
    assert warning.count("\n") == 1


@needs_kernels
def test_tune_refuses_where_it_would_be_useless(folder, capsys, monkeypatch):
    def refusal(*words):
        assert main(["tune", *words]) == 1
        return capsys.readouterr().err

    assert "emulation" in refusal("--target=spacemit-x60")
    assert "no kernels" in refusal("--target=numpy")
    profiles.write(folder / profiles.IN_BUNDLE, brgemm.host(), generator=cache.generator())
    monkeypatch.setenv("BRGEMM_BUNDLE", str(folder))
    assert "BRGEMM_BUNDLE" in refusal()
    monkeypatch.setattr("brgemm.runtime.probe.emulated", lambda: True)
    assert "emulation" in refusal()
    assert not list(folder.glob("profile-*"))
