"""Hand-written kernels: the first result beside load_inline, a launch, and a convolution beside cuDNN.

It needs a GPU, and load_inline needs nvcc and ninja. Exits with 1 if a figure misses its must.
"""

import argparse
import ctypes
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from timing import hardware

import kernfold as kf

ADD = """
__global__ void add(const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i];
}
"""
LAUNCHER = 'extern "C" void launch(float* x, float* y, float* out, int n) { add<<<4, 256>>>(x, y, out, n); }'
# The input, the filters, the stride and the padding. The first has a must.
CONVOLUTIONS = [
    ((100, 3, 224, 224), (96, 3, 11, 11), 4, 2),
    ((100, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    ((100, 128, 28, 28), (128, 128, 3, 3), 1, 1),
]


def by_kernfold(x, y, out):
    kf.inline.cuda(ADD).add(x, y, out, len(x), grid=4, block=256)


def by_load_inline(x, y, out):
    """At its fastest: no header of torch or Python, one architecture, and raw pointers through ctypes."""
    options = {"no_implicit_headers": True, "is_python_module": False, "extra_ldflags": ["-Wl,--as-needed"]}
    path = torch.utils.cpp_extension.load_inline("add", "", ADD + LAUNCHER, **options)
    ctypes.CDLL(path).launch(*(ctypes.c_void_p(each.data_ptr()) for each in (x, y, out)), len(x))


def first_result(way):
    """In this process, whose imports and CUDA context are not timed. kernfold's own lazy imports are."""
    if way == "load_inline":
        importlib.import_module("torch.utils.cpp_extension")
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    x, y, out = torch.randn(3, 1024, device="cuda").unbind()
    want = (x + y).cpu()
    start = time.perf_counter()
    globals()[f"by_{way}"](x, y, out)
    got = out.cpu()
    print(time.perf_counter() - start)
    assert torch.equal(got, want)


def in_a_new_process(way):
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("KERNFOLD_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"), empty)
        return float(subprocess.check_output([sys.executable, __file__, "--child", way], env=os.environ | caches))


def first_results():
    runs = [[in_a_new_process(way) for way in ("kernfold", "load_inline")] for _ in range(5)]
    (ours, most), (peer, _) = ((statistics.median(each), max(each)) for each in zip(*runs, strict=True))
    print(f"First result: {ours:.3f} s, at most {most:.3f} (must: 0.3).", end=" ")
    print(f"load_inline: {peer:.2f} s, {peer / ours:.1f}x (must: 5)")
    return ours < 0.3 and peer >= 5 * ours


def seconds_each(call, count):
    """The median over runs of so many calls, which end with one wait for the GPU."""
    times = []
    for _ in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:])


def launches():
    module, (x, y, out) = kf.inline.cuda(ADD), torch.randn(3, 1024, device="cuda").unbind()
    calls = {
        "kf.inline, torch tensors": lambda: module.add(x, y, out, 1024, grid=4, block=256),
        "torch.add": lambda: torch.add(x, y, out=out),
        "as an operator, with its allocation": partial(importlib.import_module("inline_add").add, x, y),
    }
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        a, b, c = map(cupy.asarray, (x, y, out))
        raw = cupy.RawKernel('extern "C"' + ADD, "add")
        calls["kf.inline, CuPy arrays"] = lambda: module.add(a, b, c, 1024, grid=4, block=256)
        calls["cupy.RawKernel, which checks nothing"] = lambda: raw((4,), (256,), (a, b, c, 1024))
    times = {name: 1e6 * seconds_each(call, 2000) for name, call in calls.items()}
    for name, each in times.items():
        print(f"Launch, {name}: {each:.1f} us{' (must: 20)' * name.startswith('kf.')}")
    return all(each < 20 for name, each in times.items() if name.startswith("kf."))


def cudnn_seconds(x, weight, bias, **geometry):
    """In each layout, after its own search. torch adds a bias in a second pass, so the peer is also timed without."""
    found = {}
    for name, layout in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
        own = [each.contiguous(memory_format=layout) for each in (x, weight)]
        for label, more in ((name, bias), (f"{name} without bias", None)):
            found[label] = seconds_each(partial(torch.nn.functional.conv2d, *own, more, **geometry), 20)
    return found


def convolutions():
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 0
    conv2d, is_met = importlib.import_module("inline_conv2d").conv2d, True
    for image, filters, stride, padding in CONVOLUTIONS:
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            operands = [torch.randn(shape, device="cuda").to(dtype) for shape in (image, filters, filters[:1])]
            geometry = {"stride": stride, "padding": padding}
            want = torch.nn.functional.conv2d(*(each.double() for each in operands), **geometry)
            errors = [(each(*operands, **geometry) - want).norm() / want.norm() for each in (conv2d, torch.conv2d)]
            ours, peers = seconds_each(partial(conv2d, *operands, **geometry), 20), cudnn_seconds(*operands, **geometry)
            ratio, has_must = ours / min(peers.values()), filters == CONVOLUTIONS[0][1]
            is_met &= errors[0] < 1.5 * errors[1] and (ratio <= 2 or not has_must)
            print(
                f"{image} by {filters}, {dtype}: {1e3 * ours:.3f} ms,",
                f"{ratio:.2f} of cuDNN's best{' (must: 2)' * has_must};",
                *(f"{name} {1e3 * each:.3f}," for name, each in peers.items()),
                "errors {:.1e} and cuDNN's {:.1e}".format(*errors),
            )
    return is_met


def main():
    parts = {"first": first_results, "launch": launches, "conv": convolutions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    if arguments.child:
        return first_result(arguments.child)
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    print(f"{hardware('cuda')}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    return int(not all([parts[name]() for name in arguments.only]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
