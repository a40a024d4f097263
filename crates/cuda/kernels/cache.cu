// The paged cache, for heads padded to HEAD elements of BITS bits, bfloat16 if BFLOAT is set.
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

DEVICE Element* head_at(const Paging& paging, const Reach& reach, u32 page, u32 head) {
    u8* layer = paging.layer + paging.pages[reach.pages + page] * paging.page_bytes;
    return reinterpret_cast<Element*>(layer) + head * 2 * PAGE * HEAD;
}

// The grid is rows by heads, with a warp for each head. The first `rotated` heads of a row are
// rotated. If there are any, the last of them are the `heads` keys to be stored.
KERNEL(store, Store, THREADS) {
    f32* row = a.value + u64(blockIdx.x) * a.width;
    const u32 own = blockIdx.y * WARPS + warp(), half = a.size / 2;
    const u32 count = most(a.rotated, a.heads), head = own + a.heads - count;
    for (u32 i = lane(); i < half && own < a.rotated; i += 32) {
        const f32* angle = a.angles + u64(blockIdx.x) * a.size + i;
        f32* pair = row + own * a.size + i;
        const f32 x = pair[0], y = pair[half], cosine = angle[0], sine = angle[half];
        pair[0] = x * cosine - y * sine;
        pair[half] = y * cosine + x * sine;
    }
    __syncwarp();
    const Reach reach = reach_of(a.paging, blockIdx.x);
    // A head that is only rotated has wrapped round.
    if (head >= a.heads || reach.length == 0) return;
    const u32 position = a.paging.rows[blockIdx.x].position, slot = position % PAGE;
    Element* page = head_at(a.paging, reach, position / PAGE, head);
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
        page[key_at(slot, 32 * i + lane())] =
            to_element(is_sound ? saturated(keys[i]) : float_of(0x7fc00000));
        page[value_at(slot, 32 * i + lane())] = to_element(is_sound ? saturated(values[i]) : 0);
    }
}
