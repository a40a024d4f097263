// Runs a block's threads on the CPU, each as a fiber.
//
// One block runs at a time, and in it one warp until it reaches a barrier. Warps and lanes take
// their turns in opposite orders from one launch to the next.

#include <stdlib.h>
#include <ucontext.h>

// The emulator's own accesses are not a kernel's: see checks.h.
#define UNCHECKED __attribute__((no_sanitize_thread))

namespace emulation {

constexpr u32 MOST_THREADS = 1024;
// Stacks that all began alike would fight over the same lines of the CPU's caches.
constexpr u64 STACK_BYTES = (64 << 10) + 320;

struct Index {
    u32 x, y, z;
};

// What __builtin_setjmp saves.
using Context = void* [5];

enum Wait { UNBORN, READY, FOR_WARP, FOR_BLOCK, DONE };

static Context contexts[MOST_THREADS], scheduler;
static Wait waits[MOST_THREADS];
static u8* stacks;
static void (*body)();
static Index grid, block;
static u32 threads, thread;
// The running warp's first thread, how many of its lanes have had this turn, and their order.
static u32 first_thread, lanes_passed, flip;
// Lanes leave their operands under one turn, and read them all under the next.
static u32 turn;
// What a GPU would have faulted on, or might have answered wrongly for.
static const char* fault;

UNCHECKED __attribute__((noinline)) static void jump(Context to) { __builtin_longjmp(to, 1); }

UNCHECKED __attribute__((noinline)) static void swap(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

// The next lane of the warp that can run, or else the scheduler.
UNCHECKED static inline void** next() {
    while (lanes_passed < 32) {
        thread = first_thread + (lanes_passed++ ^ flip);
        if (waits[thread] <= FOR_WARP) return contexts[thread];
    }
    return scheduler;
}

UNCHECKED static void pause(Wait wait) {
    const u32 own = thread;
    waits[own] = wait;
    swap(contexts[own], next());
}

// Ends the launch before the running thread does harm.
UNCHECKED static void fail(const char* cause) {
    fault = cause;
    jump(scheduler);
}

UNCHECKED static void live() {
    for (;;) pause(DONE), body();
}

// Only a fiber's birth uses ucontext, whose switches make system calls.
UNCHECKED __attribute__((noinline)) static void spawn() {
    if (!stacks) stacks = static_cast<u8*>(malloc(MOST_THREADS * STACK_BYTES));
    static ucontext_t birth;
    getcontext(&birth);
    birth.uc_stack.ss_sp = stacks + thread * STACK_BYTES;
    birth.uc_stack.ss_size = STACK_BYTES;
    makecontext(&birth, live, 0);
    lanes_passed = 32;
    if (!__builtin_setjmp(scheduler)) setcontext(&birth);
}

UNCHECKED static void run_warp() {
    for (u32 waiting = 32; waiting > 0 && !fault; turn ^= 1) {
        lanes_passed = waiting = 0;
        swap(scheduler, next());
        for (u32 lane = 0; lane < 32; ++lane) waiting += waits[first_thread + lane] == FOR_WARP;
        if (waiting % 32 && !fault)
            fault = "only some lanes reached an instruction that needs the warp";
    }
}

UNCHECKED static void start_block() {
    for (thread = 0; thread < threads; ++thread) {
        if (waits[thread] == UNBORN) spawn();
        waits[thread] = READY;
    }
}

// Returns whether any thread has more to do.
UNCHECKED static bool run_to_barrier() {
    for (u32 first = 0; first < threads && !fault; first += 32) {
        first_thread = flip ? threads - 32 - first : first;
        run_warp();
    }
    bool is_running = false;
    for (u32 own = 0; own < threads; ++own) {
        if (fault) waits[own] = UNBORN;
        if (waits[own] == FOR_BLOCK) waits[own] = READY, is_running = true;
    }
    return is_running;
}

}  // namespace emulation
