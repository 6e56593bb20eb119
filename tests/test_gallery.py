"""Each script of the gallery runs at its small size, and the variables that it leaves are compared with references."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import interpolate, linalg, optimize, spatial, stats
from scipy.spatial.distance import cdist
from sklearn import cluster, gaussian_process, mixture, neighbors
from torch.nn import functional

import kernfold.keops

ROOT = Path(__file__).parent.parent
TESTED_ELSEWHERE = {
    "colour_density": "test_examples.py",
    "distributed_regression": "test_distributed.py",
    "inline_add": "test_inline_examples.py",
    "inline_conv2d": "test_inline_examples.py",
}
SCRIPTS = sorted(path.stem for path in (ROOT / "examples").glob("[!_]*.py"))


@pytest.fixture
def run(request, monkeypatch, tmp_path, launches):
    """Runs the script that the test is named after, and returns its variables."""

    def run(device=None):
        script = ROOT / "examples" / f"{request.node.originalname.removeprefix('test_')}.py"
        picture = tmp_path / "picture.png"
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", ["", "--small", f"--output={picture}", *[f"--device={device}"] * bool(device)])
        with torch.random.fork_rng(devices=[]):
            variables = runpy.run_path(str(script), run_name="__main__")
        assert launches
        with Image.open(picture) as image:
            assert image.format == "PNG" and np.asarray(image.convert("L")).std() > 10
        return SimpleNamespace(**variables)

    return run


def host(array):
    return torch.as_tensor(array).detach().cpu().double()


def relative_error(got, want):
    got, want = host(got), host(want)
    assert got.shape == want.shape
    return ((got - want).norm() / want.norm()).item()


def rms(array):
    return host(array).square().mean().sqrt().item()


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_has_a_test_and_an_entry(name):
    page = (ROOT / "docs" / "gallery.md").read_text("utf-8")
    assert f"examples/{name}.py" in page
    if name in TESTED_ELSEWHERE:
        assert name in (ROOT / "tests" / TESTED_ELSEWHERE[name]).read_text("utf-8")
    else:
        assert f"test_{name}" in globals()
        assert f"(pictures/{name}.webp)" in page


def test_the_page_names_only_what_exists():
    page = (ROOT / "docs" / "gallery.md").read_text("utf-8")
    assert sorted(set(re.findall(r"examples/([a-z]\w*)\.py", page))) == SCRIPTS
    for picture in re.findall(r"\((pictures/.*?)\)", page):
        assert (ROOT / "docs" / picture).stat().st_size < 120_000


def test_gaussian_process(run, device):
    s = run(device)
    x, y, grid, bandwidth, amplitude, noise = (
        host(array).numpy() for array in (s.x, s.y, s.grid, s.bandwidth, s.amplitude, s.noise)
    )
    kernels = gaussian_process.kernels
    learned = kernels.ConstantKernel(amplitude**2) * kernels.RBF(bandwidth) + kernels.WhiteKernel(noise**2)
    as_learned = gaussian_process.GaussianProcessRegressor(learned, optimizer=None).fit(x, y)
    assert relative_error(s.mean, as_learned.predict(grid)) < 1e-6

    best = gaussian_process.GaussianProcessRegressor(learned).fit(x, y)
    assert best.log_marginal_likelihood() - as_learned.log_marginal_likelihood() < 2
    assert bandwidth == pytest.approx(best.kernel_.k1.k2.length_scale, rel=0.1)
    assert (bandwidth, noise) == pytest.approx((s.TRUE_BANDWIDTH, s.TRUE_NOISE), rel=0.2)
    assert rms(s.mean - s.truth) < 0.7 * s.TRUE_NOISE


def test_thin_plate_spline(run):
    s = run()
    want = interpolate.RBFInterpolator(s.x, s.heights, smoothing=s.SMOOTHING, kernel="thin_plate_spline")(s.grid)
    assert np.abs(s.spline.ravel() - want).max() < 0.05
    assert rms(s.spline - s.terrain) < 0.5 * s.terrain.std()


def test_nonstationary_kernel(run):
    s = run()

    def kernel(a, b):
        A, B, d = s.covariances(a)[:, None], s.covariances(b), a[:, None] - b
        exponent = np.einsum("ija,ijab,ijb->ij", d, np.linalg.inv(A + B), d)
        return 2 * (np.linalg.det(A) * np.linalg.det(B)) ** 0.25 * np.linalg.det(A + B) ** -0.5 * np.exp(-exponent)

    weights = linalg.solve(kernel(s.x, s.x) + s.NOISE**2 * np.eye(s.count), s.y, assume_a="pos")
    assert relative_error(s.steered, kernel(s.grid, s.x) @ weights) < 1e-6
    assert rms(s.steered - s.field(s.grid)) < 0.7 * rms(s.plain - s.field(s.grid))


def test_digits(run):
    s = run()
    train, test = s.images[s.train], s.images[s.test]
    d2 = cdist(train, s.clusters.centres, "sqeuclidean")
    assert np.array_equal(s.clusters.labels, d2.argmin(1))
    assert s.clusters.inertia == pytest.approx(d2.min(1).sum())
    assert s.clusters.inertia < 1.02 * cluster.KMeans(s.CLUSTERS, n_init=10, random_state=0).fit(train).inertia_
    assert s.purity > 0.88

    classifier = neighbors.KNeighborsClassifier(s.NEIGHBOURS).fit(train, s.digits[s.train])
    distances, _ = classifier.kneighbors(test, s.NEIGHBOURS + 1)
    assert np.allclose(s.distances, distances[:, :-1])
    untied = distances[:, -2] < distances[:, -1]
    assert np.array_equal(s.predicted[untied], classifier.predict(test)[untied])
    assert s.accuracy > 0.95


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_gaussian_mixture(run):
    s = run()
    want = mixture.GaussianMixture(
        s.components,
        tol=0,
        reg_covar=s.FLOOR,
        max_iter=s.steps,
        weights_init=np.full(s.components, 1 / s.components),
        means_init=s.start,
        precisions_init=np.tile(1e3 * np.eye(2), (s.components, 1, 1)),
    ).fit(s.x)
    assert relative_error(s.weights, want.weights_) < 1e-9
    assert relative_error(s.means, want.means_) < 1e-9
    assert relative_error(s.covariances, want.covariances_) < 1e-9
    assert relative_error(s.density, np.exp(want.score_samples(s.grid))) < 1e-9
    assert s.history[-1] == pytest.approx(want.score(s.x))


def test_spectral_embedding(run):
    s = run()
    K = np.exp(-cdist(s.x, s.x, "sqeuclidean") / (2 * s.bandwidth**2))
    K /= np.outer(K.sum(1), K.sum(1))
    values, vectors = linalg.eigh(K, np.diag(K.sum(1)), subset_by_index=(s.count - 3, s.count - 1))
    assert np.allclose(s.values, values[::-1], rtol=0, atol=2e-6)
    want = vectors[:, 1::-1] / vectors[:, 2:]
    assert relative_error(s.embedding * np.sign((s.embedding * want).sum(0)), want) < 0.02
    assert abs(stats.spearmanr(s.embedding[:, 0], s.angle).statistic) > 0.98
    assert abs(stats.spearmanr(s.embedding[:, 1], s.height).statistic) > 0.85


def test_sinkhorn(run, device):
    s = run(device)
    cost = cdist(s.disc, s.shape, "sqeuclidean") / 2
    # Sinkhorn's scaling of the dense kernel, at one temperature.
    K, columns = np.exp(-cost / s.blur**2), np.ones(s.count)
    for _ in range(3000):
        rows = 1 / (K @ columns)
        columns = 1 / (rows @ K)
    plan = rows[:, None] * K * columns / s.count
    assert np.allclose(plan.sum(1), 1 / s.count, rtol=1e-4, atol=0)
    assert np.abs(host(s.plan.dense()).numpy() - plan).sum() < 0.05
    assert rms(host(s.destination).numpy() - s.count * plan @ s.shape) < 0.1 * s.blur
    exact = cost[optimize.linear_sum_assignment(cost)].mean()
    assert 0.98 * exact < s.transport_cost < exact + s.blur**2


def test_sinkhorn_geomloss(run, device):
    s = run(device)
    assert sys.modules["pykeops"] is kernfold.keops
    x, y = host(s.x).requires_grad_(), host(s.y)
    want = s.SamplesLoss("sinkhorn", p=2, blur=s.BLUR, scaling=0.8, backend="tensorized")(x, y)
    assert relative_error(s.before, want) < 0.03
    assert relative_error(s.gradient, *torch.autograd.grad(want, x)) < 0.1

    def gap(colours):
        return sum(stats.wasserstein_distance(a, b) for a, b in zip(host(colours).T, y.T, strict=True))

    assert gap(s.moved) < 0.25 * gap(s.x)


def test_surface_matching(run, device):
    s = run(device)

    def rates(state):
        q, p = state = state.detach().requires_grad_()
        energy = ((-((q[:, None] - q) ** 2).sum(-1) / (2 * s.FLOW_WIDTH**2)).exp() * (p @ p.T)).sum() / 2
        by_q, by_p = torch.autograd.grad(energy, state)[0]
        return torch.stack([by_p, -by_q])

    state = torch.stack([host(s.source), host(s.momenta)])
    for _ in range(s.STEPS):
        state = state + rates(state + rates(state) / (2 * s.STEPS)) / s.STEPS
    assert relative_error(s.match, state[0]) < 1e-5

    def volume(vertices, faces):
        return host(vertices)[faces.cpu()].det().sum().item() / 6

    def furthest(vertices):
        distances = spatial.distance_matrix(host(vertices), host(s.target))
        return max(distances.min(0).max(), distances.min(1).max())

    voxel = 2 / (s.side - 1)
    assert volume(s.target, s.target_faces) == pytest.approx(s.target_mask.sum() * voxel**3, rel=0.1)
    assert volume(s.match, s.faces) == pytest.approx(volume(s.target, s.target_faces), rel=0.05)
    assert furthest(s.match) < 1.3 * voxel < 0.6 * furthest(s.source)


def test_anisotropic_convolution(run):
    s = run()

    def gaussian(offsets, direction):
        covariance = s.ACROSS**2 * np.eye(3) + (s.ALONG**2 - s.ACROSS**2) * np.outer(direction, direction)
        return stats.multivariate_normal(cov=covariance).pdf(offsets)

    rows = np.arange(0, len(s.voxels), 41)
    for result, directions in (s.fixed, np.broadcast_to(s.oblique, s.voxels.shape)), (s.steered, s.tangents):
        want = [np.average(s.noisy, weights=gaussian(s.voxels - s.voxels[row], directions[row])) for row in rows]
        assert relative_error(result[rows], want) < 1e-5
    assert relative_error(s.fixed, s.dense) < 1e-5
    assert rms(s.steered - s.clean) < 0.9 * rms(s.fixed - s.clean) < 0.5 * rms(s.noisy - s.clean)


def assert_same_with_gradients(got, want, parameters):
    assert relative_error(got, want) < 1e-5
    gradients = (torch.autograd.grad(result.square().sum(), parameters) for result in (got, want))
    assert relative_error(*(torch.cat([part.flatten() for part in parts]) for parts in gradients)) < 1e-4


def test_message_passing(run, device):
    s = run(device)
    _, nearest = spatial.KDTree(host(s.places)).query(host(s.places), s.NEIGHBOURS)
    nearest = torch.tensor(nearest, device=device)
    h = s.features
    for layer in s.network:
        if isinstance(layer, s.Attention):
            messages = layer.source(h)[nearest]
            scores = functional.leaky_relu(layer.target(h)[:, None] + messages, 0.2) @ layer.score
            h = (scores.softmax(1)[..., None] * messages).sum(1)
        else:
            h = layer(h)
    assert_same_with_gradients(s.network(s.features), h, list(s.network.parameters()))
    alone, with_messages = s.accuracies.values()
    assert alone < 0.6 and with_messages > 0.85


def test_banded_attention(run, device):
    s = run(device)
    tokens, contexts = s.tokens, s.contexts
    mask = torch.ones(s.length, s.length, dtype=torch.bool, device=device).tril(-1).triu(-s.WINDOW)
    # The first token has nothing to attend to.
    queries, keys = s.query(contexts).double()[1:], s.key(contexts).double()
    want = functional.scaled_dot_product_attention(queries, keys, tokens.double(), mask[1:])
    assert_same_with_gradients((s.attention(contexts) @ tokens)[1:], want, [s.query.weight, s.key.weight])
    # A phrase cannot be predicted the first time round. Above 0.9, the head would be reading the answer.
    assert s.history[0] < 0.25 and 0.8 < s.history[-1] < 0.9


def test_periodic_forces(run, device):
    s = run(device)
    d = host(s.x)[:, None] - host(s.x)
    d -= s.side * (d / s.side).round()
    r = d.norm(dim=-1).fill_diagonal_(torch.inf)
    near = r < s.CUTOFF
    assert s.side > 2 * s.CUTOFF
    assert relative_error(s.forces, ((near * (48 / r**14 - 24 / r**8))[..., None] * d).sum(1)) < 1e-10
    assert s.potential == pytest.approx(2 * (r**-12 - r**-6 - s.CUTOFF**-12 + s.CUTOFF**-6)[near].sum().item())

    _, potential, total = s.energies.T
    assert (total - total[0]).abs().max() < 0.01 < 1 < potential[-1] - potential[0]
    assert host(s.v).sum(0).abs().max() < 1e-4
    assert (s.counts.sum() / s.count).item() == pytest.approx(4 / 3 * np.pi * 4**3 * s.DENSITY - 1, rel=0.02)
