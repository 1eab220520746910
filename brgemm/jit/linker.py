"""Links an object file into one position-independent blob that starts with its function."""

import io
import struct

from brgemm.errors import ExecutionError
from brgemm.isa import matrix_unit
from brgemm.isa.backend import Backend, Relocation

SHF_ALLOC = 2


def link(object_file: bytes, backend: Backend, *, on_matrix_unit: bool = False) -> bytes:
    """Only references to constants need resolving: a routine is one function and calls nothing by name."""
    from elftools.elf.elffile import ELFFile  # slow to import, and a warm start does not link

    elf = ELFFile(io.BytesIO(object_file))
    sections = list(elf.iter_sections())
    blob, starts = bytearray(), {}
    for index, section in sorted(enumerate(sections), key=lambda item: item[1].name != ".text"):
        if section["sh_flags"] & SHF_ALLOC:
            blob += bytes(-len(blob) % max(1, section["sh_addralign"]))
            starts[index] = len(blob)
            has_stand_ins = on_matrix_unit and section.name == ".text"
            blob += matrix_unit.encode(section.data()) if has_stand_ins else section.data()

    relocations = []
    for table in (section for section in sections if section["sh_type"] == "SHT_RELA"):
        for entry in table.iter_relocations():
            symbol = sections[table["sh_link"]].get_symbol(entry["r_info_sym"])
            if symbol["st_shndx"] not in starts:
                raise ExecutionError(f"generated code refers to the undefined symbol {symbol.name}")
            goal = starts[symbol["st_shndx"]] + symbol["st_value"] + entry["r_addend"]
            place = starts[table["sh_info"]] + entry["r_offset"]
            relocations.append(Relocation(entry["r_info_type"], place, goal))

    distances = {relocation.place: relocation.goal - relocation.place for relocation in relocations}
    for relocation in relocations:
        (word,) = struct.unpack_from("<I", blob, relocation.place)
        filled = backend.relocate(word, relocation, distances)
        struct.pack_into("<I", blob, relocation.place, filled & 0xFFFFFFFF)
    return bytes(blob)
