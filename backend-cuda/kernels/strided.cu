// Copies a box of elements between two strided arrays, once for each pair of starts, and casts them.
// The description is the kernel's argument, so it needs no memory of its own. The casts give the bits
// that core's `strided/cast.rs` does.

constexpr int MAX_AXES = 6, MAX_STARTS = 224, THREADS = 256, TILE = 64, BAND = 32;

enum Format : unsigned { F64, F32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E8M0 };

struct Copy {
    // The source first. The innermost axis comes first, and strides are in bytes.
    char *starts[MAX_STARTS][2];
    long long strides[MAX_AXES][2];
    unsigned lens[MAX_AXES];
    unsigned axes;
    // The elements of all boxes.
    unsigned count;
    Format formats[2];
};

template <class T> struct Plain {
    typedef T Value;
    // Through the read-only cache, so that a thread's loads need not wait for its stores to a tile.
    static __device__ T load(const Copy &, const char *at) { return __ldg((const T *)at); }
    static __device__ void store(const Copy &, char *at, T value) { *(T *)at = value; }
};

constexpr unsigned SIGN = 0x80000000, INFINITE = 0x7f800000, QUIET_NAN = 0x7fc00000;

__device__ unsigned from_8_bits(Format format, unsigned byte) {
    const unsigned sign = byte >> 7 << 31, magnitude = byte & 0x7f;
    if (format == E8M0) return byte == 0 ? 1 << 22 : byte == 0xff ? QUIET_NAN : byte << 23;
    if (format == E5M2 && magnitude == 0x7c) return sign | INFINITE;
    if (format == E4M3 ? magnitude == 0x7f : format == E5M2 ? magnitude > 0x7c : byte == 0x80) return sign | QUIET_NAN;
    const unsigned mantissa_bits = format == E4M3 || format == E4M3FNUZ ? 3 : 2;
    const unsigned bias = (mantissa_bits == 3 ? 7 : 15) + (format >= E4M3FNUZ);
    if (magnitude >> mantissa_bits != 0) return sign | ((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23));
    return sign | __float_as_uint(magnitude * __uint_as_float((128 - bias - mantissa_bits) << 23));
}

// Every value passes through the bits of a float. A NaN keeps only its sign.
struct Cast {
    typedef unsigned Value;

    static __device__ unsigned load(const Copy &copy, const char *at) {
        const Format format = copy.formats[0];
        if (format == F64) {
            const double value = *(const double *)at;
            if (value != value) return (__double2hiint(value) & SIGN) | QUIET_NAN;
            if (copy.formats[1] == F32) return __float_as_uint(__double2float_rn(value));
            // Rounding to odd keeps the second rounding from going the wrong way.
            const float cut = __double2float_rz(value);
            return __float_as_uint(cut) | (cut != value);
        }
        if (format == F32) return *(const unsigned *)at;
        if (format >= E4M3) return from_8_bits(format, *(const unsigned char *)at);
        const unsigned short bits = *(const unsigned short *)at;
        if (format == BF16) return (unsigned)bits << 16;
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return (__float_as_uint(value) & ~SIGN) | (unsigned)bits >> 15 << 31;
    }

    static __device__ void store(const Copy &copy, char *at, unsigned bits) {
        const Format format = copy.formats[1];
        const bool is_nan = (bits & ~SIGN) > INFINITE;
        if (is_nan) bits = (bits & SIGN) | QUIET_NAN;
        if (format == F64) {
            *(double *)at = is_nan ? __hiloint2double((bits & SIGN) | 0x7ff80000, 0) : __uint_as_float(bits);
        } else if (format == F32) {
            *(unsigned *)at = bits;
        } else if (format == BF16) {
            *(unsigned short *)at = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        } else {
            unsigned short half;
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(__uint_as_float(bits)));
            *(unsigned short *)at = is_nan ? (bits & SIGN) >> 16 | 0x7e00 : half;
        }
    }
};

struct Place {
    const char *from;
    char *to;
};

// `index` counts along the axes from `first` on, and then through the boxes.
__device__ Place locate(const Copy &copy, unsigned first, unsigned index) {
    long long from = 0, to = 0;
#pragma unroll 1
    for (unsigned axis = first; axis < copy.axes; axis++) {
        const unsigned along = index % copy.lens[axis];
        index /= copy.lens[axis];
        from += along * copy.strides[axis][0];
        to += along * copy.strides[axis][1];
    }
    return {copy.starts[index][0] + from, copy.starts[index][1] + to};
}

template <class Kind> __device__ void elements(const Copy &copy) {
    const unsigned index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= copy.count) return;
    const Place place = locate(copy, 0, index);
    Kind::store(copy, place.to, Kind::load(copy, place.from));
}

