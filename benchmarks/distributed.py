"""Two single-thread ranks beside one process. On a GPU, the rates for a model of many GPUs, and arrays in pieces.

Exits with 1 if a result is wrong or a ratio is below its must.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from timing import hardware, median_seconds

import kernfold as kf
from kernfold.distributed._ranks import Ranks
from kernfold.distributed._shards import joined

MUST = 1.7


def scores(x, y):
    return -2 * ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)


def unsharded(block):
    return block


def product(wrap, x, y, b):
    return wrap(scores(x, y).exp()) @ b


def with_gradients(wrap, x, y, b):
    inputs = [each.detach().requires_grad_() for each in (x, y, b)]
    return torch.autograd.grad(product(wrap, *inputs).square().sum(), inputs)[1]


def nearest(wrap, x, y, b):
    return wrap(-scores(x, y)).kmin(10, 1)[0]


def nearest_of_wide(wrap, x, y, b):
    """In 24 dimensions, where nothing is pruned."""
    return nearest(wrap, *((100 * each[..., None] * torch.arange(1, 9)).sin().flatten(1) for each in (x, y)), b)


# Each with its number of points, and whether it has the must.
JOBS = {
    "Gaussian product": (product, 40_000, True),
    "with gradients": (with_gradients, 30_000, True),
    "log-sum-exp": (lambda wrap, x, y, b: wrap(scores(x, y)).logsumexp(1), 40_000, True),
    "softmax product": (lambda wrap, x, y, b: wrap(scores(x, y)).softmax(1) @ b, 30_000, True),
    "10 nearest, D = 24": (nearest_of_wide, 30_000, True),
    "10 nearest, pruned": (nearest, 200_000, False),
    "solve": (lambda wrap, x, y, b: kf.linalg.solve(wrap(scores(x, x).exp()), b, 10), 30_000, False),
    "small product": (product, 2_000, False),
}


def inputs(count, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(count, width, generator=generator).to(device) for width in (3, 3, 1)]


def together(call):
    """Until the last rank is done."""
    dist.barrier()
    start = time.perf_counter()
    result = call()
    dist.barrier()
    return time.perf_counter() - start, result


def on_two_ranks(rank, store):
    torch.set_num_threads(1)
    kf.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    is_met = True
    for name, (job, count, has_must) in JOBS.items():
        whole = inputs(count)
        shards, alone, shared = [each.chunk(2)[rank] for each in whole], [], []
        # In turns, so that both meet the same noise. The first turn compiles.
        for _ in range(8):
            alone.append(together(lambda: None if rank else job(unsharded, *whole)))  # noqa: B023
            shared.append(together(lambda: job(kf.distributed.sharded, *shards)))  # noqa: B023
        if rank == 0:
            one, two = (statistics.median(seconds for seconds, _ in each[1:]) for each in (alone, shared))
            want = alone[0][1][: count // 2]
            error = float((shared[0][1] - want).norm() / want.norm())
            is_met &= error < (1e-2 if name == "solve" else 1e-5) and (one >= MUST * two or not has_must)
            must = f" (must: {MUST})" * has_must
            print(
                f"{name}, N = {count:,}: {1e3 * one:.1f} ms, {1e3 * two:.1f} ms,",
                f"{one / two:.2f}x{must}; off by {error:.0e}",
            )
    dist.destroy_process_group()
    sys.exit(not is_met)


class OneOfMany(Ranks):
    """Rank 0 of a ring whose other ranks hold the same shard. Its messages are copied within the GPU."""

    def __init__(self, count):
        super().__init__(None)
        self.count, self._alone = count, Ranks(None)

    def gathered(self, *args):
        return [each * self.count for each in self._alone.gathered(*args)]

    def pass_on(self, outgoing, incoming):
        incoming.copy_(outgoing)
        return lambda: None

    def sharded(self, block):
        return kf.distributed.ShardedArray(*joined(block, self), self)


def model(store):
    """Times all that one rank of many would do, but for the network."""
    dist.init_process_group("nccl", store, rank=0, world_size=1)
    pinned = torch.empty(1 << 28, dtype=torch.uint8).pin_memory()
    rate = len(pinned) / median_seconds(partial(pinned.cuda().copy_, pinned, non_blocking=True), "cuda", 0.2)[0]
    print(f"The link to the host carries {rate / 1e9:.0f} GB/s.")
    for count in (1 << 20, 1 << 22):
        whole = inputs(count, "cuda")
        alone = median_seconds(partial(product, unsharded, *whole), "cuda", 0, 1)[0]
        for gpus in (8, 64):
            shards = [each[: count // gpus] for each in whole]
            compute = median_seconds(partial(product, OneOfMany(gpus).sharded, *shards), "cuda", 0.3, 3)[0]
            sent = (gpus - 1) * sum(each.nbytes for each in shards[1:])
            print(
                f"N = {count:,}, {1e3 * alone:.0f} ms on one GPU. Each of {gpus} computes for {1e3 * compute:.1f} ms",
                f"and sends {sent / 1e6:.1f} MB: {1e3 * sent / rate:.2f} ms at that rate, and hidden from",
                f"{sent / compute / 1e9:.2f} GB/s on. That is {alone / max(compute, sent / rate):.1f}x.",
            )
    dist.destroy_process_group()


def streaming():
    y = np.random.default_rng(0).random((100_000_000, 3), np.float32)
    is_right = True
    for rows in (1_000, 30_000):
        found = []
        for limit in (None, 256 << 20):
            kf.set_gpu_memory_limit(limit)
            found.append(median_seconds(lambda: scores(y[:rows], y).exp().sum(1, device="cuda"), "cuda", 0, 2))  # noqa: B023
        (whole, want), (in_pieces, got) = found
        is_right &= np.allclose(got, want, rtol=1e-5)
        print(f"{rows:,} by {len(y):,} host points: {whole:.2f} s whole, {in_pieces:.2f} s within 256 MiB")
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"], nargs="?", default="cpu")
    device = parser.parse_args().device
    print(hardware(device))
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        if device == "cuda":
            model(store)
            return int(not streaming())
        try:
            torch.multiprocessing.spawn(on_two_ranks, (store,), 2)
        except torch.multiprocessing.ProcessExitedException:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
