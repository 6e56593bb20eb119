"""Time the first call of wide and of long formulas, on an empty cache, and the calls after it."""

import os
import sys
import tempfile
import time

import torch

import kernfold as kf

# In seconds, for the first call of a wide formula and for that of its gradients, less the time of a later call.
LONGEST_WIDE_COMPILE = 2


def gaussian(x, y, b):
    return (-((kf.rows(x) - kf.cols(y)) ** 2).mean(-1)).exp() @ b


def contraction(a, b):
    return kf.einsum("...abk,...kcd->...abcd", kf.rows(a, axis=0), kf.cols(b, axis=0)).sum(1)


def repeated(step, rounds):
    def formula(x, y):
        t = -kf.rows(x) * kf.cols(y)
        for _ in range(rounds):
            t = step(t)
        return t.sum(1)

    return formula


def jobs(n):
    """Each one's name, function and shapes of inputs, and whether it is wide."""
    yield "Gaussian, D = 5,000", gaussian, [(n, 5000), (n, 5000), (n, 1)], True
    yield "Gaussian, 1,000 columns", gaussian, [(n, 3), (n, 3), (n, 1000)], True
    yield "(20, 8, 27) by (27, 3, 64)", contraction, [(n // 16, 20, 8, 27), (n // 16, 27, 3, 64)], True
    yield "30 rounds of `t * t + t`", repeated(lambda t: t * t + t, 30), [(n,), (n,)], False
    for depth in (500, 2000):
        yield f"{depth // 2:,} rounds of `t * t + t`", repeated(lambda t: t * t + t, depth // 2), [(n,), (n,)], False
    for depth in (500, 2000):
        yield f"a chain of {depth:,} `tanh`", repeated(kf.tanh, depth), [(n,), (n,)], False


def forward_and_backward_seconds(function, inputs):
    wait = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    start = time.perf_counter()
    result = function(*inputs)
    wait()
    middle = time.perf_counter()
    torch.autograd.grad(result.sum(), inputs)
    wait()
    return middle - start, time.perf_counter() - middle


def main():
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    n = 8192 if device == "cuda" else 256

    def inputs(shapes):
        return [torch.rand(shape, device=device, requires_grad=True) for shape in shapes]

    # Loads the compiler and torch's autograd.
    forward_and_backward_seconds(gaussian, inputs([(5, 2)] * 3))
    print(f"{device}, N = {n:,} ({n // 16} for the contraction)\n")
    print("| formula | compile, s | with gradients, s more | run, ms | gradients, ms |\n|---|--:|--:|--:|--:|")
    passed = True
    for name, function, shapes, is_wide in jobs(n):
        data = inputs(shapes)
        first, later = (forward_and_backward_seconds(function, data) for _ in range(2))
        compiles = [cold - warm for cold, warm in zip(first, later, strict=True)]
        is_slow = is_wide and max(compiles) > LONGEST_WIDE_COMPILE
        passed &= not is_slow
        cells = [name + " SLOW" * is_slow, *(f"{s:.2f}" for s in compiles), *(f"{1e3 * s:.3g}" for s in later)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        # NVRTC keeps a cache of its own.
        os.environ["KERNFOLD_CACHE_DIR"] = os.environ["CUDA_CACHE_PATH"] = empty
        sys.exit(main())
