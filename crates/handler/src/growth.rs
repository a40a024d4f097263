//! Adds workers while requests wait: to fill the engine's batch, which a worker that holds a single
//! request cannot, and to stand in for workers that are stuck.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use engine::Bytes;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::pool::{Pool, Worker};
use crate::supervisor::Supervisor;

/// Requests go to the first worker that is free, so the first few have grown the most.
const WORKERS_MEASURED: usize = 4;
/// The first request has this long to show what one takes.
const FIRST_REQUEST: Duration = Duration::from_millis(500);
/// Before another try, when memory is short or a start has failed.
const PAUSE: Duration = Duration::from_secs(1);

const FIX_FOR_TOO_FEW: &str =
    "set --handler-workers, or --handler-concurrency if the hooks keep no state";
const FIX_FOR_STUCK: &str = "a lower --handler-timeout would replace them sooner";

/// Returns when the pool has stopped, and the workers that it added are gone.
pub(crate) async fn grow(pool: Arc<Pool>) {
    let mut supervisors = JoinSet::new();
    tokio::select! {
        biased;
        _ = pool.until_stopped() => {}
        () = add_workers(&pool, &mut supervisors) => {}
    }
    while supervisors.join_next().await.is_some() {}
}

async fn add_workers(pool: &Arc<Pool>, supervisors: &mut JoinSet<()>) {
    let mut warned = Vec::new();
    loop {
        pool.demand.notified().await;
        let index = pool.state().workers.len();
        let (verdict, fix) = match (growth(pool), are_all_stuck(pool)) {
            (Some(Ok(())), _) => (Ok(()), FIX_FOR_TOO_FEW),
            (_, true) => (pool.room_for_stand_in(), FIX_FOR_STUCK),
            (Some(refusal), false) => (refusal, FIX_FOR_TOO_FEW),
            (None, false) => continue,
        };
        let problem = match verdict {
            Err(problem) => problem,
            Ok(()) => match pool.launch.start(index, &pool.backing).await {
                Ok(process) => {
                    if fix == FIX_FOR_STUCK {
                        let after = pool.stuck_after();
                        tracing::warn!(
                            "a Python worker was added, since each of the others has been on one \
                             request for over {after:.1?}"
                        );
                    }
                    let starting = Worker::Restarting { since: Instant::now(), failing: false };
                    pool.state().workers.push(starting);
                    supervisors.spawn(Supervisor { pool: Arc::clone(pool), index }.run(process));
                    continue;
                }
                Err(error) => {
                    // A second copy of a model may not load at all, as when it takes a port.
                    pool.launch.may_load_again.store(false, Relaxed);
                    format!("another failed to start: {error}")
                }
            },
        };
        if !warned.contains(&fix) {
            warned.push(fix);
            tracing::warn!("requests wait for the {index} Python workers, since {problem}; {fix}");
        }
        sleep(PAUSE.min(pool.stuck_after() / 4)).await;
    }
}

/// Whether their share of memory holds another worker, if the batch calls for one.
fn growth(pool: &Pool) -> Option<Result<(), String>> {
    let busy = all_busy(pool).filter(|busy| busy.len() < pool.most_workers)?;
    let each = busy.iter().take(WORKERS_MEASURED).map(|&id| private_bytes(id)).max()?;
    let spare = pool.launch.settings.spare_bytes;
    let refusal = || format!("each takes {}, and they may have {}", Bytes(each), Bytes(spare));
    Some(if (busy.len() + 1) * each > spare { Err(refusal()) } else { Ok(()) })
}

/// The workers' processes, if each holds a request and what one takes can be measured.
fn all_busy(pool: &Pool) -> Option<Vec<u32>> {
    let mut state = pool.state();
    let has_run_hooks = state.has_run_hooks;
    let busy = |worker: &mut Worker| {
        let link = worker.link().filter(|link| !link.requests.is_empty())?;
        (has_run_hooks || link.is_stuck(FIRST_REQUEST)).then_some(link.process_id)
    };
    state.workers.iter_mut().map(busy).collect()
}

fn are_all_stuck(pool: &Pool) -> bool {
    let is_stuck = |it: &mut Worker| it.link().is_some_and(|it| it.is_stuck(pool.stuck_after()));
    pool.state().workers.iter_mut().all(is_stuck)
}

/// What a process shares with no other, or where the system does not say, all that it holds.
pub(crate) fn private_bytes(process: u32) -> usize {
    let private = || {
        let summary = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
        let line = summary.lines().find_map(|line| line.strip_prefix("Private_Dirty:"))?;
        line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
    };
    private().or_else(|| engine::os::resident_bytes(process)).unwrap_or(0)
}
