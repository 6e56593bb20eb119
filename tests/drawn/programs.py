"""Draws programs. Each line is tried on dense tensors as it is written, and kept if its values stay moderate."""

import math
import random
import re
from typing import NamedTuple

import numpy as np
import torch

from drawn.meaning import DENSE

# Around the widths of vectors, warps and blocks of a sum.
COUNTS = (0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257)
NARROW = ((), (), (1,), (2,), (3,), (3,), (5,), (2, 2), (3, 3), (2, 3), (4, 4), (2, 2, 2), (2, 1, 3))
WIDE = ((65,), (70,), (130,), (9, 8), (3, 40), (5, 4, 4))
BATCHES = ((), (), (), (2,), (3, 1), (2, 3), (1,))
PRECISIONS = {
    (torch.float32,): 6,
    (torch.float64,): 6,
    (torch.float32, torch.float64): 1,
    (torch.complex64, torch.float32): 2,
    (torch.complex128, torch.float64): 2,
    (torch.float16,): 1,
    (torch.bfloat16,): 1,
}
MOST_VALUES = 60_000
LARGEST_VALUE = 100

# In each, `a` is the latest value and `b` another that broadcasts with it.
ANALYTIC = """
    a + b | 0.5 - a - b | a * b | -a * 0.7 / 3 | a * a + a | (a - b) ** 2 | a ** 3 - b | a / (abs(b) ** 2 + 1.5)
    2 / (a * b + 9) | (a + 7) ** -2 * 40 | (a + 7) ** 1.5 / 9 | (a + 7) ** -0.5 | (a + 7) ** 0.3 | (a + 7) ** (b / 4)
    2 ** (a / 3) | torch.exp(-((a - b) ** 2) / 2) | torch.expm1(a / 4) | torch.exp2(a / 2) | torch.log(a + 7)
    torch.log1p(a / 7) | torch.log2(a + 7) | torch.log10(a + 7) | torch.sqrt(a + 7) | torch.rsqrt(a + 7)
    torch.sin(a * b) | torch.cos(3 * a) | torch.tan(a / 7) | torch.sinh(a / 2) | torch.cosh(a / 2) | torch.tanh(a / 2)
    torch.asin(a / 7) | torch.acos(a / 7) | torch.atan(a / 7) | torch.asinh(a / 7) | torch.acosh(a + 8)
    torch.atanh(a / 7) | torch.sigmoid(a) | torch.reciprocal(a + 7) | torch.square(a)
"""
SMOOTH = """
    torch.atan2(a, b * b + 0.5) | torch.hypot(a, b * b + 0.5) | torch.logaddexp(a, 2 * b) | torch.xlogy(a, b * b + 0.5)
    torch.erf(a) | torch.erfc(a) | kf.lgamma(a * a + 0.5) | kf.lgamma(torch.sin(a) / 3 - 1.5) | torch.sinc(a + 8)
    torch.nn.functional.softplus(a) | torch.tanh(3 * a) | torch.atan(5 * a) | torch.asinh(5 * a) | torch.sin(40 * a) / 9
    kf.matern(a * a + 0.1, 0.5) | kf.matern(a * a + 0.1, 1.5) | kf.matern((a - b) ** 2 + 0.1, 2.5)
"""
PIECEWISE = """
    abs(a - 0.3) * b | torch.where(a > 0.1, b, torch.sqrt(a * a + 1)) | torch.where(a < b, a * b, 0.25)
    torch.where((a > 0) & (b <= 0.4), torch.exp(-a), b) | ((a < 0.2) ^ (b > 0)) * a + b | ~(a >= b) * b + a
    torch.maximum(a, b * 0.9) | torch.minimum(a + 0.1, b) | torch.clamp(a, -0.3, 0.6) | torch.clamp(a, min=0.2) * b
    torch.relu(a) * b | torch.floor(3 * a + 0.1) * b | torch.round(a) + b * a | torch.ceil(a - 0.1) * a
    torch.trunc(2 * a + 0.1) * a | torch.sign(a - 0.1) * a * b | torch.remainder(a + 0.1, b * b + 0.7)
    torch.copysign(a * a + 0.1, b - 0.1) | kf.astype(3 * a + 0.1, 'int32') * b
"""
COMPLEX = """
    a * b.conj() | a.real * b | a.imag + b | abs(a + 7) * b | torch.angle(a + 7) | (0.5 - 2j) * a
    torch.exp(1j * a.real) | torch.where(a.real > 0.1, a, a * b) | a / (b + 5j)
"""


