//! Lets large bodies take turns, where a refusal would not be retried.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The unit in which bodies are counted. One smaller than this never waits.
const BLOCK_BYTES: usize = 64 << 10;

/// Admits bodies, in order, while together they are within the limit for one. The budget has
/// room for that much, so they are not refused for each other's sake.
pub struct Uploads {
    blocks: Arc<Semaphore>,
    payload_limit: usize,
}

impl Uploads {
    /// A body that takes longer than this to arrive loses its turn, and holds nobody up.
    pub const PATIENCE: Duration = Duration::from_secs(1);

    pub fn new(payload_limit: usize) -> Self {
        Self { blocks: Arc::new(Semaphore::new(payload_limit / BLOCK_BYTES)), payload_limit }
    }

    /// `None` for a body that is too small to matter, or too large to be read.
    pub async fn turn(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        if !(BLOCK_BYTES..=self.payload_limit).contains(&bytes) {
            return None;
        }
        let blocks = u32::try_from(bytes / BLOCK_BYTES).ok()?;
        Arc::clone(&self.blocks).acquire_many_owned(blocks).await.ok()
    }
}
