// What `pack.wgsl` and `unpack.wgsl` share. core/src/pack/tile.rs describes the format. A workgroup works on
// one tile, and each of its threads on one group.

const THREADS = 256u;
const GROUP = 128u;
const TILE = THREADS * GROUP;
const UNIT = 128u;
const RANKS = 12u;
const ESCAPE = RANKS - 1;
const LENGTHS_START = 16u;
const GROUPS_START = LENGTHS_START + THREADS;

struct Job {
    // The word of the binding at which the raw bytes start, and how many there are.
    first: u32,
    size: u32,
    bits: u32,
    has_exponents: u32,
    // Unless this is 0, every so many tiles are measured, and none is packed.
    stride: u32,
    // The word of the packed binding at which each tile starts, and then their end.
    starts: array<vec4<u32>, STARTS / 4>,
}

@group(0) @binding(2) var<uniform> job: Job;

var<workgroup> lengths: array<u32, THREADS>;
var<workgroup> sums: array<u32, 16>;

// `count` is from 1 to 32.
fn low_bits(count: u32) -> u32 {
    return 0xffffffffu >> (32 - count);
}

fn start_of(tile: u32) -> u32 {
    return job.starts[tile / 4][tile % 4];
}

fn group_size(tile: u32, thread: u32) -> u32 {
    return min(job.size - min(job.size, tile * TILE + thread * GROUP), GROUP);
}

// Where this thread's group starts in its tile. All threads call this.
fn place_group(thread: u32, length: u32) -> u32 {
    lengths[thread] = length;
    workgroupBarrier();
    var start = 0u;
    for (var other = thread / 16 * 16; other < thread; other++) {
        start += lengths[other];
    }
    if thread % 16 == 15 {
        sums[thread / 16] = start + length;
    }
    workgroupBarrier();
    for (var other = 0u; other < thread / 16; other++) {
        start += sums[other];
    }
    return GROUPS_START + start;
}
