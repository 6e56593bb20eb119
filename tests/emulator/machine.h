// Enough of CUDA to run generated kernels on the host. The threads of a block take turns, each up to its next barrier.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))

struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) double2 { double x, y; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(".text\nswitch_stack: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

struct Copy { void* target; const void* source; };
struct Thread { void* stack; bool has_ended; unsigned meetings[2]; std::vector<Copy> copies; };
// Two sets of places, so that a thread may arrive at the next meeting while others still read the last one's.
struct Meeting { unsigned arrivals; double places[2][256][8]; };

static Thread threads[256];
static Meeting meetings[9];
static void *scheduler, *kernel;
static const void* parameter;
static unsigned thread_count, progress, shared_bytes, faults;
static __align__(16) unsigned char arena[256 << 10];

// Shows a value to the warp or the block, and returns those of all its threads.
template <class T> __attribute__((noinline)) static double (*meet(T value, bool is_block))[8] {
  Thread& own = threads[threadIdx.x];
  Meeting& meeting = meetings[is_block ? 8 : threadIdx.x / 32];
  unsigned size = is_block ? thread_count : 32, number = own.meetings[is_block]++;
  memcpy(meeting.places[number % 2][threadIdx.x % size], &value, sizeof value);
  meeting.arrivals++, progress++;
  while (meeting.arrivals < (number + 1) * size) switch_stack(&own.stack, scheduler);
  return meeting.places[number % 2];
}

template <class To, class From> static To as(const From& value) { To to; memcpy(&to, &value, sizeof to); return to; }
static bool all(bool holds, bool is_block) {
  auto shown = meet(holds, is_block);
  return std::all_of(shown, shown + (is_block ? thread_count : 32), [](auto& each) { return as<bool>(each); });
}
static bool __syncthreads_and(bool holds) { return all(holds, true); }
static void __syncthreads() { meet(0, true); }
static bool __any_sync(unsigned, bool holds) { return !all(!holds, false); }
template <class T> static T __shfl_sync(unsigned, T value, int lane) { return as<T>(meet(value, false)[lane % 32]); }
template <class T> static T __ldg(const T* source) { faults += (size_t)source % alignof(T) != 0; return as<T>(*source); }
#define __float_as_int as<int, float>
#define __int_as_float as<float, int>
#define __double_as_longlong as<long long, double>
#define __longlong_as_double as<double, long long>
#define __ffsll __builtin_ffsll
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

static float flushed(float x) { return std::fabs(x) < 0x1p-126f ? x * 0 : x; }
static float ex2_approx_ftz_f32(float x) { return flushed(exp2f(x)); }
static float rcp_approx_ftz_f32(float x) { return flushed(1 / flushed(x)); }
static float sqrt_approx_ftz_f32(float x) { return sqrtf(flushed(x)); }
static float div_full_f32(float x, float y) { return x / y; }
static float sqrt_approx_f32(float x) { return sqrtf(x); }
static float rsqrt_approx_f32(float x) { return 1 / sqrtf(x); }

template <class T, int N> struct Group { T at[N]; };
template <class T> static Group<T, 16 / sizeof(T)> load_group(const T* source) {
  faults += (size_t)source % 16 != 0;
  return *(const Group<T, 16 / sizeof(T)>*)source;
}
template <class T, class... U> static void store_group(T* target, U... parts) {
  faults += (size_t)target % 16 != 0;
  *(Group<T, sizeof...(U)>*)target = {{parts...}};
}

// Until it is awaited, the target of a copy holds NaN.
static void copy_async(void* target, const void* source) {
  faults += ((size_t)target | (size_t)source) % 16 || (size_t)((unsigned char*)target - arena) + 16 > shared_bytes;
  memset(target, -1, 16);
  threads[threadIdx.x].copies.push_back({target, source});
}
static void await_copies() {
  for (Copy& copy : threads[threadIdx.x].copies) memcpy(copy.target, copy.source, 16);
  threads[threadIdx.x].copies.clear();
}

static int two_float16(float low, float high) { return as<int>(Group<_Float16, 2>{{(_Float16)low, (_Float16)high}}); }
static int two_bfloat16(float low, float high) { return as<unsigned>(low) >> 16 | (as<int>(high) & -0x10000); }
static float rounded_up(float x) { return x != x ? x : as<float>(as<unsigned>(x) + 0x7fff + (as<unsigned>(x) >> 16 & 1)); }
static int two_rounded_bfloat16(float low, float high) { return two_bfloat16(rounded_up(low), rounded_up(high)); }

// As on Hopper, terms are cut off 2 bits below the last place of the largest, and so is their sum at its own.
static float truncated_sum(const double (&terms)[17]) {
  double largest = 0, total = 0;
  for (double term : terms) largest = std::max(largest, std::fabs(term)), total += term;
  if (!largest || !std::isfinite(total)) return total;
  double unit = as<double>(as<long long>(largest) & 0x7FF0000000000000) * 0x1p-25, units = 0, inverse = 1 / unit;
  for (double term : terms) units += (long long)(term * inverse);
  return as<double>(as<long long>(units * unit) & -(1LL << 29));
}

static Group<float, 4> product_of_halves(bool is_brain, Group<int, 6> words, Group<float, 4> sums) {
  Group<float, 12> own;
  for (int at = 0; at < 12; at++) {
    unsigned short bits = words.at[at / 2] >> at % 2 * 16;
    own.at[at] = is_brain ? as<float>(bits << 16) : (float)as<_Float16>(bits);
  }
  auto shown = meet(own, false);
  int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int at = 0; at < 4; at++) {
    double terms[17] = {sums.at[at]};
    for (int k = 0; k < 16; k++) {
      float *row = (float*)shown[4 * quad + k % 8 / 2], *column = (float*)shown[4 * (2 * member + at % 2) + k % 8 / 2];
      terms[k + 1] = (double)row[2 * (at / 2 + k / 8 * 2) + k % 2] * column[8 + k / 8 * 2 + k % 2];
    }
    sums.at[at] = truncated_sum(terms);
  }
  return sums;
}
#define PRODUCT(name, is_brain) __attribute__((noinline)) \
  static Group<float, 4> name(int a0, int a1, int a2, int a3, int b0, int b1, float c0, float c1, float c2, float c3) { \
    return product_of_halves(is_brain, {{a0, a1, a2, a3, b0, b1}}, {{c0, c1, c2, c3}}); \
  }
PRODUCT(product_float16, false)
PRODUCT(product_bfloat16, true)

static Group<int, 4> load_tile(const void* own) {
  auto shown = meet(own, false);
  Group<int, 4> words;
  for (int at = 0; at < 4; at++) words.at[at] = as<int*>(shown[8 * at + threadIdx.x % 32 / 4])[threadIdx.x % 4];
  return words;
}

__attribute__((noinline)) static void warpgroup_product(
    bool is_brain, const unsigned char* columns, int tiles, const int* rows, float* sums) {
  __syncthreads();
  for (int tile = 0; tile < tiles; tile++) {
    const int* own = (const int*)(columns + 512 * tile) + threadIdx.x % 32;
    Group<float, 4>& some = ((Group<float, 4>*)sums)[tile];
    some = product_of_halves(is_brain, {{rows[0], rows[1], rows[2], rows[3], own[0], own[32]}}, some);
  }
}

static Group<double, 4> product_float64(double a0, double a1, double b, double c0, double c1, double c2, double c3) {
  auto shown = meet(Group<double, 3>{{a0, a1, b}}, false);
  Group<double, 4> sums = {{c0, c1, c2, c3}};
  int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int at = 0; at < 4; at++)
    for (int k = 0; k < 4; k++)
      sums.at[at] = fma(shown[4 * quad + k][at / 2], shown[4 * (2 * member + at % 2) + k][2], sums.at[at]);
  return sums;
}

