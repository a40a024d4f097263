//! The entry points that libFuzzer calls. `tools/fuzz/run` builds and runs this.

#![no_main]
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::{env, fs, slice};

use plimsoll_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| panic!("the targets are {:?}", TARGETS.map(|target| target.name)))
});

/// Puts the seeds into the folder `corpus`, before libFuzzer reads that.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> i32 {
    for (index, seed) in (TARGET.seeds)().into_iter().chain(TARGET.crashes()).enumerate() {
        fs::write(format!("corpus/seed-{index}"), seed).unwrap();
    }
    0
}

/// A panic cannot leave this function, so it aborts, and libFuzzer saves the input.
///
/// # Safety
/// `data` must point to `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, length: usize) -> i32 {
    // SAFETY: this is the caller's contract.
    TARGET.run(unsafe { slice::from_raw_parts(data, length) });
    0
}
