// Flash attention over the paged cache.
//
// A query's keys are cut into chunks at the multiples of CHUNK_KEYS. Each chunk has a softmax of
// its own, and those are joined in order. One block may do that for all of a tile's chunks, or each
// chunk may have a block, and `merge_chunks` join them. The bits are the same, and keys that a
// query does not see change none, so a prompt's row equals a decoded one.

// Below every score, and finite, so that keys which are all hidden change nothing.
constexpr f32 LOWEST = -3e38f;
// A chunk's result for one query: its sums, its top score and its total.
constexpr u32 PARTIAL_FLOATS = HEAD + 2;

// One head of one row. It sees the keys from `first` up to `end`.
struct Query {
    u32 row, head, position, first, end;

    METHOD const f32* input(const Attend& a) const {
        return a.queries + u64(row) * a.width + head * a.size;
    }

    // What makes weights of the exponentials, whose top score and total are given.
    METHOD f32 factor(const Attend& a, f32 top, f32 total) const {
        return 1 / (a.sinks ? total + expf(a.sinks[head] - top) : total);
    }

    // A mean of values fits 16 bits as they do, so it is staged with no scale.
    METHOD void write(const Attend& a, u32 column, f32 value) const {
        if (column >= a.size) return;
        column += head * a.size;
        if (a.next.rows)
            row_of(a.next, row)[column] = to_element(saturated(value));
        else
            a.output[u64(row) * a.heads * a.size + column] = value;
    }

    // Where a chunk's result waits for `merge_chunks`.
    METHOD f32* partial(const Attend& a, u32 chunk) const {
        const u64 slot = reach_of(a.paging, row).first_slot + chunk;
        return a.partials + (slot * a.heads + head) * PARTIAL_FLOATS;
    }
};

// As ir::Attention::visible.
DEVICE Query query_at(const Attend& a, u32 row, u32 head) {
    const u32 position = a.paging.rows[row].position;
    const u32 end = a.paging.is_source ? reach_of(a.paging, row).length : position + 1;
    return {row, head, position, position + 1 - least(position + 1, a.window),
            least(end, position + a.window)};
}

// A block's work: up to TILE_QUERIES of a tile's queries, which share a key-value head. They are
// counted by row, then by head.
struct Task {
    Tile tile;
    u32 head, first, end;

    // Beyond the end it repeats the last.
    METHOD Query query(const Attend& a, u32 index) const {
        index = least(index, end - 1);
        return query_at(a, tile.first_row + index / a.group, head * a.group + index % a.group);
    }
};

// Turns products of queries and keys into scores. `each(f)` calls `f(query, key, product)` for all
// of a thread's, so each choice is made once and not for every score.
template <class Each>
DEVICE void score(const Attend& a, Each each) {
    each([&](const Query&, u32, f32& x) { x *= a.scale; });
    if (a.softcap > 0) {
        const f32 inverse = 1 / a.softcap;
        each([&](const Query&, u32, f32& x) { x = a.softcap * tanhf(x * inverse); });
    }
    if (a.relative) {
        each([&](const Query& query, u32 key, f32& x) {
            const u32 column = most(a.reach + key, query.position) - query.position;
            x += a.relative[query.head * (2 * a.reach + 1) + least(column, 2 * a.reach)];
        });
    } else if (a.slopes && !a.rounds_slopes) {
        each([&](const Query& query, u32 key, f32& x) {
            x += a.slopes[query.head] * f32(int(key - query.position));
        });
    } else if (a.slopes) {
        auto rounded = [](f32 value) { return float_of(to_bfloat16(value) << 16); };
        each([&](const Query& query, u32 key, f32& x) {
            x += rounded(a.slopes[query.head] * rounded(key)) * a.scale;
        });
    }
    each([](const Query& query, u32 key, f32& x) {
        if (key < query.first || key >= query.end) x = MINUS_INFINITY;
    });
}

// The factors with which two runs' sums make those of both.
struct Blend {
    f32 earlier, later;

    METHOD f32 operator()(f32 a, f32 b) const { return a * earlier + b * later; }
};

// Of a run of keys, the top score, and the total of their weights beside that one's.
struct Softmax {
    f32 top = LOWEST, total = 0;

    METHOD Blend join(const Softmax& later) {
        const f32 both = fmaxf(top, later.top);
        const Blend blend{fast_exp(top - both), fast_exp(later.top - both)};
        top = both, total = blend(total, later.total);
        return blend;
    }
};