def _templates(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


class Value(NamedTuple):
    """`rank` counts the trailing axes."""

    name: str
    array: torch.Tensor
    rank: int

    def __format__(self, spec):
        return self.name

    @property
    def shape(self):
        return tuple(self.array.shape[self.array.ndim - self.rank :])

    @property
    def pairs(self):
        return tuple(self.array.shape[self.array.ndim - self.rank - 2 :][:2])


class UnfitError(Exception):
    """The step does not suit the latest value."""


def require(condition):
    if not condition:
        raise UnfitError


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class Program:
    """`lines` compute `result`, a tuple, from `inputs`, which have derivatives, and from `data`, which have none."""

    def __init__(self, seed, length, budget=math.inf):
        """No step is added once the unrolled components of all values, which take time to compile, pass `budget`."""
        self.rng = rng = random.Random(seed)
        (self.dtypes,) = rng.choices(list(PRECISIONS), list(PRECISIONS.values()))
        # Half-precision formulas compare rounded values, which the reference would not.
        self.is_half = self.dtypes[0] in (torch.float16, torch.bfloat16)
        self.batch, shape = rng.choice(BATCHES), rng.choice(WIDE if rng.random() < 0.15 else NARROW)
        rows = cols = MOST_VALUES
        while max(rows, 1) * max(cols, 1) * math.prod(self.batch + shape) > MOST_VALUES // 4:
            rows = rng.choice(COUNTS)
            cols = rows if rng.random() < 0.25 else rng.choice(COUNTS)
        self.inputs, self.data, self.lines, self._values, self._names = {}, {}, [], [], dict(DENSE)

        x, y = self._points("rows", rows, shape), self._points("cols", cols, self._thinned(shape))
        pairs = np.broadcast_shapes(x.array.shape, y.array.shape)
        self._variable = self._write(f"variable({x}, {pairs})", x.rank)
        # Dense code would not count a use of `x` as a use of the variable.
        del self._values[0]
        self._latest = self._write(f"{self._variable} {rng.choice('-*')} {y}", x.rank)
        steps = {self._elementwise: 8, self._trailing: 4, self._matrices: 3, self._masked: 2, self._along_pairs: 2}
        steps[self._derivative] = 1
        for _ in range(length):
            self._latest = self._attempt(steps)
            if sum(size if (size := math.prod(value.shape)) <= 64 else 16 for value in self._values) > budget:
                break
        self._attempt({self._reduction: 1})

    def __str__(self):
        arrays = (self.inputs | self.data).items()
        return "\n".join([f"# {name}: {array.dtype} {tuple(array.shape)}" for name, array in arrays] + self.lines)

    def run(self, names, inputs):
        device = inputs[0].device
        names = names | dict(zip(self.inputs, inputs, strict=True))
        names |= {name: array.to(device) for name, array in self.data.items()}
        exec("\n".join(self.lines), names)
        return names["result"]

    def _attempt(self, steps):
        (step,) = self.rng.choices(list(steps), list(steps.values()))
        for tries in range(1, 1000):
            before = dict(self.inputs), dict(self.data), list(self.lines), list(self._values), self._variable
            try:
                return step(self._latest)
            except UnfitError:
                self.inputs, self.data, self.lines, self._values, self._variable = before
            if tries % 4 == 0:
                (step,) = self.rng.choices(list(steps), list(steps.values()))
        raise AssertionError(f"No step suits this program:\n{self}")

    def _write(self, expression, rank):
        name = f"v{len(self.lines)}"
        self._names[name] = array = eval(expression, self._names)
        require(array.numel() <= MOST_VALUES and (array.dtype == torch.bool or (array.abs() <= LARGEST_VALUE).all()))
        self.lines.append(f"{name} = {expression}")
        value = Value(name, array, rank)
        if array.is_floating_point() or array.is_complex():
            self._values.append(value)
        return value

    def _numbers(self):
        return np.random.default_rng(self.rng.getrandbits(32))

    def _input(self, shape, real=False):
        require(math.prod(shape) <= MOST_VALUES)
        dtype = self.rng.choice([each for each in self.dtypes if not (real and each.is_complex)])
        parts = torch.from_numpy(self._numbers().uniform(-1, 1, (2, *shape)))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)
        self._names[name] = widened(self.inputs[name]).clone().requires_grad_()
        return name

    def _constant(self, array):
        name = f"c{len(self.data)}"
        self._names[name] = self.data[name] = torch.as_tensor(array)
        return name

    def _thinned(self, shape):
        return tuple(1 if self.rng.random() < 0.2 else length for length in shape)

    def _batch(self):
        return self._thinned(self.batch)[self.rng.choice([0, 0, 1, 2]) :]

    def _points(self, side, count, shape):
        axis, tail = -1 - len(shape), (count, *shape)
        same = [name for name, array in self.inputs.items() if array.shape == tail]
        name = self.rng.choice(same) if same and self.rng.random() < 0.3 else self._input(self._batch() + tail)
        return self._write(f"kf.{side}({name}, {axis})", len(shape))

    def _either_points(self, a, shape):
        side = self.rng.randrange(2)
        return self._points(("rows", "cols")[side], a.pairs[side], shape)

    def _partner(self, a):
        def fits(value):
            lengths = zip(reversed(value.array.shape), reversed(a.array.shape), strict=False)
            return value.rank == a.rank and all(own in (1, other) for own, other in lengths)

        kind, shape = self.rng.random(), self._thinned(a.shape)
        if kind < 0.45:
            return self.rng.choice([value for value in self._values if fits(value)])
        if kind < 0.75:
            return self._either_points(a, shape)
        rows, cols = a.pairs
        plain = self.rng.choice([(), shape, (cols, *shape), (rows, 1, *shape), (*self._batch(), rows, cols, *shape)])
        return self._write(f"{a} {self.rng.choice('*-')} {self._input(plain)}", a.rank)

    def _elementwise(self, a):
        texts = [ANALYTIC, COMPLEX] if a.array.is_complex() else [ANALYTIC, SMOOTH] + [PIECEWISE] * (not self.is_half)
        text = self.rng.choice(texts)
        template = self.rng.choice(_templates(text))
        words = compile(template, "", "eval").co_names
        b = self._partner(a) if "b" in words else a
        require(text in (ANALYTIC, COMPLEX) or not b.array.is_complex())
        # The shifts in the templates then keep poles and branch cuts away.
        require((a.array.abs() < 6).all() or template in ("a * b", "torch.tanh(a / 2)", "-a * 0.7 / 3"))
        return self._write(_filled(template, a=a, b=b), a.rank)

    def _masked(self, a):
        """Integers and booleans, as data."""
        rng, (rows, cols), tail = self.rng, a.pairs, (1,) * a.rank
        kind = rng.choice(["int8", "uint8", "int32", "int64", "bool"])
        labels = [
            f"kf.{side}({self._constant(self._numbers().integers(0, 3, (count, *tail)).astype(kind))}, {-1 - a.rank})"
            for side, count in (("rows", rows), ("cols", cols))
        ]
        i, j = (f"kf.{name}[(..., *[None] * {a.rank})]" for name in (f"row_index({rows})", f"col_index({cols})"))
        options = [
            f"torch.where({labels[0]} == {labels[1]}, {a}, {a} * {a})",
            f"{labels[0]} * {a} + {labels[1]}",
            f"({labels[0]} != {labels[1]}) * {a}",
            f"torch.where({i} != {j}, {a}, 1.5)",
            f"(({i} + 2 * {j}) % 3) * {a}",
        ]
        return self._write(rng.choice(options), a.rank)

    def _slice(self, length):
        start, stop = sorted(self.rng.choices(range(length + 1), k=2))
        if start == stop and self.rng.random() < 0.9:
            start, stop = 0, length
        return f"{start}:{stop}:{self.rng.choice([1, 1, 2, 3])}"

    def _trailing(self, a):
        rng, rank, shape, size = self.rng, a.rank, a.shape, math.prod(a.shape)
        if not rank or (rank < 3 and rng.random() < 0.1):
            b = self._write(f"{a} * {self._partner(a)}", rank)
            return self._write(rng.choice([f"torch.stack([{b}, {b} * {a}, -{b}], -1)", f"{a}[..., None]"]), rank + 1)
        require(size)
        axis, keep = -rng.randint(1, rank), rng.random() < 0.6
        after, length, reduced = ", :" * (-axis - 1), shape[axis], rank - (not keep)
        divisor = rng.choice([each for each in range(1, size + 1) if size % each == 0])
        options = [
            (f"{a}.sum({axis}, keepdims={keep}) / {length**0.5:.1f}", reduced),
            (f"{a}.mean({tuple(range(-rank, 0))})", 0),
            (f"({a} / 4 + 1).prod({axis}, keepdim={keep})", reduced),
            (f"torch.linalg.vector_norm({a} + 0.1, 2, {axis}, {keep})", reduced),
            (f"{a}[..., {self._slice(length)}{after}]", rank),
            (f"{a}[..., {rng.randrange(-length, length)}{after}]", rank - 1),
            (f"{a}[..., {rng.choices(range(length), k=3)}{after}]", rank),
            (f"{a} * torch.flip({a}, ({axis},))", rank),
            (f"torch.cat([{a}, torch.sin({a}[..., {self._slice(length)}{after}])], {axis})", rank),
            (f"{a}.reshape({(*a.array.shape[:-rank], divisor, size // divisor)})", 2),
            (f"{a}.swapaxes({axis}, -1)", rank),
            (f"({a}[..., None] * {a}[..., None, :]).sum(-2) / {shape[-1]}", rank),
        ]
        if not a.array.is_complex():
            options += [(f"kf.logsumexp({a}, {axis}, keepdims={keep})", reduced), (f"{a}.softmax({axis})", rank)]
        if not (a.array.is_complex() or self.is_half):
            options += [(f"kf.{name}({a}, {axis}, keepdims={keep})", reduced) for name in ("min", "max")]
            options += [(f"kf.one_hot({a}.argmax(-1), {shape[-1]}) * {a}", rank)]
        return self._write(*rng.choice(options))

    def _matrices(self, a):
        rng = self.rng
        require(a.rank and math.prod(a.shape))
        if a.rank == 1:
            require(a.shape[0] <= 5)
            b = self._either_points(a, a.shape)
            a = self._write(f"{a}[..., None] * {b}[..., None, :]", 2)
        *lead, height, width = a.shape
        kind = rng.choice(["@", "einsum", "trace", "inv", "det", "logdet", "solve", "cholesky"])
        if kind in ("@", "einsum"):
            b = self._either_points(a, (*self._thinned(lead), width, rng.choice([1, 2, 3, 9])))
            # Dense products take one dtype.
            require(a.array.dtype == b.array.dtype)
            product = f"{a} @ {b}" if kind == "@" else f"torch.einsum('...ab,...bc->...ca', {a}, {b})"
            return self._write(f"({product}) / {width**0.5:.1f}", a.rank)
        require(height <= 5 or (height <= 8 and rng.random() < 0.3))
        eye = np.eye(height, dtype="int32")
        if kind == "cholesky" or height != width:
            a = self._write(f"{a} @ {a}.mH / {width}", a.rank)
        # Far enough from singular. Unless it must be positive, its rows are out of order, so that pivots are needed.
        weight = math.ceil(a.array.abs().sum(-1).max().item()) + 1 if a.array.numel() else 1
        order = eye if kind == "cholesky" else self._numbers().permutation(eye)
        order[0] *= round(np.linalg.det(order))
        m = self._write(f"{a} / {weight} + {self._constant(order)}", a.rank)
        if kind == "solve":
            b = self._either_points(a, (*self._thinned(lead), height, rng.choice([1, 2, 7])))
            require(m.array.dtype == b.array.dtype)
            # torch may take a right side of fewer axes for a batch of vectors.
            require(b.array.ndim != m.array.ndim - 1)
            return self._write(f"torch.linalg.solve({m}, {b})", a.rank)
        function = {"trace": "kf.trace", "det": "kf.det", "logdet": "torch.logdet"}.get(kind, f"torch.linalg.{kind}")
        return self._write(f"{function}({m})", a.rank if kind in ("inv", "cholesky") else a.rank - 2)

    def _along_pairs(self, a):
        rng, (rows, cols), after = self.rng, a.pairs, ", :" * a.rank
        self._variable = None
        options = [f"transposed({a}, {a.rank})", f"{a}[..., {self._slice(rows)}, {self._slice(cols)}{after}]"]
        if rows == cols:
            options.append(f"transposed({a}, {a.rank}) * torch.cos({a})")
        if not (a.array.is_complex() or self.is_half):
            options.append(f"{a}.softmax({-a.rank - rng.randint(1, 2)}) * {a}")
        return self._write(rng.choice(options), a.rank)

    def _derivative(self, a):
        x = self._variable
        require(x and not (a.array.is_complex() or x.array.is_complex()) and 0 < math.prod(a.shape) <= 4)
        require(a.array.shape[: a.array.ndim - a.rank] == x.array.shape[: x.array.ndim - x.rank])
        # To kernfold, an array that is laid along the rows twice is one variable.
        require(a.rank + x.rank <= 3 and sum("(x0," in line for line in self.lines) == 1)
        require(not any(" x0" in line for line in self.lines))
        return self._write(f"jacobian({a}, {x}, {a.rank})", a.rank + x.rank)

    def _reduction(self, a):
        rng, rank, side = self.rng, a.rank, self.rng.randrange(2)
        axis, count, both = side - 2 - rank, a.pairs[side], (-2 - rank, -1 - rank)
        is_ordered = not (a.array.is_complex() or self.is_half)
        kind = rng.choice(["sum", "product", "exponential", "selection", "other"])
        if kind == "sum":
            some = tuple({axis, *rng.sample(range(-a.array.ndim, 0), 2)})
            options = [f"{a}.sum({axis})", f"{a}.sum({both})", f"{a}.sum({some})"]
            options += [f"{a}.mean({axis}, keepdims=True)"] * bool(count)
        elif kind == "product":
            if rank:
                a = self._write(f"{a}.sum({tuple(range(-rank, 0))}) / {max(math.prod(a.shape), 1) ** 0.5:.1f}", 0)
            width = rng.choice([1, 2, 3, 70])
            b = self._input((*self._batch(), *((a.pairs[1], width) if side else (width, a.pairs[0]))))
            require(self._names[b].dtype == a.array.dtype)
            left = f"{a}.softmax({side - 2})" if not a.array.is_complex() and rng.random() < 0.5 else a
            options = [f"{left} @ {b}" if side else f"{b} @ {left}"]
        elif kind == "exponential":
            require(not a.array.is_complex())
            weights = self._input((count, *(1,) * (-axis - 1)), real=True)
            mask = self._constant(self._numbers().integers(0, 3, self.inputs[weights].shape).clip(0, 1))
            require(self.data[mask].any())
            options = [f"kf.logsumexp({rng.choice([1, 20])} * {a}, {each})" for each in (axis, axis, both)]
            options += [f"kf.logsumexp({a}, {axis}, weights=abs({weights}) * {mask})"] * 2
        elif kind == "selection":
            require(is_ordered and count)
            k = min(count, rng.choice([1, 2, 5, 17, 40]))
            options = [f"kf.{name}({a}, {axis})" for name in ("min", "max")]
            options += [f"{name}({a}, {k}, {axis})[0]" for name in ("kmin", "kmax")]
            options += [f"*together({a}, {axis})", f"{a}.argmin({axis}), {a}.sum({axis})"]
        else:
            factor = f"(1 + {a} / {10 + count})"
            options = [f"dense({a})", f"{factor}.prod({axis})", f"pair_diagonal({a}, {rank})"]
            if is_ordered:
                options += [f"({factor} * ({a} < 0.9)).prod({axis})"]
                options += [f"({a} > 0.9).any({axis}), ({a} < 0.9).all({axis}), {a}.sum({axis})"]
        self.lines.append(f"result = ({rng.choice(options)},)")


def _filled(template, **values):
    return re.sub(r"\b[ab]\b", lambda match: values[match[0]].name, template)