struct Tile {
    // Its first element, and how many rows and columns there are from that on.
    Place place;
    unsigned rows, columns;
};

// Blocks go down a band of tiles before they go across. So those that run together cover a square, and
// use whole pages of the memory on both sides.
__device__ Tile tile_of_block(const Copy &copy) {
    const unsigned across = (copy.lens[0] + TILE - 1) / TILE, down = (copy.lens[1] + TILE - 1) / TILE;
    const unsigned position = blockIdx.x % (across * down), top = position / across / BAND * BAND;
    const unsigned height = min(BAND, down - top), in_band = position - top * across;
    const unsigned column = in_band / height * TILE, row = (top + in_band % height) * TILE;
    Place place = locate(copy, 2, blockIdx.x / (across * down));
    place.from += row * copy.strides[1][0] + column * copy.strides[0][0];
    place.to += row * copy.strides[1][1] + column * copy.strides[0][1];
    return {place, copy.lens[1] - row, copy.lens[0] - column};
}

// A block reads its tile along the rows' axis and writes it along the columns', so both are coalesced.
template <class Kind, int UNROLL> __device__ void tiles(const Copy &copy) {
    typedef typename Kind::Value Value;
    // An odd number of words a line keeps a column in different banks.
    __shared__ Value values[TILE][TILE + (sizeof(Value) < 4 ? 4 / sizeof(Value) : 1)];
    const Tile tile = tile_of_block(copy);
    const unsigned x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    constexpr int STEP = THREADS / TILE;

    const char *const from = tile.place.from + x * copy.strides[1][0] + y * copy.strides[0][0];
#pragma unroll UNROLL
    for (int line = 0; line < TILE; line += STEP) {
        if (x < tile.rows && y + line < tile.columns) values[y + line][x] = Kind::load(copy, from + line * copy.strides[0][0]);
    }
    __syncthreads();
    char *const to = tile.place.to + y * copy.strides[1][1] + x * copy.strides[0][1];
#pragma unroll UNROLL
    for (int line = 0; line < TILE; line += STEP) {
        if (x < tile.columns && y + line < tile.rows) Kind::store(copy, to + line * copy.strides[1][1], values[x][y + line]);
    }
}

// The same for 2-byte elements whose neighbours make aligned words on both sides. A thread turns two
// words at a time, which halves the instructions that bound the plain way.
extern "C" __global__ void tiles_in_pairs(const Copy copy) {
    constexpr int SIDE = TILE / 2, STEP = THREADS / SIDE;
    __shared__ unsigned words[2][SIDE][SIDE + 1];
    const Tile tile = tile_of_block(copy);
    const unsigned x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;

    const long long next_column = copy.strides[0][0], next_row = copy.strides[1][1];
    unsigned loaded[SIDE / STEP][2];
#pragma unroll
    for (int step = 0; step < SIDE / STEP; step++) {
        // Past the edges it reads the last pair again, so that no branch keeps its loads apart.
        const unsigned row = min(2 * x, tile.rows - 2), column = min(2 * (y + step * STEP), tile.columns - 2);
        const char *const from = tile.place.from + 2 * row + column * next_column;
        loaded[step][0] = __ldg((const unsigned *)from);
        loaded[step][1] = __ldg((const unsigned *)(from + next_column));
    }
#pragma unroll
    for (int step = 0; step < SIDE / STEP; step++) {
        words[0][x][y + step * STEP] = __byte_perm(loaded[step][0], loaded[step][1], 0x5410);
        words[1][x][y + step * STEP] = __byte_perm(loaded[step][0], loaded[step][1], 0x7632);
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < SIDE; line += STEP) {
        if (2 * x >= tile.columns || 2 * (y + line) >= tile.rows) break;
        char *const to = tile.place.to + 2 * (y + line) * next_row + 4 * x;
        *(unsigned *)to = words[0][y + line][x];
        *(unsigned *)(to + next_row) = words[1][y + line][x];
    }
}

#define KERNEL(name, ...) extern "C" __global__ void name(const Copy copy) { __VA_ARGS__(copy); }

KERNEL(elements_1, elements<Plain<unsigned char>>)
KERNEL(elements_2, elements<Plain<unsigned short>>)
KERNEL(elements_4, elements<Plain<unsigned>>)
KERNEL(elements_8, elements<Plain<uint2>>)
KERNEL(elements_16, elements<Plain<uint4>>)
KERNEL(elements_cast, elements<Cast>)
KERNEL(tiles_1, tiles<Plain<unsigned char>, 16>)
KERNEL(tiles_2, tiles<Plain<unsigned short>, 16>)
KERNEL(tiles_4, tiles<Plain<unsigned>, 16>)
KERNEL(tiles_8, tiles<Plain<uint2>, 4>)
KERNEL(tiles_cast, tiles<Cast, 1>)
