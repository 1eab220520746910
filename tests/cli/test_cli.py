"""The command line: its spelling of problems, its mistakes, and info, explain, ir, asm, run and bench."""

import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import ROOT, assert_accurate, floats, needs_kernels, operands

import brgemm
from brgemm.cli import benchdnn, case, main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. Gives stdout, or the one line of an expected failure."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        actual = main(shlex.split(line))
        printed, complaints = capsys.readouterr()
        assert actual == status, complaints
        if status:
            assert complaints.startswith("brgemm: error: ")
            assert complaints.count("\n") == 1
        return complaints if status else printed

    return run


def start(*words, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "BRGEMM_VERBOSE": options.pop("verbose", "")}
    command = [sys.executable, "-m", "brgemm", *words]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def save(**arrays):
    for name, array in arrays.items():
        np.save(name, array)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("mb32ic768oc3072", (32, 768, 3072)),
        (" MB32 Ic768\toc 3072\n", (32, 768, 3072)),
        ("oc3072_mb32_ic768", (32, 768, 3072)),
        ("ic9oc5", (2, 9, 5)),
        ("ic3iw5oc4", (2, 15, 4)),
        ("ic3ih5oc4", (2, 75, 4)),
        ("ic3ih5iw2oc4", (2, 30, 4)),
        ("ic3id2oc4", (2, 24, 4)),
        ("ic3id2ih5iw7oc4", (2, 210, 4)),
        ('mb112ic2048oc1000n"resnet:ip1 mb7*3"', (112, 2048, 1000)),
        ("mb1ic8oc8_nvgg", (1, 8, 8)),
    ],
)
def test_benchdnn_spellings(text, shape):
    assert benchdnn.parse(text) == shape


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("frobnicate", "invalid choice"),
        ("explain", "required: problem"),
        ("explain ''", "spelt like"),
        ("explain mb4ic8", "needs oc"),
        ("explain mb0ic8oc8", "mb must be from 1"),
        ("explain mb-1ic8oc8", "spelt like"),
        ("explain ic8ic8oc8", "twice"),
        ("explain ic8oc8kh3", "cannot read 'kh3'"),
        ("explain ic8oc\u0663", "cannot read"),
        ("explain ic8id2ih2oc8", "both ih and iw"),
        pytest.param(f"explain ic8oc{'9' * 5000}", "oc must be from 1", id="endless"),
        ("explain ic8id9999oc8", "spatial"),
        ("explain mb2000000000ic8oc2000000000", "2**40"),
        ("explain ic8oc8 --target rvv255", "rvv256"),
        ("explain ic8oc8 --threads 0", "threads is 0"),
        ("explain ic8oc8 --threads many", "invalid int"),
        ("explain ic8oc8 --impl fast", "packed"),
        ("explain ic8oc8 --dtype f7", "--dtype"),
        ("explain ic8oc8 --dtype complex64", "--dtype"),
        ("explain ic8oc8 --out-dtype s8", "out_dtype"),
        ("explain ic8oc8 --quantize int3", "int4"),
        ("explain ic8oc8 --activation clamp:1", "clamp:LO:HI"),
        ("explain ic8oc8 --activation clamp:2:1", "above hi"),
        ("explain ic8oc8 --dtype s8 --activation relu", "float result"),
        ("explain ic200000oc8 --dtype s8", "overflow"),
        ("explain ic8oc8 '--what\nnext'", "unrecognized"),
        ("run mb1000000ic1000000oc1000000", "GiB"),
        ("run absent.npy", "two or three"),
        ("run absent.npy wei.npy", "cannot read absent.npy"),
        ("run a.npy b.npy --dtype f16", "their own types"),
        ("run ic8oc8 -o .", "not a regular file"),
        ("run ic8oc8 -o absent/out.npy", "not a writable folder"),
        ("bench --seconds nan", "above 0"),
        ("bench mb4", "needs ic and oc"),
        ("info --target arm", "must be one of"),
    ],
)
def test_a_mistake_gets_one_line(cli, line, message):
    assert message in cli(line, 2)


def test_what_is_missing_is_named(cli, monkeypatch):
    assert "NumPy" in cli("asm ic8oc8 --dtype float64", 1)
    assert "zvfh" in cli("explain ic8oc8 --dtype f16 --target rvv256 --impl jit", 1)
    monkeypatch.setenv("BRGEMM_QEMU", "/absent/qemu")
    assert "/absent/qemu" in cli("run ic77oc7 --target rvv256", 1)
    assert "qemu     none: /absent/qemu" in cli("info")
    assert "vfmacc" in cli("asm mb8ic64oc64 --layer --target rvv256")


