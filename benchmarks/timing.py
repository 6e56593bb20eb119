"""How the benchmarks measure time and describe the machine."""

import platform
import re
import statistics
import time
from pathlib import Path

import torch

import kernfold as kf


def median_seconds(call, device, at_least=1):
    """Warm wall time of the whole call, synchronised, over 5 runs and so many seconds `at_least`. Also its results."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    results = call()
    wait()
    times = []
    deadline = time.perf_counter() + at_least
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times), results


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    plan = kf.explain(kf.rows(torch.ones(2)), axis=0)
    target = re.search(r"CPU (.*[)])", plan)[1]
    return f"{model[1] if model else platform.processor()} {target}, {kf.get_num_threads()} threads"
