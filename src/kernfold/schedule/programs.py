"""The kernels that a schedule asks for."""

from kernfold.formula.dtypes import INT32
from kernfold.problem.problem import Problem
from kernfold.schedule import nest, pruning
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.ir import Do, Kernel, Library, Program, Ref, When
from kernfold.schedule.plan import Schedule


def _gated(kernel: Kernel, word: int, is_open: bool) -> Kernel:
    gate, state, runs = Ref("gate", f"*{INT32}"), Ref("gate_state", INT32), Ref("gate_runs", "bool")
    test = [
        Do("argument", (), gate, word),
        Do("load", (gate,), state, 0),
        Do("eq", (state, Ref("", INT32, constant=int(is_open))), runs),
    ]
    return kernel._replace(body=[*test, When(runs, kernel.body)])


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    build = pruning.build_program if schedule.tiling else nest.build_program
    if schedule.cores:
        # Importing it takes time, and few programs need it.
        from kernfold.schedule.tensor_cores import program as on_cores

        build = on_cores.build_program
    program = build(problem, schedule, library)
    if schedule.gate is None:
        return program
    word = ArgumentLayout(problem, schedule).table("gate")
    return program._replace(kernels=[_gated(kernel, word, schedule.gate) for kernel in program.kernels])
