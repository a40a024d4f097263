//! Runs the items of lists side by side, within a bound that all requests share.

use std::sync::Arc;

use engine::client::{BULK_BACKLOG, Client, acquire};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A request of this many jobs or fewer is not bulk work.
pub const FEW_JOBS: usize = 4;

/// Bounds the items of bulk work that are in progress, over all requests. Each request asks for
/// one turn at a time, so a long one takes turns with a short one.
pub struct Window {
    turns: Arc<Semaphore>,
    /// Enough turns to keep the engine's share for bulk work full.
    size: usize,
    /// How many of its items one request may have in progress or finished out of order.
    pub ahead: usize,
}

impl Window {
    pub fn new(engine: &Client) -> Self {
        let size = engine.bulk_jobs + engine.bulk_jobs.min(BULK_BACKLOG);
        Self { turns: Arc::new(Semaphore::new(size)), size, ahead: 2 * engine.bulk_jobs }
    }

    pub async fn turn(&self) -> OwnedSemaphorePermit {
        acquire(&self.turns, 1).await
    }

    /// Turns for `count` items, each of this many jobs. Items of none never wait.
    pub fn turns(&self, count: usize, jobs: usize) -> BoxStream<'static, OwnedSemaphorePermit> {
        let jobs = jobs.min(self.size);
        stream::repeat(Arc::clone(&self.turns))
            .take(count)
            .then(move |turns| async move { acquire(&turns, jobs).await })
            .boxed()
    }
}
