"""The generated code: CUDA compiles with no GPU present, and every back end takes its fast path."""

import itertools
import os
import platform
import re
import sys
from dataclasses import replace

import pytest
import torch
from pair_cases import CASES, M, N
from programs import ELEMENTWISE
from support import clouds, lazy_sqdist, run_python

import kernfold as kf
from kernfold.backends.cpu import jit
from kernfold.backends.cpu.target import CpuTarget, host_target
from kernfold.backends.cuda import nvrtc, printer
from kernfold.runtime import cpu_launch, cuda_launch
from kernfold.schedule.body import body_of
from kernfold.schedule.cell_list.binning import Binning, Lining, Space
from kernfold.schedule.cell_list.grid import Gridding
from kernfold.schedule.cell_list.neighbourhoods import Grouping, Linking
from kernfold.schedule.cell_list.search import Search
from kernfold.schedule.counting_sort import Ranking
from kernfold.schedule.ir import statements
from kernfold.schedule.plan import Multiprocessors, Role, choose_plan, gpu_schedules, tensor_cores
from kernfold.schedule.plan.gpu import core_obstacle
from kernfold.schedule.plan.pair_sets import gpu_list_schedule, gpu_range_schedules
from kernfold.schedule.plan.pruning import pruning_plan
from kernfold.schedule.routines import routine_kernel

H100 = Multiprocessors(132)
ARCHITECTURES = (75, 80, 90)
TARGETS = {
    "avx512": CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v4", "", "avx512"),
    "avx2": CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v3", "", "avx2"),
    "sse": CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v2", "", "sse"),
    "neon": CpuTarget("aarch64-unknown-linux-gnu", "generic", "", "neon"),
}
REDUCTIONS = {
    "sum": lambda s, v: s.exp() @ v,
    "compensated sum": lambda s, v: s.exp().sum(1, compensated=True),
    "logsumexp": lambda s, v: s.logsumexp(1),
    "softmax": lambda s, v: s.softmax(1) @ v,
    "softmax of values for each pair": lambda s, v: (s.softmax(1) * s.sin()).sum(1),
    "min": lambda s, v: s.min(1),
    "max": lambda s, v: s.max(1),
    "argmin": lambda s, v: s.argmin(1),
    "argmax": lambda s, v: s.argmax(1),
    "kmin in registers": lambda s, v: s.kmin(3, 1)[0],
    "kmin in memory": lambda s, v: s.kmin(40, 1)[0],
    "kmax by sorting": lambda s, v: s.kmax(130, 1)[0],
    "prod": lambda s, v: s.prod(1),
    "complex prod": lambda s, v: (1j * s).exp().prod(1).real,
    "weighted logsumexp": lambda s, v: s.logsumexp(1, weights=kf.cols(v[:, 0])),
    "wide": lambda s, v: (s[..., None] * kf.rows(v[:5].expand(5, 70))).sin().softmax(-1).sum(1),
    "dense": lambda s, v: s.dense(),
}
needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC does not exist for macOS")


def _reduce(name, launches, *, grad=False, dtype=torch.float32, width=3):
    """The launches of a small reduction, and of its gradient."""
    x, y = clouds(5, 130, width, dtype=dtype, grad=grad)
    result = REDUCTIONS[name](-lazy_sqdist(x, y) / 0.5, y[:, :1])
    if result.requires_grad:
        result.sum().backward()
    return list(launches)


def _schedule(launch, machine, rows, cols):
    return choose_plan(launch.problem, launch.extent._replace(rows=rows, cols=cols), machine).schedule


def _compile_for_cuda(problem, schedule, architectures):
    source = cuda_launch.generate(problem, schedule)[1]
    for architecture in architectures:
        assert nvrtc.compile_cubin(source, architecture).startswith(b"\x7fELF")


@needs_nvrtc
def test_the_forms_of_a_gaussian_fit_shared_memory(launches):
    """The one coordinate of a column is centred anew for each of the four of a row."""
    x, y = clouds(5, 6, 4, dtype=torch.float32)
    (-lazy_sqdist(x, y[:, :1])).exp() @ y[:, :2]
    schedule = _schedule(launches[0], H100, 10**6, 10**6)
    assert schedule.prescaled
    _compile_for_cuda(launches[0].problem, replace(schedule, chunk=1), (90,))


@needs_nvrtc
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_cuda_compiles_every_op(name, dtype, launches):
    x, y = clouds(5, 6, 1, dtype=dtype, grad=True)
    ELEMENTWISE[name](kf.rows(x), kf.cols(y)).sum(1).sum().backward()
    for launch, architectures in zip(launches, [ARCHITECTURES, (80,), (90,)], strict=False):
        _compile_for_cuda(launch.problem, replace(_schedule(launch, H100, 5, 6), chunk=1), architectures)


