// The layout of packed matrices, for weights of BITS bits, which are bfloat16 if BFLOAT is set.
//
// A tile is 16 slots, each an output channel. A block is 64 inputs of a tile, and a chunk is 8
// inputs of a slot. Lane 4g + t of a warp owns four chunks of a block: chunks t and 4 + t of slots
// g and 8 + g. The lanes' bytes are interleaved by sixteens, so a warp reads 512 bytes in a row.

constexpr u32 CHUNK_WORDS = BITS / 4;
constexpr u32 WEIGHT_BYTES = 16 * 64 * BITS / 8;
// In int4 the weights are followed by a float16 scale for each slot: g, 8 + g, g + 1, and so on.
constexpr u32 BLOCK_BYTES = WEIGHT_BYTES + (BITS == 4 ? 32 : 0);
// Integers are stored with this added.
constexpr u32 OFFSET = BITS == 4 ? 8 : 128;
// Rows of input are in float16 for every format but these.
constexpr bool IS_FLOAT16 = BITS != 32 && !BFLOAT;

DEVICE u8* block_at(const Packed& matrix, u32 tile, u32 block) {
    return matrix.weights + (u64(tile) * matrix.blocks + block) * BLOCK_BYTES;
}

DEVICE u32* word_at(const Packed& matrix, u32 slot, u32 chunk, u32 word) {
    const u32 owner = slot % 8 * 4 + chunk % 4;
    const u32 own = (chunk % 8 / 4 * 2 + slot % 16 / 8) * CHUNK_WORDS + word;
    return reinterpret_cast<u32*>(block_at(matrix, slot / 16, chunk / 8)) + own / 4 * 128 +
           owner * 4 + own % 4;
}

DEVICE u16* group_scale_at(const Packed& matrix, u32 slot, u32 block) {
    u8* scales = block_at(matrix, slot / 16, block) + WEIGHT_BYTES;
    return reinterpret_cast<u16*>(scales) + slot % 8 * 2 + slot % 16 / 8;
}

// A gated matrix has eight gates in each tile, and then their partners.
DEVICE u32 slot_of(const Packed& matrix, u32 channel) {
    if (!matrix.gated) return channel;
    const u32 half = matrix.outputs / 2, within = channel % half;
    return within / 8 * 16 + channel / half * 8 + within % 8;
}

// The two weights of a pair lie 16 bits apart, so that one mask takes both.
constexpr u32 PAIRS_PER_WORD = BITS < 16 ? 16 / BITS : 1;

// A chunk as four pairs of 16 bits, but for its channel's scale.
DEVICE Words widen(const u32* words, u32 group_scale) {
    Words pairs;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        u32 pair = words[i / PAIRS_PER_WORD];
        if constexpr (BITS < 16) {
            // In float16, 0x6400 + n is 1024 + n, and 0xe400 + n its negative.
            pair = (pair >> i % PAIRS_PER_WORD * BITS & (2 * OFFSET - 1) * 0x10001) | 0x64006400;
            pair = fma_pairs(pair, 0x3c003c00, (0xe400 + OFFSET) * 0x10001);
        }
        pairs.word[i] = BITS == 4 ? fma_pairs(pair, group_scale * 0x10001, 0) : pair;
    }
    return pairs;
}

// The same as float32, for one thread that reads by itself.
DEVICE void read_chunk(const Packed& matrix, u32 slot, u32 chunk, f32 (&weights)[8]) {
    u32 words[CHUNK_WORDS];
    UNROLL for (u32 i = 0; i < CHUNK_WORDS; ++i) words[i] = *word_at(matrix, slot, chunk, i);
    if constexpr (BITS == 32) {
        UNROLL for (u32 i = 0; i < CHUNK_WORDS; ++i) weights[i] = float_of(words[i]);
    } else {
        const Words pairs = widen(words, BITS == 4 ? *group_scale_at(matrix, slot, chunk / 8) : 0);
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 bits = pairs.word[i / 2] >> i % 2 * 16;
            weights[i] = BFLOAT ? float_of(bits << 16) : from_float16(bits);
        }
    }
}

