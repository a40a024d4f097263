//! Fuzz targets for the parsers that we wrote.
//!
//! A target takes any bytes, and panics if its parser does, breaks a promise or takes too much
//! memory. `tests/mutations.rs` runs each briefly, and `tools/fuzz/run` runs one under libFuzzer.

// The modules that `frames` borrows have unit tests, which compile only in their own crates.
#![cfg(not(test))]

mod archives;
mod frames;
mod json;
mod tables;
mod weights;

use std::fs;
use std::path::Path;

use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// The heap that any input may take, and the further heap for each of its bytes.
const BASE_BYTES: usize = 8 << 20;
const BYTES_A_BYTE: usize = 256;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the parser accepted the input.
    parse: fn(&[u8]) -> bool,
    /// Inputs that the parser accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// The heap that the parser may reserve on the word of a length in its input.
    claimed_bytes: usize,
}

pub const TARGETS: [Target; 6] = [
    Target { name: "weights", parse: weights::parse, seeds: weights::seeds, claimed_bytes: 0 },
    Target { name: "tables", parse: tables::parse, seeds: tables::seeds, claimed_bytes: 0 },
    Target { name: "archives", parse: archives::parse, seeds: archives::seeds, claimed_bytes: 0 },
    Target { name: "json", parse: json::parse, seeds: json::seeds, claimed_bytes: 0 },
    Target {
        name: "engine-frames",
        parse: frames::parse_engine,
        seeds: frames::engine_seeds,
        claimed_bytes: 0,
    },
    Target {
        name: "worker-frames",
        parse: frames::parse_worker,
        seeds: frames::worker_seeds,
        claimed_bytes: 256 << 20,
    },
];

impl Target {
    /// Returns whether the parser accepted the input. The heap is the process's, so run one target
    /// at a time.
    pub fn run(&self, input: &[u8]) -> bool {
        HEAP.reset_peak_usage();
        let before = HEAP.current_usage();
        let is_accepted = (self.parse)(input);
        let taken = HEAP.peak_usage().saturating_sub(before);
        let allowed = BASE_BYTES + self.claimed_bytes + BYTES_A_BYTE * input.len();
        assert!(taken <= allowed, "{} bytes took {taken} of the heap", input.len());
        is_accepted
    }

    /// The inputs in `crashes/NAME/`, each of which once made the target fail.
    pub fn crashes(&self) -> Vec<Vec<u8>> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("crashes").join(self.name);
        let entries = fs::read_dir(folder).into_iter().flatten();
        entries.map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
    }
}
