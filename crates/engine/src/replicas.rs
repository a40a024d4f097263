//! Data parallelism: several replicas of a model behind one engine. Each has a thread and a
//! scheduler of its own, and takes a job from the one queue only when it can start it.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ir::{AdapterSource, Backend, Fault, Picked, ReadError, Slot, Step};
use sched::{Bounds, Event, Failure, Job, JobId, Load, Scheduler};

use crate::runner::OUTBOX_REPORTS;
use crate::{CHECK_INTERVAL, Command, Pipeline, Report, Runner};

/// Assigns jobs to replicas and merges their reports. The replicas share it with the thread that
/// reads commands.
struct Router<L> {
    listener: L,
    replicas: Vec<Replica>,
    /// Jobs that no replica has started, oldest first. There are at most `bounds.jobs`.
    queue: VecDeque<Waiting>,
    bounds: Bounds,
    /// The replica of each job that has started and is not over.
    assignments: HashMap<JobId, usize>,
    report_batch: Vec<Report>,
    has_stopped: bool,
}

struct Waiting {
    id: JobId,
    job: Box<Job>,
    mask: Option<Vec<u32>>,
}

#[derive(Clone, Default)]
struct Replica {
    load: Load,
    /// The newest job in the queue when this replica last declined to take one. If that job is
    /// still waiting next time, the replica takes one regardless.
    declined: Option<JobId>,
    in_step_since: Option<Instant>,
}

/// A back end that records when its step began. Without that, the other replicas' reports would
/// hide that it has hung.
struct Watched<'a, B, L> {
    backend: B,
    router: &'a Mutex<Router<L>>,
    index: usize,
}

