//! Listens to one worker, and starts another when it crashes, hangs or breaks its device.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::frame::{Frame, FromWorker};
use crate::pool::{Blame, Event, LOOK_EVERY, Link, Loss, Pool, Worker};
use crate::process::Process;

/// After this many failed starts in a row, nobody should count on the next,
const DOUBTFUL: u32 = 2;
/// and after this many, a new container is the better hope.
const HOPELESS: u32 = 8;
/// The pause before a start doubles with each failure, from this.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A worker that dies sooner than this, having touched no request, has failed to start.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);

pub struct Supervisor {
    pub pool: Arc<Pool>,
    pub index: usize,
}

impl Supervisor {
    /// The worker takes requests from now, not from when the future is first polled.
    pub fn run(self, mut process: Process) -> impl Future<Output = ()> {
        let mut outbox = self.install(&process);
        async move {
            let mut failures = 0;
            loop {
                let born = Instant::now();
                let cause = self.attend(process, outbox).await;
                let has_worked = cause.was_busy || born.elapsed() > SHORTEST_LIFE;
                failures = if has_worked { 0 } else { failures + 1 };
                process = tokio::select! {
                    biased;
                    _ = self.pool.until_stopped() => return,
                    restarted = self.restart(&mut failures, cause.text) => match restarted {
                        Ok(process) => process,
                        Err(cause) => return self.pool.stop(cause),
                    },
                };
                outbox = self.install(&process);
            }
        }
    }

    fn install(&self, process: &Process) -> mpsc::UnboundedReceiver<Frame> {
        let (outbox, frames) = mpsc::unbounded_channel();
        self.pool.state().workers[self.index] = Worker::Up(Link {
            process_id: process.life.id,
            outbox,
            requests: HashMap::new(),
            running: None,
            busy_since: None,
            has_worked: false,
        });
        self.pool.vacancy.notify_one();
        frames
    }

    /// Returns when the process is gone, and its memory free for the next.
    async fn attend(&self, process: Process, mut outbox: mpsc::UnboundedReceiver<Frame>) -> Death {
        let Process { life, mut reader, mut writer } = process;
        let write = async {
            while let Some(frame) = outbox.recv().await {
                // If it has died, what it last said is still to be read.
                let _ = frame.write(&mut writer).await;
            }
            std::future::pending().await
        };
        let listen = async {
            while let Some((message, body)) = life.read(&mut reader).await {
                if !self.hear(message, body) {
                    return Some("its device is broken".to_owned());
                }
            }
            None
        };
        let (known_cause, has_hung) = tokio::select! {
            cause = listen => (cause, false),
            cause = self.hang() => (Some(cause), true),
            cause = self.pool.until_stopped() => (Some(cause), false),
            () = write => (None, false),
        };
        let restarting = Worker::Restarting { since: Instant::now(), failing: false };
        let mut worker = std::mem::replace(&mut self.pool.state().workers[self.index], restarting);
        let was_busy = known_cause.is_some() || worker.link().is_some_and(|it| it.has_worked);
        let text = match known_cause {
            Some(cause) => cause,
            None => life.cause().await,
        };
        life.end().await;
        if self.pool.stopped.borrow().is_none() {
            self.pool.state().deaths += 1;
            tracing::error!("the Python worker is being replaced: {text}");
        }
        if let Worker::Up(Link { requests, running, .. }) = worker {
            for (id, guest) in requests {
                let blame = match running {
                    Some(it) if it == id && (has_hung || guest.is_alone) => Blame::Certain,
                    Some(it) if it == id => Blame::Likely,
                    Some(_) if has_hung => Blame::None,
                    _ => Blame::Unlikely,
                };
                drop(guest.events.send(Event::Lost(Loss { cause: text.clone(), blame })));
            }
        }
        Death { text, was_busy }
    }

