// What each row's adapter adds to a product: `shrink` makes A·x, and `expand` B·(A·x) + bias.
// src/lora.rs has the layout of a slot.

constexpr u32 THREADS = 128;
// The weights that a lane loads at once.
constexpr u32 CHUNK = sizeof(Words) / sizeof(Element);

DEVICE f32 widen(u32 bits) {
    return BITS == 32 ? float_of(bits) : BFLOAT ? float_of(bits << 16) : from_float16(bits & 0xffff);
}

DEVICE f32 weight_at(const Words& words, u32 i) {
    return BITS == 32 ? widen(words.word[i % 4]) : widen(words.word[i / 2 % 4] >> i % 2 * 16);
}

// A row's slot, counted from 1. Zero if it has none, or lies past the end.
DEVICE u32 slot_of(const Lora& a, u32 row) {
    return row < a.count ? a.rows[a.picks ? a.picks[row].row : row].slot : 0;
}

template <class T>
DEVICE const T* within(const Lora& a, u32 slot, u64 offset) {
    const u8* slots = a.slots;
    return reinterpret_cast<const T*>(slots + (slot - 1) * a.slot_bytes + offset);
}

DEVICE u32 rank_of(const Lora& a, u32 slot, u32 section) {
    return slot ? within<u32>(a, slot, 0)[section] : 0;
}

// A block for LORA_ROWS rows and LORA_RANKS rows of one section's A. Neighbouring rows that have
// the same slot share its loads, which changes no sum's order.
KERNEL(shrink, Lora, THREADS) {
    __shared__ f32 parts[THREADS / 32][LORA_ROWS * LORA_RANKS];
    const u32 column = blockIdx.y * LORA_RANKS, chunks = divide_up(a.inputs, CHUNK);
    u32 slots[LORA_ROWS], any = 0;
    UNROLL for (u32 r = 0; r < LORA_ROWS; ++r) {
        const u32 slot = slot_of(a, blockIdx.x * LORA_ROWS + r);
        any |= slots[r] = column % a.rank < rank_of(a, slot, column / a.rank) ? slot : 0;
    }
    if (!any) return;
    f32 sums[LORA_ROWS][LORA_RANKS] = {};
    for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
        Words weights[LORA_RANKS] = {};
        UNROLL for (u32 r = 0; r < LORA_ROWS; ++r) {
            if (!slots[r]) continue;
            if (r == 0 || slots[r] != slots[r - 1]) {
                const Words* first = within<Words>(a, slots[r], a.a) + u64(column) * chunks + chunk;
                UNROLL for (u32 k = 0; k < LORA_RANKS; ++k) weights[k] = load(first + k * chunks);
            }
            const f32* input = a.input + u64(blockIdx.x * LORA_ROWS + r) * a.inputs;
            UNROLL for (u32 i = 0; i < CHUNK; ++i) {
                const f32 x = chunk * CHUNK + i < a.inputs ? input[chunk * CHUNK + i] : 0;
                UNROLL for (u32 k = 0; k < LORA_RANKS; ++k)
                    sums[r][k] = fmaf(weight_at(weights[k], i), x, sums[r][k]);
            }
        }
    }
    UNROLL for (u32 r = 0; r < LORA_ROWS; ++r) {
        if (!slots[r]) continue;
        UNROLL for (u32 k = 0; k < LORA_RANKS; ++k) {
            const f32 sum = over_lanes<32>(sums[r][k], Plus());
            if (lane() == 0) parts[warp()][r * LORA_RANKS + k] = sum;
        }
    }
    __syncthreads();
    UNROLL for (u32 r = 0; r < LORA_ROWS; ++r) {
        if (!slots[r] || threadIdx.x / LORA_RANKS != r) continue;
        f32 sum = 0;
        UNROLL for (u32 part = 0; part < THREADS / 32; ++part) sum += parts[part][threadIdx.x];
        const u64 row = blockIdx.x * LORA_ROWS + r;
        a.shrunk[row * gridDim.y * LORA_RANKS + column + threadIdx.x % LORA_RANKS] = sum;
    }
}

// A block for LORA_ROWS rows, and a thread for each output channel.
KERNEL(expand, Lora, THREADS) {
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    if (channel >= a.outputs) return;
    const u32 section = (channel >= a.second) + (channel >= a.third);
    for (u32 row = blockIdx.x * LORA_ROWS; row < least((blockIdx.x + 1) * LORA_ROWS, a.count); ++row) {
        const u32 slot = slot_of(a, row), rank = rank_of(a, slot, section);
        f32 sum = rank ? within<f32>(a, slot, a.bias)[channel] : 0;
        _Pragma("unroll 8") for (u32 k = 0; k < rank; ++k) {
            const u64 at = u64(k) * a.outputs + channel;
            const u32 bits = BITS == 32 ? within<u32>(a, slot, a.b)[at] : within<u16>(a, slot, a.b)[at];
            sum = fmaf(widen(bits), a.shrunk[(u64(row) * a.sections + section) * a.rank + k], sum);
        }
        a.addend[u64(row) * a.outputs + channel] = sum;
    }
}
