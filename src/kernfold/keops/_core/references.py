"""Dense kernels, which pykeops offers as references."""

from collections.abc import Callable, Mapping
from typing import Any

from kernfold.keops._core.arrays import Array


def squared_distances(x: Array, y: Array) -> Array:
    """Of shape (M, N)."""
    return sum((x[:, None, axis] - y[None, :, axis]) ** 2 for axis in range(x.shape[1]))


def chosen(kernels: Mapping[str, Callable[[], Array]], name: str) -> Array:
    if name not in kernels:
        raise ValueError(f"Unknown kernel {name!r}. Choose one of: {', '.join(kernels)}.")
    return kernels[name]()


def radial_kernel(xp: Any, x: Array, y: Array, s: Any, name: str) -> Array:
    q = squared_distances(x, y)
    kernels = {
        "gaussian": lambda: xp.exp(-q / s**2),
        "laplacian": lambda: xp.exp(-xp.sqrt(q) / s),
        "cauchy": lambda: 1 / (1 + q / s**2),
        "inverse_multiquadric": lambda: (1 + q / s**2) ** -0.5,
    }
    return chosen(kernels, name)


def check_bindings(genred: Any, arrays: Any, framework: str) -> None:
    """Runs one reduction, and prints pykeops's line if it is right."""
    x, y = (arrays.constant(values, "float32", -1).reshape(-1, 3) for values in (range(1, 10), range(3, 9)))
    got = genred("SqDist(x,y)", ["x = Vi(3)", "y = Vj(3)"], axis=1)(x, y)[:, 0]
    if got.tolist() != (want := squared_distances(x, y).sum(1).tolist()):
        raise RuntimeError(f"A test reduction gave {got.tolist()}, not {want}. Run `kernfold doctor`.")
    print(f"pyKeOps with {framework} bindings is working!")
