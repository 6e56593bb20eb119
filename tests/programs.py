"""One small program for each operation. Each runs unchanged on lazy arrays and on dense tensors in (0, 1)."""

import torch

ELEMENTWISE = {
    "add": lambda x, y: x + y + 2,
    "sub": lambda x, y: 1.5 - (x - y),
    "mul": lambda x, y: 3 * x * y,
    "div": lambda x, y: x / (y + 1) + 2 / (x + y) + (x - y) / 3,
    "neg": lambda x, y: -(x * y),
    "abs": lambda x, y: abs(x - y),
    "fixed_power": lambda x, y: (x - y) ** 3 + (x + y + 1) ** -2 + (x + y) ** 1.5 + (x + y) ** -0.5 + (x * y) ** 0,
    "pow": lambda x, y: (x + 0.5) ** y + (x + y) ** 0.3 + 2 ** (x * y),
    "sqrt": lambda x, y: (x + y).sqrt() + (x + y) ** 0.5,
    "exp": lambda x, y: (-(x - y) / 0.7).exp(),
    "log": lambda x, y: (x + y).log(),
    "sin": lambda x, y: (7 * x - y).sin(),
    "cos": lambda x, y: (7 * x * y).cos(),
    "lt": lambda x, y: (x < y) * x + (x > 0.5) * y,
    "le": lambda x, y: (x <= y) * x + (x >= x) * y,
    "eq": lambda x, y: ((x < y) == (x < 0.5)) * x * y,
    "ne": lambda x, y: (x != y) * x * y,
    "and": lambda x, y: ((x < y) & (y < 0.8)) * x * y,
    "or": lambda x, y: ((x < y) | (y < 0.2)) * x * y,
    "xor": lambda x, y: ((x < y) ^ (y < 0.5)) * x * y,
    "not": lambda x, y: ~(x < y) * x * y,
    "where": lambda x, y: torch.where(x < y, x * y, (x - y).exp()),
}
