// Streams global memory through shared memory, so that later steps load while one is computed.

// The most shared memory that a kernel may declare.
constexpr u32 SHARED_WORDS = (48 << 10) / sizeof(Words);
// The fewest stages that keep copies in flight while the block waits for the oldest.
constexpr u32 LEAST_STAGES = 3;

// For each step from `begin` up to `end`, calls `use(step, stage)` in every thread, with the WORDS
// words of the stage copied from `source(step, index)`. The whole block must call this together.
template <u32 THREADS, u32 WORDS, class Source, class Use>
DEVICE void pipeline(u32 begin, u32 end, Source source, Use use) {
    static_assert(LEAST_STAGES * WORDS <= SHARED_WORDS);
    constexpr u32 COPIES = divide_up(WORDS, THREADS);
    auto each_own_word = [&](auto copy) {
        UNROLL for (u32 i = 0; i < COPIES; ++i) {
            const u32 index = i * THREADS + threadIdx.x % THREADS;
            if (index < WORDS) copy(i, index);
        }
    };
#if __CUDA_ARCH__ >= 800
    constexpr u32 STAGES = least(SHARED_WORDS / WORDS, 6);
    __shared__ Words stages[STAGES][WORDS];
    // Every step has a group, so that counting groups finds the oldest step.
    auto fetch = [&](u32 step) {
        Words* stage = stages[step % STAGES];
        if (step < end) {
            // A source may need a load, which no compiler would move above a copy.
            const Words* sources[COPIES];
            each_own_word([&](u32 i, u32 index) { sources[i] = source(step, index); });
            each_own_word([&](u32 i, u32 index) { copy_async(stage + index, sources[i]); });
        }
        commit_copies();
    };
    ROLLED for (u32 step = begin; step < begin + STAGES - 1; ++step) fetch(step);
    ROLLED for (u32 step = begin; step < end; ++step) {
        wait_for_copies<STAGES - 2>();
        // After this, all of this step has arrived, and the last step's stage is free.
        __syncthreads();
        fetch(step + STAGES - 1);
        use(step, stages[step % STAGES]);
    }
#else
    // The T4 has no cp.async, so the next step waits in registers.
    __shared__ Words stages[2][WORDS];
    Words arriving[COPIES];
    auto fetch = [&](u32 step) {
        each_own_word([&](u32 i, u32 index) { arriving[i] = load_once(source(step, index)); });
    };
    if (begin < end) fetch(begin);
    ROLLED for (u32 step = begin; step < end; ++step) {
        Words* stage = stages[step % 2];
        each_own_word([&](u32 i, u32 index) { stage[index] = arriving[i]; });
        if (step + 1 < end) fetch(step + 1);
        __syncthreads();
        use(step, stage);
    }
#endif
    // Another call may now fill the stages.
    __syncthreads();
}