def test_version_and_help(capsys):
    for line, expected in (
        ("--version", brgemm.__version__),
        ("--help", "precompile"),
        ("export -h", "--ldc"),
    ):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("line", ["info", "ir mb64ic64oc64 --target rvv256"])
def test_a_closed_pipe_is_quiet(line):
    reader, writer = os.pipe()
    os.close(reader)
    with start(*line.split(), stdout=writer) as process:
        os.close(writer)
        assert process.stderr.read() == ""
    assert process.returncode == 128 + signal.SIGPIPE


def test_ctrl_c_leaves_no_traceback(request):
    # A shell's background job ignores SIGINT, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with start("run", "mb2048ic2048oc2048", "--target=rvv256", verbose="1") as process:
        next(line for line in process.stderr if "on rvv256" in line)
        process.send_signal(signal.SIGINT)
        complaints = process.stderr.read()
    assert process.returncode == 128 + signal.SIGINT
    assert complaints.endswith("brgemm: error: interrupted\n")
    assert "Traceback" not in complaints


def test_info(cli, monkeypatch):
    monkeypatch.setenv("BRGEMM_NUM_THREADS", "3")
    printed = cli("info --target ' RVV256'")
    assert f"host     {brgemm.host().name}" in printed
    assert "target   rvv256 (riscv64, VLEN 256, v); emulated by QEMU" in printed
    assert "profile  defaults" in printed
    assert "threads  3" in printed
    assert all(str(row) in printed for row in brgemm.capabilities("rvv256"))
    assert "profile  none" in cli("info --target numpy")


@pytest.mark.parametrize("target", ["spacemit-x60", "rvv128", "numpy"])
@pytest.mark.parametrize("types", ["", "--dtype bf16", "--wei-dtype f16", "--dtype u8", "--quantize int4"])
def test_explain_gives_the_plan_that_run_follows(cli, monkeypatch, target, types):
    """`explain` describes its operands without making them, and must not differ for that."""

    def explain_real_operands(args):
        print(case.from_shape(args, benchdnn.parse(*args.problem)).prepare()[1])

    ways = ["", "--transposed", "--layer", "--impl numpy"]
    if target == "spacemit-x60" and "quantize" not in types:
        ways += ["--impl direct", "--impl dot --transposed", "--layer --impl direct"]
    lines = [
        f"explain {problem} --target {target} {types} {way}"
        for problem, way in itertools.product(["mb3ic300oc2", "mb40ic128oc100"], ways)
    ]
    described = [cli(line) for line in lines]
    monkeypatch.setitem(brgemm.cli.COMMANDS, "explain", (brgemm.cli.show.declare, explain_real_operands))
    assert described == [cli(line) for line in lines]


@pytest.mark.parametrize("command", ["explain", "asm --layer", "ir --quantize int4", "explain --impl direct"])
def test_huge_problems_are_not_allocated(cli, command):
    tracemalloc.start()
    try:
        assert cli(f"{command} mb1000000ic65536oc1000000 --target spacemit-x60")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_ir_and_asm_show_the_plans_kernel(cli):
    assert "llvm.riscv.vfmacc" in cli("ir mb32 ic768 oc3072 --target spacemit-x60")
    assert "vfwmacc" in cli("asm mb32ic768oc3072 --target spacemit-x60 --dtype f16 --layer")
    assert "vfred" in cli("asm mb1ic768oc8 --target spacemit-x60 --impl dot")
    assert "vfmadd" in cli("asm mb32ic768oc3072 --target avx2")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--layer --activation GELU --threads 2",
        "--transposed --impl direct --activation leaky_relu:3",
        "--dtype bf16 --activation clamp:-1:inf",
        "--dtype f16 --quantize int4",
        "--quantize int8",
        "--dtype u8 --wei-dtype s8",
        "--dtype s8 --out-dtype u8 --activation silu",
    ],
)
def test_run_checks_a_problem_under_qemu(cli, options):
    printed = cli(f"run mb7ic70oc37 --target spacemit-x60 {options}")
    assert "spacemit-x60, emulated by QEMU" in printed
    assert "check    passed" in printed


