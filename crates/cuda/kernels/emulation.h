// Runs kernels on the CPU. Each function of nvidia.cuh has a plain twin here. A launch returns
// null, or what is wrong with the kernel.

// C++'s own math.h takes longer to compile than most kernels.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <pthread.h>

#include "checks.h"

namespace emulation {

// Each thread's asynchronous copies that have not been waited for, oldest first.
constexpr u32 MOST_COPIES = 64;
static struct Copies {
    u32 groups, count;
    struct {
        Words* to;
        const Words* from;
        u32 group;
    } pending[MOST_COPIES];
}* copies;

static const void* record;

// Each thread gets a copy, so that reading it needs no check.
template <class Arguments>
UNCHECKED __attribute__((noinline)) static Arguments arguments() {
    return *static_cast<const Arguments*>(record);
}

UNCHECKED static void run_block() {
    block_began = now += TICK;
    for (u32 own = 0; own < threads; ++own) copies[own].groups = copies[own].count = 0;
    for (start_block(); run_to_barrier();) now += TICK;
}

UNCHECKED static const char* launch(void (*kernel)(), const u32* blocks, u32 block_threads,
                                    const void* a) {
    if (!blocks[0] || !blocks[1] || !blocks[2] || blocks[0] >> 31 || (blocks[1] | blocks[2]) >> 16)
        return "the grid is empty or too large";
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!copies) copies = static_cast<Copies*>(malloc(MOST_THREADS * sizeof(Copies)));
    body = kernel, record = a, fault = nullptr, flip ^= 31;
    grid = {blocks[0], blocks[1], blocks[2]}, threads = block_threads;
    launch_began = now += TICK;
    for (block.z = 0; block.z < grid.z; ++block.z)
        for (block.y = 0; block.y < grid.y; ++block.y)
            for (block.x = 0; block.x < grid.x && !fault; ++block.x) run_block();
    close_buffers();
    const char* result = fault;
    pthread_mutex_unlock(&lock);
    return result;
}

// None of these changes while a thread runs a block.
#define FIXED UNCHECKED __attribute__((const, noinline)) static
FIXED u32 thread_index() { return thread; }
FIXED u32 block_size() { return threads; }
FIXED Index block_index() { return block; }
FIXED Index grid_size() { return grid; }
#undef FIXED

}  // namespace emulation

#define threadIdx (emulation::Index{emulation::thread_index()})
#define blockIdx emulation::block_index()
#define blockDim (emulation::Index{emulation::block_size(), 1, 1})
#define gridDim emulation::grid_size()

#define DEVICE static inline
#define METHOD inline
#define OUTLINED static __attribute__((noinline))
#define __shared__ static
#define KERNEL_OF(name, Arguments, least_threads, most_threads)                     \
    static void name##_body(const Arguments a);                                     \
    extern "C" const u64 name##_bytes = sizeof(Arguments);                          \
    extern "C" const char* name(const u32* grid, u32 threads, const void* record) { \
        if (threads % 32 || threads < least_threads || threads > most_threads)      \
            return "the block is not of the kernel's size";                         \
        auto body = [] { name##_body(emulation::arguments<Arguments>()); };         \
        return emulation::launch(body, grid, threads, record);                      \
    }                                                                               \
    static void name##_body(const Arguments a)
#define KERNEL(name, Arguments, threads) KERNEL_OF(name, Arguments, threads, threads)
#define ELASTIC_KERNEL(name, Arguments) KERNEL_OF(name, Arguments, 32, emulation::MOST_THREADS)

DEVICE void* buffer_at(void* start, u64 bytes) { return emulation::open(start, bytes); }

DEVICE void __syncthreads() { emulation::pause(emulation::FOR_BLOCK); }
DEVICE void __syncwarp() { emulation::pause(emulation::FOR_WARP); }

// Only for shared memory. It is checked as a read, since two of them do not race.
UNCHECKED DEVICE u32 atomicAdd(u32* to, u32 amount) {
    if (emulation::IS_HOOKED) emulation::check_shared(to, sizeof *to, false);
    return (*to += amount) - amount;
}

DEVICE u32 bits_of(f32 value) { return __builtin_bit_cast(u32, value); }
DEVICE f32 float_of(u32 bits) { return __builtin_bit_cast(f32, bits); }
DEVICE u32 lowest_bit(u64 bits) { return __builtin_ctzll(bits); }

UNCHECKED DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (u32 i = 0; i < 4; ++i)
        result |= u32(u8((u64(b) << 32 | a) >> (selector >> 4 * i & 7) * 8)) << 8 * i;
    return result;
}

UNCHECKED DEVICE u32 shuffle(u32 value, u32 flip) {
    using namespace emulation;
    static u32 values[2][32];
    values[turn][thread % 32] = value;
    pause(FOR_WARP);
    return values[turn ^ 1][thread % 32 ^ flip];
}

template <u32 N>
UNCHECKED DEVICE Vector<N> load_once(const Vector<N>* from) {
    emulation::check_constant(from, sizeof *from);
    return *from;
}

DEVICE Words load(const Words* from) { return load_once(from); }

