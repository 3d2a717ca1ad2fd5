// Each thread makes one of `count` elements. Weights are BF16, two to a word, and everything else is F32.

struct Norm { count: u32, epsilon: f32 }
struct Pair { count: u32, extent: u32 }
struct Attention { count: u32, head_size: u32, group: u32, cache_width: u32, cache_length: u32, position: u32 }

@group(0) @binding(0) var<storage, read> weights: array<u32>;
@group(0) @binding(0) var<storage, read> first: array<f32>;

// For kernels with two tensors.
@group(0) @binding(1) var<storage, read_write> updated: array<f32>;
@group(0) @binding(2) var<uniform> count: u32;
@group(0) @binding(2) var<uniform> row: Pair;

// For kernels with three.
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<uniform> norm: Norm;
@group(0) @binding(3) var<uniform> size: Pair;
@group(0) @binding(3) var<uniform> a: Attention;

fn widened(word: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xFFFF0000u));
}

@compute @workgroup_size(64)
fn widen(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < count { updated[id.x] = widened(weights[id.x / 2u])[id.x % 2u]; }
}

@compute @workgroup_size(64)
fn rms_norm(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= norm.count { return; }
    var squares = 0.0;
    for (var j = 0u; j < norm.count; j++) { squares += x[j] * x[j]; }
    let weight = widened(weights[id.x / 2u])[id.x % 2u];
    out[id.x] = weight * x[id.x] / sqrt(squares / f32(norm.count) + norm.epsilon);
}

@compute @workgroup_size(64)
fn matvec(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= size.count { return; }
    let words = size.extent / 2u;
    var sum = 0.0;
    for (var j = 0u; j < words; j++) {
        sum += dot(widened(weights[id.x * words + j]), vec2(x[2u * j], x[2u * j + 1u]));
    }
    out[id.x] = sum;
}

@compute @workgroup_size(64)
fn rotate(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= size.count { return; }
    let half = size.extent / 2u;
    let pair = id.x % half;
    var other: f32;
    if id.x % size.extent < half { other = -x[id.x + half]; } else { other = x[id.x - half]; }
    out[id.x] = x[id.x] * first[2u * pair] + other * first[2u * pair + 1u];
}

@compute @workgroup_size(64)
fn append(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < row.count { updated[row.extent * row.count + id.x] = first[id.x]; }
}

@compute @workgroup_size(64)
fn score(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x / a.cache_length;
    let seen = id.x % a.cache_length;
    if id.x >= a.count || seen > a.position { return; }
    let key = seen * a.cache_width + head / a.group * a.head_size;
    var sum = 0.0;
    for (var j = 0u; j < a.head_size; j++) { sum += first[head * a.head_size + j] * x[key + j]; }
    out[id.x] = sum / sqrt(f32(a.head_size));
}

@compute @workgroup_size(64)
fn attend(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= a.count { return; }
    let head = id.x / a.head_size;
    let column = head / a.group * a.head_size + id.x % a.head_size;
    let scores = head * a.cache_length;
    var highest = first[scores];
    for (var seen = 1u; seen <= a.position; seen++) { highest = max(highest, first[scores + seen]); }
    var total = 0.0;
    var sum = 0.0;
    for (var seen = 0u; seen <= a.position; seen++) {
        let weight = exp(first[scores + seen] - highest);
        total += weight;
        sum += weight * x[seen * a.cache_width + column];
    }
    out[id.x] = sum / total;
}

@compute @workgroup_size(64)
fn gate(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < count { updated[id.x] *= first[id.x] / (1.0 + exp(-first[id.x])); }
}

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < count { updated[id.x] += first[id.x]; }
}