static void run_kernel();
static void start_thread() {
  run_kernel();
  threads[threadIdx.x].has_ended = true, progress++;
  switch_stack(&threads[threadIdx.x].stack, scheduler);
}

// Returns the misplaced accesses, or -1 if threads wait for each other for ever.
extern "C" int launch(void* function, unsigned blocks, unsigned lanes, unsigned shared, const void* words) {
  constexpr size_t depth = 1 << 16;
  void** stacks = (void**)aligned_alloc(16, lanes * depth * sizeof(void*));
  kernel = function, parameter = words, thread_count = lanes, shared_bytes = shared, gridDim.x = blocks, faults = 0;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(arena, -1, shared);
    for (Meeting& meeting : meetings) meeting.arrivals = 0;
    for (unsigned at = 0; at < lanes; at++) {
      void** top = stacks + (at + 1) * depth - 8;
      top[6] = (void*)start_thread, threads[at] = {top};
    }
    while (!std::all_of(threads, threads + lanes, [](Thread& each) { return each.has_ended; })) {
      unsigned before = progress;
      // Each warp runs as far ahead of the next as it can, which shows a missing barrier.
      for (unsigned warp = 0, seen; warp < lanes; warp += 32) do {
        seen = progress;
        for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++)
          if (!threads[threadIdx.x].has_ended) switch_stack(&scheduler, threads[threadIdx.x].stack);
      } while (seen != progress);
      if (before == progress) return free(stacks), -1;
    }
  }
  return free(stacks), faults;
}
