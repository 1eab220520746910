"""The container of saved layers."""

import gc
import os
import tracemalloc
import zlib

import numpy as np
import pytest
from support import assert_exact, ints, operands, product

from brgemm import Convolution, InnerProduct
from brgemm.primitives.weights import archive


@pytest.mark.parametrize("rewrite", [np.asfortranarray, lambda x: x.astype(x.dtype.newbyteorder())])
def test_a_record_is_read_in_its_own_order(rewrite, tmp_path):
    (src, wei, bias), path = operands(3, 9, 70), tmp_path / "layer"
    InnerProduct(wei, bias, target="rvv256").save(path)
    content = b""
    for record in map(rewrite, archive.load(path, list)):
        content += archive._head(record) + record.tobytes("A") + bytes(-record.nbytes % 64)
    (tmp_path / "other").write_bytes(content + archive._trailer(zlib.crc32(content)))
    assert_exact(InnerProduct.load(tmp_path / "other", target="rvv256")(src), product(src, wei, bias))


def test_mapped_layers_hold_no_descriptors_and_give_their_memory_back(tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    InnerProduct(ints(4, 4), target="numpy").save(path := tmp_path / "layer")
    before = len(os.listdir("/proc/self/fd"))
    layers = [InnerProduct.load(path, target="numpy", mmap=True) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert mappings() == len(layers)
    del layers
    gc.collect()
    assert mappings() == 0


@pytest.mark.parametrize("kind", [InnerProduct, Convolution])
def test_a_loaded_layer_does_not_follow_its_file(kind, tmp_path):
    wei, src = ints(70, 9, 1), ints(2, 9, 1)
    kind(wei, ints(70)).save(path := tmp_path / "layer")
    layer = kind.load(path)
    before = layer(src)
    for content in (bytes(path.stat().st_size), b""):
        path.write_bytes(content)
        assert_exact(layer(src), before)


def test_a_repacked_layer_does_not_keep_its_file_in_memory(tmp_path):
    InnerProduct(ints(512, 512), ints(512), target="numpy").save(path := tmp_path / "layer")
    InnerProduct.load(path, target="rvv256")
    tracemalloc.start()
    layer = InnerProduct.load(path, target="rvv256")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.2 * layer.nbytes
