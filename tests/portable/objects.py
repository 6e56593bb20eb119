"""Read 64-bit object files, by the layouts in elf.h and mach-o/loader.h."""

import struct
from typing import NamedTuple


class Object(NamedTuple):
    """`relocations` holds their types."""

    format: str
    machine: str
    text: bytes
    defined: set
    undefined: set
    relocations: set


def _name(code, start):
    return code[start : code.index(b"\0", start)].decode()


def _elf(code):
    (machine,), (table,), (count,) = (
        struct.unpack_from(kind, code, at) for kind, at in [("<H", 18), ("<Q", 40), ("<H", 60)]
    )
    sections = [struct.unpack_from("<4xIQ8xQQI", code, table + 64 * number) for number in range(count)]
    text, symbols, relocations = b"", ([], []), set()
    for kind, flags, start, size, link in sections:
        if flags & 4:  # SHF_EXECINSTR
            text += code[start : start + size]
        elif kind == 2:  # SHT_SYMTAB
            for name, section in struct.iter_unpack("<I2xH16x", code[start + 24 : start + size]):
                symbols[section == 0].append(_name(code, sections[link][2] + name))
        elif kind == 4:  # SHT_RELA
            relocations |= {each for (each,) in struct.iter_unpack("<8xI12x", code[start : start + size])}
    return Object("ELF", {62: "x86_64", 183: "arm64"}[machine], text, *map(set, symbols), relocations)


def _mach_o(code):
    machine, file_type, commands = struct.unpack_from("<I4xII", code, 4)
    assert file_type == 1  # MH_OBJECT
    at, text, symbols, relocations = 32, b"", ([], []), set()
    for _ in range(commands):
        command, length = struct.unpack_from("<II", code, at)
        if command == 0x19:  # LC_SEGMENT_64
            for name, size, start, first, count in struct.iter_unpack("<16s24xQI4xII16x", code[at + 72 : at + length]):
                text += code[start : start + size] if name.rstrip(b"\0") == b"__text" else b""
                relocations |= {each >> 28 for (each,) in struct.iter_unpack("<4xI", code[first : first + 8 * count])}
        elif command == 2:  # LC_SYMTAB
            first, count, names = struct.unpack_from("<III", code, at + 8)
            for name, kind in struct.iter_unpack("<IB11x", code[first : first + 16 * count]):
                symbols[kind & 0xE == 0].append(_name(code, names + name))
        at += length
    return Object("Mach-O", {0x01000007: "x86_64", 0x0100000C: "arm64"}[machine], text, *map(set, symbols), relocations)


def read(code):
    return {b"\x7fELF": _elf, b"\xcf\xfa\xed\xfe": _mach_o}[code[:4]](code)