// A warp's work on one query without matrix instructions, with a lane for each key and then for each
// column. `score_of(key, column_of)` gives a key's score, and `column_of(i)` that key's columns.
template <class Score>
DEVICE void attend_query(const Attend& a, const Query& query, Score score_of) {
    __shared__ f32 weights[WARPS][32];
    const Reach reach = reach_of(a.paging, query.row);
    const u32 head = query.head / a.group;
    f32 top = LOWEST, total = 0, sums[HEAD / 32] = {};
    for (u32 start = query.first; start < query.end; start += 32) {
        const u32 key = least(start + lane(), query.end - 1);
        const Cached* keys = head_at(a.paging, reach, key / PAGE, head);
        f32 own = score_of(key, [&](u32 i) { return from_cached(keys[key_at(key % PAGE, i)]); });
        if (start + lane() >= query.end) own = MINUS_INFINITY;
        const f32 before = top;
        top = fmaxf(top, over_lanes<32>(own, Larger()));
        weights[warp()][lane()] = expf(own - top);
        __syncwarp();
        const f32 fade = expf(before - top);
        total *= fade;
        UNROLL for (f32& sum : sums) sum *= fade;
        for (u32 key = start; key < least(start + 32, query.end); ++key) {
            const Cached* values = head_at(a.paging, reach, key / PAGE, head);
            const f32 weight = weights[warp()][key - start];
            total += weight;
            UNROLL for (u32 i = 0; i < HEAD / 32; ++i) {
                const f32 value = from_cached(values[value_at(key % PAGE, 32 * i + lane())]);
                sums[i] = fmaf(weight, value, sums[i]);
            }
        }
        __syncwarp();
    }
    const f32 factor = query.factor(a, top, total);
    UNROLL for (u32 i = 0; i < HEAD / 32; ++i) query.write(a, 32 * i + lane(), sums[i] * factor);
}

// The grid is rows by heads, with a warp for each head. See ir::Bias::Disentangled.
KERNEL(attend_disentangled, Attend, THREADS) {
    const u32 head = blockIdx.y * WARPS + warp();
    if (head >= a.heads || reach_of(a.paging, blockIdx.x).length == 0) return;
    const Query query = query_at(a, blockIdx.x, head);
    const u32 distances = 2 * a.reach + 1, half = a.heads * a.size * distances;
    attend_query(a, query, [&](u32 key, auto column_of) {
        u32 at = head * a.size * distances + least(a.reach + key - query.position, 2 * a.reach);
        f32 product = 0;
        for (u32 i = 0; i < a.size; ++i, at += distances) {
            const f32 column = column_of(i);
            product = fmaf(query.input(a)[i], column + a.relative[at], product);
            product = fmaf(column, a.relative[half + at], product);
        }
        return product * a.scale;
    });
}

#if BITS == 32

// The host gives these tiles all their chunks.
DEVICE void attend_task(const Attend& a, const Task& task) {
    for (u32 index = task.first + warp(); index < task.end; index += WARPS) {
        const Query query = task.query(a, index);
        attend_query(a, query, [&](u32 key, auto column_of) {
            f32 product = 0;
            for (u32 i = 0; i < a.size; ++i) product = fmaf(query.input(a)[i], column_of(i), product);
            score(a, [&](auto adjust) { adjust(query, key, product); });
            return product;
        });
    }
}

#else

// A step of the pipeline brings these pages of one head. Half of a page's eights are keys.
constexpr u32 STEP_PAGES = HEAD <= 128 ? 2 : 1, STEP_KEYS = STEP_PAGES * PAGE;
constexpr u32 PAGE_EIGHTS = 4 * HEAD, PAGE_WORDS = PAGE_EIGHTS * sizeof(Eight) / sizeof(Words);
static_assert(TILE_QUERIES == 16 * WARPS && CHUNK_KEYS % STEP_KEYS == 0);

// A run of keys, for a lane's two queries: rows lane / 4 and eight further on of its warp's 16. In
// each eight columns or keys, a lane has two for the first query, and the same two for the second.
struct Run {
    Softmax softmax[2];
    f32 sums[HEAD / 8][4] = {};

