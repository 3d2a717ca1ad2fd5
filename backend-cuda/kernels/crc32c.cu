// CRC-32C in parallel. `CrcPlan` in tensorferry-core explains the scheme and the parameters.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
// The reflected polynomial, which is also x^32.
constexpr u32 POLYNOMIAL = 0x82F63B78u;

// One result for each stream.
extern "C" {
__device__ u32 crc32c_sums[64];
}

__device__ __noinline__ u32 multiply(u32 a, u32 b) {
    u32 product = 0;
#pragma unroll 8
    for (int bit = 31; bit >= 0; bit--) {
        product ^= b & -((a >> bit) & 1);
        b = (b >> 1) ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

// Multiplies by the stride, five bits at a time: 32 entries lie in 32 banks, so no lookups conflict.
__device__ u32 advance(const u32 *table, u32 sum) {
    u32 product = 0;
#pragma unroll
    for (int digit = 0; digit < 7; digit++) {
        product ^= table[32 * digit + ((sum >> (5 * digit)) & 31)];
    }
    return product;
}

__device__ uint4 fold(const u32 *table, uint4 sums, uint4 next) {
    return make_uint4(advance(table, sums.x) ^ next.x, advance(table, sums.y) ^ next.y,
                      advance(table, sums.z) ^ next.z, advance(table, sums.w) ^ next.w);
}

__device__ u32 first_bytes(u32 word, int count) {
    return count >= 4 ? word : count <= 0 ? 0 : word & ((1u << (8 * count)) - 1);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    crc32c(const uint4 *__restrict__ data, u64 vectors, u32 tail_bytes, u32 stride, u32 finish,
           u32 constant, u32 *result) {
    __shared__ u32 table[THREADS];
    __shared__ u32 partial[THREADS];
    const u32 lane = threadIdx.x;
    table[lane] = lane < 7 * 32 ? multiply((lane & 31) << (5 * (lane >> 5)), stride) : 0;
    __syncthreads();

    const u32 thread = blockIdx.x * THREADS + lane;
    const u32 threads = gridDim.x * THREADS;
    uint4 sums = make_uint4(0, 0, 0, 0);
    if (thread < vectors) {
        const u64 last = vectors - 1 - thread;
        u64 index = last % threads;
        // Two loads in flight hide the memory's latency.
        for (; index + threads < last; index += 2 * threads) {
            const uint4 first = data[index], second = data[index + threads];
            sums = fold(table, fold(table, sums, first), second);
        }
        if (index < last) {
            sums = fold(table, sums, data[index]);
        }
        const uint4 end = data[last];
        const int bytes = thread == 0 ? tail_bytes : 16;
        sums = fold(table, sums,
                    make_uint4(first_bytes(end.x, bytes), first_bytes(end.y, bytes - 4),
                               first_bytes(end.z, bytes - 8), first_bytes(end.w, bytes - 12)));
    }
    u32 sum = multiply(sums.x, POLYNOMIAL) ^ sums.y;
    sum = multiply(sum, POLYNOMIAL) ^ sums.z;
    partial[lane] = multiply(sum, POLYNOMIAL) ^ sums.w;

    u32 weight = multiply(POLYNOMIAL, POLYNOMIAL);
    weight = multiply(weight, weight);
#pragma unroll 1
    for (u32 step = 1; step < THREADS; step *= 2) {
        __syncthreads();
        if (lane % (2 * step) == 0) {
            partial[lane] ^= multiply(partial[lane + step], weight);
            weight = multiply(weight, weight);
        }
    }
    if (lane == 0) {
        sum = multiply(partial[0], finish);
        for (u32 block = blockIdx.x; block != 0; block >>= 1) {
            if (block & 1) {
                sum = multiply(sum, weight);
            }
            weight = multiply(weight, weight);
        }
        atomicXor(result, blockIdx.x == 0 ? sum ^ constant : sum);
    }
}
