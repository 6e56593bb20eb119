// A 2-D convolution as a matrix product on tensor cores:
//     out[filter, pixel] = bias[filter] + sum over taps of weights[filter, tap] * patches[tap, pixel].
// A tap is a channel, a row and a column of the window. The patches are gathered tile by tile, and never stored.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;

// A block computes FILTERS by PIXELS results, and takes TAP_BYTES of taps at a step.
// PIXELS, TAP_BYTES and THREADS come from Python, which needs them too.
constexpr int WARPS = THREADS / 32;

// How the tensor cores take each type. They read float as TF32.
template <class T> struct Operand {
    using Type = T;
    static constexpr int DEPTH = 16;
    static __device__ T rounded(T x) { return x; }
};
template <> struct Operand<float> {
    using Type = wmma::precision::tf32;
    static constexpr int DEPTH = 8;
    static __device__ float rounded(float x) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*(unsigned*)&x) : "f"(x));
        return x;
    }
};

// What one thread loads or stores at once.
template <class T> struct alignas(16) Chunk {
    static constexpr int SIZE = 16 / sizeof(T);
    T at[SIZE];
};

// A row so far from the image that nothing is read from it. Twice that does not overflow.
constexpr int OUTSIDE = -(1 << 30);

// Pads the weights with zeros to whole tiles, and lists each tap's offset in the image, its row and its column.
// Pairs are (x, y), so their width comes first.
template <class T>
__global__ void arrange(const T* weights, T* padded, int4* table, int filters, int taps, int padded_taps, int2 image,
                        int2 window, int2 dilation) {
    const int filter = blockIdx.x;
    for (int tap = threadIdx.x; tap < padded_taps; tap += blockDim.x) {
        const T weight = filter < filters && tap < taps ? weights[(int64_t)filter * taps + tap] : T(0.0f);
        padded[(int64_t)filter * padded_taps + tap] = Operand<T>::rounded(weight);
        if (filter == 0) {
            const int x = tap % window.x * dilation.x, y = tap / window.x % window.y * dilation.y;
            const int channel = tap / (window.x * window.y);
            table[tap] = tap < taps ? int4{(channel * image.y + y) * image.x + x, x, y} : int4{0, 0, OUTSIDE};
        }
    }
}

template <class T, int FILTERS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
convolve(const T* __restrict__ input, const T* __restrict__ weights, const int4* __restrict__ table,
         const T* __restrict__ bias, T* __restrict__ out, int pixels, int filters, int padded_taps, int image_size,
         int2 image, int2 result, int2 stride, int2 padding) {
    constexpr int SIZE = Chunk<T>::SIZE, CHUNKS = TAP_BYTES / 16, TAPS = CHUNKS * SIZE, DEPTH = Operand<T>::DEPTH;
    // One more chunk in each row spreads a fragment's rows over the banks.
    constexpr int ROW = CHUNKS + 1;
    // Each warp gathers one chunk of taps for some runs of 32 pixels.
    constexpr int RUNS = PIXELS / 32 * CHUNKS / WARPS, COPIES = (FILTERS * CHUNKS + THREADS - 1) / THREADS;
    // And multiplies 32 pixels by its share of the filters.
    constexpr int SHARES = WARPS * 32 / PIXELS, STRIPS = FILTERS / SHARES / 16;
    static_assert(WARPS % CHUNKS == 0 && RUNS > 0 && STRIPS * SHARES * 16 == FILTERS);

    __shared__ __align__(128) Chunk<T> tiles[2][PIXELS + FILTERS][ROW];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, plane = result.x * result.y;
    // Blocks that read the same pixels run together.
    const int filter_tiles = (filters + FILTERS - 1) / FILTERS;
    const int first_filter = blockIdx.x % filter_tiles * FILTERS;
    const unsigned first_pixel = blockIdx.x / filter_tiles * PIXELS;
    const int own_chunk = warp % CHUNKS, own_pixel = warp / CHUNKS * RUNS * 32 + lane;

    const T* corners[RUNS];
    int2 places[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const unsigned pixel = first_pixel + own_pixel + 32 * run, within = pixel % plane;
        const int x = within % result.x * stride.x - padding.x, y = within / result.x * stride.y - padding.y;
        places[run] = {x, pixel < pixels ? y : OUTSIDE};
        corners[run] = input + (int64_t)(pixel / plane) * image_size + (int64_t)y * image.x + x;
    }

    T patches[RUNS][SIZE];
    Chunk<T> copies[COPIES];
    auto load = [&](int first_tap) {
#pragma unroll
        for (int k = 0; k < SIZE; k++) {
            const int4 tap = table[first_tap + own_chunk * SIZE + k];
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                const bool is_inside = unsigned(places[run].x + tap.y) < image.x & unsigned(places[run].y + tap.z) < image.y;
                patches[run][k] = is_inside ? corners[run][tap.x] : T(0.0f);
            }
        }
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++) {
            const int at = copy * THREADS + threadIdx.x;
            const T* row = weights + (int64_t)(first_filter + at / CHUNKS) * padded_taps + first_tap;
            if (at < FILTERS * CHUNKS) copies[copy] = ((const Chunk<T>*)row)[at % CHUNKS];
        }
    };
    auto store = [&](int stage) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            Chunk<T> chunk;
