"""Links an object file into one position-independent blob that starts with its function."""

import io
import struct

from brgemm.errors import ExecutionError

SHF_ALLOC = 2
R_X86_64_PC32 = 2
R_RISCV_PCREL_HI20, R_RISCV_PCREL_LO12_I = 23, 24


def link(object_file: bytes) -> bytes:
    """Only references to constants need resolving: a routine is one function and calls nothing by name."""
    from elftools.elf.elffile import ELFFile  # slow to import, and a warm start does not link

    elf = ELFFile(io.BytesIO(object_file))
    sections = list(elf.iter_sections())
    blob, starts = bytearray(), {}
    for index, section in sorted(enumerate(sections), key=lambda item: item[1].name != ".text"):
        if section["sh_flags"] & SHF_ALLOC:
            blob += bytes(-len(blob) % max(1, section["sh_addralign"]))
            starts[index] = len(blob)
            blob += section.data()

    references = []
    for table in (section for section in sections if section["sh_type"] == "SHT_RELA"):
        for entry in table.iter_relocations():
            symbol = sections[table["sh_link"]].get_symbol(entry["r_info_sym"])
            if symbol["st_shndx"] not in starts:
                raise ExecutionError(f"generated code refers to the undefined symbol {symbol.name}")
            goal = starts[symbol["st_shndx"]] + symbol["st_value"] + entry["r_addend"]
            references.append((entry["r_info_type"], starts[table["sh_info"]] + entry["r_offset"], goal))

    distances = {place: goal - place for _, place, goal in references}
    for kind, place, goal in references:
        (word,) = struct.unpack_from("<I", blob, place)
        if (elf["e_machine"], kind) == ("EM_X86_64", R_X86_64_PC32):
            word = distances[place]
        elif (elf["e_machine"], kind) == ("EM_RISCV", R_RISCV_PCREL_HI20):
            word |= (distances[place] + 0x800) & ~0xFFF
        elif (elf["e_machine"], kind) == ("EM_RISCV", R_RISCV_PCREL_LO12_I):
            word |= distances[goal] << 20  # its symbol is the auipc that holds the high part
        else:
            raise ExecutionError(f"generated code needs relocation {kind}, which the linker lacks")
        struct.pack_into("<I", blob, place, word & 0xFFFFFFFF)
    return bytes(blob)
