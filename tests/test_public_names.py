"""Public names are easy to find, typed and explained."""

import inspect
import pydoc
from typing import Any

import numpy as np
import pytest
from support import ints, needs_kernels, run_python

import brgemm

FRONT_ENDS = ["offload", "torch_backend", "OnnxSession", "offload_relax"]
ARRAYS = ["src", "wei", "bias", "out", "mul", "add", "a", "b", "q", "k", "v", "mask", "levels", "scales"]
CALLABLES = [
    name
    for name in [*brgemm.__all__, *FRONT_ENDS]
    if name not in ("Plan", "Kernel") and not name.endswith(("Error", "Warning"))
]


def test_front_ends_are_listed_but_not_imported():
    code = f"print({{*{FRONT_ENDS}}} <= {{*dir(brgemm)}}, {{'torch', 'onnx', 'tvm'}} & {{*sys.modules}})"
    assert run_python(code) == "True set()"
    assert all(name in pydoc.getdoc(brgemm) for name in FRONT_ENDS)


def test_help_works_without_the_frameworks():
    hidden = "import sys; sys.modules.update(torch=None, onnx=None, tvm=None)"
    assert run_python("import pydoc; print('offload' in pydoc.render_doc(brgemm))", before=hidden) == "True"


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_is_typed_and_in_the_docstring(name):
    public = getattr(brgemm, name)
    for parameter in inspect.signature(public).parameters.values():
        assert parameter.name in public.__doc__
        assert parameter.annotation is not parameter.empty
        assert parameter.name not in ARRAYS or parameter.annotation not in (Any, "Any")


@needs_kernels
def test_a_layers_repr_shows_its_bias_its_activation_and_its_kernels():
    shown = repr(brgemm.InnerProduct(ints(64, 5), ints(64), activation="gelu"))
    assert all(part in shown for part in ("ic=5, oc=64", "bias=True", "activation='gelu'", "packed kernels"))
    assert "no kernels" in repr(brgemm.InnerProduct(ints(64, 5), np.zeros(64)))