@pytest.mark.fallback
def test_run_says_why_numpy_ran(cli):
    printed = cli("run ic8oc8 --dtype float64 --target rvv256")
    assert "impl     numpy: there is no kernel for float64" in printed
    assert "QEMU" not in printed


def test_run_reads_and_writes_files(cli):
    src, wei, bias = operands(6, 20, 9, floats)
    save(src=src.reshape(2, 3, 20).astype(">f4"), wei=np.asfortranarray(wei), bias=bias)
    cli("run src.npy wei.npy bias.npy -o result")
    assert_accurate(np.load("result").reshape(6, 9), src, wei, bias)

    save(src=src.astype(ml_dtypes.bfloat16), wei=wei.astype(ml_dtypes.bfloat16))
    assert "bfloat16 x bfloat16" in cli("run src.npy wei.npy -o src.npy")
    np.testing.assert_allclose(np.load("src.npy"), src @ wei.T, atol=0.2)

    save(src=src[:0], wei=wei)
    assert "passed" in cli("run src.npy wei.npy")


@pytest.mark.parametrize("options", ["", "--activation tanh", "--activation gelu"])
def test_run_accepts_nan_and_infinity_where_float64_has_them(cli, options):
    src, wei, _ = operands(4, 20, 9, floats)
    src[0, 0], src[1, 1] = np.nan, np.inf
    save(src=src, wei=wei)
    assert "passed" in cli(f"run src.npy wei.npy {options}")


@pytest.mark.parametrize(
    ("options", "error"), [("", np.nan), ("", np.inf), ("", 1e-3), ("--dtype f16", 0.1), ("--dtype s8", 1)]
)
def test_run_fails_on_a_wrong_result_and_saves_nothing(cli, monkeypatch, options, error):
    def spoilt(*arguments, right=brgemm.inner_product, **settings):
        result = right(*arguments, **settings)
        result[1, 2] += error
        return result

    monkeypatch.setattr(brgemm, "inner_product", spoilt)
    assert "1 of 16 elements" in cli(f"run ic8oc8 -o out.npy {options}", 1)
    assert not os.listdir()


def test_run_refuses_bad_files(cli, tmp_path):
    save(wei=floats(4, 8), short=floats(2, 7), complex=np.ones((2, 8), complex), words=np.array([["a"]]))
    np.save("pickled", np.array([{}]), allow_pickle=True)
    whole = (tmp_path / "wei.npy").read_bytes()
    for name, content in {
        "empty": b"",
        "cut": whole[:-4],
        "garbled": whole.replace(b"(4, 8)", b"((4, 8"),
    }.items():
        (tmp_path / f"{name}.npy").write_bytes(content)
    for name in ("complex", "words", "pickled", "empty", "cut", "garbled"):
        assert f"{name}.npy" in cli(f"run {name}.npy wei.npy", 2)
    assert "IC = 8" in cli("run short.npy wei.npy", 2)


@needs_kernels
def test_bench_reports_as_a_table_and_as_json(cli, tmp_path):
    table = cli("bench mb4ic64oc64 mb9ic8oc8 --seconds 0.01 --threads 1 -o report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["emulated"], report["threads"]) == (False, 1)
    assert [result["problem"] for result in report["results"]] == ["mb4ic64oc64", "mb9ic8oc8"]
    for result in report["results"]:
        assert result["speedup"]["layer"] == result["seconds"]["numpy"] / result["seconds"]["layer"]
        assert f"{result['speedup']['one-off']:.2f}x" in table
    assert "mean nothing" not in table


@needs_kernels
def test_bench_shows_how_a_layer_scales(cli):
    (result,) = json.loads(cli("bench mb64ic256oc256 --seconds 0.01 --threads 2 --json"))["results"]
    assert result["threads"] == 2
    assert result["scaling"] == result["seconds"]["layer on one thread"] / result["seconds"]["layer"]


def test_bench_disowns_its_times_under_emulation(cli, monkeypatch):
    quick = "--seconds 0.01 --threads 1"
    assert "mean nothing" in cli(f"bench ic8oc8 --target rvv256 --quantize int8 {quick}")
    assert "mean nothing" in json.loads(cli(f"bench --target rvv256 --json {quick}"))["warning"]
    monkeypatch.setattr("brgemm.runtime.probe.emulated", lambda: True)
    assert json.loads(cli(f"bench ic8oc8 --json {quick}"))["emulated"]
