"""Edge cases that users of pykeops bring, checked against dense float64 results."""

import copy
import functools
import gc
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from pykeops.numpy import LazyTensor as NumpyLazyTensor
from pykeops.torch import Genred, LazyTensor, Vi, Vj
from pykeops.torch.cluster import from_matrix

pytestmark = pytest.mark.usefixtures("on_device")

REFUSED = (ValueError, TypeError)
INF, NAN = math.inf, math.nan
SUBPROCESS_SECONDS = int(os.environ.get("CASE_TIMEOUT", "120"))  # leaves room for compilation


def rand(*shape, seed=0, grad=False, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(*shape, generator=generator, dtype=dtype, device="cpu")
    return values.to(torch.get_default_device()).requires_grad_(grad)


def clouds(m=5, n=7, d=3, grad=False):
    return rand(m, d, seed=1, grad=grad), rand(n, d, seed=2, grad=grad)


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def rows(x):
    return LazyTensor(x[..., :, None, :])


def cols(y):
    return LazyTensor(y[..., None, :, :])


def lazy_sqdist(x, y):
    return ((rows(x) - cols(y)) ** 2).sum(-1)


def dense_sqdist(x, y):
    return ((x.double()[..., :, None, :] - y.double()[..., None, :, :]) ** 2).sum(-1)


def lazy_gauss(x, y):
    return (-lazy_sqdist(x, y)).exp()


def dense_gauss(x, y):
    return (-dense_sqdist(x, y)).exp()


def numpy_sqdist_sum(x, y):
    difference = NumpyLazyTensor(x[:, None, :]) - NumpyLazyTensor(y[None, :, :])
    return (difference**2).sum(-1).sum(1)


def same(got, want, tol=1e-10):
    got, want = (v.numpy(force=True) if torch.is_tensor(v) else np.asarray(v) for v in (got, want))
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol, equal_nan=True)


def same_or_refused(compute, want, tol=1e-10):
    try:
        got = compute()
    except REFUSED:
        return
    same(got, want, tol)


def same_with_gradients(got, want, inputs, order=1, tol=1e-9):
    """Compare values, then randomly weighted derivatives up to the given order."""
    same(got, want, tol)
    for level in range(order):
        weight = rand(*want.shape, seed=50 + level, dtype=want.dtype)
        got, want = (
            torch.cat([g.flatten() for g in torch.autograd.grad(v, inputs, weight, create_graph=True)])
            for v in (got, want)
        )
        same(got, want, tol)


def block_pattern():
    """Ranges for a 5 x 7 matrix with one block dropped, and the matching dense mask."""
    keep = torch.tensor([[True, False], [True, True]])
    ranges = from_matrix(torch.tensor([[0, 2], [2, 5]]), torch.tensor([[0, 3], [3, 7]]), keep)
    mask = torch.ones(5, 7, dtype=torch.float64)
    mask[:2, 3:] = 0
    return ranges, mask