#if __CUDA_ARCH__ >= 800
// Nothing is copied until the wait, and any use of the place before then is a fault.
UNCHECKED DEVICE void copy_async(Words* to, const Words* from) {
    using namespace emulation;
    check_constant(from, sizeof(Words));
    check(to, sizeof(Words), sizeof(Words), true);
    for (u32 i = 0; i < 4; ++i) shared_history(to)[i].write = now + COPY_IN_FLIGHT;
    Copies& own = copies[thread];
    if (own.count == MOST_COPIES) fail("too many copies are in flight");
    own.pending[own.count++] = {to, from, own.groups};
}

UNCHECKED DEVICE void commit_copies() { ++emulation::copies[emulation::thread].groups; }

template <u32 PENDING>
UNCHECKED DEVICE void wait_for_copies() {
    using namespace emulation;
    Copies& own = copies[thread];
    u32 left = 0;
    for (u32 i = 0; i < own.count; ++i) {
        const auto copy = own.pending[i];
        if (copy.group + PENDING >= own.groups) {
            own.pending[left++] = copy;
        } else {
            *copy.to = *copy.from;
            for (u32 j = 0; j < 4; ++j) shared_history(copy.to)[j].write = now + thread / 32;
        }
    }
    own.count = left;
}
#endif

DEVICE f32 fast_exp(f32 x) {
    const f32 power = exp2f(x * 1.44269504f);
    return power < 0x1p-126f ? 0 : power;
}

DEVICE u32 to_float16(f32 value) {
    const u32 sign = bits_of(value) >> 16 & 0x8000, size = bits_of(fabsf(value));
    if (value != value) return 0x7fff;
    if (fabsf(value) >= 65520) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | u32(rintf(fabsf(value) * 0x1p24f));
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

DEVICE f32 from_float16(u32 bits) {
    const u32 sign = (bits & 0x8000) << 16, size = (bits & 0x7fff) << 13;
    if (size >= 0x7c00 << 13) return float_of(sign | 0x70000000 | size);
    return float_of(sign | size) * 0x1p112f;
}

DEVICE u32 to_bfloat16(f32 value);

template <bool BFLOAT>
DEVICE u32 narrow_pair(f32 low, f32 high) {
    if (BFLOAT) return to_bfloat16(low) | to_bfloat16(high) << 16;
    return to_float16(low) | to_float16(high) << 16;
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    auto one = [=](u32 at) {
        return to_float16(from_float16(a >> at) * from_float16(b >> at) + from_float16(c >> at));
    };
    return one(0) | one(16) << 16;
}

// Tests spend most of their time in `mma`, so it works on four numbers at once.
using Bits4 = u32 __attribute__((vector_size(16)));
using Floats4 = f32 __attribute__((vector_size(16)));

// The sums of neighbours, in `a` and then in `b`.
UNCHECKED DEVICE Floats4 add_pairs(Floats4 a, Floats4 b) {
    return __builtin_shuffle(a, b, Bits4{0, 2, 4, 6}) + __builtin_shuffle(a, b, Bits4{1, 3, 5, 7});
}

// Two pairs of 16 bits.
template <bool BFLOAT>
UNCHECKED __attribute__((always_inline)) DEVICE Floats4 widen_four(u32 first, u32 later) {
    const Bits4 bits{first & 0xffff, first >> 16, later & 0xffff, later >> 16};
    if (BFLOAT) return Floats4(bits << 16);
    const Bits4 size = (bits & 0x7fff) << 13, beyond = Bits4(size >= 0x7c00 << 13) & 0x70000000;
    return Floats4(bits >> 15 << 31 | beyond | size) * 0x1p112f;
}

// The PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type". Lane 4g + t has
// inputs 2t and 2t + 1 of row g of `a` in a[0], of row g + 8 in a[1], and of column g of `b` in b0.
// The other registers have the inputs eight further on. It gets columns 2t and 2t + 1 of those
// rows.
template <bool BFLOAT>
UNCHECKED __attribute__((noinline)) static Floats4 product_over_warp(Bits4 a, u32 b0, u32 b1) {
    static struct {
        Floats4 a[16][4], b[8][4];
    } operands[2];
    const u32 g = emulation::thread % 32 / 4, t = emulation::thread % 4;
    auto& given = operands[emulation::turn];
    given.a[g][t] = widen_four<BFLOAT>(a[0], a[2]);
    given.a[g + 8][t] = widen_four<BFLOAT>(a[1], a[3]);
    given.b[g][t] = widen_four<BFLOAT>(b0, b1);
    emulation::pause(emulation::FOR_WARP);
    Floats4 sums[4];
    _Pragma("GCC unroll 4") for (u32 i = 0; i < 4; ++i) {
        const Floats4 *row = given.a[g + i / 2 * 8], *column = given.b[2 * t + i % 2];
        sums[i] =
            (row[0] * column[0] + row[1] * column[1]) + (row[2] * column[2] + row[3] * column[3]);
    }
    return add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
}

template <bool BFLOAT>
__attribute__((always_inline)) DEVICE void mma(f32 (&c)[4], const Words& a, u32 b0, u32 b1) {
    const Bits4 fragment{a.word[0], a.word[1], a.word[2], a.word[3]};
    const Floats4 product = product_over_warp<BFLOAT>(fragment, b0, b1);
    c[0] += product[0], c[1] += product[1], c[2] += product[2], c[3] += product[3];
}
