"""One Gaussian product from eager torch, torch.compile, TorchScript, JAX and CuPy. Exits with 1 if JAX is too slow."""

import argparse
import importlib.util
import os
import sys

import numpy as np
import torch
from timing import hardware, in_turns, median_seconds

import kernfold as kf

# JAX may take this many times as long as eager torch, at the largest size.
LIMIT = 1.15
SIZES = {"cpu": [100, 20_480], "cuda": [1000, 102_400]}


def product(x, y, b):
    return (-((kf.rows(x) - kf.cols(y)) ** 2).sum(-1) / (2 * 0.5**2)).exp() @ b


def torch_calls(tensors):
    def with_gradients(function):
        own = [each.clone().requires_grad_() for each in tensors]
        return lambda: torch.autograd.grad(function(*own).sum(), own)[0]

    torch._dynamo.reset()
    functions = {
        "torch": product,
        "torch.compile": torch.compile(product, fullgraph=True),
        "TorchScript": torch.jit.script(kf.torch.freeze(product)),
    }
    return {name: (lambda f=f: f(*tensors), with_gradients(f)) for name, f in functions.items()}


def jax_calls(arrays, device):
    import jax

    own = jax.device_put(arrays, jax.devices(device)[0])
    gradients = jax.value_and_grad(lambda *own: product(*own).sum(), (0, 1, 2))

    def calls(forward, backward):
        return lambda: forward(*own).block_until_ready(), lambda: jax.block_until_ready(backward(*own))[1][0]

    return {"JAX, jit": calls(jax.jit(product), jax.jit(gradients)), "JAX, eager": calls(product, gradients)}


def cupy_calls(arrays):
    import cupy

    own = [*map(cupy.asarray, arrays)]
    return {"CuPy": (lambda: product(*own), None)}


def references(arrays):
    """The first rows of the product and of its gradient in x."""
    x, y, b = (torch.tensor(each, dtype=torch.float64) for each in arrays)
    x = x[:20].requires_grad_()
    values = (-((x[:, None] - y) ** 2).sum(-1) / 0.5).exp() @ b
    return values.detach().numpy(), torch.autograd.grad(values.sum(), x)[0].numpy()


def jax_over_torch(arrays, device, calls):
    """In turns, so that both meet the same machine. Each waits in its own way, after so many calls."""
    import jax

    tensors = [torch.tensor(each, device=device) for each in arrays]
    own = jax.device_put(arrays, jax.devices(device)[0])
    function = jax.jit(product)

    def from_torch():
        return [product(*tensors) for _ in range(calls)]

    def from_jax():
        results = [function(*own) for _ in range(calls)]
        return results[-1].block_until_ready()

    by_torch, by_jax = in_turns([(from_torch, device), (from_jax, None)], 5, 0.3)
    return by_jax / by_torch


def points(size):
    rng = np.random.default_rng(0)
    return [rng.random((size, width), np.float32) for width in (3, 3, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=SIZES)
    device = parser.parse_args().device
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    largest = points(SIZES[device][-1])
    single, queued = (jax_over_torch(largest, device, calls) for calls in (1, 10))
    print(f"{hardware(device)}\n\n| N | from | product, ms | with gradients, ms |\n|--:|---|--:|--:|")
    for size in SIZES[device]:
        arrays = points(size)
        calls = jax_calls(arrays, device) | torch_calls([torch.tensor(each, device=device) for each in arrays])
        if device == "cuda" and importlib.util.find_spec("cupy"):
            calls |= cupy_calls(arrays)
        for name, both in calls.items():
            cells = []
            for call, want in zip(filter(None, both), references(arrays), strict=False):
                seconds, got = median_seconds(call, None if "JAX" in name else device, 0.5)
                np.testing.assert_allclose(got[:20].tolist(), want, atol=1e-5 * abs(want).max())
                cells.append(f"{1e3 * seconds:.3g}")
            print(f"| {size:,} | {name} | {' | '.join([*cells, ''][:2])} |")
    later = jax_over_torch(largest, device, 1)
    print(
        f"\nAt N = {len(largest[0]):,}, a call from JAX takes {single:.3f} times as long as one from torch at the "
        f"start, and {later:.3f} times after this table (limit {LIMIT}). Ten in a row take {queued:.3f} times as long."
    )
    sys.exit(max(single, later) > LIMIT)


if __name__ == "__main__":
    main()
