"""The pykeops interface has no kernels of its own: it runs those of the native one."""

import re
from collections import Counter

import pytest
import torch
from pykeops.torch import Genred, LazyTensor, Vi, Vj
from support import clouds, lazy_sqdist, random

import kernfold as kf
from kernfold.lazy import terms
from kernfold.runtime import cuda_launch
from kernfold.schedule.plan import Multiprocessors, choose_plan


def with_gradients(d2, x, y, b):
    return torch.autograd.grad(((-d2 / 0.5).exp() @ b).sum(), (x, y, b))


def matern(d2, x, y, b):
    r = (5 * d2).sqrt() / 0.5
    return ((1 + r + r**2 / 3) * (-r).exp()) @ b.repeat(1, 16)


# The native form, and that of pykeops if it differs.
JOBS = {
    "Gaussian": [lambda d2, x, y, b: (-d2 / 0.5).exp() @ b],
    "transposed": [lambda d2, x, y, b: (-d2 / 0.5).exp().T @ x],
    "gradients": [with_gradients],
    "Laplace": [lambda d2, x, y, b: (-d2.sqrt() / 0.5).exp() @ b],
    "Cauchy": [lambda d2, x, y, b: (1 / (1 + d2 / 0.25)) @ b],
    "Matern": [matern],
    "complex": [lambda d2, x, y, b: (20j * d2).exp() @ (b * 1j)],
    "log-sum-exp": [lambda d2, x, y, b: (-d2 / 0.5).logsumexp(1)],
    "argmin": [lambda d2, x, y, b: d2.argmin(1)],
    "k-NN": [lambda d2, x, y, b: d2.kmin(10, 1), lambda d2, x, y, b: d2.argKmin(10, 1)],
    "softmax": [lambda d2, x, y, b: (-d2).softmax(1) @ y, lambda d2, x, y, b: (-d2).sumsoftmaxweight(Vj(y), 1)],
    "string": [
        lambda d2, x, y, b: (-d2 * b[0].detach()).exp() @ b,
        lambda d2, x, y, b: Genred("Exp(-SqDist(x,y)*g)*b", ["x=Vi(3)", "y=Vj(3)", "g=Pm(1)", "b=Vj(1)"], axis=1)(
            x, y, b[0].detach(), b
        ),
    ],
}


def statements(source):
    """Without the numbers in names, which follow the order of the operands."""
    return Counter(re.sub(r"\d+", "", source).splitlines())


def kernels(launch):
    """The plan and the code, for the CPU and for a large call on a GPU."""
    extent = launch.extent._replace(rows=100_000, cols=100_000)
    plan = choose_plan(launch.problem, extent, Multiprocessors(132))
    return (
        launch.plan,
        plan,
        statements(launch.source()),
        statements(cuda_launch.generate(launch.problem, plan.schedule)[1]),
    )


@pytest.mark.parametrize("name", JOBS)
def test_the_kernels_are_the_native_ones(name, launches, monkeypatch):
    monkeypatch.setattr(kf.keops.config, "gpu_available", False)
    options = {"dtype": torch.float32, "grad": name == "gradients"}
    (x, y), b = clouds(300, 400, **options), random(400, 1, **options)
    JOBS[name][0](lazy_sqdist(x, y), x, y, b)
    native = [*launches]
    launches.clear()
    JOBS[name][-1](((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1), x, y, b)
    assert native and [*map(kernels, launches)] == [*map(kernels, native)]


def test_a_warm_call_builds_no_lazy_array(monkeypatch):
    def calls(x, y, scale):
        kernel = (-Vi(x).sqdist(Vj(y)) * scale).exp()
        return kernel @ y, kernel.argKmin(2, 0), Genred("x|y", ["x = Vi(3)", "y = Vj(3)"], "LogSumExp")(x, y)

    x, y = clouds(5, 6)
    first = calls(x, y, 0.5)
    monkeypatch.setattr(terms.Term, "__init__", None)
    assert not calls(x + 1, y, 0.7)[0].equal(first[0]) and calls(x, y, 0.5)[0].equal(first[0])
