"""Find the launch for a call. A back end is imported when it is first needed."""

from functools import lru_cache

from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.launch import Launch


@lru_cache(maxsize=2048)
def launch_for(problem: Problem, extent: Extent, gpu: int | None) -> Launch:
    if gpu is None:
        from kernfold.runtime.cpu_launch import CpuLaunch

        return CpuLaunch(problem, extent)
    from kernfold.runtime.cuda_launch import CudaLaunch

    return CudaLaunch(problem, extent, gpu)
