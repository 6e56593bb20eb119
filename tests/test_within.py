"""Neighbour searches against brute force, over every image where there is a cell."""

import warnings

import numpy as np
import pytest
import torch
from pair_cases import periodic_images
from scipy.spatial import cKDTree
from support import NAN, as_numpy, assert_close, assert_same_derivatives, exact, random

import kernfold as kf
from kernfold.sparse.tools import Words

TRICLINIC = torch.tensor([[2.0, 0.1, -0.2], [0.9, 1.7, 0.3], [-0.6, 0.5, 2.4]], dtype=torch.float64)

pytestmark = pytest.mark.usefixtures("pieces")


def _listed(pairs, cell=None):
    """Sorted (i, j), followed by the image if there is a cell."""
    parts = [as_numpy(each)[:, None] for each in pairs.indices()]
    if cell is not None:
        identity = torch.eye(cell.shape[-1], dtype=torch.float64, device=cell.device).expand(cell.shape)
        parts.append(as_numpy(pairs.shift(identity).values()).astype(int))
    return sorted(map(tuple, np.hstack(parts).tolist()))


def _brute_force(x, y, radius, mask=True):
    distances = np.sqrt(((as_numpy(exact(x))[:, None] - as_numpy(exact(y))) ** 2).sum(-1))
    return list(map(tuple, np.argwhere((distances <= radius) & mask).tolist()))


@pytest.mark.parametrize(("width", "radius"), [(1, 0.01), (2, 0.1), (3, 0.2), (3, 5.0), (7, 0.7)])
def test_open_space(width, radius, dtype, device):
    x, y = (random(n, width, seed=n, dtype=dtype, device=device) - 0.5 for n in (300, 200))
    assert _listed(kf.pairs.within(x, y, radius)) == _brute_force(x, y, radius)
    alone = kf.pairs.within(x, None, radius, self_pairs=False)
    assert _listed(alone) == _listed(alone.T) == _brute_force(x, x, radius, ~np.eye(300, dtype=bool))
    weights = random(300, dtype=dtype, device=device)
    i, j = alone.indices()
    assert_close(
        kf.rows(weights).on(alone).sum(0), exact(weights).new_zeros(300).index_add(0, j.cpu(), exact(weights[i])), 1e-5
    )


@pytest.mark.parametrize("radius", [0, 1, 2**0.5, 3**0.5, 2, float("inf")])
@pytest.mark.parametrize("offset", [0, -1e9])
def test_a_distance_that_equals_the_radius_counts(radius, offset, device):
    lattice = torch.cartesian_prod(*[torch.arange(5.0, dtype=torch.float64, device=device)] * 3) + offset
    x = torch.cat([lattice, lattice[:7]])
    assert _listed(kf.pairs.within(x, x, radius)) == _brute_force(x, x, radius)


def test_clusters_far_apart_need_no_bins_between_them(device):
    centres = torch.tensor([[0, 0, 0], [1e7, -1e7, 3e6], [1e30, 0, 0], [-1e300, 1e300, 0]], dtype=torch.float64)
    x = (centres.repeat(100, 1) + random(400, 3) * 1e-3).to(device)
    with np.errstate(over="ignore"):
        assert _listed(kf.pairs.within(x, x, 3e-4)) == _brute_force(x, x, 3e-4)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_stay_in_range(scale, device):
    x = random(100, 3, device=device)
    assert _listed(kf.pairs.within(x * scale, None, 0.3 * scale)) == _brute_force(x, x, 0.3)


@pytest.fixture
def fullest(monkeypatch):
    """The most points in one bucket, for each search."""
    fullest, keep = [], Words.keep

    def recording(words, **tables):
        if "starts" in tables and "mask" in words:
            fullest.append(np.diff(as_numpy(tables["starts"])[:-1]).max())
        keep(words, **tables)

    monkeypatch.setattr(Words, "keep", recording)
    return fullest


def test_far_padding_leaves_the_points_in_different_bins(device, fullest):
    x, is_padding = random(5000, 3, device=device), torch.arange(5000, device=device) > 2000
    kf.pairs.neighbourhoods(x + 1e20 * is_padding[:, None], 0.01, species=-is_padding.long())
    assert 0 < max(fullest) < 20


@pytest.mark.parametrize(("radius", "cell"), [(0.01, None), (0, None), (0.01, np.eye(3) * 1e6)])
def test_an_outlier_or_a_huge_cell_leaves_the_points_in_different_bins(radius, cell, device, fullest):
    x = random(5000, 3, device=device)
    x[0] = 1e15 if radius and cell is None else 1e7
    kf.pairs.within(x, x, radius, cell)
    assert 0 < max(fullest) < 20


def test_an_infinite_radius_pairs_points_whose_distance_overflows(device):
    x = torch.tensor([[1.5e308], [1.6e308], [-1.5e308]], dtype=torch.float64, device=device)
    assert len(kf.pairs.within(x, x, float("inf"))) == 9


