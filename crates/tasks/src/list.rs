//! Runs the items of lists side by side, within a bound that all requests share.

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};

use engine::client::{BULK_BACKLOG, Client, acquire};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{RwLock, Semaphore};

use crate::error::Error;

/// A request of this many jobs or fewer is not bulk work.
const FEW_JOBS: usize = 4;
/// Nor is one of this many, if they are brief: of at most [`BRIEF_TOKENS`] in all.
const FEW_BRIEF_JOBS: usize = 16;
const BRIEF_TOKENS: usize = 512;

/// Whether so many jobs, of so many tokens each, must leave a part of the engine to other requests.
pub fn is_bulk(jobs: usize, tokens: usize) -> bool {
    jobs > FEW_JOBS && (jobs > FEW_BRIEF_JOBS || jobs.saturating_mul(tokens) > BRIEF_TOKENS)
}

/// Bounds the items that are in progress, over all requests. Each request has a few turns of its
/// own, and asks for the shared ones one at a time, so a short list never waits for a long one.
pub struct Window {
    turns: Arc<Semaphore>,
    /// Enough turns to keep the engine's share for bulk work full.
    size: usize,
}

impl Window {
    pub fn new(engine: &Client) -> Self {
        let size = engine.bulk_jobs + engine.bulk_jobs.min(BULK_BACKLOG);
        Self { turns: Arc::new(Semaphore::new(size)), size }
    }

    /// Runs the items of one request, each of `jobs` jobs, and gives `keep` each outcome as it
    /// comes. They are pulled only as there is room for them.
    ///
    /// An item that finds no memory may have lost it to the others, so it is run once more, alone.
    /// That is why a request never overloads itself.
    pub async fn run<I: Clone, T, E, F: Future<Output = Result<T, Error>>>(
        &self,
        items: impl ExactSizeIterator<Item = I>,
        jobs: usize,
        attempt: impl Fn(usize, I) -> F,
        mut keep: impl FnMut(usize, Result<T, Error>) -> Result<(), E>,
    ) -> Result<(), E> {
        let is_several = items.len() > 1;
        let own_turns = &Arc::new(Semaphore::new(FEW_JOBS));
        let running = &RwLock::new(());
        let attempt = &attempt;
        let run = |index, item: I, turn| async move {
            let _turn = turn;
            if is_several {
                let _together = running.read().await;
                let outcome = attempt(index, item.clone()).await;
                if !outcome.as_ref().is_err_and(Error::is_shortage) {
                    return (index, outcome);
                }
            }
            let _alone = running.write().await;
            (index, attempt(index, item).await)
        };
        let turn = || async move {
            tokio::select! {
                biased;
                turn = acquire(own_turns, jobs.min(FEW_JOBS)) => turn,
                turn = acquire(&self.turns, jobs.min(self.size)) => turn,
            }
        };
        let mut runs = FuturesUnordered::new();
        for (index, item) in items.enumerate() {
            let mut turn = pin!(turn());
            loop {
                tokio::select! {
                    biased;
                    Some((index, outcome)) = runs.next() => keep(index, outcome)?,
                    turn = &mut turn => break runs.push(run(index, item, turn)),
                }
            }
        }
        while let Some((index, outcome)) = runs.next().await {
            keep(index, outcome)?;
        }
        Ok(())
    }

    /// As [`Self::run`], for the inputs of a request, which the first failure ends. If `is_list`,
    /// that names its input. `keep` may find no memory too, and must then have kept nothing.
    pub(crate) async fn each<I: Clone, T, F: Future<Output = Result<T, Error>>>(
        &self,
        items: Vec<I>,
        is_list: bool,
        jobs: usize,
        run: impl Fn(I) -> F,
        keep: impl FnMut(usize, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let run = &run;
        let keep = &Mutex::new(keep);
        let attempt = |index, item| async move {
            let result =
                run(item).await.map_err(|error| if is_list { error.at(index) } else { error })?;
            keep.lock().unwrap_or_else(PoisonError::into_inner)(index, result)
        };
        self.run(items.into_iter(), jobs, attempt, |_, outcome| outcome).await
    }
}
