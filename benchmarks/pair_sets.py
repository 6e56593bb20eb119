"""Check every kind of pair set against its dense mask, then time pair sets beside their peers."""

import argparse
import itertools
import math
import sys
import tracemalloc

import numpy as np
import torch
from scipy.spatial import cKDTree
from timing import hardware, median_seconds

import kernfold as kf

LARGEST_ERROR = 2e-6


def sqdist(x, y):
    return ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)


def gaussian(d2):
    return (-d2 / (2 * 0.5**2)).exp()


def error_of(results, references):
    """The largest error, relative to the largest value of each reference."""
    pairs = zip(results, references, strict=True)
    errors = [float((got.detach() - want.detach()).abs().max() / want.detach().abs().max()) for got, want in pairs]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def report(work, peer, peer_value, value, must=None, error=0.0, unit="ms"):
    """`must` is a floor for the peer's value over kernfold's."""
    ratio, scale = peer_value / value, {"ms": 1e3, "MB": 1e-6}[unit]
    verdict = "WRONG" if not error <= LARGEST_ERROR else "SHORT" if must and ratio < must else ""
    print(
        f"| {work} | {peer} | {scale * peer_value:.4g} {unit} | {scale * value:.4g} {unit} | {ratio:.3g}x {verdict}| "
        f"{f'{must:.2g}x' if must else ''} | {error:.0e} |",
        flush=True,
    )
    return not verdict


def with_gradients(result, inputs, rates):
    return [result, *torch.autograd.grad(result, inputs, rates.to(result.dtype))]


