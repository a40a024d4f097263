// Embeddings and norms, and the staging of rows for a matrix product.

constexpr u32 ROW_THREADS = 128;

DEVICE u32 entry_of(const Embed& a, u32 index) {
    const Row& row = a.rows[index];
    if (a.index == BY_TOKEN) return row.token;
    if (a.index == BY_SEGMENT) return row.segment;
    if (a.index == BY_POSITION) return row.position + a.position_offset;
    const u32 pad = a.position_offset;
    if (a.index == BY_PADDED_POSITION) return row.token == pad ? pad : pad + 1 + row.position;
    u32 others = 0;
    for (u32 back = 0; back <= row.position && back <= index; ++back) {
        others += a.rows[index - back].token != pad;
    }
    return row.token == pad ? pad : pad + others;
}

// A block for each row.
KERNEL(embed, Embed, ROW_THREADS) {
    const u32 entry = entry_of(a, blockIdx.x);
    const u32 width = a.table.inputs;
    f32* output = a.output + u64(blockIdx.x) * width;
    for (u32 chunk = threadIdx.x; chunk * 8 < width; chunk += ROW_THREADS) {
        f32 weights[8];
        read_chunk(a.table, entry, chunk, weights);
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 column = chunk * 8 + i;
            const f32 value = weights[i] * a.table.scales[entry] * a.scale;
            if (column < width) output[column] = a.add ? output[column] + value : value;
        }
    }
}

// A row of which each thread keeps N entries in registers, so that all the loads are in flight at
// once and a later pass needs none. What a block cannot hold is read again in each pass.
template <u32 N, class Read>
struct HeldRow {
    u32 width;
    Read read;
    decltype(read(0)) held[N];

    template <class Use>
    METHOD void for_each(Use use) const {
        UNROLL for (u32 i = 0; i < N; ++i)
            if (own_index<N>(i) < width) use(own_index<N>(i), held[i]);
        ROLLED for (u32 i = N * blockDim.x + threadIdx.x; i < width; i += blockDim.x)
            use(i, read(i));
    }
};

template <u32 N, class Read>
DEVICE HeldRow<N, Read> hold(u32 width, Read read) {
    HeldRow<N, Read> row{width, read};
    UNROLL for (u32 i = 0; i < N; ++i) row.held[i] = read(least(own_index<N>(i), width - 1));
    return row;
}

// Stages `value_of` each entry. A scale never spans two rows, so no result depends on its batch.
template <class Entries, class Value>
DEVICE void stage_row(const Staged& staged, u32 place, const Entries& row, Value value_of) {
    f32 factor = 1;
    if constexpr (IS_FLOAT16) {
        u32 largest = 0;
        row.for_each([&](u32, auto entry) { largest = most(largest, magnitude(value_of(entry))); });
        const f32 scale = float16_scale(over_block(largest, Larger()));
        if (threadIdx.x == 0) staged.scales[place] = scale;
        factor = inverse_of_scale(scale);
    }
    const StagedRow output = row_of(staged, place);
    row.for_each([&](u32 i, auto entry) { output[i] = to_element(value_of(entry) * factor); });
    ROLLED for (u32 i = row.width + threadIdx.x; i < staged.blocks * 64; i += blockDim.x)
        output[i] = 0;
}

// A block for each row.
ELASTIC_KERNEL(stage, Stage) {
    const f32* input = a.input + u64(blockIdx.x) * a.width;
    const auto row = hold<STAGE_HELD>(a.width, [&](u32 i) { return input[i]; });
    stage_row(a.staged, blockIdx.x, row, [](f32 x) { return x; });
}

// The same for a matrix whose inputs are reordered, or that has experts. With `routes` there is a
// block for each of those.
ELASTIC_KERNEL(gather, Gather) {
    const Route route = a.routes ? a.routes[blockIdx.x] : Route{0, blockIdx.x};
    if (route.expert == NONE) return;
    const f32* input = a.input + u64(a.chosen ? blockIdx.x / a.chosen : route.place) * a.width;
    const u32* order = a.order ? a.order + u64(route.expert) * a.width : nullptr;
    const auto row = hold<STAGE_HELD>(a.width, [&](u32 i) { return input[order ? order[i] : i]; });
    stage_row(a.staged, route.place, row, [](f32 x) { return x; });
}

// A block for each row. Its result is written as float32, or staged, or both. One that adds to its
// output stages nothing, and takes what is there as its shift.
ELASTIC_KERNEL(normalize, Norm) {
    struct Entry {
        f32 x, scale, shift;
    };
    const u64 start = u64(blockIdx.x) * a.width;
    const f32* shift = a.add ? a.output + start : a.shift;
    const auto row = hold<NORM_HELD>(a.width, [&](u32 i) {
        return Entry{a.input[start + i], a.scale[i], shift ? shift[i] : 0};
    });
    f32 mean = 0, squares = 0;
    if (a.centered) {
        row.for_each([&](u32, Entry it) { mean += it.x; });
        mean = over_block(mean, Plus()) / a.width;
    }
    row.for_each([&](u32, Entry it) { squares = fmaf(it.x - mean, it.x - mean, squares); });
    const f32 factor = 1 / sqrtf(over_block(squares, Plus()) / a.width + a.epsilon);
    auto normalized = [&](Entry it) {
        return ((it.x - mean) * factor * it.scale + it.shift) * a.gain;
    };
    if (a.output) row.for_each([&](u32 i, Entry it) { a.output[start + i] = normalized(it); });
    if (a.staged.rows) stage_row(a.staged, blockIdx.x, row, normalized);
}
