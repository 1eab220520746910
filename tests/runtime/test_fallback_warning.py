"""NumPy never takes a large call in silence, unless it was asked for."""

import warnings

import numpy as np
import pytest
from support import finish, needs_kernels, start_python

import brgemm
from brgemm.errors import FallbackWarning
from brgemm.isa.detect import Probe
from brgemm.runtime import fallbacks, selection

pytestmark = [pytest.mark.fallback, needs_kernels]
SQUARE = np.ones((100, 100), np.float32)  # its product with itself is a million multiply-adds


@pytest.fixture
def caught(monkeypatch):
    monkeypatch.setattr(fallbacks, "_warned", set())
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield found


def test_each_cause_warns_once_at_the_users_line_with_a_remedy(caught):
    layer = brgemm.InnerProduct(SQUARE, np.zeros(100))
    for src in (SQUARE, SQUARE, np.ones((300, 100), np.float32)):
        assert (layer(src) == 100).all()
        brgemm.inner_product(src, SQUARE, np.zeros(100))
        brgemm.matmul(src.astype(np.float64), SQUARE)
    assert [(x.category, x.filename) for x in caught] == [(FallbackWarning, __file__)] * 2
    bias, operand = (str(x.message) for x in caught)
    assert "float64 bias" in bias
    assert "float64 src" in operand
    assert "such as float32" in bias


def test_a_small_call_is_silent_and_does_not_use_up_the_warning(caught):
    brgemm.inner_product(SQUARE[1:], SQUARE, np.zeros(100))
    assert not caught
    brgemm.matmul(np.ones((4, 25, 100)), np.ones((4, 100, 100)))  # only the whole batch is large
    brgemm.inner_product(SQUARE, SQUARE, np.zeros(100))
    assert len(caught) == 2


def test_asking_for_numpy_is_silent(caught, monkeypatch):
    for named in ({"impl": "numpy"}, {"target": "numpy"}):
        brgemm.inner_product(SQUARE, SQUARE, np.zeros(100), **named)
        brgemm.InnerProduct(SQUARE, **named)(SQUARE)
        brgemm.matmul(SQUARE, SQUARE, **named)
    monkeypatch.setenv("BRGEMM_TARGET", "numpy")
    brgemm.inner_product(SQUARE, SQUARE)
    brgemm.kernel(brgemm.Descriptor(100, 100, 100))(SQUARE[None], SQUARE[None], SQUARE.copy())
    assert not caught


def test_a_cpu_without_a_vector_unit_is_silent(caught, monkeypatch):
    monkeypatch.setattr(selection, "probed", lambda: Probe("riscv64"))
    brgemm.inner_product(SQUARE, SQUARE, np.zeros(100))
    assert not caught


def test_as_an_error_it_stops_every_such_call_before_it_writes(caught):
    warnings.simplefilter("error", FallbackWarning)
    out = np.zeros((100, 100))
    for _ in range(2):
        with pytest.raises(FallbackWarning):
            brgemm.inner_product(SQUARE, SQUARE, np.zeros(100), out=out)
    assert not out.any()


def test_without_llvmlite_or_kernels_nothing_looks_as_if_kernels_ran(tmp_path):
    code = """
        from brgemm.cli import main
        layer = brgemm.InnerProduct(ones(100, 100))
        layer(ones(100, 100)), layer(ones(200, 100)), brgemm.matmul(ones(100, 100), ones(100, 100))
        print(layer)
        main(["info"])
    """
    hidden = "import sys; sys.modules['llvmlite'] = None"
    printed, complaints = finish(start_python(code, before=hidden, BRGEMM_CACHE_DIR=tmp_path))
    assert complaints.count("FallbackWarning") == 1
    assert "ci/wheel" in complaints
    assert "NumPy" in printed.splitlines()[0]
    assert "kernels  none, so NumPy does the work" in printed
    assert "multiply-add" not in printed
