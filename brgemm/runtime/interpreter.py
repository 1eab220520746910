"""Makes generated code callable as a built-in function, through the C interfaces of CPython and NumPy."""

import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm.runtime.lookup import Interpreter
from brgemm.runtime.native import c_address

METH_O = 0x0008  # a function of one argument
PYARRAY_NEW_FROM_DESCR = 94  # places in NumPy's table of functions, in versions 1 and 2
PYARRAY_NEW_LIKE_ARRAY = 277
# What os.environ keeps its bytes in. Its own `get` would take a tenth of a small call.
ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]
_THREADS_KEY = b"BRGEMM_NUM_THREADS"
_MULTIARRAY = "numpy.core._multiarray_umath" if np.__version__ < "2" else "numpy._core._multiarray_umath"


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _numpy_function(index: int) -> int:
    get_pointer = _c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = get_pointer(importlib.import_module(_MULTIARRAY)._ARRAY_API, None)
    return ctypes.c_void_p.from_address(table + index * ctypes.sizeof(ctypes.c_void_p)).value or 0


NEW_LIKE_ARRAY = _numpy_function(PYARRAY_NEW_LIKE_ARRAY)
ADDRESSES = Interpreter.pack(
    tuple_head=tuple.__basicsize__,
    none=id(None),
    true=id(True),
    ndarray=id(np.ndarray),
    incref=c_address("Py_IncRef"),
    decref=c_address("Py_DecRef"),
    call=c_address("PyObject_CallNoArgs"),
    clear_error=c_address("PyErr_Clear"),
    call_function=c_address("PyObject_CallFunction"),
    release_gil=c_address("PyEval_SaveThread"),
    take_gil=c_address("PyEval_RestoreThread"),
    new_array=_numpy_function(PYARRAY_NEW_FROM_DESCR),
    dict_item=c_address("PyDict_GetItem"),
    hash=c_address("PyObject_Hash"),
    environment=id(ENVIRONMENT),
    threads_key=id(_THREADS_KEY),
    current_cpu=c_address("sched_getcpu"),
)
_new_function = _c_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)


@functools.cache
def _definition(address: int) -> _MethodDef:
    """Functions point at their definition, so it is never freed, even at interpreter exit."""
    definition = _MethodDef(b"shortcut", address, METH_O, None)
    _c_function("Py_IncRef", None, ctypes.py_object)(definition)
    return definition


def builtin(address: int, bound: object) -> Callable[[Any], Any]:
    """The C function at `address`, which gets `bound` and then the one argument of a call."""
    function: Callable[[Any], Any] = _new_function(_definition(address), bound, None)
    return function
