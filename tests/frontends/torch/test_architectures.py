"""Tiny random transformers of many kinds give stock's results, with nearly all their arithmetic taken."""

import pytest
from models import RVV, SMALL, all_on_kernels, close, torch, transformers
from support import needs_kernels

import brgemm


def text():
    mask = torch.arange(40) < torch.tensor([[40], [33]])
    return {"input_ids": torch.randint(3, 96, (2, 40)), "attention_mask": mask.long()}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 96, (2, 9))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def sound():
    return {"input_values": torch.randn(2, 800)}


def speech():
    return {"input_features": torch.randn(1, 8, 40), "decoder_input_ids": torch.tensor([[1, 4, 5]])}


TINY = SMALL | {"num_hidden_layers": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
DECODER = {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 1, "decoder_attention_heads": 2}
WAVEFORM = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
ARCHITECTURES = {
    **dict.fromkeys(["bert", "mpnet", "deberta-v2", "modernbert", "gpt2", "bloom", "falcon"], (text, {})),
    **dict.fromkeys(["llama", "qwen3", "gemma2", "phi3"], (text, GROUPED)),
    "mixtral": (text, GROUPED | {"num_local_experts": 4}),
    "mamba": (text, {"state_size": 2}),
    "xlnet": (text, {"d_head": 16, "d_inner": 48}),
    "t5": (translation, {"d_kv": 16, "d_ff": 48, "num_decoder_layers": 1}),
    "bart": (translation, DECODER),
    "dinov2": (image, {"image_size": 32, "patch_size": 4}),
    "resnet": (image, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "wavlm": (sound, WAVEFORM),
    "whisper": (speech, DECODER | {"num_mel_bins": 8, "max_source_positions": 20}),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("target", [pytest.param(None, marks=needs_kernels), RVV])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_tiny_model(kind, target):
    make_inputs, options = ARCHITECTURES[kind]
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **TINY | options)
    ).eval()
    inputs = make_inputs() | {"output_hidden_states": True}
    expected = model(**inputs)
    report = brgemm.offload(model, target=target, keep_weights=target is None)
    result = all_on_kernels(model, **inputs) if target else model(**inputs)
    assert result.keys() == expected.keys()
    close(result[0], expected[0], 1e-4)
    assert report.share > 0.95 or not target
    assert len(str(report).splitlines()) <= 24


def _samples():
    """Three seconds of a rising tone, at 16 kHz."""
    time = torch.arange(48_000) / 16_000
    return torch.sin(2 * torch.pi * (200 + 300 * time) * time).numpy()


@pytest.mark.download
def test_whisper_transcribes_the_same(monkeypatch):
    # QEMU would take many minutes, so this machine's kernels take all that RVV's would.
    monkeypatch.setattr("brgemm.frontends.torch.records.SCALAR_ARCHES", [brgemm.host().isa.arch])
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(_samples(), sampling_rate=16_000)
    inputs = {"input_features": torch.tensor(features.input_features), "max_new_tokens": 8, "language": "en"}
    expected = model.generate(**inputs)
    report = brgemm.offload(model)
    assert torch.equal(model.generate(**inputs), expected)
    assert report.share >= 0.95


@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50", "google/flan-t5-small"])
def test_real_model(name):
    model = transformers.AutoModel.from_pretrained(name)
    inputs = (
        {k: x[:1, :9] for k, x in translation().items()}
        if "t5" in name
        else {"pixel_values": torch.randn(1, 3, 56, 56)}
    )
    expected = model(**inputs)[0]
    for target in (None, RVV):
        report = brgemm.offload(model, target=target)
        assert (model(**inputs)[0] - expected).abs().max() < 1e-4 * expected.abs().max()
    assert report.share >= 0.95
