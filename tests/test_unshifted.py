"""A long log-sum-exp adds its exponentials as they are, and goes on with a shift once they leave the safe range."""

from dataclasses import replace

import pytest
import torch
from support import INF, NAN, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.runtime import launch
from kernfold.runtime.dispatch import launch_for
from kernfold.schedule.plan import BLOCK, Multiprocessors, choose_plan

M, N = 600, 9013
STEPS = torch.arange(N) / N
POTENTIALS = {
    "moderate": 5 * random(N),
    "just high enough": -45 + 0 * STEPS,
    "just low enough": 74 + 0 * STEPS,
    "too low": -95 + 0 * STEPS,
    "too high": 300 * random(N),
    "rising out of range": 200 * STEPS,
    "rising into range": 200 * (STEPS - 1),
    "falling": -200 * STEPS,
    "one overflows late": torch.where(torch.arange(N) == 8000, 90.0, 80 * STEPS),
    "huge": 3e38 * STEPS,
    "-inf at first": torch.where(STEPS < 0.3, -INF, 0),
    "-inf throughout": -INF + STEPS,
    "inf": torch.where(torch.arange(N) == 5000, INF, 0),
    "NaN": torch.where(torch.arange(N) == 5000, NAN, 0),
}


@pytest.fixture
def long_tasks(monkeypatch):
    """Sets the plan of a large call, with all the columns in so many tasks."""

    def force(splits, prescaled):
        def choose(problem, extent, machine):
            plan = choose_plan(problem, extent._replace(rows=10**6, cols=10**6), machine)
            schedule = replace(plan.schedule, split=splits > 1, prescaled=prescaled)
            row_blocks, span = -(-extent.rows // schedule.rows_per_task), -(-N // (splits * BLOCK)) * BLOCK
            return plan._replace(schedule=schedule, row_blocks=row_blocks, splits=splits, span=span, task_cost=1)

        monkeypatch.setattr(launch, "choose_plan", choose)
        launch_for.cache_clear()

    yield force
    launch_for.cache_clear()


@pytest.mark.parametrize(("splits", "prescaled"), [(1, 0), (2, 0), (2, 1), (2, 2)])
@pytest.mark.parametrize("name", POTENTIALS)
def test_it_keeps_the_contract(name, splits, prescaled, dtype, device, long_tasks, launches):
    long_tasks(splits, prescaled)
    (x, y), g = clouds(M, N, dtype=dtype, device=device), POTENTIALS[name].to(device, dtype)
    got = (kf.cols(g) - lazy_sqdist(x, y) / 0.25).logsumexp(1)
    want = (exact(g) - dense_sqdist(x, y) / 0.25).logsumexp(1)
    assert launches[0].plan.schedule.unshifted
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(exact(got), want, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_large_calls_take_it_unless_they_have_a_gradient(launches):
    for grad in (False, True):
        (-lazy_sqdist(*clouds(5, 6, dtype=torch.float32, grad=grad)) / 0.9).logsumexp(1)
    for machine in (launches[0].machine, Multiprocessors(132)):
        plans = (choose_plan(each.problem, each.extent._replace(rows=10**5, cols=10**5), machine) for each in launches)
        assert [bool(plan.schedule.unshifted) for plan in plans] == [True, False]
    assert choose_plan(launches[0].problem, launches[0].extent._replace(rows=10**5, cols=10**5), machine)[0].prescaled
