"""Compiled kernels on disk. An entry is a checksum followed by machine code; the cache can be deleted at any time."""

import hashlib
import logging
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import platformdirs

logger = logging.getLogger("kernfold")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_chosen_folder: Path | None = None


def get_cache_dir() -> Path:
    """The folder in which compiled kernels are kept."""
    chosen = _chosen_folder or os.environ.get("KERNFOLD_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("kernfold", appauthor=False)


def set_cache_dir(path: str | os.PathLike[str] | None) -> None:
    """Keep kernels in `path` from now on. None restores the default."""
    global _chosen_folder  # noqa: PLW0603
    _chosen_folder = None if path is None else Path(path).expanduser().absolute()


@contextmanager
def _unless_in_use(path: Path) -> Iterator[None]:
    """Windows neither replaces nor deletes a file that is open, as an entry is while another process reads it."""
    try:
        yield
    except PermissionError:
        if not (sys.platform == "win32" and path.is_file()):
            raise
        logger.debug("%s is in use, and stays", path.name)


def clear_cache() -> None:
    """Delete the kernels in the cache folder, and nothing else there. Those that are loaded stay in use."""
    for path in get_cache_dir().glob("*.kernel"):
        if _ENTRY.fullmatch(path.name):
            with _unless_in_use(path):
                path.unlink(missing_ok=True)


@cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("Kernels are not cached in %s: %s. Set KERNFOLD_CACHE_DIR to a folder of your own.", folder, reason)


def folder_fault(folder: Path) -> str | None:
    """Create the folder if need be, and say why it cannot be used, if so."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return error.strerror or str(error)
    # Entries are executed, so nobody else may be able to plant one.
    if sys.platform != "win32" and (status.st_uid not in (0, os.getuid()) or status.st_mode & stat.S_IWOTH):
        return "other users can write to it"
    return None


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write(path: Path, code: bytes) -> None:
    # Not tempfile: on Windows it takes a refusal for a clash of names, and tries 2 billion more.
    temporary = path.with_name(f"{os.urandom(16).hex()}.partial")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(_checksum(path.name, code) + code)
        with _unless_in_use(path):
            os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def compiled(source: str, toolchain: str, compile_source: Callable[[], bytes]) -> bytes:
    """The machine code of `source`. `toolchain` names all else that it depends on: compiler, options and target."""
    folder = get_cache_dir()
    if fault := folder_fault(folder):
        _warn_once(folder, fault)
        return compile_source()
    path = folder / (hashlib.sha256(f"{toolchain}\0{source}".encode()).hexdigest() + ".kernel")
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path.name, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    logger.debug("Compiling %s", path.name)
    code = compile_source()
    try:
        _write(path, code)
    except OSError as error:
        _warn_once(folder, error.strerror or str(error))
    return code
