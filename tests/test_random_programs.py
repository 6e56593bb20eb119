"""Drawn programs, shapes and dtypes against the same program on dense float64 tensors, to the second derivative.

The long run checks KERNFOLD_DRAWN_PROGRAMS programs, drawn from KERNFOLD_DRAWN_SEED.
"""

import itertools
import math
import os
from dataclasses import replace
from random import Random

import hypothesis
import pytest
import torch
from drawn.meaning import DENSE, LAZY
from drawn.programs import Program, widened
from drawn.rounding import Noise
from hypothesis import strategies as st
from support import random
from torch import func

from kernfold.formula.node import const
from kernfold.formula.ops import OPS
from kernfold.frameworks import folds
from kernfold.problem.gradient import gradient_passes
from kernfold.problem.tangent import tangent_pass

# A result may be off by as much as noise of this many epsilons, on each step, moves it in one of the trials.
NOISE = 32
# Where many values nearly tie, that much shuffles them all. Less swaps neighbours, as rounding does.
TRIALS = (NOISE,) * 48 + (2, 0.5) * 48
SHARDS = 16
MODES = ("forward of forward", "forward of reverse", "reverse of forward", "reverse of reverse")


def _real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_function(program, names):
    """From real tensors to one real vector, and the results that are not floats."""

    def function(*inputs):
        kinds = program.inputs.values()
        given = [torch.view_as_complex(x) if kind.is_complex() else x for x, kind in zip(inputs, kinds, strict=True)]
        results = [_real(result) for result in program.run(names, given)]
        floats = torch.cat([result.flatten() for result in results if result.is_floating_point()])
        return floats, ([result for result in results if not result.is_floating_point()], [r.shape for r in results])

    return function


def _directions(tensors, seed):
    """Short numbers, which every dtype holds exactly."""
    return tuple(
        ((random(*each.shape, seed=seed + at) - 0.4) * 64).round().div(64).to(each) for at, each in enumerate(tensors)
    )


def _pull(outputs, inputs, rates):
    moving = [(output, rate) for output, rate in zip(outputs, rates, strict=True) if output.requires_grad]
    if not moving:
        return [torch.zeros_like(each) for each in inputs]
    outputs, rates = zip(*moving, strict=True)
    return torch.autograd.grad(outputs, inputs, rates, create_graph=True, materialize_grads=True)


def _reference(program, mode):
    """Reverse mode alone, which torch has for every operation. Pulling back to a cotangent pushes forward."""
    inputs = [_real(widened(each)).clone().requires_grad_() for each in program.inputs.values()]
    value, (others, shapes) = _as_function(program, DENSE)(*inputs)
    rate = _directions([value], 0)[0].detach().requires_grad_()
    first, second = _directions(inputs, 100), _directions(inputs, 200)
    gradient = _pull([value], inputs, [rate])
    curvature = _pull(gradient, inputs, first)
    found = {"value": [value, *others], "gradient": gradient, "tangent": _pull(gradient, [rate], first)}
    return found | {mode: _pull(curvature, [rate], second) if mode == MODES[0] else curvature}, shapes


def _computed(program, mode, device):
    inputs = tuple(_real(each).to(device) for each in program.inputs.values())
    whole = _as_function(program, LAZY)
    value, (others, shapes) = whole(*inputs)
    (rate,), first, second = _directions([value], 0), _directions(inputs, 100), _directions(inputs, 200)

    def function(*inputs):
        return whole(*inputs)[0]

    def gradient(*inputs):
        return func.vjp(function, *inputs)[1](rate)

    def tangent(*inputs):
        return (func.jvp(function, inputs, first)[1],)

    inner = tangent if mode.endswith("forward") else gradient
    if mode.startswith("forward"):
        curvature = func.jvp(inner, inputs, second if inner is tangent else first)[1]
    else:
        curvature = func.vjp(inner, *inputs)[1]((rate,) if inner is tangent else first)
    tracked = [each.clone().requires_grad_() for each in inputs]
    plain_gradient = _pull([function(*tracked)], tracked, [rate])
    return {"value": [value, *others], "gradient": plain_gradient, "tangent": tangent(*inputs), mode: curvature}, shapes


def _flat(found):
    return {
        (name, at): each.detach().to("cpu", torch.float64).flatten()
        for name, tensors in found.items()
        for at, each in enumerate(tensors)
    }


