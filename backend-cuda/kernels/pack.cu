// Packs tensors into pinned host memory, and expands them from there. They need no scratch space on the
// device: a kernel is itself the copy across the link, or expands tiles that were copied to the end of
// their own raw bytes.
//
// core/src/pack/tile.rs describes the format. A block works on one tile at a time, and each of its
// threads on one group.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
constexpr u32 GROUP = 128;
constexpr u32 TILE = THREADS * GROUP;
constexpr u32 UNIT = 128;
constexpr u32 RANKS = 12;
constexpr u32 ESCAPE = RANKS - 1;
constexpr u32 LENGTHS_START = 16;
constexpr u32 GROUPS_START = LENGTHS_START + THREADS;
constexpr u32 ELEMENTS_PER_ZERO = 8;
constexpr u32 MAX_VECTORS = (GROUPS_START + TILE + UNIT - 1) / UNIT * UNIT / 16;
constexpr u32 MAX_STAGED_TILES = 8192;
constexpr u32 ALL_LANES = 0xffffffff;

__device__ u32 low_bits(u32 count) { return (1u << count) - 1; }

template <u32 BITS> struct Element {
    static constexpr u32 MANTISSA = BITS - 9;
    static constexpr u32 PER_GROUP = 8 * GROUP / BITS;
    static __device__ u32 exponent(u32 element) { return element >> MANTISSA & 0xff; }

    template <typename Visit> static __device__ void each(const u8 *bytes, u32 vectors, Visit visit) {
#pragma unroll 1
        for (u32 index = 0; index < vectors; index++) {
            const uint4 vector = ((const uint4 *)bytes)[index];
            const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
            for (u32 word : words) {
                visit(BITS == 32 ? word : word & 0xffff);
                if (BITS == 16) visit(word >> 16);
            }
        }
    }
};

// The raw bytes that this thread's group of a tile has.
__device__ u32 group_size(u64 size, u64 tile) {
    const u64 start = tile * TILE + threadIdx.x * GROUP;
    return start < size ? min(size - start, (u64)GROUP) : 0;
}

// Where this thread's group starts in its tile. `end` is where the last group ends.
__device__ u32 place_group(u32 length, u32 &end) {
    __shared__ u32 warp_totals[THREADS / 32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 running = length;
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, running, distance);
        running += lane >= distance ? earlier : 0;
    }
    if (lane == 31) warp_totals[warp] = running;
    __syncthreads();
    u32 start = GROUPS_START + running - length;
    end = GROUPS_START;
    for (u32 other = 0; other < THREADS / 32; other++) {
        start += other < warp ? warp_totals[other] : 0;
        end += warp_totals[other];
    }
    return start;
}

struct Coder {
    u32 counts[256];
    // Each exponent's code, with the number of its bits in the top byte.
    u32 codes[256];
    u32 zeros, sampled;
    u8 ranked[RANKS];

    __device__ bool masked() const { return zeros * ELEMENTS_PER_ZERO > sampled; }

    // All threads call this. Each then ranks the exponent that has its number.
    template <u32 BITS> __device__ void fit(const u8 *group, u32 size) {
        const u32 own = threadIdx.x;
        __syncthreads();
        counts[own] = 0;
        if (own < RANKS) ranked[own] = 0;
        if (own == 0) zeros = sampled = 0;
        __syncthreads();
        if (size == GROUP) {
            u32 own_zeros = 0;
            Element<BITS>::each(group, 1, [&](u32 element) {
                own_zeros += element == 0;
                if (element != 0) atomicAdd(&counts[Element<BITS>::exponent(element)], 1);
            });
            atomicAdd(&zeros, own_zeros);
            atomicAdd(&sampled, 128 / BITS);
        }
        __syncthreads();
        if (own == 0 && !masked()) counts[0] += zeros;
        __syncthreads();
        const u32 count = counts[own];
        u32 rank = RANKS;
        if (count > 0) {
            rank = 0;
#pragma unroll 8
            for (u32 other = 0; other < 256; other++) rank += counts[other] + (other < own) > count;
        }
        if (rank < RANKS) ranked[rank] = own;
        codes[own] = rank < 3       ? 2 << 24 | rank
                     : rank < RANKS ? rank << 24 | low_bits(rank - 1)
                                    : (ESCAPE + 8) << 24 | own << ESCAPE | low_bits(ESCAPE);
        __syncthreads();
    }