    // The total is left spread over the four lanes that share a query.
    METHOD void add_step(const Attend& a, const Query (&queries)[2],
                         const Words (&inputs)[HEAD / 32][2], const Eight* stage, u32 first_key) {
        constexpr u32 EIGHTS = STEP_KEYS / 8;
        f32 scores[EIGHTS][4] = {};
        UNROLL for (u32 i = 0; i < HEAD / 32; ++i) {
            UNROLL for (u32 n = 0; n < EIGHTS; ++n) {
                const Words keys = widen(stage[n / 2 * PAGE_EIGHTS + n % 2 * HEAD + i * 32 + lane()]);
                multiply<BFLOAT>(scores[n], inputs[i], keys);
            }
        }
        score(a, [&](auto adjust) {
            UNROLL for (u32 n = 0; n < EIGHTS; ++n) {
                const u32 key = first_key + 8 * n + lane() % 4 * 2;
                UNROLL for (u32 i = 0; i < 4; ++i)
                    adjust(queries[i / 2], key + i % 2, scores[n][i]);
            }
        });

        Words weights[STEP_PAGES];
        UNROLL for (u32 side = 0; side < 2; ++side) {
            auto& [top, total] = softmax[side];
            const f32 before = top;
            UNROLL for (auto& own : scores)
                top = fmaxf(top, fmaxf(own[2 * side], own[2 * side + 1]));
            top = over_lanes<4>(top, Larger());
            const f32 fade = fast_exp(before - top);
            total *= fade;
            UNROLL for (auto& own : sums) own[2 * side] *= fade, own[2 * side + 1] *= fade;
            UNROLL for (u32 n = 0; n < EIGHTS; ++n) {
                const f32 low = fast_exp(scores[n][2 * side] - top);
                const f32 high = fast_exp(scores[n][2 * side + 1] - top);
                total += low + high;
                weights[n / 2].word[n % 2 * 2 + side] = narrow_pair<BFLOAT>(low, high);
            }
        }

        UNROLL for (u32 page = 0; page < STEP_PAGES; ++page) {
            UNROLL for (u32 i = 0; i < HEAD / 16; ++i) {
                const Words values = widen(stage[(2 * page + 1) * PAGE_EIGHTS / 2 + i * 32 + lane()]);
                UNROLL for (u32 j = 0; j < 2; ++j)
                    mma<BFLOAT>(sums[2 * i + j], weights[page], values.word[2 * j],
                                values.word[2 * j + 1]);
            }
        }
    }

    METHOD void join(const Run& chunk) {
        UNROLL for (u32 side = 0; side < 2; ++side) {
            const auto [top, total] = chunk.softmax[side];
            const Blend blend = softmax[side].join({top, over_lanes<4>(total, Plus())});
            UNROLL for (u32 n = 0; n < HEAD / 8; ++n)
                UNROLL for (u32 i = 2 * side; i < 2 * side + 2; ++i)
                    sums[n][i] = blend(sums[n][i], chunk.sums[n][i]);
        }
    }

    // Calls `use(column, sum)` for the lane's sums of one of its queries.
    template <class Use>
    METHOD void for_each(u32 side, Use use) const {
        UNROLL for (u32 i = 0; i < HEAD / 4; ++i)
            use(i / 2 * 8 + lane() % 4 * 2 + i % 2, sums[i / 2][2 * side + i % 2]);
    }
};

// Zeroes the values of a stage's keys from `count` on. Those slots hold what another sequence left
// behind, and a weight of zero would not cancel a NaN.
DEVICE void clear_stale_values(Eight* stage, u32 count) {
    constexpr u32 SIZE = 8 * sizeof(Cached);
    ROLLED for (u32 i = threadIdx.x; i < STEP_PAGES * PAGE_EIGHTS / 2; i += THREADS) {
        const u32 page = i / (PAGE_EIGHTS / 2);
        Eight& values = stage[i + (page + 1) * (PAGE_EIGHTS / 2)];
        UNROLL for (u32 j = 0; j < 8; ++j) {
            const u32 key = page * PAGE + j / 2 % 2 * 8 + lane() % 4 * 2 + j % 2;
            if (key >= count) values.word[j * SIZE / 32] &= ~(((1u << SIZE) - 1) << j * SIZE % 32);
        }
    }
    __syncthreads();
}

