// Checks every load and store of an emulated kernel.
//
// With -fsanitize=thread, g++ calls a hook before each access. These are the hooks, and the
// sanitizer's own library is not used. Each remembers who last read and wrote a place, so a race is
// found whatever order the emulator happened to run in.

#include <string.h>

#include "fibers.h"

// The linker's marks. Of the library's variables, kernels can name only those that are __shared__.
extern "C" __attribute__((visibility("hidden"))) u8 __ehdr_start[], __bss_start[], _end[];

#define INLINED UNCHECKED __attribute__((always_inline)) static inline

namespace emulation {

#ifdef __SANITIZE_THREAD__
constexpr bool IS_HOOKED = true;
#else
constexpr bool IS_HOOKED = false;
#endif

// The time advances by a tick at each barrier and each block.
constexpr u64 TICK = 64;
static u64 now, block_began, launch_began;

// When a place was last read and written, plus the warp that did so, or one of these.
struct History {
    u64 read, write;
};
constexpr u64 SEVERAL_WARPS = 32, COPY_IN_FLIGHT = 33;

// A buffer of up to this size is moved for the launch, with as much again free on each side. So an
// overrun cannot pass for an access to its neighbour.
constexpr u64 MOVED_BYTES = 1 << 20;
// A larger buffer than this is checked only for its bounds, as its histories would take too much.
constexpr u64 WATCHED_BYTES = 32 << 20;
constexpr u32 MOST_BUFFERS = 24;

static struct Buffer {
    u8 *home, *start;
    u64 bytes;
    bool is_written, is_constant, has_odd_bytes;
    // These outlive the launch. There is a history for every two bytes, and after those one for
    // each odd byte that is accessed by itself.
    u8* room;
    History* histories;
    u64 history_count;
} buffers[MOST_BUFFERS];
static u32 buffer_count;
// One for every four bytes.
static History* shared_histories;

// Where the kernel is to find a buffer that its record names.
UNCHECKED __attribute__((const, noinline)) static void* open(void* home, u64 bytes) {
    if (!home || !IS_HOOKED) return home;
    for (u32 i = 0; i < buffer_count; ++i)
        if (buffers[i].home == home && buffers[i].bytes == bytes) return buffers[i].start;
    if (buffer_count == MOST_BUFFERS) fail("the record has too many buffers");
    Buffer& buffer = buffers[buffer_count++];
    buffer.start = buffer.home = static_cast<u8*>(home), buffer.bytes = bytes;
    buffer.is_written = buffer.is_constant = buffer.has_odd_bytes = false;
    if (bytes <= MOVED_BYTES) {
        if (!buffer.room) buffer.room = static_cast<u8*>(aligned_alloc(256, 3 * MOVED_BYTES));
        buffer.start = buffer.room + MOVED_BYTES + u64(home) % 256;
        memcpy(buffer.start, home, bytes);
    }
    return buffer.start;
}

// Moves what the launch wrote back home.
UNCHECKED static void close_buffers() {
    for (; buffer_count > 0; --buffer_count) {
        const Buffer& buffer = buffers[buffer_count - 1];
        if (!buffer.is_written || buffer.start == buffer.home) continue;
        for (u64 at = 0; at < buffer.bytes; at += 2)
            if (buffer.histories[at / 2].write >= launch_began ||
                (buffer.has_odd_bytes &&
                 buffer.histories[(buffer.bytes + at) / 2 + 1].write >= launch_began))
                memcpy(buffer.home + at, buffer.start + at, 2);
    }
}

UNCHECKED static Buffer& buffer_of(const void* address, u64 bytes) {
    for (u32 i = 0;; ++i) {
        if (i == buffer_count) fail("an access lies outside its buffer");
        const u64 offset = u64(address) - u64(buffers[i].start);
        if (offset < buffers[i].bytes && offset + bytes <= buffers[i].bytes) return buffers[i];
    }
}

INLINED History* shared_history(const void* address) {
    if (!shared_histories)
        shared_histories =
            static_cast<History*>(calloc((_end - __bss_start) / 4 + 1, sizeof(History)));
    return shared_histories + (u64(address) - u64(__bss_start)) / 4;
}

// Checks an access against those since the last barrier, and notes it.
INLINED void touch(History& history, bool is_write) {
    const u64 own = now + thread / 32;
    const bool is_read_by_others = history.read >= now && history.read != own;
    if ((history.write >= now && history.write != own) || (is_write && is_read_by_others))
        fail("two warps race, for want of a barrier");
    (is_write ? history.write : history.read) = is_read_by_others ? now + SEVERAL_WARPS : own;
}

INLINED void check_shared(const void* address, u64 bytes, bool is_write) {
    History* history = shared_history(address);
    for (History* end = history + (bytes + 3) / 4; history < end; ++history) {
        const bool is_fresh = history->write >= block_began;
        if (is_fresh && history->write % TICK == COPY_IN_FLIGHT)
            fail("shared memory is used before the wait for its copy");
        if (!is_fresh && !is_write) fail("shared memory is read before this block has written it");
        touch(*history, is_write);
    }
}

UNCHECKED static void check_global(const void* address, u64 bytes, bool is_write) {
    Buffer& buffer = buffer_of(address, bytes);
    if (is_write && buffer.is_constant) fail("a buffer is both written and loaded as constant");
    buffer.is_written |= is_write;
    if (buffer.bytes > WATCHED_BYTES) return;
    if (buffer.history_count <= buffer.bytes + 1) {
        free(buffer.histories);
        buffer.history_count = buffer.bytes + 2;
        buffer.histories = static_cast<History*>(calloc(buffer.history_count, sizeof(History)));
    }
    const u64 at = u64(address) - u64(buffer.start);
    buffer.has_odd_bytes |= at % 2;
    History* history = buffer.histories + (at % 2 ? (buffer.bytes + at - 1) / 2 + 1 : at / 2);
    for (History* end = history + (bytes + 1) / 2; history < end; ++history) {
        const u64 read = history->read;
        const bool was_read = read >= launch_began && read < block_began;
        const bool was_written = history->write >= launch_began && history->write < block_began;
        if (was_written || (is_write && was_read))
            fail("the result depends on the order of blocks");
        // An earlier block's read must not be forgotten.
        if (!was_read) touch(*history, is_write);
    }
}

INLINED void check(const void* address, u64 bytes, u64 alignment, bool is_write) {
    const u8* at = static_cast<const u8*>(address);
    if (u64(at) - u64(stacks) < MOST_THREADS * STACK_BYTES) return;
    if (at >= __ehdr_start && at < __bss_start) return;
    if (u64(at) % alignment) fail("an access is misaligned");
    if (at >= __bss_start && at < _end) return check_shared(at, bytes, is_write);
    check_global(at, bytes, is_write);
}

// A load through a cache that the kernel's own writes would not reach.
UNCHECKED static void check_constant(const void* address, u64 bytes) {
    if (u64(address) % bytes) fail("an access is misaligned");
    if (!IS_HOOKED) return;
    Buffer& buffer = buffer_of(address, bytes);
    if (buffer.is_written) fail("a buffer is both written and loaded as constant");
    buffer.is_constant = true;
}

}  // namespace emulation

#define HOOK extern "C" UNCHECKED __attribute__((visibility("hidden"))) void
#define HOOKS(n)                                                                   \
    HOOK __tsan_read##n(void* address) { emulation::check(address, n, n, false); } \
    HOOK __tsan_write##n(void* address) { emulation::check(address, n, n, true); }
HOOKS(1);
HOOKS(2);
HOOKS(4);
HOOKS(8);
HOOKS(16);
HOOK __tsan_read_range(void* address, long bytes) { emulation::check(address, bytes, 4, false); }
HOOK __tsan_write_range(void* address, long bytes) { emulation::check(address, bytes, 4, true); }
HOOK __tsan_init() {}
#undef HOOKS
#undef HOOK
