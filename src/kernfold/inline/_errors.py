"""Explain why a source did not compile."""

import re
from typing import Final

from kernfold.backends.cuda import headers, nvrtc, paths
from kernfold.inline._source import Program, located

_MOST_SHOWN: Final = 8
_MISSING: Final = re.compile(r'(?:cannot|could not) open source file "(.*?)"')
_IN_PTX: Final = re.compile(r"^ptxas .*?, line (\d+); (?:error|fatal) *: (.*)", re.MULTILINE)
_LOCATED: Final = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error", re.MULTILINE)
_DEVICE_CODE_ALONE: Final = "Leave out torch's headers and the host's functions: kernels are launched from Python."


class CompileError(RuntimeError):
    """A hand-written kernel did not compile. `log` holds all that the compiler said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def _with_source_lines(program: Program, architecture: int, log: str) -> str:
    """The assembler cites lines of the PTX, which the user has never seen."""
    if not _IN_PTX.search(log):
        return log
    ptx = (program.compile(architecture, "compute", ["-lineinfo"]).code or b"").decode(errors="replace")
    # Backslashes and bytes beyond ASCII are escaped as in C.
    files = {
        number: paths.decode(name.encode().decode("unicode_escape").encode("latin-1"))
        for number, name in re.findall(r'\.file\s+(\d+)\s+"((?:\\.|[^"\\])*)"', ptx)
    }
    known = {located(file): file for file in program.texts}

    def translated(error: re.Match[str]) -> str:
        before = "\n".join(ptx.split("\n")[: int(error[1])])
        for number, line in reversed(re.findall(r"\.loc\s+(\d+) (\d+)", before)):
            if file := known.get(located(files.get(number, ""))):
                shown = "".join(program.texts[file].split("\n")[int(line) - 1 : int(line)])
                return f"{file}({line}): error: {error[2]}\n  {shown}\n"
        return error[0]

    return _IN_PTX.sub(translated, program.compile(architecture, "sm", ["-lineinfo"]).log)


def _header_advice(name: str) -> str:
    if re.match(r"(torch|ATen|c10|pybind11)/", name):
        return _DEVICE_CODE_ALONE
    if re.match(r"cuda|crt/|nv/|cub/|cooperative_groups|mma\.h", name) and (command := headers.install_command()):
        return f"Some of NVIDIA's headers are not installed. Run: {command}"
    return "Name its folder in include_dirs=. For C++'s standard library, include <cuda/std/...>."


def _architecture_that_serves(program: Program, architecture: int, log: str) -> int | None:
    """The nearest newer one, or else an older one with instructions of its own."""
    newer = [each for each in nvrtc.architectures() if each > architecture]
    older = [each for each in nvrtc.architectures() if 90 <= each < architecture and "on .target" in log]
    # Most errors are the same for any GPU, which one more compilation shows.
    if newer and program.compile(newer[-1]).log == log:
        return None
    return next((each for each in (*newer, *older) if program.compile(each).code), None)


def explained(program: Program, architecture: int, log: str) -> CompileError:
    missing = _MISSING.search(log)
    other = None if missing else _architecture_that_serves(program, architecture, log)
    log = _with_source_lines(program, architecture, log)
    if other:
        first = next((each for each in _LOCATED.finditer(log) if each[1] in program.texts), None)
        what = f"Line {first[2]} of {first[1]}" if first else "This code"
        card = "a newer GPU" if other > architecture else "another GPU"
        return CompileError(f"{what} needs {card} than sm_{architecture}: it compiles for sm_{other}.", log)
    errors = [each for each in log.split("\n\n") if re.search(r"(error|fatal)[^\n:]*:", each)] or [log]
    shown = [f"The source does not compile for sm_{architecture}:", *errors[:_MOST_SHOWN]]
    if len(errors) > _MOST_SHOWN:
        shown.append(f"{len(errors) - _MOST_SHOWN} more are in the `log` of this exception.")
    if missing or "<<<" in log:
        shown.append(_header_advice(missing[1]) if missing else _DEVICE_CODE_ALONE)
    return CompileError("\n\n".join(shown), log)
