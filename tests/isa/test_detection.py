"""What a machine is taken for, and how many threads it gets."""

import ctypes
import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import threadpoolctl
from support import ROOT, needs_avx2, run_python

import brgemm
from brgemm.cli import main
from brgemm.isa.detect import Cpuid, Probe, has_vector_unit, hwprobe_extensions, native_targets, rvv_obstacle
from brgemm.isa.targets import TARGETS
from brgemm.jit import cache, profiles
from brgemm.runtime import cpus, selection
from brgemm.runtime.probe import ask_linux

HWCAP_GC, HWCAP_GCV = 0x112D, 0x20112D
# Copied from Linux's asm/hwprobe.h, so that a slip in the library's own table shows.
HWPROBE = {"v": 1 << 2, "zfhmin": 1 << 28, "zvfh": 1 << 30, "zvfhmin": 1 << 31, "zvfbfwma": 1 << 54}
K1 = "rv64imafdcv_sscofpmf_sstc_svpbmt_zicbom_zicboz_zicbop_zihintpause"
K230 = "rv64imafdcv_zicbom_zicboz_zicntr_zicsr_zifencei_zihpm_zba_zbb_zbs_svpbmt"
X86 = "processor\t: 0\nvendor_id\t: GenuineIntel\nflags\t\t: fpu fma avx f16c avx2 avx512f avx512dq\n"
HASWELL = Cpuid(leaf1_ecx=0x7FFAFBFF, leaf7_ebx=0x000027AB, xcr0=0x07)
SKYLAKE = Cpuid(leaf1_ecx=0x7FFEFBFF, leaf7_ebx=0xD39FFFFB, leaf7_ecx=0x008, xcr0=0x2FF)
CASCADE_LAKE = SKYLAKE._replace(leaf7_ecx=0x808)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="not x86-64")
GENERIC = Probe("riscv64", hwcap=HWCAP_GCV, hwprobe=HWPROBE["v"], mvendorid=0, marchid=0, vlenb=32)


def detect(probe):
    return native_targets(probe)[0]


def old_kernel(isa, vendor, core, vlenb):
    cpuinfo = f"processor\t: 0\nisa\t\t: {isa}\nmvendorid\t: {vendor:#x}\nmarchid\t\t: {core:#x}\n"
    return Probe("riscv64", cpuinfo, HWCAP_GCV, vlenb=vlenb)


