// Matrix products. Every kernel gives the same bits.
//
// A sum is made of the matrix's `parts`, which depend only on its shape. Within a part the blocks
// are multiplied in order, and then the parts are added in order. With few rows the parts go to
// different warps or blocks, so that enough loads are in flight. With many, one warp has all.

constexpr u32 WARPS = 4, THREADS = 32 * WARPS;

DEVICE u32 first_block(const Packed& matrix, u32 part) {
    return matrix.blocks * part / matrix.parts;
}
DEVICE u32 groups_of(const Product& a) { return divide_up(a.rows, 8); }

// Beyond the edges, these repeat the last tile or group. A tile is counted over all the experts.
DEVICE u32 tile_of(const Packed& matrix, const Band& band, u32 tile) {
    return band.expert * matrix.tiles + least(tile, matrix.tiles - 1);
}
DEVICE u32 group_of(const Band& band, u32 group) {
    return least(band.first_group + group, (band.end - 1) / 8);
}

// What a lane owns of half a block.
struct Share {
    Piece pieces[2 * CHUNK_WORDS / PIECE_WORDS];
    Groups groups;

    // As `multiply` takes them.
    METHOD void widen_into(Words (&weights)[2], u32 half) const {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 pair = i / 2, side = i % 2, own = pair / PAIRS_PER_WORD * 2 + side;
            const u32 word = pieces[own / PIECE_WORDS].word[own % PIECE_WORDS];
            weights[i / 4].word[i % 4] = widen(word, pair, groups, half, side);
        }
    }
};

// Adds a part to a warp's sums, for TILES tiles by GROUPS groups of eight rows. Tensor cores have
// no float32, so each lane makes the four sums that they would leave it.
template <u32 TILES, u32 GROUPS>
DEVICE void add_float32(const Product& a, const Band& band, u32 first_tile, u32 part,
                        f32 (&sums)[TILES][GROUPS][4]) {
    const u32 end = 8 * first_block(a.matrix, part + 1);
    ROLLED for (u32 chunk = 8 * first_block(a.matrix, part); chunk < end; ++chunk) {
        f32 weights[TILES][2][8];
        UNROLL for (u32 i = 0; i < 2 * TILES; ++i) {
            const u32 tile = tile_of(a.matrix, band, first_tile + i / 2);
            read_chunk(a.matrix, tile * 16 + i % 2 * 8 + lane() / 4, chunk, weights[i / 2][i % 2]);
        }
        UNROLL for (u32 i = 0; i < 2 * GROUPS; ++i) {
            const u32 group = group_of(band, i / 2);
            // A lane's two rows are neighbours, and share an address register.
            const StagedRow row{row_of(a.staged, group * 8 + lane() % 4 * 2).first + i % 2 * 32};
            const Words* staged = row.words(8 * chunk);
            const Words inputs[2] = {load(staged), load(staged + 1)};
            UNROLL for (u32 j = 0; j < 2 * TILES; ++j) {
                f32& sum = sums[j / 2][i / 2][j % 2 * 2 + i % 2];
                UNROLL for (u32 k = 0; k < 8; ++k)
                    sum = fmaf(weights[j / 2][j % 2][k], float_of(inputs[k / 4].word[k % 4]), sum);
            }
        }
    }
}

// Adds a part of one tile and one group, straight from global memory.
DEVICE void add_directly(const Product& a, const Band& band, u32 tile, u32 part, f32 (&sums)[4]) {
    struct Operands {
        Share shares[2];
        Words inputs[2];
    };
    const u32 row = least(band.first_group * 8 + lane() / 4, band.end - 1);
    const Words* staged = row_of(a.staged, row).words(lane() % 4 * 8);
    auto read = [&](u32 block) {
        const Groups* own_groups = groups_at<Groups>(a.matrix, tile, block) + lane() / 4;
        const Groups groups = GROUP_WORDS > 0 ? load_once(own_groups) : Groups{};
        const Piece* pieces = half_at<Piece>(a.matrix, tile, 2 * block) + lane();
        Operands own;
        UNROLL for (u32 half = 0; half < 2; ++half) {
            UNROLL for (Piece& piece : own.shares[half].pieces)
                piece = load_once(pieces), pieces += 32;
            own.shares[half].groups = groups;
            own.inputs[half] = load(staged + u64(block) * 64 + half * 32);
        }
        return own;
    };
    auto add = [&](const Operands& own) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            Words weights[2];
            own.shares[half].widen_into(weights, half);
            multiply<BFLOAT>(sums, weights, own.inputs[half]);
        }
    };
    // A round is 8 KiB of weights, or about half of that in int4.
    constexpr u32 ROUND = BITS == 16 ? 4 : 8;
    in_rounds<ROUND>(first_block(a.matrix, part), first_block(a.matrix, part + 1), read, add);
}

