// From a row's logits to its candidates, by the numbered steps of ir::Pick.
//
// A block has a row, and a thread always the same tokens of it. Nothing is sorted: each filter
// looks for the token at which to cut, a digit of its rank at a time.

constexpr u32 TOKEN_BITS = 24, RANK_BITS = 32 + TOKEN_BITS;
constexpr u32 DIGIT_BITS = 7, DIGITS = 1 << DIGIT_BITS;
constexpr u64 TOP_RANK = (1ull << RANK_BITS) - 1, EVERY_ROUND = ~0ull;
static_assert(RANK_BITS % DIGIT_BITS == 0 && DIGITS <= LEAST_PICK_THREADS);
#define BANNED MINUS_INFINITY

// Orders by score, with ties going to the lower token. No token has a rank of zero.
DEVICE u64 rank(f32 score, u32 token) {
    const u32 bits = bits_of(score + 0.0f), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return u64(ordered) << TOKEN_BITS | ((1u << TOKEN_BITS) - 1 - token);
}

DEVICE u32 token_of(u64 rank) { return ~u32(rank) % (1u << TOKEN_BITS); }

DEVICE f32 score_of(u64 rank) {
    const u32 ordered = rank >> TOKEN_BITS;
    return rank == 0 ? BANNED : float_of(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

// In fixed point, sums of probabilities are exact in any order.
DEVICE u64 mass(f32 probability) { return u64(probability * 0x1p60f); }

// As ir::noise, but in float32, which most GPUs do 64 times as fast. A uniform number near one
// would lose its digits, so it is taken by its distance from one.
OUTLINED f32 noise(u64 stream, u32 token) {
    u64 bits = stream + (u64(token) + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    const u64 uniform = (bits ^ bits >> 31) >> 11 | 1, one = 1ull << 53;
    return -logf(uniform < one / 2 ? -logf(f32(uniform) * 0x1p-53f)
                                   : -log1pf(f32(one - uniform) * -0x1p-53f));
}

// By default, a score is its own log-probability.
struct Softmax {
    f32 top = 0, log_total = 0, inverse_total = 1;

    METHOD f32 probability(f32 score) const { return expf(score - top) * inverse_total; }
    METHOD f32 logprob(f32 score) const {
        return score == BANNED ? score : score - top - log_total;
    }
};

// The scores that are not banned. A thread reads PICK_HELD of them in each round, all at once.
struct Scores {
    f32* scores;
    u32 size;
    // The rounds in which this thread may have any, a bit for each modulo 64. After a filter there
    // are few, so later passes are short.
    u64 rounds;
    f32 top;

    // Calls `visit(token, score)` for each of this thread's. This is the one place that loads them.
    // Returns the rounds in which any call returned true.
    template <class Visit>
    METHOD u64 sift(Visit visit) const {
        const u32 span = PICK_HELD * blockDim.x;
        u64 wanted = 0;
        ROLLED for (u64 left = rounds; left; left &= left - 1) {
            const u32 round = lowest_bit(left);
            ROLLED for (u32 first = round * span + own_index<PICK_HELD>(0); first < size;
                        first += 64 * span) {
                f32 held[PICK_HELD];
                UNROLL for (u32 i = 0; i < PICK_HELD; ++i)
                    held[i] = first + 32 * i < size ? (scores + first)[32 * i] : BANNED;
                bool is_wanted = false;
                UNROLL for (u32 i = 0; i < PICK_HELD; ++i)
                    if (held[i] > BANNED) is_wanted |= visit(first + 32 * i, held[i]);
                wanted |= u64(is_wanted) << round;
            }
        }
        return wanted;
    }

    template <class Visit>
    METHOD void for_each(Visit visit) const {
        sift([&](u32 token, f32 score) { return visit(token, score), false; });
    }

    template <class Term>
    METHOD f32 sum(Term term_of) const {
        f32 sum = 0;
        for_each([&](u32, f32 score) { sum += term_of(score); });
        return over_block(sum, Plus());
    }

    // Replaces each score by `change(token, score)`.
    template <class Change>
    METHOD void rewrite(Change change) {
        f32 best = BANNED;
        rounds = sift([&](u32 token, f32 before) {
            const f32 score = change(token, before);
            if (score != before) scores[token] = score;
            best = fmaxf(best, score);
            return score > BANNED;
        });
        top = over_block(best, Larger(), BANNED);
    }

    template <class Unwanted>
    METHOD void ban(Unwanted is_unwanted) {
        rewrite([&](u32 token, f32 score) { return is_unwanted(token, score) ? BANNED : score; });
    }

    METHOD Softmax softmax() const {
        const f32 total = sum([&](f32 score) { return expf(score - top); });
        return {top, logf(total), 1 / total};
    }

    METHOD f32 entropy(const Softmax& all) const {
        return -sum([&](f32 score) {
            const f32 logprob = all.logprob(score);
            return logprob > BANNED ? logprob * expf(logprob) : 0;
        });
    }
};

// The weight under each value of one digit. A lane has bins of its own, in its own bank, since most
// ranks begin alike. The two halves are apart, since only 32 bits are added atomically at speed.
struct Histogram {
    u32 low[DIGITS][32], high[DIGITS][32];
    u64 totals[DIGITS];
    // What `choose` found.
    u64 remainder;
    u32 chosen;

    METHOD void clear() {
        for (u32 digit = warp(); digit < DIGITS; digit += blockDim.x / 32)
            low[digit][lane()] = high[digit][lane()] = 0;
        __syncthreads();
    }

    METHOD void add(u32 digit, u64 weight) {
        const u32 sum = atomicAdd(&low[digit][lane()], u32(weight)) + u32(weight);
        const u32 upper = u32(weight >> 32) + (sum < u32(weight));
        if (upper) atomicAdd(&high[digit][lane()], upper);
    }

    // Going down the digits, the one at which the weights reach `target`, or NONE. What those above
    // it weigh is taken from `target`.
    METHOD u32 choose(u64& target) {
        const u32 digit = threadIdx.x;
        __syncthreads();
        u64 own = 0, above = 0;
        if (digit < DIGITS) {
            // Eight bins at a time, since a compiler that loads all of them at once must spill.
            ROLLED for (u32 first = lane(); first < lane() + 32; first += 8) {
                UNROLL for (u32 i = 0; i < 8; ++i) {
                    const u32 bin = (first + i) % 32;
                    own += u64(high[digit][bin]) << 32 | low[digit][bin];
                }
            }
            totals[digit] = own;
        }
        if (digit == 0) chosen = NONE, remainder = 0;
        __syncthreads();
        for (u32 other = digit + 1; other < DIGITS; ++other) above += totals[other];
        if (above < target && target <= above + own) chosen = digit, remainder = target - above;
        __syncthreads();
        target = remainder;
        return chosen;
    }
};

__shared__ Histogram histogram;

// Going down the ranks, the one at which the weights reach `target`. Zero if they never do. Each
// digit's pass skips the rounds in which the last found nothing.
template <class Rank, class Weight>
OUTLINED u64 reach(Scores row, Rank rank_of, Weight weight_of, u64 target) {
    u64 found = 0;
    ROLLED for (u32 shift = RANK_BITS; shift > 0; shift -= DIGIT_BITS) {
        histogram.clear();
        row.rounds = row.sift([&](u32 token, f32 score) {
            const u64 own = rank_of(token, score);
            if (own >> shift != found) return false;
            histogram.add((own >> (shift - DIGIT_BITS)) % DIGITS, weight_of(score));
            return true;
        });
        const u32 digit = histogram.choose(target);
        if (digit == NONE) return 0;
        found = found << DIGIT_BITS | digit;
    }
    return found;
}

// The rank of the n-th best, counting from one. Zero if there are fewer.
template <class Rank>
OUTLINED u64 nth(Scores row, Rank rank_of, u32 n) {
    if (n > 1) return reach(row, rank_of, [](f32) { return 1; }, n);
    u64 best = 0;
    row.for_each([&](u32 token, f32 score) { best = Larger()(best, rank_of(token, score)); });
    return over_block(best, Larger());
}

// As each warper of transformers.
DEVICE void filter(Scores& row, const Pick& pick) {
    if (row.top == BANNED) return;
    const f32 temperature = pick.temperature;
    if (temperature != 1) row.rewrite([=](u32, f32 score) { return score / temperature; });
    auto by_score = [](u32 token, f32 score) { return rank(score, token); };
    auto by_mass = [](Softmax all) {
        return [=](f32 score) { return mass(all.probability(score)); };
    };
    if (pick.top_k > 0) {
        const f32 floor = score_of(nth(row, by_score, most(pick.keep, pick.top_k)));
        row.ban([=](u32, f32 score) { return score < floor; });
    }
    if (pick.top_p < 1) {
        auto worst_first = [](u32 token, f32 score) { return TOP_RANK - rank(score, token); };
        const u64 target = mass(1 - pick.top_p) + 1;
        const u64 floor = TOP_RANK - reach(row, worst_first, by_mass(row.softmax()), target);
        const u64 spared = nth(row, by_score, pick.keep);
        row.ban([=](u32 token, f32 score) {
            return rank(score, token) < floor && rank(score, token) < spared;
        });
    }
    if (pick.min_p > 0) {
        const Softmax all = row.softmax();
        const f32 floor = pick.min_p * all.probability(all.top);
        const u64 spared = nth(row, by_score, pick.keep);
        row.ban([=](u32 token, f32 score) {
            return all.probability(score) < floor && rank(score, token) < spared;
        });
    }
    if (pick.typical_p < 1) {
        const Softmax all = row.softmax();
        const f32 typical = row.entropy(all);
        auto nearness = [=](f32 score) { return -fabsf(all.logprob(score) + typical); };
        auto by_nearness = [=](u32 token, f32 score) { return rank(nearness(score), token); };
        const u64 target = Larger()(mass(pick.typical_p), u64(1));
        const f32 floor = score_of(reach(row, by_nearness, by_mass(all), target));
        const u64 spared = nth(row, by_nearness, pick.keep);
        row.ban([=](u32 token, f32 score) {
            return nearness(score) < floor && by_nearness(token, score) < spared;
        });
    }
    ROLLED for (u32 is_eta = 0; is_eta < 2; ++is_eta) {
        f32 floor = is_eta ? pick.eta_cutoff : pick.epsilon_cutoff;
        if (floor <= 0 || floor >= 1) continue;
        const Softmax all = row.softmax();
        if (is_eta) floor = fminf(floor, sqrtf(floor) * expf(-row.entropy(all)));
        const f32 spared = score_of(nth(row, by_score, pick.keep));
        row.ban([=](u32, f32 score) { return all.probability(score) < floor && score < spared; });
    }
}

// What candidates are ranked by.
struct Key {
    Softmax all;
    bool is_noisy;
    u64 stream;

    METHOD u64 operator()(u32 token, f32 score) const {
        const f32 logprob = all.logprob(score);
        if (!(logprob > BANNED)) return 0;
        return rank(is_noisy ? logprob + noise(stream, token) : logprob, token);
    }
};

// Writes up to `count` of the best by their keys, and says how many.
OUTLINED u32 write_best(Scores row, Key key, u32 count, Candidate* output) {
    if (count == 0) return 0;
    __shared__ u64 unordered[MAX_CANDIDATES];
    __shared__ u32 found;
    const u64 floor = nth(row, key, count);
    if (threadIdx.x == 0) found = count == 1 && floor > 0, unordered[0] = floor;
    __syncthreads();
    if (count > 1) {
        row.for_each([&](u32 token, f32 score) {
            const u64 own = key(token, score);
            if (own > 0 && own >= floor) unordered[atomicAdd(&found, 1)] = own;
        });
        __syncthreads();
    }
    count = found;
    if (threadIdx.x < count) {
        const u64 own = unordered[threadIdx.x];
        u32 place = 0;
        for (u32 i = 0; i < count; ++i) place += unordered[i] > own;
        output[place] = {token_of(own), key.all.logprob(row.scores[token_of(own)]), score_of(own)};
    }
    return count;
}

DEVICE f32 edited(f32 score, const Edit& edit) {
    if (score == BANNED) return score;
    switch (edit.kind) {
        case ADD:
            return edit.amount == BANNED ? BANNED : score + edit.amount;
        case PENALIZE:
            return score < 0 ? score * edit.amount : score / edit.amount;
        default:
            return score + fabsf(score) * edit.amount;
    }
}

DEVICE bool is_in_mask(const Picks& a, u32 mask, u32 token) {
    return a.masks[mask + token / 32] >> token % 32 & 1;
}

// Applies the edits, the mask and the forced token. A token's edits all go to one thread, in order.
DEVICE void apply_edits(Scores& row, const Picks& a, const Pick& pick) {
    const u32 mask = pick.mask, forced = pick.forced;
    if (pick.first_edit == pick.end_edit && mask == NONE && forced == NONE) return;
    auto read = [&](u32 i) { return a.edits[i]; };
    in_rounds<4>(pick.first_edit, pick.end_edit, read, [&](const Edit& edit) {
        // The block's size is a power of two.
        if ((edit.token & (blockDim.x - 1)) == threadIdx.x)
            row.scores[edit.token] = edited(row.scores[edit.token], edit);
    });
    if (forced != NONE && forced % blockDim.x == threadIdx.x) row.scores[forced] = 0;
    __syncthreads();
    row.rounds = EVERY_ROUND;
    row.ban([&](u32 token, f32) {
        if (forced != NONE) return token != forced;
        return mask != NONE && !is_in_mask(a, mask, token);
    });
}

// See ir::Pick::timestamps.
DEVICE void prefer_timestamps(Scores& row, u32 first) {
    f32 best = BANNED, together = 0;
    row.for_each([&](u32 token, f32 score) {
        if (token < first)
            best = fmaxf(best, score);
        else
            together += expf(score - row.top);
    });
    best = over_block(best, Larger(), BANNED);
    if (over_block(together, Plus()) > expf(best - row.top))
        row.ban([&](u32 token, f32) { return token < first; });
}

// A block for each pick. The logits are changed in place.
ELASTIC_KERNEL(pick, Picks) {
    static_assert(MAX_CANDIDATES <= LEAST_PICK_THREADS);
    const Pick& pick = a.picks[blockIdx.x];
    PickResult* result = reinterpret_cast<PickResult*>(a.outcomes + pick.result);
    const u32 room = pick.candidates + pick.alternatives;

    Scores row{a.logits + u64(blockIdx.x) * a.vocabulary, a.vocabulary, EVERY_ROUND};
    u32 finite = 0;
    row.rewrite([&](u32, f32 score) { return finite += score < -BANNED, score; });
    if (over_block(finite, Plus()) < row.size) {
        if (threadIdx.x == 0) *result = {room, true};
        return;
    }

    if (pick.beam) {
        const Softmax all = row.softmax();
        row.rewrite([=](u32, f32 score) { return all.logprob(score); });
    }
    if (pick.favored != NONE) {
        row.rewrite([&, mask = pick.favored, favor = pick.favor](u32 token, f32 score) {
            return is_in_mask(a, mask, token) ? score + favor : score;
        });
    }
    apply_edits(row, a, pick);
    if (pick.timestamps != NONE && pick.forced == NONE) prefer_timestamps(row, pick.timestamps);
    if (pick.sampling) filter(row, pick);
    const Softmax all = pick.unnormalized ? Softmax() : row.softmax();

    Candidate* lists = reinterpret_cast<Candidate*>(result + 1);
    const u32 candidates =
        write_best(row, {all, pick.sampling != 0, pick.stream}, pick.candidates, lists);
    const u32 alternatives = write_best(row, {all}, pick.alternatives, lists + candidates);
    if (threadIdx.x > 0) return;
    const f32 scored = pick.scored == NONE ? 0 : all.logprob(row.scores[pick.scored]);
    *result = {room, false, scored, candidates, alternatives};
}
