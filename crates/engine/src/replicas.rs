//! Several copies of a model as one engine. Each has a thread and a scheduler of its own, and a
//! job goes to the one with the fewest tokens to hold.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ir::{Backend, Fault, Picked, Step};
use sched::{Bounds, JobId, Load};

use crate::runner::OUTBOX_REPORTS;
use crate::{CHECK_INTERVAL, Command, Report, Runner};

/// What the replicas and the thread that feeds them share.
struct Desk<L> {
    listener: L,
    replicas: Vec<Replica>,
    /// The replica of each unfinished job, and the pages that the job can take.
    homes: HashMap<JobId, (usize, usize)>,
    lot: Vec<Report>,
    has_stopped: bool,
}

#[derive(Clone, Default)]
struct Replica {
    load: Load,
    promised_pages: usize,
    in_step_since: Option<Instant>,
}

/// A back end that notes when it is in a step. The others' reports would hide that it has hung.
struct Watched<'a, B, L> {
    backend: B,
    desk: &'a Mutex<Desk<L>>,
    index: usize,
}

/// As [`Runner::serve`]. When one replica fails, the whole engine has.
pub fn serve<B: Backend + Send, L: FnMut(&[Report]) + Send>(
    backends: Vec<B>,
    bounds: Bounds,
    step_timeout: Duration,
    listener: L,
    commands: &Receiver<Command>,
) {
    let load = Load { pages: bounds.capacity.pages, ..Load::default() };
    let desk = &Mutex::new(Desk {
        listener,
        replicas: vec![Replica { load, ..Replica::default() }; backends.len()],
        homes: HashMap::with_capacity(bounds.jobs),
        lot: Vec::with_capacity(OUTBOX_REPORTS),
        has_stopped: false,
    });
    thread::scope(|scope| {
        let start = |(index, backend)| {
            let (sender, inbox) = mpsc::channel();
            let listener = move |lot: &[Report]| lock(desk).pass_on(index, lot);
            let runner = Runner::new(Watched { backend, desk, index }, bounds, listener);
            scope.spawn(move || runner.serve(&inbox));
            sender
        };
        let senders: Vec<_> = backends.into_iter().enumerate().map(start).collect();
        loop {
            let command = commands.recv_timeout(CHECK_INTERVAL);
            let mut desk = lock(desk);
            desk.look_for_a_hang(step_timeout);
            match command {
                _ if desk.has_stopped => return,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
                Ok(command) => match desk.route(&command) {
                    Some(index) => drop(senders[index].send(command)),
                    None => senders.iter().for_each(|it| drop(it.send(command.clone()))),
                },
            }
        }
    });
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<L: FnMut(&[Report])> Desk<L> {
    /// `None` is all of them. Even a command for a job that is over must be answered by a report.
    fn route(&mut self, command: &Command) -> Option<usize> {
        match command {
            Command::Submit(id, job) => {
                let all = self.replicas.iter_mut().enumerate();
                let (index, replica) = all.min_by_key(|(_, replica)| replica.promised_pages)?;
                replica.promised_pages += job.most_pages();
                self.homes.insert(*id, (index, job.most_pages()));
                Some(index)
            }
            Command::Mask(id, _) => Some(self.homes.get(id).map_or(0, |home| home.0)),
            Command::Cancel(id) => Some(self.forget(*id).unwrap_or(0)),
            Command::Gather(_) | Command::Ping => None,
        }
    }

    fn forget(&mut self, id: JobId) -> Option<usize> {
        let (index, pages) = self.homes.remove(&id)?;
        self.replicas[index].promised_pages -= pages;
        Some(index)
    }

    fn pass_on(&mut self, index: usize, reports: &[Report]) {
        if self.has_stopped {
            return;
        }
        self.lot.clear();
        for mut report in reports.iter().cloned() {
            match &mut report {
                Report::Job(id, event) if event.is_final() => drop(self.forget(*id)),
                Report::Job(..) => {}
                Report::Step { load, .. } => {
                    self.replicas[index].load = *load;
                    *load = self.total(*load);
                }
                Report::Stopped(_) => self.has_stopped = true,
            }
            self.lot.push(report);
        }
        (self.listener)(&self.lot);
    }

    /// The load of all, with the rows of the step that is being reported.
    fn total(&self, Load { prefill_rows, decode_rows, .. }: Load) -> Load {
        let sum = |part: fn(&Load) -> usize| self.replicas.iter().map(|it| part(&it.load)).sum();
        Load {
            waiting: sum(|load| load.waiting),
            running: sum(|load| load.running),
            sequences: sum(|load| load.sequences),
            pages_used: sum(|load| load.pages_used),
            pages: sum(|load| load.pages),
            prefill_rows,
            decode_rows,
            preemptions: sum(|load| load.preemptions),
            reused_tokens: sum(|load| load.reused_tokens),
            drafted_tokens: sum(|load| load.drafted_tokens),
            accepted_tokens: sum(|load| load.accepted_tokens),
        }
    }

    fn look_for_a_hang(&mut self, limit: Duration) {
        let has_hung = |it: &Replica| it.in_step_since.is_some_and(|at| at.elapsed() > limit);
        if let Some(index) = self.replicas.iter().position(has_hung) {
            let cause = format!(
                "replica {index} hung, in a step that outlasted --step-timeout ({limit:?})"
            );
            self.pass_on(index, &[Report::Stopped(cause)]);
        }
    }
}

impl<B: Backend, L> Backend for Watched<'_, B, L> {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        lock(self.desk).replicas[self.index].in_step_since = Some(Instant::now());
        let result = self.backend.run(step);
        lock(self.desk).replicas[self.index].in_step_since = None;
        result
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.backend.picked(index)
    }
}