// A warp for each part of each tile.
DEVICE void product_of_group(const Product& a, const Band& band, u32 block) {
    const u32 parts = a.matrix.parts, part = warp() % parts;
    const u32 tile = (block * WARPS + warp()) / parts;
    f32 sums[1][1][4] = {};
    if (tile < a.matrix.tiles) {
        if constexpr (BITS == 32)
            add_float32(a, band, tile, part, sums);
        else
            add_directly(a, band, tile_of(a.matrix, band, tile), part, sums[0][0]);
    }
    __shared__ f32 of_warps[WARPS][4][32];
    UNROLL for (u32 i = 0; i < 4; ++i) of_warps[warp()][i][lane()] = sums[0][0][i];
    __syncthreads();
    if (part > 0) return;
    ROLLED for (u32 later = 1; later < parts; ++later)
        UNROLL for (u32 i = 0; i < 4; ++i) sums[0][0][i] += of_warps[warp() + later][i][lane()];
    finish(a, band, tile, sums[0]);
}

// A block's work: GROUPS groups of eight rows, by TILES tiles for each warp. The warps share the
// inputs, and each weight is read once.
template <u32 TILES, u32 GROUPS>
struct Patch {
    const Product& a;
    Band band;
    u32 first_tile;

    using Sums = f32[TILES][GROUPS][4];

    // A step of the pipeline is a whole block if enough of those fit, and else half of one. Its
    // stage has each group's inputs, each tile's weights, and each tile's groups.
    static constexpr u32 HALF_WORDS = HALF_BYTES / sizeof(Words);
    static constexpr u32 SCALE_WORDS = GROUP_BYTES / sizeof(Words);
    static constexpr u32 BLOCK_WORDS = GROUPS * 64 + WARPS * TILES * BLOCK_BYTES / sizeof(Words);
    static constexpr u32 HALVES = LEAST_STAGES * BLOCK_WORDS <= SHARED_WORDS ? 2 : 1;
    static constexpr u32 WEIGHTS = GROUPS * HALVES * 32;
    static constexpr u32 SCALES = WEIGHTS + WARPS * TILES * HALVES * HALF_WORDS;
    static constexpr u32 STAGE_WORDS = SCALES + WARPS * TILES * SCALE_WORDS;

    METHOD u32 own_tile() const { return first_tile + warp() * TILES; }

    METHOD const Words* source(u32 step, u32 index) const {
        auto tile = [&](u32 t) { return tile_of(a.matrix, band, first_tile + t); };
        const u32 half = step * HALVES;
        if (index < WEIGHTS) {
            const u32 group = group_of(band, index / (HALVES * 32));
            return row_of(a.staged, group * 8).words(0) + index % (HALVES * 32) + half * 32;
        }
        if constexpr (SCALE_WORDS > 0) {
            if (const u32 at = index - SCALES; index >= SCALES)
                return groups_at<Words>(a.matrix, tile(at / SCALE_WORDS), half / 2) + at % SCALE_WORDS;
        }
        const u32 at = index - WEIGHTS, each = HALVES * HALF_WORDS;
        return half_at<Words>(a.matrix, tile(at / each), half) + at % each;
    }

