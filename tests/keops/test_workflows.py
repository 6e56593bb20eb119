"""End-to-end jobs on the public pykeops API, each checked against an
independent dense, scikit-learn or SciPy reference.

Comments starting with WORKAROUND mark where pykeops needs other code than dense tensors would.
"""

import math

import numpy as np
import pytest
import torch
from pykeops.numpy import LazyTensor as NumpyLazyTensor
from pykeops.torch import LazyTensor

pytestmark = pytest.mark.usefixtures("on_device")

F64 = torch.float64


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rows(t):
    return LazyTensor(t.unsqueeze(-2))


def cols(t):
    return LazyTensor(t.unsqueeze(-3))


def lazy_sqdist(x, y):
    return ((rows(x) - cols(y)) ** 2).sum(-1)


def dense_sqdist(x, y):
    return ((x.unsqueeze(-2) - y.unsqueeze(-3)) ** 2).sum(-1)


def check(got, want, tol):
    """Same shape, and largest error at most tol times the largest entry."""
    got, want = (torch.as_tensor(t, device="cpu").detach() for t in (got, want))
    assert got.shape == want.shape
    scale = want.abs().max().item()
    assert scale > 0, "a zero reference would make the check vacuous"
    error = (got - want).abs().max().item() / scale
    assert error <= tol, f"relative error {error:.2e} > {tol:.0e}"


def check_all(got, want, tol):
    for g, w in zip(got, want, strict=True):
        check(g, w, tol)


def sphere_mesh(n):
    from scipy.spatial import ConvexHull

    k = np.arange(n) + 0.5
    z, angle = 1 - 2 * k / n, k * math.pi * (3 - math.sqrt(5))
    r = np.sqrt(1 - z**2)
    points = np.stack([r * np.cos(angle), r * np.sin(angle), z], 1)
    return torch.tensor(points), torch.tensor(ConvexHull(points).simplices).long()


def test_lddmm_varifold():
    """Shoot a sphere towards an ellipsoid; backpropagate through grad(H)."""
    source, faces = sphere_mesh(200)
    target, target_faces = sphere_mesh(240)
    target = target * torch.tensor([1.3, 0.8, 1.0]) + 0.1

    def hamiltonian(p, q, lazy):
        d2 = lazy_sqdist(q, q) if lazy else dense_sqdist(q, q)
        return 0.5 * (p * ((-2.0 * d2).exp() @ p)).sum()

    def varifold(vertices, triangles):
        a, b, c = vertices[triangles].unbind(1)
        normal = 0.5 * torch.linalg.cross(b - a, c - a)
        area = normal.norm(dim=1, keepdim=True)
        return (a + b + c) / 3, normal / area, area

    def inner(mu, nu, lazy):
        (x, u, a), (y, v, b) = mu, nu
        d2 = lazy_sqdist(x, y) if lazy else dense_sqdist(x, y)
        cosine = (rows(u) | cols(v)) if lazy else u @ v.T
        return (a * (((-4.0 * d2).exp() * cosine**2) @ b)).sum()

    def energy(p0, lazy):
        def field(p, q):
            dp, dq = torch.autograd.grad(hamiltonian(p, q, lazy), (p, q), create_graph=True)
            return -dq, dp

        p, q, h = p0, source.clone().requires_grad_(), 0.2
        start = hamiltonian(p, q, lazy)
        for _ in range(5):  # explicit midpoint
            vp, vq = field(p, q)
            vp, vq = field(p + h / 2 * vp, q + h / 2 * vq)
            p, q = p + h * vp, q + h * vq
        check(hamiltonian(p, q, lazy), start, 1e-2)  # conserved along geodesics
        mu, nu = varifold(q, faces), varifold(target, target_faces)
        fit = inner(mu, mu, lazy) - 2 * inner(mu, nu, lazy) + inner(nu, nu, lazy)
        loss = 0.1 * start + fit
        return loss, torch.autograd.grad(loss, p0)[0], q

    p0 = (0.01 * torch.randn_like(source)).requires_grad_()
    got = energy(p0, True)
    check_all(got, energy(p0, False), 1e-9)
    assert energy(p0 - 1e-3 * got[1], True)[0] < got[0]


