"""kmeans, against scikit-learn and a dense Lloyd in float64."""

import sys

import jax
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.datasets import load_digits
from support import NAN, assert_close
from test_ops_inputs import colours, host, kind, patches, shuffled_labels, tensor, tumours  # noqa: F401

import kernfold as kf
from kernfold.ops import _kmeans
from kernfold.ops._kmeans import labeller, steps

# ruff: noqa: F811


@pytest.fixture(params=["as usual", "as on a GPU"])
def either_way(request, monkeypatch, device):
    if request.param == "as on a GPU":
        if device == "cuda":
            pytest.skip("that is the usual way here")
        monkeypatch.setattr(_kmeans, "is_on_host", lambda x: False)


def dense_lloyd(x, centres, count):
    x, centres = x.astype(float), centres.astype(float)
    for _ in range(count):
        labels = cdist(x, centres).argmin(1)
        centres = np.stack([x[labels == each].mean(0) for each in range(len(centres))])
    return centres


def assert_consistent(x, found, weights=1):
    """The labels and the inertia are those of the centres."""
    table = cdist(x, host(found.centres), "sqeuclidean")
    np.testing.assert_allclose(table[np.arange(len(x)), host(found.labels)], table.min(1), rtol=2e-6)
    np.testing.assert_allclose(host(found.inertia), (weights * table.min(1)).sum(), rtol=2e-6)


def test_the_same_steps_as_scikit_learn(kind, either_way):
    x, weights = tumours().astype(np.float32), np.arange(569) % 4
    want = KMeans(6, init=x[:6], n_init=1, tol=0).fit(x.astype(float), sample_weight=weights)
    found = kf.ops.kmeans(kind(x), 6, init=kind(x[:6]), tol=0, weights=kind(weights))
    centres, labels, inertia = map(kind.read, found[:3])
    assert (centres.dtype, labels.dtype, inertia.shape) == (np.float32, kind.index_dtype, ())
    assert (found.steps, found.converged) == (want.n_iter_, True)
    assert_close(centres, want.cluster_centers_)
    assert_close(labels, want.labels_)
    assert_close(inertia, want.inertia_)


@pytest.mark.parametrize("options", [{"tol": 0}, {"tol": 0.1}, {"max_iter": 3}])
def test_digits_stop_where_scikit_learn_stops(options, tensor, either_way):
    x = load_digits().data
    start = x[:10] + np.random.default_rng(0).random((10, 64))
    want, found = (
        KMeans(10, init=start, n_init=1, **options).fit(x),
        kf.ops.kmeans(tensor(x), 10, init=start, **options),
    )
    assert (found.steps, found.converged) == (want.n_iter_, "tol" in options)
    assert_close(found.centres, want.cluster_centers_, 1e-10)
    assert_close(found.labels, want.labels_)


def test_seeds_are_as_good_as_scikit_learns_greedy_ones_and_better_than_plain_ones(tensor):
    x = colours(2000)
    ours = np.mean([float(kf.ops.kmeans(tensor(x), 16, max_iter=0, seed=seed).inertia) for seed in range(20)])
    greedy, plain = (
        np.mean(
            [
                cdist(x, kmeans_plusplus(x, 16, random_state=seed, n_local_trials=trials)[0], "sqeuclidean")
                .min(1)
                .sum()
                for seed in range(20)
            ]
        )
        for trials in (None, 1)
    )
    assert ours < 1.05 * greedy and ours < 0.9 * plain


def test_seeds_are_drawn_by_weight():
    x, weights = np.arange(4.0), [0, 1, 3, 0]
    drawn = [kf.ops.kmeans(x, 1, weights=weights, max_iter=0, seed=seed).centres.item() for seed in range(200)]
    assert set(drawn) == {1, 2} and 130 < drawn.count(2) < 170


def test_a_seed_gives_the_same_start_everywhere(kind, either_way):
    x = tumours().astype(np.float32)
    found = kf.ops.kmeans(kind(x), 5, max_iter=0, seed=3)
    assert (cdist(kind.read(found.centres), x).min(1) == 0).all() and (found.steps, found.converged) == (0, False)
    assert_close(host(found.centres), kf.ops.kmeans(x, 5, max_iter=0, seed=np.random.default_rng(3)).centres)
    assert not np.array_equal(host(found.centres), kf.ops.kmeans(x, 5, max_iter=0, seed=4).centres)


def test_the_same_bits_whatever_the_threads(tensor):
    x, results = tensor(patches(20_000), np.float32), []
    try:
        for threads in (1, 3):
            kf.set_num_threads(threads)
            results.append(kf.ops.kmeans(x, 40, max_iter=8))
    finally:
        kf.set_num_threads(None)
    assert all(map(torch.equal, results[0][:3], results[1][:3]))
    assert_consistent(host(x), results[0])


