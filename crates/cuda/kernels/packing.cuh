// The layout of packed matrices, for weights of BITS bits, which are bfloat16 if BFLOAT is set.
//
// A tile is 16 slots, each an output channel. A block is 64 inputs of a tile, in two halves, and a
// chunk is 8 inputs of a slot. In each half, lane 4g + t of a warp owns chunk t of slots g and
// 8 + g. The words of those two alternate, as the matrix instructions take them, and the lanes'
// words are interleaved a Piece at a time, so that a warp reads consecutive bytes.

constexpr u32 CHUNK_WORDS = BITS / 4;
constexpr u32 PIECE_WORDS = least(2 * CHUNK_WORDS, 4);
using Piece = Vector<PIECE_WORDS>;
constexpr u32 HALF_BYTES = 16 * 32 * BITS / 8;
// In int4 the weights are followed by a float16 scale for each slot: g, 8 + g, g + 1, and so on.
constexpr u32 GROUP_SCALE_BYTES = BITS == 4 ? 32 : 0;
constexpr u32 BLOCK_BYTES = 2 * HALF_BYTES + GROUP_SCALE_BYTES;
// Integers are stored with this added.
constexpr u32 OFFSET = BITS == 4 ? 8 : 128;

template <class T>
DEVICE T* half_at(const Packed& matrix, u32 tile, u32 half) {
    u8* start = matrix.weights + u64(tile) * matrix.blocks * BLOCK_BYTES;
    return reinterpret_cast<T*>(start + (half * HALF_BYTES + half / 2 * GROUP_SCALE_BYTES));
}

template <class T>
DEVICE T* group_scales_at(const Packed& matrix, u32 tile, u32 block) {
    return reinterpret_cast<T*>(half_at<u8>(matrix, tile, 2 * block) + 2 * HALF_BYTES);
}

DEVICE u32* word_at(const Packed& matrix, u32 slot, u32 chunk, u32 word) {
    const u32 owner = slot % 8 * 4 + chunk % 4;
    const u32 own = 2 * word + slot % 16 / 8;
    Piece* pieces = half_at<Piece>(matrix, slot / 16, chunk / 4);
    return &pieces[own / PIECE_WORDS * 32 + owner].word[own % PIECE_WORDS];
}

DEVICE u16* group_scale_at(const Packed& matrix, u32 slot, u32 block) {
    return group_scales_at<u16>(matrix, slot / 16, block) + slot % 8 * 2 + slot % 16 / 8;
}

// A gated matrix has eight gates in each tile, and then their partners.
DEVICE u32 slot_of(const Packed& matrix, u32 channel) {
    if (!matrix.gated) return channel;
    const u32 half = matrix.outputs / 2, within = channel % half;
    return within / 8 * 16 + channel / half * 8 + within % 8;
}

// The two weights of a pair lie 16 bits apart, so that one mask takes both.
constexpr u32 PAIRS_PER_WORD = BITS < 16 ? 16 / BITS : 1;

// Pair `i` of a chunk as twice 16 bits, but for its channel's scale, from the word that holds it.
// A zero point would take the place of OFFSET, and be stored beside the group's scale.
DEVICE u32 widen(u32 word, u32 i, u32 group_scale) {
    if constexpr (BITS >= 16) return word;
    // In float16, 0x6400 + n is 1024 + n, and 0xe400 + n its negative.
    const u32 levels = word >> i % PAIRS_PER_WORD * BITS & (2 * OFFSET - 1) * 0x10001;
    const u32 pair = fma_pairs(levels | 0x64006400, 0x3c003c00, (0xe400 + OFFSET) * 0x10001);
    return BITS == 4 ? fma_pairs(pair, group_scale * 0x10001, 0) : pair;
}

// A chunk as float32, for one thread that reads by itself.
DEVICE void read_chunk(const Packed& matrix, u32 slot, u32 chunk, f32 (&weights)[8]) {
    const u32 group_scale = BITS == 4 ? *group_scale_at(matrix, slot, chunk / 8) : 0;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 word = *word_at(matrix, slot, chunk, BITS == 32 ? i : i / 2 / PAIRS_PER_WORD);
        const u32 bits = widen(word, i / 2, group_scale) >> i % 2 * 16;
        weights[i] = BITS == 32 ? float_of(word)
                     : BFLOAT   ? float_of(bits << 16)
                                : from_float16(bits);
    }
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
    for (u32 i = lane(); i < matrix.inputs; i += 32) largest = most(largest, magnitude(row[i]));
    largest = over_lanes<32>(largest, Larger());
    f32 scale = IS_FLOAT16 ? float16_scale(largest) : 1;
    if (BITS < 16 && largest >> 23 > 40) scale = float_of(largest) / (BITS == 8 ? 127 : 1024);
    if (lane() == 0) matrix.scales[slot] = scale;

    for (u32 first = 0; first < chunks; first += 32) {
        const u32 chunk = first + lane();
        f32 values[8];
        UNROLL for (u32 i = 0; i < 8; ++i)
            values[i] = chunk * 8 + i < matrix.inputs ? row[chunk * 8 + i] / scale : 0;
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
