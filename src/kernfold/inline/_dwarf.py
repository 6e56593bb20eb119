"""Read the tree of debugging entries in PTX. It is DWARF 2, spelled as assembler data, with no ELF file around it."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

# The codes of the standard that we use.
_TAGS: Final = {
    **{0x01: "array", 0x02: "struct", 0x04: "enum", 0x05: "parameter", 0x0D: "member", 0x0F: "pointer"},
    **{0x10: "pointer", 0x13: "struct", 0x15: "code", 0x16: "typedef", 0x17: "union", 0x1C: "member", 0x21: "range"},
    **{0x24: "base", 0x26: "const", 0x2E: "function", 0x34: "variable"},
}
_ATTRIBUTES: Final = {
    **{0x03: "name", 0x0B: "size", 0x0D: "bits", 0x2F: "last", 0x31: "origin"},
    **{0x37: "count", 0x38: "offset", 0x3E: "encoding", 0x47: "origin", 0x49: "type", 0x2007: "symbol", 0x6E: "symbol"},
}
_REFERENCES: Final = ("type", "origin")
_HEADER_BYTES: Final = 11


@dataclass
class Entry:
    tag: str
    attributes: dict[str, Any] = field(default_factory=dict)
    children: list["Entry"] = field(default_factory=list)

    def get(self, name: str, default: Any = None) -> Any:
        origin = self.attributes.get("origin")
        return self.attributes.get(name, origin.get(name, default) if origin else default)

    def all(self, tag: str) -> list["Entry"]:
        return [child for child in self.children if child.tag == tag]


class _Section(io.BytesIO):
    def __init__(self, ptx: str, name: str) -> None:
        found = re.search(rf"\.section\s+\.debug_{name}\s*{{(.*?)}}", ptx, re.DOTALL)
        # Labels stand for addresses, which do not matter here.
        super().__init__(
            b"".join(
                (int(word) % (1 << int(bits)) if word.strip(" -").isdigit() else 0).to_bytes(int(bits) // 8, "little")
                for bits, words in re.findall(r"\.b(\d+)\s+([^/\r\n]+)", found[1] if found else "")
                for word in words.split(",")
            )
        )

    def fixed(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def leb128(self, is_signed: bool = False) -> int:
        value, shift, byte = 0, 0, 128
        while byte & 128:
            byte = self.fixed(1)
            value, shift = value | (byte & 127) << shift, shift + 7
        return value - (1 << shift) if is_signed and byte & 64 else value

    def string(self) -> str:
        return bytes(iter(lambda: self.fixed(1), 0)).decode(errors="replace")


_FIXED_FORMS: Final = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x10: 8, 0x13: 4, 0x17: 4, 0x19: 0}
_OTHER_FORMS: Final[dict[int, Callable[[_Section], Any]]] = {
    0x03: lambda data: data.read(data.fixed(2)),
    0x04: lambda data: data.read(data.fixed(4)),
    0x08: _Section.string,
    0x09: lambda data: data.read(data.leb128()),
    0x0A: lambda data: data.read(data.fixed(1)),
    0x0D: lambda data: data.leb128(is_signed=True),
    0x0F: _Section.leb128,
    0x18: lambda data: data.read(data.leb128()),
}


def _layouts(data: _Section) -> dict[int, tuple[int, int, list[tuple[int, int]]]]:
    """For each code: the tag, whether children follow, and the attributes with their forms."""
    return {
        code: (data.leb128(), data.fixed(1), [*iter(lambda: (data.leb128(), data.leb128()), (0, 0))])
        for code in iter(data.leb128, 0)
    }


def entries(ptx: str) -> list[Entry]:
    """All of them, at any depth."""
    layouts, data = _layouts(_Section(ptx, "abbrev")), _Section(ptx, "info")
    end, found, parents = data.fixed(4) + 4, dict[int, Entry](), [Entry("")]
    data.seek(_HEADER_BYTES)
    while (offset := data.tell()) < end:
        if not (code := data.leb128()):
            parents.pop()
            continue
        tag, has_children, attributes = layouts[code]
        found[offset] = entry = Entry(_TAGS.get(tag, ""))
        for attribute, form in attributes:
            if form not in _FIXED_FORMS and form not in _OTHER_FORMS:
                raise RuntimeError(f"Cannot read the signatures of kernels from this NVRTC: DWARF form {form} is new.")
            value = data.fixed(_FIXED_FORMS[form]) if form in _FIXED_FORMS else _OTHER_FORMS[form](data)
            entry.attributes[_ATTRIBUTES.get(attribute, "")] = value
        parents[-1].children.append(entry)
        if has_children:
            parents.append(entry)
    for entry in found.values():
        entry.attributes.update({key: found[entry.attributes[key]] for key in _REFERENCES if key in entry.attributes})
    return [*found.values()]
