"""Drawn programs, shapes and reductions against the same program on dense float64 tensors."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same_derivatives, exact, random

import kernfold as kf

# Each keeps values moderate, so that one tolerance fits all programs.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: 0.5 - a - b,
    lambda a, b: (a * b).sin(),
    lambda a, b: a / (b**2 + 1.5),
    lambda a, b: -a * 0.7 / 3,
    lambda a, b: (-((a - b) ** 2) / 2).exp(),
    lambda a, b: (a**2 + 1).log() * b.cos(),
    lambda a, b: (a * a + 0.5) ** -1.5,
    lambda a, b: (a**2 + 0.5) ** b.sin(),
    lambda a, b: torch.where(a > 0.4321, b, (a**2 + 1).sqrt()),
    lambda a, b: abs(a + 0.1234).sum(-1, keepdims=True) / 3 * b.cos(),
]
REDUCTIONS = [
    lambda k, axis: k.sum(axis),
    lambda k, axis: k.logsumexp(axis),
    lambda k, axis: (k.softmax(axis) * k).sum(axis),
]
positions = st.integers(0, 100)
programs = st.lists(st.tuples(st.sampled_from(STEPS), positions, positions), min_size=1, max_size=6)
batches = st.sampled_from([(), (), (2,), (3, 1), (1, 2)])
widths = st.sampled_from([1, 2])


def _run(program, x_i, y_j, p):
    values = [x_i, y_j, x_i * p - y_j]
    for step, first, second in program:
        values.append(step(values[-1 - first % 2], values[second % len(values)]))
    return values[-1] + 0.1 * values[2]


def _check(device, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(programs, st.sampled_from(REDUCTIONS), st.sampled_from([-2, -3]), st.data())
    def check(program, reduce, axis, data):
        x, y = (
            random(*data.draw(batches), data.draw(st.integers(1, 70)), data.draw(widths), seed=seed, device=device)
            for seed in (1, 2)
        )
        inputs = [tensor.requires_grad_() for tensor in (x, y, random(data.draw(widths), seed=3, device=device))]
        got = reduce(_run(program, kf.rows(x), kf.cols(y), inputs[2]), axis)
        want = reduce(_run(program, exact(x)[..., None, :], exact(y)[..., None, :, :], exact(inputs[2])), axis)
        assert_same_derivatives(got, want, inputs, tolerance=1e-9)

    check()


def test_drawn_programs(device):
    _check(device, 30)


@pytest.mark.full
def test_many_drawn_programs(device):
    _check(device, 600)
