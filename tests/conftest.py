import os
import tempfile

import pytest
import torch

import kernfold as kf
from kernfold.frameworks import torch as torch_framework
from kernfold.frameworks.torch_tools import torch_tools
from kernfold.runtime import launch
from kernfold.runtime.launch import Launch
from kernfold.runtime.pruning.pruner import Pruner
from kernfold.sparse import band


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


@pytest.fixture
def launches(monkeypatch):
    """The launches that run during the test."""
    seen, run = [], Launch.run

    def recording(self, *args):
        seen.append(self)
        return run(self, *args)

    monkeypatch.setattr(Launch, "run", recording)
    return seen


@pytest.fixture(params=["as planned", "in pieces"])
def pieces(request, monkeypatch):
    """The second time, rows of a pair set are cut short, and torch builds the tables even on the CPU."""
    if request.param == "in pieces":
        choose = launch.choose_pair_plan
        monkeypatch.setattr(launch, "choose_pair_plan", lambda *args: choose(*args)._replace(span=32))
        monkeypatch.setattr(torch_framework._HOST, "tools", torch_tools(None))
    # Equal bands share their launches.
    band._shared.cache_clear()
    yield request.param == "in pieces"
    band._shared.cache_clear()


@pytest.fixture
def visited(monkeypatch):
    """For each call of the test that prunes, the share of the tiles that it visited."""
    shares, fold = [], Pruner._fold

    def recording(self, call, order):
        fold(self, call, order)
        shares.append(self.visited_share(call))

    monkeypatch.setattr(Pruner, "_fold", recording)
    return shares


@pytest.fixture
def pruned(visited):
    """`visited`, with every call pruning that can."""
    with kf.pruning(True):
        yield visited
