"""The methods that NumPy arrays and tensors have for what a lazy array already does under another name."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Self

from kernfold import frameworks
from kernfold.lazy import terms
from kernfold.lazy.operators import Elementwise
from kernfold.lazy.traced.entries import recordable

# The functions that NumPy's and torch's own dispatch to, by name. The modules that define them fill it.
# Those of `np.linalg` go under torch's names for them, such as "linalg_inv".
OVERRIDES: dict[str, Callable[..., Any]] = {}

# The names under which the first and the second operand may be passed.
_OPERAND_NAMES: Final = (
    ("input", "a", "x", "A", "tensors", "arrays"),
    ("other", "exponent", "b", "B", "mat2", "vec"),
)


@recordable("override")
def override(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in OVERRIDES or kwargs.get("out") is not None:
        what = f"`{name}` in place" if name in OVERRIDES else f"`{name.replace('linalg_', 'linalg.')}`"
        raise TypeError(f"Lazy arrays do not support {what}. Write it with other operations, or call .dense() first.")
    # A None is a default that the framework filled in.
    options = {key: value for key, value in kwargs.items() if value is not None}
    for at, names in enumerate(_OPERAND_NAMES if options else ()):
        if len(args) == at:
            args = (*args, *[options.pop(key) for key in names if key in options][:1])
    try:
        return OVERRIDES[name](*args, **options)
    except TypeError:
        # The signature is checked only now, which spares the calls that work.
        _check_arguments(name, args, options)
        raise


def _check_arguments(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    try:
        inspect.signature(OVERRIDES[name]).bind(*args, **options)
    except TypeError as error:
        spelled = name.removeprefix("numpy_").replace("linalg_", "linalg.")
        raise TypeError(
            f"Lazy arrays do not support `{spelled}` with these arguments: {error}. "
            "Leave out the option, or call .dense() first."
        ) from None


def _function(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override(name, (self, *args), kwargs)

    method.__name__, method.__doc__ = name, f"As the `{name}` of a dense array."
    return method


def _conversion(dtype: str) -> Callable[..., Any]:
    def method(self: DenseMethods) -> Any:
        return type(self)(terms.astype(self._term, dtype))

    method.__doc__ = f"The values as {dtype}."
    return method


class DenseMethods(Elementwise):
    """Listed one by one, because a `__getattr__` would slow every other attribute down."""

    __slots__ = ()

    @property
    def size(self) -> Any:
        """The number of values. For a formula of tensors, it is torch's method."""
        shape, place = self._term.layout.shape, self._term.place
        if place and place.framework == "torch":
            return lambda dim=None: shape if dim is None else shape[dim]
        return self.numel()

    @property
    def device(self) -> Any:
        """The device of the inputs, as their framework names it."""
        return "cpu" if self._term.place is None else self._term.place.empty((0,), "bool").device

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether some input is a tensor that may be asked for a derivative."""
        return terms.is_tracked(self._term)

    def to(self, *targets: Any, dtype: Any = None, device: Any = None) -> Self:
        """The values in a dtype, or in that of another array. A device must be the one that the inputs are on."""
        term = self._term
        for target in targets:
            if isinstance(target, Elementwise):
                place, dtype = target._term.place, target._term.dtype
            elif info := frameworks.inspect(target):
                place, _, dtype = info
            else:
                place = None
                device, dtype = (target, dtype) if str(target).startswith(("cpu", "cuda")) else (device, target)
            terms.shared_place(term.place, place, term.layout.shape, getattr(target, "shape", ()))
        # A formula of indices alone goes wherever the arrays that it meets are.
        if device is not None and term.place and str(device) not in (here := str(self.device), here.partition(":")[0]):
            raise ValueError(
                f"Cannot move a lazy array from {here} to {device}. Move its inputs, or pass device= to the reduction."
            )
        return self if dtype is None else type(self)(terms.astype(term, dtype))

    type_as = to

    def where(self, condition: Any, other: Any) -> Any:
        """These values where `condition` holds, else `other`."""
        return OVERRIDES["where"](condition, self, other)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    add = _function("add")
    adjoint = _function("adjoint")
    chunk = _function("chunk")
    clamp_max = _function("clamp_max")
    clamp_min = _function("clamp_min")
    clone = contiguous = copy = _function("copy")
    cross = _function("cross")
    cumsum = _function("cumsum")
    detach = _function("detach")
    diag_embed = _function("diag_embed")
    dim = _function("ndim")
    div = _function("div")
    dot = _function("dot")
    eq = _function("eq")
    expand = _function("expand")
    expand_as = _function("expand_as")
    gather = _function("gather")
    ge = _function("ge")
    gt = _function("gt")
    is_complex = _function("is_complex")
    le = _function("le")
    log_softmax = _function("log_softmax")
    lt = _function("lt")
    masked_fill = _function("masked_fill")
    mm = mv = bmm = _function("matmul")
    movedim = _function("movedim")
    mul = _function("mul")
    nan_to_num = _function("nan_to_num")
    ne = _function("ne")
    neg = _function("neg")
    numel = _function("numel")
    roll = _function("roll")
    slogdet = _function("slogdet")
    split = _function("split")
    std = _function("std")
    sub = _function("sub")
    t = _function("t")
    take = _function("take")
    topk = _function("topk")
    tril = _function("tril")
    triu = _function("triu")
    unbind = _function("unbind")
    unflatten = _function("unflatten")
    var = _function("var")

    bfloat16 = _conversion("bfloat16")
    bool = _conversion("bool")
    double = _conversion("float64")
    float = _conversion("float32")
    half = _conversion("float16")
    int = _conversion("int32")
    long = _conversion("int64")