def test_several_starts_keep_the_best_of_each_cloud(tensor, either_way):
    x, random = tensor(tumours()[:560].reshape(4, 140, 3)), np.random.default_rng(0)
    singles = [kf.ops.kmeans(x, 7, seed=random) for _ in range(3)]
    winners = torch.stack([each.inertia for each in singles]).argmin(0).tolist()
    assert len(set(winners)) > 1
    for field, got in enumerate(kf.ops.kmeans(x, 7, n_init=3)):
        assert_close(got, np.stack([host(singles[winner][field][cloud]) for cloud, winner in enumerate(winners)]))


def test_each_ragged_cloud_gets_what_it_would_alone(kind, either_way):
    x, batch, weights = tumours().astype(np.float32), shuffled_labels(400, 4, 165), 1 + np.arange(569) % 3
    found = kf.ops.kmeans(kind(x), 4, batch=kind(batch), weights=kind(weights), tol=0.01)
    centres, labels, inertia = map(kind.read, found[:3])
    assert len(set(found.steps)) == 3 and found.converged.all()
    for b in range(3):
        alone = kf.ops.kmeans(x[batch == b], 4, weights=weights[batch == b], tol=0.01)
        for got, want in zip((centres[b], labels[batch == b], inertia[b], found.steps[b]), alone, strict=False):
            assert_close(got, want)


def test_batch_axes_with_labels_and_shared_centres(tensor, either_way, launches):
    x, batch = tumours()[:560].reshape(2, 280, 3), shuffled_labels(200, 80)
    start = np.array([[-1.0, 0, 0], [0, 0, 0], [1, 0, 0]])
    found = kf.ops.kmeans(tensor(x), 3, init=start, batch=batch, max_iter=2)
    assert found.centres.shape == (2, 2, 3, 3) and found.labels.shape == (2, 280) and found.steps.shape == (2, 2)
    assert {each.extent.pairs for each in launches if (each.extent.rows, each.extent.cols) == (560, 12)} == {560 * 3}
    for entry, b in np.ndindex(2, 2):
        assert_close(found.centres[entry, b], dense_lloyd(x[entry][batch == b], start, 2))


def test_empty_clusters_move_to_the_furthest_points(kind, either_way):
    x, batch = np.tile(tumours()[:100], (2, 1)).astype(np.float32), np.repeat([0, 1], 100)
    start = np.stack([x[:4], np.concatenate([x[:2], np.full((2, 3), 1e3, np.float32)])])
    once = host(kf.ops.kmeans(kind(x), 4, init=start, batch=batch, max_iter=1).centres)
    means = dense_lloyd(x[:100], x[:2], 1)
    assert_close(once[0], dense_lloyd(x[:100], x[:4], 1))
    assert_close(once[1], np.concatenate([means, x[cdist(x[:100], means).min(1).argsort()[:-3:-1]]]))
    found = kf.ops.kmeans(kind(x[:100]), 4, init=start[1], tol=1e9)
    assert len(set(host(found.labels))) == 4
    assert_consistent(x[:100], found)


def test_fewer_distinct_points_than_clusters(kind, either_way):
    x = np.tile(tumours()[:3].astype(np.float32), (20, 1))
    found = kf.ops.kmeans(kind(x), 5)
    assert found.converged and found.steps < 4 and host(found.inertia) == 0
    assert np.array_equal(host(found.centres)[host(found.labels)], x)


def test_points_of_no_weight_count_for_nothing(tensor, either_way):
    x = np.concatenate([tumours(), np.full((5, 3), 1e3)])
    found = kf.ops.kmeans(tensor(x), 3, init=x[[0, 1, -1]], weights=np.arange(574) < 569)
    assert_close(found.centres, kf.ops.kmeans(x[:569], 3, init=x[[0, 1, -1]]).centres)


@pytest.mark.parametrize("data", [colours, patches])
def test_far_from_the_origin_the_centres_are_rounded_means(data, tensor, either_way):
    x = (data(5000) + 1e4).astype(np.float32)
    found = kf.ops.kmeans(tensor(x), 8, tol=0)
    assert found.converged
    assert_consistent(x, found)
    assert np.abs(host(found.centres) - dense_lloyd(x, host(found.centres), 1)).max() <= 0.51 * np.spacing(x.max())


