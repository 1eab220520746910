"""Each example runs as a user would run it, and checks itself against float64."""

import os
import subprocess
import sys

import pytest
from support import ROOT, needs_kernels


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("convolution", "spacemit-x60"),
        pytest.param("convolution", "", marks=needs_kernels),
        pytest.param("numba_loop", "", marks=needs_kernels),
        ("dask_map_blocks", ""),
        pytest.param("resnet18_classifier", "", marks=pytest.mark.download),
    ],
)
def test_an_example_agrees_with_float64(name, target, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "BRGEMM_TARGET": target}
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "agrees with float64" in done.stdout
