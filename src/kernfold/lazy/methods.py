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


def _function(name: str, doc: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override(name, (self, *args), kwargs)

    method.__name__, method.__doc__ = name, doc
    return method


def _conversion(name: str, dtype: str) -> Callable[..., Any]:
    def method(self: DenseMethods) -> Any:
        return type(self)(terms.astype(self._term, dtype))

    method.__name__, method.__doc__ = name, f"The values converted to {dtype}, as a lazy array."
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

    def dim(self) -> builtins.int:
        """The number of axes."""
        return len(self._term.layout.shape)

    def where(self, condition: Any, other: Any) -> Any:
        """These values where `condition` holds, else `other`."""
        return OVERRIDES["where"](condition, self, other)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    add = _function("add", "`add(other, *, alpha=1)`: `self + alpha * other`.")
    adjoint = _function("adjoint", "`adjoint()`: the same as `mH`.")
    chunk = _function("chunk", "`chunk(chunks, dim=0)`: a tuple of up to `chunks` lazy slices along an axis.")
    clamp_max = _function("clamp_max", "`clamp_max(max)`: the values, lowered to `max`.")
    clamp_min = _function("clamp_min", "`clamp_min(min)`: the values, raised to `min`.")
    clone = contiguous = copy = _function(
        "copy", "The array itself, since a lazy array never changes. Its inputs are not copied."
    )
    cross = _function("cross", "`cross(other, *, axis=-1)`: the cross product along a trailing axis of length 3.")
    cumsum = _function("cumsum", "`cumsum(axis)`: the running sums along a trailing axis.")
    detach = _function("detach", "`detach()`: the same values, through which no derivative passes.")
    diag_embed = _function("diag_embed", "`diag_embed()`: the last trailing axis as the diagonal of a matrix.")
    div = _function("div", "`div(other, *, rounding_mode=None)`: `self / other`, or `self // other` for 'floor'.")
    dot = _function("dot", "`dot(other)`: `self @ other` for a plain vector or matrix.")
    eq = _function("eq", "`eq(other)`: `self == other`.")
    expand = _function("expand", "`expand(*sizes)`: as `broadcast_to`, where -1 keeps a length.")
    expand_as = _function("expand_as", "`expand_as(other)`: the array broadcast to the shape of `other`.")
    gather = _function("gather", "`gather(dim, index)`: `kf.take_along_axis(self, index, dim)`.")
    ge = _function("ge", "`ge(other)`: `self >= other`.")
    gt = _function("gt", "`gt(other)`: `self > other`.")
    is_complex = _function("is_complex", "`is_complex()`: whether the dtype is complex.")
    le = _function("le", "`le(other)`: `self <= other`.")
    log_softmax = _function("log_softmax", "`log_softmax(dim, dtype=None)`: the log of `softmax`, on a trailing axis.")
    lt = _function("lt", "`lt(other)`: `self < other`.")
    masked_fill = _function("masked_fill", "`masked_fill(mask, value)`: `value` where `mask` holds, else these values.")
    mm = mv = bmm = _function("matmul", "The same as `matmul`, under torch's other names for it.")
    movedim = _function("movedim", "`movedim(source, destination)`: the same as `moveaxis`.")
    mul = _function("mul", "`mul(other)`: `self * other`.")
    nan_to_num = _function("nan_to_num", "`nan_to_num(nan=0, posinf=None, neginf=None)`: finite values in their place.")
    ne = _function("ne", "`ne(other)`: `self != other`.")
    neg = _function("neg", "`neg()`: `-self`.")
    numel = _function("numel", "`numel()`: the number of values.")
    roll = _function("roll", "`roll(shifts, dims)`: the values shifted round along one trailing axis.")
    slogdet = _function("slogdet", "`slogdet()`: the lazy pair `(sign, logabsdet)` of `det`.")
    split = _function("split", "`split(split_size, dim=0)`: a tuple of lazy slices, of one length or of those listed.")
    std = _function("std", "`std(axis=None, *, keepdims=False, ddof=None)`: the root of `var`.")
    sub = _function("sub", "`sub(other, *, alpha=1)`: `self - alpha * other`.")
    t = _function("t", "`t()`: the transpose of an array with just the two pair axes.")
    take = _function("take", "`take(indices, axis=None)`: `kf.take(self, indices, axis)`.")
    topk = _function("topk", "`topk(k, dim=-1, largest=True, sorted=True)`: `kmax` or `kmin`, as `(values, indices)`.")
    tril = _function("tril", "`tril(k=0)`: 0 above the diagonal `k` (or `diagonal`) of the last two axes.")
    triu = _function("triu", "`triu(k=0)`: 0 below the diagonal `k` (or `diagonal`) of the last two axes.")
    unbind = _function("unbind", "`unbind(dim=0)`: a tuple of the entries along an axis.")
    unflatten = _function("unflatten", "`unflatten(dim, sizes)`: a batch or trailing axis split into several.")
    var = _function(
        "var",
        "`var(axis=None, *, keepdims=False, ddof=None)`: the variance, in two passes. "
        "`ddof` (or `correction`) defaults to 1 for tensors, and otherwise to 0.",
    )

    bfloat16 = _conversion("bfloat16", "bfloat16")
    bool = _conversion("bool", "bool")
    double = _conversion("double", "float64")
    float = _conversion("float", "float32")
    half = _conversion("half", "float16")
    int = _conversion("int", "int32")
    long = _conversion("long", "int64")
