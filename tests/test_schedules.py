"""A schedule changes speed and the order of sums, and nothing else. Each is forced on a small problem in turn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import as_numpy, assert_close, assert_same_derivatives, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.runtime import launch
from kernfold.runtime.dispatch import launch_for
from kernfold.schedule.body import body_of
from kernfold.schedule.plan import BLOCK, VectorUnit, choose_plan, gpu_schedules

# Over one task of the largest schedule in rows, and over one of its tiles in columns.
ROWS, COLS = 1555, 1700


@pytest.fixture(params=[(0, 1), (0, 3), (1, 1), (1, 3)], ids=lambda pair: "option {}, {} splits".format(*pair))
def forced(request, monkeypatch):
    """The first or second of the schedules for the most rows, whole or split."""
    option, splits = request.param

    def forced_plan(problem, extent, machine):
        plan = choose_plan(problem, extent, machine)
        if isinstance(machine, VectorUnit):
            schedule = choose_plan(problem, extent._replace(rows=(10**6, 1)[option]), machine).schedule
        else:
            schedule = [*gpu_schedules(body_of(problem))][:2][-option]
        span = -(-extent.cols // (splits * BLOCK)) * BLOCK
        count, row_blocks = -(-extent.cols // span), -(-extent.rows // schedule.rows_per_task)
        schedule = replace(schedule, split=count > 1)
        return plan._replace(schedule=schedule, row_blocks=row_blocks, splits=count, span=span)

    launch_for.cache_clear()
    monkeypatch.setattr(launch, "choose_plan", forced_plan)
    yield
    launch_for.cache_clear()


@pytest.mark.parametrize(("width", "columns", "shrink"), [(3, 1, 1), (66, 67, 3)], ids=["narrow", "wide"])
def test_values_and_gradients(width, columns, shrink, forced, device):
    options = {"dtype": torch.float32, "device": device, "grad": True}
    x, y = clouds(ROWS // shrink, COLS // shrink**2, width, **options)
    v = random(len(y), columns, **options)
    lazy, dense = -lazy_sqdist(x, y) / width, -dense_sqdist(x, y) / width
    assert_same_derivatives(lazy.exp() @ v, dense.exp() @ exact(v), [x, y, v])
    assert_same_derivatives(lazy.softmax(1) @ v, dense.softmax(1) @ exact(v), [x, y, v])


@pytest.mark.parametrize("k", [3, 40, 140])
def test_nearest_neighbours_with_ties(k, forced, device):
    x, y = ((16 * points).round() for points in clouds(ROWS, COLS, dtype=torch.float32, device=device))
    lazy, dense = lazy_sqdist(x, y), as_numpy(dense_sqdist(x, y))
    order = np.argsort(dense, axis=1, kind="stable")[:, :k]
    values, indices = lazy.kmin(k, axis=1)
    assert_close(indices, order)
    assert_close(values, np.take_along_axis(dense, order, axis=1))
    assert_close(lazy.argmin(1), order[:, 0])


def test_long_lists_of_a_wide_value(forced, device):
    x, y = ((16 * points).round() for points in clouds(2, 300, 66, dtype=torch.float32, device=device))
    want = (exact(x)[:, None] - exact(y)).sort(dim=1, stable=True)
    for got, expected in zip((kf.rows(x) - kf.cols(y)).kmin(130, axis=1), want, strict=True):
        assert_close(got, expected[:, :130])


def test_any_formula_can_be_cut_into_segments(device, monkeypatch, launches):
    monkeypatch.setattr("kernfold.schedule.body._MOST_NODES", 20)
    monkeypatch.setattr("kernfold.schedule.body._MOST_INLINED", 0)
    monkeypatch.setattr("kernfold.schedule.segments._SEGMENT_NODES", 5)
    # No other test has this width, so no kernel comes from a cache.
    (x, y), scale = clouds(2, 40_000, 71, device=device, grad=True), random(1, 2, device=device, grad=True)

    def program(x_i, y_j, scale):
        score = -((x_i - y_j) ** 2).sum(-1) / scale.sum(-1) / 70 + torch.where(x_i[..., 0] < y_j[..., 1], 1, 2)
        return (score.exp()[..., None] * (x_i * y_j).sin()).mean(1) + score.logsumexp(1)[:, None]

    got = program(kf.rows(x), kf.cols(y), kf.rows(scale))
    assert_same_derivatives(got, program(exact(x)[:, None], exact(y)[None], exact(scale)), [x, y, scale])
    assert launches[0].plan.schedule.split and body_of(launches[0].problem).is_long
