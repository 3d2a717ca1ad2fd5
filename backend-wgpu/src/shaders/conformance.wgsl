// The kernels that the conformance suite asks for. Each entry point uses its own bindings.

struct Pair { first: u32, second: u32 }

@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read> y: array<u32>;
@group(0) @binding(2) var<storage, read_write> sums: array<u32>;
@group(0) @binding(3) var<uniform> factor_and_count: Pair;

@compute @workgroup_size(64)
fn axpy(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    for (var index = id.x; index < factor_and_count.second; index += 64u * groups.x) {
        sums[index] = factor_and_count.first * x[index] + y[index];
    }
}

@group(0) @binding(0) var<storage, read_write> values: array<u32>;
@group(0) @binding(1) var<uniform> amount_and_count: vec2<u32>;

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    for (var index = id.x; index < amount_and_count.y; index += 64u * groups.x) {
        values[index] += amount_and_count.x;
    }
}

@group(0) @binding(1) var<storage, read_write> copies: array<u32>;
@group(0) @binding(2) var<uniform> count_and_delay: Pair;

@compute @workgroup_size(64)
fn slow_copy(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    // WGSL has no clock. A xorshift never reaches 0, which the compiler cannot know.
    var state = id.x + 1u;
    for (var step = 0u; step < min(10u * count_and_delay.second, 50000u); step++) {
        state ^= state << 13u;
        state ^= state >> 17u;
        state ^= state << 5u;
    }
    for (var index = id.x + u32(state == 0u); index < count_and_delay.first; index += 64u * groups.x) {
        copies[index] = x[index];
    }
}
