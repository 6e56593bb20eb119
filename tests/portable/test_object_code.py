"""Object code for machines other than this one: its format, its instructions, and that it needs nothing from outside.

A symbol from outside, such as `memcpy`, `floorf` or `__chkstk`, would end the process when the kernel is loaded.
"""

import re
import struct
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from bounds import CASES
from numpy._core._multiarray_umath import __cpu_features__

import kernfold as kf
from kernfold.backends.cpu import jit, printer
from kernfold.backends.cpu.target import host_target, target_for
from kernfold.lazy.catalogue import FUNCTIONS
from kernfold.runtime import cpu_launch, dispatch
from kernfold.schedule.body import body_of
from kernfold.schedule.cell_list.binning import Binning, Space
from kernfold.schedule.cell_list.search import Search
from kernfold.schedule.plan import Role, choose_plan
from kernfold.schedule.plan.pruning import pruning_plan
from kernfold.schedule.routines import routine_kernel

from . import objects
from .dense import assert_close, assert_smallest, clouds, dense_sqdist, lazy_sqdist, softmax
from .frames import assert_probes_each_page, spilling
from .recording import launches_of

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"
AVX2 = dict.fromkeys(["sse4.2", "avx2", "fma", "bmi2"], True)
AVX512 = AVX2 | dict.fromkeys(["avx512f", "avx512dq", "avx512bw", "avx512vl"], True)
TARGETS = {
    "macOS on Arm": target_for("arm64-apple-darwin23.0.0", "apple-m1", {}),
    "Windows on Arm": target_for("aarch64-pc-windows-msvc", "generic", {}),
    "Linux on Arm with SVE": target_for("aarch64-unknown-linux-gnu", "neoverse-v2", {"sve": True, "sve2": True}),
    "no AVX": target_for(LINUX, "nehalem", {"sse4.2": True}),
    "AVX turned off": target_for(WINDOWS, "skylake", {"sse4.2": True, "avx": False, "avx2": False, "fma": False}),
    "Windows with AVX-512": target_for(WINDOWS, "skylake-avx512", AVX512),
}
# What LLVM's loader resolves: UNSIGNED, SUBTRACTOR, BRANCH26, PAGE21, PAGEOFF12 and ADDEND.
MACH_O_RELOCATIONS = {0, 1, 2, 3, 4, 10}
AFTER_NEHALEM = re.compile(r"(andn|bextr|bls(i|msk|r)|bzhi|lzcnt|movbe|mulx|pdep|pext|rorx|s[ah][lr]x)[wlq]")


def _every_function(dtype):
    x, y = (each(points) for each, points in zip((kf.rows, kf.cols), clouds(5, 6, 1, dtype), strict=True))
    values = [
        getattr(kf, name)(*[x * y, y, x][: len(FUNCTIONS[name].manual.parameters) - len(options)], *options)
        for name, options in CASES
    ]
    return sum(value.astype(dtype) for value in values).sum(1)