    template <u32 BITS> __device__ u32 length(const u8 *group, u32 size, bool has_exponents) const {
        if (size < GROUP) return size;
        const bool skips_zeros = masked();
        u32 bits = skips_zeros ? Element<BITS>::PER_GROUP : 0, set = 0;
        Element<BITS>::each(group, GROUP / 16, [&](u32 element) {
            set |= element;
            const u32 cost = has_exponents ? (codes[Element<BITS>::exponent(element)] >> 24) + BITS - 8 : BITS;
            bits += skips_zeros && element == 0 ? 0 : cost;
        });
        return set == 0 ? 0 : min(GROUP, (bits + 7) / 8);
    }

    // Neighbours share words, so bits are merged into a tile that starts out as zeros.
    template <u32 BITS> __device__ void encode(const u8 *group, bool has_exponents, u32 *tile, u32 start) const {
        constexpr u32 MANTISSA = Element<BITS>::MANTISSA;
        const bool skips_zeros = masked();
        u32 *word = tile + start / 4, filled = start % 4 * 8;
        u64 pending = 0;
        const auto put = [&](u32 value, u32 count) {
            pending |= (u64)value << filled;
            filled += count;
            if (filled >= 32) {
                atomicOr(word++, (u32)pending);
                pending >>= 32;
                filled -= 32;
            }
        };
        if (skips_zeros) Element<BITS>::each(group, GROUP / 16, [&](u32 element) { put(element != 0, 1); });
        Element<BITS>::each(group, GROUP / 16, [&](u32 element) {
            if (skips_zeros && element == 0) return;
            if (!has_exponents) return put(element, BITS);
            const u32 code = codes[Element<BITS>::exponent(element)];
            put(code & low_bits(24), code >> 24);
            put(element >> (BITS - 1) << MANTISSA | element & low_bits(MANTISSA), MANTISSA + 1);
        });
        if (filled > 0) atomicOr(word, (u32)pending);
    }
};

template <u32 BITS> __device__ void measure(const u8 *raw, u64 size, bool has_exponents, u32 *units, u64 stride) {
    __shared__ Coder coder;
    for (u64 index = blockIdx.x; index * stride * TILE < size; index += gridDim.x) {
        const u8 *group = raw + index * stride * TILE + threadIdx.x * GROUP;
        const u32 own_size = group_size(size, index * stride);
        coder.fit<BITS>(group, own_size);
        u32 end;
        place_group(coder.length<BITS>(group, own_size, has_exponents), end);
        if (threadIdx.x == 0) units[index] = (end + UNIT - 1) / UNIT;
    }
}

template <u32 BITS> __device__ void pack(const u8 *raw, u64 size, bool has_exponents, u8 *packed) {
    __shared__ Coder coder;
    __shared__ uint4 tile[MAX_VECTORS];
    u8 *const bytes = (u8 *)tile;
    for (u64 number = blockIdx.x; number * TILE < size; number += gridDim.x) {
        const u32 first_unit = ((const u32 *)packed)[number], end_unit = ((const u32 *)packed)[number + 1];
        const u8 *group = raw + number * TILE + threadIdx.x * GROUP;
        const u32 own_size = group_size(size, number);
        coder.fit<BITS>(group, own_size);
        for (u32 index = threadIdx.x; index < MAX_VECTORS; index += THREADS) tile[index] = make_uint4(0, 0, 0, 0);
        const u32 length = coder.length<BITS>(group, own_size, has_exponents);
        u32 end;
        const u32 start = place_group(length, end);
        if (threadIdx.x < RANKS) bytes[threadIdx.x] = coder.ranked[threadIdx.x];
        if (threadIdx.x == RANKS) bytes[RANKS] = coder.masked();
        bytes[LENGTHS_START + threadIdx.x] = length;
        if (length == own_size) {
            for (u32 index = 0; index < length; index++) bytes[start + index] = group[index];
        }
        __syncthreads();
        if (length > 0 && length < own_size) coder.encode<BITS>(group, has_exponents, (u32 *)tile, start);
        __syncthreads();
        uint4 *const out = (uint4 *)(packed + (u64)first_unit * UNIT);
        const u32 vectors = min((end_unit - first_unit) * (UNIT / 16), MAX_VECTORS);
        for (u32 index = threadIdx.x; index < vectors; index += THREADS) out[index] = tile[index];
    }
}

