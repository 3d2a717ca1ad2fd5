// Copies many small pieces between pinned host memory and the device, where each DMA would cost
// microseconds. The list is the kernel's argument, so it needs no memory of its own.

constexpr int MAX_PIECES = 200;

struct Pieces {
    const uint4 *from[MAX_PIECES];
    uint4 *to[MAX_PIECES];
    unsigned vectors[MAX_PIECES];
};

// Each piece has `shares` blocks.
extern "C" __global__ void copy_pieces(const Pieces pieces, unsigned shares) {
    const unsigned piece = blockIdx.x / shares, vectors = pieces.vectors[piece];
    const uint4 *const from = pieces.from[piece];
    uint4 *const to = pieces.to[piece];
#pragma unroll 1
    for (unsigned index = blockIdx.x % shares * blockDim.x + threadIdx.x; index < vectors; index += shares * blockDim.x) {
        to[index] = from[index];
    }
}
