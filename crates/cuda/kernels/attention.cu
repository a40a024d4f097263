// The paged cache, for heads padded to HEAD elements of BITS bits, bfloat16 if BFLOAT is set.
//
// A layer of a page has, for each key-value head, its 16 keys and then its 16 values, both in the
// order that lanes load them for the matrix instructions.

constexpr u32 WARPS = 4, THREADS = 32 * WARPS;
constexpr u32 PAGE = 16;
// Below every score, and finite, so that a page with nothing to see changes nothing.
constexpr f32 LOWEST = -3e38f;

#if BITS == 32
using Element = f32;
DEVICE Element to_element(f32 value) { return value; }
#else
using Element = u16;
// It saturates, but keeps NaN.
DEVICE Element to_element(f32 value) {
    constexpr f32 LARGEST = BFLOAT ? 0x1.fep127f : 65504;
    return narrow<BFLOAT>(value > LARGEST ? LARGEST : value < -LARGEST ? -LARGEST : value);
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

DEVICE const Reach& reach_of(const Paging& paging, u32 row) {
    return paging.is_source ? paging.rows[row].source : paging.rows[row].own;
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
    const u32 count = Larger()(a.rotated, a.heads), head = own + a.heads - count;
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
        page[key_at(slot, 32 * i + lane())] = to_element(is_sound ? keys[i] : float_of(0x7fc00000));
        page[value_at(slot, 32 * i + lane())] = to_element(is_sound ? values[i] : 0);
    }
}

// One head of one row.
struct Query {
    u32 row, head, position, visible;

    METHOD const f32* input(const Attend& a) const {
        return a.queries + u64(row) * a.width + head * a.size;
    }
    METHOD f32* output(const Attend& a) const {
        return a.output + (u64(row) * gridDim.y * a.group + head) * a.size;
    }

    METHOD f32 score(const Attend& a, f32 product, u32 key) const {
        if (key >= visible || key + a.window <= position || position + a.window <= key)
            return MINUS_INFINITY;
        f32 bias = 0;
        if (a.relative) {
            const u32 column =
                a.reach + key < position ? 0 : least(a.reach + key - position, 2 * a.reach);
            bias = a.relative[head * (2 * a.reach + 1) + column];
        } else if (a.slopes) {
            const f32 rounded = float_of(to_bfloat16(f32(key)) << 16);
            bias = float_of(to_bfloat16(a.slopes[head] * rounded) << 16) * a.scale;
        }
        const f32 scaled = product * a.scale;
        return (a.softcap ? a.softcap * tanhf(scaled / a.softcap) : scaled) + bias;
    }
};

// The queries that share a page table and a key-value head are counted by row, then by head.
DEVICE Query query_at(const Attend& a, const Reach& reach, u32 index) {
    const u32 row = reach.first_row + index / a.group, position = a.paging.rows[row].position;
    return {row, blockIdx.y * a.group + index % a.group, position,
            a.paging.is_source ? reach.length : position + 1};
}

#if BITS == 32

// A warp takes one query at a time, with a lane for each key and then for each column.
DEVICE void attend_tile(const Attend& a, const Reach& reach, u32 first, u32 end) {
    __shared__ f32 weights[WARPS][32];
    for (u32 index = first + warp(); index < end; index += WARPS) {
        const Query query = query_at(a, reach, index);
        f32 top = LOWEST, total = 0, sums[HEAD / 32] = {};
        for (u32 start = 0; start < query.visible; start += 32) {
            const u32 key = least(start + lane(), query.visible - 1);
            const Element* keys = head_at(a.paging, reach, key / PAGE, blockIdx.y);
            f32 product = 0;
            for (u32 i = 0; i < a.size; ++i)
                product = fmaf(query.input(a)[i], keys[key_at(key % PAGE, i)], product);
            const f32 score = query.score(a, product, start + lane()), before = top;
            top = fmaxf(top, over_lanes<32>(score, Larger()));
            weights[warp()][lane()] = expf(score - top);
            __syncwarp();
            const f32 fade = expf(before - top);
            total *= fade;
            UNROLL for (f32& sum : sums) sum *= fade;
            for (u32 key = start; key < least(start + 32, query.visible); ++key) {
                const Element* values = head_at(a.paging, reach, key / PAGE, blockIdx.y);
                const f32 weight = weights[warp()][key - start];
                total += weight;
                UNROLL for (u32 i = 0; i < HEAD / 32; ++i)
                    sums[i] = fmaf(weight, values[value_at(key % PAGE, 32 * i + lane())], sums[i]);
            }
            __syncwarp();
        }
        UNROLL for (u32 i = 0; i < HEAD / 32; ++i) {
            if (32 * i + lane() < a.size) query.output(a)[32 * i + lane()] = sums[i] / total;
        }
    }
}

#else

// A running softmax for a lane's two queries, which are rows lane / 4 and eight further on.
struct Running {
    f32 top[2] = {LOWEST, LOWEST}, total[2] = {};
    f32 sums[HEAD / 8][4] = {};
};