#pragma unroll
            for (int k = 0; k < SIZE; k++) chunk.at[k] = Operand<T>::rounded(patches[run][k]);
            tiles[stage][own_pixel + 32 * run][own_chunk] = chunk;
        }
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++) {
            const int at = copy * THREADS + threadIdx.x;
            if (at < FILTERS * CHUNKS) tiles[stage][PIXELS + at / CHUNKS][at % CHUNKS] = copies[copy];
        }
    };

    using Type = typename Operand<T>::Type;
    const int warp_pixel = warp / SHARES * 32, warp_filter = warp % SHARES * STRIPS * 16;
    wmma::fragment<wmma::accumulator, 16, 16, DEPTH, float> sums[STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) wmma::fill_fragment(sums[i / 2][i % 2], 0.0f);

    // The next step's loads are in flight during the products of this one.
    load(0);
    for (int first_tap = 0, stage = 0; first_tap < padded_taps; first_tap += TAPS, stage ^= 1) {
        store(stage);
        __syncthreads();
        if (first_tap + TAPS < padded_taps) load(first_tap + TAPS);
#pragma unroll
        for (int k = 0; k < TAPS; k += DEPTH) {
            wmma::fragment<wmma::matrix_a, 16, 16, DEPTH, Type, wmma::row_major> a;
            wmma::fragment<wmma::matrix_b, 16, 16, DEPTH, Type, wmma::col_major> b[2];
#pragma unroll
            for (int j = 0; j < 2; j++) wmma::load_matrix_sync(b[j], (T*)tiles[stage][warp_pixel + 16 * j] + k, ROW * SIZE);
#pragma unroll
            for (int i = 0; i < STRIPS; i++) {
                wmma::load_matrix_sync(a, (T*)tiles[stage][PIXELS + warp_filter + 16 * i] + k, ROW * SIZE);
#pragma unroll
                for (int j = 0; j < 2; j++) wmma::mma_sync(sums[i][j], a, b[j], sums[i][j]);
            }
        }
    }

    // A fragment's layout is opaque, so each strip goes through shared memory, after which a lane has one pixel.
    constexpr int STRIP_ROW = 40;
    static_assert(sizeof(tiles) >= WARPS * 16 * STRIP_ROW * sizeof(float));
    float* strip = (float*)tiles + warp * 16 * STRIP_ROW;
    const unsigned pixel = first_pixel + warp_pixel + lane;
    const int own_filter = first_filter + warp_filter;
    T* target = out + ((int64_t)(pixel / plane) * filters + own_filter) * plane + pixel % plane;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
#pragma unroll
        for (int j = 0; j < 2; j++) wmma::store_matrix_sync(strip + 16 * j, sums[i][j], STRIP_ROW, wmma::mem_row_major);
        __syncwarp();
#pragma unroll
        for (int row = 0; row < 16; row++, target += plane) {
            const int filter = own_filter + 16 * i + row;
            if (filter < filters && pixel < pixels)
                *target = T(strip[row * STRIP_ROW + lane] + (bias ? float(bias[filter]) : 0.0f));
        }
        __syncwarp();
    }
}
