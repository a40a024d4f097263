//! Measures this machine's ceilings for the benchmark's roofline, and prints them as JSON: bytes
//! read a second, and multiply-adds a second for each format of weights.
//!
//! It shares no code with the kernels that it judges, so `rustc -O` alone can build it.
#![expect(unsafe_code, reason = "loops of one instruction")]

use std::arch::asm;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

/// Far more than any cache.
const MEMORY_BYTES: usize = 1 << 30;
/// A core reads faster from several places at once.
const STREAMS: usize = 8;
const TURNS: usize = 2_000_000;
/// Independent sums in a turn.
const SUMS: usize = 12;
const TRIES: usize = 5;

/// The least time in which all the threads do `work`.
fn seconds(threads: usize, work: impl Fn(usize) + Sync) -> f64 {
    let once = |_| {
        let began = Instant::now();
        let work = &work;
        thread::scope(|scope| {
            (0..threads).for_each(|index| drop(scope.spawn(move || work(index))))
        });
        began.elapsed().as_secs_f64()
    };
    (0..TRIES).map(once).fold(f64::MAX, f64::min)
}

fn bandwidth(threads: usize) -> f64 {
    let memory = vec![[1u64; 8]; MEMORY_BYTES / 64];
    // Odd, so that the streams do not share a set of the cache.
    let lines = (memory.len() / threads / STREAMS - 64) | 37;
    let took = seconds(threads, |index| {
        let part = &memory[index * STREAMS * lines..][..STREAMS * lines];
        let streams: [_; STREAMS] = std::array::from_fn(|stream| &part[stream * lines..][..lines]);
        // One word brings in a whole line.
        let row = |line: usize| streams.iter().map(|stream| stream[line][0]).sum::<u64>();
        black_box((0..lines).map(row).sum::<u64>());
    });
    (threads * STREAMS * lines * 64) as f64 / took
}

/// Multiply-adds a second, where `$code` makes `$each` of them into register `\r`.
macro_rules! rate {
    ($threads:expr, $each:expr, $($code:literal),+) => {{
        let took = seconds($threads, |_| {
            for _ in 0..TURNS {
                // SAFETY: the caller has detected the instructions, which only change registers
                // that are declared as clobbered.
                unsafe {
                    asm!(".irp r,0,1,2,3,4,5,6,7,8,9,10,11", $($code,)+ ".endr", clobber_abi("C"));
                }
            }
        });
        ($threads * TURNS * SUMS * $each) as f64 / took
    }};
}

/// For float32, bfloat16 and int8.
#[cfg(target_arch = "x86_64")]
fn arithmetic(threads: usize) -> [f64; 3] {
    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"));
    let float32 = if is_x86_feature_detected!("avx512f") {
        rate!(threads, 16, r"vfmadd231ps zmm\r, zmm14, zmm15")
    } else {
        rate!(threads, 8, r"vfmadd231ps ymm\r, ymm14, ymm15")
    };
    let bfloat16 = if is_x86_feature_detected!("avx512bf16") {
        rate!(threads, 32, r"vdpbf16ps zmm\r, zmm14, zmm15")
    } else {
        0.0
    };
    let int8 = if is_x86_feature_detected!("avx512vnni") {
        rate!(threads, 64, r"vpdpbusd zmm\r, zmm14, zmm15")
    } else {
        rate!(threads, 16, "vpmaddwd ymm13, ymm14, ymm15", r"vpaddd ymm\r, ymm\r, ymm13")
    };
    [float32, bfloat16.max(float32), int8.max(float32)]
}

#[cfg(target_arch = "aarch64")]
fn arithmetic(threads: usize) -> [f64; 3] {
    assert!(std::arch::is_aarch64_feature_detected!("dotprod"));
    let float32 = rate!(threads, 4, r"fmla v\r\().4s, v14.4s, v15.4s");
    let int8 = rate!(threads, 16, ".arch_extension dotprod", r"sdot v\r\().4s, v14.16b, v15.16b");
    [float32, float32, int8]
}

fn main() {
    let threads =
        std::env::args().nth(1).map_or(1, |text| text.parse().expect("a count of threads"));
    let [float32, bfloat16, int8] = arithmetic(threads);
    let bytes = bandwidth(threads);
    println!(
        r#"{{"bytes": {bytes:e}, "float32": {float32:e}, "bfloat16": {bfloat16:e}, "int8": {int8:e}}}"#
    );
}
