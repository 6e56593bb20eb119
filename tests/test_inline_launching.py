"""The arguments and sizes of a launch. Without a GPU, a stand-in receives them."""

import ctypes
import math
import re
import struct
import threading

import inline_card
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kernfold as kf

pytest.importorskip("cuda.bindings")


@pytest.fixture
def module(card):
    return inline_card.module(card)


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def echoed(module, card, kind, value, size=8):
    """The bytes that a kernel receives for a parameter of that type."""
    out = torch.zeros(size, dtype=torch.uint8, device=card)
    module.echo[kind](value, out, size, grid=1, block=1)
    return bytes(out.tolist())


class Mixed(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("weight", ctypes.c_double))


def test_a_product(module, card):
    x, y, out = torch.randn(3, 1000, device=card).unbind()
    module.product(x, torch.nn.Parameter(y), out, 2, 1000, grid=4, block=256)
    assert torch.equal(out, 2 * x * y)
    module.product(x, None, out, np.float32(0.5), np.int64(1000), grid=np.int32(4), block=[256])
    assert torch.equal(out, 0.5 * x)


@pytest.mark.parametrize(
    ("kind", "code", "values"),
    [
        ("signed char", "b", [-128, 127]),
        ("uint8_t", "B", [0, 255, True]),
        ("short", "h", [-(2**15), np.int64(7)]),
        ("int", "i", [-(2**31), 2**31 - 1]),
        ("unsigned", "I", [2**32 - 1]),
        ("int64_t", "q", [-(2**63), 2**63 - 1]),
        ("size_t", "Q", [2**64 - 1, np.uint64(2**63)]),
        ("bool", "?", [True, False, np.True_, 1]),
        ("Mode", "h", [-1, 7]),
        ("float", "f", [0.1, 3, -math.inf, np.float64(1e-40)]),
        ("double", "d", [0.1, 2**60, -0.0]),
        ("__half", "e", [0.1, 65504]),
        ("float3", "3f", [(1, 2.5, -3)]),
        ("int2", "2i", [[-1, 2]]),
        ("__half2", "2e", [(0.5, 3)]),
    ],
)
def test_numbers_arrive_as_the_type_of_their_parameter(module, card, kind, code, values):
    for value in values:
        want = struct.pack(code, *(value if isinstance(value, tuple | list) else [value]))
        assert echoed(module, card, kind, value, len(want)) == want


def test_bfloat16_is_rounded_once_to_even(module, card):
    values = [0.1, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.38e38, 1e-40, -1e-45, math.inf]
    want = torch.tensor(values).bfloat16().view(torch.uint8).reshape(-1, 2).tolist()
    assert [[*echoed(module, card, "__nv_bfloat16", value, 2)] for value in values] == want
    assert echoed(module, card, "__nv_bfloat16", 1 + 2**-8 + 2**-40, 2) == b"\x81\x3f"


def test_structures_and_complex_numbers(module, card):
    assert echoed(module, card, "double2", 1 - 2j, 16) == struct.pack("2d", 1, -2)
    for value in (Mixed(3, 0.25), struct.pack("id", 3, 0.25)):
        assert struct.unpack("id", echoed(module, card, "Mixed", value, 16)) == (3, 0.25)


@pytest.mark.parametrize(
    ("kind", "value", "error", "message"),
    [
        ("int", 2**31, ValueError, "takes values from -2147483648 to 2147483647, not 2147483648"),
        ("int", -(2**31) - 1, ValueError, "takes values from"),
        ("unsigned", -1, ValueError, "takes values from 0 to"),
        ("uint8_t", np.int64(256), ValueError, "takes values from 0 to 255"),
        ("int64_t", 2**63, ValueError, "takes values from"),
        ("bool", 2, ValueError, "takes values from 0 to 1"),
        ("int", 2.0, TypeError, "takes an integer, not float"),
        ("int", None, TypeError, "takes an integer, not NoneType"),
        ("int", torch.tensor(2), TypeError, "takes an integer, not torch.Tensor"),
        ("float", "1", TypeError, "takes a real number, not str"),
        ("float", 1j, TypeError, "takes a real number, not complex"),
        ("float", torch.tensor(2.0), TypeError, "takes a real number, not torch.Tensor"),
        ("float", 1e39, ValueError, "cannot hold 1e+39"),
        ("double", 10**400, ValueError, "cannot hold"),
        ("__half", 70000, ValueError, "cannot hold 70000"),
        ("__nv_bfloat16", 3.4e38, ValueError, "cannot hold"),
        ("float3", (1, 2), ValueError, "takes 3 numbers, not 2"),
        ("float3", 1.0, TypeError, "takes a tuple of 3 numbers, not float"),
        ("int2", (1, 0.5), TypeError, "takes an integer, not float"),
        ("Mixed", (1, 2.0), TypeError, "takes bytes or a ctypes.Structure, not tuple"),
        ("Mixed", b"1234", ValueError, "takes 16 bytes, not 4"),
        ("float*", 1234, TypeError, "takes a torch or CuPy array on the GPU, not int"),
        ("float*", np.zeros(3, "float32"), TypeError, "takes a torch or CuPy array on the GPU, not numpy.ndarray"),
    ],
)
def test_a_wrong_number_names_its_parameter(module, card, kind, value, error, message):
    with pytest.raises(error, match=rf"^echo<.*>: parameter value \(.*\) {re.escape(message)}"):
        echoed(module, card, kind, value)


