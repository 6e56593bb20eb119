"""Run a program with kernfold in the place of pykeops."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from kernfold.keops import install

USAGE = """usage: python -m kernfold.keops SCRIPT [ARGS ...]
       python -m kernfold.keops -m MODULE [ARGS ...]

Runs the program as Python would, with kernfold in the place of pykeops, also in the Python processes that it starts."""


def _run_script(path: str, main: ModuleType) -> None:
    if pkgutil.get_importer(path) is not None:
        # A folder or an archive.
        sys.path.insert(0, os.path.abspath(path))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.__file__ = os.path.abspath(path)
    main.__loader__ = loader = SourceFileLoader("__main__", main.__file__)
    exec(loader.source_to_code(loader.get_data(main.__file__), main.__file__), vars(main))


def run(args: list[str]) -> None:
    is_module = args[:1] == ["-m"]
    if args[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if len(args) <= is_module or args[is_module].startswith("-"):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    if not is_module and not os.path.exists(args[0]):
        print(f"Cannot run {args[0]!r}: there is no such file.", file=sys.stderr)
        sys.exit(2)
    install(children=True)
    if not is_module and not sys.flags.safe_path:
        del sys.path[0]
    # The program's module stays `__main__` to the end, for its threads, its exit handlers and its pickles.
    sys.modules["kernfold.keops.__main__"], main = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    sys.argv[:] = args[is_module:]
    if is_module:
        runpy._run_module_as_main(args[1])  # type: ignore[attr-defined]
    else:
        _run_script(args[0], main)


if __name__ == "__main__":
    run(sys.argv[1:])