// The warps share each page, and each has 16 queries. Those with none only help to copy.
DEVICE void attend_task(const Attend& a, const Task& task) {
    const Tile& tile = task.tile;
    const Reach reach = reach_of(a.paging, tile.first_row);
    u32 first_key = task.query(a, task.first).first, end_key = task.query(a, task.end - 1).end;
    if (tile.chunk != NONE) {
        first_key = most(first_key, tile.chunk * CHUNK_KEYS);
        end_key = least(end_key, (tile.chunk + 1) * CHUNK_KEYS);
    }
    if (first_key >= end_key) return;

    const u32 first_own = task.first + 16 * warp();
    const bool has_work = first_own < task.end;
    Query queries[2];
    Words inputs[HEAD / 32][2];
    UNROLL for (u32 side = 0; side < 2; ++side) {
        if (!has_work) break;
        queries[side] = task.query(a, first_own + 8 * side + lane() / 4);
        const f32* input = queries[side].input(a);
        auto element = [&](u32 column) { return saturated(column < a.size ? input[column] : 0); };
        UNROLL for (u32 pair = 0; pair < HEAD / 8; ++pair) {
            const u32 column = pair / 4 * 32 + lane() % 4 * 8 + pair % 4 * 2;
            inputs[pair / 4][pair % 4 / 2].word[pair % 2 * 2 + side] =
                narrow_pair<BFLOAT>(element(column), element(column + 1));
        }
    }

    Run whole, chunk;
    auto source = [&](u32 step, u32 index) {
        const u32 page = least(step * STEP_PAGES + index / PAGE_WORDS, (reach.length - 1) / PAGE);
        const Cached* keys = head_at(a.paging, reach, page, task.head);
        return reinterpret_cast<const Words*>(keys) + index % PAGE_WORDS;
    };
    auto use = [&](u32 step, Words* words) {
        Eight* stage = reinterpret_cast<Eight*>(words);
        const u32 first = step * STEP_KEYS, end = first + STEP_KEYS;
        if (end > reach.length) clear_stale_values(stage, reach.length - first);
        if (!has_work) return;
        chunk.add_step(a, queries, inputs, stage, first);
        if (end % CHUNK_KEYS == 0 || end >= end_key) whole.join(chunk), chunk = Run();
    };
    pipeline<THREADS, STEP_PAGES * PAGE_WORDS>(first_key / STEP_KEYS, divide_up(end_key, STEP_KEYS),
                                               source, use);

    UNROLL for (u32 side = 0; side < 2; ++side) {
        if (first_own + 8 * side + lane() / 4 >= task.end) continue;
        const Query& query = queries[side];
        const Softmax& softmax = whole.softmax[side];
        if (tile.chunk == NONE) {
            const f32 factor = query.factor(a, softmax.top, softmax.total);
            whole.for_each(side,
                           [&](u32 column, f32 sum) { query.write(a, column, sum * factor); });
        } else {
            f32* partial = query.partial(a, tile.chunk);
            whole.for_each(side, [&](u32 column, f32 sum) { partial[column] = sum; });
            if (lane() % 4 == 0) partial[HEAD] = softmax.top, partial[HEAD + 1] = softmax.total;
        }
    }
}

#endif

// The blocks stride over the step's tasks, so the grid does not depend on the sequences, and a CUDA
// graph can hold it. Tasks with the same key-value head are neighbours.
KERNEL(attend, Attend, THREADS) {
    const u32 first_tile = a.list[0], tiles = a.list[1] - first_tile;
    const u32 slices = divide_up(a.group, TILE_QUERIES);
    const u32 tasks = tiles * slices * (a.heads / a.group);
    ROLLED for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
        const Tile tile = a.tiles[first_tile + task % tiles];
        // Only a tile of one row has more than one slice.
        const u32 first = task / tiles % slices * TILE_QUERIES;
        const u32 end = least(first + TILE_QUERIES, tile.rows * a.group);
        attend_task(a, {tile, task / tiles / slices, first, end});
    }
}

// Joins the chunks that had blocks of their own. The grid is rows by heads, with a warp for each.
KERNEL(merge_chunks, Attend, THREADS) {
    const u32 head = blockIdx.y * WARPS + warp();
    if (head >= a.heads || !reach_of(a.paging, blockIdx.x).is_split) return;
    const Query query = query_at(a, blockIdx.x, head);
    struct Chunk {
        Softmax softmax;
        f32 sums[HEAD / 32];
    };
    auto read = [&, first = query.partial(a, 0)](u32 index) {
        const f32* partial = first + u64(index) * a.heads * PARTIAL_FLOATS;
        Chunk chunk{{partial[HEAD], partial[HEAD + 1]}};
        UNROLL for (u32 i = 0; i < HEAD / 32; ++i) chunk.sums[i] = partial[32 * i + lane()];
        return chunk;
    };
    Chunk whole{};
    auto join = [&](const Chunk& chunk) {
        const Blend blend = whole.softmax.join(chunk.softmax);
        UNROLL for (u32 i = 0; i < HEAD / 32; ++i)
            whole.sums[i] = blend(whole.sums[i], chunk.sums[i]);
    };
    in_rounds<8>(query.first / CHUNK_KEYS, divide_up(query.end, CHUNK_KEYS), read, join);
    const f32 factor = query.factor(a, whole.softmax.top, whole.softmax.total);
    UNROLL for (u32 i = 0; i < HEAD / 32; ++i)
        query.write(a, 32 * i + lane(), whole.sums[i] * factor);
}
