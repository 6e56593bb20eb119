"""JAX arrays, against dense torch in double precision or dense JAX."""

import gc
import re
import weakref
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import as_numpy, assert_close, lazy_gauss, lazy_sqdist, run_python
from traced_cases import (
    PAIR_SETS,
    PROGRAMS,
    as_tuple,
    assert_same_results,
    densely,
    first_gradients,
    inputs,
    on_arrays,
    over_counts,
    over_pairs,
    weights_for,
)

import kernfold as kf
from kernfold.backends.cuda import driver
from kernfold.frameworks.jax import ffi
from kernfold.runtime.cuda_launch import CudaLaunch
from kernfold.runtime.launch import Launch
from kernfold.runtime.settings import current


@pytest.fixture(autouse=True)
def _on_the_device(device):
    with jax.default_device(jax.devices(device)[0]), jax.enable_x64(True):
        yield


def arrays(tensors):
    return [jnp.asarray(as_numpy(each)) for each in tensors]


def dense_gauss(x, y):
    return jnp.exp(-((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1))


def assert_same_trees(got, want, tolerance=1e-10):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(own, other, tolerance)


def assert_as_torch(function, want, tensors, tolerance=1e-10):
    """Values, and the gradients of the first result, within `jit`."""
    own, first = arrays(tensors), as_tuple(want)[0]
    assert_same_results(jax.jit(function)(*own), want, tolerance=tolerance)
    if first.requires_grad:
        weights = jnp.asarray(weights_for(first).numpy())
        loss = jax.grad(lambda *own: (as_tuple(function(*own))[0] * weights).sum(), range(len(own)))
        assert_same_trees(jax.jit(loss)(*own), tuple(map(as_numpy, first_gradients(want, tensors))), tolerance)


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name, bits, device):
    tensors = inputs(11, 13, (5,), dtype=getattr(torch, f"float{bits}"))
    want, tolerance = densely(name, *tensors), 1e-4 if bits == 32 else 1e-10
    with jax.enable_x64(bits == 64):
        got = as_tuple(on_arrays(name)(*arrays(tensors)))
        assert_as_torch(on_arrays(name), want, tensors, tolerance)
    assert_same_results(got, want, tolerance=tolerance)
    assert all(isinstance(each, jax.Array) and each.devices() == {jax.devices(device)[0]} for each in got)
    assert all(each.dtype.name in ("bool", f"float{bits}", f"int{bits}") for each in got)


def _scanned(function):
    def run(x, y):
        step = jax.checkpoint(lambda x, rate: (x - rate * jax.grad(function)(x, y), function(x, y)))
        return jax.lax.scan(step, x, jnp.array([0.01, 0.02, 0.03]))[1].sum()

    return run


TRANSFORMS = {
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (jnp.cos(x), y**2)),
    "vmap": lambda f: (
        lambda x, y: jax.vmap(jax.vmap(f, (None, 2)), (0, None))(jnp.stack([x, x / 2]), jnp.stack([y] * 3, 2))
    ),
    "vmap of grad": lambda f: lambda x, y: jax.vmap(jax.grad(f, (0, 1)), (0, None))(jnp.stack([x, x / 2]), y),
    "grad of vmap": lambda f: jax.grad(lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, x / 2]), y).sum(), (0, 1)),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f), 1),
    "reverse twice": lambda f: jax.jacrev(jax.jacrev(f), 1),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f), 1),
    "grad of scan": lambda f: jax.value_and_grad(_scanned(f), (0, 1)),
    "linearize": lambda f: lambda x, y: jax.linearize(jax.jit(f), x, y)[1](x, y),
}
LOSSES = {
    "product": lambda K, y: ((K @ y) ** 2).sum(),
    "attention": lambda K, y: (((K.softmax(1) if isinstance(K, kf.LazyArray) else jax.nn.softmax(K)) @ y) ** 2).sum(),
    "max": lambda K, y: (K.max(0) ** 3).sum(),
    "solve": lambda K, y: (_solve(K.T @ K, y) ** 2).sum(),
}


def _solve(K, b, shift=0.5):
    if isinstance(K, jax.Array):
        return jnp.linalg.solve(K + shift * jnp.eye(K.shape[-1]), b)
    return kf.linalg.solve(K, b, shift, rtol=1e-13)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, loss):
    x, y = arrays(inputs(4, 5)[:2])
    got, want = (
        jax.jit(TRANSFORMS[transform](lambda x, y, gauss=gauss: LOSSES[loss](gauss(x, y), y)))(x, y)
        for gauss in (lazy_gauss, dense_gauss)
    )
    assert_same_trees(got, want, 1e-8)


