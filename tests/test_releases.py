"""What users stored with a release goes on loading. The `release-1-*` files were written by 29132df."""

import pickle
import shutil

import numpy as np
import pytest
from support import DATA, assert_exact, ints, needs_kernels, product, run_python

import brgemm
from brgemm.runtime import selection


@needs_kernels
@pytest.mark.parametrize("kind", ["float32", "named", "bfloat16", "int4", "int8", "quantized-int8"])
def test_pickled_layers(kind):
    layer = pickle.loads((DATA / "release-1-layers.pickle").read_bytes())[kind]
    wei = np.fromfunction(lambda oc, ic: (oc * 5 + ic * 3) % 15 - 7, (5, 33))
    wei[:, ::32] = -8
    if kind == "quantized-int8":
        wei[:, 0] = 127
    src, bias = ints(3, 33, dtype=np.uint8 if kind == "int8" else np.float32), np.arange(5)
    # The int8 layer has src_zero_point=3, wei_zero_point=-2 and scale=0.5.
    expected = product(src - 3.0, wei + 2, bias) / 2 if kind == "int8" else product(src, wei, bias)
    assert_exact(layer(src), expected.clip(-20, None))
    assert layer.explain(src).target == ("spacemit-x60" if kind == "named" else brgemm.host().name)


def test_pickled_descriptors_keep_their_fields_and_digests():
    by_digest = pickle.loads((DATA / "release-1-descriptors.pickle").read_bytes())
    expected = [
        brgemm.Descriptor(3, 5, 4, "offset", 0.5, 1.0, bias=True, activation=brgemm.LeakyRelu(0.125), ldb=8),
        brgemm.Descriptor(2, 3, 4, activation=brgemm.Clamp(0, 6)),
        brgemm.Descriptor(2, 3, 4, dtype="uint8", b_dtype="int8", a_zero_point=7),
    ]
    assert by_digest == {descriptor.digest: descriptor for descriptor in expected}


def test_a_pickle_loads_before_the_library_is_imported():
    path = DATA / "release-1-descriptors.pickle"
    load = f"import pickle; found = pickle.load(open({str(path)!r}, 'rb'))"
    assert run_python("print(len(found))", before=load) == "3"


def test_a_tuned_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "cpu_name", lambda: "0x710 0x8000000058000001")
    shutil.copy(DATA / "release-1-profile.json", tmp_path / "profile-spacemit-x60.json")
    tuning = selection.resolve("spacemit-x60").tuning
    assert (tuning.rows, tuning.unroll, tuning.inner_bytes, tuning.outer_bytes) == (5, 8, 8192, 229376)
    src, wei = ints(10, 70), ints(40, 70)
    assert_exact(brgemm.InnerProduct(wei, target="spacemit-x60")(src), product(src, wei))
