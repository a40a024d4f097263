// The operations that carry a state from one row of a sequence to the next. The grid has blocks for
// every row, so that a CUDA graph can hold it. Those of a sequence's first row go through all of its
// rows in turn, so it does not matter how its prompt was sliced.

constexpr u32 WARPS = 4, THREADS = 32 * WARPS;

// The grid is rows by columns, with a thread for each. A state is the latest rows, the oldest first.
KERNEL(convolve, Convolve, THREADS) {
    const Row first = a.rows[blockIdx.x];
    const u32 own = blockIdx.y * THREADS + threadIdx.x, column = least(own, a.width - 1);
    if (first.run == 0 || own - lane() >= a.width) return;
    f32* state = a.states + u64(first.state) * (MOST_TAPS - 1) * a.width + column;
    f32 weights[MOST_TAPS], latest[MOST_TAPS];
    UNROLL for (u32 i = 0; i < MOST_TAPS; ++i) {
        // With fewer taps than the most, the oldest rows have weights of zero.
        weights[i] = i + a.taps < MOST_TAPS ? 0 : a.weights[(column + 1) * a.taps + i - MOST_TAPS];
        latest[i] = i == 0 || first.position == 0 ? 0 : state[(i - 1) * a.width];
    }
    f32* output = a.output + u64(blockIdx.x) * a.width + column;
    auto read = [&](u32 row) { return a.input[u64(row) * a.width + column]; };
    in_rounds<8>(blockIdx.x, blockIdx.x + first.run, read, [&](f32 newest) {
        f32 sum = 0;
        UNROLL for (u32 i = 0; i < MOST_TAPS; ++i) {
            latest[i] = i + 1 < MOST_TAPS ? latest[(i + 1) % MOST_TAPS] : newest;
            sum = fmaf(latest[i], weights[i], sum);
        }
        if (own == column) *output = sum / (1 + expf(-sum));
        output += a.width;
    });
    UNROLL for (u32 i = 1; i < MOST_TAPS; ++i)
        if (own == column) state[(i - 1) * a.width] = latest[i];
}

// The grid is rows, by value heads, by DELTA_COLUMNS of a head's matrix. Four lanes keep a column in
// their registers, and take its elements in turn.
KERNEL(delta_rule, DeltaRule, THREADS) {
    constexpr u32 OWN = MOST_KEY_SIZE / 4, LOADED = MOST_KEY_SIZE / 32;
    static_assert(4 * DELTA_COLUMNS == THREADS);
    const Row first = a.rows[blockIdx.x];
    const u32 head = blockIdx.y, column = blockIdx.z * DELTA_COLUMNS + threadIdx.x / 4;
    if (first.run == 0 || column - lane() / 4 >= a.value_size) return;
    const u64 place = (u64(first.state) * a.values + head) * gridDim.z + blockIdx.z;
    f32* state = a.states + place * OWN * THREADS + threadIdx.x;
    f32 matrix[OWN];
    UNROLL for (u32 i = 0; i < OWN; ++i) matrix[i] = first.position == 0 ? 0 : state[i * THREADS];

    struct Token {
        f32 vectors[2][LOADED], value, strength, opening;
    };
    const u32 keys = a.keys * a.key_size, values = a.values * a.value_size;
    auto read = [&](u32 row) {
        const f32* input = a.input + u64(row) * (2 * keys + values);
        const f32* query = input + head / (a.values / a.keys) * a.key_size;
        Token token;
        UNROLL for (u32 i = 0; i < 2 * LOADED; ++i) {
            const u32 element = i % LOADED * 32 + lane();
            token.vectors[i / LOADED][i % LOADED] =
                element < a.key_size ? query[i / LOADED * keys + element] : 0;
        }
        token.value = input[2 * keys + head * a.value_size + least(column, a.value_size - 1)];
        token.strength = a.gates[u64(row) * 2 * a.values + head];
        token.opening = a.gates[(u64(row) * 2 + 1) * a.values + head];
        return token;
    };
    __shared__ f32 units[WARPS][2][MOST_KEY_SIZE];
    const f32 *query = units[warp()][0] + lane() % 4, *key = units[warp()][1] + lane() % 4;
    const f32 rate = -expf(a.rates[head]), shift = a.shifts[head];
    f32* output = a.output + u64(blockIdx.x) * values + head * a.value_size + column;
    in_rounds<2>(blockIdx.x, blockIdx.x + first.run, read, [&](const Token& token) {
        UNROLL for (u32 which = 0; which < 2; ++which) {
            f32 squares = 0;
            UNROLL for (f32 x : token.vectors[which]) squares = fmaf(x, x, squares);
            const f32 factor = 1 / sqrtf(over_lanes<32>(squares, Plus()) + a.epsilon);
            UNROLL for (u32 i = 0; i < LOADED; ++i)
                units[warp()][which][32 * i + lane()] = token.vectors[which][i] * factor;
        }
        __syncwarp();
        const f32 opening = token.opening + shift;
        const f32 decay = expf(rate * (fmaxf(opening, 0) + log1pf(expf(-fabsf(opening)))));
        f32 recalled = 0, sum = 0;
        UNROLL for (u32 i = 0; i < OWN; ++i)
            matrix[i] *= decay, recalled = fmaf(matrix[i], key[4 * i], recalled);
        const f32 change =
            (token.value - over_lanes<4>(recalled, Plus())) / (1 + expf(-token.strength));
        UNROLL for (u32 i = 0; i < OWN; ++i)
            matrix[i] = fmaf(key[4 * i], change, matrix[i]), sum = fmaf(matrix[i], query[4 * i], sum);
        sum = over_lanes<4>(sum, Plus());
        if (lane() % 4 == 0 && column < a.value_size) *output = sum * a.scale;
        output += values;
        __syncwarp();
    });
    UNROLL for (u32 i = 0; i < OWN; ++i) state[i * THREADS] = matrix[i];
}
