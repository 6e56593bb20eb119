"""Write the coefficients of the CPU's maths routines. Run: python tools/fit_polynomials.py

Each polynomial has the lowest degree whose minimax error, relative to the routine's result, meets the tolerance.
"""

import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

OUTPUT = Path(__file__).parent.parent / "src/kernfold/backends/cpu/maths/coefficients.py"
EPS = {"FLOAT32": 2.0**-23, "FLOAT64": 2.0**-52}
GRID = 500
mp.mp.dps = 70


class Fit(NamedTuple):
    name: str
    comment: str
    function: Callable
    interval: tuple[float, float]
    # What an error of the polynomial is multiplied by, to give the routine's relative error. By default 1 / function.
    weight: Callable | None = None
    tolerance: float = 0.15  # in eps


def odd_tail(function):
    """(f(r) - r) / r^3 as a function of r^2."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def scaled_erfc(q):
    x = 3 * (1 + q) / (1 - q)
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


def stirling_tail(z):
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


FITS = [
    Fit("EXPM1", "(exp(r) - 1 - r) / r^2, for |r| < 0.35", lambda r: (mp.expm1(r) - r) / r**2, (-0.35, 0.35), abs),
    Fit("ATANH", "2 (atanh(s) - s) / s^3 in s^2, for |s| < 0.172", lambda z: 2 * odd_tail(mp.atanh)(z), (0, 0.0295),
        lambda z: z / 2),
    Fit("SINE", "(sin(r) - r) / r^3 in r^2, for |r| < 0.793", odd_tail(mp.sin), (0, 0.629), abs),
    Fit("COSINE", "(cos(r) - 1) / r^2 in r^2, for |r| < 0.793", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, (0, 0.629),
        lambda z: z / mp.cos(mp.sqrt(z)), 0.4),
    Fit("ASIN", "(asin(r) - r) / r^3 in r^2, for |r| < 1/2", odd_tail(mp.asin), (0, 0.25), abs),
    Fit("ATAN", "(atan(r) - r) / r^3 in r^2, for |r| < 1", odd_tail(mp.atan), (0, 1), abs),
    Fit("ERF", "(erf(r) - r) / r in r^2, for |r| < 1", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, (0, 1),
        lambda z: 1),
    Fit("ERFC", "erfc(x) exp(x^2) (x + 1/2) in (x - 3) / (x + 3), for x from 0 to 28", scaled_erfc, (-1, 0.81)),
    Fit("LGAMMA", "lgamma(x) / ((x - 1) (x - 2)) in x - 7/4, for x from 3/4 to 11/4",
        lambda t: mp.loggamma(t + 1.75) / ((t + 0.75) * (t - 0.25)), (-1, 1)),
    Fit("STIRLING", "x times what Stirling's formula lacks of lgamma(x), in 1 / x^2, for x above 7.75", stirling_tail,
        (0, 1 / 60), lambda z: z),
]  # fmt: skip


def remez(points, values, weights, degree):
    """The coefficients, lowest degree first, and the largest weighted error over the points."""
    chosen = [round((len(points) - 1) * (k + 0.3) / (degree + 1.6)) for k in range(degree + 2)]
    for _ in range(12):
        rows = [
            [points[at] ** power for power in range(degree + 1)] + [(-1) ** k / weights[at]]
            for k, at in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[at] for at in chosen]))
        errors = [(mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(points, values, weights, strict=True)]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            break
        runs = itertools.groupby(enumerate(errors), key=lambda pair: pair[1] > 0)
        chosen = [max(run, key=lambda pair: abs(pair[1]))[0] for _, run in runs]
        while len(chosen) > degree + 2:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)
    return coefficients, worst


def fitted(fit):
    """The coefficients for each dtype."""
    low, high = fit.interval
    points = [low + (high - low) * (1 - mp.cospi(mp.mpf(k + 0.5) / GRID)) / 2 for k in range(GRID)]
    values = [fit.function(x) for x in points]
    weights = [fit.weight(x) if fit.weight else 1 / abs(y) for x, y in zip(points, values, strict=True)]
    fits = (remez(points, values, weights, degree) for degree in itertools.count(1))
    return {dtype: next(c for c, error in fits if error < fit.tolerance * eps) for dtype, eps in EPS.items()}


def pieces(value, bits, count):
    """Positive numbers of `bits` bits each that add up to `value`. The last is a whole float64."""
    found = []
    for _ in range(count - 1):
        unit = mp.mpf(2) ** (mp.floor(mp.log(value, 2)) + 1 - bits)
        found.append(mp.floor(value / unit) * unit)
        value -= found[-1]
    return [*found, value]


def listed(start, numbers, end="", digits=17):
    texts = [repr(x if isinstance(x, int) else float(mp.nstr(x, digits + 8 * (digits > 9)))) for x in numbers]
    return textwrap.fill(f"{start}({', '.join(texts)}){end}", 120, subsequent_indent=" " * (len(start) + 1))


def main():
    lines = [
        '"""Written by tools/fit_polynomials.py. Polynomials are minimax fits, lowest degree first."""',
        "\nfrom typing import Final\n\nfrom kernfold.formula.dtypes import FLOAT32, FLOAT64\n\n# fmt: off",
    ]
    for fit in FITS:
        lines += [f"# {fit.comment}.", f"{fit.name}: Final = {{"]
        lines += [listed(f"    {dtype}: ", c, ",", 9 if dtype == "FLOAT32" else 17) for dtype, c in fitted(fit).items()]
        lines.append("}")
    for name, comment, value, *cuts in [
        ("LN2", "log(2), in pieces whose first has an exact product with any exponent", mp.log(2), (12, 2), (32, 2)),
        ("LOG10_2", "log10(2), likewise", mp.log10(2), (12, 2), (32, 2)),
        ("HALF_PI", "pi / 2, in pieces as long as the type holds", mp.pi / 2, (24, 3), (53, 3)),
    ]:
        lines += [f"# {comment}.", f"{name}: Final = {{"]
        lines += [listed(f"    {dtype}: ", pieces(value, *cut), ",") for dtype, cut in zip(EPS, cuts, strict=True)]
        lines.append("}")
    lines.append("# pi / 2, in pieces whose first three have exact float64 products with counts below 2^25.")
    lines.append(listed("SHORT_HALF_PI: Final = ", pieces(mp.pi / 2, 28, 4)))
    with mp.workprec(1400):
        digits = [int(mp.ldexp(1 / (2 * mp.pi), 24 * k)) % 2**24 for k in range(1, 51)]
    lines += ["# The fraction 1 / (2 pi) in base 2^24.", listed("TURN_DIGITS: Final = ", digits), "# fmt: on\n"]
    OUTPUT.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