// Writes the first `groups` of the tile at `raw`. All threads take part.
template <u32 BITS>
__device__ void decode(const u32 *tile, u32 start, u32 length, bool has_exponents, u8 *raw, u32 groups) {
    constexpr u32 MANTISSA = Element<BITS>::MANTISSA;
    const u8 *const ranked = (const u8 *)tile;
    u32 position = 8 * start;
    const auto peek = [&] { return __funnelshift_r(tile[position / 32], tile[position / 32 + 1], position); };
    const auto take = [&](u32 count) {
        const u32 value = peek() & ALL_LANES >> (32 - count);
        position += count;
        return value;
    };
    const bool is_raw = length == GROUP, is_masked = ranked[RANKS] && !is_raw;
    u64 mask = length ? ~0ull : 0;
    if (is_masked && length) {
        mask = take(32);
        if (BITS == 16) mask |= (u64)take(32) << 32;
    }
    const auto next = [&]() -> u32 {
        const bool is_present = mask & 1;
        mask >>= 1;
        if (!is_present) return 0;
        if (is_raw || !has_exponents) return take(BITS);
        const u32 code = peek(), ones = __ffs(~code | 1 << ESCAPE) - 1;
        const u32 rank = ones < 2 ? code & 3 : ones + 1;
        const u32 count = ones < 2 ? 2 : ones < ESCAPE ? rank : ESCAPE + 8;
        const u32 exponent = ones < ESCAPE ? ranked[rank] : code >> ESCAPE & 0xff;
        position += count;
        // A short element's other bits are in sight already.
        const u32 rest = (BITS == 16 ? code >> count : peek()) & low_bits(MANTISSA + 1);
        position += MANTISSA + 1;
        return (rest >> MANTISSA << 8 | exponent) << MANTISSA | rest & low_bits(MANTISSA);
    };
    // Two BF16 weights nearly always lie within one peek. A run is a code's ones and their zero.
    const bool is_dense = BITS == 16 && has_exponents && length && !is_raw && !is_masked;
    const auto next_word = [&]() -> u32 {
        if (is_dense) {
            const u32 first = peek(), first_run = __popc(first ^ (first + 1)), first_count = max(first_run, 2);
            const u32 first_rest = __funnelshift_r(first, 0, first_count);
            const u32 second = first_rest >> 8, second_run = __popc(second ^ (second + 1));
            const u32 second_count = max(second_run, 2);
            if (max(first_run, second_run) <= ESCAPE && first_count + second_count <= 16) {
                const u32 low = ranked[first_run < 3 ? first & 3 : first_run];
                const u32 high = ranked[second_run < 3 ? second & 3 : second_run];
                position += first_count + second_count + 16;
                return __byte_perm(first_rest, second >> second_count, 0x4400) & 0x807f807f | (high << 16 | low) << 7;
            }
        }
        const u32 word = next();
        return BITS == 16 ? word | next() << 16 : word;
    };
    // Two neighbours store together, since memory is written in sectors of 32 bytes.
    const u32 is_odd = threadIdx.x % 2, even = threadIdx.x - is_odd;
    uint4 *const out = (uint4 *)(raw + even * GROUP) + is_odd;
    u32 earlier[4], words[4] = {};
#pragma unroll 1
    for (u32 index = 0; index < GROUP / 16; index++) {
#pragma unroll
        for (u32 word = 0; word < 4; word++) {
            earlier[word] = words[word];
            words[word] = next_word();
        }
        if (index % 2 == 0) continue;
#pragma unroll
        for (u32 word = 0; word < 4; word++) {
            const u32 got = __shfl_xor_sync(ALL_LANES, is_odd ? earlier[word] : words[word], 1);
            earlier[word] = is_odd ? got : earlier[word];
            words[word] = is_odd ? words[word] : got;
        }
        if (even < groups) out[index - 1] = make_uint4(earlier[0], earlier[1], earlier[2], earlier[3]);
        if (even + 1 < groups) out[index - 1 + GROUP / 16] = make_uint4(words[0], words[1], words[2], words[3]);
    }
}