    /// False if the worker must go.
    fn hear(&self, message: FromWorker, body: Vec<u8>) -> bool {
        let mut state = self.pool.state();
        state.has_run_hooks |= !matches!(message, FromWorker::Turn { .. });
        let Some(link) = state.workers[self.index].link() else { return false };
        match message {
            FromWorker::Turn { id } => {
                (link.running, link.busy_since) = (Some(id), Some(Instant::now()));
                link.has_worked = true;
            }
            FromWorker::Call { id, call, yields } => {
                if yields {
                    self.end_turn(link);
                }
                if let Some(guest) = link.requests.get_mut(&id) {
                    guest.calls += 1;
                    drop(guest.events.send(Event::Call { call, body }));
                }
            }
            FromWorker::Done { id, outcome, broken } => {
                self.end_turn(link);
                if let Some(guest) = link.requests.remove(&id) {
                    drop(guest.events.send(Event::Done { outcome, body }));
                }
                self.pool.vacancy.notify_one();
                return !broken;
            }
            // The rest are steps of starting.
            _ => {}
        }
        true
    }

    fn end_turn(&self, link: &mut Link) {
        link.running = None;
        let lasted = link.busy_since.take().map_or(0, |since| since.elapsed().as_millis());
        self.pool.longest_turn.fetch_max(lasted as u64, Relaxed);
    }

    /// Returns once the worker has been on one request for too long.
    async fn hang(&self) -> String {
        let timeout = self.pool.launch.settings.timeout;
        let busy_since = || self.pool.state().workers[self.index].link()?.busy_since;
        let busy_for = || busy_since().map_or(Duration::ZERO, |since| since.elapsed());
        while let Some(left) = timeout.checked_sub(busy_for()) {
            let until_stuck = self.pool.stuck_after().checked_sub(busy_for());
            if until_stuck.is_none() {
                self.release_bystanders();
                // Waiting a little longer is cheaper than a needless start.
                let worth_a_start = self.pool.start_time.max(self.pool.unusual_turn());
                if busy_for() > worth_a_start && self.is_in_the_way() {
                    return "it was stuck on a request whose caller had gone".into();
                }
            }
            sleep(left.min(until_stuck.unwrap_or(LOOK_EVERY))).await;
        }
        format!(
            "it ran for over {timeout:?} on one request; if that is right, raise --handler-timeout"
        )
    }

    /// Sends the requests that wait for their turn in this worker to look for another.
    fn release_bystanders(&self) {
        let mut state = self.pool.state();
        let Some(link) = state.workers[self.index].link() else { return };
        for (_, guest) in link.requests.iter().filter(|&(&id, _)| Some(id) != link.running) {
            let loss = Loss { cause: "it is stuck".into(), blame: Blame::None };
            drop(guest.events.send(Event::Lost(loss)));
        }
    }

    /// Whether requests wait that only this worker's end can help, and nobody wants its answer.
    fn is_in_the_way(&self) -> bool {
        let is_unwanted = |link: &mut Link| link.requests.values().all(|it| it.events.is_closed());
        let is_unwanted = self.pool.state().workers[self.index].link().is_some_and(is_unwanted);
        is_unwanted && self.pool.waiting.load(Relaxed) > 0 && self.pool.room_for_stand_in().is_err()
    }

    async fn restart(&self, failures: &mut u32, mut cause: String) -> Result<Process, String> {
        let since = Instant::now();
        while *failures < HOPELESS || self.pool.never_gives_up.load(Relaxed) {
            let failing = *failures >= DOUBTFUL;
            self.pool.state().workers[self.index] = Worker::Restarting { since, failing };
            if let Some(doublings) = failures.checked_sub(1) {
                sleep(FIRST_PAUSE * (1 << doublings.min(HOPELESS - 2))).await;
            }
            match self.pool.launch.start(self.index, &self.pool.backing).await {
                Ok(process) => {
                    tracing::info!("a new Python worker is ready after {:.1?}", since.elapsed());
                    return Ok(process);
                }
                Err(error) => (cause, *failures) = (error.to_string(), *failures + 1),
            }
            tracing::error!("a new Python worker failed to start ({failures} in a row): {cause}");
        }
        Err(format!("{failures} restarts of the Python worker in a row failed: {cause}"))
    }
}

struct Death {
    text: String,
    was_busy: bool,
}
