"""What the function of a prepared reduction gets for an array."""

from typing import Any, NoReturn


class StandIn:
    """It hides its values: whatever was computed from them would be kept for later calls."""

    __array_ufunc__ = None

    def __init__(self, array: Any) -> None:
        # A view of its own, since one array may be given twice.
        self._view = array[...]
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise TypeError(
            "A prepared function cannot compute with an input array as it is. Make it lazy with kf.rows, kf.cols or "
            "kf.asarray, or compute beforehand and pass the result in."
        )

    __array__ = __getitem__ = __bool__ = __float__ = __eq__ = _refuse
    __hash__ = object.__hash__


def revealed(value: Any) -> Any:
    return value._view if type(value) is StandIn else value
