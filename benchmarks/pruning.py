"""Time GeomLoss's Sinkhorn on pykeops and on kernfold.keops, and pruned calls on ever more points."""

import argparse
import itertools
import json
import subprocess
import sys

import torch
from jobs import Job
from timing import hardware, median_seconds

SINKHORN_POINTS = {"cpu": 5000, "cuda": 100_000}
SINKHORN_MUST, SINKHORN_AIM = 3, 6
SIZES = {"cpu": (10**4, 10**5, 10**6), "cuda": (10**5, 10**6, 10**7)}
MOST_GROWTH = 14


def sinkhorn_here(device):
    """Prints its time, then its loss and sampled gradients in float32 and in float64."""
    import pykeops.config
    from geomloss import SamplesLoss

    pykeops.config.gpu_available = device == "cuda"
    x, y = torch.rand(2, SINKHORN_POINTS[device], 3, generator=torch.Generator().manual_seed(0)).to(device)

    def call(x, y):
        loss = SamplesLoss("sinkhorn", p=2, blur=0.01, backend="online")(x.requires_grad_(), y)
        return loss, torch.autograd.grad(loss, x)[0]

    def listed(loss, gradient):
        return [[loss.item()], gradient[:: len(x) // 100].flatten().tolist()]

    y = y**2
    seconds, results = median_seconds(lambda: call(x, y), device)
    report = {"seconds": seconds, "found": listed(*results)}
    if pykeops.__name__ == "kernfold.keops":
        import kernfold as kf

        with kf.pruning(False):
            report |= {"unpruned": median_seconds(lambda: call(x, y), device)[0]}
            report |= {"wanted": listed(*call(x.detach().double(), y.double()))}
    print(json.dumps(report))


def sinkhorn(device):
    """Each side has a process of its own, since GeomLoss imports pykeops once."""
    commands = ([sys.executable, *switch, __file__, device, "--here"] for switch in ([], ["-m", "kernfold.keops"]))
    peer, ours = (json.loads(subprocess.check_output(command).splitlines()[-1]) for command in commands)

    def error(report):
        both = (
            (torch.tensor(got), torch.tensor(want)) for got, want in zip(report["found"], ours["wanted"], strict=True)
        )
        return max(float((got - want).abs().max() / want.abs().max()) for got, want in both)

    ratio, must = peer["seconds"] / ours["seconds"], SINKHORN_MUST * (device == "cuda")
    print(
        f"Sinkhorn with its gradient, N = {SINKHORN_POINTS[device]:,}: pykeops {1e3 * peer['seconds']:.4g} ms, "
        f"kernfold.keops {1e3 * ours['seconds']:.4g} ms ({1e3 * ours['unpruned']:.4g} ms unpruned): {ratio:.3g}x"
        f"{f' (must {must}x, aim {SINKHORN_AIM}x)' * bool(must)}; errors {error(peer):.0e} (peer), {error(ours):.0e}",
        flush=True,
    )
    return ratio >= must and error(ours) <= 1e-3


def growth(device):
    """The bandwidth shrinks so that each point keeps as many neighbours."""
    print(f"| work | {' | '.join(f'N = {size:,}, ms' for size in SIZES[device])} | growth | error |")
    print("|---|--:|--:|--:|--:|--:|")
    passed = []
    for work in ("Gaussian", "log-sum-exp", "k-NN"):
        times, errors = [], []
        for size in SIZES[device]:
            job = Job(work, size, bandwidth=size ** (-1 / 3))
            inputs = job.inputs(device)
            seconds, results = median_seconds(lambda job=job, inputs=inputs: job.kernfold(*inputs), device)
            times.append(seconds)
            errors.append(job.error(results, *inputs))
        steps = [later / earlier for earlier, later in itertools.pairwise(times)]
        passed.append(max(steps) <= MOST_GROWTH and max(errors) <= job.largest_error)
        cells = [work, *(f"{1e3 * each:.3g}" for each in times), ", ".join(f"{step:.3g}x" for step in steps)]
        print(f"| {' | '.join(cells)}{' FAILED' * (not passed[-1])} | {max(errors):.0e} |", flush=True)
    return all(passed)


def main():
    parts = {"sinkhorn": sinkhorn, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return sinkhorn_here(options.device)
    print(f"{hardware(options.device)}; torch {torch.__version__}", flush=True)
    passed = [part(options.device) for name, part in parts.items() if options.only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
