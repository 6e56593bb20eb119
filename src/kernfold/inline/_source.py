"""What is compiled: the user's text with its options, and the headers that it may read."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.backends.cuda import headers, nvrtc

_NAME: Final = "source.cu"
_INCLUDE: Final = re.compile(r"""(?:^[ \t]*#\s*include|__has_include\s*\()\s*(?:[<"](.*?)[>"]|\w)""", re.MULTILINE)
_OWN_INTEGERS: Final = re.compile(r"\btypedef\b[\w\s:]*\b(u?int\w+_t)\s*;|\busing\s+(u?int\w+_t)\s*=")
# These would bypass the cache's key.
_KEYWORDS: Final = {
    "-I|-?-include-path": "include_dirs=",
    "-?-(pre-)?include": "an #include line",
    "-?-(arch|gpu-arch|gencode)": "arch=",
}

_WIDTHS: Final = {8: "char", 16: "short", 32: "int", 64: "long long", "ptr": "long long"}
_INTEGERS: Final = {
    f"{prefix}int{bits}_t": f"{'un' * len(prefix)}signed {kind}"
    for bits, kind in _WIDTHS.items()
    for prefix in ("", "u")
}
_CONSTANTS: Final = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "M_PI": "3.14159265358979323846",
    **{
        f"{prefix}_{name}": float(getattr(np.finfo(dtype), attribute)).hex() + suffix
        for prefix, dtype, suffix in (("FLT", "f4", "f"), ("DBL", "f8", ""))
        for name, attribute in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
    },
    **{
        name: value
        for prefix, top in (("INT", "0x7fffffff"), ("INT32", "0x7fffffff"), ("INT64", "0x7fffffffffffffffLL"))
        for name, value in ((f"{prefix}_MAX", top), (f"{prefix}_MIN", f"(-{top} - 1)"))
    },
}
# Both compilations must see the same code, though one is for debugging. Warning 177 calls a static kernel unused, and
# 47 comes when NVIDIA's C++ library defines these macros again.
_PRELUDE: Final = "#undef __CUDACC_DEBUG__\n#pragma nv_diag_suppress 47, 177\n" + "".join(
    f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in _CONSTANTS.items()
)
# NVRTC has no C library, but knows the functions of these headers that work on a GPU.
_C_HEADERS: Final = {
    spelling: ""
    for name in ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
    for spelling in (f"{name}.h", f"c{name}")
}


def strings(values: Any, option: str) -> tuple[str, ...]:
    """One or several, of which paths become text."""
    given = [*values] if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise TypeError(f"{option} must be a list of strings, not {values!r}.")
    return tuple(map(os.fspath, given))


def literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


class Source(NamedTuple):
    text: str
    file: str
    defines: dict[str, str]
    include_dirs: tuple[str, ...]
    options: tuple[str, ...]
    templates: tuple[str, ...]

    @classmethod
    def of(cls, source: Any, defines: Any, include_dirs: Any, options: Any, templates: Any) -> "Source":
        folders = tuple(map(os.path.abspath, strings(include_dirs, "include_dirs")))
        if isinstance(source, os.PathLike):
            path = Path(source).absolute()
            text, file, folders = path.read_text("utf-8-sig", "replace"), str(path), (str(path.parent), *folders)
        elif isinstance(source, str):
            text, file = source, _NAME
        else:
            raise TypeError(f"source must be CUDA C++ as a string, or a Path, not {type(source).__name__}.")
        if re.fullmatch(r"[^\n;{#]*\.cuh?", text):
            raise ValueError(f"A string is taken as source code. To read a file, pass Path({text!r}).")
        if not isinstance(defines, Mapping) or not all(re.fullmatch(r"\w+(\(.*\))?", str(name)) for name in defines):
            raise TypeError(f"defines must map names of macros to values, as in {{'TILE': 32}}, not {defines!r}.")
        macros = {name: "1" if value is None else literal(value).replace("\n", " ") for name, value in defines.items()}
        found = cls(text, file, macros, folders, strings(options, "options"), strings(templates, "templates"))
        found._check()
        return found

    def _check(self) -> None:
        if any("\0" in each for each in (self.text, *self.defines.values(), *self.options, *self.templates)):
            raise ValueError("The source or an option holds a NUL character, at which the compiler would stop reading.")
        for folder in self.include_dirs:
            if not os.path.isdir(folder):
                raise ValueError(f"include_dirs names {folder}, which is not a folder.")
        for option in self.options:
            for pattern, remedy in _KEYWORDS.items():
                if re.match(pattern, option.strip()):
                    raise ValueError(f"Use {remedy} in place of the option {option!r}.")


class Program:
    """A source with all that it reads. `key` names that, or is None if a macro names a header."""

    def __init__(self, source: Source) -> None:
        self.source, self.texts = source, {source.file: source.text}
        included = self._read_headers()
        system = headers.folders() if included - _C_HEADERS.keys() else {}
        own = {name for text in self.texts.values() for pair in _OWN_INTEGERS.findall(text) for name in pair}
        integers = "".join(f"typedef {kind} {name};" for name, kind in _INTEGERS.items() if name not in own)
        self._headers = [("kernfold.h", _PRELUDE + integers), *_C_HEADERS.items()]
        self._options = [
            "--pre-include=kernfold.h",
            # The symbols of an unnamed namespace would differ in each compilation.
            "--frandom-seed=0",
            # Otherwise NVRTC refuses each declaration of a host function, such as those in cuda.h.
            *([] if any("default-" in each for each in source.options) else ["-default-device"]),
            *([] if any(re.match("-?-std", each) for each in source.options) else ["--std=c++17"]),
            *(f"-D{name}={value}" for name, value in source.defines.items()),
            *(f"-I{folder}" for folder in (*source.include_dirs, *system)),
            *source.options,
        ]
        known = (nvrtc.version(), self._options, self._headers, self.texts, system, source.templates)
        self.key = None if "" in included else hashlib.sha256(ascii(known).encode()).hexdigest()

    def _read_headers(self) -> set[str]:
        """Read every file of the user's that an #include could mean, and return the names that they give."""
        included, pending = set[str](), [self.source.file]
        for file in pending:
            for name in _INCLUDE.findall(self.texts[file]):
                included.add(name)
                for folder in (os.path.dirname(file), *self.source.include_dirs):
                    path = os.path.abspath(os.path.join(folder, name))
                    if path not in self.texts and os.path.isfile(path):
                        self.texts[path] = Path(path).read_text("utf-8", "surrogateescape")
                        pending.append(path)
        return included

    def compile(self, architecture: int, kind: str = "sm", options: Sequence[str] = ()) -> nvrtc.Compiled:
        """`kind` is "sm" for a cubin and "compute" for PTX. All instructions of that very chip are allowed."""
        target, source = f"{kind}_{architecture}{'a' * (architecture >= 90)}", self.source
        flags = [*self._options, *(each for each in options if each not in self._options)]
        return nvrtc.compile_program(source.text, target, flags, source.file, self._headers, source.templates)
