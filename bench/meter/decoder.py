"""The riscv64 side of the meter for a decoder: layers of a Llama model in Q4_0, as one program.

`w576f1536h9kv3l1s256` has SmolLM2-135M's width, feed-forward width, heads and KV heads. It takes 1 token
after 256 cached ones.
"""

import sys

import numpy as np
from operators import floats, quantised_layer
from shapes import DECODER_DEPTH, DECODER_LAYERS, decoder_products, sizes
from subjects import meter

import brgemm

EPSILON = 1e-6
TOLERANCE = 0.03  # of rounding each product's src to 8 bits


def by_head(x):
    return x.reshape(len(x), -1, DECODER_DEPTH).swapaxes(0, 1)


def by_token(x):
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


class Layer:
    def __init__(self, shape):
        width, kv_heads, tokens, self.cached = sizes(shape, "w kv l s")
        made = [quantised_layer("q4_0", ic, oc) for ic, oc in decoder_products(shape)]
        self.products, self.exact_products = zip(*made, strict=True)
        self.gains = floats(2, width)
        self.past = floats(2, kv_heads, self.cached, DECODER_DEPTH)
        self.cache = brgemm.KVCache(kv_heads, DECODER_DEPTH, self.cached + 2 * tokens)
        self.cache.append(*self.past)

    def __call__(self, x, cache, cos, sin):
        q, k, v, o, gate, up, down = self.products
        h = brgemm.rms_norm(x, self.gains[0], EPSILON)
        queries, keys = (brgemm.rope(by_head(product(h)), cos, sin, cache) for product in (q, k))
        x = x + o(by_token(brgemm.attention(queries, keys, by_head(v(h)), cache=cache, causal=True)))
        h = brgemm.rms_norm(x, self.gains[1], EPSILON)
        return x + down(brgemm.activate(gate(h), "silu") * up(h))

    def exact(self, x, angles):
        """The same in float64."""
        q, k, v, o, gate, up, down = self.exact_products

        def normed(x, gain):
            return gain * x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + EPSILON)

        def turned(x):
            first, second = np.split(by_head(x), 2, axis=2)
            pairs = (first + 1j * second) * np.exp(1j * angles[self.cached : self.cached + len(x)])
            return np.concatenate([pairs.real, pairs.imag], axis=2)

        h = normed(x, self.gains[0])
        queries = turned(q(h))
        both = np.concatenate([self.past, [turned(k(h)), by_head(v(h))]], axis=2)
        keys, values = both.repeat(len(queries) // both.shape[1], axis=1)
        seen = np.tri(len(x), keys.shape[1], self.cached)
        weights = seen * np.exp(queries @ keys.swapaxes(1, 2) / DECODER_DEPTH**0.5)
        x = x + o(by_token(weights @ values / weights.sum(axis=2, keepdims=True)))
        h = normed(x, self.gains[1])
        gates = gate(h)
        return x + down(gates / (1 + np.exp(-gates)) * up(h))


def run(shape):
    width, tokens, cached = sizes(shape, "w l s")
    layers = [Layer(shape) for _ in range(DECODER_LAYERS)]
    caches = [layer.cache for layer in layers]
    angles = np.outer(np.arange(cached + 2 * tokens), np.geomspace(1, 1e-4, DECODER_DEPTH // 2))
    cos, sin = np.float32([np.cos(angles), np.sin(angles)])
    src, results = floats(tokens, width), []

    @brgemm.program
    def step(x, caches):
        for layer, cache in zip(layers, caches, strict=True):
            x = layer(x, cache, cos, sin)
        return x

    def start_again():
        """With another src, so that a remembered result fails."""
        np.negative(src, out=src)
        for cache in caches:
            cache.truncate(cached)

    meter(lambda: results.append(step(src, caches)), start_again)
    expected = src.astype(float)
    for layer in layers:
        expected = layer.exact(expected, angles)
    if not np.linalg.norm(results[-1] - expected) <= TOLERANCE * np.linalg.norm(expected):
        sys.exit("the result is wrong")
