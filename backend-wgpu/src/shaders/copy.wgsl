// The copies that wgpu refuses: at any byte offset, and within one buffer.
// Both sides are bound `read_write`, since one buffer cannot be bound in two ways at once.

// Offsets are in bytes, from the start of each binding.
struct Copy { src_offset: u32, dst_offset: u32, size: u32 }

@group(0) @binding(0) var<storage, read_write> src: array<u32>;
@group(0) @binding(1) var<storage, read_write> dst: array<u32>;
@group(0) @binding(2) var<uniform> copy: Copy;

const THREADS = 256u;

fn whole_word(offset: u32) -> u32 {
    let shift = 8u * (offset % 4u);
    let low = src[offset / 4u];
    if shift == 0u {
        return low;
    }
    return (low >> shift) | (src[offset / 4u + 1u] << (32u - shift));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    let end = copy.dst_offset + copy.size;
    for (var word = copy.dst_offset / 4u + id.x; 4u * word < end; word += groups.x * THREADS) {
        let start = 4u * word;
        if start >= copy.dst_offset && start + 4u <= end {
            dst[word] = whole_word(start - copy.dst_offset + copy.src_offset);
            continue;
        }
        var value = dst[word];
        for (var byte = max(start, copy.dst_offset); byte < min(start + 4u, end); byte++) {
            let offset = byte - copy.dst_offset + copy.src_offset;
            let shift = 8u * (byte % 4u);
            let bits = (src[offset / 4u] >> (8u * (offset % 4u))) & 0xFFu;
            value = (value & ~(0xFFu << shift)) | (bits << shift);
        }
        dst[word] = value;
    }
}
