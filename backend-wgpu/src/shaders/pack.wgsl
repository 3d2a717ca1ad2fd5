// Measures tiles, or packs them into the scratch buffer. Neighbours share words there, so bits are merged
// into tiles that start out as zeros.

@group(0) @binding(0) var<storage, read> raw: array<u32>;
@group(0) @binding(1) var<storage, read_write> scratch: array<atomic<u32>>;

const SAMPLE = 16u;
const ELEMENTS_PER_ZERO = 8u;
// The zeros are counted after the exponents.
const ZEROS = 256u;

var<workgroup> counts: array<atomic<u32>, ZEROS + 1>;
// Each exponent's code, with the number of its bits in the top byte.
var<workgroup> codes: array<u32, 256>;

var<private> words: array<u32, GROUP / 4>;
var<private> is_masked: bool;
// The word that is being written, its bits so far, and how many those are.
var<private> next_word: u32;
var<private> pending: u32;
var<private> filled: u32;

fn element_at(index: u32) -> u32 {
    let bit = index * job.bits;
    return (words[bit / 32] >> (bit % 32)) & low_bits(job.bits);
}

fn exponent_of(element: u32) -> u32 {
    return (element >> (job.bits - 9)) & 0xff;
}

// All threads call this. Each gets the rank of the exponent that has its number.
fn fit(thread: u32, size: u32, whole_groups: u32) -> u32 {
    atomicStore(&counts[thread], 0u);
    atomicStore(&counts[ZEROS], 0u);
    workgroupBarrier();
    let sampled = 8 * SAMPLE / job.bits;
    for (var index = 0u; index < sampled && size == GROUP; index++) {
        let element = element_at(index);
        atomicAdd(&counts[select(exponent_of(element), ZEROS, element == 0)], 1u);
    }
    workgroupBarrier();
    let zeros = atomicLoad(&counts[ZEROS]);
    is_masked = zeros * ELEMENTS_PER_ZERO > whole_groups * sampled;
    if thread == 0 && !is_masked {
        atomicAdd(&counts[0], zeros);
    }
    workgroupBarrier();
    let count = atomicLoad(&counts[thread]);
    var rank = select(RANKS, 0u, count > 0);
    for (var other = 0u; other < 256 && rank < RANKS; other++) {
        rank += u32(atomicLoad(&counts[other]) + u32(other < thread) > count);
    }
    if rank < 3 {
        codes[thread] = (2u << 24) | rank;
    } else if rank < RANKS {
        codes[thread] = (rank << 24) | low_bits(rank - 1);
    } else {
        codes[thread] = ((ESCAPE + 8) << 24) | (thread << ESCAPE) | low_bits(ESCAPE);
    }
    workgroupBarrier();
    return rank;
}

fn coded_length() -> u32 {
    let per_group = 8 * GROUP / job.bits;
    var bits = select(0u, per_group, is_masked);
    var any_set = 0u;
    for (var index = 0u; index < per_group; index++) {
        let element = element_at(index);
        let coded = (codes[exponent_of(element)] >> 24) + job.bits - 8;
        any_set |= element;
        bits += select(job.bits, coded, job.has_exponents != 0) * u32(element != 0 || !is_masked);
    }
    return select(min(GROUP, (bits + 7) / 8), 0u, any_set == 0);
}

fn put_byte(tile: u32, place: u32, value: u32) {
    atomicOr(&scratch[tile + place / 4], value << (place % 4 * 8));
}

// `value` has no bit set above its `count`, which is at most 32.
fn put(value: u32, count: u32) {
    pending |= value << filled;
    if filled + count >= 32 {
        atomicOr(&scratch[next_word], pending);
        next_word++;
        pending = (value >> 1) >> (31 - filled);
    }
    filled = (filled + count) % 32;
}

fn encode() {
    let per_group = 8 * GROUP / job.bits;
    let mantissa = job.bits - 9;
    for (var index = 0u; index < per_group && is_masked; index++) {
        put(u32(element_at(index) != 0), 1u);
    }
    for (var index = 0u; index < per_group; index++) {
        let element = element_at(index);
        if is_masked && element == 0 {
            continue;
        }
        if job.has_exponents == 0 {
            put(element, job.bits);
            continue;
        }
        let code = codes[exponent_of(element)];
        put(code & 0xffffff, code >> 24);
        put(((element >> (job.bits - 1)) << mantissa) | (element & low_bits(mantissa)), mantissa + 1);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = id.x * max(job.stride, 1u);
    let size = group_size(number, thread);
    for (var index = 0u; 4 * index < size; index++) {
        words[index] = raw[job.first + (number * TILE + thread * GROUP) / 4 + index];
    }
    let rank = fit(thread, size, min(job.size - number * TILE, TILE) / GROUP);
    let length = select(size, coded_length(), size == GROUP);
    let start = place_group(thread, length);
    if job.stride != 0 {
        if thread == THREADS - 1 {
            atomicStore(&scratch[id.x], (start + length + UNIT - 1) / UNIT);
        }
        return;
    }

    let tile = start_of(id.x);
    if rank < RANKS {
        put_byte(tile, rank, thread);
    }
    if thread == 0 {
        put_byte(tile, RANKS, u32(is_masked));
    }
    put_byte(tile, LENGTHS_START + thread, length);
    next_word = tile + start / 4;
    filled = start % 4 * 8;
    if length == size {
        for (var index = 0u; 4 * index < size; index++) {
            let count = 8 * min(size - 4 * index, 4u);
            put(words[index] & low_bits(count), count);
        }
    } else if length > 0 {
        encode();
    }
    if pending != 0 {
        atomicOr(&scratch[next_word], pending);
    }
}
