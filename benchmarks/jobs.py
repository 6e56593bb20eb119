"""The benchmark's jobs, each written for kernfold, for its peer and in dense float64."""

import functools
import importlib
import math
from dataclasses import dataclass

import torch
from scipy.spatial import cKDTree

import kernfold as kf

BANDWIDTH = 0.5
FREQUENCY = 20.0
# At a time. On 2 cores, torch is fastest with 128 to 1,024.
TORCH_ROWS = 512


@functools.cache
def _imported(package):
    return importlib.import_module(f"{package}.config"), importlib.import_module(f"{package}.torch").LazyTensor


def lazy_tensor_of(package, on_gpu):
    """From "pykeops" or "kernfold.keops". Left to themselves, both send host tensors through a GPU if there is one."""
    config, LazyTensor = _imported(package)
    config.gpu_available = on_gpu
    return LazyTensor


def _matern(d2, s=BANDWIDTH):
    r = (5 * d2).sqrt() / s
    return (1 + r + r**2 / 3) * (-r).exp()


# The same text serves kernfold's lazy arrays, pykeops's and dense tensors.
KERNELS = {
    "Gaussian": lambda d2, s=BANDWIDTH: _scores(d2, s).exp(),
    "Laplace": lambda d2, s=BANDWIDTH: (-d2.sqrt() / s).exp(),
    "Cauchy": lambda d2, s=BANDWIDTH: 1 / (1 + d2 / s**2),
    "Matern 5/2": _matern,
}


def _scores(d2, s):
    return -d2 / (2 * s**2)


def _phase(x_i, y_j):
    return FREQUENCY * (x_i * y_j).sum(-1)


def _product(work, x_i, y_j, b, s):
    if work == "complex exponential":
        return (1j * _phase(x_i, y_j)).exp() @ b
    if work == "dot product":
        return (x_i * y_j).sum(-1) @ b
    if work == "attention":
        return (x_i * y_j).sum(-1).softmax(1) @ b
    name = {"gradients": "Gaussian", "kf.matern": "Matern 5/2"}.get(work, work)
    return KERNELS[name](((x_i - y_j) ** 2).sum(-1), s) @ b


def _in_clusters(points, generator, size):
    centres = torch.rand(20, points.shape[-1], generator=generator)
    return [size * each + centres[torch.randint(20, (len(each),), generator=generator)] for each in points]


def _with_outliers(points, generator):
    """One point in a thousand is up to 1,000 away from the clusters."""
    points = torch.stack(_in_clusters(points, generator, 0.01))
    points[:, ::1000] = 1000 * torch.rand(points[:, ::1000].shape, generator=generator)
    return points


def _on_a_sphere(points, generator):
    directions = torch.randn(points.shape, generator=generator)
    return directions / (2 * directions.norm(dim=-1, keepdim=True))


def _of_a_photograph(points, generator):
    from sklearn.datasets import load_sample_image

    colours = torch.tensor(load_sample_image("china.jpg")).reshape(-1, 3) / 255
    return [colours[torch.randperm(len(colours), generator=generator)[: len(each)]] for each in points]


# From the even points of both sides.
SHAPES = {
    "clustered": functools.partial(_in_clusters, size=0.03),
    "tight clusters with far outliers": _with_outliers,
    "on a sphere": _on_a_sphere,
    "the colours of a photograph": _of_a_photograph,
}


