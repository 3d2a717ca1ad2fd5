// Copies a box of elements between two strided arrays, once for each pair of starts, and casts them.
// The casts give the bits that core's `strided/cast.rs` does. They use no floats, whose rounding and
// subnormals WGSL leaves open.

// A header defines these constants, for each of which the shader is compiled anew:
// - FORMATS and WIDTHS, of the source's elements and of the destination's;
// - PACK, how many neighbours along the first axis make an item: one, or a word of the destination.

const THREADS = 256u;
const TILE = 64u;
const STEP = THREADS / TILE;
const IS_CAST = FORMATS.x != FORMATS.y;

const F64 = 0u;
const F32 = 1u;
const F16 = 2u;
const BF16 = 3u;
const E4M3 = 4u;
const E5M2 = 5u;
const E4M3FNUZ = 6u;
const E8M0 = 8u;

// Each pair has the source first. Offsets and strides are in bytes, and wrap if they are negative.
struct Copy {
    axis_count: u32,
    // The items, or the tiles, of all boxes.
    count: u32,
    // The innermost comes first: its two strides, and its length.
    axes: array<vec4<u32>, 6>,
    // Two pairs in each.
    starts: array<vec4<u32>, 1000>,
}

// Both sides are bound `read_write`, since one buffer cannot be bound in two ways at once.
@group(0) @binding(0) var<storage, read_write> src: array<u32>;
@group(0) @binding(1) var<storage, read_write> dst: array<atomic<u32>>;
@group(0) @binding(2) var<uniform> copy: Copy;

var<workgroup> tile: array<u32, TILE * TILE / PACK>;

const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const QUIET_NAN = 0x7fc00000u;

// A finite float with fewer than 8 bits of exponent, as an `f32`.
fn widen(magnitude: u32, mantissa_bits: u32, bias: u32) -> u32 {
    if magnitude == 0u {
        return 0u;
    }
    let subnormal = mantissa_bits - min(firstLeadingBit(magnitude), mantissa_bits);
    return (magnitude << (23u - mantissa_bits + subnormal)) + ((127u - bias - subnormal) << 23u);
}

// Drops low bits, and rounds to nearest even.
fn round_off(bits: u32, dropped: u32) -> u32 {
    return (bits + (1u << (dropped - 1u)) - 1u + ((bits >> dropped) & 1u)) >> dropped;
}

// Drops low bits, and rounds to odd, which keeps a later rounding from going the wrong way.
fn cut_off(bits: u32, dropped: u32) -> u32 {
    let kept = bits >> dropped;
    return kept | u32((kept << dropped) != bits);
}

fn from_f64(low: u32, high: u32) -> u32 {
    let exponent = (high >> 20u) & 0x7ffu;
    // 26 bits, of which the last stands for all that follow.
    let mantissa = (1u << 25u) | ((high & 0xfffffu) << 5u) | cut_off(low, 27u);
    if exponent > 1150u {
        let is_nan = exponent == 0x7ffu && mantissa != (1u << 25u);
        return (high & SIGN) | select(INFINITE, QUIET_NAN, is_nan);
    }
    let dropped = min(899u - min(exponent, 897u), 28u);
    let kept = select(cut_off(mantissa, dropped), round_off(mantissa, dropped), FORMATS.y == F32);
    return (high & SIGN) | (((max(exponent, 897u) - 897u) << 23u) + kept);
}

fn from_8_bits(byte: u32) -> u32 {
    let format = FORMATS.x;
    let sign = (byte >> 7u) << 31u;
    let magnitude = byte & 0x7fu;
    if format == E8M0 {
        return select(max(byte << 23u, 1u << 22u), QUIET_NAN, byte == 0xffu);
    } else if format == E5M2 && magnitude >= 0x7cu {
        return sign | INFINITE | (magnitude & 3u);
    } else if (format == E4M3 && magnitude == 0x7fu) || (format >= E4M3FNUZ && byte == 0x80u) {
        return sign | QUIET_NAN;
    }
    let is_e4m3 = format == E4M3 || format == E4M3FNUZ;
    return sign | widen(magnitude, select(2u, 3u, is_e4m3), select(15u, 7u, is_e4m3) + u32(format >= E4M3FNUZ));
}

fn to_f16(bits: u32) -> u32 {
    let magnitude = bits & ~SIGN;
    let exponent = magnitude >> 23u;
    var rounded = min(round_off(magnitude - (112u << 23u), 13u), 0x7c00u);
    if exponent < 113u {
        rounded = round_off((magnitude & 0x7fffffu) | 0x800000u, min(126u - exponent, 25u));
    }
    return ((bits & SIGN) >> 16u) | select(rounded, 0x7e00u, magnitude > INFINITE);
}

// The low word, and the high one.
fn to_f64(bits: u32) -> vec2<u32> {
    let magnitude = bits & ~SIGN;
    if magnitude == 0u {
        return vec2(0u, bits);
    }
    let subnormal = 23u - min(firstLeadingBit(magnitude), 23u);
    let normal = magnitude << subnormal;
    let rebias = select(896u - subnormal, 1792u, magnitude >= INFINITE);
    return vec2(normal << 29u, (bits & SIGN) | ((normal >> 3u) + (rebias << 20u)));
}

