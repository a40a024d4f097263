//! What the host needs besides the buffers that the plan lays out. These are measured, not derived,
//! and `bench/memory.py` checks them.

use crate::ModelSpec;
use crate::bytes::MIB;

/// The default memory for request handling: bodies, tokenizing and queues.
pub const USUAL_EDGE_BYTES: usize = 64 * MIB;
/// The pages of the program and its libraries, which count once in each of our two processes.
const CODE_BYTES: usize = if cfg!(debug_assertions) { 74 * MIB } else { 36 * MIB };
/// Stacks, the program's description, metrics, and the gaps in both heaps.
const SLACK_BYTES: usize = 10 * MIB;
/// The tokenizer's bytes for each token of the vocabulary. Building it takes up to 850, and borrows
/// the difference from the memory for grammars and for request handling, which is unused until the
/// server is ready.
const TOKENIZER_BYTES: usize = 256;
/// The bytes for each token of the vocabulary in the tables that the first request with a grammar
/// builds.
const GRAMMAR_BYTES: usize = 384;

/// The bytes for code, stacks and the tokenizer, summed over both processes.
pub fn runtime(spec: ModelSpec) -> usize {
    // An encoder task has no grammars, but building its tokenizer still borrows their share.
    CODE_BYTES + SLACK_BYTES + spec.program.vocabulary() * (TOKENIZER_BYTES + GRAMMAR_BYTES)
}
