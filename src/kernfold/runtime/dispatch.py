"""Find the launch for a call. A back end is imported when it is first needed."""

from functools import lru_cache

from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.launch import Launch
from kernfold.runtime.steps import Route


def new_launch(problem: Problem, extent: Extent, gpu: int | None, route: Route | None = None) -> Launch:
    if gpu is None:
        from kernfold.runtime.cpu_launch import CpuLaunch

        return CpuLaunch(problem, extent, route)
    from kernfold.runtime.cuda_launch import CudaLaunch

    return CudaLaunch(problem, extent, gpu, route)


def gpu_count() -> int:
    """How many GPUs this process can run kernels on. If it should be more than 0, `kernfold doctor` says why not."""
    from kernfold.runtime.cuda_launch import usable_gpus

    return usable_gpus()


# For all pairs, and for routes without tables. A pair set keeps its own launches, whose tables go when it does.
launch_for = lru_cache(maxsize=2048)(new_launch)
