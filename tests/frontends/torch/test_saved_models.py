"""An offloaded model that 29132df saved, with every kind of fused block, goes on loading and running."""

import pytest
from models import close, reloaded, torch, watched
from support import DATA, needs_kernels

BLOCKS = ["chain", "encoder", "unfused_encoder", "intermediate", "residual", "mlp", "gated", "quantized"]


@pytest.fixture(scope="module")
def saved():
    return torch.load(DATA / "release-1-offloaded.pt", weights_only=False)


@needs_kernels
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_still_runs_on_kernels(name, saved):
    arguments = [saved["src"]] * (2 if name == "residual" else 1)
    with watched() as (layers, _):
        close(saved["model"][name](*arguments), saved["expected"][name])
    assert layers
    close(reloaded(saved["model"][name])(*arguments), saved["expected"][name])


def test_its_report_is_whole(saved):
    report = saved["report"]
    assert (len(report.taken), len(report.fusions), len(report.left)) == (13, 6, 4)
    assert "silu * up_proj" in repr(report)
