// Kernels that depend on no format.

constexpr u32 THREADS = 128;

// A block for each row.
KERNEL(angles, Angles, THREADS) {
    f32* output = a.output + u64(blockIdx.x) * 2 * a.count;
    for (u32 i = threadIdx.x; i < a.count; i += THREADS) {
        const f32 angle = f32(a.rows[blockIdx.x].position) * a.frequencies[i];
        output[i] = cosf(angle);
        output[a.count + i] = sinf(angle);
    }
}

// A block for each row, and a warp for each head.
KERNEL(norm_heads, NormHeads, THREADS) {
    for (u32 head = warp(); head < a.queries + a.keys; head += THREADS / 32) {
        f32* elements = a.value + u64(blockIdx.x) * a.width + head * a.size;
        const f32* scale = a.scales + (head < a.queries ? 0 : a.size);
        f32 squares = 0;
        for (u32 i = lane(); i < a.size; i += 32) squares += elements[i] * elements[i];
        const f32 factor = 1 / sqrtf(over_lanes<32>(squares, Plus()) / a.size + a.epsilon);
        for (u32 i = lane(); i < a.size; i += 32) elements[i] = elements[i] * factor * scale[i];
    }
}

// A block for each pick.
KERNEL(take_picked_rows, PickedRows, THREADS) {
    const f32* input = a.input + u64(a.picks[blockIdx.x].row) * a.width;
    f32* output = a.output + u64(blockIdx.x) * a.width;
    for (u32 i = threadIdx.x; i < a.width; i += THREADS) output[i] = input[i];
}

// A thread has the same place in every page, so the copies take effect in their order.
KERNEL(copy_pages, Copies, THREADS) {
    const u64 words = a.page_bytes / sizeof(Words);
    Words* pages = a.cache;
    for (u64 i = u64(blockIdx.x) * THREADS + threadIdx.x; i < words;
         i += u64(gridDim.x) * THREADS) {
        for (u32 copy = 0; copy < a.count; ++copy) {
            pages[a.copies[copy].to * words + i] = pages[a.copies[copy].from * words + i];
        }
    }
}

// Only reads, to measure the memory's bandwidth.
KERNEL(sweep, Sweep, THREADS) {
    const u64 words = a.bytes / sizeof(Words), stride = u64(gridDim.x) * THREADS;
    u32 mixed = 0;
    _Pragma("unroll 4") for (u64 i = u64(blockIdx.x) * THREADS + threadIdx.x; i < words;
                             i += stride) {
        const Words read = load(a.memory + i);
        mixed ^= read.word[0] ^ read.word[1] ^ read.word[2] ^ read.word[3];
    }
    // Without a use, the loads would be compiled away. No pattern of real data gives this number.
    if (mixed == 0x9e3779b9) *a.sink = mixed;
}
