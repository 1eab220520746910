"""Sentence embeddings from MiniLM, on generated kernels.

Needs torch and transformers, and downloads the model (90 MB) on the first run.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import brgemm

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The board has eight RISC-V cores.", "This computer has an octa-core CPU.", "It rained all day."]

model = AutoModel.from_pretrained(NAME)
batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")


@torch.inference_mode()  # a call that needs gradients stays with PyTorch
def embed():
    states = model(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))


stock = embed()
report = brgemm.offload(model)
ours = embed()
print(report)  # what has run on kernels, and what has not

print(f"largest difference from stock PyTorch: {(ours - stock).abs().max():.1e}")
for sentence, similarity in zip(SENTENCES, ours @ ours[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")
