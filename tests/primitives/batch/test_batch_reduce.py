"""Public batch-reduce kernels and their descriptors."""

import dataclasses
import itertools
import pickle

import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    BOTH,
    CORES,
    EVERYWHERE,
    X86,
    assert_exact,
    assert_within,
    floats,
    ints,
    misaligned,
    needs_avx2,
    needs_kernels,
    run_python,
    wide,
)

import brgemm
from brgemm import Descriptor, InvalidArgumentError, UnsupportedError
from brgemm.isa.capabilities import way_for
from brgemm.isa.elements import accumulator
from brgemm.isa.targets import TARGETS
from brgemm.primitives.batch import operation, plan
from brgemm.runtime import job, selection

BATCHES = ["stride", "offset", "address"]


def reduced(a, b):
    return np.einsum("imk,ikn->mn", wide(a), wide(b))


def compiled(d, target, a, b, c, bias):
    """What the descriptor's own function, which has no checks and no threads, makes of stacks of matrices."""
    resolved = selection.resolve(target)
    machine = selection.machine(resolved, way_for(resolved, d.dtype, d.b_dtype))
    function = machine.address(brgemm.kernel(d, target).routine, resolved.isa)

    def spaced(x, columns, ld, dtype):
        room = np.zeros((*x.shape[:-1], ld), dtype)
        room[..., :columns] = x[..., :columns]
        return room

    a, b, c = (
        spaced(a, d.k, d.lda, d.dtype),
        spaced(b, d.n, d.ldb, d.b_dtype),
        spaced(c, d.n, d.ldc, d.out_dtype),
    )
    bias = None if bias is None else np.array(bias, accumulator(d.dtype))
    count, steps = len(a), (d.m * d.lda, d.k * d.ldb)
    tables = [np.arange(count) * step for step in steps]
    with machine.mapped([c, a, b, bias, *tables]) as (at_c, at_a, at_b, at_bias, *at_tables):
        if d.batch == "address":
            for at_table, table, start, x in zip(at_tables, tables, (at_a, at_b), (a, b), strict=True):
                machine.write(at_table, (start + table * x.itemsize).tobytes())
            machine.call(function, *at_tables, at_c, count, at_bias)
        else:
            machine.call(
                function, at_a, at_b, at_c, count, *(steps if d.batch == "stride" else at_tables), at_bias
            )
    return c[:, : d.n]


def run(descriptor, target, a, b, c, **options):
    """Pass stacks of matrices as the descriptor's batch asks. Its function must give the same bits."""
    expected = None if target == "numpy" else compiled(descriptor, target, a, b, c, options.get("bias"))
    if descriptor.batch == "address":
        a, b = list(a), list(b)
    elif descriptor.batch == "offset":
        options["offsets"] = [np.arange(len(x)) * x.shape[1] * x.shape[2] for x in (a, b)]
    assert brgemm.kernel(descriptor, target)(a, b, c, **options) is c
    assert expected is None or c[:, : descriptor.n].astype(expected.dtype).tobytes() == expected.tobytes()
    return c


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("target", [*CORES, "numpy"])
def test_any_count(target, batch):
    m, n, k = 7, TARGETS[target].panel + 3, 21
    for count in (0, 1, 2, 3, 5, 7):
        a, b, c = ints(count, m, k), ints(count, k, n), np.full((m, n), np.nan, np.float32)
        assert_exact(run(Descriptor(m, n, k, batch), target, a, b, c), reduced(a, b))


