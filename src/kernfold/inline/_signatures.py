"""The kernels of a program with their parameters, as the compiler saw them: after macros, typedefs and templates."""

import math
import re
from typing import Final, NamedTuple

import numpy as np

from kernfold.inline._dwarf import Entry

_ENCODINGS: Final = {2: ("bool",), 4: ("float{}",), 5: ("int{}",), 6: ("int{}",), 7: ("uint{}",), 8: ("uint{}",)}
_EITHER_SIGN: Final = ("int{}", "uint{}")
_SMALL_FLOATS: Final = {
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    **{f"__nv_fp8{count}_e4m3": "float8_e4m3fn" for count in ("", "x2", "x4")},
    **{f"__nv_fp8{count}_e5m2": "float8_e5m2" for count in ("", "x2", "x4")},
}
_LANES: Final = {"char": "int8", "short": "int16", "int": "int32", "longlong": "int64", "float": "float32"}
_VECTOR: Final = re.compile(r"(u?)(char|short|int|longlong|float|double)([1-4])")
_NVIDIAS: Final = re.compile(r"_ZZ?N(\d+_INTERNAL_\w+?)?(4cuda|3cub|6thrust|18cooperative_groups|2nv)L?\d")


class Layout(NamedTuple):
    """A type as so many scalars, of one of `dtypes`. They are empty if it mixes several; the size is 0 if unknown."""

    size: int
    dtypes: tuple[str, ...] = ()
    scalars: int = 1


class Parameter(NamedTuple):
    """`layout` is that of what it points to, if it is a pointer."""

    name: str
    spelling: str
    is_pointer: bool
    layout: Layout

    def __str__(self) -> str:
        return f"{self.spelling} {self.name}".strip()


class Signature(NamedTuple):
    """`name` has the namespaces and the template arguments."""

    name: str
    symbol: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


def _spelling(entry: Entry | None) -> str:
    if entry is None or entry.get("name"):
        return str(entry.get("name")) if entry else "void"
    inner = _spelling(entry.get("type")) if entry.get("type") or entry.tag == "pointer" else entry.tag
    if entry.tag == "const" and not inner.endswith("*"):
        return f"const {inner}"
    return inner + {"pointer": "*", "array": "[]"}.get(entry.tag, "")


def _plain(entry: Entry | None) -> Entry:
    """Without typedefs and qualifiers."""
    while entry and entry.tag in ("typedef", "const", "") and entry.get("type"):
        entry = entry.get("type")
    return entry or Entry("")


def _layout(entry: Entry | None) -> Layout:
    entry = _plain(entry)
    size, name = entry.get("size", 0), entry.get("name")
    if entry.tag == "pointer":
        return Layout(8, ("int64", "uint64"))
    if entry.tag == "array":
        each = _layout(entry.get("type"))
        count = math.prod(bound.get("count", bound.get("last", -1) + 1) for bound in entry.all("range"))
        return Layout(count * each.size, each.dtypes, count * each.scalars)
    if size and name in _SMALL_FLOATS:
        return Layout(size, (_SMALL_FLOATS[name],), size if "fp8" in name else 1)
    if entry.tag in ("base", "enum"):
        # Plain char holds bytes, and DWARF 2 does not give the sign of an enum.
        kinds = _EITHER_SIGN if entry.tag == "enum" or name == "char" else _ENCODINGS.get(entry.get("encoding"), ())
        return Layout(size, tuple(kind.format(8 * size) for kind in kinds) if size <= 8 else ())
    if not size and (vector := _VECTOR.fullmatch(name or "")):
        # The compiler does not describe a struct whose members the source never reads.
        dtype, count = vector[1] + _LANES.get(vector[2], "float64"), int(vector[3])
        return Layout(count * np.dtype(dtype).itemsize, (dtype,), count)
    members = [each for each in entry.all("member") if each.get("offset") is not None]
    parts = [_layout(each.get("type")) for each in members if not each.get("bits")]
    if entry.tag != "struct" or len(parts) < len(members) or len({part.dtypes for part in parts}) != 1:
        return Layout(size)
    # Padding counts as scalars.
    return Layout(size, parts[0].dtypes, size * parts[0].scalars // parts[0].size) if parts[0].size else Layout(size)


def _parameter(entry: Entry) -> Parameter:
    kind = _plain(entry.get("type"))
    is_pointer = kind.tag == "pointer"
    layout = _layout(kind.get("type") if is_pointer else kind)
    return Parameter(entry.get("name", ""), _spelling(entry.get("type")), is_pointer, layout)


def _namespaces(symbol: str) -> list[str]:
    """A mangled name starts with them, each after its length."""
    names, rest = [], symbol[3:] if symbol.startswith("_ZN") else ""
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return [name for name in names[:-1] if not name.startswith(("_GLOBAL__N", "_INTERNAL_"))]


def signatures(ptx: str, entries: list[Entry]) -> list[Signature]:
    functions = {entry.get("symbol", entry.get("name")): entry for entry in entries if entry.tag == "function"}
    found = []
    for symbol, declarations in re.findall(r"^[.\w ]*\.entry\s+([^\s(]+)\s*\((.*?)\)", ptx, re.DOTALL | re.MULTILINE):
        function = functions.get(symbol, Entry("", {"name": symbol}))
        name = "::".join([*_namespaces(symbol), function.get("name")])
        parameters = tuple(map(_parameter, function.all("parameter")))
        declared = re.findall(r"\.param.*?\.[bfsu](\d+)[^,\[]*(?:\[(\d+)\])?", declarations)
        # The driver reads this many bytes of each, whatever we believe.
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        if sizes != [8 if each.is_pointer else each.layout.size for each in parameters]:
            raise RuntimeError(f"The compiler gives {name} parameters of {sizes} bytes, but describes others.")
        found.append(Signature(name, symbol, parameters))
    return found


def _is_constant(entry: Entry | None) -> bool:
    while entry and entry.tag in ("typedef", "array", ""):
        entry = entry.get("type")
    return entry is not None and entry.tag == "const"


def has_variables(ptx: str, entries: list[Entry]) -> bool:
    """Whether the user has `__device__` or static variables that kernels can change."""
    types = {each.get("symbol"): each.get("type") for each in entries if each.tag == "variable"}
    symbols = re.findall(r"^[.\w ]*\.global .*?([\w$]+)\s*[\[=;]", ptx, re.MULTILINE)
    # The others are the compiler's own, such as strings.
    named = [symbol for symbol in symbols if symbol in types or symbol.startswith("_ZZ")]
    return any(not _is_constant(types.get(each)) and not _NVIDIAS.match(each) for each in named)
