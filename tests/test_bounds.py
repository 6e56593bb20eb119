"""Each function keeps the error bound of its manual, in dense output and in sums, and has NumPy's special values."""

from functools import partial

import numpy as np
import pytest
import torch
from bounds import check_special_values, every_function, every_precision, sweep

import kernfold as kf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on(device):
    return partial(torch.as_tensor, device=device)


@every_precision
@every_function
class TestEveryFunction:
    def test_error_bound(self, name, options, precision, device):
        sweep(name, options, precision, on(device), 20_000)

    @pytest.mark.full
    def test_error_bound_on_a_dense_sweep(self, name, options, precision, device):
        sweep(name, options, precision, on(device), 1_000_000)

    def test_special_values(self, name, options, precision, device):
        check_special_values(name, options, precision, on(device), 20_000)


def test_an_error_beyond_the_bound_is_caught(monkeypatch):
    monkeypatch.setattr(kf, "tanh", lambda x: x.tanh() * (1 + 2.0**-21))
    with pytest.raises(AssertionError, match="ulps off"):
        sweep("tanh", (), np.float32, on("cpu"), 20_000)
