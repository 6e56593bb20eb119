"""Long formulas: the work of building, differentiating and compiling them is linear, and nothing recurses."""

import sys

import pytest
import torch
from support import assert_close, assert_same_derivatives, exact, random
from torch import func

import kernfold as kf
from kernfold.runtime.launch import Launch
from kernfold.schedule.body import body_of

STEPS = {
    "shared": lambda t, y: t * t + t,
    "chain": lambda t, y: (t + y) * y,
    "where": lambda t, y: torch.where(t < y, t / y, t - y),
}


def _iterated(name, depth, rows, cols):
    def function(x, y):
        t = rows(x) * (y_j := cols(y))
        for _ in range(depth):
            t = STEPS[name](t, y_j)
        return t.sum(1)

    return function


def _pushed(function):
    return lambda x, y: func.jvp(function, (x, y), (x, y))[1]


def _pulled(function):
    return lambda x, y: torch.cat(func.grad(lambda x, y: function(x, y).sum(), (0, 1))(x, y))


@pytest.mark.parametrize(
    ("name", "depth"),
    # Each round of the chains is at least two operations deep.
    [("shared", 30), ("chain", 1000), ("where", 1000), pytest.param("where", 2000, marks=pytest.mark.full)],
)
def test_long_formulas_forward_and_backward(name, depth, device):
    x, y = -random(5, device=device) * (1 if name == "shared" else -1), 1 - random(7, seed=1, device=device) / 100
    lazy, dense = _iterated(name, depth, kf.rows, kf.cols), _iterated(name, depth, lambda x: x[:, None], lambda y: y)
    _, tangent = func.jvp(lambda x: lazy(x, y), (x,), (x,))
    want = dense(exact(x.requires_grad_()), exact(y))
    assert_same_derivatives(lazy(x, y), want, [x], tolerance=1e-10)
    assert_close(tangent, x * torch.autograd.grad(want.sum(), x)[0], 1e-10)


def _calls(job):
    """How many calls kernfold's code makes or receives during `job`: a measure of time that does not vary."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += frame.f_globals.get("__name__", "").startswith("kernfold.")

    sys.setprofile(profile)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count


@pytest.fixture
def planned(monkeypatch):
    """The launches of the test, which are neither compiled nor run."""
    seen = []

    def skip(launch, operands, memory):
        seen.append(launch)
        return [memory.empty(launch.extent.shape_of(result), result.dtype) for result in launch.problem.results]

    monkeypatch.setattr(Launch, "run", skip)
    return seen


@pytest.mark.parametrize("name", STEPS)
def test_second_derivatives_are_linear_in_the_length(name, planned):
    def work(depth):
        function = _iterated(name, depth, kf.rows, kf.cols)
        nested = (_pushed(_pulled(function)), _pulled(_pushed(function)), _pulled(_pulled(function)))
        planned.clear()
        calls = _calls(lambda: [each(random(3), random(4)) for each in nested])
        return calls, sum(len(body_of(launch.problem).fast_per_pair) for launch in planned)

    # No other test has these lengths, so neither count is lowered by a cache.
    for short, long in zip(work(10), work(40), strict=True):
        assert 3 * short < long < 4.5 * short


def test_generating_code_is_linear_in_the_length(planned):
    for depth in (101, 404):
        _iterated("where", depth, kf.rows, kf.cols)(random(3), random(4))
    short, long = (_calls(launch.source) for launch in planned)
    assert 2 * short < long < 4.3 * short


def test_a_long_chain_of_functions_is_compiled_in_segments_that_call_them(device, launches):
    x, y = random(5, device=device, grad=True), random(7, seed=1, device=device)
    lazy, dense = kf.rows(x) * kf.cols(y), exact(x)[:, None] * exact(y)
    for _ in range(600):
        lazy, dense = lazy.sin(), dense.sin()
    assert_same_derivatives(lazy.sum(1), dense.sum(1), [x])
    forward, backward = (body_of(launch.problem) for launch in launches)
    assert forward.outlined == {"sin"} and backward.is_long
    assert launches[1].source().count("sin_float64(") > 500
