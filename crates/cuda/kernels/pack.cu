// Packs channels as they arrive from the host: floats as float32, and levels as the records of
// ir::Channel. A warp for each channel.

template <class Bits>
DEVICE void write_chunk(const Packed& matrix, u32 slot, u32 chunk, Bits bits_at) {
    u32 words[CHUNK_WORDS] = {};
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 bits = bits_at(chunk * 8 + i);
        if constexpr (BITS == 32)
            words[i % CHUNK_WORDS] = bits;
        else
            words[i / 2 / PAIRS_PER_WORD] |= bits << shift_of(i);
    }
    UNROLL for (u32 i = 0; i < CHUNK_WORDS; ++i) *word_at(matrix, slot, chunk, i) = words[i];
}

// Both of these return the channel's scale.
DEVICE f32 pack_floats(const Packed& matrix, u32 slot, const f32* row) {
    u32 largest = 0;
    for (u32 i = lane(); i < matrix.inputs; i += 32) largest = most(largest, magnitude(row[i]));
    const f32 scale = IS_FLOAT16 ? float16_scale(over_lanes<32>(largest, Larger())) : 1;
    for (u32 chunk = lane(); chunk < matrix.blocks * 8; chunk += 32) {
        write_chunk(matrix, slot, chunk, [&](u32 input) {
            const f32 value = input < matrix.inputs ? row[input] * inverse_of_scale(scale) : 0;
            return BITS == 32 ? bits_of(value) : narrow<BFLOAT>(value);
        });
    }
    return scale;
}

DEVICE f32 pack_levels(const Packed& matrix, u32 slot, const f32* record) {
    const u32 count = divide_up(matrix.inputs, 32);
    const f32* groups = record + 1;
    const u8* levels = reinterpret_cast<const u8*>(groups + 2 * count);
    u32 has_nan = 0;
    for (u32 chunk = lane(); chunk < matrix.blocks * 8; chunk += 32) {
        write_chunk(matrix, slot, chunk, [&](u32 input) {
            const u32 level = input < matrix.inputs ? levels[input] : 0;
            if (CODE == GROUPED_FP8) has_nan |= level % 128 == 127;
            return BITS == 8 && CODE != GROUPED_FP8 ? level ^ OFFSET : level;
        });
        const u32 word = chunk % 8 / 4;
        if (chunk % 4 > 0 || word + 1 > GROUP_WORDS) continue;
        const f32* group = groups + 2 * least(HAS_HALF_SCALES ? chunk / 4 : chunk / 8 * 2, count - 1);
        u16* words = groups_at<u16>(matrix, slot / 16, chunk / 8) + slot % 8 * 2 * GROUP_WORDS;
        words[2 * word + slot % 16 / 8] =
            to_float16(HAS_HALF_SCALES || word == 0 ? group[0] : -1024 - group[1]);
    }
    if (CODE != GROUPED_FP8) return *record;
    return over_lanes<32>(has_nan, Larger()) ? float_of(0x7fc00000) : *record * 256;
}

KERNEL(pack, Pack, 32) {
    const u32 slot = a.expert * a.matrix.tiles * 16 + slot_of(a.matrix, a.first + blockIdx.x);
    const f32* channel = a.channels + u64(blockIdx.x) * a.channel_words;
    const f32 scale = BITS < 16 ? pack_levels(a.matrix, slot, channel) : pack_floats(a.matrix, slot, channel);
    if (lane() == 0) a.matrix.scales[slot] = scale;
}
