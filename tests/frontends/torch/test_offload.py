"""The options of `offload`, and the truth of its report."""

import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest
from models import (
    IC,
    OC,
    RVV,
    Calling,
    causal_lm,
    close,
    mlp,
    names,
    nn,
    on_kernels,
    pair,
    reloaded,
    torch,
)
from support import needs_kernels

import brgemm
from brgemm import offload

pytestmark = needs_kernels


def test_int4_keeps_the_head_at_int8(ids):
    model = causal_lm()
    stock, report = pair(model, quantize="int4")
    assert [row.name for row in report.taken if "int8" in row.what] == ["lm_head"]
    x = torch.randn(3, IC)
    for layer, kind in ((model.lm_head, "int8"), (model.model.layers[0].self_attn.q_proj, "int4")):
        close(on_kernels(layer, x), brgemm.InnerProduct(layer.weight, quantize=kind)(x), 0)
    logits = on_kernels(model, ids).logits
    assert torch.cosine_similarity(logits.flatten(), stock(ids).logits.flatten(), 0) > 0.9


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_int8_compute(quantize, keep_weights, x):
    model = mlp(nn.ReLU())
    first, second = (
        brgemm.InnerProduct(layer.weight, layer.bias, quantize=quantize, compute="int8")
        for layer in (model[0], model[2])
    )
    report = offload(model, quantize, compute=" INT8 ", keep_weights=keep_weights)
    for each in (model, reloaded(model)):
        close(on_kernels(each, x), second(first(x).relu()), 0)
    assert "int8 compute" in report.taken[0].what


def test_a_tied_layer_is_a_head_whatever_its_name():
    model = nn.Sequential(nn.Embedding(96, IC), nn.Linear(IC, IC), nn.Linear(IC, 96))
    model[2].weight = model[0].weight
    assert ["int8" in row.what for row in offload(model, "int4").taken] == [False, True]


def test_report_prints_a_table_and_counts_the_memory():
    model = nn.Sequential(nn.Embedding(9, 512), nn.Linear(512, 768), nn.ReLU())
    report = offload(model, target=RVV)
    assert report.nbytes == brgemm.InnerProduct(model[1].weight, model[1].bias, target=RVV).nbytes
    assert str(report).splitlines() == [
        "taken  1  512 -> 768, float32",
        "left   0  Embedding is not a linear layer",
        "1 taken, 0 fused, 1 left; 1.6 MB of packed weights; 100% of the weights taken",
    ]


def test_report_claims_only_what_ran(x):
    model = Calling(
        lambda self, x: torch.einsum("bti,oi,o->bto", self.used(x), self.read.weight, self.w), w=OC
    )
    model.used, model.read, model.idle = nn.Linear(IC, 3 * OC), nn.Linear(3 * OC, OC), nn.Linear(IC, OC)
    report = offload(model, target=RVV)
    assert names(report.taken) == ["used", "read", "idle"]
    with torch.enable_grad():
        model(x)
    assert (report.taken, report.share) == ((), 0)
    assert "gradients" in str(report)
    report = offload(model, target=RVV)
    model(x)
    assert (names(report.taken), names(report.left)) == (["used"], ["(model)", "read", "idle"])
    assert report.share_of == "multiply-adds"
    assert 0 < report.share < IC / (IC + OC)  # less, since two layers' weights were never seen
    assert 0 < report.time_left < 1
    assert pickle.loads(pickle.dumps(report)) == report


def test_the_share_counts_weights_that_kernels_never_saw(x):
    model = Calling(lambda self, x: self.recurrent(self.linear(x))[0])
    model.linear, model.recurrent = nn.Linear(IC, IC), nn.GRU(IC, IC)
    for target in (None, RVV):
        report = offload(model, target=target)
        model(x)
        assert (names(report.left), report.share) == (["recurrent"], pytest.approx(1 / 7))


def test_another_compilers_calls_are_not_reported_as_taken(x):
    model = mlp()
    report = offload(model, "int4")
    torch.compile(model, backend="eager")(x)
    assert (report.taken, report.share) == ((), 0)
    assert "torch.compile" in str(report)


def test_a_long_offload_shows_progress_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr("brgemm.frontends.torch.model.PROGRESS_DELAY", 0)
    for terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", mock.Mock(wraps=io.StringIO(), isatty=lambda t=terminal: t))
        offload(mlp())
        assert ("Packing" in sys.stderr.getvalue()) == terminal


def test_bad_arguments_change_nothing():
    model = mlp()
    model[2].weight[1, 1] = torch.nan
    for arguments, message in [
        ((model.state_dict(),), "model is"),
        ((model, "int3"), "quantize is 'int3'"),
        ((model, None, "z80"), "target is 'z80'"),
        ((model, "int8"), "2: wei cannot be quantised"),
    ]:
        with pytest.raises(brgemm.InvalidArgumentError, match=message):
            offload(*arguments, keep_weights=False)
    with pytest.raises(brgemm.InvalidArgumentError, match="needs quantised weights"):
        offload(model, compute="int8")
    assert type(model[0].weight) is nn.Parameter
    assert (type(model), type(model[0])) == (nn.Sequential, nn.Linear)


def test_importing_brgemm_does_not_import_torch():
    code = "import sys, brgemm; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