def test_a_set_from_inference_mode_serves_training_later(device):
    x = random(20, 3, device=device, grad=True)
    with torch.inference_mode():
        pairs = kf.pairs.within(x, None, 0.5, np.eye(3), [[True] * 3, [False] * 3], batch_x=(x[:, 0] > 0.5).long())
        pairs.shift().values()
    steps = kf.rows(x) - kf.cols(x) - pairs.shift(np.eye(3))
    i, j = pairs.indices()
    assert_same_derivatives((steps**2).values(), (x[i] - x[j] - pairs.shift().values()) ** 2, [x])


def test_many_points_agree_with_a_tree(device):
    x, y = random(20_000, 3, seed=1), random(30_000, 3, seed=2) ** 2
    want = cKDTree(x).sparse_distance_matrix(cKDTree(y), 0.03, output_type="ndarray")
    i, j = map(as_numpy, kf.pairs.within(x.to(device), y.to(device), 0.03).indices())
    assert len(i) > 50_000 and (np.diff(i) >= 0).all()
    assert_close(np.sort(i * len(y) + j), np.sort(want["i"] * len(y) + want["j"]))


def test_batch_labels(device):
    x, y = random(300, 2, seed=1, device=device), random(200, 2, seed=2, device=device)
    a, b = torch.arange(300, device=device) % 7 * 10**12, torch.arange(200, device=device) // 25 * 10**12
    assert _listed(kf.pairs.within(x, y, 0.3, batch_x=a, batch_y=b)) == _brute_force(
        x, y, 0.3, as_numpy(a[:, None] == b)
    )


@pytest.mark.parametrize("pbc", [(True, True, True), (True, False, True), (False, True, False), (False, False, False)])
@pytest.mark.parametrize("radius", [0.3, 0.8, 1.2, 3.1])
def test_every_image_is_a_pair(pbc, radius, device):
    # Unwrapped: the points spread over several cells.
    x, y = ((random(n, 3, seed=n) * 3 - 1) @ TRICLINIC for n in (40, 30))
    cell = TRICLINIC.to(device)
    pairs = kf.pairs.within(x.to(device), y.to(device), radius, cell, torch.tensor(pbc, device=device))
    want = periodic_images(x, y, radius, cell, pbc, reach=6)
    assert _listed(pairs, cell) == want
    assert _listed(pairs.T, cell) == sorted((j, i, -a, -b, -c) for i, j, a, b, c in want)


@pytest.mark.parametrize("cell", [[[0.7]], [[1.0, 0.0], [3.3, 0.8]]])
def test_fewer_dimensions_and_own_images(cell, device):
    cell = torch.tensor(cell, dtype=torch.float64, device=device)
    x = random(25, len(cell), device=device)
    want = [
        pair
        for pair in periodic_images(x, x, 1.05, cell, [True] * len(cell), 12)
        if pair[0] != pair[1] or any(pair[2:])
    ]
    assert any(i == j for i, j, *_ in want)
    assert _listed(kf.pairs.within(x, x, 1.05, cell, self_pairs=False), cell) == want


def test_a_slab_needs_no_third_vector(device):
    x, cell = random(60, 3, device=device) * 3, TRICLINIC.to(device) * torch.tensor([[1], [1], [0]], device=device)
    pairs = kf.pairs.within(x, x, 0.9, cell, [True, True, False])
    assert _listed(pairs, cell) == periodic_images(x, x, 0.9, cell, [True, True, False], 5)