def _sets_with_masks(x, y, device):
    """Each set, with how often it holds each pair."""
    m, n = len(x), len(y)
    i, j = torch.arange(m, device=device)[:, None], torch.arange(n, device=device)
    a, b = (torch.randint(9, (count,), device=device) for count in (m, n))
    yield "segments", kf.pairs.segments(a, b), a[:, None] == b
    keep = torch.rand(m // 50, n // 70, device=device) < 0.3
    rows, cols = (
        step * (torch.arange(count)[:, None] + torch.arange(2))
        for step, count in zip((50, 70), keep.shape, strict=True)
    )
    yield "blocks", kf.pairs.blocks(rows, cols, keep), keep[i // 50, j // 70]
    yield "band", kf.pairs.band(-30, 200), (j - i >= -30) & (j - i <= 200)
    a, b = (torch.randint(count, (50_000,), device=device) for count in (m, n))
    yield "edges", kf.pairs.edges(a, b), torch.bincount(a * n + b, minlength=m * n).reshape(m, n)
    yield "within", kf.pairs.within(x, y, 0.2), (x.double()[:, None] - y.double()).norm(dim=-1) <= 0.2


def agreement(device):
    inputs = x, y, b = [torch.rand(count, 3, device=device, requires_grad=True) for count in (1000, 1400, 1400)]
    rates, steps = torch.rand(1000, 3, device=device), x.double()[:, None] - y.double()
    errors = {}
    for name, pairs, mask in _sets_with_masks(x, y, device):
        want = (gaussian((steps**2).sum(-1)) * mask) @ b.double()
        errors[name] = error_of(
            *(with_gradients(each, inputs, rates) for each in (gaussian(sqdist(x, y)).on(pairs) @ b, want))
        )
        steps = x.double()[:, None] - y.double()
    cell = torch.tensor([[1, 0, 0], [0.3, 0.9, 0], [-0.2, 0.1, 1.1]], device=device, requires_grad=True)
    pairs, want = kf.pairs.within(x, y, 0.7, cell), 0
    for image in itertools.product(range(-3, 4), repeat=3):
        d2 = ((steps - torch.tensor(image, dtype=torch.float64, device=device) @ cell.double()) ** 2).sum(-1)
        if (is_near := d2.sqrt() <= 0.7).any():
            want = want + (gaussian(d2) * is_near) @ b.double()
    got = gaussian(((kf.rows(x) - kf.cols(y) - pairs.shift(cell)) ** 2).sum(-1)) @ b
    errors["within, periodic"] = error_of(*(with_gradients(each, [*inputs, cell], rates) for each in (got, want)))
    for name, error in errors.items():
        verdict = "" if error <= LARGEST_ERROR else "WRONG "
        print(f"| {name}: values and gradients | dense float64 | | | {verdict}| | {error:.0e} |", flush=True)
    return [error <= LARGEST_ERROR for error in errors.values()]


def ragged_clouds(device):
    """The peer is kernfold's own time for as many pairs, at its rate on the dense benchmark's size."""
    sizes = torch.randint(50, 2001, (1000,))
    labels = torch.arange(len(sizes)).repeat_interleave(sizes).to(device)
    x, y, b = (torch.rand(len(labels), width, device=device) for width in (3, 3, 1))
    n = 102_400 if device == "cuda" else 20_480
    dense_seconds, _ = median_seconds(lambda: gaussian(sqdist(x[:n], y[:n])) @ b[:n], device)
    passed = []
    for name, batch, must in [("", labels, 0.6), (", shuffled", labels[torch.randperm(len(labels))], None)]:
        pairs = kf.pairs.segments(batch)
        seconds, got = median_seconds(lambda pairs=pairs: gaussian(sqdist(x, y)).on(pairs) @ b, device)
        own = batch == 500
        want = gaussian(((x[own].double()[:, None] - y[own].double()) ** 2).sum(-1)) @ b[own].double()
        work, at_dense_rate = f"1,000 clouds of 50 to 2,000 points{name}", dense_seconds * len(pairs) / n**2
        passed.append(report(work, "the dense rate", at_dense_rate, seconds, must, error_of([got[own]], [want])))
    return passed


def diagonals(device, n=16_000, count=200):
    t1, t2 = torch.rand(2, n, 64, device=device)

    def windows():
        return torch.nn.functional.pad(t2, (0, 0, 0, count - 1)).unfold(0, count, 1)

    peers = {
        "loop over offsets": lambda: [(t1[: n - k] * t2[k:]).sum(-1) for k in range(count)],
        "`unfold` and a sum": lambda: (t1[:, :, None] * windows()).sum(1),
        "`unfold` and `bmm`": lambda: t1[:, None] @ windows(),
        "`unfold` and `bmm`, transposed": lambda: windows().mT @ t1[:, :, None],
    }
    peer_seconds, peer = min((median_seconds(call, device)[0], name) for name, call in peers.items())
    pairs = kf.pairs.band(0, count - 1, shape=n)
    seconds, got = median_seconds(lambda: (kf.rows(t1) * kf.cols(t2)).sum(-1).on(pairs).values(), device)
    want = (t1.double()[:, None] @ windows().double())[:, 0]
    want = want[torch.arange(n, device=device)[:, None] + torch.arange(count, device=device) < n]
    return [
        report(f"{count} diagonals, {n:,} by 64", f"torch, {peer}", peer_seconds, seconds, 3, error_of([got], [want]))
    ]


def peak_bytes(call, device):
    """On the host, that of torch's allocations plus that of NumPy's, which hold the tables of a set."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    _, numpy_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    events = sorted((each.start_ns(), each.nbytes()) for each in profile.profiler.kineto_results.events())
    return numpy_peak + max(itertools.accumulate(change for _, change in events))


def _messages(device, name, targets, channels, must):
    nodes, count = 100_000, len(targets)
    sources = torch.randint(nodes, (count,), device=device)
    inputs = [torch.rand(nodes, width, device=device, requires_grad=True) for width in (3, channels)]
    rates = torch.rand(nodes, channels, device=device)

    def with_torch(x, h):
        weights = gaussian(((x.index_select(0, targets) - x.index_select(0, sources)) ** 2).sum(-1))
        total = torch.zeros_like(h).index_add_(0, targets, weights[:, None] * h.index_select(0, sources))
        return with_gradients(total, (x, h), rates)

    def built():
        return kf.pairs.edges(targets, sources, shape=nodes)

    def with_kernfold(x, h, pairs):
        return with_gradients(gaussian(sqdist(x, x)).on(pairs) @ h, (x, h), rates)

    pairs, peer = built(), "torch, gather and `index_add_`"
    peer_seconds, _ = median_seconds(lambda: with_torch(*inputs), device)
    seconds, got = median_seconds(lambda: with_kernfold(*inputs, pairs), device)
    error = error_of(got, with_torch(*(each.double() for each in inputs)))
    passed = [report(name, peer, peer_seconds, seconds, must, error)]
    if must:
        anew, _ = median_seconds(lambda: with_kernfold(*inputs, built()), device)
        passed.append(report("the same, building the set each time", peer, peer_seconds, anew))
        peaks = [
            peak_bytes(call, device) for call in (lambda: with_torch(*inputs), lambda: with_kernfold(*inputs, built()))
        ]
        passed.append(report("the same, peak memory with the set", peer, *peaks, 5, unit="MB"))
    return passed


def messages(device):
    even = torch.randint(100_000, (3_200_000,), device=device)
    uneven = torch.where(torch.arange(len(even), device=device) < 10**6, 0, even)[torch.randperm(len(even))]
    return [
        *_messages(device, "messages with gradients: 3,200,000 edges, 64 channels", even, 64, 3),
        *_messages(device, "messages, a million of them to one node", uneven, 64, None),
        *_messages(device, "messages with 128 channels", even, 128, None),
    ]


def neighbours(device):
    times, passed = {}, []
    for count, must in ((100_000, 1), (1_000_000, None)):
        x, radius = torch.rand(count, 3, dtype=torch.float64), (53.5 / count / (4 / 3 * math.pi)) ** (1 / 3)
        points, host = x.to(device), x.numpy()
        times[count], pairs = median_seconds(lambda p=points, r=radius: kf.pairs.within(p, p, r), device)
        # The tree's fastest way to all neighbours, although it gives each pair in just one direction.
        tree = lambda p=host, r=radius: cKDTree(p, balanced_tree=False).query_pairs(r, output_type="ndarray")  # noqa: E731
        peer_seconds, want = median_seconds(tree, "cpu") if must or device == "cpu" else (None, tree())
        i, j = (each.numpy(force=True) for each in pairs.indices())
        is_same = len(i) == 2 * len(want) + count and np.array_equal(
            np.sort((i * count + j)[i < j]), np.sort(want @ [count, 1])
        )
        work = f"`within`: {count:,} points, {len(i) / count - 1:.0f} neighbours each"
        passed.append(is_same)
        if peer_seconds:
            passed.append(report(work, "`cKDTree` on the CPU", peer_seconds, times[count], must, 1 - is_same))
    work = "`within`: ten times the points"
    return [
        *passed,
        report(work, "13 times the time of 100,000", 13 * times[100_000], times[1_000_000], 1, 1 - is_same),
    ]


JOBS = {job.__name__: job for job in (agreement, ragged_clouds, diagonals, messages, neighbours)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "device", nargs="?", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    print(f"\n{hardware(options.device)}; torch {torch.__version__}\n")
    print("| work | peer | peer | kernfold | ratio | must | error |\n|---|---|--:|--:|--:|--:|--:|")
    passed = []
    for name in options.only:
        torch.manual_seed(0)
        passed += JOBS[name](options.device)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
