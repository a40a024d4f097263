//! Threads that share out a kernel's tasks in well under a microsecond, and sleep when idle.
//!
//! The caller works too, and waits only for threads that have joined in. So a worker that is
//! asleep, or has lost its core to the HTTP threads, delays nobody.

use std::hint::spin_loop;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::disjoint::Disjoint;
use crate::sizes::CACHE_LINE;

// The gate's fields, from its lowest bit: whether it is open, the workers inside, and the round.
const OPEN: u64 = 1;
const WORKER: u64 = 2;
const ROUND: u64 = 1 << 32;

/// Spins between two looks at the clock or offers of the core to another thread.
const SPINS: usize = 256;
/// How long an idle thread spins. It is longer than the pause between two steps, so that a busy
/// engine never sleeps.
const STAY_AWAKE: Duration = Duration::from_millis(1);
pub const STACK_BYTES: usize = 256 << 10;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    /// Points to a `Job` while the gate is open or a worker is inside.
    job: AtomicPtr<()>,
    shares: Vec<Share>,
    started: AtomicUsize,
    sleepers: AtomicUsize,
    stopping: AtomicBool,
    panicked: AtomicBool,
}

/// The tasks that one thread starts on, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

/// The tasks that fall to one thread: its own consecutive share, then what others have left.
pub struct Tasks<'a> {
    shares: &'a [Share],
    thread: usize,
    current: usize,
    unvisited: usize,
}

impl<'a> Tasks<'a> {
    fn new(shares: &'a [Share], thread: usize) -> Self {
        Self { shares, thread, current: thread, unvisited: shares.len() }
    }

    /// The task that follows in the current share, unless another thread takes it first.
    pub fn likely_next(&self) -> Option<usize> {
        let Share { next, end } = &self.shares[self.current];
        Some(next.load(Relaxed)).filter(|&next| next < end.load(Relaxed))
    }

    /// The task that this thread would start on, were there `count`.
    pub fn first_of(&self, count: usize) -> usize {
        share_start(count, self.thread, self.shares.len())
    }
}

fn share_start(count: usize, thread: usize, threads: usize) -> usize {
    (count * thread).div_ceil(threads)
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        while self.unvisited > 0 {
            let Share { next, end } = &self.shares[self.current];
            let end = end.load(Relaxed);
            // Looking first leaves a finished share's cache line where it is.
            if next.load(Relaxed) < end {
                let task = next.fetch_add(1, Relaxed);
                if task < end {
                    return Some(task);
                }
            }
            self.current = (self.current + 1) % self.shares.len();
            self.unvisited -= 1;
        }
        None
    }
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let shares = (0..threads).map(|_| Share::default()).collect();
        let shared = Arc::new(Shared { shares, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernel-{index}"));
            pool.workers.push(builder.stack_size(STACK_BYTES).spawn(move || shared.serve(index))?);
        }
        // A thread allocates as it starts, which must not fall within a step.
        while pool.shared.started.load(Acquire) < pool.workers.len() {
            thread::yield_now();
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `work` on some of the threads, each with its own equal part of `scratch`. Between
    /// them they are given every task below `count`, once.
    pub fn run(
        &mut self,
        count: usize,
        scratch: &mut [u8],
        work: impl Fn(Tasks, &mut [u8]) + Sync,
    ) {
        let shares = &self.shared.shares[..];
        let threads = shares.len();
        let part = scratch.len() / threads / CACHE_LINE * CACHE_LINE;
        if count <= 1 || threads == 1 {
            let shares = &[Share { next: 0.into(), end: count.into() }];
            return work(Tasks::new(shares, 0), &mut scratch[..part]);
        }
        for (index, share) in shares.iter().enumerate() {
            share.next.store(share_start(count, index, threads), Relaxed);
            share.end.store(share_start(count, index + 1, threads), Relaxed);
        }
        let scratch = Disjoint::new(scratch);
        self.broadcast(&|thread| {
            // SAFETY: a thread runs the job once, and no other has its index.
            let scratch = unsafe { scratch.part(thread * part, part) };
            work(Tasks::new(shares, thread), scratch);
        });
    }

    /// Runs `job` on the pool's threads. It is not reentrant, which the `&mut self` of `run`
    /// ensures.
    fn broadcast(&self, job: Job) {
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.gate.fetch_add(ROUND + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        shared.attempt(job, 0);
        shared.gate.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| shared.gate.load(Acquire).is_multiple_of(ROUND)) {
            thread::yield_now();
        }
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.wake();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        self.started.fetch_add(1, Release);
        let mut round = 0;
        while self.await_round_after(round) {
            let enter = |gate| (gate & OPEN != 0).then_some(gate + WORKER);
            match self.gate.fetch_update(Acquire, Relaxed, enter) {
                Ok(gate) => {
                    round = gate / ROUND;
                    // SAFETY: the job was stored before the gate opened, and `broadcast` keeps
                    // it alive until every worker that came in has left.
                    self.attempt(unsafe { *self.job.load(Relaxed).cast::<Job>() }, thread);
                    self.gate.fetch_sub(WORKER, Release);
                }
                Err(gate) => round = gate / ROUND,
            }
        }
    }

    /// A panic must not unwind past `broadcast` while other threads still borrow from its caller.
    fn attempt(&self, job: Job, thread: usize) {
        if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// Waits for the next round of work. Returns false once the pool is stopping.
    fn await_round_after(&self, round: u64) -> bool {
        let has_begun = || self.gate.load(SeqCst) / ROUND != round;
        let mut idle_since = None;
        while !spin_until(has_begun) {
            if self.stopping.load(SeqCst) {
                return false;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < STAY_AWAKE {
                thread::yield_now();
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            if !has_begun() {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
        true
    }
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            spin_loop();
            false
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::Pool;

    #[test]
    fn every_task_runs_once_and_scratch_is_private() {
        for threads in [1, 2, 5, 64] {
            let mut pool = Pool::new(threads).unwrap();
            let mut scratch = vec![0; threads * 64];
            for count in (0..200).chain([5000]) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.run(count, &mut scratch, |tasks, scratch| {
                    for task in tasks {
                        scratch.fill(task as u8);
                        runs[task].fetch_add(1, Relaxed);
                        assert_eq!(scratch, [task as u8; 64]);
                    }
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    #[should_panic(expected = "a kernel panicked")]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let mut pool = Pool::new(3).unwrap();
        pool.run(30, &mut [], |tasks, _| tasks.for_each(|task| assert_ne!(task, 29)));
    }
}
