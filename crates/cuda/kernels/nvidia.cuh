// All that only a GPU can do. emulation.h has a plain twin of each.

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define OUTLINED static __device__ __noinline__
// Asking for only one block on a multiprocessor lets the compiler spend registers on early loads.
#define KERNEL(name, Arguments, threads)                     \
    extern "C" __global__ void __launch_bounds__(threads, 1) \
        name(const __grid_constant__ Arguments a)
// A kernel whose blocks may have any number of warps.
#define ELASTIC_KERNEL(name, Arguments) KERNEL(name, Arguments, 1024)

DEVICE void* buffer_at(void* start, u64) { return start; }

DEVICE u32 bits_of(f32 value) { return __float_as_uint(value); }
DEVICE f32 float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 lowest_bit(u64 bits) { return __ffsll(bits) - 1; }
// Each of the selector's four low nibbles names one of the eight bytes of `a` and `b`.
DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }
DEVICE u32 shuffle(u32 value, u32 flip) { return __shfl_xor_sync(~0u, value, flip); }

// Only for memory that the running kernel does not write.
DEVICE Words load(const Words* from) {
    Words w;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
                 : "l"(from));
    return w;
}

// The same for memory that is read only once, and should push nothing out of the L1 cache.
template <u32 N>
DEVICE Vector<N> load_once(const Vector<N>* from) {
    Vector<N> w;
    if constexpr (N == 4) {
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
                     : "l"(from));
    } else if constexpr (N == 2) {
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(w.word[0]), "=r"(w.word[1])
                     : "l"(from));
    } else {
        asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(w.word[0]) : "l"(from));
    }
    return w;
}

#if __CUDA_ARCH__ >= 800
// Starts a copy to shared memory, from memory that the running kernel does not write.
DEVICE void copy_async(Words* to, const Words* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(u32(__cvta_generic_to_shared(to))), "l"(from)
                 : "memory");
}

// Makes a group of this thread's copies since the last call, even if there are none.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last PENDING of this thread's groups.
template <u32 PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
#endif

// e^x, for the softmax of attention. It is exact for 0 and for minus infinity.
DEVICE f32 fast_exp(f32 x) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
}

DEVICE u32 to_float16(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE f32 from_float16(u32 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

// Rounds two numbers to 16 bits. The instructions take the high half first.
template <bool BFLOAT>
DEVICE u32 narrow_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    if constexpr (BFLOAT)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    static_assert(!BFLOAT, "Turing has no bfloat16");
    return to_float16(low) | to_float16(high) << 16;
#endif
}

// a * b + c, on pairs of float16.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// c += a * b over a warp, for a 16 x 16 and b 16 x 8, in the fragments of PTX's mma.m16n8k16.
template <bool BFLOAT>
DEVICE void mma(f32 (&c)[4], const Words& a, u32 b0, u32 b1) {
#define SUMS "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                 ".f32 "                                                           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : SUMS                                                            \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
    if constexpr (BFLOAT)
        MMA("bf16");
    else
        MMA("f16");
#else
    static_assert(!BFLOAT, "Turing has no bfloat16");
#define MMA(low, high, b)                                     \
    asm volatile(                                             \
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "   \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
        : SUMS                                                \
        : "r"(low), "r"(high), "r"(b))
    MMA(a.word[0], a.word[1], b0);
    MMA(a.word[2], a.word[3], b1);
#endif
#undef MMA
#undef SUMS
}