/// Like [`Runner::serve`], with a runner for each back end. When one replica fails, the whole
/// engine has.
pub fn serve<B: Pipeline + Send, L: FnMut(&[Report]) + Send>(
    backends: Vec<B>,
    bounds: Bounds,
    step_timeout: Duration,
    listener: L,
    commands: &Receiver<Command>,
) {
    let load = Load { pages: bounds.capacity.pages, ..Load::default() };
    let router = &Mutex::new(Router {
        listener,
        replicas: vec![Replica { load, ..Replica::default() }; backends.len()],
        queue: VecDeque::with_capacity(bounds.jobs),
        bounds,
        assignments: HashMap::with_capacity(bounds.jobs),
        report_batch: Vec::with_capacity(OUTBOX_REPORTS),
        has_stopped: false,
    });
    thread::scope(|scope| {
        let start = |(index, backend)| {
            let (sender, inbox) = mpsc::channel();
            let listener = move |report_batch: &[Report]| lock(router).forward(index, report_batch);
            let runner = Runner::new(Watched { backend, router, index }, bounds, listener);
            let take = move |scheduler: &mut Scheduler| lock(router).dispatch(index, scheduler);
            scope.spawn(move || runner.serve_taking(&inbox, take));
            sender
        };
        let senders: Vec<_> = backends.into_iter().enumerate().map(start).collect();
        loop {
            let command = commands.recv_timeout(CHECK_INTERVAL);
            let mut router = lock(router);
            router.check_for_hangs(step_timeout);
            match command {
                _ if router.has_stopped => return,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
                Ok(command) => match router.route(command) {
                    (Some(index), command) => drop(senders[index].send(command)),
                    (None, command) => senders.iter().for_each(|it| drop(it.send(command.clone()))),
                },
            }
        }
    });
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<L: FnMut(&[Report])> Router<L> {
    /// Returns the command to send on, and the replica to send it to, or `None` for all. Even a
    /// command that the router handles itself must be answered by a report, and a change in the
    /// queue must wake those that sleep.
    fn route(&mut self, command: Command) -> (Option<usize>, Command) {
        match command {
            Command::Submit(id, _) if self.queue.len() == self.bounds.jobs => {
                self.forward(0, &[Report::Job(id, Event::Failed(Failure::QueueFull))]);
            }
            Command::Submit(id, job) => self.queue.push_back(Waiting { id, job, mask: None }),
            Command::Mask(id, _) if self.assignments.contains_key(&id) => {
                return (Some(self.assignments[&id]), command);
            }
            Command::Mask(id, words) => {
                if let Some(waiting) = self.queue.iter_mut().find(|it| it.id == id) {
                    waiting.mask = Some(words);
                }
            }
            Command::Cancel(id) => match self.assignments.remove(&id) {
                Some(replica) => return (Some(replica), command),
                None => self.queue.retain(|waiting| waiting.id != id),
            },
            Command::Adapt(..) | Command::Coalesce(_) | Command::Ping => return (None, command),
        }
        (None, Command::Ping)
    }

    /// Starts the shortest waiting job or else the oldest on replica `index`, if it has room. A
    /// replica that already runs its fair share of all jobs leaves the queue to the others, but
    /// only for one step.
    fn dispatch(&mut self, index: usize, scheduler: &mut Scheduler) -> Option<Report> {
        let newest = self.queue.back()?.id;
        let share = (self.assignments.len() + self.queue.len()).div_ceil(self.replicas.len());
        let declined = &mut self.replicas[index].declined;
        let has_waited = self.queue.iter().any(|waiting| Some(waiting.id) == *declined);
        if scheduler.load().running >= share && !has_waited {
            *declined = Some(newest);
            return None;
        }
        let shortest = self.bounds.shortest(self.queue.iter().map(|waiting| &*waiting.job));
        let may_overtake =
            |&at: &usize| scheduler.may_overtake(&self.queue[at].job, self.queue[0].id);
        let mut places = shortest.filter(may_overtake).into_iter().chain([0]);
        places.find_map(|place| self.start(place, index, scheduler))
    }

    /// Starts the job at `place` in the queue on replica `index`, if it has room.
    fn start(&mut self, place: usize, index: usize, scheduler: &mut Scheduler) -> Option<Report> {
        let Waiting { id, job, mask } = self.queue.remove(place)?;
        match scheduler.start(id, job) {
            Ok(Some(job)) => {
                self.queue.insert(place, Waiting { id, job, mask });
                None
            }
            Ok(None) => {
                mask.inspect(|words| scheduler.mask(id, words));
                self.assignments.insert(id, index);
                Some(Report::Job(id, Event::Started))
            }
            Err(failure) => Some(Report::Job(id, Event::Failed(failure))),
        }
    }

    fn forward(&mut self, index: usize, reports: &[Report]) {
        if self.has_stopped {
            return;
        }
        self.report_batch.clear();
        for mut report in reports.iter().cloned() {
            match &mut report {
                Report::Job(id, event) if event.is_final() => drop(self.assignments.remove(id)),
                Report::Job(..) | Report::NotAdapted(..) => {}
                Report::Step { load, .. } => {
                    self.replicas[index].load = *load;
                    *load = self.total(*load);
                }
                Report::Stopped(_) => self.has_stopped = true,
            }
            self.report_batch.push(report);
        }
        (self.listener)(&self.report_batch);
    }

    /// The load summed over all replicas. The row counts are only those of the step being reported.
    fn total(&self, Load { prefill_rows, decode_rows, .. }: Load) -> Load {
        let sum = |part: fn(&Load) -> usize| self.replicas.iter().map(|it| part(&it.load)).sum();
        Load {
            waiting: self.queue.len(),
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

    fn check_for_hangs(&mut self, limit: Duration) {
        let has_hung = |it: &Replica| it.in_step_since.is_some_and(|at| at.elapsed() > limit);
        if let Some(index) = self.replicas.iter().position(has_hung) {
            let cause = format!(
                "replica {index} hung, in a step that outlasted --step-timeout ({limit:?})"
            );
            self.forward(index, &[Report::Stopped(cause)]);
        }
    }
}

impl<B, L> Watched<'_, B, L> {
    fn watch<T>(&mut self, call: impl FnOnce(&mut B) -> T) -> T {
        lock(self.router).replicas[self.index].in_step_since = Some(Instant::now());
        let result = call(&mut self.backend);
        lock(self.router).replicas[self.index].in_step_since = None;
        result
    }
}

impl<B: Backend, L> Backend for Watched<'_, B, L> {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.watch(|backend| backend.run(step))
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.backend.picked(index)
    }
}

impl<B: Pipeline, L> Pipeline for Watched<'_, B, L> {
    fn depth(&self) -> usize {
        self.backend.depth()
    }

    fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        self.watch(|backend| backend.begin(step))
    }

    fn finish(&mut self) -> Result<(), Fault> {
        self.watch(B::finish)
    }

    fn run_draft(&mut self, step: &Step) -> Result<(), Fault> {
        self.watch(|backend| backend.run_draft(step))
    }

    fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        self.watch(|backend| backend.adapt(slot, source))
    }
}

#[cfg(test)]
mod tests;