@pytest.mark.parametrize(
    ("kind", "taken", "refused"),
    [
        ("float*", "float32", "float64 int32 complex64"),
        ("const double*", "float64", "int64"),
        ("__half*", "float16", "bfloat16 int16"),
        ("__nv_bfloat162*", "bfloat16", "float16"),
        ("__nv_fp8_e4m3*", "float8_e4m3fn", "float8_e5m2 uint8"),
        ("int*", "int32", "uint32 int64"),
        ("int64_t*", "int64", "int32"),
        ("bool*", "bool", "uint8"),
        ("char*", "int8 uint8", "bool"),
        ("float2*", "float32 complex64", "float64"),
        ("uint4*", "uint32", "float16"),
        ("float**", "int64 uint64", "float32"),
        ("void*", "float32 bool complex128", ""),
    ],
)
def test_a_pointer_takes_arrays_of_its_element_type(module, card, kind, taken, refused):
    for name in taken.split():
        array = torch.empty(12, dtype=getattr(torch, name), device=card)[4:]
        assert echoed(module, card, kind, array) == struct.pack("Q", array.data_ptr())
    for name in refused.split():
        with pytest.raises(
            TypeError, match=rf"parameter value .* takes an array of {taken.split()[0]}.*, not {name}\."
        ):
            echoed(module, card, kind, torch.empty(8, dtype=getattr(torch, name), device=card))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x[::2], "is not contiguous"),
        (lambda x: x.view(4, 4).T, "is not contiguous"),
        (lambda x: x[:1].expand(16), "is not contiguous"),
        (torch._neg_view, "is a negated or conjugated view"),
        (lambda x: torch.view_as_complex(x.view(8, 2)).conj(), "is a negated or conjugated view"),
        (lambda x: x.to_sparse(), "has no plain memory"),
        (lambda x: x.view(4, 4).to_sparse_csr(), "has no plain memory"),
        (lambda x: torch.nested.nested_tensor([x, x[:4]]), "has no plain memory"),
        (lambda x: x[1:5], "must start at a multiple of 16 bytes"),
        (lambda x: x[:6], "has 24 bytes, which is not a whole number of its elements of 16"),
    ],
)
def test_a_wrong_layout_names_its_parameter(module, card, make, message):
    with pytest.raises(ValueError, match=rf"parameter value \(float4\*\) {message}"):
        echoed(module, card, "float4*", make(torch.ones(16, device=card)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_arrays_must_be_on_the_gpu(device):
    kernel = kf.inline.cuda("__global__ void f(int n, float*) {}", arch="sm_90").f
    with pytest.raises(ValueError, match=rf"f: parameter 2 \(float\*\) is on the device {device}. Move it"):
        kernel(1, torch.ones(2, device=device), grid=1, block=1)


def test_arrays_must_share_a_gpu():
    def on(gpu):
        return torch.ones(2).as_subclass(type("OnGpu", (torch.Tensor,), {"is_cuda": True, "get_device": lambda _: gpu}))

    kernel = kf.inline.cuda("__global__ void f(float* a, float* b) {}", arch="sm_90").f
    with pytest.raises(ValueError, match=r"parameter b .* is on cuda:1, and the arrays before it are on cuda:0"):
        kernel(on(0), on(1), grid=1, block=1)


def test_the_count_of_arguments(module, card):
    x = torch.ones(4, device=card)
    with pytest.raises(TypeError, match=r"takes 5 argument\(s\), not 3: parameter scale \(float\) has none"):
        module.product(x, x, x, grid=1, block=1)
    with pytest.raises(TypeError, match=r"product\(const float\* x, .*, int n\) takes 5 argument\(s\), not 6"):
        module.product(x, x, x, 1, 1, 1, grid=1, block=1)


@pytest.mark.parametrize(
    ("sizes", "want"),
    [
        ({"grid": 3, "block": 512}, [3, 1, 1, 512, 1, 1, 0]),
        ({"grid": (2, 3), "block": (4, 5, 6), "shared": 16}, [2, 3, 1, 4, 5, 6, 16]),
        ({"grid": [1, 2, 7], "block": (8,), "shared": np.int64(60_000)}, [1, 2, 7, 8, 1, 1, 60_000]),
        ({"grid": 0, "block": 32}, [0] * 7),
        ({"grid": (4, 0), "block": 32}, [0] * 7),
    ],
)
def test_the_sizes_of_a_launch(module, card, sizes, want):
    out = torch.zeros(7, dtype=torch.int32, device=card)
    module.sizes(out.view(torch.uint32), **sizes)
    assert out.tolist() == want


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ({"grid": 1.5}, TypeError, "grid must be an integer or a tuple"),
        ({"grid": (1, 1, 1, 1)}, TypeError, "grid must be an integer or a tuple"),
        ({"grid": -1}, ValueError, "grid must lie between"),
        ({"grid": 2**31}, ValueError, "grid must lie between"),
        ({"grid": (1, 65536)}, ValueError, "grid must lie between"),
        ({"block": (1, 1, 65)}, ValueError, "block must lie between"),
        ({"block": 0}, ValueError, "from 1 to 512 threads"),
        ({"block": (32, 17)}, ValueError, "from 1 to 512 threads"),
        ({"shared": 1 << 20}, ValueError, "shared must be from 0 to"),
        ({"shared": -1}, ValueError, "shared must be from 0 to"),
        ({"shared": 1.0}, TypeError, "shared must be a number of bytes"),
    ],
)
def test_wrong_sizes(module, card, sizes, error, message):
    with pytest.raises(error, match=message):
        module.sizes(torch.empty(7, dtype=torch.uint32, device=card), **{"grid": 1, "block": 1, **sizes})


