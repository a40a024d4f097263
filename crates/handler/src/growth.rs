//! Adds workers while requests wait, since one that holds a single request cannot fill a batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::Bytes;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::pool::{Pool, Worker};
use crate::supervisor::Supervisor;

/// Requests go to the first worker that is free, so the first few have grown the most.
const WORKERS_MEASURED: usize = 4;
/// Before another try, when memory is short or a start has failed.
const PAUSE: Duration = Duration::from_secs(1);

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
    let spare = pool.launch.settings.spare_bytes;
    let mut has_warned = false;
    while pool.state().workers.len() < pool.most_workers {
        pool.demand.notified().await;
        let Some(busy) = all_busy(pool) else { continue };
        let index = busy.len();
        let measured = busy.iter().take(WORKERS_MEASURED).map(|&id| private_bytes(id));
        let each = measured.max().unwrap_or(0);
        let problem = if (index + 1) * each > spare {
            format!("each takes {}, and they may have {}", Bytes(each), Bytes(spare))
        } else {
            match pool.launch.start(index, &pool.backing).await {
                Ok(process) => {
                    let starting = Worker::Restarting { since: Instant::now(), failing: false };
                    pool.state().workers.push(starting);
                    supervisors.spawn(Supervisor { pool: Arc::clone(pool), index }.run(process));
                    continue;
                }
                Err(error) => format!("another failed to start: {error}"),
            }
        };
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "requests wait for the {index} Python workers, since {problem}; set \
                 --handler-workers, or --handler-concurrency if the hooks keep no state"
            );
        }
        sleep(PAUSE).await;
    }
}

/// The workers' processes, if each holds a request and what one takes can be measured.
fn all_busy(pool: &Pool) -> Option<Vec<u32>> {
    let mut state = pool.state();
    if !state.has_run_hooks {
        return None;
    }
    let busy = |worker: &mut Worker| {
        worker.link().filter(|link| !link.requests.is_empty()).map(|link| link.process_id)
    };
    state.workers.iter_mut().map(busy).collect()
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