@dataclass(frozen=True)
class Job:
    """`must` and `aim` are targets for the peer's time over kernfold's."""

    # A kernel's name, "kf.matern", "complex exponential", "dot product", "attention", "log-sum-exp", "k-NN"
    # or "gradients".
    work: str
    rows: int
    cols: int | None = None
    must: float | None = None
    aim: float | None = None
    peer: str = "pykeops"
    shape: str | None = None
    bandwidth: float = BANDWIDTH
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
            str(self.dtype).removeprefix("torch."): self.dtype != Job.dtype,
            f"D = {self.dimension}": self.dimension != Job.dimension,
            f"{self.columns} columns": self.columns != Job.columns,
            f"k = {self.neighbours}": self.neighbours != Job.neighbours,
            f"{self.batches} batches": self.batches,
            size: True,
            f"s = {self.bandwidth:.2g}": self.bandwidth != BANDWIDTH,
            self.shape: self.shape,
            f"{self.offset:,} from the origin": self.offset,
        }
        return ", ".join([work, *(text for text, applies in details.items() if applies)])

    @property
    def largest_error(self):
        if self.dtype.itemsize == 2:
            return torch.finfo(self.dtype).eps
        if self.work == "complex exponential":
            # Its terms cancel, and the phase amplifies its own rounding.
            return 2e-5
        if self.bandwidth != BANDWIDTH:
            # Few terms count, and each amplifies the rounding of its exponent.
            return 20 * torch.finfo(self.dtype).eps
        return 2e-6 if self.dtype == torch.float32 else 1e-14

    def inputs(self, device):
        generator = torch.Generator().manual_seed(0)
        m, n, batch = self.rows, self.cols or self.rows, [self.batches] if self.batches else []
        shapes = ((m, self.dimension), (n, self.dimension), (n, self.columns))
        x, y, b = (torch.rand(*batch, *shape, generator=generator, dtype=self.dtype) for shape in shapes)
        if self.shape:
            x, y = SHAPES[self.shape](torch.stack([x, y]), generator)
        # Wide points shrink, so that the kernel does not vanish.
        x, y = ((p if self.dimension < 16 else p * 2 / self.dimension**0.5) + self.offset for p in (x, y))
        if self.work == "complex exponential":
            b = torch.complex(b, b.flip(0))
        return [tensor.to(device).requires_grad_(self.work == "gradients") for tensor in (x, y, b)]

    def _results(self, x_i, y_j, nearest, x, y, b):
        if self.work in ("log-sum-exp", "k-NN"):
            d2 = ((x_i - y_j) ** 2).sum(-1)
            return [
                nearest(d2, self.neighbours, x.ndim - 1)
                if self.work == "k-NN"
                else _scores(d2, self.bandwidth).logsumexp(dim=1)
            ]
        result = _product(self.work, x_i, y_j, b, self.bandwidth)
        return [result, *torch.autograd.grad(result.sum(), (x, y, b))] if self.work == "gradients" else [result]

    def kernfold(self, x, y, b):
        if self.work == "kf.matern":
            return [kf.matern(((kf.rows(x) - kf.cols(y)) ** 2).sum(-1) / self.bandwidth**2, 2.5) @ b]
        return self._results(kf.rows(x), kf.cols(y), lambda d2, k, axis: d2.kmin(k, axis)[1], x, y, b)

    def keops(self, x, y, b):
        return self.pykeops(x, y, b, "kernfold.keops")

    def pykeops(self, x, y, b, package="pykeops"):
        LazyTensor = lazy_tensor_of(package, x.is_cuda)
        x_i, y_j = LazyTensor(x[..., :, None, :]), LazyTensor(y[..., None, :, :])
        if self.work == "complex exponential":
            # Its `@` takes no complex numbers, and `exp1j` spares it the exponential of a real part.
            return [(_phase(x_i, y_j).exp1j() * LazyTensor(b[None])).sum(dim=1)]
        if self.work == "attention":
            return [(x_i * y_j).sum(-1).sumsoftmaxweight(LazyTensor(b[None]), dim=1)]
        return self._results(x_i, y_j, lambda d2, k, axis: d2.argKmin(k, dim=axis), x, y, b)

    def run_peer(self, x, y, b):
        if self.peer == "prune=False":
            with kf.pruning(False):
                return self.kernfold(x, y, b)
        if self.peer == "cKDTree":
            tree = cKDTree(y.numpy(), balanced_tree=False)
            return [torch.from_numpy(tree.query(x.numpy(), self.neighbours, workers=-1)[1])]
        if self.peer == "torch":
            return [_in_torch(self, x, y, b)]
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
            want = [_scores(d2, self.bandwidth).logsumexp(1)]
        elif self.work == "k-NN":
            got, want = [d2.gather(1, got[0])], [d2.topk(self.neighbours, largest=False).values]
        else:
            want = [_product(self.work, x[i, None], y, b, self.bandwidth)]
        if self.work == "gradients":
            got += [results[1][i], results[2][j], results[3][j]]
            want += _gaussian_gradients(x, y, b, i, j, self.bandwidth)
        errors = [
            float((g.detach().reshape(w.shape) - w).abs().max() / w.abs().max()) for g, w in zip(got, want, strict=True)
        ]
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def _gaussian_gradients(x, y, b, i, j, s):
    def total(x, y, b):
        return (KERNELS["Gaussian"](((x[:, None] - y) ** 2).sum(-1), s) @ b).sum()

    return [torch.func.grad(total)(x[i], y, b), *torch.func.grad(total, (1, 2))(x, y[j], b[j])]


def _in_torch(job, x, y, b):
    """Its fused attention, or else its matrix product in chunks."""
    if job.work == "attention":
        return torch.nn.functional.scaled_dot_product_attention(*(each[None, None] for each in (x, y, b)), scale=1)[
            0, 0
        ]
    if job.work == "k-NN":
        norms = (y * y).sum(1)
        scores = (torch.addmm(norms, rows, y.T, alpha=-2) for rows in x.split(TORCH_ROWS))
        return torch.cat([each.topk(job.neighbours, largest=False).indices for each in scores])
    scale = -1 / (2 * job.bandwidth**2)
    return torch.cat([torch.cdist(rows, y).square_().mul_(scale).exp_() @ b for rows in x.split(TORCH_ROWS)])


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
    moved = [Job("Gaussian", size, must=must, shape="clustered"), Job("Gaussian", size, must=must, offset=100)]
    return [odd, *moved, *others]