def test_derivatives_outside_jit_and_with_jit_turned_off():
    x, y = arrays(inputs(4, 5)[:2])
    want = jax.hessian(lambda x: dense_gauss(x, y).sum())(x)
    with jax.disable_jit(), jax.checking_leaks():
        assert_close(jax.hessian(lambda x: lazy_gauss(x, y).sum())(x), want)


def test_vmap_is_one_launch(launches):
    x, y = arrays(inputs(11, 13, (5,))[:2])
    assert_close(jax.vmap(lambda x: lazy_gauss(x, y).sum(1))(x), dense_gauss(x, y).sum(-1))
    assert [launch.extent.batch for launch in launches] == [(5,)]


def test_a_product_is_linear_for_the_solvers_of_jax():
    x, _, _, _ = arrays(inputs(11, 13))

    def function(x, gauss):
        K = gauss(x, x)
        return jax.scipy.sparse.linalg.cg(lambda v: K @ v + v, x, tol=1e-14)[0].sum()

    assert_close(jax.grad(function)(x, lazy_gauss), jax.grad(function)(x, dense_gauss), 1e-9)
    transpose = jax.linear_transpose(lambda v: lazy_gauss(x, x * 2).softmax(1) @ v, x)
    assert_close(transpose(x)[0], jax.nn.softmax(dense_gauss(x, x * 2)).T @ x)


def test_the_program_holds_one_call_of_our_handler_and_no_callback(device, launches):
    function, own = jax.jit(on_arrays("product")), arrays(inputs(11, 13))
    text = function.lower(*own).as_text()
    assert text.count("custom_call") == text.count("custom_call @kernfold") == 1
    assert "kernfold[" in str(jax.make_jaxpr(function)(*own))
    function(*own).block_until_ready()
    assert [isinstance(launch, CudaLaunch) for launch in launches] == [device == "cuda"]


def test_other_numbers_need_no_new_program(caplog):
    own = arrays(inputs(11, 13)[:3])
    on_arrays("product")(*own, 0.3)
    with jax.log_compiles():
        results = {s: on_arrays("product")(*own, s) for s in (0.4, 0.5)}
    assert "Compiling" not in caplog.text
    assert_close(results[0.5], densely("product", *inputs(11, 13)[:3], 0.5))


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float16", "float32", "complex64"])
def test_dtypes_promote_as_in_jax(dtype, bits):
    with jax.enable_x64(bits == 64):
        x = (jnp.arange(4) % 3).astype(dtype)
        for other in (2, 0.5, jnp.asarray(0.5), np.float32(0.5), jnp.ones(4, "int16"), np.ones(4, "float32")):
            got, want = (
                jax.jit(lambda x, other, lay=lay: (lay(x) * other).sum(1))(x, other)
                for lay in (kf.rows, lambda x: x[:, None])
            )
            assert got.dtype == want.dtype
            assert_close(got.astype("complex64"), want.astype("complex64"))
        assert (x * kf.rows(x)).exp().dtype == jnp.exp(x * x).dtype
        assert (kf.rows(x) * (kf.col_index(3) / 2)).dtype == (x * 0.5).dtype


def test_complex_and_narrow_gradients_are_those_of_jax():
    x, y = arrays(inputs(4, 5)[:2])
    z, half = x[:, 0] + 1j * x[:, 1], y[:, 0].astype("bfloat16")
    got = jax.grad(lambda z, h: abs((kf.rows(z) * kf.cols(h)).exp().sum(1)).sum(), (0, 1))(z, half)
    want = jax.grad(lambda z, h: abs(jnp.exp(z[:, None] * h).sum(1)).sum(), (0, 1))(z, half)
    assert got[1].dtype == jnp.bfloat16
    assert_close(got[0], want[0])
    assert_close(got[1].astype("float32"), want[1].astype("float32"), 1e-2)


def test_a_wide_accumulator_without_the_64_bit_mode():
    with jax.enable_x64(False):
        K = kf.rows(jnp.ones(1)) * kf.cols(jnp.array([1e8, 1, -1e8]))
        assert K.sum(1, acc_dtype="float64").item() == 1
        with pytest.raises(TypeError, match="jax_enable_x64"):
            K.logsumexp(1, acc_dtype="float64")


