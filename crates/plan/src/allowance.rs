//! What the host needs besides the buffers that the plan lays out.

use crate::Subject;
use crate::bytes::MIB;

/// Bodies, tokenizing and queues, where the caller does not say.
pub const USUAL_EDGE_BYTES: usize = 64 * MIB;
/// Code, stacks and the allocator's slack.
const RUNTIME_BYTES: usize = 48 * MIB;
/// The tokenizer's tables, at their peak while they are built, for each token of the vocabulary.
const TOKENIZER_BYTES_PER_TOKEN: usize = 1024;

/// Code, stacks and the tokenizer, over all our processes.
pub fn runtime(subject: Subject) -> usize {
    RUNTIME_BYTES + subject.program.vocabulary() * TOKENIZER_BYTES_PER_TOKEN
}