def _conversions():
    x, y = clouds(5, 6, 1, np.float16)
    real = kf.rows(x) * kf.cols(y)
    whole = (99 * real).astype("int64")
    return (real.astype("float64").astype("float16") + whole // (whole + 1) % whole + whole**whole).sum(1)


def _scores(width=3):
    x, y = clouds(5, 200, width, np.float32)
    return -lazy_sqdist(x, y), y


JOBS = {
    "functions of float32": lambda: _every_function(np.float32),
    "functions of float64": lambda: _every_function(np.float64),
    "conversions": _conversions,
    "reductions": lambda: _scores()[0].reduce(["sum", "logsumexp", "argmin", "max"], axis=1),
    "a long list": lambda: _scores()[0].kmax(130, 1),
    "register blocks": lambda: _scores(80)[0].softmax(1) @ _scores(80)[1],
    "a large frame": lambda: spilling()[0].sum(1),
    "pruned": lambda: _scores()[0].exp().sum(1),
}


@cache
def _launch(job):
    return launches_of(JOBS[job])[0]


def source_of(job, target):
    """As that machine would plan a large call."""
    if job == "neighbour search":
        space, lanes = Space(3, True, True, True, True), target.unit.vector_bytes // 8
        return [
            printer.print_module([routine_kernel(routine, lanes)], target)
            for routine in (Binning(space, "float32", "int32"), Search(space, False, 2, "int32"))
        ]
    launch = _launch(job)
    if job == "pruned":
        plan = pruning_plan(body_of(launch.problem), target.unit, 1, 10**5, 10**5, 3)
        schedules = [plan.for_role(role) for role in Role]
    else:
        schedules = [choose_plan(launch.problem, launch.extent._replace(rows=5000, cols=5000), target.unit).schedule]
    return [cpu_launch.generate(launch.problem, schedule, target)[1] for schedule in schedules]


def _mnemonics(assembly):
    return set(re.findall(r"^\t([a-z][\w.]*)", assembly, re.MULTILINE))


@pytest.mark.parametrize("job", [*JOBS, "neighbour search"])
@pytest.mark.parametrize("machine", TARGETS)
def test_the_code_stands_alone_and_keeps_to_the_machine(machine, job):
    target = TARGETS[machine]
    for source in source_of(job, target):
        found, assembly = objects.read(jit.compile_object(source, target)), jit.assembly(source, target)
        entries = set(re.findall(r"^define (?!internal).*@(\w+)\(", source, re.MULTILINE))
        assert found.text and entries and not found.undefined
        assert found.machine == ("arm64" if "Arm" in machine else "x86_64")
        if "macOS" in machine:
            assert found.format == "Mach-O" and found.relocations <= MACH_O_RELOCATIONS
            assert {f"_{name}" for name in entries} <= found.defined
        else:
            assert found.format == "ELF" and entries <= found.defined
        if target.isa == "neon":
            assert not re.search(r"\b([xw]18|z\d+\.[bhsd])\b", assembly)
        elif target.isa == "sse":
            # Each mnemonic of AVX starts with a v.
            assert not [each for each in _mnemonics(assembly) if each.startswith("v")]
        if machine == "no AVX":
            assert not list(filter(AFTER_NEHALEM.fullmatch, _mnemonics(assembly)))
        if job == "a large frame":
            assert_probes_each_page(assembly)


def test_a_call_of_the_c_library_would_be_seen():
    source = "declare void @memcpy()\ndefine void @f() {\ncall void @memcpy()\nret void\n}"
    for machine, symbol in [("macOS on Arm", "_memcpy"), ("no AVX", "memcpy")]:
        target = TARGETS[machine]
        code = jit.compile_object(f'target triple = "{target.code_triple}"\n{source}', target)
        assert objects.read(code).undefined == {symbol}


def test_the_code_for_macos_multiplies_vectors():
    target = TARGETS["macOS on Arm"]
    text = objects.read(jit.compile_object(*source_of("reductions", target), target)).text
    # FMLA Vd.4S, Vn.4S, Vm.4S, whatever the three registers.
    assert sum(word & 0xFFE0FC00 == 0x4E20CC00 for (word,) in struct.iter_unpack("<I", text)) >= 8


def test_the_code_without_avx_multiplies_vectors():
    target = TARGETS["no AVX"]
    assert {"mulps", "subps"} <= _mnemonics(jit.assembly(*source_of("reductions", target), target))


@pytest.mark.parametrize("features", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_windows_differs_from_linux_only_in_its_entry(features):
    def parts(triple):
        target = target_for(triple, "x86-64", features)
        assembly = jit.assembly(*source_of("reductions", target), target)
        return [re.search(rf"^{name}:.*?^\.Lfunc_end", assembly, re.M | re.S)[0] for name in (r"fold\.task", "fold")]

    (task, entry), (same_task, other_entry) = parts(WINDOWS), parts(LINUX)
    assert task == same_task and "%xmm" not in other_entry
    # The caller may keep values in these, and passes the first argument in rcx.
    assert all(re.search(rf"movaps\s+%xmm{number}, ", entry) for number in range(6, 16))
    assert all(re.search(rf"pushq\s+%{name}", entry) for name in ("rsi", "rdi"))
    assert re.search(r"movq\s+%rcx, ", entry) and not re.search(r"-\d+\(%rsp\)", task + entry)


def test_a_processor_that_is_too_old_is_refused():
    with pytest.raises(RuntimeError, match=r"need x86-64 with SSE4\.2.*core2"):
        target_for(LINUX, "core2", {"sse4.2": False})


@pytest.mark.skipif(not __cpu_features__.get("ASIMDDP"), reason="needs Armv8.2")
@pytest.mark.parametrize("machine", ["macOS on Arm", "Windows on Arm"])
def test_an_arm_runs_the_code_of_other_systems(machine, monkeypatch):
    """They pass five integers alike, and LLVM loads any format anywhere."""
    target, formats, load = replace(TARGETS[machine], processor=host_target().processor), set(), jit.load
    monkeypatch.setattr(cpu_launch, "host_target", lambda: target)
    monkeypatch.setattr(jit, "load", lambda code, *more: (formats.add(objects.read(code).format), load(code, *more))[1])
    dispatch.launch_for.cache_clear()
    try:
        (x, y), (lazy, dense) = clouds(40, 200, 3, np.float32), spilling()
        assert_close((-lazy_sqdist(x, y)).softmax(1) @ y, softmax(-dense_sqdist(x, y), 1) @ y)
        assert_smallest(lazy_sqdist(x, y).kmin(5, 1), dense_sqdist(x, y))
        assert_close(lazy.sum(1), dense.sum(1))
    finally:
        dispatch.launch_for.cache_clear()
    assert formats == {"Mach-O" if "macOS" in machine else "ELF"}
