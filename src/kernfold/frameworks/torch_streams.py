"""Order the streams that share a pair set. Its tables are built on first need, where the user cannot wait for them."""

import weakref
from typing import Final

import torch

from kernfold.frameworks.place import Place
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.launch import Launch
from kernfold.sparse.source import Pairs

# A graph may be replayed at any later time, and reads their tables.
_CAPTURED: Final[set[Launch]] = set()


class _Streams:
    """Those on which one set has been used, on one GPU."""

    def __init__(self) -> None:
        self.built: dict[int, torch.cuda.Event] = {}
        self.used: dict[int, torch.cuda.Stream] = {}
        self.launches: weakref.WeakSet[Launch] = weakref.WeakSet()

    def __del__(self) -> None:
        # The memory of a table goes back to the stream that built it, which must not reuse it too soon.
        if len(self.used) > 1 and torch and not torch.cuda.is_current_stream_capturing():
            for builder in self.built:
                for stream in self.used.values():
                    self.used[builder].wait_stream(stream)


def ordered_launch(place: Place, problem: Problem, extent: Extent, gpu: int, pairs: Pairs) -> Launch:
    stream = place.stream()
    if stream and torch.cuda.is_current_stream_capturing():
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
    if launch not in streams.launches:
        streams.launches.add(launch)
        streams.built[stream] = streams.used[stream].record_event()
    return launch
