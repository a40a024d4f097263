//! A model's Python workers, as their callers see them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::growth::{grow, private_bytes};
use crate::launch::{Backing, Launch};
use crate::pool::{Link, Pool, State, Worker};
use crate::process::Process;
use crate::supervisor::Supervisor;
use crate::{Fault, Request, Response};

/// A cheap handle. The workers are killed when the last clone is dropped.
#[derive(Clone)]
pub struct Handler {
    pool: Arc<Pool>,
    supervisors: Arc<tokio::sync::Mutex<JoinSet<()>>>,
}

impl Handler {
    pub(crate) fn new(
        launch: Launch,
        backing: Backing,
        processes: Vec<Process>,
        start_time: Duration,
    ) -> Self {
        let starting = |_| Worker::Restarting { since: Instant::now(), failing: false };
        let workers = processes.iter().map(starting).collect();
        // A forked worker has yet to touch most of its template's pages.
        let template = launch.template.iter().map(|template| template.process_id);
        let ids = processes.iter().map(|process| process.life.id).chain(template);
        let pool = Arc::new(Pool {
            worker_bytes: ids.filter_map(engine::os::resident_bytes).max().unwrap_or(0),
            most_workers: launch.most_workers(&backing),
            launch,
            backing,
            state: Mutex::new(State { workers, requests: 0, deaths: 0, has_run_hooks: false }),
            door: tokio::sync::Mutex::new(()),
            start_time,
            never_gives_up: false.into(),
            longest_turn: 0.into(),
            waiting: 0.into(),
            vacancy: Notify::new(),
            demand: Notify::new(),
            stopped: watch::Sender::new(None),
        });
        let mut supervisors = JoinSet::new();
        for (index, process) in processes.into_iter().enumerate() {
            supervisors.spawn(Supervisor { pool: Arc::clone(&pool), index }.run(process));
        }
        supervisors.spawn(grow(Arc::clone(&pool)));
        Self { pool, supervisors: Arc::new(supervisors.into()) }
    }

    /// Has restarts go on, however many fail.
    pub fn never_give_up(&self) {
        self.pool.never_gives_up.store(true, Relaxed);
    }

    /// Dropping the future cancels the request and its calls on the engine.
    pub async fn answer(&self, request: &Request) -> Result<Response, Fault> {
        self.pool.answer(request).await
    }

    /// Answers one record among many, as JSON on one line.
    pub async fn answer_record(
        &self,
        request: &Request,
    ) -> Result<(String, tasks::Summary), Fault> {
        let response = self.answer(request).await?;
        Ok((response.line()?, response.summary))
    }

    /// How many requests have no place in a worker yet.
    pub fn waiting(&self) -> usize {
        self.pool.waiting.load(Relaxed)
    }

    /// How many requests are in a worker.
    pub fn running(&self) -> usize {
        let mut state = self.pool.state();
        let links = state.workers.iter_mut().filter_map(|worker| worker.link());
        links.map(|link| link.requests.len()).sum()
    }

    /// How many requests can be in progress at once. Callers pass on [`crate::MOST_STAND_INS`] more,
    /// since only a request that waits here gets a stand-in.
    pub fn width(&self) -> usize {
        self.pool.most_workers * self.pool.launch.width(&self.pool.backing)
    }

    /// Whether a hook reads the body, which then may be in any format.
    pub fn reads_body(&self) -> bool {
        let script = self.pool.launch.script.as_ref();
        script.is_some_and(|script| script.defines("input_fn") || script.defines("transform_fn"))
    }

    /// Why a caller who can wait for `patience` should go elsewhere, if so.
    pub fn outage(&self, patience: Duration) -> Option<String> {
        if self.pool.stopped.borrow().is_some() {
            return Some("the Python worker has stopped".into());
        }
        let outage = |worker: &Worker| match worker {
            Worker::Restarting { failing: true, .. } => {
                Some("the Python worker keeps failing to restart; the log says why".into())
            }
            Worker::Restarting { since, .. } if since.elapsed() > patience => {
                Some(format!("the Python worker has been restarting for over {patience:?}"))
            }
            Worker::Up(Link { busy_since: Some(since), .. }) if since.elapsed() > patience => {
                Some(format!("the Python worker has been on one request for over {patience:?}"))
            }
            _ => None,
        };
        let mut state = self.pool.state();
        let outage = state.workers.iter().map(outage).collect::<Option<Vec<_>>>()?.pop();
        let are_all_up = state.workers.iter_mut().all(|worker| worker.link().is_some());
        drop(state);
        outage.filter(|_| !are_all_up || self.pool.room_for_stand_in().is_err())
    }

    /// How often a worker has been replaced.
    pub fn deaths(&self) -> usize {
        self.pool.state().deaths
    }

    /// With the memory that is set aside for more workers.
    pub fn resident_bytes(&self) -> usize {
        let id = |worker: &mut Worker| Some(worker.link()?.process_id);
        let ids: Vec<_> = self.pool.state().workers.iter_mut().filter_map(id).collect();
        let Pool { launch, backing, .. } = &*self.pool;
        if !launch.grows(backing) {
            return ids.into_iter().filter_map(engine::os::resident_bytes).sum();
        }
        let mut ids = launch.template.iter().map(|template| template.process_id).chain(ids);
        let first = ids.next().and_then(engine::os::resident_bytes).unwrap_or(0);
        first + ids.map(private_bytes).sum::<usize>().max(launch.settings.spare_bytes)
    }

    /// Waits until the workers stop for good, and gives the cause.
    pub async fn stopped(&self) -> String {
        self.pool.until_stopped().await
    }

    /// Ends the workers, whatever clones are left.
    pub async fn stop(&self) {
        self.pool.stop("it was shut down".into());
        let mut supervisors = self.supervisors.lock().await;
        while supervisors.join_next().await.is_some() {}
        self.pool.launch.clean_up().await;
    }
}