@pytest.mark.parametrize("built", ["within", "outside"])
@pytest.mark.parametrize("name", PAIR_SETS)
def test_pair_sets(name, built):
    own, build, counts = PAIR_SETS[name]
    tensors = inputs(11, 13)[:3]
    listed = [*map(jnp.asarray, own(11, 13))]
    pairs = build(*arrays(tensors[:2]), *listed)

    def function(x, y, b):
        return over_pairs(build(x, y, *(each | each for each in listed)) if built == "within" else pairs, x, y, b)

    want = over_counts(counts(*tensors[:2]), *tensors)
    assert_as_torch(function, want, tensors)
    assert_same_results(function(*arrays(tensors)), want)
    x, y, b = arrays(tensors)
    mask = jnp.asarray(counts(*tensors[:2]))
    assert_close(
        jax.hessian(lambda y: (function(x, y, b)[0] ** 2).sum())(y),
        jax.hessian(lambda y: ((dense_gauss(x, y) * mask @ b) ** 2).sum())(y),
        1e-10,
    )


def test_vmap_over_graphs_with_their_data():
    x = arrays(inputs(6, 5))[0]
    edges, weights = jnp.array([[[0, 2, 2], [4, 1, 3]], [[5, 5, 1], [0, 0, 2]]]), jnp.arange(6.0).reshape(2, 3)

    def lazy(x, edges, weights):
        pairs = kf.pairs.edges(*edges)
        return (lazy_gauss(x, x) * pairs.data(weights)).values().sum() + lazy_gauss(x, x).on(pairs).sum(1)[2]

    def dense(x, edges, weights):
        return (dense_gauss(x, x)[*edges] * (weights + (edges[0] == 2))).sum()

    got, want = (jax.vmap(jax.grad(each, (0, 2)), (None, 0, 0))(x, edges, weights) for each in (lazy, dense))
    assert_same_trees(got, want)


def test_a_periodic_set_from_outside_jit():
    x, cell = arrays(inputs(9, 5))[0], jnp.eye(3) * 1.5
    pairs = kf.pairs.within(x, None, 0.7, cell, self_pairs=False)

    def lazy(x, cell):
        return ((kf.rows(x) - kf.cols(x) - pairs.shift(cell)) ** 2).sum()

    def built_within(x, cell):
        return ((kf.rows(x) - kf.cols(x) - kf.pairs.within(x, None, 0.7, cell).shift()) ** 2).sum()

    def dense(x, cell):
        d = x[:, None] - x
        d2 = ((d - jnp.round(d / 1.5) @ cell) ** 2).sum(-1)
        return jnp.where(d2 <= 0.49, d2, 0).sum()

    assert_same_trees(*(jax.jit(jax.value_and_grad(each, (0, 1)))(x, cell) for each in (lazy, dense)))
    assert_same_trees(*(jax.value_and_grad(each, (0, 1))(x, cell) for each in (built_within, dense)))
    with pytest.raises(NotImplementedError, match="Build the set outside"):
        jax.jit(built_within)(x, cell)


def test_more_pairs_than_an_int32_counts():
    with jax.enable_x64(False):
        K = kf.rows(jnp.ones(2**16)) * kf.cols(jnp.ones(2**16))
        assert K.mean() == 1 and (K > 0).any() and not (K < 0).all()
        for select in (K.argmin, lambda: K.kmax(1, (0, 1))):
            with pytest.raises(ValueError, match="jax_enable_x64"):
                select()


