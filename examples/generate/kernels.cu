// Each thread makes one of `count` elements. Weights are BF16, and everything else is F32.

typedef unsigned int u32;
typedef unsigned short bf16;

#define KERNEL extern "C" __global__ void
#define THREAD(i)                                  \
    u32 i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= count) return

__device__ float widened(bf16 bits) { return __uint_as_float((u32)bits << 16); }

KERNEL widen(const bf16 *weights, float *out, u32 count) {
    THREAD(i);
    out[i] = widened(weights[i]);
}

KERNEL rms_norm(const bf16 *weights, const float *x, float *out, u32 count, float epsilon) {
    THREAD(i);
    float squares = 0;
    for (u32 j = 0; j < count; j++) squares += x[j] * x[j];
    out[i] = widened(weights[i]) * x[i] / sqrtf(squares / count + epsilon);
}

KERNEL matvec(const bf16 *weights, const float *x, float *out, u32 count, u32 columns) {
    THREAD(i);
    float sum = 0;
    for (u32 j = 0; j < columns; j++) sum += widened(weights[(size_t)i * columns + j]) * x[j];
    out[i] = sum;
}

KERNEL rotate(const float *turns, const float *x, float *out, u32 count, u32 head_size) {
    THREAD(i);
    const u32 half = head_size / 2, pair = i % half;
    const float other = i % head_size < half ? -x[i + half] : x[i - half];
    out[i] = x[i] * turns[2 * pair] + other * turns[2 * pair + 1];
}

KERNEL append(const float *x, float *cache, u32 count, u32 position) {
    THREAD(i);
    cache[position * count + i] = x[i];
}

KERNEL score(const float *queries, const float *keys, float *out, u32 count, u32 head_size,
             u32 group, u32 cache_width, u32 cache_length, u32 position) {
    THREAD(i);
    const u32 head = i / cache_length, seen = i % cache_length;
    if (seen > position) return;
    const float *key = keys + seen * cache_width + head / group * head_size;
    float sum = 0;
    for (u32 j = 0; j < head_size; j++) sum += queries[head * head_size + j] * key[j];
    out[i] = sum / sqrtf(head_size);
}

KERNEL attend(const float *scores, const float *values, float *out, u32 count, u32 head_size,
              u32 group, u32 cache_width, u32 cache_length, u32 position) {
    THREAD(i);
    const u32 head = i / head_size, column = head / group * head_size + i % head_size;
    const float *row = scores + head * cache_length;
    float highest = row[0], total = 0, sum = 0;
    for (u32 seen = 1; seen <= position; seen++) highest = fmaxf(highest, row[seen]);
    for (u32 seen = 0; seen <= position; seen++) {
        const float weight = expf(row[seen] - highest);
        total += weight;
        sum += weight * values[seen * cache_width + column];
    }
    out[i] = sum / total;
}

KERNEL gate(const float *gates, float *x, u32 count) {
    THREAD(i);
    x[i] *= gates[i] / (1 + expf(-gates[i]));
}

KERNEL add(const float *addends, float *x, u32 count) {
    THREAD(i);
    x[i] += addends[i];
}