def test_kernel_ridge_hypergradient():
    """Validation loss of a GP mean, differentiated in lengthscales and noise."""
    from sklearn.kernel_ridge import KernelRidge

    x, z = torch.rand(800, 3, dtype=F64), torch.rand(200, 3, dtype=F64)

    def truth(t):
        return torch.sin(6 * t[:, :1]) * t[:, 1:2]

    y = truth(x) + 0.1 * torch.randn(800, 1, dtype=F64)
    length = torch.tensor([0.3, 0.5, 0.9], dtype=F64, requires_grad=True)
    noise = torch.tensor(0.1, dtype=F64, requires_grad=True)

    def predict(lazy):
        sqdist = lazy_sqdist if lazy else dense_sqdist
        xs, zs = x / length, z / length
        gram = (-0.5 * sqdist(xs, xs)).exp()
        if lazy:
            # WORKAROUND: alpha gets no gradient, so solve (K/s + I) w = y/s.
            scaled = gram * LazyTensor((1 / noise).view(1))
            w = scaled.solve(rows(y / noise), alpha=1.0, eps=1e-10)
        else:
            w = torch.linalg.solve(gram + noise * torch.eye(len(x), dtype=F64), y)
        mean = (-0.5 * sqdist(zs, xs)).exp() @ w
        return mean, *torch.autograd.grad(((mean - truth(z)) ** 2).sum(), (length, noise))

    got = predict(True)
    check_all(got, predict(False), 1e-6)
    scale = length.numpy(force=True)
    ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(x.numpy(force=True) / scale, y.numpy(force=True))
    check(got[0], ridge.predict(z.numpy(force=True) / scale).reshape(-1, 1), 1e-7)


def test_digits_kmeans_knn():
    """Lloyd iterations and a 5-NN classifier in dimension 64."""
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_digits
    from sklearn.neighbors import KNeighborsClassifier

    data, labels = load_digits(return_X_y=True)
    # Pixels are integers: jitter them so that no tie-breaking rule is tested.
    data = data + 1e-3 * np.random.default_rng(0).standard_normal(data.shape)
    x = torch.tensor(data)

    centres, previous = x[:10].clone(), None
    for _ in range(100):
        assigned = lazy_sqdist(x, centres).argmin(dim=1).view(-1)
        if previous is not None and torch.equal(assigned, previous):
            break
        totals = torch.zeros_like(centres).index_add_(0, assigned, x)
        centres, previous = totals / assigned.bincount(minlength=10)[:, None], assigned
    kmeans = KMeans(10, init=data[:10], n_init=1, tol=0).fit(data)
    assert np.array_equal(assigned.numpy(force=True), kmeans.labels_)
    check(centres, kmeans.cluster_centers_, 1e-10)

    d2, index = lazy_sqdist(x[1200:], x[:1200]).Kmin_argKmin(5, dim=1)
    votes = torch.nn.functional.one_hot(torch.tensor(labels)[index], 10).sum(1).argmax(1)
    knn = KNeighborsClassifier(5).fit(data[:1200], labels[:1200])
    distance, neighbours = knn.kneighbors(data[1200:])
    assert np.array_equal(index.numpy(force=True), neighbours)
    check(d2.sqrt(), distance, 1e-10)
    assert np.array_equal(votes.numpy(force=True), knn.predict(data[1200:]))
    assert (votes.numpy(force=True) == labels[1200:]).mean() > 0.95


def test_spectral_embedding():
    """Leading eigenpairs of a normalised affinity through ARPACK."""
    from scipy.linalg import eigh, subspace_angles
    from scipy.sparse import diags
    from scipy.sparse.linalg import aslinearoperator, eigsh
    from scipy.spatial.distance import cdist
    from sklearn.datasets import make_swiss_roll

    n = 1000
    x, _ = make_swiss_roll(n, noise=0.05, random_state=0)
    x = np.ascontiguousarray(x)
    d2 = ((NumpyLazyTensor(x[:, None]) - NumpyLazyTensor(x[None])) ** 2).sum(-1)
    affinity = aslinearoperator((-d2 / 8).exp())
    scale = aslinearoperator(diags((affinity @ np.ones(n)) ** -0.5))
    start = np.random.default_rng(0).standard_normal(n)
    values, vectors = eigsh(scale @ affinity @ scale, k=5, which="LA", v0=start)

    w = np.exp(-cdist(x, x, "sqeuclidean") / 8)
    degree = w.sum(1)
    want, basis = eigh(w / np.sqrt(np.outer(degree, degree)), subset_by_index=(n - 5, n - 1))
    check(values, want, 1e-10)
    assert subspace_angles(vectors, basis).max() < 1e-7


def test_geomloss_backends():
    """Sinkhorn divergence and its gradient, online and multiscale."""
    import geomloss

    x = torch.rand(900, 3, requires_grad=True)
    y = torch.rand(1000, 3) ** 2 + 0.2

    def run(backend):
        loss = geomloss.SamplesLoss("sinkhorn", p=2, blur=0.05, scaling=0.9, backend=backend)(x, y)
        return loss, torch.autograd.grad(loss, x)[0]

    want = run("tensorized")
    check_all(run("online"), want, 1e-3)
    loss, gradient = run("multiscale")  # a different, approximate algorithm
    check(loss, want[0], 1e-2)
    assert (gradient - want[1]).norm() < 0.05 * want[1].norm()


