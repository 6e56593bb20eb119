"""Host arrays that go through the GPU in pieces. Without a GPU, the CPU's kernels run in its place."""

import ctypes
import os
import tracemalloc
from contextlib import AbstractContextManager

import numpy as np
import pytest
import torch
from support import (
    INF,
    NAN,
    assert_close,
    assert_same_derivatives,
    assert_within_contract,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
    run_python,
)

import kernfold as kf
from kernfold.backends.cuda import driver
from kernfold.runtime import cuda_launch, dispatch, staging
from kernfold.runtime.cpu_launch import CpuLaunch

LIMIT = 400_000


class _HostDevice(AbstractContextManager):
    memory_bytes = 1 << 40

    def __init__(self):
        self._blocks = {}

    def __exit__(self, *exception):
        return None

    def allocate(self, size):
        block = np.full(size + 1, 255, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self._blocks[address]

    def upload(self, address, source, size, stream):
        ctypes.memmove(address, source, size)

    download = upload


class _HostLaunch(CpuLaunch):
    def __init__(self, problem, extent, gpu, route):
        super().__init__(problem, extent, route)

    def stages(self, memory):
        return True

    def run(self, operands, memory, into=None):
        if memory.gpu is not None:
            return super().run(operands, memory, into)
        results = [memory.empty(shape, dtype) for shape, dtype in self._results]
        staging.through_gpu(self, 0, operands, memory, into or results)
        return results


class Ledger:
    """Of the device's memory. Beyond `free` bytes, it is full."""

    def __init__(self):
        self.held, self.peak, self.pieces, self.free = {}, 0, [], INF

    def watch(self, device, monkeypatch):
        allocate, free, run = device.allocate, device.free, staging.DriverMemory.run

        def allocating(size):
            if (total := size + sum(self.held.values())) > self.free:
                raise MemoryError("The GPU is full.")
            self.held[address := allocate(size)], self.peak = size, max(self.peak, total)
            return address

        def running(memory, launch, *args):
            run(memory, launch, *args)
            self.pieces.append(launch.extent)

        monkeypatch.setattr(device, "allocate", allocating)
        monkeypatch.setattr(device, "free", lambda address: (self.held.pop(address), free(address)))
        monkeypatch.setattr(staging.DriverMemory, "run", running)


@pytest.fixture
def ledger(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(driver, "device", lambda ordinal, device=_HostDevice(): device)  # noqa: B008
        monkeypatch.setattr(cuda_launch, "CudaLaunch", _HostLaunch)
    (found := Ledger()).watch(driver.device(0), monkeypatch)
    dispatch.launch_for.cache_clear()
    yield found
    dispatch.launch_for.cache_clear()
    kf.set_gpu_memory_limit(None)
    assert not found.held


@pytest.fixture
def limited(ledger):
    """The test must have needed pieces, and kept to the limit."""
    kf.set_gpu_memory_limit(LIMIT)
    yield ledger
    assert len(ledger.pieces) > 3 and ledger.peak <= LIMIT


@pytest.mark.parametrize(("m", "n"), [(7, 40_001), (20_003, 9)])
def test_every_reduction(limited, m, n):
    x, y = clouds(m, n)
    D, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    names = ["sum", "mean", "logsumexp", "min", "max", "argmin", "argmax"]
    for name, got in zip(names, D.reduce(names, 1, device="cuda"), strict=True):
        assert_close(got, getattr(dense, {"min": "amin", "max": "amax"}.get(name, name))(1))
    for got, largest in ((D.kmin(8, 1, device="cuda"), False), (D.kmax(8, 1, device="cuda"), True)):
        assert_close(got[0], dense.topk(8, 1, largest)[0])
        assert_close(got[1], dense.topk(8, 1, largest)[1])
    assert_close((-D).softmax(1).matmul(y, device="cuda"), (-dense).softmax(1) @ y)
    assert_close(D.logsumexp(1, weights=y[:, 0], device="cuda"), (dense + y[:, 0].log()).logsumexp(1))
    assert_close((1e-4j * D).exp().prod(1, device="cuda"), (1e-4j * dense).sum(1).exp(), 1e-10)
    assert_close(D.sum(device="cuda"), dense.sum())
    assert max(piece.rows * piece.cols for piece in limited.pieces) < m * n


def test_rows_and_columns_both_with_indices_and_ties(limited):
    x, y = (each.float().mul(2).floor() for each in clouds(1500, 2100, 60))
    i, j = kf.row_index(1500), kf.col_index(2100)
    got = kf.where(i < j, lazy_sqdist(x, y), INF).kmin(5, 1, device="cuda")[1]
    dense = torch.where(torch.arange(1500)[:, None] < torch.arange(2100), torch.cdist(x, y, 1), INF)
    assert_close(got, dense.argsort(dim=1, stable=True)[:, :5])
    assert all(piece.rows < 1500 and piece.cols < 2100 for piece in limited.pieces)


def test_batches_that_broadcast(limited):
    x, y, scale = random(6, 1, 400, 8), random(5, 3, 8, seed=1), random(6, 5, 1, 1, seed=2)
    for axis in (2, 3):
        assert_close((lazy_sqdist(x, y) * scale).sum(axis, device="cuda"), (dense_sqdist(x, y) * scale).sum(axis))
    x = random(40, 50, 3, 12)
    assert_close(lazy_sqdist(x, x[0]).dense(device="cuda"), dense_sqdist(x, x[0]))
    assert any(piece.batch[0] < 40 for piece in limited.pieces if piece.rows == 3)


def test_gradients_of_points_parameters_and_a_matrix(limited):
    (x, y), scale, matrix = clouds(4, 20_000, grad=True), random(1, grad=True), random(4, 20_000, seed=3, grad=True)
    S, dense = -scale * lazy_sqdist(x, y) * matrix, -scale * dense_sqdist(x, y) * matrix
    parts = S.logsumexp(1, device="cuda"), S.softmax(1).matmul(y[:, 0], device="cuda"), S.kmin(2, 1, device="cuda")[0]
    wanted = dense.logsumexp(1), dense.softmax(1) @ y[:, 0], dense.topk(2, 1, False)[0]
    assert_same_derivatives(torch.column_stack(parts), torch.column_stack(wanted), [x, y, scale, matrix], 2)


def test_special_values(limited):
    y = np.zeros((6, 60_000))
    y[0], y[1, :45_000], y[2, [31_000, 59_000]], y[3, -1], y[4, 20_000] = -INF, -INF, NAN, INF, -0.0
    S, dense = kf.asarray(y), torch.from_numpy(y)
    for name in ("sum", "logsumexp", "argmin", "argmax"):
        assert_close(getattr(S, name)(1, device="cuda"), getattr(dense, name)(1))
    for values in (np.ones(60_000), np.r_[NAN, np.ones(59_999)]):
        assert_close(S.softmax(1).matmul(values, device="cuda"), dense.softmax(1) @ torch.from_numpy(values))
    # Each half of the product is out of range.
    factors = np.ones(400_000, "float32")
    factors[:80], factors[-80:] = 2.0**30, 2.0**-30
    assert kf.cols(factors).prod(1, device="cuda") == 1
    factors[-80:] = 0
    assert kf.cols(factors).prod(1, device="cuda") == 0


def test_accuracy_over_many_pieces(limited):
    x, y = (each + 1e4 for each in clouds(3, 1_000_000, dtype=torch.float32))
    got, scores = (-20 * lazy_sqdist(x, y)).exp().sum(1, device="cuda", prune=True), -20 * dense_sqdist(x, y)
    assert_within_contract(got, scores.exp(), scores.abs())
    assert len(limited.pieces) > 50


@pytest.mark.parametrize("layout", ["C", "F", "swapped", "strided"])
def test_a_memory_map_is_never_copied_whole(limited, tmp_path, layout):
    y = random(300_000, 4).numpy()
    stored = {"F": np.asfortranarray(y), "swapped": y.astype(">f8"), "strided": y.repeat(2, 0)}.get(layout, y)
    np.save(tmp_path / "y.npy", stored)
    mapped = np.load(tmp_path / "y.npy", "r")[:: 1 + (layout == "strided")]
    K = (-lazy_sqdist(y[:5], mapped)).exp()
    K.matmul(mapped, device="cuda")
    tracemalloc.start()
    try:
        got, peak = K.matmul(mapped, device="cuda"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert type(got) is np.ndarray and peak < y.nbytes / 4
    assert_close(got, np.exp(-((y[:5, None] - y) ** 2).sum(-1)) @ y)


def test_narrow_dtypes(limited):
    x, y = clouds(5, 90_000, dtype=torch.bfloat16)
    got = (lazy_sqdist(x.float(), y) * kf.cols(y[:, 0] > 0.5)).sum(1, device="cuda")
    assert_close(got, (dense_sqdist(x, y) * (exact(y)[:, 0] > 0.5)).sum(1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays(limited, dtype):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x, y = (jax.numpy.asarray(each.numpy(), dtype) for each in clouds(7, 90_000))
        got = jax.jit(jax.grad(lambda x: lazy_sqdist(x, y).mean(1, device="cuda").sum()))(x.astype("float32"))
    assert_close(got, 2 * (np.asarray(x, "float64") - np.asarray(y, "float64").mean(0)))


def test_a_call_that_fits_goes_whole(ledger):
    x, y = clouds(300, 500)
    assert_close(lazy_sqdist(x, y).sum(1, device="cuda"), dense_sqdist(x, y).sum(1))
    assert [(piece.rows, piece.cols) for piece in ledger.pieces] == [(300, 500)]


def test_without_a_limit_pieces_shrink_to_what_is_free(ledger):
    x, y = clouds(3, 1_000_000)
    ledger.free = 5_000_000
    assert_close(lazy_sqdist(x, y).sum(1, device="cuda"), dense_sqdist(x, y).sum(1))
    assert len(ledger.pieces) >= 8
    ledger.free = 1000
    with pytest.raises(MemoryError, match=r"no room for even a small piece.* The GPU is full\. Free some"):
        lazy_sqdist(x, y).sum(1, device="cuda")


def test_more_than_half_of_the_card_goes_in_pieces(ledger, monkeypatch):
    monkeypatch.setattr(driver.device(0), "memory_bytes", 40_000_000)
    y = np.ones(3_000_000)
    assert kf.cols(y).sum(1, device="cuda") == len(y) and len(ledger.pieces) > 1


def test_an_array_larger_than_the_free_memory_of_a_real_gpu(gpu):
    """Other tests would run out of memory meanwhile, so it runs when asked for."""
    if "KERNFOLD_TEST_WHOLE_GPU" not in os.environ:
        pytest.skip("takes the whole GPU: set KERNFOLD_TEST_WHOLE_GPU")
    x, y = np.float32([0.25, 0.5]), np.random.default_rng(0).random(500_000_000, np.float32)
    (kf.rows(x) * kf.cols(y[:1000])).sum(1, device=gpu)
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (600 << 20), dtype=torch.uint8, device=gpu)
    assert torch.cuda.mem_get_info()[0] < y.nbytes / 2
    assert_close((kf.rows(x) * kf.cols(y)).sum(1, device=gpu), x * y.sum(dtype="float64"), 1e-6)
    del ballast


def test_what_cannot_go_in_pieces_says_so(ledger):
    x, y = clouds(20_000, 20_000)
    kf.set_gpu_memory_limit(LIMIT)
    with pytest.raises(MemoryError, match=r"its limit is 400,000\. A call on a pair set"):
        lazy_sqdist(x, y).on(kf.pairs.band(0, 1)).sum(1, device="cuda")
    with pytest.raises(MemoryError, match=r"even a small piece.*Raise kf\.set_gpu_memory_limit"):
        kf.take(y.flatten(), kf.col_index(9)).sum(1, device="cuda")


def test_the_setting():
    assert kf.get_gpu_memory_limit() is None
    with pytest.raises(ValueError, match="Pass 1 or more"):
        kf.set_gpu_memory_limit(0)
    with pytest.raises(TypeError):
        kf.set_gpu_memory_limit(1e9)
    code = "import kernfold as kf; print(kf.get_gpu_memory_limit())"
    assert run_python(code, KERNFOLD_GPU_MEMORY_LIMIT="1000").stdout == "1000\n"
    assert "whole number of bytes" in run_python(code, check=False, KERNFOLD_GPU_MEMORY_LIMIT="1G").stderr
