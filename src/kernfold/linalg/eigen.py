"""Leading eigenpairs, by a block Krylov method with thick restarts."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from kernfold.lazy.linear import Array
from kernfold.linalg.outcome import Info, Progress, Status, Watcher, failure, first_failure
from kernfold.linalg.solvers import gradients_of_product
from kernfold.linalg.system import System, adjoint, count, norm, raises, system_of, tolerance

# The blocks that the basis may hold, and those that a restart keeps.
_MOST_BLOCKS: Final = 8
_KEPT_BLOCKS: Final = 3
# A residual within so many epsilons of the matrix's norm is as good as it gets, once so many steps gain nothing.
_FLOOR: Final = 100
_IDLE_STEPS: Final = 8
_ORDERS: Final[dict[str, Callable[[Array], Array]]] = {
    "largest": lambda values: -values,
    "magnitude": lambda values: -abs(values),
    "smallest": lambda values: values,
}


def _orthonormal(system: System, block: Array, basis: Array) -> Array:
    """Twice, since QR fills a block of low rank with directions that the basis may have."""
    for _ in range(2):
        block = block - basis @ (adjoint(basis) @ block)
        block = system.xp.linalg.qr(block)[0]
    return block


class _Eigenpairs:
    name, unread = "eigsh", 1

    def __init__(self, system: System, k: int, which: str, rtol: float, maxiter: int, seed: int) -> None:
        self._system, self._k, self._order = system, k, _ORDERS[which]
        self._rtol, self._maxiter, self._seed = rtol, maxiter, seed
        self.watcher, self.raises = Watcher(), True
        self.info: Info | None = None

    def _ritz(self, system: System, basis: Array, images: Array) -> tuple[Array, Array]:
        """The values, best first, and the combinations of the basis that go with them."""
        projected = adjoint(basis) @ images
        values, rotation = system.xp.linalg.eigh((projected + adjoint(projected)) / 2)
        order = system.place.argsort(self._order(values), -1)
        spread = system.xp.broadcast_to(order[..., None, :], rotation.shape)
        return system.place.take_along(values, order, -1), system.place.take_along(rotation, spread, -1)

    def _iterate(self, system: System, stepped: Callable[..., None]) -> tuple[Array, Array, Info]:
        xp, k, rng = system.xp, self._k, np.random.default_rng(self._seed)
        # Spare columns keep the last wanted pair from waiting for a close neighbour.
        width = -(-(k + max(k // 4, 2)) // 8) * 8
        is_small = system.size <= (_MOST_BLOCKS + 1) * width
        start = system.place.from_host(np.eye(system.size)) if is_small else system.gaussian(rng, width)
        basis = xp.linalg.qr(system.wide(start))[0]
        basis = xp.broadcast_to(basis, (*system.batch, *basis.shape))
        images, step = system.wide(system.of_many(basis)), 1
        status: Status | None = None
        least, last_gain = float("inf"), 0
        while system.is_finite(images):
            values, rotation = self._ritz(system, basis, images)
            vectors = basis @ rotation[..., :width]
            residuals = images @ rotation[..., :width] - vectors * values[..., None, :width]
            rounding = (system.eps * xp.amax(abs(values), -1)[..., None]).clip(min=1e-300)
            sizes, errors = xp.maximum(abs(values[..., :k]), rounding), norm(residuals[..., :k])[..., 0, :]
            # The basis is in double precision, with rounding of its own.
            target = xp.maximum(self._rtol * sizes, rounding * max(_FLOOR * 2.0**-52 / system.eps, 0.25))
            if (excess := float((errors / target).max())) < 0.9 * least:
                least, last_gain = excess, step
            is_idle = step - last_gain >= _IDLE_STEPS and bool((errors <= xp.maximum(target, _FLOOR * rounding)).all())
            stepped(float((errors / sizes).max()), lambda values=values: values[..., :k])
            if step == 1 and not system.is_symmetric():
                status = "not symmetric"
            elif is_small or is_idle or excess <= 1:
                status = "converged"
            elif step >= self._maxiter:
                status = "step limit"
            if status:
                errors = norm(system.wide(system.of_many(vectors[..., :k])) - vectors[..., :k] * values[..., None, :k])
                return values[..., :k], vectors[..., :k], Info(status, step, errors[..., 0, :] / sizes)
            if basis.shape[-1] >= _MOST_BLOCKS * width:
                basis, images = (each @ rotation[..., : _KEPT_BLOCKS * width] for each in (basis, images))
            # A residual of exactly 0 is no direction.
            lengths = norm(residuals)
            block = xp.where(
                lengths > 0, residuals / lengths.clip(min=1e-300), system.wide(system.gaussian(rng, width))
            )
            block = _orthonormal(system, block, basis)
            basis, images = (
                xp.concatenate([basis, block], -1),
                xp.concatenate([images, system.wide(system.of_many(block))], -1),
            )
            step += 1
        vectors = basis[..., :k] * float("nan")
        return vectors[..., 0, :].real, vectors, Info("not finite", step, vectors[..., 0, :].real)

    def forward(self, arrays: Sequence[Array]) -> Sequence[Array]:
        system = self._system.rebuilt(arrays[1:])
        with self.watcher.watching(self.name) as stepped:
            values, vectors, info = self._iterate(system, stepped)
        self.info = first_failure(self.info, info)
        # Each vector is turned so that its largest entry is positive.
        largest = system.place.take_along(vectors, abs(vectors).argmax(-2)[..., None, :], -2)
        results = [system.cast(values).real, system.cast(vectors * (abs(largest) / largest))]
        if self.raises and not info.converged:
            raise failure(self.name, tuple(results), info)
        return results

    def backward(
        self, arrays: Sequence[Array], results: Sequence[Array], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        if cotangents[1] is not None:
            raise NotImplementedError(
                "The eigenvectors of eigsh have no derivative, and so its eigenvalues have only a first. "
                "Detach the vectors before you use them."
            )
        vectors = results[1]
        return [
            None,
            *gradients_of_product(self._system, arrays[1:], wanted[1:], vectors, vectors * cotangents[0][..., None, :]),
        ]


def eigsh(
    K: Any,
    k: int,
    *,
    which: str = "largest",
    rtol: float | None = None,
    maxiter: int | None = None,
    seed: int = 0,
    return_info: bool = False,
    on_failure: str = "raise",
    progress: bool = False,
    callback: Callable[[Progress], object] | None = None,
    device: object = None,
) -> Any:
    """The `k` leading eigenvalues (..., k) and unit eigenvectors (..., N, k) of a symmetric or Hermitian `K`.

    `which` is "largest", "magnitude" or "smallest", and the best pair comes first. Each runs until its residual is
    within `rtol` of its eigenvalue, or at the level of rounding. The eigenvalues have a gradient. The other options are
    those of `solve`, and a step is one product with a block of somewhat over `k` columns.
    """
    system = system_of("eigsh", K, 0, device)
    if not 1 <= count(k, "k", 0, 1) <= system.size:
        raise ValueError(
            f"Cannot find k = {k} eigenpairs of a matrix of shape {system.operator.shape}. Choose a smaller k."
        )
    if which not in _ORDERS:
        raise ValueError(f"which must be one of {', '.join(map(repr, _ORDERS))}, not {which!r}.")
    rule = _Eigenpairs(
        system,
        int(k),
        which,
        tolerance(rtol, "rtol", system.eps**0.5),
        count(maxiter, "maxiter", 1000, 1),
        count(seed, "seed", 0),
    )
    rule.watcher, rule.raises = Watcher(progress, callback), raises(on_failure)
    values, vectors = system.place.implicit(rule, [system.zeros(()), *system.operator.arrays()])
    # A copy, which may be changed in place.
    values = values + 0
    return (values, vectors, rule.info) if return_info else (values, vectors)