    METHOD void add_stage(u32 step, const Words* stage, Sums& sums) const {
        UNROLL for (u32 half = 0; half < HALVES; ++half) {
            Words weights[TILES][2];
            UNROLL for (u32 t = 0; t < TILES; ++t) {
                const u32 tile = warp() * TILES + t;
                const Words* start = stage + WEIGHTS + (tile * HALVES + half) * HALF_WORDS;
                const Piece* pieces = reinterpret_cast<const Piece*>(start) + lane();
                const u32* groups = reinterpret_cast<const u32*>(stage + SCALES + tile * SCALE_WORDS);
                Share share;
                UNROLL for (Piece& piece : share.pieces) piece = *pieces, pieces += 32;
                // A scale of this half's own takes the first word.
                const u32 first = HAS_HALF_SCALES ? (step * HALVES + half) % 2 : 0;
                UNROLL for (u32 i = 0; i + 1 <= (HAS_HALF_SCALES ? 1 : GROUP_WORDS); ++i)
                    share.groups.word[i] = groups[lane() / 4 * GROUP_WORDS + first + i];
                share.widen_into(weights[t], 0);
            }
            UNROLL for (u32 g = 0; g < GROUPS; ++g) {
                const Words inputs = stage[(g * HALVES + half) * 32 + lane()];
                UNROLL for (u32 t = 0; t < TILES; ++t)
                    multiply<BFLOAT>(sums[t][g], weights[t], inputs);
            }
        }
    }

    METHOD void add_part(u32 part, Sums& sums) const {
        const bool has_work = own_tile() < a.matrix.tiles;
        if constexpr (BITS == 32) {
            if (has_work) add_float32(a, band, own_tile(), part, sums);
        } else {
            auto first_step = [&](u32 part) { return first_block(a.matrix, part) * (2 / HALVES); };
            pipeline<THREADS, STAGE_WORDS>(
                first_step(part), first_step(part + 1),
                [&](u32 step, u32 index) { return source(step, index); },
                [&](u32 step, const Words* stage) {
                    if (has_work) add_stage(step, stage, sums);
                });
        }
    }
};

// Where a lane's four sums of one part wait for `add_parts`. They lie 32 apart.
DEVICE f32* partial_at(const Product& a, u32 part, u32 tile, u32 group) {
    const u64 index = (part * a.matrix.tiles + tile) * groups_of(a) + group;
    return a.partials + index * 128 + lane();
}

// Makes all of a patch's sums, or only `first_part` of them if there are `partials`.
template <u32 TILES, u32 GROUPS>
DEVICE void product_of_patch(const Product& a, const Band& band, u32 block, u32 first_part) {
    const Patch<TILES, GROUPS> patch{a, band, block * WARPS * TILES};
    // The rolled loop below indexes this, which keeps it in local memory. It is touched only once
    // in a part, and the registers go to a larger patch.
    f32 totals[TILES * GROUPS / 4][4][4];
    const u32 end_part = a.partials ? first_part + 1 : a.matrix.parts;
    ROLLED for (u32 part = first_part; part < end_part; ++part) {
        f32 sums[TILES][GROUPS][4] = {};
        patch.add_part(part, sums);
#define FOR_EACH                                    \
    UNROLL for (u32 n = 0; n < TILES * GROUPS; ++n) \
        UNROLL for (u32 i = 0; i < 4; ++i)
        if (part > first_part) FOR_EACH sums[n / GROUPS][n % GROUPS][i] += totals[n / 4][n % 4][i];
        FOR_EACH totals[n / 4][n % 4][i] = sums[n / GROUPS][n % GROUPS][i];
#undef FOR_EACH
    }
    ROLLED for (u32 n = 0; n < TILES * GROUPS; n += 4) {
        const u32 tile = patch.own_tile() + n / GROUPS, group = band.first_group + n % GROUPS;
        if (tile >= a.matrix.tiles || group * 8 >= band.end) continue;
        f32 sums[4][4];
        UNROLL for (u32 i = 0; i < 16; ++i) sums[i / 4][i % 4] = totals[n / 4][i / 4][i % 4];
        if (a.partials) {
            f32* partial = partial_at(a, first_part, tile, group);
            UNROLL for (u32 i = 0; i < 16; ++i)
                if (group + i / 4 < groups_of(a)) partial[32 * i] = sums[i / 4][i % 4];
        } else {
            finish(a, {band.expert, group, band.end}, tile, sums);
        }
    }
}