// What the blocks of one unpacking share. They leave it as zeros, and one unpacking runs at a time.
__device__ struct {
    u32 claimed, ended;
    // A bit for each tile whose packed bytes have been read.
    u32 read[MAX_STAGED_TILES / 32];
} progress;

// Unless it is null, `staged` stands for `packed` in the whole tiles, which then lie within `raw`, none
// before its own raw bytes. So a tile overwrites only itself and earlier ones. Tiles are claimed in
// order and read without waiting, so those are never held up by a block that waits for them.
template <u32 BITS>
__device__ void unpack(u8 *raw, u64 size, bool has_exponents, const u8 *packed, u64 first_tile, const u8 *staged) {
    constexpr u32 LOADS = (MAX_VECTORS + THREADS - 1) / THREADS;
    __shared__ uint4 tile[MAX_VECTORS];
    __shared__ u32 claim;
    const u8 *const bytes = (const u8 *)tile;
    for (;;) {
        if (threadIdx.x == 0) claim = atomicAdd(&progress.claimed, 1);
        __syncthreads();
        const u64 number = claim;
        if (number * TILE >= size) break;
        const bool is_staged = staged && (number + 1) * TILE <= size;
        const u32 *const entry = (const u32 *)packed + first_tile + number;
        const u32 first_unit = entry[0], vectors = min((entry[1] - first_unit) * (UNIT / 16), MAX_VECTORS);
        const uint4 *const in = (const uint4 *)((is_staged ? staged : packed) + (u64)first_unit * UNIT);
        // All loads are under way before the first is needed, since each takes microseconds.
        uint4 loaded[LOADS];
#pragma unroll
        for (u32 load = 0; load < LOADS; load++) {
            if (load * THREADS + threadIdx.x < vectors) loaded[load] = in[load * THREADS + threadIdx.x];
        }
#pragma unroll
        for (u32 load = 0; load < LOADS; load++) {
            if (load * THREADS + threadIdx.x < vectors) tile[load * THREADS + threadIdx.x] = loaded[load];
        }
        __syncthreads();
        if (is_staged) {
            if (threadIdx.x == 0) {
                __threadfence();
                atomicOr(&progress.read[number / 32], 1u << number % 32);
            }
            const u32 before = max((int)number - 32 * (int)threadIdx.x, 0);
            const u32 wanted = before < 32 ? low_bits(before) : ~0u;
            while (wanted && wanted & ~((volatile u32 *)progress.read)[threadIdx.x]) {}
            __threadfence();
        }
        const u32 own_size = group_size(size, number), length = bytes[LENGTHS_START + threadIdx.x];
        u32 end;
        // Its barrier also ends the wait for all threads.
        const u32 start = place_group(length, end);
        u8 *const out = raw + number * TILE;
        const u32 groups = min((size - number * TILE) / GROUP, (u64)THREADS);
        decode<BITS>((const u32 *)tile, start, own_size < GROUP ? 0 : length, has_exponents, out, groups);
        for (u32 index = 0; index < own_size % GROUP; index++) out[threadIdx.x * GROUP + index] = bytes[start + index];
    }
    __threadfence();
    if (__syncthreads_or(threadIdx.x == 0 && atomicAdd(&progress.ended, 1) == gridDim.x - 1)) {
        progress.read[threadIdx.x] = progress.claimed = progress.ended = 0;
    }
}
static_assert(MAX_STAGED_TILES == 32 * THREADS, "each thread watches one word");

// All take the same arguments, and come in both widths. `blocks` should fit on a multiprocessor.
#define KERNEL(name, bits, blocks, ...)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks)                                              \
        name##_##bits(u8 *raw, u64 size, u32 has_exponents, u8 *host, u64 setting, u8 *staged) {               \
        name<bits>(__VA_ARGS__);                                                                               \
    }
#define KERNELS(name, ...) KERNEL(name, 16, __VA_ARGS__) KERNEL(name, 32, __VA_ARGS__)

KERNELS(measure, 2, raw, size, has_exponents, (u32 *)host, setting)
KERNELS(pack, 2, raw, size, has_exponents, host)
KERNELS(unpack, 4, raw, size, has_exponents, host, setting, staged)