@needs_nvrtc
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_cuda_compiles_every_reduction_on_every_schedule(name, dtype, launches):
    forward, *backward = _reduce(name, launches, grad=True, dtype=dtype)
    schedules = list(gpu_schedules(body_of(forward.problem)))
    architectures = itertools.cycle(ARCHITECTURES)
    for schedule, split in itertools.product(schedules, (False, True)):
        _compile_for_cuda(forward.problem, replace(schedule, split=split), [next(architectures)])
    unusual = replace(schedules[-1], tile=0, split=True, batch_rank=3, index_dtype="int64")
    _compile_for_cuda(forward.problem, unusual, [next(architectures)])
    for launch in backward:
        _compile_for_cuda(launch.problem, _schedule(launch, H100, 5, 50), [next(architectures)])


def test_only_small_calls_on_a_gpu_go_without_unrolling(launches):
    (launch,) = _reduce("sum", launches)
    assert _schedule(launch, H100, 300, 300).chunk == 2
    for rows, cols in [(1000, 1000), (10_000, 10_000), (8, 10**7), (10**7, 32)]:
        assert _schedule(launch, H100, rows, cols).chunk >= 8


@needs_nvrtc
def test_cuda_compiles_the_unshifted_log_sum_exp(dtype, launches):
    (launch,) = _reduce("logsumexp", launches, dtype=dtype)
    schedule = _schedule(launch, H100, 10**6, 10**6)
    assert schedule.unshifted and schedule.prescaled
    _compile_for_cuda(launch.problem, schedule, ARCHITECTURES[dtype == torch.float32 :: 2])


@pytest.mark.parametrize(
    ("architecture", "columns", "resident"),
    [(90, 12, None), (90, 14, 3), (90, 32, 3), (90, 64, 2), (80, 16, None), (80, 32, 3)],
)
def test_a_product_with_enough_columns_is_planned_on_the_tensor_cores(architecture, columns, resident, launches):
    x, y = clouds(5, 130, dtype=torch.float32)
    (-lazy_sqdist(x, y) / 0.5).exp() @ torch.ones(130, columns)
    (launch,) = launches
    sizes = launch.problem, launch.extent._replace(rows=10**5, cols=10**5), Multiprocessors(132, architecture)
    assert tensor_cores.obstacle(*sizes) == ("" if resident else "too little of the work is in matrix products")
    assert not resident or tensor_cores.dense_plan(*sizes, False).schedule.cores.resident == resident


@needs_nvrtc
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["sum", "softmax", "kmin in memory"])
def test_cuda_compiles_for_the_tensor_cores(name, architecture, dtype, launches):
    x, y = clouds(5, 130, 20, dtype=dtype, grad=True)
    REDUCTIONS[name](-lazy_sqdist(x, y) / 0.5, y).sum().backward()
    instruction = "wgmma." if architecture == 90 and dtype == torch.float32 else "mma.sync"
    for launch in launches[: 2 if name == "sum" else 1]:
        extent, machine = launch.extent._replace(rows=10**5, cols=10**5), Multiprocessors(132, architecture)
        assert not core_obstacle(body_of(launch.problem), machine, extent, None)
        assert "sm_80" in core_obstacle(body_of(launch.problem), Multiprocessors(40, 75), extent, None)
        assert "too small" in core_obstacle(body_of(launch.problem), machine, launch.extent, None)
        schedule = tensor_cores.dense_plan(launch.problem, extent, machine, False).schedule
        source = cuda_launch.generate(launch.problem, schedule)[1]
        assert instruction in source and "cp.async" in source
        assert nvrtc.compile_cubin(source, architecture).startswith(b"\x7fELF")


def _pruned_schedules(launch, machine, rows):
    """Those of the probe, the sort and the fold."""
    plan = pruning_plan(body_of(launch.problem), machine, 1, rows, rows, 3)
    return [plan.for_role(role) for role in Role]


@needs_nvrtc
@pytest.mark.parametrize("name", [name for name in REDUCTIONS if name not in ("prod", "complex prod", "wide", "dense")])
def test_cuda_compiles_every_pruned_reduction(name, dtype, launches):
    forward, *backward = _reduce(name, launches, grad=True, dtype=dtype)
    architectures, is_single = itertools.cycle(ARCHITECTURES), dtype == torch.float32
    for schedule in _pruned_schedules(forward, H100, 10**7):
        tiling = replace(schedule.tiling, segmented=not is_single, sorted_rows=not is_single, sorted_cols=not is_single)
        _compile_for_cuda(
            forward.problem, replace(schedule, tiling=tiling, gate=is_single or None), [next(architectures)]
        )
    # The indices of a long list are a wide value.
    for launch in backward[-1:] * (name != "kmax by sorting"):
        _compile_for_cuda(launch.problem, _pruned_schedules(launch, H100, 10**5)[-1], [next(architectures)])


