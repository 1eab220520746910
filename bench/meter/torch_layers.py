"""Meters one layer of each of several models in riscv64 PyTorch: stock, offloaded and compiled.

    ci/lab meter
    lab=${BRGEMM_LAB:-~/.cache/brgemm-lab}
    $lab/venv/bin/pip install --target $lab/transformers --no-deps --only-binary :all: \\
        --python-version 3.13 --platform manylinux_2_31_riscv64 --platform manylinux_2_39_riscv64 \\
        transformers==5.27.1 tokenizers==0.23.3 safetensors regex huggingface_hub==2.8.0 \\
        httpx2 httpcore2 h11 anyio idna truststore typing_extensions
    PYTHONPATH=$lab/transformers bench/run-meter --script bench/meter/torch_layers.py
    PYTHONPATH=$lab/transformers bench/run-meter --threads 8 --script bench/meter/torch_layers.py smollm2:int4

`--no-deps` keeps out `kernels`, which transformers can do without. An argument is a layer's name, with any
of its variants after a colon. `compiled-f32` is `f32` through torch.compile, and so on. The script names each
call that it meters, and the results follow in order.

The layers have the models' shapes and random weights, so nothing is downloaded. Meter threads on an idle
machine: on a busy one, idle workers are slow to sleep.
"""

import os
import sys
import time

import torch
from subjects import meter
from torch import nn
from torch.nn import functional

import brgemm

CONTEXT = 256  # tokens before the decode step
SETTLE_SECONDS = 2  # for the threads that packed the weights to sleep: the meter has only eight cores
# The arguments of offload, and the relative error that is allowed.
VARIANTS = {
    "f32": ({}, 1e-5),
    "int8": ({"quantize": "int8"}, 0.02),
    "int4": ({"quantize": "int4"}, 0.2),
    "int4+int8": ({"quantize": "int4", "compute": "int8"}, 0.2),
}


def whisper():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

    config = WhisperConfig(
        d_model=384, encoder_attention_heads=6, encoder_ffn_dim=1536, attn_implementation="sdpa"
    )
    layer, states = WhisperEncoderLayer(config), torch.randn(1, 197, 384)
    return layer, lambda: layer(states, None)


def minilm():
    from transformers import BertConfig
    from transformers.models.bert.modeling_bert import BertLayer

    config = BertConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=12, attn_implementation="sdpa"
    )
    layer, states = BertLayer(config), torch.randn(1, 16, 384)
    return layer, lambda: layer(states)


def smollm2():
    from transformers import DynamicCache, LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        num_hidden_layers=1,
        attn_implementation="sdpa",
    )
    layer, states = LlamaDecoderLayer(config, 0), torch.randn(1, 1, 576)
    rotation = LlamaRotaryEmbedding(config)(states, torch.tensor([[CONTEXT]]))
    cache = DynamicCache(config=config)
    keys, values = cache.update(*torch.randn(2, 1, 3, CONTEXT, 64), 0)

    def step():
        cache.layers[0].keys, cache.layers[0].values = keys, values
        return layer(states, position_embeddings=rotation, cache=cache)

    return layer, step


class BasicBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += x
        return self.relu(y)


def resnet():
    block, image = BasicBlock(64), torch.randn(1, 64, 28, 28)
    return block, lambda: block(image)


class PlainLayer(nn.Module):
    """Whisper's layer as someone might write it, with functions, and attention spelt out."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up = nn.Parameter(torch.randn(width, 4 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(4 * width, width) / width)

    def forward(self, x):
        qkv = self.qkv(functional.layer_norm(x, x.shape[-1:]))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + functional.gelu(functional.layer_norm(x, x.shape[-1:]) @ self.up) @ self.down


def plain():
    layer, states = PlainLayer(384, 6), torch.randn(1, 197, 384)
    return layer, lambda: layer(states)


def encoder():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", batch_first=True, norm_first=True)
    states = torch.randn(1, 197, 384)
    return layer, lambda: layer(states)


LAYERS = {
    "whisper": (whisper, "stock,f32,int4+int8,compiled-f32"),
    "minilm": (minilm, "stock,f32,compiled-f32"),
    "smollm2": (smollm2, "stock,f32,int8,int4,int4+int8,compiled-int4+int8"),
    "resnet": (resnet, "stock,f32,compiled-f32"),
    "plain": (plain, "stock,f32"),
    "encoder": (encoder, "stock,f32"),
}


def run(name, variants):
    torch.manual_seed(0)
    make, usual = LAYERS[name]
    layer, call = make()
    layer.eval()
    with torch.inference_mode():
        expected = call()
        for variant in (variants or usual).split(","):
            print(f"metering {name}, {variant}", flush=True)
            metered, report = call, None
            if variant != "stock":
                options, tolerance = VARIANTS[variant.removeprefix("compiled-")]
                if variant.startswith("compiled-"):
                    brgemm.offload(layer, target="numpy")
                    metered = torch.compile(
                        call, backend=brgemm.torch_backend, options=options, fullgraph=True
                    )
                else:
                    report = brgemm.offload(layer, **options)
                error = (metered() - expected).norm() / expected.norm()
                if (report and report.left) or not error < tolerance:
                    sys.exit(f"{report}\nthe relative error is {error}")
                time.sleep(SETTLE_SECONDS)
            meter(metered)


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ.get("BRGEMM_NUM_THREADS", "1")))
    for argument in sys.argv[1:] or LAYERS:
        run(*argument.partition(":")[::2])
