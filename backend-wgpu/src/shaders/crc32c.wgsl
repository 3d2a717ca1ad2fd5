// CRC-32C in parallel. `CrcPlan` in tensorferry-core explains the scheme and the parameters.

struct Plan { vectors: u32, tail_bytes: u32, stride: u32, finish: u32, inversions: u32 }

@group(0) @binding(0) var<storage, read> data: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> result: atomic<u32>;
@group(0) @binding(2) var<uniform> plan: Plan;

const THREADS = 256u;
// The reflected polynomial, which is also x^32.
const POLYNOMIAL = 0x82F63B78u;

var<workgroup> table: array<u32, THREADS>;
var<workgroup> partial: array<u32, THREADS>;

fn multiply(a: u32, factor: u32) -> u32 {
    var b = factor;
    var product = 0u;
    for (var bit = 0u; bit < 32u; bit++) {
        product ^= b * ((a >> (31u - bit)) & 1u);
        b = (b >> 1u) ^ (POLYNOMIAL * (b & 1u));
    }
    return product;
}

// Multiplies by the stride, five bits at a time: 32 entries lie in 32 banks, so no lookups conflict.
fn advance(sum: u32) -> u32 {
    return table[sum & 31u] ^ table[32u + ((sum >> 5u) & 31u)] ^ table[64u + ((sum >> 10u) & 31u)]
        ^ table[96u + ((sum >> 15u) & 31u)] ^ table[128u + ((sum >> 20u) & 31u)]
        ^ table[160u + ((sum >> 25u) & 31u)] ^ table[192u + (sum >> 30u)];
}

fn fold(sums: vec4<u32>, next: vec4<u32>) -> vec4<u32> {
    return vec4(advance(sums.x), advance(sums.y), advance(sums.z), advance(sums.w)) ^ next;
}

fn first_bytes(vector: vec4<u32>, count: u32) -> vec4<u32> {
    let bytes = vec4<u32>(clamp(vec4(i32(count)) - vec4(0, 4, 8, 12), vec4(0), vec4(4)));
    return select(vector & ((vec4(1u) << (8u * (bytes & vec4(3u)))) - 1u), vector, bytes == vec4(4u));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) lane: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    table[lane] = multiply((lane & 31u) << (5u * min(lane >> 5u, 6u)), plan.stride);
    workgroupBarrier();

    let thread = group.x * THREADS + lane;
    let threads = groups.x * THREADS;
    var sums = vec4(0u);
    if thread < plan.vectors {
        let last = plan.vectors - 1u - thread;
        for (var index = last % threads; index < last; index += threads) {
            sums = fold(sums, data[index]);
        }
        sums = fold(sums, first_bytes(data[last], select(16u, plan.tail_bytes, thread == 0u)));
    }
    var sum = multiply(sums.x, POLYNOMIAL) ^ sums.y;
    sum = multiply(sum, POLYNOMIAL) ^ sums.z;
    partial[lane] = multiply(sum, POLYNOMIAL) ^ sums.w;

    var weight = multiply(POLYNOMIAL, POLYNOMIAL);
    weight = multiply(weight, weight);
    for (var step = 1u; step < THREADS; step *= 2u) {
        workgroupBarrier();
        if lane % (2u * step) == 0u {
            partial[lane] ^= multiply(partial[lane + step], weight);
            weight = multiply(weight, weight);
        }
    }
    if lane == 0u {
        sum = multiply(partial[0], plan.finish);
        for (var rest = group.x; rest != 0u; rest >>= 1u) {
            if (rest & 1u) == 1u {
                sum = multiply(sum, weight);
            }
            weight = multiply(weight, weight);
        }
        atomicXor(&result, sum ^ select(0u, plan.inversions, group.x == 0u));
    }
}
