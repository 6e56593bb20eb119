"""A large Gaussian takes a cheaper form in tasks whose rows lie close together. Each form is forced on a small call."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import INF, NAN, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.formula.prescaled import EXPANSION_ERROR, expansion_radius
from kernfold.runtime import launch
from kernfold.runtime.dispatch import launch_for
from kernfold.schedule.body import body_of
from kernfold.schedule.plan import BLOCK, Multiprocessors, choose_plan

EPS = torch.finfo(torch.float32).eps
# The exponent is in octaves, so that a distance of 1 is 1 after scaling.
RATE = math.log(2)
FORMS = ("products", "differences", "plain")


@pytest.fixture
def in_forms(monkeypatch):
    """Runs a function with the plan of a large call: with all forms, without the first, and with neither."""

    def run(function, prescaled):
        def choose(problem, extent, machine):
            plan = choose_plan(problem, extent._replace(rows=10**6, cols=10**6), machine)
            schedule = replace(plan.schedule, split=False, prescaled=prescaled)
            row_blocks, span = -(-extent.rows // schedule.rows_per_task), -(-extent.cols // BLOCK) * BLOCK
            return plan._replace(schedule=schedule, row_blocks=row_blocks, splits=1, span=span, task_cost=1)

        monkeypatch.setattr(launch, "choose_plan", choose)
        launch_for.cache_clear()
        return function()

    yield lambda function: {form: run(function, count) for form, count in zip(FORMS, (2, 1, 0), strict=True)}
    launch_for.cache_clear()


def _taken(results):
    """Leaving out a form changes some bits if, and only if, it was taken."""
    return next((one for one, other in pairwise(FORMS) if not torch.equal(results[one], results[other])), "plain")


def _shell(count, width, radius, offset, device):
    """Each task has opposite points, so that its middle is the centre, and all rows are as far from it as may be."""
    directions = torch.randn(count // 2, width, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    half = radius * directions / directions.norm(dim=1, keepdim=True)
    return (offset + torch.stack([half, -half], 1).flatten(0, 1)).to(device, torch.float32)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(
    ("width", "share", "form"),
    [
        (2, 0.99, "products"),
        (3, 0.99, "products"),
        (3, 1.02, "differences"),
        (3, 2.45, "differences"),
        (3, 2.6, "plain"),
    ],
)
def test_each_term_keeps_the_contract(width, share, form, offset, device, in_forms):
    radius = share * expansion_radius(width)
    x, y = _shell(20_000, width, radius, offset, device), _shell(BLOCK, width, radius + 0.7, offset, device)
    first = torch.eye(BLOCK, 1, device=device)
    results = in_forms(lambda: (-RATE * lazy_sqdist(x, y)).exp() @ first)
    assert _taken(results) == form
    exponent = dense_sqdist(x, y[:1]) * float(np.float32(RATE))
    errors = (exact(results["products"]) * exponent.exp() - 1).abs() / (1 + exponent)
    assert errors.max() < 0.3 * 16 * EPS


@pytest.mark.parametrize("potentials", ["", "columns", "rows", "both"])
@pytest.mark.parametrize(
    ("size", "offset", "form"), [(1, 0, "products"), (1, 1e4, "products"), (3.5, -50, "differences")]
)
def test_a_log_sum_exp(size, offset, form, potentials, device, in_forms):
    x, y = (offset + size * each for each in clouds(640, 2000, dtype=torch.float32, device=device))
    f, g = ((random(len(each)) - 8).to(device, torch.float32) for each in (x, y))

    def scores(d2, f, g):
        return {"": -d2 / 0.9, "columns": g - d2 / 0.9, "rows": f - d2 / 0.9, "both": f + g - d2 / 0.9}[potentials]

    results = in_forms(lambda: scores(lazy_sqdist(x, y), kf.rows(f, 0), kf.cols(g, 0)).logsumexp(1))
    assert _taken(results) == form
    want = scores(dense_sqdist(x, y), exact(f)[:, None], exact(g)).logsumexp(1)
    torch.testing.assert_close(exact(results["products"]), want, rtol=8 * EPS, atol=8 * EPS)


@pytest.mark.parametrize("side", ["row", "column"])
def test_far_and_special_points_come_out_as_in_dense_code(side, device, in_forms):
    odd = torch.tensor([20.0, 1e10, 1e19, -3e19, 3e38, INF, -INF, NAN], device=device)
    x, y = (each.repeat(len(odd), 1, 1) for each in clouds(64, 100, dtype=torch.float32, device=device))
    (x if side == "row" else y)[:, 7, 1] = odd
    want = (-dense_sqdist(x, y)).exp().sum(-1)
    results = in_forms(lambda: (-lazy_sqdist(x, y)).exp().sum(-1))
    torch.testing.assert_close(exact(results["products"]), want, rtol=4 * EPS, atol=1e-37, equal_nan=True)
    assert side == "row" or _taken({form: each[:-1] for form, each in results.items()}) == "products"


@pytest.mark.parametrize("width", range(1, 12))
def test_the_radius_bounds_the_worst_case(width):
    radius, distance = expansion_radius(width), np.linspace(0, 12, 10_000)
    column, row, scaling = (radius + distance) ** 2, radius**2, 2 * distance * (2 * radius + distance)
    half_units = (width + 1) * column + row + distance**2 + scaling
    assert (RATE / 2 * half_units / (1 + RATE * distance**2)).max() == pytest.approx(EXPANSION_ERROR, 1e-4)


@pytest.mark.parametrize(
    ("formula", "dtype", "forms"),
    [
        (lambda K: K, torch.float32, 2),
        (lambda K: K, torch.float64, 1),
        # These would notice a term over 1.
        (lambda K: 1 / (1 - K), torch.float32, 1),
        (lambda K: (1 - K).sqrt(), torch.float32, 0),
    ],
)
def test_which_formulas_have_them(formula, dtype, forms, launches):
    formula((-lazy_sqdist(*clouds(5, 6, dtype=dtype)) / 0.9).exp()).sum(1)
    assert len(body_of(launches[0].problem).centred) == forms


@pytest.mark.parametrize(
    "step", [lambda K, limit: limit <= K, lambda K, limit: (K / limit).floor()], ids=["comparison", "floor"]
)
def test_a_step_sees_the_values_of_dense(step, device, in_forms):
    x, y = clouds(640, 1, dtype=torch.float32, device=device)
    K = (-lazy_sqdist(x, y.expand(BLOCK, -1))).exp()
    limit = kf.rows(K.dense()[:, 0], 0)
    assert (in_forms(lambda: step(K, limit).sum(1))["products"] == BLOCK).all()


def test_large_calls_take_them_unless_the_differences_have_other_users(launches):
    x, y = clouds(5, 6, dtype=torch.float32, grad=True)
    (-lazy_sqdist(x, y) / 0.9).exp().sum(1).sum().backward()
    large = (each.extent._replace(rows=10**5, cols=10**5) for each in launches)
    plans = (
        choose_plan(each.problem, extent, Multiprocessors(132)) for each, extent in zip(launches, large, strict=True)
    )
    assert [plan.schedule.prescaled for plan in plans] == [2, 0, 0]
