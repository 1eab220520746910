"""Meters a layer of each type, and the fused GELU. One line of JSON for each case, in the order of CASES.

bench/run-meter --script bench/meter/types_and_epilogue.py [CASE ...]
"""

import re
import sys
from functools import partial

import numpy as np
from subjects import meter

import brgemm
from brgemm.arrays import cast, dtype_of

# name: (src type, weight type, options)
LAYERS = {
    "f32": ("float32", "float32", {}),
    "f32-f16": ("float32", "float16", {}),
    "f32-bf16": ("float32", "bfloat16", {}),
    "f16": ("float16", "float16", {}),
    "bf16": ("bfloat16", "bfloat16", {}),
    "int8": ("int8", "int8", {}),
    "quantized-int8": ("float32", "float32", {"quantize": "int8"}),
    "quantized-int4": ("float32", "float32", {"quantize": "int4"}),
    "gelu": ("float32", "float32", {"activation": "gelu"}),
}
CASES = [
    "f32:mb16ic384oc1536",
    "gelu:mb16ic384oc1536",
    *(
        f"{name}:{shape}"
        for shape in ("mb1ic4096oc4096", "mb128ic768oc768")
        for name in LAYERS
        if name != "gelu"
    ),
]
OUTPUT = np.empty(2**24, np.uint8)

for case in sys.argv[1:] or CASES:
    name, shape = case.split(":")
    src_type, wei_type, options = LAYERS[name]
    mb, ic, oc = map(int, re.findall(r"\d+", shape))
    rng = np.random.default_rng(0)
    # Every type holds these exactly. A few rows are repeated, since NumPy is slow under QEMU.
    src, rows = rng.integers(-7, 8, (mb, ic), np.int8), rng.integers(-7, 8, (7, ic), np.int8)
    wei = np.resize(cast(rows, dtype_of(wei_type)), (oc, ic))
    layer = brgemm.InnerProduct(wei, threads=1, impl="jit", **options)
    # Every case writes to the same address, since an output's alignment moves the figures by a few percent.
    out = np.ndarray((mb, oc), dtype_of("int32" if name == "int8" else src_type), OUTPUT)
    meter(partial(layer, cast(src, dtype_of(src_type)), out=out))

    expected = (src.astype(np.int32) @ rows.T)[:, np.arange(oc) % 7]
    expected = np.maximum(expected, 0) if name == "gelu" else expected
    assert np.abs(cast(out, np.dtype(float)) - expected).max() <= 0.1 * np.abs(expected).max(), case
    print(f"{case} holds {layer.nbytes:,} bytes")
