@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<u32>;
@group(0) @binding(2) var<uniform> rounds: u32;

@compute @workgroup_size(256)
fn churn(@builtin(local_invocation_index) index: u32) {
    var value = x[index % 64];
    for (var done = 0u; done < rounds; done++) {
        value = value * (2 * value + 1) + 1;
    }
    out[index % 64] = value;
}
