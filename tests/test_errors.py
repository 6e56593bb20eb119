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
X_I = kf.rows(X)
VECTORS = X_I - kf.cols(Y)
MATRICES = VECTORS[..., None] * VECTORS[..., None, :]
BATCH = kf.rows(np.ones((2, 5)), axis=1) * K
WAVE = K * 1j
SCORE = VECTORS.sum(-1)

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
    (lambda: kf.rows(torch.ones(2, 2, device="meta")) - kf.cols(torch.ones(2, 2)), ValueError, "meta"),
    (lambda: K.sum(1, device="gpu"), ValueError, "'cuda'"),
    (lambda: kf.explain(K, 1, reduction="median"), ValueError, "logsumexp"),
    # Indexing
    (lambda: K[5], IndexError, r"\(5, 7\).*axis 0 has no position 5"),
    (lambda: VECTORS[..., [0, -4]], IndexError, "axis 2 has no position -4"),
    (lambda: K[0, 0, 0], IndexError, "at most 2 indices"),
    (lambda: K[1.0], TypeError, "1.0 is no index"),
    (lambda: K[np.ones(4, bool)], IndexError, r"mask for axis 0 has shape \(4,\), not \(5,\)"),
    (lambda: K[K > 0], TypeError, r"kf\.where"),
    (lambda: K[[[0, 1]]], IndexError, "must have one axis"),
    (lambda: K[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
    (lambda: VECTORS[[0, 1], :, [0, 1]], IndexError, "stand apart"),
    (lambda: VECTORS[:, [0, 1], [0, 1]], IndexError, "at once"),
    (lambda: VECTORS[..., K], TypeError, "takes integers, not float64"),
    (lambda: X[kf.row_index(3)], TypeError, r"kf\.take"),
    (lambda: kf.take(X, kf.row_index(3), axis=1), ValueError, "first axis"),
    (lambda: kf.take_along_axis(VECTORS, kf.row_index(5)), ValueError, "as many trailing axes"),
    (lambda: torch.nn.functional.one_hot(kf.row_index(3)), ValueError, "Pass their number"),
    (lambda: VECTORS.diagonal(0, 1, 2), ValueError, "two pair axes, 0 and 1, or two trailing"),
    # Shapes
    (lambda: K.reshape(7, 5), ValueError, r"\(5, 7\) to \(7, 5\).*mix a pair axis"),
    (lambda: VECTORS.reshape(5, 7, 2), ValueError, "105 values"),
    (VECTORS.flatten, ValueError, r"K\.flatten\(2\)"),
    (lambda: X_I.squeeze(1), ValueError, "stays a pair axis"),
    (lambda: VECTORS.squeeze(2), ValueError, "axis of length 1"),
    (lambda: K.unsqueeze(1), ValueError, "add an axis between"),
    (lambda: VECTORS.mT, ValueError, r"\(5, 7, 3\) in the order \(0, 2, 1\)"),
    (lambda: VECTORS.permute(0, 1), ValueError, "each of its 3 axes"),
    (lambda: K.broadcast_to(5, 8), ValueError, r"\(5, 7\) to \(5, 8\)"),
    (lambda: kf.concat([K, K], 0), ValueError, "concatenate along axis 0.*not a trailing axis"),
    (lambda: kf.concat([MATRICES, MATRICES[..., :2]], 2), ValueError, r"\(5, 7, 3, 2\).*except for axis 2"),
    (lambda: kf.stack([K, VECTORS], -1), ValueError, "same number of trailing axes"),
    (lambda: kf.stack([K, 1.0], -1), TypeError, "the number 1.0"),
    (lambda: kf.stack([K, torch.ones(7)], -1), ValueError, "Cannot mix"),
    # Products and matrices
    (lambda: MATRICES @ VECTORS, ValueError, r"A @ v\[\.\.\., None\]"),
    (lambda: MATRICES @ MATRICES[..., :2, :], ValueError, r"\(5, 7, 3, 3\) and \(5, 7, 2, 3\)"),
    (lambda: kf.einsum("ab->a", MATRICES), ValueError, r"'ab->a' of shapes \(5, 7, 3, 3\).*one letter for each"),
    (lambda: kf.einsum("ij,jk->ik", K, K.T), ValueError, "one after the other"),
    (lambda: kf.einsum("ij,j->i", K, np.ones(6)), ValueError, "one has 6"),
    (lambda: kf.einsum("ijd->idj", VECTORS), ValueError, "side by side"),
    (lambda: kf.einsum("ii->i", K[:, :5]), ValueError, r"\.diagonal\(\)"),
    (lambda: kf.einsum("ij->k", K), ValueError, "in some operand"),
    (lambda: kf.einsum("ij,j", K), ValueError, "for 2 operands"),
    (lambda: kf.det(K[:, :5]), ValueError, r"det.*\(5, 5\).*axis=-3"),
    (lambda: kf.inv(kf.rows(np.ones((2, 9, 9)), 0)), ValueError, "at most 8 by 8"),
    (lambda: kf.solve(MATRICES, VECTORS[..., :2]), ValueError, "vector of length 3"),
    (lambda: np.linalg.norm(MATRICES, 2, (2, 3)), ValueError, "matrix norm of order 2"),
    (lambda: VECTORS.norm("nuc", -1), ValueError, "order 'nuc'"),
    # Reductions
    (lambda: BATCH.max(0), ValueError, "max over batch axes alone"),
    (lambda: VECTORS.kmax(2, -1), ValueError, r"kmax over the axes \(2,\)"),
    (lambda: K.kmax(36), ValueError, "k = 36 largest of 35"),
    (lambda: VECTORS[..., :0].argmin(-1), ValueError, "argmin over an empty axis"),
    (K.softmax, ValueError, "Pass one pair axis"),
    (lambda: K.reduce("sum", 1), TypeError, "list of reductions"),
    (lambda: K.reduce(["sum", "median"], 1), ValueError, "Unknown reduction 'median'"),
    (lambda: K.min(1, weights=1.0), TypeError, "`weights` means nothing to min"),
    (lambda: np.sum(K, where=True), TypeError, "no option `where`"),
    (lambda: K.logsumexp(1, weights=np.ones(5)), ValueError, r"\(5, 7\) and \(1, 5\)"),
    (lambda: K.sum(1, acc_dtype="float32"), TypeError, "does not widen a sum in float64"),
    (lambda: K.mean(1, dtype=int), TypeError, "mean in int64"),
    (lambda: kf.explain(VECTORS, -1), ValueError, "runs nothing"),
    # Types
    (lambda: WAVE < 1, TypeError, "`<` or `>` does not take complex"),
    (WAVE.erf, TypeError, "`erf` does not take complex"),
    (lambda: WAVE.argmin(1), TypeError, "`argmin` does not take complex"),
    (lambda: WAVE.logsumexp(1), TypeError, "`logsumexp` does not take complex"),
    (lambda: WAVE.softmax(1), TypeError, "`softmax` does not take complex"),
    (lambda: WAVE.astype("float32"), TypeError, r"imaginary part.*\.real"),
    (lambda: K.astype("bfloat16"), TypeError, "NumPy has no bfloat16"),
    (lambda: K.astype("uint8") + 300, ValueError, "does not fit in uint8"),
    (lambda: K.astype("uint64") // 2, TypeError, "does not take uint64"),
    (lambda: kf.rows(X.astype(object)), TypeError, "object.*float32"),
    # Derivatives
    (lambda: kf.grad(K, kf.rows(X.copy())), ValueError, r"grad.*\(5, 7\).*not in the formula"),
    (lambda: kf.grad(SCORE.T, X_I), ValueError, r"x_i\.T"),
    (lambda: kf.grad(SCORE.softmax(1) + SCORE, X_I), ValueError, "under a softmax"),
    (lambda: kf.laplacian(SCORE[::-1], X_I), ValueError, "laplacian.*Differentiate first"),
    (lambda: kf.grad(SCORE, X), ValueError, "all pairs share it"),
    (lambda: kf.grad(SCORE, 2.0), TypeError, "not a float"),
    (lambda: kf.jacobian(K, kf.row_index(5)), TypeError, "real floats, not int64"),
    (lambda: kf.grad(SCORE > 0, X_I), TypeError, "grad of bool"),
    (lambda: kf.grad(VECTORS, X_I), ValueError, r"kf\.jacobian"),
    (lambda: kf.divergence(SCORE, X_I), ValueError, r"\(3,\).*kf\.laplacian"),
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
    for part in (d2, d2[:, 3:]):
        with pytest.raises(ValueError, match=r"\(7, 3\).*Build the formula again"):
            part.sum(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu():
    with pytest.raises(kf.CudaUnavailableError, match="driver"):
        K.sum(1, device="cuda")
