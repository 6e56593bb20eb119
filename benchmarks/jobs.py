"""The benchmark's jobs, each written for kernfold, for its peer and in dense float64."""

import math
from dataclasses import dataclass

import torch

import kernfold as kf

BANDWIDTH = 0.5
NEIGHBOURS = 10


def _matern(d2):
    r = (5 * d2).sqrt() / BANDWIDTH
    return (1 + r + r**2 / 3) * (-r).exp()


# The same text serves kernfold's lazy arrays, pykeops's and dense tensors.
KERNELS = {
    "Gaussian": lambda d2: (-d2 / (2 * BANDWIDTH**2)).exp(),
    "Laplace": lambda d2: (-d2.sqrt() / BANDWIDTH).exp(),
    "Cauchy": lambda d2: 1 / (1 + d2 / BANDWIDTH**2),
    "Matern 5/2": _matern,
}


def _scores(d2):
    return -d2 / (2 * BANDWIDTH**2)


@dataclass(frozen=True)
class Job:
    """`must` and `aim` are targets for the peer's time over kernfold's."""

    work: str  # a kernel's name, "log-sum-exp", "k-NN" or "gradients"
    rows: int
    cols: int | None = None
    must: float | None = None
    aim: float | None = None
    peer: str = "pykeops"
    clustered: bool = False

    def __str__(self):
        work = "Gaussian and gradients in x, y, b" if self.work == "gradients" else self.work
        size = f"N = {self.rows:,}" if self.cols is None else f"M = {self.rows:,}, N = {self.cols:,}"
        return f"{work}, {size}{', clustered' if self.clustered else ''}"

    def inputs(self, device):
        generator = torch.Generator().manual_seed(0)
        m, n = self.rows, self.cols or self.rows
        x, y, b = (torch.rand(shape, generator=generator) for shape in ((m, 3), (n, 3), (n, 1)))
        if self.clustered:
            centres = torch.rand(20, 3, generator=generator)
            x, y = (0.03 * p + centres[torch.randint(20, (len(p),), generator=generator)] for p in (x, y))
        return [tensor.to(device).requires_grad_(self.work == "gradients") for tensor in (x, y, b)]

    def _product(self, d2, x, y, b):
        if self.work != "gradients":
            return [KERNELS[self.work](d2) @ b]
        result = KERNELS["Gaussian"](d2) @ b
        return [result, *torch.autograd.grad(result.sum(), (x, y, b))]

    def kernfold(self, x, y, b):
        d2 = ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)
        if self.work == "log-sum-exp":
            return [_scores(d2).logsumexp(axis=1)]
        return [d2.kmin(NEIGHBOURS, axis=1)[1]] if self.work == "k-NN" else self._product(d2, x, y, b)

    def pykeops(self, x, y, b):
        import pykeops
        from pykeops.torch import LazyTensor

        # Left to itself, pykeops sends host tensors through a GPU if there is one.
        pykeops.config.gpu_available = x.is_cuda
        d2 = ((LazyTensor(x[:, None, :]) - LazyTensor(y[None, :, :])) ** 2).sum(-1)
        if self.work == "log-sum-exp":
            return [_scores(d2).logsumexp(dim=1)]
        return [d2.argKmin(NEIGHBOURS, dim=1)] if self.work == "k-NN" else self._product(d2, x, y, b)

    def run_peer(self, x, y, b):
        return self.pykeops(x, y, b) if self.peer == "pykeops" else [_compiled_gaussian(x, y, b)]

    def error(self, results, x, y, b):
        """The largest error on sampled points against float64, relative to the largest true value."""
        x, y, b = (tensor.detach().double() for tensor in (x, y, b))
        samples = max(min(64, 2 * 10**7 // len(y)), 2)
        i, j = (torch.linspace(0, len(points) - 1, samples, device=x.device).long() for points in (x, y))
        d2 = ((x[i, None] - y) ** 2).sum(-1)
        got = [results[0][i]]
        if self.work == "log-sum-exp":
            want = [_scores(d2).logsumexp(1)]
        elif self.work == "k-NN":
            got, want = [d2.gather(1, got[0])], [d2.topk(NEIGHBOURS, largest=False).values]
        else:
            want = [KERNELS.get(self.work, KERNELS["Gaussian"])(d2) @ b]
        if self.work == "gradients":
            got += [results[1][i], results[2][j], results[3][j]]
            want += _gaussian_gradients(x, y, b, i, j)
        errors = [
            float((g.detach().reshape(w.shape) - w).abs().max() / w.abs().max()) for g, w in zip(got, want, strict=True)
        ]
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def _gaussian_gradients(x, y, b, i, j):
    def total(x, y, b):
        return (KERNELS["Gaussian"](((x[:, None] - y) ** 2).sum(-1)) @ b).sum()

    return [torch.func.grad(total)(x[i], y, b), *torch.func.grad(total, (1, 2))(x, y[j], b[j])]


def _gaussian_for_torch_compile(x, y, b):
    """The form that compiles best: the sum over coordinates unrolled, and y transposed."""
    columns = y.T.contiguous()
    d2 = sum((x[:, axis, None] - columns[axis]) ** 2 for axis in range(3))
    return (KERNELS["Gaussian"](d2) * b[:, 0]).sum(1, keepdim=True)


_compiled_gaussian = torch.compile(_gaussian_for_torch_compile, dynamic=False)


def _variants(size, must):
    """The target for the Gaussian holds on other data, and for other kernels as far as their arithmetic allows."""
    odd = Job("Gaussian", size - size // 33, size + size // 17 + 1, must=must)
    return [odd, Job("Gaussian", size, must=must, clustered=True), *(Job(name, size) for name in list(KERNELS)[1:])]


SUITES = {
    "gpu": [
        Job("Gaussian", 1000, must=3, aim=8),
        Job("Gaussian", 10_240, must=4, aim=8),
        Job("Gaussian", 102_400, must=1.8, aim=2.7),
        Job("Gaussian", 1_024_000, must=1.2, aim=1.8),
        Job("log-sum-exp", 102_400, must=2, aim=3.3),
        Job("k-NN", 102_400, must=1.8),
        Job("gradients", 102_400, must=2.2, aim=3.5),
        Job("Gaussian", 512, 10_240_000, must=80, aim=200),
        *_variants(102_400, must=1.8),
    ],
    "cpu": [
        Job("Gaussian", 20_480, must=12, aim=20),
        Job("Gaussian", 20_480, must=1.5, aim=3, peer="torch.compile"),
        Job("log-sum-exp", 20_480, must=10, aim=16),
        Job("gradients", 10_000, must=10, aim=20),
        Job("k-NN", 20_480, must=3),
        Job("Gaussian", 100, must=4, aim=10),
        *_variants(20_480, must=12),
    ],
    "many-cores": [Job("Gaussian", 40_960, must=22, aim=40), Job("Gaussian", 40_960, peer="torch.compile")],
}
FIRST_CALL = Job("Gaussian", 100, must=20, aim=60)
