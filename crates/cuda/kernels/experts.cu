// A mixture of experts. A route is one row's use of one expert. The routes get places, sorted by
// expert, and each expert's first place begins a group of eight. Its products then see those places
// as rows. No result depends on its place, so the order within an expert does not matter.

// Orders floats as ir does, and equal ones by the lower index.
DEVICE u64 rank_of(f32 logit, u32 index) {
    const u32 bits = bits_of(logit);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

// A warp for each row, whose lanes end with a route each.
KERNEL(route, Routing, THREADS) {
    const u32 row = blockIdx.x * WARPS + warp();
    if (row >= a.count) return;
    Route* routes = a.routes + row * a.chosen;
    // A row that only pads a step would have its experts' weights read for nothing.
    if (a.rows[row].own.length + a.rows[row].source.length == 0) {
        if (lane() < a.chosen) routes[lane()] = {NONE};
        return;
    }
    const f32* logits = a.logits + u64(row) * a.experts;
    u64 last = 0;
    u32 own = 0;
    ROLLED for (u32 k = 0; k < a.chosen; ++k) {
        u64 best = 0;
        ROLLED for (u32 i = lane(); i < a.experts; i += 32) {
            const u64 rank = rank_of(logits[i], i);
            if (k == 0 || rank < last) best = Larger()(best, rank);
        }
        last = over_lanes<32>(best, Larger());
        if (k == lane()) own = ~u32(last);
    }
    const f32 logit = lane() < a.chosen ? logits[own] : MINUS_INFINITY;
    const f32 top = over_lanes<32>(logit, Larger()), weight = expf(logit - top);
    f32 total = a.renormalizes ? weight : 0;
    ROLLED for (u32 i = lane(); i < a.experts && !a.renormalizes; i += 32)
        total += expf(logits[i] - top);
    total = over_lanes<32>(total, Plus());
    if (lane() < a.chosen) routes[lane()] = {own, 0, weight / total};
}

// One block gives each route its place, and cuts each expert's places into bands.
ELASTIC_KERNEL(sort_routes, Routing) {
    __shared__ u32 counts[MOST_EXPERTS];
    auto each_route = [&](auto use) {
        ROLLED for (u32 i = threadIdx.x; i < a.count * a.chosen; i += blockDim.x)
            if (a.routes[i].expert != NONE) use(a.routes[i]);
        __syncthreads();
    };
    ROLLED for (u32 i = threadIdx.x; i < a.experts; i += blockDim.x) counts[i] = 0;
    ROLLED for (u32 i = threadIdx.x; i < a.most_bands; i += blockDim.x) a.bands[i] = {NONE};
    __syncthreads();
    each_route([&](const Route& route) { atomicAdd(&counts[route.expert], 1); });
    if (warp() == 0) {
        const u32 each = divide_up(a.experts, 32);
        const u32 first = lane() * each, end = least(first + each, a.experts);
        u32 group = 0, band = 0;
        ROLLED for (u32 i = first; i < end; ++i)
            group += divide_up(counts[i], 8), band += divide_up(counts[i], a.band_rows);
        group = sum_before(group), band = sum_before(band);
        ROLLED for (u32 i = first; i < end; ++i) {
            const u32 count = counts[i];
            ROLLED for (u32 row = 0; row < count; row += a.band_rows)
                a.bands[band++] = {i, group + row / 8, group * 8 + least(count, row + a.band_rows)};
            counts[i] = group * 8, group += divide_up(count, 8);
        }
    }
    __syncthreads();
    each_route([&](Route& route) { route.place = atomicAdd(&counts[route.expert], 1); });
}

// The grid is as many bands as there could be, by blocks of tiles.
KERNEL(routed_of_8, Routed, THREADS) {
    const Band band = a.bands[blockIdx.x];
    if (band.expert != NONE) product_of_group(a.product, band, blockIdx.y);
}

KERNEL(routed_of_64, Routed, THREADS) {
    const Band band = a.bands[blockIdx.x];
    if (band.expert != NONE) product_of_patch<2, 8>(a.product, band, blockIdx.y, 0);
}

// The grid is rows by columns, with a thread for each.
KERNEL(combine, Combine, THREADS) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const Route* routes = a.routes + blockIdx.x * a.chosen;
    if (column >= a.width) return;
    f32& output = a.output[u64(blockIdx.x) * a.width + column];
    f32 sum = 0;
    const u32 count = routes[0].expert == NONE ? 0 : a.chosen;
    _Pragma("unroll 4") for (u32 k = 0; k < count; ++k)
        sum = fmaf(routes[k].weight, a.results[u64(routes[k].place) * a.width + column], sum);
    output = a.add ? output + sum : sum;
}
