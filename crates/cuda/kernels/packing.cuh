// The layout of packed matrices, for weights of BITS bits, which are bfloat16 if BFLOAT is set.
// Under 16 bits they are the levels of an ir::Format, which CODE names.
//
// A tile is 16 slots, each an output channel. A block is 64 inputs of a tile, in two halves, and a
// chunk is 8 inputs of a slot. In each half, lane 4g + t of a warp owns chunk t of slots g and
// 8 + g. The words of those two alternate, as the matrix instructions take them, and the lanes'
// words are interleaved a Piece at a time, so that a warp reads consecutive bytes.
//
// Each expert's tiles follow those of the one before.

constexpr u32 CHUNK_WORDS = BITS / 4;
constexpr u32 PIECE_WORDS = least(2 * CHUNK_WORDS, 4);
using Piece = Vector<PIECE_WORDS>;
constexpr u32 HALF_BYTES = 16 * 32 * BITS / 8;
// A block's weights are followed by its groups: for each g, words with a float16 for slot g and one
// for 8 + g. Those are the scales of each half, or else the block's and then any zero points.
constexpr bool HAS_HALF_SCALES = CODE == GROUPED_INT8 || CODE == GROUPED_FP8 || CODE == GROUPED_TABLE;
constexpr u32 GROUP_WORDS = HAS_HALF_SCALES || CODE == INT4_WITH_ZEROS ? 2 : BITS == 4;
using Groups = Vector<most(GROUP_WORDS, 1)>;
constexpr u32 GROUP_BYTES = 32 * GROUP_WORDS;
constexpr u32 BLOCK_BYTES = 2 * HALF_BYTES + GROUP_BYTES;
// Integers are stored with this added, unless they have zero points.
constexpr u32 OFFSET = BITS == 4 ? 8 : 128;

template <class T>
DEVICE T* half_at(const Packed& matrix, u32 tile, u32 half) {
    u8* start = matrix.weights + u64(tile) * matrix.blocks * BLOCK_BYTES;
    return reinterpret_cast<T*>(start + (half * HALF_BYTES + half / 2 * GROUP_BYTES));
}

template <class T>
DEVICE T* groups_at(const Packed& matrix, u32 tile, u32 block) {
    return reinterpret_cast<T*>(half_at<u8>(matrix, tile, 2 * block) + 2 * HALF_BYTES);
}

DEVICE u32* word_at(const Packed& matrix, u32 slot, u32 chunk, u32 word) {
    const u32 owner = slot % 8 * 4 + chunk % 4;
    const u32 own = 2 * word + slot % 16 / 8;
    Piece* pieces = half_at<Piece>(matrix, slot / 16, chunk / 4);
    return &pieces[own / PIECE_WORDS * 32 + owner].word[own % PIECE_WORDS];
}

// A gated matrix has eight gates in each tile, and then their partners.
DEVICE u32 slot_of(const Packed& matrix, u32 channel) {
    if (!matrix.gated) return channel;
    const u32 half = matrix.outputs / 2, within = channel % half;
    return within / 8 * 16 + channel / half * 8 + within % 8;
}

constexpr u32 PAIRS_PER_WORD = BITS < 16 ? 16 / BITS : 1;

// Where in its word weight `i` of a chunk lies. The two integers of a pair lie 16 bits apart, so that
// one mask takes both.
DEVICE constexpr u32 shift_of(u32 i) {
    return CODE == GROUPED_TABLE ? 4 * i : i / 2 % PAIRS_PER_WORD * BITS + i % 2 * 16;
}

// Of sixteen bytes, those that four nibbles name.
DEVICE u32 look_up(u32 a, u32 b, u32 c, u32 d, u32 nibbles) {
    const u32 within = nibbles & 0x7777, halves = 0x3210 | (nibbles & 0x8888) >> 1;
    return permute_bytes(permute_bytes(a, b, within), permute_bytes(c, d, within), halves);
}

// Pair `i` of a chunk as twice 16 bits, but for its channel's scale, from the word that holds it.
// The chunk is in this `half` of its block, and its slot on this `side` of the tile.
DEVICE u32 widen(u32 word, u32 i, const Groups& groups, u32 half, u32 side) {
    if constexpr (BITS >= 16) return word;
    auto twice = [&](u32 index) { return (groups.word[index] >> 16 * side & 0xffff) * 0x10001; };
    u32 pair;
    if constexpr (CODE == GROUPED_TABLE) {
        const u32 nibbles = word >> i / 2 * 16;
        pair = permute_bytes(look_up(TABLE_LOW_BYTES, nibbles), look_up(TABLE_HIGH_BYTES, nibbles),
                             i % 2 ? 0x7362 : 0x5140);
    } else if constexpr (CODE == GROUPED_FP8) {
        pair = from_e4m3_pair(word << (8 - shift_of(2 * i)));
    } else {
        // In float16, 0x6400 + n is 1024 + n, and 0xe400 + n its negative.
        const u32 levels = word >> shift_of(2 * i) & (2 * OFFSET - 1) * 0x10001;
        const u32 zero = CODE == INT4_WITH_ZEROS ? twice(GROUP_WORDS / 2) : (0xe400 + OFFSET) * 0x10001;
        pair = fma_pairs(levels | 0x64006400, 0x3c003c00, zero);
    }
    return GROUP_WORDS > 0 ? fma_pairs(pair, twice(HAS_HALF_SCALES ? half : 0), 0) : pair;
}

// A chunk as float32, for one thread that reads by itself.
DEVICE void read_chunk(const Packed& matrix, u32 slot, u32 chunk, f32 (&weights)[8]) {
    Groups groups = {};
    if constexpr (GROUP_WORDS > 0) {
        // The first word becomes this half's, since registers cannot be indexed.
        groups = groups_at<Groups>(matrix, slot / 16, chunk / 8)[slot % 8];
        if (HAS_HALF_SCALES && chunk % 8 >= 4) groups.word[0] = groups.word[GROUP_WORDS - 1];
    }
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 word = *word_at(matrix, slot, chunk, BITS == 32 ? i : i / 2 / PAIRS_PER_WORD);
        const u32 bits = widen(word, i / 2, groups, 0, slot % 16 / 8) >> i % 2 * 16;
        weights[i] = BITS == 32 ? float_of(word)
                     : BFLOAT   ? float_of(bits << 16)
                                : from_float16(bits);
    }
}