def _unpruned(size, s):
    """kernfold against itself, on other formulas and on uneven points. In D dimensions, as many lie within s."""
    job = functools.partial(Job, rows=size, peer="prune=False", bandwidth=s)
    searches = functools.partial(job, "k-NN", bandwidth=BANDWIDTH)
    jobs = [job(work) for work in ("Laplace", "Matern 5/2", "log-sum-exp", "gradients")]
    jobs += [job("Gaussian", dtype=torch.float64), job("Gaussian", columns=16), searches(neighbours=100)]
    for shape, width in (("tight clusters with far outliers", s / 10), ("the colours of a photograph", s)):
        rows = min(size, 273_280) if "photograph" in shape else size
        jobs += [job("Gaussian", rows=rows, shape=shape, bandwidth=width), searches(rows=rows, shape=shape)]
    jobs.append(searches(shape="on a sphere"))
    for dimension in (1, 2, 6):
        width = (2 * math.pi) ** (1.5 / dimension - 0.5) * s ** (3 / dimension)
        jobs += [job("Gaussian", dimension=dimension, bandwidth=width), searches(dimension=dimension)]
    return jobs


_FAR_SPHERE = {"bandwidth": 0.01, "shape": "on a sphere", "offset": 100}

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
        *(Job("Gaussian", *sizes, bandwidth=0.15) for sizes in ([102_400], [99_297, 108_424])),
        Job("Gaussian", 102_400, must=1.2, aim=2, dtype=torch.float64),
        Job("Matern 5/2", 102_400, must=1.2, aim=3, dimension=8, columns=16),
        Job("kf.matern", 102_400, must=1.2, aim=3, dimension=8, columns=16),
        Job("k-NN", 2048, must=1.3, aim=3, neighbours=20, batches=64),
        Job("k-NN", 32_768, neighbours=256),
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
    "gpu-pruning": [
        Job("Gaussian", 1_024_000, must=25, aim=70, bandwidth=0.01),
        Job("Gaussian", 1_024_000, must=12, aim=35, bandwidth=0.02),
        Job("Gaussian", 1_024_000, must=3.5, aim=7, bandwidth=0.05),
        Job("Gaussian", 1_024_000, must=20, aim=50, **_FAR_SPHERE),
        Job("k-NN", 1_024_000, must=35, aim=120),
        *(Job("Gaussian", size, must=0.95, aim=1, peer="prune=False") for size in (90_000, 102_400, 512_000)),
    ],
    "cpu-pruning": [
        Job("Gaussian", 20_000, must=100, aim=300, bandwidth=0.01),
        Job("Gaussian", 20_000, must=100, aim=300, **_FAR_SPHERE),
        Job("Gaussian", 20_000, must=3, aim=10, bandwidth=0.01, peer="prune=False"),
        Job("Gaussian", 20_000, must=3, aim=10, peer="prune=False", **_FAR_SPHERE),
        Job("k-NN", 50_000, must=25, aim=80),
        Job("k-NN", 204_800, must=1, aim=3, peer="cKDTree"),
        *(Job("Gaussian", size, must=0.95, aim=1, peer="prune=False") for size in (8000, 20_000)),
    ],
    "cpu-wide": [
        Job("Gaussian", 10_240, must=1.5, aim=2.5, dimension=64, peer="torch"),
        Job("k-NN", 10_000, must=15, aim=30, dimension=100),
        Job("k-NN", 10_000, dimension=100, peer="torch"),
        *(Job("Gaussian", 10_240, dimension=width, peer="torch") for width in (16, 128, 784)),
        Job("Gaussian", 10_240, dimension=64, dtype=torch.float64, peer="torch"),
        Job("Gaussian", 10_240, columns=64, peer="torch"),
        Job("attention", 10_240, dimension=64, columns=64, peer="torch"),
        *(Job(work, 10_240, dimension=64) for work in ("Gaussian", "gradients")),
        Job("attention", 10_240, dimension=64, columns=64),
    ],
    "gpu-wide": [
        Job("Gaussian", 102_400, must=3.5, aim=6, dimension=16),
        Job("Gaussian", 102_400, must=7, aim=14, dimension=64),
        Job("Gaussian", 102_400, must=7, aim=14, dimension=128),
        Job("gradients", 102_400, must=5, aim=12, dimension=64),
        *(Job(work, 100_000, must=5, aim=12, dimension=100) for work in ("Laplace", "k-NN")),
        Job("k-NN", 10_000, 1_000_000, must=3, aim=8, dimension=128, peer="torch"),
        Job("attention", 32_768, must=1.3, aim=4, dimension=64, columns=64, peer="torch"),
        Job("attention", 32_768, must=0.35, aim=1, dimension=64, columns=64, peer="torch", dtype=torch.bfloat16),
        Job("dot product", 10_000, must=5, aim=15, dimension=700, dtype=torch.float64),
        Job("Gaussian", 99_297, 108_424, must=7, dimension=64),
        Job("Gaussian", 102_400, must=7, dimension=64, shape="clustered"),
        Job("Matern 5/2", 102_400, dimension=64),
        Job("log-sum-exp", 102_400, dimension=64),
        Job("Gaussian", 16_384, columns=128),
    ],
    "gpu-uneven": _unpruned(512_000, 0.01),
    "cpu-uneven": _unpruned(50_000, 0.01),
    "many-cores": [Job("Gaussian", 40_960, must=22, aim=40), Job("Gaussian", 40_960, peer="torch.compile")],
}
FIRST_CALL = Job("Gaussian", 100, must=20, aim=60)
