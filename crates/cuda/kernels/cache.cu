// The paged cache, for heads padded to HEAD elements of BITS bits, bfloat16 if BFLOAT is set. If
// FP8_MANTISSA is not zero, the cache has 8-bit floats with so many bits of mantissa, which become
// float16 as they are read.
//
// A layer of a page has, for each key-value head, its 16 keys and then its 16 values, both in the
// order that lanes load them for the matrix instructions.

constexpr u32 WARPS = 4, THREADS = 32 * WARPS;
constexpr u32 PAGE = 16;

// Keeps a number within the range of 16 bits. NaN stays NaN.
DEVICE f32 saturated(f32 value) {
    constexpr f32 LARGEST = BFLOAT ? 0x1.fep127f : 65504;
    return BITS == 32 ? value : value > LARGEST ? LARGEST : value < -LARGEST ? -LARGEST : value;
}

#if FP8_MANTISSA
using Cached = u8;
using Eight = Vector<2>;

// As ir::Fp8::round.
DEVICE Cached to_cached(f32 value) {
    constexpr u32 DROPPED = 23 - FP8_MANTISSA, BIAS = FP8_MANTISSA == 3 ? 7 : 15;
    constexpr u32 ROUNDER = (128 - BIAS + DROPPED) << 23;
    const u32 bits = least(magnitude(value), bits_of(FP8_MANTISSA == 3 ? 448 : 57344));
    const u32 normal = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const u32 size = bits < (128 - BIAS) << 23 ? bits_of(float_of(bits) + float_of(ROUNDER)) - ROUNDER
                                               : normal - ((127 - BIAS) << FP8_MANTISSA);
    return value != value ? 0x7f : bits_of(value) >> 31 << 7 | size;
}

DEVICE Words widen(const Eight& eight) {
    Words words;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        u32 pair = permute_bytes(eight.word[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
        if (FP8_MANTISSA == 3) {
            // Only NaN's bits carry into the top one of the exponent.
            pair = from_e4m3_pair(pair);
            pair = fma_pairs(pair | ((pair + 0x00800080) & 0x40004000), 0x5c005c00, 0);
        }
        words.word[i] = pair;
    }
    return words;
}

DEVICE f32 from_cached(Cached cached) { return from_float16(widen({{cached}}).word[0] & 0xffff); }
#else
using Cached = Element;
using Eight = Words;
DEVICE Cached to_cached(f32 value) { return to_element(saturated(value)); }
DEVICE Words widen(const Eight& eight) { return eight; }

DEVICE f32 from_cached(Cached cached) {
    if constexpr (BITS == 32) return cached;
    return BFLOAT ? float_of(u32(cached) << 16) : from_float16(cached);
}
#endif

DEVICE u32 key_at(u32 slot, u32 column) {
    return ((slot / 8 * (HEAD / 32) + column / 32) * 32 + slot % 8 * 4 + column % 32 / 8) * 8 +
           column % 8;
}

DEVICE u32 value_at(u32 slot, u32 column) {
    const u32 owner = column % 8 * 4 + slot % 8 / 2;
    return PAGE * HEAD + (column / 16 * 32 + owner) * 8 + column % 16 / 8 * 4 + slot / 8 * 2 +
           slot % 2;
}

DEVICE Reach reach_of(const Paging& paging, u32 row) {
    const Row& own = paging.rows[row];
    return *(paging.is_source ? &own.source : &own.own);
}

DEVICE Cached* head_at(const Paging& paging, const Reach& reach, u32 page, u32 head) {
    u8* layer = paging.layer + paging.pages[reach.pages + page] * paging.page_bytes;
    return reinterpret_cast<Cached*>(layer) + head * 2 * PAGE * HEAD;
}

// The grid is rows by heads, with a warp for each head. The first `rotated` heads of a row are
// rotated. If there are any, the last of them are the `heads` keys to be stored.
KERNEL(store, Store, THREADS) {
    f32* row = a.value + u64(blockIdx.x) * a.width;
    const u32 own = blockIdx.y * WARPS + warp();
    const u32 count = most(a.rotated, a.heads), head = own + a.heads - count;
    const u32 partner = a.turns_neighbours ? 1 : a.pairs;
    for (u32 i = lane(); i < a.pairs && own < a.rotated; i += 32) {
        const f32* angle = a.angles + u64(blockIdx.x) * 2 * a.pairs + i;
        f32* pair = row + own * a.size + (i << a.turns_neighbours);
        const f32 x = pair[0], y = pair[partner], cosine = angle[0], sine = angle[a.pairs];
        pair[0] = x * cosine - y * sine;
        pair[partner] = y * cosine + x * sine;
    }
    __syncwarp();
    const Reach reach = reach_of(a.paging, blockIdx.x);
    // A head that is only rotated has wrapped round.
    if (head >= a.heads || reach.length == 0) return;
    const u32 position = a.paging.rows[blockIdx.x].position, slot = position % PAGE;
    Cached* page = head_at(a.paging, reach, position / PAGE, head);
    const f32* input = row + a.column + head * a.size;
    f32 keys[HEAD / 32], values[HEAD / 32];
    UNROLL for (u32 i = 0; i < HEAD / 32; ++i) {
        const u32 column = 32 * i + lane();
        keys[i] = column < a.size ? input[column] : 0;
        values[i] = column < a.size ? input[a.heads * a.size + column] : 0;
    }
    UNROLL for (u32 i = 0; i < HEAD / 32; ++i) {
        // Earlier rows give this one a weight of zero, which would not cancel a value of NaN. In
        // the key, NaN reaches only the rows that see it.
        const bool is_sound = keys[i] * 0 == values[i] * 0;
        page[key_at(slot, 32 * i + lane())] = to_cached(is_sound ? keys[i] : float_of(0x7fc00000));
        page[value_at(slot, 32 * i + lane())] = to_cached(is_sound ? values[i] : 0);
    }
}
