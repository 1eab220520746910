"""Installed outside the checkout, from a wheel and from a git URL, the package runs its main job."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PACKAGED = ["brgemm", "isa", "primitives", "pyproject.toml", "README.md", "LICENSE"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source, scratch):
    # With no options, `build` makes the sdist, and then the wheel from the sdist.
    output(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch / "dist", source, cwd=scratch)
    return next((scratch / "dist").glob("*.whl"))


def git_url(source, scratch):
    environment = {"PATH": os.environ["PATH"], "HOME": str(scratch)}  # none of the user's git settings
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for words in (("init",), ("add", "."), (*author, "commit", "-m", "A copy")):
        output("git", *words, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make", [wheel, git_url])
def test_an_installed_copy_runs_on_rvv_kernels(make, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"

    def unwanted(folder, names):
        return {*names} - {*PACKAGED} if folder == str(ROOT) else ["__pycache__"]

    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    quick = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--disable-pip-version-check")
    output(
        sys.executable, "-m", "pip", "install", *quick, "--target", site, make(source, tmp_path), cwd=tmp_path
    )
    shutil.rmtree(source)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "brgemm"}
    assert (site / "brgemm" / "py.typed").exists()
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = output(sys.executable, "-c", "from brgemm.isa import rvv; print(rvv.__file__)", **options)
    assert where.startswith(str(site))
    printed = output(site / "bin" / "brgemm", "run", "mb9ic70oc40", "--target=spacemit-x60", **options)
    assert "spacemit-x60, emulated by QEMU" in printed
    assert "passed" in printed
