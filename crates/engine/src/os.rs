//! What we ask of the kernel and of the C allocator. Where a system lacks something, it is skipped.
//!
//! Left alone, glibc gives each thread an arena and keeps what is freed in it, so resident memory
//! would be the sum of every thread's worst moment instead of what is in use.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::time::Duration;
use std::{fs, io};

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

pub(crate) fn become_engine() {
    set_huge_pages(true);
    become_child(c"plimsoll-engine");
}

/// Lets this process map `cap` bytes more than it has. Its stack counts, and may grow to `stack`.
pub(crate) fn become_helper(cap: usize, stack: usize) -> io::Result<()> {
    forgo_huge_pages();
    become_child(c"plimsoll-helper");
    let limit = |resource, bytes: usize| {
        let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: each call uses the struct that it is given, and nothing else.
        let failed = unsafe {
            libc::getrlimit(resource, &mut limits) != 0 || {
                limits.rlim_cur = limits.rlim_max.min(bytes as libc::rlim_t);
                libc::setrlimit(resource, &limits) != 0
            }
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    limit(libc::RLIMIT_CORE, 0)?;
    limit(libc::RLIMIT_STACK, stack)?;
    let mapped = status_bytes(std::process::id(), "VmSize:");
    mapped.map_or(Ok(()), |mapped| limit(libc::RLIMIT_AS, mapped.saturating_add(cap)))
}

/// Has this process killed by SIGPROF after this much more processor time. Zero lifts the limit.
pub(crate) fn limit_processor_time(time: Duration) {
    let timeval = |time: Duration| libc::timeval {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_usec: time.subsec_micros() as _,
    };
    let timer = libc::itimerval { it_interval: timeval(Duration::ZERO), it_value: timeval(time) };
    // SAFETY: it reads the struct that it is given, and takes null for "return nothing".
    unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()) };
}

/// Names this process, and has it killed when its parent ends, even if it is stopped or has hung.
fn become_child(_name: &CStr) {
    // SAFETY: the first takes numbers, and the second reads a string up to its NUL.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        libc::prctl(libc::PR_SET_NAME, _name.as_ptr());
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
    status_bytes(process, "VmRSS:")
}

/// The part of that which no file holds. How much of its code a process has in memory depends on
/// the page cache, and the system can take that back.
pub fn anonymous_bytes(process: u32) -> Option<usize> {
    status_bytes(process, "RssAnon:")
}

/// The bytes that this process has mapped, and the most that it ever has.
pub fn address_space() -> Option<(usize, usize)> {
    let own = |key| status_bytes(std::process::id(), key);
    own("VmSize:").zip(own("VmPeak:"))
}

fn status_bytes(process: u32, key: &str) -> Option<usize> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(key))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}
