@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read> y: array<u32>;
@group(0) @binding(2) var<storage, read_write> sums: array<u32>;

@compute @workgroup_size(64)
fn accumulate(@builtin(local_invocation_index) index: u32) {
    sums[index] += x[index] + y[index];
}

@compute @workgroup_size(64)
fn sum(@builtin(local_invocation_index) index: u32) {
    sums[index] = x[index] + y[index];
}
