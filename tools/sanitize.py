"""Run the tests that use the GPU under NVIDIA's compute-sanitizer. A test fails if the sanitizer reports anything.

    python tools/sanitize.py {memcheck,initcheck,racecheck} [--workers N] [pytest arguments]

This file is also the pytest plugin of that run.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

# A test ends at a call with more pairs times width than this, or once it only repeats a call, as a solve does.
# Under the sanitizer it would take minutes. Other tests force the same kernels at small sizes.
MOST_WORK = {"memcheck": 3e8, "initcheck": 3e8, "racecheck": 2e8}
MOST_REPEATS = 25
# For each tool, a kernel that it must object to.
FAULTS = {
    "memcheck": "x[n] = 1;",
    "initcheck": "x[0] = x[1];",
    "racecheck": "__shared__ int s[64]; s[threadIdx.x] = n; x[threadIdx.x] = s[63 - threadIdx.x];",
}
GPU_FIXTURES = {"device", "gpu", "card", "cores", "ledger"}
# The sanitizer does not watch child processes.
STARTS_CHILDREN = {"run_python", "subprocess"}
# It spoils a capture by waiting where memory or a kernel is released.
CAPTURES = re.compile(r"captur|cuda_graph|reduce.overhead")
# Patterns of tests' names, and the tools that leave them out.
LEFT_OUT = {
    "test_a_capture_survives_releases": {*FAULTS},
    # One thread reads millions of numbers in turn, which takes minutes. The test also has a small case.
    "test_a_large_contraction.*very wide": {*FAULTS},
    # A hand-written kernel is not cut short, and the host goes through each of its accesses to shared memory.
    "test_a_batch_of_more_than_2_to_the_31_entries": {"racecheck"},
    # Each batch is padded to a whole tile, so the work is far more than its pairs.
    "test_many_batches_on_tensor_cores": {"racecheck"},
    # It loses track of launches from many threads at once, and waits for ever. Other tests run these kernels.
    "test_one_prepared_function_and_one_genred|test_threads_with_streams": {"racecheck"},
}
# torch's pool hides overruns and stale memory. Without it nothing can be captured, and each release waits.
NEEDS_POOL = re.compile(rf"{CAPTURES.pattern}|stream|wait|at_once|memory|context|test_leaks|test_exhaustion")
# Only initcheck must follow the kernels of torch, XLA, CuPy and NVIDIA's libraries, to know what they write.
FOREIGN_KERNELS = "^(_ZN.*|.*(cupy_|fmha_|fusion|gemm|gemv|geqr|nvjet|syevj|sytrd|triton).*)$"
# For parts of tests' names, the kernels of others that read memory of their own before it is written.
FOREIGN_READS = {
    "": "geqr2_smem|sytrd4_gpu",
    "test_linearize": "direct_copy_kernel",
    "test_block_sparse_convolution": "reduce_kernel",
}
# initcheck misses that XLA has set the counter of a loop, which it copies from a constant.
XLA_COUNTERS = re.compile(
    r"(?m)^=+ .*(Uninitialized|Host API).* of size 8 bytes\n.*(loop_\w+_fusion|cudaMemcpy source).*\n"
)
NO_FINDING = re.compile(r"COMPUTE-SANITIZER|SUMMARY|Error buffer overflow|by thread|Address 0x")

_calls = Counter()


def sanitized_python(tool, log):
    options = {
        "tool": tool,
        "log-file": log,
        "show-backtrace": "no",
        "print-limit": 0,
        "target-processes": "application-only",
        # The frameworks ask the driver for things that may fail.
        "report-api-errors": "no",
        # A worker starts CUDA only after it has collected the tests.
        "launch-timeout": 0,
        **({"padding": 256} if tool == "memcheck" else {}),
        **({} if tool == "initcheck" else {"kernel-name-exclude": f"regex={FOREIGN_KERNELS}"}),
    }
    return ["compute-sanitizer", *(f"--{name}={value}" for name, value in options.items()), sys.executable]


def reports(log, start=0, test=None):
    """The lines from that byte on, with repeats counted."""
    with open(log, "rb") as file:
        file.seek(start)
        text = file.read().decode(errors="replace")
    foreign = "|".join(kernels for part, kernels in FOREIGN_READS.items() if test is None or part in test)
    text = re.sub(rf"(?m)^=+ Uninitialized __global__.*\n.*({foreign}).*\n", "", text)
    text = XLA_COUNTERS.sub("", text) if test is None or "test_jax.py" in test else text
    counts = Counter(line[:300] for line in re.findall(r"(?m)^=* *([^=\s].*)", text) if not NO_FINDING.search(line))
    return "".join(f"{count:>7} {line}\n" for line, count in [*counts.items()][:30])


def chosen_tool():
    return os.environ["SANITIZER_TOOL"]


def pytest_collection_modifyitems(items):
    left_out = re.compile("|".join(name for name, tools in LEFT_OUT.items() if chosen_tool() in tools))
    items[:] = [
        item
        for item in items
        if GPU_FIXTURES & {*item.fixturenames} or item.path.name == "test_jax.py"
        if not STARTS_CHILDREN & {*item.function.__code__.co_names} and not left_out.search(item.name)
    ]


def pytest_sessionstart():
    from kernfold.runtime.cuda_launch import CudaLaunch

    most, run = MOST_WORK[chosen_tool()], CudaLaunch.run

    def if_short(launch, *args):
        problem, extent = launch.problem, launch.extent
        width = max([leaf.size for leaf in problem.leaves] + [math.prod(result.shape) for result in problem.results])
        work = width * math.prod(extent.batch) * (extent.pairs or extent.rows * extent.cols)
        _calls[problem, extent] += 1 if work <= most else math.inf
        if _calls[problem, extent] > MOST_REPEATS:
            raise RuntimeError("cut short")
        return run(launch, *args)

    CudaLaunch.run = if_short


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """JAX turns an exception into one of its own, so a skip cannot be raised where it is decided."""
    import torch

    _calls.clear()
    try:
        # GeomLoss would leave gradients off. racecheck loses track of launches if backward passes have their own
        # thread and torch's pool is off.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(chosen_tool() != "racecheck"):
            return (yield)
    finally:
        if (most := max(_calls.values(), default=0)) > MOST_REPEATS:
            pytest.skip("cut short at a large call" if most == math.inf else "cut short at a repeated call")


@pytest.fixture(autouse=True)
def nothing_is_reported(request, monkeypatch):
    import torch

    from kernfold.backends.cuda import driver

    torch.cuda.init()
    # The pool hides nothing from racecheck, which looks at shared memory alone.
    is_pooled = chosen_tool() == "racecheck" or bool(NEEDS_POOL.search(request.node.nodeid))
    torch.cuda.memory.caching_allocator_enable(is_pooled)
    if CAPTURES.search(request.node.nodeid):
        # The kernels of earlier tests stay loaded until this one is over.
        monkeypatch.setattr(driver.device(0), "_unused_modules", [])
    known = os.path.getsize(log := os.environ["SANITIZER_LOG"])
    yield
    torch.cuda.synchronize()
    if new := reports(log, known, request.node.nodeid):
        pytest.fail(new, pytrace=False)


def start_planted_fault(tool, log):
    code = f"""if True:
        import kernfold as kf
        from kernfold.backends.cuda import driver
        kernel = kf.inline.cuda("__global__ void planted(long at, int n) {{ int* x = (int*)at; {FAULTS[tool]} }}")
        with (device := driver.device(0)):
            kernel.planted(device.allocate(256), 64, grid=1, block=64)
            device.wait(0)
    """
    return subprocess.Popen([*sanitized_python(tool, log), "-c", code], stderr=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("tool", choices=FAULTS)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    chosen, others = parser.parse_known_args()
    path = os.pathsep.join(filter(None, [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "SANITIZER_TOOL": chosen.tool, "KERNFOLD_TEST_DEVICES": "cuda"}
    with tempfile.TemporaryDirectory() as folder:
        planted, *logs = (Path(folder, f"{number}.log") for number in range(chosen.workers + 1))
        fault = start_planted_fault(chosen.tool, planted)
        workers = [
            f"--tx=popen//env:SANITIZER_LOG={log}//python={' '.join(sanitized_python(chosen.tool, log))}"
            for log in logs
        ]
        command = [sys.executable, "-m", "pytest", "-p", "sanitize", "--dist", "worksteal", *workers, *others]
        status = subprocess.run(command, env=os.environ | environment, check=False).returncode
        fault.wait()
        if "planted" not in reports(planted):
            sys.exit(f"{chosen.tool} missed a planted fault, so it does not work here.\n{reports(planted)}")
        if found := "".join(reports(log) for log in logs):
            sys.exit(found)
    print(f"{chosen.tool} found the planted fault, and nothing else.")
    sys.exit(status)


if __name__ == "__main__":
    main()
