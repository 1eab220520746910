"""The kernels that a wheel from `ci/wheel` carries, for every target, in one file of the package.

The file is a line of JSON, an index that is sorted by key, and the code. Equal code is stored once.
"""

import bisect
import functools
import json
import struct
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from brgemm import files
from brgemm.isa import levels
from brgemm.isa.backend import Isa

PATH = Path(files.__file__).with_name("kernels.bin")
RECORD = struct.Struct("<QIII")


class Record(NamedTuple):
    key: int
    offset: int  # from the start of the code
    size: int
    crc: int


class DamageError(Exception):
    """The file is not as it was written."""


def _key(name: str) -> int:
    return int(name[:16], 16)


def write(path: Path, blobs: Mapping[str, bytes], isas: Collection[Isa], generator: str) -> None:
    """`blobs` has the code for each entry's name. Like routines should be neighbours, to compress well."""
    offsets, code = {}, bytearray()
    for blob in dict.fromkeys(blobs.values()):
        offsets[blob] = len(code)
        code += blob
    records = sorted(Record(_key(name), offsets[x], len(x), zlib.crc32(x)) for name, x in blobs.items())
    index = b"".join(RECORD.pack(*record) for record in records)
    head = {
        "generator": generator,
        "isas": sorted(map(str, isas)),
        "count": len(records),
        "crc": zlib.crc32(index),
    }
    with files.replacing(path) as file:
        file.write(json.dumps(head).encode() + b"\n" + index + code)


@dataclass(frozen=True)
class Kernels:
    """What is known of the file, without its code."""

    generator: str = ""
    isas: tuple[str, ...] = ()
    index: bytes = b""
    code_start: int = 0
    damaged: bool = False

    def serves(self, isa: Isa) -> bool:
        return any(str(level) in self.isas for level in levels.runnable(isa))

    def read(self, name: str) -> bytes | None:
        """An entry's code, or None if there is no such entry. Raises DamageError or OSError."""
        places = range(0, len(self.index), RECORD.size)
        position = bisect.bisect_left(places, _key(name), key=lambda place: self._record(place).key)
        if position == len(places) or (record := self._record(places[position])).key != _key(name):
            return None
        with PATH.open("rb") as file:
            file.seek(self.code_start + record.offset)
            blob = file.read(record.size)
        if zlib.crc32(blob) != record.crc:
            raise DamageError
        return blob

    def _record(self, place: int) -> Record:
        return Record(*RECORD.unpack_from(self.index, place))


@functools.cache
def kernels() -> Kernels | None:
    """None where the package was installed from its source."""
    try:
        with PATH.open("rb") as file:
            head = json.loads(file.readline())
            index = file.read(head["count"] * RECORD.size)
            if zlib.crc32(index) == head["crc"]:
                return Kernels(head["generator"], tuple(head["isas"]), index, file.tell())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return Kernels(damaged=True)
