//! Blocking work, off the async threads and a few pieces at a time.

use std::sync::Arc;

use engine::client::acquire;
use tokio::sync::Semaphore;

use crate::error::Error;

/// Serves its callers in order of arrival.
pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count.clamp(1, Semaphore::MAX_PERMITS))))
    }

    /// Work that has begun runs to its end even if the future is dropped, so keep it short.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let permit = acquire(&self.0, 1).await;
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        })
        .await?
    }
}

/// Runs a future whether or not the result is being polled, and until the result is dropped.
///
/// A future that waits its turn at a semaphore and is not polled holds up everyone behind it,
/// so whatever a slow reader drives has to go through this.
pub fn spawn<T, F>(future: F) -> impl Future<Output = Result<T, Error>> + Send + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let mut task = tokio::task::JoinSet::new();
    task.spawn(future);
    async move { task.join_next().await.expect("one task was spawned")? }
}
