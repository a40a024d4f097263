// The products of a matrix that all rows go through.

KERNEL(product_of_8, Product, THREADS) { product_of_group(a, {0, 0, a.rows}, blockIdx.x); }

// The grid is patches, by parts if there are `partials`. Patches that share weights are neighbours.
template <u32 TILES, u32 GROUPS>
DEVICE void product(const Product& a) {
    const u32 across = divide_up(groups_of(a), GROUPS);
    const Band band{0, blockIdx.x % across * GROUPS, a.rows};
    product_of_patch<TILES, GROUPS>(a, band, blockIdx.x / across, blockIdx.y);
}

KERNEL(product_of_32, Product, THREADS) { product<1, 4>(a); }
KERNEL(product_of_64, Product, THREADS) { product<2, 8>(a); }
KERNEL(product_of_128, Product, THREADS) { product<2, 16>(a); }

// Ends a product whose parts went to different blocks. A warp for each group of each tile.
KERNEL(add_parts, Product, THREADS) {
    const u32 index = blockIdx.x * WARPS + warp();
    const u32 tile = index / groups_of(a), group = index % groups_of(a);
    if (tile >= a.matrix.tiles) return;
    f32 parts[MOST_PARTS][4];
    UNROLL for (u32 part = 0; part < MOST_PARTS; ++part) {
        const f32* partial = partial_at(a, least(part, a.matrix.parts - 1), tile, group);
        UNROLL for (u32 i = 0; i < 4; ++i) parts[part][i] = partial[32 * i];
    }
    f32 sums[1][4];
    UNROLL for (u32 i = 0; i < 4; ++i) {
        sums[0][i] = parts[0][i];
        UNROLL for (u32 part = 1; part < MOST_PARTS; ++part)
            if (part < a.matrix.parts) sums[0][i] += parts[part][i];
    }
    finish(a, {0, group, a.rows}, tile, sums);
}

// Only multiplies, to measure the rate of the instructions that the products use.
KERNEL(spin, Spin, THREADS) {
    const u32 pair = narrow_pair<BFLOAT>(1.0f / (1 + lane()), -1.0f / (3 + lane()));
    f32 sums[8][4], total = 0;
    UNROLL for (u32 i = 0; i < 32; ++i) sums[i / 4][i % 4] = i;
    _Pragma("unroll 2") for (u32 round = 0; round < a.rounds; ++round) {
        UNROLL for (auto& sum : sums) {
            if constexpr (BITS < 32) {
                mma<BFLOAT>(sum, {{pair, pair, pair, pair}}, pair, pair);
            } else {
                UNROLL for (u32 i = 0; i < 64; ++i) sum[i % 4] = fmaf(sum[i % 4], 0.5f, lane());
            }
        }
    }
    UNROLL for (u32 i = 0; i < 32; ++i) total += sums[i / 4][i % 4];
    // Without a use, the products would be compiled away.
    if (total == -1) *a.sink = total;
}
