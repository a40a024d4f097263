//! Measures how fast this machine reads memory, which varies twofold among hosts of one processor.

use std::hint::black_box;
use std::sync::OnceLock;
use std::time::Instant;

/// More than a processor's caches hold.
const BYTES: usize = 256 << 20;
const PASSES: usize = 12;
/// More threads would take longer to start than to read their share.
const MOST_THREADS: usize = 16;

/// Bytes a second. It is measured once, in a quarter of `memory` at most.
pub fn of_this_machine(threads: usize, memory: usize) -> f64 {
    static MEASURED: OnceLock<f64> = OnceLock::new();
    *MEASURED.get_or_init(|| {
        measure(threads.clamp(1, MOST_THREADS), (memory / 4).clamp(BYTES / 16, BYTES))
    })
}

/// Bytes a second in the fastest pass, for `threads` threads that read `bytes` between them.
fn measure(threads: usize, bytes: usize) -> f64 {
    let memory = vec![1u8; bytes];
    // Comparing two halves is a call of `memcmp`, which is vectorized in any build.
    let read = |share: &[u8]| {
        let (front, back) = black_box(share).split_at(share.len() / 2);
        black_box(front == &back[..front.len()]);
    };
    let pass = |_| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            memory
                .chunks(bytes.div_ceil(threads))
                .for_each(|share| drop(scope.spawn(move || read(share))));
        });
        start.elapsed()
    };
    bytes as f64 / (0..PASSES).map(pass).min().unwrap_or_default().as_secs_f64()
}
