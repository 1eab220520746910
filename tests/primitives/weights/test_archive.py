"""The container of saved layers."""

import gc
import os
import zlib

import numpy as np
import pytest
from support import assert_exact, ints, operands, product

from brgemm import InnerProduct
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


def test_loaded_layers_hold_no_descriptors_and_give_their_memory_back(tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    InnerProduct(ints(4, 4), target="numpy").save(path := tmp_path / "layer")
    before = len(os.listdir("/proc/self/fd"))
    layers = [InnerProduct.load(path, target="numpy") for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert mappings() == len(layers)
    del layers
    gc.collect()
    assert mappings() == 0