@pytest.mark.parametrize(
    ("vendor", "core", "vlen", "name"),
    [
        (0x710, 0x8000000058000001, 256, "spacemit-x60"),
        (0x710, 0x8000000058000002, 256, "spacemit-x100"),
        (0x710, 0x8000000041000002, 1024, "spacemit-a100"),
        (0x710, 0x8000000058000002, 1024, "rvv1024"),  # a K3 has two VLENs, and vlenb decides
        (0x5B7, 0x8000000009140D00, 128, "xuantie-c908"),
        (0x5B7, 0x80000000090C0D00, 128, "xuantie-c920v2"),
        (0x489, 7, 512, "sifive-x280"),
        (0x489, 8, 128, "sifive-p670"),
        (0x710, 1, 256, "rvv256"),
        (0x123, 1, 512, "rvv512"),
    ],
)
def test_cores(vendor, core, vlen, name):
    target = detect(replace(GENERIC, mvendorid=vendor, marchid=core, vlenb=vlen // 8))
    assert (target.name, target.vlen, target.extensions) == (name, vlen, TARGETS[name].extensions)


def test_rvv_0_7_1_is_refused_before_any_vector_instruction():
    old = old_kernel("rv64imafdcv", 0x5B7, 0, None)
    # A vendor's kernel for the TH1520 sets hwprobe's V bit too.
    for probe in (old, *(replace(old, hwprobe=bits, mvendorid=0x5B7, marchid=0) for bits in (3, 7))):
        assert "0.7.1" in rvv_obstacle(probe)
        assert (detect(probe).name, detect(probe).note) == ("numpy", rvv_obstacle(probe))


def test_an_old_kernel_does_not_hide_rvv_1_0():
    k1 = detect(old_kernel(K1, 0x710, 0x8000000058000001, 32))
    assert (k1.name, k1.extensions) == ("spacemit-x60", {"v", "zvfh"})
    assert detect(old_kernel(K230, 0x5B7, 0x8000000009140D00, 16)).name == "xuantie-c908"
    assert detect(old_kernel("rv64imafdcv_zvfhmin_zvfhx", 1, 1, 16)).extensions == {"v", "zvfhmin"}


def test_each_hwprobe_bit_gives_only_its_extension():
    for bit in range(64):
        assert hwprobe_extensions(1 << bit) == {name for name, mask in HWPROBE.items() if mask == 1 << bit}
    for name, mask in HWPROBE.items():
        assert detect(replace(GENERIC, hwprobe=HWPROBE["v"] | mask)).extensions == {"v", name}


@pytest.mark.parametrize("cleared", [0, 0b1111 << 32, 0b0110 << 32])
def test_the_sign_extension_of_linux_6_8_is_ignored(cleared):
    bits = (2**64 - 2**31) & ~cleared | HWPROBE["v"] | HWPROBE["zvfh"]
    x60 = detect(replace(GENERIC, hwprobe=bits, mvendorid=0x710, marchid=0x8000000058000001))
    assert (x60.name, x60.extensions) == ("spacemit-x60", {"v", "zvfh"})


def test_a_cpu_that_truly_has_every_extension_keeps_them():
    zcf = 1 << 46  # RV32 only
    assert hwprobe_extensions(2**64 - 1 - zcf) == HWPROBE.keys()


def k3(allowed, vlen, *, cores=(0x8000000058000002, 0x8000000041000002), hwprobe=HWPROBE["v"]):
    """As hwprobe answers for CPUs that differ, or as a kernel without it does."""
    cpuinfo = "".join(
        f"processor\t: {cpu}\nisa\t\t: rv64imafdcv{'_zvfhmin' * (cpu < 8)}\n"
        f"mvendorid\t: 0x710\nmarchid\t\t: {cores[cpu // 8]:#x}\n\n"
        for cpu in range(16)
    )
    ids = {"mvendorid": 0x710, "marchid": 2**64 - 1} if hwprobe else {}
    return Probe("riscv64", cpuinfo, HWCAP_GCV, hwprobe, vlenb=vlen // 8, cpus=frozenset(allowed), **ids)


@pytest.mark.parametrize("hwprobe", [HWPROBE["v"], None])
@pytest.mark.parametrize(
    ("allowed", "vlen", "name"),
    [
        (range(8), 256, "spacemit-x100"),
        (range(8, 16), 1024, "spacemit-a100"),
        (range(16), 256, "spacemit-x100"),
        (range(16), 1024, "spacemit-a100"),
    ],
)
def test_a_k3_is_the_core_that_we_run_on(allowed, vlen, name, hwprobe):
    target = detect(k3(allowed, vlen, hwprobe=hwprobe))
    assert (target.name, target.caches) == (name, TARGETS[name].caches)
    assert ("zvfhmin" in target.extensions) == (max(allowed) < 8)


def test_an_unknown_core_among_known_ones_gets_no_extension_on_trust():
    target = detect(k3(range(16), 256, cores=(0x8000000058000002, 5)))
    assert (target.name, target.extensions) == ("rvv256", {"v"})


def test_hwprobe_is_asked_about_the_allowed_cpus(monkeypatch):
    def libc(name, *arguments):
        if name == "syscall":
            _, _, _, size, mask, _ = arguments
            masks.append(int.from_bytes(ctypes.string_at(mask, size), "little"))
        return -1

    masks = []
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {8, 9, 70})
    monkeypatch.setattr("brgemm.runtime.probe.libc", libc)
    assert ask_linux().cpus == {8, 9, 70}
    assert masks == [3 << 8 | 1 << 70] * 3


def test_which_cpus_have_a_vector_unit_to_miss():
    known_core_old_kernel = replace(GENERIC, hwprobe=3, mvendorid=0x710, marchid=0x8000000058000001)
    assert all(
        map(
            has_vector_unit,
            [replace(GENERIC, vector_control=1), known_core_old_kernel, Probe("x86_64", cpuid=HASWELL)],
        )
    )
    assert not any(map(has_vector_unit, [replace(GENERIC, hwprobe=3), Probe("x86_64"), Probe("aarch64")]))


@pytest.mark.parametrize(("control", "name"), [(None, "rvv256"), (2, "rvv256"), (6, "rvv256"), (9, "numpy")])
def test_prctl(control, name):
    assert detect(replace(GENERIC, vector_control=control)).name == name


@pytest.mark.parametrize(
    ("probe", "reason"),
    [
        (replace(GENERIC, hwprobe=3), "no RVV 1.0"),
        (replace(GENERIC, hwprobe=None, hwcap=HWCAP_GC), "no RVV 1.0"),
        (replace(GENERIC, vector_control=1), "switched off"),
        (replace(GENERIC, vlenb=8), "VLEN is 64"),
        (replace(GENERIC, vlenb=256), "VLEN is 2048"),
        (replace(GENERIC, refusal="mprotect said no"), "mprotect said no"),
        (Probe("aarch64"), "aarch64"),
        (Probe("x86_64", cpuid=HASWELL._replace(leaf1_ecx=HASWELL.leaf1_ecx ^ 1 << 29)), "lacks f16c"),
        (Probe("x86_64", cpuid=HASWELL._replace(xcr0=0x03)), "avx2"),  # as after booting with noxsave
        (Probe("x86_64", X86), "avx2"),
    ],
)
def test_no_usable_vector_unit(probe, reason):
    assert detect(probe).name == "numpy"
    assert reason in detect(probe).note


@pytest.mark.parametrize("size", ["", "\n", "0K\n", "unknown"])
def test_without_cache_information_the_defaults_hold(size):
    assert detect(replace(GENERIC, l1=size, l2=size)) == TARGETS["rvv256"]
    assert detect(Probe("x86_64", cpuid=HASWELL, l1=size, l2=size)) == TARGETS["avx2"]
    assert detect(Probe("riscv64", X86, HWCAP_GCV, vlenb=32, l1=size, l2=size)) == TARGETS["rvv256"]


@pytest.fixture
def x86(monkeypatch, tmp_path):
    """Makes this process see an x86-64 CPU that gives those answers. Nothing may be run."""

    def become(cpuid):
        monkeypatch.setattr(selection, "probe", lambda: Probe("x86_64", X86, cpuid=cpuid))
        selection.detect_again()

    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    yield become
    selection.detect_again()


@pytest.mark.parametrize("vnni", [False, True])
def test_avx512_is_the_default_where_it_runs(vnni, x86):
    x86(CASCADE_LAKE if vnni else SKYLAKE)
    target = selection.resolve("avx512")
    assert selection.resolve(None) == brgemm.host() == target
    assert selection.in_process(target)
    assert ("avx512vnni" in target.extensions) == vnni


@pytest.mark.parametrize(
    "cpuid", [HASWELL, SKYLAKE._replace(leaf7_ebx=SKYLAKE.leaf7_ebx ^ 1 << 30), SKYLAKE._replace(xcr0=0x07)]
)
def test_avx512_is_refused_elsewhere(cpuid, x86):
    x86(cpuid)
    assert brgemm.host().name == "avx2"
    with pytest.raises(brgemm.UnsupportedError, match=r"avx512.* cannot run on this machine"):
        brgemm.InnerProduct(np.ones((4, 4), np.float32), target="avx512")


def test_with_avx512_as_the_default_what_was_made_for_avx2_is_not_lost(x86, monkeypatch, tmp_path, capsys):
    x86(SKYLAKE)
    profiles.write(selection.tuned_path("avx2"), TARGETS["avx2"], cpu=selection.cpu_name())
    assert selection.resolve(None).name == "avx512"
    assert selection.in_process(selection.resolve("avx2"))
    assert main(["info"]) == 0
    assert f"the tuned avx2 profile {selection.tuned_path('avx2')} is not in use" in capsys.readouterr().out

    profiles.write(tmp_path / "profile.json", TARGETS["avx2"], generator=cache.generator())
    monkeypatch.setenv("BRGEMM_BUNDLE", str(tmp_path))
    assert selection.resolve(None).isa == TARGETS["avx2"].isa


@on_x86
def test_a_real_cpu_has_what_linux_lists():
    listed = {*ask_linux().field("flags").replace("_", "").split()}
    expected = [name for name in ("avx512", "avx2") if TARGETS[name].extensions <= listed] or ["numpy"]
    assert [target.name for target in selection.hosts()] == expected
    assert ("avx512vnni" in brgemm.host().extensions) == ("avx512vnni" in listed)


@on_x86
def test_an_emulated_cpu_is_not_taken_for_the_real_one():
    """QEMU passes /proc/cpuinfo through, with extensions that it does not run."""
    code = "import brgemm; print(brgemm.InnerProduct([[1.0, 2.0]])([3.0, 4.0]), brgemm.host().note)"
    command = ["qemu-x86_64", "-cpu", "Haswell,-f16c", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    assert done.stdout.strip() == "[11.] this CPU lacks f16c", done.stderr


def test_reported_caches_size_the_blocks():
    target = detect(replace(GENERIC, l1="64K\n", l2="2048K\n", l2_cores=4))
    assert (target.caches.l1, target.caches.l2, target.caches.l2_cores) == (64 << 10, 2 << 20, 4)
    assert target.tuning != TARGETS["rvv256"].tuning


@pytest.mark.parametrize("when", ["before", "after"])
@needs_avx2
def test_executable_memory_refused(when):
    printed = run_python(f"""
        import ctypes, errno
        from brgemm.runtime import native
        if {when == "after"}:
            brgemm.host()
        def refusing(name, *arguments, libc=native.libc):
            ctypes.set_errno(errno.EPERM)
            return -1 if name == "mprotect" else libc(name, *arguments)
        native.libc = refusing
        layer = brgemm.InnerProduct(ones(40, 5))
        assert (layer(ones(3, 5)) == 5).all() and (brgemm.inner_product(ones(3, 5), ones(40, 5)) == 5).all()
        try:
            brgemm.inner_product(ones(3, 5), ones(40, 5), impl="jit")
        except brgemm.UnsupportedError as error:
            print(error)
        if {when == "before"}:
            assert "mprotect" in str(layer.explain(ones(3, 5)))
    """)
    assert "executable memory was refused: mprotect" in printed


@needs_avx2
def test_without_llvmlite_numpy_answers_and_the_plan_says_why(tmp_path):
    code = """
        layer = brgemm.InnerProduct(ones(40, 5), ones(40), activation="relu")
        assert (layer(ones(3, 5)) == 6).all() and (brgemm.inner_product(ones(3, 5), ones(40, 5)) == 5).all()
        assert (brgemm.matmul(ones(2, 3, 5), ones(2, 5, 4)) == 5).all()
        assert abs(brgemm.InnerProduct(ones(40, 5), quantize="int4")(ones(3, 5)) - 5).max() < 0.1
        for plan in layer.explain(ones(3, 5)), brgemm.explain(ones(3, 5), ones(40, 5)):
            print(plan.impl, plan.declined["packed"])
        for options in {"impl": "jit"}, {"target": "rvv256"}:
            try:
                brgemm.inner_product(ones(3, 5), ones(40, 5), **options)
            except brgemm.UnsupportedError as error:
                print("error", error)
    """
    lines = run_python(code, before="import sys; sys.modules['llvmlite'] = None", BRGEMM_CACHE_DIR=tmp_path)
    assert [line.split()[0] for line in lines.splitlines()] == ["numpy", "numpy", "error", "error"]
    assert all("llvmlite" in line and "brgemm precompile" in line for line in lines.splitlines())


def test_importing_loads_nothing_optional():
    code = "print(*{'llvmlite', 'torch', 'numba', 'ml_dtypes'} & sys.modules.keys())"
    assert run_python(code) == ""


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {}, 64),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/hidden/by:the/container", {"cpu.max": "400000 100000"}, 4),
        (
            "4:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "200000\n", "cpu/a/cpu.cfs_period_us": "100000\n"},
            2,
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("0::/", {"cpu.max": "0 0"}, 64),
        ("nonsense", {}, 64),
    ],
)
def test_cgroup_quota_on_64_cpus(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = cpus.quota(tmp_path, tmp_path / "membership")
    monkeypatch.setattr(cpus, "quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cpus.available() == expected


def threads(**options):
    big = np.empty((2048, 2048), np.float32)
    return brgemm.explain(big, big, target="rvv256", **options).threads


def test_affinity_then_the_setting_then_the_argument(monkeypatch):
    monkeypatch.setattr(cpus, "quota", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 6, 7})
    assert threads() == 4
    monkeypatch.setenv("BRGEMM_NUM_THREADS", "8")
    assert (threads(), threads(threads=2)) == (8, 2)


def test_threadpoolctl_reaches_the_pool(monkeypatch):
    monkeypatch.setenv("BRGEMM_NUM_THREADS", "4")
    with threadpoolctl.threadpool_limits(2):
        assert (threads(), threads(threads=8)) == (2, 2)
        with threadpoolctl.threadpool_limits(1, user_api="brgemm"):
            assert threads() == 1
        assert threads() == 2
    assert (threads(), threads(threads=8)) == (4, 8)
    assert [x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "brgemm"] == [4]
