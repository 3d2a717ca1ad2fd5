// The kernels that the conformance suite asks for.

typedef unsigned int u32;
typedef unsigned long long u64;

#define EACH(index, count) \
    for (u32 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x)

extern "C" __global__ void axpy(const u32 *x, const u32 *y, u32 *out, u32 a, u32 count) {
    EACH(index, count) out[index] = a * x[index] + y[index];
}

extern "C" __global__ void add(u32 *values, u32 amount, u32 count) {
    EACH(index, count) values[index] += amount;
}

__device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void slow_copy(const volatile u32 *in, u32 *out, u32 count, u32 microseconds) {
    for (const u64 end = nanoseconds() + 1000ull * microseconds; nanoseconds() < end;) {
    }
    EACH(index, count) out[index] = in[index];
}

__device__ u32 first(const void *leaf) { return leaf ? *(const u32 *)leaf : 0; }

extern "C" __global__ void sum_tuple(const void *const *tuple, u32 *out) {
    const void *const *inner = (const void *const *)tuple[1];
    out[0] = first(tuple[0]) + (inner ? first(inner[0]) + first(inner[1]) : 0);
    out[1] = !tuple[0] + !tuple[1];
}