def isolated(test):
    """Run a test in its own interpreter, so that a crash or a hang is an ordinary failure."""

    @functools.wraps(test)
    def run():
        child = subprocess.Popen(
            [sys.executable, "-m", "kernfold.keops", __file__, test.__name__, str(torch.get_default_device())],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = child.communicate(timeout=SUBPROCESS_SECONDS)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {SUBPROCESS_SECONDS} s", pytrace=False)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        if child.returncode:
            pytest.fail(f"exit status {child.returncode}\n{output[-1500:]}", pytrace=False)

    return run


# Empty and degenerate sizes


@isolated
def test_no_rows_gives_an_empty_result():
    """A sum over j with M = 0 has shape (0, 1)."""
    same(lazy_gauss(*clouds(m=0)).sum(1), torch.zeros(0, 1))


@isolated
def test_sum_over_no_columns_is_zero():
    """A sum over N = 0 terms is zero, and so is its gradient."""
    x, y = clouds(n=0, grad=True)
    same_with_gradients(lazy_gauss(x, y).sum(1), dense_gauss(x, y).sum(1, keepdim=True), [x])


@isolated
def test_empty_batch_gives_an_empty_result():
    """A batch of size zero gives a result with zero batches."""
    same(lazy_gauss(rand(0, 5, 3), rand(0, 7, 3)).sum(2), torch.zeros(0, 5, 1))


@isolated
def test_more_neighbours_than_points_invents_no_distance():
    """K > N is refused, or the N true distances come first and the rest are not finite."""
    x, y = clouds(n=2)
    try:
        values = lazy_sqdist(x, y).Kmin(4, dim=1)
    except REFUSED:
        return
    same(values[:, :2], dense_sqdist(x, y).sort(1).values)
    assert not values[:, 2:].isfinite().any()


@isolated
def test_formula_of_i_only_or_j_only():
    """The missing index has length one, whichever axis is reduced."""
    x, y = clouds()
    same((rows(x) ** 2).sum(1), x**2)
    same((rows(x) ** 2).sum(0), (x**2).sum(0, keepdim=True))
    same((cols(y) ** 2).sum(0), y**2)
    same((cols(y) ** 2).sum(1), (y**2).sum(0, keepdim=True))


@isolated
def test_wide_parameter_against_columns_with_a_float_scale():
    """One wide query vector against all columns gives the same for a scale of 4 and of 4.0."""
    y = rand(9, 400)
    want = (-(y[2] - y).abs().sum(1, keepdim=True) / 4).exp()
    for scale in (4, 4.0):
        same((-(LazyTensor(y[2]) - cols(y)).abs().sum(-1) / scale).exp().sum(0), want)


# NaN, infinities and ties


def test_min_propagates_nan():
    """A NaN term makes the minimum NaN, as in NumPy and torch."""
    x, y = column(0, 1), column(3, NAN, 2)
    same((rows(x) + cols(y)).min(1), (x + y.T).amin(1, keepdim=True))


def test_logsumexp_of_only_minus_infinity():
    """A fully masked row has log-sum-exp equal to minus infinity."""
    x, y = column(0, -INF), column(1, 2, 3)
    same((rows(x) + cols(y)).logsumexp(1), (x + y.T).logsumexp(1, keepdim=True))


def test_logsumexp_gradient_with_very_negative_scores():
    """Scores in the minus thousands give accurate values and gradients."""
    x, y = clouds(grad=True)
    got = (-2000 * lazy_sqdist(x, y)).logsumexp(1)
    same_with_gradients(got, (-2000 * dense_sqdist(x, y)).logsumexp(1, keepdim=True), [x, y], tol=1e-7)


def test_argkmin_indices_stay_distinct_with_infinite_values():
    """With K <= N, infinite entries do not make an index appear twice."""
    indices = (rows(column(0, 1)) + cols(column(1, INF, INF, 2))).argKmin(3, dim=1)
    for first, second, third in indices.tolist():
        assert (first, second) == (0, 3) and third in (1, 2)


@isolated
def test_one_hot_out_of_range_sets_no_other_slot():
    """A class outside 0..D-1 is refused or encodes as all zeros."""
    labels = column(2, -1, 4, 10**8)
    want = (labels == torch.arange(4)).double()
    same_or_refused(lambda: rows(labels).one_hot(4).sum(1), want)


# Memory layout, dtypes and scalars


def test_numpy_reversed_fortran_broadcast_and_read_only_arrays():
    """Strides and write flags of NumPy inputs do not change the result."""
    x, y = (v.numpy(force=True) for v in clouds(n=8))
    frozen = y.copy()
    frozen.flags.writeable = False
    for other in (y[::-1, ::-1], y[::2], np.asfortranarray(y), np.broadcast_to(y[0], (8, 3)), frozen):
        same(numpy_sqdist_sum(x, other), ((x[:, None] - other) ** 2).sum((1, 2))[:, None])


def test_second_derivative_through_a_transposed_tensor():
    """A non-contiguous input also has correct second derivatives."""
    a, y = rand(3, 5, seed=1, grad=True), rand(7, 3, seed=2)
    same_with_gradients(lazy_gauss(a.T, y).sum(1), dense_gauss(a.T, y).sum(1, keepdim=True), [a], order=2)


def test_backward_accepts_strided_upstream_gradients():
    """Transposing and concatenating results does not disturb the backward pass."""
    (x, y), v = clouds(grad=True), rand(7, 2)
    got, want = (torch.cat([k @ v, k @ (2 * v)], 1).T for k in (lazy_gauss(x, y), dense_gauss(x, y)))
    same_with_gradients(got, want, [x, y])


def test_integer_and_mixed_lazy_tensors_are_converted_or_refused():
    """Integer data and mixed precisions never give silent garbage."""
    x, y = torch.arange(15).view(5, 3), torch.arange(21).view(7, 3)
    want = dense_sqdist(x, y).sum(1, keepdim=True)
    for a, b in [(x, y), (x.double(), y), (x.float(), y.double())]:
        same_or_refused(lambda a=a, b=b: lazy_sqdist(a, b).sum(1), want)


def test_half_precision_with_ranges_is_right_or_refused():
    """float16 block-sparse sums are approximately right or clearly refused."""
    x, y = (v.half() for v in clouds())
    ranges, mask = block_pattern()
    want = (dense_gauss(x, y) * mask).sum(1, keepdim=True)
    same_or_refused(lambda: lazy_gauss(x, y).sum(1, ranges=ranges), want, tol=2e-2)


def test_zero_dimensional_tensor_receives_its_gradient():
    """A 0-d bandwidth can be used twice, on either side of an operator."""
    (x, y), s = clouds(), torch.tensor(1.7, dtype=torch.float64, requires_grad=True)
    got = (s * (-lazy_sqdist(x, y) / s).exp()).sum(1)
    same_with_gradients(got, (s * (-dense_sqdist(x, y) / s).exp()).sum(1, keepdim=True), [s])


def test_module_parameter_is_accepted_like_a_tensor():
    """torch.nn.Parameter works as an operand and receives its gradient."""
    (x, y), w = clouds(), torch.nn.Parameter(rand(3))
    same_with_gradients((rows(x) * cols(y) * w).sum(1), x * y.sum(0) * w, [w])


# Arithmetic and accuracy


def test_fractional_power_keeps_double_precision():
    """float64 powers with a float exponent are accurate to float64."""
    x, y = clouds()
    same((lazy_sqdist(x, y) ** 1.5).sum(1), (dense_sqdist(x, y) ** 1.5).sum(1, keepdim=True), tol=1e-12)


def test_integer_power_of_negative_values():
    """Odd and negative integer exponents work for negative bases, with gradients."""
    x, y = clouds(grad=True)
    lazy, dense = rows(x) | cols(y), x @ y.T
    same_with_gradients((lazy**3 + lazy**-2).sum(1), (dense**3 + dense**-2).sum(1, keepdim=True), [x])


def test_integer_constants_keep_double_precision():
    """Dividing by 3 or adding a large integer is exact to float64."""
    x, y = clouds()
    same((lazy_sqdist(x, y) / 3).sum(1), dense_sqdist(x, y).sum(1, keepdim=True) / 3, tol=1e-14)
    big = 2**40 + 1
    same((lazy_sqdist(x, y) + big).sum(1), (dense_sqdist(x, y) + big).sum(1, keepdim=True), tol=1e-14)


def test_float32_distances_far_from_the_origin():
    """An offset of 10,000 does not wipe out distances of order one."""
    x, y = ((v + 1e4).float() for v in clouds(40, 60))
    same(lazy_gauss(x, y).sum(1), dense_gauss(x, y).sum(1, keepdim=True), tol=1e-5)


def test_float32_logsumexp_of_twenty_million_terms():
    """The log-sum-exp of N zeros is log N even when N exceeds 2**24."""
    x, y = torch.zeros(2, 1), torch.zeros(2 * 10**7, 1)
    same((rows(x) + cols(y)).logsumexp(1), np.full((2, 1), math.log(2e7)), tol=1e-4)


def test_float32_argmin_beyond_two_to_the_24():
    """An index that float32 cannot represent is returned exactly or refused."""
    target = 2**24 + 1
    y = torch.ones(target + 2, 1)
    y[target] = 0
    same_or_refused(lambda: (rows(torch.zeros(2, 1)) + cols(y)).argmin(1), np.full((2, 1), target), tol=0)


def test_vector_minus_its_own_transpose():
    """u - u.t() is the matrix of pairwise differences."""
    u, v = rand(6, 1), rand(6, 2, seed=1)
    ui = LazyTensor(u, axis=0)
    same((ui - ui.t()) @ v, (u - u.T) @ v)


def test_transpose_of_a_product_with_wide_values():
    """Transposing K * v swaps the axes even when v has over a hundred components."""
    (x, y), v = clouds(), rand(7, 120)
    same((lazy_gauss(x, y) * cols(v)).t().sum(0), dense_gauss(x, y) @ v)


@isolated
def test_tensordot_with_thousands_of_components():
    """A contraction of two large per-point tensors finishes and is right."""
    a, b = rand(2, 16 * 10 * 24), rand(3, 24 * 4 * 40, seed=1)
    got = rows(a).keops_tensordot(cols(b), (16, 10, 24), (24, 4, 40), (2,), (0,)).sum(1)
    same(got, torch.einsum("ipk,jkq->ipq", a.view(2, 160, 24), b.view(3, 24, 160)).flatten(1))


def test_mismatched_sizes_are_refused():
    """Operands with different point counts or feature counts raise a clear error."""
    x, y = clouds()
    with pytest.raises(REFUSED):
        (lazy_gauss(x, y) * cols(rand(6, 1))).sum(1)
    with pytest.raises(REFUSED):
        lazy_gauss(x, rand(7, 2)).sum(1)


# Complex numbers


def test_real_vector_times_complex_vector():
    """Real components multiply the matching complex components."""
    x, z = rand(5, 3), rand(7, 3, seed=1, dtype=torch.complex128)
    same((rows(x) * cols(z)).sum(1), x * z.sum(0))


def test_complex_division_and_broadcast_gradients():
    """A complex scalar per row broadcasts against complex vectors, forwards and backwards."""
    z, w, v = (rand(n, d, seed=n + d, grad=True, dtype=torch.complex128) for n, d in [(5, 1), (7, 1), (7, 3)])
    got = (cols(v) * (rows(z) / (rows(z) - cols(w)))).sum(1)
    same_with_gradients(got, (z / (z - w.T)) @ v, [z, w, v])


def test_complex_formula_with_real_constants():
    """A real number can be added to, divide, or be divided by a complex formula."""
    z, w = rand(5, 1, dtype=torch.complex128), rand(7, 1, seed=1, dtype=torch.complex128)
    for f in (lambda k: k + 1.5, lambda k: 1.5 - k, lambda k: k / 1.5, lambda k: 1.5 / k):
        same(f(rows(z) * cols(w)).sum(1), f(z * w.T).sum(1, keepdim=True))


def test_lazily_conjugated_tensor_is_conjugated():
    """Tensor.conj() views are honoured or refused, never read as unconjugated."""
    z, w = rand(5, 1, dtype=torch.complex128), rand(7, 1, seed=1, dtype=torch.complex128)
    same_or_refused(lambda: (rows(z) * cols(w.conj())).sum(1), z * w.sum().conj())


# Batches


@isolated
def test_batched_argmin_with_one_query_per_batch():
    """M = 1 next to a broadcast batch axis still visits every batch."""
    x, y = rand(3, 4, 1, 3), rand(3, 1, 7, 3, seed=1)
    same(lazy_sqdist(x, y).argmin(3), dense_sqdist(x, y).argmin(3, keepdim=True))


@isolated
def test_batch_carried_only_by_a_parameter():
    """One bandwidth per batch with shared points gives per-batch values and gradients."""
    x, y, p = rand(1, 5, 3, grad=True), rand(1, 7, 3, seed=1), column(0.5, 1, 2).requires_grad_()
    got = (-LazyTensor(p.view(3, 1, 1, 1)) * lazy_sqdist(x, y)).exp().sum(2)
    want = (-p.view(3, 1, 1) * dense_sqdist(x, y)).exp().sum(2, keepdim=True)
    same_with_gradients(got, want, [x, p])


def test_second_derivative_of_a_batched_quadratic_form():
    """Batched kernel products can be differentiated twice."""
    x, p = rand(2, 5, 3, grad=True), rand(2, 5, 3, seed=1, grad=True)
    same_with_gradients(p * (lazy_gauss(x, x) @ p), p * (dense_gauss(x, x) @ p), [x, p], order=2)


# Derivatives


def test_third_derivative_of_a_gaussian_sum():
    """Derivatives of order one to three match dense autograd."""
    x, y = rand(5, 3, grad=True), rand(7, 3, seed=1)
    same_with_gradients(lazy_gauss(x, y).sum(1), dense_gauss(x, y).sum(1, keepdim=True), [x], order=3)


def test_distance_gradient_at_coincident_points_is_finite():
    """The zero diagonal of a distance matrix contributes nothing to the gradient."""
    x, eye = rand(5, 3, grad=True), torch.eye(5, dtype=torch.float64)
    want = ((dense_sqdist(x, x) + eye).sqrt() - eye).sum(1, keepdim=True)
    same_with_gradients(lazy_sqdist(x, x).sqrt().sum(1), want, [x])


def test_clamp_with_an_infinite_bound_has_a_gradient():
    """A one-sided clamp passes gradients where it is inactive."""
    x, y = rand(5, 3, grad=True), rand(7, 3, seed=1)
    want = dense_sqdist(x, y).clamp(max=4.0).sum(1, keepdim=True)
    same_with_gradients(lazy_sqdist(x, y).clamp(-INF, 4.0).sum(1), want, [x])


def test_softmax_weighted_sum_gradient():
    """Gradients flow through both the scores and the vector weights."""
    x, y = clouds(grad=True)
    got = (rows(x) | cols(y)).sumsoftmaxweight(rows(x) - cols(y), axis=1)
    same_with_gradients(got, x - (x @ y.T).softmax(1) @ y, [x, y])


def test_min_reduction_gradient():
    """The minimum distance is differentiable through the winning pair."""
    x, y = clouds(grad=True)
    same_with_gradients(lazy_sqdist(x, y).min(1), dense_sqdist(x, y).amin(1, keepdim=True), [x, y])


def test_gradient_whose_formula_drops_an_argument():
    """A bilinear formula is differentiable although each gradient omits one input."""
    (x, y), b = clouds(grad=True), rand(7, 1, grad=True)
    got = Genred("(x | y) * b", ["x = Vi(3)", "y = Vj(3)", "b = Vj(1)"], axis=1)(x, y, b)
    same_with_gradients(got, x @ y.T @ b, [x, y, b])


def test_deferred_reduction_is_differentiable():
    """A reduction built with call=False gives values and gradients when called later."""
    x = rand(5, 3, grad=True)
    later = (-Vi(x).sqdist(Vj(x))).logsumexp(dim=1, call=False)
    same_with_gradients(later(), (-dense_sqdist(x, x)).logsumexp(1, keepdim=True), [x])


# Large expressions


@isolated
def test_long_chain_of_operations():
    """A formula three hundred operations deep can be reduced."""
    x, y = clouds()
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    for _ in range(300):
        lazy, dense = lazy.sin(), dense.sin()
    same(lazy.sum(1), dense.sum(1, keepdim=True))


# Linear solves


def test_ridge_solve_and_its_gradient():
    """A well-conditioned solve matches the dense solution and its gradients."""
    x, b = rand(6, 3, grad=True), rand(6, 2, seed=1, grad=True)
    want = torch.linalg.solve(dense_gauss(x, x) + 0.5 * torch.eye(6), b)
    same_with_gradients(lazy_gauss(x, x).solve(b, alpha=0.5, eps=1e-12), want, [x, b], tol=1e-8)


@isolated
def test_singular_solve_terminates():
    """A system with no solution returns or raises instead of looping for ever."""
    x, b = torch.zeros(2, 3, dtype=torch.float64), column(1, -1).repeat(1, 2)
    try:
        lazy_gauss(x, x).solve(b, alpha=0)
    except (*REFUSED, RuntimeError):
        pass


# Block-sparse ranges


@isolated
def test_block_sparse_values_gradients_and_transpose():
    """Ranges act as a dense mask in the product, its gradients and the transposed product."""
    (x, y), (ranges, mask) = clouds(grad=True), block_pattern()
    k, dense = lazy_gauss(x, y), dense_gauss(x, y) * mask
    k.ranges = ranges
    same_with_gradients(k.sum(1), dense.sum(1, keepdim=True), [x, y])
    same(k.t().sum(1), dense.sum(0)[:, None])


@isolated
def test_ranges_past_the_end_are_refused_or_clipped():
    """A column range that overruns the data never reads outside it."""
    x, y = clouds()
    ranges = from_matrix(torch.tensor([[0, 5]]), torch.tensor([[0, 10**8]]), torch.tensor([[True]]))
    same_or_refused(lambda: lazy_gauss(x, y).sum(1, ranges=ranges), dense_gauss(x, y).sum(1, keepdim=True))


@isolated
def test_ranges_with_a_batch_axis_are_applied_or_refused():
    """Ranges on batched data mask every batch or are refused, never ignored."""
    x, y, (ranges, mask) = rand(2, 5, 3), rand(2, 7, 3, seed=1), block_pattern()
    want = (dense_gauss(x, y) * mask).sum(2, keepdim=True)
    same_or_refused(lambda: lazy_gauss(x, y).sum(2, ranges=ranges), want)


# State, copies, threads and processes


def test_call_options_do_not_leak_into_the_next_call():
    """An output buffer passed to one call is not overwritten by the next."""
    x, y = clouds()
    reduce = Vi(0, 3).sqdist(Vj(1, 3)).sum(1)
    first = torch.empty(5, 1, dtype=torch.float64)
    reduce(x, y)
    reduce(x, y, out=first)
    reduce(2 * x, y)
    same(first, dense_sqdist(x, y).sum(1, keepdim=True))


def test_modifying_an_input_before_backward_is_detected():
    """An in-place change after the forward pass raises or leaves the gradient right."""
    x, y = rand(5, 3, grad=True), rand(7, 3, seed=1)
    (want,) = torch.autograd.grad(dense_gauss(x, y).sum(), x)
    total = lazy_gauss(x, y).sum(1).sum()
    y.add_(1)
    try:
        (got,) = torch.autograd.grad(total, x)
    except RuntimeError as error:
        assert "inplace" in str(error).replace("-", "")
    else:
        same(got, want)


def test_deep_copied_lazy_tensor_gives_the_same_result():
    """A deep copy of a formula reduces like the original."""
    x, y = clouds()
    same(copy.deepcopy(lazy_gauss(x, y)).sum(1), dense_gauss(x, y).sum(1, keepdim=True))


def test_inputs_are_released_after_backward():
    """No cache or graph keeps an input alive once the caller drops it."""
    x, y = clouds(grad=True)
    lazy_gauss(x, y).sum(1).sum().backward()
    watcher = weakref.ref(x)
    del x, y
    gc.collect()
    assert watcher() is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@isolated
def test_forked_data_loader_worker_can_reduce():
    """A reduction works in a forked worker after the parent has run one."""
    torch.set_default_device(None)  # CUDA tensors do not survive a fork
    x, y = clouds(200, 300)
    lazy_sqdist(x, y).argmin(1)
    loader = torch.utils.data.DataLoader(
        [x],
        batch_size=None,
        collate_fn=lambda points: lazy_sqdist(points, y).argmin(1),
        num_workers=1,
        multiprocessing_context="fork",
    )
    same(next(iter(loader)), dense_sqdist(x, y).argmin(1, keepdim=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@isolated
def test_forked_process_can_reduce_numpy_arrays():
    """A plain forked child does not deadlock on thread state left by its parent."""
    x, y = (v.numpy(force=True) for v in clouds(20, 30))
    want = ((x[:, None] - y) ** 2).sum((1, 2))[:, None]
    same(numpy_sqdist_sum(x, y), want)
    child = multiprocessing.get_context("fork").Process(target=lambda: same(numpy_sqdist_sum(x, y), want))
    child.start()
    child.join(15)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hung" if status is None else "the child failed"


if __name__ == "__main__":
    torch.set_default_device(sys.argv[2])
    # torch aborts if its thread for a GPU's backward pass is still freeing the graph when Python exits.
    torch.autograd.set_multithreading_enabled(False)
    globals()[sys.argv[1]].__wrapped__()
