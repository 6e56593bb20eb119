"""What a call launches."""

import pytest

from kernfold.runtime.launch import Launch
from kernfold.runtime.pruning.pruner import Pruner


def launches_of(call):
    seen, run = [], Launch.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launch, "run", lambda self, *args: (seen.append(self), run(self, *args))[1])
        call()
    return seen


def visited_shares(monkeypatch):
    """For each call of the test that prunes, the share of the tiles that it visited."""
    shares, fold = [], Pruner._fold

    def recording(self, call, order):
        fold(self, call, order)
        shares.append(self.visited_share(call))

    monkeypatch.setattr(Pruner, "_fold", recording)
    return shares
