// Kernels that depend on no format.

constexpr u32 THREADS = 128;

// In these three the grid is rows by columns, with a thread for each.
KERNEL(take_floats, Input, THREADS) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const u64 at = u64(blockIdx.x) * a.width + column;
    if (column < a.width) a.output[at] = a.rows[blockIdx.x].has_floats ? a.floats[at] : 0;
}

KERNEL(unfold, Unfold, THREADS) {
    const u32 row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= a.width) return;
    const u64 end = u64(row) * a.input_width + column;
    const u32 other = (end - a.before) / a.input_width;
    bool is_inside = end >= a.before && other < gridDim.x;
    for (u32 i = least(row, other); is_inside && i < most(row, other); ++i)
        is_inside = a.rows[i + 1].position == a.rows[i].position + 1;
    f32* output = a.output + u64(row) * a.width + column;
    *output = (a.add ? *output : 0) + (is_inside ? a.input[end - a.before] : 0);
}

KERNEL(mean_of_rows, Mean, THREADS) {
    const u32 first = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= a.width) return;
    f32 sum = 0, count = 0;
    for (u32 row = first; row < gridDim.x && a.rows[row].position == row - first; ++row)
        if (row - first >= a.skipped) sum += a.input[u64(row) * a.width + column], ++count;
    a.output[u64(first) * a.width + column] = sum / fmaxf(count, 1);
}

// A block for each row.
KERNEL(angles, Angles, THREADS) {
    f32* output = a.output + u64(blockIdx.x) * 2 * a.count;
    const Row row = a.rows[blockIdx.x];
    const f32* frequencies = row.is_extended && a.extended ? a.extended : a.frequencies;
    for (u32 i = threadIdx.x; i < a.count; i += THREADS) {
        const f32 angle = f32(row.position) * frequencies[i];
        output[i] = cosf(angle) * a.gain;
        output[a.count + i] = sinf(angle) * a.gain;
    }
}

// A block for each row, and a warp for each of ir::NormHeads::each_run.
KERNEL(norm_heads, NormHeads, THREADS) {
    for (u32 run = warp(); run < a.queries + a.keys; run += THREADS / 32) {
        const bool is_key = run >= a.queries;
        const u32 size = is_key ? a.key_size : a.query_size;
        const u32 start = is_key ? a.queries * a.query_size + (run - a.queries) * size : run * size;
        f32* elements = a.value + u64(blockIdx.x) * a.width + start;
        const f32* scale = a.scales + (a.shares_scales ? is_key * a.query_size : start);
        f32 mean = 0, squares = 0;
        if (a.centered) {
            for (u32 i = lane(); i < size; i += 32) mean += elements[i];
            mean = over_lanes<32>(mean, Plus()) / size;
        }
        for (u32 i = lane(); i < size; i += 32) squares += (elements[i] - mean) * (elements[i] - mean);
        const f32 factor = 1 / sqrtf(over_lanes<32>(squares, Plus()) / size + a.epsilon);
        for (u32 i = lane(); i < size; i += 32) elements[i] = (elements[i] - mean) * factor * scale[i];
    }
}

// The grid is rows by columns, with a thread for each.
KERNEL(multiply_rows, Multiply, THREADS) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const u64 at = u64(blockIdx.x) * a.width + column;
    if (column < a.width) a.value[at] *= a.by[a.has_one_factor ? blockIdx.x : at];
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
