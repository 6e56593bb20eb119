"""The Python end of the R package. R calls `invoke` alone, and gets plain values or opaque handles back."""

import operator
import os
import warnings
import weakref

import numpy as np

import kernfold as kf
from kernfold.keops._core.parser import parse
from kernfold.keops.numpy import ComplexLazyTensor, LazyTensor

_KINDS = {"b": "logical", "i": "integer", "u": "integer", "f": "double", "c": "complex"}
_FIRST_PROCESS = os.getpid()
_settings = {"precision": "float64", "threads": None}
_copies = weakref.WeakValueDictionary()


class Handle:
    """Hides a value from reticulate, which would convert an array and wrap anything callable."""

    def __init__(self, value):
        self.value = value


def _copy(array):
    """In C order and in memory of our own. R's NA is a signalling NaN, and becomes the usual one."""
    dtype = _settings["precision"]
    dtype = {"b": bool, "c": np.result_type(dtype, np.complex64)}.get(array.dtype.kind, dtype)
    with np.errstate(all="ignore"):
        copy = np.array(array, dtype, order="C")
        if copy.dtype != bool:
            copy[np.isnan(copy)] = np.nan
    return copy


def held(array):
    return Handle(_copy(array))


def held_once(array, key):
    """The earlier copy under `key`, unless the values have changed: compiled code edits R objects in place."""
    copy = _copy(array)
    key = key, copy.dtype
    earlier = _copies.get(key)
    if earlier is not None and np.array_equal(earlier, copy, equal_nan=True):
        return Handle(earlier)
    _copies[key] = copy
    return Handle(copy)


def as_float(lazy):
    return lazy.astype(_settings["precision"])


def from_formula(text, names, tensors):
    """The LazyTensor of a formula string, in which `names` stand for `tensors`."""
    joint, nodes = LazyTensor(0)._joined(tensors)
    return joint._with(parse(text, dict(zip(names, nodes, strict=True))), joint._frame)


_ROOTS = {"kf": kf, "operator": operator, "LazyTensor": LazyTensor}
_ROOTS.update({function.__name__: function for function in (getattr, held, held_once, as_float, from_formula)})


def _from_r(value):
    if isinstance(value, list):
        return tuple(map(_from_r, value))
    return value.value if isinstance(value, Handle) else value


def _lazy(value, shape, kind):
    return {"handle": Handle(value), "shape": [*map(float, shape)], "kind": kind}


def _to_r(value):
    if isinstance(value, Handle):
        return {"handle": value}
    if isinstance(value, LazyTensor | ComplexLazyTensor):
        return _lazy(value, (*value.shape, 1)[:3], "complex" if value.is_complex else "double")
    if isinstance(value, kf.LazyArray):
        kind = _KINDS[np.dtype(value.dtype).kind]
        # A formula of numbers alone is float64, and would promote all that it meets.
        is_wide = kind == "double" and value.dtype != _settings["precision"]
        return _lazy(as_float(value) if is_wide else value, value.shape, kind)
    if isinstance(value, kf.linalg.Operator):
        return _lazy(value, value.shape, "operator")
    if isinstance(value, np.ndarray | np.number | np.bool_):
        array = np.asarray(value, {"b": bool, "c": complex}.get(value.dtype.kind, float), order="F")
        return array if array.ndim else array.item()
    if isinstance(value, tuple):
        parts = [*map(_to_r, value)]
        # reticulate would turn a list of scalars into a vector.
        return dict(zip(getattr(value, "_fields", map(str, range(len(parts)))), parts, strict=True))
    return str(value) if isinstance(value, os.PathLike) else value


def _call(name, args, keywords):
    root, _, path = name.partition(".")
    owner, args = (_ROOTS[root], args) if root else (args[0], args[1:])
    return (operator.attrgetter(path)(owner) if path else owner)(*args, **keywords)


def _configure(precision, threads):
    # R forks without running Python's fork handlers, so the child holds a pool whose threads are gone.
    threads = threads if os.getpid() == _FIRST_PROCESS else 1
    if threads != _settings["threads"]:
        kf.set_num_threads(threads)
    _settings.update(precision=precision, threads=threads)


def _described(error):
    found = {
        "message": str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error),
        "types": [each.__name__ for each in type(error).__mro__],
    }
    if isinstance(error, kf.linalg.ConvergenceError):
        found.update(x=_to_r(error.x), info=_to_r(error.info))
    return found


def invoke(name, args, keywords, precision, threads):
    """Calls `name`: a path from one of `_ROOTS`, or, after a leading dot, a method of the first argument."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            _configure(precision, threads)
            keywords = {key: _from_r(value) for key, value in dict(keywords).items()}
            outcome = {"value": _to_r(_call(name, _from_r(args), keywords))}
        except Exception as error:
            outcome = {"error": _described(error)}
    return outcome | {"warnings": [str(each.message) for each in caught]}