@pytest.mark.parametrize("weight", [1, 1e12, 1e20])
def test_outliers_that_pass_through_a_cluster_leave_no_trace(weight, tensor, either_way):
    x = np.concatenate([tumours(), 1e6 * np.array([[6, 3, 0], [6, -3, 0], [7, 4, 0], [7, -4, 0]])]).astype(np.float32)
    start, weights = (
        1e6 * np.array([[0, 0, 0], [12, 7, 0], [12, -7, 0]]),
        np.append(np.ones(569), [weight, weight, 1, 1]),
    )
    found = kf.ops.kmeans(tensor(x), 3, init=start, weights=weights, tol=0)
    assert found.steps == 3 and np.bincount(host(found.labels)).tolist() == [569, 2, 2]
    assert_close(found.centres[0], x[:569].mean(0, dtype=float), 1e-6)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_on_the_host_most_points_are_passed_over_and_no_label_changes_for_it(is_ragged, monkeypatch, launches):
    x = patches(12_000)
    batch = shuffled_labels(7000, 5000) if is_ragged else None
    options = {"batch": batch, "init": kf.ops.kmeans(x, 48, batch=batch, max_iter=0).centres, "tol": 0, "max_iter": 30}
    monkeypatch.setattr(labeller, "_break_even", lambda *sizes: 0.6)
    monkeypatch.setattr(steps, "_LISTED_TERMS", 200_000)
    launches.clear()
    sparing = kf.ops.kmeans(x, 48, **options)
    searches = [each for each in launches if each.extent.cols == 48 * (1 + is_ragged) < each.extent.rows]
    assert sum(each.extent.rows for each in searches) < 0.6 * 30 * len(x)
    assert any(each.plan.schedule.registers for each in searches)
    assert any(each.plan.schedule.walk and each.plan.schedule.walk.by_lists for each in launches)
    monkeypatch.setattr(_kmeans, "is_on_host", lambda x: False)
    for got, want in zip(sparing, kf.ops.kmeans(x, 48, **options), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("spread", "scale"), [(1, 1), (1e-6, 1), (1e-10, 1), (1, 1e-30), (1, 1e30)])
def test_a_first_try_in_float32_changes_no_label(spread, scale, launches):
    # Two groups, in each of which the points lie so close together.
    x = scale * (spread * patches(3000) + np.arange(3000)[:, None] % 2)
    start = kf.ops.kmeans(x, 32, max_iter=0).centres
    found = kf.ops.kmeans(x, 32, init=start, tol=0, max_iter=4)
    assert any(operand.dtype == "float32" for each in launches for operand in each.problem.operands)
    assert_close(found.labels, cdist(x, dense_lloyd(x, start, 4)).argmin(1))


def test_the_points_stay_on_the_gpu(gpu, monkeypatch):
    x, sizes, read = torch.tensor(colours(5000), device=gpu), [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda self, **how: sizes.append(self.numel()) or read(self, **how))
    assert kf.ops.kmeans(x, 8).labels.is_cuda and 0 < max(sizes) <= 3


def test_the_result_has_no_gradient_and_shares_no_memory(tensor):
    x = tensor(tumours()).requires_grad_()
    centres = kf.ops.kmeans(x, 3, init=x[:3], max_iter=0).centres
    assert not centres.requires_grad and torch.equal(centres, x[:3]) and centres.data_ptr() != x.data_ptr()


def test_progress(capsys, monkeypatch):
    pytest.importorskip("tqdm")
    kf.ops.kmeans(tumours(), 3)
    assert capsys.readouterr() == ("", "")
    found = kf.ops.kmeans(tumours(), 3, progress=True)
    shown = capsys.readouterr().err
    assert "seeds" in shown and f"{found.steps}/300" in shown and "relabelled" in shown
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"kernfold\[progress\]"):
        kf.ops.kmeans(tumours(), 3, progress=True)


def test_bad_input():
    x = tumours()[:9]
    for error, words, options in [
        (ValueError, "k = 10 clusters of the 9 points in x", {"k": 10}),
        (ValueError, "of the 0 points", {"x": x[:0]}),
        (ValueError, "the 0 points in cloud 1", {"batch": [0] * 4 + [2] * 5}),
        (ValueError, "Number the clouds from 0", {"batch": [-1] * 9}),
        (ValueError, "NaN or infinite", {"x": x * NAN}),
        (ValueError, "overflow", {"x": (x * 1e25).astype(np.float32)}),
        (ValueError, r"'k-means\+\+'", {"init": "random"}),
        (ValueError, r"init must have the shape \(2, 3\)", {"init": x[:3]}),
        (ValueError, "of init are NaN", {"init": x[:2] * NAN}),
        (ValueError, "one start", {"init": x[:2], "n_init": 2}),
        (ValueError, "tol must be 0 or more", {"tol": -1}),
        (TypeError, "max_iter must be a whole number", {"max_iter": 1e3}),
        (ValueError, "negative", {"weights": -np.ones(9)}),
        (ValueError, "above 0 in each cloud", {"weights": np.zeros(9)}),
    ]:
        with pytest.raises(error, match=words):
            kf.ops.kmeans(**{"x": x, "k": 2, **options})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: kf.ops.kmeans(x, 2))(x)