// An element of at most a word, as the destination has it. One on its way to `F64` is an `f32`.
fn load(at: u32) -> u32 {
    let word = src[at / 4u];
    var bits = (word >> (8u * (at % 4u))) & (0xffffffffu >> (32u - 8u * min(WIDTHS.x, 4u)));
    if !IS_CAST {
        return bits;
    }
    if FORMATS.x == F64 {
        bits = from_f64(word, src[at / 4u + 1u]);
    } else if FORMATS.x == F16 {
        let magnitude = bits & 0x7fffu;
        let finite = widen(magnitude, 10u, 15u);
        bits = ((bits >> 15u) << 31u) | select(finite, INFINITE | (magnitude & 0x3ffu), magnitude >= 0x7c00u);
    } else if FORMATS.x == BF16 {
        bits <<= 16u;
    } else if FORMATS.x != F32 {
        bits = from_8_bits(bits);
    }
    // A NaN keeps only its sign.
    bits = select(bits, (bits & SIGN) | QUIET_NAN, (bits & ~SIGN) > INFINITE);
    if FORMATS.y == F16 {
        return to_f16(bits);
    }
    return select(bits, round_off(bits, 16u), FORMATS.y == BF16);
}

fn load_item(at: u32) -> u32 {
    let stride = copy.axes[0].x;
    if PACK == 4u {
        return load(at) | (load(at + stride) << 8u) | (load(at + 2u * stride) << 16u) | (load(at + 3u * stride) << 24u);
    } else if PACK == 2u {
        return load(at) | (load(at + stride) << 16u);
    }
    return load(at);
}

fn store(at: u32, item: u32) {
    let size = PACK * WIDTHS.y;
    if size == 4u {
        atomicStore(&dst[at / 4u], item);
    } else if size == 8u {
        let words = to_f64(item);
        atomicStore(&dst[at / 4u], words.x);
        atomicStore(&dst[at / 4u + 1u], words.y);
    } else {
        // The rest of the word is another thread's.
        let shift = 8u * (at % 4u);
        atomicAnd(&dst[at / 4u], ~(select(0xffffu, 0xffu, size == 1u) << shift));
        atomicOr(&dst[at / 4u], item << shift);
    }
}

// `position` counts along the axes from `first` on, and then through the boxes.
fn locate(first: u32, position: u32) -> vec2<u32> {
    var at = vec2(0u);
    var left = position;
    for (var axis = first; axis < copy.axis_count; axis++) {
        at += (left % copy.axes[axis].z) * copy.axes[axis].xy;
        left /= copy.axes[axis].z;
    }
    return at + select(copy.starts[left / 2u].xy, copy.starts[left / 2u].zw, left % 2u == 1u);
}

@compute @workgroup_size(THREADS)
fn elements(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    for (var index = id.x; index < copy.count; index += groups.x * THREADS) {
        let at = locate(0u, index * PACK);
        if !IS_CAST && WIDTHS.x > 4u {
            for (var word = 0u; word < WIDTHS.x / 4u; word++) {
                atomicStore(&dst[at.y / 4u + word], src[at.x / 4u + word]);
            }
            continue;
        }
        store(at.y, load_item(at.x));
    }
}

// A group reads its tile along the rows' axis and writes it along the columns', so both are coalesced.
// The tile holds items. The exclusive or keeps each of its lines in different banks, either way.
@compute @workgroup_size(THREADS)
fn tiles(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let columns = copy.axes[0];
    let rows = copy.axes[1];
    let across = (columns.z + TILE - 1u) / TILE;
    let down = (rows.z + TILE - 1u) / TILE;
    let items = TILE / PACK;
    for (var index = group.x; index < copy.count; index += groups.x) {
        let column = index % across * TILE;
        let row = index / across % down * TILE;
        let at = locate(2u, index / across / down) + row * rows.xy + column * columns.xy;
        let item_count = min(items, (columns.z - column) / PACK);
        let row_count = min(TILE, rows.z - row);

        let own_row = thread % TILE;
        let own = at.x + min(own_row, row_count - 1u) * rows.x;
        if IS_CAST {
            for (var x = thread / TILE; x < item_count; x += STEP) {
                tile[x * TILE + (own_row ^ x)] = load_item(own + x * PACK * columns.x);
            }
        } else {
            // Four loads run together, and past the edges they read the last item again. With casts,
            // that much code would take a software adapter seconds to compile.
            for (var first = thread / TILE; first < item_count; first += 4u * STEP) {
                let x = first + vec4(0u, 1u, 2u, 3u) * STEP;
                let starts = own + min(x, vec4(item_count - 1u)) * PACK * columns.x;
                let loaded = vec4(load_item(starts.x), load_item(starts.y), load_item(starts.z), load_item(starts.w));
                let places = x * TILE + (vec4(own_row) ^ x);
                tile[places.x] = loaded.x;
                tile[places.y] = loaded.y;
                tile[places.z] = loaded.z;
                tile[places.w] = loaded.w;
            }
        }
        workgroupBarrier();
        let own_item = thread % items;
        for (var y = thread / items; y < row_count && own_item < item_count; y += THREADS / items) {
            store(at.y + y * rows.y + own_item * PACK * columns.y, tile[own_item * TILE + (y ^ own_item)]);
        }
        workgroupBarrier();
    }
}
