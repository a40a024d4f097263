// From a row's logits to its candidates, by the numbered steps of ir::Pick.
//
// A block has a row, and a thread always the same tokens of it. Nothing is sorted: each filter
// looks for the token at which to cut, a digit of its rank at a time.

constexpr u32 THREADS = 256, TOKEN_BITS = 24, RANK_BITS = 32 + TOKEN_BITS;
constexpr u64 TOP_RANK = (1ull << RANK_BITS) - 1;
#define BANNED MINUS_INFINITY

// Orders by score, with ties going to the lower token.
DEVICE u64 rank(f32 score, u32 token) {
    const u32 bits = bits_of(score + 0.0f), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return u64(ordered) << TOKEN_BITS | ((1u << TOKEN_BITS) - 1 - token);
}

DEVICE f32 score_of(u64 rank) {
    const u32 ordered = rank >> TOKEN_BITS;
    return float_of(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

// In fixed point, sums of probabilities are exact in any order.
DEVICE u64 mass(f32 probability) { return u64(probability * 0x1p60f); }

// As ir::noise, but in float32, which most GPUs do 64 times as fast. A uniform number near one
// would lose its digits, so it is taken by its distance from one.
DEVICE f32 noise(u64 stream, u32 token) {
    u64 bits = stream + (u64(token) + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    const u64 uniform = (bits ^ bits >> 31) >> 11 | 1, one = 1ull << 53;
    return -logf(uniform < one / 2 ? -logf(f32(uniform) * 0x1p-53f)
                                   : -log1pf(f32(one - uniform) * -0x1p-53f));
}

struct Softmax {
    f32 top, total;

    METHOD f32 probability(f32 score) const { return expf(score - top) / total; }
    METHOD f32 logprob(f32 score) const {
        return score == BANNED ? score : score - top - logf(total);
    }
};

// The most recent digit's weights, as each thread found them and then in all.
__shared__ u64 bins[16][THREADS + 1];
__shared__ Candidate unordered[MAX_CANDIDATES];
__shared__ u32 unordered_count;

#define FOR_EACH_TOKEN \
    _Pragma("unroll 2") for (u32 token = threadIdx.x; token < size; token += THREADS)

struct Scores {
    f32* scores;
    u32 size;

    METHOD f32 top() const {
        f32 top = BANNED;
        FOR_EACH_TOKEN top = fmaxf(top, scores[token]);
        return over_block(top, Larger());
    }

    METHOD Softmax softmax() const {
        const f32 best = top();
        f32 total = 0;
        FOR_EACH_TOKEN total += expf(scores[token] - best);
        return {best, over_block(total, Plus())};
    }

    METHOD void take_logprobs() const {
        const Softmax all = softmax();
        FOR_EACH_TOKEN scores[token] = all.logprob(scores[token]);
    }

    METHOD f32 entropy(const Softmax& all) const {
        f32 sum = 0;
        FOR_EACH_TOKEN {
            const f32 logprob = all.logprob(scores[token]);
            if (logprob > BANNED) sum -= logprob * expf(logprob);
        }
        return over_block(sum, Plus());
    }

    // Going down the ranks, the one at which the weights reach `target`. Zero if they never do.
    template <class Rank, class Weight>
    METHOD u64 reach(Rank rank_of, Weight weight_of, u64 target) const {
        u64 found = 0;
        ROLLED for (u32 shift = RANK_BITS; shift > 0; shift -= 4) {
            for (u32 digit = 0; digit < 16; ++digit) bins[digit][threadIdx.x] = 0;
            FOR_EACH_TOKEN {
                const u64 own = rank_of(token);
                if (own >> shift == found)
                    bins[own >> (shift - 4) & 15][threadIdx.x] += weight_of(token);
            }
            __syncthreads();
            u64 sum = 0;
            for (u32 i = threadIdx.x % 16; i < THREADS; i += 16) sum += bins[threadIdx.x / 16][i];
            sum = over_lanes<16>(sum, Plus());
            if (threadIdx.x % 16 == 0) bins[threadIdx.x / 16][THREADS] = sum;
            __syncthreads();
            u32 digit = 16;
            while (digit > 0 && bins[digit - 1][THREADS] < target) target -= bins[--digit][THREADS];
            if (digit == 0) return 0;
            found = found << 4 | (digit - 1);
        }
        return found;
    }

    // Counts from one.
    template <class Rank>
    METHOD u64 nth(Rank rank_of, u32 n) const {
        if (n > 1) return reach(rank_of, [](u32) { return 1; }, least(n, size));
        u64 best = 0;
        FOR_EACH_TOKEN best = Larger()(best, rank_of(token));
        return over_block(best, Larger());
    }

    template <class Unwanted>
    METHOD void ban(Unwanted is_unwanted) const {
        FOR_EACH_TOKEN
            if (is_unwanted(token)) scores[token] = BANNED;
    }

    // As each warper of transformers.
    METHOD void filter(const Pick& pick) const {
        if (top() == BANNED) return;
        FOR_EACH_TOKEN scores[token] /= pick.temperature;
        auto by_score = [&](u32 token) { return rank(scores[token], token); };
        Softmax all;
        auto by_mass = [&](u32 token) { return mass(all.probability(scores[token])); };
        if (pick.top_k > 0) {
            const f32 floor = score_of(nth(by_score, Larger()(pick.keep, pick.top_k)));
            ban([&](u32 token) { return scores[token] < floor; });
        }
        if (pick.top_p < 1) {
            all = softmax();
            auto worst_first = [&](u32 token) { return TOP_RANK - by_score(token); };
            const u64 floor = TOP_RANK - reach(worst_first, by_mass, mass(1 - pick.top_p) + 1);
            const u64 spared = nth(by_score, pick.keep);
            ban([&](u32 token) { return by_score(token) < floor && by_score(token) < spared; });
        }
        if (pick.min_p > 0) {
            all = softmax();
            const f32 floor = pick.min_p * all.probability(all.top);
            const u64 spared = nth(by_score, pick.keep);
            ban([&](u32 token) {
                return all.probability(scores[token]) < floor && by_score(token) < spared;
            });
        }
        if (pick.typical_p < 1) {
            all = softmax();
            const f32 typical = entropy(all);
            auto nearness = [&](u32 token) { return -fabsf(all.logprob(scores[token]) + typical); };
            auto by_nearness = [&](u32 token) { return rank(nearness(token), token); };
            const u64 last = reach(by_nearness, by_mass, Larger()(mass(pick.typical_p), u64(1)));
            const f32 floor = last ? score_of(last) : BANNED;
            const u64 spared = nth(by_nearness, pick.keep);
            ban([&](u32 token) { return nearness(token) < floor && by_nearness(token) < spared; });
        }
        ROLLED for (u32 is_eta = 0; is_eta < 2; ++is_eta) {
            f32 floor = is_eta ? pick.eta_cutoff : pick.epsilon_cutoff;
            if (floor <= 0 || floor >= 1) continue;
            all = softmax();
            if (is_eta) floor = fminf(floor, sqrtf(floor) * expf(-entropy(all)));
            const f32 spared = score_of(nth(by_score, pick.keep));
            ban([&](u32 token) {
                return all.probability(scores[token]) < floor && scores[token] < spared;
            });
        }
    }

    // Writes up to `count` of the best by their keys, and says how many.
    METHOD u32 best(u32 count, bool is_noisy, u64 stream, Candidate* output) const {
        if (count == 0) return 0;
        auto key = [&](u32 token) {
            return is_noisy && scores[token] > BANNED ? scores[token] + noise(stream, token)
                                                      : scores[token];
        };
        if (threadIdx.x == 0) unordered_count = 0;
        // Its barriers also publish that.
        const u64 floor = nth([&](u32 token) { return rank(key(token), token); }, count);
        FOR_EACH_TOKEN {
            const Candidate own{token, scores[token], key(token)};
            if (own.logprob > BANNED && rank(own.key, token) >= floor)
                unordered[atomicAdd(&unordered_count, 1)] = own;
        }
        __syncthreads();
        count = unordered_count;
        if (threadIdx.x < count) {
            const Candidate own = unordered[threadIdx.x];
            u32 place = 0;
            for (u32 i = 0; i < count; ++i)
                place += rank(unordered[i].key, unordered[i].token) > rank(own.key, own.token);
            output[place] = own;
        }
        __syncthreads();
        return count;
    }
};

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

// A block for each pick. The logits are changed in place.
KERNEL(pick, Picks, THREADS) {
    const Pick& pick = a.picks[blockIdx.x];
    PickResult& outcome = a.outcomes[blockIdx.x];
    const u32 size = a.vocabulary;
    f32* scores = a.logits + u64(blockIdx.x) * size;
    const Scores row{scores, size};

    u32 broken = 0;
    FOR_EACH_TOKEN broken |= (bits_of(scores[token]) >> 23 & 0xff) == 0xff;
    broken = over_block(broken, Larger());
    if (threadIdx.x == 0) {
        outcome.broken = broken;
        outcome.scored = outcome.candidate_count = outcome.alternative_count = 0;
    }
    if (broken) return;

    if (pick.beam) row.take_logprobs();
    for (u32 i = pick.first_edit; i < pick.end_edit; ++i) {
        const Edit edit = a.edits[i];
        if (edit.token % THREADS == threadIdx.x)
            scores[edit.token] = edited(scores[edit.token], edit);
    }
    if (pick.mask != NONE)
        row.ban([&](u32 token) { return !(a.masks[pick.mask + token / 32] >> token % 32 & 1); });
    if (pick.forced != NONE)
        FOR_EACH_TOKEN scores[token] = token == pick.forced ? 0 : BANNED;
    if (pick.sampling) row.filter(pick);
    if (!pick.unnormalized) row.take_logprobs();

    const u32 candidates =
        row.best(pick.candidates, pick.sampling, pick.stream, outcome.candidates);
    const u32 alternatives = row.best(pick.alternatives, false, 0, outcome.alternatives);
    __syncthreads();
    if (threadIdx.x > 0) return;
    outcome.candidate_count = candidates;
    outcome.alternative_count = alternatives;
    if (pick.scored != NONE) outcome.scored = scores[pick.scored];
}
