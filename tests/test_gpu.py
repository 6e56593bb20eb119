"""What only a GPU can show. The other files run on it too, through the `device` fixture."""

import threading

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, clouds, dense_gauss, lazy_gauss, lazy_sqdist, run_python

import kernfold as kf

SLEEP_CYCLES = 10**9


def test_numpy_reaches_the_gpu_without_torch(gpu):
    run_python("""
        import sys
        sys.modules["torch"] = None
        import numpy as np, kernfold as kf
        x, y = np.random.default_rng(0).random((2, 30_000, 3))
        x, y = x[:50], y[::-1]
        lazy, dense = ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1), ((x[:, None] - y) ** 2).sum(-1)
        assert "cuda:0" in kf.explain(lazy, axis=1, device="cuda")
        np.testing.assert_allclose(lazy.matmul(y, device="cuda"), dense @ y, rtol=1e-12)
        np.testing.assert_allclose(lazy.dense(device="cuda"), dense, rtol=1e-12)
        np.testing.assert_array_equal(lazy.kmin(3, axis=1, device="cuda")[1], dense.argsort(1)[:, :3])
        assert (kf.rows(x) * kf.cols(y[:0])).sum(axis=1, device="cuda").tolist() == [[0, 0, 0]] * 50
    """)


def test_host_tensors_go_through_the_gpu_with_gradients(gpu):
    x, y = clouds(30, 40, grad=True)
    got = lazy_gauss(x, y).sum(1, device=gpu)
    assert got.device.type == "cpu"
    assert_same_derivatives(got, dense_gauss(x, y).sum(1), [x, y])


def test_a_call_is_queued_on_the_current_stream_and_returns_at_once(gpu):
    x, y = clouds(2000, 30_000, device=gpu)
    want = lazy_gauss(x + 1, y).sum(1)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        # Once to warm this stream's memory pool, which would otherwise wait for the device.
        lazy_gauss(x, y).sum(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(SLEEP_CYCLES)
        got = lazy_gauss(x.add_(1), y).sum(1)
        assert not side.query()
    side.synchronize()
    assert torch.equal(got, want)


def test_a_thread_that_never_touched_cuda(gpu):
    x, y = clouds(30, 40, device=gpu)
    results = []
    thread = threading.Thread(target=lambda: results.append(lazy_gauss(x, y).sum(1)))
    thread.start()
    thread.join()
    assert_close(results[0], dense_gauss(x, y).sum(1))


@pytest.mark.parametrize("reduction", ["product", "logsumexp", "kmin"])
def test_peak_memory_at_a_million_points(reduction, gpu):
    x, y = clouds(10**6, 10**6, dtype=torch.float32, device=gpu, grad=True)
    b = torch.rand(10**6, 1, device=gpu, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    d2 = lazy_sqdist(x, y)
    result = {"product": lambda: (-d2).exp() @ b, "logsumexp": lambda: (-d2).logsumexp(1)}.get(
        reduction, lambda: d2.kmin(10, 1)[0]
    )()
    result.sum().backward()
    extra = torch.cuda.max_memory_allocated() - before
    inputs_and_outputs = sum(tensor.nbytes for tensor in (x, y, b, result))
    print(f"{reduction}: {extra / inputs_and_outputs:.1f} times the inputs and outputs")
    # Above the lower bound only if the workspace, too, came from torch's allocator.
    assert result.nbytes + x.nbytes + y.nbytes < extra < 10 * inputs_and_outputs


def test_a_host_scalar_joins_gpu_tensors(gpu):
    x, y = clouds(30, 40, device=gpu)
    scale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert_same_derivatives((lazy_gauss(x, y) * scale).sum(1), (dense_gauss(x, y) * scale).sum(1), [scale])


def test_mixed_devices_are_refused(gpu):
    x, y = clouds(30, 40)
    with pytest.raises(ValueError, match=r"\(30, 1, 3\) \(torch on cuda:0\).*torch on cpu.*\.to\(device\)"):
        kf.rows(x.to(gpu)) - kf.cols(y)
    with pytest.raises(ValueError, match="torch on cpu"):
        lazy_gauss(x.to(gpu), y.to(gpu)) @ y
    with pytest.raises(ValueError, match="Move them first"):
        kf.rows(x.to(gpu)).sum(0, device="cpu")
    with pytest.raises(ValueError, match="no device cuda:99"):
        kf.rows(np.ones((3, 2))).sum(0, device="cuda:99")
