"""Time kernfold beside its peers on the same inputs, check both against float64, and print the ratios."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata

import torch
from jobs import FIRST_CALL, SUITES
from timing import hardware, median_seconds

import kernfold as kf

# A peer is timed with its default settings, which are less accurate; this only catches a wrong job.
LARGEST_PEER_ERROR = 1e-2


def print_row(name, job, peer_seconds, seconds, peer_error, error):
    ratio = peer_seconds / seconds
    verdict = ""
    if not (error <= job.largest_error and peer_error <= LARGEST_PEER_ERROR):
        verdict = "WRONG"
    elif job.must and ratio < job.must:
        verdict = "SHORT"
    targets = " | ".join(f"{target}x" if target else "" for target in (job.must, job.aim))
    print(
        f"| {name} | {job.peer} | {1e3 * peer_seconds:.4g} | {1e3 * seconds:.3g} | {ratio:.3g}x {verdict}| {targets} "
        f"| {peer_error:.0e} | {error:.0e} |",
        flush=True,
    )
    return not verdict


def compare(job, device):
    inputs = job.inputs(device)
    # pykeops reports each compilation on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        peer_seconds, peer_results = median_seconds(lambda: job.run_peer(*inputs), device)
    seconds, results = median_seconds(lambda: job.kernfold(*inputs), device)
    return print_row(job, job, peer_seconds, seconds, job.error(peer_results, *inputs), job.error(results, *inputs))


def time_first_call(library):
    """In a process of its own. Imports are not timed, although pykeops compiles helpers during its own."""
    __import__("pykeops.torch" if library == "pykeops" else library)
    inputs = FIRST_CALL.inputs("cpu")
    start = time.perf_counter()
    results = getattr(FIRST_CALL, library)(*inputs)
    print(time.perf_counter() - start, FIRST_CALL.error(results, *inputs))


def first_call(library):
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "KERNFOLD_CACHE_DIR": empty, "KEOPS_CACHE_FOLDER": empty}
        command = [sys.executable, __file__, "--first-call", library]
        output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return tuple(map(float, output.splitlines()[-1].split()))


def compare_first_calls():
    (peer_seconds, peer_error), (seconds, error) = (
        sorted(first_call(library) for _ in range(3))[1] for library in ("pykeops", "kernfold")
    )
    return print_row("first Gaussian call, empty cache", FIRST_CALL, peer_seconds, seconds, peer_error, error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default those that fit this machine")
    parser.add_argument("--only", default="", help="run only the jobs whose name contains this")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        return time_first_call(options.first_call)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")

    fitting = ["gpu"] * torch.cuda.is_available() + ["many-cores" if kf.get_num_threads() >= 16 else "cpu"]
    passed = []
    for suite in options.suites or fitting:
        device = "cuda" if suite == "gpu" else "cpu"
        print(f"\n{hardware(device)}; torch {torch.__version__}, pykeops {metadata.version('pykeops')}\n")
        print("| work | peer | peer, ms | kernfold, ms | ratio | must | aim | peer's error | error |")
        print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
        passed += [compare(job, device) for job in SUITES[suite] if options.only in str(job)]
        if suite == "cpu" and options.only in "first Gaussian call":
            passed.append(compare_first_calls())
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
