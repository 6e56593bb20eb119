"""The keywords of reductions and solves."""

import operator
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import kernfold as kf
from kernfold import keops
from kernfold.keops import config
from kernfold.keops._core.arrays import HOST

_BACKENDS: Final = ("auto", "CPU", "GPU", *(f"GPU_{n}D{end}" for n in (1, 2) for end in ("", "_device", "_host")))
_SUM_SCHEMES: Final = ("auto", "direct_sum", "block_sum", "kahan_scheme")
_WIDER: Final = {"float16": "float32", "bfloat16": "float32", "float32": "float64", "float64": "float64"}
# These tuned KeOps's templates.
_HINTS: Final = ("enable_chunks", "use_fast_math", "rec_multVar_highdim")


class Options(NamedTuple):
    backend: str = "auto"
    device_id: int = -1
    ranges: Any = None
    out: Any = None
    dtype_acc: str = "auto"
    sum_scheme: str = "auto"
    alpha: Any = 1e-10
    eps: float = 1e-6

    def changed(self, given: Mapping[str, Any], is_solve: bool, is_sum: bool) -> "Options":
        """`is_sum` says whether there is an accumulator to choose."""
        given = {name: value for name, value in given.items() if name not in _HINTS}
        if given.pop("use_double_acc", False):
            if given.get("dtype_acc", "auto") != "auto":
                raise ValueError("Got both use_double_acc and dtype_acc. Pass one of them.")
            given["dtype_acc"] = "float64"
        known = [name for name in self._fields if name not in (("out",) if is_solve else ("alpha", "eps"))]
        for name in given.keys() - known:
            raise TypeError(f"Got an unexpected keyword argument {name!r}. The options are: {', '.join(known)}.")
        new = self._replace(**given)
        if new.sum_scheme not in _SUM_SCHEMES:
            raise ValueError(f"Unknown sum_scheme {new.sum_scheme!r}. Choose one of: {', '.join(_SUM_SCHEMES)}.")
        if not is_sum and (new.dtype_acc != "auto" or new.sum_scheme in _SUM_SCHEMES[2:]):
            raise ValueError("A minimum or maximum has no accumulator. Leave dtype_acc and sum_scheme at 'auto'.")
        return new

    def accumulation(self, reduction: str, dtype: Any) -> tuple[tuple[str, Any], ...]:
        """`dtype_acc` and `sum_scheme` as kernfold's options. Only a plain sum is compensated at each term."""
        asked = dtype if self.dtype_acc == "auto" else str(self.dtype_acc).removeprefix("torch.")
        if asked not in (dtype, _WIDER[dtype]):
            choices = " or ".join(map(repr, dict.fromkeys((dtype, _WIDER[dtype]))))
            raise ValueError(f"For arrays of {dtype}, dtype_acc must be {choices}, not {self.dtype_acc!r}.")
        is_kahan = self.sum_scheme == "kahan_scheme"
        is_compensated = is_kahan and reduction in ("Sum", "Solve")
        is_widened = dtype == "float32" and (asked == "float64" or is_kahan != is_compensated)
        return (("acc_dtype", "float64"),) * is_widened + (("compensated", True),) * is_compensated

    def chosen_gpu(self, home: int) -> int:
        """Where to compute on arrays that lie at `home`."""
        backend, asked = self.backend, self.device_id
        if backend != "auto" and backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}. Choose one of: {', '.join(_BACKENDS)}.")
        if backend == "CPU" or (home == HOST and backend == "auto" and not config.gpu_available):
            return HOST
        asked = -1 if asked is None else operator.index(asked)
        if home != HOST:
            if asked not in (-1, home):
                raise ValueError(f"device_id is {asked}, but the arrays are on cuda:{home}. Pass -1 to follow them.")
            return home
        if backend != "auto" and not kf.gpu_count():
            raise KeyError(f"backend={backend!r} needs a GPU, and none can be used. `kernfold doctor` says why.")
        return keops.default_device_id if asked < 0 else asked


DEFAULTS: Final = Options()