def test_a_program_keeps_its_pair_set_and_then_lets_it_go():
    x, pairs = jnp.ones((4, 1)), kf.pairs.edges([0, 1], [2, 3])
    source = weakref.ref(pairs._pairs.source)
    program = jax.jit(lambda x, pairs=pairs: lazy_gauss(x, x).on(pairs).sum(1)).lower(x).compile()
    del pairs
    jax.clear_caches(), gc.collect()
    assert program(x).tolist() == [1, 1, 0, 0]
    del program
    jax.clear_caches(), gc.collect()
    jax.jit(lambda x: x + 1)(x).block_until_ready(), gc.collect()
    assert source() is None


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x, i: lazy_gauss(x, x).on(kf.pairs.edges(i, i + 4)).sum(1), Exception, "column index 7"),
        (lambda x, i: lazy_gauss(x, x).on(kf.pairs.segments(i)).values(), ValueError, "Build the set outside"),
        (lambda x, i: lazy_gauss(x, x)[i].sum(1), ValueError, "cannot be traced"),
        (lambda x, i: kf.linalg.logdet(lazy_gauss(x, x)), NotImplementedError, "only solve and lstsq"),
        (lambda x, i: kf.linalg.solve(lazy_gauss(x, x), x, precond=abs), TypeError, "precond must be"),
        (lambda x, i: kf.linalg.solve(2 * kf.linalg.from_function(max, (4, 4), [x]), x), TypeError, "from_function"),
        (lambda x, i: kf.linalg.solve(-lazy_gauss(x, x), x), Exception, "not positive definite"),
        (lambda x, i: kf.explain(lazy_gauss(x, x), 1), TypeError, "needs values"),
        (lambda x, i: lazy_gauss(x, torch.ones(4, 3)), ValueError, "Cannot mix.*JAX"),
    ],
)
def test_errors_within_jit(function, error, words):
    with pytest.raises(error, match=words):
        jax.block_until_ready(jax.jit(function)(arrays(inputs(4, 5))[0], jnp.arange(4)))


@pytest.mark.parametrize("method", ["cg", "minres", "lstsq"])
@pytest.mark.parametrize("bits", [32, 64])
def test_a_solve_with_batches_and_a_shift_for_each_point(method, bits):
    tensors = inputs(13, 13, (2,), dtype=getattr(torch, f"float{bits}"))

    def function(x, y, b, s):
        return kf.linalg.solve(lazy_gauss(x / s, x / s), b, y[:, 0] + 1, method, rtol=1e-5 if bits == 32 else 1e-13)

    x, y, b, s = (each.double() for each in tensors)
    K, shift = (-(((x[:, :, None] - x[:, None]) / s) ** 2).sum(-1)).exp(), torch.diag(y[:, 0] + 1)
    want = torch.linalg.solve(K @ K + shift, K @ b) if method == "lstsq" else torch.linalg.solve(K + shift, b)
    with jax.enable_x64(bits == 64):
        assert_as_torch(function, want, tensors, 1e-3 if bits == 32 else 1e-9)


def test_a_hermitian_solve_and_one_on_a_traced_set():
    x, _, b, _ = arrays(inputs(9, 9))
    labels = jnp.arange(9) % 2

    def lazy(x, labels):
        K = lazy_gauss(x, x) * (1j * (kf.rows(x) - kf.cols(x)).sum(-1)).exp()
        return abs(_solve(K.on(kf.pairs.segments(labels)), b)).sum()

    def dense(x, labels):
        K = dense_gauss(x, x) * jnp.exp(1j * (x[:, None] - x).sum(-1))
        return abs(_solve(K * (labels[:, None] == labels), b)).sum()

    assert_same_trees(*(jax.jit(jax.value_and_grad(each))(x, labels) for each in (lazy, dense)), 1e-9)


def test_a_solve_reports_and_is_preconditioned():
    x = arrays(inputs(400, 5))[0]
    solve = partial(kf.linalg.solve, shift=1e-4, return_info=True)
    found, info = jax.jit(lambda x: solve(lazy_gauss(x, x), x[:, 0]))(x)
    assert info.converged and info.status == "converged" and info.rank > 0 and info.steps < 15
    assert_close(found, _solve(dense_gauss(x, x), x[:, 0], 1e-4), 1e-4)
    with pytest.raises(kf.linalg.ConvergenceError, match="limit on steps") as failure:
        solve(lazy_gauss(x, x), x[:, 0], maxiter=2, precond=None)
    assert failure.value.info.steps == 2 and failure.value.x.shape == (400,)
    limited = jax.jit(lambda x: solve(lazy_gauss(x, x), x, x0=x, maxiter=2, precond=None, on_failure="report"))(x)[1]
    assert limited.status == "step limit"


def test_jit_traces_again_under_other_settings(monkeypatch):
    seen, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda *args: seen.append(current().rtol) or run(*args))
    function, x = jax.jit(lambda x: lazy_gauss(x, x).sum(1)), jnp.ones((5, 2))
    with kf.pruning(rtol=0.1):
        function(x).block_until_ready()
    function(x).block_until_ready()
    assert seen == [0.1, 0]


