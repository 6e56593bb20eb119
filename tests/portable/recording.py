"""What a call launches."""

import pytest

from kernfold.runtime.launch import Launch


def launches_of(call):
    seen, run = [], Launch.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launch, "run", lambda self, *args: (seen.append(self), run(self, *args))[1])
        call()
    return seen
