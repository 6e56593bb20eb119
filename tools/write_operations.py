"""Write docs/operations.md from the table of elementwise functions. Run: python tools/write_operations.py"""

from pathlib import Path

from kernfold import LazyArray
from kernfold.formula.ops import Bound, Manual
from kernfold.lazy.catalogue import FUNCTIONS

INTRODUCTION = """\
<!-- Generated. Edit the table in src/kernfold, then run: python tools/write_operations.py -->
# Elementwise operations

Each is a function, as in `kf.tanh(K)`, and all but the few named below are methods, as in `K.tanh()`. The functions of
NumPy, `scipy.special`, torch and `torch.special` that have the same meaning take lazy arrays too, as do `relu` and
`softplus` of `torch.nn.functional`. An option that is not supported raises by name.

NaN, infinities and signed zeros come out as in NumPy. Integers stay integers where they do in dense code.

The error is the most by which a result can differ from the true value, in units in its last place (ulps). It holds over
the whole domain, in real float32 and float64, on the CPU and the GPU. [Accuracy](accuracy.md) covers whole formulas.

| Function | Meaning | Derivative at kinks | Error in ulps |
|---|---|---|---|
"""
NOTES = """
† A subnormal result may become 0; for `matern`, any result below 2^18 times the smallest normal number.

Not methods: {functions}.

## Notes

- **Derivatives** exist to any order. Those of steps, such as `floor`, `sign` and `//`, are 0. Where `relu`, `clip`,
  `minimum` or `maximum` does not pass an argument on, that argument gets no gradient, even under an infinite slope.
- **`round`** also takes `decimals`. **`nextafter`** does not take float16 or bfloat16.
- **`pow`** with a whole or half-integer number up to 64 as exponent is products and a root, so a half-integer power of
  `-inf` is NaN. An integer to a negative power that is held in an array is truncated, as in torch; NumPy raises.
- **`sin`, `cos` and `tan`** are slower beyond about 10^5 in float32 and 3 * 10^7 in float64. On the CPU, those of one
  argument share their work.
- **`softplus`** has no threshold, unless it is called as `torch.nn.functional.softplus`.
- **`matern`** is `exp(-s)` times 1, `1 + s` or `1 + s + s**2 / 3`, with `s = sqrt(2 * nu * d2)`. Its derivatives in the
  points exist at distance 0 up to order `2 * nu - 1`. A derivative in `d2` that is infinite at 0 is taken as 0 there,
  and so near there that it would overflow.
"""


def error(manual: Manual) -> str:
    if not manual.ulps:
        return "exact"
    words = manual.ulps.words if isinstance(manual.ulps, Bound) else f"{manual.ulps:g}"
    return words + (f"; {manual.ulps_in_sums:g} in sums" if manual.ulps_in_sums else "") + " †" * bool(manual.flushed)


def row(manual: Manual) -> str:
    cells = (f"`{manual.call}`", manual.meaning, manual.kinks, error(manual))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def page() -> str:
    names = sorted(FUNCTIONS)
    functions = ", ".join(f"`{name}`" for name in names if not hasattr(LazyArray, name))
    return INTRODUCTION + "".join(row(FUNCTIONS[name].manual) for name in names) + NOTES.format(functions=functions)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "operations.md").write_text(page(), encoding="utf-8")
