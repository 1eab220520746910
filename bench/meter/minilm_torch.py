"""Meters one MiniLM encoder layer at 16 tokens in riscv64 PyTorch: stock, then offloaded.

    BRGEMM_LAB_EXTRA=python3-torch ci/lab meter
    lab=${BRGEMM_LAB:-~/.cache/brgemm-lab}
    $lab/venv/bin/pip install --target $lab/transformers --no-deps --only-binary :all: \\
        --python-version 3.13 --platform manylinux_2_31_riscv64 --platform manylinux_2_39_riscv64 \\
        transformers==5.27.1 tokenizers==0.23.3 safetensors regex huggingface_hub==2.8.0 \\
        httpx2 httpcore2 h11 anyio idna truststore typing_extensions
    PYTHONPATH=$lab/transformers bench/run-meter --script bench/meter/minilm_torch.py
    PYTHONPATH=$lab/transformers bench/run-meter --script bench/meter/minilm_torch.py smollm2

`--no-deps` keeps out `kernels`, which transformers can do without. The last command meters one SmolLM2
decoder layer's decode step instead: stock, then offloaded in f32, int8 and int4.

The layers have the models' shapes and random weights, so nothing is downloaded.
"""

import sys

import torch
from subjects import meter
from transformers import BertConfig, DynamicCache, LlamaConfig
from transformers.models.bert.modeling_bert import BertLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import brgemm

CONTEXT = 32  # tokens before the decode step
TOLERANCES = {None: 1e-4, "int8": 0.02, "int4": 0.3}


def minilm():
    config = BertConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=12, attn_implementation="sdpa"
    )
    layer, states = BertLayer(config).eval(), torch.randn(1, 16, 384)
    return layer, lambda: layer(states), [None]


def smollm2():
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        num_hidden_layers=1,
        attn_implementation="sdpa",
    )
    layer, states = LlamaDecoderLayer(config, 0).eval(), torch.randn(1, 1, 576)
    rotation = LlamaRotaryEmbedding(config)(states, torch.tensor([[CONTEXT]]))
    cache = DynamicCache(config=config)
    cache.update(*torch.randn(2, 1, 3, CONTEXT, 64), 0)

    def step():
        result = layer(states, position_embeddings=rotation, cache=cache)
        assert cache.get_seq_length() == CONTEXT + 1
        cache.crop(-1)
        return result

    return layer, step, [None, "int8", "int4"]


def main(name="minilm"):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer, call, variants = {"minilm": minilm, "smollm2": smollm2}[name]()
    with torch.inference_mode():
        expected = call()
        print("metering stock")
        meter(call)
        for quantize in variants:
            report = brgemm.offload(layer, quantize)
            error = (call() - expected).abs().max()
            if report.left or not error < TOLERANCES[quantize]:
                sys.exit(f"{report}\nthe largest error is {error}")
            print(f"metering {quantize or 'f32'}: {len(report.taken)} layers taken, error {error:.1e}")
            meter(call)


if __name__ == "__main__":
    main(*sys.argv[1:])