@pytest.mark.parametrize("target", BOTH)
def test_tile_edges(target):
    rows, panel = TARGETS[target].tuning.rows, TARGETS[target].panel
    sizes = itertools.product([1, rows, 2 * rows + 1], [1, panel // 2, panel, 2 * panel + 1])
    for (m, n), k in zip(sizes, itertools.cycle([1, 4, 16, 3, 37]), strict=False):
        a, b, c = ints(2, m, k), ints(2, k, n), ints(m, n)
        expected = reduced(a, b) + c
        assert_exact(run(Descriptor(m, n, k, beta=1), target, a, b, c), expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (1, 1), (0.5, 0), (-2, 0.25), (0, 1)])
@pytest.mark.parametrize("target", EVERYWHERE)
def test_alpha_beta_and_bias(target, alpha, beta, bias):
    descriptor = Descriptor(3, 37, 5, alpha=alpha, beta=beta, bias=bias)
    for count in (0, 2):
        a, b, c, values = ints(count, 3, 5), ints(count, 5, 37), ints(3, 37), ints(37)
        expected = alpha * reduced(a, b) + beta * c + bias * values
        c = c if beta else np.full_like(c, np.nan)
        assert_exact(run(descriptor, target, a, b, c, bias=values if bias else None), expected)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, brgemm.Clamp(-np.inf, 1e300)], ids=str)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_activations(target, activation):
    a, b, bias = ints(2, 2, 3), ints(2, 3, 37), ints(37)
    bias[0] = np.nan
    descriptor = Descriptor(2, 37, 3, alpha=0.125, bias=True, activation=activation)
    y = run(descriptor, target, a, b, ints(2, 37), bias=bias)
    expected = ACTIVATIONS.get(activation, wide)(reduced(a, b) / 8 + bias)[:, 1:]
    assert np.isnan(y[:, 0]).all()
    assert_within(y[:, 1:], expected, 2e-6 * np.maximum(1, abs(expected)))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_leading_dimensions(target, batch):
    descriptor = Descriptor(3, 37, 5, batch, 2, 1, lda=9, ldb=41, ldc=40)
    a, b, c = ints(2, 3, 9), ints(2, 5, 41), ints(3, 40)
    a[..., 5:] = b[..., 37:] = np.nan
    expected = c.copy()
    expected[:, :37] += 2 * reduced(a[..., :5], b[..., :37])
    assert_exact(run(descriptor, target, a, b, c.copy()), expected)
    if batch != "offset":
        assert_exact(run(descriptor, target, a[..., :5], b[..., :37], c[:, :37]), expected[:, :37])
        assert_exact(c, expected)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_any_layout_and_overlap(target, batch):
    descriptor, a, b, c = Descriptor(9, 9, 9, batch, beta=1), ints(3, 9, 9), ints(3, 9, 9), ints(9, 9)
    layouts = [np.asfortranarray, misaligned, lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]]
    for layout in layouts:
        assert_exact(run(descriptor, target, layout(a), layout(b), layout(c)), reduced(a, b) + c)
    same = np.broadcast_to(b[0], b.shape)
    assert_exact(run(descriptor, target, a, same, c.copy()), reduced(a, same) + c)
    expected = reduced(a, b) + a[1]
    assert_exact(run(descriptor, target, a, b, a[1]), expected)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_convolution_as_overlapping_offsets(target):
    signal, taps = ints(12, 5), ints(3, 5, 37)
    kernel = brgemm.kernel(Descriptor(10, 37, 5, "offset"), target)
    y = kernel(signal, taps, ints(10, 37), offsets=([10, 0, 5], [370, 0, 185]))
    assert_exact(y, reduced([signal[i : i + 10] for i in range(3)], taps))
    assert_exact(kernel(signal, taps, y, offsets=([], [])), np.zeros((10, 37)))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_error_bound(target):
    a, b = floats(8, 3, 50), floats(8, 50, 37)
    y = run(Descriptor(3, 37, 50), target, a, b, ints(3, 37))
    assert_within(y, reduced(a, b), 2 * 401 * 2.0**-24 * reduced(abs(a), abs(b)))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_integers(target):
    a, b, bias = (
        ints(3, 3, 21, dtype=np.uint8),
        ints(3, 21, 37, dtype=np.int8),
        ints(37, dtype=np.int32) * 999,
    )
    options = {"dtype": "u8", "b_dtype": "s8", "a_zero_point": 255, "b_zero_point": -128, "bias": True}
    sums, c = reduced(wide(a) - 255, wide(b) + 128) + bias, ints(3, 37, dtype=np.int32) * 2**24 + 1
    assert_exact(run(Descriptor(3, 37, 21, beta=1, **options), target, a, b, c.copy(), bias=bias), sums + c)
    descriptor = Descriptor(3, 37, 21, alpha=-(2.0**-12), out_dtype="int8", out_zero_point=-100, **options)
    y = run(descriptor, target, a, b, np.empty((3, 37), np.int8), bias=bias.tolist())
    assert_exact(y, (np.rint(sums / -(2**12)) - 100).clip(-128, 127))
    for wrong in ([0.5] * 37, [2**31] * 37):
        with pytest.raises(InvalidArgumentError, match="bias"):
            brgemm.kernel(descriptor, target)(a, b, y, bias=wrong)


