"""Small programs that between them use every operation. Each runs on lazy arrays and dense tensors in (0, 1)."""

import torch
import torch.nn.functional as F  # noqa: N812


def _whole(x):
    return x.long() if torch.is_tensor(x) else x.astype("int64")


def _on_integers(a, b):
    return (a << b) + (a >> b) + ((a & b) | ~b) + (a ^ b) + a // (b + 1) + -a % (b + 1) + b**b


ELEMENTWISE = {
    "arithmetic": lambda x, y: (x + y + 2) * (1.5 - (x - y)) + -(3 * x * y) + abs(x - y),
    "div": lambda x, y: x / (y + 1) + 2 / (x + y) + (x - y) / 3,
    "fixed_power": lambda x, y: (x - y) ** 3 + (x + y + 1) ** -2 + (x + y) ** 1.5 + (x + y) ** -0.5 + (x * y) ** 0,
    "pow": lambda x, y: (x + 0.5) ** y + (x + y) ** 0.3 + 2 ** (x * y),
    "roots": lambda x, y: (x + y).sqrt() + (x + y) ** 0.5 + (x + y).rsqrt() + torch.hypot(x - y, y),
    "exponentials": lambda x, y: (-(x - y) / 0.7).exp() + (x * y).exp2() + (x - y).expm1(),
    "logarithms": lambda x, y: (x + y).log() + (x + y).log2() + (x + y).log10() + (x * y).log1p(),
    "circular": lambda x, y: (7 * x - y).sin() + (7 * x * y).cos() + (x - y).tan(),
    "inverse circular": lambda x, y: (x * y).asin() + ((x - y) / 2).acos() + (x - y).atan() + (x - y).atan2(y + 1),
    "hyperbolic": lambda x, y: (x - y).sinh() + (x + y).cosh() + (3 * x - y).tanh(),
    "inverse hyperbolic": lambda x, y: (x - y).asinh() + (x + y + 1.5).acosh() + (x * y / 2).atanh(),
    "logistic": lambda x, y: (x - y).sigmoid() + F.softplus(x - y, 2) + x.logaddexp(y) + x.xlogy(x + y),
    "special": lambda x, y: (x - y).erf() + (x + y).erfc() + (x + y + 1).lgamma() + (3 * x - y).sinc(),
    "rounding": lambda x, y: y * sum(f(5 * x - 3 * y) for f in (torch.floor, torch.ceil, torch.trunc, torch.round)),
    "remainders": lambda x, y: (5 * x - 2) % (y + 0.2) + _whole(5 * x // (y + 0.2)) * y,
    "signs": lambda x, y: (x - y).sign() * y + x.copysign(y - x) + (x.nextafter(y) > x) * y,
    "choices": lambda x, y: x.maximum(y) * x.minimum(y) + (x - y).relu() ** 2 + (x * y).clip(x / 3, y / 2 + 0.2),
    "comparisons": lambda x, y: (x < y) * x + (x >= x) * (x <= y) * y + ((x < y) == (x < 0.5)) * (x != y) * x * y,
    "logic": lambda x, y: (((x < y) & (y < 0.8)) | (y < 0.2)) * x + (~(x < y) ^ (y < 0.5)) * x * y,
    "integers": lambda x, y: _on_integers(_whole(9 * x), _whole(4 * y)) * x * y / 100,
    "where": lambda x, y: torch.where(x < y, x * y, (x - y).exp()),
}
