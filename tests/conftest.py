import os
import tempfile
from typing import NamedTuple

import emulator
import inline_card
import pytest
import torch
from portable.recording import visited_shares

import kernfold as kf
from kernfold.frameworks import torch as torch_framework
from kernfold.frameworks.place import Place
from kernfold.frameworks.torch_tools import torch_tools
from kernfold.runtime import dispatch, launch, settings
from kernfold.runtime.core_launch import CoreLaunch
from kernfold.runtime.launch import Launch
from kernfold.schedule.plan import gpu as gpu_plans
from kernfold.schedule.plan import tensor_cores
from kernfold.sparse import band


def pytest_configure(config):
    # JAX would take most of a GPU in each worker.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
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
def card(monkeypatch):
    """The device of the tensors for a hand-written kernel: the GPU, or else the host with a stand-in."""
    if "cuda" in _devices():
        return "cuda"
    inline_card.StandIn().stand_in(monkeypatch)
    return "cpu"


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
    """The second time, rows of a pair set are cut short, torch builds the tables, and a GPU's loops are unrolled."""
    if request.param == "in pieces":
        monkeypatch.setattr(gpu_plans, "SMALL_CALL", 0)
        choose = launch.choose_pair_plan
        monkeypatch.setattr(launch, "choose_pair_plan", lambda *args: choose(*args)._replace(span=32))
        monkeypatch.setattr(torch_framework._HOST, "tools", torch_tools(None))
    # Equal bands share their launches.
    band._shared.cache_clear()
    yield request.param == "in pieces"
    band._shared.cache_clear()


@pytest.fixture
def visited(monkeypatch):
    return visited_shares(monkeypatch)


@pytest.fixture
def pruned(visited):
    """`visited`, with every call pruning that can."""
    with kf.pruning(True):
        yield visited


class Cores(NamedTuple):
    """Where to make tensors; then each launch on tensor cores, and the share of its tasks that summed directly."""

    device: str
    launches: list
    retreats: list


@pytest.fixture
def cores(monkeypatch, request):
    """Calls of any size go to the tensor cores: those of the GPU, or else emulated ones if asked for.

    With the parameter "by warps", an sm_90 uses the instructions of other cards.
    """
    if getattr(request, "param", None) == "by warps":
        monkeypatch.setattr(tensor_cores, "WARPGROUPS", None)
    found = Cores("cuda" if "cuda" in _devices() else "cpu", [], [])
    visit, place_launch = CoreLaunch._visit, Place.launch
    if found.device == "cpu":
        if os.environ.get("KERNFOLD_TEST_EMULATOR") != "1" or not emulator.IS_AVAILABLE:
            pytest.skip("needs a GPU, or KERNFOLD_TEST_EMULATOR=1 and g++ on x86-64")
        emulator.Device(os.environ["KERNFOLD_CACHE_DIR"]).stand_in(monkeypatch)
        monkeypatch.setattr(Place, "launch", lambda self, *args: place_launch(self, *args[:2], 0, args[3]))

    def recording(self, *args):
        found.launches.append(self)
        if settings.current().findings is not None:
            return visit(self, *args)
        with settings.Using(settings.current()._replace(findings=found.retreats)):
            return visit(self, *args)

    monkeypatch.setattr(CoreLaunch, "_visit", recording)
    monkeypatch.setattr(gpu_plans, "LEAST_WORK", 0)
    monkeypatch.setattr(gpu_plans, "LEAST_READS", 0)
    monkeypatch.setattr(tensor_cores, "LEAST_GAIN", 0.01)
    caches = (dispatch.launch_for, band._shared)
    for cache in caches:
        cache.cache_clear()
    yield found
    for cache in caches:
        cache.cache_clear()
