"""Offloaded models that 0684919 saved go on loading, and running on kernels.

Each sample has a model of stock `torch.nn` classes that has been called, an input, the result, the report and
the names in it. The convolution was offloaded to `rvv256`, and the others to the host. Released weights are
quantised, and their samples also have the values that `state_dict()` gave.
"""

import io

import pytest
from support import DATA, assert_exact, assert_within, needs_kernels

torch = pytest.importorskip("torch")

pytestmark = [needs_kernels, pytest.mark.parametrize("name", ["chain", "linear", "encoder", "convolution"])]
both_kinds = pytest.mark.parametrize("kind", ["kept", "released"])
PRODUCTS = ("addmm", "mm", "convolution", "_transformer_encoder_layer_fwd", "_native_multi_head_attention")


def sample(kind, name):
    return torch.load(DATA / f"release-2-offloaded-{kind}.pt", weights_only=False)[name]


def on_kernels(model, src):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        result = model(src)
    assert not {event.name.removeprefix("aten::") for event in profile.function_events} & {*PRODUCTS}
    return result.numpy()


@both_kinds
def test_a_model_runs_on_kernels_and_can_be_saved_again(kind, name):
    saved, file = sample(kind, name), io.BytesIO()
    assert_within(on_kernels(saved["model"], saved["src"]), saved["expected"].numpy(), 1e-5)
    torch.save(saved["model"], file)
    file.seek(0)
    again = torch.load(file, weights_only=False)
    assert_within(on_kernels(again, saved["src"]), saved["expected"].numpy(), 1e-5)


@both_kinds
def test_a_report_is_whole(kind, name):
    saved = sample(kind, name)
    report = saved["report"]
    for rows in ("taken", "fusions", "left"):
        assert [row.name for row in getattr(report, rows)] == saved[rows]
    assert report.nbytes > 0
    assert report.share == 1
    assert f"{len(saved['taken'])} taken" in repr(report)


def test_released_weights_keep_their_values(name):
    saved = sample("released", name)
    state = saved["model"].state_dict()
    assert state.keys() == saved["state"].keys()
    for key, values in saved["state"].items():
        assert_exact(state[key].numpy(), values, key)
