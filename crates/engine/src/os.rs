//! What we ask of the kernel and of the C allocator. Where a system lacks something, it is skipped.
//!
//! Left alone, glibc gives each thread an arena and keeps what is freed in it, so resident memory
//! would be the sum of every thread's worst moment instead of what is in use.

#![allow(unsafe_code)]

use std::fs;

/// Limits glibc to one arena, and has it map large blocks separately so that freeing one returns
/// its memory. Call this before starting any thread.
pub fn bound_allocator() {
    #[cfg(target_env = "gnu")]
    for (option, value) in [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, 256 << 10),
        (libc::M_TRIM_THRESHOLD, 2 << 20),
    ] {
        // SAFETY: it takes two numbers, and changes only the allocator's policy.
        unsafe { libc::mallopt(option, value) };
    }
}

/// Turns transparent huge pages off, for the front process. Where the system enables them for every
/// process, each stack and each gap in the heap would take 2 MiB.
pub fn forgo_huge_pages() {
    set_huge_pages(false);
}

/// Returns the pages of freed blocks to the system, even from the middle of the heap.
pub fn release_free_memory() {
    // SAFETY: it takes a number, and touches no block that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Runs `build`, and makes all that it allocates resident, including the spare capacity of its
/// vectors.
pub(crate) fn touching<T>(build: impl FnOnce() -> T) -> T {
    let fill_with = |_byte: i32| {
        // SAFETY: it makes the allocator write to memory whose contents are unspecified.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_PERTURB, _byte)
        };
    };
    fill_with(0xff);
    let built = build();
    fill_with(0);
    built
}

/// Names this process, and has it killed when its parent ends, even if it is stopped or has hung.
pub(crate) fn become_engine() {
    set_huge_pages(true);
    // SAFETY: the first takes numbers, and the second reads a string up to its NUL.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        libc::prctl(libc::PR_SET_NAME, c"plimsoll-engine".as_ptr());
    }
}

fn set_huge_pages(_allowed: bool) {
    // SAFETY: it takes only numbers.
    #[cfg(target_os = "linux")]
    unsafe {
        let disabled = libc::c_ulong::from(!_allowed);
        let unused = 0 as libc::c_ulong;
        libc::prctl(libc::PR_SET_THP_DISABLE, disabled, unused, unused, unused);
    }
}

/// The processor time that a process has used, in the kernel's ticks.
pub(crate) fn processor_ticks(process: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The process's name, in brackets, may hold anything. User and system time are fields 14 and
    // 15.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| ticks.parse::<u64>().ok()).sum()
}

pub fn resident_bytes(process: u32) -> Option<usize> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}
