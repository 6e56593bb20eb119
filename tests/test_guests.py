"""Arrays that are read as another framework's: DLPack, pandas and lists."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, clouds, dense_gauss, lazy_gauss

import kernfold as kf


class OnlyDLPack:
    def __init__(self, array, device=None):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device or self._array.__dlpack_device__()


def test_a_dlpack_array_is_held_by_reference_on_its_device(device):
    x, y = clouds(5, 6, device=device)
    K = lazy_gauss(OnlyDLPack(x), OnlyDLPack(y))
    x.mul_(2)
    got = K @ OnlyDLPack(y)
    assert got.__dlpack_device__()[0] == x.__dlpack_device__()[0]
    assert_close(np.array(got.tolist()), dense_gauss(x, y) @ y.cpu())


def test_frames_series_and_nested_lists():
    x, y = clouds(5, 6)
    frame, weights = pd.DataFrame(x.numpy(), columns=[*"abc"]), pd.Series(y[:, 0].numpy())
    got = (weights * lazy_gauss(frame, y.tolist())) @ pd.DataFrame(y.numpy())
    assert type(got) is np.ndarray
    assert_close(got, dense_gauss(x, y) * y[:, 0] @ y)
    labels = pd.Series([0, 1, 0, 1, 1])
    assert_close(lazy_gauss(frame, frame).on(kf.pairs.segments(labels)).sum(1)[0], dense_gauss(x, x)[0, [0, 2]].sum())


def test_columns_of_several_kinds_become_floats():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False], "c": [0.5, 2]})
    assert_close(kf.rows(frame).sum(1), np.array([[1, 1, 0.5], [np.nan, 0, 2]]))


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (pd.DataFrame({"name": ["a"], "size": [1.0]}), TypeError, r"columns name \("),
        (pd.Series(pd.to_datetime(["2020"])), TypeError, "datetime"),
        (OnlyDLPack(np.ones(2), (8, 0)), ValueError, "Move it to the CPU"),
        ({1: 2}, TypeError, "Cannot take a dict"),
    ],
)
def test_what_holds_no_numbers_is_refused(value, error, words):
    with pytest.raises(error, match=words):
        kf.rows(value)
