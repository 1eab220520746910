"""Writes a small GGUF file, and runs a layer from its Q4_0 tensor, as one would from a downloaded model.

Needs the `examples` extra.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np

import brgemm

IC, OC = 256, 96
NAME = "blk.0.ffn_up.weight"


def write(path, wei):
    kind = gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(path, arch="llama")
    writer.add_tensor(NAME, gguf.quantize(wei, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    generator = np.random.default_rng(0)
    src = generator.standard_normal((4, IC), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "small.gguf")
        write(path, generator.standard_normal((OC, IC), np.float32))

        tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == NAME)
        wei = brgemm.QuantizedWeights.from_gguf(tensor.data, tensor.tensor_type)
        exact = src.astype(np.float64) @ gguf.dequantize(tensor.data, tensor.tensor_type).T

    # compute="int8" also rounds src, as llama.cpp does, and is several times faster.
    for compute, tolerance in ((None, 1e-5), ("int8", 1e-2)):
        layer = brgemm.InnerProduct(wei, compute=compute)
        error = np.linalg.norm(layer(src) - exact) / np.linalg.norm(exact)
        if not error < tolerance:
            raise SystemExit(f"{layer} is off by {error:.1e}")
        print(
            f"with compute={compute}, a layer of {layer.nbytes} bytes agrees with float64 within {error:.1e}"
        )


if __name__ == "__main__":
    main()
