"""What kf.inline finds in a source, what it says of a bad one, and when it compiles again. None of it needs a GPU."""

import copy
import logging
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_python

import kernfold as kf
from kernfold.backends.cuda import headers, nvrtc

pytest.importorskip("cuda.bindings")

FILL = "__global__ void fill(float* out) { *out = VALUE; }"
WMMA = """#include <cuda_bf16.h>
#include <mma.h>
__global__ void load(const __nv_bfloat16* in, __nv_bfloat16* out) {
    nvcuda::wmma::fragment<nvcuda::wmma::matrix_a, 16, 16, 16, __nv_bfloat16, nvcuda::wmma::row_major> tile;
    nvcuda::wmma::load_matrix_sync(tile, in, 16);
    *out = tile.x[0];
}"""


def build(source, arch="sm_90", **options):
    return kf.inline.cuda(source, arch=arch, **options)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The targets of the cubins that are compiled, starting from an empty cache."""
    seen, compile_program = [], nvrtc.compile_program

    def recording(source, target, *more):
        seen.extend([target] * target.startswith("sm_"))
        return compile_program(source, target, *more)

    monkeypatch.setattr(nvrtc, "compile_program", recording)
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return seen


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_every_kernel_is_found_with_the_signature_that_the_compiler_saw(arch):
    module = build(
        """
        typedef double real;
        #define MAKE(name, T) __global__ void name##_of(T* values, T factor) { *values *= factor; }
        MAKE(twice, short)
        extern "C" { __global__ void plain(const real* __restrict__ x, unsigned n = 3) {} }
        static __global__ void __launch_bounds__(64) hidden(bool, float4 /* a, b */ v) {}
        namespace outer::inner { __global__ void nested(void** pointers) {} }
        namespace { __global__ void unnamed() {} }
        // __global__ void comment(int x) {}
        #if 0
        __global__ void absent(int x) {}
        #endif
        __device__ float helper(float x) { return x; }
        __global__ void arch(int64_t size) {}
        """,
        arch,
    )
    assert [*module] == ["arch", "hidden", "outer::inner::nested", "plain", "twice_of", "unnamed"]
    assert dir(module) == ["arch", "hidden", "nested", "plain", "twice_of", "unnamed"]
    assert repr(module.twice_of) == "twice_of(short* values, short factor)"
    assert repr(module.plain) == "plain(const real* x, unsigned int n)"
    assert repr(module.hidden) == "hidden(bool, float4 v)"
    assert repr(module.unnamed) == "unnamed()"
    assert module.nested is module["outer::inner::nested"]
    assert module.arch.arch == arch and module.plain.cubin.startswith(b"\x7fELF")
    for name in ("comment", "absent", "helper"):
        with pytest.raises(AttributeError, match=f"no kernel named '{name}'. It has: arch, hidden"):
            getattr(module, name)
    with pytest.raises(KeyError, match="no kernel named"):
        module["helper"]


def test_templates_are_instantiated_by_name_once_each(compilations):
    source = (
        "#include <cuda_fp16.h>\ntemplate <class T, int N = 2, bool B = false>\n__global__ void put(T* x) { *x = N; }"
    )
    module = build(source, templates=["put<double>", "put< unsigned,4 >"])
    assert module.put["double"] is module["put<double>"] is module.put[torch.float64] is module.put[np.float64]
    assert isinstance(module.put, kf.inline.KernelFamily)
    assert repr(module.put["unsigned", 4]).endswith("(unsigned int* x)")
    assert len(compilations) == 1
    assert repr(module.put[torch.float16, 8, True]).endswith("(__half* x)")
    assert module["put<__half, 8, true>"] is module.put[np.dtype("float16"), 8, True]
    assert len(compilations) == 2
    with pytest.raises(TypeError, match=r"put is a template.*put\['float'\]"):
        build(source).put(None, grid=1, block=1)
    with pytest.raises(kf.inline.CompileError, match="nothing"):
        module.put["nothing"]
    with pytest.raises(TypeError, match="takes integers, real dtypes"):
        module.put[1.5]


@pytest.mark.parametrize(
    ("declaration", "has_state"),
    [
        ("__device__ int n;", True),
        ("namespace a { __device__ int n; } using a::n;", True),
        ("__device__ int& count() { static int calls; return calls; }\n#define n count()++", True),
        ("__device__ const int table[] = {1, 2};\n#define n table[threadIdx.x]", False),
        ('#define n printf("text")', False),
        ("__device__ const int* table;\n#define n *table", True),
        ("#include <cooperative_groups.h>\n#define n cooperative_groups::this_thread_block().size()", False),
    ],
)
def test_a_late_instance_is_refused_if_it_would_not_see_the_same_variables(declaration, has_state):
    source = (
        declaration + "\n__global__ void a_(int* x) { *x = n; } template <class T> __global__ void b(T* x) { *x = n; }"
    )
    if has_state:
        with pytest.raises(ValueError, match=r"own copy.*templates=\['b<int>'\]"):
            build(source).b["int"]
    assert repr(build(source, templates=["b<int>"] * has_state).b["int"]) == "b<int>(int* x)"


def test_one_architecture_is_compiled_and_then_found_in_the_cache(compilations):
    first = build(FILL, "sm_80", defines={"VALUE": 1}).fill.cubin
    assert build(FILL, "sm_80", defines={"VALUE": 1}).fill.cubin == first and compilations == ["sm_80"]
    assert build(FILL, "sm_80", defines={"VALUE": 2.5}).fill.cubin != first
    build(FILL, "sm_90", defines={"VALUE": 1})
    build(FILL, "sm_80", defines={"VALUE": 1}, options=["--use_fast_math", "-std=c++20"])
    assert compilations == ["sm_80", "sm_80", "sm_90a", "sm_80"]


@pytest.mark.parametrize("how", ["include_dirs", "beside the file", "working folder", "absolute", "by a macro"])
def test_an_edited_header_is_compiled_again(how, tmp_path, monkeypatch, compilations):
    folder = tmp_path / "my köde"
    (folder / "deep").mkdir(parents=True)
    (folder / "outer.h").write_text('#include "deep/inner.h"')
    (folder / "deep" / "inner.h").write_text('/* a */ #  include \\\n"../value.h" // #include MACRO')
    line = {"absolute": f'"{folder / "outer.h"}"', "by a macro": "HEADER"}.get(how, '"outer.h"')
    source, options = f"#include {line}\n{FILL}", {"defines": {"HEADER": "<outer.h>"}}
    if how == "beside the file":
        (folder / "main.cu").write_text(source)
        source = folder / "main.cu"
    elif how == "working folder":
        monkeypatch.chdir(folder)
    elif how != "absolute":
        options["include_dirs"] = [folder]
    cubins = []
    for value in (1, 1, 2):
        (folder / "value.h").write_text(f"#define VALUE {value}")
        cubins.append(build(source, **options).fill.cubin)
    assert cubins[0] == cubins[1] != cubins[2]
    assert len(compilations) == (3 if how == "by a macro" else 2)


def test_nvidias_headers_come_from_wheels():
    found = headers.folders()
    assert any((folder / "crt" / "mma.h").exists() for folder in found) and headers.install_command() is None
    assert all("nvidia" in folder.parts and any(map(folder.is_relative_to, sys.path)) for folder in found)
    assert repr(build(WMMA).load) == "load(const __nv_bfloat16* in, __nv_bfloat16* out)"


def test_the_usual_includes_of_a_cuda_file_compile_without_a_warning(caplog):
    names = "cuda.h cuda_runtime.h cuda_fp16.h stdint.h cstdint math.h cfloat stdio.h assert.h cooperative_groups.h"
    source = "".join(f"#include <{name}>\n" for name in [*names.split(), "cuda/std/limits"])
    source += """
        static_assert(FLT_MAX == cuda::std::numeric_limits<float>::max() && INT64_MIN < 0 && sizeof(uint16_t) == 2);
        static __global__ void f(float* x, uint8_t k) { assert(k); printf("%f", *x); *x = fmaxf(-INFINITY, M_PI); }
    """
    assert [*build(source)] == ["f"] and not caplog.records
    assert [*build("typedef long int64_t; __global__ void f(int64_t n, uint8_t m) {}")] == ["f"]


def test_the_macros_of_the_c_library_have_their_values():
    single, double = np.finfo("float32"), np.finfo("float64")
    values = {"FLT_MAX": single.max, "FLT_MIN": single.tiny, "FLT_EPSILON": single.eps, "M_PI": np.pi}
    values |= {"M_SQRT1_2": np.sqrt(0.5), "UINT_MAX": 2**32 - 1, "INT16_MIN": -(2**15), "UINT64_MAX": 2**64 - 1}
    values |= {"DBL_MAX": double.max, "DBL_MIN": double.tiny, "DBL_EPSILON": double.eps, "INT_MIN": -(2**31)}
    checks = "".join(f"static_assert({name} == {float(value)!r});" for name, value in values.items())
    assert not [*build(f"#include <cmath>\n{checks} static_assert(INFINITY > DBL_MAX && INT64_MAX + INT64_MIN == -1);")]


def test_warnings_are_logged(caplog, compilations):
    with caplog.at_level(logging.WARNING, "kernfold"):
        build("__device__ int f() {}\n__global__ void g(int* x) { *x = f(); }")
    assert "source.cu(1)" in caplog.text and "missing return" in caplog.text


@pytest.mark.parametrize(
    ("source", "arch", "sentence"),
    [
        (WMMA, "sm_75", "Line 4 of source.cu needs a newer GPU than sm_75: it compiles for sm_80."),
        (
            '__global__ void f() {\n\n asm volatile("wgmma.fence.sync.aligned;"); }',
            "sm_80",
            "Line 3 of source.cu needs a newer GPU than sm_80: it compiles for sm_90.",
        ),
        (
            '__global__ void f() { asm volatile("wgmma.fence.sync.aligned;"); }',
            "sm_120",
            "Line 1 of source.cu needs another GPU than sm_120: it compiles for sm_90.",
        ),
        (
            "__global__ void f(int* x) {\n *x = __reduce_add_sync(~0u, *x); }",
            "sm_75",
            "Line 2 of source.cu needs a newer GPU than sm_75: it compiles for sm_80.",
        ),
    ],
)
def test_code_for_another_card_says_so_in_one_sentence(source, arch, sentence):
    with pytest.raises(kf.inline.CompileError) as raised:
        build(source, arch)
    assert str(raised.value) == sentence and "error" in raised.value.log


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (
            "\n__global__ void f(int* x) {\n  *x = oops + 1;\n}",
            ["source.cu(3)", '"oops" is undefined', "*x = oops + 1;"],
        ),
        ('__global__ void f() {\n  asm volatile("frob.x;");\n}', ["source.cu(2)", "frob", 'asm volatile("frob.x;");']),
        ("#include <torch/extension.h>", ["#include <torch/extension.h>", "Leave out torch's headers"]),
        ("__global__ void f() {}\nvoid launch() { f<<<1, 1>>>(); }", ["source.cu(2)", "launched from Python"]),
        ('#include "mine.h"', ["mine.h", "include_dirs="]),
        ("__global__ void f() {" + "".join(f"a{k} = 1;\n" for k in range(20)) + "}", ["a7 = 1", "12 more"]),
        (WMMA.replace("*out", "*typo"), ["source.cu(6)", "typo"]),
    ],
)
def test_other_errors_show_the_lines_of_the_source(source, shown, compilations):
    with pytest.raises(kf.inline.CompileError, match="does not compile for sm_80") as raised:
        build(source, "sm_80")
    assert all(each in str(raised.value) for each in shown), str(raised.value)
    assert "frob" in source or len(compilations) <= 2


def test_an_error_in_a_file_names_it(tmp_path):
    (tmp_path / "mine.cu").write_text("\n\n__global__ void f() { oops; }")
    with pytest.raises(kf.inline.CompileError, match=r"mine\.cu\(3\)"):
        build(tmp_path / "mine.cu")


def test_missing_wheels_are_named(monkeypatch):
    monkeypatch.setattr(headers, "_folder", lambda part: None)
    with pytest.raises(kf.inline.CompileError, match=r"pip install .nvidia-cuda-runtime.* .nvidia-cuda-cccl"):
        build(WMMA)


@pytest.mark.parametrize(
    ("source", "options", "kind", "message"),
    [
        (b"", {}, TypeError, "source must be"),
        ("kernels/add.cu", {}, ValueError, r"pass Path\('kernels/add.cu'\)"),
        (Path("absent.cu"), {}, FileNotFoundError, "absent.cu"),
        ("\0", {}, ValueError, "NUL"),
        ("", {"arch": "90"}, ValueError, "such as 'sm_90'"),
        ("", {"arch": ["sm_80", "sm_90"]}, ValueError, "one architecture"),
        ("", {"arch": "sm_30"}, kf.CudaUnavailableError, "cannot compile for this GPU"),
        ("", {"defines": ["A=1"]}, TypeError, "defines must map"),
        ("", {"include_dirs": ["absent"]}, ValueError, "not a folder"),
        ("", {"options": [3]}, TypeError, "options must be a list of strings"),
        ("", {"options": ["-I."]}, ValueError, "Use include_dirs="),
        ("", {"options": ["-arch=sm_52"]}, ValueError, "Use arch="),
        ("", {"options": ["-dlto"]}, ValueError, "not linked"),
        ("", {"options": ["--frobnicate"]}, kf.inline.CompileError, "frobnicate"),
    ],
)
def test_bad_options(source, options, kind, message):
    with pytest.raises(kind, match=message):
        build(source, **options)


def test_without_a_gpu_the_error_suggests_an_arch():
    done = run_python("import kernfold as kf; kf.inline.cuda('')", check=False, CUDA_VISIBLE_DEVICES="")
    assert "CudaUnavailableError" in done.stderr and "pass an arch such as 'sm_90'" in done.stderr


def test_compiling_imports_no_framework():
    run_python(
        "import sys, kernfold as kf; assert 'kernfold.inline' not in sys.modules;"
        "kf.inline.cuda('__global__ void f() {}', arch='sm_90').f;"
        "assert not {'torch', 'cupy', 'jax', 'llvmlite'} & {*sys.modules}"
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_modules_and_kernels_can_be_copied(clone):
    module = build(FILL + " template <int N> __global__ void t() {}", "sm_80", defines={"VALUE": 3})
    copied, fill, family, instance = clone([module, module.fill, module.t, module.t[4]])
    assert fill is copied.fill and family[4] is instance and fill.cubin == module.fill.cubin


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("// typedef long int64_t;\n__global__ void f(int64_t n) {}", {}),
        ("#ifdef _MSC_VER\ntypedef __int64 int64_t;\n#endif\n__global__ void f(int64_t n, uint m) {}", {}),
        (
            "#include <cmath>\n#include <cstdint>\n__global__ void f(std::int64_t n, float* x) { *x = std::sqrt(*x); }",
            {},
        ),
        ("\ufeff__global__ void f(T* x) { assert(undeclared); }", {"defines": {"T": "float", "NDEBUG": None}}),
        ("__global__ void f(float* x) { *x = 1; }", {"options": ["--dopt=on", "-lineinfo"]}),
    ],
)
def test_ordinary_sources_compile(source, options):
    assert [*build(source, **options)] == ["f"]


def test_templates_behind_macros_comments_and_namespaces():
    module = build(
        """
        #define KERNEL __global__ void
        template <class T> /* fast; { */ KERNEL one(T* x) {}
        namespace a { template <class T> KERNEL two(T* x) {} }
        """,
        templates=["a::two<int>"],
    )
    assert repr(module.one["int"]) == "one<int>(int* x)" and repr(module.two["float"]) == "a::two<float>(float* x)"


def test_a_late_instance_is_refused_once_a_header_has_changed(tmp_path):
    (tmp_path / "kind.h").write_text("using Kind = float;")
    module = build('#include "kind.h"\ntemplate <int N> __global__ void f(Kind* x) {}', include_dirs=[tmp_path])
    (tmp_path / "kind.h").write_text("using Kind = double;")
    with pytest.raises(RuntimeError, match="has changed since this module was made"):
        module.f[1]