def test_a_cell_for_each_label(device):
    cells = torch.stack([TRICLINIC, TRICLINIC.T * 0.4, TRICLINIC * 2]).to(device).requires_grad_()
    pbc, labels = [[True] * 3, [True, True, False], [False] * 3], torch.arange(45) % 3
    x = random(45, 3, device=device, grad=True)
    pairs = kf.pairs.within(x, x, 1.1, cells, pbc, batch_x=labels.to(device))
    want = sorted(
        (3 * i + label, 3 * j + label, *image)
        for label in range(3)
        for i, j, *image in periodic_images(x[label::3], x[label::3], 1.1, cells[label], pbc[label], 5)
    )
    assert _listed(pairs, cells.detach()) == want
    table = torch.tensor(want)
    shifts = torch.einsum("pa,pad->pd", table[:, 2:].double(), exact(cells)[labels[table[:, 0]]])
    energy = (exact(x)[table[:, 0]] - exact(x)[table[:, 1]] - shifts).square().sum(-1).cos().sum()
    assert_same_derivatives(
        (kf.rows(x) - kf.cols(x) - pairs.shift()).square().sum(-1).cos().sum(), energy, [x, cells], 2
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_energy_forces_and_stress(axis, dtype, device):
    x = ((random(30, 3) * 3 - 1) @ TRICLINIC).to(device, dtype).requires_grad_()
    cell = TRICLINIC.to(device, dtype).requires_grad_()
    pairs = kf.pairs.within(x, x, 2.2, cell, self_pairs=False)
    table = torch.tensor([p for p in periodic_images(x, x, 2.2, cell, [True] * 3, 6) if p[0] != p[1] or any(p[2:])])
    want = (exact(x)[table[:, 0]] - exact(x)[table[:, 1]] - table[:, 2:].double() @ exact(cell)).norm(dim=-1)
    got = (kf.rows(x) - (kf.cols(x) + pairs.shift(cell))).norm(axis=-1)
    owners = table[:, 1 - axis]
    assert_same_derivatives(
        (-(got**2)).exp().sum(axis), want.new_zeros(30).index_add(0, owners, (-(want**2)).exp()), [x, cell], 2
    )
    # A row meets one column in several images, of which just one may get the gradient.
    nearest = torch.stack([want[owners == point].min() for point in range(30)])
    assert_same_derivatives(got.min(axis), nearest, [x, cell])


def test_positions_without_the_shift_warn(device):
    table = random(4, 20, device=device, grad=True).T
    x, charges = table[:, :3], table[:, 3]
    pairs = kf.pairs.within(x, x, 0.4, np.eye(3))
    steps = kf.rows(x) - kf.cols(x)
    for forgetful in (steps.on(pairs), kf.cols(x.detach()[:, 2]).on(pairs.T)):
        with pytest.warns(UserWarning, match=r"pairs\.shift") as caught:
            forgetful.sum(1)
        assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (steps.on(pairs) - pairs.shift()).sum(1)
        (kf.rows(charges) * kf.cols(charges)).on(pairs).sum(1)
        steps.on(kf.pairs.within(x, x, 0.4, np.eye(3), pbc=False)).sum(1)


@pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0), (0, 0)])
@pytest.mark.parametrize("cell", [None, np.eye(2)])
def test_no_points(m, n, cell, device):
    x, y = random(m, 2, device=device), random(n, 2, device=device)
    pairs = kf.pairs.within(x, y, 0.5, cell)
    lazy = (kf.rows(x) - kf.cols(y) - (0 if cell is None else pairs.shift())).on(pairs)
    assert len(pairs) == 0 and lazy.values().shape == (0, 2)
    assert_close(lazy.sum(1), torch.zeros(m, 2))
    assert_close(lazy.argmin(0), torch.full((n, 2), -1))


def test_it_can_be_built_under_grad_but_not_under_vmap(device):
    x = random(30, 2, device=device)

    def spread(x):
        return ((kf.rows(x) - kf.cols(x)) ** 2).on(kf.pairs.within(x, x, 0.3)).sum()

    steps = exact(x)[:, None] - exact(x)
    assert_close(torch.func.grad(spread)(x), 4 * (steps * (steps.norm(dim=-1, keepdim=True) <= 0.3)).sum(1))
    with pytest.raises(ValueError, match="vmap cannot map"):
        torch.func.vmap(spread)(x[None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"radius": -0.1}, "0 or more"),
        ({"radius": NAN}, "0 or more"),
        ({"x": torch.full((50_000, 3), NAN)}, "x are NaN or infinite"),
        ({"y": torch.tensor([[0, float("inf"), 0]])}, "y are NaN or infinite"),
        ({"y": torch.zeros(4, 2)}, "same dimension"),
        ({"x": torch.zeros(2, 4, 3)}, "batch_x"),
        ({"cell": torch.zeros(3, 3)}, "singular"),
        ({"cell": torch.tensor([[1, 0.1, 0], [0, 1, 0.3], [1, 1.1, 0.3]])}, "singular"),
        ({"cell": torch.eye(3) * NAN}, "not finite"),
        ({"cell": torch.ones(3)}, "diagonal matrix"),
        ({"cell": torch.eye(3) * 1e-10}, "same units"),
        ({"cell": torch.eye(3), "radius": float("inf")}, "same units"),
        ({"cell": torch.eye(3), "x": torch.full((1, 3), 1e12)}, "Wrap it"),
        ({"cell": torch.eye(3), "pbc": [True, False]}, "each of 3 axes"),
        ({"cell": torch.eye(3).expand(2, 3, 3)}, "Pass batch_x"),
        ({"cell": torch.eye(3).expand(2, 3, 3), "batch_x": torch.arange(5), "y": None}, "from 0 to 1"),
        ({"pbc": True}, "no cell"),
        ({"batch_x": torch.arange(5)}, "both sets"),
        ({"batch_x": torch.arange(4), "batch_y": torch.arange(4)}, r"shape \(5,\)"),
        ({"self_pairs": False}, "one set of points"),
    ],
)
def test_bad_input(change, message, device):
    given = {"x": torch.rand(5, 3), "y": torch.rand(4, 3), "radius": 0.5} | change
    with pytest.raises(ValueError, match=message):
        kf.pairs.within(**{name: each.to(device) if torch.is_tensor(each) else each for name, each in given.items()})