@pytest.mark.parametrize("target", ["spacemit-x100", *X86])
@pytest.mark.parametrize(
    "types", [("float16", "float16"), ("bfloat16", "bfloat16"), ("float32", "float16"), ("int8", "uint8")]
)
def test_a_bundle_has_what_each_type_needs(target, types, monkeypatch):
    d = Descriptor(
        3,
        37,
        21,
        alpha=0.5,
        beta=2,
        dtype=types[0],
        b_dtype=types[1],
        out_dtype=types[0].replace("int8", "float32"),
    )
    a, b, c = ints(2, 3, 21, dtype=d.dtype), ints(2, 21, 37, dtype=d.b_dtype), ints(3, 37, dtype=d.out_dtype)
    expected = (reduced(a, b) / 2 + 2 * wide(c)).astype(np.float32).astype(c.dtype)
    assert_exact(run(d, target, a, b, c), expected)

    resolved = selection.resolve(target)
    made = plan.BatchPlan(d, resolved, way_for(resolved, *types), 2, 1)
    assert {*made.routines} - {*job.ROUTINES} <= plan.routines(resolved)


@pytest.mark.usefixtures("short_slices")
@pytest.mark.parametrize("batch", ["stride", "offset"])
@pytest.mark.parametrize("target", BOTH)
def test_threads_blocks_and_slices_leave_the_bits_alone(target, batch, variant):
    for count, k in ((2, 70), (19, 3)):
        a, b, c = floats(count, 103, k), floats(count, k, 40), floats(103, 40)
        expected = reduced(a, b) + c
        run(Descriptor(103, 40, k, batch, beta=1), variant(target, tiny=True), a, b, c, threads=3)
        assert_within(c, expected, 1e-4)


@needs_kernels
def test_a_repeated_call_skips_the_checks(monkeypatch):
    kernel = brgemm.kernel(Descriptor(3, 4, 5, bias=True))
    for _ in range(2):
        a, b, bias = ints(2, 3, 5), ints(2, 5, 4), ints(4)
        assert_exact(kernel(a, b, ints(3, 4), bias=bias), reduced(a, b) + bias)
        monkeypatch.setattr(operation, "_Batch", None)


@needs_kernels
@pytest.mark.parametrize(
    "call",
    [
        "brgemm.kernel(brgemm.Descriptor(96, 96, 96))"
        "(*[np.broadcast_to(ones(96, 96), (n, 96, 96))] * 2, ones(96, 96))",
        "brgemm.attention(ones(64, 8), *[many(n, 8)] * 2)",
        "brgemm.Convolution(ones(64, 512, 999))(many(512, 1000 + n // 10**5))",
    ],
    ids=["kernel", "attention", "convolution"],
)
def test_ctrl_c_ends_a_long_call(call):
    code = f"""
        import signal
        def many(*shape): return np.broadcast_to(ones(shape[-1]), shape)
        def call(n): {call}
        call(10**3)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        start = time.process_time()
        try:
            call(10**10)  # a minute at the least
        except KeyboardInterrupt:
            print(time.process_time() - start < 10)
    """
    assert run_python(code) == "True"


