"""How the benchmarks measure time and describe the machine."""

import platform
import re
import statistics
import time
from pathlib import Path

import torch

import kernfold as kf


def median_seconds(call, device, at_least=1, least_runs=5):
    """Warm wall time of the whole call, synchronised, over some runs and so many seconds. Also its results."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    results = call()
    wait()
    times = []
    deadline = time.perf_counter() + at_least
    while len(times) < least_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times), results


def in_turns(calls, rounds, at_least, least_runs=5):
    """The median seconds of each (call, device to wait for). They take turns, so that all meet the same noise."""
    turns = [[median_seconds(*each, at_least, least_runs)[0] for each in calls] for _ in range(rounds)]
    return [*map(statistics.median, zip(*turns, strict=True))]


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    plan = kf.explain(kf.rows(torch.ones(2)), axis=0)
    target = re.search(r"CPU (.*[)])", plan)[1]
    return f"{model[1] if model else platform.processor()} {target}, {kf.get_num_threads()} threads"
