"""Time a Gaussian kernel ridge fit beside pykeops's `solve`, run to the same residual, and check both in float64."""

import argparse
import contextlib
import signal
import sys
import time

import torch
from jobs import lazy_tensor_of
from timing import hardware, median_seconds

import kernfold as kf

BANDWIDTH, SHIFT, RTOL = 0.2, 0.01, 1e-6
# The points, and the targets for the peer's time over kernfold's.
JOBS = {"cpu": (10_000, 10, 50), "cuda": (100_000, 5, 30)}


def inputs(count, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(count, 3, generator=generator, dtype=torch.float64)
    noise = torch.randn(count, 1, generator=generator, dtype=torch.float64)
    return x.to(device), (torch.sin(6 * x[:, :1]) * x[:, 1:2] + x[:, 2:] ** 2 + 0.1 * noise).to(device)


def gaussian(x_i, y_j):
    return (-((x_i - y_j) ** 2).sum(-1) / (2 * BANDWIDTH**2)).exp()


def with_kernfold(x, b):
    return kf.linalg.solve(gaussian(kf.rows(x), kf.cols(x)), b, SHIFT, rtol=RTOL, return_info=True)


def with_pykeops(x, b, package="pykeops"):
    LazyTensor = lazy_tensor_of(package, x.is_cuda)
    # Its tolerance is on the root mean square of the residual.
    eps = RTOL * float(b.square().mean().sqrt())
    return gaussian(LazyTensor(x[:, None]), LazyTensor(x[None])).solve(LazyTensor(b[:, None]), alpha=SHIFT, eps=eps)


def residual(x, b, weights, most_rows=100_000):
    """From dense blocks of rows: all of them, or a sample of a larger system."""
    rows = torch.arange(0, len(x), 1 if len(x) <= most_rows else len(x) // 5000, device=x.device)
    products = torch.cat([gaussian(x[part, None], x) @ weights for part in rows.split(max(2 * 10**7 // len(x), 1))])
    return float((b[rows] - products - SHIFT * weights[rows]).norm() / b[rows].norm())


def timed(call, device, cap=0.0):
    """The seconds and the result of one call; None for the result if it was stopped after `cap` seconds."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, cap)
    start, result = time.perf_counter(), None
    with contextlib.suppress(TimeoutError):
        result = call()
        if device == "cuda":
            torch.cuda.synchronize()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return time.perf_counter() - start, result


def compare(device, cap):
    count, must, aim = JOBS[device]
    x, b = inputs(count, device)
    seconds, (weights, info) = median_seconds(lambda: with_kernfold(x, b), device)
    reached = residual(x, b, weights)
    print(f"kernfold: {seconds:.3g} s, {info.steps} steps, rank {info.rank}, residual {reached:.1e}", flush=True)
    keops_seconds, weights = median_seconds(lambda: with_pykeops(x, b, "kernfold.keops"), device)
    keops_reached = residual(x, b, weights)
    print(f"kernfold.keops: {keops_seconds:.3g} s, residual {keops_reached:.1e}", flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        with_pykeops(x[:50], b[:50])
        peer_seconds, weights = timed(lambda: with_pykeops(x, b), device, cap)
    outcome = "stopped" if weights is None else f"residual {residual(x, b, weights):.1e}"
    ratios = [peer_seconds / each for each in (seconds, keops_seconds)]
    shown = " and ".join(f"{'over ' * (weights is None)}{ratio:.3g}x" for ratio in ratios)
    print(f"pykeops: {peer_seconds:.3g} s, {outcome}")
    print(f"N = {count:,}: {shown} (must {must}x, aim {aim}x)", flush=True)
    return max(reached, keops_reached) <= 1.01 * RTOL and min(ratios) >= must


def a_million_points():
    x, b = inputs(1_000_000, "cuda")
    torch.cuda.reset_peak_memory_stats()
    seconds, (weights, info) = timed(lambda: with_kernfold(x, b), "cuda")
    peak, reached = torch.cuda.max_memory_allocated(), residual(x, b, weights)
    print(
        f"N = 1,000,000: {seconds:.3g} s, {peak / 1e9:.3g} GB at the peak, {info.steps} steps, rank {info.rank}, "
        f"residual {float(info.residual):.1e} ({reached:.1e} on 5,000 rows)"
    )
    return reached <= 1.5 * RTOL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", choices=JOBS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cap", type=float, default=600, help="the seconds after which the peer is stopped")
    options = parser.parse_args()
    print(f"{hardware(options.device)}; torch {torch.__version__}")
    passed = [compare(options.device, options.cap), options.device == "cpu" or a_million_points()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