def test_overloads_are_chosen_by_their_arguments(card):
    body = "(T value, void* out, int bytes) { memcpy(out, &value, bytes); }"
    source = "".join(f"__global__ void echo{body.replace('T', kind)}" for kind in ("float*", "int*", "float", "double"))
    module, out = kf.inline.cuda(source, arch="sm_90"), torch.zeros(1, dtype=torch.int64, device=card)
    for array in (torch.ones(2, device=card), torch.ones(2, dtype=torch.int32, device=card)):
        module.echo(array, out, 8, grid=1, block=1)
        assert out.item() == array.data_ptr()
    with pytest.raises(TypeError, match=r"No kernel named echo takes(.*\n)+.*parameter value \(int\*\) takes an array"):
        module.echo(out, out, 8, grid=1, block=1)
    with pytest.raises(TypeError, match="Several kernels named echo") as raised:
        module.echo(0.5, out, 8, grid=1, block=1)
    module[re.search(r"module\['(echo\(double.*?)'\]", str(raised.value))[1]](0.5, out, 8, grid=1, block=1)
    assert out.view(torch.float64).item() == 0.5


def test_a_module_for_another_card_is_compiled_for_the_one_in_use(card):
    out = torch.zeros(7, dtype=torch.int32, device=card)
    kf.inline.cuda(inline_card.SOURCE, arch="sm_120").sizes(out.view(torch.uint32), grid=2, block=3)
    assert out.tolist() == [2, 1, 1, 3, 1, 1, 0]
    varying = "#if __CUDA_ARCH__ == 1210\n#define T int\n#else\n#define T float\n#endif\n"
    with pytest.raises(ValueError, match="compiled for sm_121, and is missing or different on"):
        kf.inline.cuda(varying + 'extern "C" __global__ void f(T* x) {}', arch="sm_121").f(out, grid=1, block=1)


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_is_not_allowed_to_miss_a_launch(module, card):
    def double(x):
        out = torch.empty_like(x)
        module.product(x, None, out, 2, 4, grid=1, block=4)
        return out

    x = torch.arange(4.0, device=card)
    for trace in (lambda: make_fx(double)(x), lambda: torch.jit.trace(double, x)):
        with pytest.raises(RuntimeError, match=r"out of its trace. Register it with kf\.inline\.torch_op"):
            trace()
    with pytest.raises(ValueError, match=r"parameter x .* kf\.inline\.torch_op"):
        torch.func.grad(lambda x: double(x).sum())(x)
    compiled = torch.compile(lambda x: double(x + 1) + 1, backend="aot_eager")
    assert compiled(x).tolist() == [3, 5, 7, 9] and compiled(2 * x).tolist() == [3, 7, 11, 15]