def test_gpytorch_exact_gp():
    """Posterior mean and marginal-likelihood gradient, Matern 5/2 and RBF."""
    import gpytorch
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, z = torch.rand(400, 2, dtype=F64), torch.rand(100, 2, dtype=F64)
    y = torch.sin(5 * x[:, 0]) * x[:, 1] + 0.2 * torch.randn(400, dtype=F64)

    class Model(gpytorch.models.ExactGP):
        def __init__(self, kernel):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = kernel

        def forward(self, t):
            return gpytorch.distributions.MultivariateNormal(t.new_zeros(len(t)), self.kernel(t))

    def run(kernel):
        model = Model(kernel).double()
        model.kernel.lengthscale, model.likelihood.noise = 0.25, 0.125
        s = gpytorch.settings
        # WORKAROUND: below max_cholesky_size, gpytorch silently skips KeOps.
        with s.max_cholesky_size(10), s.cg_tolerance(1e-5), s.eval_cg_tolerance(1e-5):
            if isinstance(kernel, gpytorch.kernels.keops.keops_kernel.KeOpsKernel):
                assert isinstance(kernel(x).evaluate_kernel().covar_mat, LazyTensor)
            torch.manual_seed(1)  # same log-determinant probes on both sides
            mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
            gradient = torch.cat([g.flatten() for g in torch.autograd.grad(mll, list(model.parameters()))])
            with torch.no_grad(), s.skip_posterior_variances():
                return mll, gradient, model.eval()(z).mean

    k = gpytorch.kernels
    for lazy, dense, reference in [
        (k.keops.MaternKernel(nu=2.5), k.MaternKernel(nu=2.5), kernels.Matern(0.25, nu=2.5)),
        (k.keops.RBFKernel(), k.RBFKernel(), kernels.RBF(0.25)),
    ]:
        got = run(lazy)
        check_all(got, run(dense), 1e-3)
        exact = GaussianProcessRegressor(reference, alpha=0.125, optimizer=None).fit(
            x.numpy(force=True), y.numpy(force=True)
        )
        check(got[2], exact.predict(z.numpy(force=True)), 1e-4)


def test_block_sparse_convolution():
    """A compactly supported kernel on grid cells: exact, with its gradients."""
    from pykeops.torch.cluster import cluster_ranges_centroids, from_matrix, grid_cluster

    radius, cell = 0.1, 0.08
    x = torch.rand(1500, 2, dtype=F64, requires_grad=True)
    y = torch.rand(1800, 2, dtype=F64, requires_grad=True)
    signal, probe = torch.randn(1800, 1, dtype=F64), torch.randn(1500, 1, dtype=F64)

    def cells(points):
        label = grid_cluster(points.detach(), cell)
        ranges, centroids, _ = cluster_ranges_centroids(points.detach(), label)
        # WORKAROUND: sort_clusters does not return the permutation.
        return label, label.argsort(), ranges, centroids

    def bump(d2):
        return (1 - d2 / radius**2).relu() ** 3

    def with_gradients(out):
        return out, *torch.autograd.grad((out * probe).sum(), (x, y))

    (lx, ox, rx, cx), (ly, oy, ry, cy) = cells(x), cells(y)
    gap = dense_sqdist(cx, cy).sqrt()

    def convolve(keep):
        kernel = bump(lazy_sqdist(x[ox], y[oy]))
        kernel.ranges = from_matrix(rx, ry, keep)
        return with_gradients((kernel @ signal[oy])[ox.argsort()])

    # WORKAROUND: the safe margin around centroids has to be derived by hand.
    keep = gap < radius + 2 * math.sqrt(2) * cell
    assert keep.double().mean() < 0.3
    check_all(convolve(keep), with_gradients(bump(dense_sqdist(x, y)) @ signal), 1e-10)
    # A mask that cuts into the support proves that the ranges are honoured.
    tight = gap < radius
    masked = bump(dense_sqdist(x, y)) * tight[lx.long()][:, ly.long()]
    check_all(convolve(tight), with_gradients(masked @ signal), 1e-10)


def test_batched_causal_attention():
    """Multi-head causal attention with gradients in queries, keys and values."""
    batch, heads, n, d = 2, 4, 256, 32
    q, k, v = (torch.randn(batch, heads, n, d, requires_grad=True) for _ in range(3))
    probe = torch.randn(batch, heads, n, d)

    # WORKAROUND: no symbolic i and j, so positions travel as float data.
    position = torch.arange(n, dtype=q.dtype).view(1, 1, n, 1)
    future = (cols(position) - rows(position) - 0.5).step()
    scores = (rows(q) | cols(k)) / math.sqrt(d) - 1e9 * future
    got = scores.sumsoftmaxweight(cols(v), dim=3)

    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    check(got, want, 1e-5)
    check_all(torch.autograd.grad(got, (q, k, v), probe), torch.autograd.grad(want, (q, k, v), probe), 1e-4)
