"""The device functions behind `Builder.intrinsic`. The products and the copies need sm_80 or newer."""

import zlib
from typing import Final

from kernfold.schedule.ir import WarpgroupChains

GROUP: Final = "template <class T, int N> struct __align__(16) Group { T at[N]; };"

_INLINE: Final = "__device__ __forceinline__"


def _product_of_halves(name: str, ptx_type: str) -> str:
    return f"""{_INLINE} Group<float, 4> {name}(
    int a0, int a1, int a2, int a3, int b0, int b1, float c0, float c1, float c2, float c3) {{
  Group<float, 4> d;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%10, %11, %12, %13}};"
      : "=f"(d.at[0]), "=f"(d.at[1]), "=f"(d.at[2]), "=f"(d.at[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2), "f"(c3));
  return d;
}}"""


# sm_80 has only the smaller shape, which runs at half the rate on sm_90.
_PRODUCT_OF_DOUBLES: Final = f"""{_INLINE} Group<double, 4> product_float64(
    double a0, double a1, double b, double c0, double c1, double c2, double c3) {{
  Group<double, 4> d;
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {{%0, %1, %2, %3}}, {{%4, %5}}, {{%6}},"
      " {{%7, %8, %9, %10}};"
      : "=d"(d.at[0]), "=d"(d.at[1]), "=d"(d.at[2]), "=d"(d.at[3])
#else
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{%0, %1}}, {{%4}}, {{%6}}, {{%7, %8}};"
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{%2, %3}}, {{%5}}, {{%6}}, {{%9, %10}};"
      : "=&d"(d.at[0]), "=&d"(d.at[1]), "=&d"(d.at[2]), "=&d"(d.at[3])
#endif
      : "d"(a0), "d"(a1), "d"(b), "d"(c0), "d"(c1), "d"(c2), "d"(c3));
  return d;
}}"""

INTRINSICS: Final = {
    "product_float16": _product_of_halves("product_float16", "f16"),
    "product_bfloat16": _product_of_halves("product_bfloat16", "bf16"),
    "product_float64": _PRODUCT_OF_DOUBLES,
    "copy_async": f"""{_INLINE} void copy_async(void* shared, const void* source) {{
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
      :: "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(source) : "memory");
}}""",
    # A warpgroup's products see only the writes that a fence has passed on.
    "await_copies": f"""{_INLINE} void await_copies() {{
  asm volatile("cp.async.wait_all;" ::: "memory");
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}}""",
    "load_tile": f"""{_INLINE} Group<int, 4> load_tile(const void* shared) {{
  Group<int, 4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%0, %1, %2, %3}}, [%4];"
      : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
      : "r"((unsigned)__cvta_generic_to_shared(shared)) : "memory");
  return words;
}}""",
    "two_float16": f"""{_INLINE} int two_float16(float low, float high) {{
  int both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}}""",
    "two_rounded_bfloat16": f"""{_INLINE} int two_rounded_bfloat16(float low, float high) {{
  int both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}}""",
    # It truncates.
    "two_bfloat16": f"""{_INLINE} int two_bfloat16(float low, float high) {{
  return __byte_perm(__float_as_int(low), __float_as_int(high), 0x7632);
}}""",
    "load_group": f"""template <class T> {_INLINE} Group<T, 16 / sizeof(T)> load_group(const T* source) {{
  return *(const Group<T, 16 / sizeof(T)>*)source;
}}""",
    "store_group": f"""template <class T, class... U> {_INLINE} void store_group(T* target, U... parts) {{
  *(Group<T, sizeof...(U)>*)target = {{{{parts...}}}};
}}""",
    "from_lane": f"""template <class T> {_INLINE} T from_lane(T value, int lane) {{
  return __shfl_sync(0xffffffff, value, lane);
}}""",
    "middle_on_rows": f"""template <class T, class... U> {_INLINE} T middle_on_rows(T high, U... others) {{
  __shared__ T ends[2][32];
  T low = high;
  ((high = fmax(high, others), low = fmin(low, others)), ...);
  for (int step = 16; step; step /= 2) {{
    high = fmax(high, __shfl_xor_sync(0xffffffff, high, step));
    low = fmin(low, __shfl_xor_sync(0xffffffff, low, step));
  }}
  __syncthreads();
  if (threadIdx.x % 32 == 0) ends[0][threadIdx.x / 32] = high, ends[1][threadIdx.x / 32] = low;
  __syncthreads();
  #pragma unroll 4
  for (int warp = 0; warp < blockDim.x / 32; ++warp) high = fmax(high, ends[0][warp]), low = fmin(low, ends[1][warp]);
  return (low + high) / 2;
}}""",
    "lowest_bit": f"{_INLINE} int lowest_bit(long long bits) {{ return __ffsll(bits) - 1; }}",
}


def name_of(intrinsic: str | WarpgroupChains) -> str:
    return intrinsic if isinstance(intrinsic, str) else f"chains_{zlib.crc32(repr(intrinsic).encode()):x}"


def _warpgroup_chains(chains: WarpgroupChains) -> str:
    """One statement, so that the compiler touches no register while the products are under way. It needs sm_90a."""
    ptx_type, each = {"float16": "f16", "bfloat16": "bf16"}[chains.kind], chains.columns // 2
    products = [(number, at > 0, offset) for number, own in enumerate(chains.offsets) for at, offset in enumerate(own)]
    results, words = each * len(chains.offsets), 4 * len(products)

    def operands(first: int, count: int) -> str:
        return "{" + ", ".join(f"%{at}" for at in range(first, first + count)) + "}"

    lines = ["wgmma.fence.sync.aligned;"]
    for at, (number, adds, _) in enumerate(products):
        shape = f"m64n{chains.columns}k16.f32.{ptx_type}.{ptx_type}"
        sums, rows, columns = operands(number * each, each), operands(results + 4 * at, 4), results + words + at
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {sums}, {rows}, %{columns}, {adds:d}, 1, 1, 0;")
    lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
    outputs = ", ".join(f'"=f"(d.at[{at}])' for at in range(results))
    inputs = [f'"r"(a{at})' for at in range(words)] + [f'"l"(steps | (start + {each[2] // 16}))' for each in products]
    parameters, text = "".join(f", int a{at}" for at in range(words)), "\n      ".join(f'"{line}"' for line in lines)
    return f"""{_INLINE} Group<float, {results}> {name_of(chains)}(const void* shared{parameters}) {{
  Group<float, {results}> d;
  // In units of 16 bytes: where the columns start, the step to their next 8 components, and that to the next tile.
  unsigned start = (unsigned)__cvta_generic_to_shared(shared) / 16 | 8 << 16;
  const unsigned long long steps = 32ULL << 32;
  asm volatile({text}
      : {outputs}
      : {", ".join(inputs)} : "memory");
  return d;
}}"""


def source_of(intrinsic: str | WarpgroupChains) -> str:
    return INTRINSICS[intrinsic] if isinstance(intrinsic, str) else _warpgroup_chains(intrinsic)
