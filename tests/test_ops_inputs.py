"""What all ready-made jobs do with their inputs. The other tests of `kf.ops` take their data from here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sklearn import datasets
from support import as_numpy, assert_close, run_python

import kernfold as kf


@functools.cache
def _photo():
    return datasets.load_sample_image("china.jpg")


def colours(count, seed=0):
    """From 0 to 1. Many are equal."""
    return np.random.default_rng(seed).choice(_photo().reshape(-1, 3), count, replace=False) / 255


def patches(count, seed=0):
    """Grey, of 8 by 8."""
    windows = np.lib.stride_tricks.sliding_window_view(_photo().mean(-1) / 255, (8, 8))
    rows, cols = np.random.default_rng(seed).integers(windows.shape[:2], size=(count, 2)).T
    return windows[rows, cols].reshape(count, 64)


@functools.cache
def tumours():
    """569 distinct points, with 3 standardised measurements."""
    points = datasets.load_breast_cancer().data[:, [0, 1, 4]]
    return (points - points.mean(0)) / points.std(0, ddof=1)


def shuffled_labels(*sizes):
    return np.random.default_rng(sum(sizes)).permutation(np.repeat(np.arange(len(sizes)), sizes))


def host(array):
    return array.get() if type(array).__module__.startswith("cupy") else as_numpy(array)


class Kind:
    """Makes arrays of one library on one device."""

    def __init__(self, library, device):
        self.library, self.device = library, device

    def __call__(self, array, dtype=None):
        array = np.array(array, dtype)
        if self.library == "torch":
            return torch.from_numpy(array).to(self.device)
        if self.library == "jax":
            return jnp.asarray(array)
        return array if self.device == "cpu" else pytest.importorskip("cupy").asarray(array)

    def read(self, result):
        """The values of a result, which must be of this kind."""
        like = self([0.0])
        assert type(result) is type(like) and str(result.device) == str(like.device)
        return host(result)

    @property
    def index_dtype(self):
        return np.int32 if self.library == "jax" else np.int64


@pytest.fixture(params=["numpy or cupy", "torch", "jax"])
def kind(request, device):
    """JAX is left in its usual 32 bits."""
    with jax.default_device(jax.devices(device)[0]):
        yield Kind(request.param, device)


@pytest.fixture
def large(device):
    """A number of points at which the CPU chooses to prune. A GPU, whose threshold depends on its size, is told to."""
    with kf.pruning("auto" if device == "cpu" else True):
        yield 30_000 if device == "cpu" else 200_000


@pytest.fixture
def tensor(device):
    return Kind("torch", device)


JOBS = {
    "knn": lambda x: kf.ops.knn(x, x, 2).distances,
    "knn_graph": lambda x: kf.ops.knn_graph(x, 2),
    "radius_graph": lambda x: kf.ops.radius_graph(x, 30),
    "chamfer": lambda x: kf.ops.chamfer(x[:20], x[20:]),
    "kde": lambda x: kf.ops.kde(x, x, 30.0),
    "kmeans": lambda x: kf.ops.kmeans(x, 3).centres,
}


@pytest.mark.parametrize("job", JOBS)
def test_bytes_and_halves_are_widened_first(job, kind):
    pixels = np.round(255 * colours(60))
    want = kind.read(JOBS[job](kind(pixels, np.float32)))
    for dtype in (np.uint8, np.float16):
        assert_close(kind.read(JOBS[job](kind(pixels, dtype))), want, 1e-5)


@pytest.mark.parametrize("job", JOBS)
def test_lists_frames_strides_and_single_coordinates(job):
    pandas, points = pytest.importorskip("pandas"), 100 * tumours()[:60]
    want = JOBS[job](points)
    for same in (points.tolist(), pandas.DataFrame(points), np.asfortranarray(points)):
        assert_close(JOBS[job](same), want)
    assert_close(JOBS[job](points[:, 0]), JOBS[job](points[:, :1].copy()))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.ones((30, 2), complex), TypeError, "real numbers"),
        (np.ones((30, 0)), ValueError, "D of 1 or more"),
        (["a"] * 30, TypeError, "array of numbers"),
    ],
)
def test_what_is_not_points_is_refused(job, x, error, words):
    with pytest.raises(error, match=words):
        JOBS[job](x)


@pytest.mark.parametrize("job", [functools.partial(kf.ops.knn, k=2), kf.ops.chamfer, kf.ops.kde])
def test_two_sets_must_fit_each_other(job):
    x, labels = tumours()[:6], np.zeros(6, int)
    with pytest.raises(ValueError, match="same dimension"):
        job(x, x[:, :1])
    with pytest.raises(ValueError, match="must broadcast"):
        job(x.reshape(2, 3, 3), x.reshape(3, 2, 3))
    with pytest.raises(ValueError, match="Cannot mix"):
        job(x, torch.tensor(x))
    with pytest.raises(ValueError, match="Only one of"):
        job(x, x, batch_x=labels)
    with pytest.raises(ValueError, match=r"batch_y must have the shape \(6,\)"):
        job(x, x, batch_x=labels, batch_y=labels[1:])
    with pytest.raises(TypeError, match="batch_x must hold integers"):
        job(x, x, batch_x=labels / 2, batch_y=labels)


@pytest.mark.parametrize("job", [kf.ops.chamfer, kf.ops.kde])
def test_clouds_with_a_result_each_are_numbered_from_0(job):
    x = tumours()[:4]
    for labels, size in (([0, 0, -1, -1], None), ([0, 0, 2, 2], 2), ([0, 0, 10**12, 10**12], None)):
        with pytest.raises(ValueError, match="Number the clouds from 0"):
            job(x, x, batch_x=labels, batch_y=labels, batch_size=size)
    with pytest.raises(ValueError, match="no labels"):
        job(x, x, batch_size=2)


def test_mixed_precision_takes_the_wider(tensor):
    assert kf.ops.knn(tensor(tumours(), np.float32), tensor(tumours()), 1).distances.dtype == torch.float64


def test_the_jobs_are_loaded_on_first_use_and_import_no_framework():
    run_python("""
        import sys, numpy as np, kernfold as kf
        assert "kernfold.ops" not in sys.modules
        assert kf.ops.kmeans(np.eye(3), 3).inertia == 0
        assert not {"torch", "jax", "tqdm", "scipy", "sklearn"} & set(sys.modules)
        assert "AEV" not in kf.ops.__all__ and not hasattr(kf.ops, "kmean")
    """)
