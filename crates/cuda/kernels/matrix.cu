// Embeddings, norms and matrix products.

constexpr u32 ROW_THREADS = 128;

// A block for each row.
KERNEL(embed, Embed, ROW_THREADS) {
    const Row& row = a.rows[blockIdx.x];
    const u32 entry = a.position_offset == NONE ? row.token : row.position + a.position_offset;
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

// Staged rows lie in groups of eight, with their chunks in the order of the lanes that take them.
constexpr u32 STAGED_WORDS = BITS == 32 ? 2 : 1;

DEVICE Words* staged_at(const Staged& staged, u32 row, u32 chunk) {
    const u64 index = (u64(row / 8) * staged.blocks * 2 + chunk / 4) * 32 + row % 8 * 4 + chunk % 4;
    return reinterpret_cast<Words*>(staged.rows) + index * STAGED_WORDS;
}

// A scale never spans two rows, so a row's result cannot depend on its batch.
DEVICE void stage_row(const Staged& staged, const f32* input, u32 width) {
    f32 scale = 1;
    if constexpr (IS_FLOAT16) {
        u32 largest = 0;
        for (u32 i = threadIdx.x; i < width; i += ROW_THREADS)
            largest = Larger()(largest, magnitude(input[i]));
        scale = float16_scale(over_block(largest, Larger()));
    }
    if (threadIdx.x == 0) staged.scales[blockIdx.x] = scale;
    for (u32 chunk = threadIdx.x; chunk < staged.blocks * 8; chunk += ROW_THREADS) {
        f32 values[8];
        take_chunk(input, width, chunk, scale, values);
        UNROLL for (u32 part = 0; part < STAGED_WORDS; ++part) {
            Words words;
            UNROLL for (u32 i = 0; i < 4; ++i) {
                words.word[i] = BITS == 32 ? bits_of(values[4 * part + i])
                                           : narrow_pair<BFLOAT>(values[2 * i], values[2 * i + 1]);
            }
            staged_at(staged, blockIdx.x, chunk)[part] = words;
        }
    }
}

// A block for each row.
KERNEL(stage, Stage, ROW_THREADS) {
    stage_row(a.staged, a.input + u64(blockIdx.x) * a.width, a.width);
}

// A block for each row. It also stages its output, if a product is to follow.
KERNEL(normalize, Norm, ROW_THREADS) {
    const f32* input = a.input + u64(blockIdx.x) * a.width;
    f32* output = a.output + u64(blockIdx.x) * a.width;
    f32 mean = 0, squares = 0;
    if (a.centered) {
        for (u32 i = threadIdx.x; i < a.width; i += ROW_THREADS) mean += input[i];
        mean = over_block(mean, Plus()) / a.width;
    }
    for (u32 i = threadIdx.x; i < a.width; i += ROW_THREADS)
        squares = fmaf(input[i] - mean, input[i] - mean, squares);
    const f32 factor = 1 / sqrtf(over_block(squares, Plus()) / a.width + a.epsilon);
    for (u32 i = threadIdx.x; i < a.width; i += ROW_THREADS) {
        output[i] = ((input[i] - mean) * factor * a.scale[i] + (a.shift ? a.shift[i] : 0)) * a.gain;
    }
    __syncthreads();
    if (a.staged.rows) stage_row(a.staged, output, a.width);
}

DEVICE f32 activate(u32 activation, f32 x) {
    switch (activation) {
        case RELU:
            return x < 0 ? 0 : x;
        case GELU:
            return x * 0.5f * (1 + erff(x * 0.70710678f));
        case GELU_TANH:
            return x * 0.5f * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case SILU:
            return x / (1 + expf(-x));
        default:
            return x;
    }
}

// Writes one row of the lane's two slots of a tile.
OUTLINED void finish(const Product& a, u32 tile, u32 row, f32 low, f32 high) {
    const Packed& matrix = a.matrix;
    const u32 slot = tile * 16 + lane() / 4, width = matrix.outputs >> matrix.gated;
    const u32 column = matrix.gated ? tile * 8 + lane() / 4 : slot;
    if (row >= a.rows || column >= width) return;
    f32* output = a.output + u64(row) * width + column;
    const f32 row_scale = a.staged.scales[row];
    low = activate(a.activation,
                   low * matrix.scales[slot] * row_scale + (a.bias ? a.bias[column] : 0));
    if (matrix.gated) {
        *output = low * (high * matrix.scales[slot + 8] * row_scale +
                         (a.bias ? a.bias[width + column] : 0));
        return;
    }
    output[0] = a.add ? output[0] + low : low;
    if (column + 8 >= width) return;
    high = activate(a.activation,
                    high * matrix.scales[slot + 8] * row_scale + (a.bias ? a.bias[column + 8] : 0));
    output[8] = a.add ? output[8] + high : high;
}

// Every sum is made of this many parts, which are added in order. With few rows they go to
// different warps, so that enough loads are in flight. With many, one warp makes them in turn.
constexpr u32 PARTS = 4;

// What a lane owns of a block.
struct Share {
    u32 words[4 * CHUNK_WORDS];
    u32 scales;
};

DEVICE Share fetch(const Packed& matrix, u32 tile, u32 block) {
    const u8* bytes = block_at(matrix, tile, block);
    Share share;
    UNROLL for (u32 i = 0; i < CHUNK_WORDS; ++i) {
        const Words words = load(bytes + i * 512 + lane() * 16);
        UNROLL for (u32 j = 0; j < 4; ++j) share.words[4 * i + j] = words.word[j];
    }
    share.scales = BITS == 4 ? reinterpret_cast<const u32*>(bytes + WEIGHT_BYTES)[lane() / 4] : 0;
    return share;
}

// A warp's work: TILES tiles by GROUPS groups of eight rows. Beyond the edges it repeats the last.
template <u32 TILES, u32 GROUPS>
struct Patch {
    const Product& a;
    u32 first_tile, first_group;

    using Sums = f32[TILES][GROUPS][4];

    METHOD u32 tile(u32 t) const { return least(first_tile + t, a.matrix.tiles - 1); }
    METHOD u32 row(u32 g) const { return least(first_group + g, (a.rows - 1) / 8) * 8; }

    METHOD void add_part(u32 part, Sums& sums) const {
        const u32 begin = a.matrix.blocks * part / PARTS,
                  end = a.matrix.blocks * (part + 1) / PARTS;
        if (begin == end) return;
        if constexpr (BITS == 32) {
            for (u32 chunk = begin * 8; chunk < end * 8; ++chunk) add_float32(chunk, sums);
        } else {
            // The next block's weights are on their way while this one's are multiplied.
            Share next[TILES];
            UNROLL for (u32 t = 0; t < TILES; ++t) next[t] = fetch(a.matrix, tile(t), begin);
            for (u32 block = begin; block < end; ++block) {
                Share shares[TILES];
                UNROLL for (u32 t = 0; t < TILES; ++t) {
                    shares[t] = next[t];
                    next[t] = fetch(a.matrix, tile(t), least(block + 1, end - 1));
                }
                add_block(block, shares, sums);
            }
        }
    }

    METHOD void add_block(u32 block, const Share (&shares)[TILES], Sums& sums) const {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            Words weights[TILES][2];
            UNROLL for (u32 t = 0; t < TILES; ++t) {
                UNROLL for (u32 side = 0; side < 2; ++side) {
                    const u32* words = shares[t].words + (2 * half + side) * CHUNK_WORDS;
                    weights[t][side] = widen(words, shares[t].scales >> 16 * side & 0xffff);
                }
            }
            UNROLL for (u32 g = 0; g < GROUPS; ++g) {
                const Words inputs =
                    load(staged_at(a.staged, row(g), block * 8 + half * 4) + lane());
                UNROLL for (u32 t = 0; t < TILES; ++t)
                    multiply<BFLOAT>(sums[t][g], weights[t], inputs);
            }
        }
    }

    // Tensor cores have no float32, so each lane makes the four sums that they would leave it.
    METHOD void add_float32(u32 chunk, Sums& sums) const {
        UNROLL for (u32 t = 0; t < TILES; ++t) {
            f32 weights[2][8];
            UNROLL for (u32 side = 0; side < 2; ++side)
                read_chunk(a.matrix, tile(t) * 16 + side * 8 + lane() / 4, chunk, weights[side]);
            UNROLL for (u32 g = 0; g < GROUPS; ++g) {
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    const Words* staged =
                        staged_at(a.staged, row(g) + lane() % 4 * 2 + i % 2, chunk);
                    const Words inputs[2] = {load(staged), load(staged + 1)};
                    UNROLL for (u32 k = 0; k < 8; ++k) {
                        sums[t][g][i] = fmaf(weights[i / 2][k], float_of(inputs[k / 4].word[k % 4]),
                                             sums[t][g][i]);
                    }
                }
            }
        }
    }

    METHOD void write(const Sums& sums) const {
        UNROLL for (u32 t = 0; t < TILES; ++t) {
            UNROLL for (u32 g = 0; g < GROUPS; ++g) {
                UNROLL for (u32 i = 0; i < 2; ++i) {
                    finish(a, first_tile + t, (first_group + g) * 8 + lane() % 4 * 2 + i,
                           sums[t][g][i], sums[t][g][2 + i]);
                }
            }
        }
    }
};