@pytest.mark.parametrize("isa", TARGETS)
def test_every_instruction_set_compiles_a_pruned_call(isa, launches):
    (launch,), target = _reduce("softmax", launches), TARGETS[isa]
    for schedule in _pruned_schedules(launch, target.unit, 10**5):
        assert jit.compile_object(cpu_launch.generate(launch.problem, schedule, target)[1], target)


@pytest.mark.parametrize("isa", TARGETS)
def test_every_instruction_set_compiles_register_blocks(isa, launches):
    x, y = clouds(5, 6, 40, dtype=torch.float32)
    lazy_sqdist(x, y).softmax(1) @ y
    (launch,), target = launches, TARGETS[isa]
    schedule = _schedule(launch, target.unit, 10**4, 10**4)
    assert schedule.registers and schedule.rows_per_lane > 1
    assert jit.compile_object(cpu_launch.generate(launch.problem, schedule, target)[1], target)


def _pair_schedules(launch):
    body, walk = body_of(launch.problem), launch.plan.schedule.walk
    return [gpu_list_schedule(body, walk)] if walk.by_lists else list(gpu_range_schedules(body, walk))


@needs_nvrtc
@pytest.mark.parametrize("case", [pytest.param("unsorted segments", marks=pytest.mark.full), "band", "edges"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_cuda_compiles_every_reduction_on_every_form_of_pair_set(name, case, launches):
    x, y = clouds(M, N, 4, dtype=torch.float32, grad=True)
    scores = -lazy_sqdist(x, y).on(CASES[case]("cpu").pairs) / 0.5
    result = (
        REDUCTIONS[name](scores, y[:, :1]) if name != "wide" else (scores[..., None] * kf.cols(y.repeat(1, 18))).sum(1)
    )
    if result.requires_grad:
        result.sum().backward()
    for number, launch in enumerate([launches[0], launches[-1]]):
        schedule = replace(_pair_schedules(launch)[-number], split=not number, index_dtype=("int32", "int64")[number])
        _compile_for_cuda(launch.problem, schedule, [ARCHITECTURES[(len(name) + number) % 3]])


@needs_nvrtc
@pytest.mark.parametrize("space", [Space(5, False), Space(3, True, True, True, True)])
def test_cuda_compiles_the_neighbour_search(space):
    routines = [Search(space, not space.kinds, 1 + space.kinds, written) for written in (None, "int32")]
    routines += [each(space, "int32", space.kinds) for each in (Grouping, Linking)]
    routines += [Ranking(), Gridding(space.axes, "float32"), Binning(space, "float32", "int32"), Lining(space)]
    for routine in routines:
        source = printer.print_module([routine_kernel(routine, lanes=1)])
        for architecture in ARCHITECTURES:
            assert nvrtc.compile_cubin(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("lanes", [1, 4])
def test_only_the_cpu_prefetches_in_a_neighbour_search(lanes):
    kernel = routine_kernel(Search(Space(3, False), True, 1, "int32"), lanes)
    assert any(getattr(each, "op", None) == "prefetch" for each in statements(kernel.body)) == (lanes > 1)


@needs_nvrtc
def test_cuda_compiles_the_passes_over_neighbourhoods(launches):
    x = clouds(M, N, dtype=torch.float32, grad=True)[0]
    kf.ops.AEV.ani2x()(torch.zeros(M, dtype=torch.long), x, torch.eye(3) * 9).sum().backward()
    assert len(launches) == 8
    for number, launch in enumerate(launches):
        schedule = replace(*_pair_schedules(launch), index_dtype=("int32", "int64")[number % 2])
        _compile_for_cuda(launch.problem, schedule, [ARCHITECTURES[number % 3]])


def test_wide_messages_are_loaded_a_vector_at_a_time_too(launches):
    kf.cols(clouds(M, N, 128, dtype=torch.float32)[1]).broadcast_to(M, N, 128).on(CASES["edges"]("cpu").pairs).sum(1)
    source = cuda_launch.generate(launches[0].problem, *_pair_schedules(launches[0]))[1]
    assert "__ldg((float4*)" in source and "__ldg((float*)" not in source


@pytest.mark.parametrize("isa", TARGETS)
def test_messages_are_loaded_a_vector_at_a_time(isa, launches):
    h = clouds(M, N, 64, dtype=torch.float32)[1]
    kf.cols(h).broadcast_to(M, N, 64).on(CASES["edges"]("cpu").pairs).sum(1)
    (launch,), target = launches, TARGETS[isa]
    schedule = replace(launch.plan.schedule, lanes=target.unit.vector_bytes // 4)
    source = cpu_launch.generate(launch.problem, schedule, target)[1]
    assert len(re.findall(r"load <4 x float>, ptr %t\d+, align 4", source)) == 16 * schedule.lanes
    assert jit.compile_object(source, target)
    assert cuda_launch.generate(launch.problem, *_pair_schedules(launch))[1].count("__ldg((float4*)") == 16


@needs_nvrtc
def test_cuda_compiles_segments_and_subroutines(launches):
    x, y = clouds(5, 6, 1, dtype=torch.float32, grad=True)
    lazy = kf.rows(x) * kf.cols(y)
    for _ in range(400):
        lazy = lazy.tanh() * 1.5
    lazy.sum(1).sum().backward()
    problem, schedule = launches[1].problem, _schedule(launches[1], H100, 5, 6)
    source = cuda_launch.generate(problem, schedule)[1]
    units = printer.separate_units(source)
    assert "__noinline__ float tanh_float32" in source and len(units) > 2
    assert all(nvrtc.compile_unit(unit, 80).startswith(b"\x7fELF") for unit in units)
    _compile_for_cuda(problem, schedule, [75])


@needs_nvrtc
def test_a_card_too_old_for_nvrtc_names_the_remedy():
    with pytest.raises(kf.CudaUnavailableError, match=r"sm_30.*too old"):
        nvrtc.compile_cubin("", 30)


def test_the_gpu_gaussian_is_tiled_and_uses_the_fast_exponential(launches):
    (launch,) = _reduce("sum", launches)
    schedule = _schedule(launch, H100, 10**5, 10**5)
    source = cuda_launch.generate(launch.problem, schedule)[1]
    assert schedule.rows_per_lane >= 4 and "__shared__" in source
    assert source.count("ex2.approx") >= schedule.rows_per_lane * schedule.chunk
    # The division by the bandwidth happens once, outside the loops.
    hot_loop = source[source.index("ex2.approx") :].split("\n      }")[0]
    assert hot_loop.count("ex2.approx") > 4 and " / " not in hot_loop and "div." not in hot_loop


@pytest.mark.parametrize(("rows", "cols"), [(512, 10**7), (10_240, 10_240), (1, 10**7)])
def test_few_rows_fill_the_machine(rows, cols, launches):
    (launch,) = _reduce("sum", launches)
    extent = launch.extent._replace(rows=rows, cols=cols)
    assert choose_plan(launch.problem, extent, H100).tasks >= 2 * H100.count
    assert choose_plan(launch.problem, extent, TARGETS["avx512"].unit).tasks >= 128


@pytest.mark.parametrize(
    ("isa", "instruction"),
    [("avx512", r"vfmadd\w+ps.*zmm"), ("avx2", r"vfmadd\w+ps.*ymm"), ("sse", r"\bmulps"), ("neon", r"fmla\sv\d+\.4s")],
)
@pytest.mark.parametrize("name", ["sum", "logsumexp", "kmin in registers"])
def test_cpu_code_is_vectorised_and_calls_no_maths_library(isa, instruction, name, launches):
    (launch,) = _reduce(name, launches)
    target = TARGETS[isa]
    source = cpu_launch.generate(launch.problem, _schedule(launch, target.unit, 10**4, 10**4), target)[1]
    assembly = jit.assembly(source, target)
    # A squared distance in three dimensions takes two, and no pair is computed in scalar registers.
    assert len(re.findall(instruction, assembly)) >= 2
    assert not re.search(r"subss|fsub\ss\d", assembly)
    callees = set(re.findall(r"^\s(?:callq|bl)\s+(\S+)", assembly, re.MULTILINE))
    assert callees and all(re.match(r"(fold|merge)\.task|gather|scatter", callee) for callee in callees)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("isa", "files"),
    [
        *((isa, "test_elementwise.py test_bounds.py") for isa in ("avx2", "sse")),
        ("avx2", "test_reductions.py test_within.py test_blocks.py"),
        pytest.param("sse", "test_reductions.py test_within.py", marks=pytest.mark.full),
        pytest.param("sse", "test_blocks.py test_high_dimension.py", marks=pytest.mark.full),
        *(pytest.param(isa, "test_pair_set_reductions.py", marks=pytest.mark.full) for isa in ("avx2", "sse")),
        *(
            pytest.param(isa, "test_gradients.py test_accuracy.py test_functions.py", marks=pytest.mark.full)
            for isa in ("avx2", "sse")
        ),
    ],
)
def test_the_suite_passes_on_narrower_vectors(isa, files):
    if TARGETS[isa].unit.vector_bytes >= host_target().unit.vector_bytes:
        pytest.skip("not narrower than this processor's own")
    paths = [os.path.join(os.path.dirname(__file__), file) for file in files.split()]
    code = f"""
        import sys, numpy, pytest, kernfold as kf
        assert "{isa}" in kf.explain(kf.rows(numpy.ones(3)), axis=0)
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *{paths}]))
    """
    run_python(code, KERNFOLD_CPU_ISA=isa, KERNFOLD_TEST_DEVICES="cpu")
