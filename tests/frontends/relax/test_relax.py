"""offload_relax, against what TVM itself computes."""

import gc
import itertools
import runpy
import sys

import numpy as np
import pytest
from support import ROOT, floats, needs_kernels, run_python

from brgemm import InnerProduct, InvalidArgumentError

tvm = pytest.importorskip("tvm")
from tvm import relax  # noqa: E402

from brgemm import offload_relax  # noqa: E402

pytestmark = needs_kernels
op, nn = relax.op, relax.op.nn
NATIVE_AND_RVV = None, "rvv256"
N = -1  # a size that is a symbol


def const(*shape, dtype="float32"):
    return relax.const(floats(*shape, dtype=dtype) / 2, dtype)


def module_of(build, *shapes, dtype="float32", dataflow=True):
    """`main` gives `build(emit, *inputs)`, where `emit` binds an expression to a variable."""
    batch, builder = tvm.tirx.Var("n", "int64"), relax.BlockBuilder()
    types = (relax.TensorType([batch if size == N else size for size in shape], dtype) for shape in shapes)
    inputs = [relax.Var(f"x{index}", type) for index, type in enumerate(types)]
    with builder.function("main", inputs):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(build(builder.emit, *inputs))
        else:
            result = build(builder.emit, *inputs)
        builder.emit_func_output(result)
    return builder.get()


def compiled(module):
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def run(*arrays):
        result = main(*map(tvm.runtime.tensor, arrays))
        return [x.numpy() for x in (result if isinstance(result, tvm.ir.Array) else [result])]

    return run


def compare(module, targets=(None,), tolerance=2e-5):
    """The report, once each target's results agree with TVM's at two batch sizes."""
    before, theirs = module.script(), compiled(module)
    for target in targets:
        offloaded, report = offload_relax(module, target)
        assert module.script() == before
        assert offloaded.script().count("brgemm.call") == len(report.taken)
        relax.analysis.well_formed(offloaded)
        ours = compiled(offloaded)
        for batch in (3, 1):
            inputs = [
                floats(*(getattr(size, "value", batch) for size in x.ty.shape), dtype=str(x.ty.dtype))
                for x in module["main"].params
            ]
            for actual, expected in zip(ours(*inputs), theirs(*inputs), strict=True):
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    return report


def fused(report):
    return [row.what for row in report.fusions]


def test_products_with_each_activation():
    def build(emit, x):
        def linear():
            return emit(op.linear(x, const(5, 8), const(5)))

        gate = linear()
        functions = nn.relu, nn.gelu, nn.gelu_tanh, nn.silu, op.sigmoid, op.tanh, nn.leakyrelu
        results = [*(f(linear()) for f in functions), op.clip(linear(), 0, 1.5), gate * op.sigmoid(gate)]
        return (*results, const(1, 5) + op.matmul(x, const(8, 5)))

    report = compare(module_of(build, (N, 2, 8)), NATIVE_AND_RVV)
    names = [
        "relu",
        "gelu",
        "gelu_tanh",
        "silu",
        "sigmoid",
        "tanh",
        "LeakyRelu(slope=0.01)",
        "Clamp(lo=0.0, hi=1.5)",
    ]
    assert sorted(fused(report)) == sorted(["bias", "bias, silu", *(f"bias, {name}" for name in names)])
    assert (report.left, report.share) == ((), 1)


@pytest.mark.parametrize(("half", "fusions"), [(0.5, ["gelu"]), (0.4, [])])
def test_a_gelu_that_is_spelt_out(half, fusions):
    def build(emit, x):
        y = emit(op.matmul(x, const(8, 4)))
        return y * (op.erf(y / relax.const(2**0.5)) + relax.const(1.0)) * relax.const(half)

    assert fused(compare(module_of(build, (N, 8)))) == fusions


