"""CuPy arrays, which need a GPU."""

import numpy as np
import pytest
import torch
from support import as_numpy, assert_close, clouds, dense_gauss, lazy_gauss, lazy_sqdist
from traced_cases import (
    PAIR_SETS,
    PROGRAMS,
    as_tuple,
    assert_same_results,
    densely,
    inputs,
    on_arrays,
    over_counts,
    over_pairs,
)

import kernfold as kf
from kernfold.runtime.launch import Launch


@pytest.fixture
def cupy(gpu):
    import cupy

    return cupy


def _arrays(cupy, tensors):
    return [cupy.asarray(as_numpy(each)) for each in tensors]


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_cupy_arrays(name, cupy):
    tensors = inputs(11, 13, (5,))
    got = as_tuple(on_arrays(name)(*_arrays(cupy, tensors)))
    assert all(type(each) is cupy.ndarray for each in got)
    assert_same_results([each.get() for each in got], densely(name, *tensors))


def test_nothing_is_copied(cupy, monkeypatch):
    seen, visit = [], Launch.visit_all
    monkeypatch.setattr(Launch, "visit_all", lambda *args: seen.append(args[1].words) or visit(*args))
    x, y = _arrays(cupy, clouds(50, 60))
    got = lazy_gauss(x, y).sum(1)
    assert sorted(seen[0]) == sorted(each.data.ptr for each in (x, y, got))


def test_views_and_operators_on_the_left(cupy):
    x, y = clouds(50, 60)
    own, other = _arrays(cupy, (x, y))
    z = (other[:, :2] * 1j)[:, 1]
    got = own[::-2].T @ (z * lazy_gauss(own[::-2, 1:], cupy.asfortranarray(other[:, 1:])))
    assert_close(got.get(), x.flip(0)[::2].T @ (dense_gauss(x.flip(0)[::2, 1:], y[:, 1:]) * y[:, 1]) * 1j)


def test_a_call_is_queued_on_the_current_stream_and_returns_at_once(cupy):
    x, y = _arrays(cupy, clouds(2000, 30_000))
    want = lazy_gauss(x + 1, y).sum(1).get()
    with cupy.cuda.Stream(non_blocking=True) as side:
        lazy_gauss(x, y).sum(1)
        x += 0
        side.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(10**9)
        x += 1
        got = lazy_gauss(x, y).sum(1)
        assert not side.done
        np.testing.assert_array_equal(got.get(), want)


@pytest.mark.parametrize("name", PAIR_SETS)
def test_pair_sets(name, cupy):
    own, build, counts = PAIR_SETS[name]
    tensors = inputs(11, 13)[:3]
    x, y, b = _arrays(cupy, tensors)
    pairs = build(x, y, *map(cupy.asarray, own(11, 13)))
    assert_same_results(
        [each.get() for each in over_pairs(pairs, x, y, b)], over_counts(counts(*tensors[:2]), *tensors)
    )
    assert_close(
        lazy_gauss(x, y).on(pairs).dense().get(), dense_gauss(*tensors[:2]) * torch.tensor(counts(*tensors[:2]))
    )


def test_pruning(cupy, visited):
    x, y = clouds(200_000, 200_000, dtype=torch.float32)
    got = lazy_sqdist(*_arrays(cupy, (x, y))).kmin(3, 1)[1]
    assert visited[0] < 0.02
    assert_close(got[:20].get(), torch.cdist(x[:20].double(), y.double()).topk(3, largest=False)[1])


def test_linear_algebra(cupy):
    x, b = clouds(300, 300)
    own, target = _arrays(cupy, (x, b))
    K, dense = lazy_gauss(own, own), dense_gauss(x, x)
    shifted = dense + 1e-3 * torch.eye(300, dtype=x.dtype)
    for method in ("cg", "minres"):
        found, info = kf.linalg.solve(K, target, 1e-3, method, rtol=1e-10, return_info=True)
        assert info.rank > 0
        assert_close(found.get(), torch.linalg.solve(shifted, b), 1e-5)
    assert_close(kf.linalg.eigsh(K, 3)[0].get(), torch.linalg.eigvalsh(dense).flip(0)[:3], 1e-7)
    assert_close(kf.linalg.logdet(K, 1e-3).get(), shifted.logdet(), 1e-2)
