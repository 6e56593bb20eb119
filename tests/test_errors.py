"""Bad input is refused at once, with the shapes and a remedy."""

import numpy as np
import pytest
import torch
from support import lazy_sqdist

import kernfold as kf

X, Y = np.ones((5, 3)), np.ones((7, 3))
K = lazy_sqdist(X, Y)
EMPTY = lazy_sqdist(X, Y[:0])
SQUARE = np.ones((3, 3))

REFUSALS = [
    (lambda: kf.rows(X) - kf.cols(Y[:, :2]), ValueError, r"subtract.*\(5, 1, 3\) and \(1, 7, 2\).*same dimension"),
    (lambda: K * kf.cols(np.ones(6)), ValueError, r"\(5, 7\) and \(1, 6\).*kf\.cols"),
    (lambda: K * np.ones(5), ValueError, r"\(5, 7\) and \(1, 5\)"),
    (lambda: kf.rows(np.ones((2, 5, 3))) + kf.cols(np.ones((4, 7, 3))), ValueError, "batch axes must match"),
    (lambda: lazy_sqdist(SQUARE, SQUARE) * kf.cols(SQUARE), ValueError, r"mix a pair axis.*\[\.\.\., None\]"),
    (lambda: kf.rows(X) - kf.cols(torch.ones(7, 3)), ValueError, r"NumPy on cpu.*torch on cpu.*as_tensor"),
    (lambda: K * torch.ones(7), ValueError, "Cannot mix"),
    (lambda: K @ torch.ones(7), ValueError, "Cannot mix"),
    (lambda: K @ X, ValueError, r"\(5, 7\) and \(5, 3\).*needs 7 entries"),
    (lambda: K @ np.ones((1, 2)), ValueError, "needs 7 entries"),
    (lambda: Y.T @ K, ValueError, r"\(3, 7\) and \(5, 7\).*needs 5 entries"),
    (lambda: K @ 2.0, TypeError, "Cannot take a float"),
    (lambda: K @ K.T, TypeError, r"K1 @ \(K2 @ b\)"),
    (lambda: kf.cols(Y) @ Y, ValueError, r"\(1, 7, 3\).*\.sum\(-1\)"),
    (lambda: K.sum(axis=2), ValueError, r"no axis 2.*\(5, 7\).*-2 to 1"),
    (lambda: K.sum(axis=1.0), TypeError, "must be an integer"),
    (lambda: K.sum(axis=(1, -1)), ValueError, "twice"),
    (lambda: K.sum(axis=0, dim=1), TypeError, "both axis=0 and dim=1"),
    (lambda: kf.rows(np.ones((2, 5, 3))).sum(axis=0), ValueError, "batch axes alone"),
    (lambda: kf.rows(X, axis=3), ValueError, r"no axis 3.*\(5, 3\)"),
    (lambda: kf.rows(np.array(1.0)), ValueError, "Pass an array with an axis"),
    (lambda: K.kmin(8, axis=1), ValueError, r"k = 8 smallest of 7.*\(5, 7\).*from 1 to 7"),
    (lambda: K.kmin(0, axis=1), ValueError, "from 1 to 7"),
    (lambda: K.kmin(2.0, axis=1), TypeError, "k must be an integer"),
    (lambda: EMPTY.min(axis=1), ValueError, r"empty axis.*\(5, 0\)"),
    (lambda: EMPTY.argmax(axis=1), ValueError, "empty axis"),
    (lambda: bool(K), TypeError, r"\(5, 7\).*kf\.where"),
    (lambda: 0 < K < 1, TypeError, "no truth value"),
    (lambda: list(K), TypeError, r"\.dense\(\)"),
    (lambda: np.asarray(K), TypeError, r"\.dense\(\)"),
    (lambda: np.linalg.eigh(K), TypeError, "do not support `linalg.eigh`"),
    (lambda: torch.equal(K, K), TypeError, "do not support `equal`"),
    (lambda: np.exp(K, out=np.ones((5, 7))), TypeError, "in place"),
    (lambda: K[:, None], ValueError, "between the pair axes"),
    (lambda: K & K, TypeError, "takes booleans"),
    (lambda: -(K > 1), TypeError, "does not take booleans"),
    (lambda: kf.row_index(3) ** -1, ValueError, "-1.0"),
    (lambda: kf.row_index(3) + 2**70, ValueError, "does not fit in int64"),
    (lambda: K + "1", TypeError, "Cannot take a str"),
    (lambda: kf.exp(X), TypeError, r"kf\.rows"),
    (lambda: kf.rows(np.ma.masked_array(X)), TypeError, "masked"),
    (lambda: kf.rows(torch.eye(3).to_sparse()), TypeError, "sparse"),
    (lambda: kf.rows(torch.ones(2, 2, device="meta")), ValueError, "meta"),
    (lambda: K.sum(1, device="gpu"), ValueError, "'cuda'"),
    (lambda: kf.explain(K, 1, reduction="median"), ValueError, "logsumexp"),
    (lambda: kf.set_num_threads(0), ValueError, "1 or more"),
]


@pytest.mark.parametrize(("attempt", "kind", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusal(attempt, kind, message):
    with pytest.raises(kind, match=message):
        attempt()


def test_an_array_resized_after_the_formula_was_built_is_not_read():
    y = torch.ones(7, 3)
    d2 = lazy_sqdist(torch.ones(5, 3), y)
    y.resize_(2, 3)
    with pytest.raises(ValueError, match=r"\(7, 3\).*Build the formula again"):
        d2.sum(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu():
    with pytest.raises(kf.CudaUnavailableError, match="driver"):
        K.sum(1, device="cuda")
