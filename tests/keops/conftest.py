import pytest
import torch

import kernfold.keops

kernfold.keops.install()


@pytest.fixture
def on_device(device):
    """Tensors are made on the device under test. On a machine with a GPU, "cpu" sends host arrays through it."""
    if device == "cpu":
        yield
    else:
        with torch.device(device):
            yield
