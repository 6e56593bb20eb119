"""A GPU on the host, for the logic of kernels that need tensor cores. It needs g++ and x86-64, and is very slow."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from kernfold.backends.cuda import driver, intrinsics, printer
from kernfold.runtime import cuda_launch

IS_AVAILABLE = bool(shutil.which("g++")) and platform.machine() == "x86_64"
_HEADER = Path(__file__).with_name("machine.h")
_RUN = "static void run_kernel() { ((void (*)(Arguments))kernel)(*(const Arguments*)parameter); }"
_GUARD = 64


def _intrinsic(which):
    """The header has most."""
    if isinstance(which, str):
        return intrinsics.INTRINSICS[which] if which in ("from_lane", "lowest_bit") else ""
    each, products = which.columns // 2, [(at, offset) for at, own in enumerate(which.offsets) for offset in own]
    calls = "".join(
        f"warpgroup_product({which.kind == 'bfloat16':d}, start + {offset}, {each // 4}, "
        f"rows + {4 * at}, d.at + {chain * each});"
        for at, (chain, offset) in enumerate(products)
    )
    return (
        f"template <class... T> auto {intrinsics.name_of(which)}(unsigned char* start, T... words) {{"
        f"int rows[] = {{words...}}; Group<float, {each * len(which.offsets)}> d = {{}}; {calls} return d; }}"
    )


def _for_the_host(source):
    def call(match):
        arguments = ", ".join(re.findall(r'"f"\(((?:[^()]|\([^()]*\))*)\)', match[3]))
        return f"{match[2]} = {match[1].replace('.', '_')}({arguments});"

    source = re.sub(r'asm\("([\w.]+) [^"]*" : "=f"\((\w+)\) : (.*)\);', call, source)
    return "\n".join(
        [_HEADER.read_text(), re.sub(r"extern __shared__.*", "", source.replace(intrinsics.GROUP, "")), _RUN]
    )


class Device(AbstractContextManager):
    """As `driver.Device`. Memory starts as NaN, and is checked for writes past its end."""

    architecture, multiprocessors, memory_bytes = 90, 2, 1 << 40

    def __init__(self, folder):
        self._folder, self._memory = Path(folder), {}

    def __exit__(self, *exception):
        return None

    def compiled(self, kernel, device):
        assert kernel.shared_bytes <= 99 << 10
        source = _for_the_host(printer.print_module([kernel]))
        path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            flags = ["-O1", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]
            # Another worker may be building the same.
            own = path.with_suffix(f".{os.getpid()}")
            subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", own], input=source, text=True, check=True)
            own.replace(path)
        library = ctypes.CDLL(path)
        return library.launch, getattr(library, kernel.name)

    def launch(self, function, blocks, threads, stream, parameter, shared=0):
        launch, kernel = function
        assert launch(kernel, blocks, threads, shared, parameter) == 0

    def allocate(self, size):
        block = np.full(size + _GUARD, 255, np.uint8)
        self._memory[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        assert (self._memory.pop(address)[-_GUARD:] == 255).all()

    def upload(self, address, source, size, stream):
        ctypes.memmove(address, source, size)

    download = upload

    def stand_in(self, monkeypatch):
        monkeypatch.setattr(driver, "device", lambda ordinal: self)
        monkeypatch.setattr(cuda_launch, "_compiled", self.compiled)
        monkeypatch.setattr(intrinsics, "source_of", _intrinsic)
