"""The benchmark's jobs, each written for kernfold, for its peer and in dense float64."""

import functools
import importlib
import math
from dataclasses import dataclass

import torch

import kernfold as kf

BANDWIDTH = 0.5
FREQUENCY = 20.0


@functools.cache
def _imported(package):
    return importlib.import_module(f"{package}.config"), importlib.import_module(f"{package}.torch").LazyTensor


def lazy_tensor_of(package, on_gpu):
    """From "pykeops" or "kernfold.keops". Left to themselves, both send host tensors through a GPU if there is one."""
    config, LazyTensor = _imported(package)
    config.gpu_available = on_gpu
    return LazyTensor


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


def _phase(x_i, y_j):
    return FREQUENCY * (x_i * y_j).sum(-1)


def _product(work, x_i, y_j, b):
    if work == "complex exponential":
        return (1j * _phase(x_i, y_j)).exp() @ b
    name = {"gradients": "Gaussian", "kf.matern": "Matern 5/2"}.get(work, work)
    return KERNELS[name](((x_i - y_j) ** 2).sum(-1)) @ b


@dataclass(frozen=True)
class Job:
    """`must` and `aim` are targets for the peer's time over kernfold's."""

    work: str  # a kernel's name, "kf.matern", "complex exponential", "log-sum-exp", "k-NN" or "gradients"
    rows: int
    cols: int | None = None
    must: float | None = None
    aim: float | None = None
    peer: str = "pykeops"
    clustered: bool = False
    offset: float = 0
    dtype: torch.dtype = torch.float32
    dimension: int = 3
    columns: int = 1
    neighbours: int = 10
    batches: int | None = None

    def __str__(self):
        work = "Gaussian and gradients in x, y, b" if self.work == "gradients" else self.work
        size = f"N = {self.rows:,}" if self.cols is None else f"M = {self.rows:,}, N = {self.cols:,}"
        details = {
            "float64": self.dtype == torch.float64,
            f"D = {self.dimension}": self.dimension != Job.dimension,
            f"{self.columns} columns": self.columns != Job.columns,
            f"k = {self.neighbours}": self.neighbours != Job.neighbours,
            f"{self.batches} batches": self.batches,
            size: True,
            "clustered": self.clustered,
            f"{self.offset:,} from the origin": self.offset,
        }
        return ", ".join([work, *(text for text, applies in details.items() if applies)])

    @property
    def largest_error(self):
        if self.work == "complex exponential":
            # Its terms cancel, and the phase amplifies its own rounding.
            return 2e-5
        return 2e-6 if self.dtype == torch.float32 else 1e-14

    def inputs(self, device):
        generator = torch.Generator().manual_seed(0)
        m, n, batch = self.rows, self.cols or self.rows, [self.batches] if self.batches else []
        shapes = ((m, self.dimension), (n, self.dimension), (n, self.columns))
        x, y, b = (torch.rand(*batch, *shape, generator=generator, dtype=self.dtype) for shape in shapes)
        if self.clustered:
            centres = torch.rand(20, 3, generator=generator)
            x, y = (0.03 * p + centres[torch.randint(20, (len(p),), generator=generator)] for p in (x, y))
        # Wide points shrink, so that the kernel does not vanish.
        x, y = ((p if self.dimension < 16 else p * 2 / self.dimension**0.5) + self.offset for p in (x, y))
        if self.work == "complex exponential":
            b = torch.complex(b, b.flip(0))
        return [tensor.to(device).requires_grad_(self.work == "gradients") for tensor in (x, y, b)]

    def _results(self, x_i, y_j, nearest, x, y, b):
        if self.work in ("log-sum-exp", "k-NN"):
            d2 = ((x_i - y_j) ** 2).sum(-1)
            return [nearest(d2, self.neighbours, x.ndim - 1) if self.work == "k-NN" else _scores(d2).logsumexp(dim=1)]
        result = _product(self.work, x_i, y_j, b)
        return [result, *torch.autograd.grad(result.sum(), (x, y, b))] if self.work == "gradients" else [result]

    def kernfold(self, x, y, b):
        if self.work == "kf.matern":
            return [kf.matern(((kf.rows(x) - kf.cols(y)) ** 2).sum(-1) / BANDWIDTH**2, 2.5) @ b]
        return self._results(kf.rows(x), kf.cols(y), lambda d2, k, axis: d2.kmin(k, axis)[1], x, y, b)

    def keops(self, x, y, b):
        return self.pykeops(x, y, b, "kernfold.keops")

    def pykeops(self, x, y, b, package="pykeops"):
        LazyTensor = lazy_tensor_of(package, x.is_cuda)
        x_i, y_j = LazyTensor(x[..., :, None, :]), LazyTensor(y[..., None, :, :])
        if self.work == "complex exponential":
            # Its `@` takes no complex numbers, and `exp1j` spares it the exponential of a real part.
            return [(_phase(x_i, y_j).exp1j() * LazyTensor(b[None])).sum(dim=1)]
        return self._results(x_i, y_j, lambda d2, k, axis: d2.argKmin(k, dim=axis), x, y, b)

    def run_peer(self, x, y, b):
        return self.pykeops(x, y, b) if self.peer == "pykeops" else [_compiled_gaussian(x, y, b)]

    def error(self, results, x, y, b):
        """The largest error on sampled points (of the last batch) against float64, relative to the largest value."""
        if self.batches:
            x, y, b, *results = (tensor[-1] for tensor in (x, y, b, *results))
        x, y, b = (tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in (x, y, b))
        samples = max(min(64, 2 * 10**7 // len(y)), 2)
        i, j = (torch.linspace(0, len(points) - 1, samples, device=x.device).long() for points in (x, y))
        d2 = ((x[i, None] - y) ** 2).sum(-1)
        got = [results[0][i]]
        if self.work == "log-sum-exp":
            want = [_scores(d2).logsumexp(1)]
        elif self.work == "k-NN":
            got, want = [d2.gather(1, got[0])], [d2.topk(self.neighbours, largest=False).values]
        else:
            want = [_product(self.work, x[i, None], y, b)]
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


def _variants(size, must, laplace=(None, None)):
    """The target for the Gaussian holds on other data, and for other kernels as far as their arithmetic allows."""
    odd = Job("Gaussian", size - size // 33, size + size // 17 + 1, must=must)
    others = [Job("Laplace", size, None, *laplace), Job("Cauchy", size), Job("Matern 5/2", size)]
    moved = [Job("Gaussian", size, must=must, clustered=True), Job("Gaussian", size, must=must, offset=100)]
    return [odd, *moved, *others]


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
        Job("Gaussian", 102_400, must=1.2, aim=2, dtype=torch.float64),
        Job("Matern 5/2", 102_400, must=1.2, aim=3, dimension=8, columns=16),
        Job("kf.matern", 102_400, must=1.2, aim=3, dimension=8, columns=16),
        Job("k-NN", 2048, must=1.3, aim=3, neighbours=20, batches=64),
        Job("k-NN", 32_768, neighbours=256),
        Job("Gaussian", 16_384, dimension=128),
        Job("Gaussian", 16_384, columns=128),
    ],
    "cpu": [
        Job("Gaussian", 20_480, must=12, aim=20),
        Job("Gaussian", 20_480, must=1.5, aim=3, peer="torch.compile"),
        Job("log-sum-exp", 20_480, must=10, aim=16),
        Job("gradients", 10_000, must=10, aim=20),
        Job("k-NN", 20_480, must=3),
        Job("Gaussian", 100, must=4, aim=10),
        *_variants(20_480, must=12, laplace=(4, 10)),
        Job("Gaussian", 20_480, must=4, aim=10, dtype=torch.float64),
        Job("complex exponential", 20_480, must=4, aim=10),
    ],
    "many-cores": [Job("Gaussian", 40_960, must=22, aim=40), Job("Gaussian", 40_960, peer="torch.compile")],
}
FIRST_CALL = Job("Gaussian", 100, must=20, aim=60)
