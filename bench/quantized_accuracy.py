"""What quantising costs two models, with and without `compute="int8"`.

    python bench/quantized_accuracy.py

The models are downloaded from Hugging Face. The text is English prose that comes with Python.
"""

import copy
import itertools
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import brgemm

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))
SENTENCES, WINDOWS, WINDOW_TOKENS = 32, 4, 512


def variants(stock):
    """Each quantised copy of a model, with its label."""
    for quantize, compute in itertools.product(("int8", "int4"), (None, "int8")):
        model = copy.deepcopy(stock)
        if not brgemm.offload(model, quantize, compute=compute).taken:
            raise SystemExit(f"no layer has a kernel on {brgemm.host()}")
        yield f"quantize={quantize}, compute={compute}", model


def minilm():
    stock, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(TEXT.split(". ")[:SENTENCES], padding=True, truncation=True, return_tensors="pt")

    def embeddings(model):
        return (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1).double()

    expected = embeddings(stock)
    for label, model in variants(stock):
        cosine = torch.cosine_similarity(embeddings(model), expected)
        print(f"MiniLM, {label}: lowest cosine of {len(cosine)} sentence embeddings {cosine.min():.5f}")


def smollm():
    stock = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    ids = AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids
    windows = ids[0, : WINDOWS * WINDOW_TOKENS].view(WINDOWS, 1, WINDOW_TOKENS)

    def perplexity(model):
        return torch.stack([model(window, labels=window).loss for window in windows]).mean().exp().item()

    base = perplexity(stock)
    print(f"SmolLM2, stock: perplexity {base:.3f} on {windows.numel()} tokens")
    for label, model in variants(stock):
        found = perplexity(model)
        print(f"SmolLM2, {label}: perplexity {found:.3f} ({found / base - 1:+.2%})")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(f"{brgemm.host()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    with torch.no_grad():
        minilm()
        smollm()
