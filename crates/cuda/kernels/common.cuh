// What all kernels share. Every reduction has a fixed order, and gives each thread the same result.

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define MINUS_INFINITY float_of(0xff800000)

// A buffer that a kernel may touch. Only the emulator looks at its size.
template <class T>
struct Ptr {
    void* start;
    u64 bytes;

    METHOD operator T*() const { return static_cast<T*>(buffer_at(start, bytes)); }
};

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
DEVICE constexpr u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE constexpr u32 most(u32 a, u32 b) { return a > b ? a : b; }
DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE f32 shuffle(f32 value, u32 flip) { return float_of(shuffle(bits_of(value), flip)); }
DEVICE u64 shuffle(u64 value, u32 flip) {
    const u64 high = shuffle(u32(value >> 32), flip);
    return high << 32 | shuffle(u32(value), flip);
}

struct Plus {
    template <class T>
    METHOD T operator()(T a, T b) const {
        return a + b;
    }
};

struct Larger {
    METHOD f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
    template <class T>
    METHOD T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Over each run of LANES lanes.
template <u32 LANES, class T, class Combine>
DEVICE T over_lanes(T value, Combine combine) {
    UNROLL for (u32 flip = 1; flip < LANES; flip *= 2) value = combine(value, shuffle(value, flip));
    return value;
}

// The sum of the values of the lanes before this one.
DEVICE u32 sum_before(u32 value) {
    u32 before = 0;
    UNROLL for (u32 flip = 1; flip < 32; flip *= 2) {
        const u32 other = shuffle(value, flip);
        before += lane() & flip ? other : 0, value += other;
    }
    return before;
}

// Combining with `neutral` must change nothing.
template <class T, class Combine>
DEVICE T over_block(T value, Combine combine, T neutral = 0) {
    __shared__ T warps[32];
    value = over_lanes<32>(value, combine);
    __syncthreads();
    if (lane() == 0) warps[warp()] = value;
    __syncthreads();
    return over_lanes<32>(lane() < blockDim.x / 32 ? warps[lane()] : neutral, combine);
}

// When each thread of a block takes N indices, this thread's i-th. A warp's lie side by side.
template <u32 N>
DEVICE u32 own_index(u32 i) {
    return threadIdx.x + 32 * ((N - 1) * warp() + i);
}

// Calls `use(read(i))` for each index in order, with the loads of ROUND indices in flight together.
// The whole warp must call this. The loop's shape and its __syncwarp stop the assembler from moving
// each load down to its use. A ring that is refilled as it is used would make it copy, and so wait.
template <u32 ROUND, class Read, class Use>
DEVICE void in_rounds(u32 first, u32 end, Read read, Use use) {
    if (first >= end) return;
    decltype(read(0)) held[ROUND];
    auto fetch = [&] {
        UNROLL for (u32 i = 0; i < ROUND; ++i) held[i] = read(least(first + i, end - 1));
        __syncwarp();
    };
    ROLLED for (fetch();; fetch()) {
        UNROLL for (u32 i = 0; i < ROUND; ++i)
            if (first + i < end) use(held[i]);
        if ((first += ROUND) >= end) return;
    }
}

DEVICE u32 to_bfloat16(f32 value) {
    const u32 bits = bits_of(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool BFLOAT>
DEVICE u32 narrow(f32 value) {
    return narrow_pair<BFLOAT>(value, 0) & 0xffff;
}

// From two bytes of e4m3, each the high one of its half, to float16 that is 256 times too small.
DEVICE u32 from_e4m3_pair(u32 bytes) { return (bytes & 0x80008000) | (bytes & 0x7f007f00) >> 1; }

// Unlike the values themselves, these order NaN above all, so a maximum does not hide it.
DEVICE u32 magnitude(f32 value) { return bits_of(value) & 0x7fffffff; }

// The power of two that brings the largest magnitude to between 2^13 and 2^14. Dividing by it is
// exact, and keeps models such as T5, whose activations pass 65,504, within float16.
DEVICE f32 float16_scale(u32 largest) {
    const u32 exponent = largest >> 23;
    return float_of((exponent < 40 ? 27 : exponent - 13) << 23);
}

// The inverse of a power of two, without the cost of a division.
DEVICE f32 inverse_of_scale(f32 scale) { return float_of(0x7f000000 - bits_of(scale)); }

// c += a * b over 32 inputs. A lane brings eight consecutive ones, of column lane / 4 of `b`, and
// of rows lane / 4 and eight further on of `a`, where the two rows' pairs alternate. That is not
// the instruction's order of the inputs, but `a` and `b` agree on it, and a lane loads 16 bytes at
// once.
template <bool BFLOAT>
DEVICE void multiply(f32 (&c)[4], const Words (&a)[2], const Words& b) {
    UNROLL for (u32 i = 0; i < 2; ++i) mma<BFLOAT>(c, a[i], b.word[2 * i], b.word[2 * i + 1]);
}
