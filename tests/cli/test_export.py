"""`brgemm export`: C programs link to its object files, and run under QEMU and on the host."""

import os
import shutil
import signal
import subprocess
from dataclasses import fields

import pytest
from support import HOSTS, X86

import brgemm
from brgemm.cli import main

PATH = f"{os.environ['PATH']}:/usr/lib/llvm-22/bin"

# The status is the number of the first kernel that is wrong. Small integers make every sum exact.
PROGRAM = r"""
#include "strided.h"
#include "strided.h"
#include "gathered.h"

enum { M = 7, N = 45, K = 19, COUNT = 3, LDA = 21, LDC = 50 };
static float a[COUNT][M][LDA], b[COUNT][K][N], c[M][LDC], bias[N];
static uint8_t p[COUNT][M][K];
static int8_t q[COUNT][K][N];
static int32_t r[M][N];

static int next(void) { static uint32_t x = 1; return (int)((x = x * 1664525 + 1013904223) >> 24) - 128; }
#define EACH(i, n) for (int i = 0; i < (n); i++)

int main(void) {
    EACH(i, COUNT) EACH(k, K) {
        EACH(m, M) a[i][m][k] = next() / 16, p[i][m][k] = next();
        EACH(n, N) b[i][k][n] = next() / 16, q[i][k][n] = next();
    }
    EACH(n, N) bias[n] = n;
    EACH(m, M) EACH(n, LDC) c[m][n] = -3;
    const uint8_t *ps[] = {p[0][0], p[1][0], p[2][0]};
    const int8_t *qs[] = {q[0][0], q[1][0], q[2][0]};

    strided(a[0][0], b[0][0], c[0], COUNT, M * LDA, K * N, bias);
    gathered(ps, qs, r[0], COUNT, 0);

    EACH(m, M) EACH(n, N) {
        float y = bias[n] - 3;
        int32_t z = 0;
        EACH(i, COUNT) EACH(k, K) y += 2 * a[i][m][k] * b[i][k][n], z += (p[i][m][k] - 5) * q[i][k][n];
        if (c[m][n] != (y < 0 ? 0 : y) || c[m][N] != -3) return 1;
        if (r[m][n] != z) return 2;
    }
    return 42;
}

#ifdef __riscv
__asm__(".globl _start\n_start: call main\nli a7, 93\necall");
#else
__asm__(".globl _start\n_start: call main\nmov %eax, %edi\nmov $60, %eax\nsyscall");
#endif
"""


def tool(*names):
    found = next(filter(None, (shutil.which(name, path=PATH) for name in names)), None)
    return found or pytest.skip(f"{names[-1]} is not installed; ci/test installs it")


@pytest.mark.parametrize("target", ["spacemit-x60", *X86])
def test_a_freestanding_c_program_links_to_exported_kernels(target, tmp_path):
    clang, linker = tool("clang-22", "clang"), tool("ld.lld")
    for options in (
        "--name strided --lda 21 --ldc 50 --alpha 2 --beta 1 --bias --activation relu",
        "--name gathered --batch address --dtype u8 --b-dtype s8 --a-zero-point 5",
    ):
        assert (
            main(["export", "7", "45", "19", "--target", target, "-o", str(tmp_path), *options.split()]) == 0
        )
    (tmp_path / "main.c").write_text(PROGRAM)

    riscv = target not in HOSTS
    flags = ["--target=riscv64-linux-gnu", "-march=rv64gc", "-mno-relax"] if riscv else []
    strict = ["-ffreestanding", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    for command in (
        [clang, *flags, *strict, "-c", "main.c"],
        [clang, *flags, *strict, "-fsyntax-only", "-x", "c++", "strided.h", "gathered.h"],
        [linker, "--fatal-warnings", "-o", "program", "main.o", "strided.o", "gathered.o"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    if not riscv:
        assert subprocess.run([tmp_path / "program"], check=False).returncode == 42
        return
    for vlen, statuses in ((256, [42]), (1024, [42]), (128, [-signal.SIGILL, -signal.SIGTRAP])):
        qemu = ["qemu-riscv64", "-cpu", f"rv64,v=true,vlen={vlen},vext_spec=v1.0,rvv_ta_all_1s=true"]
        assert subprocess.run([*qemu, "program"], cwd=tmp_path, check=False).returncode in statuses, vlen


def test_the_header_records_the_whole_descriptor_and_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "export 2 3 4 --target RVV512 --batch offset --dtype bf16 --activation clamp:0:6"
    assert main(line.split()) == 0
    header = (tmp_path / "brgemm_kernel.h").read_text()
    assert all(f"{field.name}=" in header for field in fields(brgemm.Descriptor))
    assert "VLEN 512" in header
    assert "traps" in header
    assert "const int64_t *a_offsets" in header
    assert (tmp_path / "brgemm_kernel.o").read_bytes().startswith(b"\x7fELF")


BAD_NAMES = ["", "2x", "a b", "a-b", "a\n", "../a", 'a"(){}', "a*/", "\u00e9", "a" * 300, "llvm.trap"]
RESERVED_NAMES = ["int", "class", "main", "_start", "a__b", "int64_t", "INT8_MAX", "memcpy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((f"--name={name}", "C identifier") for name in BAD_NAMES),
        *((f"--name={name}", "reserved") for name in RESERVED_NAMES),
        ("--lda=3", "lda is 3"),
        ("--alpha=nan", "alpha"),
        ("--batch=*/", "batch"),
        ("--dtype=f16", "zvfh"),
        ("--target=numpy", "numpy"),
        ("--output=/dev/null", "cannot make the folder"),
    ],
)
def test_a_refused_export_writes_nothing(options, message, tmp_path, capsys):
    assert main(["export", "4", "4", "4", "--target=rvv256", "-o", str(tmp_path / "new"), options]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())