@pytest.mark.parametrize("dataflow", [True, False])
def test_what_is_no_bias_or_is_needed_elsewhere_is_not_fused(dataflow):
    def build(emit, x):
        a, b, c, d = (emit(op.matmul(x, const(8, 4))) for _ in range(4))
        return a, nn.relu(a), b + const(4, 1), c + const(2, 1, 1, 4), d * op.sigmoid(d + d)

    report = compare(module_of(build, (N, 4, 8), dataflow=dataflow))
    assert (len(report.taken), fused(report)) == (4, [])


def test_float16():
    module = module_of(lambda _, x: op.matmul(x, const(8, 4, dtype="float16")), (N, 8), dtype="float16")
    assert compare(module, tolerance=1e-2).taken


def test_convolutions():
    def build(emit, x, line):
        first = nn.conv2d(
            x, const(6, 2, 3, 2), strides=(2, 1), padding=(1, 0, 2, 1), dilation=(1, 2), groups=2
        )
        last = nn.conv2d(x, const(3, 3, 7, 5), padding=1, data_layout="NHWC", kernel_layout="HWIO")
        biased = nn.relu(first + op.reshape(const(6), (1, 6, 1, 1)))
        return biased, last + const(5), nn.conv1d(line, const(5, 4, 3), padding=2) + const(5, 1)

    report = compare(module_of(build, (N, 4, 6, 7), (N, 4, 9)), NATIVE_AND_RVV)
    assert sorted(fused(report)) == ["bias", "bias", "bias, relu"]


def test_attention():
    def build(emit, q, k, v, bias):
        scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1]))
        weights = nn.softmax(scores / relax.const(3.0) + bias)
        return (
            op.matmul(weights, op.permute_dims(v, [0, 2, 1, 3])),
            nn.attention(q, k, v, scale=tvm.tirx.FloatImm("float32", 0.3), causal_mask="TopLeft"),
            nn.attention(q, k, v, causal_mask="BottomRight"),
            nn.attention_bias(q, k, v, bias, causal_mask="BottomRight"),
        )

    report = compare(module_of(build, (N, 3, 2, 8), (N, 5, 2, 8), (N, 5, 2, 4), (N, 1, 3, 5)), NATIVE_AND_RVV)
    assert (len(report.taken), report.left) == (4, ())


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_a_softmax_along_another_axis_is_no_attention(axis):
    def build(_, q, k, v):
        return op.matmul(nn.softmax(op.matmul(q, k), axis), v)

    assert not compare(module_of(build, *3 * [(2, 4, 4)])).taken


def test_nan_infinity_and_fully_masked_rows_go_as_in_tvm():
    def build(emit, q, k, v, bias):
        scores = emit(op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1])) + bias)
        is_seen = op.astype(op.logical_not(op.equal(scores, relax.const(-np.inf))), "int8")
        is_masked = op.logical_not(op.astype(op.max(is_seen, [-1], keepdims=True), "bool"))
        guarded = op.where(is_masked, op.full_like(scores, relax.const(0.0)), nn.softmax(scores))
        functions = nn.relu, op.sigmoid, op.tanh, nn.leakyrelu, lambda x: nn.leakyrelu(x, 0.0)
        return (
            *(op.matmul(p, op.permute_dims(v, [0, 2, 1, 3])) for p in (nn.softmax(scores), guarded)),
            *(nn.attention_bias(q, k, v, bias, causal_mask=x) for x in (None, "TopLeft", "BottomRight")),
            *(f(op.matmul(q, const(4, 4))) for f in (*functions, lambda x: op.clip(x, -1, 2))),
            nn.relu(nn.conv2d(q, const(2, 3, 2, 2), padding=1)),
        )

    shapes = (1, 3, 2, 4), (1, 5, 2, 4), (1, 5, 2, 4), (1, 2, 3, 5)
    module = module_of(build, *shapes)
    offloaded, report = offload_relax(module)
    assert (len(report.taken), report.left) == (12, ())
    ours, theirs = compiled(offloaded), compiled(module)
    places = slice(1), slice(5), slice(-1, None)  # the second is a whole row of the bias
    for operand, value, place in itertools.product(range(4), (np.nan, np.inf, -np.inf), places):
        inputs = [floats(*shape) for shape in shapes]
        inputs[operand].flat[place] = value
        for index, (actual, expected) in enumerate(zip(ours(*inputs), theirs(*inputs), strict=True)):
            np.testing.assert_allclose(
                actual, expected, 1e-4, 1e-4, err_msg=f"{index, operand, value, place}"
            )


