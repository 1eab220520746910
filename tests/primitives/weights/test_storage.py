"""Saving, loading and pickling layers."""

import copy
import errno
import json
import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import DATA, EVERYWHERE, assert_exact, assert_same_bits, floats, ints, operands, product

import brgemm
from brgemm import BrgemmError, InnerProduct, InvalidArgumentError, UnsupportedError
from brgemm.primitives.weights import archive, storage
from brgemm.primitives.weights.layout import Panels

KINDS = {
    "float32": ("f4", {"activation": brgemm.Clamp(-np.inf, 9)}),
    "float16": ("f2", {"out_dtype": "float32"}),
    "bfloat16": (bfloat16, {"activation": brgemm.LeakyRelu(0.5)}),
    "float64": ("f8", {"activation": "relu"}),
    "uint8": (
        "u1",
        {
            "scale": np.exp2(np.arange(37) % 3 - 12),
            "src_zero_point": 99,
            "wei_zero_point": np.arange(100, 137),
            "out_dtype": "int8",
            "out_zero_point": -3,
        },
    ),
    "int8 weights": ("f4", {"quantize": "int8"}),
    "int4 weights": ("f4", {"quantize": "int4"}),
    "block sums": ("f4", {"quantize": "int4", "compute": "int8"}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.npy"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.fallback
def test_a_file_from_any_target_loads_on_any_other(kind, path):
    dtype, options = KINDS[kind]
    src, wei = ints(3, 5, 13, dtype=dtype), ints(37, 5, 13, dtype=dtype)
    bias = ints(37, dtype="i4" if kind == "uint8" else dtype)
    targets = ["rvv128", "spacemit-x60", "spacemit-a100", brgemm.host().name, "numpy"]
    made = {target: InnerProduct(wei, bias, target=target, **options) for target in targets}
    for layer in made.values():
        layer.save(path)
        for target, native in made.items():
            loaded = InnerProduct.load(path, target=target)
            assert (loaded.nbytes, loaded.explain(src).impl) == (native.nbytes, native.explain(src).impl)
            assert loaded(src).dtype == native(src).dtype
            assert_same_bits(loaded(src), native(src))


@pytest.mark.parametrize("shape", [(37, 70), (2, 500), (1, 1), (0, 5), (3, 0)], ids=str)
@pytest.mark.parametrize("impl", [None, "direct", "packed", "dot", "numpy"])
def test_any_implementation_loads_as_any_other(impl, shape, path):
    src, wei = ints(3, shape[1]), ints(*shape)
    InnerProduct(wei, target="rvv256", impl=impl).save(str(path))
    for other in (None, "direct", "packed", "dot", "numpy"):
        assert_exact(InnerProduct.load(path, target="rvv256", impl=other)(src), product(src, wei))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_mapped_layer_outlives_its_file(target, path):
    src, wei, bias = operands(3, 70, 64)
    InnerProduct(wei, bias, target=target).save(path)
    loaded = InnerProduct.load(path, target=target, mmap=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    loaded.save(path)
    InnerProduct(0 * wei, target=target).save(path)
    path.unlink()
    assert_exact(loaded(src), product(src, wei, bias))


@pytest.mark.parametrize("kind", [InnerProduct, brgemm.Convolution])
def test_a_loaded_layer_ignores_what_happens_to_its_file(kind, path):
    src, wei = ints(3, 70, 1), ints(64, 70, 1)
    layer = kind(wei)
    layer.save(path)
    loaded = kind.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_exact(loaded(src), layer(src))
    os.truncate(path, 0)
    assert_exact(loaded(src), layer(src))


def test_the_file_is_plain_npy_records(path):
    _, wei, bias = operands(3, 16, 4)
    InnerProduct(wei, bias, target="numpy").save(path)
    with path.open("rb") as file:
        header = json.loads(np.load(file).tobytes())
        file.seek(-file.tell() % 64, os.SEEK_CUR)
        assert_exact(np.load(file), wei)
        assert_exact(np.load(file), bias)
    assert (header["brgemm_layer"], header["records"]) == (2, ["data", "bias"])


def first_format():
    """What tests/data/format-1-*.npy were made from, for spacemit-x60. Never write those files again."""
    wei = np.fromfunction(lambda oc, ic: (oc * 5 + ic * 3) % 15 - 7, (5, 33), dtype=np.float32)
    wei[:, ::32] = -8
    return wei, np.arange(5, dtype=np.float32)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int4", "int8"])
@pytest.mark.parametrize("target", ["spacemit-x60", *EVERYWHERE[1:]])
def test_files_of_format_1_keep_loading(target, kind):
    (wei, bias), src = first_format(), ints(3, 33, dtype=np.uint8 if kind == "int8" else np.float32)
    # The int8 layer has src_zero_point=3, wei_zero_point=-2 and scale=0.5.
    expected = product(src - 3.0, wei + 2, bias) / 2 if kind == "int8" else product(src, wei, bias)
    layer = InnerProduct.load(DATA / f"format-1-{kind}.npy", target=target)
    assert_exact(layer(src), expected.clip(-20, None))


def test_any_damage_gets_a_clear_error(path):
    InnerProduct(ints(2, 3), ints(2), target="numpy").save(path)
    good = path.read_bytes()
    damaged = [good[:size] for size in range(0, len(good), 5)] + [good[:-1], good + b"\0", b"hello" * 99]
    damaged += [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
    damaged.append(good.replace(b'"brgemm_layer": 2', b'"brgemm_layer": 3'))
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(InvalidArgumentError, match=r"layer\.npy is damaged"):
            InnerProduct.load(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_other_files_are_refused_and_never_unpickled(path):
    for array in (ints(3, 4), np.array([Trap()]), np.frombuffer(b"[1]", np.uint8)):
        np.save(path, array)
        with pytest.raises(InvalidArgumentError, match="not a saved layer"):
            InnerProduct.load(path)
    for absent in (path.with_name("absent"), path.parent, None, 3, "nul\0"):
        with pytest.raises(InvalidArgumentError):
            InnerProduct.load(absent)


def test_a_newer_format_is_named(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 99)
        InnerProduct(ints(2, 3)).save(path)
    with pytest.raises(UnsupportedError, match="version 99"):
        InnerProduct.load(path)


def save_altered(layer, path, change, **replaced):
    """With a right checksum, but with some of the header and the records changed."""
    header, *records = layer.__getstate__()["records"]
    header = json.loads(header.tobytes())
    records = dict(zip(header["records"], records, strict=True)) | replaced
    records = {name: x for name, x in records.items() if x is not None}
    text = json.dumps(header | {"records": list(records)} | change)
    archive.save(path, [np.frombuffer(text.encode(), np.uint8), *records.values()])


@pytest.mark.parametrize(
    ("kind", "change", "records", "named"),
    [
        *(("f4", {"shape": x}, {}, "shape") for x in ([], [37], 37, [37, -70], [37, 70.0], [37, *[1] * 5])),
        *(("f4", {"shape": x}, {}, "data record") for x in ([37, 71], [65, 70], [37, 2**40, 2**40])),
        *(("f4", {"format": x}, {}, "format") for x in ("int8", "bfloat16x2", "q4_k", "q2_k", None, [])),
        *(("f4", {"type": x}, {}, "type") for x in ("float16", "quantized-int8", 4, [])),
        ("f4", {"type": "float64", "format": "float64"}, {"data": np.zeros((2, 70, 32))}, "format"),
        ("f4", {"type": "str32", "format": "str32"}, {"data": np.full((37, 70), "a")}, "format"),
        *(("f4", {}, {"data": np.zeros(x, "f4")}, "data record") for x in ((), (37, 70, 0), (1, 70, 32))),
        *(("f4", {"records": x}, {}, "records") for x in ([], ["bias", "data"], ["data", "data"], "data")),
        *(("f4", {}, {"bias": x}, "bias") for x in (np.zeros(36, "f4"), np.full(37, "a"))),
        ("f4", {}, {"scale": np.ones(37, "f4")}, "scale"),
        ("f4", {"src_zero_point": 3}, {}, "src_zero_point"),
        *(
            ("f4", {"activation": x}, {}, "activation")
            for x in ("relu", ["swish", 0, 0], ["relu"], [[], 0, 0])
        ),
        ("f4", {"out_dtype": "float33"}, {}, "out_dtype"),
        ("f4", {"compute": "int8"}, {}, "compute"),
        *(("f4", {"brgemm_layer": x}, {}, "version") for x in (0, "1", None)),
        *(("i1", {name: 256}, {}, name) for name in ("src_zero_point", "out_zero_point")),
        ("i1", {}, {"zero_point": np.full(37, 300, "i2")}, "zero_point"),
        ("i1", {}, {"scale": np.full(37, np.nan, "f4")}, "scale"),
        ("int8", {}, {"scale": None}, "scale"),
        ("int8", {}, {"scale": np.ones(1, "f4")}, "scale"),
        ("int4", {"format": "q4_1"}, {}, "data record"),
        ("int4", {"format": "int4x64"}, {}, "data record"),
        ("int4", {"compute": "int4"}, {}, "compute"),
    ],
)
def test_a_header_is_not_trusted(kind, change, records, named, path):
    dtype, quantize = ("f4", kind) if kind.startswith("int") else (kind, None)
    layer = InnerProduct(ints(37, 70, dtype=dtype), ints(37, dtype=dtype), quantize=quantize, target="numpy")
    save_altered(layer, path, change, **records)
    with pytest.raises(InvalidArgumentError, match=f"saved layer: .*{named}"):
        InnerProduct.load(path)


@pytest.mark.parametrize("width", [1, 5, 100])
def test_panels_of_any_width_are_repacked(width, path):
    src, wei = ints(3, 70), ints(37, 70)
    layout = Panels("float32", width)
    panels = np.resize(wei, (layout.shape(37, 70)[0], width, 70)).transpose(0, 2, 1).copy()
    layout.close_up(panels, 37)
    save_altered(InnerProduct(wei, target="numpy"), path, {}, data=panels)
    assert_exact(InnerProduct.load(path)(src), product(src, wei))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(error, path, monkeypatch):
    def fail(_):
        raise error

    InnerProduct(ints(2, 3)).save(path)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        InnerProduct(ints(37, 70)).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


def test_saving_to_a_bad_place(path):
    os.mkfifo(path)
    for place in (path, path.parent, path.parent / "absent" / "layer", None, "nul\0"):
        with pytest.raises(BrgemmError):
            InnerProduct(ints(2, 3)).save(place)
    assert list(path.parent.iterdir()) == [path]
    assert path.is_fifo()


def test_saving_again_keeps_a_link_and_the_files_mode(path):
    link = path.with_name("link")
    InnerProduct(ints(2, 3)).save(path)
    path.chmod(0o600)
    link.symlink_to(path)
    InnerProduct(np.ones((1, 1), np.float32)).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_exact(InnerProduct.load(path)([2]), [2])


@pytest.mark.parametrize("impl", [None, "direct", "dot"])
@pytest.mark.parametrize("target", EVERYWHERE[:2])
def test_pickles_and_copies_keep_every_option(target, impl):
    src, wei, bias = operands(7, 67, 131, floats)
    layer = InnerProduct(wei, bias, target=target, impl=impl, threads=2, activation="silu")
    expected, plan = layer(src), str(layer.explain(src))
    copies = [pickle.loads(pickle.dumps(layer, protocol)) for protocol in (2, 5)]
    copies += [copy.copy(layer), copy.deepcopy(layer)]
    del layer
    for other in copies:
        assert str(other.explain(src)) == plan
        assert_same_bits(other(src), expected)


def test_a_layer_goes_to_another_process():
    src, wei, bias = operands(7, 67, 131)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.map_async(InnerProduct(wei, bias), [src, src]).get(120)
    assert_exact(results, [product(src, wei, bias)] * 2)
