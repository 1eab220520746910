"""The container of a saved layer: `.npy` records one after another, each at a multiple of 64 bytes.

The last is a CRC-32 of everything before it, in every version, so that damage is told from a newer format.
"""

import ctypes
import io
import math
import mmap
import os
import stat
import tokenize
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.lib import format as npy

from brgemm import arrays, files
from brgemm.arrays import Array
from brgemm.errors import BrgemmError, InvalidArgumentError, UnsupportedError, invalid
from brgemm.integers import round_up
from brgemm.runtime.native import libc

T = TypeVar("T")
ALIGNMENT = 64
LONGEST_HEAD = 2**16 + 10  # of a record, in version 1 of .npy
# What NumPy's parser, or a reader that trusts the records' names and shapes, raises for a strange file.
DAMAGE = (ValueError, LookupError, TypeError, SyntaxError, OverflowError, RecursionError, tokenize.TokenError)


class FileError(InvalidArgumentError, OSError):
    """The system would not read or write a layer's file."""


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise invalid("path", path, "must be a str or a path")
    return Path(os.path.realpath(os.fsdecode(path)))  # so that a save follows a link and does not replace it


def _head(array: Array) -> bytes:
    head = io.BytesIO()
    npy.write_array_header_1_0(head, npy.header_data_from_array_1_0(array))
    return head.getvalue()


def _trailer(checksum: int) -> bytes:
    record = np.array([checksum], np.uint32)
    return _head(record) + record.tobytes()


def save(path: object, records: Iterable[Array]) -> None:
    """bfloat16 records are written as uint16. If writing fails, any old file stays whole."""
    place = _path(path)
    try:
        old_mode = place.stat().st_mode if place.exists() else None
        if old_mode is not None and not stat.S_ISREG(old_mode):
            raise OSError("it is not a regular file")
        with files.replacing(place) as file:
            if old_mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(old_mode))
            checksum = 0
            for record in records:
                plain = np.ascontiguousarray(
                    record.view(np.uint16) if record.dtype == arrays.BFLOAT16 else record
                )
                padding = bytes(-plain.nbytes % ALIGNMENT)
                for part in (_head(plain), plain.reshape(-1).view(np.uint8).data, padding):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            file.write(_trailer(checksum))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FileError(f"cannot save a layer to {path}: {error.strerror or error}") from error


def load(path: object, interpret: Callable[[Iterator[Array]], T], *, mapped: bool = False) -> T:
    """What `interpret` makes of a file's records, which are read-only, C-ordered and native.

    If it raises anything in DAMAGE, or finds an argument invalid, the file is reported as damaged.
    """
    source = _path(path)
    try:
        with source.open("rb") as file:
            npy.read_magic(file)  # before a large file of another kind is read whole
            size = os.fstat(file.fileno()).st_size
            memory = _mapped(file, size) if mapped else _private(file, size)
        trailer_size = len(_trailer(0))
        content, trailer = memory[:-trailer_size], memory[-trailer_size:]
        if trailer != _trailer(zlib.crc32(content)):
            raise ValueError("its checksum does not match")
        return interpret(_records(content))
    except UnsupportedError:
        raise
    except OSError as error:
        raise FileError(f"cannot load a layer from {path}: {error.strerror or error}") from error
    except (*DAMAGE, BrgemmError) as error:
        raise InvalidArgumentError(f"{path} is damaged, or is not a saved layer: {error}") from error


def _private(file: io.BufferedReader, size: int) -> memoryview:
    memory = arrays.aligned(size).data
    file.seek(0)
    file.readinto(memory)
    return memory.toreadonly()


def _mapped(file: io.BufferedReader, size: int) -> memoryview:
    """Python's own `mmap` would hold a descriptor for as long as the layer lives."""
    address = libc("mmap", 0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc, "munmap", address, size).atexit = False  # a daemon thread may be reading
    return memoryview(memory).cast("B").toreadonly()


def _records(content: memoryview) -> Iterator[Array]:
    start = 0
    while start < len(content):
        head = io.BytesIO(content[start : start + LONGEST_HEAD])
        npy.read_magic(head)
        shape, fortran_order, dtype = npy.read_array_header_1_0(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"a record has the shape {shape}")
        start += head.tell()
        flat = np.frombuffer(content, dtype, math.prod(shape), start)
        start += round_up(flat.nbytes, ALIGNMENT)
        record = flat.reshape(shape, order="F" if fortran_order else "C")
        yield np.require(record, dtype.newbyteorder("="), ["C", "A"])