@pytest.mark.parametrize("runs", [False, True])
def test_the_packed_weights_of_dropped_modules_are_freed(runs):
    def count_layers():
        gc.collect()
        return sum(type(x) is InnerProduct for x in gc.get_objects())

    def product():
        return offload_relax(module_of(lambda _, x: op.matmul(x, const(8, 4)), (1, 8)))[0]

    before = count_layers()
    for _ in range(3):
        module = product()
        if runs:
            compiled(module)(floats(1, 8))
        del module
        assert count_layers() <= before + runs


def test_a_module_that_lives_is_packed_once(monkeypatch):
    def build(_, x):
        return op.matmul(op.matmul(x, const(8, 8)), const(8, 4))

    first, second = (compiled(offload_relax(module_of(build, (1, 8)))[0]) for _ in range(2))
    x = floats(1, 8)
    expected = first(x), second(x)
    monkeypatch.setattr(InnerProduct, "__init__", None)
    np.testing.assert_array_equal((first(x), second(x)), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_from_pytorch():
    torch = pytest.importorskip("torch")
    from tvm.relax.frontend.torch import from_exported_program

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Linear(8, 16)

        def forward(self, x):
            tokens = self.linear(self.conv(x).relu().flatten(2).transpose(1, 2))
            heads = torch.nn.functional.silu(tokens).unflatten(2, (2, 8)).transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(Model().eval(), (torch.ones(2, 3, 2, 3),), dynamic_shapes=shapes)
    report = compare(from_exported_program(program))
    assert (len(report.taken), fused(report), report.left) == (3, ["bias, relu", "bias, silu"], ())


@pytest.mark.parametrize(
    ("build", "target", "reason"),
    [
        (lambda _, x: op.matmul(x, x), None, "no constant weights"),
        (lambda _, x: op.matmul(x, const(2, 4, 4)), None, "3-D"),
        (lambda _, x: op.matmul(op.astype(x, "float64"), const(4, 4, dtype="float64")), None, "float64"),
        (lambda _, x: nn.conv1d_transpose(x, const(4, 4, 2)), None, "conv1d_transpose"),
        (lambda _, x: op.matmul(x, const(4, 4)), "numpy", "numpy"),
    ],
)
def test_a_module_with_no_match_comes_back_as_it_was(build, target, reason):
    module = module_of(build, (2, 4, 4))
    result, report = offload_relax(module, target)
    assert result is module
    assert not report.taken
    assert reason in report.left[0].reason


def test_a_saved_module_runs_in_another_process(tmp_path):
    weights = floats(8, 4)
    module, _ = offload_relax(module_of(lambda _, x: op.matmul(x, relax.const(weights)), (N, 8)))
    tvm.compile(module, "llvm").export_library(str(path := tmp_path / "module.so"))
    code = f"""
        import tvm, brgemm.frontends.relax
        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("{path}"), tvm.cpu())
        print(*machine["main"](tvm.runtime.tensor(ones(1, 8))).numpy()[0])
    """
    np.testing.assert_allclose(np.array(run_python(code).split(), float), weights.sum(axis=0), atol=1e-5)


def test_the_example(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["offload_tvm.py"])
    runpy.run_path(ROOT / "examples/offload_tvm.py")
    assert "2 taken" in capsys.readouterr().out


def test_bad_arguments():
    with pytest.raises(InvalidArgumentError, match="module is"):
        offload_relax("main")
    with pytest.raises(InvalidArgumentError, match="target is"):
        offload_relax(tvm.IRModule(), "z80")
