"""What is compiled: the user's text with its options, and the headers that it may read."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.backends.cuda import headers, nvrtc
from kernfold.inline._prelude import C_HEADERS, prelude

_NAME: Final = "source.cu"
_COMMENT: Final = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_INCLUDE: Final = re.compile(r"""(?:#\s*include|__has_include\s*\()\s*(?:[<"](.*?)[>"]|\w)""")
# These would bypass the cache's key, or leave no machine code.
_REFUSED: Final = {
    "-I|-?-include-path": "Use include_dirs= in its place.",
    "-?-(pre-)?include": "Use an #include line in its place.",
    "-?-(arch|gpu-arch|gencode)": "Use arch= in its place.",
    "-?-(dlto|dlink|optix|dc$|device-c$|(rdc|relocatable-device-code)=true)": "Sources are not linked.",
}


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or " ", re.sub(r"\\\r?\n", "", text))


def strings(values: Any, option: str) -> tuple[str, ...]:
    """One or several, of which paths become text."""
    given = [*values] if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise TypeError(f"{option} must be a list of strings, not {values!r}.")
    return tuple(map(os.fspath, given))


def located(path: str) -> str:
    """The links to its folder are followed, as the compiler does before a `..`."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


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
            text, file = source.removeprefix("\ufeff"), _NAME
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
            for pattern, remedy in _REFUSED.items():
                if re.match(pattern, option.strip()):
                    raise ValueError(f"Cannot take the option {option!r}. {remedy}")


class Program:
    """A source with all that it reads. `key` names that, or is None if a macro names a header."""

    def __init__(self, source: Source) -> None:
        self.source, self.texts = source, {source.file: source.text}
        included, self.code = self._read_headers()
        system = headers.folders() if included - C_HEADERS.keys() else {}
        self._headers = [("kernfold.h", prelude(self.code, source.defines)), *C_HEADERS.items()]
        self._options = [
            "--pre-include=kernfold.h",
            # The symbols of an unnamed namespace would differ in each compilation.
            "--frandom-seed=0",
            # Otherwise NVRTC refuses each declaration of a host function, such as those in cuda.h.
            *([] if any("default-" in each for each in source.options) else ["-default-device"]),
            *([] if any(re.match("-?-std", each) for each in source.options) else ["--std=c++17"]),
            *(["-DNDEBUG=1"] if "NDEBUG" in source.defines else []),
            *(f"-I{folder}" for folder in (*source.include_dirs, *system)),
            *source.options,
        ]
        known = (nvrtc.version(), self._options, self._headers, self.texts, system, source.templates)
        self.key = None if "" in included else hashlib.sha256(ascii(known).encode()).hexdigest()

    def _read_headers(self) -> tuple[set[str], str]:
        """Read every file of the user's that an #include could mean. Returns the names included, and all the code."""
        included, codes, pending = set[str](), list[str](), [self.source.file]
        for file in pending:
            codes.append(without_comments(self.texts[file]))
            for name in _INCLUDE.findall(codes[-1]):
                included.add(name)
                for folder in (os.path.dirname(file), *self.source.include_dirs):
                    path = located(os.path.join(folder, name))
                    if path not in self.texts and os.path.isfile(path):
                        self.texts[path] = Path(path).read_text("utf-8", "surrogateescape")
                        pending.append(path)
        return included, "\n".join(codes)

    def compile(self, architecture: int, kind: str = "sm", options: Sequence[str] = ()) -> nvrtc.Compiled:
        """`kind` is "sm" for a cubin and "compute" for PTX. All instructions of that very chip are allowed."""
        target, source = f"{kind}_{architecture}{'a' * (architecture >= 90)}", self.source
        # Optimised code has no parameters left to describe.
        own = [each for each in self._options if not ("-G" in options and re.match("-?-dopt", each))]
        flags = [*own, *(each for each in options if each not in own)]
        return nvrtc.compile_program(source.text, target, flags, source.file, self._headers, source.templates)
