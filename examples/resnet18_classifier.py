"""ResNet-18's classifier, with its real weights, on SpacemiT X60 kernels: on a board, or under QEMU.

Needs the `examples` extra, and downloads 47 MB from Hugging Face.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import brgemm

with safe_open(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), "numpy") as model:
    wei, bias = model.get_tensor("fc.weight"), model.get_tensor("fc.bias")

# In place of eight images: features that are not negative, like those that ReLU and pooling give.
features = np.random.default_rng(0).exponential(size=(8, wei.shape[1])).astype(np.float32)

classifier = brgemm.InnerProduct(wei, bias, target="spacemit-x60")
logits = classifier(features)
print(classifier.explain(features))
print("classes:", *logits.argmax(axis=1))

exact = features.astype(np.float64) @ wei.T + bias
bound = 2 * (wei.shape[1] + 1) * 2.0**-24 * (features @ abs(wei).T + abs(bias))
assert (abs(logits - exact) <= bound).all()
print(f"agrees with float64 within {abs(logits - exact).max():.1e}")
