"""What kernfold.keops adds to a small call, and what compiling adds to whole pykeops programs."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from xml.etree import ElementTree

import torch
from jobs import KERNELS
from timing import hardware, in_turns

import kernfold as kf
from kernfold import keops
from kernfold.keops.numpy import LazyTensor as NumpyLazyTensor
from kernfold.keops.torch import Genred, LazyTensor, Vi, Vj

MOST_MICROSECONDS_A_CALL, MOST_SECONDS_A_KERNEL = 30, 0.3
WORKFLOWS = Path(__file__).parent.parent / "tests" / "keops" / "test_workflows.py"


def small_calls(device):
    """By name, the call as each interface's users write it: the native one, then that of pykeops."""
    x, y, b = (torch.rand(16, dim, device=device) for dim in (3, 3, 1))
    tracked, host = [each.clone().requires_grad_() for each in (x, y, b)], [each.cpu().numpy() for each in (x, y, b)]
    gaussian = KERNELS["Gaussian"]
    genred = Genred("Exp(-SqDist(x,y)*2)*b", ["x = Vi(3)", "y = Vj(3)", "b = Vj(1)"], axis=1)

    def both(work, inputs=(x, y, b), lazy=LazyTensor, other_work=None):
        x, y, b = inputs
        points = (lambda: lazy(x[:, None]) - lazy(y[None])) if lazy else lambda: Vi(x) - Vj(y)
        return (
            lambda: work(((kf.rows(x) - kf.cols(y)) ** 2).sum(-1), b),
            lambda: (other_work or work)((points() ** 2).sum(-1), b),
        )

    def product(d2, b):
        return gaussian(d2) @ b

    def gradients(d2, b):
        return torch.autograd.grad(product(d2, b).sum(), tracked)

    calls = {
        "Gaussian product": both(product),
        "Matern 5/2 product": both(lambda d2, b: KERNELS["Matern 5/2"](d2) @ b),
        "log-sum-exp": both(lambda d2, b: (-d2 / 0.5).logsumexp(1)),
        "k-NN": both(lambda d2, b: d2.kmin(10, 1)[1], other_work=lambda d2, b: d2.argKmin(10, 1)),
        # The views `x[:, None]` and `y[None]` would add torch's own time for two more steps of the backward pass.
        "Gaussian product and gradients, by Vi and Vj": both(gradients, tracked, lazy=None),
        "Gaussian product by Genred": (both(product)[0], lambda: genred(x, y, b)),
    }
    return calls | ({"Gaussian product in NumPy": both(product, host, NumpyLazyTensor)} if device == "cpu" else {})


def compare_calls(device):
    keops.config.gpu_available = device == "cuda"
    # On both sides, waking torch's thread for a GPU's backward pass would take far longer than what is measured.
    torch.autograd.set_multithreading_enabled(False)
    print("| call on 16 by 16 points | native, µs | kernfold.keops, µs | added |\n|---|--:|--:|--:|")
    passed = []
    for name, calls in small_calls(device).items():
        torch.testing.assert_close(*([*map(torch.as_tensor, _parts(call()))] for call in calls))
        native, through = (1e6 * each for each in in_turns([(call, device) for call in calls], 200, 0, 20))
        passed.append(through - native < MOST_MICROSECONDS_A_CALL)
        print(f"| {name} | {native:.0f} | {through:.0f} | {through - native:.0f}{' OVER' * (not passed[-1])} |")
    return all(passed)


def _parts(result):
    return [part.squeeze() for part in (result if isinstance(result, tuple) else [result])]


def workflow_seconds(test, device, folder):
    """In a process of its own with two threads, whose start is not timed."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    # NVRTC keeps a cache of its own.
    caches = {"KERNFOLD_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
    cores = {"KERNFOLD_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    environment = {**os.environ, **hidden, **caches, **cores, "KERNFOLD_TEST_DEVICES": device}
    command = [sys.executable, "-m", "pytest", f"{WORKFLOWS}::{test}", f"--junitxml={folder}/report.xml"]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return sum(float(case.get("time")) for case in ElementTree.parse(f"{folder}/report.xml").iter("testcase"))


def cold_and_warm(test, device):
    """Its kernels and the best of three times, since a program's own time varies by more than a kernel takes."""
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            runs.append([workflow_seconds(test, device, folder) for _ in range(2)])
            # On a GPU, a fold's merging pass has a file of its own, which does not count.
            kernels = sum(bool(re.search(rb"\Wfold\0", path.read_bytes())) for path in Path(folder).glob("*.kernel"))
    return kernels, *map(min, zip(*runs, strict=True))


def compare_workflows(device):
    print("| program | kernels | empty cache, s | full cache, s | added by a kernel, s |\n|---|--:|--:|--:|--:|")
    tests, passed = re.findall(r"^def (test_\w+)", WORKFLOWS.read_text(), re.MULTILINE), []
    with ThreadPoolExecutor(max(kf.get_num_threads() // 2, 1)) as pool:
        for test, (kernels, cold, warm) in zip(tests, pool.map(cold_and_warm, tests, repeat(device)), strict=True):
            passed.append((each := (cold - warm) / kernels) <= MOST_SECONDS_A_KERNEL)
            name, verdict = test.removeprefix("test_").replace("_", " "), " OVER" * (not passed[-1])
            print(f"| {name} | {kernels} | {cold:.1f} | {warm:.1f} | {each:.2f}{verdict} |", flush=True)
    return all(passed)


def main():
    parts = {"calls": compare_calls, "programs": compare_workflows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    print(f"{hardware(options.device)}; torch {torch.__version__}")
    passed = [compare(options.device) for name, compare in parts.items() if options.only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