def test_threads_share_a_kernel(module, card):
    outs = torch.zeros(8, 200, device=card)

    def work(k):
        x = torch.ones(1, device=card)
        for at in range(200):
            module.product(x, None, outs[k, at:], 200 * k + at, 1, grid=1, block=1)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert outs.flatten().tolist() == [*range(1600)]


def test_shared_memory_up_to_the_limit_of_the_card(gpu):
    module = kf.inline.cuda(
        """
        __global__ void reverse(int* x, int n) {
            extern __shared__ int copy[];
            __shared__ int offset[256];
            offset[threadIdx.x] = 1;
            for (int i = threadIdx.x; i < n; i += blockDim.x) copy[i] = x[i];
            __syncthreads();
            for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = copy[n - 1 - i] + offset[255 - threadIdx.x];
        }
        """
    )
    most = torch.cuda.get_device_properties(gpu).shared_memory_per_block_optin - 1024
    x = torch.arange(most // 4, dtype=torch.int32, device=gpu)
    want = x.flip(0) + 1
    module.reverse(x, len(x), grid=1, block=256, shared=most)
    assert most > 48 << 10 and torch.equal(x, want)
    with pytest.raises(ValueError, match=f"shared must be from 0 to {most:,} bytes"):
        module.reverse(x, len(x), grid=1, block=256, shared=most + 1)


def test_kernels_of_any_linkage_run_and_share_the_variables_of_their_module(gpu):
    source = """
        __device__ int total;
        static __global__ void one() { total += 1; }
        namespace { __global__ void ten() { total += 10; } }
        namespace a { template <int N> __global__ void more() { total += N; } }
        extern "C" __global__ void read(int* out) { *out = total; }
    """
    out = torch.zeros(2, dtype=torch.int32, device=gpu)
    module, other = (kf.inline.cuda(source, templates=["a::more<100>"]) for _ in range(2))
    for kernel in (module.one, module.ten, module.more[100], module["a::more<100>"]):
        kernel(grid=1, block=1)
    module.read(out, grid=1, block=1)
    other.read(out[1:], grid=1, block=1)
    assert out.tolist() == [211, 0]
    assert module.read.arch == "sm_{}{}".format(*torch.cuda.get_device_capability())


def test_launches_follow_torchs_stream_and_its_graphs(gpu):
    module, side = inline_card.module(gpu), torch.cuda.Stream()
    x, out = torch.zeros(2, 32, device=gpu).unbind()
    module.product(x, None, out, 2, 32, grid=1, block=32)
    torch.cuda._sleep(1), x.fill_(0), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        x.fill_(3)
        module.product(x, None, out, 2, 32, grid=1, block=32)
        assert not side.query()
    torch.cuda.synchronize()
    assert out.tolist() == [6] * 32
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module.product(x, x, out, 1, 32, grid=1, block=32)
    x.fill_(5)
    graph.replay()
    assert out.tolist() == [25] * 32


def test_cupy_arrays_on_cupys_stream(cupy):
    module, side = inline_card.module("cuda"), cupy.cuda.Stream(non_blocking=True)
    x, out, y = cupy.arange(32, dtype="float32"), cupy.zeros(32, "float32"), torch.full((32,), 3.0, device="cuda")
    module.product(x, y, out, 1, 32, grid=1, block=32)
    assert out.tolist() == [3 * k for k in range(32)]
    with side:
        with pytest.raises(ValueError, match=r"parameter y .* another framework .* on another stream"):
            module.product(x, y, out, 1, 32, grid=1, block=32)
        side.begin_capture()
        module.product(x, x, out, 1, 32, grid=1, block=32)
        graph = side.end_capture()
        assert out[2] == 6
        graph.launch()
        assert out.tolist() == [k * k for k in range(32)]
    with pytest.raises(ValueError, match=r"parameter x .* is not contiguous"):
        module.product(x[::2], None, out, 1, 16, grid=1, block=32)
    with pytest.raises(TypeError, match=r"parameter out .* takes an array of float32, not float64"):
        module.product(x, None, cupy.zeros(32), 1, 32, grid=1, block=32)


def test_cupy_records(cupy):
    source = (
        "struct Item { int n; double w; }; __global__ void f(const Item* in, double* out) { *out = in[1].n * in[1].w; }"
    )
    kernel, out = kf.inline.cuda(source).f, cupy.zeros(1)
    items = np.array([(0, 0), (3, 0.5)], np.dtype([("n", "i4"), ("w", "f8")], align=True))
    raw = cupy.asarray(items.view("uint8"))
    for array in (raw, raw.view(items.dtype)):
        out[0] = 0
        kernel(array, out, grid=1, block=1)
        assert out[0] == 1.5
    with pytest.raises(TypeError, match="records of 16 bytes, not float64"):
        kernel(out, out, grid=1, block=1)
