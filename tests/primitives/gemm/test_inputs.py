"""Every form in which operands may come, and the errors for those that break a rule."""

import itertools
import pickle

import numpy as np
import pytest
from support import BOTH, EVERYWHERE, assert_exact, ints, misaligned, operands, product, wide

import brgemm
from brgemm import InnerProduct, InvalidArgumentError, inner_product


def stepped(x):
    copy = np.full([2 * size for size in x.shape], np.nan, x.dtype)[(slice(None, None, 2),) * x.ndim]
    copy[...] = x
    return copy


def read_only(x):
    copy = x.copy()
    copy.flags.writeable = False
    return copy


def in_records(x):
    records = np.zeros(x.shape, [("tag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


class Foreign:
    """An array of another library, which offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "fortran": np.asfortranarray,
    "stepped": stepped,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "upside down": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "records": in_records,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": lambda x: x.view(Subclass),
}
FORMS = {**LAYOUTS, "read-only": read_only, "list": np.ndarray.tolist, "dlpack": Foreign}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", BOTH)
def test_each_operand_in_each_form(target, form):
    plain = [*operands(5, 19, 21), ints(5, 21), ints(5, 21)]
    expected = product(*plain[:3]) * plain[3] + plain[4]
    for which in range(5):
        src, wei, bias, mul, add = (FORMS[form](x) if i == which else x for i, x in enumerate(plain))
        layer = InnerProduct(wei, bias, target=target)
        for _ in range(2):  # the second call may skip the checks
            for y in (
                inner_product(src, wei, bias, mul=mul, add=add, target=target),
                layer(src, mul=mul, add=add),
            ):
                assert (type(y), y.dtype) == (np.ndarray, np.float32)
                assert_exact(y, expected, f"operand {which}")


@pytest.mark.parametrize("impl", [None, "direct", "packed", "dot", "numpy"])
@pytest.mark.parametrize("target", BOTH)
def test_layouts_under_each_implementation(target, impl):
    src, wei = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
    for left, right in itertools.product([np.array, *LAYOUTS.values()], repeat=2):
        assert_exact(inner_product(left(src), right(wei), target=target, impl=impl), [[17, 23], [39, 53]])


@pytest.mark.parametrize("form", LAYOUTS)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_out_in_each_layout(target, form):
    src, wei, bias = ints(2, 3, 19), ints(21, 19), ints(21)
    layer = InnerProduct(wei, bias, target=target)
    for x in (src, src, src[0], src[1]):
        first, second = (LAYOUTS[form](np.full((*x.shape[:-1], 21), np.nan, np.float32)) for _ in range(2))
        assert inner_product(x, wei, bias, out=first, target=target) is first
        assert layer(x, second) is second
        assert_exact([first, second], [product(x, wei, bias)] * 2)


@pytest.mark.parametrize("impl", ["direct", "packed", "dot"])
@pytest.mark.parametrize("target", BOTH)
def test_broadcast_operands(target, impl):
    src, bias = np.broadcast_to(ints(19), (5, 19)), np.broadcast_to(np.float32(3), 21)
    for part in (ints(19), ints(21, 1), ints(1, 1)):
        wei = np.broadcast_to(part, (21, 19))
        assert_exact(inner_product(src, wei, bias, target=target, impl=impl), product(src, wei, bias))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_out_may_overlap_any_input(target):
    size = 70
    for which in ("src", "wei", "bias", "mul", "add", "shifted"):
        memory, wei = ints(size + 1, size), np.eye(size, dtype=np.float32)[::-1].copy()
        src, bias, mul, add = memory[:-1], ints(2, size), ints(size, size), ints(size, size)
        out = {"src": src, "wei": wei, "mul": mul, "add": add, "shifted": memory[1:]}.get(which, mul + 0)
        bias = out[0] if which == "bias" else bias[0]
        expected = product(src, wei, bias) * mul + add
        for to in (np.empty_like(out), out):  # the first call leaves a shortcut for the second
            inner_product(src, wei, bias, mul=mul, add=add, out=to, target=target)
            assert_exact(to, expected, which)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.fallback
def test_a_repeated_call_notices_what_has_changed(target):
    src, wei, bias = operands(5, 40, 40)
    layer, out = InnerProduct(wei, bias, target=target), np.empty((5, 40), np.float32)
    for call in (layer, lambda x, out=None: inner_product(x, wei, bias, out=out, target=target)):
        assert call(src) is not call(src)
        for x in (src, src, ints(5, 40), misaligned(src), src.astype(">f4"), src.view(np.int32) >> 24):
            assert_exact(call(x), product(x, wei, bias))
        same = src.copy()
        for x, to in ((src, out), (src, out), (src, misaligned(0 * out)), (same, same)):
            assert_exact(call(x, to), product(src, wei, bias))
        frozen = read_only(np.zeros_like(out))
        with pytest.raises(InvalidArgumentError, match="read-only"):
            call(src, frozen)
        assert not frozen.any()


@pytest.mark.parametrize("target", EVERYWHERE)
def test_nothing_is_cached_by_identity(target):
    src, wei, bias = operands(5, 19, 21)
    for _ in range(3):
        for x in (src, wei, bias):
            x[...] = ints(*x.shape)
        before = [x.tobytes() for x in (src, wei, bias)]
        assert_exact(inner_product(src, wei, bias, target=target), product(src, wei, bias))
        assert_exact(inner_product(src, wei, target=target), product(src, wei))
        y = inner_product(src, wei, target=target, activation="relu")
        assert_exact(y, product(src, wei).clip(0))
        assert before == [x.tobytes() for x in (src, wei, bias)]


@pytest.mark.parametrize("impl", [None, "direct", "packed", "dot", "numpy"])
@pytest.mark.parametrize("order", "CF")
def test_a_layer_owns_its_weights(order, impl):
    src, wei, bias = operands(5, 19, 21)
    wei, expected = np.array(wei, order=order), product(src, wei, bias)
    layer = InnerProduct(wei, bias, target="rvv256", impl=impl)
    wei[...] = bias[...] = np.nan
    assert_exact(layer(src), expected)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_leading_and_spatial_dimensions(target):
    wei, bias = ints(21, 24), ints(21)
    for shape in ((24,), (2, 3, 24), (2, 1, 3, 24)):
        src = ints(*shape)
        assert_exact(inner_product(src, wei, bias, target=target), product(src, wei, bias))
    src = ints(3, 2, 24).transpose(1, 0, 2)
    assert_exact(inner_product(src, wei, bias, target=target), product(src, wei, bias))
    src = ints(5, 24)
    for shape, layout in itertools.product([(4, 6), (2, 3, 4), (2, 3, 2, 2)], [np.array, np.asfortranarray]):
        x, w = layout(src.reshape(5, *shape)), layout(wei.reshape(21, *shape))
        layer = InnerProduct(w, bias, target=target)
        for y in (inner_product(x, w, bias, target=target), layer(x), layer(x), layer(src)):
            assert_exact(y, product(src, wei, bias))


@pytest.mark.parametrize("impl", [None, "jit", "direct", "packed", "dot"])
@pytest.mark.parametrize("target", BOTH)
def test_empty_dimensions(target, impl):
    options = {"target": target, "impl": impl}
    assert_exact(inner_product(ints(2, 0), ints(3, 0), np.float32([1, 2, 3]), **options), [[1, 2, 3]] * 2)
    for mb, ic, oc in itertools.product([0, 3], repeat=3):
        src, wei, bias = operands(mb, ic, oc)
        out, layer = np.full((mb, oc), np.nan, np.float32), InnerProduct(wei, bias, **options)
        assert_exact(inner_product(src, wei, out=out, **options), product(src, wei))
        assert_exact(layer(src, add=bias), product(src, wei, 2 * bias))
        assert layer(ints(2, 0, ic)).shape == (2, 0, oc)


@pytest.mark.parametrize(
    ("src", "wei", "bias", "result"),
    [
        ("f8", "f8", "f8", "f8"),
        ("f4", "f8", "f4", "f8"),
        ("f8", "f4", "f4", "f8"),
        ("f4", "f4", "f8", "f8"),
        ("f2", "f4", "f2", "f4"),
        ("f4", "i1", "f4", "f4"),
        ("u1", "f4", "f4", "f4"),
        ("i8", "i8", "i8", "i8"),
        ("i4", "f4", "f4", "f8"),
        ("c8", "f4", "f4", "c8"),
    ],
)
@pytest.mark.fallback
def test_types_without_a_kernel_take_numpys_precision(src, wei, bias, result):
    src, wei, bias = ints(5, 19, dtype=src), ints(21, 19, dtype=wei), ints(21, dtype=bias)
    if bias.dtype == np.float64:
        bias += 2.0**-30
    assert brgemm.explain(src, wei, bias, target="rvv256").impl == "numpy"
    for y in (inner_product(src, wei, bias, target="rvv256"), InnerProduct(wei, bias, target="rvv256")(src)):
        assert y.dtype == result
        assert_exact(y.real, product(src.real, wei, bias))


@pytest.mark.fallback
def test_lists_take_the_arrays_float_type():
    for dtype in (np.float16, np.float32, np.float64):
        assert inner_product([[1, 2]], np.ones((3, 2), dtype), (0.5, 1, 2)).dtype == dtype
        assert InnerProduct([[1, 2]], np.ones(1, dtype))([[3, 4]]).dtype == dtype
    assert_exact(inner_product([[1, 2]], [[0.1, 0]]), [[0.1]])


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.fallback
def test_tensors(target):
    torch = pytest.importorskip("torch")
    arrays = operands(5, 19, 21)
    expected = product(*arrays)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        src, wei, bias = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays)
        layer, out = InnerProduct(wei, bias, target=target), torch.empty(21, 5, dtype=dtype).T
        assert layer(src, out) is out
        add = torch.zeros(21, dtype=dtype)
        for y in (inner_product(src, wei, bias, target=target), layer(src), layer(src, add=add), out):
            assert (type(y), y.dtype) == (torch.Tensor, dtype)
            assert_exact(y.double(), expected)
    assert type(inner_product(arrays[0], wei.float(), target=target)) is np.ndarray


def test_tensors_that_are_not_plain_memory():
    torch = pytest.importorskip("torch")
    wei = ints(3, 4)
    for src in (torch.empty(2, 4, device="meta"), torch.ones(2, 4).to_sparse()):
        with pytest.raises(InvalidArgumentError, match="src"):
            inner_product(src, wei)
    negated = torch.complex(torch.ones(2, 4), torch.ones(2, 4)).conj().imag
    assert_exact(inner_product(negated, wei), -wide(wei).sum(axis=1) * np.ones((2, 1)))
    with pytest.raises(InvalidArgumentError, match="out"):
        inner_product(ints(2, 3), ints(4, 3), out=negated)


BAD = {
    "src": [ints(2, 5), ints(5), np.float32(1), "text", None, [[1, 2], [3]], np.full((2, 4), None), {}],
    "wei": [ints(4), ints(3, 4, 1, 1, 1, 1), "text", None, [[1], []], np.zeros((3, 4), "M8[s]")],
    "bias": [ints(4), ints(1, 3), 1.0, "abc", ["a", "b", "c"]],
    "out": [ints(3, 2), ints(6), np.zeros((2, 3)), [[0.0] * 3] * 2, read_only(ints(2, 3)), np.float32(0)],
    "mul": [ints(2), ints(3, 2, 3), "text"],
    "add": [ints(3, 3), [[1], [2, 3]]],
    "threads": [0, -1, 1.0, True, "2", 10**9, [1]],
    "target": ["rvv64", "", 256, ["rvv256"]],
    "impl": ["fast", "", 1, ["dot"]],
    "activation": ["swish", "", "clamp", np.tanh, brgemm.Clamp, ["relu"]],
    "out_dtype": ["int8", "float64", "wide", 3.5],
    "scale": [2.0],
    "src_zero_point": [1],
    "wei_zero_point": [1],
    "out_zero_point": [1, 0.5],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named(name):
    for value in BAD[name]:
        out = np.zeros((2, 3), np.float32)
        good = {"src": ints(2, 4), "wei": ints(3, 4), "bias": ints(3), "out": out}
        inner_product(**good)  # so that there is a shortcut to be fooled
        out[...] = 7777
        arguments = {**good, name: value}

        def through_a_layer(src, out, mul=None, add=None, **options):
            return InnerProduct(**options)(src, out, mul=mul, add=add)

        for call in (inner_product, brgemm.explain, through_a_layer):
            with pytest.raises(InvalidArgumentError, match=rf"\b{name}\b"):
                call(**arguments)
        assert (out == 7777).all()


def test_an_error_gives_the_value_and_the_rule():
    with pytest.raises(ValueError, match=r"src is \(2, 5\): must end in IC = 4") as caught:
        inner_product(ints(2, 5), ints(3, 4))
    assert isinstance(caught.value, brgemm.BrgemmError)
    with pytest.raises(InvalidArgumentError, match="after axis 0"):
        inner_product(ints(2, 4, 3), ints(5, 3, 4))
    with pytest.raises(InvalidArgumentError, match="thread: "):
        brgemm.explain(ints(2, 4), ints(3, 4), thread=2)


@pytest.mark.parametrize(
    ("name", "value"), [("BRGEMM_TARGET", "rvv"), *(("BRGEMM_NUM_THREADS", x) for x in ("0", "-2", "many"))]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidArgumentError, match=name):
        inner_product(ints(2, 11), ints(13, 11))
