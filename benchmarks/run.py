"""Time kernfold beside its peers on the same inputs, check both against float64, and print the ratios."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import metadata

import torch
from jobs import FIRST_CALL, SUITES
from timing import hardware, in_turns, median_seconds

import kernfold as kf

# A peer is timed with its default settings, which are less accurate; this only catches a wrong job.
LARGEST_PEER_ERROR = 1e-2
# In seconds. A shared CPU changes its speed within the time that a row of shorter calls takes.
LONGEST_IN_TURNS = 0.2
MODULES = {"pykeops": "pykeops.torch", "kernfold": "kernfold", "keops": "kernfold.keops.torch"}


def print_row(name, job, peer, *ours):
    """Each measure is (seconds, error): the peer's, the native interface's, and perhaps that of kernfold.keops."""
    (peer_seconds, peer_error), cells, verdicts = peer, [], []
    for seconds, error in ours:
        ratio = peer_seconds / seconds
        is_right = error <= job.largest_error and peer_error <= LARGEST_PEER_ERROR
        verdicts.append(" WRONG" if not is_right else " SHORT" if job.must and ratio < job.must else "")
        cells += [f"{1e3 * seconds:.3g}", f"{ratio:.3g}x{verdicts[-1]}"]
    cells += [""] * (4 - len(cells)) + [f"{target}x" if target else "" for target in (job.must, job.aim)]
    cells.append(f"{peer_error:.0e} (peer), {max(error for _, error in ours):.0e}")
    print(f"| {name} | {job.peer} | {1e3 * peer_seconds:.4g} | {' | '.join(cells)} |", flush=True)
    return not any(verdicts)


def compare(job, device):
    inputs = job.inputs(device)
    calls = [partial(run, *inputs) for run in (job.run_peer, job.kernfold, *[job.keops] * (job.peer == "pykeops"))]
    # pykeops reports each compilation on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        times, results = zip(*(median_seconds(call, device) for call in calls), strict=True)
    if device == "cpu" and max(times) < LONGEST_IN_TURNS:
        times = in_turns([(call, device) for call in calls], rounds=9, at_least=0.2, least_runs=1)
    return print_row(job, job, *zip(times, (job.error(each, *inputs) for each in results), strict=True))


def time_first_call(library):
    """In a process of its own. Imports are not timed, although pykeops compiles helpers during its own."""
    __import__(MODULES[library])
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
    medians = [sorted(first_call(library) for _ in range(3))[1] for library in MODULES]
    return print_row("first Gaussian call, empty cache", FIRST_CALL, *medians)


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

    fitting = ["gpu", "gpu-pruning", "gpu-wide"] * torch.cuda.is_available()
    fitting += ["many-cores"] if kf.get_num_threads() >= 16 else ["cpu", "cpu-pruning", "cpu-wide"]
    passed = []
    for suite in options.suites or fitting:
        device = "cuda" if suite.startswith("gpu") else "cpu"
        print(f"\n{hardware(device)}; torch {torch.__version__}, pykeops {metadata.version('pykeops')}\n")
        print("| work | peer | peer, ms | kernfold, ms | ratio | kernfold.keops, ms | ratio | must | aim | errors |")
        print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
        passed += [compare(job, device) for job in SUITES[suite] if options.only in str(job)]
        if suite == "cpu" and options.only in "first Gaussian call":
            passed.append(compare_first_calls())
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
