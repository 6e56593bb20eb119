"""The differentiable jobs under the transforms of JAX and torch, against eager torch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import as_numpy, assert_close, clouds, random, run_python
from test_ops_inputs import shuffled_labels

import kernfold as kf


def ragged(a, b):
    return {"batch_x": a, "batch_y": b}


JOBS = {
    "knn": lambda x, y, w, a, b: kf.ops.knn(x, y, 3).distances,
    "ragged knn by cosine": lambda x, y, w, a, b: kf.ops.knn(x, y, 3, "cosine", **ragged(a, b)).distances,
    "chamfer": lambda x, y, w, a, b: kf.ops.chamfer(x, y, "euclidean"),
    "ragged chamfer": lambda x, y, w, a, b: kf.ops.chamfer(x, y, **ragged(a, b), batch_size=2),
    "kde": lambda x, y, w, a, b: kf.ops.kde(x, y, 0.3),
    "weighted kde": lambda x, y, w, a, b: kf.ops.kde(x, y, 1 + w[0], "cosine", weights=w),
    "ragged kde by a rule": lambda x, y, w, a, b: kf.ops.kde(x, y, weights=w, **ragged(a, b), batch_size=2),
}


@pytest.fixture(autouse=True)
def _fresh(device):
    torch._dynamo.reset()
    with jax.default_device(jax.devices(device)[0]), jax.enable_x64(True):
        yield


def inputs(m, n, device):
    labels = (torch.tensor(shuffled_labels(5, count - 5), device=device) for count in (m, n))
    return *clouds(m, n, device=device, grad=True), random(n, device=device, grad=True), *labels


def with_gradients(job, tensors):
    result = job(*tensors)
    return result, *torch.autograd.grad((result**2).sum(), tensors[:3], materialize_grads=True)


@pytest.mark.parametrize("name", JOBS)
def test_jit_and_grad(name, device):
    tensors, job = inputs(11, 13, device), JOBS[name]
    arrays = [jnp.asarray(as_numpy(each)) for each in tensors]
    gradients = jax.jit(jax.grad(lambda *arrays: (job(*arrays) ** 2).sum(), (0, 1, 2)))(*arrays)
    for got, want in zip((jax.jit(job)(*arrays), *gradients), with_gradients(job, tensors), strict=True):
        assert_close(got, want, 1e-10)


@pytest.mark.parametrize("name", JOBS)
def test_one_compiled_graph_serves_all_sizes(name, device):
    compiled = torch.compile(JOBS[name], backend="aot_eager", fullgraph=True, dynamic=True)
    for m, n in [(11, 13), (40, 17)]:
        tensors = inputs(m, n, device)
        with torch.compiler.set_stance("default" if m == 11 else "fail_on_recompile"):
            found = with_gradients(compiled, tensors)
        for got, want in zip(found, with_gradients(JOBS[name], tensors), strict=True):
            assert_close(got, want, 1e-10)


@pytest.mark.parametrize("name", ["knn", "chamfer", "weighted kde"])
def test_vmap(name, device):
    x, y, w, a, b = inputs(11, 13, device)
    xs, ws = torch.stack([x, x**2]), torch.stack([w, w**2])
    want = torch.stack([JOBS[name](each, y, weights, a, b) for each, weights in zip(xs, ws, strict=True)])
    axes = (0, None, 0, None, None)
    assert_close(torch.vmap(JOBS[name], axes)(xs, y, ws, a, b), want)
    assert_close(jax.vmap(JOBS[name], axes)(*(jnp.asarray(as_numpy(each)) for each in (xs, y, ws, a, b))), want)


def test_a_knn_graph_without_labels(device):
    x = random(20, 3, device=device)
    want = kf.ops.knn_graph(x, 3)
    assert_close(jax.jit(lambda x: kf.ops.knn_graph(x, 3))(jnp.asarray(as_numpy(x))), want)
    assert_close(torch.compile(kf.ops.knn_graph, backend="aot_eager", fullgraph=True)(x, 3), want)


def test_jobs_that_need_values_run_between_compiled_graphs(device):
    def both(x):
        return kf.ops.kmeans(2 * x, 3).centres + 1, kf.ops.radius_graph(2 * x, 0.5) + 1

    x = random(50, 3, device=device)
    for got, want in zip(torch.compile(both, backend="aot_eager")(x), both(x), strict=True):
        assert_close(got, want)


def test_traced_labels_need_a_count_and_traced_bad_values_give_nan():
    x, labels = jnp.arange(4.0), jnp.array([0, 0, 1, 1])
    with pytest.raises(ValueError, match="Pass batch_size"):
        jax.jit(lambda labels: kf.ops.chamfer(x, x, **ragged(labels, labels)))(labels)
    assert jnp.isnan(jax.jit(kf.ops.kde)(x, x, -1.0)).all()
    assert jnp.isnan(jax.jit(lambda w: kf.ops.kde(x, x, 1.0, weights=w))(x - 1)).all()


def test_the_first_use_may_be_within_a_compiled_function():
    run_python("""
        import torch, kernfold as kf
        loss = torch.compile(lambda x, y: kf.ops.chamfer(x, y), backend="eager", fullgraph=True)
        assert loss(torch.zeros(4, 2), torch.ones(3, 2)) == 4
    """)


def test_a_traced_label_out_of_range_has_no_density():
    x, labels = jnp.asarray(random(12, 3).numpy()), jnp.arange(12) % 4 - 1
    got = jax.jit(lambda b: kf.ops.kde(x, x, 0.3, **ragged(b, b), batch_size=2))(labels)
    assert jnp.isnan(got[::4]).all() and jnp.isnan(got[3::4]).all()
    assert_close(got[1::4], kf.ops.kde(x[1::4], x[1::4], 0.3))


def test_graphs_and_clusters_can_be_built_under_torch_func_grad(device):
    x = random(100, 3, device=device)
    labels = (torch.arange(100) % 2).to(torch.uint32)

    def total(x):
        clusters = kf.ops.kmeans(x, 3, batch=labels)
        return x[kf.ops.radius_graph(x, 0.3)[0]].sum() + (x * clusters.labels[:, None]).sum()

    degrees = (torch.cdist(x, x) <= 0.3).sum(1) - 1
    want = degrees + kf.ops.kmeans(x, 3, batch=labels.long()).labels
    assert_close(torch.func.grad(total)(x), want[:, None].expand(100, 3).double())
    with pytest.raises(TypeError, match="outside jit and vmap"):
        torch.vmap(total)(x[None])
