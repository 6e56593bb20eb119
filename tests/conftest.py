import os
import tempfile

import pytest
import torch


def pytest_configure(config):
    # Tests neither read nor fill the user's cache. Workers and child processes inherit the folder.
    if "KERNFOLD_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="kernfold-tests-")
        os.environ["KERNFOLD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def _devices():
    """A device that KERNFOLD_TEST_DEVICES asks for fails its tests if it is missing."""
    asked = os.environ.get("KERNFOLD_TEST_DEVICES")
    return asked.split(",") if asked else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=_devices(), scope="session")
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def gpu():
    if "cuda" not in _devices():
        pytest.skip("needs a GPU")
    return "cuda"