def test_a_large_call_prunes_without_waiting(device, visited, monkeypatch):
    count = 200_000 if device == "cuda" else 20_000
    x = jax.random.uniform(jax.random.key(0), (count, 3), "float32")
    function = jax.jit(lambda x: (-lazy_sqdist(x, x) / 2e-4).exp().sum(1))
    got = function(x).block_until_ready()
    assert len(visited) == 1 and visited[0] < 0.3
    monkeypatch.undo()
    # Nothing can be skipped once the points have shrunk. Each call reads the result of the one before.
    near = function(x / 100 + 0 * function(x)[:, None])
    for found, own in [(got, x), (near, x / 100)]:
        want = jnp.exp(-((own[:50, None].astype("float64") - own) ** 2).sum(-1) / 2e-4).sum(1)
        assert_close(found[:50], want, 1e-4)
    monkeypatch.setattr(CudaLaunch, "read", None)
    monkeypatch.setattr(driver.Device, "download", None)
    monkeypatch.setattr(driver.Device, "upload", None)
    with jax.transfer_guard("disallow"):
        assert function(x).block_until_ready().shape == (count,)


def test_wide_points_and_partial_results_take_their_memory_from_xla(device, launches):
    count = 20_000 if device == "cuda" else 500
    x = jax.random.uniform(jax.random.key(0), (count, 64), "float32")
    got = jax.jit(jax.grad(lambda x: lazy_gauss(x[: count - 1] / 4, jax.lax.stop_gradient(x) / 4).sum()))(x)
    assert_close(got[:9], jax.grad(lambda own: dense_gauss(own / 4, x / 4).sum())(x[:9].astype("float64")), 1e-3)
    assert device == "cpu" or any(launch.plan.schedule.cores for launch in launches)


def test_an_error_of_xla_keeps_its_words(monkeypatch, gpu):
    monkeypatch.setattr(ffi, "_ALIGNMENT", 3)
    with jax.default_device(jax.devices(gpu)[0]), pytest.raises(Exception, match="Unsupported alignment"):
        lazy_gauss(jnp.ones((3, 3)), jnp.ones((100_000, 3))).sum(1).block_until_ready()


def test_empty_arrays():
    x = jnp.ones((4, 3))
    assert lazy_gauss(x, x[:0]).sum(1).tolist() == [0] * 4 and lazy_gauss(x[:0], x).sum(1).shape == (0,)
    assert not jax.grad(lambda x: lazy_gauss(x, x[:0]).sum())(x).any()


def test_arrays_on_several_devices():
    run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, kernfold as kf
        from jax.sharding import NamedSharding, PartitionSpec as P

        mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
        x, y = (jax.random.uniform(jax.random.key(n), (n, 3)) for n in (8, 5))
        x = jax.device_put(x, NamedSharding(mesh, P("rows")))
        lazy = lambda x, y: ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1).sqrt().sum(1)
        dense = lambda x, y: jnp.sqrt(((x[:, None] - y) ** 2).sum(-1)).sum(1)
        shards = jax.shard_map(lazy, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        both = lambda f: jax.tree.leaves(jax.value_and_grad(lambda x, y: (f(x, y) ** 2).sum(), (0, 1))(x, y))
        for function in (lazy, jax.jit(lazy), jax.jit(shards)):
            for got, want in zip(both(function), both(dense)):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
    )


def test_a_process_ends_cleanly_with_calls_in_flight(device):
    done = run_python(
        """
        import jax, kernfold as kf, sys

        x = jax.random.uniform(jax.random.key(0), (20_000, 3))
        step = jax.jit(lambda x: (-((kf.rows(x) - kf.cols(x)) ** 2).sum(-1)).exp() @ x / 20_000)
        for _ in range(6):
            x = step(x)
        del x
        assert "torch" not in sys.modules
        """,
        JAX_PLATFORMS=f"{device},cpu" if device == "cuda" else device,
    )
    assert "Traceback" not in done.stderr and "terminate" not in done.stderr


def test_the_handler_knows_the_layout_of_this_xla():
    """Its table of functions may only grow at the end."""
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    names = re.findall(r"  _XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header)
    assert names[ffi._READ_ERROR] in ("Error_GetMessage", "Error_GetDetails")
    ours = [ffi._CREATE_ERROR, ffi._DESTROY_ERROR, ffi._STREAM, ffi._ALLOCATE, ffi._FREE, ffi._ORDINAL]
    assert [names[at] for at in ours] == [
        *("Error_Create", "Error_Destroy", "Stream_Get"),
        *("DeviceMemory_Allocate", "DeviceMemory_Free", "DeviceOrdinal_Get"),
    ]
