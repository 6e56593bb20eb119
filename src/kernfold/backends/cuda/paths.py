"""Paths as NVRTC spells them. On Windows it reads them in the system's code page, not as UTF-8."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable
from typing import Final

_LONGEST: Final = 32768
_INCLUDED: Final = re.compile(rb'^([ \t]*#[ \t]*include[ \t]*["<])([^">\n]*)', re.MULTILINE)

if sys.platform == "win32":

    def _converted(function: str, path: str) -> str:
        found = ctypes.create_unicode_buffer(_LONGEST)
        return found.value if getattr(ctypes.windll.kernel32, function)(path, found, _LONGEST) else path

    def encode(path: str) -> bytes:
        """The short name is in ASCII, but not every volume keeps one."""
        try:
            return (path if path.isascii() else _converted("GetShortPathNameW", path)).encode("mbcs")
        except UnicodeEncodeError:
            raise ValueError(
                f"NVRTC cannot open {path}: the system's code page lacks some of its letters, and it has no short "
                "name. Move it to a path in ASCII, or give it one with subst or mklink /J."
            ) from None

    def decode(spelled: bytes) -> str:
        return _converted("GetLongPathNameW", spelled.decode("mbcs", "replace"))

else:
    encode, decode = os.fsencode, os.fsdecode


def encode_source(source: str) -> bytes:
    """In UTF-8, but for the files that it includes."""
    if source.isascii():
        return source.encode()
    return _INCLUDED.sub(lambda line: line[1] + encode(line[2].decode()), source.encode())


def restored(log: bytes, paths: Iterable[str]) -> str:
    """The compiler's messages, with these paths as the user wrote them."""
    for path in sorted(paths, key=len, reverse=True):
        log = log.replace(encode(path), os.fsencode(path))
    return log.decode(errors="replace")