// `visible` is how many of the page's slots any of the queries sees. The rest may hold anything.
DEVICE void attend_page(const Attend& a, const Query (&queries)[2],
                        const Words (&inputs)[HEAD / 32][2], const Element* page, u32 first_key,
                        u32 visible, Running& running) {
    const Words* words = reinterpret_cast<const Words*>(page) + lane();
    const u32 pair = lane() % 4 * 2;
    f32 scores[2][4] = {};
    UNROLL for (u32 half = 0; half < 2; ++half) {
        UNROLL for (u32 i = 0; i < HEAD / 32; ++i)
            multiply<BFLOAT>(scores[half], inputs[i], load(words + half * HEAD + i * 32));
    }
    u32 weights[2][2];
    UNROLL for (u32 side = 0; side < 2; ++side) {
        f32 own[4], top = running.top[side];
        UNROLL for (u32 i = 0; i < 4; ++i) {
            own[i] = queries[side].score(a, scores[i / 2][2 * side + i % 2],
                                         first_key + i / 2 * 8 + pair + i % 2);
            top = fmaxf(top, own[i]);
        }
        top = over_lanes<4>(top, Larger());
        const f32 fade = expf(running.top[side] - top);
        running.top[side] = top;
        running.total[side] *= fade;
        UNROLL for (f32& weight : own) running.total[side] += weight = expf(weight - top);
        UNROLL for (auto& sums : running.sums) sums[2 * side] *= fade, sums[2 * side + 1] *= fade;
        UNROLL for (u32 half = 0; half < 2; ++half)
            weights[half][side] = narrow_pair<BFLOAT>(own[2 * half], own[2 * half + 1]);
    }
    // A weight of zero would not cancel a NaN that another sequence left behind.
    u32 masks[2];
    UNROLL for (u32 half = 0; half < 2; ++half) {
        const u32 slot = 8 * half + pair;
        masks[half] = slot + 1 < visible ? ~0u : slot < visible ? 0xffff : 0;
    }
    UNROLL for (u32 i = 0; i < HEAD / 16; ++i) {
        const Words values = load(words + 2 * HEAD + i * 32);
        UNROLL for (u32 j = 0; j < 2; ++j) {
            mma<BFLOAT>(running.sums[2 * i + j], weights[0][0], weights[0][1], weights[1][0],
                        weights[1][1], values.word[2 * j] & masks[0],
                        values.word[2 * j + 1] & masks[1]);
        }
    }
}

// Joins the warps' results in their order. The last warp is left with the answers.
DEVICE void merge(Running& running) {
    __shared__ f32 tops[WARPS][16], totals[WARPS][16], sums[HEAD / 8][4][32];
    UNROLL for (u32 side = 0; side < 2; ++side) {
        const f32 total = over_lanes<4>(running.total[side], Plus());
        if (lane() % 4) continue;
        tops[warp()][8 * side + lane() / 4] = running.top[side];
        totals[warp()][8 * side + lane() / 4] = total;
    }
    __syncthreads();
    f32 shares[2];
    UNROLL for (u32 side = 0; side < 2; ++side) {
        const u32 query = 8 * side + lane() / 4;
        f32 top = LOWEST, total = 0;
        for (u32 other = 0; other < WARPS; ++other) top = fmaxf(top, tops[other][query]);
        for (u32 other = 0; other < WARPS; ++other)
            total += totals[other][query] * expf(tops[other][query] - top);
        shares[side] = expf(running.top[side] - top) / total;
    }
    ROLLED for (u32 turn = 0; turn < WARPS; ++turn) {
        if (turn == warp()) {
            UNROLL for (u32 tile = 0; tile < HEAD / 8; ++tile) {
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    f32& sum = sums[tile][i][lane()];
                    running.sums[tile][i] = sum =
                        (turn ? sum : 0) + running.sums[tile][i] * shares[i / 2];
                }
            }
        }
        __syncthreads();
    }
}

// Flash attention for up to 16 queries. Page p goes to warp p % WARPS, whatever the batch, so a
// prompt's row and a decoded one are computed alike.
DEVICE void attend_tile(const Attend& a, const Reach& reach, u32 first, u32 end) {
    Query queries[2];
    Words inputs[HEAD / 32][2];
    UNROLL for (u32 side = 0; side < 2; ++side) {
        queries[side] = query_at(a, reach, least(first + 8 * side + lane() / 4, end - 1));
        const f32* input = queries[side].input(a);
        UNROLL for (u32 i = 0; i < HEAD / 8; ++i) {
            const u32 column = i / 4 * 32 + lane() % 4 * 8 + i % 4 * 2;
            inputs[i / 4][side].word[i % 4] = narrow_pair<BFLOAT>(
                column < a.size ? input[column] : 0, column + 1 < a.size ? input[column + 1] : 0);
        }
    }
    const u32 visible = query_at(a, reach, end - 1).visible;
    Running running;
    for (u32 page = warp(); page * PAGE < visible; page += WARPS) {
        const Element* head = head_at(a.paging, reach, page, blockIdx.y);
        attend_page(a, queries, inputs, head, page * PAGE, visible - page * PAGE, running);
    }
    merge(running);
    if (warp() + 1 < WARPS) return;
    UNROLL for (u32 side = 0; side < 2; ++side) {
        if (first + 8 * side + lane() / 4 >= end) continue;
        UNROLL for (u32 i = 0; i < HEAD / 4; ++i) {
            const u32 column = i / 2 * 8 + lane() % 4 * 2 + i % 2;
            if (column < a.size)
                queries[side].output(a)[column] = running.sums[i / 2][2 * side + i % 2];
        }
    }
}

#endif

// The grid is rows, by key-value heads, by the tiles of 16 queries that can begin in one row. A
// block that finds no tile of its own ends at once, so the grid does not depend on the sequences.
KERNEL(attend, Attend, THREADS) {
    const Reach& reach = reach_of(a.paging, blockIdx.x);
    if (reach.length == 0) return;
    const u32 before = (blockIdx.x - reach.first_row) * a.group;
    const u32 first = ((before + 15) / 16 + blockIdx.z) * 16;
    if (first >= before + a.group) return;
    attend_tile(a, reach, first, least(first + 16, (reach.end_row - reach.first_row) * a.group));
}
