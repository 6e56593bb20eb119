"""Where the tensor cores start to pay, what share of their peak they reach, and what their safeguards cost."""

import argparse
import functools
import re
import sys

import torch
from jobs import Job
from sklearn.datasets import load_digits
from timing import hardware, median_seconds

import kernfold as kf

PRECISIONS = ("direct", "full", "fast")
POINTS = 32_768
timed = functools.partial(median_seconds, device="cuda", at_least=0.1)


def times_of(call, precisions=PRECISIONS):
    """The milliseconds at each precision, and the results at the default one."""
    found = {}
    for precision in precisions:
        with kf.precision(precision):
            found[precision] = timed(call)
    return [1e3 * seconds for seconds, _ in found.values()], found["full"][1]


def peak():
    """Of torch's float16 matrix product, in operations a second."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    return 2 * 8192**3 / timed(lambda: a @ a)[0]


def widths():
    best, passed = peak(), []
    print(f"torch's float16 product: {best / 1e12:.0f} TFLOP/s\n")
    print("| work | direct, ms | full, ms | fast, ms | share of that peak | error |\n|---|--:|--:|--:|--:|--:|")
    jobs = [Job("Gaussian", 102_400, dimension=width) for width in (15, 16, 32, 64, 128)]
    jobs += [
        Job("Gaussian", POINTS, dimension=784),
        *(Job("Gaussian", POINTS, columns=count) for count in (16, 32, 64)),
    ]
    for job in jobs:
        inputs = job.inputs("cuda")
        times, results = times_of(lambda job=job, inputs=inputs: job.kernfold(*inputs))
        # A split point takes 3 products, and split weights and values 6.
        products = 3 * job.dimension if job.columns == 1 else 6 * job.columns
        share = f"{2e3 * products * job.rows**2 / times[1] / best:.0%}" * (
            "no tensor cores" not in kf.explain(_gaussian(*inputs[:2], 1), times=inputs[2])
        )
        passed.append((error := job.error(results, *inputs)) <= job.largest_error)
        print(f"| {job} | {' | '.join(f'{each:.3g}' for each in times)} | {share} | {error:.0e} |", flush=True)
    return all(passed)


def _digits():
    """Each image many times, with one pixel in ten changed by a level."""
    images = torch.from_numpy(load_digits().data).float()[torch.randint(1797, (2, POINTS))]
    return (images + torch.randint(-1, 2, images.shape) * (torch.rand(images.shape) < 0.15)).clamp(0, 16)


def _cases():
    """By name, both sides' points and a bandwidth."""
    even, digits = torch.rand(2, POINTS, 64), _digits()
    centres = 1000 * torch.eye(64)[torch.arange(POINTS) % 5]
    return {
        "uniform": (*even, 2),
        "x against itself": (even[0], even[0], 2),
        "scaled by 1e-15": (*(1e-15 * even), 2e-15),
        "scaled by 1e15": (*(1e15 * even), 2e15),
        "digits": (*digits, 32),
        "digits, a narrow kernel": (*digits, 8),
        "digits, 10,000 from the origin": (*(digits + 10_000), 32),
        "near-duplicates in 5 clusters 1,000 apart": (*(centres + 1e-3 * even), 2e-3),
    }


def _sqdist(x, y):
    return ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)


def _gaussian(x, y, s):
    return (-_sqdist(x, y) / (2 * s**2)).exp()


def safeguards():
    print(
        "| points | Gaussian: direct, full | tasks redone | its gradient: direct, full | k-NN: direct, full | error |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    passed = []
    for name, (*points, s) in _cases().items():
        x, y = (each.cuda() for each in points)
        tracked = x.clone().requires_grad_()
        total = _gaussian(tracked, y, s).sum(1).sum()
        with kf.precision("direct"):
            totals = {"direct": _gaussian(tracked, y, s).sum(1).sum(), "full": total}
        forward, sums = times_of(lambda x=x, y=y, s=s: _gaussian(x, y, s).sum(1), PRECISIONS[:2])
        backward = [
            1e3 * timed(functools.partial(torch.autograd.grad, each, tracked, retain_graph=True))[0]
            for each in totals.values()
        ]
        search, (_, nearest) = times_of(lambda x=x, y=y: _sqdist(x, y).kmin(10, 1), PRECISIONS[:2])
        redone = re.search(r"(\d+%) of the tasks", kf.explain(_gaussian(x, y, s), 1))[1]
        d2 = ((x[::512, None].double() - y.double()) ** 2).sum(-1)
        pairs = [(sums[::512], (-d2 / (2 * s**2)).exp().sum(1)), (d2.gather(1, nearest[::512]), d2.sort(1)[0][:, :10])]
        error = max(float(((got - want).abs() / want.clamp(min=1e-300)).max()) for got, want in pairs)
        passed.append(error <= 4e-6)
        cells = [f"{direct:.3g}, {full:.3g}" for direct, full in (forward, backward, search)]
        print(f"| {name} | {cells[0]} | {redone} | {cells[1]} | {cells[2]} | {error:.0e} |", flush=True)
    return all(passed)


def causal():
    q, k, v = torch.randn(3, POINTS, 64, device="cuda")
    scores = (kf.rows(q) * kf.cols(k)).sum(-1) / 8
    calls = [lambda each=each: each.softmax(1) @ v for each in (scores, scores.on(kf.pairs.band(None, 0)))]
    calls.append(
        lambda: torch.nn.functional.scaled_dot_product_attention(*(t[None, None] for t in (q, k, v)), is_causal=True)
    )
    (whole, _), (half, got), (peer, want) = map(timed, calls)
    print(f"Attention: {1e3 * whole:.3g} ms; causal {1e3 * half:.3g} ms, and {1e3 * peer:.3g} ms in torch")
    return torch.allclose(got, want[0, 0], atol=1e-5)


def bfloat16():
    job = Job("attention", POINTS, dimension=64, columns=64, dtype=torch.bfloat16, peer="torch")
    inputs = job.inputs("cuda")
    with kf.precision("fast"):
        (seconds, results), (peer, _) = (timed(functools.partial(run, *inputs)) for run in (job.kernfold, job.run_peer))
    print(f"Attention in bfloat16, fast: {1e3 * seconds:.3g} ms, and {1e3 * peer:.3g} ms in torch")
    return job.error(results, *inputs) <= job.largest_error


def main():
    parts = {part.__name__: part for part in (widths, safeguards, causal, bfloat16)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{hardware('cuda')}; torch {torch.__version__}\n")
    passed = [part() for name, part in parts.items() if options.only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