// Unlike the values themselves, these order NaN above all, so a maximum does not hide it.
DEVICE u32 magnitude(f32 value) { return bits_of(value) & 0x7fffffff; }

// The power of two that brings the largest magnitude to between 2^13 and 2^14. Dividing by it is
// exact, and keeps models such as T5, whose activations pass 65,504, within float16.
DEVICE f32 float16_scale(u32 largest) {
    const u32 exponent = largest >> 23;
    return float_of((exponent < 40 ? 27 : exponent - 13) << 23);
}

// Inputs beyond the last are zero.
DEVICE void take_chunk(const f32* row, u32 width, u32 chunk, f32 scale, f32 (&values)[8]) {
    UNROLL for (u32 i = 0; i < 8; ++i)
        values[i] = chunk * 8 + i < width ? row[chunk * 8 + i] / scale : 0;
}

DEVICE f32 round_to_integer(f32 value) {
    return fminf(fmaxf(rintf(value), -f32(OFFSET)), OFFSET - 1);
}

// Eight lanes hold a group. Its largest weight becomes -8 or -7, whichever errs less in all.
DEVICE f32 choose_group_scale(const f32 (&values)[8]) {
    f32 above = 0, below = 0;
    UNROLL for (f32 value : values) above = fmaxf(above, value), below = fmaxf(below, -value);
    above = over_lanes<8>(above, Larger()), below = over_lanes<8>(below, Larger());
    f32 scales[2], errors[2] = {};
    UNROLL for (u32 i = 0; i < 2; ++i) {
        const f32 scale = from_float16(to_float16((below >= above ? below : -above) / (8 - i)));
        scales[i] = scale == 0 ? 0x1p-24f : scale;
        UNROLL for (f32 value : values) {
            const f32 error = round_to_integer(value / scales[i]) * scales[i] - value;
            errors[i] += error * error;
        }
        errors[i] = over_lanes<8>(errors[i], Plus());
    }
    return errors[1] < errors[0] ? scales[1] : scales[0];
}

// A warp for each of the channels that have arrived as float32.
KERNEL(pack, Pack, 32) {
    const Packed& matrix = a.matrix;
    const f32* row = a.channels + u64(blockIdx.x) * matrix.inputs;
    const u32 slot = slot_of(matrix, a.first + blockIdx.x), chunks = matrix.blocks * 8;
    u32 largest = 0;
    for (u32 i = lane(); i < matrix.inputs; i += 32) largest = Larger()(largest, magnitude(row[i]));
    largest = over_lanes<32>(largest, Larger());
    f32 scale = IS_FLOAT16 ? float16_scale(largest) : 1;
    if (BITS < 16 && largest >> 23 > 40) scale = float_of(largest) / (BITS == 8 ? 127 : 1024);
    if (lane() == 0) matrix.scales[slot] = scale;

    for (u32 first = 0; first < chunks; first += 32) {
        const u32 chunk = first + lane();
        f32 values[8];
        take_chunk(row, matrix.inputs, chunk, scale, values);
        const f32 group_scale = BITS == 4 ? choose_group_scale(values) : 1;
        if (chunk >= chunks) continue;
        if (BITS == 4 && chunk % 8 == 0)
            *group_scale_at(matrix, slot, chunk / 8) = to_float16(group_scale);
        u32 words[CHUNK_WORDS] = {};
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const f32 value = values[i];
            if constexpr (BITS == 32) {
                words[i % CHUNK_WORDS] = bits_of(value);
            } else {
                const u32 bits = BITS == 16 ? narrow<BFLOAT>(value)
                                            : u32(round_to_integer(value / group_scale) + OFFSET);
                words[i / 2 / PAIRS_PER_WORD] |= bits
                                                 << (i / 2 % PAIRS_PER_WORD * BITS + i % 2 * 16);
            }
        }
        UNROLL for (u32 i = 0; i < CHUNK_WORDS; ++i) *word_at(matrix, slot, chunk, i) = words[i];
    }
}
