"""Pretrained models agree with stock PyTorch."""

import pytest
from models import (
    RVV,
    all_on_kernels,
    close,
    compiled,
    on_kernels,
    operators_of,
    reloaded,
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


@pytest.mark.download
def test_a_sentence_transformer_encodes_and_is_saved(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = model.encode(SENTENCES)
    offload(model)
    close(on_kernels(model.encode, SENTENCES), expected)
    close(on_kernels(reloaded(model).encode, SENTENCES), expected)
    model.save(str(tmp_path))
    close(library.SentenceTransformer(str(tmp_path)).encode(SENTENCES), expected)


@pytest.mark.download
def test_a_lora_is_merged_into_a_checkpoints_weights():
    peft = pytest.importorskip("peft")
    ids = torch.arange(100, 108)[None]
    base = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    expected = model(ids)[0]
    offload(model)
    close(on_kernels(model, ids)[0], expected, 1e-4)
    close(on_kernels(model.merge_and_unload(), ids)[0], expected, 1e-4)


@pytest.mark.download
def test_a_resnet_of_timms():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = torch.randn(1, 3, 64, 64)
    expected = model(image)
    result, operators = operators_of(compiled(model), image)
    close(result, expected, 1e-4)
    assert not operators
    offload(model)
    close(on_kernels(model, image), expected, 1e-4)
    report = offload(model, target=RVV)
    close(all_on_kernels(model, image), expected, 1e-4)
    assert report.share == 1
