"""The device functions behind `Builder.intrinsic`. The products and the copies need sm_80 or newer."""

from typing import Final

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
    "await_copies": f'{_INLINE} void await_copies() {{ asm volatile("cp.async.wait_all;" ::: "memory"); }}',
    "two_float16": f"""{_INLINE} int two_float16(float low, float high) {{
  int both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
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
    "lowest_bit": f"{_INLINE} int lowest_bit(long long bits) {{ return __ffsll(bits) - 1; }}",
}
