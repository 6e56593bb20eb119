"""Reductions and solves of formula strings."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from kernfold import keops
from kernfold.keops._core.aliases import parse_alias, parse_aliases
from kernfold.keops._core.arrays import Array, Arrays
from kernfold.keops._core.frames import OPEN
from kernfold.keops._core.nodes import PARAMETER, Variable
from kernfold.keops._core.options import DEFAULTS, Options
from kernfold.keops._core.parser import nearest, parse
from kernfold.keops._core.solving import in_the_unknown
from kernfold.keops._core.tasks import SOLVE, Task, task_for, with_options


def _checked_axis(axis: int) -> int:
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0, to reduce over i, or 1, to reduce over j. Got {axis!r}.")
    return int(axis)


def _listed(aliases: Sequence[str]) -> list[str]:
    if isinstance(aliases, str):
        raise TypeError(f"The aliases come as a list, as in [{aliases!r}].")
    return list(aliases)


def _warn_of_ignored(**given: object) -> None:
    for name, value in given.items():
        if value is not None and keops.verbose:
            print(f"[pyKeOps] Warning : {name} is ignored, since the arrays set the dtype.")


@lru_cache(maxsize=256)
def _reduction(name: str, formulas: tuple[str, ...], aliases: tuple[str, ...], axis: int, k: Any) -> tuple[Task, Any]:
    named, declared = parse_aliases(aliases)
    return task_for(name, [parse(formula, named) for formula in formulas], axis, k, declared)


@lru_cache(maxsize=256)
def _solve(formula: str, aliases: tuple[str, ...], unknown_alias: str, axis: int) -> tuple[Task, Any]:
    named, declared = parse_aliases(aliases)
    unknown = named.get(name := "".join(unknown_alias.split()))
    if unknown is None and not name.startswith("Var("):
        hint = f" The nearest is {nearest(name, [*named])!r}." if named else ""
        raise ValueError(f"varinvalias is {unknown_alias!r}, which is not the name of an alias.{hint}")
    unknown = unknown or parse_alias(name, 0)[1]
    roots = [in_the_unknown(parse(formula, named), unknown, axis), unknown.turned()]
    return task_for(SOLVE, roots, axis, None, declared)


class _OfString:
    """It holds plain values alone, so that it pickles. The formula is parsed at the first call."""

    _arrays: ClassVar[Arrays]

    def _keep(self, name: str, formula: str, aliases: Sequence[str], axis: int, **accumulator: Any) -> None:
        self.reduction_op, self.formula, self.aliases, self.axis = name, formula, _listed(aliases), _checked_axis(axis)
        options = with_options(DEFAULTS, accumulator, name)
        self.dtype_acc, self.sum_scheme = options.dtype_acc, options.sum_scheme


class GenericGenred(_OfString):
    """`reduction_op` of `formula` over i (`axis=0`) or over j (`axis=1`). Call it on the arrays that `aliases` declare.

    `opt_arg` is the K of the K smallest, and `formula2` the weight of a log-sum-exp or a softmax.
    """

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: object = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        cuda_type: object = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: object = False,
        use_fast_math: bool = True,
    ) -> None:
        _warn_of_ignored(dtype=dtype, cuda_type=cuda_type)
        if reduction_op == SOLVE:
            raise ValueError("Genred does not solve. Use KernelSolve.")
        self._keep(
            reduction_op,
            formula,
            aliases,
            axis,
            dtype_acc=dtype_acc,
            use_double_acc=use_double_acc,
            sum_scheme=sum_scheme,
        )
        self.opt_arg, self.formula2 = opt_arg, formula2

    def __call__(
        self, *args: Array, backend: str = "auto", device_id: int = -1, ranges: Any = None, out: Array | None = None
    ) -> Any:
        formulas = (self.formula,) if self.formula2 is None else (self.formula, self.formula2)
        task, held = _reduction(self.reduction_op, formulas, tuple(self.aliases), self.axis, self.opt_arg)
        return task.run(
            self._arrays, OPEN, held, args, Options(backend, device_id, ranges, out, self.dtype_acc, self.sum_scheme)
        )


class GenericKernelSolve(_OfString):
    """Finds the `varinvalias` for which `alpha` times it, plus the sum of `formula`, is the array in its place."""

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: object = None,
        dtype: object = None,
        cuda_type: object = None,
        use_fast_math: bool = True,
    ) -> None:
        _warn_of_ignored(dtype=dtype, cuda_type=cuda_type)
        self._keep(
            SOLVE, formula, aliases, axis, dtype_acc=dtype_acc, use_double_acc=use_double_acc, sum_scheme=sum_scheme
        )
        self.varinvalias = varinvalias

    def __call__(
        self,
        *args: Array,
        backend: str = "auto",
        device_id: int = -1,
        alpha: Any = 1e-10,
        eps: float = 1e-6,
        ranges: Any = None,
    ) -> Array:
        task, held = _solve(self.formula, tuple(self.aliases), self.varinvalias, self.axis)
        options = Options(backend, device_id, ranges, None, self.dtype_acc, self.sum_scheme, alpha, eps)
        return task.run(self._arrays, OPEN, held, args, options)


def generic(genred: type[GenericGenred], reduction_op: str) -> Any:
    """`generic_sum` and its like."""

    def function(formula: str, output: str, *aliases: str, **kwargs: Any) -> GenericGenred:
        result: Variable = parse_alias(output, 0)[1]
        if result.category == PARAMETER:
            raise ValueError(
                f"The output {output!r} must be indexed by i or by j. Write it as 'a = Vi(k)' or 'a = Vj(k)'."
            )
        if reduction_op == "ArgKMin":
            kwargs["opt_arg"] = result.dim
        return genred(formula, aliases, reduction_op, 1 - result.category, **kwargs)

    function.__name__ = function.__qualname__ = f"generic_{reduction_op.lower()}"
    function.__module__ = genred.__module__
    function.__doc__ = (
        f"""The Genred of {reduction_op}. The output "a = Vi(k)" reduces over j, and "a = Vj(k)" over i."""
    )
    return function