#[cfg(test)]
mod tests {
    use ir::Candidate;
    use sched::{Event, Job};

    use super::*;

    /// Always picks the token that is its number. With a gate, each step waits for that.
    struct Numbered([Candidate; 1], Option<Receiver<()>>);

    impl Backend for Numbered {
        fn run(&mut self, _: &Step) -> Result<(), Fault> {
            self.1.iter().try_for_each(|gate| gate.recv()).map_err(|_| Fault("no gate".into()))
        }

        fn picked(&self, _: usize) -> Picked<'_> {
            Picked { candidates: &self.0, ..Picked::default() }
        }
    }

    #[test]
    fn jobs_go_round_a_replica_that_hangs_until_that_is_found() {
        let config = serde_json::json!({"model_type": "gpt2", "n_layer": 1, "vocab_size": 9});
        let bounds = crate::prepare(&config, &Default::default()).unwrap().plan.bounds;
        let ((commands, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let (gate, stuck) = mpsc::channel();
        let numbered = |token, gate| Numbered([Candidate { token, ..Candidate::default() }], gate);
        let backends = vec![numbered(0, Some(stuck)), numbered(1, None)];
        let listener =
            move |lot: &[Report]| lot.iter().for_each(|it| outbox.send(it.clone()).unwrap());
        let timeout = Duration::from_millis(1500);
        let engine = thread::spawn(move || serve(backends, bounds, timeout, listener, &inbox));

        for id in (0..4).map(JobId) {
            let job = Job { prompt: vec![5], max_new_tokens: 1, ..Job::default() };
            commands.send(Command::Submit(id, Box::new(job))).unwrap();
            if id.0 > 0 {
                let is_final =
                    |it: &Report| matches!(it, Report::Job(_, event) if event.is_final());
                let mut heard = reports.iter().take_while(|it| !is_final(it)).collect::<Vec<_>>();
                assert_eq!(
                    heard.pop(),
                    Some(Report::Job(id, Event::Token { token: 1, logprob: 0.0 }))
                );
            }
        }
        let last = reports.iter().find(|report| matches!(report, Report::Stopped(_)));
        assert!(matches!(last, Some(Report::Stopped(cause)) if cause.contains("replica 0 hung")));
        drop(gate);
        engine.join().unwrap();
        assert_eq!(reports.iter().count(), 0);
    }
}