def test_a_sum_that_could_overflow_is_refused():
    descriptor = Descriptor(1, 1, 1000, dtype="uint8")
    a, b = np.full((34, 1, 1000), 255, np.uint8), np.full((34, 1000, 1), 255, np.uint8)
    c = np.zeros((1, 1), np.int32)
    assert_exact(run(descriptor, "rvv256", a[:33], b[:33], c), [[33_000 * 255**2]])
    with pytest.raises(InvalidArgumentError, match="33025"):
        run(descriptor, "rvv256", a, b, c)


A, B = ints(2, 3, 5), ints(2, 5, 4)


@pytest.mark.parametrize(
    ("batch", "changes", "message"),
    [
        ("stride", {"a": A[0]}, "shape of a"),
        ("stride", {"a": A[..., :4]}, "shape of a"),
        ("stride", {"b": B[:, :4]}, "shape of b"),
        ("stride", {"b": B[:1]}, "as many"),
        ("stride", {"a": wide(A)}, "type of a"),
        ("stride", {"c": ints(3, 3)}, "shape of c"),
        ("stride", {"c": np.zeros((3, 4))}, "type of c"),
        ("stride", {"c": np.broadcast_to(np.float32(0), (3, 4))}, "read-only"),
        ("stride", {"c": [[0.0] * 4] * 3}, "c is"),
        ("stride", {"bias": ints(4)}, "bias"),
        ("stride", {"offsets": ([0], [0])}, "offsets"),
        ("address", {"a": [A[0], A[1, :2]]}, "shape of a"),
        ("address", {"a": [A[0], None]}, "type of a"),
        ("address", {"a": [A[0]]}, "as many"),
        ("address", {"a": iter(A)}, "list of matrices"),
        ("offset", {}, "offsets"),
        ("offset", {"offsets": ([0],)}, "pair"),
        ("offset", {"offsets": np.array(0)}, "pair"),
        ("offset", {"offsets": (0, 0)}, "integers"),
        ("offset", {"offsets": ([0.0], [0])}, "integers"),
        ("offset", {"offsets": ([0, 0], [0])}, "as many"),
        ("offset", {"offsets": ([16], [0])}, "from 0 to 15"),
        ("offset", {"offsets": ([0], [21])}, "from 0 to 20"),
        ("offset", {"offsets": ([-1], [0])}, "from 0 to 15"),
        ("offset", {"offsets": ([2**63 - 1], [0])}, "from 0 to 15"),
        ("offset", {"offsets": (np.uint64([2**64 - 1]), [0])}, "from 0 to 15"),
        ("offset", {"offsets": ([0], [0]), "a": A[0, :2]}, "offset into a"),
    ],
)
def test_every_bound_is_checked_before_anything_is_written(batch, changes, message):
    c = np.full((3, 4), 7777, np.float32)
    with pytest.raises(InvalidArgumentError, match=message):
        brgemm.kernel(Descriptor(3, 4, 5, batch), "rvv256")(**{"a": A, "b": B, "c": c, **changes})
    assert (c == 7777).all()


@pytest.mark.parametrize("bias", [None, ints(3), ints(1, 4), np.zeros(4)])
def test_a_bias_must_match_the_descriptor(bias):
    with pytest.raises(InvalidArgumentError, match="bias"):
        brgemm.kernel(Descriptor(3, 4, 5, bias=True), "rvv256")(A, B, ints(3, 4), bias=bias)