#define FOR_EACH_SUM                                                               \
    UNROLL for (u32 t = 0; t < TILES; ++t) UNROLL for (u32 g = 0; g < GROUPS; ++g) \
        UNROLL for (u32 i = 0; i < 4; ++i)

// A block for each patch, with a warp for each part. Blocks that share weights are neighbours.
template <u32 TILES, u32 GROUPS>
DEVICE void parts_at_once(const Product& a) {
    const u32 across = (a.rows - 1) / (8 * GROUPS) + 1;
    const Patch<TILES, GROUPS> patch{a, blockIdx.x / across * TILES, blockIdx.x % across * GROUPS};
    __shared__ f32 parts[PARTS][TILES][GROUPS][4][32];
    f32 sums[TILES][GROUPS][4] = {};
    patch.add_part(warp(), sums);
    FOR_EACH_SUM parts[warp()][t][g][i][lane()] = sums[t][g][i];
    __syncthreads();
    if (warp() > 0) return;
    FOR_EACH_SUM sums[t][g][i] = 0;
    for (u32 part = 0; part < PARTS; ++part)
        FOR_EACH_SUM sums[t][g][i] += parts[part][t][g][i][lane()];
    patch.write(sums);
}

KERNEL(product_of_8, Product, 32 * PARTS) { parts_at_once<1, 1>(a); }
KERNEL(product_of_32, Product, 32 * PARTS) { parts_at_once<2, 4>(a); }

// A block for 8 tiles by 128 rows. Its warps, four by two, find each other's loads in the L1 cache.
KERNEL(product_of_128, Product, 256) {
    constexpr u32 TILES = 2, GROUPS = 8;
    const u32 across = (a.rows - 1) / 128 + 1;
    const u32 tile = (blockIdx.x / across * 4 + warp() % 4) * TILES;
    const u32 group = (blockIdx.x % across * 2 + warp() / 4) * GROUPS;
    if (tile >= a.matrix.tiles || group * 8 >= a.rows) return;
    const Patch<TILES, GROUPS> patch{a, tile, group};
    f32 totals[TILES][GROUPS][4] = {};
    ROLLED for (u32 part = 0; part < PARTS; ++part) {
        f32 sums[TILES][GROUPS][4] = {};
        patch.add_part(part, sums);
        FOR_EACH_SUM totals[t][g][i] += sums[t][g][i];
    }
    patch.write(totals);
}
