"""Pretrained models agree with stock PyTorch."""

import pytest
from models import (
    on_kernels,
    torch,
    transformers,
)
from support import needs_kernels

from brgemm import offload

pytestmark = needs_kernels


SENTENCES = ["A vector unit multiplies many numbers at once.", "It rained.", "Where is the nearest station?"]


@pytest.mark.download
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    expected = model(**batch).last_hidden_state
    offload(model)
    assert (on_kernels(model, **batch).last_hidden_state - expected).abs().max() < 1e-4
    offload(model, "int8")
    states = on_kernels(model, **batch).last_hidden_state
    pooled = [(each * batch.attention_mask[..., None]).sum(1) for each in (states, expected)]
    assert torch.cosine_similarity(*pooled).min() >= 0.999


@pytest.mark.download
def test_smollm2():
    from pydoc_data.topics import topics

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(SENTENCES[0][:-1], return_tensors="pt") | {"max_new_tokens": 24, "do_sample": False}
    ids = tokenizer(" ".join(topics["objects"].split()), return_tensors="pt").input_ids[:, :512]
    text, loss = model.generate(**prompt), model(ids, labels=ids).loss
    offload(model)
    assert torch.equal(on_kernels(model.generate, **prompt), text)
    offload(model, "int8")
    assert abs((on_kernels(model, ids, labels=ids).loss - loss).exp() - 1) < 0.01
