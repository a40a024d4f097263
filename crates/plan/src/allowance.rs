//! What the host needs besides the buffers that the plan lays out. These are measured, not derived,
//! and `bench/memory.py` checks them.

use crate::bytes::MIB;
use crate::{ModelSpec, Parts};

/// The default memory for request handling: bodies, tokenizing and queues.
pub const USUAL_EDGE_BYTES: usize = 64 * MIB;
/// What a thread holds of a quantized checkpoint's tensors while it decodes them.
pub const DECODING_BYTES: usize = 4 * MIB;
/// The pages of the program and its libraries, which count once in each of our two processes.
/// If the page cache has the program in large folios, they take up to a third more.
pub const CODE_BYTES: usize = if cfg!(debug_assertions) { 76 * MIB } else { 40 * MIB };
/// Stacks, the program's description, metrics, and the gaps in both heaps.
const SLACK_BYTES: usize = 10 * MIB;
/// The bytes for each token of the vocabulary that a tokenizer keeps.
const TOKENIZER_BYTES: usize = 256;
/// The further bytes that building it takes. It borrows them from request handling, which is
/// unused until the server is ready.
const BUILDING_BYTES: usize = 594;
/// A value of `config.json`, such as a label, in all the copies that both processes make.
const CONFIG_VALUE_BYTES: usize = 1 << 10;
/// The kernel's page tables have 8 bytes for each page of 4 KiB, and a cgroup counts them.
const BYTES_PER_PAGE_TABLE_BYTE: usize = 512;

pub fn building(spec: ModelSpec) -> usize {
    spec.program.vocabulary() * BUILDING_BYTES
}

/// The host's bytes for code, stacks, the tokenizer, the configuration and page tables.
pub fn runtime(spec: ModelSpec, parts: &Parts) -> usize {
    let tokens = spec.program.vocabulary();
    let tokenizer = tokens * TOKENIZER_BYTES + building(spec).saturating_sub(parts.edge);
    let page_tables = (parts.weights + parts.cache) / BYTES_PER_PAGE_TABLE_BYTE;
    CODE_BYTES + SLACK_BYTES + tokenizer + spec.config_values * CONFIG_VALUE_BYTES + page_tables
}
