// A sound kernel, unless `a.width` names one of these. None needs to change a result to be caught.

enum Fault {
    SOUND,
    READS_BEFORE_ITS_BUFFER,
    READS_INTO_ITS_NEIGHBOUR,
    COPIES_FROM_ITS_NEIGHBOUR,
    WRITES_PAST_ITS_BUFFER,
    LOADS_MISALIGNED,
    READS_THE_LAST_BLOCKS_SHARED_MEMORY,
    SKIPS_A_BARRIER,
    READS_WHAT_AN_EARLIER_BLOCK_WROTE,
    READS_WHAT_A_LATER_BLOCK_WRITES,
    WRITES_WHERE_ANOTHER_BLOCK_DOES,
    SKIPS_THE_WAIT,
    WAITS_FOR_TOO_FEW_GROUPS,
    REFILLS_A_STAGE_IN_USE,
    WRITES_WHAT_IT_LOADED,
    SHUFFLES_IN_SOME_LANES,
};

// The input and the output have 256 floats each.
KERNEL(faulty, Stage, 64) {
    const u32 fault = a.width, own = threadIdx.x, other = 63 - own, block = blockIdx.x;
    f32 *input = a.input, *output = a.staged.scales;
    const Words* words = reinterpret_cast<Words*>(input + (fault == LOADS_MISALIGNED));

    __shared__ f32 values[64];
    const int shift = fault == READS_BEFORE_ITS_BUFFER    ? -1
                      : fault == READS_INTO_ITS_NEIGHBOUR ? 400
                                                          : 0;
    if (fault != READS_THE_LAST_BLOCKS_SHARED_MEMORY || block == 0)
        values[own] = (input + own)[shift];
    __syncthreads();
    f32 sum = values[other];
    if (fault == SKIPS_A_BARRIER) values[own] = sum;

    __shared__ Words copied[64];
    copy_async(copied + own, words + own + (fault == COPIES_FROM_ITS_NEIGHBOUR));
    commit_copies();
    if (fault == WAITS_FOR_TOO_FEW_GROUPS)
        wait_for_copies<1>();
    else if (fault != SKIPS_THE_WAIT)
        wait_for_copies<0>();
    __syncthreads();
    sum += float_of(copied[other].word[0]);
    if (fault == REFILLS_A_STAGE_IN_USE) copy_async(copied + own, words + own);

    if (fault == READS_WHAT_AN_EARLIER_BLOCK_WROTE && block == 1) sum += output[own];
    if (fault == READS_WHAT_A_LATER_BLOCK_WRITES && block == 0) sum += output[64 + own];
    if (fault == SHUFFLES_IN_SOME_LANES && lane() < 16) sum += shuffle(sum, 1);
    if (fault == WRITES_WHAT_IT_LOADED) input[own] = sum;
    if (fault == WRITES_PAST_ITS_BUFFER) output += 129;
    output[(fault == WRITES_WHERE_ANOTHER_BLOCK_DOES ? 0 : 64 * block) + own] = sum;
}
