"""NVRTC is found under the platform's own name, and compiles with the wheels' headers. None of it needs a GPU."""

import importlib.util
import locale
import struct

import numpy as np
import pytest

import kernfold as kf
from kernfold.backends.cuda import nvrtc, paths
from kernfold.runtime import cuda_launch
from kernfold.schedule.plan import Multiprocessors, choose_plan, tensor_cores

from .dense import clouds, lazy_sqdist
from .recording import launches_of

CUDA_MACHINE = 190
WMMA = """#include <cuda/std/cstdint>
#include <mma.h>
#include "scale.cuh"
using namespace nvcuda::wmma;
__global__ void product(const half* a, const half* b, float* c, cuda::std::int64_t stride, size_t count) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> total;
    fill_fragment(total, SCALE);  // größer
    load_matrix_sync(left, a, stride);
    load_matrix_sync(right, b, stride);
    mma_sync(total, left, right, total);
    store_matrix_sync(c, total, stride, mem_row_major);
}"""

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="needs kernfold's cuda13 extra")


def is_cubin(code):
    return code[:4] == b"\x7fELF" and struct.unpack_from("<H", code, 18) == (CUDA_MACHINE,)


@pytest.mark.parametrize(
    ("reduce", "width", "instruction"),
    [
        (lambda s, v: s.exp() @ v, 3, "ex2.approx"),
        (lambda s, v: s.kmin(5, 1), 3, "long long"),
        (lambda s, v: s.softmax(1) @ v, 32, "wgmma."),
    ],
    ids=["product", "kmin", "tensor cores"],
)
def test_our_own_kernels(reduce, width, instruction):
    x, y = clouds(5, 6, width, np.float32)
    (launch,) = launches_of(lambda: reduce(-lazy_sqdist(x, y), y))
    sizes = launch.problem, launch.extent._replace(rows=10**5, cols=10**5), Multiprocessors(132, 90)
    plan = tensor_cores.dense_plan(*sizes, False) if instruction == "wgmma." else choose_plan(*sizes)
    source = cuda_launch.generate(launch.problem, plan.schedule)[1]
    assert instruction in source and is_cubin(nvrtc.compile_cubin(source, 90))


@pytest.mark.parametrize("name", ["José's kernels", "ядра 数据"], ids=["accents", "other scripts"])
def test_a_hand_written_kernel_with_nvidias_headers_and_its_own(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    (folder / "scale.cuh").write_text("#define SCALE 2.0f  // é\n", "utf-8", newline="\r\n")
    (folder / "product.cu").write_text(WMMA, "utf-8-sig", newline="\r\n")
    module = kf.inline.cuda(folder / "product.cu", arch="sm_90")
    assert is_cubin(module.product.cubin)
    dtypes = [each.layout.dtypes[0] for each in module.product._signature.parameters]
    assert dtypes == ["float16", "float16", "float32", "int64", "uint64"]


def test_a_header_by_its_whole_path(tmp_path):
    (header := tmp_path / "größe 数据.h").write_text("#define NAME found", "ascii")
    assert list(kf.inline.cuda(f'#include "{header}"\n__global__ void NAME() {{}}', arch="sm_90")) == ["found"]


@pytest.mark.parametrize("fault", ['asm("nonsense;");', "nonsense;"], ids=["of the assembler", "of the compiler"])
def test_an_error_names_its_file_and_line(fault, tmp_path):
    (path := tmp_path / "déjà 数据.cu").write_text(f"__global__ void f() {{\n    {fault}\n}}", "utf-8")
    with pytest.raises(kf.inline.CompileError) as raised:
        kf.inline.cuda(path, arch="sm_90")
    assert f"{path}(2): error" in str(raised.value)


@pytest.mark.skipif(locale.getencoding() != "cp1252", reason="needs Windows, with a Western code page")
def test_a_volume_without_short_names(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_converted", lambda function, path: path)
    for name in ("é", "\N{SNOWMAN}"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "scale.cuh").write_text("#define SCALE 2.0f", "ascii")
    assert is_cubin(kf.inline.cuda(WMMA, arch="sm_90", include_dirs=[tmp_path / "é"]).product.cubin)
    with pytest.raises(ValueError, match="Move it to a path in ASCII"):
        kf.inline.cuda(WMMA, arch="sm_90", include_dirs=[tmp_path / "\N{SNOWMAN}"])
