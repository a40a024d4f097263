//! Watches the engine while it has work, and starts another when it dies.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::{CHECK_INTERVAL, Engine, Error, Launch};

use super::tracker::{Health, Signal, Tracker};

/// After this many failures in a row, nobody should count on the next start,
const DOUBTFUL: u32 = 3;
/// and after this many, about two minutes, a new container is the better hope.
const HOPELESS: u32 = 30;
/// The pause before a start doubles with each failure, between these.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];
/// An engine that dies sooner than this, having touched no job, has failed to start.
const SHORTEST_LIFE: Duration = Duration::from_millis(250);

/// Returns when the tracker closes or the engine is given up. With no `launch`, one death is enough.
pub fn supervise(tracker: &Arc<Tracker>, launch: Option<Launch>, signals: &Receiver<Signal>) {
    let launch = launch.map(Launch::with_warm_up);
    let (mut born, mut failures) = (Instant::now(), 0);
    while let Some(cause) = watch(tracker, signals) {
        let has_worked = tracker.on_death(&cause) || born.elapsed() > SHORTEST_LIFE;
        failures = if has_worked { 0 } else { failures + 1 };
        let Some(launch) = &launch else { return tracker.close(cause) };
        match restart(tracker, launch, &mut failures, cause) {
            Ok(engine) => tracker.install(engine),
            Err(cause) => return tracker.close(cause),
        }
        born = Instant::now();
    }
}

/// Waits for a death, and gives its cause. It sleeps for as long as there are no jobs.
fn watch(tracker: &Tracker, signals: &Receiver<Signal>) -> Option<String> {
    let mut patience = CHECK_INTERVAL;
    loop {
        patience = match signals.recv_timeout(patience) {
            Ok(Signal::Died(cause)) => return Some(cause),
            Ok(Signal::Close) | Err(RecvTimeoutError::Disconnected) => return None,
            Err(RecvTimeoutError::Timeout) if !tracker.check() => Duration::MAX,
            Ok(Signal::Work) | Err(RecvTimeoutError::Timeout) => CHECK_INTERVAL,
        };
    }
}

fn restart(
    tracker: &Arc<Tracker>,
    launch: &Launch,
    failures: &mut u32,
    mut cause: String,
) -> Result<Engine, String> {
    let (since, [shortest, longest]) = (Instant::now(), PAUSES);
    while *failures < HOPELESS || tracker.never_gives_up.load(Relaxed) {
        if !tracker.set_health(Health::Restarting { since, failing: *failures >= DOUBTFUL }) {
            return Err(cause);
        }
        if let Some(doublings) = failures.checked_sub(1) {
            std::thread::sleep(longest.min(shortest * (1 << doublings.min(HOPELESS))));
        }
        match Engine::spawn(launch, tracker.listener()) {
            Ok(engine) => {
                tracing::info!("a new engine is ready after {:.1?}", since.elapsed());
                return Ok(engine);
            }
            Err(Error::WrongAnswer(cause)) => return Err(cause),
            Err(error) => (cause, *failures) = (error.to_string(), *failures + 1),
        }
        tracing::error!("a new engine failed to start ({failures} in a row): {cause}");
    }
    Err(format!("{failures} restarts in a row failed: {cause}"))
}
