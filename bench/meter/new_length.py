"""What a program of 30 Llama layers costs to trace and bind for a length of prompt that it has not seen.

bench/run-meter --script bench/meter/new_length.py
"""

import numpy as np
from decoder import Layer
from subjects import meter

import brgemm

LAYERS, WIDTH, KV_HEADS, DEPTH, MOST_TOKENS = 30, 576, 3, 64, 64
layer = Layer(f"w{WIDTH}f1536h9kv{KV_HEADS}l{MOST_TOKENS}s0")
caches = [brgemm.KVCache(KV_HEADS, DEPTH, MOST_TOKENS) for _ in range(LAYERS)]
table = np.ones((MOST_TOKENS, DEPTH // 2), np.float32)


@brgemm.program
def step(x, caches):
    for cache in caches:
        x = layer(x, cache, table, table)
    return x


# `meter` makes three calls, and prices the last.
prompts = [np.ones((MOST_TOKENS - fewer, WIDTH), np.float32) for fewer in range(3)]
meter(lambda: step.executable(prompts.pop(), caches))