@pytest.mark.parametrize(
    "changes",
    [
        *({"m": value} for value in (0, -1, 2.0, True, "3", 2**31)),
        *({name: 3} for name in ("lda", "ldb", "ldc")),
        *({"alpha": value} for value in (np.nan, np.inf, 1e39, 10**400, "1", 1j)),
        {"batch": "pointer"},
        {"bias": ints(4)},
        {"activation": "swish"},
        {"dtype": "wide"},
        {"out_dtype": "float16"},
        {"a_zero_point": 1},
        {"b_zero_point": 128, "dtype": "int8"},
        {"alpha": 2, "dtype": "int8"},
        {"beta": 1, "dtype": "int8", "out_dtype": "int8"},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_a_bad_descriptor_is_named(changes):
    with pytest.raises(InvalidArgumentError, match=next(iter(changes))):
        Descriptor(**{"m": 3, "n": 4, "k": 5, **changes})


def test_what_is_missing_is_named():
    with pytest.raises(UnsupportedError, match="float64"):
        Descriptor(3, 4, 5, dtype=np.float64)
    with pytest.raises(UnsupportedError, match="zvfh"):
        brgemm.kernel(Descriptor(3, 4, 5, dtype=np.float16), "rvv256")
    with pytest.raises(UnsupportedError, match="function pointer"):
        _ = brgemm.kernel(Descriptor(3, 4, 5), "rvv256").address
    for part in ("address", "ir", "asm"):
        with pytest.raises(UnsupportedError, match="numpy"):
            getattr(brgemm.kernel(Descriptor(3, 4, 5), "numpy"), part)
    with pytest.raises(InvalidArgumentError, match="descriptor"):
        brgemm.kernel((3, 4, 5))


def test_a_descriptor_is_a_frozen_value():
    plain = Descriptor(3, 4, 5)
    spelt = Descriptor(np.int64(3), 4, 5, "STRIDE", 1, -0.0, lda=5, bias=0, dtype=np.float32, out_dtype="f32")
    for same in (spelt, pickle.loads(pickle.dumps(plain)), eval(repr(plain))):
        assert (same, hash(same), repr(same), same.digest) == (plain, hash(plain), repr(plain), plain.digest)
    changes = {"m": 4, "batch": "offset", "alpha": 2, "beta": 1, "ldc": 9, "bias": True, "activation": "relu"}
    others = [dataclasses.replace(plain, **{name: value}) for name, value in changes.items()]
    assert len({plain, *others}) == len({x.digest for x in (plain, *others)}) == len(changes) + 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.m = 4


def test_ir_and_assembly():
    kernel = brgemm.kernel(Descriptor(3, 4, 5), "rvv256")
    assert "llvm.riscv.vfmacc" in kernel.ir
    assert "vfmacc" in kernel.asm
    assert "vfmadd" in brgemm.kernel(Descriptor(3, 4, 5), "avx2").asm


@needs_avx2
@pytest.mark.parametrize("batch", BATCHES)
def test_cffi_pointer(batch):
    ffi, c = pytest.importorskip("cffi").FFI(), ints(3, 4)
    kernel = brgemm.kernel(Descriptor(3, 4, 5, batch))
    a, b, to = (ffi.from_buffer("float[]", x) for x in (A, B, c))
    arguments = {
        "stride": (a, b, to, 2, 15, 20),
        "offset": (a, b, to, 2, [0, 15], [0, 20]),
        "address": ([a, a + 15], [b, b + 20], to, 2),
    }
    kernel.cffi(*arguments[batch], ffi.NULL)
    assert_exact(c, reduced(A, B))


@needs_avx2
def test_a_numba_loop_calls_the_pointer():
    numba, function = pytest.importorskip("numba"), brgemm.kernel(Descriptor(3, 4, 5)).ctypes

    @numba.njit(nogil=True)
    def each(a, b, c):
        for i in range(len(c)):
            function(a[i].ctypes.data, b.ctypes.data, c[i].ctypes.data, 2, 15, 20, 0)

    a, c = ints(6, 2, 3, 5), ints(6, 3, 4)
    each(a, B, c)
    assert_exact(c, [reduced(x, B) for x in a])