def check(program, mode, device):
    (got, shapes), (want, wanted_shapes) = _computed(program, mode, device), _reference(program, mode)
    assert shapes == wanted_shapes
    got, want = _flat(got), _flat(want)
    is_double = all(dtype in (torch.float64, torch.complex128) for dtype in program.dtypes)
    working = torch.finfo(torch.float64 if is_double else torch.float32)
    stored = torch.finfo(program.dtypes[0]) if program.is_half else working
    errors, allowed = {}, {}
    for key, truth in want.items():
        # Dense derivatives are NaN in some places where ours are not.
        is_known = truth.isfinite() & (truth.abs() < stored.max / 2)
        if key[0] == "value":
            torch.testing.assert_close(got[key][~truth.isfinite()], truth[~truth.isfinite()], equal_nan=True)
        errors[key] = torch.where(is_known, (got[key] - truth).abs().nan_to_num(torch.inf), 0)
        size = torch.where(is_known, truth.abs(), 0)
        allowed[key] = stored.eps * (size + stored.tiny) + working.tiny * 2**20
        if key[0] != "value" and size.numel():
            # Our rules may cancel where torch's do not, and an array that is used twice adds up rounded gradients.
            allowed[key] += stored.eps * size.max() + 2 * working.eps

    for trial, epsilons in enumerate(TRIALS):
        if all((errors[key] <= allowed[key]).all() for key in want):
            return
        # Where several values nearly tie, it takes many trials for each to win once.
        with Noise(epsilons * working.eps, seed=trial):
            noisy, _ = _reference(program, mode)
        for key, moved in _flat(noisy).items():
            spread = (moved - want[key]).abs().nan_to_num(0)
            if program.is_half and key[0] == mode:
                # It comes from several passes, each of which torch rounds to half precision before it adds them.
                spread *= stored.eps / (2 * NOISE * working.eps)
            # An entry that the noise happens to miss gets a share of what is typical.
            allowed[key] = allowed[key].maximum(spread + spread.median() / 4)
    for key, error in errors.items():
        worst = (error / allowed[key]).argmax() if error.numel() else None
        assert (error <= allowed[key]).all(), (
            f"{key}, entry {worst}: got {got[key][worst]}, expected {want[key][worst]} "
            f"within {allowed[key][worst]:.3g}, in\n{program}"
        )


def _check_drawn(device, count, seed, budget=math.inf):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        # Each attempt compiles, so shrinking would take long. A failure prints its program.
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.integers(0, 2**32))
    def drawn(number):
        # One draw decides all: given a draw for each choice, hypothesis spends its few examples on near repeats.
        rng = Random(f"{seed} {number}")
        program, mode = Program(rng.getrandbits(32), rng.randint(1, 7), budget), rng.choice(MODES)
        hypothesis.note(f"{mode} of\n{program}")
        check(program, mode, device)

    drawn()


def test_drawn_programs(device):
    _check_drawn(device, 24, seed=0, budget=50)


@pytest.mark.parametrize(
    ("seed", "length"), [(3974884245, 3), (4096485440, 5)], ids=["softmax of one row", "Jacobian of a constant"]
)
def test_programs_that_are_hard_for_the_reference(seed, length):
    check(Program(seed, length), "reverse of reverse", "cpu")


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
def test_many_drawn_programs(shard, device):
    count, seed = int(os.environ.get("KERNFOLD_DRAWN_PROGRAMS", "800")), int(os.environ.get("KERNFOLD_DRAWN_SEED", "1"))
    _check_drawn(device, -(-count // SHARDS), seed * SHARDS + shard)


@pytest.fixture
def forget_derivatives():
    """Those made from a planted rule must serve no other test, nor the right ones this one."""

    def forget():
        gradient_passes.cache_clear()
        folds._known_plan.cache_clear()
        tangent_pass.cache_clear()

    yield forget
    forget()


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_a_slightly_wrong_rule_is_caught(dtype, error, monkeypatch, forget_derivatives):
    programs = (Program(seed, length=2) for seed in itertools.count())
    programs = (each for each in programs if each.dtypes == (dtype,) and all(map(torch.numel, each.inputs.values())))
    program = next(each for each in programs if "= torch.sin(v" in each.lines[-2])
    check(program, MODES[0], "cpu")
    right = OPS["sin"].partials
    wrong = lambda result, x: [[*right(result, x)[0], const(1 + error, x.dtype)]]  # noqa: E731
    monkeypatch.setitem(OPS, "sin", replace(OPS["sin"], partials=wrong))
    forget_derivatives()
    with pytest.raises(AssertionError, match="gradient"):
        check(program, MODES[0], "cpu")
