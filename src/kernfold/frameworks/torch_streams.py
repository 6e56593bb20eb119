"""Order the streams that share a pair set. Its tables are built on first need, where the user cannot wait for them."""

import weakref
from typing import Final

import torch

from kernfold.frameworks.place import Place
from kernfold.frameworks.torch_state import is_capturing
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import settings
from kernfold.runtime.launch import Launch
from kernfold.sparse.source import Pairs

# A graph may be replayed at any later time, and reads their tables.
_CAPTURED: Final[set[Launch]] = set()


class _Streams:
    """Those on which one set has been used, on one GPU."""

    def __init__(self) -> None:
        self.built: dict[int, torch.cuda.Event] = {}
        self.used: dict[int, torch.cuda.Stream] = {}
        self.table_owners: weakref.WeakSet[object] = weakref.WeakSet()

    def __del__(self) -> None:
        # The memory of a table goes back to the stream that built it, which must not reuse it too soon.
        if len(self.used) > 1 and torch and not torch.cuda.is_current_stream_capturing():
            for builder in self.built:
                for stream in self.used.values():
                    self.used[builder].wait_stream(stream)


def _last_table_owner(launch: Launch) -> object:
    """A pruner of segments uploads tables too, so it is made here if this call will need one."""
    if launch.partition is None:
        return launch
    chosen = settings.current()
    pruner = launch.runner(chosen.precision).pruner(chosen.prune)
    return launch if isinstance(pruner, str) else pruner


def ordered_launch(place: Place, problem: Problem, extent: Extent, gpu: int, pairs: Pairs) -> Launch:
    stream = place.stream()
    if stream and is_capturing(gpu):
        _CAPTURED.add(launch := pairs.launch(problem, extent, gpu, place))
        return launch
    builder = pairs.source.complete_on if pairs.source.tools is place.tools else None
    if builder == stream:
        return pairs.launch(problem, extent, gpu, place)
    streams = pairs.kept(extent[1:3], ("streams", gpu), _Streams)
    if builder is not None and builder not in streams.built:
        external = torch.cuda.get_stream_from_external
        streams.used[builder] = external(builder, gpu) if builder else torch.cuda.default_stream(gpu)
        streams.built[builder] = streams.used[builder].record_event()
    if stream not in streams.used:
        streams.used[stream] = torch.cuda.current_stream(gpu)
    for builder, event in streams.built.items():
        if builder != stream:
            streams.used[stream].wait_event(event)
    launch = pairs.launch(problem, extent, gpu, place)
    if (owner := _last_table_owner(launch)) not in streams.table_owners:
        streams.table_owners.add(owner)
        streams.built[stream] = streams.used[stream].record_event()
    return launch
