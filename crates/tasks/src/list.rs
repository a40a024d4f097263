//! Runs the items of lists side by side, within a bound that all requests share.

use std::sync::Arc;

use engine::client::{BULK_BACKLOG, Client, acquire};
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::Error;
use crate::workers::spawn;

/// A request of this many jobs or fewer is not bulk work.
pub const FEW_JOBS: usize = 4;
/// Nor is one of this many, if they are brief: of at most [`BRIEF_TOKENS`] in all.
const FEW_BRIEF_JOBS: usize = 16;
const BRIEF_TOKENS: usize = 512;

/// Whether so many jobs, of so many tokens each, must leave a part of the engine to other requests.
pub fn is_bulk(jobs: usize, tokens: usize) -> bool {
    jobs > FEW_JOBS && (jobs > FEW_BRIEF_JOBS || jobs.saturating_mul(tokens) > BRIEF_TOKENS)
}

/// Bounds the items of bulk work that are in progress, over all requests. Each request asks for
/// one turn at a time, so a long one takes turns with a short one.
pub struct Window {
    turns: Arc<Semaphore>,
    /// Enough turns to keep the engine's share for bulk work full.
    size: usize,
    /// How many of its items one request may have in progress or finished out of order.
    pub(crate) ahead: usize,
}

impl Window {
    pub fn new(engine: &Client) -> Self {
        let size = engine.bulk_jobs + engine.bulk_jobs.min(BULK_BACKLOG);
        Self { turns: Arc::new(Semaphore::new(size)), size, ahead: 2 * engine.bulk_jobs }
    }

    fn with_turns<I: Iterator>(
        &self,
        items: I,
        jobs: usize,
    ) -> impl Stream<Item = (I::Item, OwnedSemaphorePermit)> + use<I> {
        let turns = Arc::clone(&self.turns);
        let jobs = jobs.min(self.size);
        stream::iter(items).then(move |item| {
            let turns = Arc::clone(&turns);
            async move { (item, acquire(&turns, jobs).await) }
        })
    }

    /// Runs the inputs of one request, each of `jobs` jobs, and gives each result to `keep` as soon
    /// as it is ready. The first failure ends them all. If `is_list`, it names its input.
    pub(crate) async fn each<I, T, F: Future<Output = Result<T, Error>>>(
        &self,
        items: Vec<I>,
        is_list: bool,
        jobs: usize,
        run: impl Fn(I) -> F,
        mut keep: impl FnMut(usize, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let is_bulk = items.len() > 1 && items.len() * jobs > FEW_JOBS;
        let run = &run;
        let items = self.with_turns(items.into_iter().enumerate(), if is_bulk { jobs } else { 0 });
        let runs = items.map(|((index, item), turn)| async move {
            let _turn = turn;
            let result =
                run(item).await.map_err(|error| if is_list { error.at(index) } else { error });
            Ok::<_, Error>((index, result?))
        });
        let mut runs = std::pin::pin!(runs.buffer_unordered(self.ahead));
        while let Some((index, result)) = runs.try_next().await? {
            keep(index, result)?;
        }
        Ok(())
    }

    /// Runs separate requests, and gives their results in order. A bad one fails alone. They are
    /// pulled only as there is room for them, so the iterator may parse as it goes.
    pub fn in_order<I, T>(&self, requests: I) -> impl Stream<Item = Result<T, Error>> + use<I, T>
    where
        I: Iterator<Item = BoxFuture<'static, Result<T, Error>>>,
        T: Send + 'static,
    {
        let start = |(request, turn): (I::Item, _)| {
            spawn(async move {
                let _turn = turn;
                request.await
            })
        };
        self.with_turns(requests, 1).map(start).buffered(self.ahead)
    }
}
