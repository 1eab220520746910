"""What users stored with a release goes on loading.

29132df wrote the `release-1-*` files, and 0684919 wrote `release-2-*` and `format-2-*`. The expected results
of the latter are in `release-2-expected.npz`.
"""

import json
import pickle
import shutil

import numpy as np
import pytest
from support import (
    DATA,
    assert_accurate,
    assert_exact,
    assert_within,
    ints,
    needs_kernels,
    product,
    run_python,
)

import brgemm
from brgemm.runtime import selection

LAYER_FILES = ["q4_k", "q4_0-int8", "grouped", "words"]
GGUF_BLOCKS = ["q4_0", "q4_1", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k"]


@pytest.fixture(scope="module")
def stored():
    with np.load(DATA / "release-2-expected.npz") as arrays:
        return dict(arrays)


def unpickled(name):
    return pickle.loads((DATA / f"{name}.pickle").read_bytes())


@needs_kernels
@pytest.mark.parametrize("kind", ["float32", "named", "bfloat16", "int4", "int8", "quantized-int8"])
def test_pickled_layers(kind):
    layer = unpickled("release-1-layers")[kind]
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
    by_digest = unpickled("release-1-descriptors")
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


def check_layer(layer, kind, stored):
    src = stored["bytes" if kind == "words" else "src"]
    assert layer.explain(src).impl != "numpy"
    assert_within(layer(src), stored[f"layer/{kind}"], 1e-4)


@pytest.mark.parametrize("target", [pytest.param(None, marks=needs_kernels), "rvv128"])
@pytest.mark.parametrize("kind", LAYER_FILES)
def test_version_2_layer_files(kind, target, stored):
    check_layer(brgemm.InnerProduct.load(DATA / f"format-2-{kind}.npy", target=target), kind, stored)


@needs_kernels
@pytest.mark.parametrize("kind", [*LAYER_FILES, "float32", "int4", "int8"])
def test_pickled_layers_of_release_2(kind, stored):
    check_layer(unpickled("release-2-layers")[kind], kind, stored)


@needs_kernels
@pytest.mark.parametrize("kind", [*GGUF_BLOCKS, "grouped-4", "grouped-8", "fractional", "float8"])
def test_pickled_quantized_weights(kind, stored):
    wei, values, src = unpickled("release-2-quantized-weights")[kind], stored[f"wei/{kind}"], stored["src"]
    assert wei.shape == values.shape
    assert_exact(wei.dequantize(), values)
    assert_accurate(brgemm.InnerProduct(wei, impl="jit")(src), src, values)


@pytest.mark.parametrize("target", [pytest.param(None, marks=needs_kernels), "rvv128"])
def test_a_convolution_file(target, stored):
    conv = brgemm.Convolution.load(DATA / "release-2-convolution.npy", target=target)
    assert conv.explain(stored["image"]).impl != "numpy"
    assert_exact(conv(stored["image"]), stored["convolution/image"])


@needs_kernels
@pytest.mark.parametrize("kind", ["image", "signal"])
def test_pickled_convolutions(kind, stored):
    conv = unpickled("release-2-convolutions")[kind]
    plan = conv.explain(stored[kind])
    assert plan.impl != "numpy"
    assert plan.target == ("spacemit-x60" if kind == "signal" else brgemm.host().name)
    assert_exact(conv(stored[kind]), stored[f"convolution/{kind}"])


@needs_kernels
def test_the_calls_in_a_saved_relax_module(stored):
    """A convolution, a product and attention, each reading the result of the last."""
    tvm = pytest.importorskip("tvm")
    import brgemm.frontends.relax  # noqa: F401

    result = tvm.runtime.tensor(stored["relax/src"])
    for call in json.loads((DATA / "release-2-relax.json").read_text()):
        inputs = [result] * call["inputs"]
        constants = [tvm.runtime.tensor(stored[name]) for name in call["constants"]]
        result = tvm.runtime.tensor(np.full(call["shape"], np.nan, np.float32))
        tvm.get_global_func(call["function"])(call["recipe"], *inputs, *constants, result)
    assert_within(result.numpy(), stored["relax/expected"], 1e-5)
